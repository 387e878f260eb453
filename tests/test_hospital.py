"""The commands of docs/hospital.md, on drawn chests and with a tiny model."""

import json
import random
import re
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import openpyxl
import pytest
from checkout import ROOT
from dicom_tools import Archive, wait_for
from fake_dicom import make_dicom
from tiny import succeed

import evaluate
import export
import train
from rrg import Reporter
from rrg.data import synthetic

pytestmark = pytest.mark.slow

SCRIPTS = {"train": train, "evaluate": evaluate, "export": export}
TINY = {"mle": " --weights random --image-size 64 --backbone-depth 1 --epochs 2 --warmup 5", "rl": " --steps 2"}
SITE, OPEN_DATA = (
    "".join(re.findall(r"(?s)```sh\n(.*?)```", part)).replace("\\\n", "").splitlines()
    for part in (ROOT / "docs/hospital.md").read_text().split("## From open data")
)


def run(line):
    _, script, arguments = line.split(maxsplit=2)
    return succeed(SCRIPTS[script], arguments + (TINY[arguments.split()[1]] if script == "train" else ""))


def drawn_study(number, rng):
    findings = [synthetic.Finding("pneumothorax", "left", 0.8)] if number % 2 else synthetic.choose_findings(rng)
    header = {"AccessionNumber": f"{number:08d}", "PatientID": f"P{number}", "StudyInstanceUID": f"2.25.{number}"}
    return make_dicom(np.asarray(synthetic.draw(findings, 96, rng)), **header), synthetic.describe(findings, rng)


def test_from_a_ris_export_to_a_draft_in_orthanc(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    rng, book = random.Random(0), openpyxl.Workbook()
    book.active.append(["accession", "report", "reader"])
    Path("dicom").mkdir()
    for number in range(1, 301):
        image, report = drawn_study(number, rng)
        image.save_as(f"dicom/{number}.dcm")
        book.active.append([number, report, "Dr A"])
    book.save("ris.xlsx")

    *steps, bridge = SITE
    assert "hours" in run(steps[0]).stdout and not Path("site").exists()
    for line in steps[1:]:
        if line.startswith("cp "):
            source, signed = map(Path, line.split()[1:])
            signed.write_text(source.read_text().replace("No pneumothorax is seen.\n", ""))
        else:
            run(line)
    assert "No pneumothorax is seen." not in Path("model-site/phrasebook.txt").read_text()
    results = json.loads(Path("checked/results.json").read_text())
    assert results["studies"] == 60 and Path("checked/readers.json").exists()

    with Archive(tmp_path) as archive, Path("bridge.log").open("w") as log:
        arguments = bridge.replace("http://127.0.0.1:8042", archive.url).split()[1:]
        process = subprocess.Popen([sys.executable, "-m", "rrg", *arguments], stderr=log, env={"PYTHONPATH": str(ROOT)})
        try:
            wait_for(lambda: "following" in Path("bridge.log").read_text(), Path("bridge.log").read_text)
            archive.send(drawn_study(1001, rng)[0])
            wait_for(lambda: "stored a draft" in Path("bridge.log").read_text(), Path("bridge.log").read_text)
        finally:
            process.kill()
            process.wait()


def test_a_model_from_open_data(drawings, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("rrg.data.download.download_iu", lambda folder: shutil.copytree(drawings, folder))
    Path("data/nih/images_001/images").mkdir(parents=True)
    rows = ["Image Index,Finding Labels,Follow-up #,Patient ID,View Position"]
    for number, label in enumerate(["Effusion", "No Finding", "Mass|Edema"], start=1):
        synthetic.draw([], 64, random.Random(number)).save(f"data/nih/images_001/images/{number:08d}_000.png")
        rows.append(f"{number:08d}_000.png,{label},0,{number},PA")
    Path("data/nih/Data_Entry_2017.csv").write_text("\n".join(rows))
    notices = [run(line).stderr for line in OPEN_DATA]
    assert "kept 3 of 3" in notices[0] and Reporter("model", device="cpu").objectives == ("bleu1", "detail_f1")
