"""A run's data set, read and split as the run had it: for its later stages, its evaluation and its export."""

import sys
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

from rrg.core.errors import UserError, log
from rrg.core.files import read_versioned_json
from rrg.data.datasets import find_source, load_dataset
from rrg.data.naming import USUAL, Naming
from rrg.data.splits import RECORD_FILE, read_record, record_of
from rrg.data.studies import Dataset, Record
from rrg.data.tables import has_columns


def load_with(settings: Mapping[str, Any], data: Path, **reading: Any) -> Dataset:
    """`load_dataset`, with all that a stage's settings say of its data."""
    stored = {"naming": Naming.of(settings), "frontal_only": settings.get("frontal_only", False)}
    reading = {"views": settings["views"], "sections": settings["sections"], **stored, **reading}
    return load_dataset(settings["dataset"], data, **reading)


def recall(settings: Mapping[str, Any], folder: Path, data: Path) -> Record:
    """The record of the stage in `folder`, which was trained with `settings`, for use on `data`.

    Release 1 kept none, and a checkpoint may be copied without it. The stage's own data then stands in for it.
    """
    if (folder / RECORD_FILE).exists():
        return read_record(folder / RECORD_FILE)
    stage = folder / "stage.json"  # whose settings, unlike a resumed stage's, lack what its release did not have
    had = read_versioned_json(stage, sys.maxsize)["settings"] if stage.exists() else settings
    own, release = Path(settings["data"]), 0 if "frontal_only" in had else 3 if "id_column" in had else 1
    record = Record(release=release, lost=True, same_place=own.resolve() == data.resolve())
    if record.same_place or not own.exists():
        return record
    log.info("%s has no record of its split, so its own data, %s, is read to make one", folder, own)
    try:
        return record_of(load_with(settings, own, record=replace(record, same_place=True)))
    except UserError as error:
        log.warning("%s", error)
        return record


def load_run_dataset(
    settings: Mapping[str, Any], checkpoint: Path, data: Path | None = None, naming: Naming = USUAL, **reading: Any
) -> Dataset:
    """The run's own data, or `data` in its place. What `naming` leaves empty is as the run had it."""
    own = Path(settings["data"])
    data = data or own
    if not data.exists():  # or a missing synthetic set would be drawn afresh
        raise UserError(f"the data set {data} does not exist; name its place with --data")
    stored = Naming.of(settings).given()
    if data.resolve() != own.resolve():  # other data takes the column names that it has, and never the run's images
        stored.pop("image_root", None)
        stored = {flag: name for flag, name in stored.items() if has_columns(find_source(data), name.split(","))}
    record = recall(settings, checkpoint.parent, data)
    return load_with(settings, data, naming=Naming(**stored | naming.given()), record=record, **reading)


def held_out(settings: Mapping[str, Any], checkpoint: Path) -> dict[str, str]:
    """For an export's `training["held_out"]`: hashes of each split's images, by which it knows its own table.

    A stage whose record lacks them needs its data. Without that, this is empty.
    """
    try:
        stored = recall(settings, checkpoint.parent, Path(settings["data"])).held_out
        return dict(stored or record_of(load_run_dataset(settings, checkpoint)).held_out)
    except UserError as error:
        log.warning("the export cannot know the studies that it was trained on: %s", str(error).partition(";")[0])
        return {}
