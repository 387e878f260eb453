"""Report text to tokens and ids, and back to something a person reads."""

import re
from collections import Counter
from collections.abc import Iterable, Sequence

import numpy as np

from rrg.errors import UserError
from rrg.language import language_warning as language_warning
from rrg.layout import ABBREVIATED, statements
from rrg.notation import fold

CLEANING = "clinical-2"  # for new models. A stored name never changes its meaning, so "clinical" is release 1's
END = 0  # starts, ends and pads a sequence
UNKNOWN = "<unk>"
SEPARATOR = "<impression>"  # between findings and impression. No cleaning can make it of a report's own text

_WORD_OR_MARK = re.compile(
    rf"{ABBREVIATED}|_{{2,}}|(?<!\S)[-\N{{EN DASH}}]+(?!\S)|w/(?!o\b|out)"
    r"|(?:[.≤≥±~](?=\d))?[^\W_]+(?:(?:[-/'\N{EN DASH}]|(?<=\d)[.:\N{MULTIPLICATION SIGN}](?=\d))[^\W_]+)*[%°]?"
    r"|[,;:?<>≤≥±~=&/\N{MULTIPLICATION SIGN}]"
)
_PAUSES = (",", ";", ":", "-")
_LIST_NUMBER = re.compile(r"(?:^ *|(?<=\.) +|(?<=:) +(?=1\D)|\n *)\d{1,2}[.)]\s+(?=\S)")
_BARE_DECIMAL = re.compile(r"(?<![^\s(])\.(?=\d)")
_ABBREVIATION = re.compile(r"\b(dr|vs|approx|e\.g|i\.e|a\.m|p\.m)\.")
_TOKEN = re.compile(r"_{2,}|[^\W_]+(?:(?:[-/']|(?<=\d)[.:](?=\d))[^\W_]+)*%?|[.,;?!<>]")
_DEIDENTIFIED = re.compile(r"xxxx|__")
_UPPER_CASE = re.compile(r"\b(?:pa|ap|ct|mri|svc|ivc|picc|cabg|copd|chf|ng|et|ij|aicd|icd|[ctl]\d{1,2}|s1)\b")
PRIOR_STUDY = re.compile(
    r"\b(?:prior|previous(?:ly)?|compar(?:ed|ison)|unchanged|stable|interval|again|since|persist\w*|remains?"
    r"|improv\w+|worsen\w*|resolved|redemonstrat\w+|new|no (?:\w+ )?change)\b",
    re.IGNORECASE,
)


def tokenize(text: str, cleaning: str = CLEANING, impression: str = "") -> list[str]:
    """Split a report by one of the cleanings `clinical-2`, `clinical`, `r2gen-iu` and `r2gen-mimic`, or `none`.

    If the text ends in an `impression`, SEPARATOR stands before that.
    """
    if impression and text.endswith(impression):
        findings = text.removesuffix(impression).strip()
        return [*(tokenize(findings, cleaning) if findings else []), SEPARATOR, *tokenize(impression, cleaning)]
    if cleaning == "none":
        return text.split()
    if cleaning == "clinical-2":
        text = fold(text)
        return [token for start, end in statements(text) for token in _sentence(text[start:end])]
    if cleaning == "clinical":
        return _first_clinical(text)
    if cleaning in ("r2gen-iu", "r2gen-mimic"):
        return _r2gen(text, mimic=cleaning == "r2gen-mimic")
    raise UserError(f"unknown text cleaning {cleaning!r}: it may come from a newer version of this package")


def is_clinical(cleaning: str) -> bool:
    """Whether the cleaning is for readers, and not for comparison with published scores."""
    return cleaning.startswith("clinical")


def _sentence(statement: str) -> list[str]:
    """Lower-case words, the marks that carry meaning, and a full stop. 4.5, T11 and s/p stay whole."""
    tokens: list[str] = []
    for token in map(_plain, _WORD_OR_MARK.findall(statement.lower())):
        if token not in _PAUSES or (tokens and tokens[-1] not in _PAUSES):
            tokens.append(token)
    if tokens and tokens[-1] in (",", ";", "-"):
        tokens.pop()
    return [*tokens, "."] if any(map(str.isalnum, statement)) else []


def _plain(token: str) -> str:
    if token.startswith("_"):
        return "___"
    if token.startswith(("-", "\N{EN DASH}")):
        return "-"
    if token.startswith("."):
        return f"0{token}"
    return token.replace(".", "") if token.endswith(".") else token


def _first_clinical(text: str) -> list[str]:
    """Release 1's cleaning, which its models keep. Only words, commas and full stops remain."""
    text = _ABBREVIATION.sub(lambda match: match[1].replace(".", ""), text.lower())
    text = _BARE_DECIMAL.sub("0.", text)
    tokens: list[str] = []
    for token in [*_TOKEN.findall(_LIST_NUMBER.sub(" . ", text)), "."]:
        if token not in ".,;?!":
            tokens.append("___" if token.startswith("_") else token)
        elif tokens and tokens[-1] != ".":
            if tokens[-1] == ",":
                tokens.pop()
            tokens.append("," if token in ",;" else ".")
    return tokens


def _r2gen(text: str, mimic: bool) -> list[str]:
    """The field's cleaning, faults included (4.5 becomes 45), because published scores depend on them."""
    passes = [("\n", " ")] + [("__", "_")] * 7 + [("  ", " ")] * 6 if mimic else []
    passes += [("..", ".")] * (8 if mimic else 3) + [("1. ", "")]
    passes += [(f". {digit}. ", ". ") for digit in "2345"] + [(f" {digit}. ", ". ") for digit in "2345"]
    for old, new in passes:
        text = text.replace(old, new)
    deleted = str.maketrans("", "", "\"/\\'.,?;*!%^&_+():<=>@[]{}")
    return [word for piece in text.strip().lower().split(". ") for word in [*piece.translate(deleted).split(), "."]]


def sentences(tokens: Sequence[str]) -> list[tuple[str, ...]]:
    """The sentences of a report without their full stops, an unfinished last one included."""
    found: list[list[str]] = [[]]
    for token in tokens:
        if token == ".":
            found.append([])
        else:
            found[-1].append(token)
    return [tuple(words) for words in found if words]


def whole(tokens: Sequence[str]) -> list[str]:
    """A report as it is read and scored."""
    return [token for token in tokens if token != SEPARATOR]


def parts(tokens: Sequence[str]) -> tuple[list[str], list[str]]:
    """The findings and the impression. Without a separator all is findings."""
    end = tokens.index(SEPARATOR) if SEPARATOR in tokens else len(tokens)
    return list(tokens[:end]), whole(tokens[end:])


def readable(tokens: Sequence[str]) -> str:
    """Tokens as prose: capitals, and no space before punctuation. Each is spelt by itself, so hosts can do the same."""
    text = re.sub(r" ([.,;:?])(?= |$)", r"\1", " ".join(whole(tokens)))
    text = _UPPER_CASE.sub(lambda match: match[0].upper(), text)
    return re.sub(r"(?:^|(?<=\. ))\w", lambda match: match[0].upper(), text)


def mentions_prior_study(text: str) -> bool:
    return PRIOR_STUDY.search(text) is not None


class Vocabulary:
    """Tokens numbered from 1 in code-point order, as in R2Gen. Id 0 is END."""

    def __init__(self, tokens: Sequence[str]) -> None:
        self.tokens = list(tokens)
        self._ids = {token: index for index, token in enumerate(self.tokens, start=1)}
        self.has_parts = SEPARATOR in self._ids  # its model keeps findings and impression apart

    @classmethod
    def build(cls, reports: Iterable[Sequence[str]], min_count: int) -> "Vocabulary":
        counts = Counter(token for report in reports for token in report)
        kept = {token for token, count in counts.items() if count >= min_count or token == SEPARATOR}
        return cls(sorted(kept | {UNKNOWN}))

    def __len__(self) -> int:
        return len(self.tokens) + 1

    def encode(self, tokens: Sequence[str], max_length: int) -> list[int]:
        """Ids and END, cut so that with the start token they fit `max_length`. A cut report has no END."""
        return [*(self._ids.get(token, self._ids[UNKNOWN]) for token in tokens), END][: max_length - 1]

    def known(self, tokens: Sequence[str]) -> list[int]:
        """The ids of those tokens that have one."""
        return [self._ids[token] for token in tokens if token in self._ids]

    def decode(self, ids: Iterable[int]) -> list[str]:
        tokens = []
        for index in ids:
            if index == END:
                break
            tokens.append(self.tokens[index - 1])
        return tokens

    def placeholders(self) -> list[int]:
        """The ids that mean nothing to a reader: <unk> and de-identification marks."""
        return [index for token, index in self._ids.items() if token == UNKNOWN or _DEIDENTIFIED.search(token)]


def indication_words(indication: str) -> list[str]:
    """By a rule of its own, simple enough for a host in any language. IU's XXXX is no word."""
    return [word for word in re.findall("[a-z0-9]+", indication.lower()) if word != "xxxx"]


def indication_ids(indications: Sequence[str], vocabulary: Vocabulary, length: int) -> np.ndarray:
    """The first `length` known words of each, padded with END: int64 [B, length]. All END says that there is none."""
    ids = np.full((len(indications), length), END, np.int64)
    for row, indication in zip(ids, indications, strict=True):
        known = vocabulary.known(indication_words(indication))[:length]
        row[: len(known)] = known
    return ids


def reference_tokens(
    report: str, cleaning: str, vocabulary: Vocabulary, max_length: int, protocol: str, impression: str = ""
) -> list[str]:
    """A reference in `full`, or cut and mapped to <unk> as in published work (`field`).

    Its `impression` is set apart only for a model that does so.
    """
    tokens = tokenize(report, cleaning, impression if vocabulary.has_parts else "")
    return tokens if protocol == "full" else vocabulary.decode(vocabulary.encode(tokens, max_length))


def default_protocol(cleaning: str) -> str:
    return "full" if is_clinical(cleaning) else "field"
