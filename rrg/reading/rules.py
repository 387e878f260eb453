"""A labeler that needs no download: mentions of the 14 observations, with the scope of negation and uncertainty.

A raw report and its tokens under the default cleaning get the same labels.
"""

import re
from collections.abc import Sequence
from functools import lru_cache
from hashlib import sha256
from pathlib import Path
from typing import NamedTuple

import numpy as np

from rrg.core.observations import BLANK, NEGATIVE, NO_FINDING, OBSERVATIONS, POSITIVE, SUPPORT_DEVICES, UNCERTAIN
from rrg.reading import phrases
from rrg.reading.claims import Claim, Sentence, any_of
from rrg.reading.facts import IN_THE_LUNGS, IN_THE_PLEURA, facts, read_all, sentences_of, sides_and_zones
from rrg.reading.layout import CACHED
from rrg.reading.notation import fold_with_origins

STRENGTH = {BLANK: 0, NEGATIVE: 1, UNCERTAIN: 2, POSITIVE: 3}  # the strongest mention gives the label
AIRSPACE = {"Consolidation", "Pneumonia"}
ACUTE = {"Edema", "Consolidation", "Pneumonia", "Pneumothorax", "Pleural Effusion", "Lung Opacity"}

_MODULES = ("notation", "layout", "phrases", "claims", "facts", "rules")
_INDEX = {name: index for index, name in enumerate(OBSERVATIONS)}
_QUALIFIER = any_of(phrases.QUALIFIERS)
_VERDICT = any_of(phrases.VERDICTS)


class Mention(NamedTuple):
    observation: int  # an index into OBSERVATIONS
    status: int
    start: int  # text[start:end] is the phrase
    end: int


class RuleLabeler:
    name = "rules"

    @property
    def version(self) -> str:
        """A hash of the source that reads a report, so that no change to the rules can leave it as it was."""
        source = b"".join(Path(__file__).with_name(f"{module}.py").read_bytes() for module in _MODULES)
        return sha256(source).hexdigest()[:16]

    def __call__(self, texts: Sequence[str]) -> np.ndarray:
        return np.array([_label(text) for text in texts], dtype=np.int8).reshape(-1, len(OBSERVATIONS))


def _label(text: str) -> list[int]:
    labels = [BLANK] * len(OBSERVATIONS)
    for fact in facts(text):
        if STRENGTH[fact.status] > STRENGTH[labels[fact.observation]]:
            labels[fact.observation] = fact.status
    if {POSITIVE, UNCERTAIN}.isdisjoint(labels[:SUPPORT_DEVICES]):  # CheXpert's definition
        labels[NO_FINDING] = POSITIVE
    return labels


def mentions(text: str) -> list[Mention]:
    """Every mention in reading order. Two may overlap, as in "the heart and mediastinum are normal"."""
    folded, origin = fold_with_origins(text)
    found = []
    for offset, sentence in read_all(folded):
        for claim in sentence.claims:
            if claim.finding in _INDEX:
                start, end = sentence.span(claim.start, claim.end)
                span = origin[offset + start], origin[offset + end - 1] + 1
                found.append(Mention(_INDEX[claim.finding], claim.status, *span))
    return sorted(found, key=lambda mention: mention.start)


class _Said(NamedTuple):
    """A claim as far as it can contradict another."""

    finding: str
    kind: str
    qualifiers: frozenset[str | None]  # its sides and zones, and keys of phrases.QUALIFIERS


def contradictions(text: str) -> int:
    """How many observations a report both states and denies. One device may go while another stays."""
    stated = {said for sentence in sentences_of(text) for said in _stated(sentence)}
    if not stated:
        return 0
    negatives, verdicts = _negatives(text)
    denied = [said for said in stated if any(_rules_out(denial, said) for denial in negatives)]
    overruled = [said for said in stated if any(_overrules(verdict, said) for verdict in verdicts)]
    return len({said.finding for said in denied + overruled})


@lru_cache(maxsize=2**14)
def denials(text: str) -> frozenset[int]:
    """The observations that a text denies, outright or by a summary, even if only for one side or size."""
    negatives, verdicts = _negatives(text)
    denied = {denial.finding for denial in negatives}
    return frozenset(
        index
        for index, finding in enumerate(OBSERVATIONS[:SUPPORT_DEVICES])
        if finding in denied or any(_overrules(verdict, _Said(finding, "", frozenset())) for verdict in verdicts)
    )


@lru_cache(maxsize=CACHED)
def _stated(sentence: Sentence) -> tuple[_Said, ...]:
    claims = (claim for claim in sentence.claims if _INDEX.get(claim.finding, NO_FINDING) < SUPPORT_DEVICES)
    return tuple(_said(claim, claim.finding) for claim in claims if claim.status == POSITIVE)


@lru_cache(maxsize=CACHED)
def _denied(sentence: Sentence) -> tuple[_Said, ...]:
    said = (_said(claim, finding) for claim in sentence.claims if claim.status == NEGATIVE for finding in _reach(claim))
    return tuple(denial for denial in said if "rest" not in denial.qualifiers)  # "otherwise clear" denies nothing


def _negatives(text: str) -> tuple[set[_Said], set[str | None]]:
    """The denials and the verdicts."""
    found = sentences_of(text)
    return {said for sentence in found for said in _denied(sentence)}, {_verdict(sentence.words) for sentence in found}


def _said(claim: Claim, finding: str) -> _Said:
    places = sides_and_zones(claim.details)
    if claim.status == NEGATIVE and places >= {"left", "right"}:  # "clear bilaterally" is narrowed to neither
        places -= {"left", "right"}
    return _Said(finding, claim.kind, _qualifiers(claim.context) | places)


def _rules_out(denial: _Said, statement: _Said) -> bool:
    """A denial reaches a statement only if all that narrows it (side, size, age) is true of the statement."""
    narrowed_to, described_as = denial.qualifiers, statement.qualifiers
    if statement.finding != denial.finding:
        return False
    if denial.kind == "part" or statement.kind == "part":
        return True
    if "hidden" in narrowed_to:
        return False
    if statement.finding in AIRSPACE:
        described_as |= {"alveolar"}
    if described_as.isdisjoint({"not_focal", "interstitial", "old"}):
        described_as |= {"focal"}
    return narrowed_to - {"not_focal", "old"} <= described_as


def _reach(denial: Claim) -> set[str]:
    if denial.kind == "clear":
        return IN_THE_LUNGS
    if denial.kind == "part" and re.search("cardio ?mediastin", denial.context):
        return {denial.finding, "Cardiomegaly"}
    if denial.finding in ("Lung Opacity", "Consolidation"):
        return {denial.finding, *AIRSPACE}
    return {denial.finding}


@lru_cache(maxsize=CACHED)
def _verdict(words: str) -> str | None:
    """What a sentence says of the study, the bones or the pleura as a whole: a key of VERDICTS, or nothing."""
    found = _VERDICT.search(words)
    if not found or _qualifiers(words) & {"rest", "hidden"}:
        return None
    if found.lastgroup != "normal_bones" and re.search(phrases.OUTSIDE_THE_CHEST, words):
        return None
    return found.lastgroup


def _overrules(verdict: str | None, statement: _Said) -> bool:
    finding, _, described_as = statement
    match verdict:
        case "normal_bones":
            return finding == "Fracture" and "old" not in described_as
        case "clear_pleura":
            return finding in IN_THE_PLEURA
        case "no_acute":
            vague = finding == "Lung Opacity" and described_as & {"not_focal", "interstitial"}
            acute = "acute" in described_as if finding == "Fracture" else finding in ACUTE and not vague
            return acute and "old" not in described_as
    return verdict == "normal"


@lru_cache(maxsize=2**16)
def _qualifiers(context: str) -> frozenset[str | None]:
    return frozenset(match.lastgroup for match in _QUALIFIER.finditer(context))
