"""Draft chest X-ray reports with an exported model, under onnxruntime and without PyTorch.

    python infer.py img.png --pref 0.5,0.5
    python infer.py frontal.dcm lateral.dcm --pref detail_f1=1 --format sr --out reports/
    python infer.py studies/ --pref 0.5,0.5 > reports.jsonl

The text is an unverified draft for a radiologist, never a diagnosis.
"""

from __future__ import annotations

import atexit
import gc
import hashlib
import json
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any
from urllib.parse import quote
from uuid import UUID

import click
from PIL import Image
from tqdm import tqdm

import rrg
from rrg.cli import PATH, Command, device_option, pref_option
from rrg.core.errors import UserError, log
from rrg.core.files import atomic
from rrg.core.limits import MAX_BEAM
from rrg.core.preference import parse_all
from rrg.core.threads import read_ahead
from rrg.data.datasets import read_image_manifest
from rrg.data.folders import find_studies
from rrg.data.manifests import is_manifest
from rrg.data.naming import USUAL, Naming, naming_options
from rrg.data.studies import Study
from rrg.documents.chain import FORMATS, Shelf, make_document, withdrawal
from rrg.documents.report import headlines
from rrg.imaging.views import Choice, Listed, common_study, describe
from rrg.runtime.regions import picture

if TYPE_CHECKING:
    from rrg import Report, Reporter
    from rrg.runtime.reporter import Result

DRAFT = "This text is an unverified draft for a radiologist, never a diagnosis."


@click.command(cls=Command)
@click.argument("images", nargs=-1, required=True, type=PATH)
@pref_option
@click.option("--readers", type=PATH, help="A JSON file of each reader's preference, for a draft at each.")
@click.option("--model", type=PATH, help="The exported model.  [default: $MPO_MODEL, or model]")
@device_option
@click.option("--beam", type=click.IntRange(1, MAX_BEAM), help="Beam width.  [default: the export's]")
@click.option(
    "--format",
    "form",
    type=click.Choice(["text", "json", *FORMATS]),
    help="json and fhir print an object a line; sr and tid1500 are DICOM files.  [default: text; json for a batch]",
)
@click.option("--out", type=PATH, help="The folder for sr, tid1500 or fhir files. A batch skips what is there.")
@click.option("--indication", help="The reason for the examination.  [default: the manifest's, or the DICOM header's]")
@click.option("--save-input", type=PATH, help="A folder for the pictures that the model saw, and its maps on them.")
@click.option("--strict", is_flag=True, help="Refuse a study whose input would draw a warning.")
@click.option("--allow", multiple=True, metavar="CODE", help="Draft a study that this warning's code would refuse.")
@click.option("--batch-size", type=click.IntRange(1, 256), default=8, help="Studies decoded together in a batch.")
@naming_options
def main(
    images: tuple[Path, ...],
    prefs: tuple[str, ...],
    readers: Path | None,
    form: str | None,
    out: Path | None,
    indication: str | None,
    save_input: Path | None,
    batch_size: int,
    naming: Naming,
    **options: Any,
) -> None:
    """Draft a report on IMAGES: the one or two views of a study, or a folder or manifest of many studies."""
    if form in ("sr", "tid1500") and not out:
        raise UserError(f"--format {form} writes files; give their folder with --out")
    if out and form not in FORMATS:
        raise UserError("--out is the folder for --format sr, tid1500 or fhir; text and json are printed")
    for image in images:
        if not image.exists():
            raise UserError(f"there is no file {image}; give an image, a folder or a manifest")
    is_batch = any(path.is_dir() or is_manifest(path) for path in images)
    if is_batch and len(images) > 1:
        raise UserError("a folder or a manifest stands alone; give one of them, or the views of one study")
    if naming != USUAL and not is_manifest(images[0]):
        raise UserError("the column flags and --image-root describe a manifest; give one, or leave them out")
    if is_batch and indication:
        raise UserError("--indication is one study's; give a batch its indications in a manifest's column")
    if readers and prefs:
        raise UserError("--readers gives the preferences; leave out --pref")

    by_reader = read_readers(readers) if readers else {}
    reporter = rrg.Reporter(**options)
    weights = parse_all([*prefs, *by_reader.values()], reporter.objectives)
    if images[0].is_dir():
        studies = list(find_studies(images[0], reporter.views))
    elif is_batch:
        studies = list(read_image_manifest(images[0], naming))
    else:
        studies = [Study(images[0].stem, tuple(map(str, images)), report="")]
    if not studies:
        raise UserError(f"there is no image in {images[0]}; give PNG, JPEG, TIFF or DICOM files")
    if not reporter.reads_indication and any(study.indication for study in studies):
        log.warning("the manifest has indications, which this model does not read")
    form = form or ("json" if is_batch else "text")
    shelf = Shelf(out, form) if out else None
    Job(reporter, weights, list(by_reader), form, shelf, save_input, is_batch, indication).run(studies, batch_size)


def read_readers(path: Path) -> dict[str, Any]:
    with suppress(ValueError, RecursionError):
        if isinstance(readers := json.loads(path.read_bytes()), dict) and readers:
            return readers
    raise UserError(f'{path} holds no readers; write JSON such as {{"Dr A": {{"bleu1": 0.3, "detail_f1": 0.7}}}}')


def save_pictures(result: Result, folder: Path, study_id: str) -> None:
    """Each view, and the first under each stated finding's map."""
    views = result.views.pixels
    pictures = {str(number): Image.fromarray(pixels) for number, pixels in enumerate(views, start=1)}
    for report in result.reports:
        for name, region in (report.regions or {}).items():
            pictures[f"1-{name.lower().replace(' ', '-')}"] = picture(views[0], result.maps[name], region["side"])
    stem = quote(study_id, safe="", errors="backslashreplace")
    if len(stem) > 200:  # too long for a file's name
        stem = f"{stem[:150]}-{hashlib.sha256(stem.encode()).hexdigest()[:16]}"
    for name, image in pictures.items():
        with atomic(folder / f"{stem}-{name}.png") as scratch:
            image.save(scratch, "PNG")


@dataclass(frozen=True)
class Job:
    """Results go to stdout. Paths and ids may identify a patient, so they appear there and never in a notice."""

    reporter: Reporter
    weights: Sequence[tuple[float, ...]]
    readers: Sequence[str]  # one for each of `weights`, or none
    form: str
    shelf: Shelf | None
    input_folder: Path | None
    is_batch: bool
    typed_indication: str | None

    def run(self, studies: Sequence[Study], size: int) -> None:
        """Stream the results in order. In a batch, a study that fails gives an error record, and the rest go on."""
        for caveat in self.reporter.caveats:
            log.warning(caveat)
        left, failures = self.unfinished(studies), 0
        if len(left) < len(studies):
            log.info("skipped %d studies whose drafts are in the --out folder already", len(studies) - len(left))
        sources, indications = map(self.sources, left), map(self.indication, left)
        results = self.reporter.batch(sources, self.weights, size, indications=indications)
        for study, result in zip(tqdm(left, unit="study", disable=not self.is_batch or None), results, strict=True):
            record: dict[str, Any] = {"id": study.id, "images": study.images}
            try:
                if isinstance(result, UserError):
                    record |= self.withdraw(study, result)
                    raise result
                self.write(study, result)
            except UserError as error:
                if not self.is_batch:
                    raise
                failures, record["error"] = failures + 1, str(error)
                print(f"{study.id}: error: {error}" if self.form == "text" else json.dumps(record), flush=True)
        log.info(DRAFT)
        if failures:
            raise UserError(f"{failures} of {len(studies)} studies failed; their error records say why")
        if self.is_batch:
            log.info("reported on %d studies", len(left))

    def sources(self, study: Study) -> Sequence[str | Listed]:
        return (study.listed or tuple(map(Listed, study.images))) if self.is_batch else study.images

    def indication(self, study: Study) -> str | None:
        """None leaves it to the DICOM header."""
        if self.typed_indication is None and self.reporter.reads_indication:
            return study.indication or None
        return self.typed_indication

    def requests(self, study: Study, choice: Choice) -> list[UUID]:
        return self.reporter.keys(choice, self.weights, self.form, self.indication(study), study.id)

    def unfinished(self, studies: Sequence[Study]) -> Sequence[Study]:
        """Those that lack a current draft in the --out folder. It hears of all first, so that none replaces another."""
        if not (shelf := self.shelf) or not shelf.files:
            return studies
        uids = {}
        for study in studies:
            with suppress(UserError):  # reading it gives the reason
                choice = self.reporter.choose(self.sources(study))
                uids[study], shelf.requests[choice.study][study.id] = choice.study, self.requests(study, choice)

        def is_done(study: Study) -> bool:
            with suppress(UserError):
                if self.is_batch and study in uids and shelf.has(uids[study], study.id):
                    return shelf.has(uids[study], study.id, self.reporter.read(self.sources(study), None))
            return False

        return [study for study, done in zip(studies, read_ahead(is_done, studies), strict=True) if not done]

    def withdraw(self, study: Study, refusal: UserError) -> dict[str, str]:
        """Take back a refused study's draft, unless it may rest on other files, and give the record's new field."""
        if not (shelf := self.shelf) or not (uid := common_study(headers := [*map(describe, self.sources(study))])):
            return {}
        is_whole = self.is_batch or any(one.withdraws or one.turns for one in headers) or shelf.has(uid, study.id)
        shelf.requests[uid].pop(study.id, None)
        drafts = list(shelf.drafts(uid).values()) if is_whole and not shelf.requests[uid] else []
        if not (document := withdrawal(self.form, drafts, refusal, self.reporter.model)):
            return {}
        log.warning("a refused study's earlier draft is withdrawn")
        return shelf.add(uid, document)

    def write(self, study: Study, result: Result) -> None:
        views = result.views
        if self.input_folder:
            save_pictures(result, self.input_folder, study.id)
        keys = self.requests(study, views.choice) if self.form in FORMATS else []
        for number, report in enumerate(result.reports):
            reader = {"reader": self.readers[number]} if self.readers else {}
            record = {"id": study.id, "images": [study.images[index] for index in views.order], **reader}
            record |= {**asdict(report), "version": rrg.__version__}
            if self.shelf:
                place = self.shelf.settle(views.choice.study, keys[number], views)
                record |= self.shelf.add(views.choice.study, make_document(self.form, *place, report, views, study.id))
            elif self.form == "fhir":
                record = make_document("fhir", keys[number], [], report, views, study.id).content
            print(self.text(study, report, *reader.values()) if self.form == "text" else json.dumps(record), flush=True)
        warnings = dict.fromkeys(warning for report in result.reports for warning in report.warnings)
        for warning in warnings:
            if not self.is_batch and warning not in self.reporter.caveats:
                log.warning(warning)

    def text(self, study: Study, report: Report, reader: str = "") -> str:
        """One study's warnings go to stderr, but a draft that means nothing must say so wherever it goes."""
        sections = [f"{name.upper()}: {text}" for name, text in (report.sections or {}).items()]
        line = (" " if self.is_batch else "\n").join(sections or [report.report])
        if self.readers or len(self.weights) > 1:
            weights = ", ".join(f"{name}={weight:.3g}" for name, weight in report.preference.items())
            line = f"[{' '.join(reader.split()) or weights}] {line}"
        before, after = headlines(report)
        warnings = zip(report.warnings, report.warning_codes, strict=True)
        after += [f"warning: {text}" for text, code in warnings if self.is_batch or code == "synthetic-model"]
        lines = [*before, line, *after]
        return f"{study.id}: " + "\n  ".join(lines) if self.is_batch else "\n".join(lines)


if __name__ == "__main__":
    gc.set_threshold(200_000)  # or much of one study's time goes into sweeping the libraries, as they load and at exit
    atexit.register(gc.freeze)
    main()
