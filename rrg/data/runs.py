"""A run's data set, read and split as the run had it: for its later stages, its evaluation and its export."""

from collections.abc import Mapping, Sequence
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

from rrg.data.datasets import find_source, load_dataset
from rrg.data.naming import USUAL, Naming
from rrg.data.splits import RECORD_FILE, read_record, record_of
from rrg.data.studies import Dataset, Record
from rrg.data.tables import has_columns
from rrg.errors import UserError, log


def recall(settings: Mapping[str, Any], folder: Path, data: Path) -> Record:
    """The record of the stage in `folder`, which was trained with `settings`, for use on `data`.

    Release 1 kept none, and a checkpoint may be copied without it. The stage's own data then stands in for it.
    """
    if (folder / RECORD_FILE).exists():
        return read_record(folder / RECORD_FILE)
    own = Path(settings["data"])
    record = Record(lost=True, whole_paths="id_column" not in settings, same_place=own.resolve() == data.resolve())
    if record.same_place or not own.exists():
        return record
    log.info("%s has no record of its split, so its own data, %s, is read to make one", folder, own)
    try:
        return record_of(_load(settings, own, Naming.of(settings), replace(record, same_place=True)))
    except UserError as error:
        log.warning("%s", error)
        return record


def load_run_dataset(
    settings: Mapping[str, Any],
    checkpoint: Path,
    data: Path | None = None,
    naming: Naming = USUAL,
    needs: Sequence[str] = ("train", "val"),
    group: str = "",
) -> Dataset:
    """The run's own data, or `data` in its place. What `naming` leaves empty is as the run had it."""
    own = Path(settings["data"])
    data = data or own
    if not data.exists():  # or a missing synthetic set would be drawn afresh
        raise UserError(f"the data set {data} does not exist; name its place with --data")
    stored = Naming.of(settings)
    if data.resolve() != own.resolve():
        stored = _passed_on(stored, data)
    given = {name: value for name, value in asdict(naming).items() if value}
    record = recall(settings, checkpoint.parent, data)
    return _load(settings, data, replace(stored, **given), record, needs=needs, group=group)


def _load(settings: Mapping[str, Any], data: Path, naming: Naming, record: Record, **options: Any) -> Dataset:
    options |= {"views": settings["views"], "sections": settings["sections"]}
    return load_dataset(settings["dataset"], data, naming=naming, record=record, **options)


def _passed_on(stored: Naming, data: Path) -> Naming:
    """Other data takes those of the run's column names that it has, and never its images, whose names may recur."""
    named = {flag: name for flag, name in asdict(stored).items() if name and flag != "image_root"}
    return Naming(**{flag: name for flag, name in named.items() if has_columns(find_source(data), name.split(","))})
