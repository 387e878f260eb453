"""A labeler that needs no download: mentions of the 14 observations, with the scope of negation and uncertainty.

Only words and sentence ends count, so a raw report and its cleaned tokens get the same labels.
"""

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import lru_cache
from typing import NamedTuple

import numpy as np

from rrg.metrics import phrases
from rrg.metrics.observations import BLANK, NEGATIVE, NO_FINDING, OBSERVATIONS, POSITIVE, SUPPORT_DEVICES, UNCERTAIN

OPACITY, EDEMA = OBSERVATIONS.index("Lung Opacity"), OBSERVATIONS.index("Edema")
IN_THE_LUNGS = {OPACITY, EDEMA, *map(OBSERVATIONS.index, ("Consolidation", "Pneumonia", "Atelectasis"))}
STRENGTH = {BLANK: 0, NEGATIVE: 1, UNCERTAIN: 2, POSITIVE: 3}  # the strongest mention gives the label


def _any_of(patterns: dict[str, str]) -> re.Pattern[str]:
    """Whole-word matches of any pattern, whose key is the match's `lastgroup`."""
    return re.compile(r"\b(?=\w)(?:" + "|".join(f"(?P<{key}>{value})" for key, value in patterns.items()) + r")\b")


_SENTENCE = re.compile(r"(?:[^.?!]+|(?<=\d)\.(?=\d)|(?<=\b(?:vs|dr))\.)+", re.IGNORECASE)
_WORD = re.compile(  # a slash is a word, and so is the empty place where one was deleted
    rf"(?:{phrases.SLASHED})(?={phrases.SLASHED})|(?<=[a-z])(?={phrases.SLASHED})|[^\W_]+|/", re.IGNORECASE
)
_TERM = _any_of(
    phrases.CUES
    | {f"finding_{OBSERVATIONS.index(name)}": pattern for name, pattern in phrases.FINDINGS.items()}
    | {f"part_{OBSERVATIONS.index(name)}": pattern for name, pattern in phrases.PARTS.items()}
    | {f"congestion_{EDEMA}": phrases.CONGESTION, f"clear_{OPACITY}": phrases.CLEAR_LUNGS}
)
_QUALIFIER = _any_of(
    phrases.QUALIFIERS | {"both": phrases.BOTH_SIDES, "not_focal": phrases.NOT_FOCAL, "rest": phrases.THE_REST}
)
_SIZE_BEFORE, _SIZE_AFTER = re.compile(phrases.SIZE_BEFORE), re.compile(phrases.SIZE_AFTER)
_NEW_STATEMENT = re.compile(phrases.NEW_STATEMENT)


class Mention(NamedTuple):
    observation: int  # an index into OBSERVATIONS
    status: int
    start: int  # text[start:end] is the phrase
    end: int


@dataclass(slots=True)
class _Claim:
    """A mention within one sentence, with offsets into its normalised words."""

    observation: int
    status: int
    start: int
    end: int
    kind: str = "finding"
    context: str = ""  # the words around it that belong to no other claim


class RuleLabeler:
    name = "rules"

    def __call__(self, texts: Sequence[str]) -> np.ndarray:
        labels = {text: _label(text) for text in set(texts)}
        return np.array([labels[text] for text in texts], dtype=np.int8).reshape(-1, len(OBSERVATIONS))


def mentions(text: str) -> list[Mention]:
    """Every mention in reading order. Two may overlap, as in "the heart and mediastinum are normal"."""
    found = []
    for sentence in _SENTENCE.finditer(text):
        words = list(_WORD.finditer(text, *sentence.span()))
        plain = _normalise(sentence[0])
        for claim in _read(sentence[0]):
            first, last = words[plain.count(" ", 0, claim.start)], words[plain.count(" ", 0, claim.end)]
            found.append(Mention(claim.observation, claim.status, first.start(), last.end()))
    return sorted(found, key=lambda mention: mention.start)


def contradictions(text: str) -> int:
    """How many observations a report both states and denies. One device may go while another stays."""
    claims = [claim for claim in _claims(text) if claim.observation != SUPPORT_DEVICES]
    stated = [claim for claim in claims if claim.status == POSITIVE]
    denied = [claim for claim in claims if claim.status == NEGATIVE]
    return len({claim.observation for claim in stated if any(_rules_out(denial, claim) for denial in denied)})


def _rules_out(denial: _Claim, statement: _Claim) -> bool:
    """A denial reaches a statement only if all that narrows it (side, size, age) is true of the statement."""
    if statement.observation not in (IN_THE_LUNGS if denial.kind == "clear" else {denial.observation}):
        return False
    if denial.kind == "part" or statement.kind == "part":
        return True
    narrowed_to, described_as = _qualifiers(denial.context), _qualifiers(statement.context)
    if "both" in described_as:
        described_as |= {"left", "right"}
    if "not_focal" not in described_as:
        described_as |= {"focal"}
    return "rest" not in narrowed_to and narrowed_to - {"both", "not_focal"} <= described_as


@lru_cache(maxsize=2**14)
def _qualifiers(context: str) -> frozenset[str | None]:
    return frozenset(match.lastgroup for match in _QUALIFIER.finditer(context))


def _label(text: str) -> list[int]:
    labels = [BLANK] * len(OBSERVATIONS)
    for claim in _claims(text):
        if STRENGTH[claim.status] > STRENGTH[labels[claim.observation]]:
            labels[claim.observation] = claim.status
    if {POSITIVE, UNCERTAIN}.isdisjoint(labels[:SUPPORT_DEVICES]):  # CheXpert's definition
        labels[NO_FINDING] = POSITIVE
    return labels


def _claims(text: str) -> Iterator[_Claim]:
    for sentence in _SENTENCE.findall(text):
        yield from _read(sentence)


def _normalise(sentence: str) -> str:
    return " ".join("or" if word in ("/", "") else word for word in _WORD.findall(sentence)).lower()


@lru_cache(maxsize=2**15)
def _read(sentence: str) -> tuple[_Claim, ...]:
    """The claims of one sentence, in one pass over its findings and cues."""
    words = _normalise(sentence)
    claims: list[_Claim] = []
    clause: list[_Claim] = []  # the findings that a later cue can still reach
    scope = POSITIVE  # the status that the next finding takes
    either = False  # whether the next finding is the second of two alternatives
    terms = [term for term in _TERM.finditer(words) if term.lastgroup != "ignore"]
    for index, term in enumerate(terms):
        kind, _, number = str(term.lastgroup).partition("_")
        match kind, number:
            case "finding" | "congestion" | "clear", _:
                claim = _Claim(int(number), scope, *term.span(), kind, _context(words, terms, index))
                if kind == "clear":
                    claim.status = NEGATIVE
                else:
                    if kind == "congestion":
                        _hedge([claim])
                    if either:
                        _hedge_alternatives([clause[-1], claim])
                    clause.append(claim)
                claims.append(claim)
                either = False
                if _NEW_STATEMENT.match(words, term.end()):
                    scope, clause = POSITIVE, []
            case "part", _:
                taken = claims[-1].end if claims and claims[-1].start == terms[index - 1].start() else 0
                if sized := _size(words, term, int(number), scope, taken):
                    claims.append(sized)
            case "either", _:
                either |= bool(clause) and words.count(" ", clause[-1].end, term.start()) <= 2
                if either and term[0] in ("versus", "vs"):  # the alternative need not be a finding
                    _hedge_alternatives(clause[-1:])
            case "denies", "previous":
                for claim in _last_list(words, clause):
                    claim.status = NEGATIVE
                scope, clause, either = POSITIVE, [], False
            case "hedges", "previous":
                _hedge(_last_list(words, clause))
            case "suspects", _:
                scope = NEGATIVE if scope == NEGATIVE else UNCERTAIN
            case _:
                scope, clause, either = {"stop": POSITIVE, "denies": NEGATIVE, "hedges": UNCERTAIN}[kind], [], False
    return tuple(claims)


def _size(words: str, part: re.Match[str], observation: int, scope: int, taken: int) -> _Claim | None:
    """What a sentence says of the size of the heart or mediastinum. Words before `taken` describe another part."""
    if size := _SIZE_BEFORE.search(words, max(taken, part.start() - 60), part.start()):
        start, end = size.start(), part.end()
    elif size := _SIZE_AFTER.match(words, part.end()):
        start, end = part.start(), size.end()
    else:
        return None
    said = set(size[0].split())
    if not size["large"]:
        status = BLANK if "not" in said else NEGATIVE
    elif said & {"not", "without"}:
        status = NEGATIVE
    elif said & {"may", "possibly"}:
        status = UNCERTAIN
    else:  # with a verb of its own it is beyond the reach of earlier cues
        status = POSITIVE if said & {"is", "are", "appears", "remains"} else scope
    return _Claim(observation, status, start, end, "part") if status != BLANK else None


def _context(words: str, terms: list[re.Match[str]], index: int) -> str:
    """A finding with the words that lead up to it, and those that follow unless they lead up to another."""
    start = terms[index - 1].end() if index else 0
    if index + 1 == len(terms):
        return words[start:]
    following = terms[index + 1]
    return words[start : following.start() if following.lastgroup in phrases.CUES else terms[index].end()]


def _last_list(words: str, clause: list[_Claim]) -> list[_Claim]:
    """The last finding and those listed with it, as in "edema, effusion or pneumonia is not seen"."""
    listed = clause[-1:]
    for claim in reversed(clause[:-1]):
        between = words[claim.end : listed[-1].start].split()
        joined = len(listed) > 1 or {"and", "or"} & {*between, *words[listed[-1].end :].split()[:1]}
        if not joined or len(between) > 3:
            break
        listed.append(claim)
    return listed


def _hedge_alternatives(claims: list[_Claim]) -> None:
    """In "atelectasis or scarring" the cause is in doubt, but there is an opacity either way."""
    _hedge([claim for claim in claims if claim.observation != OPACITY])


def _hedge(claims: list[_Claim]) -> None:
    for claim in claims:
        if claim.status == POSITIVE:
            claim.status = UNCERTAIN
