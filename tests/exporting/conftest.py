import copy
from dataclasses import replace

import pytest
from onnx import numpy_helper
from tiny import WORDS, noise, succeed, tiny_model

import export
from mpo import MPO
from rrg.core.vocabulary import END, SEPARATOR, parts
from rrg.exporting.tracing import trace_parts

INDICATIONS = ["Large heart?", "", "No effusion, XXXX; cough. LUNGS: clear, clear, clear, clear."]


def exported_with(model, graphs, folder, flags="--findings"):
    model.save(folder / "checkpoint.safetensors")
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(export, "trace_parts", lambda _: copy.deepcopy(graphs))
        succeed(export, f"--run {folder}/checkpoint.safetensors --out {folder}/model {flags}")
    return folder / "model", model, graphs


@pytest.fixture(scope="session")
def talkative(traced):
    """The traced model and its parts, changed so that it never ends a report early, and its words need tidying."""
    base, graphs = copy.deepcopy(traced)
    words = tuple({"clear": "pa", "lungs": "unchanged"}.get(word, word) for word in WORDS)
    model = MPO(replace(base.config, vocabulary=words), base.origin).eval()
    model.load_state_dict(base.state_dict())
    model.decoder.out.bias.data[END] = -30
    (bias,) = (tensor for tensor in graphs.decoder.graph.initializer if tensor.name == "model.decoder.out.bias")
    bias.CopyFrom(numpy_helper.from_array(model.decoder.out.bias.data.numpy(), bias.name))
    return model, graphs


@pytest.fixture(scope="session")
def with_findings(talkative, tmp_path_factory):
    """Its export with --findings, and the model."""
    return exported_with(*talkative, tmp_path_factory.mktemp("findings"))[:2]


@pytest.fixture(scope="session")
def with_maps(talkative, tmp_path_factory):
    return exported_with(*talkative, tmp_path_factory.mktemp("maps"), "--findings --maps")[:2]


@pytest.fixture(scope="session")
def whole(tmp_path_factory):
    """The export, model and parts of the first random model that writes both sections and heeds its indication."""
    for seed in range(200):
        model = tiny_model(seed, vocabulary=(*WORDS, SEPARATOR), indication=5, layers=1, backbone_depth=1)
        model.decoder.out.bias.data[END] = -30
        found = model.generate(noise(1).expand(3, -1, -1, -1), [(0.5, 0.5)], 3, INDICATIONS)
        reports = [parts(model.vocabulary.decode(one.ids)) for (one,) in found]
        if all(reports[2]) and reports[1][0] and reports[2] != reports[1]:
            break
    else:
        pytest.fail("no random model writes both sections")
    model.origin["settings"]["sections"] = "both"
    return exported_with(model, trace_parts(model), tmp_path_factory.mktemp("whole"))


@pytest.fixture(scope="session")
def indications():
    """A short one, none, and an overlong one. On noise(1), the last two give `whole` different reports."""
    return INDICATIONS
