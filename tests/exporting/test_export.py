import errno
import hashlib
import json
import shutil

import numpy as np
import onnx
import pytest
import torch
from tiny import call, noise, refusal, succeed, tiny_model

import export
from rrg import Reporter, files
from rrg.runtime.runner import Runner, open_session

WEIGHTS = np.array([[1, 0], [0.3, 0.7], [0, 1]], np.float32)


def assert_same_reports(model, folder, studies, weights=WEIGHTS, beam=3):
    pixels = noise(studies, model.config.views, model.config.preprocessing.size)
    expected = sum(model.generate(pixels, weights.tolist(), beam), [])
    found = sum(Runner(folder, "cpu").generate(pixels.numpy(), weights, beam, model.config.max_length), [])
    assert [(h.ids, h.finished) for h in found] == [(h.ids, h.finished) for h in expected]
    assert [h.score for h in found] == pytest.approx([h.score for h in expected], abs=1e-3)
    if beam == 3:
        feeds = {"pixels": pixels.numpy().repeat(len(weights), 0), "preference": np.tile(weights, (studies, 1))}
        tokens, scores = open_session(folder / "report.onnx", "cpu").run(None, feeds)
        assert [tuple(row[row != 0]) for row in tokens] == [h.ids for h in expected]
        assert scores == pytest.approx([h.score for h in expected], abs=1e-3)
    return expected


def folder_hashes(folder):
    return {path.name: hashlib.sha256(path.read_bytes()).hexdigest() for path in folder.iterdir()}


@pytest.mark.parametrize(("fusion", "views"), [("pvf", 1), ("concat", 2), ("add", 2), ("mul", 1), ("none", 1)])
def test_onnx_equals_pytorch_in_tokens(tmp_path, fusion, views):
    model = tiny_model(fusion=fusion, views=views, layers=1, modulation=False)
    model.save(tmp_path / "checkpoint")
    succeed(export, f"--run {tmp_path}/checkpoint --out {tmp_path}/model")
    assert_same_reports(model, tmp_path / "model", 1, WEIGHTS[:1])
    assert_same_reports(model, tmp_path / "model", 5)


@pytest.mark.parametrize("beam", [1, 3, 16])
def test_batch_beam_and_preferences_are_dynamic(exported, beam, monkeypatch):
    folder, model = exported
    monkeypatch.setattr("rrg.runtime.runner.MAX_ROWS", 32)
    reports = assert_same_reports(model, folder, 7, beam=beam)
    assert len({report.score for report in reports}) == len(reports)


def test_checksums_card_and_test_case(exported):
    folder, model = exported
    listed = dict(line.split()[::-1] for line in (folder / "SHA256SUMS").read_text().splitlines())
    assert listed == {name: digest for name, digest in folder_hashes(folder).items() if name != "SHA256SUMS"}
    assert "bleu1, f1" in (folder / "MODEL_CARD.md").read_text()
    expected = json.loads((folder / "test_expected.json").read_text())
    report = Reporter(folder, device="cpu")(folder / "test_input.png", expected["preference"])
    assert (list(report.tokens), report.report) == (expected["tokens"], expected["report"])
    metadata = open_session(folder / "report.onnx", "cpu").get_modelmeta().custom_metadata_map
    assert json.loads(metadata["vocabulary"]) == list(model.config.vocabulary)
    assert b"mpo.py" not in (folder / "report.onnx").read_bytes()


@pytest.fixture
def again(exported, tmp_path, monkeypatch):
    """Arguments that export over a copy of the good export. Its graphs are reused, as tracing is slow."""
    folder, _ = exported
    shutil.copytree(folder, tmp_path / "model")
    graphs = [onnx.load(folder / name) for name in ("encoder.onnx", "decoder.onnx")]
    monkeypatch.setattr(export, "trace_graphs", lambda model: graphs)
    return f"--run {folder.parent}/checkpoint.safetensors --out {tmp_path}/model"


def test_fp16_runs_on_the_cpu_with_half_precision_caches(again, tmp_path):
    succeed(export, f"{again} --precision fp16")
    types = {port.name: port.type for port in Runner(tmp_path / "model", "cpu").decoder.get_outputs()}
    assert (types["present_key_0"], types["log_probs"]) == ("tensor(float16)", "tensor(float)")


def test_int8_is_calibrated_and_compared_with_fp32(again, tmp_path, drawings, exported):
    result = succeed(export, f"{again} --precision int8 --data {drawings}")
    assert (
        "on 4 validation studies" in result.stderr and "BLEU-1, int8" in (tmp_path / "model/MODEL_CARD.md").read_text()
    )
    assert (tmp_path / "model/encoder.onnx").stat().st_size < (exported[0] / "encoder.onnx").stat().st_size / 3


def test_a_graph_that_differs_from_pytorch_is_not_left(again, exported, tmp_path):
    model = tiny_model(views=2)
    with torch.no_grad():
        model.fusion.expand.weight *= 1.5
    model.save(tmp_path / "other")
    assert "differ from PyTorch" in refusal(export, f"{again} --run {tmp_path}/other")
    assert folder_hashes(tmp_path / "model") == folder_hashes(exported[0])
    assert sorted(path.name for path in tmp_path.iterdir()) == ["model", "other"]


@pytest.mark.parametrize("writes", range(0, 8, 2))
def test_a_full_disk_keeps_the_last_export(again, exported, tmp_path, monkeypatch, writes):
    room = list(range(writes))

    def flush(path):
        if not room:
            raise OSError(errno.ENOSPC, "No space left on device")
        room.pop()

    monkeypatch.setattr(files, "flush", flush)
    assert "No space left" in refusal(export, f"{again} --beam 2")
    assert folder_hashes(tmp_path / "model") == folder_hashes(exported[0])


def test_a_synthetic_model_replaces_only_a_synthetic_one(again, tmp_path):
    model = tiny_model(views=2)
    model.origin["layout"] = "synthetic"
    model.save(tmp_path / "demo")
    assert "holds a real model" in refusal(export, f"{again} --run {tmp_path}/demo")
    for _ in range(2):
        assert call(export, f"--run {tmp_path}/demo --out {tmp_path}/fresh").exit_code == 0
    assert (
        "means nothing on a real image" in Reporter(tmp_path / "fresh")(tmp_path / "fresh/test_input.png").warnings[0]
    )


def test_a_folder_with_other_files_is_not_replaced(again, tmp_path):
    (tmp_path / "model/notes.txt").write_text("mine")
    assert "notes.txt" in refusal(export, again)
    assert "train.py --stage mle" in refusal(export, f"--run {tmp_path}/nothing")
