"""What release 1 wrote still opens, and what it taught still works. make_fixtures.py made the files."""

import json
import lzma
import re
import shutil
from pathlib import Path

import numpy as np
import pydicom
import pytest
import torch
from fake_dicom import make_dicom, phantom
from pins import PREFERENCES, assert_accepts, assert_flags, assert_same_export, assert_same_weights, key_paths
from tiny import succeed

import evaluate
import export
import infer
import train
from mpo import MPO
from rrg import Report, Reporter, UserError
from rrg.fhir import diagnostic_report
from rrg.images import Preprocessing, read_image
from rrg.rules import RuleLabeler, contradictions, mentions
from rrg.sr import structured_report, write_sr

FIXTURES = Path(__file__).parent / "fixtures"
RELEASED, DINOV2 = (json.loads((FIXTURES / f"{name}.json").read_text()) for name in ("convolutional", "dinov2"))
REPORTS = RELEASED["reports"] | DINOV2["reports"]
EXPORTS = [("default", "runs/default/rl/best"), ("paper", "paper")]


@pytest.fixture(autouse=True)
def in_a_copy_of_the_fixtures(tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(FIXTURES, tmp_path / "release"))
    shutil.unpack_archive("data.tar.xz")


def assert_released_tokens(checkpoint, cases):
    model = MPO.load(checkpoint)
    for case in cases:
        views = [read_image(image, model.config.preprocessing).pixels for image in case["images"]]
        (found,) = model.generate(torch.from_numpy(np.array([views])), PREFERENCES)
        assert [list(one.ids) for one in found] == case["tokens"]
        assert [one.score for one in found] == pytest.approx(case["scores"], abs=1e-3)


def assert_released_drafts(folder, cases):
    reporter = Reporter(folder, device="cpu", beam=3, threads=None)
    for case in cases:
        drafts = reporter.sweep(case["images"], PREFERENCES)
        assert [list(draft.tokens) for draft in drafts] == case["tokens"]
        assert [draft.score for draft in drafts] == pytest.approx(case["scores"], abs=0.01)  # an export bars <unk>


@pytest.mark.parametrize("name", REPORTS)
def test_a_checkpoint_gives_the_same_tokens_also_when_saved_again(name):
    checkpoint = Path(f"{name}.safetensors")
    if not checkpoint.exists():
        checkpoint.write_bytes(lzma.decompress(Path(f"{checkpoint}.xz").read_bytes()))
    assert_released_tokens(checkpoint, REPORTS[name])
    MPO.load(checkpoint).save("again.safetensors")
    assert_released_tokens("again.safetensors", REPORTS[name][:1])


@pytest.mark.parametrize(("recipe", "name"), EXPORTS)
def test_an_export_gives_the_same_tokens(recipe, name):
    assert_released_drafts(f"exports/{recipe}", REPORTS[name])


@pytest.mark.slow
@pytest.mark.parametrize(("recipe", "name"), EXPORTS)
def test_a_new_export_has_the_same_graphs(recipe, name):
    succeed(export, f"--run {name}.safetensors --out new")
    assert_released_drafts("new", REPORTS[name])
    if recipe == "default":  # BLEU-1 in the run's released evaluation
        assert "0.835" in Path("new/MODEL_CARD.md").read_text()
    assert_same_export(Path("exports", recipe), Path("new"))


def test_a_finished_run_is_left_alone_and_evaluates_to_the_same_scores():
    before = Path("runs/default/rl/best.safetensors").read_bytes()
    again = succeed(train, "--stage rl --dataset synthetic --lr 1e-3 --steps 60 --run runs/default")
    assert "already finished" in again.stderr and Path("runs/default/rl/best.safetensors").read_bytes() == before

    old = json.loads(Path("runs/default/evaluation/test/results.json").read_text())
    new = json.loads(succeed(evaluate, "--run runs/default --grid 0.5 --json --out new --compare runs/default").stdout)
    assert {key for key in key_paths(old) if not re.match(r"(averaging|controls/mle)\b", key)} <= key_paths(new)
    for name in ("bleu1", "bleu4", "rouge_l", "f1", "abnormal_f1"):
        assert [row[name] for row in new["grid"]] == pytest.approx([row[name] for row in old["grid"]])


def test_a_released_mle_stage_starts_a_new_rl_stage():
    succeed(train, "--stage rl --dataset synthetic --steps 1 --lr 0 --run runs/new --init runs/default/mle")
    assert_same_weights("runs/default/mle", "runs/new/rl", "decoder.")


@pytest.mark.parametrize("start", ["runs/default/mle", "dinov2.safetensors"])
def test_a_new_mle_stage_gives_a_released_model_a_phrasebook(start):
    succeed(train, f"--stage mle --dataset synthetic --steps 1 --lr 0 --run runs/new --init {start}")
    assert MPO.load("runs/new/mle/best.safetensors").config.phrasebook
    assert_same_weights(start, "runs/new/mle", "decoder.layers.")


@pytest.mark.parametrize(("stage", "stopped"), [("mle", DINOV2["interrupted"]), ("rl", RELEASED["interrupted"])])
def test_an_interrupted_stage_resumes_and_finishes(stage, stopped, monkeypatch):
    adam_steps, step = [], torch.optim.Adam.step

    def counted(optimizer):
        adam_steps.append({int(state["step"]) for state in optimizer.state.values()})
        assert len(optimizer.state) >= sum(p.grad is not None for p in optimizer.param_groups[0]["params"])
        return step(optimizer)

    monkeypatch.setattr(torch.optim.Adam, "step", counted)
    assert f"after step {stopped['step']} of 8" in succeed(train, stopped["command"]).stderr
    assert [max(steps) for steps in adam_steps] == [6, 7]  # two updates were left, and Adam's state came back
    folder = Path("runs/interrupted", stage)
    assert json.loads((folder / "stage.json").read_text())["finished"]
    assert MPO.load(folder / "best.safetensors").origin["step"] in (4, 8)


@pytest.mark.parametrize("script", RELEASED["flags"])
def test_every_flag_and_choice_is_accepted(script):
    assert_flags(script, RELEASED["flags"][script])


@pytest.mark.parametrize("name", RELEASED["signatures"])
def test_a_taught_name_takes_its_arguments_in_their_order(name):
    assert_accepts(name, RELEASED["signatures"][name])


def test_infer_prints_the_released_json():
    old = RELEASED["infer"]
    new = json.loads(succeed(infer, f"{old['images'][0]} --model exports/default --format json").stdout)
    assert key_paths(old) <= key_paths(new) and new["score"] == pytest.approx(old["score"], abs=1e-3)
    for key in ("id", "images", "report", "preference", "tokens"):
        assert new[key] == old[key]
    assert old["model"].items() <= new["model"].items() and set(old["warnings"]) <= set(new["warnings"])


def test_a_program_goes_from_dicom_to_sr_and_fhir(tmp_path):
    image, reporter = make_dicom(phantom()), Reporter("exports/default", device="cpu")
    draft = reporter(image, {"bleu1": 0.3, "f1": 0.7})
    assert isinstance(draft, Report) and (reporter.objectives, reporter.device) == (("bleu1", "f1"), "cpu")
    with pytest.raises(UserError):
        reporter(b"no image")

    radiograph = read_image(image, Preprocessing(size=32))
    assert radiograph.pixels.shape == (32, 32) and radiograph.header.PatientID == image.PatientID
    about = {"model_id": draft.model["id"], "model_hash": draft.model["hash"]}
    about |= {"preference": draft.preference, "warnings": draft.warnings}
    for header in (image, radiograph.header):
        sr = pydicom.dcmread(write_sr(structured_report(draft.report, [header], **about), tmp_path))
        assert sr.StudyInstanceUID == image.StudyInstanceUID
        assert draft.report in [element.value for element in sr.iterall()]
        resource = diagnostic_report(draft.report, [header], **about)
        assert resource["status"] == "partial" and image.PatientID in json.dumps(resource["subject"])


def test_the_rules_answer_as_taught():
    (mention,) = mentions("No effusion.")
    assert (mention.observation, mention.status, mention.start, mention.end) == tuple(mention) == (9, 2, 3, 11)
    assert contradictions("Heart size is normal. Mild cardiomegaly.") == 1
    assert contradictions("Left effusion. No right effusion.") == 0
    assert RuleLabeler()(["Left effusion."])[0, 9] == 1
