"""IU X-Ray as the National Library of Medicine publishes it, and as Kaggle does."""

import re
from collections import defaultdict
from collections.abc import Iterable
from pathlib import Path
from tempfile import TemporaryDirectory

from rrg.core.errors import UserError, first_line, log
from rrg.data.download import IU_IMAGES, IU_REPORTS, extract, unpack
from rrg.data.studies import Entry
from rrg.data.tables import read_rows
from rrg.imaging.views import Listed

KAGGLE_REPORTS, KAGGLE_VIEWS = "indiana_reports.csv*", "indiana_projections.csv"
LANDMARKS = (KAGGLE_REPORTS, "ecgen-radiology", "NLMCXR_reports/ecgen-radiology", IU_REPORTS)

_IMAGE_FOLDERS = ("NLMCXR_png", "NLMCXR_png/*", "images/images_normalized", "images_normalized", "images", ".")
# One image is CXR1_1_IM-0001-3001.png to NLM, and 1_IM-0001-3001.dcm.png to Kaggle.
_IMAGE_NAME = re.compile(r"(?:CXR)?(\d+)_(?:\d+_)?(IM-[\d-]+)(?:\.dcm)?\.png")
_REMEDY = "restore the file as it was downloaded"


class _Images:
    """The image files under a data folder and their views, whichever publisher named them."""

    def __init__(self, folder: Path) -> None:
        def find() -> dict[str, str]:
            """Paths by key. Of two copies, that in the earlier of _IMAGE_FOLDERS is taken."""
            files = [file for place in _IMAGE_FOLDERS for file in sorted(folder.glob(f"{place}/*.png"))]
            return {_image_key(file.name): str(file) for file in reversed(files) if _IMAGE_NAME.fullmatch(file.name)}

        if not find() and (folder / IU_IMAGES).is_file():
            unpack(folder / IU_IMAGES)
        self.files = find()
        self.folder = Path(next(reversed(self.files.values()))).parent if self.files else folder / "images"
        self.views: dict[str, str] = {}
        self.listed: dict[str, list[str]] = defaultdict(list)
        for table in sorted(folder.glob(f"{KAGGLE_VIEWS}*"))[:1]:
            columns = {"uid": (), "filename": (), "projection": ()}
            for row in read_rows(table, columns, required=list(columns)):
                self.views[_image_key(row["filename"])] = row["projection"]
                self.listed[_study_id(row["uid"], row.where)].append(row["filename"])
        if not self.views:
            advice = f"put Kaggle's {KAGGLE_VIEWS} in {folder} to be sure"
            log.warning("NLM does not say which image is frontal, so the first by name is taken; %s", advice)

    def locate(self, names: Iterable[str]) -> list[Listed]:
        """An absent file gets the path where it belongs."""
        paths = {_image_key(name): str(self.folder / name) for name in sorted(names)}
        return [Listed(self.files.get(key, path), self.views.get(key, "")) for key, path in paths.items()]


def _image_key(name: str) -> str:
    match = _IMAGE_NAME.fullmatch(name)
    return f"{match[1]}_{match[2]}.png" if match else name


def _study_id(text: str, where: str) -> str:
    if match := re.fullmatch(r"(?:CXR)?0*(\d+)(?:_.*|\.0)?", text):
        return f"CXR{match[1]}"
    raise UserError(f"{where} has an id that is not an IU report number; {_REMEDY}")


def _by_number(entries: Iterable[Entry]) -> list[Entry]:
    return sorted(entries, key=lambda entry: (len(entry.id), entry.id))


def read_kaggle(reports: Path) -> list[Entry]:
    if not any(reports.parent.glob(f"{KAGGLE_VIEWS}*")):
        raise UserError(f"{reports} needs {KAGGLE_VIEWS} beside it, which names each report's images")
    images, needed, entries = _Images(reports.parent), ["uid", "findings", "impression"], []
    for row in read_rows(reports, dict.fromkeys([*needed, "indication"], ()), needed):
        name = _study_id(row.pop("uid"), row.where)
        entries.append(Entry(row.where, name, images.locate(images.listed[name]), row))
    return _by_number(entries)


def read_nlm(reports: Path) -> list[Entry]:
    """`reports` is the archive, or a folder of its XML files. macOS adds a "._" file beside each."""
    folder = reports.parent if reports.is_file() or reports.name == "ecgen-radiology" else reports
    images = _Images(folder.parent if folder.name == "NLMCXR_reports" else folder)
    with TemporaryDirectory() as scratch:
        files = extract(reports, Path(scratch)).rglob("[!.]*.xml") if reports.is_file() else reports.glob("[!.]*.xml")
        if not (entries := [_read_xml(file, f"{reports}, {file.name}", images) for file in files]):
            raise UserError(f"{reports} holds no XML report; delete it and run with --download")
    return _by_number(entries)


def _read_xml(file: Path, where: str, images: _Images) -> Entry:
    from defusedxml import ElementTree

    try:
        root = ElementTree.parse(file, forbid_dtd=True).getroot()
    except (ElementTree.ParseError, LookupError, ValueError) as error:
        raise UserError(f"{where} is not valid XML, or declares a DTD ({first_line(error)}); {_REMEDY}") from error
    if (uid := root.find("uId")) is None:
        raise UserError(f"{where} has no uId element, so it is not an IU report; move it out of the folder")
    names = [f"{image.get('id', '')}.png" for image in root.iter("parentImage")]
    if re.search(r"[/\\:]", "".join(names)):
        raise UserError(f"{where} reaches outside the image folder; {_REMEDY}")
    text = {part.get("Label", "").lower(): (part.text or "").strip() for part in root.iter("AbstractText")}
    return Entry(where, _study_id(uid.get("id", ""), where), images.locate(names), text)


def with_published_images(entries: list[Entry], folder: Path) -> list[Entry]:
    """R2Gen's split and reports with NLM's or Kaggle's image files, for a folder that lacks R2Gen's own."""
    images = _Images(folder)
    if not images.files:
        return entries
    log.info("R2Gen's own image files are absent; taking each study's from %s", images.folder)
    names = defaultdict(list)
    for key in images.files:
        names[f"CXR{key.split('_')[0]}"].append(key)
    names.update(images.listed)
    return [entry._replace(images=images.locate(names[entry.id.split("_")[0]]) or entry.images) for entry in entries]
