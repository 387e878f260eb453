"""A study whose draft would be unsound is refused at every door, unless its code is allowed."""

import ast
import json
import random
import re
from dataclasses import replace

import numpy as np
import pytest
from checkout import ROOT
from fake_dicom import make_dicom, phantom, presentation_state
from PIL import Image
from tiny import call, refusal, succeed

import infer
from rrg import Reporter, UserError
from rrg.data import synthetic
from rrg.runtime import exported
from rrg.runtime.reporter import DOUBTFUL, HARMLESS, UNSOUND
from rrg.runtime.runner import Runner

MODEL, PICTURE = ROOT / "tests/release/fixtures_3/exports/findings", phantom()  # trained on drawings
UNSOUND_IMAGES = {
    "orientation": make_dicom(PICTURE, PatientOrientation=["R", "F"]),
    "other-body-part": make_dicom(PICTURE, BodyPartExamined="KNEE"),
    "lateral-only": make_dicom(PICTURE, ViewPosition="LL"),
    "polarity": make_dicom(PICTURE, PresentationLUTShape="INVERSE"),
    "child": make_dicom(PICTURE, PatientAge="004Y"),
    "phantom": make_dicom(PICTURE, QualityControlImage="YES"),
    "derived-image": make_dicom(PICTURE, SeriesDescription="Bone suppressed"),
    "document": make_dicom(PICTURE, ConversionType="SD"),
    "unusual-view": make_dicom(PICTURE, ViewPosition="LLD"),
    "colour": make_dicom(np.dstack([PICTURE, PICTURE[::-1], 255 - PICTURE])),
    "few-pixels": make_dicom(phantom(12, 12)),
    "low-contrast": make_dicom(PICTURE // 10),
}


@pytest.fixture(autouse=True)
def model(monkeypatch):
    monkeypatch.setenv("MPO_MODEL", str(MODEL))


@pytest.mark.parametrize("code", UNSOUND_IMAGES)
def test_an_unsound_study_is_refused_and_only_its_own_code_allows_it(code, tmp_path):
    image, reporter = UNSOUND_IMAGES[code], Reporter(allow=UNSOUND - {code})
    image.save_as(tmp_path / "a.dcm")
    assert f"give --allow {code}" in refusal(infer, f"{tmp_path}/a.dcm --format sr --out {tmp_path}/out")
    assert not (tmp_path / "out").exists()
    for door in (reporter, reporter.document):
        with pytest.raises(UserError, match=code):
            door(image)
    assert code in json.loads(succeed(infer, f"{tmp_path} --allow {code}").stdout)["warning_codes"]


@pytest.mark.parametrize(
    "code, attributes", [("window", {"WindowCenter": 0, "WindowWidth": 0}), ("unstated-modality", {"Modality": "OT"})]
)
def test_a_doubtful_study_is_drafted_unless_strict(code, attributes):
    image = make_dicom(PICTURE, **attributes)
    for reporter in (Reporter(), Reporter(strict=True, allow=[code, "unfamiliar-image"])):
        assert code in reporter(image).warning_codes
    with pytest.raises(UserError, match="strict"):
        Reporter(strict=True)(image)


def test_a_negative_is_refused_whatever_its_header_says():
    rng, reporter = random.Random(0), Reporter()
    for _ in range(10):
        chest = np.asarray(synthetic.draw(synthetic.choose_findings(rng), 96, rng))
        assert "polarity" not in reporter(chest).warning_codes
        assert "polarity" not in reporter(make_dicom(~chest, PhotometricInterpretation="MONOCHROME1")).warning_codes
        for negative in (~chest, make_dicom(~chest), make_dicom(chest, PhotometricInterpretation="MONOCHROME1")):
            with pytest.raises(UserError, match="looks like a negative.*polarity"):
                reporter(negative)


def test_an_unknown_code_is_refused():
    assert "no warning has the code 'knee'" in refusal(infer, f"{MODEL}/test_input.png --allow child --allow knee")
    assert Reporter(allow="child")(UNSOUND_IMAGES["child"]).report


@pytest.mark.parametrize("flip, rotation", [("Y", 0), ("N", 90), ("N", 180), ("Y", 270), ("N", 0)])
def test_a_presentation_state_refuses_the_image_that_it_flips_or_turns_and_else_changes_nothing(
    flip, rotation, tmp_path
):
    (folder := tmp_path / "study").mkdir()
    image = make_dicom(PICTURE)
    image.save_as(folder / "image.dcm")
    alone = json.loads(succeed(infer, f"{folder}/image.dcm --format json").stdout)
    presentation_state(image, flip, rotation).save_as(folder / "state.dcm")
    presentation_state(make_dicom(PICTURE), "Y").save_as(folder / "z-of-another-image.dcm")
    (tmp_path / "all.csv").write_text("id,image\nx,study/state.dcm\nx,study/image.dcm")
    turns = (flip, rotation) != ("N", 0)
    for source in (folder, tmp_path / "all.csv", f"{folder}/state.dcm {folder}/image.dcm"):
        result = call(infer, f"{source} --format json")
        assert (result.exit_code, "[orientation]" in result.output) == (turns, turns)
        allowed = json.loads(succeed(infer, f"{source} --format json --allow orientation").stdout)
        assert allowed["score"] == alone["score"]
        assert set(allowed["warning_codes"]) ^ set(alone["warning_codes"]) == ({"orientation"} if turns else set())
    document = Reporter(allow="orientation").document(sorted(folder.iterdir()))
    assert ("orientation" in document.report.warning_codes) == turns


@pytest.mark.parametrize("synthetic", [False, True])
@pytest.mark.parametrize("times, count", [(0.99, 0), (1.01, 1), (1.49, 1), (1.51, 2)])
def test_an_unfamiliar_image_is_warned_of_and_a_far_one_refused(times, count, synthetic, monkeypatch):
    changes = {"synthetic": synthetic, "unfamiliarity_limit": 2.0, "observations": ()}
    description, read = replace(exported.read_description(MODEL), **changes), Runner.read
    monkeypatch.setattr(exported, "read_description", lambda _: description)
    bare = {"unfamiliarity": 2 * times, "findings": None, "maps": None}
    monkeypatch.setattr(Runner, "read", lambda *given: [replace(one, **bare) for one in read(*given)])
    codes = Reporter(allow="foreign-image")(PICTURE).warning_codes
    assert [code for code in codes if code.endswith("-image")] == ["unfamiliar-image", "foreign-image"][:count]
    refused = [isinstance(next(Reporter(strict=strict).batch([PICTURE])), UserError) for strict in (False, True)]
    assert refused == [count == 2 and not synthetic, count > 0]


def test_the_drawings_model_warns_of_noise_and_says_in_every_format_that_it_means_nothing(tmp_path):
    noise = np.random.default_rng(0).integers(256, size=(32, 32), dtype=np.uint8)
    Image.fromarray(noise).save(tmp_path / "noise.png")
    result = succeed(infer, f"{tmp_path}/noise.png")
    text, caveat = result.stdout.splitlines()
    assert text == Reporter()(noise).report and "means nothing" in caveat and "unlike those" in result.stderr
    make_dicom(PICTURE).save_as(tmp_path / "a.dcm")
    for form in ("json", "fhir"):
        assert "means nothing" in succeed(infer, f"{tmp_path}/a.dcm --format {form}").stdout
    for form in ("sr", "tid1500"):
        assert "means nothing" in Reporter().document(tmp_path / "a.dcm", format=form).content.to_json()


def test_every_code_has_one_class_in_the_source_and_the_docs():
    source = "".join(path.read_text() for path in (ROOT / "rrg").rglob("*.py"))
    calls = [node for node in ast.walk(ast.parse(source)) if getattr(getattr(node, "func", 0), "id", 0) == "Notice"]
    codes = {node.args[1].value for node in calls if isinstance(node.args[1], ast.Constant)}
    assert sorted(codes) == sorted([*UNSOUND, *DOUBTFUL, *HARMLESS])
    sections = (ROOT / "docs/warnings.md").read_text().split("\n## ")[1:4]
    listed = [set(re.findall(r"^\| `([a-z-]+)` \|", section, re.MULTILINE)) for section in sections]
    assert listed == [UNSOUND, DOUBTFUL, HARMLESS]
