"""What no reader wants in a report at any preference, and no metric minds."""

import re
from collections.abc import Sequence
from functools import lru_cache
from itertools import filterfalse, pairwise
from typing import NamedTuple

from rrg.core.observations import NEGATIVE
from rrg.core.vocabulary import SEPARATOR, parts, whole
from rrg.reading import phrases
from rrg.reading.claims import Sentence
from rrg.reading.facts import IN_THE_LUNGS, details_in, sentences_of, sides_and_zones
from rrg.reading.layout import CACHED
from rrg.reading.rules import contradictions
from rrg.reading.text import sentences

_JOINERS = {",", ";", "and", "or"}
_FILLERS = _JOINERS | {"the", "a", "an", "there", "is", "are", "seen", "noted", "identified", "present", "again"}
_GLUE = _FILLERS | {"no", "of", "in", "to", "be", "with", "within", "left", "right"}
_LONGEST_ECHO = 16  # words. A longer phrase said again is one that comes round
_MAY_REPEAT = re.compile(r"xxxx|__|<unk>|\d")
_DANGLING = re.compile(
    r"(?:^| )(?:[,;/&-]|a|an|the|and|or|nor|but|of|with|without|for|to|in|on|at|by|from|as|than|within|which|that"
    r"|is|are|was|were|be|been|has|have|may|could|appears?|represents?|suggests?|demonstrates?|any|versus"
    r"|(?<![:?-] )(?:no|not)|pleural|pulmonary|cardiopulmonary|cardiomediastinal|mediastinal|cardiac|thoracic"
    r"|(?:a|an|no|without|or|of) (?:acute|focal|large|small|definite|significant|visible|displaced))$"
)
_NOTHING_WRONG = re.compile(phrases.NOTHING_WRONG)


class Flaws(NamedTuple):
    repeated_sentences: int
    unfinished: int  # sentences or parts that are empty or break off, and a second impression
    contradictions: int
    loops: int  # sentences that repeat a part of themselves


def flaws(tokens: Sequence[str], cut: bool = False, has_parts: bool = False) -> Flaws:
    """`cut` says that the length limit ended the report, and `has_parts` that it owes findings and an impression.

    The impression may repeat the findings, but not contradict them.
    """
    if has_parts or SEPARATOR in tokens:
        findings, impression = parts(tokens)
        first, second = flaws(findings), flaws(impression, cut)
        return Flaws(
            repeated_sentences=first.repeated_sentences + second.repeated_sentences,
            unfinished=first.unfinished + second.unfinished + (tokens.count(SEPARATOR) > 1),
            contradictions=contradictions(" ".join(whole(tokens))),
            loops=first.loops + second.loops,
        )
    found = sentences(tokens)
    gists = {tuple(filterfalse(_FILLERS.__contains__, words)) for words in found}
    broken_off = cut or not found or tokens[-1] != "."
    closed = found[:-1] if broken_off else found
    empty = list(pairwise([".", *tokens])).count((".", "."))
    return Flaws(
        repeated_sentences=len(found) - len(gists),
        unfinished=broken_off + empty + sum(map(_dangles, closed)),
        contradictions=contradictions(" ".join(tokens)),
        loops=sum(map(_loops, found)),
    )


@lru_cache(maxsize=CACHED)
def _dangles(sentence: tuple[str, ...]) -> bool:
    return _FILLERS.issuperset(sentence) or _DANGLING.search(" ".join(sentence[-3:])) is not None


@lru_cache(maxsize=CACHED)
def _loops(sentence: tuple[str, ...]) -> bool:
    """A word or phrase said again at once, a long phrase that comes round again, or one finding listed twice."""
    if _lists_twice(" ".join([*sentence, "."])):
        return True
    if len(set(sentence)) == len(sentence):
        return False
    if any(first == second and first in _JOINERS for first, second in pairwise(sentence)):
        return True
    words = [word for word in sentence if word not in _JOINERS]
    for start, word in enumerate(words):
        for end in range(start + 1, min(start + _LONGEST_ECHO, len(words))):
            again = word == words[end] and words[start:end] == words[end : 2 * end - start]
            if again and not _MAY_REPEAT.search(" ".join(words[start:end])):
                return True
    answer = words[words.index(":") + 1 :] if ":" in words else words  # a field may repeat its name
    return _comes_round(answer)


def _comes_round(words: list[str]) -> bool:
    """Good prose repeats itself to tell places or numbers apart: "left pleural effusion and right pleural effusion"."""
    text = " ".join(words)
    places = _places(text)
    tells_apart = {"left", "right"} <= places or len(places - {"left", "right"}) > 1 or re.search(r"\d", text)
    length = 4 if tells_apart else 2
    content = [word for word in words if word not in _GLUE and not _MAY_REPEAT.search(word)]
    runs = [tuple(content[start : start + length]) for start in range(len(content) - length + 1)]
    return len(set(runs)) < len(runs)


def _lists_twice(text: str) -> bool:
    listed = [
        (claim.finding, clause.words[claim.start : claim.end].split()[-1], claim.status, _places(claim.context))
        for clause in sentences_of(text)
        for claim in clause.claims
        if claim.kind == "finding" and claim.finding != "Support Devices"
    ]
    return len(set(listed)) < len(listed)


def unsupported_places(text: str, reference: str) -> tuple[int, int]:
    """How many sides, and how many lobes or zones, a report gives to a finding and its reference does not.

    Bilateral is both sides. Each place counts once for each finding.
    """
    supported = _placed(reference)
    supported |= {("Lung Opacity", place) for finding, place in supported if finding in IN_THE_LUNGS}
    unsupported = [place for _, place in _placed(text) - supported]
    sides = sum(place in ("left", "right") for place in unsupported)
    return sides, len(unsupported) - sides


def _placed(report: str) -> set[tuple[str, str]]:
    return {pair for sentence in sentences_of(report) for pair in _placed_in(sentence)}


@lru_cache(maxsize=CACHED)
def _placed_in(sentence: Sentence) -> tuple[tuple[str, str], ...]:
    """Pairs of a finding and a side or zone."""
    if not sentence.claims and not _NOTHING_WRONG.search(sentence.words):
        return tuple(("something else", place) for place in _places(sentence.words))
    stated = (claim for claim in sentence.claims if claim.status != NEGATIVE)
    return tuple((claim.finding, place) for claim in stated for place in sides_and_zones(claim.details))


@lru_cache(maxsize=2**14)
def _places(words: str) -> frozenset[str]:
    return sides_and_zones(details_in(words, 0, len(words)))
