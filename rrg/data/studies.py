"""Studies and data sets: how they are split, and which of them can be used."""

import hashlib
import os
from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from rrg.errors import UserError, log
from rrg.limits import MAX_REPORT_CHARS

SPLITS = ("train", "val", "test")
SPLIT_SEED = 2025  # fixed, so that evaluation rebuilds the split that training used

_SPLIT_NAMES = {
    **dict.fromkeys(["train", "training"], "train"),
    **dict.fromkeys(["val", "valid", "validate", "validation", "dev", "development"], "val"),
    **dict.fromkeys(["test", "testing"], "test"),
}
_MISSING = "image file missing"


@dataclass(frozen=True, slots=True)
class Study:
    id: str
    images: tuple[str, ...]  # file paths, frontal first
    report: str  # raw text
    patient: str = ""


@dataclass
class Dataset:
    splits: dict[str, list[Study]]  # train, val and test
    layout: str
    source: Path
    equalized: bool = False  # the images are MIMIC's histogram-equalised JPGs

    def __len__(self) -> int:
        return sum(map(len, self.splits.values()))


def empty_splits() -> dict[str, list[Study]]:
    return {split: [] for split in SPLITS}


def known_split(text: str) -> str | None:
    return _SPLIT_NAMES.get(text.strip().lower())


def split_name(text: str, where: str) -> str:
    if split := known_split(text):
        return split
    raise UserError(f"{where}: the split is {text[:40]!r}; write train, val or test")


def seeded_split(studies: Sequence[Study]) -> dict[str, list[Study]]:
    """Split the patients 7:1:2. Ranking them by a hash makes that independent of row order and Python version."""
    ranked = sorted({_person(study) for study in studies}, key=_rank)
    val = max(1, round(0.1 * len(ranked))) if len(ranked) > 1 else 0
    test = round(0.2 * len(ranked))
    train = len(ranked) - val - test
    people = {"train": ranked[:train], "val": ranked[train : train + val], "test": ranked[train + val :]}
    split_of = {person: split for split in SPLITS for person in people[split]}
    splits = empty_splits()
    for study in studies:
        splits[split_of[_person(study)]].append(study)
    return splits


def _person(study: Study) -> str:
    """A study with no patient stands alone. Case and leading zeros do not count, as spreadsheets lose them."""
    kind, name = ("patient", study.patient) if study.patient else ("study", study.id)
    return f"{kind} {name.lstrip('0').lower()}"


def _rank(group: str) -> bytes:
    return hashlib.sha256(f"{SPLIT_SEED}:{group}".encode(errors="replace")).digest()


def usable(index: Dataset, views: int) -> Dataset:
    """Keep the studies that have a report and their first `views` image files, and say what was dropped."""
    _refuse_repeated_ids(index)
    kept = empty_splits()
    dropped: dict[str, list[str]] = defaultdict(list)
    for split, studies in index.splits.items():
        for study in studies:
            if len(study.images) > views:
                study = replace(study, images=study.images[:views])
            if fault := _fault(study):
                reason, example = fault
                dropped[reason].append(example)
            else:
                kept[split].append(study)
    dataset = replace(index, splits=kept)

    missing = dropped.get(_MISSING, [])
    if len(missing) > len(dataset):
        raise UserError(
            f"{len(missing):,} of {len(missing) + len(dataset):,} studies in {index.source} lack their image files, "
            f"such as {first_few(missing[:1])}; put the images there, or point --data at the complete set"
        )
    sizes = ", ".join(f"{len(kept[split]):,} {split}" for split in SPLITS)
    log.info(
        "%s (%s): kept %s of %s studies: %s", index.source, index.layout, f"{len(dataset):,}", f"{len(index):,}", sizes
    )
    for reason, names in dropped.items():
        say = log.warning if reason == _MISSING else log.info
        say("dropped %s, %s: %s", f"{len(names):,}", reason, first_few(names))
    for split in ("train", "val"):
        if not kept[split]:
            causes = "".join(f"; {len(names):,} dropped, {reason}" for reason, names in dropped.items())
            raise UserError(f"{index.source} has no usable {split} study ({sizes}{causes}); add some to that split")
    _warn_of_shared_patients(dataset)
    return dataset


def _fault(study: Study) -> tuple[str, str] | None:
    """Why a study cannot be used, and what to name as the example."""
    if not any(map(str.isalnum, study.report)):
        return "no report text in the chosen sections", study.id
    if len(study.report) > MAX_REPORT_CHARS:
        return f"report longer than {MAX_REPORT_CHARS:,} characters", study.id
    if not study.images:
        return "no image listed", study.id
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
