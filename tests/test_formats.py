"""Today's stored formats. Once they are released, a change that fails here needs a new version and a migration."""

import json
from dataclasses import replace

import onnx
import torch
from safetensors import safe_open
from tiny import SIZES, succeed

import train
from mpo import MPO
from rrg.checkpoints import FORMAT_1_CONFIG

CONFIG = """vocabulary objectives cleaning max_length preprocessing views backbone width layers heads feed_forward
dropout patch_dropout fusion alpha modulation findings threshold modulation_gain prompt_sharpness prompt_gain
fusion_gain backbone_depth patch_grid prefix_tokens head_grid familiarity indication"""
SETTINGS = """stage dataset recipe data sections text min_count max_length views backbone weights image_size width
layers heads feed_forward dropout patch_dropout fusion alpha modulation findings threshold freeze_backbone augment
epochs steps batch_size accumulate lr backbone_lr lr_decay warmup seed select objectives labeler interval samples
baseline anchor flaw_penalty brevity finding_bonus id_column image_column report_column image_root labels
backbone_depth patch_grid validate_every kl balance rehearsal indication"""
ORIGIN = "settings weights layout studies step score validation familiarity"
PREPROCESSING = {"size", "resize", "resample", "mean", "std", "equalize"}
MODULES = """encoder.embed.0 encoder.norm decoder.norm decoder.out fusion.expand fusion.attention.@ findings.head
findings.embed encoder.layers.0.norm encoder.layers.0.attention.@ encoder.layers.0.feed_forward.#
decoder.layers.0.self_norm decoder.layers.0.self_attention.@ decoder.layers.0.cross_norm
decoder.layers.0.cross_attention.@ decoder.layers.0.feed_forward.#"""


def header(path):
    with safe_open(path, "pt") as file:
        return json.loads(file.metadata()["mpo"]), set(file.offset_keys())


def test_the_run_folder_and_its_checkpoints(drawings, tmp_path):
    common = f"--dataset synthetic --data {drawings} --run {tmp_path} --steps 1"
    succeed(train, f"--stage mle {common} {SIZES}")
    succeed(train, f"--stage rl {common}")
    assert {path.name for path in (tmp_path / "mle").iterdir()} == {
        "stage.json",
        "best.safetensors",
        "state.safetensors",
        "split.json",
        "log.jsonl",
        "tensorboard",
    }
    assert {path.stem for path in (tmp_path / "rl").glob("*.safetensors")} - {"earlier_best"} == {
        "best",
        "initial",
        "state",
    }
    record = json.loads((tmp_path / "mle/stage.json").read_text())
    assert (record["format"], record["finished"], set(record["settings"])) == (
        2,
        True,
        {*SETTINGS.split(), "processes"},
    )

    description, names = header(tmp_path / "rl/best.safetensors")
    assert description.keys() == {"format", "config", "origin"} and description["format"] == 2
    assert description["config"].keys() == set(CONFIG.split())
    assert description["config"]["preprocessing"].keys() == PREPROCESSING
    assert description["origin"].keys() == set(ORIGIN.split())
    expected = {"decoder.embed.weight", "modulation.weight", "findings.slope", "findings.offset", "findings.thresholds"}
    expected |= {"familiarity.centre", "familiarity.whitening"}
    for module in MODULES.split():
        parts = {"@": ["query", "key", "value", "out"], "#": ["0", "1", "4"]}.get(module[-1], [module[-1]])
        expected |= {f"{module[:-1]}{part}.{kind}" for part in parts for kind in ("weight", "bias")}
    assert {name for name in names if not name.startswith("extractor.network.")} == expected
    assert "extractor.network.layer4.0.downsample.1.running_var" in names

    state, entries = header(tmp_path / "rl/state.safetensors")
    assert state.keys() == {"format", "step", "data"} and state["format"] == 2
    assert {entry.split("/")[0] for entry in entries} == {"model", "step", "exp_avg", "exp_avg_sq"}


def test_the_same_weights_keep_their_meaning(exported):
    """Constants and the order of operations belong to the format too. These weights depend on their names alone."""
    model = MPO(replace(exported[1].config, **FORMAT_1_CONFIG)).eval()
    for name, parameter in model.named_parameters():
        parameter.data = (torch.arange(parameter.numel()) * (1 + sum(name.encode()) % 7)).cos().view_as(parameter) / 2
    features = torch.arange(3 * 512.0).sin().view(1, 3, 512)
    logits = model(model.encode(features, torch.tensor([[[0.45, 0.55]]])), torch.tensor([[4, 2, 0]]))
    torch.testing.assert_close(logits[0, -1, :4], torch.tensor([2.3794, -0.6296, -1.3696, 0.0874]), atol=2e-3, rtol=0)


def signature(path):
    def described(port):
        tensor = port.type.tensor_type
        shape = ",".join(str(size.dim_value or "?") for size in tensor.shape.dim)
        return f"{port.name} {onnx.TensorProto.DataType.Name(tensor.elem_type)} {shape}"

    graph = onnx.load(path).graph
    return list(map(described, graph.input)), list(map(described, graph.output))


def test_the_exported_model(exported):
    folder, _ = exported
    assert sorted(path.name for path in folder.iterdir()) == [
        *["MODEL_CARD.md", "SHA256SUMS", "decoder.onnx", "encoder.onnx", "model.json", "preprocess.onnx"],
        *["report.onnx", "test_expected.json", "test_input.png", "test_pixels.bin"],
    ]
    description = json.loads((folder / "model.json").read_text())
    fields = "format id precision objectives views preprocessing max_length beam synthetic training vocabulary"
    fields += " observations unfamiliarity_limit spelling prior_study indication"
    assert list(description) == fields.split() and description["format"] == 1
    assert description["preprocessing"].keys() == PREPROCESSING
    training = "dataset stage recipe labeler backbone weights layout studies cleaning checkpoint_sha256 sections"
    assert list(description["training"]) == training.split()

    def layers(kind, shape):
        return [f"{kind}_{part}_{layer} FLOAT {shape}" for layer in (0, 1) for part in ("key", "value")]

    memory = ["condition FLOAT ?,2,3,16", *layers("cross", "?,2,8,8")]
    assert signature(folder / "encoder.onnx") == (["pixels UINT8 ?,2,64,64", "preference FLOAT ?,?,2"], memory)
    assert signature(folder / "decoder.onnx") == (
        ["tokens INT64 ?", "parents INT64 ?", *memory, *layers("past", "?,2,?,8")],
        ["log_probs FLOAT ?,13", "candidates INT64 ?,13", *layers("present", "?,2,?,8")],
    )
    assert signature(folder / "report.onnx") == (
        ["pixels UINT8 ?,2,64,64", "preference FLOAT ?,2"],
        ["tokens INT64 ?,9", "score FLOAT ?"],
    )
