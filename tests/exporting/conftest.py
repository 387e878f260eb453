import copy

import pytest
import torch
from tiny import WORDS, succeed, tiny_model

import export
from rrg.text import END


@pytest.fixture(scope="session")
def talkative():
    """A random model that never ends a report early, and whose words need tidying."""
    model = tiny_model(views=2, vocabulary=(*WORDS, "pa", "unchanged"))
    model.decoder.out.bias.data[END] = -30
    return model


@pytest.fixture(scope="session")
def traced(talkative):
    """A stand-in for export.trace_graphs, which is slow, that always gives that model's graphs."""
    with torch.no_grad():
        graphs = export.trace_graphs(talkative)
    return lambda model: copy.deepcopy(graphs)


@pytest.fixture(scope="session")
def with_findings(talkative, traced, tmp_path_factory):
    """Its export with --findings, and the model."""
    folder = tmp_path_factory.mktemp("findings")
    talkative.save(folder / "checkpoint.safetensors")
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(export, "trace_graphs", traced)
        succeed(export, f"--run {folder}/checkpoint.safetensors --out {folder}/model --findings")
    return folder / "model", talkative
