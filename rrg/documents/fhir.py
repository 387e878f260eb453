"""A drafted report as a FHIR R4 DiagnosticReport, in plain dicts."""

from __future__ import annotations

import base64
import html
import uuid
from collections.abc import Sequence
from datetime import UTC, datetime
from typing import TYPE_CHECKING, Any

from rrg import __version__
from rrg.documents import codes
from rrg.documents.report import ALGORITHM, DRAFT, WITHDRAWN, Lineage, Report, from_text, headlines, parameters, texts
from rrg.imaging.header import Header, iso_date

if TYPE_CHECKING:
    from pydicom import Dataset

SYSTEMS = {
    "SCT": "http://snomed.info/sct",
    "DCM": "http://dicom.nema.org/resources/ontology/DCM",
    "LN": "http://loinc.org",
    "v2-0074": "http://terminology.hl7.org/CodeSystem/v2-0074",
    "v2-0203": "http://terminology.hl7.org/CodeSystem/v2-0203",
    "v3-ActPriority": "http://terminology.hl7.org/CodeSystem/v3-ActPriority",
}
LINKS = ("subject", "basedOn", "effectiveDateTime", "imagingStudy")
REPLACES = "http://hl7.org/fhir/StructureDefinition/diagnosticReport-replaces"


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
    return build(*from_text(text, headers, {"id": model_id, "hash": model_hash}, preference, warnings))


def build(
    report: Report,
    headers: Sequence[Header],
    key: uuid.UUID,
    replaces: Sequence[Lineage] = (),
    mark: str = "",
    name: str = "",
) -> dict[str, Any]:
    """`name` is for a study that has no DICOM header."""
    author = f"{ALGORITHM} {__version__}, model {report.model['id']}; {parameters(report)}"
    parts = [f"{part.upper()}: {text}" for part, text in texts(report).items() if part != "report"] or [report.report]
    before, after = headlines(report)
    paragraphs = [*before, DRAFT, *parts, *after, *(f"Warning: {warning}" for warning in report.warnings), author]
    body = "".join(f"<p>{html.escape(paragraph)}</p>" for paragraph in paragraphs)
    plain = base64.b64encode("\n\n".join(paragraphs).encode()).decode()
    device = {
        "resourceType": "Device",
        "id": "model",
        "deviceName": [{"name": ALGORITHM, "type": "model-name"}],
        "version": [{"value": report.model["id"]}, {"type": {"text": "software"}, "value": __version__}],
        "note": [{"text": note} for note in (parameters(report), mark) if note],
    }
    linked = links(headers) if headers else {}
    if is_withdrawal := WITHDRAWN in report.warning_codes:  # the images may be gone
        linked = {field: replaces[0].content.get(field) for field in LINKS}
    if name:
        linked.setdefault("imagingStudy", [{"type": "ImagingStudy", "identifier": {"value": name}}])
    results = observations(report, linked.get("subject"))
    resource = {
        "resourceType": "DiagnosticReport",
        "id": uid(key),
        "text": {"status": "generated", "div": f'<div xmlns="http://www.w3.org/1999/xhtml">{body}</div>'},
        "contained": [device, *results],
        "extension": [{"url": REPLACES, "valueReference": {"identifier": identifier(old.uid)}} for old in replaces],
        "identifier": [identifier(uid(key))],  # a server replaces the id of a resource that is posted
        "status": "cancelled" if is_withdrawal else "partial",  # "preliminary" would claim that someone has verified it
        "category": [
            concept("RAD", "v2-0074", "Radiology"),
            *[concept("UR", "v3-ActPriority", "urgent")] * bool(report.urgent),
        ],
        "code": concept("18748-4", "LN", "Diagnostic imaging study"),
        **linked,
        "issued": datetime.now(UTC).isoformat(timespec="seconds"),
        "result": [{"reference": f"#{result['id']}"} for result in results],
        "conclusion": report.report,
        "conclusionCode": [one["valueCodeableConcept"] for one in results if one["code"] == concept(*codes.FINDING)],
        "presentedForm": [{"contentType": "text/plain; charset=utf-8", "data": plain}],
    }
    return {key: value for key, value in resource.items() if value}  # FHIR forbids empty lists


def observations(report: Report, subject: dict[str, Any] | None) -> list[dict[str, Any]]:
    """The text, its parts and the stated findings. They name the Device, which cannot be a report's performer."""
    found = [
        {"id": name, "code": concept(*codes.TEXTS[name]), "valueString": text} for name, text in texts(report).items()
    ]
    for name in report.stated:
        title, label = (codes.SUSPECTED, f"Possible {name}") if name in report.possible else (codes.FINDING, name)
        finding: dict[str, Any] = {"id": name.lower().replace(" ", "-"), "code": concept(*title)}
        finding["valueCodeableConcept"] = concept(*codes.OBSERVATIONS[name]) | {"text": label}
        if name in codes.SITES:
            finding["bodySite"] = concept(*codes.SITES[name])
        if report.findings and name in report.findings:
            number = {"value": round(report.findings[name], 4), "system": "http://unitsofmeasure.org", "code": "1"}
            finding["component"] = [{"code": concept(*codes.PROBABILITY), "valueQuantity": number}]
        found.append(finding)
    # Unlike a report's, an Observation's "preliminary" allows unverified data.
    common = {"resourceType": "Observation", "status": "preliminary", "device": {"reference": "#model"}}
    return [common | observation | ({"subject": subject} if subject else {}) for observation in found]


def uid(key: uuid.UUID) -> str:
    return str(key)


def identifier(own: str) -> dict[str, str]:
    return {"system": "urn:ietf:rfc:3986", "value": f"urn:uuid:{own}"}


def lineage(document: Any) -> Lineage | None:
    """None for anything but a draft of ours on a DICOM study. It may have come back from a server, under another id."""
    match document:
        case {
            "id": own,
            "status": status,
            "contained": [{"deviceName": [{"name": maker}], "note": [_, *marks]}, *_],
            "imagingStudy": [{"identifier": {"system": "urn:dicom:uid", "value": study}}, *_],
        } if maker == ALGORITHM:
            named = [item["valueReference"] for item in document.get("extension", []) if item.get("url") == REPLACES]
            issuer = document.get("subject", {}).get("identifier", {}).get("assigner", {}).get("display", "")
            basis = {"mark": marks[0]["text"]} if marks else {"IssuerOfPatientID": issuer}
            replaces = [uid_in([old.get("identifier", {})], old.get("reference", "")) for old in named]
            own, signed = uid_in(document.get("identifier", []), own), status not in ("partial", "cancelled")
            return Lineage(own, study.removeprefix("urn:oid:"), replaces, signed, basis, document)
    return None


def uid_in(identifiers: Sequence[dict[str, str]], address: str) -> str:
    """Release 2 wrote no identifiers."""
    values = (one["value"] for one in identifiers if one.get("value", "").startswith("urn:uuid:"))
    return next(values, address).removeprefix("urn:uuid:").removeprefix("DiagnosticReport/")


def concept(code: str, scheme: str, display: str) -> dict[str, Any]:
    return {"coding": [{"system": SYSTEMS[scheme], "code": code, "display": display}]}


def links(headers: Sequence[Header]) -> dict[str, Any]:
    """What the headers say of the patient and the examination. FHIR forbids empty values."""
    first = headers[0]
    subject: dict[str, Any] = {}
    if patient := first.PatientID:
        subject["identifier"] = {"type": concept("MR", "v2-0203", "Medical record number"), "value": patient}
        if issuer := first.IssuerOfPatientID:
            subject["identifier"]["assigner"] = {"display": issuer}
    if not first.is_garbled and (name := display_name(first.PatientName)):
        subject["display"] = name
    accession = first.AccessionNumber
    order = {"type": concept("ACSN", "v2-0203", "Accession ID"), "value": accession}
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
