"""Studies and data sets: how they are split, and which of them can be used."""

import hashlib
import os
import re
from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

from rrg.errors import UserError, log
from rrg.limits import MAX_REPORT_CHARS
from rrg.text import language_warning
from rrg.views import Listed, select

SPLITS = ("train", "val", "test")
SPLIT_SEED = 2025  # fixed, so that evaluation rebuilds the split that training used

_SPLIT_NAMES = {
    **dict.fromkeys(["train", "training"], "train"),
    **dict.fromkeys(["val", "valid", "validate", "validation", "dev", "development"], "val"),
    **dict.fromkeys(["test", "testing"], "test"),
}
_NO_REPORT, _NO_IMAGE, _MISSING = "no report text in the chosen sections", "no image listed", "image file missing"
# NIH's 00000211_000.png, CheXpert's patient00211/study1/ and MIMIC's p10000032/s50414267/.
_PATIENT_IN_PATH = re.compile(r"\b(000\d{5})_\d{3}\.\w+$|\b(patient\d+)/study\d+/|\bp(\d{8})/s\d{8}/")


@dataclass(frozen=True, slots=True)
class Study:
    id: str
    images: tuple[str, ...]  # file paths, frontal first
    report: str  # raw text
    patient: str = ""
    listed: tuple[Listed, ...] = ()  # what a manifest says of each of `images`
    group: str = ""  # its cell in the manifest's column that scores are split by
    impression: str = ""  # the end of `report`, where both sections were chosen
    indication: str = ""  # the reason for the examination


@dataclass(frozen=True)
class Record:
    """What is known of a run's split. rrg.data.splits makes and uses the hashes."""

    marks: Mapping[str, set[str]] = field(default_factory=dict)  # by split, of this stage and those it started from
    digests: Mapping[str, str] = field(default_factory=dict)  # of each split as a whole, of this stage alone
    doubt: str = ""  # a warning, where the split had to be rebuilt
    lost: bool = False  # the run kept no record; then these two hold:
    whole_paths: bool = False  # it comes from release 1, whose split went by an image's whole path for want of an id
    same_place: bool = False  # the data lies where the run had it


def empty_splits() -> dict[str, list[Study]]:
    return {split: [] for split in SPLITS}


@dataclass
class Dataset:
    splits: dict[str, list[Study]]  # train, val and test
    layout: str
    source: Path
    equalized: bool = False  # the images are MIMIC's histogram-equalised JPGs
    seeded: bool = False  # the source gives no split
    record: Record = field(default_factory=Record)
    indexed: dict[str, list[Study]] = field(default_factory=empty_splits)  # before any study or view was dropped
    missing: Counter[str] = field(default_factory=Counter)  # by split, the studies dropped for a missing file

    def __len__(self) -> int:
        return sum(map(len, self.splits.values()))


def known_split(text: str) -> str | None:
    return _SPLIT_NAMES.get(text.strip().lower())


def split_name(text: str, where: str) -> str:
    if split := known_split(text):
        return split
    raise UserError(f"{where}: the split is {text[:40]!r}; write train, val or test")


def seeded_split(studies: Sequence[Study], folder: str = "") -> dict[str, list[Study]]:
    """Split the patients 7:1:2. Ranking them by a hash makes that independent of row order and Python version.

    `folder` is left out of ids that are paths, so that it does not matter where the images lie.
    """
    ranked = sorted({person(study, folder) for study in studies}, key=_rank)
    val = max(1, round(0.1 * len(ranked))) if len(ranked) > 1 else 0
    test = round(0.2 * len(ranked))
    train = len(ranked) - val - test
    people = {"train": ranked[:train], "val": ranked[train : train + val], "test": ranked[train + val :]}
    split_of = {name: split for split in SPLITS for name in people[split]}
    splits = empty_splits()
    for study in studies:
        splits[split_of[person(study, folder)]].append(study)
    return splits


def person(study: Study, folder: str = "") -> str:
    """A study with no patient stands alone. Case and leading zeros do not count, as spreadsheets lose them."""
    kind, name = ("patient", study.patient) if study.patient else ("study", study.id.removeprefix(folder))
    return f"{kind} {name.lstrip('0').lower()}"


def patient_names(study: Study) -> set[str]:
    """The patient as the table names them, and as the public collections do in their paths."""
    found = (_PATIENT_IN_PATH.search(image) for image in study.images)
    names = {study.patient, *(match[match.lastindex or 0] for match in found if match)} - {""}
    return {re.sub(r"(?<!\d)0+(?=\d)", "", name.lower().removesuffix(".0")) for name in names}


def _rank(group: str) -> bytes:
    return hashlib.sha256(f"{SPLIT_SEED}:{group}".encode(errors="replace")).digest()


def usable(index: Dataset, views: int, needs: Sequence[str] = ("train", "val")) -> Dataset:
    """Keep the studies that have a report and the files of their chosen views, and say what was dropped."""
    _refuse_repeated_ids(index)
    dataset = replace(index, splits=empty_splits(), indexed=index.splits, missing=Counter())
    dropped: dict[str, list[str]] = defaultdict(list)
    doubted: dict[str, list[str]] = defaultdict(list)
    for split, studies in index.splits.items():
        for study in studies:
            try:
                study, warnings = _with_views(study, views)
                fault = _fault(study)
            except UserError as refusal:
                fault = str(refusal).partition(";")[0], study.id
            if fault:
                reason, example = fault
                dropped[reason].append(example)
                if reason == _MISSING:
                    dataset.missing[split] += 1
                continue
            dataset.splits[split].append(study)
            for warning in warnings:
                doubted[warning].append(study.id)
    _account_for(dataset, dropped, needs)
    for warning, names in doubted.items():
        log.warning("in %s of the studies kept (%s), %s", f"{len(names):,}", first_few(names), warning)
    if foreign := language_warning([study.report for studies in dataset.splits.values() for study in studies]):
        log.warning("%s: %s", index.source, foreign)
    _warn_of_shared_patients(dataset)
    return dataset


def _with_views(study: Study, views: int) -> tuple[Study, Sequence[str]]:
    """A manifest's study gets the choice and the checks of inference. The published sets are taken as published."""
    if not study.listed:
        return (replace(study, images=study.images[:views]) if len(study.images) > views else study), ()
    order, warnings = select(study.listed, views)
    chosen = tuple(study.listed[index] for index in order)
    return replace(study, images=tuple(image.path for image in chosen), listed=chosen), warnings


def _account_for(dataset: Dataset, dropped: dict[str, list[str]], needs: Sequence[str]) -> None:
    """Say what was kept and dropped, and stop if too little is left."""
    kept, source = dataset.splits, dataset.source
    missing = dropped.get(_MISSING, [])
    if len(missing) > len(dataset):
        raise UserError(
            f"{len(missing):,} of {len(missing) + len(dataset):,} studies in {source} lack their image files, "
            f"such as {first_few(missing[:1])}; put the images there, or correct --data or --image-root"
        )
    sizes = ", ".join(f"{len(kept[split]):,} {split}" for split in SPLITS)
    total = len(dataset) + sum(map(len, dropped.values()))
    log.info("%s (%s): kept %s of %s studies: %s", source, dataset.layout, f"{len(dataset):,}", f"{total:,}", sizes)
    for reason, names in dropped.items():
        say = log.info if reason in (_NO_REPORT, _NO_IMAGE) else log.warning
        say("dropped %s, %s: %s", f"{len(names):,}", reason, first_few(names))
    for split in needs:
        if not kept[split]:
            causes = "".join(f"; {len(names):,} dropped, {reason}" for reason, names in dropped.items())
            raise UserError(f"{source} has no usable {split} study ({sizes}{causes}); add some to that split")


def _fault(study: Study) -> tuple[str, str] | None:
    """Why a study cannot be used, and what to name as the example."""
    if not any(map(str.isalnum, study.report)):
        return _NO_REPORT, study.id
    if len(study.report) > MAX_REPORT_CHARS:
        return f"report longer than {MAX_REPORT_CHARS:,} characters", study.id
    if not study.images:
        return _NO_IMAGE, study.id
    for image in study.images:
        if not os.path.isfile(image):  # noqa: PTH113 (Path.is_file raises on a name that is too long)
            return _MISSING, image
    return None


def _refuse_repeated_ids(index: Dataset) -> None:
    counts = Counter(study.id for studies in index.splits.values() for study in studies)
    if repeated := [name for name, count in counts.items() if count > 1]:
        raise UserError(f"{index.source} lists an id more than once ({first_few(repeated)}); give each study its own")


def _warn_of_shared_patients(dataset: Dataset) -> None:
    train, val, test = ({study.patient for study in dataset.splits[split]} - {""} for split in SPLITS)
    if shared := sorted(train & val | train & test | val & test):
        log.warning("patients in more than one split inflate scores; %d found: %s", len(shared), first_few(shared))


def first_few(names: Sequence[str]) -> str:
    shown = [name if name.isprintable() and name else repr(name) for name in names[:3]]
    return ", ".join(shown) + (", ..." if len(names) > 3 else "")
