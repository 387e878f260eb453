"""DICOM: how a file is parsed, and how its stored values become a picture with white bones.

pydicom is imported inside the functions, so that a run on plain images never loads it.
"""

from __future__ import annotations

import logging
import struct
import sys
import warnings
import zlib
from typing import TYPE_CHECKING, BinaryIO, TypeGuard

import numpy as np

from rrg.errors import UserError
from rrg.header import number, text
from rrg.limits import MAX_IMAGE_BYTES

if TYPE_CHECKING:
    from pydicom import Dataset

PARSERS = ("pydicom", "highdicom", "PIL", "tifffile", "imagecodecs")
CORRUPT = "the DICOM file is truncated or corrupt; copy or export it again"


def silence_parsers() -> None:
    """Their warnings and log lines quote patient data. The setting is process-wide, as no scoped one is thread-safe."""
    modules = rf"({'|'.join(PARSERS)}|rrg\.(dicom|header|sr))\b"
    if not any(getattr(entry[3], "pattern", "") == modules for entry in warnings.filters):
        warnings.filterwarnings("ignore", module=modules)
    for logger in map(logging.getLogger, PARSERS):
        logger.propagate = False
        if not logger.handlers:
            logger.addHandler(logging.NullHandler())


def is_dicom(data: bytes) -> bool:
    """Old archives omit the preamble, and start with one of the first tags of group 2 or 8."""
    return data[128:132] == b"DICM" or (len(data) > 131 and data[0] in (2, 8) and data[1] == data[3] == 0)


def is_dataset(source: object) -> TypeGuard[Dataset]:
    module = sys.modules.get("pydicom.dataset")  # which is loaded if anyone holds a data set
    return isinstance(source, getattr(module, "Dataset", ()))


def read_dataset(file: BinaryIO, header_only: bool = False) -> Dataset:
    from pydicom import dcmread, filereader, uid

    silence_parsers()
    try:
        filereader.read_preamble(file, force=True)
        meta = filereader.read_dataset(file, False, True, stop_when=lambda tag, *_: tag.group != 2)
        if meta.get("TransferSyntaxUID") == uid.DeflatedExplicitVRLittleEndian:
            check_inflated_size(file)
        file.seek(0)
        return dcmread(file, force=True, stop_before_pixels=header_only)
    except UserError:
        raise
    except Exception:
        raise UserError(CORRUPT) from None


def check_inflated_size(file: BinaryIO) -> None:
    inflater, size = zlib.decompressobj(-zlib.MAX_WBITS), 0
    while not inflater.eof and (chunk := file.read(4096)):
        size += len(inflater.decompress(chunk))
        if size > MAX_IMAGE_BYTES:
            raise UserError(f"the DICOM file inflates past the limit of {MAX_IMAGE_BYTES // 2**20} MiB")


def without_pixels(dataset: Dataset) -> Dataset:
    header = dataset[:0x7FE00000]
    if hasattr(dataset, "file_meta"):
        header.file_meta = dataset.file_meta
    return header


def display(dataset: Dataset, equalize: bool) -> tuple[np.ndarray, list[str]]:
    """The picture and any warnings. A grey picture is uint8 [rows, columns], and its bones are white."""
    if not any(keyword in dataset for keyword in ("PixelData", "FloatPixelData", "DoubleFloatPixelData")):
        raise UserError("the DICOM object has no pixel data: it is truncated, or only its header was read")
    try:
        stored = stored_values(dataset)
        return (stored, []) if stored.ndim == 3 else to_grey(stored, dataset, equalize)
    except UserError:
        raise
    except Exception:
        raise UserError(CORRUPT) from None


def stored_values(dataset: Dataset) -> np.ndarray:
    from pydicom import FileMetaDataset, pixels, uid

    syntax = getattr(dataset, "file_meta", {}).get("TransferSyntaxUID")
    if not syntax:  # from an old archive, or built in memory
        syntax = uid.ExplicitVRBigEndian if dataset.original_encoding[1] is False else uid.ExplicitVRLittleEndian
        dataset = dataset[:]
        dataset.file_meta = FileMetaDataset()
        dataset.file_meta.TransferSyntaxUID = syntax
    if syntax in (*uid.UncompressedTransferSyntaxes, uid.RLELossless):
        stored = pixels.pixel_array(dataset)
    elif syntax in (*uid.JPEGTransferSyntaxes, *uid.JPEGLSTransferSyntaxes, *uid.JPEG2000TransferSyntaxes):
        stored = decompress(dataset)
    else:
        raise UserError("the DICOM transfer syntax is not supported; export the image uncompressed")
    if stored.shape not in ((dataset.Rows, dataset.Columns), (dataset.Rows, dataset.Columns, 3)):
        raise UserError(CORRUPT)
    return pixels.apply_color_lut(stored, dataset) if dataset.PhotometricInterpretation == "PALETTE COLOR" else stored


def decompress(dataset: Dataset) -> np.ndarray:
    """Through imagecodecs. For lossless and 12-bit JPEG, pydicom's own choices are GPL code or GDCM."""
    import imagecodecs
    from pydicom import encaps, uid

    syntax = dataset.file_meta.TransferSyntaxUID
    frame = next(encaps.generate_frames(dataset.PixelData, number_of_frames=1))
    is_j2k = syntax in uid.JPEG2000TransferSyntaxes
    # A decoder allocates what the stream claims, and libjpeg paints grey what is cut off before the end marker.
    if coded_shape(frame, is_j2k) != (dataset.Rows, dataset.Columns, dataset.SamplesPerPixel):
        raise UserError(CORRUPT)
    if is_j2k:
        stored = imagecodecs.jpeg2k_decode(frame)
    elif b"\xff\xd9" not in frame[frame.rindex(b"\xff\xda") :]:
        raise UserError(CORRUPT)
    elif syntax in uid.JPEGLSTransferSyntaxes:
        stored = imagecodecs.jpegls_decode(frame)
    else:
        space = "RGB" if dataset.PhotometricInterpretation == "RGB" else None
        stored = imagecodecs.jpeg8_decode(frame, colorspace=space, outcolorspace=space)
    signed = dataset.PixelRepresentation == 1
    lossy = "Lossless" not in syntax.keyword or syntax == uid.JPEGLSNearLossless
    if lossy and signed == (stored.dtype.kind == "i"):
        return stored  # lossy values may overshoot Bits Stored, and must not wrap around
    unused = max(8 * stored.itemsize - dataset.BitsStored, 0)
    words = stored.view(f"i{stored.itemsize}" if signed else f"u{stored.itemsize}")
    return (words << unused) >> unused  # which also extends the sign


def coded_shape(frame: bytes, is_j2k: bool) -> tuple[int, ...]:
    """Rows, columns and samples, by a compressed stream's own header."""
    if is_j2k:
        columns, rows, left, top, samples = struct.unpack_from(">8x4I16xH", frame, frame.index(b"\xff\x4f\xff\x51"))
        return rows - top, columns - left, samples
    at = 2
    while frame[at + 1] not in (0xC0, 0xC1, 0xC2, 0xC3, 0xF7):  # the start-of-frame markers
        at += 1 if frame[at + 1] == 0xFF else 2 + int.from_bytes(frame[at + 2 : at + 4])
    return struct.unpack_from(">5xHHB", frame, at)


def to_grey(stored: np.ndarray, header: Dataset, equalize: bool) -> tuple[np.ndarray, list[str]]:
    """The grey-scale pipeline of PS3.4 N.2: modality transform, then VOI transform, then one inversion."""
    notes = []
    exposed = ~padding(stored, header)
    if not exposed.any():
        raise UserError("the image is blank")
    if header.get("ModalityLUTSequence"):
        values = look_up(stored, header.ModalityLUTSequence[0], header)
    else:
        values = stored.astype(np.float32) * number(header, "RescaleSlope", 1) + number(header, "RescaleIntercept")
    if not np.isfinite(values).all():
        raise UserError("the image holds NaN or infinite values; replace them")

    shown = None if equalize else apply_voi(values, header)
    if shown is not None and not np.ptp(shown[exposed]) > 2 / 255:
        notes.append("the DICOM window is invalid or hides the whole image, which is scaled by its own range instead")
        shown = None
    if shown is None:
        as_stored = stored.dtype == np.uint8 and not equalize and np.array_equal(stored, values)
        shown = values / 255 if as_stored else stretch(values, exposed)
    grey = (255 * shown if equalize else np.rint(255 * shown)).astype(np.uint8)  # MIMIC's conversion truncates

    monochrome1, shape = header.PhotometricInterpretation == "MONOCHROME1", text(header, "PresentationLUTShape")
    invert = {"INVERSE": True, "IDENTITY": False}.get(shape, monochrome1)
    if invert != monochrome1:
        notes.append("the DICOM header contradicts itself on polarity; check that the bones come out white")
    grey = np.where(exposed, 255 - grey if invert else grey, 0)
    return equalized(grey) if equalize else grey, notes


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
    count, data = table.LUTDescriptor[0] % 2**16 or 2**16, table.LUTData
    if isinstance(data, bytes):
        word = ">u2" if header.original_encoding[1] is False else "<u2"
        data = np.frombuffer(data, word if len(data) >= 2 * count else "u1")
    if len(data) < count:
        raise UserError(CORRUPT)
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
