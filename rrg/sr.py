"""A drafted report as a DICOM Comprehensive SR, filed in the study of its images."""

from __future__ import annotations

import re
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from rrg import __version__
from rrg.errors import UserError
from rrg.files import atomic
from rrg.header import Header, iso_date
from rrg.standards import ALGORITHM, DRAFT, checked_headers, parameters

if TYPE_CHECKING:
    from pydicom import Dataset

SERIES_NUMBER = 9001  # after the images, in a viewer's list
UIDS = ("StudyInstanceUID", "SeriesInstanceUID", "SOPInstanceUID", "SOPClassUID")
ALWAYS_COPIED = ("PatientID", "PatientName", "AccessionNumber", "StudyID", "ReferringPhysicianName")
COPIED_IF_SET = ("IssuerOfPatientID", "StudyDescription", "PatientIdentityRemoved", "DeidentificationMethod")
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
    if not headers:
        raise UserError("a DICOM SR needs DICOM input, whose study it joins; use the FHIR or JSON output instead")
    records = checked_headers(text, headers)
    import highdicom
    from pydicom.sr.coding import Code

    if tuple(map(int, highdicom.__version__.split(".")[:2])) < (0, 28):
        raise UserError(f"a DICOM SR needs highdicom 0.28 or later, not {highdicom.__version__}; upgrade it")
    try:
        images = list({image.SOPInstanceUID: image for image in map(evidence, records)}.values())
        equipment = highdicom.ContributingEquipment(
            ALGORITHM,
            Code("109102", "DCM", "Processing Equipment"),
            manufacturer_model_name=long_string(model_id),
            software_versions=long_string(model_hash),
        )
        return highdicom.sr.ComprehensiveSR(
            evidence=images,
            content=content(text, images, model_id, parameters(model_hash, preference), warnings),
            series_instance_uid=highdicom.UID(),
            series_number=SERIES_NUMBER,
            series_description="AI draft report, unverified, not for diagnosis",
            sop_instance_uid=highdicom.UID(),
            instance_number=1,
            manufacturer=ALGORITHM,
            software_versions=__version__,
            contributing_equipment=[equipment],
            content_qualification="RESEARCH",
            specific_character_set="ISO_IR 192",  # UTF-8 holds any source's names, and the report
        )
    except (ValueError, TypeError, KeyError):
        raise UserError("the DICOM header's patient or study attributes are malformed; export it again") from None


def evidence(header: Header) -> Dataset:
    """What the report inherits from an image, without the gaps and old notations that highdicom rejects."""
    from pydicom import Dataset

    image = Dataset()
    for keyword in UIDS:
        if not getattr(header, keyword):
            raise UserError(f"the DICOM image has no {keyword}, so a DICOM SR cannot refer to it")
    for keyword in (*UIDS, *ALWAYS_COPIED, *COPIED_IF_SET):
        if (value := getattr(header, keyword)) or keyword in ALWAYS_COPIED:
            setattr(image, keyword, value)
    if "DeidentificationMethod" not in image and "PatientIdentityRemoved" in image:
        del image.PatientIdentityRemoved  # the standard allows "YES" only beside a method
    for keyword in ("PatientBirthDate", "StudyDate"):
        setattr(image, keyword, iso_date(getattr(header, keyword)).replace("-", ""))
    time, sex = header.StudyTime.replace(":", ""), header.PatientSex.upper()
    image.StudyTime = time if TIME.fullmatch(time) else ""
    image.PatientSex = sex if sex in ("M", "F", "O") else ""
    return image


def content(text: str, images: Sequence[Dataset], model_id: str, settings: str, warnings: Sequence[str]) -> Dataset:
    from highdicom import sr

    def item(code: str, meaning: str, value: str, relationship: str = "CONTAINS") -> Dataset:
        return sr.TextContentItem(sr.CodedConcept(code, "DCM", meaning), value, relationship)

    source = sr.CodedConcept("121112", "DCM", "Source of Measurement")
    root: Any = sr.ContainerContentItem(sr.CodedConcept("18748-4", "LN", "Diagnostic Imaging Report"), False)
    root.ContentSequence = [
        item("111001", "Algorithm Name", ALGORITHM, "HAS OBS CONTEXT"),
        item("111003", "Algorithm Version", model_id, "HAS OBS CONTEXT"),
        item("111002", "Algorithm Parameters", settings, "HAS OBS CONTEXT"),
        item("121106", "Comment", DRAFT),
        item("111412", "Narrative Summary", text),
        *(item("121106", "Comment", f"Warning: {warning}") for warning in warnings),
        *(sr.ImageContentItem(source, i.SOPClassUID, i.SOPInstanceUID, relationship_type="CONTAINS") for i in images),
    ]
    return root


def long_string(text: str) -> str:
    """Cut to fit DICOM's LO. The content tree holds the whole value."""
    return re.sub(r"[^ -\[\]-~]", "_", text)[:64]


def write_sr(dataset: Dataset, folder: Path) -> Path:
    path = folder / f"{dataset.SOPInstanceUID}.dcm"
    with atomic(path) as scratch:
        dataset.save_as(scratch, enforce_file_format=True)
    return path
