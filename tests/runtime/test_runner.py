import json

import pytest

from rrg import UserError
from rrg.runtime import runner
from rrg.runtime.exported import read_description


def test_unknown_fields_of_the_description_are_ignored(exported, tmp_path):
    stored = json.loads((exported[0] / "model.json").read_text())
    stored["later"] = stored["preprocessing"]["later"] = {"a": [1]}
    (tmp_path / "model.json").write_text(json.dumps(stored))
    assert read_description(tmp_path) == read_description(exported[0])
    del stored["vocabulary"]
    (tmp_path / "model.json").write_text(json.dumps(stored))
    with pytest.raises(UserError, match="altered"):
        read_description(tmp_path)


def test_a_build_without_cuda_runs_on_the_cpu_without_a_warning(exported, monkeypatch, caplog):
    monkeypatch.setattr(runner.ort, "get_available_providers", lambda: [runner.CPU])
    assert runner.Runner(exported[0], "auto").device == "cpu" and not caplog.records
    with pytest.raises(UserError, match=r"mpo-rrg\[gpu\]"):
        runner.Runner(exported[0], "cuda")


def test_no_run_falls_back_though_onnxruntime_ignores_the_argument(exported, monkeypatch):
    session = runner.ort.InferenceSession
    monkeypatch.setattr(runner.ort, "InferenceSession", lambda *arguments, **_: session(*arguments))
    assert not runner.Runner(exported[0], "cpu").decoder._enable_fallback
