"""A manifest: the user's own table of reports, with their images' paths or their DICOM studies' numbers."""

import os
import re
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from itertools import chain, product, repeat
from pathlib import Path
from typing import TypeVar

from rrg.core.errors import UserError, log
from rrg.data.folders import IMAGE_SUFFIXES, find_studies
from rrg.data.naming import Naming
from rrg.data.studies import Entry, bare, known_split, rows_of, split_name
from rrg.data.tables import WORKBOOKS, Columns, MissingColumn, Row, plain_name, read_rows
from rrg.imaging.header import Projection
from rrg.imaging.views import Listed, row_header
from rrg.reading.sections import Chosen, parse, select

Item = TypeVar("Item")

IMAGE_COLUMNS: Columns = {
    "image0": ("image_path0",),
    "image": ("images", "image_path", "image_paths", "image1", "image_path1", "image_file", "frontal", "frontal_image")
    + ("path", "file", "filename", "file_path", "dicom_path", "img", "img_path", "image_index", "path_to_image"),
    "image1": ("image_path1",),
    "image2": ("image_path2", "lateral", "lateral_image", "second_view"),
    "image3": ("image_path3",),
    "image4": ("image_path4",),
}
_VIEW_COLUMNS: Columns = {
    "view": ("view_position", "projection", "frontal_lateral", "views", "view_positions", "image_view_position"),
    **{f"view{n}": (f"view_position{n}", f"projection{n}", f"image{n}_view") for n in range(5)},
}
_NUMBERED = ("id", "no", "nr", "num", "number", "key")
# A new header for `study_id` or `patient` would change the seeded split of runs that kept no record of theirs.
STUDY_COLUMNS: Columns = {
    "study_id": ("accession", "accession_number", "study_instance_uid", "study_uid", "id", "uid", "study"),
    "patient": ("patient_id", "subject_id", "subject", "mrn"),
    "pid": (*map("_".join, product(("patient", "pat", "person", "deid_patient"), _NUMBERED)), "medical_record_number"),
    **_VIEW_COLUMNS,
    "modality": (),
    "split": ("set", "subset", "partition"),
    "indication": ("indications", "clinical_indication", "reason_for_exam", "reason_for_examination")
    + ("reason_for_study", "reason", "history", "clinical_history", "clinical_information"),
}
_REPORT_COLUMNS: Columns = {
    "report": ("report_text", "text", "reference", "sentence"),
    "findings": (),
    "impression": (),
}
DICOM_COLUMNS: Columns = {
    "study_uid": ("study_instance_uid",),
    "accession": (*map("_".join, product(("accession", "acc"), _NUMBERED)), "acc"),
}
TABLES = (*map("".join, product((".csv", ".tsv", ".json", ".jsonl", ".ndjson"), ("", ".gz"))), *WORKBOOKS)

_IMAGE_SEPARATOR = re.compile(r"[;|\n]|(?:(?<=\.(?:png|jpg|dcm|tif))|(?<=\.(?:jpeg|tiff))),", re.IGNORECASE)
_ROUNDED = re.compile(r"\d(?:[.,]\d+)?[eE]\+\d+")
_ID_HEADER = re.compile(r"(?:study|exam|examination|case|acc|accession|order|report)(?:id|no|nr|num|number|key)?")
_SPLIT_WORD = re.compile(  # a header, or a cell under it
    r"(?:cv|k|strat)?fold(?:id|\d*)|(?:is|in)?(?:(?:train|test)(?:ing)?|val(?:id|idate|idation)?|h[eo]ldout)+(?:set)?"
)
_NO_TEXT = re.compile(
    r"""[-+\d.,]*\d | [-A-Z\d_/]*\d\d     # a number or a code
    | \S+\.(?:txt|pdf|docx?|rtf|xml)      # a file
    | [\[{]\s*["'{].*[\]}]                # a list or an object""",
    re.VERBOSE | re.DOTALL,
)


def is_manifest(path: Path) -> bool:
    return path.name.lower().endswith((*TABLES, ".txt", ".txt.gz"))


def read(path: Path, naming: Naming, group: str = "", for_inference: bool = False) -> list[Entry]:
    rows, root = _rows(path, naming, group), image_root(path, naming)
    columns = set(chain.from_iterable(rows))
    if not for_inference and not columns & _REPORT_COLUMNS.keys():
        raise UserError(f"{path} has no column named report (or findings, impression); name it with --report-column")
    if columns & IMAGE_COLUMNS.keys():
        place = _locator(path, root, [image.path for row in sample(rows) for image in listed_images(row)])
        images = [[Listed(place(one.path), one.view, one.modality) for one in listed_images(row)] for row in rows]
        ids = [study_id(row) or row.where for row in rows]
    else:
        keys = [name for name in DICOM_COLUMNS if name in columns] + ["study_id"] * bool(naming.id_column)
        rows, images, ids = _with_dicom_files(path, rows, root, keys or ["study_id"])
    splits, split_by = ([""] * len(rows), "") if for_inference else _splits(rows, images)

    entries = []
    for row, name, listed, split in zip(rows, ids, images, splits, strict=True):
        text = {column: unescaped(row[column]) for column in (*_REPORT_COLUMNS, "indication") if column in row}
        if "sentence" in row.headers.get("report", "").lower():
            text["sentence"] = text.pop("report")
        patient, cell = row.get("patient", row.get("pid", "")), row.written.get(row.headers.get("patient", "\0"), "")
        own = split_by, row.get("group", ""), bool(listed) and not row.get("study_id"), cell.strip()
        entries.append(Entry(row.where, name, listed, text, patient, split, *own))
    return entries


def _rows(path: Path, naming: Naming, group: str) -> list[Row]:
    """A column that a flag names takes the place of all the usual ones of its kind."""
    views = dict(zip(("image", "image2", "image3", "image4"), naming.image_column.split(","), strict=False))
    columns = {
        **(views if naming.image_column else IMAGE_COLUMNS),
        **({"report": naming.report_column} if naming.report_column else _REPORT_COLUMNS),
        **STUDY_COLUMNS,
        **(DICOM_COLUMNS if naming.image_root else {}),
        **{column: header for column, header in (("study_id", naming.id_column), ("group", group)) if header},
    }
    try:
        rows = list(read_rows(path, columns, required=[] if naming.image_root else ["image"]))
    except MissingColumn as error:
        flags = "--image-column, --report-column and --id-column, or --image-root for a folder of DICOM files"
        raise UserError(f"{error} (see {flags})") from error
    if not rows:
        raise UserError(f"{path} lists no study; add rows under its header")
    ids = [header for header in rows[0].unread() if _ID_HEADER.fullmatch(plain_name(header))]
    if ids and "study_id" not in rows[0]:
        log.warning("%s has no column named study_id; if %r is the study's id, pass --id-column", path, ids[0])
    if blank := next((row for row in rows if row.get("study_id") == ""), None):
        log.warning("%s has no id; each such row is taken as a study of its own", blank.where)
    for column in ("study_id", "patient", "pid"):
        if rounded := [row for row in rows if _ROUNDED.fullmatch(row.get(column, ""))]:
            fault = f"{rounded[0].where}: a spreadsheet has rounded an id under {rounded[0].headers[column]!r}"
            if column == "study_id" and len({row[column] for row in rounded}) < len(rounded):
                raise UserError(f"{fault}; export that column again as text")
            log.warning("%s; export that column again as text", fault)
    return rows


def image_root(table: Path, naming: Naming) -> str:
    if naming.image_root and not Path(naming.image_root).is_dir():
        raise UserError(f"the image root {naming.image_root} is not a folder; name one with --image-root")
    return naming.image_root or os.fspath(table.parent)


def _locator(table: Path, root: str, names: Sequence[str]) -> Callable[[str], str]:
    """From an image's name to its path. Files are often converted to another format, and their table left as it was."""

    def place(name: str, suffix: str = "") -> str:
        stem, own = os.path.splitext(name)  # noqa: PTH122
        return under(root, (stem if suffix and own.lower() in IMAGE_SUFFIXES else name) + suffix)

    def fits(suffix: str) -> bool:
        return sum(os.path.isfile(place(name, suffix)) for name in names) >= len(names) / 2  # noqa: PTH113

    if fits("") or not (others := list(filter(fits, sorted(IMAGE_SUFFIXES)))):
        return place
    if len(others) > 1:
        raise UserError(f"the images of {table} are there only as {' and as '.join(others)}; write one of those in it")
    log.warning("the images of %s are there only as %s files, so those are read", table, others[0])
    return lambda name: place(name, others[0])


def _with_dicom_files(
    table: Path, rows: list[Row], root: str, columns: Sequence[str]
) -> tuple[list[Row], list[list[Listed]], list[str]]:
    """The rows that have the Study UID or accession number of a study under `root`, with their files and their ids."""
    files, alike = defaultdict[str, list[str]](list), defaultdict(set)
    for study in find_studies(Path(root), views=0):
        for key in {study.id, study.accession} - {""}:
            files[key] += study.images
            alike[bare(key)].add(key)
    cells = {row.get(column) for row in rows for column in columns}

    def key_of(cell: str, where: str) -> str:
        """A spreadsheet only drops zeros. So a cell that has some is exact, and another row's number is taken."""
        keys = [key for key in alike[bare(cell)] if key == cell or not (cell.startswith("0") or key in cells)]
        if len(keys) > 1:
            raise UserError(f"{where} fits {len(keys)} accession numbers that differ in their zeros; export it as text")
        return keys[0] if keys else ""

    keys = [next(filter(None, (key_of(row[one], row.where) for one in columns if row.get(one))), "") for row in rows]
    if not any(keys):
        raise UserError(
            f"{table} has no column named image, and no accession number or Study UID of a DICOM file in {root}; "
            "name such a column with --image-column or --id-column"
        )
    if unmatched := [row.where for row, key in zip(rows, keys, strict=True) if not key]:
        log.warning("left out %s rows with no DICOM study in %s: %s", f"{len(unmatched):,}", root, rows_of(unmatched))
    kept = [(row, key) for row, key in zip(rows, keys, strict=True) if key]
    images = [[Listed(path, modality=row.get("modality", "")) for path in files[key]] for row, key in kept]
    return [row for row, _ in kept], images, [row.get("study_id") or row.get("accession") or key for row, key in kept]


def _splits(rows: Sequence[Row], images: Sequence[Sequence[Listed]]) -> tuple[list[str], str]:
    """Each row's split, empty where it does not plainly give one, and `Entry.split_by`."""
    if any("split" in row for row in rows):
        return [split_name(row["split"], row.where) if row.get("split") else "" for row in rows], ""
    if headers := split_columns(rows):
        splits = [known_split(row.written.get(headers[0], "")) if len(headers) == 1 else "" for row in rows]
        if set(splits) != {"train"}:
            return splits, "the column " + " or ".join(map(repr, headers))
    paths = [listed[0].path if listed else "" for listed in images]
    above = len(os.path.commonprefix(list(filter(None, paths))).rpartition("/")[0])  # what all share says nothing
    splits = [split_folder(path[above:]) for path in paths]
    return (splits, "the images' folders") if len(set(splits)) > 1 else ([""] * len(rows), "")


def split_columns(rows: Sequence[Row]) -> list[str]:
    """The unread headers that may hold the split: those with nothing but splits under them, or else the doubtful."""
    unread, sure, doubtful = [row.unread() for row in sample(rows)], [], []
    for header in unread[0]:
        name, cells = plain_name(header), {plain_name(row.get(header, "")[:20]) for row in unread}
        is_flag = len(cells) > 1 and all(re.fullmatch(r"\d*|true|false|yes|no|y|n", cell) for cell in cells)
        if (words := cells - {""}) and all(map(known_split, words)):
            sure.append(header)
        elif words and ("split" in name or _SPLIT_WORD.fullmatch(name) and is_flag or _most(_SPLIT_WORD, words)):
            doubtful.append(header)
    return sure or doubtful


def split_folder(path: str) -> str:
    """By the nearest folder such as valid/ or test/. An image in none is for training."""
    return next(filter(None, map(known_split, reversed(re.split(r"[/\\]", path)[:-1]))), "train")


def listed_images(row: Row) -> list[Listed]:
    """A row's images as it names them. Its view cells describe them in turn; so does a header like `lateral`."""
    named: dict[str, str] = {}
    for column in IMAGE_COLUMNS:
        named |= {name: row.headers[column] for name in image_names(row.get(column, "")) if name not in named}
    cell = ";".join(row[column] for column in _VIEW_COLUMNS if column in row and row[column] not in named)
    views = re.split(r"[;|,]", cell)
    if len(views) != len(named):  # perhaps "LL/PA" or "Lateral and PA"
        known = [word for word in re.findall(r"\w+", cell) if _is_view(word)]
        views = known if 1 < len(known) <= len(named) else [cell]
    return [
        Listed(name, view.strip() or header * _is_view(header), row.get("modality", ""))
        for (name, header), view in zip(named.items(), chain(views, repeat("")), strict=False)
    ]


def _is_view(text: str) -> bool:
    return row_header(text).projection is not Projection.UNKNOWN


def image_names(cell: str) -> tuple[str, ...]:
    """The paths in a cell: one, several with ; or | between them, or a list as JSON, pandas or numpy writes it."""
    if re.fullmatch(r"\[.*\]|\('.*\)", cell, re.DOTALL):
        names = [quoted[2].replace("\\\\", "/") for quoted in re.finditer(r"""(["'])(.*?)\1""", cell)]
    else:
        names = _IMAGE_SEPARATOR.split(cell)
    return tuple(name.strip().strip('"').replace("\\", "/") for name in names if name.strip())


def study_id(row: Row) -> str:
    """A manifest row's id. Without one, its first image as the manifest names it."""
    return row.get("study_id") or next((image.path for image in listed_images(row)), "")


def chosen_report(cells: Mapping[str, str], sections: str) -> Chosen:
    """Sections come from their own cells, or from the headings in the report. Text with no heading is findings."""
    found = parse(report) if (report := cells.get("report", cells.get("sentence", ""))) else {}
    if "findings" in found or "impression" in found:
        found.setdefault("findings", found.get("preamble", ""))
    else:
        found["findings"] = report
        if "last_paragraph" not in found:  # nothing ends the indication, so it may give the findings away
            found["indication"] = ""
    return select(found | {column: cell for column, cell in cells.items() if cell}, sections)


def unescaped(report: str) -> str:
    """Databases write a line break within a text as a backslash and a letter."""
    return report.replace("\\r\\n", "\n").replace("\\n", "\n")


def require_text(path: Path, reports: Iterable[str], flag: str) -> None:
    """A column may be named like reports, and hold their numbers or files."""
    if _most(_NO_TEXT, list(filter(None, reports))):
        remedy = f"give each report as one text, or name another column with {flag}"
        raise UserError(f"{path} has numbers, file names or lists for reports; {remedy}")


def _most(pattern: re.Pattern[str], texts: Collection[str]) -> bool:
    return sum(bool(pattern.fullmatch(text)) for text in texts) > len(texts) / 2


def sample(items: Sequence[Item]) -> Sequence[Item]:
    return items[:: 1 + len(items) // 1000]


def under(folder: str, name: str) -> str:
    """Join as strings: pathlib is several times slower, which shows at MIMIC's size."""
    return os.path.join(folder, name)  # noqa: PTH118
