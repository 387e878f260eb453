"""From `--backbone` and `--weights` to an architecture, its preprocessing and its pretrained weights."""

import json
import re
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from torch import Tensor, nn

from rrg.errors import UserError, first_line
from rrg.images import Preprocessing
from rrg.weights import hub_file, read_state

# resnet101.tv_in1k holds torchvision's IMAGENET1K_V1 weights, which the paper's line of work starts from.
RESNETS = {
    "resnet10": "",
    "resnet18": "timm/resnet18.a1_in1k",
    "resnet34": "timm/resnet34.a1_in1k",
    "resnet50": "timm/resnet50.a1_in1k",
    "resnet101": "timm/resnet101.tv_in1k",
    "resnet152": "timm/resnet152.tv_in1k",
}


@dataclass(frozen=True)
class Backbone:
    architecture: str | dict[str, Any]  # as mpo.Config takes it
    preprocessing: Preprocessing
    state: dict[str, Tensor] | None  # None for random weights
    source: str

    def load_into(self, network: nn.Module) -> None:
        if self.state is None:
            return
        try:
            network.load_state_dict(self.state)
        except RuntimeError as error:
            raise UserError(f"the weights {self.source} do not fit this backbone; match --backbone to them") from error


def find_backbone(name: str, weights: str, image_size: int) -> Backbone:
    if timm := re.fullmatch(r"timm/(resnet\d+)\.\w+", name):
        name, weights = timm[1], name if weights == "pretrained" else weights
    backbone = _resnet(name, weights) if name in RESNETS else _transformers(name, weights)
    if not image_size:
        return backbone
    if image_size < 32:
        raise UserError(f"--image-size {image_size} is too small; give at least 32")
    own = backbone.preprocessing
    resize = own.resize and round(own.resize * image_size / own.size)
    return replace(backbone, preprocessing=replace(own, size=image_size, resize=resize))


def _resnet(name: str, weights: str) -> Backbone:
    if weights == "random":
        return Backbone(name, Preprocessing(), None, "random")
    source = RESNETS[name] if weights == "pretrained" else weights
    if not source:
        raise UserError(f"{name} has no pretrained weights; pass --weights random or --weights FILE")
    is_file = Path(source).exists() or source.endswith((".pth", ".pt", ".bin", ".safetensors"))
    try:
        state = read_state(Path(source) if is_file else hub_file(source, "model.safetensors"))
    except UserError as error:
        raise UserError(f"{error}; pass --weights FILE or a hub id, or --weights random to go without") from error
    state = {key: value for key, value in state.items() if not key.startswith("fc.")}
    return Backbone(name, Preprocessing(), state, Path(source).name if is_file else source)


def _transformers(name: str, weights: str) -> Backbone:
    if weights not in ("pretrained", "random"):
        raise UserError("--weights FILE is for ResNets; give a transformers encoder's folder as --backbone")
    if "/" not in name and not Path(name).is_dir():
        raise UserError(f"unknown backbone {name!r}; give one of {', '.join(RESNETS)}, a hub id or a folder")
    from transformers import AutoConfig, AutoImageProcessor, AutoModel, logging

    logging.set_verbosity_error()
    logging.disable_progress_bar()
    try:
        config = AutoConfig.from_pretrained(name, trust_remote_code=False)
        processor = AutoImageProcessor.from_pretrained(name, trust_remote_code=False)
        state = None
        if weights == "pretrained":
            network, info = AutoModel.from_pretrained(name, trust_remote_code=False, output_loading_info=True)
            if missing := [key for key in info["missing_keys"] if "pooler" not in key]:
                raise ValueError(f"it has no weights for {missing[0]}")
            state = network.state_dict()
        if config.sub_configs:
            raise ValueError("it is more than a vision encoder")
    except Exception as error:  # transformers, the hub and its HTTP client share no base class
        raise UserError(f"cannot load the vision encoder {name} ({first_line(error)}); check --backbone") from error
    architecture = json.loads(config.to_json_string(use_diff=False))
    architecture.pop("_name_or_path", None)
    source = "random" if state is None else Path(name).name if Path(name).is_dir() else name
    return Backbone(architecture, _preprocessing(processor), state, source)


def _preprocessing(processor: Any) -> Preprocessing:
    """A transformers image processor's settings, for rrg.images to apply without it."""
    side = processor.size.get("shortest_edge") or processor.size.get("height")
    if getattr(processor, "do_center_crop", False):
        size, resize = processor.crop_size["height"], side
    elif getattr(processor, "crop_pct", None) and side < 384:  # ConvNeXt's processor, which ResNets use too
        size, resize = side, int(side / processor.crop_pct)
    else:
        size, resize = side, None
    mean, std = (processor.image_mean, processor.image_std) if processor.do_normalize else ((0, 0, 0), (1, 1, 1))
    return Preprocessing(size, resize, "bicubic" if processor.resample == 3 else "bilinear", tuple(mean), tuple(std))
