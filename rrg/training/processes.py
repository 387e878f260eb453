"""The device of this process, and its place among those that torchrun started."""

import os
import sys
import traceback
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from datetime import timedelta
from typing import Any, NoReturn

import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel

from rrg.cli import one_line_errors
from rrg.core.errors import UserError, log


def torch_device(choice: str) -> torch.device:
    if choice != "cpu" and torch.cuda.is_available():
        torch.backends.cudnn.allow_tf32 = False  # as in an export: it moves log-probabilities enough to change reports
        return torch.device("cuda", int(os.environ.get("LOCAL_RANK", 0)))
    if choice == "cuda":
        raise UserError("--device cuda was asked for, but PyTorch finds no CUDA device; fix that or pass --device cpu")
    if choice == "auto":
        log.info("no CUDA device: running on the CPU")
    return torch.device("cpu")


def has_bf16(device: torch.device) -> bool:
    """In hardware: emulated, it is slower than fp32."""
    if device.type == "cuda":
        return torch.cuda.is_bf16_supported(including_emulation=False)
    return torch.cpu._is_avx512_bf16_supported()


@dataclass(frozen=True)
class Ranks:
    device: torch.device
    rank: int = 0
    count: int = 1

    @property
    def first(self) -> bool:
        """The one process that writes."""
        return self.rank == 0

    def total(self, values: torch.Tensor) -> torch.Tensor:
        values = values.to(self.device)
        if self.count > 1:
            dist.all_reduce(values)
        return values

    def joined(self, items: list[Any]) -> list[Any]:
        """Every rank's items, on every rank."""
        if self.count == 1:
            return items
        lists: list[Any] = [None] * self.count
        dist.all_gather_object(lists, items)
        return [item for part in lists for item in part]

    def wait(self) -> None:
        if self.count > 1:
            dist.barrier()

    def share(self, model: torch.nn.Module) -> None:
        """Give every rank the first one's weights and statistics: those that will be saved."""
        for tensor in model.state_dict().values() if self.count > 1 else ():
            dist.broadcast(tensor, 0)

    def parallel(self, module: torch.nn.Module) -> DistributedDataParallel | None:
        """With several ranks, a wrapper that averages their gradients."""
        if self.count == 1:
            return None
        if self.device.type == "cuda":
            from timm.layers import convert_sync_batchnorm  # PyTorch's own drops the activation in timm's norms

            convert_sync_batchnorm(module)
        return DistributedDataParallel(module, find_unused_parameters=True)


@contextmanager
def join_ranks(device_choice: str) -> Iterator[Ranks]:
    """A rank that fails in the block prints its error and ends its process, and with it the job."""
    device = torch_device(device_choice)
    if int(os.environ.get("WORLD_SIZE", 1)) == 1:
        yield Ranks(device)
        return
    if device.type == "cuda":
        torch.cuda.set_device(device)
    dist.init_process_group("nccl" if device.type == "cuda" else "gloo", timeout=timedelta(hours=2))
    try:
        with one_line_errors():
            yield Ranks(device, dist.get_rank(), dist.get_world_size())
    except SystemExit as end:
        _exit_at_once(end.code if isinstance(end.code, int) else 1)
    except Exception:
        traceback.print_exc()
        _exit_at_once(1)
    dist.destroy_process_group()


def _exit_at_once(status: int) -> NoReturn:
    """NCCL's orderly shutdown waits for the other ranks, which wait for this one. torchrun then ends them."""
    sys.stdout.flush()
    sys.stderr.flush()
    os._exit(status)
