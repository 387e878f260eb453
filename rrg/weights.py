"""Other people's weights: fetched from the hub, and read without running any code that they hold."""

import pickle
import re
import warnings
from pathlib import Path
from typing import Any

from rrg.errors import UserError, first_line


def read_state(path: Path) -> dict[str, Any]:
    """The dictionary in a safetensors or torch file, with its tensors on the CPU."""
    import torch
    from safetensors.torch import load

    try:
        with path.open("rb") as file:
            # The content decides, since the hub's cache and users both rename files.
            is_safetensors = file.read(9)[8:] == b"{"
            file.seek(0)
            with warnings.catch_warnings(action="ignore"):  # torch warns at length before it refuses a file
                state = load(file.read()) if is_safetensors else torch.load(file, map_location="cpu", weights_only=True)
    except (FileNotFoundError, IsADirectoryError, NotADirectoryError, PermissionError) as error:
        raise UserError(f"cannot read {path}: {error.strerror}") from error
    except Exception as error:  # a damaged file can fail anywhere in either reader, with any exception
        code = isinstance(error, pickle.UnpicklingError) and re.search(r"GLOBAL ([\w.]+)", str(error))
        if code:
            raise UserError(
                f"{path} holds pickled code ({code[1]}), which is never run: save its tensors alone, as a state dict"
            ) from error
        raise UserError(f"{path} is truncated or is not a weights file: copy or download it again") from error
    if not isinstance(state, dict):
        raise UserError(f"{path} holds a {type(state).__name__}, not named tensors: save a state dict")
    return state


def hub_file(repo: str, filename: str) -> Path:
    """A file of a Hugging Face repository, downloaded once into the hub's own cache."""
    from huggingface_hub import hf_hub_download

    try:
        return Path(hf_hub_download(repo, filename))
    except Exception as error:  # the hub, its HTTP client and the disk share no base class
        raise UserError(f"cannot get {filename} of {repo} from the Hugging Face hub ({first_line(error)})") from error
