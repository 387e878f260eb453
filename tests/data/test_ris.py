"""A table of reports with no image column, joined to a folder of DICOM files."""

import json
import shutil
from pathlib import Path

import pytest
from fake_dicom import dicom_bytes, make_dicom, phantom
from fake_workbook import workbook
from tiny import refusal, succeed

import evaluate
import infer
from rrg.core.errors import UserError
from rrg.data.datasets import load_dataset, read_image_manifest
from rrg.data.naming import Naming
from rrg.data.splits import record_of
from rrg.evaluation import plot
from rrg.runtime.exported import write_checksums

NUMBERS = range(1, 21)


def add_study(folder, number, accession):
    """Two studies a patient, each with its lateral first."""
    header = {"AccessionNumber": accession, "StudyInstanceUID": f"2.25.{number}", "PatientID": f"MRN77000{number % 10}"}
    (folder / f"s{number}").mkdir(parents=True)
    for name, view in (("IM1", "LL"), ("IM2", "PA")):
        (folder / f"s{number}" / name).write_bytes(
            dicom_bytes(make_dicom(phantom(32, 32), ViewPosition=view, **header))
        )


@pytest.fixture(scope="module")
def archive(tmp_path_factory):
    folder = tmp_path_factory.mktemp("archive")
    for number in NUMBERS:
        add_study(folder, number, f"{number:06}")
    (folder / "1.png").write_bytes(b"a preview")
    return folder


def table(folder, header, cell, numbers=NUMBERS):
    (folder / "ris.csv").write_text(f"{header},Report\n" + "".join(f"{cell.format(n=n)},F {n}.\n" for n in numbers))
    return folder / "ris.csv"


def joined(path, root, **names):
    dataset = load_dataset("custom", path, views=1, naming=Naming(image_root=str(root), **names), needs=())
    return {study.report: Path(*study.images).relative_to(root).as_posix() for study in dataset.studies}


@pytest.mark.parametrize(
    ("header", "cell", "names"),
    [
        ("Accession Number", "{n:06}", {}),
        ("Accession #", "{n}", {}),
        ("id,Acc No", "{n}0,{n}.0", {}),
        ("StudyInstanceUID", "2.25.{n}", {}),
        ("Study UID,Accession", "1.2.{n},{n}", {}),
        ("study_id", "{n:06}", {}),
        ("Auftrag", "{n}", {"id_column": "Auftrag"}),
    ],
)
def test_each_report_gets_its_studys_frontal_image(archive, tmp_path, header, cell, names):
    assert joined(table(tmp_path, header, cell), archive, **names) == {f"F {n}.": f"s{n}/IM2" for n in NUMBERS}


def test_a_workbook_is_split_by_the_headers_patients(archive, tmp_path, caplog):
    (tmp_path / "ris.xlsx").write_bytes(workbook([["Accession", "Report"], *([n, f"F {n}."] for n in range(1, 23))]))
    dataset = load_dataset("custom", tmp_path, views=2, naming=Naming(image_root=str(archive)))
    assert [len({study.patient for study in split}) for split in dataset.splits.values()] == [7, 1, 2]
    assert "left out 2 rows with no DICOM study" in caplog.text and "row 22, row 23" in caplog.text


def test_numbers_that_differ_in_their_zeros(tmp_path):
    for number, accession in enumerate(["007", "7", "08"]):
        add_study(tmp_path / "pacs", number, accession)
    with pytest.raises(UserError, match="line 3 fits 2 accession numbers"):
        joined(table(tmp_path, "accession", "{n}", [8, 7]), tmp_path / "pacs")
    found = joined(table(tmp_path, "accession", "{n}", ["7", "007", "08", "8"]), tmp_path / "pacs")
    assert found == {"F 7.": "s1/IM2", "F 007.": "s0/IM2", "F 08.": "s2/IM2"}


def test_two_patients_under_one_number_get_no_report(tmp_path, caplog):
    for number, accession in enumerate("AAB"):
        add_study(tmp_path / "pacs", number, accession)
    assert joined(table(tmp_path, "accession", "{n}", "AB"), tmp_path / "pacs") == {"F B.": "s2/IM2"}
    assert "different patients" in caplog.text


def test_refusals_name_the_flag(archive, tmp_path):
    with pytest.raises(UserError, match="no column named image.*--image-root"):
        read_image_manifest(table(tmp_path, "accession", "{n}"))
    with pytest.raises(UserError, match="no accession number or Study UID.*--id-column"):
        joined(table(tmp_path, "Auftrag", "{n}"), archive)


def test_drafts_pair_with_their_table(exported, archive, tmp_path):
    path = table(tmp_path, "Accession", "{n}", [3, 4])
    drafts = succeed(infer, f"{path} --image-root {archive} --model {exported[0]}").stdout
    assert [json.loads(line)["images"][0] for line in drafts.splitlines()] == [f"{archive}/s{n}/IM2" for n in (3, 4)]
    (tmp_path / "drafts.jsonl").write_text(drafts)
    scored = succeed(evaluate, f"--predictions {tmp_path}/drafts.jsonl --references {path} --json").stdout
    assert json.loads(scored)["studies"] == 2


def test_an_export_scores_only_what_it_held_out_of_its_own_table(exported, archive, tmp_path, monkeypatch):
    monkeypatch.setattr(plot, "pareto_png", lambda results, others: b"")
    path, model = table(tmp_path, "Accession", "{n}", range(1, 11)), shutil.copytree(exported[0], tmp_path / "model")
    trained = load_dataset("custom", path, views=2, naming=Naming(image_root=str(archive)))
    description = json.loads((model / "model.json").read_text())
    description["training"]["held_out"] = record_of(trained).held_out
    (model / "model.json").write_text(json.dumps(description))
    write_checksums(model)
    flags = f"--model {model} --data {path} --image-root {archive} --pref 1,0 --out {tmp_path}/out --json"

    def scored(numbers, more=""):
        table(tmp_path, "Accession", "{n}", numbers)
        results = json.loads(succeed(evaluate, f"{flags} {more}").stdout)
        assert "held_out" not in results["settings"]
        return {line.partition(",")[0] for line in (tmp_path / "out/reports.csv").open()} - {"id"}, results["overlap"]

    train, val, test = ({study.id for study in split} for split in trained.splits.values())
    assert scored(range(1, 11)) == (test, 7) == scored(range(20, 0, -1))
    assert scored(range(1, 11), "--split all") == (val | test, 7)
    assert scored(range(11, 15)) == ({"11", "12", "13", "14"}, 0)
    table(tmp_path, "Accession", "{n}", [11, 12, min(train)])
    assert "overlap with the training data (line 4)" in refusal(evaluate, flags)
