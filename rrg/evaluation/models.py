"""A run or an export, opened: what drafts, on which studies, and where the results go."""

import hashlib
import re
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from types import SimpleNamespace as Flags  # evaluate.py's options, by name

from rrg.core.errors import UserError, log
from rrg.core.preference import grid, parse_all
from rrg.core.vocabulary import Vocabulary, indication_ids, is_clinical
from rrg.data.datasets import load_dataset
from rrg.data.naming import USUAL
from rrg.data.runs import load_run_dataset
from rrg.data.splits import as_held_out, overlap
from rrg.data.studies import SPLITS, Dataset, Study, rows_of
from rrg.evaluation.drafts import Draft, Drafter, Drafts, Weights, draft
from rrg.evaluation.results import Results
from rrg.runtime import exported
from rrg.training.run_folder import StageFolder, find_checkpoint

RUN_BEAM = 3
NO_METHOD = ("seed", "data", "image_root", "studies", "checkpoint_sha256", "held_out", "urgent")  # seeds differ in them


@dataclass(frozen=True)
class Model:
    drafter: Drafter
    controls: dict[str, Drafter]  # `mle` and `as_exported`, where a run has them
    dataset: Dataset
    rows: list[Draft]  # of the studies to score, still blank
    results: Results  # as far as they are known before drafting
    out: Path  # by default

    def draft(self) -> tuple[Drafts, dict[str, Drafts]]:
        """Its table and its controls', which share each image's features."""
        drafts, *others = draft(
            [self.drafter, *self.controls.values()], self.drafter.images([row.study for row in self.rows])
        )
        if len(drafts.rows) < 2:
            raise UserError("fewer than two studies of this split can be read; check the files named above")
        self.results.studies = len(drafts.rows)
        self.results.skipped += len(self.rows) - len(drafts.rows)
        if (config := self.drafter.config).indication:
            reasons = [row.study.indication for row in drafts.rows]
            ids = indication_ids(reasons, Vocabulary(config.vocabulary), config.indication)
            self.results.with_indication = float(ids.any(1).mean())
        return drafts, dict(zip(self.controls, others, strict=True))


def preferences(objectives: Sequence[str], prefs: Sequence[str], step: float) -> list[Weights]:
    rows = parse_all(prefs, objectives) if prefs else grid(len(objectives), step)
    return [dict(zip(objectives, row, strict=True)) for row in rows]


def open_run(flags: Flags) -> Model:
    if flags.split == "all":
        raise UserError("--split all is for --model; evaluate a run on train, val or test, or export it first")
    path, split = find_checkpoint(flags.run), flags.split or "test"

    from rrg.evaluation.checkpoint import TorchRunner  # brings in torch

    runner = TorchRunner(path, flags.device)
    config, controls = runner.description(flags.beam or RUN_BEAM), {}
    if "data" not in config.training:
        raise UserError(f"{path} does not say what it was trained on; give a checkpoint that train.py wrote")
    is_free = not is_clinical(config.training["cleaning"])
    swept = preferences(config.objectives, flags.prefs, flags.grid)
    drafter = Drafter(config, runner, swept, flags.protocol or ("field" if is_free else "full"), not is_free)
    if is_free:  # its export will bar the placeholders, and the card needs those scores
        controls["as_exported"] = Drafter(config, TorchRunner(path, runner.device, like=runner), swept)
        controls["as_exported"].runner.model.bar_placeholders()
    if config.training["stage"] == "rl":
        start = (initial := StageFolder(path.parent).initial).is_file() and TorchRunner(initial, runner.device, runner)
        if start and (its := start.description(config.beam)).training["stage"] == "mle":
            own = swept if its.objectives == config.objectives else preferences(its.objectives, (), flags.grid)
            controls["mle"] = Drafter(its, start, own)
        else:
            log.info("there is no MLE checkpoint at %s, so that control is left out", initial)

    naming = replace(flags.naming, prediction_column="")
    dataset = load_run_dataset(config.training, path, flags.data, naming, needs=(), group=flags.by)
    shared = overlap(dataset, split)
    is_own = shared.own or (flags.data is None and naming == USUAL)
    results = Results(run=str(flags.run), split=split, own_data=is_own, overlap=0, warnings=shared.warnings)
    run = path.parent.parent  # it has the results of the checkpoint that stands for it; any other has its own
    last = next(filter(Path.is_file, (StageFolder(run / stage).best for stage in ("rl", "mle"))), None)
    out = (run if path == last else path.parent) / "evaluation" / (split if is_own else _folder(split, dataset.source))
    return _model(drafter, controls, dataset, shared.studies, results, out)


def open_export(flags: Flags) -> Model:
    if flags.data is None:
        raise UserError("--model needs --data: a manifest of images and their reports")

    from rrg.runtime.runner import Runner  # brings in onnxruntime

    config = exported.read_description(flags.model)
    exported.verify(flags.model)
    config, swept = (
        replace(config, beam=flags.beam or config.beam),
        preferences(config.objectives, flags.prefs, flags.grid),
    )
    drafter = Drafter(config, Runner(flags.model, flags.device), swept, flags.protocol or "full")
    reading: dict = {name: config.training[name] for name in ("sections", "frontal_only") if name in config.training}
    reading |= {"naming": replace(flags.naming, prediction_column=""), "views": config.views, "group": flags.by}
    dataset = load_dataset("custom", flags.data, needs=[flags.split] if flags.split in SPLITS else [], **reading)
    split, held_out = flags.split or ("all" if dataset.seeded else "test"), config.training.get("held_out")
    trained, warnings = [], []
    if not held_out:
        log.warning("%s cannot tell what it was trained on; export it again, or give it only new studies", flags.model)
    elif known := as_held_out(dataset, held_out):
        pairs = zip(dataset.studies, known.studies, strict=True)
        asked = [study for listed, study in pairs if split in ("all", listed.split)]
        dataset, split = known, flags.split or "test"
        if trained := [study for study in asked if study.split == "train" and split != "train"]:
            places = rows_of(one.where for one in trained)
            warnings.append(f"{len(trained):,} studies were trained on ({places}), and are left out")
        if newer := [study.where for study in asked if not study.split]:
            warnings.append(
                f"the model was trained from this table, so {len(newer):,} studies that it does not know may be of its "
                f"training patients ({rows_of(newer)}), and are left out; score other patients in a table of their own"
            )
    results = Results(run=str(flags.model), split=split, overlap=0 if held_out else None, warnings=warnings)
    out = Path("runs", Path(config.id).name, "evaluation", _folder(split, dataset.source))
    return _model(drafter, {}, dataset, trained, results, out)


def _name(source: Path) -> str:
    """Enough to know a data set by, and fit to publish on a model card."""
    return f"{source.resolve().parent.name}/{source.resolve().name}"


def _folder(split: str, source: Path) -> str:
    """A name that no evaluation on another file has."""
    digest = hashlib.sha256(bytes(source.resolve())).hexdigest()
    return "-".join([split, re.sub(r"\W+", "-", _name(source))[:60], digest[:8]])


def _model(
    drafter: Drafter, controls: dict[str, Drafter], dataset: Dataset, trained: list[Study], results: Results, out: Path
) -> Model:
    """With the split's studies, less those that it was `trained` on."""
    config, splits, left_out = drafter.config, [one for one in SPLITS if results.split in ("all", one)], set(trained)
    studies = [study for split in splits for study in dataset.splits[split] if study not in left_out]
    if len(studies) < 2:
        places = rows_of(one.where for one in trained)
        cause = f", as {len(trained):,} overlap with the training data ({places})" if trained else ""
        raise UserError(f"{dataset.source} has under two studies to score{cause}; add some, or choose another --split")
    start = controls["mle"].config.training if "mle" in controls else {}
    settings = config.training | {"precision": config.precision, "ceiling": list(config.ceiling)}
    settings |= {f"MLE {name}": value for name, value in start.items()}
    results = replace(
        results,
        **{name: config.training[name] for name in ("checkpoint_sha256", "stage", "recipe", "dataset", "cleaning")},
        settings={name: value for name, value in settings.items() if name.split()[-1] not in NO_METHOD},
        objectives=list(config.objectives),
        beam=config.beam,
        protocol=drafter.protocol,
        placeholders="barred" if drafter.barred else "free",
        data=_name(dataset.source),
        skipped=sum(dataset.missing[split] for split in splits),
        overlap=len(trained) or results.overlap,
    )
    return Model(drafter, controls, dataset, drafter.blank(studies), results, out)
