"""The images of one study, in the order and number that the model takes: frontal, then lateral."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np

from rrg.errors import UserError
from rrg.images import Preprocessing, Source, read_image

if TYPE_CHECKING:
    import pydicom


@dataclass(frozen=True)
class Views:
    pixels: np.ndarray  # uint8 [views, size, size]
    warnings: tuple[str, ...]
    headers: tuple[pydicom.Dataset, ...]  # of the DICOM sources, in the order of `pixels`
    order: tuple[int, ...]  # indices into the sources, each once


def read_views(sources: Sequence[Source], views: int, preprocessing: Preprocessing) -> Views:
    if not sources:
        raise UserError("no image was given")
    if len(sources) > views:
        raise UserError(
            f"{len(sources)} images were given, but the model takes {views} per study; "
            "for batch mode, pass a folder or a manifest to infer.py"
        )
    images = [read_image(source, preprocessing) for source in sources]
    warnings = [warning for image in images for warning in image.warnings]
    if len(images) < views:
        warnings.append("the model takes two views and was given one, which it sees twice")
    pixels = np.stack([images[slot % len(images)].pixels for slot in range(views)])
    return Views(pixels, tuple(warnings), (), tuple(range(len(images))))
