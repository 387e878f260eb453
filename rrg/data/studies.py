"""What a layout's reader yields, what a study and a data set are, and who a study is of."""

import re
from collections import Counter, defaultdict
from collections.abc import Container, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property, lru_cache
from pathlib import Path
from typing import NamedTuple

from rrg.core.errors import UserError, log
from rrg.data.tables import plain_name
from rrg.imaging.header import Header
from rrg.imaging.views import Listed, describe, row_header

SPLITS = ("train", "val", "test")
MISSING = "image file missing"

_SPLIT_NAME = re.compile(
    r"(?:(?P<train>train(?:ing)?)|(?P<val>val(?:id|idate|idation)?|dev(?:elopment)?)|(?P<test>test(?:ing)?|h[eo]ldout))"
    r"(?:set|data|images|imgs|\d{4})?"
)
# NIH's 00000211_000.png, CheXpert's patient00211/study1/ and MIMIC's p10000032/s50414267/.
_PATIENT_IN_PATH = re.compile(r"\b000\d{5}(?=_\d{3}\.\w+$)|\bpatient\d+(?=/study\d+/)|(?<=\bp)\d{8}(?=/s\d{8}/)")
# An id or name that an anonymiser gives to everyone.
_NOBODY = re.compile(r"(?i)(?:anon[a-z]*|unknown|none|null|n/?a|no|removed|de-?identified|patient|id|[x0\W_])*+")


class Entry(NamedTuple):
    """One row of any layout. Entries with the same id are one study, and each may leave out what another gives."""

    where: str  # its file and row
    id: str
    images: Sequence[Listed]
    text: Mapping[str, str]  # a whole `report`, a `sentence` of one, or sections by name
    patient: str = ""
    split: str = ""
    # A manifest's alone:
    split_by: str = ""  # what suggests the split, where no column is headed so
    group: str = ""
    by_path: bool = False  # it has no id but its first image's name
    patient_cell: str = ""  # as written, under the headers that releases 1 to 3 knew


@dataclass(frozen=True, slots=True)
class Study:
    id: str
    images: tuple[str, ...]  # file paths, frontal first
    report: str  # raw text
    patient: str = ""
    listed: tuple[Listed, ...] = ()  # what its table says of each of `images`
    group: str = ""  # its cell in the manifest's column that scores are split by
    impression: str = ""  # the end of `report`, where both sections were chosen
    indication: str = ""  # the reason for the examination
    split: str = ""
    where: str = field(default="", compare=False)  # what a notice calls it, as an id or a path may name a patient
    accession: str = ""  # of a folder's DICOM study


@dataclass(frozen=True)
class Record:
    """What is known of a run's split. rrg.data.splits makes and uses the hashes."""

    marks: Mapping[str, set[str]] = field(default_factory=dict)  # by split, of this stage and those it started from
    digests: Mapping[str, str] = field(default_factory=dict)  # of each split as a whole, of this stage alone
    doubt: str = ""  # a warning, where the split had to be rebuilt
    held_out: Mapping[str, str] = field(default_factory=dict)  # the part that an export may carry
    release: int = 0  # 1, or 3 for 2 and 3, where the run began under that release's seeded split
    lost: bool = False  # the run kept no record
    same_place: bool = False  # it kept none, but the data lies where the run had it


@dataclass(frozen=True)
class Dataset:
    studies: list[Study]
    layout: str
    source: Path
    equalized: bool = False  # the images are MIMIC's histogram-equalised JPGs
    seeded: bool = False  # the source states no split, so it is seeded or inferred
    record: Record = field(default_factory=Record)
    indexed: Sequence[Study] = ()  # before any study or view was dropped
    missing: Counter[str] = field(default_factory=Counter)  # by split, the studies dropped for a missing file

    @cached_property
    def splits(self) -> dict[str, list[Study]]:
        return {split: [study for study in self.studies if study.split == split] for split in SPLITS}

    def __len__(self) -> int:
        return len(self.studies)


def bare(name: str) -> str:
    """An id, whatever a spreadsheet or pandas did to it: 007, 7 and 7.0 are one."""
    return name.removesuffix(".0").lstrip("0")


def person(study: Study, folder: str = "") -> str:
    """A study with no patient stands alone. An id that is a path starts below `folder`, so that the images can move."""
    kind, name = ("patient", study.patient) if study.patient else ("study", study.id.removeprefix(folder))
    return f"{kind} {bare(name).lower()}"


def header_of(image: Listed) -> Header:
    """A plain image's is not worth opening."""
    return row_header(image.view) if image.path.lower().endswith((".png", ".jpg", ".jpeg")) else describe(image)


def patient_in_files(study: Study) -> str:
    """By a public collection's path or a DICOM header. Empty if no image tells."""
    for image in study.images:
        if in_path := _PATIENT_IN_PATH.search(image):
            return in_path[0]
        if not _NOBODY.fullmatch((header := header_of(Listed(image))).PatientID):
            return header.PatientID
        if header.PatientBirthDate and not _NOBODY.fullmatch(header.PatientName):
            return f"{header.PatientName} {header.PatientBirthDate}"
    return ""


def with_patients(studies: list[Study]) -> list[Study]:
    """The files name a patient where the table does not, unless they all name the same, as an anonymiser's may."""
    named = [study if study.patient else replace(study, patient=patient_in_files(study)) for study in studies]
    return named if len({study.patient for study in named} - {""}) > 1 else studies


def patient_names(study: Study) -> set[str]:
    """The patient as the table names them, and as the files do."""
    in_paths = {name for image in study.images for name in _PATIENT_IN_PATH.findall(image)}
    names = {study.patient, patient_in_files(study), *in_paths, *(f"public {name}" for name in in_paths)} - {""}
    return {re.sub(r"(?<!\d)0+(?=\d)", "", name.lower().removesuffix(".0")) for name in names}


@lru_cache(maxsize=1024)
def known_split(text: str) -> str:
    """Empty for a word that names none."""
    return (match := _SPLIT_NAME.fullmatch(plain_name(text))) and match.lastgroup or ""


def split_name(text: str, where: str) -> str:
    if split := known_split(text):
        return split
    raise UserError(f"{where}: the split is none of train, val and test; write one of those")


def rows_of(places: Iterable[str]) -> str:
    """The first few of these `where`s, without their file."""
    rows = [where.rpartition(", ")[2] for where in places]
    return ", ".join(rows[:3]) + (", ..." if len(rows) > 3 else "")


class Dropped(defaultdict[str, list[str]]):
    """The `where` of each study that was left out, by reason."""

    def __init__(self) -> None:
        super().__init__(list)

    def announce(self, expected: Container[str]) -> None:
        for reason, places in self.items():
            say = log.info if reason in expected else log.warning
            say("dropped %s, %s: %s", f"{len(places):,}", reason, rows_of(places))

    def causes(self) -> str:
        return "".join(f"; {len(places):,} dropped, {reason}: {rows_of(places[:1])}" for reason, places in self.items())
