"""Images with labels and no report: a table of observations, CheXpert's train.csv, or NIH's Data_Entry file."""

import math
import os
import re
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import cache
from pathlib import Path

import numpy as np

from rrg.core.errors import UserError, log
from rrg.core.observations import NO_FINDING, OBSERVATIONS, SUPPORT_DEVICES
from rrg.data.manifests import IMAGE_COLUMNS, STUDY_COLUMNS, listed_images, split_columns, split_folder, under
from rrg.data.splits import all_marks, marks_of
from rrg.data.studies import MISSING, Dataset, Dropped, Study, known_split, split_name
from rrg.data.tables import Columns, Row, plain_name, read_rows, read_text
from rrg.imaging.views import row_header

FINDINGS = OBSERVATIONS[:NO_FINDING]
# NIH's fourteen labels, and the observation that each counts as.
NIH_LABELS = {
    **{name: name for name in ("Atelectasis", "Cardiomegaly", "Consolidation", "Edema", "Pneumonia", "Pneumothorax")},
    **{"Effusion": "Pleural Effusion", "Infiltration": "Lung Opacity", "Pleural_Thickening": "Pleural Other"},
    **{"Mass": "Lung Lesion", "Nodule": "Lung Lesion", "Emphysema": "", "Fibrosis": "", "Hernia": ""},
}
_PLACES = {name: place for place, name in enumerate(FINDINGS)}
_PLACES |= {label: FINDINGS.index(name) for label, name in NIH_LABELS.items() if name}
_COLUMNS: Columns = {**IMAGE_COLUMNS, **STUDY_COLUMNS, **dict.fromkeys([*_PLACES, "No Finding", "Finding Labels"], ())}
_VALUES = {
    **dict.fromkeys(["1", "true", "yes", "positive"], 1.0),
    **dict.fromkeys(["0", "false", "no", "negative"], 0.0),
    **dict.fromkeys(["-1", "uncertain"], math.nan),
    **dict.fromkeys(["", "nan", "na", "n/a", "null"], None),
}
_CHEXPERT_PATH = re.compile(r"(?:^|/)(?P<split>train|valid|val|test)/(?P<file>patient\d+/study\d+/[^/]+)$")
_NIH_NAME = re.compile(r"(?<!\d)\d{8}_\d{3}(?!\d)")


def load_labels(path: Path, dataset: Dataset) -> tuple[list[Study], np.ndarray]:
    """The images that may be trained on beside `dataset`, and their labels as float32 [N, 13], NaN where unknown."""
    images = list(_read(path, is_begun=bool(dataset.record.marks or dataset.record.lost)))
    kept: dict[str, tuple[Study, np.ndarray]] = {}  # by resolved path
    dropped = Dropped()
    for (study, labels), held_out in zip(images, _held_out([study for study, _ in images], dataset), strict=True):
        if reason := _fault(study, labels) or held_out:
            dropped[reason].append(study.where)
        elif (first := kept.setdefault(os.path.realpath(study.images[0]), (study, labels)))[0] is not study:
            if not np.array_equal(first[1], labels, equal_nan=True):
                raise UserError(f"{study.where} gives its image a second, different set of labels; keep one row for it")
            dropped["listed twice"].append(study.where)
    if not kept:
        raise UserError(f"{path} has no image to train on{dropped.causes()}")

    log.info("%s: kept %s of %s labelled images", path, f"{len(kept):,}", f"{len(images):,}")
    dropped.announce(expected=dropped.keys() - {MISSING})
    table = np.stack([labels for _, labels in kept.values()])
    counts = list(zip(FINDINGS, (table == 1).sum(axis=0), (table >= 0).sum(axis=0), strict=True))
    log.info("positive of known: %s", ", ".join(f"{name} {ones:,}/{known:,}" for name, ones, known in counts if known))
    if one_sided := ", ".join(name for name, ones, known in counts if 0 < ones == known):
        log.warning("%s has no 0 under %s; a blank is unknown, so write 0 where it means absent", path, one_sided)
    own = {os.path.realpath(image): image for study in dataset.splits["train"] for image in study.images}
    return [replace(study, images=(own.get(place, place),), listed=()) for place, (study, _) in kept.items()], table


def _read(path: Path, is_begun: bool) -> Iterator[tuple[Study, np.ndarray]]:
    """Each image as a study, with its labels. A run that `is_begun` goes on with a table that it would now refuse."""
    rows, root = list(read_rows(path, _COLUMNS, required=["image"])), path.parent
    if not rows or not rows[0].keys() & {*_PLACES, "Finding Labels"}:
        raise UserError(f"{path} has no labels; name their columns as CheXpert does, such as Cardiomegaly or Edema")
    if others := [header for header, cell in rows[0].unread().items() if header and _spelled(cell) in _VALUES]:
        log.info("%s: not read as observations: %s", path, ", ".join(others))
    headers = [rows[0].headers["split"]] if "split" in rows[0] else split_columns(rows)
    if headers and "split" not in rows[0] and (len(headers) > 1 or not known_split(rows[0].written[headers[0]])):
        doubt = f"{path}: if {headers[0]!r} is the split, write train, val or test in a column named split"
        if not is_begun:
            raise UserError(f"{doubt}; if not, rename it")
        log.warning("%s", doubt)
        headers = []

    locate, test_list = _locator(root), cache(_test_list)
    for row in rows:
        nih_names = _NIH_NAME.findall(" ".join(row.written.values()))
        for listed in listed_images(row):
            file, in_chexpert = locate(listed.path), _CHEXPERT_PATH.search(listed.path)
            folder = split_folder(in_chexpert[0] if in_chexpert else os.path.relpath(root / listed.path, root))
            split = split_name(row.written.get(headers[0], ""), row.where) if headers else folder
            folders = [root, *(Path(file).parents[:3] if nih_names else ())]
            if any(test_list(folder).intersection([listed.path, *nih_names]) for folder in folders):
                split = "test"
            patient = row.get("patient", row.get("pid", ""))
            study = Study(listed.path, (file,), "", patient, (listed,), split=split, where=row.where)
            yield study, _labels(row, bool(in_chexpert))


def _test_list(folder: Path) -> set[str]:
    """NIH lists its test images in a file of its own, which lies beside the table or above the images."""
    text = " ".join(map(read_text, folder.glob("test_list*.txt")))
    return {*text.split(), *_NIH_NAME.findall(text)}


def _labels(row: Row, from_chexpert: bool) -> np.ndarray:
    """A blank is unknown; but in CheXpert's file, and beside No Finding, it is a finding that the report lacks."""
    named = {plain_name(label) for label in re.split(r"[|;,]", row.get("Finding Labels", ""))} - {""}  # Effusion|Mass
    if named - {"nofinding", *map(plain_name, NIH_LABELS)}:
        raise UserError(f"{row.where} has a label that is none of NIH's labels; give each observation a column")
    given = [(label, float(plain_name(label) in named)) for label, name in NIH_LABELS.items() if name and named]
    normal = _value(row, "No Finding", math.nan) == 1
    for column in row.keys() & _PLACES.keys():
        absent = from_chexpert or (normal and _PLACES[column] != SUPPORT_DEVICES)
        given.append((column, _value(row, column, blank=0.0 if absent else math.nan)))
    labels = np.full(len(FINDINGS), np.nan, np.float32)
    np.fmax.at(labels, [_PLACES[label] for label, _ in given], [value for _, value in given])
    return labels


def _value(row: Row, column: str, blank: float) -> float:
    if (cell := _spelled(row.get(column, ""))) not in _VALUES:
        raise UserError(f"{row.where}: {row.headers[column]} holds no label; write 1, 0, -1 or nothing")
    return blank if (value := _VALUES[cell]) is None else value


def _spelled(cell: str) -> str:
    """1.0, 1,0 and 1E+00 are 1."""
    try:
        return f"{float(cell.replace(',', '.').replace('−', '-')):g}"
    except ValueError:
        return cell.lower()


def _locator(root: Path) -> Callable[[str], str]:
    """From a name in the table to its file's path, in the folders that the downloads unpack to."""
    nih = [str(one) for name in ("images", "images_*", "images_*/images") for one in sorted(root.glob(f"{name}/"))]
    batches = [str(one) for place in (root, root.resolve().parent) for one in sorted(place.glob("CheXpert* batch*/"))]

    def locate(name: str) -> str:
        places = [under(str(root), name)]
        if match := _CHEXPERT_PATH.search(name):
            places += [under(folder, match["file"]) for folder in (under(str(root), match["split"]), *batches)]
        elif "/" not in name:
            places += [under(folder, name) for folder in nih]
        return next(filter(os.path.isfile, places), places[0])

    return locate


def _fault(study: Study, labels: np.ndarray) -> str | None:
    if not all(map(os.path.isfile, study.images)):
        return MISSING
    if np.isnan(labels).all():
        return "no label known"
    header = row_header(study.listed[0].view, study.listed[0].modality)
    return header.refusal.partition(";")[0] or ("a lateral view" if header.is_lateral else None)


def _held_out(studies: Sequence[Study], dataset: Dataset) -> Iterator[str | None]:
    """For each image, why it must not train. A patient is held out with any one of their images."""
    found = marks_of(studies)
    held = all_marks(marks_of([study for study in dataset.indexed if study.split != "train"]))
    held |= all_marks(marks for study, marks in zip(studies, found, strict=True) if study.split != "train")
    held |= all_marks(marks for marks in found if held.intersection(marks.images))
    for study, marks in zip(studies, found, strict=True):
        if study.split != "train":
            yield "held out by its split, its folder or a test list"
        else:
            yield "an image or a patient of a validation or test split" if held & all_marks([marks]) else None
