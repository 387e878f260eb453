import copy
import errno
import hashlib
import json
import re
import shutil

import numpy as np
import onnx
import pytest
import torch
from PIL import Image
from tiny import BOOK, ROOT, SIZES, call, noise, python, refusal, succeed, tiny_model

import export
import infer
import train
from rrg import Reporter, UserError
from rrg.core import files
from rrg.core.observations import OBSERVATIONS, POSSIBLE
from rrg.exporting.folder import retuned
from rrg.runtime.exported import read_description
from rrg.runtime.runner import Runner, open_session

WEIGHTS = np.array([[1, 0], [0.3, 0.7], [0, 1]], np.float32)


def feeds_of(session, pixels, preference):
    """With no indication."""
    blank = {port.name: np.zeros((len(pixels), port.shape[1]), np.int64) for port in session.get_inputs()[2:]}
    return {"pixels": pixels.numpy(), "preference": preference} | blank


def assert_same_reports(model, folder, studies, weights=WEIGHTS, beam=3):
    pixels, graphs = noise(studies, model.config.views, model.config.preprocessing.size), Runner(folder, "cpu")
    expected, graphs.rows = sum(model.generate(pixels, weights.tolist(), beam), []), 32
    readings = graphs.read(pixels.numpy(), weights, beam, model.longest)
    found = [hypothesis for reading in readings for hypothesis in reading.hypotheses]
    assert [(h.ids, h.finished) for h in found] == [(h.ids, h.finished) for h in expected]
    assert [h.score for h in found] == pytest.approx([h.score for h in expected], abs=1e-3)
    if beam == read_description(folder).beam:
        session = open_session(folder / "report.onnx", "cpu")
        feeds = feeds_of(session, pixels.repeat_interleave(len(weights), 0), np.tile(weights, (studies, 1)))
        tokens, scores = session.run(["tokens", "score"], feeds)
        assert [tuple(row[row != 0]) for row in tokens] == [h.ids for h in expected]
        assert scores == pytest.approx([h.score for h in expected], abs=1e-3)
    return expected


def folder_hashes(folder):
    return {path.name: hashlib.sha256(path.read_bytes()).hexdigest() for path in folder.iterdir()}


@pytest.mark.slow
@pytest.mark.parametrize(("fusion", "views"), [("concat", 2), ("add", 2), ("mul", 1), ("none", 1)])
def test_onnx_equals_pytorch_in_tokens(tmp_path, fusion, views):
    """The other tests' exports have PVF."""
    model = tiny_model(fusion=fusion, views=views, layers=1, backbone_depth=1)
    model.save(tmp_path / "checkpoint")
    succeed(export, f"--run {tmp_path}/checkpoint --out {tmp_path}/model")
    assert_same_reports(model, tmp_path / "model", 1, WEIGHTS[:1])
    assert_same_reports(model, tmp_path / "model", 5)


@pytest.mark.parametrize("beam", [1, 3, 16])
def test_batch_beam_and_preferences_are_dynamic(exported, beam):
    folder, model = exported
    reports = assert_same_reports(model, folder, 7, beam=beam)
    scores = [report.score for report in reports if report.score]  # 0 where the phrasebook leaves no choice
    assert len(set(scores)) == len(scores) > 14


def signature(path):
    def described(port):
        tensor = port.type.tensor_type
        shape = ",".join(str(size.dim_value or "?") for size in tensor.shape.dim)
        return f"{port.name} {onnx.TensorProto.DataType.Name(tensor.elem_type)} {shape}"

    graph = onnx.load(path).graph
    return list(map(described, graph.input)), list(map(described, graph.output))


def test_the_files_fields_and_ports_are_those_of_the_docs(exported):
    folder, model = exported
    assert sorted(path.name for path in folder.iterdir()) == [
        *["MODEL_CARD.md", "SHA256SUMS", "decoder.onnx", "encoder.onnx", "model.json", "phrasebook.txt"],
        *["preprocess.onnx", "report.onnx", "test_expected.json", "test_input.png", "test_pixels.bin"],
    ]
    description = json.loads((folder / "model.json").read_text())
    table = (ROOT / "docs/export.md").read_text().partition("| Field of")[2].partition("\n\n")[0]
    assert description.keys() == {*re.findall(r"`(\w+)`", "".join(re.findall(r"\n\|.*?\|", table)))}
    assert (description["format"], description["far"], description["sentences"]) == (4, 1.3, len(BOOK))
    assert description["preprocessing"].keys() == {"size", "resize", "resample", "mean", "std", "equalize"}
    training = "dataset stage recipe labeler backbone weights layout studies cleaning checkpoint_sha256 sections"
    assert description["training"].keys() >= {*training.split()}

    def layers(kind, shape):
        return [f"{kind}_{part}_{layer} FLOAT {shape}" for layer in (0, 1) for part in ("key", "value")]

    memory = ["condition FLOAT ?,2,1,16", *layers("cross", "?,2,8,8")]
    brief, state = f"brief FLOAT ?,{len(BOOK) + 1}", f"state FLOAT ?,{sum(model.phrasebook.sizes)}"
    seen = ["findings FLOAT ?,13", "unfamiliarity FLOAT ?", "maps FLOAT ?,13,2,2"]
    assert signature(folder / "encoder.onnx") == (
        ["pixels UINT8 ?,2,64,64", "preference FLOAT ?,?,2"],
        [*memory, brief, *seen, "calls INT64 ?,?,13"],
    )
    assert signature(folder / "decoder.onnx") == (
        ["tokens INT64 ?", "parents INT64 ?", *memory, *layers("past", "?,2,?,8"), brief, f"past_{state}"],
        ["log_probs FLOAT ?,16", "candidates INT64 ?,16", *layers("present", "?,2,?,8"), f"present_{state}"],
    )
    assert signature(folder / "report.onnx") == (
        ["pixels UINT8 ?,2,64,64", "preference FLOAT ?,2"],
        [f"tokens INT64 ?,{model.longest}", "score FLOAT ?", *seen, "calls INT64 ?,13"],
    )


def test_every_graph_is_valid_onnx(precisions):
    for folder in precisions.values():
        for graph in folder.glob("*.onnx"):
            onnx.checker.check_model(graph)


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


def assert_same_findings(model, folder, tolerance):
    """In both graphs they are float32, and are PyTorch's."""
    pixels = noise(5, model.config.views)
    with torch.no_grad():
        expected = model.see(model.features(pixels), torch.full((5, 1, 2), 0.5))
    for graph, shape in (("encoder.onnx", (5, 1, 2)), ("report.onnx", (5, 2))):
        session, names = open_session(folder / graph, "cpu"), ["findings", "unfamiliarity", "maps"]
        chances, unfamiliarity, maps = session.run(names, feeds_of(session, pixels, np.full(shape, 0.5, "f")))
        assert chances.dtype == unfamiliarity.dtype == maps.dtype == np.float32
        np.testing.assert_allclose(chances, expected["findings"], atol=tolerance)
        np.testing.assert_allclose(unfamiliarity, expected["unfamiliarity"], rtol=tolerance)
        np.testing.assert_allclose(maps, expected["maps"], atol=10 * tolerance)
    readings = Runner(folder, "cpu").read(pixels.numpy(), WEIGHTS, 3, 9)
    np.testing.assert_allclose([one.findings for one in readings], expected["findings"], atol=tolerance)
    np.testing.assert_allclose([one.unfamiliarity for one in readings], expected["unfamiliarity"], rtol=tolerance)


def test_findings_maps_and_the_guard_need_no_flag(exported, whole, again, tmp_path, monkeypatch):
    folder, model = exported
    monkeypatch.setattr(Runner, "rows", 6)
    assert_same_findings(model, folder, 1e-4)
    description = read_description(folder)
    assert (description.observations, description.unfamiliarity_limit) == (OBSERVATIONS[:13], 1)
    assert "no outline" in (folder / "MODEL_CARD.md").read_text()
    succeed(export, f"{again} --findings --maps")
    assert folder_hashes(tmp_path / "model") == folder_hashes(whole[0])


def test_a_flag_is_refused_for_a_checkpoint_that_lacks_its_part(tmp_path):
    tiny_model(findings=False, backbone_depth=1).save(tmp_path / "checkpoint")
    arguments = f"--run {tmp_path}/checkpoint --out {tmp_path}/model"
    assert "no findings head" in refusal(export, f"{arguments} --findings")
    assert "no phrasebook" in refusal(export, f"{arguments} --phrasebook {tmp_path}/checkpoint")
    assert "has no maps" in refusal(export, f"{arguments} --run {ROOT}/tests/release/fixtures_2/runs/default --maps")


@pytest.mark.slow
def test_the_papers_recipe_has_the_guard_alone_in_every_precision(drawings, tmp_path, monkeypatch):
    splits = json.loads((drawings / "annotation.json").read_text())
    del splits["synthetic"]  # or its model would refuse no image as foreign
    (shutil.copytree(drawings, tmp_path / "data") / "annotation.json").write_text(json.dumps(splits))
    flags = f"{SIZES} --backbone resnet10 --backbone-depth 1 --weights random --steps 2 --run {tmp_path}"
    succeed(train, f"--stage mle --recipe paper --dataset custom --data {tmp_path}/data/annotation.json {flags}")
    parts = export.trace_parts(export.MPO.load(tmp_path / "mle/best.safetensors"))
    monkeypatch.setattr(export, "trace_parts", lambda _: copy.deepcopy(parts))
    Image.fromarray(np.random.default_rng(0).integers(256, size=(32, 32), dtype=np.uint8)).save(tmp_path / "noise.png")
    for precision in ("fp32", "fp16", "int8"):
        succeed(export, f"--run {tmp_path} --out {tmp_path}/model --precision {precision} --allow-loss")
        assert [port.split()[0] for port in signature(tmp_path / "model/report.onnx")[1][2:]] == ["unfamiliarity"]
        assert "[foreign-image]" in refusal(infer, f"{tmp_path}/noise.png --model {tmp_path}/model")
        draft = Reporter(tmp_path / "model", device="cpu")(drawings / "images/0000/0.png")
        assert draft.findings is None and "unfamiliar-image" not in draft.warning_codes
    assert not (tmp_path / "model/phrasebook.txt").exists()
    assert "no outline" not in (tmp_path / "model/MODEL_CARD.md").read_text()


def test_the_exports_beam_is_the_width_of_every_search(again, whole, tmp_path):
    succeed(export, f"{again} --beam 5")
    folder, model, pixels = tmp_path / "model", whole[1], noise(6)
    wide = assert_same_reports(model, folder, 6, beam=5)
    assert read_description(folder).beam == 5
    results = Reporter(folder, device="cpu", allow=["low-contrast", "polarity"]).batch(
        list(pixels[:, 0].numpy()), WEIGHTS.tolist()
    )
    drafted = [report.tokens for result in results for report in result.reports]
    assert drafted == [one.ids for one in wide] != [one.ids for one in sum(model.generate(pixels, WEIGHTS, 3), [])]


def test_a_drafts_region_holds_the_peak_of_pytorchs_map(exported, monkeypatch):
    (folder, model), pixels = exported, noise(1, 2)
    monkeypatch.setattr("rrg.runtime.reporter.stated", lambda _: OBSERVATIONS[:13])
    monkeypatch.setattr("rrg.runtime.regions.facts", lambda _: [])  # so that no side confines a region
    regions = Reporter(folder, device="cpu")(list(pixels[0].numpy())).regions
    for name, scores in zip(OBSERVATIONS[:13], model.findings(model.features(pixels)).maps[0], strict=False):
        y, x = (np.array(divmod(scores.argmax().item(), len(scores))) + 0.5) / len(scores)
        left, top, right, bottom = regions[name]["box"]
        assert left < x < right and top < y < bottom
    assert len({tuple(region["box"]) for region in regions.values()}) > 1


@pytest.mark.parametrize("precision", ["fp32", "fp16", "int8"])
def test_a_ceiling_can_be_set_in_every_precision(precisions, whole, tmp_path, precision):
    source, out = precisions[precision], tmp_path / "tuned"
    before, model, pixels = folder_hashes(source), copy.deepcopy(whole[1]), noise(2)
    ceiling = [-50.0] * 13
    new = retuned(source, out, ceiling=ceiling, unfamiliarity_limit=1.5, notes=["On 40 studies."])
    assert folder_hashes(source) == before and new.id.startswith(f"{read_description(source).id}-tuned-")
    old, tuned = (open_session(folder / "report.onnx", "cpu") for folder in (source, out))
    feeds = feeds_of(old, pixels, WEIGHTS[:2])
    assert old.run(["calls"], feeds)[0].min() < POSSIBLE <= tuned.run(["calls"], feeds)[0].min()
    assert json.loads(tuned.get_modelmeta().custom_metadata_map["unfamiliarity_limit"]) == 1.5
    if precision == "fp32":
        model.findings.ceiling[:13] = -50
        assert_same_reports(model, out, 2)
    card = (out / "MODEL_CARD.md").read_text()
    assert "On 40 studies." in card and "fp32 against PyTorch" in card and card.count("| 0.000 |") == 13
    assert Reporter(out, device="cpu")(out / "test_input.png").model["id"] == new.id
    with pytest.raises(UserError, match="stays as it is"):
        retuned(source, source, ceiling=ceiling, unfamiliarity_limit=1, notes=[])


def test_on_cuda_no_graph_copies_between_host_and_device(precisions, exported):
    if not (script := ROOT.parent / "shared/tools/cuda_placement.py").exists() or not shutil.which("gcc"):
        pytest.skip("needs gcc and ../shared/tools/cuda_placement.py, which places a graph's nodes without a GPU")
    folders = exported[0], precisions["fp32"], precisions["fp16"]
    graphs = [f"{folder}/{name}.onnx" for folder in folders for name in ("decoder", "report")]
    assert json.loads(python([str(script), *graphs]).stdout) == dict.fromkeys(graphs, [])


def test_fp16_runs_on_the_cpu_with_half_precision_caches(precisions, whole):
    types = {port.name: port.type for port in Runner(precisions["fp16"], "cpu").decoder.get_outputs()}
    assert (
        types["present_key_0"] == "tensor(float16)" and types["log_probs"] == types["present_state"] == "tensor(float)"
    )
    assert_same_findings(whole[1], precisions["fp16"], 0.02)


def test_int8_is_calibrated_and_compared_with_fp32(exported, traced, tmp_path, drawings, monkeypatch):
    monkeypatch.setattr(export, "trace_parts", lambda _: copy.deepcopy(traced[1]))
    run = exported[0].parent / "checkpoint.safetensors"
    result = succeed(export, f"--run {run} --out {tmp_path}/model --precision int8 --data {drawings} --allow-loss")
    card = (tmp_path / "model/MODEL_CARD.md").read_text()
    assert "on 4 validation studies" in result.stderr and "BLEU-1, int8" in card and "familiar images, int8" in card
    assert (tmp_path / "model/encoder.onnx").stat().st_size < (exported[0] / "encoder.onnx").stat().st_size / 2.5
    assert float(card.partition("int8 moves most: ")[2].split()[0]) < 0.15  # a random head magnifies rounding


def test_an_int8_export_that_loses_is_not_left(again, whole, tmp_path, drawings, monkeypatch):
    def alarmist(parts, _):
        (bias,) = (tensor for tensor in parts.head.graph.initializer if tensor.name.endswith("findings.offset"))
        bias.raw_data = np.full(bias.dims, 100, np.float32).tobytes()
        return parts

    monkeypatch.setattr(export, "to_int8", alarmist)
    arguments = f"{again} --precision int8 --data {drawings}"
    line = refusal(export, arguments)
    assert "int8 loses" in line and "more than 0.02" in line and "--allow-loss" in line
    assert folder_hashes(tmp_path / "model") == folder_hashes(whole[0])
    assert "warning: on 4" in succeed(export, f"{arguments} --allow-loss").stderr
    assert "accepted by --allow-loss" in (tmp_path / "model/MODEL_CARD.md").read_text()


def test_finite_weights_that_overflow_are_refused(again, whole, tmp_path):
    model = copy.deepcopy(whole[1])
    model.decoder.norm.weight.data.fill_(3e38)
    model.save(tmp_path / "other")
    assert "checkpoint computes NaN or infinity" in refusal(export, f"{again} --run {tmp_path}/other")


def test_a_nan_is_within_no_tolerance(again, monkeypatch):
    monkeypatch.setattr("mpo.Familiarity.forward", lambda *_: torch.tensor([0, np.nan, 0]))
    assert "by nan" in refusal(export, again)


def test_a_graph_that_differs_from_pytorch_is_not_left(again, whole, tmp_path):
    model = copy.deepcopy(whole[1])
    with torch.no_grad():
        model.fusion.expand.weight *= 1.5
    model.save(tmp_path / "other")
    assert "differ from PyTorch" in refusal(export, f"{again} --run {tmp_path}/other")
    assert folder_hashes(tmp_path / "model") == folder_hashes(whole[0])
    assert sorted(path.name for path in tmp_path.iterdir()) == ["model", "other"]


@pytest.mark.parametrize("writes", [0, 6])
def test_a_full_disk_keeps_the_last_export(again, whole, tmp_path, monkeypatch, writes):
    room = list(range(writes))

    def flush(path):
        if not room:
            raise OSError(errno.ENOSPC, "No space left on device")
        room.pop()

    monkeypatch.setattr(files, "flush", flush)
    assert "No space left" in refusal(export, f"{again} --beam 2")
    assert folder_hashes(tmp_path / "model") == folder_hashes(whole[0])


def test_a_synthetic_model_replaces_only_a_synthetic_one(again, whole, tmp_path):
    model = copy.deepcopy(whole[1])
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
