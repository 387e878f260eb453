"""Time and peak memory of indexing an invented MIMIC-CXR-JPG of the real size, with no image file.

python benchmarks/index_mimic.py
"""

import csv
import gzip
import multiprocessing
import random
import resource
import sys
import tempfile
import textwrap
import time
import zipfile
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import click

sys.path.insert(0, str(Path(__file__).resolve().parent.parent))

from rrg.data.datasets import index_dataset
from rrg.data.synthetic import choose_findings, describe

IMAGES, STUDIES, PATIENTS = 377_110, 227_835, 65_379
MAX_SECONDS, MAX_MEGABYTES = 60, 1000
METADATA = [
    "dicom_id",
    "subject_id",
    "study_id",
    "PerformedProcedureStepDescription",
    "ViewPosition",
    "Rows",
    "Columns",
    "StudyDate",
    "StudyTime",
    "ProcedureCodeSequence_CodeMeaning",
    "ViewCodeSequence_CodeMeaning",
    "PatientOrientationCodeSequence_CodeMeaning",
]


def invented_report(rng: random.Random) -> str:
    """About 650 characters."""
    findings = " ".join(describe(choose_findings(rng), rng) for _ in range(3))
    body = "\n ".join(textwrap.wrap(findings, 75))
    return (
        f"{'FINAL REPORT':>45}\n EXAMINATION:  CHEST (PA AND LAT)\n \n INDICATION:  ___ with cough and fever\n \n"
        f" COMPARISON:  ___\n \n FINDINGS: \n \n {body}\n \n IMPRESSION: \n \n No acute cardiopulmonary process.\n"
    )


def write_release(folder: Path, images: int) -> None:
    rng = random.Random(0)
    reports = [invented_report(rng) for _ in range(1000)]
    with (
        gzip.open(folder / "mimic-cxr-2.0.0-split.csv.gz", "wt", compresslevel=1, newline="") as split_file,
        gzip.open(folder / "mimic-cxr-2.0.0-metadata.csv.gz", "wt", compresslevel=1, newline="") as metadata_file,
        zipfile.ZipFile(folder / "mimic-cxr-reports.zip", "w", zipfile.ZIP_DEFLATED) as archive,
    ):
        split, metadata = csv.writer(split_file), csv.writer(metadata_file)
        split.writerow(["dicom_id", "study_id", "subject_id", "split"])
        metadata.writerow(METADATA)
        previous = None
        for number in range(images):
            study = 50_000_000 + number * STUDIES // IMAGES
            patient = (study - 50_000_000) * PATIENTS // STUDIES
            subject = 10_000_000 + patient * 150
            image = "-".join(f"{rng.getrandbits(32):08x}" for _ in range(5))
            view = "LATERAL" if study == previous else "PA"
            if study != previous:
                archive.writestr(f"files/p{str(subject)[:2]}/p{subject}/s{study}.txt", rng.choice(reports))
            previous = study
            split.writerow([image, study, subject, {1: "validate", 2: "test"}.get(patient % 100, "train")])
            exam = "CHEST (PA AND LAT)"
            metadata.writerow([image, subject, study, exam, view, 3056, 2544, 21800506, 213014.5, exam, view, "Erect"])


def measure(folder: Path, views: int) -> tuple[int, float, float]:
    start = time.perf_counter()
    records = len(index_dataset("mimic", folder, views=views))
    seconds = time.perf_counter() - start
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)
    return records, seconds, peak / 1e6


@click.command(help=__doc__)
@click.option("--images", default=IMAGES, show_default=True)
def main(images: int) -> None:
    within_budget = True
    # Each job gets a fresh process, so that its peak memory is its own.
    with (
        tempfile.TemporaryDirectory() as scratch,
        ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), max_tasks_per_child=1) as pool,
    ):
        pool.submit(write_release, Path(scratch), images).result()
        for views in (1, 2):
            records, seconds, megabytes = pool.submit(measure, Path(scratch), views).result()
            click.echo(f"{images:,} images, views={views}: {records:,} records, {seconds:.1f} s, {megabytes:.0f} MB")
            within_budget &= seconds < MAX_SECONDS and megabytes < MAX_MEGABYTES
    if not within_budget:
        raise click.ClickException(f"indexing took more than {MAX_SECONDS} s or {MAX_MEGABYTES} MB")


if __name__ == "__main__":
    main()
