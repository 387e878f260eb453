"""From a file, bytes, an array or a DICOM data set to the pixels that the model sees, in training and inference alike.

Messages name no file and quote no parser, because either may identify a patient. Callers add the name if they may.
"""

from __future__ import annotations

import io
import os
from dataclasses import dataclass
from typing import TYPE_CHECKING, TypeAlias

import numpy as np
from PIL import Image, ImageOps

from rrg.errors import UserError

if TYPE_CHECKING:
    import pydicom

Source: TypeAlias = "str | os.PathLike[str] | bytes | np.ndarray | pydicom.Dataset"
FILTERS = {"bilinear": Image.Resampling.BILINEAR, "bicubic": Image.Resampling.BICUBIC}


@dataclass(frozen=True)
class Preprocessing:
    size: int = 224
    resize: int | None = None
    resample: str = "bilinear"
    mean: tuple[float, ...] = (0.485, 0.456, 0.406)
    std: tuple[float, ...] = (0.229, 0.224, 0.225)
    equalize: bool = False


@dataclass(frozen=True)
class Radiograph:
    pixels: np.ndarray
    warnings: tuple[str, ...] = ()
    header: pydicom.Dataset | None = None


def read_image(source: Source, preprocessing: Preprocessing) -> Radiograph:
    box = None
    try:
        if isinstance(source, np.ndarray):
            image = Image.fromarray(source)
        else:
            image = Image.open(io.BytesIO(source) if isinstance(source, bytes) else source)
            side = 2 * (preprocessing.resize or preprocessing.size)
            drafted = image.draft(None, (side, side)) if image.getexif().get(274, 1) == 1 else None
            box = drafted[1] if drafted else None
            image = ImageOps.exif_transpose(image)
    except (OSError, ValueError, TypeError):
        raise UserError("not a readable PNG, JPEG or TIFF image") from None
    if image.mode[0] in "IF":
        values = np.asarray(image, np.float32)
        image = Image.fromarray(np.rint((values - values.min()) * (255 / np.ptp(values))).astype(np.uint8))
    return Radiograph(fit(image.convert("L"), preprocessing, box))


def fit(image: Image.Image, preprocessing: Preprocessing, box: tuple[float, float, float, float] | None) -> np.ndarray:
    size, resample = preprocessing.size, FILTERS[preprocessing.resample]
    if preprocessing.resize is None:
        return np.array(image.resize((size, size), resample, box))
    extent = box[2:] if box else image.size
    width, height = (int(preprocessing.resize * side / min(extent)) for side in extent)
    left, top = (width - size) // 2, (height - size) // 2
    return np.array(image.resize((width, height), resample, box).crop((left, top, left + size, top + size)))
