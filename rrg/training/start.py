"""The model that a stage starts with: a new one, or a checkpoint's weights under this stage's settings and data."""

from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from mpo import MPO, Config, read_checkpoint_description
from rrg.core.errors import UserError, log
from rrg.core.vocabulary import SEPARATOR, UNKNOWN, indication_words, parts
from rrg.data.studies import Dataset, Study, person
from rrg.metrics.objectives import parse_objectives
from rrg.reading.lexicon import REASONS
from rrg.reading.phrasebook import make_phrasebook
from rrg.reading.text import CLEANING, sentence_texts, tokenize
from rrg.training.backbones import find_backbone

SIZES = ("width", "layers", "heads", "feed_forward", "backbone_depth", "patch_grid")
ADJUSTABLE = ("max_length", "views", "dropout", "patch_dropout", "fusion", "alpha")
BY_TOKEN = ("decoder.embed.weight", "decoder.out.weight", "decoder.out.bias", "findings.words")
INDICATION_WORDS = 24


def trained_with(checkpoint: Path) -> dict[str, Any]:
    """The settings of the stage that wrote a checkpoint."""
    if not (settings := read_checkpoint_description(checkpoint)["origin"].get("settings")):
        raise UserError(f"{checkpoint} does not say how it was trained; give --init a checkpoint that train.py wrote")
    return settings


def starting_model(settings: Mapping[str, Any], dataset: Dataset, start: Path | None) -> MPO:
    """An MLE stage makes today's model. RL goes on with the kind of model that it is given."""
    earlier = MPO.load(start) if start else None
    fields: dict[str, Any] = {name: settings[name] for name in (*SIZES, *ADJUSTABLE)}
    fields |= {"objectives": parse_objectives(settings["objectives"])}
    fields |= {"indication": INDICATION_WORDS if settings["indication"] else 0}
    seer: Any = (
        earlier.config if earlier else find_backbone(*(settings[x] for x in ("backbone", "weights", "image_size")))
    )
    fields |= {"backbone": seer.backbone, "preprocessing": replace(seer.preprocessing, equalize=dataset.equalized)}

    if earlier and settings["stage"] == "rl":
        if settings["findings"] and not earlier.findings:
            raise UserError("the starting checkpoint has no findings head; train its MLE stage with --findings")
        model = earlier.altered(settings["findings"], **fields)
    else:
        fields["preprocessing"] = replace(fields["preprocessing"], resize=None)  # a crop would cut off the apices
        known = earlier.config.vocabulary if earlier else ()
        model = MPO(Config(**fields, **_language(settings, dataset.splits["train"], known)))
    if earlier:
        model.origin = {"weights": earlier.origin["weights"]}
        model.origin["earlier"] = [*earlier.origin.get("earlier", []), earlier.origin["settings"]]
        _take_over(model, earlier)
    else:
        model.origin = {"weights": seer.source}
        seer.load_into(model.extractor.network)
    return model


def _language(settings: Mapping[str, Any], studies: Sequence[Study], known: Sequence[str]) -> dict[str, Any]:
    """The cleaning, phrasebook and vocabulary. With a phrasebook, every word is one of rrg.reading.lexicon."""
    r2gen = "r2gen-mimic" if settings["dataset"] == "mimic" else "r2gen-iu"
    cleaning, least = CLEANING if settings["text"] == "clinical" else r2gen, settings["min_count"]

    def tokens(study: Study) -> list[str]:
        return tokenize(study.report, cleaning, study.impression)

    def reason(study: Study) -> list[str]:
        return indication_words(study.indication) if settings["indication"] else []

    if settings["findings"]:
        said = _patients(studies, lambda study: (one for part in parts(tokens(study)) for one in sentence_texts(part)))
        book = make_phrasebook(said, least)
        words = {word for phrase in book for word in phrase.text.split()}
        words |= REASONS & {word for word, count in _patients(studies, reason).items() if count >= least}
    else:
        if settings["text"] == "r2gen":  # the field counts uses
            counts = Counter(word for study in studies for word in tokens(study) + reason(study))
        else:
            counts = _patients(studies, lambda study: tokens(study) + reason(study))
        book, words = (), {UNKNOWN, *known, *(word for word, count in counts.items() if count >= least)}
    words = words - {SEPARATOR} | {SEPARATOR for study in studies if study.impression}
    return {"cleaning": cleaning, "phrasebook": book, "vocabulary": tuple(sorted(words))}


def _patients(studies: Sequence[Study], items: Callable[[Study], Iterable[str]]) -> Counter[str]:
    """For each item, the number of patients who have it."""
    by_patient = defaultdict(list)
    for study in studies:
        by_patient[person(study)].append(study)
    return Counter(item for own in by_patient.values() for item in {item for study in own for item in items(study)})


def _take_over(model: MPO, earlier: MPO) -> None:
    """Load the earlier model's weights. What no longer fits starts afresh."""
    before, config, fresh = earlier.config, model.config, model.state_dict()
    afresh: tuple[str, ...] = ("findings.thresholds", "findings.doubts")
    if type(model) is not type(earlier):
        afresh += ("findings.", "fusion.", "encoder.")
    if (before.objectives, before.fusion) != (config.objectives, config.fusion):
        afresh += ("fusion.", "modulation.")
        if earlier.origin["settings"]["stage"] == "rl":
            log.warning("what the starting checkpoint has learned of its preference is dropped")
    kept = {
        name: tensor for name, tensor in earlier.state_dict().items() if name in fresh and not name.startswith(afresh)
    }
    shared = sorted({*config.vocabulary} & {*before.vocabulary})
    ours, theirs = ([0, *one.vocabulary.known(shared)] for one in (model, earlier))
    for name in kept.keys() & BY_TOKEN:
        fresh[name][ours] = kept.pop(name)[theirs]
    model.load_state_dict({name: x for name, x in kept.items() if x.shape == fresh[name].shape}, strict=False)
