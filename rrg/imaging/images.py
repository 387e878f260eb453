"""From a file, bytes, an array or a DICOM data set to the pixels that the model sees, in training and inference alike.

Messages name no file and quote no parser, because either may identify a patient. Callers add the name where they may.
"""

from __future__ import annotations

import hashlib
import io
import logging
import math
import os
import stat
import sys
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from importlib import import_module
from pathlib import Path
from types import ModuleType
from typing import TYPE_CHECKING, BinaryIO, TypeAlias, TypeGuard, Union

import numpy as np
from PIL import ExifTags, Image, ImageOps

from rrg.core.errors import UserError
from rrg.core.limits import MAX_IMAGE_BYTES, MAX_PIXELS
from rrg.core.preprocessing import Preprocessing
from rrg.imaging import jpeg
from rrg.imaging.greyscale import spread, stretch
from rrg.imaging.header import Header, Notice, number

if TYPE_CHECKING:
    import pydicom

Source: TypeAlias = Union[str, os.PathLike[str], bytes, np.ndarray, Image.Image, "pydicom.Dataset"]
Box: TypeAlias = tuple[float, float, float, float]  # left, top, right and bottom, as fractions of an image

FILTERS = {"bilinear": Image.Resampling.BILINEAR, "bicubic": Image.Resampling.BICUBIC}
SIGNATURES = {"PNG": (b"\x89PNG",), "JPEG": (b"\xff\xd8\xff",), "TIFF": (b"II*\0", b"MM\0*", b"II+\0", b"MM\0+")}
PARSERS = ("pydicom", "highdicom", "PIL", "tifffile", "imagecodecs")
PNG_DEPTH_AT = 24
MIN_SIDE = 8
MAX_ASPECT = 10
MIN_CONTRAST = 40  # grey levels
TOO_MANY_PIXELS = f"the image is over the limit of {MAX_PIXELS // 10**6} megapixels; scale it down"
NO_IMAGE, EMPTY = "not a PNG, JPEG, TIFF or DICOM image", "the file is empty"
TOO_MANY_BYTES = f"the image is over the limit of {MAX_IMAGE_BYTES // 2**20} MiB; scale it down"
SEVERAL_FRAMES = "the file holds several frames; save the radiograph as a single image"


@dataclass(frozen=True)
class Radiograph:
    pixels: np.ndarray  # uint8 [size, size], bones white
    warnings: tuple[Notice, ...] = ()
    header: pydicom.Dataset | None = None  # without the pixel data
    record: Header | None = None  # the verdict on `header`
    frame: Box = (0, 0, 1, 1)  # the part of the image that `pixels` show


def read_image(source: Source, preprocessing: Preprocessing) -> Radiograph:
    return read_pixels(source, peek_header(source), preprocessing)


def peek_header(source: Source, view: str = "", modality: str = "") -> Header:
    """Without reading a pixel. It never fails: a file that does not open has a header with `damage`."""
    silence_parsers()
    try:
        dataset = source if is_dataset(source) else None
        if dataset is None and not isinstance(source, np.ndarray | Image.Image):
            with opened(source) as (file, kind):
                dataset = dicom().read_dataset(file, header_only=True) if kind == "DICOM" else None
        return Header(None if dataset is None else without_pixels(dataset), view, modality)
    except UserError as error:
        return Header(None, view, modality, damage=str(error))


def read_pixels(source: Source, header: Header, preprocessing: Preprocessing) -> Radiograph:
    if header.refusal or header.damage:
        raise UserError(header.refusal or header.damage)
    notes: list[Notice] = []
    if isinstance(source, np.ndarray):
        image = from_array(source)
    elif isinstance(source, Image.Image):
        image = from_pillow(source)
    elif is_dataset(source):
        image, notes = from_dicom(source, preprocessing.equalize)
    else:
        with opened(source) as (file, kind):
            check_bytes(file.seek(0, os.SEEK_END))
            file.seek(0)
            if kind == "DICOM":
                image, notes = from_dicom(dicom().read_dataset(file), preprocessing.equalize)
            else:
                image = {"PNG": open_png, "JPEG": open_jpeg, "TIFF": open_tiff}[kind](file.read())
    pixels, frame, flaws = finish(image, preprocessing)
    record = None if header.dataset is None else header
    return Radiograph(pixels, (*header.doubts, *notes, *flaws), header.dataset, record, frame)


def digest(source: Source) -> str:
    """Of an image's content, for one that has no UID."""
    if is_dataset(source):
        return hashlib.sha256(source.get("PixelData") or b"").hexdigest()
    if isinstance(source, np.ndarray | Image.Image):
        return hashlib.sha256(np.asarray(source).tobytes()).hexdigest()
    with opened(source) as (file, _):
        return hashlib.file_digest(file, "sha256").hexdigest()  # type: ignore[arg-type, call-overload]


@contextmanager
def opened(source: object) -> Iterator[tuple[BinaryIO, str]]:
    """A file and its format. Decoders raise nearly every type, with text that may quote the file: none gets out."""
    with open_file(source) as file:
        start = file.read(132)
        kind = next((kind for kind, signatures in SIGNATURES.items() if start.startswith(signatures)), "")
        # Old archives omit DICOM's preamble, which may be a TIFF header, and start with a tag of group 2 or 8.
        if start[128:] == b"DICM" or (len(start) == 132 and start[0] in (2, 8) and start[1] == start[3] == 0):
            kind = "DICOM"
        if not kind:
            check_bytes(file.seek(0, os.SEEK_END))
            raise UserError(NO_IMAGE if start else EMPTY)
        file.seek(0)
        try:
            yield file, kind
        except UserError:
            raise
        except Image.DecompressionBombError:
            raise UserError(TOO_MANY_PIXELS) from None
        except Exception:
            raise UserError(f"the {kind} file is truncated or corrupt; copy or export it again") from None


def silence_parsers() -> None:
    """Their warnings and log lines quote patient data. The setting is process-wide, as no scoped one is thread-safe."""
    modules = rf"({'|'.join(PARSERS)}|rrg\.(imaging|documents))\b"
    if not any(getattr(entry[3], "pattern", "") == modules for entry in warnings.filters):
        warnings.filterwarnings("ignore", module=modules)
    for logger in map(logging.getLogger, PARSERS):
        logger.propagate = False
        if not logger.handlers:
            logger.addHandler(logging.NullHandler())


def is_dataset(source: object) -> TypeGuard[pydicom.Dataset]:
    module = sys.modules.get("pydicom.dataset")  # which is loaded if anyone holds a data set
    return isinstance(source, getattr(module, "Dataset", ()))


def dicom() -> ModuleType:
    """On first use, so that a run on plain images never loads pydicom."""
    return import_module("rrg.imaging.dicom")


def without_pixels(dataset: pydicom.Dataset) -> pydicom.Dataset:
    try:
        header = dataset[:0x7FE00000]
    except Exception:  # pydicom parses the empty attributes here
        raise UserError(dicom().CORRUPT) from None
    if hasattr(dataset, "file_meta"):
        header.file_meta = dataset.file_meta
    return header


def open_file(source: object) -> BinaryIO:
    if isinstance(source, bytes | bytearray | memoryview):
        return io.BytesIO(source)
    if not isinstance(source, str | os.PathLike):
        raise UserError(f"an image is a path, bytes, an array, a PIL image or a data set, not {type(source).__name__}")
    try:
        if not stat.S_ISREG(Path(source).stat().st_mode):  # a pipe would block for ever
            raise UserError("the image is not a regular file")
        return Path(source).open("rb")
    except (OSError, ValueError) as error:
        raise UserError(f"cannot read the image: {getattr(error, 'strerror', None) or 'invalid path'}") from None


def check_bytes(count: int) -> None:
    if count > MAX_IMAGE_BYTES:
        raise UserError(TOO_MANY_BYTES)


def check_size(width: int, height: int) -> None:
    if width * height > MAX_PIXELS:
        raise UserError(TOO_MANY_PIXELS)
    if min(width, height) < max(MIN_SIDE, max(width, height) / MAX_ASPECT):
        raise UserError(f"an image of {width} x {height} pixels is too small or too narrow to be a radiograph")


def from_dicom(dataset: pydicom.Dataset, equalize: bool) -> tuple[Image.Image, list[Notice]]:
    width, height = int(number(dataset, "Columns")), int(number(dataset, "Rows"))
    if not (width and height):
        raise UserError("the DICOM object holds no image, or is truncated")
    check_size(width, height)
    pixels, notes = dicom().display(dataset, equalize)
    return from_array(pixels), notes


def open_jpeg(data: bytes) -> Image.Image:
    image = Image.open(io.BytesIO(data), formats=["JPEG"])
    check_size(*image.size)

    def decode(stream: bytes) -> np.ndarray:
        decoded = Image.open(io.BytesIO(stream), formats=["JPEG"])
        return np.asarray(decoded.convert("RGB") if decoded.mode == "CMYK" else decoded)

    return upright(from_array(jpeg.decode_whole(data, decode)), image.getexif().get(ExifTags.Base.Orientation, 1))


def open_png(data: bytes) -> Image.Image:
    image: Image.Image = Image.open(io.BytesIO(data), formats=["PNG"])
    check_size(*image.size)
    if getattr(image, "is_animated", False):
        raise UserError(SEVERAL_FRAMES)
    image.verify()  # decoding alone skips the checksums
    image = Image.open(io.BytesIO(data), formats=["PNG"])
    orientation, depth = image.getexif().get(ExifTags.Base.Orientation, 1), data[PNG_DEPTH_AT]
    if depth == 16 and len(image.getbands()) > 1:  # Pillow would keep only the high bytes
        from imagecodecs import png_decode

        image = from_array(png_decode(data))
    elif depth == 16:
        image = from_array(np.asarray(image))
    return upright(image, orientation)


def open_tiff(data: bytes) -> Image.Image:
    """Through tifffile: Pillow lacks 64-bit floats and 16-bit colour, and its libtiff prints to stderr."""
    from tifffile import COMPRESSION, PHOTOMETRIC, TiffFile

    with TiffFile(io.BytesIO(data)) as tiff:
        page = tiff.pages.first
        check_size(page.imagewidth, page.imagelength)
        check_bytes(max(page.size, math.prod(page.chunks)) * page.bitspersample // 8)
        if page.imagedepth > 1 or not all(getattr(other, "is_reduced", False) for other in tiff.pages[1:]):
            raise UserError(SEVERAL_FRAMES)
        extents = list(zip(page.dataoffsets, page.databytecounts, strict=True))
        if len(extents) < math.prod(page.chunked) or not all(0 < count <= len(data) - at for at, count in extents):
            raise ValueError("strips are missing")  # tifffile would fill them with black
        values = page.asarray(maxworkers=1)
        orientation = int(page.tags.valueof("Orientation", 1))
        if page.axes == "SYX":
            values = np.moveaxis(values, 0, -1)
        if page.photometric == PHOTOMETRIC.PALETTE and page.colormap is not None:
            values = (page.colormap.T >> 8).astype(np.uint8)[values]
        elif page.photometric == PHOTOMETRIC.MINISWHITE:
            values = -values if values.dtype.kind == "f" else ~values
        elif page.photometric > PHOTOMETRIC.RGB and page.compression != COMPRESSION.JPEG:  # JPEG strips give RGB
            raise UserError("the TIFF's colour space is not supported; save it as grey or RGB")
        if page.bitspersample < 8 and page.photometric != PHOTOMETRIC.PALETTE:
            values = values.astype(np.uint16)  # so that its few levels are stretched
    return upright(from_array(values), orientation)


def upright(image: Image.Image, orientation: int) -> Image.Image:
    image.getexif()[ExifTags.Base.Orientation] = orientation
    return ImageOps.exif_transpose(image)


def from_pillow(image: Image.Image) -> Image.Image:
    check_size(*image.size)
    try:
        image = ImageOps.exif_transpose(image)  # which also decodes it
    except (OSError, ValueError):
        raise UserError("the PIL image is closed, or its file is truncated; open it again") from None
    return from_array(np.asarray(image)) if image.mode.startswith(("I", "F")) else image


def from_array(values: np.ndarray) -> Image.Image:
    """8-bit values stay as they are. Any other type is scaled by its own range."""
    channels = values.shape[2] if values.ndim == 3 else 1
    if values.ndim not in (2, 3) or not 1 <= channels <= 4 or values.dtype.kind not in "buif":
        raise UserError("an image must be numbers of shape [height, width] or [height, width, 1 to 4 channels]")
    check_size(values.shape[1], values.shape[0])
    if values.dtype != np.uint8:
        if not np.isfinite(values).all():
            raise UserError("the image holds NaN or infinite values; replace them")
        opacity: np.ndarray | int = 1
        if channels in (2, 4):
            values, alpha = values[..., :-1], values[..., -1:]
            opacity = np.clip(alpha / (alpha.max() or 1), 0, 1)
        values = np.rint(255 * stretch(values) * opacity).astype(np.uint8)
    return Image.fromarray(values[..., 0] if values.shape[2:] == (1,) else values)


def finish(image: Image.Image, preprocessing: Preprocessing) -> tuple[np.ndarray, Box, list[Notice]]:
    """Make an 8-bit image grey and of the model's size."""
    flaws = []
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "black"), image.convert("RGBA"))
    if image.mode != "L" and is_colourful(image):
        flaws.append(Notice("the image is in colour, so it may be a photograph and not a radiograph", "colour"))
    if 2 * max(image.size) < preprocessing.size:
        text = f"the image has only {image.width} x {image.height} pixels, far fewer than the model takes"
        flaws.append(Notice(text, "few-pixels"))
    pixels, frame = fit(image.convert("L"), preprocessing)
    if np.ptp(pixels) <= 2:  # lossy compression leaves a ripple on a flat image
        raise UserError("the image is blank")
    if spread(pixels) < MIN_CONTRAST:
        text = "the image has hardly any contrast: it is nearly all black, white or grey"
        flaws.append(Notice(text, "low-contrast"))
    if is_negative(pixels):
        flaws.append(Notice("the image looks like a negative, with a dark spine between bright lungs", "polarity"))
    return pixels, frame, flaws


def is_negative(pixels: np.ndarray) -> bool:
    """Whether the middle quarter, from neck to abdomen, is clearly darker than the upper chest on both sides of it."""
    start, stop = 3 * len(pixels) // 8, 5 * len(pixels) // 8
    beside = np.delete(pixels[:stop], slice(start, stop), axis=1)
    return bool(beside.mean() - pixels[:, start:stop].mean() > pixels.std() / 4)


def is_colourful(image: Image.Image) -> bool:
    """Whether more of the image is coloured than an arrow or a label would explain."""
    sample = np.asarray(image.resize((64, 64), Image.Resampling.NEAREST).convert("RGB"))
    return bool((np.ptp(sample, axis=2) > 20).mean() > 0.1)


def fit(image: Image.Image, preprocessing: Preprocessing) -> tuple[np.ndarray, Box]:
    width = height = size = preprocessing.size
    if preprocessing.resize is not None:
        width, height = (int(preprocessing.resize * side / min(image.size)) for side in image.size)
    # Each of the two passes rounds, and Pillow's versions differ in their order. This is Pillow 13's.
    columns_first = image.height - height > max(0, 2 * (image.width - width))
    resample = FILTERS[preprocessing.resample]
    halfway = image.resize((image.width, height) if columns_first else (width, image.height), resample)
    left, top = (width - size) // 2, (height - size) // 2
    square = halfway.resize((width, height), resample).crop((left, top, left + size, top + size))
    return np.array(square), (left / width, top / height, (left + size) / width, (top + size) / height)
