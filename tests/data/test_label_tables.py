import json
import shutil
from dataclasses import replace

import numpy as np
import pytest
from fake_dicom import dicom_bytes, make_dicom, phantom

from rrg.core.errors import UserError
from rrg.data.datasets import load_dataset
from rrg.data.label_tables import FINDINGS, load_labels
from rrg.data.splits import record_of

NIH_HEADER = "Image Index,Finding Labels,Follow-up #,Patient ID,View Position,OriginalImage[Width,Height]\n"
CHEXPERT_HEADER = "Path,Sex,Age,Frontal/Lateral,AP/PA,No Finding,Cardiomegaly,Edema,Support Devices\n"


def touch(folder, *names):
    for name in names:
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(f"pixels of {name}")


@pytest.fixture
def load(tmp_path):
    """Reads a table in labels/ beside a data set of one study for each split."""
    images = {"train": ["a.png"], "val": ["00000020_000.png"], "test": ["c.png", "second.png"]}
    annotation = {
        split: [{"id": split, "report": "Clear.", "image_path": names, "subject_id": f"P0{len(split)}"}]
        for split, names in images.items()
    }
    touch(tmp_path / "set" / "images", *sum(images.values(), []))
    (tmp_path / "set" / "annotation.json").write_text(json.dumps(annotation))
    dataset = load_dataset("custom", tmp_path / "set", views=1)

    def run(table, *files):
        touch(tmp_path / "labels", "x.png", *files)
        (tmp_path / "labels" / "table.csv").write_text(table)
        studies, labels = load_labels(tmp_path / "labels" / "table.csv", dataset)
        assert labels.dtype == np.float32 and labels.shape == (len(studies), 13)
        run.studies = studies
        known = ({name: value for name, value in zip(FINDINGS, row, strict=True) if value >= 0} for row in labels)
        return dict(zip((study.id for study in studies), known, strict=True))

    run.dataset = dataset
    return run


@pytest.mark.parametrize(
    "table",
    [
        "image,Edema,Pleural Effusion,Fracture,Pneumonia\nx.png,1,0,-1,\n",
        "Labels 2024\n\nFile;edema;pleural_effusion;Fracture;Pneumonia\nx.png;1,0;0,0;−1;NA\n",
        '{"image": "x.png", "Edema": true, "Effusion": 0.0, "Fracture": -1.0, "Pneumonia": NaN}',
    ],
)
def test_missing_blank_and_uncertain_are_unknown(load, table):
    assert load(table) == {"x.png": {"Edema": 1, "Pleural Effusion": 0}}


def test_a_blank_beside_no_finding_is_absent(load):
    assert load("image,No Finding,Edema,Support Devices\nx.png,1,,\n") == {"x.png": {"Edema": 0}}


def test_a_column_of_ones_and_blanks_is_named(load, caplog):
    load("image,Edema,Fracture\nx.png,1,0\ny.png,,1\n", "y.png")
    assert "no 0 under Edema;" in caplog.text


@pytest.mark.parametrize("folder", ["train", "../CheXpert-v1.0 batch 2 (train 1)"])
def test_chexpert_as_downloaded(load, folder):
    files = ["patient00001/study1/view1_frontal.jpg", "patient00001/study1/view2_lateral.jpg"]
    rows = f"CheXpert-v1.0/train/{files[0]},Male,60,Frontal,AP,,1.0,,-1.0\n"
    rows += f"CheXpert-v1.0/train/{files[1]},Male,60,Lateral,,,1.0,,-1.0\n"
    found = load(CHEXPERT_HEADER + rows, *(f"{folder}/{name}" for name in files))
    assert found == {f"CheXpert-v1.0/train/{files[0]}": {"Cardiomegaly": 1, "Edema": 0}}


def test_nih_as_downloaded(load, tmp_path):
    names = ["00000001_000.png", "00000002_000.png", "00000003_000.png", "00000003_001.png", "00000020_004.png"]
    findings = ["Mass|Effusion|Hernia", "No Finding", "Edema", "Edema", "Edema"]
    rows = "".join(f"{name},{cell},0,{int(name[:8])},PA,1,1\n" for name, cell in zip(names, findings, strict=True))
    touch(tmp_path / "labels", f"images_001/images/{names[0]}", *(f"images/{name}" for name in names[1:]))
    (tmp_path / "labels" / "test_list.txt").write_text(names[2])
    found = load(NIH_HEADER + rows)
    assert list(found) == names[:2]
    assert [name for name, value in found[names[0]].items() if value] == ["Lung Lesion", "Pleural Effusion"]
    assert set(found[names[1]].values()) == {0}
    assert set(FINDINGS) - set(found[names[1]]) == {"Enlarged Cardiomediastinum", "Fracture", "Support Devices"}


@pytest.mark.parametrize(
    ("header", "cells", "test_list"),
    [
        ("Image Index,path", "{0}.png,nih/images/{0}.jpg", "test_list.txt"),
        ("image", "nih\\images\\{0}.jpg", "nih/test_list.txt"),
        ("Image Index,path", "{0}.png,renamed/{1}.jpg", "test_list_NIH.txt"),
    ],
    ids=["behind a path", "the list lies above the images", "renamed"],
)
def test_nihs_test_images_never_train(load, tmp_path, header, cells, test_list):
    names = ["00000001_000", "00000002_000"]
    touch(tmp_path / "labels", *(f"nih/images/{name}.jpg" for name in names), "renamed/0.jpg", "renamed/1.jpg")
    (tmp_path / "labels" / test_list).write_text(f"{names[1]}.png\n")
    rows = "".join(f"{cells.format(name, number)},{number}\n" for number, name in enumerate(names))
    assert list(load(f"{header},Edema\n{rows}").values()) == [{"Edema": 0}]


@pytest.mark.parametrize("header", ["fold", "Data Split", "phase", "train_test"])
def test_a_split_under_another_header_is_obeyed(load, header):
    assert list(load(f"image,Edema,{header}\nx.png,1,Train\ny.png,1,test\n", "y.png")) == ["x.png"]


@pytest.mark.parametrize(("header", "cells"), [("fold", "01"), ("is_test", "01"), ("usage", ["train_val", "test"])])
def test_what_may_be_a_split_is_refused_unless_the_run_has_begun(load, tmp_path, caplog, header, cells):
    with pytest.raises(UserError, match=f"if {header!r} is the split"):
        load(f"image,Edema,{header}\nx.png,1,{cells[0]}\ny.png,0,{cells[1]}\n", "y.png")
    begun = replace(load.dataset, record=record_of(load.dataset))
    assert len(load_labels(tmp_path / "labels/table.csv", begun)[0]) == 2 and repr(header) in caplog.text


def test_a_test_folder_is_held_out_unless_the_table_lies_in_it(load, tmp_path):
    assert list(load("image,Edema\nx.png,1\ntest/ill/y.png,1\n", "test/ill/y.png")) == ["x.png"]
    table = tmp_path / "labels/test/table.csv"
    table.write_text(f"image,Edema\n{table.parent}/ill/y.png,1\n")
    assert len(load_labels(table, load.dataset)[0]) == 1


def test_a_patient_is_held_out_by_their_dicom_header(load, tmp_path):
    (tmp_path / "labels").mkdir()
    for name in ("P4", "P9"):  # the first is the data set's test patient
        (tmp_path / "labels" / name).write_bytes(dicom_bytes(make_dicom(phantom(16, 16), PatientID=name)))
    assert list(load("image,Edema\nP4,1\nP9,0\n")) == ["P9"]


HELD_OUT = {
    "path": "../set/images/c.png,,train",
    "a view that the model does not take": "../set/images/second.png,,train",
    "content": "copy.png,,train",
    "patient column": "y.png,p4,train",
    "patient in the file name": "00000020_001.png,,train",
    "patient of a held-out image": "y.png,9,train\ncopy.png,009,train",
    "own split": "y.png,,val",
    "patient of its own split": "y.png,7,train\nabsent.png,7,test",
}


@pytest.mark.parametrize("way", HELD_OUT)
def test_what_is_held_out_never_trains(load, tmp_path, way):
    touch(tmp_path / "labels", "y.png", "00000020_001.png")
    shutil.copy(tmp_path / "set/images/c.png", tmp_path / "labels/copy.png")
    rows = "".join(f"{row},1\n" for row in ["x.png,P5,train", *HELD_OUT[way].split("\n")])
    assert list(load(f"image,patient,split,Edema\n{rows}")) == ["x.png"]


def test_a_shared_image_has_the_data_sets_path(load):
    load("image,Edema\n../labels/../set/images/a.png,1\n")
    assert load.studies[0].images == load.dataset.splits["train"][0].images


@pytest.mark.parametrize(
    ("table", "message"),
    [
        ("image,Edema\nx.png,0.7\n", "line 2: Edema holds no label"),
        ("image,label\nx.png,1\n", "has no labels"),
        ("image,Finding Labels\nx.png,Covid\n", "none of NIH's labels"),
        ("image,Edema\nx.png,1\nx.png,0\n", "line 3 gives its image a second"),
        ("image,Edema\nabsent.png,1\n", "image file missing: line 2"),
        ("image,Edema,modality\nx.png,1,CT\n", "no image to train on.*CT"),
    ],
)
def test_refusal_names_the_cause(load, table, message):
    with pytest.raises(UserError, match=message):
        load(table)


@pytest.mark.slow
def test_real_labels(shared_data):
    dataset = load_dataset("custom", shared_data / "pairs", views=1)
    studies, labels = load_labels(shared_data / "labelled" / "labels.csv", dataset)
    assert len(studies) == 2553 and np.isfinite(labels).sum() == 2553 * 10
    assert {study.images for study in dataset.splits["train"]} <= {study.images for study in studies}
