"""Group a folder's images into studies for batch inference. Only first bytes and DICOM headers are read."""

import os
import re
from collections import Counter, defaultdict
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

from rrg.core.errors import UserError, log
from rrg.data.studies import Study
from rrg.imaging.header import Header, text
from rrg.imaging.images import EMPTY, NO_IMAGE, TOO_MANY_BYTES, peek_header

# A file named like this is taken whatever it holds, so that a corrupt one gives an error and does not vanish.
IMAGE_SUFFIXES = {".dcm", ".dicom", ".png", ".jpg", ".jpeg", ".tif", ".tiff", ".bmp", ".gif", ".jp2", ".webp"}
IU_NAME = re.compile(r"(.+_IM-\d+)-\d{4}(-\d+)?(\.dcm)?\.\w+")
DICOMDIR = "1.2.840.10008.1.3.10"


def find_studies(folder: Path, views: int) -> Iterator[Study]:
    """Each study with all its images and rejection notes. DICOM studies come last, and with no `views` alone."""
    if not folder.is_dir():
        raise UserError(f"{folder} is not a folder")
    skipped: Counter[str] = Counter()
    by_uid: dict[str, dict[str, str]] = defaultdict(dict)  # each study's files, with their own UIDs
    notes: dict[str, str] = {}  # for a withdrawn image's UID, the rejection note's file
    accessions: dict[str, str] = defaultdict(str)
    found = False
    for directory, files in walk(folder, skipped):
        loose = []
        for path in files:
            match identify(path):
                case None:
                    skipped["file(s) that are not images"] += 1
                case Header() as header if header.withdraws:
                    notes |= dict.fromkeys(header.withdraws, str(path))
                case Header() as header:
                    by_uid[header.StudyInstanceUID][str(path)] = header.SOPInstanceUID
                    accessions[header.StudyInstanceUID] = header.AccessionNumber or accessions[header.StudyInstanceUID]
                case _ if views:
                    loose.append(path)
        for name, paths in group_by_name(loose, views, directory == folder).items():
            found = True
            yield Study((directory / name).relative_to(folder).as_posix(), tuple(map(str, paths)), "")
    for uid, images in by_uid.items():
        its_notes = sorted({notes[image] for image in images.values() if image in notes})
        yield Study(uid, (*images, *its_notes), "", accession=accessions[uid])
    for what, count in skipped.items():
        log.warning("skipped %d %s", count, what)
    if views and not found and not by_uid:
        raise UserError(f"{folder} holds no PNG, JPEG, TIFF or DICOM image")


def walk(folder: Path, skipped: Counter[str]) -> Iterator[tuple[Path, list[Path]]]:
    """Each directory with its files, sorted, without hidden names. Links are followed, except round in a circle."""

    def unreadable(_: OSError) -> None:
        skipped["folder(s) that cannot be read"] += 1

    for root, directories, names in os.walk(folder, onerror=unreadable, followlinks=True):
        directory = Path(root)
        above = (folder / parent for parent in directory.relative_to(folder).parents)
        if directory.is_symlink() and any(directory.samefile(parent) for parent in above):
            directories.clear()
            continue
        directories[:] = sorted(name for name in directories if not name.startswith("."))
        yield directory, [directory / name for name in sorted(names) if not name.startswith(".")]


def identify(path: Path) -> Header | Path | None:
    """The header of a DICOM image or of a note that withdraws or turns one, any other image's path, or else None."""
    header = peek_header(path)
    if header.damage in (NO_IMAGE, EMPTY, TOO_MANY_BYTES) or not path.is_file():  # of no known format
        return path if path.suffix.lower() in IMAGE_SUFFIXES else None
    with suppress(UserError):  # reading it for inference gives the reason
        if header.withdraws or ((header.Rows or header.turns) and header.StudyInstanceUID):
            return header
        sop_class = header.SOPClassUID or text(getattr(header.dataset, "file_meta", None), "MediaStorageSOPClassUID")
        if sop_class and not header.Rows and is_not_an_image(sop_class):
            return None
    return path


def is_not_an_image(sop_class: str) -> bool:
    """Whether an object without rows is meant to have none, like a report, or is an image cut short."""
    from pydicom.uid import UID

    uid = UID(sop_class)
    return uid == DICOMDIR or (uid.type == "SOP Class" and "Image" not in uid.name)


def group_by_name(paths: list[Path], views: int, at_top: bool) -> dict[str, list[Path]]:
    """The studies among one directory's plain images, by name. The name "." is the directory's own."""
    exams = {path: match[1] for path in paths if views > 1 and (match := IU_NAME.fullmatch(path.name))}
    if len(paths) == views == 2 and not at_top and len(set(exams.values())) < 2:
        return {".": paths}
    stems = Counter(path.stem for path in paths)
    groups = defaultdict(list)
    for path in paths:
        unique = stems[path.stem] == 1 and not os.path.lexists(path.parent / path.stem) and path.stem.strip(".")
        groups[exams.get(path, path.stem if unique else path.name)].append(path)
    return groups
