"""A drafted report as a FHIR R4 DiagnosticReport, in plain dicts."""

from __future__ import annotations

import base64
import html
import uuid
from collections.abc import Sequence
from datetime import UTC, datetime
from typing import TYPE_CHECKING, Any

from rrg import __version__
from rrg.header import Header, iso_date
from rrg.standards import ALGORITHM, DRAFT, checked_headers, parameters

if TYPE_CHECKING:
    from pydicom import Dataset

HL7 = "http://terminology.hl7.org/CodeSystem"


def diagnostic_report(
    text: str,
    headers: Sequence[Header | Dataset],
    *,
    model_id: str,
    model_hash: str,
    preference: dict[str, float],
    warnings: Sequence[str],
) -> dict[str, Any]:
    """Patient, order and study are named by their identifiers, for the receiving server to resolve."""
    records = checked_headers(text, headers)
    settings = parameters(model_hash, preference)
    author = f"{ALGORITHM} {__version__}, model {model_id}; {settings}"
    paragraphs = [DRAFT, text, *(f"Warning: {warning}" for warning in warnings), author]
    body = "".join(f"<p>{html.escape(paragraph)}</p>" for paragraph in paragraphs)
    now = datetime.now(UTC).isoformat(timespec="seconds")
    device = {
        "resourceType": "Device",
        "id": "model",
        "deviceName": [{"name": ALGORITHM, "type": "model-name"}],
        "version": [{"value": model_id}, {"type": {"text": "software"}, "value": __version__}],
        "note": [{"text": settings}],
    }
    # A Device cannot be a report's performer, so a Provenance names it. Its target "#" is the report.
    provenance = {
        "resourceType": "Provenance",
        "id": "provenance",
        "target": [{"reference": "#"}],
        "recorded": now,
        "agent": [{"who": {"reference": "#model"}}],
    }
    return {
        "resourceType": "DiagnosticReport",
        "id": str(uuid.uuid4()),
        "text": {"status": "generated", "div": f'<div xmlns="http://www.w3.org/1999/xhtml">{body}</div>'},
        "contained": [device, provenance],
        "status": "partial",  # "preliminary" would claim that someone has verified it
        "category": [concept(f"{HL7}/v2-0074", "RAD", "Radiology")],
        "code": concept("http://loinc.org", "18748-4", "Diagnostic imaging study"),
        **(links(records) if records else {}),
        "issued": now,
        "conclusion": text,
        "presentedForm": [
            {
                "contentType": "text/plain; charset=utf-8",
                "data": base64.b64encode("\n\n".join(paragraphs).encode()).decode(),
            }
        ],
    }


def concept(system: str, code: str, display: str) -> dict[str, Any]:
    return {"coding": [{"system": system, "code": code, "display": display}]}


def links(headers: Sequence[Header]) -> dict[str, Any]:
    """What the headers say of the patient and the examination. FHIR forbids empty values."""
    first = headers[0]
    subject: dict[str, Any] = {}
    if patient := first.PatientID:
        subject["identifier"] = {"type": concept(f"{HL7}/v2-0203", "MR", "Medical record number"), "value": patient}
        if issuer := first.IssuerOfPatientID:
            subject["identifier"]["assigner"] = {"display": issuer}
    if name := display_name(first.PatientName):
        subject["display"] = name
    accession = first.AccessionNumber
    order = {"type": concept(f"{HL7}/v2-0203", "ACSN", "Accession ID"), "value": accession}
    studies = dict.fromkeys(uid for header in headers if (uid := header.StudyInstanceUID))
    fields = {
        "subject": subject and {"type": "Patient", **subject},
        "basedOn": accession and [{"type": "ServiceRequest", "identifier": order}],
        "effectiveDateTime": iso_date(first.StudyDate),  # a time needs a zone, which headers rarely give
        "imagingStudy": [
            {"type": "ImagingStudy", "identifier": {"system": "urn:dicom:uid", "value": f"urn:oid:{uid}"}}
            for uid in studies
        ],
    }
    return {key: value for key, value in fields.items() if value}


def display_name(name: str) -> str:
    """`Yamada^Tarou=山田^太郎` becomes `Yamada, Tarou / 山田, 太郎`."""
    spellings = []
    for spelling in name.split("="):
        family, _, rest = spelling.partition("^")
        spellings.append(", ".join(filter(None, [family, " ".join(rest.replace("^", " ").split())])))
    return " / ".join(filter(None, spellings))
