"""MIMIC-CXR-JPG as PhysioNet publishes it, with the reports of MIMIC-CXR."""

import re
import zipfile
import zlib
from collections.abc import Sequence
from pathlib import Path

from tqdm import tqdm

from rrg.core.errors import UserError, first_line, log
from rrg.core.limits import MAX_REPORT_CHARS
from rrg.data.studies import Entry, rows_of, split_name
from rrg.data.tables import read_rows
from rrg.imaging.views import Listed
from rrg.reading.sections import parse_mimic

SPLIT_TABLE, METADATA_TABLE, REPORTS_ZIP = (
    "mimic-cxr-*-split.csv*",
    "mimic-cxr-*-metadata.csv*",
    "mimic-cxr-reports.zip",
)
LANDMARKS = (SPLIT_TABLE, f"2.*/{SPLIT_TABLE}", f"physionet.org/files/mimic-cxr-jpg/2.*/{SPLIT_TABLE}")

_IMAGE_PATH = re.compile(r"p\d\d/p\d+/s(?P<study>\d+)/(?P<image>[^/]+)\.\w+$")
_DAMAGE = (zipfile.BadZipFile, zlib.error, EOFError, RuntimeError, OSError)


def read(table: Path, sections: str) -> list[Entry]:
    """One entry an image, in the order and splits of the official split table."""
    folder, columns = table.parent, ["subject_id", "study_id", "dicom_id", "split"]
    root, rows = _report_root(folder), read_rows(table, dict.fromkeys(columns, ()), columns)
    reports: dict[str, dict[str, str]] = {}
    entries, absent = [], []
    for row in tqdm(rows, desc="indexing", unit=" images", disable=None, leave=False, delay=1):
        patient, study = (row[column].lstrip("ps").removesuffix(".0") for column in ("subject_id", "study_id"))
        place, image = f"files/p{patient[:2]}/p{patient}/s{study}", row["dicom_id"]
        if not _IMAGE_PATH.fullmatch(f"{place}/{image}.jpg".removeprefix("files/")):
            raise UserError(f"{row.where} holds ids that are not MIMIC's; restore the file as it was downloaded")
        if study not in reports:
            try:
                reports[study] = _read_report(root / f"{place}.txt", sections)
            except FileNotFoundError:
                reports[study] = {}
                absent.append(f"{place}.txt")
            except _DAMAGE as error:
                raise UserError(f"{root} is damaged or unreadable ({first_line(error)}); fetch it again") from error
        images = (Listed(f"{folder}/{place}/{image}.jpg"),)
        entries.append(Entry(row.where, image, images, reports[study], patient, split_name(row["split"], row.where)))
    if len(absent) > len(reports) / 2:
        raise UserError(
            f"{len(absent):,} of {len(reports):,} reports are missing, such as {absent[0]}; "
            f"MIMIC-CXR-JPG comes without them, so put {REPORTS_ZIP} from MIMIC-CXR in {folder}"
        )
    if absent:
        log.warning("report files missing: %s (%s)", f"{len(absent):,}", rows_of(absent))
    return entries


def _report_root(folder: Path) -> Path | zipfile.Path:
    """Where the reports' `files/` lies. The zip is never unpacked."""
    # wget puts the two releases side by side: mimic-cxr-jpg/2.1.0 and mimic-cxr/2.1.0.
    places = [folder, folder / "mimic-cxr-reports", *sorted(folder.resolve().parent.parent.glob("mimic-cxr/2.*"))]
    archive = next((place / REPORTS_ZIP for place in places if (place / REPORTS_ZIP).is_file()), None)
    if archive is None:
        return next((place for place in places[::-1] if any(place.glob("files/p*/p*/s*.txt"))), folder)
    try:
        packed = zipfile.ZipFile(archive)
    except _DAMAGE as error:
        raise UserError(f"{archive} is damaged or incomplete ({first_line(error)}); fetch it again") from error
    top = next((name.partition("files/")[0] for name in packed.namelist() if "files/p" in name), "")
    return zipfile.Path(packed, top)


def _read_report(path: Path | zipfile.Path, sections: str) -> dict[str, str]:
    """A text past the limit stays whole, so that it is dropped and counted as too long."""
    with path.open("rb") as file:
        text = file.read(4 * MAX_REPORT_CHARS + 1).decode(errors="replace")
    found = {"findings": text, "impression": text} if len(text) > MAX_REPORT_CHARS else parse_mimic(text)
    return found | {"findings": found["last_paragraph"]} if sections == "both" and "last_paragraph" in found else found


def is_mimic(entries: Sequence[Entry]) -> bool:
    """By the paths, which R2Gen's annotation.json keeps."""
    paths = [image.path for entry in entries[:: 1 + len(entries) // 200] for image in entry.images[:1]]
    return bool(paths) and all(map(_IMAGE_PATH.search, paths))


def with_views(entries: Sequence[Entry], folder: Path, by_study: bool) -> list[Entry]:
    """Each image with its view from the metadata table, and `by_study` under its study's id."""
    if not (table := min(folder.glob(METADATA_TABLE), default=None)):
        raise UserError(
            f"{folder} has no mimic-cxr-2.0.0-metadata.csv.gz, which says which image of a study is frontal; "
            "put it there, from MIMIC-CXR-JPG"
        )
    columns = ["dicom_id", "ViewPosition"]
    views = {row["dicom_id"]: row["ViewPosition"] for row in read_rows(table, dict.fromkeys(columns, ()), columns)}

    def viewed(entry: Entry) -> Entry:
        places = [(image.path, _IMAGE_PATH.search(image.path)) for image in entry.images]
        images = [Listed(path, views.get(place["image"], "") if place else "") for path, place in places]
        return entry._replace(id=next((at["study"] for _, at in places if at and by_study), entry.id), images=images)

    return list(map(viewed, entries))
