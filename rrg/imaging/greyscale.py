"""From a DICOM's stored values to 8-bit grey with white bones."""

from __future__ import annotations

from typing import TYPE_CHECKING

import numpy as np

from rrg.core.errors import UserError
from rrg.imaging.header import Notice, number, text

if TYPE_CHECKING:
    from pydicom import Dataset

MIN_SPREAD = 0.3  # of the grey scale, which a window must fill
MIN_VISIBLE = 0.3  # of the pixels, which a window must leave neither black nor white
BAD_WINDOW = Notice(
    "the DICOM window is invalid or hides most of the image, which is scaled by its own range instead", "window"
)
TOO_DEEP = Notice(
    "the values exceed the DICOM header's Bits Stored, so they are scaled by their own range", "bit-depth"
)
CONTRADICTION = Notice("the DICOM header contradicts itself on polarity, so the bones may come out black", "polarity")
REVERSED = Notice("the DICOM slope or look-up table reverses the polarity, so the bones may come out black", "polarity")


def to_grey(stored: np.ndarray, header: Dataset, equalize: bool) -> tuple[np.ndarray, list[Notice]]:
    """The grey-scale pipeline of PS3.4 N.2: modality transform, then VOI transform, then one inversion."""
    notes = []
    exposed = ~padding(stored, header)
    judged = sample(exposed)
    if not judged.any():
        raise UserError("the image is blank")
    if header.get("ModalityLUTSequence"):
        values = look_up(stored, header.ModalityLUTSequence[0], header)
    else:
        values = stored.astype(np.float32) * number(header, "RescaleSlope", 1) + number(header, "RescaleIntercept")
    if not np.isfinite(values).all():
        raise UserError("the image holds NaN or infinite values; replace them")

    shown = None if equalize else apply_voi(values, header)
    if shown is not None and is_too_deep(sample(stored)[judged], header):
        shown, notes = None, [TOO_DEEP]  # the window may be meant for either depth
    if shown is not None and hides_the_image(sample(shown)[judged], sample(values)[judged]):
        shown, notes = None, [BAD_WINDOW]
    if shown is None:
        as_stored = stored.dtype == np.uint8 and not equalize and np.array_equal(stored, values)
        shown = values / 255 if as_stored else stretch(values, exposed)
    grey = (255 * shown if equalize else np.rint(255 * shown)).astype(np.uint8)  # MIMIC's conversion truncates

    monochrome1, shape = header.PhotometricInterpretation == "MONOCHROME1", text(header, "PresentationLUTShape")
    invert = {"INVERSE": True, "IDENTITY": False}.get(shape, monochrome1)
    if invert != monochrome1:
        notes.append(CONTRADICTION)
    elif grey.flat[stored.argmin()] > grey.flat[stored.argmax()]:
        notes.append(REVERSED)
    grey = np.where(exposed, 255 - grey if invert else grey, 0)
    return equalized(grey) if equalize else grey, notes


def sample(values: np.ndarray) -> np.ndarray:
    """Enough of a picture to judge it by."""
    return values[:: 1 + values.shape[0] // 128, :: 1 + values.shape[1] // 128]


def is_too_deep(stored: np.ndarray, header: Dataset) -> bool:
    """By more than lossy compression overshoots."""
    return stored.dtype.kind != "f" and int(stored.max()) - int(stored.min()) > 1.5 * 2**header.BitsStored


def hides_the_image(shown: np.ndarray, values: np.ndarray) -> bool:
    """Whether a window is too wide, or clips most of what there is to see. A wide blank border is no fault of its."""
    return spread(shown) < MIN_SPREAD or visible(shown) < min(MIN_VISIBLE, visible(stretch(values)) / 2)


def spread(values: np.ndarray) -> float:
    """The range, without the few extremes that a burned-in label gives."""
    return float(np.ptp(np.percentile(values, [1, 99])))


def visible(shown: np.ndarray) -> float:
    return float(((shown > 0.02) & (shown < 0.98)).mean())


def padding(stored: np.ndarray, header: Dataset) -> np.ndarray:
    if not text(header, "PixelPaddingValue"):
        return np.zeros(stored.shape, bool)
    first = number(header, "PixelPaddingValue")
    ends = np.array([first, number(header, "PixelPaddingRangeLimit", first)], int).astype(stored.dtype)  # US or SS
    return (stored >= ends.min()) & (stored <= ends.max())


def apply_voi(values: np.ndarray, header: Dataset) -> np.ndarray | None:
    """The first VOI table or else the first window (PS3.3 C.11.2), onto 0 to 1. None if there is neither."""
    if header.get("VOILUTSequence"):
        table = header.VOILUTSequence[0]
        shown, depth = look_up(values, table, header), table.LUTDescriptor[2]
        used = int(entries(table, header).max()).bit_length()
        if used not in (depth - 1, depth):  # the stated depth can be wrong
            depth = max(used, 1)
        return shown / (2**depth - 1)
    if not (text(header, "WindowCenter") and text(header, "WindowWidth")):
        return None
    centre, width = number(header, "WindowCenter"), number(header, "WindowWidth")
    function = text(header, "VOILUTFunction")
    if function not in ("SIGMOID", "LINEAR_EXACT"):
        centre, width = centre - 0.5, width - 1
    if width <= 0:
        return np.zeros_like(values)
    offset = (values - centre) / width
    return 0.5 + 0.5 * np.tanh(2 * offset) if function == "SIGMOID" else np.clip(offset + 0.5, 0, 1)


def look_up(values: np.ndarray, table: Dataset, header: Dataset) -> np.ndarray:
    outputs = entries(table, header).astype(np.float32)
    return outputs.take(values.astype(np.int32) - table.LUTDescriptor[1], mode="clip")


def entries(table: Dataset, header: Dataset) -> np.ndarray:
    """A table's outputs. It may be one short, as its last entry serves all higher inputs."""
    count, data = table.LUTDescriptor[0] % 2**16 or 2**16, table.LUTData
    if isinstance(data, bytes):
        word = ">u2" if header.original_encoding[1] is False else "<u2"
        packed = table.LUTDescriptor[2] <= 8 and len(data) <= count + 1
        data = np.frombuffer(data, "u1" if packed else word)
    if len(data) < count - 1:
        raise UserError("a DICOM look-up table is shorter than its descriptor says; export the file again")
    return np.asarray(data[:count])


def stretch(values: np.ndarray, where: np.ndarray | bool = True) -> np.ndarray:
    """Onto 0 to 1, by the range of the values `where`."""
    values = values.astype(np.float64)
    low, high = values.min(where=where, initial=np.inf), values.max(where=where, initial=-np.inf)
    values -= low
    values /= (high - low) or 1
    return values.clip(0, 1, out=values)


def equalized(grey: np.ndarray) -> np.ndarray:
    """Global histogram equalisation with OpenCV's mapping, which made MIMIC's JPGs."""
    below = np.bincount(grey.ravel(), minlength=256).cumsum()
    return np.rint(255 * stretch(below, below > 0)).astype(np.uint8)[grey]
