"""How fast one thread turns JPEGs of MIMIC's size into model input, against a full decode.

python benchmarks/loader.py [IMAGE] [--repeats 20] [--json]
"""

import io
import json
import statistics
import sys
import time
from collections.abc import Callable
from pathlib import Path

import click
import numpy as np
from PIL import Image

sys.path.insert(0, str(Path(__file__).resolve().parent.parent))

from rrg.images import Preprocessing, read_image

WIDTH, HEIGHT, QUALITY = 2500, 3000, 95  # as MIMIC-CXR-JPG
PREPROCESSING = Preprocessing()


def make_jpeg(source: Path | None) -> bytes:
    """Decoding time follows the file's size, so the picture gets the grain that a detector gives."""
    random = np.random.default_rng(0)
    picture = Image.open(source) if source else Image.fromarray(random.integers(0, 256, (24, 20), np.uint8))
    smooth = np.asarray(picture.convert("L").resize((WIDTH, HEIGHT), Image.Resampling.BICUBIC))
    grainy = np.clip(smooth + random.normal(0, 2, smooth.shape), 0, 255).astype(np.uint8)
    file = io.BytesIO()
    Image.fromarray(grainy).save(file, "JPEG", quality=QUALITY)
    return file.getvalue()


def ours(data: bytes) -> np.ndarray:
    return read_image(data, PREPROCESSING).pixels


def full_grey(data: bytes) -> np.ndarray:
    return np.asarray(Image.open(io.BytesIO(data)).resize((PREPROCESSING.size,) * 2, Image.Resampling.BILINEAR))


def full_rgb(data: bytes) -> np.ndarray:
    """What R2Gen's loader does."""
    image = Image.open(io.BytesIO(data)).convert("RGB")
    return np.asarray(image.resize((PREPROCESSING.size,) * 2, Image.Resampling.BILINEAR))


def milliseconds(load: Callable[[bytes], np.ndarray], data: bytes) -> float:
    start = time.perf_counter()
    load(data)
    return 1000 * (time.perf_counter() - start)


@click.command(help=__doc__)
@click.argument("image", type=click.Path(exists=True, dir_okay=False, path_type=Path), required=False)
@click.option("--repeats", type=click.IntRange(1), default=20, show_default=True)
@click.option("--json", "as_json", is_flag=True, help="Print one JSON object.")
def main(image: Path | None, repeats: int, as_json: bool) -> None:
    data = make_jpeg(image)
    difference = np.abs(ours(data).astype(int) - full_grey(data))
    rounds = [[milliseconds(load, data) for load in (ours, full_grey, full_rgb)] for _ in range(repeats)]  # interleaved
    ours_ms, grey_ms, rgb_ms = map(statistics.median, zip(*rounds, strict=True))
    results = {
        "jpeg_megabytes": len(data) / 1e6,
        "reduced_ms": ours_ms,
        "full_grey_ms": grey_ms,
        "full_rgb_ms": rgb_ms,
        "speedup_over_full_grey": grey_ms / ours_ms,
        "speedup_over_full_rgb": rgb_ms / ours_ms,
        "images_per_second": 1000 / ours_ms,
        "mean_grey_level_difference": float(difference.mean()),
        "max_grey_level_difference": int(difference.max()),
    }
    click.echo(json.dumps(results) if as_json else "\n".join(f"{name:28}{x:8.2f}" for name, x in results.items()))


if __name__ == "__main__":
    main()
