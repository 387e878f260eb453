"""Stopping and resuming a stage: the signals, and the file with the weights and Adam's moments.

No random state is stored, because the trainer derives it from the seed and the number of the update.
"""

import hashlib
import signal
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, optim

from mpo import MPO, current_names, lasting_names, read_description, read_tensors, write_tensors
from rrg.core.errors import UserError, log
from rrg.core.observations import NO_FINDING
from rrg.data.splits import fingerprint, has_changed
from rrg.data.studies import Dataset
from rrg.training.batches import Data
from rrg.training.run_folder import RUN_FORMAT, StageFolder

MOMENTS = ("exp_avg", "exp_avg_sq")


def fingerprints(data: Data) -> dict[str, str]:
    """Of what updates are drawn from, wherever its files lie."""
    found = {"data": fingerprint([*data.train.images.studies, *data.val.images.studies])}
    return found | {
        "labels": fingerprint(data.labelled.images.studies, data.labelled.labels[:, :NO_FINDING, :3])
        if data.labelled
        else ""
    }


def saved_step(folder: StageFolder, dataset: Dataset, marks: dict[str, str], steps: int) -> int:
    """The number of updates done, which must be no more than `steps`, and on data with these fingerprints."""
    if not folder.state.exists():
        return 0
    description = read_description(folder.state, RUN_FORMAT)
    if description["format"] < 3:
        description |= marks | ({} if _is_as_begun(folder, dataset, description) else {"data": ""})
    for name, what in (("data", "the studies have"), ("labels", "the --labels table or its images have")):
        if description[name] != marks[name]:
            raise UserError(
                f"{what} changed since {folder.path} was started; restore them, "
                f"or go on from its checkpoint with --init {folder.path} and another --run"
            )
    if (done := description["step"]) > steps:
        raise UserError(f"{folder.path} has done {done} steps, so it cannot end at {steps}; ask for more")
    return done


def _is_as_begun(folder: StageFolder, dataset: Dataset, description: dict[str, Any]) -> bool:
    """Formats 1 and 2 hashed each report with its id, or with its images' names."""
    digest = hashlib.sha256()
    for study in [*dataset.splits["train"], *dataset.splits["val"]]:
        name = study.id if description["format"] == 1 else [Path(image).name for image in study.images]
        digest.update(repr((name, study.report)).encode())
    if digest.hexdigest() == description["data"]:
        return not has_changed(dataset)
    if is_untouched := dataset.source.stat().st_mtime <= folder.record.stat().st_mtime and description["format"] == 1:
        log.warning("%s is unchanged, but release 1 read some of its studies otherwise", dataset.source)
    return is_untouched


def save_state(path: Path, model: Any, optimizer: optim.Optimizer, step: int, marks: dict[str, str]) -> None:
    parts: dict[str, dict[str, Tensor]] = defaultdict(dict, model=model.state_dict())
    for name, parameter in model.named_parameters():
        for part, value in optimizer.state.get(parameter, {}).items():
            parts[part][name] = value
    for part in ("model", *MOMENTS):
        parts[part] = lasting_names(model.extractor.network, parts[part])
    tensors = {f"{part}/{name}": tensor for part in parts for name, tensor in parts[part].items()}
    write_tensors(path, tensors, {"format": RUN_FORMAT, "step": step, "model": model.description} | marks)


def resumed_model(folder: StageFolder, settings: dict[str, Any], dataset: Dataset) -> MPO:
    """The model of a stage's state, with its weights. An earlier release described it only in the best checkpoint."""
    state = read_description(folder.state, RUN_FORMAT)
    if "model" in state or folder.best.exists():
        model = MPO.described(state.get("model") or read_description(folder.best, MPO.FORMAT))
    else:
        from rrg.earlier import as_begun

        model = as_begun(state["format"], settings, dataset)
    model.restore(_parts(folder.state)[0]["model"])
    return model


def _parts(path: Path) -> tuple[dict[str, dict[str, Tensor]], dict[str, Any]]:
    tensors, description = read_tensors(path, RUN_FORMAT)
    parts: dict[str, dict[str, Tensor]] = defaultdict(dict)
    for key, tensor in tensors.items():
        part, _, name = key.partition("/")
        parts[part][name] = tensor
    return parts, description


def load_state(path: Path, model: MPO, optimizer: optim.Optimizer) -> None:
    parts, description = _parts(path)
    model.restore(parts["model"])
    for moment in MOMENTS:
        parts[moment] = current_names(model.extractor.network, parts[moment])
    for name, parameter in model.named_parameters():
        if name in parts["exp_avg"]:
            # The fused optimiser walks memory in order, so a moment needs its parameter's layout.
            state = {moment: torch.empty_like(parameter).copy_(parts[moment][name]) for moment in MOMENTS}
            steps = parts["step"].get(name, torch.tensor(float(description["step"])))
            optimizer.state[parameter] = state | {"step": steps.to(parameter.device)}


@contextmanager
def stop_requests() -> Iterator[list[int]]:
    """Collect SIGTERM and Ctrl-C in a list, so that the trainer can save between two updates."""
    received: list[int] = []
    numbers = (signal.SIGINT, signal.SIGTERM)
    previous = [signal.signal(number, lambda number, _: received.append(number)) for number in numbers]
    try:
        yield received
    finally:
        for number, handler in zip(numbers, previous, strict=True):
            signal.signal(number, handler)
