"""The model that a stage starts with: a new one, or a checkpoint's weights under this stage's settings and data."""

from collections.abc import Mapping
from dataclasses import replace
from itertools import chain
from pathlib import Path
from typing import Any

import torch

from mpo import FORMAT_1_CONFIG, MPO, Config, read_checkpoint_description
from rrg.core.errors import UserError, log
from rrg.core.vocabulary import Vocabulary, indication_words, whole
from rrg.data.studies import Dataset
from rrg.metrics.objectives import parse_objectives
from rrg.reading.text import CLEANING, tokenize
from rrg.training import rehearsal
from rrg.training.backbones import find_backbone
from rrg.training.migrations import upgraded_settings
from rrg.training.run_folder import StageFolder

SIZES = ("width", "layers", "heads", "feed_forward", "backbone_depth", "patch_grid")
ADJUSTABLE = ("max_length", "views", "dropout", "patch_dropout", "fusion", "alpha", "modulation", "findings")
BY_TOKEN = ("decoder.embed.weight", "decoder.out.weight", "decoder.out.bias")
INDICATION_WORDS = 24


def trained_with(checkpoint: Path) -> dict[str, Any]:
    """The settings of the stage that wrote a checkpoint."""
    if not (settings := read_checkpoint_description(checkpoint)["origin"].get("settings")):
        raise UserError(f"{checkpoint} does not say how it was trained; give --init a checkpoint that train.py wrote")
    return upgraded_settings(settings)


def starting_model(
    settings: Mapping[str, Any], dataset: Dataset, start: Path | None, resumed: StageFolder | None = None
) -> MPO:
    """A stage that is `resumed` goes on with the model that its release built."""
    earlier = MPO.load(start) if start else None
    fields: dict[str, Any] = {name: settings[name] for name in ADJUSTABLE} | {
        "objectives": parse_objectives(settings["objectives"]),
        "familiarity": settings["findings"],
        "indication": INDICATION_WORDS if settings["indication"] else 0,
    }
    if earlier:
        config = replace(earlier.config, **fields)
    else:
        backbone = find_backbone(settings["backbone"], settings["weights"], settings["image_size"])
        fields |= {name: settings[name] for name in SIZES}
        config = Config((), preprocessing=backbone.preprocessing, backbone=backbone.architecture, **fields)
    config = replace(config, preprocessing=replace(config.preprocessing, equalize=dataset.equalized))
    if settings["stage"] == "mle":
        config = replace(_with_words(config, settings, dataset), maps=settings["findings"])
    if resumed and resumed.best.exists():
        config = MPO.load(resumed.best).config
    elif resumed and (begun_in := resumed.read_record().get("begun_in")):
        config = _as_begun(config, earlier, begun_in, settings, dataset)
    if config.maps:  # they need a square of patches, where a start of format 1 has a row
        config = replace(config, head_grid=Config.head_grid, prefix_tokens=False)

    model = MPO(config, {"weights": earlier.origin["weights"] if earlier else backbone.source})
    if earlier:
        model.origin["earlier"] = [*earlier.origin.get("earlier", []), earlier.origin["settings"]]
        _take_over(model, earlier)
    else:
        backbone.load_into(model.extractor.network)
    return model


def _with_words(config: Config, settings: Mapping[str, Any], dataset: Dataset, clinical: str = CLEANING) -> Config:
    """The training reports' words join the vocabulary."""
    r2gen = "r2gen-mimic" if settings["dataset"] == "mimic" else "r2gen-iu"
    cleaning, studies = clinical if settings["text"] == "clinical" else r2gen, dataset.splits["train"]
    texts = (tokenize(study.report, cleaning, study.impression) for study in studies)
    reasons = (indication_words(study.indication) for study in studies if settings["indication"])
    words = set(Vocabulary.build(chain(texts, reasons), settings["min_count"]).tokens)
    if settings["findings"] and settings["rehearsal"]:
        words |= rehearsal.WORDS
    known, new = config.vocabulary, sorted(words - set(config.vocabulary))
    if known:
        log.info("the checkpoint's vocabulary of %s tokens grows by %s", f"{len(known):,}", f"{len(new):,}")
    return replace(config, vocabulary=(*known, *new), cleaning=cleaning)


def _as_begun(
    config: Config, earlier: MPO | None, begun_in: int, settings: Mapping[str, Any], dataset: Dataset
) -> Config:
    """Neither release had maps. The first took a start's words and pixels as they were, and set no impression apart."""
    config = replace(config, maps=False)
    if begun_in > 1:
        return config
    if earlier:
        kept = ("vocabulary", "cleaning", "preprocessing")
        return replace(config, **{name: getattr(earlier.config, name) for name in kept})
    config = _with_words(replace(config, vocabulary=(), **FORMAT_1_CONFIG), settings, dataset, "clinical")
    return replace(config, vocabulary=tuple(whole(config.vocabulary)))


def _take_over(model: MPO, earlier: MPO) -> None:
    """Load the earlier model's weights. What no longer fits starts afresh."""
    before, config = earlier.config, model.config
    afresh: tuple[str, ...] = ("findings.thresholds", "findings.doubts")
    if before.objectives != config.objectives:
        afresh += ("fusion.expand.weight", "modulation.")
    if before.maps != config.maps:
        afresh += ("findings.",)
    if before.views != config.views:
        afresh += ("findings.head.",)
    if before.fusion != config.fusion:
        afresh += ("fusion.",)
        if before.fusion != "none":
            log.warning("the starting checkpoint's fusion is dropped; train a shared MLE stage with --fusion none")
    kept = {name: tensor for name, tensor in earlier.state_dict().items() if not name.startswith(afresh)}
    fresh, known = model.state_dict(), len(earlier.vocabulary)
    for name in BY_TOKEN:
        kept[name] = torch.cat([kept[name], fresh[name][known:]])
    model.load_state_dict(kept, strict=False)
