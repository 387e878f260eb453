import json
import re
import shutil

import numpy as np
import pytest
from fake_dicom import dicom_bytes, make_dicom, phantom

from rrg.core.errors import UserError
from rrg.core.files import write_json
from rrg.data import splits
from rrg.data.datasets import load_dataset
from rrg.data.naming import Naming
from rrg.data.runs import held_out, load_run_dataset, recall
from rrg.data.splits import as_held_out, fingerprint, has_changed, overlap, save_record, seeded
from rrg.data.studies import SPLITS, Study, patient_in_files, person

SETTINGS = {"dataset": "custom", "views": 1, "sections": "findings"}


def hospital(folder, header="image,report", row="{folder}/{n}.png,Finding {n}.", numbers=range(40), name="A"):
    folder.mkdir(exist_ok=True)
    for n in numbers:
        (folder / f"{n}.png").write_text(f"{name} {n}")
    rows = [row.format(folder=folder, n=n, half=n // 2, place=place) for place, n in enumerate(numbers)]
    (folder / "manifest.csv").write_text("\n".join([header, *rows]))
    return folder


def reports(dataset):
    return {split: [study.report for study in studies] for split, studies in dataset.splits.items()}


@pytest.fixture
def train(tmp_path):
    """Does what train.py does with the data. Gives its data set, and a function that loads data for the run."""

    def run(data, release_1=False, **names):
        settings = (
            SETTINGS | {"data": str(data)} | ({} if release_1 else {"id_column": "", "frontal_only": False} | names)
        )
        folder = tmp_path / "run"
        dataset = load_dataset("custom", data, views=1, naming=Naming(**names), record=recall(settings, folder, data))
        if not release_1:
            save_record(folder, load_dataset("custom", data, views=1, naming=Naming(**names)))
        return dataset, lambda *data, **reading: load_run_dataset(
            settings, folder / "best.safetensors", *data, **reading
        )

    return run


def test_a_split_without_ids_does_not_depend_on_the_place(tmp_path):
    places = [hospital(tmp_path / "a"), hospital(tmp_path / "b"), hospital(tmp_path / "c", row="{n}.png,Finding {n}.")]
    first, *others = (reports(load_dataset("custom", place, views=1)) for place in places)
    assert others == [first, first]


def test_moved_data_is_the_runs_own(train, tmp_path):
    trained, load = train(hospital(tmp_path / "a"))
    shutil.rmtree(tmp_path / "a")
    moved = load(hospital(tmp_path / "b"))
    found = overlap(moved, "test")
    assert reports(moved) == reports(trained) and found.own and not found.warnings


@pytest.mark.parametrize("numbers", [range(70), range(12, 40), range(60, 5, -1)])
@pytest.mark.parametrize(
    ("header", "row"),
    [
        ("image,report", "{n}.png,F {n}."),
        ("id,image,report", "{place},{n}.png,F {n}."),
        ("mrn,image,report", "{half},{n}.png,F {n}."),
    ],
    ids=["no ids", "ids that are row numbers", "patients"],
)
def test_other_rows_move_no_study(train, tmp_path, header, row, numbers):
    trained, load = train(hospital(tmp_path / "a", header, row))
    hospital(tmp_path / "a", header, row, numbers)
    later = load(needs=())
    for split, before in reports(trained).items():
        assert set(before) & {f"F {n}." for n in numbers} <= set(reports(later)[split])
    assert not overlap(later, "test").warnings


def test_overlap_by_image_report_and_patient(train, tmp_path):
    first = hospital(tmp_path / "a", "id,mrn,image,report,split", "{n},M{n},{n}.png,F {n}.,train", range(5))
    (first / "manifest.csv").write_text((first / "manifest.csv").read_text().removesuffix("train") + "val")
    _, load = train(first)
    other = hospital(tmp_path / "b", numbers=range(4), name="B")
    shutil.copy(tmp_path / "a" / "3.png", other / "0.png")
    rows = ["copy,,0.png,Other.", "1,,1.png,F 1.", "x,m02,2.png,Other.", "0,,3.png,F 2."]
    (other / "manifest.csv").write_text("id,mrn,image,report,split\n" + "".join(f"{row},test\n" for row in rows))
    found = overlap(load(other, needs=()), "test")
    assert ([study.id for study in found.studies], found.own) == (["copy", "1", "x"], False)
    assert "3 of 4 test studies" in found.warnings[0]


@pytest.mark.parametrize(
    ("patient", "shared"),
    [
        (lambda n: {"PatientID": f"MRN770000{n}"}, ["3.dcm"]),
        (lambda n: {"PatientID": str(n + 1)}, ["3.dcm"]),
        (lambda n: {"PatientID": "ANON", "PatientName": f"Test^{n}", "PatientBirthDate": "19500101"}, ["3.dcm"]),
        (lambda _: {"PatientID": "Anonymous", "PatientName": "Anonymized", "PatientBirthDate": "19000101"}, []),
    ],
    ids=["by id", "by a short id", "by name and birth date", "nobody"],
)
def test_a_test_patient_is_known_by_the_dicom_header(train, tmp_path, caplog, patient, shared):
    rows = ["image,report,split"]
    for number, (who, split) in enumerate([(0, "train"), (1, "val"), (2, "test"), (0, "test")]):
        (tmp_path / f"{number}.dcm").write_bytes(dicom_bytes(make_dicom(phantom(16, 16 + number), **patient(who))))
        rows.append(f"{number}.dcm,Clear.,{split}")
    (tmp_path / "manifest.csv").write_text("\n".join(rows))
    trained, load = train(tmp_path)
    assert [study.id for study in overlap(load(), "test").studies] == shared
    assert len(set(map(person, trained.studies))) == 4 - len(shared)
    assert ("(line 5), the patient is in more" in caplog.text) == bool(shared) and "MRN" not in caplog.text


def test_another_hospital_with_the_same_ids_is_left_alone(train, tmp_path):
    _, load = train(hospital(tmp_path / "a", "id,image,report", "{n},{n}.png,F {n}."))
    other = hospital(tmp_path / "b", "id,image,report", "{n},{n}.png,G {n}.", range(25), name="B")
    assert reports(load(other)) == reports(load_dataset("custom", other, views=1))
    assert not overlap(load(other), "test").warnings


@pytest.mark.parametrize(("patient", "counted"), [("{half}", False), ("P{half}", False), ("4471{half:03}", True)])
def test_short_patient_ids_alone_are_named_but_not_counted(train, tmp_path, patient, counted):
    _, load = train(hospital(tmp_path / "a", "mrn,image,report", patient + ",{n}.png,F {n}."))
    other = hospital(tmp_path / "b", "mrn,image,report,split", patient + ",{n}.png,G {n}.,test", name="B")
    found = overlap(load(other, needs=()), "test")
    assert len(found.studies) == (28 if counted else 0)
    assert "28 of 40" in found.warnings[0] and ("are scored" in found.warnings[0]) != counted


def test_release_1_keeps_its_split_of_ids_as_written(train, tmp_path):
    trained, _ = train(hospital(tmp_path / "a", "mrn,image,report", "{n}.0,{n}.png,F {n}."), release_1=True)
    assert reports(trained)["test"] == [f"F {n}." for n in (4, 7, 15, 16, 23, 24, 26, 30)]
    write_json(tmp_path / "run/stage.json", {"format": 1, "settings": SETTINGS})
    resumed = SETTINGS | {"data": str(tmp_path / "a"), "id_column": "", "frontal_only": False}
    assert reports(load_run_dataset(resumed, tmp_path / "run/best.safetensors")) == reports(trained)


@pytest.mark.parametrize(
    ("old", "new", "in_record"),
    [("\n3.png", "\nother/3.png", True), ("F 3.", "G 3.", True), ("Cough 3", "Fever 3", False)],
    ids=["another image of the same name", "a report", "an indication"],
)
def test_an_edit_is_noticed_and_a_move_is_not(train, tmp_path, old, new, in_record):
    row = "{n}.png,F {n}.,Cough {n}"
    trained, load = train(hospital(tmp_path / "a", "image,report,indication", row))
    before = fingerprint(trained.studies)
    moved = (tmp_path / "a").rename(tmp_path / "b")
    assert fingerprint(load_dataset("custom", moved, views=1).studies) == before and not has_changed(load(moved))
    hospital(moved / "other", name="B")
    (moved / "manifest.csv").write_text((moved / "manifest.csv").read_text().replace(old, new))
    assert fingerprint(load_dataset("custom", moved, views=1).studies) != before
    assert has_changed(load(moved)) == in_record


def test_labels_count_in_the_fingerprint():
    prints = [fingerprint([], np.array([label], np.float32)) for label in (0, 1, np.nan, -np.nan)]
    assert len(set(prints)) == 3


def test_the_record_holds_only_hashes(train, tmp_path):
    train(hospital(tmp_path / "a", "id,mrn,image,report", "ACC{n},MRN{n},{n}.png,Finding."))
    words = set(re.findall(r"\w+", (tmp_path / "run" / "split.json").read_text()))
    names = {word for word in words if not re.fullmatch("[0-9a-f]{12}|[0-9a-f]{16}", word)}
    assert names == {"format", "1", "doubt", "digests", "held_out", "release", "0", "train", "val", "test"}


def test_release_1_keeps_its_split_and_is_doubted(train, tmp_path):
    _, load = train(hospital(tmp_path / "a"), release_1=True)
    studies = [Study(f"{tmp_path}/a/{n}.png", (), f"Finding {n}.") for n in range(40)]
    expected = [study.report for study in seeded(studies) if study.split == "test"]
    copy = hospital(tmp_path / "b")
    assert reports(load())["test"] == expected and sorted(reports(load(copy))["test"]) == sorted(expected)
    assert overlap(load(copy), "test").own
    shutil.rmtree(tmp_path / "a")
    assert "kept no record" in overlap(load(copy), "test").warnings[0]
    with pytest.raises(UserError, match="does not exist"):
        load()


def test_other_data_takes_the_runs_columns_but_not_its_images(train, tmp_path):
    first = hospital(tmp_path / "a", "Bild,Befund", "{n}.png,F {n}.")
    _, load = train(first, image_column="Bild", report_column="Befund", image_root=str(first))
    other = load(hospital(tmp_path / "b", "image,Befund", "{n}.png,G {n}.", name="B"))
    assert len(load()) == 40 and other.splits["test"][0].images[0].startswith(str(tmp_path / "b"))


def dicom_table(folder, patient, header="image,report", row="{n}.dcm,F {n}.", count=30):
    folder.mkdir(exist_ok=True)
    for n in range(count):
        if not (folder / f"{n}.dcm").exists():
            (folder / f"{n}.dcm").write_bytes(dicom_bytes(make_dicom(phantom(8, 8), PatientID=patient(n))))
    rows = [row.format(n=n, split=["train", "val", "test"][n % 3]) for n in range(count)]
    (folder / "manifest.csv").write_text("\n".join([header, *rows]))
    return folder


def test_the_headers_patients_are_kept_whole(train, tmp_path):
    trained, load = train(dicom_table(tmp_path / "a", lambda n: f"MRN88000{n % 10}"))
    assert [len({study.patient for study in split}) for split in trained.splits.values()] == [7, 1, 2]
    assert not overlap(load(), "test").warnings


def test_one_id_in_every_header_is_nobodys(train, tmp_path):
    trained, load = train(dicom_table(tmp_path / "a", lambda _: "RESEARCH123456"))
    assert list(map(len, trained.splits.values())) == [21, 3, 6] and not overlap(load(), "test").studies


@pytest.mark.parametrize("has_record", [True, False])
@pytest.mark.parametrize(
    ("header", "cell"), [("note", ""), ("data_split", "{split}"), ("is_test", "{n}"), ("pid", "P{n}")]
)
def test_a_run_of_release_3_keeps_its_split_by_study_and_its_order(tmp_path, header, cell, has_record):
    data = dicom_table(
        tmp_path / "a", lambda n: f"MRN88000{n % 10}", f"image,report,{header}", "{n}.dcm,F {n}.," + cell
    )
    settings, checkpoint = SETTINGS | {"data": str(data), "id_column": ""}, tmp_path / "run/best.safetensors"
    if has_record:
        save_record(checkpoint.parent, load_run_dataset(settings, checkpoint))
        record = json.loads(checkpoint.with_name("split.json").read_text())
        checkpoint.with_name("split.json").write_text(
            json.dumps({key: record[key] for key in record.keys() - {"held_out", "release"}})
        )
    by_study = seeded([Study(f"{n}.dcm", (), f"F {n}.") for n in range(30)])
    expected = {split: [study.report for study in by_study if study.split == split] for split in SPLITS}
    dataset = load_run_dataset(settings, checkpoint)
    assert reports(dataset) == expected

    trained = set(map(patient_in_files, dataset.splits["train"]))
    shared = [study for study in dataset.splits["test"] if patient_in_files(study) in trained]
    assert overlap(dataset, "test").studies == shared != []
    assert len(held_out(settings, checkpoint)["test"].split()) == 6 - len(shared)


def test_a_later_stage_of_release_3_resumes_on_a_table_that_grew(train, tmp_path):
    _, load = train(hospital(tmp_path / "a", row="{n}.png,F {n}."))
    record = tmp_path / "run/split.json"
    record.write_text(record.read_text().replace('"release": 0,', ""))
    hospital(tmp_path / "a", row="{n}.png,F {n}.", numbers=range(70))
    begun = load()
    places = [SPLITS.index(study.split) for study in seeded(begun.studies)]
    assert places == sorted(places)
    record.unlink()
    save_record(record.parent, begun)
    assert fingerprint(load().studies) == fingerprint(begun.studies)


@pytest.mark.parametrize("numbers", [range(40), range(70), range(12, 40), range(39, -1, -1)])
def test_an_export_knows_its_table_whatever_rows_that_has_now(train, tmp_path, numbers):
    trained, _ = train(hospital(tmp_path / "a", "mrn,image,report", "{half},{n}.png,F {n}."))
    shutil.rmtree(tmp_path / "a")
    known = held_out(SETTINGS | {"data": "gone"}, tmp_path / "run/best.safetensors")
    later = load_dataset("custom", hospital(tmp_path / "b", row="{n}.png,F {n}.", numbers=numbers), views=1)
    for split, found in reports(as_held_out(later, known)).items():
        assert set(found) == set(reports(trained)[split]) & {f"F {n}." for n in numbers}
    other = hospital(tmp_path / "c", "mrn,image,report", "{half},{n}.png,F {n}.", name="B")
    assert as_held_out(load_dataset("custom", other, views=1), known) is None


def test_what_an_export_knows_is_bounded_and_depends_on_no_id_or_report(tmp_path, monkeypatch):
    monkeypatch.setattr(splits, "MOST_EXPORTED", 5)
    tables = [("a", "MRN77{n:04},{n}.png,F {n}.,train"), ("b", "OTHER{n},{n}.png,G {n}.,train")]
    folders = [hospital(tmp_path / name, "mrn,image,report,split", row) for name, row in tables]
    first, second = (splits.record_of(load_dataset("custom", one, views=1, needs=())).held_out for one in folders)
    assert first == second and len(first["train"].split()) == 5


def test_an_export_of_a_run_without_record_or_data_says_so(tmp_path, caplog):
    assert held_out(SETTINGS | {"data": "gone"}, tmp_path / "best.safetensors") == {} and "cannot know" in caplog.text
