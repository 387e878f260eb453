"""The images of one study, in the order and number that the model takes: frontal, then lateral."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from enum import IntEnum

import numpy as np

from rrg.errors import UserError
from rrg.header import Header, check_patient, differ, doubts, refusal
from rrg.images import Preprocessing, Source, read_image

FRONTAL_WORDS = {"PA", "AP", "FRONTAL", "POSTEROANTERIOR", "ANTEROPOSTERIOR", "POSTERO", "ANTERO"}
LATERAL_WORDS = {"LL", "RL", "LAT", "LATERAL"}


class Projection(IntEnum):
    """In the model's order, so that an unknown view takes the place that a known one leaves."""

    FRONTAL = 0
    UNKNOWN = 1
    LATERAL = 2


@dataclass(frozen=True, slots=True)
class Listed:
    """An image file of a study, with what a manifest says of it."""

    path: str
    view: str = ""
    modality: str = ""


@dataclass(frozen=True)
class Views:
    pixels: np.ndarray  # uint8 [views, size, size]
    warnings: tuple[str, ...]
    headers: tuple[Header, ...]  # of the DICOM sources, in the order of `pixels`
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

    projections = [projection(image.record or Header()) for image in images]
    order = sorted(range(len(images)), key=projections.__getitem__)
    headers = [header for index in order if (header := images[index].record)]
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


def frontal_first(images: Sequence[tuple[str, str]]) -> tuple[str, ...]:
    """Order (path, view) pairs so that the first two are a frontal and a lateral, where the study has both."""
    return tuple(images[index][0] for index in ranked([Header(ViewPosition=view) for _, view in images]))


def ranked(headers: Sequence[Header]) -> list[int]:
    """The index of a study's best image, then the others: the sound before the doubtful, and the most unlike first."""
    if len(headers) < 2:
        return list(range(len(headers)))
    doubt = [2 if refusal(header) else int(bool(doubts(header))) for header in headers]
    side = [projection(header) for header in headers]
    newest_first = sorted(range(len(headers)), key=lambda i: acquired(headers[i]), reverse=True)  # a retake wins
    best, *others = sorted(newest_first, key=lambda i: (doubt[i], side[i], headers[i].ViewPosition != "PA"))
    return [best, *sorted(others, key=lambda i: (doubt[i], -abs(side[i] - side[best])))]


def acquired(header: Header) -> str:
    return header.AcquisitionDate + header.AcquisitionTime[:6].ljust(6, "0")


def projection(header: Header) -> Projection:
    """By the first attribute that settles it. A third of real headers have no View Position."""
    for description in (header.ViewPosition, header.ViewCodeSequence, header.SeriesDescription):
        words = set(re.findall("[A-Z]+", description.upper()))
        frontal, lateral = bool(words & FRONTAL_WORDS), bool(words & LATERAL_WORDS)
        if frontal != lateral:
            return Projection.FRONTAL if frontal else Projection.LATERAL
    # The rows of a lateral view run to the patient's front or back. "L" proves nothing: it is a common default.
    return Projection.LATERAL if header.PatientOrientation.startswith(("A", "P")) else Projection.UNKNOWN
