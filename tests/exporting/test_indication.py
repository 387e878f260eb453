"""A model that reads the indication and writes both sections, from its checkpoint to each way of running it."""

import copy
import json

import numpy as np
import pytest
from onnx import helper
from tiny import noise, refusal

import export
from rrg import Reporter
from rrg.core.vocabulary import parts
from rrg.reading.text import readable
from rrg.runtime.runner import open_session

PIXELS = noise(1).repeat(3, 1, 1, 1)


def by_report_graph(folder, ids):
    feeds = {"pixels": PIXELS.numpy(), "preference": np.full((3, 2), 0.5, "f"), "indication": ids.numpy()}
    tokens, scores = open_session(folder / "report.onnx", "cpu").run(["tokens", "score"], feeds)
    return [tuple(row[row != 0]) for row in tokens], scores


def test_pytorch_the_reporter_and_the_whole_graph_give_the_same_tokens(whole, indications):
    folder, model, _ = whole
    expected = [found for (found,) in model.generate(PIXELS, [(0.5, 0.5)], 3, indications)]
    tokens, scores = by_report_graph(folder, model.indication_ids(indications))
    assert tokens == [found.ids for found in expected]
    assert scores == pytest.approx([found.score for found in expected], abs=1e-3)
    reporter = Reporter(folder, device="cpu")
    for indication, found in zip(indications, expected, strict=True):
        draft = reporter(PIXELS[0, 0].numpy(), indication=indication)
        assert tuple(draft.tokens) == found.ids
        assert list(draft.sections.values()) == list(map(readable, parts(model.vocabulary.decode(found.ids))))
    assert json.loads((folder / "model.json").read_text())["format"] == 4
    assert "5 words of the ind" in (folder / "MODEL_CARD.md").read_text()


@pytest.mark.parametrize("precision", ["fp16", "int8"])
def test_the_indication_is_the_last_input_in_every_precision(whole, precisions, indications, precision):
    for graph in ("encoder.onnx", "report.onnx"):
        _, _, last = open_session(precisions[precision] / graph, "cpu").get_inputs()
        assert (last.name, last.type, last.shape[1:]) == ("indication", "tensor(int64)", [5])
    _, scores = by_report_graph(precisions[precision], whole[1].indication_ids(indications))
    assert len(set(scores)) == 3


@pytest.mark.parametrize("part", ["head", "encoder"])
def test_a_graph_that_misreads_the_indication_is_not_left(again, whole, tmp_path, monkeypatch, part):
    graphs = copy.deepcopy(whole[2])
    monkeypatch.setattr(export, "trace_parts", lambda _: graphs)
    for node in getattr(graphs, part).graph.node:
        node.input[:] = ["none" if name == "indication" else name for name in node.input]
    getattr(graphs, part).graph.node.insert(0, helper.make_node("Sub", ["indication", "indication"], ["none"]))
    assert "differ from PyTorch" in refusal(export, f"{again} --out {tmp_path}/new") and not (tmp_path / "new").exists()
