"""A run's record of its split, which keeps the split as it was and shows what was trained on.

Studies are recorded by hashes of what they hold, never by place, so the record outlives a move of the data.
"""

import hashlib
import os
import re
from collections import defaultdict
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from itertools import chain
from pathlib import Path
from typing import NamedTuple

from rrg.data.studies import SPLITS, Dataset, Record, Study, empty_splits, first_few, patient_names, person
from rrg.errors import UserError
from rrg.files import read_versioned_json, write_json

RECORD_FILE = "split.json"
RECORD_FORMAT = 1
_SAMPLE_BYTES = 4096
_READERS = 16  # on a network disk the time goes into waiting


class _Marks(NamedTuple):
    """What a study is recognised by, the surest first. An id alone recurs in every hospital, and so does a report."""

    images: list[str]
    id_and_report: list[str]
    patient: list[str]


def _mark(text: str) -> str:
    return hashlib.sha256(text.encode(errors="replace")).hexdigest()[:16]


def image_mark(path: str) -> str | None:
    """A hash of a file's size, start, middle and end, which is enough to tell radiographs apart."""
    try:
        with open(path, "rb", buffering=0) as file:  # noqa: PTH123
            size = file.seek(0, os.SEEK_END)
            digest = hashlib.sha256(f"image {size} ".encode())
            for start in (0, size // 2, max(0, size - _SAMPLE_BYTES)):
                file.seek(start)
                digest.update(file.read(_SAMPLE_BYTES))
    except (OSError, ValueError):
        return None
    return digest.hexdigest()[:16] if size else None


def _letters(study: Study) -> str:
    return re.sub(r"\W+", "", study.report).lower()


def _marks_of(study: Study) -> _Marks:
    return _Marks(
        [mark for mark in map(image_mark, study.images) if mark],
        [_mark(f"study {study.id.lstrip('0')} {_letters(study)}")] if study.report else [],
        [_mark(f"patient {name}") for name in patient_names(study)],
    )


def _marks(studies: Sequence[Study]) -> list[_Marks]:
    batches = (studies[start : start + 256] for start in range(0, len(studies), 256))
    with ThreadPoolExecutor(_READERS) as pool:
        return list(chain.from_iterable(pool.map(lambda batch: list(map(_marks_of, batch)), batches)))


def _digest(studies: Sequence[Study], marks: Sequence[_Marks]) -> str:
    """Of a split's images and reports, whatever their order, ids and place."""
    each = (_mark(f"{sorted(found.images)} {_letters(study)}") for study, found in zip(studies, marks, strict=True))
    return _mark(" ".join(sorted(each)))


def record_of(dataset: Dataset, also_trained: Sequence[Study] = ()) -> Record:
    """The data set's studies, with those that its record holds of earlier stages."""
    marks = {split: set(dataset.record.marks.get(split, ())) for split in SPLITS}
    digests = {}
    for split, studies in dataset.splits.items():
        found = _marks(studies)
        digests[split] = _digest(studies, found)
        marks[split].update(*chain.from_iterable(found))
    marks["train"].update(*chain.from_iterable(_marks(also_trained)))
    return Record(marks, digests, dataset.record.doubt)


def save_record(folder: Path, dataset: Dataset, also_trained: Sequence[Study] = ()) -> None:
    """Write the record into a stage's folder, unless it has one."""
    if not (folder / RECORD_FILE).exists():
        record = record_of(dataset, also_trained)
        marks = {split: sorted(record.marks[split]) for split in SPLITS}
        content = {"format": RECORD_FORMAT, "doubt": record.doubt, "digests": record.digests, **marks}
        write_json(folder / RECORD_FILE, content)


def read_record(path: Path) -> Record:
    content = read_versioned_json(path, RECORD_FORMAT)
    try:
        return Record({split: set(content[split]) for split in SPLITS}, dict(content["digests"]), content["doubt"])
    except (KeyError, TypeError, ValueError) as error:
        raise UserError(f"{path} is damaged; copy it again") from error


def with_doubt(record: Record, dataset: Dataset) -> Record:
    """Say what cannot be vouched for, where a run kept no record."""
    if not record.lost:
        return record
    if dataset.seeded:
        doubt = (
            f"the run kept no record of its split, which was rebuilt from {dataset.source.name}; if a row, an id or an "
            "image path there has changed since training, held-out studies may be ones that it was trained on"
        )
    elif not record.same_place:
        doubt = "the run kept no record of its split and its own data is gone, so it may have trained on these studies"
    else:
        return record
    return replace(record, doubt=doubt)


def as_recorded(dataset: Dataset) -> Dataset:
    """Put the people whom the record knows back in their splits. The others keep their seeded places."""
    placed = [(split, study) for split in SPLITS for study in dataset.splits[split]]
    people: dict[str, _Marks] = defaultdict(lambda: _Marks([], [], []))
    for (_, study), found in zip(placed, _marks([study for _, study in placed]), strict=True):
        for theirs, more in zip(people[person(study)], found, strict=True):
            theirs.extend(more)

    def evidence(marks: _Marks, split: str) -> list[bool]:
        return [not dataset.record.marks[split].isdisjoint(kind) for kind in marks]

    recorded = set().union(*dataset.record.marks.values())
    if all(recorded.isdisjoint(marks.images + marks.id_and_report) for marks in people.values()):
        return dataset  # another collection, whose patient numbers mean other people
    splits = empty_splits()
    for seeded, study in placed:
        marks = people[person(study)]
        likeliest = max(SPLITS, key=lambda split: evidence(marks, split))  # a tie goes to train
        splits[likeliest if any(evidence(marks, likeliest)) else seeded].append(study)
    return replace(dataset, splits=splits)


@dataclass(frozen=True)
class Overlap:
    certain: list[str]  # the ids of studies with an image that was trained on
    possible: list[str]  # of others with the id and report, or the patient id, of a training study
    warnings: list[str]
    own: bool  # the studies are those that the run had in this split, wherever they lie now


def overlap(dataset: Dataset, split: str) -> Overlap:
    """What a split shares with all that the run was trained on, for a data set from `load_run_dataset`."""
    record, studies = dataset.record, dataset.splits[split]
    warnings = [record.doubt] if record.doubt else []
    if not record.marks:
        return Overlap([], [], warnings, own=record.same_place)
    trained = record.marks["train"] if split != "train" else set()
    images, reports, patients = [], [], []
    found = _marks(studies)
    for study, marks in zip(studies, found, strict=True):
        if trained.intersection(marks.images):
            images.append(study.id)
        elif trained.intersection(marks.id_and_report):
            reports.append(study.id)
        elif trained.intersection(marks.patient):
            patients.append(study.id)
    for ids, shared, effect in (
        (images, "an image", "that inflates scores"),
        (reports, "the id and the report of a study", "if they are the same studies, that inflates scores"),
        (patients, "the id of a patient", "that inflates scores, unless this is another hospital's numbering"),
    ):
        if ids:
            count = f"{len(ids):,} of {len(studies):,} {split} studies"
            warnings.append(f"{count} have {shared} that the model was trained on ({first_few(ids)}); {effect}")
    return Overlap(images, reports + patients, warnings, own=_digest(studies, found) == record.digests.get(split))
