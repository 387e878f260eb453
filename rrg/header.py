"""What a DICOM header says of its image, read once. The choice of views, the warnings, the SR and FHIR work on this."""

from __future__ import annotations

import math
import re
from collections.abc import Sequence
from dataclasses import dataclass, fields
from datetime import date
from typing import TYPE_CHECKING, Any

from rrg.errors import UserError

if TYPE_CHECKING:
    from pydicom import Dataset

RADIOGRAPHY = {"CR", "DX", "DR", "RG"}
UNSTATED = {"", "OT", "SC"}  # secondary captures
OTHER_MODALITIES = {"CT", "MR", "US", "MG", "NM", "PT", "XA", "RF", "PX", "IO", "SR", "PR", "KO", "SEG", "DOC"}
CHEST = ("CHEST", "THORAX", "LUNG", "HEART", "RIB")
DX_FOR_PROCESSING = "1.2.840.10008.5.1.4.1.1.1.1.1"


@dataclass(frozen=True, slots=True, repr=False)  # a repr would carry the patient into logs
class Header:
    """Each field has its attribute's keyword. A sequence of codes is held as the meaning of its first."""

    PatientID: str = ""
    IssuerOfPatientID: str = ""
    PatientName: str = ""
    PatientBirthDate: str = ""
    PatientSex: str = ""
    PatientIdentityRemoved: str = ""
    DeidentificationMethod: str = ""

    StudyInstanceUID: str = ""
    StudyID: str = ""
    StudyDate: str = ""
    StudyTime: str = ""
    StudyDescription: str = ""
    AccessionNumber: str = ""
    ReferringPhysicianName: str = ""

    SeriesInstanceUID: str = ""
    SeriesDescription: str = ""
    SOPInstanceUID: str = ""
    SOPClassUID: str = ""
    Modality: str = ""
    PresentationIntentType: str = ""
    AcquisitionDate: str = ""
    AcquisitionTime: str = ""
    BodyPartExamined: str = ""
    ViewPosition: str = ""
    ViewCodeSequence: str = ""
    PatientOrientation: str = ""
    Rows: int = 0
    Columns: int = 0
    NumberOfFrames: int = 0


def read_header(dataset: Dataset) -> Header:
    found: dict[str, Any] = {}
    for field in fields(Header):
        found[field.name] = int(number(dataset, field.name)) if field.type == "int" else text(dataset, field.name)
    return Header(**found)


def text(dataset: Dataset, keyword: str) -> str:
    """An attribute as the standard writes it, with backslashes between values. Empty if absent."""
    from pydicom.multival import MultiValue

    try:
        found = dataset.get(keyword)  # pydicom parses an attribute on first use
        if keyword.endswith("CodeSequence"):
            return text(found[0], "CodeMeaning") if found else ""
    except Exception:
        raise UserError(f"the DICOM attribute {keyword} is malformed; export the file again") from None
    parts = found if isinstance(found, MultiValue | list) else [found]
    return "\\".join(str(part) for part in parts if part is not None).strip()


def number(dataset: Dataset, keyword: str, default: float = 0) -> float:
    """An attribute's first value."""
    try:
        found = float(text(dataset, keyword).split("\\")[0] or default)
    except ValueError:
        found = math.nan
    if not math.isfinite(found):
        raise UserError(f"the DICOM attribute {keyword} is not a number; export the file again")
    return found


def iso_date(text: str) -> str:
    """Empty if it is no date. Old equipment writes `1994.03.05`."""
    try:
        return date.fromisoformat(re.sub("[.-]", "", text)).isoformat()
    except ValueError:
        return ""


def refusal(header: Header) -> str | None:
    """Why the object is not one finished radiograph."""
    modality = header.Modality.upper()
    if modality not in RADIOGRAPHY | UNSTATED:
        name = modality if modality in OTHER_MODALITIES else "another kind"
        return f"the DICOM modality is {name}, not a radiograph; pass a chest CR or DX image"
    if header.SOPClassUID == DX_FOR_PROCESSING or header.PresentationIntentType == "FOR PROCESSING":
        return "the DICOM image is raw detector data (for processing); pass the one for presentation"
    if header.NumberOfFrames > 1:
        return "the DICOM object is multi-frame; pass a single radiograph"
    return None


def doubts(header: Header) -> list[str]:
    warnings = []
    if header.Modality.upper() in UNSTATED:
        warnings.append("the DICOM header does not say that the image is a radiograph")
    if header.BodyPartExamined and not any(word in header.BodyPartExamined.upper() for word in CHEST):
        warnings.append("the DICOM header names a body part other than the chest")
    return warnings


def check_patient(headers: Sequence[Header]) -> None:
    """The name and the birth date count too, as anonymisers often give everyone the same ID."""
    for keyword in ("PatientID", "IssuerOfPatientID", "PatientName", "PatientBirthDate"):
        if differ(headers, keyword):
            raise UserError(f"the images are of different patients ({keyword} differs); pass the views of one study")


def differ(headers: Sequence[Header], keyword: str) -> bool:
    values = {getattr(header, keyword) for header in headers}
    if keyword == "PatientName":
        values = {name.casefold().rstrip("^= ") for name in values}
    return len(values - {""}) > 1
