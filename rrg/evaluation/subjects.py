"""What is evaluated: a run or an export, on which studies, and where the results go."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from types import SimpleNamespace

from rrg.core.errors import UserError, log
from rrg.core.preference import grid, parse_all
from rrg.core.vocabulary import Vocabulary
from rrg.data.datasets import load_dataset
from rrg.data.naming import USUAL
from rrg.data.runs import load_run_dataset
from rrg.data.splits import as_held_out, overlap
from rrg.data.studies import SPLITS, Dataset, Study, rows_of
from rrg.evaluation.drafts import Drafter
from rrg.evaluation.results import evaluation_folder, export_folder, other_data_folder
from rrg.evaluation.scoring import Method, Scorer, Text
from rrg.evaluation.steering import Weights, named
from rrg.reading.text import reference_tokens
from rrg.runtime import exported
from rrg.training.run_folder import StageFolder, find_checkpoint


@dataclass(frozen=True)
class Subject:
    drafter: Drafter
    dataset: Dataset
    split: str  # or "all"
    out: Path  # by default
    warnings: list[str]
    objectives: Sequence[str]  # those to score
    labeler: str = "rules"  # by default
    controls: dict[str, Drafter] = field(default_factory=dict)  # `mle` and `as_exported`, where a run has them
    own_data: bool = False  # the run's own split, wherever it lies now
    overlap: int | None = None  # studies that were left out as trained on; an older export cannot tell

    @property
    def splits(self) -> Sequence[str]:
        return SPLITS if self.split == "all" else [self.split]

    @property
    def studies(self) -> list[Study]:
        return [study for split in self.splits for study in self.dataset.splits[split]]

    def scorer(self, studies: Sequence[Study], protocol: str, method: Method) -> Scorer:
        return Scorer(self.references(studies, protocol), method, [study.patient for study in studies])

    def references(self, studies: Sequence[Study], protocol: str) -> list[Text]:
        config = self.drafter.config
        vocabulary, cleaning = Vocabulary(config.vocabulary), config.training["cleaning"]
        tokens = (
            reference_tokens(study.report, cleaning, vocabulary, config.max_length, protocol, study.impression)
            for study in studies
        )
        return [Text.of_tokens(report, has_parts=vocabulary.has_parts) for report in tokens]


def _preferences(objectives: Sequence[str], prefs: Sequence[str], step: float) -> list[Weights]:
    return named(parse_all(prefs, objectives) if prefs else grid(len(objectives), step), objectives)


def open_run(flags: SimpleNamespace) -> Subject:
    if flags.split == "all":
        raise UserError("--split all is for --model; evaluate a run on train, val or test, or export it first")
    path, split = find_checkpoint(flags.run), flags.split or "test"

    from rrg.evaluation.checkpoint import TorchRunner  # brings in torch

    runner = TorchRunner(path, flags.device)
    config = runner.description(flags.beam)
    settings = config.training
    if "data" not in settings:
        raise UserError(f"{path} does not say what it was trained on; give a checkpoint that train.py wrote")
    drafter = Drafter(config, runner, _preferences(config.objectives, flags.prefs, flags.grid), flags.beam)

    controls = {}
    if not runner.model.barred.any():  # its export will bar the placeholders, and the card needs those scores
        controls["as_exported"] = replace(drafter, runner=TorchRunner(path, runner.device, like=runner))
        controls["as_exported"].runner.model.bar_placeholders()
    if (initial := StageFolder(path.parent).initial).is_file() and settings["stage"] == "rl":
        start = TorchRunner(initial, runner.device, like=runner)
        its = start.description(flags.beam)
        swept = _preferences(its.objectives, flags.prefs if its.objectives == config.objectives else (), flags.grid)
        if its.training["stage"] == "mle":
            controls["mle"] = Drafter(
                its, start, swept + named(parse_all((), its.objectives), its.objectives), flags.beam
            )
    if settings["stage"] == "rl" and "mle" not in controls:
        log.info("there is no MLE checkpoint at %s, so that control is left out", initial)

    dataset = load_run_dataset(settings, path, flags.data, flags.naming, needs=(), group=flags.by)
    shared = overlap(dataset, split)
    own = shared.own or (flags.data is None and flags.naming == USUAL)
    out = evaluation_folder(path, split if own else other_data_folder(split, dataset.source))
    dataset = _without(dataset, shared.studies, [split])
    subject = Subject(drafter, dataset, split, out, shared.warnings, config.objectives, settings["labeler"], controls)
    return replace(subject, own_data=own, overlap=len(shared.studies))


def open_export(flags: SimpleNamespace) -> Subject:
    """By default, only what needs no PyTorch is scored. No code runs because a delivered folder names it."""
    if flags.data is None:
        raise UserError("--model needs --data: a manifest of images and their reports")

    from rrg.runtime.runner import Runner  # brings in onnxruntime

    config = exported.read_description(flags.model)
    exported.verify(flags.model)
    preferences = _preferences(config.objectives, flags.prefs, flags.grid)
    drafter = Drafter(config, Runner(flags.model, flags.device), preferences, flags.beam)
    reading = {name: config.training[name] for name in ("sections", "frontal_only") if name in config.training}
    needs = [flags.split] if flags.split in SPLITS else []
    dataset = load_dataset(
        "custom", flags.data, views=config.views, naming=flags.naming, needs=needs, group=flags.by, **reading
    )
    split, held_out = flags.split or ("all" if dataset.seeded else "test"), config.training.get("held_out")
    unscored = [name for name in config.objectives if ":" in name or (name == "radcliq" and not flags.radcliq)]
    warnings = [f"the objective {name} is not scored, so its steering is not checked" for name in unscored]
    left_out = 0 if held_out else None
    if not held_out:
        log.warning("%s cannot tell what it was trained on; export it again, or give it only new studies", flags.model)
    elif known := as_held_out(dataset, held_out):
        pairs = zip(dataset.studies, known.studies, strict=True)
        asked = [study for listed, study in pairs if split in ("all", listed.split)]
        trained = [study for study in asked if study.split == "train" and split != "train"]
        split, left_out = flags.split or "test", len(trained)
        dataset = _without(known, trained, ["val", "test"] if split == "all" else [split])
        if trained:
            warnings.append(
                f"{left_out:,} studies were trained on ({rows_of(one.where for one in trained)}), and are left out"
            )
        if newer := [study.where for study in asked if not study.split]:
            warnings.append(
                f"the model was trained from this table, so {len(newer):,} studies that it does not know may be of its "
                f"training patients ({rows_of(newer)}), and are left out; score other patients in a table of their own"
            )
    objectives = [one for one in config.objectives if one not in unscored]
    out = export_folder(config.id, split, dataset.source)
    return Subject(drafter, dataset, split, out, warnings, objectives, overlap=left_out)


def _without(dataset: Dataset, trained: Sequence[Study], scored: Sequence[str]) -> Dataset:
    left_out = set(trained)
    dataset = replace(dataset, studies=[study for study in dataset.studies if study not in left_out])
    if trained and sum(len(dataset.splits[split]) for split in scored) < 2:
        raise UserError(
            f"{len(trained):,} studies of {dataset.source} overlap with the training data "
            f"({rows_of(one.where for one in trained)}), and under two are known to be held out; give other patients"
        )
    return dataset
