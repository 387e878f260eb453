"""A drafted report as a DICOM Comprehensive SR, plain or after TID 1500, filed in the study of its images."""

import re
import uuid
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
from highdicom import ContributingEquipment, sr
from pydicom import Dataset
from pydicom.sr.coding import Code

from rrg import __version__
from rrg.core.errors import UserError
from rrg.core.files import atomic
from rrg.documents import codes
from rrg.documents.report import (
    ALGORITHM,
    DRAFT,
    WITHDRAWN,
    Lineage,
    Report,
    derive,
    from_text,
    headlines,
    parameters,
    patient,
    texts,
)
from rrg.imaging.header import NAMES, NAMES_IF_SET, Header, iso_date, items, number, referenced, text

SERIES_NUMBER = 9001  # after the images, in a viewer's list
UTF_8 = "ISO_IR 192"
CONVERTED = "the names were converted to UTF-8 from the character set that the image declares"
UIDS = ("StudyInstanceUID", "SeriesInstanceUID", "SOPInstanceUID", "SOPClassUID")
COMMENT, UNITLESS = ("121106", "DCM", "Comment"), ("1", "UCUM", "no units")
TIME = re.compile(r"([01]\d|2[0-3])([0-5]\d([0-5]\d(\.\d{1,6})?)?)?")


def structured_report(
    text: str,
    headers: Sequence[Header | Dataset],
    *,
    model_id: str,
    model_hash: str,
    preference: dict[str, float],
    warnings: Sequence[str],
) -> Dataset:
    """The report joins the study of the first header, as partial, preliminary and unverified."""
    return build(*from_text(text, headers, {"id": model_id, "hash": model_hash}, preference, warnings))


def build(
    report: Report,
    headers: Sequence[Header],
    key: uuid.UUID,
    replaces: Sequence[Lineage] = (),
    mark: str = "",
    tid1500: bool = False,
) -> Dataset:
    flag = "URGENT: " if report.urgent else ""
    if WITHDRAWN in report.warning_codes:  # the images may be gone
        flag, headers = "WITHDRAWN: ", [Header(replaces[0].content)]
    if not headers:
        raise UserError("a DICOM SR needs DICOM input, whose study it joins; use the FHIR or JSON output instead")
    own_set, report = character_set(report, headers[0])
    try:
        images = list({image.SOPInstanceUID: image for image in map(evidence, headers)}.values())
        equipment = ContributingEquipment(
            ALGORITHM,
            Code("109102", "DCM", "Processing Equipment"),
            manufacturer_model_name=long_string(report.model["id"]),
            software_versions=long_string(report.model["hash"]),
            contribution_description=mark or None,
        )
        document = sr.ComprehensiveSR(
            evidence=images,
            content=measurement_report(report, images, key, headers[0]) if tid1500 else plain_report(report, images),
            previous_versions=[draft.content for draft in replaces] or None,
            series_instance_uid=uid(derive(key, "series")),
            series_number=SERIES_NUMBER,
            series_description=f"{flag}AI draft report, unverified, not for diagnosis",
            sop_instance_uid=uid(key),
            instance_number=1,
            manufacturer=ALGORITHM,
            software_versions=__version__,
            contributing_equipment=[equipment],
            content_qualification="RESEARCH",
            specific_character_set=UTF_8,
        )
    except (ValueError, TypeError, KeyError):
        raise UserError("the DICOM header's patient or study attributes are malformed; export it again") from None
    for element in document.iterall():
        if element.VR in ("DA", "TM", "DT") and element.value:
            element.value = str(element.value)  # highdicom's date objects have no form in DICOM JSON
    if own_set != UTF_8:
        del document.SpecificCharacterSet
        if own_set:
            document.SpecificCharacterSet = own_set
    return document


def character_set(report: Report, header: Header) -> tuple[str, Report]:
    """The image's own, in which its names keep their bytes even if it is the wrong one. Else UTF-8 and a warning."""
    if header.names.isascii() or header.SpecificCharacterSet == UTF_8:
        return UTF_8, report
    has_bytes = header.SpecificCharacterSet or max(header.names) <= "\xff"  # a data set in memory may hold any text
    if has_bytes and "".join([report.report, *report.warnings, *report.preference, report.model["id"]]).isascii():
        return header.SpecificCharacterSet, report
    return UTF_8, replace(report, warnings=(*report.warnings, CONVERTED))


def uid(key: uuid.UUID) -> str:
    return f"2.25.{key.int}"


def lineage(document: Any) -> Lineage | None:
    """None for anything but a draft of ours."""
    is_whole = isinstance(document, Dataset) and "ContentSequence" in document  # a file may be half copied
    if not is_whole or document.get("Manufacturer") != ALGORITHM:
        return None
    replaces = referenced(items(document, "PredecessorDocumentsSequence"))
    signed = document.get("VerificationFlag") != "UNVERIFIED"
    mark = "".join(text(one, "ContributionDescription") for one in items(document, "ContributingEquipmentSequence")[:1])
    basis = {"mark": mark} if mark else patient(Header(document))
    return Lineage(document.SOPInstanceUID, document.StudyInstanceUID, replaces, signed, basis, document)


def evidence(header: Header) -> Dataset:
    """What the report inherits from an image, without the gaps and old notations that highdicom rejects."""
    image = Dataset()
    for keyword in UIDS:
        if not getattr(header, keyword):
            raise UserError(f"the DICOM image has no {keyword}, so a DICOM SR cannot refer to it")
    for keyword in (*UIDS, *NAMES, *NAMES_IF_SET):
        if (value := getattr(header, keyword)) or keyword in NAMES:
            setattr(image, keyword, value if value.isascii() else getattr(header.dataset, keyword))
    if "DeidentificationMethod" not in image and "PatientIdentityRemoved" in image:
        del image.PatientIdentityRemoved  # the standard allows "YES" only beside a method
    time, person = header.StudyTime.replace(":", ""), patient(header)
    image.StudyDate, image.StudyTime = iso_date(header.StudyDate).replace("-", ""), time if TIME.fullmatch(time) else ""
    image.PatientBirthDate, image.PatientSex = person["PatientBirthDate"], person["PatientSex"]
    return image


def plain_report(report: Report, images: Sequence[Dataset]) -> Dataset:
    findings: list[Any] = []
    for name in report.stated:
        title = codes.SUSPECTED if name in report.possible else codes.FINDING
        finding: Any = sr.CodeContentItem(Code(*title), Code(*codes.OBSERVATIONS[name]), "CONTAINS")
        if children := [*chances(report, name, "HAS PROPERTIES"), *sites(name)]:
            finding.ContentSequence = children
        findings += [finding, *chances(report, name, "CONTAINS")]  # again, as OHIF shows no children of a code
    source = Code("121112", "DCM", "Source of Measurement")
    images = [] if WITHDRAWN in report.warning_codes else images
    root: Any = sr.ContainerContentItem(Code("18748-4", "LN", "Diagnostic Imaging Report"), False)
    root.ContentSequence = [
        text_item(("111001", "DCM", "Algorithm Name"), ALGORITHM, "HAS OBS CONTEXT"),
        text_item(("111003", "DCM", "Algorithm Version"), report.model["id"], "HAS OBS CONTEXT"),
        text_item(("111002", "DCM", "Algorithm Parameters"), parameters(report), "HAS OBS CONTEXT"),
        *narrative(report),
        *findings,
        *(sr.ImageContentItem(source, i.SOPClassUID, i.SOPInstanceUID, relationship_type="CONTAINS") for i in images),
    ]
    return root


def measurement_report(report: Report, images: Sequence[Dataset], key: uuid.UUID, first: Header) -> Dataset:
    """A measurement group for the draft, as the template needs one, and a group for each stated finding."""

    def outline(box: Sequence[float]) -> Any:
        left, top, right, bottom = box
        corners = np.array([(left, top), (right, top), (right, bottom), (left, bottom), (left, top)], float)
        size = number(first.dataset, "Columns"), number(first.dataset, "Rows")
        source = sr.SourceImageForRegion(first.SOPClassUID, first.SOPInstanceUID)
        return sr.ImageRegion("POLYLINE", corners * size, source)

    def group(name: str, **content: Any) -> Any:
        label = f"Possible {name}" if name in report.possible else name
        content["tracking_identifier"] = sr.TrackingIdentifier(uid(derive(key, name)), label)
        content["algorithm_id"] = sr.AlgorithmIdentification(ALGORITHM, report.model["id"], [parameters(report)])
        if report.regions and name in report.regions:
            region = outline(report.regions[name]["box"])
            return sr.PlanarROIMeasurementsAndQualitativeEvaluations(referenced_region=region, **content)
        sources = [sr.SourceImageForMeasurementGroup(image.SOPClassUID, image.SOPInstanceUID) for image in images]
        whole = sr.MeasurementsAndQualitativeEvaluations(source_images=sources, **content)
        whole[0].ContentSequence.append(outline((0, 0, 1, 1)))  # OHIF fails on a group without coordinates
        return whole

    groups = [group("Unverified draft")]
    for name in report.stated:
        code = Code(*codes.OBSERVATIONS[name])
        numbers = [sr.Measurement(one.name, one.value, one.unit) for one in chances(report, name, "CONTAINS")]
        hedged = {"qualitative_evaluations": [sr.QualitativeEvaluation(Code(*codes.SUSPECTED), code)]}
        named = hedged if name in report.possible else {"finding_type": code}
        groups.append(group(name, finding_sites=sites(name), measurements=numbers, **named))
    model = report.model
    device = sr.DeviceObserverIdentifyingAttributes(uid(derive(model["hash"])), ALGORITHM, model_name=model["id"])
    observer = sr.ObserverContext(sr.CodedConcept("121007", "DCM", "Device"), device)
    procedure = Code("399208008", "SCT", "Plain chest X-ray")
    (root,) = sr.MeasurementReport(sr.ObservationContext(observer_device_context=observer), procedure, groups)
    title = Code("C0034375", "UMLS", "Qualitative Evaluations")
    evaluations: Any = sr.ContainerContentItem(title, False, relationship_type="CONTAINS")
    evaluations.ContentSequence = narrative(report)
    root.ContentSequence.append(evaluations)
    return root


def chances(report: Report, name: str, relationship: str) -> list[Any]:
    """A finding's probability, if it has one."""
    if not (report.findings and name in report.findings):
        return []
    value = round(report.findings[name], 4)
    return [sr.NumContentItem(Code(*codes.PROBABILITY), value, Code(*UNITLESS), relationship_type=relationship)]


def sites(name: str) -> list[Any]:
    return [sr.FindingSite(Code(*codes.SITES[name]))] if name in codes.SITES else []


def narrative(report: Report) -> list[Dataset]:
    before, after = headlines(report)
    return [
        *(text_item(COMMENT, line) for line in (*before, DRAFT)),
        *(text_item(codes.TEXTS[name], part) for name, part in texts(report).items()),
        *(text_item(COMMENT, line) for line in (*after, *(f"Warning: {warning}" for warning in report.warnings))),
    ]


def text_item(code: tuple[str, str, str], value: str, relationship: str = "CONTAINS") -> Dataset:
    return sr.TextContentItem(Code(*code), value, relationship)


def long_string(text: str) -> str:
    """Cut to fit DICOM's LO. The content tree holds the whole value."""
    return re.sub(r"[^ -\[\]-~]", "_", text)[:64]


def write_sr(dataset: Dataset, folder: Path) -> Path:
    path = folder / f"{dataset.SOPInstanceUID}.dcm"
    with atomic(path) as scratch:
        dataset.save_as(scratch, enforce_file_format=True)
    return path
