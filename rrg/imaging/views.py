"""The choice among a study's images, in the order and number that the model takes: frontal, then lateral."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import lru_cache
from typing import TypeAlias

import numpy as np

from rrg.core.errors import UserError
from rrg.core.preprocessing import Preprocessing
from rrg.imaging.header import Header, Notice, Projection, check_patient, referenced
from rrg.imaging.images import Box, Source, digest, peek_header, read_pixels

TURNED = Notice("a presentation state flips or turns the image, so sides may be wrong", "orientation")


@dataclass(frozen=True, slots=True)
class Listed:
    """An image file of a study, with what a manifest says of it."""

    path: str
    view: str = ""
    modality: str = ""


@dataclass(frozen=True)
class Remote:
    """An archive's object, which is fetched only if it is chosen."""

    header: Header
    fetch: Callable[[], bytes]


Member: TypeAlias = Source | Listed | Remote  # of a study


@dataclass(frozen=True)
class Views:
    pixels: np.ndarray  # uint8 [views, size, size]
    warnings: tuple[Notice, ...]
    headers: tuple[Header, ...]  # of the DICOM sources, in the order of `pixels`
    order: tuple[int, ...]  # indices into the sources, each once
    frame: Box  # the part of the first image that its pixels show
    choice: Choice
    indication: str | None = None  # what the Reporter gives the model beside them


class Choice:
    """Which of a study's images to read, by their headers alone."""

    def __init__(self, sources: Sequence[Member], views: int, whole: bool = False) -> None:
        headers = [describe(source) for source in sources]
        self.order, self.warnings = choose(headers, views, whole or any(isinstance(one, Listed) for one in sources))
        self.views, self.is_alone = views, len(sources) == 1
        self.images: list[tuple[Source, Header]] = []
        for source, header in ((sources[index], headers[index]) for index in self.order):
            if isinstance(source, Remote):
                header = peek_header(source := source.fetch())
            self.images.append((source.path if isinstance(source, Listed) else source, header))
        self.headers = tuple(header for _, header in self.images if header.dataset is not None)
        # Only a UID shows that two drafts are on one study: two patients' images may both be called frontal.png.
        self.study = self.headers[0].StudyInstanceUID if self.headers else ""

    def marks(self, name: str) -> list[object]:
        """What tells the chosen images from any others. Two studies may hold one plain picture, so `name` counts."""
        marks: list[object] = [header.identity or digest(source) for source, header in self.images]
        return marks if self.images[0][1].identity else [*marks, name]

    def read(self, preprocessing: Preprocessing) -> Views:
        images, warnings = [], []
        for index, (source, header) in zip(self.order, self.images, strict=True):
            which = "" if self.is_alone else f"image {index + 1}: "
            try:
                images.append(read_pixels(source, header, preprocessing))
            except UserError as error:
                raise UserError(f"{which}{error}") from None
            warnings += [Notice(which + warning, warning.code) for warning in images[-1].warnings]
        pixels = np.stack([images[slot % len(images)].pixels for slot in range(self.views)])
        return Views(pixels, (*warnings, *self.warnings), self.headers, tuple(self.order), images[0].frame, self)


def read_views(sources: Sequence[Member], views: int, preprocessing: Preprocessing) -> Views:
    return Choice(sources, views).read(preprocessing)


def describe(source: Member) -> Header:
    if isinstance(source, Remote):
        return source.header
    return peek_header(source.path, source.view, source.modality) if isinstance(source, Listed) else peek_header(source)


@lru_cache(1024)  # MIMIC has 377,000 images, and few kinds of view
def row_header(view: str, modality: str = "") -> Header:
    """The verdict on a manifest's cells alone."""
    return Header(None, view, modality)


def select(images: Sequence[Listed], views: int) -> tuple[list[int], list[Notice]]:
    """The indices that `Choice` would read, and the headers' warnings. For speed, a lone image is not opened."""
    headers = [describe(image) if len(images) > 1 else row_header(image.view, image.modality) for image in images]
    order, warnings = choose(headers, views)
    if headers[order[0]].refusal:
        raise UserError(headers[order[0]].refusal)
    return order, [doubt for index in order for doubt in headers[index].doubts] + warnings


def images_among(headers: Sequence[Header]) -> dict[int, Header]:
    """By their indices. Notes, and what they withdraw, are no part of a study."""
    withdrawn = {uid for header in headers for uid in header.withdraws if uid}
    return {i: one for i, one in enumerate(headers) if not one.is_note and one.SOPInstanceUID not in withdrawn}


def common_study(headers: Sequence[Header]) -> str:
    """The Study Instance UID, if they name just one."""
    uids = {header.StudyInstanceUID for header in headers} - {""}
    return uids.pop() if len(uids) == 1 else ""


def choose(headers: Sequence[Header], views: int, whole: bool = True) -> tuple[list[int], list[Notice]]:
    """The indices to read, and the study's warnings.

    Of a `whole` study, or of too many images with one Study Instance UID, those are the best. Otherwise all.
    """
    kept, withdrawn = images_among(headers), any(header.withdraws for header in headers)
    if not kept:
        raise UserError("a rejection note leaves the study no image" if withdrawn else "the study has no image")
    images = list(kept.values())
    one_study = len({image.StudyInstanceUID for image in images}) == 1 and images[0].StudyInstanceUID
    if whole or withdrawn or (len(images) > views and one_study):
        order = best(images, views)
    elif len(images) <= views:
        order = sorted(range(len(images)), key=lambda index: images[index].projection)
    else:
        raise UserError(
            f"{len(images)} images were given, but the model takes {views} per study; "
            "for batch mode, pass a folder or a manifest to infer.py"
        )
    read = {images[index].SOPInstanceUID for index in order}
    # A state that names no image may mean any.
    is_turned = any(read.intersection(referenced([one.dataset]) or read) for one in headers if one.turns)
    return [list(kept)[index] for index in order], [TURNED] * is_turned + check_study(images, order, views)


def best(headers: Sequence[Header], views: int) -> list[int]:
    """The best image, and beside it only what is as sound. A study with nothing usable keeps one, for the error."""
    top, *others = ranked(headers)
    chosen, first = [top], headers[top]
    for index in others:
        other = headers[index]
        is_lesser_copy = other.is_lateral == first.is_lateral and other.generation > first.generation
        if not (other.refusal or other.unfitness > first.unfitness or is_lesser_copy):
            chosen.append(index)
    return sorted(chosen[:views], key=lambda index: headers[index].projection)


def ranked(headers: Sequence[Header]) -> list[int]:
    """The index of a study's best image, then the others, of which the most unlike it comes first."""

    def demerits(index: int) -> tuple[int, ...]:
        one = headers[index]
        return one.unfitness, one.is_lateral, one.generation == 2, one.projection, one.generation, one.view != "PA"

    by_uid = sorted(range(len(headers)), key=lambda i: headers[i].SOPInstanceUID)  # in whatever order the files come
    newest_first = sorted(by_uid, key=lambda i: headers[i].acquired, reverse=True)  # a retake wins
    order = sorted(newest_first, key=demerits)
    return order[:1] + sorted(order[1:], key=lambda i: -abs(headers[i].projection - headers[order[0]].projection))


def check_study(headers: Sequence[Header], order: Sequence[int], views: int) -> list[Notice]:
    """Refuse two patients, even if only one's images were chosen, and warn of views that the model does not expect."""
    check_patient(headers)
    sides = {headers[index].projection for index in order}
    found = []
    if len({header.StudyInstanceUID for header in headers} - {""}) > 1:
        found.append(Notice("the images belong to different studies", "different-studies"))
    if sides == {Projection.LATERAL}:
        found.append(Notice("only a lateral view was given, and the model expects a frontal one", "lateral-only"))
    if len(order) > 1 and sides == {Projection.FRONTAL}:
        text = "both images are frontal views, and the model expects a frontal and a lateral one"
        found.append(Notice(text, "two-frontal-views"))
    if len(order) < views:
        found.append(Notice("the model takes two views and was given one, which it sees twice", "missing-view"))
    if left_out := Counter(kind(header) for index, header in enumerate(headers) if index not in order):
        names = ", ".join(f"{count} {name}" for name, count in left_out.items())
        found.append(Notice(f"a view of the study was left out and not read: {names}", "view-left-out"))
    return found


def kind(header: Header) -> str:
    """What to call an image that was left out."""
    if header.unfitness:
        return "unusable" if header.refusal else header.misfits[0].code.replace("-", " ")
    return "of unknown projection" if header.projection == Projection.UNKNOWN else header.projection.name.lower()
