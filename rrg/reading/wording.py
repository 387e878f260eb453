"""One sentence of a report as phrases: what it denies, as it stands; or each finding that it states, said anew.

A statement keeps its report's noun and frame. All else is shed, and its details are put back by rule, so that any
choice of them is sound English. Sentences are lower-case tokens and a full stop, joined by spaces.
"""

import re
from functools import lru_cache
from typing import NamedTuple

from rrg.core.observations import NEGATIVE, OBSERVATIONS, POSITIVE
from rrg.core.phrasebook import FINDINGS, FURTHER, Details, Phrase
from rrg.reading.facts import Fact, facts
from rrg.reading.lexicon import ALREADY_PLURAL, MISFITS, NAMINGS, PLURALS, TERMS

SIDES, ZONES = ("", "right", "left", "both"), ("", "upper", "middle", "lower")
SIZES, GRADES = ("", "small", "moderate", "large"), ("", "mild", "moderate", "severe")
LONGEST = 24  # tokens in a denial

_TERM = re.compile("|".join(f"(?P<term{index}>{term[1]}) " for index, term in enumerate(TERMS)))
_PARTS, _DENIAL = r"t*A(?:j*t*A)*", r"Xq*O(?:j*q*O)*"
_CLAUSE = rf"(?:{_PARTS}v?N(?:j?N)*d*|N{_PARTS}d*|{_DENIAL}(?:v?s)?)"
_GRAMMAR = re.compile(rf"{_CLAUSE}(?:j*{_CLAUSE})*")
_MENTIONS = {name: re.compile(rf"\b(?:{NAMINGS[name].mention})\b") for name in FURTHER}
_ANY_MENTION = re.compile(r"\b(?:" + "|".join(NAMINGS[name].mention for name in FURTHER) + r")\b")
_STAND_IN = "fibrothorax"  # the labeler gives it the status and the place of the word that it stands in for


@lru_cache(maxsize=2**16)
def denial(sentence: str) -> Phrase | None:
    """The sentence, if the lexicon and the grammar account for all of it, and the labeler too finds nothing in it."""
    terms, at = [], 0
    while match := _TERM.match(sentence, at):
        terms.append(TERMS[int(str(match.lastgroup).removeprefix("term"))])
        at = match.end()
    if sentence[at:] != "." or sentence.count(" ") >= LONGEST or not _GRAMMAR.fullmatch("".join(t[0] for t in terms)):
        return None
    if re.search(MISFITS, sentence):
        return None
    topics = {topic for _, _, own, _ in terms for topic in own}
    denies = topics.union(*(more for *_, more in terms), denied_in(sentence))
    otherwise = "otherwise" in sentence
    if any(fact.status != NEGATIVE for fact in facts(sentence)) or (otherwise and topics != {"lungs"}):
        return None
    denied = tuple(name for name in FINDINGS if name in denies)
    return Phrase(sentence, tuple(sorted(topics)), denies=denied, otherwise=otherwise)


def denied_in(sentence: str) -> tuple[str, ...]:
    """By the labeler alone, as a phrase's topics."""
    return tuple(sorted({OBSERVATIONS[fact.observation] for fact in facts(sentence) if fact.status == NEGATIVE}))


class Statement(NamedTuple):
    finding: str
    wording: str  # one of the lexicon's
    frame: str = "there"  # as in "there is X"; or a word as in "X is seen"; or empty, for "X."
    details: Details = Details()
    hedged: bool = False

    def phrase(self) -> Phrase:
        """A finding that is only possible has no size, and a further one is never hedged."""
        hedged = self.hedged and self.finding not in FURTHER
        kinds = NAMINGS[self.finding].details.replace("grade", "size").replace("size" if hedged else "-", "")
        details = Details(*(code * (kind in kinds) for kind, code in self.details._asdict().items()))
        words = self._replace(details=details, hedged=hedged)._words()
        return Phrase(" ".join([*words.split(), "."]), (self.finding,), self.finding, hedged, details)

    def _words(self) -> str:
        kinds, side, zone = NAMINGS[self.finding].details, SIDES[self.details.side], ZONES[self.details.zone]
        size = (GRADES if "grade" in kinds else SIZES)[self.details.size]
        if clause := re.fullmatch(r"(.* (?:is|are)) (.*)", self.wording):
            return f"{clause[1]} {'possibly' * self.hedged} {size and size + 'ly'} {clause[2]}"

        noun, place = re.sub(r"^an? ", "", self.wording), ""
        is_counted = noun != self.wording
        if "zone" in kinds and (side or zone):
            noun, where = noun.removeprefix("lung "), f"{zone} zone" if zone else "lung"
            place = f"in both {where}s" if side == "both" else f"in the {side} {where}"
        elif " of " in noun and side:
            place = "on both sides" if side == "both" else f"on the {side}"
        else:
            noun = f"{side.replace('both', 'bilateral')} {noun}"
        is_plural = any(word in noun for word in ALREADY_PLURAL) or (is_counted and side == "both")
        if is_counted and is_plural:
            rest, _, last = noun.rpartition(" ")
            noun = f"{rest} {PLURALS.get(last, last + 's')}"
        noun, verb = f"{'possible' * self.hedged} {size} {noun}".strip(), "are" if is_plural else "is"
        if not self.frame:
            return f"{noun} {place}"
        if is_counted and not is_plural:
            noun = f"{'an' if noun[0] in 'aeiou' else 'a'} {noun}"
        if self.frame == "there" or self.hedged:
            return f"there {verb} {noun} {place}"
        return f"{noun} {verb} {self.frame} {place}"


def plain(finding: str, details: Details, hedged: bool = False) -> Statement:
    return Statement(finding, NAMINGS[finding].wordings.partition("|")[0], "there", details, hedged)


@lru_cache(maxsize=2**17)
def statements(sentence: str) -> tuple[Statement, ...]:
    """One for each finding that the sentence names, plainly or not. A pacemaker is also a support device."""
    found: dict[str, list[Fact]] = {}
    for fact in facts(sentence):
        if fact.status != NEGATIVE:
            found.setdefault(OBSERVATIONS[fact.observation], []).append(fact)
    for name, parent in FURTHER.items() if _ANY_MENTION.search(sentence) else ():
        if (not parent or parent in found) and _MENTIONS[name].search(sentence):
            read = facts(_MENTIONS[name].sub(_STAND_IN, sentence, count=1))
            if own := [
                one for one in read if OBSERVATIONS[one.observation] == "Pleural Other" and one.status != NEGATIVE
            ]:
                found[name] = own
    verb = re.search(r" (?:is|are) (?:(seen|present|noted|identified)\b)?", sentence)
    frame = "" if not verb else verb[1] if verb[1] and not sentence.startswith("there") else "there"
    return tuple(
        Statement(name, _wording(name, sentence), frame, _details(own), all(fact.status != POSITIVE for fact in own))
        for name, own in found.items()
    )


def _wording(finding: str, sentence: str) -> str:
    """The longest whose words the sentence has, or else the plain one."""
    wordings = NAMINGS[finding].wordings.split("|")
    fitting = [one for one in wordings if all(word[:-1] in sentence for word in one.split() if len(word) > 3)]
    return max(fitting, key=len, default=wordings[0])


def _details(own: list[Fact]) -> Details:
    """Left and right are both. Several zones or sizes are none."""
    sides, zones, sizes = ({*values} - {""} for values in zip(*(fact[2:] for fact in own), strict=True))
    side = "both" if len(sides) > 1 else min(sides, default="")
    zone, size = (min(values) if len(values) == 1 else "" for values in (zones, sizes))
    return Details(SIDES.index(side), ZONES.index(zone), SIZES.index(size))
