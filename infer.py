"""Draft chest X-ray reports with an exported model, under onnxruntime and without PyTorch.

    python infer.py img.png --pref 0.5,0.5
    python infer.py frontal.dcm lateral.dcm --pref f1=1 --format sr --out reports/
    python infer.py studies/ --pref 0.5,0.5 > reports.jsonl

The text is an unverified draft for a radiologist, never a diagnosis.
"""

from __future__ import annotations

import hashlib
import io
import json
from collections.abc import Sequence
from dataclasses import asdict, dataclass
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any
from urllib.parse import quote

import click
from PIL import Image

import rrg
from rrg.cli import PATH, Command, beam_option, device_option, pref_option
from rrg.data.folders import find_studies
from rrg.data.manifests import is_manifest, read_image_manifest
from rrg.data.naming import USUAL, Naming, naming_options
from rrg.data.studies import Study
from rrg.errors import UserError, log
from rrg.fhir import diagnostic_report
from rrg.files import write_bytes
from rrg.preference import parse_all
from rrg.runtime.exported import default_folder, read_description
from rrg.sr import structured_report, write_sr
from rrg.views import Listed, Views, read_views

if TYPE_CHECKING:
    from rrg import Report, Reporter
    from rrg.runtime.reporter import Result

DRAFT = "This text is an unverified draft for a radiologist, never a diagnosis."


@click.command(cls=Command)
@click.argument("images", nargs=-1, required=True, type=PATH)
@pref_option
@click.option("--model", type=PATH, help="The exported model.  [default: $MPO_MODEL, or model]")
@device_option
@beam_option
@click.option(
    "--format",
    "form",
    type=click.Choice(["text", "json", "fhir", "sr"]),
    help="json and fhir print one object a line; sr writes DICOM files to --out.  [default: text; json for a batch]",
)
@click.option("--out", type=PATH, help="The folder for --format sr.")
@click.option("--save-input", type=PATH, help="A folder for the 8-bit grey pictures that the model saw.")
@click.option("--strict", is_flag=True, help="Refuse a study whose input would draw a warning.")
@click.option("--batch-size", type=click.IntRange(1, 256), default=8, help="Studies decoded together in a batch.")
@naming_options
def main(
    images: tuple[Path, ...],
    prefs: tuple[str, ...],
    model: Path | None,
    device: str,
    beam: int,
    form: str | None,
    out: Path | None,
    save_input: Path | None,
    strict: bool,
    batch_size: int,
    naming: Naming,
) -> None:
    """Draft a report on IMAGES: the one or two views of a study, or a folder or manifest of many studies."""
    if (form == "sr") != (out is not None):
        raise UserError("--format sr and --out FOLDER go together; other formats are printed")
    for image in images:
        if not image.exists():
            raise UserError(f"there is no file {image}; give an image, a folder or a manifest")
    is_batch = any(path.is_dir() or is_manifest(path) for path in images)
    if is_batch and len(images) > 1:
        raise UserError("a folder or a manifest stands alone; give one of them, or the views of one study")
    if naming != USUAL and not is_manifest(images[0]):
        raise UserError("the column flags and --image-root describe a manifest; give one, or leave them out")

    folder = model or default_folder()
    description = read_description(folder)
    weights = parse_all(prefs, description.objectives)
    output = Output(form or ("json" if is_batch else "text"), out, save_input, is_batch, len(weights) > 1)
    load = partial(rrg.Reporter, folder, device=device, beam=beam, strict=strict)
    if is_batch:
        studies = list_studies(images[0], description.views, naming)
        report_on_batch(load(), studies, weights, batch_size, output)
    else:
        study = Study(images[0].stem, tuple(map(str, images)), report="")
        views = read_views(study.images, description.views, description.preprocessing)  # before the model is loaded
        (result,) = load().batch([views], weights)
        for warning in output.write(study, result):
            log.warning(warning)
        log.info(DRAFT)


def list_studies(source: Path, views: int, naming: Naming) -> list[Study]:
    studies = list(find_studies(source, views) if source.is_dir() else read_image_manifest(source, naming))
    if not studies:
        raise UserError(f"there is no image in {source}; give PNG, JPEG, TIFF or DICOM files")
    return studies


def report_on_batch(
    reporter: Reporter, studies: Sequence[Study], weights: Sequence[tuple[float, ...]], size: int, output: Output
) -> None:
    """Stream the results in the order of the studies. One that fails gives an error record, and the rest go on."""
    from tqdm import tqdm

    for caveat in reporter.caveats:
        log.warning(caveat)
    log.info(DRAFT)
    failures = 0
    results = reporter.batch((study.listed or tuple(map(Listed, study.images)) for study in studies), weights, size)
    for study, result in zip(tqdm(studies, unit="study", disable=None), results, strict=True):
        try:
            output.write(study, result)
        except UserError as error:
            failures += 1
            output.write_error(study, error)
    if failures:
        raise UserError(f"{failures} of {len(studies)} studies failed; their error records say why")
    log.info("reported on %d studies", len(studies))


def file_stem(study_id: str) -> str:
    """An id as a file's name. One that is too long for that is cut, and kept distinct by a hash."""
    stem = quote(study_id, safe="", errors="backslashreplace")
    return stem if len(stem) <= 200 else f"{stem[:150]}-{hashlib.sha256(stem.encode()).hexdigest()[:16]}"


@dataclass(frozen=True)
class Output:
    """Results go to stdout. Paths and ids may identify a patient, so they appear there and never in a notice."""

    form: str
    sr_folder: Path | None
    input_folder: Path | None
    is_batch: bool
    several_preferences: bool

    def write(self, study: Study, result: Result | UserError) -> list[str]:
        """Print a study's reports and return their warnings, or raise its error."""
        if isinstance(result, UserError):
            raise result
        if self.input_folder:
            for number, pixels in enumerate(result.views.pixels, start=1):
                Image.fromarray(pixels).save(png := io.BytesIO(), "PNG")
                write_bytes(self.input_folder / f"{file_stem(study.id)}-{number}.png", png.getvalue())
        for report in result.reports:
            print(self.render(study, result.views, report), flush=True)
        return list(dict.fromkeys(warning for report in result.reports for warning in report.warnings))

    def write_error(self, study: Study, error: UserError) -> None:
        record = {"id": study.id, "images": study.images, "error": str(error)}
        print(f"{study.id}: error: {error}" if self.form == "text" else json.dumps(record), flush=True)

    def render(self, study: Study, views: Views, report: Report) -> str:
        if self.form == "text":
            weights = ", ".join(f"{name}={weight:.3g}" for name, weight in report.preference.items())
            line = f"[{weights}] {report.report}" if self.several_preferences else report.report
            return "\n  warning: ".join([f"{study.id}: {line}", *report.warnings]) if self.is_batch else line

        about: dict[str, Any] = {"model_id": report.model["id"], "model_hash": report.model["hash"]}
        about |= {"preference": report.preference, "warnings": report.warnings}
        if self.form == "fhir":
            return json.dumps(diagnostic_report(report.report, views.headers, **about))
        record = {"id": study.id, "images": [study.images[index] for index in views.order]} | asdict(report)
        record["version"] = rrg.__version__
        if self.sr_folder:
            record["sr"] = str(write_sr(structured_report(report.report, views.headers, **about), self.sr_folder))
        return json.dumps(record)


if __name__ == "__main__":
    main()
