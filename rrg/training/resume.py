"""Stopping and resuming a stage: the signals, and the file with the weights and Adam's moments.

No random state is stored, because the trainer derives it from the seed and the number of the update.
"""

import hashlib
import signal
from collections import defaultdict
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, optim

from rrg.backbones import current_names, lasting_names
from rrg.checkpoints import read_tensors, write_tensors
from rrg.data.studies import Study
from rrg.errors import UserError
from rrg.training.run_folder import RUN_FORMAT


def fingerprint(studies: Iterable[Study]) -> str:
    digest = hashlib.sha256()
    for study in studies:
        digest.update(repr((study.id, study.report)).encode())
    return digest.hexdigest()


MOMENTS = ("exp_avg", "exp_avg_sq")


def save_state(path: Path, model: Any, optimizer: optim.Optimizer, step: int, data: str) -> None:
    """`data` is the fingerprint of the studies that the updates so far were drawn from."""
    parts: dict[str, dict[str, Tensor]] = defaultdict(dict, model=model.state_dict())
    for name, parameter in model.named_parameters():
        for part, value in optimizer.state.get(parameter, {}).items():
            parts[part][name] = value
    for part in ("model", *MOMENTS):
        parts[part] = lasting_names(model.extractor.network, parts[part])
    tensors = {f"{part}/{name}": tensor for part in parts for name, tensor in parts[part].items()}
    write_tensors(path, tensors, {"format": RUN_FORMAT, "step": step, "data": data})


def load_state(path: Path, model: Any, optimizer: optim.Optimizer, data: str) -> int:
    """Restore both, and return the number of updates done."""
    tensors, description = read_tensors(path, RUN_FORMAT)
    if description["data"] != data:
        raise UserError(f"the studies have changed since {path.parent} was started; restore them, or pass --overwrite")
    parts: dict[str, dict[str, Tensor]] = defaultdict(dict)
    for key, tensor in tensors.items():
        part, _, name = key.partition("/")
        parts[part][name] = tensor
    for part in ("model", *MOMENTS):
        parts[part] = current_names(model.extractor.network, parts[part])
    model.load_state_dict(parts["model"])

    for name, parameter in model.named_parameters():
        if name in parts["exp_avg"]:
            # The fused optimiser walks memory in order, so a moment needs its parameter's layout.
            state = {moment: torch.empty_like(parameter).copy_(parts[moment][name]) for moment in MOMENTS}
            steps = parts["step"].get(name, torch.tensor(float(description["step"])))
            optimizer.state[parameter] = state | {"step": steps.to(parameter.device)}
    return description["step"]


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
