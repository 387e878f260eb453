"""Stopping and resuming a stage: the signals, and the file with the weights and Adam's moments.

No random state is stored, because the trainer derives it from the seed and the number of the update.
"""

import hashlib
import signal
from collections import defaultdict
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path

from torch import Tensor, nn, optim

from rrg.checkpoints import read_tensors, write_tensors
from rrg.data.studies import Study
from rrg.errors import UserError
from rrg.training.run_folder import RUN_FORMAT


def fingerprint(studies: Iterable[Study]) -> str:
    digest = hashlib.sha256()
    for study in studies:
        digest.update(repr((study.id, study.report)).encode())
    return digest.hexdigest()


def save_state(path: Path, model: nn.Module, optimizer: optim.Optimizer, step: int, data: str) -> None:
    """`data` is the fingerprint of the studies that the updates so far were drawn from."""
    tensors = {f"model/{name}": tensor for name, tensor in model.state_dict().items()}
    for name, parameter in model.named_parameters():
        tensors |= {f"{moment}/{name}": value for moment, value in optimizer.state.get(parameter, {}).items()}
    write_tensors(path, tensors, {"format": RUN_FORMAT, "step": step, "data": data})


def load_state(path: Path, model: nn.Module, optimizer: optim.Optimizer, data: str) -> int:
    """Restore both, and return the number of updates done."""
    tensors, description = read_tensors(path, RUN_FORMAT)
    if description["data"] != data:
        raise UserError(f"the studies have changed since {path.parent} was started; restore them, or pass --overwrite")
    parts: dict[str, dict[str, Tensor]] = defaultdict(dict)
    for key, tensor in tensors.items():
        part, _, name = key.partition("/")
        parts[part][name] = tensor
    model.load_state_dict(parts.pop("model"))

    names = {parameter: name for name, parameter in model.named_parameters()}
    state = optimizer.state_dict()
    for index, parameter in enumerate(p for group in optimizer.param_groups for p in group["params"]):
        if names[parameter] in parts["step"]:
            moments = {moment: part[names[parameter]] for moment, part in parts.items()}
            # The fused optimiser walks memory in order, so a moment needs its parameter's layout.
            state["state"][index] = {
                moment: value if moment == "step" else parameter.detach().clone().copy_(value)
                for moment, value in moments.items()
            }
    optimizer.load_state_dict(state)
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
