"""Report text to tokens, and back to something a person reads."""

import re
from collections.abc import Sequence

from rrg.core.errors import UserError
from rrg.core.vocabulary import SEPARATOR, UNKNOWN, Vocabulary, is_clinical, whole
from rrg.reading.layout import ABBREVIATED, statements
from rrg.reading.notation import fold

CLEANING = "clinical-2"  # for new models. A stored name never changes its meaning, so "clinical" is release 1's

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
_UPPER_CASE = re.compile(r"\b(?:pa|ap|ct|mri|svc|ivc|picc|cabg|copd|chf|ng|et|ij|aicd|icd|[ctl]\d{1,2}|s1)\b")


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


def sentence_texts(tokens: Sequence[str]) -> list[str]:
    """Each sentence as its tokens and a full stop, joined by spaces."""
    return [" ".join([*words, "."]) for words in sentences(tokens)]


def readable(tokens: Sequence[str]) -> str:
    """Tokens as prose: capitals, and no space before punctuation. Each is spelt by itself, so hosts can do the same."""
    text = re.sub(r" ([.,;:?])(?= |$)", r"\1", " ".join(whole(tokens)))
    text = _UPPER_CASE.sub(lambda match: match[0].upper(), text)
    return re.sub(r"(?:^|(?<=\. ))\w", lambda match: match[0].upper(), text)


def reference_tokens(
    report: str, cleaning: str, vocabulary: Vocabulary, max_length: int, protocol: str, impression: str = ""
) -> list[str]:
    """A reference in `full`, or cut and mapped to <unk> as in published work (`field`).

    Its `impression` is set apart only for a model that does so.
    """
    tokens = tokenize(report, cleaning, impression if vocabulary.has_parts else "")
    if protocol == "full":
        return tokens
    return (
        vocabulary.decode(vocabulary.encode(tokens, max_length))
        if UNKNOWN in vocabulary.tokens
        else tokens[: max_length - 1]
    )


def default_protocol(cleaning: str) -> str:
    return "full" if is_clinical(cleaning) else "field"
