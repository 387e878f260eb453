"""A frozen backbone's features, cached on disk in shards.

A shard's name holds two hashes: of what it is (backbone weights, preprocessing, image paths) and of the images' sizes
and modification times. So runs can share a cache, an interrupted one goes on, and a stale shard is never read.
"""

import hashlib
from collections.abc import Sequence
from pathlib import Path

import numpy as np
import torch
from tqdm import tqdm

from rrg.data.loader import Loader, Reader
from rrg.data.studies import Study
from rrg.errors import UserError, log
from rrg.files import atomic
from rrg.training.processes import Ranks

SHARD = 256


def cache_features(extractor: torch.nn.Module, pixels: Loader, folder: Path, setup: str, ranks: Ranks) -> Reader:
    """Compute the shards that are missing and return their reader. `setup` describes the preprocessing."""
    identity = hashlib.sha256(setup.encode())
    for tensor in extractor.state_dict().values():
        identity.update(tensor.cpu().numpy().tobytes())
    starts = range(0, len(pixels.studies), SHARD)
    paths = [folder / _shard_name(identity.hexdigest(), pixels.studies[start : start + SHARD]) for start in starts]

    missing = [number for number in range(ranks.rank, len(paths), ranks.count) if not _is_whole(paths[number])]
    for number in tqdm(missing, "features", unit="shard", leave=False, disable=None if ranks.first else True):
        for stale in folder.glob(paths[number].name.split("-")[0] + "-*.npy"):
            log.warning("the feature cache %s is stale or damaged, and is computed again", stale)
            stale.unlink()
        features = _extract(extractor, pixels, starts[number], ranks.device)
        with atomic(paths[number]) as scratch, scratch.open("wb") as file:
            np.save(file, features)
    ranks.wait()

    def read(index: int) -> np.ndarray:
        features = np.array(np.load(paths[index // SHARD], mmap_mode="r")[index % SHARD])  # unmapped again at once
        if np.isnan(features[0, 0]):
            raise UserError("its image could not be read")
        return features

    return read


def _shard_name(identity: str, studies: Sequence[Study]) -> str:
    stats = [Path(image).stat() for study in studies for image in study.images]
    parts = [identity, [study.images for study in studies]], [(stat.st_size, stat.st_mtime_ns) for stat in stats]
    return "-".join(hashlib.sha256(repr(part).encode()).hexdigest()[:20] for part in parts) + ".npy"


def _is_whole(path: Path) -> bool:
    try:
        return np.load(path, mmap_mode="r").ndim == 3
    except (OSError, ValueError, EOFError):
        return False


@torch.no_grad()
def _extract(extractor: torch.nn.Module, pixels: Loader, start: int, device: torch.device) -> np.ndarray:
    """One shard in fp16, with NaN for a study that cannot be read."""
    shard = Loader(pixels.studies[start : start + SHARD], lambda index: pixels.read(start + index))
    found: dict[int, np.ndarray] = {}
    for indices, inputs in shard.in_order(16):
        found.update(zip(indices, extractor(torch.from_numpy(inputs).to(device)).half().cpu().numpy(), strict=True))
    unread = np.full(next(iter(found.values())).shape if found else (1, 1), np.nan, np.float16)
    return np.stack([found.get(index, unread) for index in range(len(shard.studies))])
