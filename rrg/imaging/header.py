"""What an image's DICOM header or manifest row says, and the verdict on that. No message quotes the header."""

from __future__ import annotations

import math
import re
import unicodedata
from collections.abc import MutableSequence, Sequence
from datetime import date
from enum import IntEnum
from functools import lru_cache
from typing import TYPE_CHECKING

from rrg.core.errors import UserError

if TYPE_CHECKING:
    from pydicom import Dataset

RADIOGRAPHY = {"CR", "DX", "DR", "RG"}
NOTES = {"KO", "PR"}  # key objects and presentation states, which speak of a study's images
UNSTATED = {"", "OT", "SC"}  # secondary captures
OTHER_MODALITIES = {"CT", "MR", "US", "MG", "NM", "PT", "XA", "RF", "PX", "IO", "SR", "PR", "KO", "SEG", "DOC"}
MODALITY_WORDS = {  # as people write them in a manifest; the first that matches counts
    "CT": r"\b(HR|LD)?CT(PA|A)?\b|TOMOGRA",
    "MR": r"\bMR[IT]\b|MAGNETIC",
    "US": r"ULTRAS|SONOGRA|ECHO",
    "MG": r"MAMMO",
    "PT": r"\bPET\b",
    "XA": r"ANGIO|FLUORO",
    "DX": r"\b(CR|DX|DR|RG|RX|C?XR|X ?RAYS?)\b|RADIOGRA|FILM|NTGEN|^$",
}
DX_FOR_PROCESSING, SECONDARY_CAPTURE = "1.2.840.10008.5.1.4.1.1.1.1.1", "1.2.840.10008.5.1.4.1.1.7"
REJECTIONS = {"113001", "113037", "113038", "113039"}  # titles: quality, patient safety, wrong worklist entry, expiry
ADULT_YEARS = 18
UNITS_IN_A_YEAR = {"D": 365.25, "W": 52.18, "M": 12, "Y": 1, "": 1}
REASONS = (
    "ReasonForTheRequestedProcedure",
    "ReasonForRequestedProcedureCodeSequence",
    "ReasonForPerformedProcedureCodeSequence",
    "ReasonForStudy",
)
CLOCKS = ("Acquisition", "Content", "Series", "InstanceCreation")  # each has a Date and a Time; the nearest comes first
NAMES = ("PatientID", "PatientName", "AccessionNumber", "StudyID", "ReferringPhysicianName")
NAMES_IF_SET = ("IssuerOfPatientID", "StudyDescription", "PatientIdentityRemoved", "DeidentificationMethod")
INHERITED = (*NAMES, *NAMES_IF_SET, "PatientBirthDate", "PatientSex", "StudyDate", "StudyTime")  # by a document

FRONTAL = re.compile(r"\b(PA|AP|FRONTAL|POSTERO ?ANTERIOR|ANTERO ?POSTERIOR)\b")
LATERAL = re.compile(r"\b(LL|RL|[LR]?LAT|LATERALE?|SEITLICH|PROFIL|PERFIL)\b")
CHEST = re.compile(r"CHEST|TH?ORAX|LUNG|HEART|PULMO|POUMON|CXR|\bRIB")
OTHER_PART = re.compile(
    r"\b(SKULL|FACIAL|SINUS|SINUSE|ORBIT|MANDIBLE|DENTAL|NECK|[CTL]?SPINE|CERVICAL|LUMBAR|SACRUM|COCCYX|SCOLIOSIS"
    r"|SHOULDER|CLAVICLE|SCAPULA|HUMERUS|ELBOW|FOREARM|WRIST|HAND|FINGER|THUMB|ABD|ABDO|ABDOMEN|ABDOMINAL|KUB|PELVIS"
    r"|HIP|FEMUR|KNEE|PATELLA|TIB|TIBIA|FIBULA|LEG|ANKLE|CALCANEUS|HEEL|FOOT|FEET|TOE|EXTREMITY"
    r"|SCHULTER|BECKEN|KNIE|[HBL]WS|EPAULE|BASSIN|GENOU|RACHIS|HOMBRO|CADERA|RODILLA|COLUMNA)S?\b"
)
OTHER_VIEW = re.compile(r"\b(AXIAL|CORONAL|SAGITTAL|OBL|OBLIQUE|[LR][APL]O|DECUB\w*|[LR]LD|LORDOTIC|SWIMMERS?)\b")
DERIVED = re.compile(
    r"\b(BONES?|SOFT ?TISSUE|SUBTRACT\w*|SUPPRESS\w*|EDGE|(LINE|TUBE|CATHETER) (ENHANC|VIS)\w*|(LOW|HIGH) ENERGY"
    r"|INVERTED|TOMO\w*|CAD|AI|CLEARREAD|HEAT ?MAP|OVERLAY|ANNOTAT\w*)\b"
)
DOCUMENT = re.compile(
    r"\b(DOCUMENTS?|FORM|REQUEST|REQUISITION|REFERRAL|CONSENT|PAPERWORK|REPORT|SCREEN ?(SAVE|SHOT))\b"
)
TEST_OBJECT = re.compile(r"\b(PHANTOM|QA|QC|QUALITY (CONTROL|ASSURANCE)|CALIBRATION|FLAT ?FIELD|TEST PATTERN)\b")


class Notice(str):
    """A warning's text, with the stable code that programs act on. docs/warnings.md lists the codes."""

    code: str

    def __new__(cls, text: str, code: str = "") -> Notice:
        notice = super().__new__(cls, text)
        notice.code = code
        return notice


class Projection(IntEnum):
    """In the model's order, so that an unknown view takes the place that a known one leaves."""

    FRONTAL = 0
    UNKNOWN = 1
    LATERAL = 2


class Header:
    """Gives each DICOM attribute by its keyword, as text that is empty if absent. The verdict's names are lower case.

    A manifest's `view` fills a gap in the data set, and its `modality` can rule the image out.
    """

    def __init__(self, dataset: Dataset | None = None, view: str = "", modality: str = "", damage: str = "") -> None:
        self.dataset, self.damage = dataset, damage  # damage is why the file does not open
        listed = modality_code(modality)
        self.modality = listed if dataset is None or listed in OTHER_MODALITIES else self.Modality.upper()
        self.view = self.ViewPosition
        if words(view) and projection(self) == Projection.UNKNOWN:
            self.view = {"F": "FRONTAL", "L": "LATERAL"}.get(words(view), words(view))
        self.projection = projection(self)
        self.is_lateral = self.projection == Projection.LATERAL
        self.refusal = refusal(self)
        self.misfits = misfits(self)
        self.names = "".join(getattr(self, keyword) for keyword in NAMES + NAMES_IF_SET)
        self.is_garbled = is_garbled(self)
        self.doubts = [*self.misfits, *doubts(self)]
        self.unfitness = 2 if self.refusal else int(bool(self.misfits))
        self.generation = generation(self)
        self.acquired = acquired(self)
        titles = {text(title, "CodeValue") for title in items(dataset, "ConceptNameCodeSequence")}
        self.withdraws = referenced([dataset]) if titles & REJECTIONS else []  # by a rejection note
        self.turns = self.ImageHorizontalFlip.upper() == "Y" or number(dataset, "ImageRotation") % 360 != 0
        self.is_note = bool(self.withdraws) or self.modality in NOTES or (self.turns and not self.Rows)
        self.reason = reason(dataset)
        patient = [self.PatientID, self.PatientName, self.AccessionNumber]  # a corrected patient keeps the UIDs
        self.identity = [self.SOPInstanceUID, self.StudyInstanceUID, *patient] if self.SOPInstanceUID else []

    def __getattr__(self, keyword: str) -> str:
        if not keyword[0].isupper():
            raise AttributeError(keyword)
        return vars(self).setdefault(keyword, text(self.dataset, keyword))


def text(dataset: Dataset | None, keyword: str) -> str:
    """An attribute as the standard writes it, with backslashes between values. Of a code, its meaning."""
    try:
        found = None if dataset is None else dataset.get(keyword)  # pydicom parses an attribute on first use
        if keyword.endswith("Sequence"):
            return text(found[0], "CodeMeaning") if found else ""
        parts = found if isinstance(found, MutableSequence) else [found]
        return "\\".join(str(part) for part in parts if part is not None).strip()
    except Exception:
        raise UserError(f"the DICOM attribute {keyword} is malformed; export the file again") from None


def items(dataset: Dataset | None, keyword: str) -> list[Dataset]:
    try:
        return list(dataset and dataset.get(keyword) or [])
    except Exception:
        raise UserError(f"the DICOM attribute {keyword} is malformed; export the file again") from None


def referenced(datasets: Sequence[Dataset | None]) -> list[str]:
    """The instances that they refer to, at any depth."""
    try:
        elements = (element for dataset in datasets if dataset for element in dataset.iterall())
        return [str(element.value) for element in elements if element.keyword == "ReferencedSOPInstanceUID"]
    except Exception:
        raise UserError("a reference in the DICOM object is malformed; export the file again") from None


def number(dataset: Dataset | None, keyword: str, default: float = 0) -> float:
    """An attribute's first value. Some equipment writes its locale's decimal comma."""
    try:
        found = float(text(dataset, keyword).split("\\")[0].replace(",", ".") or default)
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


@lru_cache(1024)
def words(*texts: str) -> str:
    """Free text as capital words between single spaces: `Tórax_p.a.` becomes `TORAX PA`."""
    plain = unicodedata.normalize("NFKD", " ".join(texts).upper())
    plain = re.sub(r"[\u0300-\u036f]|(?<=(?<![A-Z])[AP])[./-](?=[AP]\b)", "", plain)  # accents, and the dot in P.A.
    return " ".join(re.findall(r"[^\W\d_]+", plain))


def modality_code(cell: str) -> str:
    if words(cell) in OTHER_MODALITIES:
        return words(cell)
    return next((code for code, pattern in MODALITY_WORDS.items() if re.search(pattern, words(cell))), "OT")


def reason(dataset: Dataset | None) -> str:
    """Why the examination was asked for. Most equipment copies that from the worklist into a sequence."""
    places = [dataset, *items(dataset, "RequestAttributesSequence")]
    return next(filter(None, (text(place, keyword) for keyword in REASONS for place in places)), "")


def projection(header: Header) -> Projection:
    """By the first attribute that settles it. A third of real headers have no View Position."""
    for description in map(words, (header.view, header.ViewCodeSequence, header.SeriesDescription)):
        frontal, lateral = bool(FRONTAL.search(description)), bool(LATERAL.search(description))
        if frontal != lateral:
            return Projection.FRONTAL if frontal else Projection.LATERAL
    # The rows of a lateral view run to the patient's front or back. "L" proves nothing: it is a common default.
    return Projection.LATERAL if header.PatientOrientation.startswith(("A", "P")) else Projection.UNKNOWN


def acquired(header: Header) -> list[str]:
    """Each time that the header has, as digits that sort. The later ones break a tie."""
    stamp = re.split("[+-]", header.AcquisitionDateTime)[0]  # without its zone
    pairs = [(stamp[:8], stamp[8:])]
    pairs += [(getattr(header, f"{clock}Date"), getattr(header, f"{clock}Time")) for clock in CLOCKS]
    some_day = next((day for day, _ in pairs if day), "")
    times = [(day or some_day or header.StudyDate, re.sub(r"\D", "", time)) for day, time in pairs if time]
    return [iso_date(day) + time.ljust(12, "0") for day, time in times] or [iso_date(some_day)]


def generation(header: Header) -> int:
    """How far an image is from the detector's own: 0 for an original, 1 if derived from one, 2 if secondary."""
    captured = header.SOPClassUID.startswith(SECONDARY_CAPTURE) or header.modality in UNSTATED
    return 2 if captured or "SECONDARY" in header.ImageType else int("DERIVED" in header.ImageType)


def refusal(header: Header) -> str:
    """Why the object is not one finished radiograph. Empty if it is."""
    if header.modality not in RADIOGRAPHY | UNSTATED:
        name = header.modality if header.modality in OTHER_MODALITIES else "another kind"
        return f"the modality is {name}, not a radiograph; pass a chest CR or DX image"
    if header.SOPClassUID == DX_FOR_PROCESSING or header.PresentationIntentType == "FOR PROCESSING":
        return "the DICOM image is raw detector data (for processing); pass the one for presentation"
    if number(header.dataset, "NumberOfFrames") > 1:
        return "the DICOM object is multi-frame; pass a single radiograph"
    return ""


def misfits(header: Header) -> list[Notice]:
    """Signs that the image is no plain frontal or lateral radiograph of a patient's chest."""
    found, kind = [], words(header.ImageType, header.SeriesDescription)
    if names_another_part(header):
        found.append(Notice("the DICOM header names a body part other than the chest", "other-body-part"))
    if DERIVED.search(kind):  # the word DERIVED proves nothing: processing and lossy compression set it
        found.append(Notice("the DICOM header marks a derived image, such as one of the bones", "derived-image"))
    if header.ConversionType in ("SD", "DRW") or DOCUMENT.search(kind):
        found.append(Notice("the DICOM header marks a scanned document or a screen capture", "document"))
    quality_control = {header.QualityControlImage, header.QualityControlSubject} & {"YES", "BOTH"}
    if quality_control or TEST_OBJECT.search(words(header.StudyDescription, header.SeriesDescription)):
        found.append(Notice("the DICOM header marks a phantom or another quality control image", "phantom"))
    if OTHER_VIEW.search(words(header.view, header.ViewPosition, header.ViewCodeSequence, header.SeriesDescription)):
        found.append(Notice("the view is neither a plain frontal nor a lateral one", "unusual-view"))
    return found


def doubts(header: Header) -> list[Notice]:
    """Every other warning that a header draws."""
    found, origin = [], "the manifest" if header.dataset is None else "the DICOM header"
    if header.modality in UNSTATED:
        found.append(Notice(f"{origin} does not say that the image is a radiograph", "unstated-modality"))
    if fault := misorientation(header):
        found.append(Notice(f"the DICOM header says that the image is {fault}, so sides may be wrong", "orientation"))
    if age(header) < ADULT_YEARS:
        found.append(Notice("the DICOM header gives the age of a child, and the model expects an adult", "child"))
    if header.is_garbled:
        text = "the DICOM header's text is not in the character set that it declares, so names may be garbled"
        found.append(Notice(text, "character-set"))
    return found


def names_another_part(header: Header) -> bool:
    """Body Part Examined is often empty or a default, so the narrowest description that names a part counts too."""
    if header.BodyPartExamined and not CHEST.search(words(header.BodyPartExamined)):
        return True
    for text in (header.SeriesDescription, header.AnatomicRegionSequence, header.ProtocolName, header.StudyDescription):
        if CHEST.search(words(text)):
            return False
        if OTHER_PART.search(words(text)):
            return True
    return False


def is_garbled(header: Header) -> bool:
    """Text beyond ASCII without a character set, bytes that are no text in it, or signs that no name holds."""
    if not header.SpecificCharacterSet:
        return not header.names.isascii()
    return bool(re.search(r"[\x80-\x9f\ufffd]", header.names) or re.search("[¢-©±-³¼-¾]", header.PatientName))


def misorientation(header: Header) -> str:
    """A frontal view's rows run to the patient's left, and any view's columns to the feet."""
    rows, _, columns = header.PatientOrientation.upper().partition("\\")
    if rows.startswith(("H", "F")):
        return "turned on its side"
    if columns.startswith("H"):
        return "upside down"
    return "mirrored" if rows.startswith("R") and not header.is_lateral else ""


def age(header: Header) -> float:
    """In years, as stated or else by the dates. NaN if unknown."""
    if stated := re.fullmatch(r"(\d{1,3}) ?([DWMY]?)", header.PatientAge.upper()):
        return int(stated[1]) / UNITS_IN_A_YEAR[stated[2]]
    born, examined = iso_date(header.PatientBirthDate), iso_date(header.StudyDate or header.AcquisitionDate)
    if "1902" < born <= examined:  # anonymisers write 1900 or 1901 for both
        return (date.fromisoformat(examined) - date.fromisoformat(born)).days / UNITS_IN_A_YEAR["D"]
    return math.nan


def check_patient(headers: Sequence[Header]) -> None:
    """The name and the birth date count too, as anonymisers often give everyone the same ID."""
    for keyword in ("PatientID", "IssuerOfPatientID", "PatientName", "PatientBirthDate"):
        values = {getattr(header, keyword) for header in headers}
        if keyword == "PatientName":
            values = {name.casefold().rstrip("^= ") for name in values}
        if len(values - {""}) > 1:
            raise UserError(f"the images are of different patients ({keyword} differs); pass the views of one study")
