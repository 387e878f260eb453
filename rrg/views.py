"""The images of one study, in the order and number that the model takes: frontal, then lateral."""

from __future__ import annotations

import re
from collections.abc import Sequence
from dataclasses import dataclass
from enum import IntEnum
from typing import TYPE_CHECKING

import numpy as np

from rrg import dicom
from rrg.errors import UserError
from rrg.images import Preprocessing, Source, read_image

if TYPE_CHECKING:
    from pydicom import Dataset

FRONTAL_WORDS = {"PA", "AP", "FRONTAL", "POSTEROANTERIOR", "ANTEROPOSTERIOR", "POSTERO", "ANTERO"}
LATERAL_WORDS = {"LL", "RL", "LAT", "LATERAL"}


class Projection(IntEnum):
    """In the model's order, so that an unknown view takes the place that a known one leaves."""

    FRONTAL = 0
    UNKNOWN = 1
    LATERAL = 2


@dataclass(frozen=True)
class Views:
    pixels: np.ndarray  # uint8 [views, size, size]
    warnings: tuple[str, ...]
    headers: tuple[Dataset, ...]  # of the DICOM sources, in the order of `pixels`
    order: tuple[int, ...]  # indices into the sources, each once


def read_views(sources: Sequence[Source], views: int, preprocessing: Preprocessing) -> Views:
    if len(sources) == 0:
        raise UserError("no image was given")
    if len(sources) > views:
        raise UserError(
            f"{len(sources)} images were given, but the model takes {views} per study; "
            "for batch mode, pass a folder or a manifest to infer.py"
        )
    images, warnings = [], []
    for position, source in enumerate(sources, 1):
        which = f"image {position}: " if len(sources) > 1 else ""
        try:
            images.append(read_image(source, preprocessing))
        except UserError as error:
            raise UserError(f"{which}{error}") from None
        warnings += [which + warning for warning in images[-1].warnings]

    projections = [projection(image.header) for image in images]
    order = sorted(range(len(images)), key=projections.__getitem__)
    headers = [header for index in order if (header := images[index].header) is not None]
    check_patient(headers)
    if differ(headers, "StudyInstanceUID"):
        warnings.append("the images belong to different studies")
    if set(projections) == {Projection.LATERAL}:
        warnings.append("only a lateral view was given, and the model expects a frontal one")
    if len(images) > 1 and set(projections) == {Projection.FRONTAL}:
        warnings.append("both images are frontal views, and the model expects a frontal and a lateral one")
    if len(images) < views:
        warnings.append("the model takes two views and was given one, which it sees twice")
    pixels = np.stack([images[order[slot % len(order)]].pixels for slot in range(views)])
    return Views(pixels, tuple(warnings), tuple(headers), tuple(order))


def check_patient(headers: Sequence[Dataset]) -> None:
    """The name and the birth date count too, as anonymisers often give everyone the same ID."""
    for keyword in ("PatientID", "IssuerOfPatientID", "PatientName", "PatientBirthDate"):
        if differ(headers, keyword):
            raise UserError(f"the images are of different patients ({keyword} differs); pass the views of one study")


def differ(headers: Sequence[Dataset], keyword: str) -> bool:
    values = {dicom.text(header, keyword) for header in headers}
    if keyword == "PatientName":
        values = {name.casefold().rstrip("^= ") for name in values}
    return len(values - {""}) > 1


def projection(header: Dataset | None) -> Projection:
    """By the first attribute that settles it. A third of real headers have no View Position."""
    if header is None:
        return Projection.UNKNOWN
    codes = dicom.value(header, "ViewCodeSequence") or []
    meaning = dicom.text(codes[0], "CodeMeaning") if codes and dicom.is_dataset(codes[0]) else ""
    for description in (dicom.text(header, "ViewPosition"), meaning, dicom.text(header, "SeriesDescription")):
        words = set(re.findall("[A-Z]+", description.upper()))
        frontal, lateral = bool(words & FRONTAL_WORDS), bool(words & LATERAL_WORDS)
        if frontal != lateral:
            return Projection.FRONTAL if frontal else Projection.LATERAL
    # The rows of a lateral view run to the patient's front or back. "L" proves nothing: it is a common default.
    return Projection.LATERAL if dicom.text(header, "PatientOrientation")[:1] in ("A", "P") else Projection.UNKNOWN
