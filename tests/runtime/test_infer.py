import gzip
import json
import shutil
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import numpy as np
import pydicom
import pytest
from fake_dicom import make_dicom, phantom
from PIL import Image
from tiny import call, python, refusal, succeed

import evaluate
import infer
from rrg import Reporter, UserError
from rrg.core.search import Hypothesis
from rrg.core.vocabulary import Vocabulary
from rrg.data.loader import pixel_reader
from rrg.data.studies import Study
from rrg.runtime import runner


@pytest.fixture
def model(exported, monkeypatch):
    monkeypatch.setenv("MPO_MODEL", str(exported[0]))
    return exported[0]


@pytest.fixture
def images(drawings):
    return sorted((drawings / "images").rglob("*.png"))


def records(result):
    return [json.loads(line) for line in result.stdout.splitlines()]


def test_json_has_a_record_for_each_preference(model, images):
    result = succeed(infer, f"{images[0]} --pref 1,0 --pref f1=3,bleu1=1 --format json")
    first, second = records(result)
    released = ["id", "images", "report", "preference", "score", "warnings", "tokens", "model"]
    released += ["findings", "stated", "warning_codes", "sections", "indication"]
    assert list(first) == [*released, "regions", "possible", "undecided", "urgent", "accession", "version"]
    assert len(first["findings"]) == 13 and len(first["warning_codes"]) == len(first["warnings"])
    assert second["preference"] == {"bleu1": 0.25, "f1": 0.75} and first["score"] != second["score"]
    assert first["model"].keys() == {"id", "hash"}
    assert "unverified draft" in result.stderr and "sums to 4" in result.stderr
    assert any("was given one" in warning for warning in first["warnings"])


def test_training_and_inference_see_the_same_pixels(model, exported, tmp_path, monkeypatch):
    Image.fromarray(phantom()).resize((1250, 1500)).convert("L").save(tmp_path / "a.jpg")
    make_dicom(phantom()).save_as(tmp_path / "b.dcm", enforce_file_format=True)
    study = Study("s", (str(tmp_path / "a.jpg"), str(tmp_path / "b.dcm")), "")
    seen, read = [], runner.Runner.read
    monkeypatch.setattr(runner.Runner, "read", lambda self, x, *rest: seen.append(x) or read(self, x, *rest))
    succeed(infer, f"{' '.join(study.images)} --save-input {tmp_path}/seen")
    trained_on = pixel_reader([study], 2, exported[1].config.preprocessing)(0)
    assert np.array_equal(seen[0][0], trained_on)
    assert np.array_equal([Image.open(tmp_path / f"seen/a-{view}.png") for view in (1, 2)], trained_on)


def saying(text, finished=True):
    reporter = Reporter()
    reporter._vocabulary = Vocabulary(text.split())
    found = Hypothesis(tuple(reporter._vocabulary.known(text.split())), -1.0, finished)
    reporter._runner.read = lambda *_: [runner.Reading([found], [0.25] * 13)]
    return reporter


def test_a_cut_report_and_a_prior_study_are_flagged(model, images):
    report = saying("heart is unchanged . no effusion", finished=False)(images[:2])
    assert report.report == "Heart is unchanged. No effusion"
    assert ["length limit" in report.warnings[0], "prior study" in report.warnings[1]] == [True, True]
    assert (report.warning_codes, report.stated) == (("cut-off", "prior-study"), ())


def test_a_report_carries_findings_and_what_its_text_states(model, images):
    report = saying("no edema . large effusion .")(images[:2])
    assert (report.stated, report.findings["Edema"]) == (("Pleural Effusion",), 0.25)


def test_each_reader_gets_the_draft_at_their_preference_from_one_call(model, images, tmp_path):
    readers, reporter = {"Dr A": {"bleu1": 1}, "Dr\nÖ": {"bleu1": 0.25, "f1": 0.75}}, Reporter()
    drafts = reporter.sweep(images[0], readers)
    assert drafts == dict(zip(readers, reporter.sweep(images[0], [(1, 0), (0.25, 0.75)]), strict=True))
    assert reporter.sweep(images[0], {}) == {}
    (path := tmp_path / "readers.json").write_text(json.dumps(readers, ensure_ascii=False), encoding="utf-8-sig")
    found = records(succeed(infer, f"{images[0]} --readers {path} --format json"))
    assert {one["reader"]: one["score"] for one in found} == {name: one.score for name, one in drafts.items()}
    lines = [line for line in succeed(infer, f"{images[0]} --readers {path}").stdout.splitlines() if line[0] == "["]
    assert lines == [f"[{name}] {one.report}" for name, one in zip(("Dr A", "Dr Ö"), drafts.values(), strict=True)]
    assert "leave out --pref" in refusal(infer, f"{images[0]} --readers {path} --pref 1,0")
    for content, cause in {
        "{": "no readers",
        "{}": "no readers",
        "[1]": "no readers",
        '{"A": {"x": 1}}': "no objective",
        '{"A": null}': "bad preference",
    }.items():
        path.write_text(content)
        assert cause in refusal(infer, f"{images[0]} --readers {path}")


@pytest.mark.parametrize("flags, width", [("", 5), ("--beam 2", 2)])
def test_the_beam_is_the_exports_unless_one_is_given(model, images, monkeypatch, flags, width):
    description, widths, read = replace(runner.read_description(model), beam=5), [], runner.Runner.read
    monkeypatch.setattr("rrg.runtime.exported.read_description", lambda _: description)
    monkeypatch.setattr(runner.Runner, "read", lambda *given: widths.append(given[3]) or read(*given))
    succeed(infer, f"{images[0]} {flags}")
    Reporter()(images[0])
    assert widths == [width, 5]


def test_strict_refuses_doubtful_input_and_nothing_else(model, tmp_path):
    studies = {"1.1": [{}, {"ViewPosition": "LL"}, {}], "1.2": [{"PatientAge": "003D"}, {"ViewPosition": "LL"}]}
    for study, views in studies.items():
        for number, attributes in enumerate(views):
            make_dicom(phantom(), StudyInstanceUID=study, **attributes).save_as(tmp_path / f"{study}-{number}.dcm")
    sound, newborn = records(call(infer, f"{tmp_path} --strict"))
    assert "view-left-out" in sound["warning_codes"] and "[child]" in newborn["error"]
    assert "[missing-view]" in refusal(infer, f"{tmp_path}/1.1-0.dcm --strict")
    with pytest.raises(UserError, match="strict"):
        Reporter(strict=True)(phantom())


def test_a_manifest_of_any_form_gets_the_choice_and_the_checks(model, images, tmp_path):
    cells = [("a", "lateral", "DX"), ("a", "PA", "DX"), ("a", "AP", "DX"), ("b", "LL", "X-ray"), ("c", "Axial", "CT")]
    rows = [
        {"Nr": study, "Bild": str(path.relative_to(path.anchor)), "view": view, "modality": modality}
        for path, (study, view, modality) in zip(images, cells, strict=False)
    ]
    (tmp_path / "all.json.gz").write_bytes(gzip.compress(json.dumps(rows).encode()))
    a, b, c = records(call(infer, f"{tmp_path}/all.json.gz --id-column Nr --image-column Bild --image-root /"))
    assert a["images"] == [str(images[1]), str(images[0])] and "view-left-out" in a["warning_codes"]
    assert "[lateral-only]" in b["error"] and "modality is CT" in c["error"]


def test_a_long_id_is_no_obstacle_to_saving_the_input(model, images, tmp_path):
    rows = [f"{'胸' * 40}{end},{images[0]}" for end in "ab"]
    (tmp_path / "all.csv").write_text("\n".join(["id,image", *rows]))
    result = succeed(infer, f"{tmp_path}/all.csv --save-input {tmp_path}/seen")
    assert len(records(result)) == 2 and len(list((tmp_path / "seen").iterdir())) == 4


def test_a_batch_goes_on_after_a_bad_file_and_can_be_scored(model, images, tmp_path):
    (tmp_path / "Smith.png").write_bytes(images[0].read_bytes()[:200])
    rows = [f"{i:03},{path},The lungs are clear." for i, path in enumerate([*images[:2], "Smith.png", *images[2:5]])]
    (tmp_path / "all.csv").write_text("\n".join(["id,image,report", *rows]))
    result = call(infer, f"{tmp_path}/all.csv --pref 1,0 --batch-size 4")
    found = records(result)
    assert result.exit_code == 1 and "1 of 6 studies failed" in result.stderr and "Smith" not in result.stderr
    assert [record["id"] for record in found if "error" in record] == ["002"]
    assert found[5]["score"] == pytest.approx(Reporter()(images[4], "1,0").score, abs=1e-4)

    (tmp_path / "good.csv").write_text("\n".join(["id,image,report", *rows[3:]]))
    (tmp_path / "out.jsonl").write_text(succeed(infer, f"{tmp_path}/good.csv").stdout)
    scored = succeed(evaluate, f"--predictions {tmp_path}/out.jsonl --references {tmp_path}/good.csv --json")
    assert json.loads(scored.stdout)["studies"] == 3


def test_a_folder_of_dicoms_gives_an_sr_in_each_study(model, tmp_path):
    (tmp_path / "in").mkdir()
    for number, (study, view) in enumerate([("1.2.3", "LL"), ("1.2.4", "PA"), ("1.2.3", "PA")]):
        dicom = make_dicom(phantom(), StudyInstanceUID=study, ViewPosition=view, PatientName="Secret^Name")
        dicom.save_as(tmp_path / "in" / str(number), enforce_file_format=True)
    result = succeed(infer, f"{tmp_path}/in --format sr --out {tmp_path}/sr")
    first, second = records(result)
    assert [path[-1] for path in first["images"]] == ["2", "0"]
    assert [pydicom.dcmread(record["sr"]).StudyInstanceUID for record in (first, second)] == ["1.2.3", "1.2.4"]
    assert "Secret" not in result.stderr and "1.2.3" not in result.stderr
    assert [r["resourceType"] for r in records(succeed(infer, f"{tmp_path}/in --format fhir"))] == [
        "DiagnosticReport"
    ] * 2


def test_the_reporter_takes_every_source_from_many_threads(model, images):
    reporter = Reporter(device="cpu")
    pixels = np.array(Image.open(images[0]))
    forms = [images[0], str(images[0]), images[0].read_bytes(), pixels, Image.open(images[0])]
    assert len({reporter(form, (1, 0)).score for form in forms}) == 1
    assert reporter(make_dicom(phantom())).preference == {"bleu1": 0.5, "f1": 0.5}
    alone = [reporter(path, "0,1") for path in images[:16]]
    with ThreadPoolExecutor(8) as pool:
        assert list(pool.map(lambda path: reporter(path, "0,1"), images[:16])) == alone
    with pytest.raises(UserError, match="beam"):
        Reporter(beam=17)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("IMAGE --pref 0.5", "a weight for each of bleu1, f1"),
        ("IMAGE --model nowhere", "export.py"),
        ("nothing.png", "there is no file nothing.png"),
        ("IMAGE IMAGE IMAGE", "folder or a manifest"),
        ("IMAGE --beam 1000", "--beam"),
        ("IMAGE --format sr", "--out"),
        ("IMAGE --format sr --out OUT", "DICOM"),
        ("IMAGE OUT", "stands alone"),
        ("OUT", "image"),
        ("IMAGE --id-column exam", "describe a manifest"),
    ],
)
def test_a_mistake_gets_one_line(model, images, tmp_path, arguments, message):
    assert message in refusal(infer, arguments.replace("IMAGE", str(images[0])).replace("OUT", str(tmp_path)))


@pytest.mark.parametrize(
    ("name", "spoil", "message"),
    [
        ("encoder.onnx", lambda data: data[: len(data) // 2], "half copied"),
        ("decoder.onnx", lambda data: data[:-5000] + b"\0" * 4 + data[-4996:], "checksum"),
        ("decoder.onnx", None, "missing"),
        ("SHA256SUMS", None, "missing"),
        ("model.json", lambda data: data[:100], "half copied"),
        ("model.json", lambda data: data.replace(b'"clear"', b'"opaque"'), "checksum"),
        ("model.json", lambda data: data.replace(b'"format": ', b'"format": 99'), "upgrade"),
    ],
)
def test_a_damaged_model_gets_one_line(model, images, tmp_path, name, spoil, message):
    path = shutil.copytree(model, tmp_path / "model") / name
    path.write_bytes(spoil(path.read_bytes())) if spoil else path.unlink()
    assert message in refusal(infer, f"{images[0]} --model {tmp_path}/model")


@pytest.mark.parametrize("driver", [False, True])
def test_cuda_that_does_not_load_is_never_replaced_in_silence(model, images, monkeypatch, capfd, driver):
    if Reporter().device == "cuda":
        pytest.skip("CUDA loads here")
    monkeypatch.setattr(runner, "DRIVER", None if driver else "absent")  # None is the program itself, which loads
    assert "CUDA was asked for" in refusal(infer, f"{images[0]} --device cuda")
    result = succeed(infer, f"{images[0]} {images[1]}")
    assert result.stderr.count("running on the CPU") == 1 and result.stdout
    assert capfd.readouterr().err == ""


def test_int8_takes_the_cpu_unless_cuda_is_asked_for_which_warns(model, monkeypatch, caplog):
    description = replace(runner.read_description(model), precision="int8")
    monkeypatch.setattr(runner, "read_description", lambda _: description)
    monkeypatch.setattr(runner.ort, "get_available_providers", lambda: [runner.CUDA, runner.CPU])
    monkeypatch.setattr(runner, "_load_cuda", lambda: None)
    monkeypatch.setattr(runner.Runner, "_try_out", lambda _: None)
    monkeypatch.setattr(runner, "open_session", lambda *_, **__: None)
    assert Reporter(device="auto").device == "cpu" and not caplog.records
    assert Reporter(device="cuda").device == "cuda" and "int8" in caplog.text


def test_an_mle_model_is_not_said_to_ignore_the_preference(model, monkeypatch):
    description = replace(runner.read_description(model), training={"stage": "mle"})
    monkeypatch.setattr("rrg.runtime.exported.read_description", lambda _: description)
    (caveat,) = Reporter(device="cpu").caveats
    assert caveat.code == "unsteered-model" and "may still change which findings" in caveat


def test_inference_imports_no_torch_and_opens_no_socket(model, images):
    watch = """
import os, runpy, sys
events = []
sys.addaudithook(lambda event, _: event.startswith("socket.") and events.append(event))
del sys.argv[0]
runpy.run_path("infer.py", run_name="__main__")
assert not events and os.environ["ORT_DISABLE_TELEMETRY"] == "1" and not {"torch", "onnx"} & set(sys.modules)
"""
    result = python(["-c", watch, "infer.py", str(images[0])])
    assert result.returncode == 0 and result.stdout, result.stderr


def test_a_model_without_an_indication_never_ignores_one_in_silence(model, images, tmp_path):
    assert "reads no indication" in refusal(infer, f"{images[0]} --indication cough")
    with pytest.raises(UserError, match="reads no indication"):
        Reporter()(images[0], indication="cough")
    (tmp_path / "all.csv").write_text(f"image,indication\n{images[0]},cough")
    result = succeed(infer, f"{tmp_path}/all.csv")
    assert "which this model does not read" in result.stderr and records(result)[0]["indication"] is None
