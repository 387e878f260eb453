import csv
import gzip
import json
import shutil
import zipfile
from pathlib import Path

import pytest
from fake_mimic import make_mimic
from PIL import Image

from rrg.core.errors import UserError
from rrg.data.datasets import index_dataset, load_dataset

SPLIT, METADATA = "mimic-cxr-2.0.0-split.csv.gz", "mimic-cxr-2.0.0-metadata.csv.gz"


@pytest.fixture
def tree(tmp_path):
    return make_mimic(tmp_path / "physionet.org/files/mimic-cxr-jpg/2.1.0", studies=12)


def sizes(dataset):
    return [len(studies) for studies in dataset.splits.values()]


def zip_reports(tree, folder, top=""):
    folder.mkdir(parents=True, exist_ok=True)
    with zipfile.ZipFile(folder / "mimic-cxr-reports.zip", "w", zipfile.ZIP_DEFLATED) as archive:
        for report in tree.rglob("*.txt"):
            archive.write(report, top + report.relative_to(tree).as_posix())
            report.unlink()


def edit_split(tree, old, new):
    text = gzip.decompress((tree / SPLIT).read_bytes()).replace(old, new, 1)
    (tree / SPLIT).write_bytes(gzip.compress(text))


def test_one_view_gives_a_record_for_each_image(tree):
    dataset = load_dataset("mimic", tree, views=1)
    assert (dataset.layout, dataset.equalized, sizes(dataset)) == ("mimic-cxr-jpg", True, [14, 3, 3])
    lateral, frontal = dataset.splits["train"][:2]
    assert lateral.report == frontal.report and lateral.patient == "10000000"
    assert Path(frontal.images[0]).stem == frontal.id
    with Image.open(frontal.images[0]) as image:
        assert image.format == "JPEG"


def test_two_views_give_studies_frontal_first(tree):
    with gzip.open(tree / METADATA, "rt") as file:
        view = {row["dicom_id"]: row["ViewPosition"] for row in csv.DictReader(file)}
    dataset = load_dataset("mimic", tree, views=2)
    assert sizes(dataset) == [8, 2, 2]
    found = {study.id: [view[Path(image).stem] for image in study.images] for study in dataset.splits["val"]}
    assert found == {"50000002": ["AP"], "50000003": ["PA", "LATERAL"]}


def test_sections(tree):
    findings, impression, both = (
        load_dataset("mimic", tree, views=2, sections=sections).splits["test"][0].report
        for sections in ("findings", "impression", "both")
    )
    assert impression in ("Abnormal chest radiograph.", "No acute cardiopulmonary process.")
    assert both == f"{findings} {impression}" and "cough" not in both


def test_a_last_paragraph_stands_in_only_for_both(tree):
    for path in tree.rglob("s*.txt"):
        path.write_text("  FINAL REPORT\n HISTORY: Cough.\n \n COMPARISON: ___.\n \n Lungs are\n clear.\n")
    assert {study.report for study in load_dataset("mimic", tree, views=2, sections="both").splits["test"]} == {
        "Lungs are clear."
    }
    with pytest.raises(UserError, match="no text|no report|empty"):
        load_dataset("mimic", tree, views=2, sections="findings")


@pytest.mark.parametrize(("place", "top"), [(".", ""), (".", "mimic-cxr-reports/"), ("../../mimic-cxr/2.1.0", "")])
def test_zipped_reports_and_plain_tables(tree, tmp_path, place, top):
    expected = load_dataset("mimic", tree, views=2).splits
    zip_reports(tree, tree / place, top)
    for table in (tree / SPLIT, tree / METADATA):
        table.with_suffix("").write_bytes(gzip.decompress(table.read_bytes()))
        table.unlink()
    assert load_dataset("mimic", tmp_path, views=2).splits == expected


def test_indexing_needs_no_image(tree):
    zip_reports(tree, tree)
    shutil.rmtree(tree / "files")
    assert len(index_dataset("mimic", tree, views=1)) == 20
    with pytest.raises(UserError, match="20 of 20 studies .* lack their image files"):
        load_dataset("mimic", tree, views=1)


def test_unusable_reports_are_dropped(tree, caplog):
    caplog.set_level("INFO")
    next(tree.rglob("s50000000.txt")).unlink()
    next(tree.rglob("s50000001.txt")).write_text(" IMPRESSION: No findings section.")
    next(tree.rglob("s50000006.txt")).write_text(" FINDINGS: " + "long " * 100_000)
    assert sizes(load_dataset("mimic", tree, views=2)) == [5, 2, 2]
    for said in ("report files missing: 1", "dropped 2, no report text", "dropped 1, report longer"):
        assert said in caplog.text


def test_frontal_views_alone(tree):
    table = (
        gzip.decompress((tree / METADATA).read_bytes()).decode().replace(",PA,", ",,", 1).replace("LATERAL", "LL", 1)
    )
    (tree / METADATA).write_bytes(gzip.compress(table.encode()))
    frontal = [row["dicom_id"] for row in csv.DictReader(table.splitlines()) if row["ViewPosition"] in ("PA", "AP")]
    assert [study.id for study in load_dataset("mimic", tree, views=1, frontal_only=True).studies] == frontal
    assert len(load_dataset("mimic", tree, views=2, frontal_only=True)) == len(frontal) == 11
    (tree / METADATA).unlink()
    assert len(load_dataset("mimic", tree, views=1)) == 20
    with pytest.raises(UserError, match="which image of a study is frontal"):
        load_dataset("mimic", tree, views=1, frontal_only=True)


@pytest.mark.parametrize(("views", "frontal_only"), [(1, False), (1, True), (2, False)])
def test_r2gens_file_gives_the_same_studies(tree, views, frontal_only):
    expected = load_dataset("mimic", tree, views=views, frontal_only=frontal_only)
    annotation = {
        split: [
            {
                "id": s.id,
                "report": s.report,
                "indication": s.indication,
                "image_path": [s.images[0].split("/files/")[-1]],
            }
            for s in studies
        ]
        for split, studies in load_dataset("mimic", tree, views=1).splits.items()
    }
    (tree / "annotation.json").write_text(json.dumps(annotation))
    dataset = load_dataset("mimic", tree, views=views, frontal_only=frontal_only)
    assert (dataset.layout, dataset.equalized, dataset.splits) == ("r2gen", True, expected.splits)


FAULTS = {
    "no reports": (lambda tree: [file.unlink() for file in tree.rglob("*.txt")], "put mimic-cxr-reports.zip"),
    "cut zip": (lambda tree: (tree / "mimic-cxr-reports.zip").write_bytes(b"PK\x03\x04"), "damaged or incomplete"),
    "no metadata": (lambda tree: (tree / METADATA).unlink(), "which image of a study is frontal"),
    "unknown split": (lambda tree: edit_split(tree, b"train", b"tran"), "line 2: the split is none of"),
    "id as a float": (lambda tree: edit_split(tree, b"50000000", b"5E+07"), "line 2 holds ids that are not"),
    "id as a path": (lambda tree: edit_split(tree, b"split\r\n", b"split\r\n../"), "line 2 holds ids that are not"),
}


@pytest.mark.parametrize("fault", FAULTS)
def test_refusal_names_the_cause(tree, fault):
    spoil, message = FAULTS[fault]
    spoil(tree)
    with pytest.raises(UserError, match=message):
        load_dataset("mimic", tree, views=2)
