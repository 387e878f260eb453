"""Evaluate a run over a grid of preferences, beside controls that never see the image; or score any system's files.

    python evaluate.py --run runs/mimic
    python evaluate.py --predictions ours.csv --references truth.csv

Only a run needs PyTorch, so it is imported late: scoring files and --help start at once.
"""

from __future__ import annotations

import hashlib
import json
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click
from click.core import ParameterSource

from rrg import __version__, preference
from rrg.cli import PATH, Command, beam_option, device_option, pref_option
from rrg.data.loader import Loader, Reader, pixel_reader
from rrg.data.studies import SPLITS, Study
from rrg.data.tables import write_csv
from rrg.errors import UserError, log
from rrg.evaluation import controls
from rrg.evaluation.results import (
    RESULTS_FORMAT,
    Results,
    check_comparable,
    conditions,
    evaluation_folder,
    file_tables,
    read_results,
    run_tables,
)
from rrg.evaluation.scoring import Method, ReportMetric, Scorer, Text
from rrg.evaluation.steering import steering
from rrg.files import sha256, write_bytes, write_json
from rrg.metrics.labelers import LABELERS, load_labeler
from rrg.metrics.objectives import external_reward
from rrg.metrics.observations import BLANK, NEGATIVE, OBSERVATIONS, POSITIVE, UNCERTAIN
from rrg.text import default_protocol, readable, reference_tokens
from rrg.training.run_folder import StageFolder, find_checkpoint

if TYPE_CHECKING:
    from torch import Tensor

    from mpo import MPO

IMAGES_AT_ONCE = 16  # through the backbone
BEAMS_AT_ONCE = {"cpu": 384, "cuda": 1536}  # through the decoder, whose cache takes most of the memory
HEADER: Results = {"format": RESULTS_FORMAT, "version": __version__}
RUN_FLAGS = ("split", "grid", "prefs", "beam", "protocol", "data", "compare", "out")
FILE_FLAGS = ("predictions", "references", "text", "pretokenized", "save_labels")
CSV_LABELS = {POSITIVE: 1, NEGATIVE: 0, UNCERTAIN: -1, BLANK: ""}

Weights = Sequence[tuple[float, ...]]


@click.command(cls=Command)
@click.option("--run", type=PATH, help="A run folder, a stage's folder or a checkpoint.")
@click.option("--split", type=click.Choice(SPLITS), default="test", help="The studies to evaluate on.")
@click.option("--grid", type=float, default=0.2, help="Every preference whose weights are multiples of this.")
@pref_option
@beam_option
@click.option(
    "--protocol",
    type=click.Choice(["field", "full"]),
    help="References cut and mapped to <unk>, or whole.  [default: field for a model trained with --text r2gen]",
)
@click.option("--data", type=PATH, help="The data set's folder or file.  [default: the run's]")
@click.option("--compare", type=PATH, multiple=True, help="An evaluated run to add to the plot. May be repeated.")
@click.option("--out", type=PATH, help="The folder for results, reports and plot.  [default: RUN/evaluation/SPLIT]")
@click.option("--predictions", type=PATH, help="Instead of a run: reports, one a line, or CSV or JSON Lines with ids.")
@click.option("--references", type=PATH, help="Files: the true reports, in any of the same forms.")
@click.option(
    "--text",
    type=click.Choice(["clinical", "r2gen-iu", "r2gen-mimic"]),
    default="clinical",
    help="Files: the cleaning.",
)
@click.option("--pretokenized", is_flag=True, help="Files: split on white space, and clean nothing.")
@click.option("--save-labels", type=PATH, help="Files: write the predictions' 14 labels to this CSV.")
@click.option("--labeler", type=click.Choice(LABELERS), help="[default: the run's; rules for files]")
@click.option("--uncertain", type=click.Choice(["negative", "positive"]), default="negative", help="How it counts.")
@click.option("--meteor", is_flag=True, help="Add METEOR 1.5, which needs Java.")
@click.option("--radcliq", is_flag=True, help="Add RadCliQ, even where it is not an objective.")
@click.option("--json", "as_json", is_flag=True, help="Print one JSON object instead of tables.")
@device_option
def main(run: Path | None, as_json: bool, **flags: Any) -> None:
    """Evaluate a run over a grid of preferences, beside image-blind controls. Or score files of reports."""
    check_flags()
    metrics = Metrics(*(flags[name] for name in ("labeler", "uncertain", "meteor", "radcliq", "device")))
    if run:
        results = evaluate_run(run, metrics, **{name: flags[name] for name in RUN_FLAGS})
    else:
        results = score_files(metrics, **{name: flags[name] for name in FILE_FLAGS})
    if as_json:
        print(json.dumps(results, allow_nan=False))
    else:
        print(conditions(results), *(run_tables if run else file_tables)(results), sep="\n\n")
    for warning in results.get("warnings", ()):
        log.warning("%s", warning)


def check_flags() -> None:
    """A flag that would have no effect is a mistake."""
    context = click.get_current_context()
    given = {
        option.name: option.opts[0]
        for option in context.command.params
        if option.name and context.get_parameter_source(option.name) is not ParameterSource.DEFAULT
    }
    if "run" not in given and not {"predictions", "references"} <= given.keys():
        raise click.UsageError("give --run, or both --predictions and --references")
    clashes = [("run", name) for name in FILE_FLAGS] + [("predictions", name) for name in RUN_FLAGS]
    for first, second in [*clashes, ("grid", "prefs"), ("text", "pretokenized")]:
        if first in given and second in given:
            raise click.UsageError(f"{given[second]} does not go with {given[first]}; leave one out")


@dataclass
class Metrics:
    """The flags that say how to score, for runs and files alike."""

    labeler: str | None
    uncertain: str
    meteor: bool
    radcliq: bool
    device: str

    def load(self, default_labeler: str, objectives: Sequence[str] = ()) -> Method:
        """Whatever is missing shows here, before the long part."""
        labeler, radcliq = self.labeler or default_labeler, self.radcliq or "radcliq" in objectives
        if self.device != "cpu" and (labeler == "chexbert" or radcliq or self.device == "cuda"):
            from rrg.training.processes import torch_device

            self.device = torch_device(self.device).type
        extras = [own_metric(name) for name in objectives if ":" in name]
        if radcliq:
            from rrg.metrics.radcliq import RadCliQ

            extras.append(RadCliQ(self.device))
        return Method(load_labeler(labeler, self.device), self.uncertain, extras, self.meteor)


def own_metric(name: str) -> ReportMetric:
    reward = external_reward(name)
    return lambda hypotheses, references: {name: reward(hypotheses, references)}


def score_files(
    metrics: Metrics, predictions: Path, references: Path, text: str, pretokenized: bool, save_labels: Path | None
) -> Results:
    from rrg.evaluation.predictions import align

    _, *texts = align(predictions, references)
    if save_labels and save_labels.exists() and any(map(save_labels.samefile, (predictions, references))):
        raise UserError(f"--save-labels would overwrite the reports in {save_labels}; name another file")
    cleaning = "none" if pretokenized else text
    made, true = ([Text.of_text(report, cleaning) for report in side] for side in texts)
    method = metrics.load("rules")
    scorer = Scorer(true, method)
    if save_labels:
        write_csv(save_labels, OBSERVATIONS, ([CSV_LABELS[status] for status in row] for row in scorer.labels(made)))
    header = HEADER | {"studies": len(made), "protocol": "full", "cleaning": cleaning}
    return header | method.description | scorer(made).row


def evaluate_run(
    run: Path,
    metrics: Metrics,
    split: str,
    grid: float,
    prefs: Sequence[str],
    beam: int,
    protocol: str | None,
    data: Path | None,
    compare: Sequence[Path],
    out: Path | None,
) -> Results:
    checkpoint = find_checkpoint(run)
    others = {str(place): read_results(place, split) for place in compare}

    from mpo import MPO
    from rrg.data.datasets import load_dataset
    from rrg.training.processes import torch_device

    digest, model = sha256(checkpoint), MPO.load(checkpoint)
    config, settings = model.config, model.origin.get("settings")
    if not settings:
        raise UserError(f"{checkpoint} does not say what it was trained on; give a checkpoint that train.py wrote")
    objectives, protocol = config.objectives, protocol or default_protocol(config.cleaning)
    weights = preference.parse_all(prefs, objectives) if prefs else preference.grid(len(objectives), grid)
    data = data or Path(settings["data"])
    if not data.exists():  # or a missing synthetic set would be drawn afresh
        raise UserError(f"the data set {data} does not exist; name its place with --data")
    dataset = load_dataset(settings["dataset"], data, views=config.views, sections=settings["sections"])
    if len(studies := dataset.splits[split]) < 2:
        raise UserError(f"the {split} split of {data} has fewer than two usable studies; choose another --split")
    metrics.device = torch_device(metrics.device).type
    method = metrics.load(settings["labeler"], objectives)

    @cache
    def reference(study: Study) -> Text:
        tokens = reference_tokens(study.report, config.cleaning, model.vocabulary, config.max_length, protocol)
        return Text.of_tokens(tokens)

    results: Results = {
        **HEADER,
        "run": str(run),
        "checkpoint_sha256": digest,
        **{name: settings[name] for name in ("stage", "recipe", "dataset")},
        "objectives": list(objectives),
        "beam": beam,
        "split": split,
        "references_sha256": fingerprint([(study.id, reference(study).text) for study in studies]),
        "protocol": protocol,
        "cleaning": config.cleaning,
        **method.description,
    }
    for name, other in others.items():
        check_comparable(results, other, name)
    out = out or evaluation_folder(checkpoint, split)
    out.mkdir(parents=True, exist_ok=True)

    read, reports, before = decode(model.to(metrics.device), mle_model(checkpoint, model), studies, weights, beam)
    scorer = Scorer([reference(study) for study in read], method)
    training = [reference(study) for study in controls.training_sample(dataset.splits["train"])]
    barred = set(model.vocabulary.decode(model.barred.nonzero().flatten().tolist()))
    constants = controls.fixed_reports(training, scorer.findings, objectives, barred)
    preferences = [dict(zip(objectives, row, strict=True)) for row in weights]
    results |= {"studies": len(read), "skipped": len(studies) - len(read)}
    results |= judge(scorer, preferences, reports, before, constants)
    for name, other in others.items():
        check_comparable(results, other, name)  # again, now that the number of readable studies is known
    save(out, results, others, read, reports, scorer, pixel_reader(read, config.views, config.preprocessing))
    return results


def fingerprint(references: list[tuple[str, str]]) -> str:
    return hashlib.sha256(json.dumps(sorted(references)).encode()).hexdigest()


def mle_model(checkpoint: Path, model: MPO) -> MPO | None:
    """The checkpoint from which the RL stage started."""
    from mpo import MPO

    if model.origin["settings"]["stage"] != "rl":
        return None
    initial = StageFolder(checkpoint.parent).initial
    if initial.is_file() and (start := MPO.load(initial)).origin["settings"]["stage"] == "mle":
        return start.to(model.device)
    log.info("there is no MLE checkpoint at %s, so that control is left out", initial)
    return None


def decode(
    model: MPO, mle: MPO | None, studies: Sequence[Study], weights: Weights, beam: int
) -> tuple[list[Study], list[list[Text]], list[Text]]:
    """The readable studies, their reports at each preference, and the MLE model's. Each image is encoded once."""
    import torch
    from tqdm import tqdm

    loader = Loader(studies, pixel_reader(studies, model.config.views, model.config.preprocessing))
    same_backbone = mle and all(map(torch.equal, *(one.extractor.state_dict().values() for one in (model, mle))))
    read: list[Study] = []
    reports: list[list[Text]] = [[] for _ in weights]
    before: list[Text] = []
    with torch.inference_mode(), tqdm(desc="decoding", total=len(studies), unit="study", disable=None) as progress:
        for indices, inputs in loader.in_order(IMAGES_AT_ONCE):
            pixels = torch.from_numpy(inputs).to(model.device)
            features = model.features(pixels)
            for column, more in zip(reports, generate(model, features, weights, beam), strict=True):
                column += more
            if mle:
                equal = [preference.uniform(len(mle.config.objectives))]
                before += generate(mle, features if same_backbone else mle.features(pixels), equal, beam)[0]
            read += [studies[index] for index in indices]
            progress.update(indices[-1] + 1 - progress.n)
    if len(read) < 2:
        raise UserError("fewer than two studies of this split can be read; check the files named above")
    return read, reports, before


def generate(model: MPO, features: Tensor, weights: Weights, beam: int) -> list[list[Text]]:
    """The reports at each preference. To bound the memory, a larger grid takes fewer images at a time."""
    searches = BEAMS_AT_ONCE[model.device.type] // beam
    columns = []
    for start in range(0, len(weights), searches):
        some = weights[start : start + searches]
        rows = [row for part in features.split(searches // len(some)) for row in model.generate(part, some, beam)]
        for found in zip(*rows, strict=True):
            columns.append([Text.of_tokens(model.vocabulary.decode(one.ids), cut=not one.finished) for one in found])
    return columns


def judge(
    scorer: Scorer,
    preferences: list[dict[str, float]],
    reports: list[list[Text]],
    before: list[Text],
    constants: dict[str, Text],
) -> Results:
    """Score the grid and the controls, and say whether the model earns its scores by looking at the image."""
    from tqdm import tqdm

    shuffles = 1 if scorer.method.extras else controls.SHUFFLES  # learned metrics take a long time over each pair
    grid, shuffled = [], []
    for column in tqdm(reports, desc="scoring", unit="preference", disable=None):
        grid.append(scorer(column))
        shuffled.append(controls.shuffled(column, scorer, shuffles))
    fixed = [scorer([report] * len(scorer.references)) for report in constants.values()]

    rows, shuffled_rows = (
        [{"preference": weights} | scored.row for weights, scored in zip(preferences, side, strict=True)]
        for side in (grid, shuffled)
    )
    fixed_rows = [
        {"built_for": name, "report": readable(report.tokens)} | scored.row
        for (name, report), scored in zip(constants.items(), fixed, strict=True)
    ]
    comparisons = controls.compare(preferences, grid, shuffled, fixed)
    return {
        "shuffles": shuffles,
        "grid": rows,
        "controls": {
            "fixed_reports": fixed_rows,
            "shuffled_images": shuffled_rows,
            "mle": scorer(before).row if before else None,
        },
        "steering": steering(rows, list(preferences[0])),
        "comparisons": comparisons,
        "warnings": controls.blind_warnings(comparisons),
    }


def save(
    out: Path,
    results: Results,
    others: dict[str, Results],
    studies: list[Study],
    reports: list[list[Text]],
    scorer: Scorer,
    pixels: Reader,
) -> None:
    """Each file is replaced whole, and nothing else in the folder is touched."""
    from rrg.evaluation.page import Sample, page, sample_indices
    from rrg.evaluation.plot import pareto_png

    references = scorer.references
    samples = [
        Sample(studies[index].id, pixels(index), references[index], [column[index] for column in reports])
        for index in sample_indices(scorer.true)
    ]
    preferences = [
        ",".join(f"{name}={weight:g}" for name, weight in row["preference"].items()) for row in results["grid"]
    ]
    lines = (
        (study.id, weights, report.text, reference.text)
        for weights, column in zip(preferences, reports, strict=True)
        for study, report, reference in zip(studies, column, references, strict=True)
    )
    write_csv(out / "reports.csv", ("id", "preference", "prediction", "reference"), lines)
    write_json(out / "results.json", results)
    write_bytes(out / "pareto.png", plot := pareto_png(results, others))
    write_bytes(out / "index.html", page(results, plot, samples, scorer).encode(errors="replace"))
    log.info("wrote results.json, reports.csv, pareto.png and index.html to %s", out)


if __name__ == "__main__":
    main()
