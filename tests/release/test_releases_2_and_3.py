"""What releases 2 and 3 wrote still opens, and what they taught still works. make_fixtures_N.py made the files."""

import json
import re
import shutil
from pathlib import Path

import numpy as np
import pydicom
import pytest
import torch
from pins import PREFERENCES, assert_accepts, assert_flags, assert_same_export, assert_same_weights, key_paths
from tiny import succeed

import evaluate
import export
import infer
import train
from mpo import MPO
from rrg import Reporter
from rrg.images import read_image
from rrg.notebook import CheckpointReporter

HERE = Path(__file__).parent
RELEASES = {number: json.loads((HERE / f"fixtures_{number}/expected.json").read_text()) for number in (2, 3)}
EXPORTS = [("findings", "default/rl"), ("whole", "whole/mle")]


def each(key):
    return [(number, name) for number, released in RELEASES.items() for name in released[key]]


@pytest.fixture(params=RELEASES)
def released(request, tmp_path, monkeypatch):
    """What a release printed, from within a copy of what it stored."""
    monkeypatch.chdir(shutil.copytree(HERE / f"fixtures_{request.param}", tmp_path / "release"))
    shutil.copytree(HERE / "fixtures/backbones", "backbones")
    shutil.unpack_archive(HERE / "fixtures/data.tar.xz")
    return RELEASES[request.param]


def assert_released_drafts(reporter, cases):
    for case in cases:
        drafts = reporter.sweep(case["images"], PREFERENCES, indication=case["indication"])
        assert [list(draft.tokens) for draft in drafts] == case["tokens"]
        assert [draft.score for draft in drafts] == pytest.approx(case["scores"], abs=0.01)


@pytest.mark.parametrize(("released", "name"), each("reports"), indirect=["released"])
def test_a_checkpoint_gives_the_same_tokens_also_when_saved_again(released, name):
    assert len({str(case["tokens"]) for case in released["reports"][name]}) > 1
    MPO.load(f"runs/{name}/best.safetensors").save("again.safetensors")
    model = MPO.load("again.safetensors")
    for case in released["reports"][name]:
        pixels = torch.from_numpy(np.array([[read_image(*case["images"], model.config.preprocessing).pixels]]))
        (found,) = model.generate(pixels, PREFERENCES, 3, case["indication"] and [case["indication"]])
        assert [list(one.ids) for one in found] == case["tokens"]
    assert_released_drafts(CheckpointReporter(f"runs/{name}", device="cpu"), released["reports"][name])


@pytest.mark.parametrize(("folder", "name"), EXPORTS)
def test_an_export_gives_the_same_tokens(released, folder, name):
    assert_released_drafts(Reporter(f"exports/{folder}", device="cpu"), released["reports"][name])


@pytest.mark.slow
@pytest.mark.parametrize(("folder", "name"), EXPORTS)
def test_a_new_export_has_the_same_graphs(released, folder, name):
    succeed(export, f"--run runs/{name} --out new --findings" + " --maps" * ("drafts" in released))
    assert_released_drafts(Reporter("new", device="cpu"), released["reports"][name])
    assert_same_export(Path("exports", folder), Path("new"))


@pytest.mark.parametrize(("command", "stage"), [("mle", "default/mle"), ("rl", "default/rl"), ("whole", "whole/mle")])
def test_a_finished_stage_is_left_alone_and_can_be_extended(released, command, stage):
    command, before = released["commands"][command], MPO.load(f"runs/{stage}/best.safetensors")
    assert "already finished" in succeed(train, command).stderr
    steps = int(command.partition("--steps ")[2].split()[0])
    assert f"after step {steps} of {steps + 2}" in succeed(train, f"{command} --steps {steps + 2}").stderr
    after = MPO.load(f"runs/{stage}/best.safetensors")
    assert after.config == before.config and after.origin["step"] >= before.origin["step"]
    assert json.loads(Path(f"runs/{stage}/log.jsonl").read_text().splitlines()[-1])["step"] == steps + 2


@pytest.mark.parametrize("stage", ["mle", "rl"])
def test_a_released_stage_starts_a_new_one(released, stage):
    succeed(train, f"--stage {stage} --dataset synthetic --steps 1 --lr 0 --run runs/new --init runs/default/mle")
    assert bool(MPO.load(f"runs/new/{stage}/best.safetensors").config.phrasebook) == (stage == "mle")
    assert_same_weights("runs/default/mle", f"runs/new/{stage}", "decoder.layers.")


@pytest.mark.parametrize(("released", "flags"), each("evaluate"), indirect=["released"])
def test_evaluate_prints_the_released_keys(released, flags):
    kept = {key for key in released["evaluate"][flags] if not re.match(r"(averaging|controls/mle)\b", key)}
    assert kept <= key_paths(json.loads(succeed(evaluate, f"{flags} --json").stdout))


@pytest.mark.parametrize(("released", "command"), each("infer"), indirect=["released"])
def test_infer_prints_the_released_json_and_writes_no_draft_again(released, command):
    drafts = {file: file.read_bytes() for file in Path("drafts").glob("*/*.*")}
    old, new = released["infer"][command], json.loads(succeed(infer, command).stdout)
    assert key_paths(old) <= key_paths(new) and new["report"] == old["report"]
    assert {file: file.read_bytes() for file in Path("drafts").glob("*/*.*")} == drafts


def test_another_preference_replaces_the_released_sr(released):
    (old,) = Path("drafts/sr").glob("*.dcm")
    succeed(infer, "frontal.dcm --model exports/findings --pref 1,0 --format sr --out drafts/sr")
    (new,) = set(Path("drafts/sr").glob("*.dcm")) - {old}
    predecessors = pydicom.dcmread(new).PredecessorDocumentsSequence[0]
    assert pydicom.dcmread(old).SOPInstanceUID in [element.value for element in predecessors.iterall()]


@pytest.mark.parametrize(("number", "script"), each("flags"))
def test_every_flag_and_choice_is_accepted(number, script):
    assert_flags(script, RELEASES[number]["flags"][script])


@pytest.mark.parametrize(("number", "name"), each("signatures"))
def test_a_taught_name_takes_its_arguments_in_their_order(number, name):
    assert_accepts(name, RELEASES[number]["signatures"][name])


@pytest.mark.parametrize("released", [3], indirect=True)
def test_an_export_with_maps_gives_the_same_regions(released):
    reporter = Reporter("exports/findings", device="cpu")
    for case, old in zip(released["reports"]["default/rl"], released["drafts"], strict=True):
        new = reporter(case["images"], (0, 1))
        assert (new.report, list(new.stated), new.regions) == (old["report"], old["stated"], old["regions"])
        assert new.findings == pytest.approx(old["findings"], abs=1e-4)


@pytest.mark.parametrize("released", [3], indirect=True)
@pytest.mark.parametrize("was_validated", [True, False])
def test_an_interrupted_stage_resumes_and_finishes(released, was_validated):
    stopped, best = released["interrupted"], Path("runs/interrupted/mle/best.safetensors")
    before = MPO.load(best).config
    if not was_validated:
        best.unlink()
    assert f"after step {stopped['step']} of 8" in succeed(train, stopped["command"]).stderr
    assert json.loads(best.with_name("stage.json").read_text())["finished"] and MPO.load(best).config == before
