"""Safetensors files that describe themselves: checkpoints and training state. Nothing here is pickled."""

import json
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from safetensors import SafetensorError, safe_open
from safetensors.torch import save
from torch import Tensor

from rrg.errors import UserError
from rrg.files import check_format, write_bytes

CHECKPOINT_FORMAT = 2

# What format 1 left to constants in the code, or did in only one way.
FORMAT_1_CONFIG = {"modulation_gain": 20.0, "prompt_sharpness": 8.0, "prompt_gain": 4.0}


def read_checkpoint(path: Path) -> tuple[dict[str, Tensor], dict[str, Any]]:
    """A model's tensors and description, in today's format whichever release wrote them."""
    tensors, description = read_tensors(path, CHECKPOINT_FORMAT)
    if description["format"] == 1 and "config" in description:
        description["config"] |= FORMAT_1_CONFIG
    return tensors, description


def write_tensors(path: Path, tensors: Mapping[str, Tensor], description: dict[str, Any]) -> None:
    plain = {name: tensor.detach().cpu().contiguous() for name, tensor in tensors.items()}
    write_bytes(path, save(plain, {"mpo": json.dumps(description)}))


def read_tensors(path: Path, newest_format: int) -> tuple[dict[str, Tensor], dict[str, Any]]:
    with _opened(path, newest_format) as (file, description):
        return {name: file.get_tensor(name) for name in file.offset_keys()}, description


def read_description(path: Path, newest_format: int) -> dict[str, Any]:
    with _opened(path, newest_format) as (_, description):
        return description


@contextmanager
def _opened(path: Path, newest_format: int) -> Iterator[tuple[Any, dict[str, Any]]]:
    if not path.is_file():
        raise UserError(f"there is no checkpoint {path}; give a run's mle/best.safetensors or rl/best.safetensors")
    try:
        with safe_open(path, "pt") as file:
            description = json.loads((file.metadata() or {}).get("mpo", "{}"))
            check_format(path, description.get("format"), newest_format)
            yield file, description
    except (SafetensorError, json.JSONDecodeError) as error:
        with path.open("rb") as raw:
            pickled = raw.read(4).startswith((b"PK\x03\x04", b"\x80\x02", b"\x80\x03", b"\x80\x04", b"\x80\x05"))
        if pickled:
            raise UserError(f"{path} is a pickle, which can run code; give a .safetensors from train.py") from error
        raise UserError(f"{path} is damaged or half copied; copy it again") from error
