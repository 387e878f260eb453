"""A small invented tree in the layout of MIMIC-CXR-JPG, with the reports of MIMIC-CXR."""

import csv
import gzip
import random
import textwrap
from pathlib import Path

from rrg.data.synthetic import choose_findings, describe, draw

SPLIT_OF = ["train", "validate", "test", "train", "train", "train"]  # by patient, in turn


def make_mimic(folder, studies=24):
    """Two studies a patient. Every third study has a frontal image alone; the others list their lateral first."""
    folder, rng = Path(folder), random.Random(0)
    split = [["dicom_id", "study_id", "subject_id", "split"]]
    metadata = [["dicom_id", "subject_id", "study_id", "PerformedProcedureStepDescription", "ViewPosition", "Rows"]]
    for number in range(studies):
        patient = number // 2
        subject, study = 10_000_000 + patient % 3 * 1_000_000 + patient, 50_000_000 + number
        place = folder / f"files/p{str(subject)[:2]}/p{subject}/s{study}"
        place.mkdir(parents=True)
        findings = choose_findings(rng)
        place.with_suffix(".txt").write_text(whole_report(describe(findings, rng), bool(findings)))
        for view in ["AP"] if number % 3 == 2 else ["LATERAL", "PA"]:
            image = "-".join(f"{rng.getrandbits(32):08x}" for _ in range(5))
            draw(findings, 96, rng, lateral=view == "LATERAL").save(place / f"{image}.jpg", quality=95)
            split.append([image, study, subject, SPLIT_OF[patient % len(SPLIT_OF)]])
            metadata.append([image, subject, study, "CHEST (PA AND LAT)", view, 96])
    for name, rows in (("split", split), ("metadata", metadata)):
        with gzip.open(folder / f"mimic-cxr-2.0.0-{name}.csv.gz", "wt", newline="") as file:
            csv.writer(file).writerows(rows)
    return folder


def whole_report(findings, abnormal):
    body = "\n ".join(textwrap.wrap(findings, 70))
    impression = "Abnormal chest radiograph." if abnormal else "No acute cardiopulmonary process."
    return (
        "                                 FINAL REPORT\n EXAMINATION:  CHEST (PA AND LAT)\n \n"
        " INDICATION:  ___ year old with cough\n \n COMPARISON:  None.\n \n"
        f" FINDINGS: \n \n {body}\n \n IMPRESSION: \n \n {impression}\n"
    )
