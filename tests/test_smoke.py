"""All five scripts from end to end, and the installed package."""

import json
import os
import re
import shutil
import site
import subprocess
import sys
import tomllib
import zipfile
from pathlib import Path

import pytest
from fake_dicom import make_dicom, phantom
from tiny import ROOT, python, succeed

import evaluate
import export
import train
from mpo import MPO
from rrg.data import synthetic

LAYERS = [
    "core",
    "imaging",
    "reading",
    "documents",
    "runtime",
    "data",
    "metrics",
    "training",
    "evaluation",
    "exporting",
]
SMALL = "--image-size 48 --width 48 --layers 1 --feed-forward 64 --max-length 40"


def logged(folder, stage, name):
    entries = map(json.loads, (folder / "runs/synthetic" / stage / "log.jsonl").read_text().splitlines())
    return [entry[name] for entry in entries if entry["split"] == "train"]


def test_the_loss_falls_and_rl_teaches_the_preference_its_meaning(tmp_path, monkeypatch):
    """Neither objective is clinical, so both have the same thresholds, and the preference has only PVF to act by."""
    monkeypatch.chdir(tmp_path)
    (tmp_path / "wishes.py").write_text("def brevity(texts, _):\n    return [1 - len(t.split()) / 60 for t in texts]\n")
    synthetic.generate(tmp_path / "data/synthetic", studies=230, size=48)
    succeed(train, f"--stage mle --dataset synthetic {SMALL} --steps 150 --lr 5e-3 --lr-decay 0.97")
    losses = logged(tmp_path, "mle", "loss")
    assert losses[-1] < losses[0] / 3
    succeed(train, "--stage rl --dataset synthetic --objectives bleu1,wishes:brevity --steps 60 --lr 3e-4")

    results = json.loads(succeed(evaluate, "--run runs/synthetic --grid 1 --metric wishes:brevity --json").stdout)
    fluent, brief = results["grid"]
    head = MPO.load("runs/synthetic/rl/best.safetensors").findings
    assert head.thresholds.diff().abs().max() == 0 == head.doubts.diff().abs().max()
    assert brief["wishes:brevity"] > fluent["wishes:brevity"] + 0.1 and fluent["bleu1"] > brief["bleu1"] + 0.1
    assert fluent["abnormal_f1"] > results["controls"]["shuffled_images"][0]["abnormal_f1"] + 0.05

    succeed(export, "--run runs/synthetic")
    assert f"{brief['bleu1']:.3f}" in (tmp_path / "model/MODEL_CARD.md").read_text()
    result = python(f"{ROOT}/infer.py data/synthetic/images/0000/0.png --pref 0.5,0.5", cwd=tmp_path)
    assert re.search(r"(?m)^[A-Z][a-z].*\.$", result.stdout) and "means nothing on a real image" in result.stdout


LIFTED = """
import sys, torch, mpo

config = mpo.Config(("<unk>", "clear"), backbone="resnet10", backbone_depth=1, width=16, layers=1, patch_grid=2)
model = mpo.MPO(config)
pixels, weights = torch.randint(256, (1, 1, 224, 224), dtype=torch.uint8), torch.tensor([[[1.0, 0.0]]])
optimizer, targets = torch.optim.Adam(model.parameters(), 0.02), torch.tensor([[2, 0]])
for _ in range(20):
    optimizer.zero_grad()
    logits = model(model.encode(model.features(pixels), weights), targets)
    torch.nn.functional.cross_entropy(logits[0], targets[0]).backward()
    optimizer.step()
model.save("model.safetensors")
((found,),) = mpo.MPO.load("model.safetensors").generate(pixels, [(1, 0)])
print(*model.vocabulary.decode(found.ids))
print(*(module.__file__ for name, module in sys.modules.items() if name.split(".")[0] == "rrg"), sep="\\n")
"""


def test_the_model_can_be_lifted_out(tmp_path):
    shutil.copytree(ROOT / "rrg/core", tmp_path / "rrg/core")
    shutil.copy(ROOT / "rrg/__init__.py", tmp_path / "rrg")
    shutil.copy(ROOT / "mpo.py", tmp_path)
    result = python(["-c", f"import torch; torch.manual_seed(0){LIFTED}"], cwd=tmp_path)
    assert result.returncode == 0, result.stderr
    report, *files = result.stdout.splitlines()
    assert report == "clear" and all(Path(file).is_relative_to(tmp_path) for file in files)
    source = "".join(Path(file).read_text() for file in files)
    assert source.count("\n") <= 550
    assert set(re.findall(r"(?m)^(?:from|import) (\w+)", source)) - sys.stdlib_module_names == {"numpy", "rrg"}


def test_each_folder_imports_only_from_those_above_it():
    for place, layer in enumerate(LAYERS):
        source = "".join(file.read_text() for file in (ROOT / "rrg" / layer).glob("*.py"))
        assert source and not set(re.findall(r"(?m)^ *from rrg\.(\w+)", source)) & set(LAYERS[place + 1 :]), layer


def run(*command, cwd=None):
    environment = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
    return subprocess.run(list(map(str, command)), cwd=cwd, env=environment, capture_output=True, text=True)


@pytest.mark.slow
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
    training = f"train --stage mle --dataset synthetic --data {drawings} --steps 1 --no-findings {SMALL}"
    assert mpo(training).stderr == "error: mpo train needs torch; install the extra mpo-rrg[train]\n"

    # The training extra is gigabytes, so it is borrowed from this environment.
    (packages,) = environment.glob("lib/*/site-packages")
    (packages / "borrowed.pth").write_text("\n".join(site.getsitepackages()))
    for arguments in (training, "evaluate --run runs/synthetic --grid 1"):
        result = mpo(arguments)
        assert result.returncode == 0, result.stderr
    # This is refused after all imports and the loading of the checkpoint, but before the slow tracing.
    assert "has no findings head" in mpo("export --run runs/synthetic --findings").stderr


@pytest.mark.slow
def test_the_lowest_versions_work_together(tmp_path, drawings):
    """PyTorch is gigabytes, so it is borrowed from this environment, as is whatever has no lowest version."""
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    extras = (project["optional-dependencies"][name] for name in ("cpu", "evaluate", "train", "orthanc"))
    wanted = [one for one in sum(extras, project["dependencies"]) if ">=" in one and not one.startswith("torch")]
    assert run(sys.executable, "-m", "venv", "--without-pip", tmp_path / "lowest").returncode == 0
    (packages,), interpreter = tmp_path.glob("lowest/lib/*/site-packages"), tmp_path / "lowest/bin/python"
    (packages / "borrowed.pth").write_text("\n".join(site.getsitepackages()))
    installed = run(
        sys.executable, "-m", "pip", "--python", interpreter, "install", *(x.replace(">=", "==") for x in wanted)
    )
    assert installed.returncode == 0, installed.stderr

    make_dicom(phantom()).save_as(tmp_path / "chest.dcm")
    for command in (
        f"train.py --stage mle --dataset synthetic --data {drawings} --steps 2 {SMALL}",
        "train.py --stage rl --dataset synthetic --steps 1",
        "evaluate.py --run runs/synthetic --grid 1",
        "export.py --run runs/synthetic",
        f"evaluate.py --model model --data {drawings} --tuned tuned",
        "infer.py chest.dcm --model tuned --format sr --out drafts",
    ):
        script, *arguments = command.split()
        result = run(interpreter, ROOT / script, *arguments, cwd=tmp_path)
        assert result.returncode == 0, result.stderr
    assert list(tmp_path.glob("drafts/*.dcm"))
    assert run(interpreter, "-m", "rrg", "bridge", "--help", cwd=ROOT).returncode == 0
