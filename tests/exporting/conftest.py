import copy
import shutil

import pytest
import torch
from tiny import noise, succeed, tiny_model

import export
from rrg.core.phrasebook import FINDINGS
from rrg.exporting.tracing import trace_parts


def exported_with(model, graphs, folder, flags=""):
    model.save(folder / "checkpoint.safetensors")
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(export, "trace_parts", lambda _: copy.deepcopy(graphs))
        succeed(export, f"--run {folder}/checkpoint.safetensors --out {folder}/model {flags}")
    return folder / "model", model, graphs


@pytest.fixture(scope="session")
def whole(tmp_path_factory):
    """The export, model and parts of a random model that writes both sections and reads the indication."""
    model = tiny_model(parts=True, indication=5, layers=1, backbone_depth=2, patch_grid=4, max_length=60)
    model.origin["settings"]["sections"] = "both"
    head = model.findings
    with torch.no_grad():  # so that each kind of call comes, and depends on the image
        head.slope.fill_(0.6)
        head.offset.copy_(torch.randn(len(head.offset)) * 1.5 - 2)[FINDINGS.index("Pneumothorax")] = -2
        head.offset -= head.slope * head(model.features(noise(9))).verdicts.mean((0, 2))
    return exported_with(model, trace_parts(model), tmp_path_factory.mktemp("whole"))


@pytest.fixture(scope="session")
def precisions(whole, drawings, tmp_path_factory):
    """That model's exports, of which the rounded ones search at other widths."""
    flags = {"fp16": "--beam 1", "int8": f"--beam 5 --data {drawings} --allow-loss"}
    return {"fp32": whole[0]} | {
        name: exported_with(*whole[1:], tmp_path_factory.mktemp(name), f"--precision {name} {more}")[0]
        for name, more in flags.items()
    }


@pytest.fixture
def again(whole, tmp_path, monkeypatch):
    """Arguments that export it over a copy of its export, without tracing."""
    shutil.copytree(whole[0], tmp_path / "model")
    monkeypatch.setattr(export, "trace_parts", lambda _: copy.deepcopy(whole[2]))
    return f"--run {whole[0].parent}/checkpoint.safetensors --out {tmp_path}/model"


@pytest.fixture(scope="session")
def indications():
    """A short one, none, and an overlong one."""
    return ["Large heart?", "", "No effusion, XXXX; cough. LUNGS: clear, clear, clear, clear."]
