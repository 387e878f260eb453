"""Backbones of every kind, in tiny sizes. The tests with real weights skip where the hub cannot be reached."""

import argparse
import os
import shutil

import numpy as np
import pytest
import timm
import torch
import transformers
from fake_dicom import phantom
from PIL import Image
from timm.models._hub import save_for_hf
from tiny import SIZES, succeed

import export
import train
from mpo import MPO, build_backbone, current_names, lasting_names, run_backbone
from rrg import Reporter, UserError
from rrg.imaging.images import read_image
from rrg.training.backbones import find_backbone
from rrg.weights import hub_file, read_state

VIT = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 2, "num_attention_heads": 2}
TOWERS = {"vision_config": VIT | {"image_size": 32, "patch_size": 8}, "text_config": VIT | {"vocab_size": 8}}
TRANSFORMERS = {
    "vit": TOWERS["vision_config"],
    "dinov2_with_registers": TOWERS["vision_config"] | {"use_swiglu_ffn": True},
    "clip": TOWERS,
    "siglip": TOWERS,
    "swin": {"image_size": 32, "embed_dim": 8, "depths": [1, 1], "num_heads": [1, 2], "window_size": 2},
    "convnext": {"num_stages": 2, "hidden_sizes": [8, 16], "depths": [1, 1]},
}
TIMM = {
    "densenet121": {"growth_rate": 4, "block_config": [2, 2]},
    "test_efficientnet": {},
    "test_convnext": {},
    "swin_tiny_patch4_window7_224": {"img_size": 32, "embed_dim": 8, "depths": [1, 1], "num_heads": [1, 2]},
    "test_vit": {"img_size": 32, "patch_size": 8, "depth": 2},
}
KINDS = [*TRANSFORMERS, *TIMM]
USUAL = [pytest.param(kind, marks=() if kind == "vit" else pytest.mark.slow) for kind in KINDS]
EXPORTED = KINDS if os.environ.get("MPO_EXPORT_ALL") else ["clip", "densenet121"]  # each takes seconds


def unlike_new(model):
    """Also the tensors that start as constants, so that one which is not loaded shows."""
    with torch.no_grad():
        for parameter in model.parameters():
            parameter += 0.05 * torch.randn_like(parameter)
    return model.eval()


def saved_by_its_library(kind, folder):
    """A folder as the library writes it, and the library's own function from images to features."""
    torch.manual_seed(0)
    if kind in TIMM:
        model = unlike_new(timm.create_model(kind, **TIMM[kind]))
        save_for_hf(model, folder, model_args=TIMM[kind], safe_serialization=False)
        return model.forward_features
    model = unlike_new(
        transformers.AutoModel.from_config(transformers.AutoConfig.for_model(kind, **TRANSFORMERS[kind]))
    )
    model.save_pretrained(folder)
    transformers.ViTImageProcessor(size={"height": 32, "width": 32}).save_pretrained(folder)
    return lambda images: getattr(model, "vision_model", model)(pixel_values=images).last_hidden_state


def loaded(name, weights="pretrained", size=32, depth=0):
    backbone = find_backbone(str(name), str(weights), size)
    network, _ = build_backbone(backbone.backbone, backbone.preprocessing.size, depth)
    backbone.load_into(network)
    return network.eval()


def assert_exports(run, image):
    """export.py itself refuses graphs that differ from PyTorch."""
    succeed(export, f"--run {run} --out {run}/model")
    model = MPO.load(run / "mle/best.safetensors")
    ((expected,),) = model.generate(
        torch.tensor(read_image(image, model.config.preprocessing).pixels)[None, None], [(1, 0)]
    )
    assert Reporter(run / "model", device="cpu")(image, (1, 0)).score == pytest.approx(expected.score, abs=1e-3)


@pytest.mark.parametrize("kind", KINDS)
def test_a_backbone_gives_its_librarys_features_as_a_map(kind, tmp_path):
    theirs, images = saved_by_its_library(kind, tmp_path / kind), torch.randn(2, 3, 32, 32)
    ours, expected = run_backbone(loaded(tmp_path / kind), images), theirs(images)
    assert ours.ndim == 4 and ours.shape[2] == ours.shape[3]
    if expected.ndim == 3:
        assert ours.shape[2] == 4
        expected = expected[:, -16:].unflatten(1, (4, 4))
    if expected.shape != ours.shape:
        expected = expected.permute(0, 3, 1, 2)
    assert torch.allclose(ours, expected, atol=1e-5)


@pytest.mark.parametrize("kind", KINDS)
def test_a_backbone_is_cut_and_takes_another_image_size(kind, tmp_path):
    saved_by_its_library(kind, tmp_path / kind)
    whole, cut = (loaded(tmp_path / kind, size=64, depth=depth) for depth in (0, 1))
    is_flat = "vit" in kind or kind in ("dinov2_with_registers", "clip", "siglip")
    assert run_backbone(cut, torch.randn(2, 3, 64, 64)).shape[2:] == ((8, 8) if is_flat else (16, 16))
    assert len(cut.state_dict()) < len(whole.state_dict())
    pretrained = {tensor.sum().item() for tensor in whole.parameters()}
    assert all(tensor.sum().item() in pretrained for tensor in cut.parameters() if tensor.ndim > 1)
    with pytest.raises(UserError, match="too deep"):
        loaded(tmp_path / kind, depth=9)


@pytest.mark.parametrize("kind", TRANSFORMERS)
def test_tensors_are_stored_under_names_that_transformers_reads_back(kind, tmp_path):
    saved_by_its_library(kind, tmp_path / kind)
    network = loaded(tmp_path / kind)
    state = network.state_dict(prefix="extractor.network.") | {"decoder.weight": torch.ones(1)}
    stored = lasting_names(network, state)
    if kind == "vit":
        assert "extractor.network.encoder.layer.0.attention.attention.query.weight" in stored
    torch.testing.assert_close(current_names(network, stored), state)


@pytest.mark.parametrize("kind", USUAL)
def test_a_backbone_trains_and_opens_without_its_folder(kind, drawings, tmp_path):
    saved_by_its_library(kind, tmp_path / kind)
    flags = f"{SIZES} --image-size 64 --backbone {tmp_path / kind} --backbone-depth 0 --weights pretrained --steps 1"
    succeed(train, f"--stage mle --dataset synthetic --data {drawings} --run {tmp_path} {flags}")
    before = loaded(tmp_path / kind, size=64).parameters()
    shutil.rmtree(tmp_path / kind)
    after = MPO.load(tmp_path / "mle/best.safetensors").extractor.network.parameters()
    changes = [(new - old).abs().max() for old, new in zip(before, after, strict=True) if old.ndim == 4]
    assert 0 < max(changes) < 0.01
    if kind in EXPORTED:
        assert_exports(tmp_path, phantom())


@pytest.mark.parametrize(
    ("name", "size", "shape"), [("densenet121", 64, (1024, 2, 2)), ("timm/test_vit", 0, (64, 10, 10))]
)
def test_a_timm_model_is_found_by_name(name, size, shape):
    backbone = find_backbone(name, "random", size)
    side = backbone.preprocessing.size
    network, channels = build_backbone(backbone.backbone, side)
    assert run_backbone(network, torch.zeros(2, 3, side, side)).shape[1:] == shape and channels == shape[0]


@pytest.mark.parametrize(
    ("kind", "options"),
    [
        ("EfficientNet", {}),
        ("ViT", {"do_rescale": False}),
        ("ViT", {"rescale_factor": 1 / 127.5, "do_normalize": False}),
    ],
)
def test_pixels_get_the_scale_that_the_processor_gives_them(kind, options, tmp_path):
    saved_by_its_library("vit", tmp_path)
    processor = getattr(transformers, f"{kind}ImageProcessor")(size={"height": 32, "width": 32}, **options)
    processor.save_pretrained(tmp_path)
    ours = find_backbone(str(tmp_path), "random", 0).preprocessing
    theirs = processor(Image.new("RGB", (32, 32), (90, 90, 90)), return_tensors="np")["pixel_values"][0, :, 0, 0]
    assert (90 / 255 - np.array(ours.mean)) / ours.std == pytest.approx(theirs, rel=1e-3)


@pytest.mark.parametrize(
    ("name", "weights", "state", "scale"),
    [
        ("timm/resnet34.ra4_e3600_r224_in1k", "pretrained", {}, (0.5, 0.5)),
        ("resnet34", "timm/resnet34.ra4_e3600_r224_in1k", {}, (0.5, 0.5)),
        ("resnet34", "pretrained", {}, (0.485, 0.229)),
        ("densenet121", "xrv.pt", {"op_threshs": torch.ones(18)}, (0.5, 1 / 2048)),
    ],
)
def test_pixels_get_the_scale_of_the_weights(name, weights, state, scale, monkeypatch):
    monkeypatch.setattr("rrg.training.backbones.read_weights", lambda _: state)
    found = find_backbone(name, weights, 0).preprocessing
    assert (found.mean[0], found.std[0]) == scale


def test_openais_clip_keeps_its_own_activation():
    arguments = find_backbone("vit_base_patch32_clip_224.openai", "random", 32).backbone
    network, _ = build_backbone(arguments | {"depth": 1}, 32)
    assert type(network.blocks[0].mlp.act).__name__ == "QuickGELU"


def test_a_timm_model_without_weights_is_not_left_random():
    with pytest.raises(UserError, match="no pretrained weights"):
        find_backbone("seresnet18", "pretrained", 0)


@pytest.mark.parametrize("name", ["resnet19", "timm/densenet121.no_such_tag"])
def test_an_unknown_name_is_refused(name):
    with pytest.raises(UserError, match="unknown backbone"):
        find_backbone(name, "random", 0)


@pytest.fixture(scope="module")
def resnet10():
    return unlike_new(build_backbone("resnet10", 32)[0])


def prefixed(prefix, state):
    return {prefix + name: tensor for name, tensor in state.items()}


WRAPPERS = {
    "a head": lambda state: state | {"fc.weight": torch.ones(14, 512)},
    "DataParallel": lambda state: {"epoch": 3, "state_dict": prefixed("module.", state), "optimizer": {0: {}}},
    "with flags": lambda state: {"model": prefixed("_orig_mod.backbone.", state), "args": argparse.Namespace(lr=1)},
    "no counters": lambda state: {name: value for name, value in state.items() if "tracked" not in name},
    "MoCo": lambda state: prefixed("encoder_q.", state) | prefixed("encoder_k.", {k: v * 0 for k, v in state.items()}),
}


@pytest.mark.parametrize("wrapper", WRAPPERS)
def test_a_wrapped_state_dict_loads(wrapper, resnet10, tmp_path, caplog):
    torch.save(WRAPPERS[wrapper](resnet10.state_dict()), tmp_path / "weights.pth")
    torch.testing.assert_close(loaded("resnet10", tmp_path / "weights.pth").state_dict(), resnet10.state_dict())
    assert ("several networks (encoder_q., encoder_k.)" in caplog.text) == (wrapper == "MoCo")


def test_torchvisions_old_densenet_names_load(tmp_path):
    theirs, images = saved_by_its_library("densenet121", tmp_path / "net"), torch.randn(1, 3, 32, 32)
    state = read_state(tmp_path / "net/pytorch_model.bin")
    old = {name.replace(".conv1.", ".conv.1.").replace(".norm2.", ".norm.2."): value for name, value in state.items()}
    torch.save({"state_dict": prefixed("module.densenet121.", old)}, tmp_path / "model.pth.tar")
    assert torch.equal(run_backbone(loaded(tmp_path / "net", tmp_path / "model.pth.tar"), images), theirs(images))


def test_a_filter_for_one_channel_gives_what_it_gave_on_grey(resnet10, tmp_path):
    grey, weight = torch.randn(1, 1, 32, 32), torch.randn(64, 1, 7, 7)
    torch.save(resnet10.state_dict() | {"conv1.weight": weight}, tmp_path / "grey.pth")
    ours = loaded("resnet10", tmp_path / "grey.pth").conv1(grey.expand(-1, 3, -1, -1))
    assert torch.allclose(ours, torch.conv2d(grey, weight, stride=2, padding=3), atol=1e-4)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"layer4.0.bn2.bias": None}, "lack the tensor layer4.0.bn2.bias"),
        ({"conv1.weight": torch.ones(64, 3, 3, 3)}, r"conv1.weight has the shape \[64, 3, 3, 3\], not \[64, 3, 7, 7\]"),
        ({"layer1.1.conv1.weight": torch.ones(64, 64, 3, 3)}, "extra tensor layer1.1.conv1.weight"),
    ],
)
def test_weights_that_do_not_fit_name_the_tensor_even_for_a_cut_network(change, message, resnet10, tmp_path):
    torch.save(resnet10.state_dict() | change, tmp_path / "weights.pth")
    with pytest.raises(UserError, match=message):
        loaded("resnet10", tmp_path / "weights.pth", depth=2)


def from_the_hub(repository):
    try:
        return hub_file(repository, "model.safetensors")
    except UserError as error:
        pytest.skip(str(error))


def test_a_real_resnet_loads_from_a_hub_id_or_a_file():
    file = from_the_hub("timm/resnet18.a1_in1k")
    for name, weights in (("resnet18", "pretrained"), ("timm/resnet18.a1_in1k", "pretrained"), ("resnet18", file)):
        network = loaded(name, weights, depth=3)
        assert torch.equal(network.layer3[1].conv2.weight, read_state(file)["layer3.1.conv2.weight"])
    assert run_backbone(network, torch.zeros(1, 3, 224, 224)).shape == (1, 256, 14, 14)


@pytest.mark.slow
def test_dinov2_keeps_its_own_preprocessing_but_for_the_crop_and_exports(drawings, tmp_path):
    from transformers import AutoImageProcessor, AutoModel

    from_the_hub(name := "facebook/dinov2-small")
    image = Image.fromarray(phantom()).resize((300, 380)).convert("L")
    uncropped = {"do_center_crop": False, "size": {"height": 224, "width": 224}, "return_tensors": "np"}
    theirs = AutoImageProcessor.from_pretrained(name)(image.convert("RGB"), **uncropped)["pixel_values"][0]
    ours = find_backbone(name, "random", 0).preprocessing
    grey = read_image(np.array(image), ours).pixels / 255
    assert np.abs((grey - np.reshape(ours.mean, (3, 1, 1))) / np.reshape(ours.std, (3, 1, 1)) - theirs).max() < 0.04

    flags = f"--backbone {name} --weights pretrained --image-size 56 --layers 1 --max-length 8 --freeze-backbone"
    flags += " --backbone-depth 2"  # each block takes seconds to trace
    succeed(train, f"--stage mle --dataset synthetic --data {drawings} --run {tmp_path} --steps 1 {flags}")
    model = MPO.load(tmp_path / "mle/best.safetensors")
    assert torch.equal(model.extractor.network.layernorm.weight, AutoModel.from_pretrained(name).layernorm.weight)
    assert_exports(tmp_path, phantom())
