"""The settings of a training stage: their flags, presets and recipes.

Later sources win: the defaults here, the data set's preset, the recipe, what the starting checkpoint fixes, the flags.
"""

from collections.abc import Callable
from dataclasses import dataclass, field, fields
from typing import Any

import click

from rrg.errors import UserError
from rrg.limits import MAX_TOKENS

_COUNT, _AMOUNT = click.IntRange(min=1), click.FloatRange(0, 1e6)
_SHARE = click.FloatRange(0, 1, max_open=True)


def _flag(default: Any, kind: Any, text: str) -> Any:
    kind = click.Choice(kind) if isinstance(kind, list) else kind
    return field(default=default, metadata={"type": kind, "help": text})


@dataclass(frozen=True)
class Settings:
    stage: str = _flag("mle", ["mle", "rl"], "Likelihood (Eq. 7), then preference optimisation (Eq. 14).")
    dataset: str = _flag("custom", ["synthetic", "iu", "mimic", "custom"], "Picks the preset.")
    recipe: str = _flag("default", ["default", "paper"], "paper follows every value that the paper states.")
    # data
    data: str = _flag("", str, "A folder or file, whose layout is detected.  [default: data/DATASET]")
    sections: str = _flag("findings", ["findings", "impression", "both"], "The parts of a report to learn.")
    text: str = _flag("clinical", ["clinical", "r2gen"], "r2gen is the field's cleaning, for comparable scores.")
    min_count: int = _flag(3, _COUNT, "Rarer words become <unk>.")
    max_length: int = _flag(100, click.IntRange(2, MAX_TOKENS), "Tokens in a report.")
    views: int = _flag(1, click.IntRange(1, 2), "Images in a study.")
    # model
    backbone: str = _flag("resnet101", str, "resnet18 to resnet152, or a transformers encoder's hub id or folder.")
    weights: str = _flag("pretrained", str, "The backbone's: pretrained, random, or a ResNet's hub id or file.")
    image_size: int = _flag(0, click.IntRange(0, 2048), "The side of the model's input; 0 is the backbone's own.")
    width: int = _flag(512, click.IntRange(2, 8192), "Of the Transformer.")
    layers: int = _flag(3, click.IntRange(1, 48), "In the encoder, and in the decoder.")
    heads: int = _flag(8, _COUNT, "Of every attention, PVF's too.")
    feed_forward: int = _flag(512, click.IntRange(1, 32768), "The width inside a feed-forward block.")
    dropout: float = _flag(0.1, _SHARE, "In the Transformer, during MLE.")
    patch_dropout: float = _flag(0.5, _SHARE, "On the embedded patches, during MLE.")
    fusion: str = _flag("pvf", ["pvf", "concat", "add", "mul", "none"], "How the preference joins the image.")
    alpha: float = _flag(3.0, _AMOUNT, "The scale of PVF's residual (Eq. 5).")
    modulation: bool = _flag(True, bool, "Let the preference scale and shift each decoder layer's input.")
    findings: bool = _flag(True, bool, "Prompt the decoder with the findings that a head on the backbone predicts.")
    threshold: float = _flag(0.2, click.FloatRange(0.01, 0.99), "How likely a finding must be at a clinical corner.")
    # optimisation
    freeze_backbone: bool = _flag(False, bool, "Do not train the backbone, and cache its features on disk.")
    augment: bool = _flag(True, bool, "Crop at random while the backbone trains. Images are never mirrored.")
    epochs: int = _flag(30, _COUNT, "Passes over the training split, each followed by validation.")
    steps: int = _flag(0, click.IntRange(min=0), "Train for this many updates instead; 0 goes by --epochs.")
    batch_size: int = _flag(16, _COUNT, "Studies in one pass of one process.")
    accumulate: int = _flag(1, _COUNT, "Passes in an update.")
    lr: float = _flag(5e-4, _AMOUNT, "Adam's rate for all but the backbone.")
    backbone_lr: float = _flag(1e-4, _AMOUNT, "Adam's rate for the backbone.")
    lr_decay: float = _flag(0.93, click.FloatRange(0, 1), "Multiplies both rates after each epoch.")
    warmup: int = _flag(200, click.IntRange(min=0), "Updates over which the rates rise from zero.")
    seed: int = _flag(0, click.IntRange(0, 2**32 - 1), "Of the weights, the data order and the samples.")
    select: str = _flag("loss", ["loss", "bleu4"], "MLE: the validation score that picks the best checkpoint.")
    # reinforcement learning
    objectives: str = _flag(
        "bleu1,f1", str, "bleu1 to bleu4, rouge_l, f1, precision, recall, radcliq, module:function."
    )
    labeler: str = _flag("rules", ["chexbert", "rules"], "Finds the 14 observations for the clinical rewards.")
    interval: float = _flag(0.1, float, "RL: preferences are drawn from this grid on the simplex.")
    samples: int = _flag(4, click.IntRange(1, 64), "RL: reports sampled for a study (N in Eq. 14).")
    baseline: str = _flag("others", ["greedy", "others"], "RL: the greedy report's reward, or the other samples' mean.")
    anchor: float = _flag(0.4, _AMOUNT, "RL: the weight of Eq. 7's loss beside Eq. 14's, at a clinical corner.")
    flaw_penalty: float = _flag(0.1, _AMOUNT, "RL: the cost of a repeated, unfinished or contradictory sentence.")
    brevity: float = _flag(1.2, click.FloatRange(1, 4), "RL: BLEU rewards take a reference as this many times as long.")
    finding_bonus: float = _flag(1.0, _AMOUNT, "RL: within f1, the worth of naming abnormal findings rightly.")


# What a starting checkpoint fixes, and what it only passes on as the default.
FIXED = (
    *("text", "min_count", "max_length", "views", "backbone", "weights", "image_size"),
    *("width", "layers", "heads", "feed_forward"),
)
INHERITED = ("recipe", "data", "sections", "fusion", "alpha", "threshold", "freeze_backbone", "objectives", "labeler")

_RL = {"epochs": 10, "lr": 1e-5, "backbone_lr": 1e-6, "lr_decay": 1.0, "warmup": 0}

# For each data set: both stages, then the MLE stage alone, then the RL stage alone.
PRESETS: dict[str, tuple[dict[str, Any], dict[str, Any], dict[str, Any]]] = {
    "iu": (
        {"views": 2, "max_length": 60, "batch_size": 8, "alpha": 3.0, "objectives": "bleu1,rouge_l"},
        {"epochs": 50, "lr_decay": 0.98},
        _RL | {"epochs": 30},
    ),
    "mimic": (
        {"min_count": 10, "max_length": 100, "batch_size": 6, "alpha": 0.5, "labeler": "chexbert"},
        {"epochs": 30},
        _RL | {"epochs": 3},
    ),
    "custom": ({}, {}, _RL),
    "synthetic": (
        {"backbone": "resnet10", "weights": "random", "image_size": 64, "max_length": 48, "min_count": 1}
        | {"width": 64, "layers": 2, "feed_forward": 128, "patch_dropout": 0.1, "augment": False},
        {"epochs": 12, "lr": 2e-3, "backbone_lr": 1e-3, "lr_decay": 0.9, "warmup": 20},
        _RL | {"epochs": 6, "lr": 3e-4, "freeze_backbone": True},
    ),
}

RECIPES: dict[str, dict[str, Any]] = {
    "default": {},
    "paper": {
        "modulation": False,
        "findings": False,
        "select": "bleu4",
        "baseline": "greedy",
        "anchor": 0.0,
        "flaw_penalty": 0.0,
        "brevity": 1.0,
        "finding_bonus": 0.0,
    },
}


def resolve(flags: dict[str, Any], earlier: dict[str, Any] | None = None) -> Settings:
    """The settings from the flags given, and from the `earlier` settings of the starting checkpoint."""
    both, mle, rl = PRESETS[flags["dataset"]]
    passed_on: dict[str, Any] = {}
    if earlier:
        same_data = earlier["dataset"] == flags["dataset"]
        passed_on = {name: earlier[name] for name in FIXED + INHERITED if name != "data" or same_data}
        for name in FIXED:
            if flags.get(name, earlier[name]) != earlier[name]:
                raise UserError(
                    f"the starting checkpoint has {option_name(name)} {earlier[name]}, not {flags[name]}; "
                    "leave the flag out, or train another MLE stage"
                )
    values: dict[str, Any] = {"data": f"data/{flags['dataset']}"}
    values |= both | passed_on | (rl if flags["stage"] == "rl" else mle)
    values |= RECIPES[(values | flags).get("recipe", "default")]
    if earlier and not earlier["findings"]:  # only the MLE stage can teach the decoder to follow a prompt
        if flags.get("findings") and flags["stage"] == "rl":
            raise UserError("the starting checkpoint has no findings head; train its MLE stage with --findings")
        values["findings"] = False
    settings = Settings(**values | flags)

    if settings.width % settings.heads or settings.width % 2:
        raise UserError(f"--width {settings.width} must be even and a multiple of --heads {settings.heads}")
    if settings.stage == "rl" and settings.baseline == "others" and settings.samples < 2:
        raise UserError("--baseline others needs --samples 2 or more; with one sample use --baseline greedy")
    return settings


def option_name(setting: str) -> str:
    return "--" + setting.replace("_", "-")


def options(command: Callable[..., None]) -> Callable[..., None]:
    """Give a click command one flag for each setting. A flag that is left out arrives as None."""
    for setting in reversed(fields(Settings)):
        name = option_name(setting.name)
        if setting.metadata["type"] is bool:
            name += f"/--no-{name[2:]}"
        required = {"required": True} if setting.name in ("stage", "dataset") else {"default": None}
        command = click.option(name, **required, **setting.metadata)(command)  # type: ignore[arg-type]
    return command
