"""All five scripts from end to end, and the installed package."""

import json
import os
import re
import shutil
import site
import subprocess
import sys
import zipfile

import pytest
from tiny import ROOT, python

from rrg.data import synthetic

SMALL = "--image-size 48 --width 48 --layers 1 --feed-forward 64 --max-length 40"


def script(folder, name, arguments):
    result = python([str(ROOT / name), *arguments.split()], cwd=folder)
    assert result.returncode == 0, result.stderr
    return result


def logged(folder, stage, name):
    entries = map(json.loads, (folder / "runs/synthetic" / stage / "log.jsonl").read_text().splitlines())
    return [entry[name] for entry in entries if entry["split"] == "train"]


def test_the_loss_falls_the_reward_rises_and_the_preference_steers(tmp_path):
    synthetic.generate(tmp_path / "data/synthetic", studies=230, size=48)
    script(tmp_path, "train.py", f"--stage mle --dataset synthetic {SMALL} --steps 150 --lr 5e-3 --lr-decay 0.97")
    losses = logged(tmp_path, "mle", "loss")
    assert losses[-1] < losses[0] / 3
    script(tmp_path, "train.py", "--stage rl --dataset synthetic --steps 80")
    rewards = logged(tmp_path, "rl", "reward")
    assert sum(rewards[-3:]) > sum(rewards[1:4])

    results = json.loads(script(tmp_path, "evaluate.py", "--run runs/synthetic --grid 0.5 --json").stdout)
    fluent, _, clinical = results["grid"]
    assert clinical["abnormal_f1"] > fluent["abnormal_f1"]
    assert clinical["abnormal_f1"] > results["controls"]["shuffled_images"][-1]["abnormal_f1"] + 0.05

    script(tmp_path, "export.py", "--run runs/synthetic")
    assert f"{clinical['bleu1']:.3f}" in (tmp_path / "model/MODEL_CARD.md").read_text()
    result = script(tmp_path, "infer.py", "data/synthetic/images --pref 1,0 --pref 0,1")
    reports = [json.loads(line)["report"] for line in result.stdout.splitlines()]
    assert reports[::2] != reports[1::2] and "means nothing on a real image" in result.stderr
    (image, *_) = (tmp_path / "data/synthetic/images").rglob("*.png")
    assert re.fullmatch(r"[A-Z].*\.\n", script(tmp_path, "infer.py", f"{image} --pref 0.5,0.5").stdout)


@pytest.mark.parametrize("name", ["train", "evaluate", "export", "infer"])
def test_help_and_wrong_flags_need_no_heavy_import(name):
    for argument, status in (("--help", 0), ("--wrong", 2)):
        result = python(["-X", "importtime", f"{name}.py", argument])
        assert result.returncode == status and not re.search(r"\| +(torch|onnxruntime)$", result.stderr, re.MULTILINE)


def run(*command, cwd=None):
    environment = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
    return subprocess.run(list(map(str, command)), cwd=cwd, env=environment, capture_output=True, text=True)


def test_a_fresh_install_from_git_infers_without_torch_and_trains_with_it(tmp_path, exported, drawings):
    source, environment = tmp_path / "source", tmp_path / "environment"
    shutil.copytree(ROOT / "rrg", source / "rrg", ignore=shutil.ignore_patterns("__pycache__"))
    for file in [*ROOT.glob("*.py"), ROOT / "pyproject.toml", ROOT / "README.md"]:
        shutil.copy(file, source)
    for step in ("init", "add .", "-c user.name=test -c user.email=test@example.org commit -m source"):
        assert run("git", *step.split(), cwd=source).returncode == 0
    built = run(sys.executable, "-m", "pip", "wheel", "--no-deps", f"git+file://{source}", cwd=tmp_path)
    assert built.returncode == 0, built.stderr
    (wheel,) = tmp_path.glob("*.whl")
    assert {name.split("/")[0] for name in zipfile.ZipFile(wheel).namelist() if "dist-info" not in name} == {
        "mpo.py",
        "rrg",
    }

    assert run(sys.executable, "-m", "venv", "--without-pip", environment).returncode == 0
    pip = [sys.executable, "-m", "pip", "--python", environment / "bin/python"]
    installed = run(*pip, "install", "--no-compile", f"mpo-rrg[cpu] @ file://{wheel}")
    assert installed.returncode == 0, installed.stderr

    def mpo(arguments):
        return run(environment / "bin/mpo", *arguments.split(), cwd=tmp_path)

    reported = mpo(f"infer {exported[0]}/test_input.png --model {exported[0]} --pref 0.5,0.5 --format json")
    assert reported.returncode == 0, reported.stderr
    assert json.loads(reported.stdout)["score"] < 0
    train = f"train --stage mle --dataset synthetic --data {drawings} --steps 1 --no-findings {SMALL}"
    assert mpo(train).stderr == "error: mpo train needs torch; install the extra mpo-rrg[train]\n"

    # The training extra is gigabytes, so it is borrowed from this environment.
    (packages,) = environment.glob("lib/*/site-packages")
    (packages / "borrowed.pth").write_text("\n".join(site.getsitepackages()))
    for arguments in (train, "evaluate --run runs/synthetic --grid 1"):
        result = mpo(arguments)
        assert result.returncode == 0, result.stderr
    # This is refused after all imports and the loading of the checkpoint, but before the slow tracing.
    assert "has no findings head" in mpo("export --run runs/synthetic --findings").stderr
