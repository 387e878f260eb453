"""The seeded split, and a run's record of its split, which keeps that as it was and shows what was trained on.

Studies are recorded by hashes of what they hold, never by place, so the record outlives a move of the data.
"""

import hashlib
import os
import re
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace
from itertools import chain, compress
from multiprocessing.pool import ThreadPool
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

import numpy as np

from rrg.core.errors import UserError
from rrg.core.files import read_versioned_json, write_json
from rrg.data.studies import SPLITS, Dataset, Entry, Record, Study, bare, patient_names, person, rows_of

SPLIT_SEED = 2025  # fixed, so that evaluation rebuilds the split that training used
RECORD_FILE, RECORD_FORMAT = "split.json", 1
MOST_EXPORTED, EXPORTED_DIGITS = 5000, 12  # the images of each split that an export knows, and of each one's hash
_SAMPLE_BYTES = 4096
_SHORT_ID = re.compile(r"[a-z]?\d{1,5}")

Found = TypeVar("Found")


def seeded(studies: Sequence[Study], folder: str = "") -> list[Study]:
    splits = seeded_split([person(study, folder) for study in studies])
    return [replace(study, split=split) for study, split in zip(studies, splits, strict=True)]


def seeded_split(people: Sequence[str]) -> list[str]:
    """Split the people 7:1:2. Ranking them by a hash makes that independent of row order and Python version."""
    ranked = sorted({*people}, key=lambda one: hashlib.sha256(f"{SPLIT_SEED}:{one}".encode(errors="replace")).digest())
    val, test = max(1, round(0.1 * len(ranked))) if len(ranked) > 1 else 0, round(0.2 * len(ranked))
    splits = dict(zip(ranked, ["train"] * (len(ranked) - val - test) + ["val"] * val + ["test"] * test, strict=True))
    return [splits[name] for name in people]


class Marks(NamedTuple):
    """What a study is recognised by, the surest first. An id alone recurs in every hospital, and so does a report."""

    images: list[str]
    id_and_report: list[str]
    patient: list[str]
    short_patient: list[str]  # an id such as 17 or P17, which any hospital may have given


def _mark(text: str) -> str:
    return hashlib.sha256(text.encode(errors="replace")).hexdigest()[:16]


def _image_mark(path: str) -> str | None:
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


def _image_marks(study: Study) -> list[str]:
    return list(filter(None, map(_image_mark, study.images)))


def _each(read: Callable[[Study], Found], studies: Sequence[Study]) -> list[Found]:
    with ThreadPool(16) as pool:  # on a network disk the time goes into waiting
        return pool.map(read, studies)


def _letters(study: Study) -> str:
    return re.sub(r"\W+", "", study.report).lower()


def marks_of(studies: Sequence[Study]) -> list[Marks]:
    def marks(study: Study) -> Marks:
        names = patient_names(study)
        return Marks(
            _image_marks(study),
            [_mark(f"study {bare(study.id)} {_letters(study)}")] if study.report else [],
            [_mark(f"patient {name}") for name in names if not _SHORT_ID.fullmatch(name)],
            [_mark(f"patient {name}") for name in names if _SHORT_ID.fullmatch(name)],
        )

    return _each(marks, studies)


def all_marks(found: Iterable[Marks]) -> set[str]:
    return {mark for marks in found for kind in marks for mark in kind}


def _digest(studies: Sequence[Study], marks: Sequence[Marks]) -> str:
    """Of a split's images and reports, whatever their order, ids and place."""
    each = (_mark(f"{sorted(found.images)} {_letters(study)}") for study, found in zip(studies, marks, strict=True))
    return _mark(" ".join(sorted(each)))


def fingerprint(studies: Sequence[Study], labels: np.ndarray | None = None) -> str:
    """Of all that training reads of these studies, in their order, wherever their files lie."""
    digest = hashlib.sha256(b"" if labels is None else np.nan_to_num(labels, nan=-1).astype("<f4").tobytes())
    for study, images in zip(studies, _each(_image_marks, studies), strict=True):
        digest.update(ascii((images, study.report, study.impression, study.indication)).encode())
    return digest.hexdigest()


def has_changed(dataset: Dataset) -> bool:
    """Whether train or val hold other images or reports than the record has, where there is one."""
    recorded = [(dataset.splits[split], digest) for split, digest in dataset.record.digests.items() if split != "test"]
    return any(_digest(studies, marks_of(studies)) != digest for studies, digest in recorded)


def record_of(dataset: Dataset, also_trained: Sequence[Study] = ()) -> Record:
    """The data set's studies, with those that its record holds of earlier stages."""
    earlier, found = dataset.record, {split: marks_of(studies) for split, studies in dataset.splits.items()}
    digests = {split: _digest(dataset.splits[split], found[split]) for split in SPLITS}
    found["train"] += marks_of(also_trained)
    marks = {split: all_marks(found[split]) | earlier.marks.get(split, set()) for split in SPLITS}

    held_out = {}  # by images alone, as nobody can guess those
    for split in SPLITS:
        fresh = [split == "train" or not seen for seen in _trained_on(found[split], marks, with_short=True)]
        images = {image[:EXPORTED_DIGITS] for one in compress(found[split], fresh) for image in one.images[:1]}
        images.update(earlier.held_out.get("train", "").split() if split == "train" else ())
        held_out[split] = " ".join(sorted(images)[:MOST_EXPORTED])
    release = earlier.release if earlier.marks and _is_known([*chain(*found.values())], earlier.marks) else 0
    return Record(marks, digests, _doubt(dataset), held_out, release)


def save_record(folder: Path, dataset: Dataset, also_trained: Sequence[Study] = ()) -> None:
    """Write the record into a stage's folder, unless it has one."""
    if not (folder / RECORD_FILE).exists():
        record = record_of(dataset, also_trained)
        fields = {name: getattr(record, name) for name in ("doubt", "digests", "held_out", "release")}
        marks = {split: sorted(record.marks[split]) for split in SPLITS}
        write_json(folder / RECORD_FILE, {"format": RECORD_FORMAT, **fields, **marks})


def read_record(path: Path) -> Record:
    stored: dict[str, Any] = {"held_out": {}, "release": 3} | read_versioned_json(path, RECORD_FORMAT)
    try:
        marks = {split: set(stored[split]) for split in SPLITS}
        return Record(marks, dict(stored["digests"]), stored["doubt"], dict(stored["held_out"]), int(stored["release"]))
    except (KeyError, TypeError, ValueError) as error:
        raise UserError(f"{path} is damaged; copy it again") from error


def _doubt(dataset: Dataset) -> str:
    """What cannot be vouched for, where a run kept no record."""
    record = dataset.record
    if not record.lost or (record.same_place and not dataset.seeded):
        return record.doubt
    cause = f"if {dataset.source.name} has changed since" if record.same_place else "as its own data is gone"
    return f"the run kept no record of its split; {cause}, it may have been trained on studies that are now held out"


def _is_known(found: Sequence[Marks], recorded: Mapping[str, set[str]]) -> bool:
    """Whether any of these studies is in a record. If none is, they may be another hospital's."""
    studies = {mark for marks in found for mark in marks.images + marks.id_and_report}
    return any(studies & marks for marks in recorded.values())


def as_recorded(studies: Sequence[Study], entries: Sequence[Entry], folder: str, record: Record) -> list[Study]:
    """Each study or person that a run knows, back in its split. Empty if it knows none of the studies."""

    def home(theirs: Sequence[Marks]) -> str:
        """The split that had the surest kinds of these marks, if any had one. A tie goes to train."""
        kinds = [set(chain(*kind)) for kind in zip(*theirs, strict=True)]
        evidence = {split: [bool(kind & record.marks[split]) for kind in kinds] for split in SPLITS}
        likeliest = max(SPLITS, key=evidence.__getitem__)
        return likeliest if any(evidence[likeliest]) else ""

    if record.release:
        former = dict(zip(studies, _former_split(entries, folder, record.release), strict=True))
        if record.lost:
            return [replace(study, split=split) for study, split in former.items()]
        studies = sorted(studies, key=lambda study: SPLITS.index(former[study]))  # it resumes only in this order
    if not record.marks or not _is_known(found := marks_of(studies), record.marks):
        return []
    people = defaultdict(list)
    for study, marks in zip(studies, found, strict=True):
        people[person(study)].append(marks)
    rows = zip(studies, found, strict=True)
    return [replace(one, split=home([marks]) or home(people[person(one)]) or one.split) for one, marks in rows]


def _former_split(entries: Sequence[Entry], folder: str, release: int) -> list[str]:
    """Releases up to 3 knew only the table's patients. Release 1 took ids as written, even NULL, and whole paths."""
    if release > 1:
        return seeded_split(
            [person(Study(one.id, (), "", one.patient_cell and one.patient), folder) for one in entries]
        )
    names = ((one.patient_cell and (one.patient or one.patient_cell), one.id) for one in entries)
    return seeded_split([f"{'patient' if who else 'study'} {(who or name).lstrip('0').lower()}" for who, name in names])


def _trained_on(found: Sequence[Marks], recorded: Mapping[str, set[str]], with_short: bool) -> list[bool]:
    """For each study, whether it shares a mark with the training data. One id for all patients is an anonymiser's."""
    everyone = recorded["val"].intersection(*(marks.patient + marks.short_patient for marks in found))
    trained = recorded["train"] - everyone if len(found) > 1 else recorded["train"]
    return [not trained.isdisjoint(chain(*(marks if with_short else marks[:-1]))) for marks in found]


class Overlap(NamedTuple):
    studies: list[Study]  # those that share an image, an id and report, or a patient with the training data
    warnings: list[str]
    own: bool  # the studies are those that the run had in this split, wherever they lie now


def overlap(dataset: Dataset, split: str) -> Overlap:
    """What a split shares with all that the run was trained on, for a data set from `load_run_dataset`."""
    record, studies = record_of(dataset) if dataset.record.same_place else dataset.record, dataset.splits[split]
    found, warnings = marks_of(studies), [doubt] if (doubt := _doubt(dataset)) else []
    own = _digest(studies, found) == record.digests.get(split)
    if split == "train" or not record.marks:
        return Overlap([], warnings, own)
    sure = list(compress(studies, _trained_on(found, record.marks, with_short=_is_known(found, record.marks))))
    doubted = sum(_trained_on(found, record.marks, with_short=True)) - len(sure)
    among = f"of {len(studies):,} {split} studies"
    if sure:
        what = "an image, an id and report, or a patient with the training data"
        warnings.append(f"{len(sure):,} {among} share {what} ({rows_of(one.where for one in sure)}), and are left out")
    if doubted:
        warnings.append(
            f"{doubted:,} {among} have a training patient's short id, as any hospital's may, and are scored"
        )
    return Overlap(sure, warnings, own)


def as_held_out(dataset: Dataset, held_out: Mapping[str, str]) -> Dataset | None:
    """Split as an export's `held_out` has it, with no split for what it does not know. None if it knows nothing."""
    homes = {image: split for split in reversed(SPLITS) for image in held_out.get(split, "").split()}
    found = [[homes.get(one[:EXPORTED_DIGITS]) for one in images] for images in _each(_image_marks, dataset.studies)]
    if not any(map(any, found)):
        return None
    splits = (next(filter(None, theirs), "") for theirs in found)
    return replace(dataset, studies=[replace(one, split=at) for one, at in zip(dataset.studies, splits, strict=True)])
