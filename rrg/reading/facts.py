"""A report as facts: each observation that it states, doubts or denies, with its side, zone and size."""

import re
from collections.abc import Iterator
from copy import copy
from dataclasses import replace
from functools import lru_cache
from itertools import pairwise
from typing import NamedTuple

from rrg.core.observations import NEGATIVE, OBSERVATIONS
from rrg.reading import phrases
from rrg.reading.claims import ANSWER, STATUS_OF_ANSWER, Claim, Sentence, any_of
from rrg.reading.layout import statements
from rrg.reading.notation import fold

IN_THE_LUNGS = {"Lung Opacity", "Lung Lesion", "Edema", "Consolidation", "Pneumonia", "Atelectasis"}
IN_THE_PLEURA = {"Pneumothorax", "Pleural Effusion", "Pleural Other"}
SMALL_MM, LARGE_MM = 10, 30  # a nodule or mass is small under the first, and large over the second
LONGEST = 1500  # characters. A longer clause is read in pieces, as the time for one grows with the square of its length

_SHARE_A_PLACE = (IN_THE_LUNGS | IN_THE_PLEURA | {"Fracture", "blunting", "granuloma"}) - {"Edema"}
_DETAILS = {kind: any_of(patterns) for kind, patterns in phrases.DETAILS.items()}
_JOINT = re.compile(rf"[,:?-]|\b(?:{phrases.JOINS}|{phrases.EXPLAINS})\b")
_LEADS_ON, _GOES_ON = re.compile(phrases.LEADS_ON), re.compile(phrases.GOES_ON)
_EXPLAINS = re.compile(rf"\b(?:{phrases.EXPLAINS})\b")
_LISTED = re.compile(r" (?:(?:and|or|versus|vs) )*")
_MEASURE = re.compile(phrases.MEASURE)
_DISTANCE = re.compile(r" (?:above|below|from [a-z])")  # "2 cm above the hilum" is no size
_AIR_AND_FLUID = re.compile(phrases.AIR_AND_FLUID)
_CLAUSE = re.compile(rf"[^;]{{1,{LONGEST}}}(?![^;\s])|[^;]{{1,{LONGEST}}}")
_NARROWS_ALL = re.compile(phrases.NARROWS_ALL)
_COMPARES = re.compile(phrases.COMPARES)
_EXTENT, _DEGREE = re.compile(phrases.EXTENT), re.compile(phrases.DEGREE)
_FORMER_BEFORE, _FORMER_AFTER = re.compile(phrases.FORMER_BEFORE), re.compile(phrases.FORMER_AFTER)
_FIELD, _OTHER_FIELD, _STATUS_FIELD = map(re.compile, (phrases.FIELD, phrases.OTHER_FIELD, phrases.STATUS_FIELD))
# Fields have names or deny one side. "Effusion: small, on the left" is read as prose.
_FIRST_FIELD = re.compile(rf":(?={phrases.FIELD})(?=[\w ]+[:-]|(?=.*(?:left|right)).*\b(?:none|absent))")
_NEXT_FIELD = re.compile(rf"(?:,|(?<!left)(?<!right|upper|lower)(?<!middle) (?=\w+:))(?={phrases.FIELD})|,(?=[\w ]+:)")
_FIELD_NAME = re.compile(r"[\w ]+[:?-]|(?:left|right) ")

Span = tuple[int, int]
Details = list[tuple[str, str]]


class Fact(NamedTuple):
    observation: int  # an index into OBSERVATIONS
    status: int
    side: str = ""  # the patient's left or right, or both
    zone: str = ""  # upper, middle or lower
    size: str = ""  # small, moderate or large


@lru_cache(maxsize=2**12)
def facts(text: str) -> tuple[Fact, ...]:
    """In reading order. "Small left and large right effusions" gives one for each place."""
    return tuple(
        Fact(OBSERVATIONS.index(claim.finding), claim.status, *place)
        for claim in claims_of(text)
        if claim.finding in OBSERVATIONS
        for place in _grouped(claim.details)
    )


def sides_and_zones(details: Details) -> frozenset[str]:
    """With `both` as left and right."""
    found = frozenset(value for kind, value in details if kind != "size")
    return found - {"both"} | {"left", "right"} if "both" in found else found


def compares_with_prior(text: str) -> bool:
    return _COMPARES.search(" ".join(text.lower().split())) is not None


def claims_of(report: str) -> list[Claim]:
    return [claim for sentence in sentences_of(report) for claim in sentence.claims]


@lru_cache(maxsize=2**12)  # a sampled report is labelled and searched for flaws in the same step
def sentences_of(report: str) -> list[Sentence]:
    return [sentence for _, sentence in read_all(fold(report))]


def read_all(folded: str) -> Iterator[tuple[int, Sentence]]:
    """The sentences of a folded report, each with its offset."""
    found: list[tuple[int, str, list[Sentence]]] = []
    for start, end in statements(folded):
        for clause in _CLAUSE.finditer(folded, start, end):
            for offset, text in _fields_apart(clause[0].rstrip()):
                sentence = read(text)
                if found and not sentence.claims and _FIELD.match(sentence.marked) and _as_title(found[-1][1]).claims:
                    found[-1][2].append(sentence)
                else:
                    found.append((clause.start() + offset, text, []))
    return ((offset, _filled_in(text, fields) if fields else read(text)) for offset, text, fields in found)


def _as_title(text: str) -> Sentence:
    return read(text.rstrip(": \t\r\n*-"))


def _fields_apart(text: str) -> list[tuple[int, str]]:
    """A clause such as "Effusion: right: none, left: large" in three pieces, each with its offset."""
    whole = read(text)
    for first in _FIRST_FIELD.finditer(whole.marked):
        cuts = [first.end(), *(cut.end() for cut in _NEXT_FIELD.finditer(whole.marked, first.end()))]
        starts = [0, *(whole.span(cut, cut)[0] for cut in cuts)]
        if _as_title(text[: starts[1]]).claims:
            return [(start, text[start:end]) for start, end in pairwise([*starts, len(text)])]
    return [(0, text)]


def _filled_in(text: str, fields: list[Sentence]) -> Sentence:
    """A title with what the fields under it say of its last finding, or of all in a bare "Effusion or edema:"."""
    title = copy(_as_title(text))
    has_colon = title.text != text
    fields = [field for field in fields if not _OTHER_FIELD.match(field.marked)]
    if not has_colon:  # "Cardiomegaly. Right: clear" speaks of a lung
        fields = [field for field in fields if not re.search("clear|normal", field.words)]
    last = 0 if has_colon else max(claim.start for claim in title.claims)
    title.claims = [
        filled
        for claim in title.claims
        for filled in (_answered(claim, fields, has_colon) if claim.start >= last else [claim])
    ]
    return title


def _answered(claim: Claim, fields: list[Sentence], has_colon: bool) -> list[Claim]:
    """What "Right: none" denies is not stated, unless another field or the title itself gives it a place or size."""
    stated, denied = replace(claim, details=[*claim.details]), []
    stands = bool(claim.details)
    for field in fields:
        name = _FIELD_NAME.match(field.marked)
        answer = ANSWER.match(field.words, name.end() if name else 0)
        status = STATUS_OF_ANSWER[str(answer.lastgroup)] if answer else stated.status
        details = _details(read(f"{field.text} lung"), claim, [(0, len(field.words))])  # for "Zone: lower"
        if status == NEGATIVE and details:
            denied.append(replace(claim, status=NEGATIVE, details=details))
        elif status != NEGATIVE or _STATUS_FIELD.match(field.marked) or (has_colon and not (stands or denied)):
            stated.status, stands = status, status != NEGATIVE or not denied
            stated.details += details
    return [stated, *denied] if stands or not denied else denied


@lru_cache(maxsize=2**15)
def read(text: str) -> Sentence:
    """One sentence, with the context and the details of its claims."""
    sentence = Sentence(text)
    claims = sorted(sentence.claims, key=lambda claim: claim.start)
    if not claims:
        return sentence
    for claim, spans in zip(claims, _descriptions(sentence, claims), strict=True):
        narrowing = _NARROWS_ALL.findall(sentence.words, 0, claim.start) if claim.status == NEGATIVE else []
        claim.context = " ".join([*(sentence.words[start:end] for start, end in spans), *narrowing])
        claim.details = _details(sentence, claim, spans)
    _share_places(sentence, claims)
    for claim in claims:
        if claim.status != NEGATIVE and _AIR_AND_FLUID.match(sentence.words, claim.start):
            sentence.claims.append(replace(claim, finding="Pleural Effusion"))
    return sentence


def _descriptions(sentence: Sentence, claims: list[Claim]) -> list[list[Span]]:
    """The phrases that describe each claim: its own, and those beside it that name no finding."""
    owned: list[list[Span]] = []
    waiting: list[Span] = []  # such as "small left" in "small left and large right effusions"
    follows = trails = False  # whether the last claim is still the subject, and whether a place came after it
    for start, end, claim in _phrases(sentence, claims):
        words = sentence.words[start:end].strip() + " "
        if claim:
            follows, trails = True, bool(details_in(sentence.words, claim.end, end))
            owned.append([*waiting, (start, end)])
            waiting = []
        elif _GOES_ON.match(words):
            (owned[-1] if follows else waiting).append((start, end))
        elif _LEADS_ON.search(words):
            (owned[-1] if follows and trails else waiting).append((start, end))
        else:  # it is about something else
            follows, waiting = False, []
    if follows:
        owned[-1] += waiting
    return owned


def _phrases(sentence: Sentence, claims: list[Claim]) -> Iterator[tuple[int, int, Claim | None]]:
    """The sentence cut at its joints, and between claims that have none. Each phrase comes with its claim, if any."""
    start, searched, held = 0, 0, None
    for claim in [*claims, None]:
        limit = claim.start if claim else len(sentence.words)
        joints = [joint.span() for joint in _JOINT.finditer(sentence.marked, searched, limit)]
        if claim and held and not joints:
            cut = limit if _GOES_ON.match(sentence.words, searched + 1, limit) else searched
            joints = [(max(cut, searched), min(cut, limit))]  # two may overlap: "heart and mediastinum are normal"
        for end, following in joints:
            yield start, end, held
            start, held = following, None
        if claim:
            searched, held = claim.end, claim
    yield start, len(sentence.words), held


def _details(sentence: Sentence, claim: Claim, spans: list[Span]) -> Details:
    is_part = claim.finding == "Cardiomegaly" or claim.kind == "part"
    is_measured = claim.finding == "Lung Lesion"
    words = _present(sentence.words if is_measured else re.sub(r"[cm]m\b", "__", sentence.words), spans[-1][1])
    if claim.kind != "part":
        words = _DEGREE.sub(lambda degree: _blank(degree) if _EXTENT.search(degree[0]) else degree[0], words)
    found = [detail for span in spans for detail in details_in(words, *span)]
    if is_part:  # "a large heart" says no more than "enlarged"
        return [detail for detail in found if detail[0] == "size" and "large" not in claim.context.split()]
    if claim.finding == "Support Devices":  # its side is where it enters, and not where its tip lies
        sides = [detail for detail in found if detail[0] == "side"]
        return [] if sentence.words.startswith("tip", claim.start) else sides[:1]
    if is_measured and "size" not in dict(found):
        sizes = (size.span() for span in spans for size in _EXTENT.finditer(words, *span))
        written = (sentence.span(start, end) for start, end in sizes if not _DISTANCE.match(words, end))
        return found + _measured(" ".join(sentence.text[max(0, start - 1) : end] for start, end in written))
    return found


def _present(words: str, end: int) -> str:
    """The words with each former size blanked, as in "previously large" and "the large effusion is now small"."""

    def kept(size: re.Match[str]) -> str:
        former = _FORMER_BEFORE.search(words, 0, size.start()) or _FORMER_AFTER.match(words, size.end(), end)
        return _blank(size) if former else size[0]

    return _EXTENT.sub(kept, words)


def _blank(match: re.Match[str]) -> str:
    return "_" * len(match[0])


def details_in(words: str, start: int, end: int) -> Details:
    """The sides, zones and sizes in a stretch. What follows it may decide one, as in "upper and lower lobes"."""
    matches = [
        (match.start(), kind, str(match.lastgroup))
        for kind, pattern in _DETAILS.items()
        for match in pattern.finditer(words, start, end + 40)
        if match.start() < end and match.lastgroup != "ignore"
    ]
    return [(kind, value) for _, kind, value in sorted(matches)]


def _measured(text: str) -> Details:
    lengths = [float(number) * (10 if unit == "c" else 1) for number, unit in _MEASURE.findall(text.lower())]
    if not lengths:
        return []
    return [("size", "small" if max(lengths) < SMALL_MM else "large" if max(lengths) > LARGE_MM else "moderate")]


def _share_places(sentence: Sentence, claims: list[Claim]) -> None:
    if explained := _EXPLAINS.search(sentence.words, 0, claims[0].start):  # "left rib deformity, likely a fracture"
        _lend(details_in(sentence.words, 0, explained.start()), claims[0])
    for first, second in pairwise(claims):
        gap = sentence.marked[first.end : second.start]
        if {first.finding, second.finding} - _SHARE_A_PLACE or [first.status, second.status].count(NEGATIVE) == 1:
            continue
        if _LISTED.fullmatch(gap) or _EXPLAINS.search(gap):  # "left basilar opacity, likely atelectasis"
            _lend(first.details, second)
        if _LISTED.fullmatch(gap):  # "atelectasis or scarring at the left base"
            _lend(second.details, first)


def _lend(placed: Details, claim: Claim) -> None:
    """Give a claim without a side that of its neighbour, and in the lung its zone too."""
    own = dict(claim.details)
    if claim.finding in _SHARE_A_PLACE and "side" not in own:
        kinds = ("side", "zone") if claim.finding in IN_THE_LUNGS and "zone" not in own else ("side",)
        claim.details += dict.fromkeys(detail for detail in placed if detail[0] in kinds)


def _grouped(details: Details) -> list[tuple[str, str, str]]:
    """Triples of side, zone and size. A kind said again starts the next, and what is said only once holds for all."""
    groups: list[dict[str, str]] = [{}]
    for kind, value in details:
        if groups[-1].get(kind, value) != value:
            groups.append({})
        groups[-1][kind] = value
    distinct = set(details)
    shared = {kind: value for kind, value in distinct if sum(kind == other for other, _ in distinct) == 1}
    sides: dict[tuple[str, str], str] = {}
    side = ""
    for group in (shared | group for group in groups):
        side, rest = group.get("side", side), (group.get("zone", ""), group.get("size", ""))
        sides[rest] = side if sides.get(rest, side) in (side, "") else "both"
    return [(side, *rest) for rest, side in sides.items()]
