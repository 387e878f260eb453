import json
import re
import subprocess
import sys
from pathlib import Path

import pytest
from fake_workbook import workbook

from rrg.core.errors import UserError, log
from rrg.core.limits import MAX_REPORT_CHARS
from rrg.data import datasets
from rrg.data.datasets import index_dataset, load_dataset, read_image_manifest
from rrg.data.manifests import is_manifest
from rrg.data.naming import Naming
from rrg.data.synthetic import generate

RECORDS = [{"id": name, "report": f"Report {name}.", "image_path": [f"x/{name}.png"]} for name in "abc"]
ANNOTATION = {"train": RECORDS[:1], "val": RECORDS[1:2], "test": RECORDS[2:]}
MANIFEST = "id,image,report,split\na,x/a.png,Report a.,train\nb,x/b.png,Report b.,val\nc,x/c.png,Report c.,test\n"


@pytest.fixture
def saved(tmp_path):
    (tmp_path / "x").mkdir()
    for name in "abc":
        (tmp_path / "x" / f"{name}.png").touch()

    def save(name, content):
        text = content if isinstance(content, str | bytes) else json.dumps(content)
        (tmp_path / name).write_bytes(text if isinstance(text, bytes) else text.encode())
        return tmp_path / name

    return save


FLAT = [{**record, "split": split} for split, (record,) in ANNOTATION.items()]
SAME = {
    "annotation": ("annotation.json", ANNOTATION),
    "annotation in utf-16": ("annotation.json", json.dumps(ANNOTATION).encode("utf-16")),
    "annotation by hand": ("mine.json", json.dumps(ANNOTATION).replace("val", "Dev").replace("report", "Report")),
    "annotation with backslashes": ("annotation.json", json.dumps(ANNOTATION).replace("/", "\\\\")),
    "manifest": ("manifest.csv", MANIFEST),
    "a total below": ("any.csv", MANIFEST.replace("split", "data_split") + "Total: 3,,,\n"),
    "validate": ("any.csv", MANIFEST.replace("val", "Validate")),
    "valid": ("any.tsv", MANIFEST.replace("val", "valid").replace(",", "\t")),
    "backslashes": ("manifest.csv", MANIFEST.replace("/", "\\")),
    "other headers": ("manifest.csv", MANIFEST.replace("id,image,report", "Accession Number,File Path,Findings")),
    "workbook": ("any.xlsx", workbook([line.split(",") for line in MANIFEST.splitlines()])),
    "text named as a workbook": ("any.xls", MANIFEST.replace(",", "\t")),
    "json list": ("manifest.json", FLAT),
    "json lines": ("manifest.jsonl", "\n".join(map(json.dumps, FLAT))),
    "json lines named json": ("manifest.json", "\n".join(map(json.dumps, FLAT))),
}


@pytest.mark.parametrize("form", SAME)
def test_every_form_gives_the_same_studies(saved, tmp_path, form):
    saved(*SAME[form])
    dataset = load_dataset("custom", tmp_path, views=2)
    for name, (study,) in zip("abc", dataset.splits.values(), strict=True):
        assert (study.id, study.report) == (name, f"Report {name}.")
        assert list(map(Path, study.images)) == [tmp_path / "x" / f"{name}.png"]
    assert not dataset.equalized


REFUSED = {
    "cut annotation": ("annotation.json", json.dumps(ANNOTATION)[:99], "not valid JSON"),
    "no splits": ("annotation.json", {"images": []}, "no column named report"),
    "record is no object": ("annotation.json", {"train": ["a"]}, "train record 1 must be"),
    "record lacks images": ("annotation.json", {"train": [{"id": 1, "report": ""}]}, "named image_path"),
    "paths are numbers": ("annotation.json", {"train": [{**RECORDS[0], "image_path": [1]}]}, "no image listed"),
    "id twice": ("annotation.json", {"train": RECORDS, "val": RECORDS}, "val record 1 .* different split"),
    "no report column": ("m.csv", "image\nx/a.png\n", "no column named report"),
    "no image column": ("m.csv", "report\nClear.\n", "no column named image"),
    "header alone": ("m.csv", "image,report\n", "lists no study"),
    "unknown split": ("m.csv", MANIFEST.replace("val", "tuning"), "line 3: the split is none of"),
    "blank split": ("m.csv", MANIFEST.replace("val", ""), "line 3 has no split"),
    "two reports": ("m.csv", MANIFEST + "a,x/b.png,Other.,train\n", "line 5 .* different report; join"),
    "rounded ids": ("m.csv", "id,image,report\n1.2E+15,x/a.png,A.\n1.2E+15,x/b.png,A.\n", "line 2: .* rounded"),
    "study in two splits": ("m.csv", MANIFEST + "a,x/b.png,,test\n", "different split"),
    "images elsewhere": ("m.csv", MANIFEST.replace("x/", "D:\\x\\"), "3 of 3 studies"),
    "report numbers": ("m.csv", "image,Report #,Report Text\nx/a.png,R-1042,Clear.\n", "numbers.*--report-column"),
    "report files": ("m.csv", "image,report\nx/a.png,x/a.txt\n", "file names"),
    "nested reports": ("m.json", [{"image": "x/a.png", "report": {"findings": "Clear."}}], "as one text"),
    "no val": ("m.csv", MANIFEST.replace("val", "test"), "no usable val"),
    "nothing known": ("notes.md", "", "holds no data set"),
}


@pytest.mark.parametrize("fault", REFUSED)
def test_refusal_names_the_cause(saved, tmp_path, fault):
    name, content, message = REFUSED[fault]
    saved(name, content)
    with pytest.raises(UserError, match=message):
        load_dataset("custom", tmp_path, views=1)


def test_an_absent_path_says_what_belongs_there(tmp_path):
    with pytest.raises(UserError, match="does not exist.*manifest.*--download.*--data"):
        load_dataset("iu", tmp_path / "absent", views=1)


def test_an_annotations_other_lists_are_named(saved, caplog):
    load_dataset("custom", saved("annotation.json", ANNOTATION | {"test": "a", "extra": RECORDS}), views=1)
    assert "ignoring 'test'" in caplog.text and "ignoring 'extra'" in caplog.text


def test_choice_among_several_files(saved, tmp_path, caplog):
    caplog.set_level("INFO")
    saved("a.csv", MANIFEST), saved("b.csv", MANIFEST)
    with pytest.raises(UserError, match="several tables"):
        load_dataset("custom", tmp_path, views=1)
    saved("manifest.csv", MANIFEST), saved("annotation.json", ANNOTATION)
    assert load_dataset("custom", tmp_path, views=1).layout == "r2gen"
    assert "annotation.json (r2gen): kept" in caplog.text


def test_synthetic_is_drawn_once_and_known_under_any_name(tmp_path, monkeypatch):
    monkeypatch.setattr(datasets, "generate", lambda folder: generate(folder, studies=10, size=32))
    drawn = load_dataset("synthetic", tmp_path / "set", views=2)
    assert [len(studies) for studies in drawn.splits.values()] == [7, 1, 2]
    assert (
        drawn == load_dataset("synthetic", tmp_path / "set", views=2) == load_dataset("iu", tmp_path / "set", views=2)
    )
    assert drawn.layout == "synthetic"


@pytest.mark.parametrize(
    ("header", "row"),
    [
        ("Patient ID,image", "P{patient},{number}.png"),
        ("Patient Number,image", "P{patient},{number}.png"),
        ("image", "0000002{patient}_{number:03}.png"),
        ("image", "patient6454{patient}/study{number}/view1_frontal.jpg"),
    ],
)
def test_a_manifest_is_split_by_patient(saved, header, row):
    rows = "".join(row.format(number=number, patient=number % 10) + ",Clear.\n" for number in range(30))
    index = index_dataset("custom", saved("m.csv", f"{header},report\n{rows}"), views=1)
    assert [len({study.patient for study in split}) for split in index.splits.values()] == [7, 1, 2]


def test_a_patient_in_two_splits_is_named(saved, caplog):
    manifest = MANIFEST.replace("split\n", "split,mrn\n").replace("train", "train,007").replace("test", "test,7.0")
    load_dataset("custom", saved("m.csv", manifest), views=1)
    assert "(line 4), the patient is in more than one split" in caplog.text


@pytest.mark.parametrize(
    ("header", "cells", "expected"),
    [
        ("findings,impression", "Clear.,Well.", ["Clear.", "Well.", "Clear. Well."]),
        ("report", '"History: cough\nFindings: Clear.\nImpression: Well."', ["Clear.", "Well.", "Clear. Well."]),
        ("report", "Clear. IMPRESSION: Well.", ["Clear.", "Well.", "Clear. Well."]),
        ("report,impression", "Clear.,Well.", ["Clear.", "Well.", "Clear. Well."]),
        ("report", '"Clear.\n\nNo edema."', ["Clear.\n\nNo edema.", "", "Clear.\n\nNo edema."]),
    ],
)
def test_sections_of_a_manifest(saved, header, cells, expected):
    path = saved("m.csv", f"image,{header}\na.png,{cells}\n")
    indexes = [index_dataset("custom", path, views=1, sections=name) for name in ("findings", "impression", "both")]
    assert [index.splits["train"][0].report for index in indexes] == expected


@pytest.mark.parametrize(
    "manifest",
    [
        "image,image2\nf.png,l.png",
        "image_0,image_1\nf.png,l.png",
        "Lateral,Frontal\nl.png,f.png",
        "images\nf.png;l.png",
        'images\n"f.png, l.png"',
        "images\n\"['f.png', 'l.png']\"",
        "images\n['f.png' 'l.png']",
        "images\n\"('f.png', 'l.png')\"",
        'image,image2,image3\n"""f.png""",l.png,NULL',
        '{"images": ["f.png", "l.png"]}',
        "study_id,image,view\nf.png,l.png,LL\nother,o.png,PA\nf.png,f.png,PA",
    ],
)
def test_two_views_for_inference(saved, tmp_path, manifest):
    study = read_image_manifest(saved("m.csv", manifest))[0]
    assert (study.id, study.report) == ("f.png", "")
    assert study.images == (str(tmp_path / "f.png"), str(tmp_path / "l.png"))


def test_columns_and_image_root_by_name(saved, tmp_path):
    path = saved("m.csv", "id,Fall,Seite,PA,Befund,findings,sex\n1,F1,b.png,a.png,Clear.,Other.,f\n")
    naming = Naming("fall", "PA,Seite", "Befund", str(tmp_path / "x"))
    (study,) = load_dataset("custom", path, views=2, naming=naming, needs=(), group="Sex").splits["train"]
    assert (study.id, study.report, study.group) == ("F1", "Clear.", "f")
    assert study.images == (str(tmp_path / "x/a.png"), str(tmp_path / "x/b.png"))
    with pytest.raises(UserError, match="no column named 'Exam'"):
        read_image_manifest(path, Naming("Exam", "PA"))


@pytest.mark.parametrize(
    ("header", "cell", "warning"),
    [
        ("Exam No", "1", "'Exam No' is the study's id, pass --id-column"),
        ("accession", "NULL", "line 2 has no id"),
        ("mrn", "1.23457E+12", "line 2: a spreadsheet has rounded an id"),
    ],
)
def test_a_doubtful_column_is_pointed_out(saved, caplog, header, cell, warning):
    index_dataset("custom", saved("m.csv", f"{header},image,report\n{cell},a.png,Clear.\n"), views=1)
    assert warning in caplog.text


@pytest.mark.parametrize("column", ["id", "mrn"])
def test_the_seeded_split_outlives_a_spreadsheet_and_pandas(saved, column):
    def split(form):
        rows = "".join(f"{form.format(number)},{number}.png,F {number}.\n" for number in range(1, 30))
        index = index_dataset("custom", saved("m.csv", f"{column},image,report\n{rows}"), views=1)
        return [study.report for study in index.splits["test"]]

    assert split("{:04}") == split("{}") == split("{}.0")


def test_a_seeded_split_is_announced_only_where_it_is_used(saved, caplog):
    caplog.set_level("INFO")
    path = saved("m.csv", MANIFEST.replace("split", "note").replace("train", "").replace("val", "").replace("test", ""))
    load_dataset("custom", path, views=1, needs=())
    assert caplog.messages == [f"{path} (manifest): kept 3 of 3 studies"]
    load_dataset("custom", path, views=1)
    assert "seeded 7:1:2 by study" in caplog.text and "1 train, 1 val, 1 test" in caplog.text


def only_report(saved, cells, sections, header="report"):
    path = saved("m.csv", f"image,{header}\nx/a.png,{cells}\n")
    studies = load_dataset("custom", path, views=1, sections=sections, needs=()).studies
    return [(study.report, study.impression) for study in studies]


@pytest.mark.parametrize(
    "text",
    [
        "None.",
        "N/A",
        "n.a.",
        "NOT APPLICABLE",
        "No report available.",
        "See impression",
        "Please refer to the conclusion below.",
        "As above",
        "--",
    ],
)
def test_a_placeholder_is_no_section(saved, text):
    for header, cells in [("report", "Findings: {} Impression: {}"), ("findings,impression", "{},{}")]:
        assert only_report(saved, cells.format(text, "Edema."), "findings", header) == []
        assert only_report(saved, cells.format(text, "Edema."), "both", header) == [("Edema.", "Edema.")]
        assert only_report(saved, cells.format("Edema.", text), "impression", header) == []
        assert only_report(saved, cells.format("Edema.", text), "both", header) == [("Edema.", "")]


@pytest.mark.parametrize("text", ["Normal.", "No findings.", "Negative.", "Edema as above.", "None. Lungs clear."])
def test_a_short_section_is_no_placeholder(saved, text):
    assert only_report(saved, f"Findings: {text} Impression: Well.", "findings") == [(text, "")]


def test_a_databases_line_breaks(saved):
    path = saved("m.tsv", "image\treport\nx\\new.png\tHISTORY: Cough\\nFINDINGS: Clear.\\r\\nIMPRESSION: Well.\n")
    (study,) = read_image_manifest(path)
    assert (study.id, study.indication, study.report) == ("x/new.png", "Cough", "Clear. Well.")


def test_training_gets_the_choice_and_checks_of_inference(saved, tmp_path, caplog):
    rows = ["both,x/b.png,LL,CR", "both,x/a.png,PA,X-ray", "side,x/b.png,lateral,DX", "slice,x/c.png,Axial,CT"]
    path = saved("m.csv", "id,image,view,modality,report,split\n" + "".join(f"{row},Clear.,train\n" for row in rows))
    studies = load_dataset("custom", path, views=1, needs=()).splits["train"]
    assert {study.id: Path(*study.images).name for study in studies} == {"both": "a.png", "side": "b.png"}
    assert "(line 4), only a lateral" in caplog.text and re.search("dropped 1, .*CT.*: line 5", caplog.text)
    assert [study.id for study in load_dataset("custom", path, views=1, needs=(), frontal_only=True).studies] == [
        "both"
    ]


@pytest.mark.parametrize(
    "manifest",
    [
        "image1,image2,view\nl.png,f.png,LL;PA",
        "image,image2,view\nl.png,f.png,LL/PA",
        "images,views\nl.png;f.png,Lateral and AP",
        "image1,image2,view1,view2\nl.png,f.png,LL,PA",
        "image0,image1,view0,view1\nl.png,f.png,,PA",
        "image1,image2,image3,view\nl.png,f.png,x.png,LL;PA",
        '{"s1": {"ImagePath": ["l.png", "f.png"], "ImageViewPosition": ["LATERAL", "POSTERO_ANTERIOR"]}}',
    ],
)
def test_each_image_gets_its_own_view(saved, manifest):
    (study,) = read_image_manifest(saved("m.csv", manifest))
    assert [Path(image).name for image in study.images[:2]] == ["f.png", "l.png"]


def splits_of(saved, header, *rows, **reading):
    path = saved("m.csv", f"{header},report\n" + "".join(f"{row},Clear.\n" for row in rows))
    return [study.split for study in index_dataset("custom", path, views=1, **reading).studies]


@pytest.mark.parametrize(
    ("header", "rows"),
    [
        ("image,data_split", ["a.png,test", "b.png,train", "c.png,valid", "d.png,test"]),
        ("image,Cohort,fold", ["a.png,Holdout,0", "b.png,Training set,1", "c.png,dev,2", "d.png,test,3"]),
        ("file_name", ["test/a.png", "train/b.png", "validation/c.png", "test/ill/d.png"]),
        ("image", ["/test/Test_Set/a.png", "/test/other/b.png", "/test/val2017/c.png", "/test/x/test_images/d.png"]),
    ],
)
def test_a_split_is_taken_from_any_column_or_from_folders(saved, header, rows):
    assert splits_of(saved, header, *rows) == ["test", "train", "val", "test"]


def test_folders_without_val_give_a_tenth_of_train(saved):
    splits = splits_of(saved, "image", *(f"{'train' if n < 20 else 'test'}/{n}.png" for n in range(25)))
    assert splits[:20].count("val") == 2 and splits[20:] == ["test"] * 5


@pytest.mark.parametrize(
    "row",
    ["validation/{n}.png,,", "{n}.png,XR Chest {n},batch{n}", "{n}.png,1,1"],
    ids=["one folder", "words", "flags"],
)
def test_what_is_no_split_changes_nothing(saved, row):
    found = splits_of(saved, "image,Test,folder", *(row.format(n=n) for n in range(20)))
    assert found == splits_of(saved, "image", *(f"{n}.png" for n in range(20)))


@pytest.mark.parametrize(
    ("header", "cells"),
    [
        ("is_test", ["0", "1"]),
        ("fold", ["3", "4"]),
        ("Data Split", ["tr", "te"]),
        ("usage", ["train_val", "test"]),
        ("note", ["", "test"]),
        ("first,second", ["train,test", "test,train"]),
    ],
)
def test_a_doubtful_split_is_refused_for_training_alone(saved, header, cells):
    rows = [f"{n}.png,{cell}" for n, cell in enumerate(cells)]
    with pytest.raises(UserError, match=f"{header.split(',')[0]!r}.* may hold the split"):
        splits_of(saved, f"image,{header}", *rows)
    assert len(splits_of(saved, f"image,{header}", *rows, needs=())) == 2


@pytest.mark.parametrize("suffix", [".jpg", ".dcm", ""])
def test_images_in_another_format_than_the_table_says(saved, tmp_path, caplog, suffix):
    path = saved("m.csv", MANIFEST.replace(".png", suffix))
    assert [Path(*study.images).name for study in load_dataset("custom", path, views=1).studies][0] == "a.png"
    assert "only as .png" in caplog.text and read_image_manifest(path)[2].images == (str(tmp_path / "x/c.png"),)
    for name in "abc":
        (tmp_path / f"x/{name}.tif").touch()
    with pytest.raises(UserError, match="only as .png and as .tif"):
        load_dataset("custom", path, views=1)


def test_rows_of_sentences_are_joined(saved):
    rows = ["1,x/a.png,Cardiomegaly", "2,x/c.png,Clear.", "1,x/a.png,No edema.", "1,x/b.png,No edema."]
    path = saved("m.csv", "\n".join(["id,image,sentence_en", *rows]))
    studies = load_dataset("custom", path, views=2, naming=Naming(report_column="sentence_en"), needs=()).studies
    assert [(study.report, len(study.images)) for study in studies] == [("Cardiomegaly. No edema.", 2), ("Clear.", 1)]


def test_drops_are_counted_and_their_rows_named(saved, caplog):
    caplog.set_level("INFO")
    rows = ["d,x/a.png,.", f"e,x/a.png,{'a' * (MAX_REPORT_CHARS + 1)}", "f,,Clear.", "g,lost.png,Clear."]
    dataset = load_dataset("custom", saved("m.csv", MANIFEST + "".join(f"{row},test\n" for row in rows)), views=1)
    assert "kept 3 of 7 studies: 1 train, 1 val, 1 test" in caplog.text and dataset.missing["test"] == 1
    assert all(
        f"{end}: line {n}" in caplog.text for n, end in enumerate(["sections", "characters", "listed", "missing"], 5)
    )


@pytest.mark.parametrize(
    "rows",
    [
        [
            "Müller,Müller,x/a.png,Müller.,train",
            "Müller2,Müller,x/b.png,Müller.,val",
            "Müller3,,Müller.png,Müller.,test",
        ],
        ["Müller,Müller,Müller.png,Müller.,train"],
        ["Müller,Müller,x/a.png,Müller.,Müller"],
        ["Müller,Müller,x/a.png,Müller.,train", "Müller,Müller2,x/a.png,Müller.,train"],
        ["Müller,Müller,x/a.png,Müller.txt,train"],
        ["Müller,Müller,x/a.png,,train"],
    ],
)
def test_no_notice_or_refusal_quotes_a_cell(saved, caplog, rows):
    caplog.set_level("INFO")
    try:
        load_dataset(
            "custom", saved("m.csv", "\n".join(["id,mrn,image,report,split", *rows]).encode("cp1252")), views=1
        )
    except UserError as error:
        log.error("%s", error)
    assert len(caplog.messages) > 1 and "ller" not in caplog.text


def test_manifests_are_known_by_name():
    assert all(is_manifest(Path(name)) for name in ("a.JSON", "a.csv.gz", "a.xlsx"))
    assert not any(is_manifest(Path(name)) for name in ("a.png", "a.dcm.gz", "IM0001"))


def test_inference_refuses_a_row_without_image(saved):
    with pytest.raises(UserError, match="line 3 names no image"):
        read_image_manifest(saved("m.csv", "id,image\n1,a.png\n2,\n"))


def test_real_radiographs(shared_data):
    dataset = load_dataset("custom", shared_data / "pairs", views=1)
    assert [len(studies) for studies in dataset.splits.values()] == [1631, 245, 525]


def test_import_needs_no_training_package():
    code = "import sys, rrg.data.datasets; sys.exit(bool({'torch', 'defusedxml', 'scipy'} & set(sys.modules)))"
    assert subprocess.run([sys.executable, "-c", code], cwd=Path(__file__).parents[2]).returncode == 0
