"""Real pretrained weights from the hub. These tests skip where it cannot be reached."""

import numpy as np
import pytest
import torch
from fake_dicom import phantom
from PIL import Image
from test_export import assert_same_reports
from tiny import succeed

import export
import train
from mpo import MPO
from rrg import UserError
from rrg.images import read_image
from rrg.training.backbones import find_backbone
from rrg.weights import hub_file, read_state


def from_the_hub(repository):
    try:
        return hub_file(repository, "model.safetensors")
    except UserError as error:
        pytest.skip(str(error))


def test_a_resnet_loads_strictly_from_a_hub_id_or_a_file():
    from torchvision.models import resnet18, resnet34

    file = from_the_hub("timm/resnet18.a1_in1k")
    for name, weights in (("resnet18", "pretrained"), ("timm/resnet18.a1_in1k", "pretrained"), ("resnet18", str(file))):
        backbone, network = find_backbone(name, weights, 0), resnet18()
        del network.fc
        backbone.load_into(network)
        assert backbone.architecture == "resnet18" and torch.equal(
            network.conv1.weight, read_state(file)["conv1.weight"]
        )
    with pytest.raises(UserError, match="do not fit"):
        backbone.load_into(resnet34())


def test_dinov2_keeps_its_own_preprocessing_and_exports(drawings, tmp_path):
    from transformers import AutoImageProcessor, AutoModel

    from_the_hub(name := "facebook/dinov2-small")
    image = Image.fromarray(phantom()).resize((300, 380)).convert("L")
    theirs = AutoImageProcessor.from_pretrained(name)(image.convert("RGB"), return_tensors="np")["pixel_values"][0]
    ours = find_backbone(name, "random", 0).preprocessing
    grey = read_image(np.array(image), ours).pixels / 255
    assert np.abs((grey - np.reshape(ours.mean, (3, 1, 1))) / np.reshape(ours.std, (3, 1, 1)) - theirs).max() < 0.04

    flags = f"--backbone {name} --weights pretrained --image-size 56 --layers 1 --max-length 8 --freeze-backbone"
    succeed(train, f"--stage mle --dataset synthetic --data {drawings} --run {tmp_path} --steps 1 {flags}")
    model = MPO.load(tmp_path / "mle/best.safetensors")
    assert torch.equal(model.extractor.network.layernorm.weight, AutoModel.from_pretrained(name).layernorm.weight)
    succeed(export, f"--run {tmp_path} --out {tmp_path}/model")
    assert_same_reports(model, tmp_path / "model", 2)
