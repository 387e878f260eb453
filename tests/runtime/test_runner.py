import json
from types import SimpleNamespace

import numpy as np
import onnx
import pytest
from checkout import ROOT
from fake_dicom import phantom

from rrg import Reporter, UserError
from rrg.imaging.views import read_views
from rrg.runtime import runner
from rrg.runtime.exported import read_description

MODEL = ROOT / "tests/release/fixtures/exports/paper"


def test_unknown_fields_of_the_description_are_ignored(tmp_path):
    stored = json.loads((MODEL / "model.json").read_text())
    stored["later"] = stored["preprocessing"]["later"] = {"a": [1]}
    (tmp_path / "model.json").write_text(json.dumps(stored))
    assert read_description(tmp_path) == read_description(MODEL)
    del stored["vocabulary"]
    (tmp_path / "model.json").write_text(json.dumps(stored))
    with pytest.raises(UserError, match="altered"):
        read_description(tmp_path)


def test_a_build_without_cuda_runs_on_the_cpu_without_a_warning(monkeypatch, caplog):
    monkeypatch.setattr(runner.ort, "get_available_providers", lambda: [runner.CPU])
    assert runner.Runner(MODEL, "auto").device == "cpu" and not caplog.records
    with pytest.raises(UserError, match=r"mpo-rrg\[gpu\]"):
        runner.Runner(MODEL, "cuda")


def test_cuda_that_opens_but_fails_at_first_use_is_left_for_the_cpu_only_under_auto(monkeypatch, caplog):
    open_session = runner.open_session

    def without_cudnn(*_):
        raise RuntimeError("cuDNN is unavailable\nand a stack trace")

    def opened(path, device, *rest, **more):
        session = open_session(path, "cpu", *rest, **more)
        if device == "cuda":  # the encoder's outputs are bound before anything runs
            session.io_binding = lambda: SimpleNamespace(bind_cpu_input=lambda *_: None, bind_output=lambda *_: None)
            session.run_with_iobinding = without_cudnn
        return session

    monkeypatch.setattr(runner.ort, "get_available_providers", lambda: [runner.CUDA, runner.CPU])
    monkeypatch.setattr(runner, "_load_cuda", lambda: None)
    monkeypatch.setattr(runner, "open_session", opened)
    reporter, image = Reporter(MODEL), MODEL / "test_input.png"
    assert caplog.messages == ["running on the CPU: it fails at first use (cuDNN is unavailable)"]
    assert reporter.device == "cpu" and reporter(image) == Reporter(MODEL, device="cpu")(image)
    with pytest.raises(UserError, match=r"CUDA was asked for, but it fails at first use \(cuDNN is unavailable\);"):
        Reporter(MODEL, device="cuda")


def test_no_run_falls_back_though_onnxruntime_ignores_the_argument(monkeypatch):
    session = runner.ort.InferenceSession
    monkeypatch.setattr(runner.ort, "InferenceSession", lambda *arguments, **_: session(*arguments))
    assert not runner.Runner(MODEL, "cpu").decoder._enable_fallback


def test_on_cuda_no_image_is_dropped_and_the_reports_are_the_same(drawings, monkeypatch):
    graphs, stepper, dropped = runner.Runner(MODEL, "cpu"), runner.Stepper, []
    studies = [sorted(folder.iterdir()) for folder in sorted((drawings / "images").iterdir())[:8]]
    pixels = np.stack([read_views(study, 2, read_description(MODEL).preprocessing).pixels for study in studies])
    keep = stepper.keep
    monkeypatch.setattr(stepper, "keep", lambda self, images: dropped.append(images) or keep(self, images))
    expected, on_cpu = graphs.read(pixels, np.eye(2), 3, 36), len(dropped)
    as_cuda = SimpleNamespace(device="cuda", rows=graphs.rows, begin=graphs.begin)
    found = runner.Runner.read(as_cuda, pixels, np.eye(2), 3, 36)
    assert len(dropped) == on_cpu > 0
    assert [one.hypotheses[0].ids for one in found] == [one.hypotheses[0].ids for one in expected]


@pytest.mark.parametrize("value", [np.nan, 3e38])
@pytest.mark.parametrize("weight", ["model.decoder.norm.weight", "model.encoder.norm.weight"])
def test_an_export_that_computes_no_number_is_refused(tmp_path, weight, value):
    """Release 1 exported such weights."""
    for name in ("encoder.onnx", "decoder.onnx"):
        graph = onnx.load(MODEL / name)
        for tensor in graph.graph.initializer:
            if tensor.name == weight:
                spoilt = value * (-1.0) ** np.arange(tensor.dims[0])
                tensor.CopyFrom(onnx.numpy_helper.from_array(spoilt.astype(np.float32), weight))
        onnx.save(graph, tmp_path / name)
    with pytest.raises(UserError, match="NaN or infinity"):
        runner.Runner(tmp_path, "cpu").read(np.stack([[phantom(32, 32)] * 2] * 2), np.eye(2), 3, 9)
