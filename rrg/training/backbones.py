"""From `--backbone` and `--weights` to an architecture, its preprocessing and its pretrained weights."""

import json
import re
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch import Tensor, nn

from mpo import Architecture, build_backbone
from rrg.core.errors import UserError, first_line, log, quiet_transformers
from rrg.core.preprocessing import Preprocessing
from rrg.training.pretrained import fitted, read_weights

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
    backbone: Architecture
    preprocessing: Preprocessing
    state: dict[str, Tensor] | None  # as it was saved; None for random weights
    source: str

    def load_into(self, network: nn.Module) -> None:
        """The weights must fit the whole architecture, of which `network` may be the first stages."""
        if self.state is None:
            return
        with torch.random.fork_rng(devices=[]):
            whole, _ = build_backbone(self.backbone, self.preprocessing.size)
            state = {_plain(name): tensor for name, tensor in fitted(self.state, whole, self.source).items()}
        for name, tensor in network.state_dict().items():
            if (saved := state[_plain(name)]).shape == tensor.shape:  # all but the last norm of a cut Swin or ConvNeXt
                tensor.copy_(saved)


def _plain(name: str) -> str:
    """When timm cuts a network, it flattens the modules or wraps them in one."""
    return name.removeprefix("model.").removeprefix("body.").replace("_", ".")


def find_backbone(name: str, weights: str, image_size: int) -> Backbone:
    if 0 < image_size < 32:
        raise UserError(f"--image-size {image_size} is too small; give at least 32")
    architecture: Architecture
    if (resnet := re.fullmatch(r"timm/(resnet\d+)\.\w+", name)) and resnet[1] in RESNETS:
        architecture, preprocessing, pretrained = resnet[1], Preprocessing(), name
    elif name in RESNETS:
        architecture, preprocessing, pretrained = name, Preprocessing(), RESNETS[name]
    elif Path(name).is_dir() or "/" in name.removeprefix("timm/"):
        architecture, preprocessing, pretrained = *_described_by_files(name, image_size), name
    else:
        architecture, preprocessing, pretrained = _in_timm(name, image_size)
    if image_size:
        preprocessing = replace(preprocessing, size=image_size)

    if weights == "random":
        return Backbone(architecture, preprocessing, None, "random")
    source = pretrained if weights == "pretrained" else weights
    if not source:
        raise UserError(f"{name} has no pretrained weights; pass --weights random or --weights FILE")
    try:
        state = read_weights(source)
    except UserError as error:
        raise UserError(f"{error}; pass --weights FILE or a hub id, or --weights random to go without") from error
    if source.startswith("timm/") and (record := _timm_record(source)):  # each set of weights has its own scale
        preprocessing = replace(preprocessing, mean=_three(record["mean"]), std=_three(record["std"]))
    elif any(key.endswith("op_threshs") for key in state):
        log.warning("%s has TorchXRayVision's op_threshs, so it is given pixels from -1024 to 1024", source)
        preprocessing = replace(preprocessing, mean=_three(0.5), std=_three(1 / 2048))
    return Backbone(architecture, preprocessing, state, Path(source).name if Path(source).exists() else source)


def _timm_record(name: str) -> dict[str, Any] | None:
    import timm

    try:
        record: Any = timm.get_pretrained_cfg(name.removeprefix("timm/"), allow_unregistered=False)
    except RuntimeError:
        return None
    return record.to_dict()


def _in_timm(name: str, image_size: int) -> tuple[Architecture, Preprocessing, str]:
    """A model of timm's own list, and the hub id of its weights."""
    if not (record := _timm_record(name)):
        raise UserError(
            f"unknown backbone {name!r}; give one of {', '.join(RESNETS)}, a timm model such as densenet121, "
            "a hub id or a folder"
        )
    return *_timm({"model_name": record["architecture"]}, record, image_size), record.get("hf_hub_id", "")


def _timm(arguments: dict[str, Any], settings: dict[str, Any], image_size: int) -> tuple[Architecture, Preprocessing]:
    """The image is squashed whole, as for the ResNets: ImageNet's centre crop would cut off the costophrenic angles."""
    size = image_size or settings["input_size"][-1]
    if settings.get("fixed_input_size"):
        arguments = arguments | {"img_size": size}
    if "natively QuickGELU" in str(settings.get("notes")):
        arguments = arguments | {"act_layer": "quick_gelu"}
    resample = "bicubic" if settings["interpolation"] == "bicubic" else "bilinear"
    return arguments, Preprocessing(size, None, resample, _three(settings["mean"]), _three(settings["std"]))


def _described_by_files(name: str, image_size: int) -> tuple[Architecture, Preprocessing]:
    """A hub repository or a folder, as transformers or timm saved it."""
    from transformers import AutoConfig, AutoImageProcessor

    try:
        with quiet_transformers():
            config = AutoConfig.from_pretrained(name, trust_remote_code=False)
            if config.model_type == "timm_wrapper":
                arguments = (config.model_args or {}) | {"model_name": config.architecture, "in_chans": 3}
                return _timm(arguments, config.pretrained_cfg, image_size)
            processor = AutoImageProcessor.from_pretrained(name, trust_remote_code=False)
        config = getattr(config, "vision_config", config)  # CLIP's and SigLIP's image tower
        if config.sub_configs or getattr(config, "mask_ratio", 0):
            raise ValueError("it is more than a vision encoder, or hides patches at random")
        architecture = json.loads(config.to_json_string(use_diff=False))
        architecture.pop("_name_or_path", None)
        return architecture, _preprocessing(processor)
    except Exception as error:  # transformers, the hub and its HTTP client share no base class
        raise UserError(f"cannot load the vision encoder {name} ({first_line(error)}); check --backbone") from error


def _preprocessing(processor: Any) -> Preprocessing:
    """A transformers image processor's size and scale, for rrg.images to apply to the whole image."""
    side = processor.size.get("shortest_edge") or processor.size.get("height")
    size = processor.crop_size["height"] if getattr(processor, "do_center_crop", False) else side
    # Processors scale pixels in many ways, so it is asked what it makes of black and of white.
    mode = "L" if processor.do_normalize and np.size(processor.image_mean) == 1 else "RGB"
    plain = [Image.new(mode, (side, side), colour) for colour in ("black", "white")]
    black, white = processor(plain, return_tensors="pt")["pixel_values"][:, :, size // 2, size // 2].double()
    mean, std = ((value / (white - black)).round(decimals=6).tolist() for value in (-black, 1))
    return Preprocessing(size, None, "bicubic" if processor.resample == 3 else "bilinear", _three(mean), _three(std))


def _three(values: Any) -> tuple[float, ...]:
    """A model for grey images has one mean, where a colour model has three."""
    return tuple(torch.tensor(values, dtype=torch.float64).expand(3).tolist())
