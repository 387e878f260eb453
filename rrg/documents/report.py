"""The Report, and what the DICOM SR and the FHIR resource both make of it: its texts and its key."""

from __future__ import annotations

import json
import uuid
from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, NamedTuple

from rrg.core.errors import UserError
from rrg.core.observations import NO_FINDING, OBSERVATIONS, POSITIVE, UNCERTAIN
from rrg.imaging.header import Header, check_patient, iso_date
from rrg.imaging.images import silence_parsers
from rrg.reading.rules import RuleLabeler

if TYPE_CHECKING:
    from pydicom import Dataset

ALGORITHM = "mpo-rrg"
DRAFT = "Draft written by an algorithm and not verified by a radiologist. Research software, not for diagnosis."
WITHDRAWN = "withdrawn"  # the warning's code in a document that takes a draft back


@dataclass(frozen=True)
class Report:
    """An unverified draft for a radiologist, never a diagnosis."""

    report: str
    preference: dict[str, float]
    score: float  # the text's log-probability under the model, which is no measure of its truth
    warnings: tuple[str, ...]
    tokens: tuple[int, ...]
    model: dict[str, str]  # id and hash
    findings: dict[str, float] | None = None  # each observation's probability, if the export gives them
    stated: tuple[str, ...] = ()  # the observations that the text names, plainly or as possible
    warning_codes: tuple[str, ...] = ()  # one for each of `warnings`
    sections: dict[str, str] | None = None  # `report` as findings and impression, if the model writes both
    indication: str | None = None  # what the model was given, if it reads one
    regions: dict[str, dict[str, Any]] | None = None  # each stated finding's box and side, if the export has maps
    possible: tuple[str, ...] = ()  # those of `stated` that are hedged
    undecided: tuple[str, ...] = ()  # those that the model could neither state nor deny
    urgent: tuple[str, ...] = ()  # those for which the study should be read first, whatever the preference
    accession: str | None = None  # the DICOM study's accession number


class Lineage(NamedTuple):
    """Of a draft that was written earlier."""

    uid: str
    study: str
    replaces: list[str]
    signed: bool  # someone has verified it, so it is theirs
    basis: dict[str, str]  # what it records of `chain.basis`
    content: Any


def from_text(
    text: str,
    sources: Sequence[Header | Dataset],
    model: dict[str, str],
    preference: dict[str, float],
    warnings: Sequence[str],
) -> tuple[Report, list[Header], uuid.UUID]:
    """A caller's own text, with its headers and its key. Without a header nothing tells two studies apart."""
    silence_parsers()
    headers = [source if isinstance(source, Header) else Header(source) for source in sources]
    check_patient(headers)
    report = Report(text, preference, 0.0, tuple(warnings), (), model, stated=stated(text), possible=possible(text))
    images = [header.identity for header in headers]
    return report, headers, derive(images, parameters(report), text) if images and all(images) else uuid.uuid4()


def parameters(report: Report) -> str:
    weights = ",".join(f"{name}={weight:.4g}" for name, weight in report.preference.items())
    return f"preference {weights}; model hash {report.model['hash']}"


def headlines(report: Report) -> tuple[list[str], list[str]]:
    """The lines that stand before the text, and after it."""
    urgent = [f"URGENT: read this study first, for {', '.join(report.urgent)}"] if report.urgent else []
    return urgent, [f"UNDECIDED: {', '.join(report.undecided)}"] if report.undecided else []


def patient(header: Header) -> dict[str, str]:
    """What is not in a UID, as an SR holds it."""
    sex, born = header.PatientSex.upper(), iso_date(header.PatientBirthDate).replace("-", "")
    sex = sex if sex in ("M", "F", "O") else ""
    return {"IssuerOfPatientID": header.IssuerOfPatientID, "PatientBirthDate": born, "PatientSex": sex}


def texts(report: Report) -> dict[str, str]:
    """The whole and its parts, by their names in codes.TEXTS. Neither standard allows an empty one."""
    if not report.report.strip():
        raise UserError("the report is empty, which a standard report cannot hold; use the text or JSON output")
    return {"report": report.report} | {name: text for name, text in (report.sections or {}).items() if text}


def derive(*parts: object) -> uuid.UUID:
    """A change in this would give every stored draft a twin."""
    return uuid.uuid5(uuid.NAMESPACE_OID, json.dumps([ALGORITHM, *parts], default=str))


def stated(text: str) -> tuple[str, ...]:
    """The observations that a text names, plainly or as possible."""
    return _labelled(text, POSITIVE, UNCERTAIN)


def possible(text: str) -> tuple[str, ...]:
    return _labelled(text, UNCERTAIN)


def _labelled(text: str, *statuses: int) -> tuple[str, ...]:
    (labels,) = RuleLabeler()([text])
    return tuple(name for name, label in zip(OBSERVATIONS[:NO_FINDING], labels, strict=False) if label in statuses)
