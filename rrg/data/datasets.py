"""Find out how a data set is laid out and load it. R2Gen's annotation.json and manifests are read here."""

import ast
import json
import os
import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from itertools import chain
from pathlib import Path
from typing import Any

from rrg.data import iu, mimic
from rrg.data.sections import SECTIONS, parse, select
from rrg.data.studies import Dataset, Study, empty_splits, known_split, seeded_split, split_name, usable
from rrg.data.synthetic import MARKER, generate
from rrg.data.tables import Columns, Row, json_row, read_json, read_rows
from rrg.errors import UserError, log
from rrg.views import frontal_first

IMAGE_COLUMNS: Columns = {
    "image0": ("image_path0",),
    "image": ("images", "image_path", "image_paths", "image1", "image_path1", "image_file", "frontal", "frontal_image")
    + ("path", "file", "filename", "file_path", "dicom_path", "img", "img_path"),
    "image1": ("image_path1",),
    "image2": ("image_path2", "lateral", "lateral_image", "second_view"),
    "image3": ("image_path3",),
    "image4": ("image_path4",),
}
MANIFEST_COLUMNS: Columns = {
    **IMAGE_COLUMNS,
    "study_id": ("accession", "accession_number", "study_instance_uid", "study_uid", "id", "uid", "study"),
    "patient": ("patient_id", "subject_id", "subject", "mrn"),
    "report": ("report_text", "text", "reference"),
    "findings": (),
    "impression": (),
    "view": ("view_position", "projection"),
    "split": ("set", "subset", "partition"),
}
_ANNOTATION_COLUMNS: Columns = {"id": (), "report": (), "image_path": ("image_paths", "images", "image")}

# What marks a layout in a folder, in order of preference.
_LANDMARKS = (
    "annotation.json",
    "annotation.json.gz",
    mimic.SPLIT_TABLE,
    f"2.*/{mimic.SPLIT_TABLE}",
    f"physionet.org/files/mimic-cxr-jpg/2.*/{mimic.SPLIT_TABLE}",
    f"{iu.KAGGLE_REPORTS}*",
    *iu.NLM_REPORTS,
    "manifest.*",
)
_TABLE_NAME = re.compile(r"[^.].*\.(?:csv|tsv|json|jsonl|ndjson)(?:\.gz)?", re.IGNORECASE)
_IMAGE_SEPARATOR = re.compile(r"[;|\n]|(?:(?<=\.(?:png|jpg|dcm|tif))|(?<=\.(?:jpeg|tiff))),", re.IGNORECASE)
_WHAT_BELONGS = {
    "iu": "run with --download, put IU X-Ray there (NLM's archives, Kaggle's files or R2Gen's annotation.json)",
    "mimic": "put MIMIC-CXR-JPG and mimic-cxr-reports.zip there (or R2Gen's annotation.json and images)",
    "custom": "put a manifest.csv there with the columns image and report",
    "synthetic": "remove it so that the set is drawn again",
}


def load_dataset(name: str, path: Path, *, views: int, sections: str = "findings") -> Dataset:
    """The usable studies at `path`, each with at most `views` images. What is dropped is logged."""
    return usable(index_dataset(name, path, views=views, sections=sections), views)


def index_dataset(name: str, path: Path, *, views: int, sections: str = "findings") -> Dataset:
    """Every record in its split, usable or not. This needs no image file."""
    if sections not in SECTIONS:
        raise UserError(f"unknown sections {sections!r}; choose from {', '.join(SECTIONS)}")
    if name == "synthetic" and (not path.exists() or path.is_dir() and not any(path.iterdir())):
        log.info("drawing the synthetic set in %s", path)
        generate(path)
    source = _find_source(path, f"{_WHAT_BELONGS[name]}, or name another place with --data")
    if source.is_dir() or source.suffix == ".tgz":
        dataset = iu.index_nlm(source, sections)
    elif source.match(mimic.SPLIT_TABLE):
        dataset = mimic.index_mimic(source, sections)
    elif source.match(f"{iu.KAGGLE_REPORTS}*"):
        dataset = iu.index_kaggle(source, sections)
    elif annotation := _as_annotation(source):
        dataset = _index_annotation(source, annotation, sections)
    else:
        dataset = _index_manifest(source, sections)
    return mimic.by_study(dataset) if dataset.equalized and views > 1 else dataset


def _find_source(path: Path, remedy: str) -> Path:
    """The file, or the folder of XML reports, that lists the studies."""
    if not path.exists():
        raise UserError(f"{path} does not exist; {remedy}")
    if not path.is_dir():
        return path
    found = [file for landmark in _LANDMARKS for file in sorted(path.glob(landmark))]
    if len(found) > 1:
        others = ", ".join(file.name for file in found[1:])
        log.info("%s holds several layouts; using %s, not %s (--data can name a file)", path, found[0].name, others)
    if found or any(path.glob("[0-9]*.xml")):
        return found[0] if found else path
    tables = sorted(file for file in path.iterdir() if _TABLE_NAME.fullmatch(file.name))
    if len(tables) > 1:
        raise UserError(f"{path} holds several tables ({tables[0].name}, {tables[1].name}); name one with --data")
    if not tables:
        raise UserError(f"{path} holds no data set; {remedy}")
    return tables[0]


def _as_annotation(path: Path) -> dict[str, Any] | None:
    """The content of a file that is one JSON object, as R2Gen's is. A list or JSON Lines is a manifest."""
    if not path.name.lower().endswith((".json", ".json.gz")):
        return None
    try:
        content = read_json(path)
    except UserError as error:
        if isinstance(error.__cause__, json.JSONDecodeError) and error.__cause__.msg == "Extra data":
            return None
        raise
    if isinstance(content, list):
        return None
    if not isinstance(content, dict) or not any(map(known_split, content)):
        raise UserError(f"{path} must be a list of studies, or an object with the lists train, val and test")
    return content


def _index_annotation(path: Path, content: dict[str, Any], sections: str) -> Dataset:
    if sections != "findings":
        log.warning("%s has one text a study, which is used as it is: the choice of sections has no effect", path)
    listed: list[tuple[str, str, list[str], str]] = []
    for key, records in content.items():
        if (split := known_split(key)) is None:
            if isinstance(records, list):
                log.warning("%s: ignoring %r, which is not train, val or test", path, key)
            continue
        if not isinstance(records, list):
            raise UserError(f"{path}: {key!r} must be a list of records")
        for number, record in enumerate(records, start=1):
            row = json_row(record, _ANNOTATION_COLUMNS, list(_ANNOTATION_COLUMNS), f"{path}, {key} record {number}")
            listed.append((split, row["id"], _image_names(row["image_path"], row.where), row["report"]))

    sample = [names[0] for _, _, names, _ in listed[:: 1 + len(listed) // 200] if names]
    places = [os.fspath(path.parent / place) for place in ("images", ".", "files", "images/files")]
    root = next((place for place in places if any(os.path.isfile(_under(place, name)) for name in sample)), None)  # noqa: PTH113
    dataset = Dataset(empty_splits(), "synthetic" if MARKER in content else "r2gen", path)
    dataset.equalized = bool(sample) and all(mimic.IMAGE_PATH.search(name) for name in sample)
    for split, name, names, report in listed:
        in_mimic = mimic.IMAGE_PATH.search(names[0]) if names else None
        images = tuple(_under(root or places[0], image) for image in names)
        dataset.splits[split].append(Study(name, images, report, in_mimic["patient"] if in_mimic else ""))
    if root is None and sample and sample[0].startswith("CXR"):
        return iu.with_published_images(dataset)
    return dataset


def read_image_manifest(path: Path) -> Iterator[Study]:
    """The studies of a manifest, for inference. Reports are optional and whole, and no file is looked for."""
    entries = _read_manifest(path)
    if empty := next((entry for entry in entries if not entry.images), None):
        raise UserError(f"{empty.row.where} names no image; fill in or delete that row")
    return (entry.study(whole_report(entry.row)) for entry in entries)


def _index_manifest(path: Path, sections: str) -> Dataset:
    entries = _read_manifest(path)
    columns = set(chain.from_iterable(entry.row for entry in entries))
    if not columns & {"report", "findings", "impression"}:
        raise UserError(f"{path} has no column named report (or findings, impression); add or rename it")
    studies = [entry.study(_chosen_report(entry.row, sections)) for entry in entries]
    if "split" not in columns:
        unit = "patient" if "patient" in columns else "study (add a patient column to keep each patient in one split)"
        log.info("%s has no split column, so it gets a seeded 7:1:2 split by %s", path, unit)
        return Dataset(seeded_split(studies), "manifest", path)
    splits = empty_splits()
    for entry, study in zip(entries, studies, strict=True):
        splits[split_name(entry.row.get("split", ""), entry.row.where)].append(study)
    return Dataset(splits, "manifest", path)


@dataclass(slots=True)
class _Entry:
    """The rows of one study in a manifest."""

    id: str
    row: Row
    images: dict[str, str] = field(default_factory=dict)  # path to view

    def study(self, report: str) -> Study:
        return Study(self.id, frontal_first(list(self.images.items())), report, self.row.get("patient", ""))


def _read_manifest(path: Path) -> list[_Entry]:
    entries: dict[str, _Entry] = {}
    for row in read_rows(path, MANIFEST_COLUMNS, required=["image"]):
        name = study_id(row) or row.where
        entry = entries.setdefault(name, _Entry(name, row))
        for column in ("report", "findings", "impression", "patient", "split"):
            first, this = entry.row.get(column), row.get(column)
            if first and this and first != this:
                raise UserError(f"{row.where} gives study {name!r} a second, different {column}; give it its own id")
            if this:
                entry.row[column] = this
        names = [image for column in IMAGE_COLUMNS for image in _image_names(row.get(column, ""), row.where)]
        for image in names:
            entry.images.setdefault(_under(os.fspath(path.parent), image), row.get("view", ""))
    if not entries:
        raise UserError(f"{path} lists no study; add rows under its header")
    return list(entries.values())


def study_id(row: Row) -> str:
    """A manifest row's id. Without one, its first image as the manifest names it."""
    if row.get("study_id"):
        return row["study_id"]
    return next((name for column in IMAGE_COLUMNS for name in _image_names(row.get(column, ""), row.where)), "")


def whole_report(row: Row) -> str:
    return row.get("report") or select(row.get("findings", ""), row.get("impression", ""), "both")


def _chosen_report(row: Row, sections: str) -> str:
    """Sections come from their own columns, or from the headings in the report. Text with no heading is findings."""
    report = row.get("report", "")
    found = parse(report)
    if "findings" in found or "impression" in found:
        report = found.get("findings") or found.get("preamble", "")
    return select(row.get("findings") or report, row.get("impression") or found.get("impression", ""), sections)


def _image_names(cell: str, where: str) -> list[str]:
    """The paths in a cell: one, several with ; or | between them, or a list as JSON or pandas writes it."""
    names: Any = _IMAGE_SEPARATOR.split(cell)
    if cell.startswith("[") and cell.endswith("]"):
        try:
            names = ast.literal_eval(cell) if cell.startswith("['") else json.loads(cell)
        except (ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
            names = None
        if not isinstance(names, list) or not all(name is None or isinstance(name, str) for name in names):
            raise UserError(f'{where}: cannot read the images {cell[:60]!r}; write them as ["a.png", "b.png"]')
    return [name.strip().replace("\\", "/") for name in names if name and name.strip()]


def _under(folder: str, name: str) -> str:
    """Join as strings: pathlib is several times slower, which shows at MIMIC's size."""
    return os.path.join(folder, name)  # noqa: PTH118
