"""Evaluate a model over a grid of preferences, beside controls that never see the image; or score any system's files.

    python evaluate.py --run runs/mimic
    python evaluate.py --model model --data site/manifest.csv
    python evaluate.py --predictions ours.csv --references truth.csv
    python evaluate.py --seeds runs/mimic-seed*
    python evaluate.py --table runs/mimic-seed* runs/mimic-paper --latex

Only --run needs PyTorch, and files need neither the plot's libraries nor onnxruntime, so those are imported late.
"""

import json
import re
from collections.abc import Mapping, Sequence
from importlib.util import find_spec
from itertools import compress
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import click
from click.core import ParameterSource

from rrg.cli import PATH, Command, beam_option, device_option, pref_option, section
from rrg.core.errors import UserError, log
from rrg.core.files import write_bytes, write_json
from rrg.core.observations import BLANK, NEGATIVE, OBSERVATIONS, POSITIVE, UNCERTAIN
from rrg.core.vocabulary import Vocabulary, indication_ids
from rrg.data.manifests import STUDY_COLUMNS
from rrg.data.naming import scoring_options
from rrg.data.studies import SPLITS, Study
from rrg.data.tables import write_csv
from rrg.evaluation import controls
from rrg.evaluation import results as saved
from rrg.evaluation.comparing import against, judge, paired
from rrg.evaluation.drafts import Draft, Drafter, draft_all
from rrg.evaluation.findings import seeing
from rrg.evaluation.predictions import Pair, Pairs, align
from rrg.evaluation.results import Results
from rrg.evaluation.scoring import Method, ReportMetric, Scored, Scorer, Text
from rrg.evaluation.subjects import Subject, open_export, open_run
from rrg.evaluation.tables import conditions, file_tables, paper_table, summary
from rrg.metrics.objectives import external_reward
from rrg.reading.labelers import LABELERS, load_labeler
from rrg.reading.language import language_warning
from rrg.reading.text import CLEANING, readable
from rrg.runtime import exported

SCORING_FLAGS = ("compare", "labeler", "uncertain", "meteor", "radcliq", "metrics", "by", "out")
READING_FLAGS = ("device", "id_column", "report_column")
GRID_FLAGS = ("split", "grid", "beam", "data", "image_column", "image_root")
FILE_FLAGS = ("references", "text", "pretokenized", "save_labels", "prediction_column")
MODES = {  # the flag that chooses what is done, and those that go with it
    "tuned": ("model", "sensitivity", "labeler", "uncertain", *GRID_FLAGS, *READING_FLAGS),
    "run": ("prefs", "protocol", *GRID_FLAGS, *READING_FLAGS, *SCORING_FLAGS),
    "model": ("prefs", "protocol", *GRID_FLAGS, *READING_FLAGS, *SCORING_FLAGS),
    "seeds": ("runs", "split"),
    "table": ("runs", "split", "prefs", "latex"),
    "predictions": (*FILE_FLAGS, *READING_FLAGS, *SCORING_FLAGS),
}
DATE_COLUMNS = ("study_date", "exam_date", "date", "report_date", "signed_date", "signed_at", "signed")
CSV_LABELS = {POSITIVE: 1, NEGATIVE: 0, UNCERTAIN: -1, BLANK: ""}
MAX_GROUPS = 50

Flags = SimpleNamespace  # the options of main, by name
Drafts = Mapping[Study, Draft]


@click.command(cls=Command)
@section("What to evaluate (one of these)")
@click.option("--run", type=PATH, help="A run folder, a stage's folder or a checkpoint.")
@click.option("--model", type=PATH, help="An exported folder, on --data and without PyTorch.")
@click.option("--predictions", type=PATH, help="Any system's reports: one a line, or CSV or JSON Lines with ids.")
@click.option("--seeds", is_flag=True, help="The mean and range of the evaluated RUNS.")
@click.option("--table", is_flag=True, help="One Markdown table of the evaluated RUNS, at --pref.")
@click.option("--latex", is_flag=True, help="That table in LaTeX.")
@click.argument("runs", nargs=-1, type=PATH)
@section("A run or an export")
@click.option("--data", type=PATH, help="The data set's folder or file.  [default: the run's]")
@click.option("--split", type=click.Choice([*SPLITS, "all"]), help="[default: test; all for --model if there is none]")
@click.option("--grid", type=float, default=0.2, help="Every preference whose weights are multiples of this.")
@pref_option
@beam_option
@click.option(
    "--protocol",
    type=click.Choice(["field", "full"]),
    help="References cut and mapped to <unk>, or whole.  [default: field for a model trained with --text r2gen]",
)
@section("An export's operating points")
@click.option("--sensitivity", metavar="FINDING=SHARE", multiple=True, help="Such as Pneumothorax=0.9. Repeatable.")
@click.option("--tuned", type=PATH, help="A new folder for a copy of --model that reaches those on --data.")
@section("Files")
@click.option("--references", type=PATH, help="The true reports, in any of the forms of --predictions.")
@click.option("--text", type=click.Choice(["clinical", "r2gen-iu", "r2gen-mimic"]), help="[default: clinical]")
@click.option("--pretokenized", is_flag=True, help="Split on white space, and clean nothing.")
@click.option("--save-labels", type=PATH, help="Write the predictions' 14 labels to this CSV.")
@section("Columns")
@scoring_options
@section("Scores")
@click.option("--compare", type=PATH, multiple=True, help="An evaluated run, or other predictions. May be repeated.")
@click.option("--labeler", type=click.Choice(LABELERS), help="[default: the run's; rules for an export or files]")
@click.option("--uncertain", type=click.Choice(["negative", "positive"]), default="negative", help="How it counts.")
@click.option("--meteor", is_flag=True, help="Add METEOR 1.5, which needs Java.")
@click.option("--radcliq", is_flag=True, help="Add RadCliQ, even where it is not an objective.")
@click.option("--metric", "metrics", metavar="MODULE:FUNCTION", multiple=True, help="Add your own. May be repeated.")
@click.option("--by", metavar="COLUMN", default="", show_default=False, help="Also score each of its values alone.")
@click.option("--out", type=PATH, help="The folder for the results.  [default: RUN/evaluation/SPLIT; none for files]")
@click.option("--json", "as_json", is_flag=True, help="Print one JSON object instead of tables.")
@device_option
def main(as_json: bool, **given: Any) -> None:
    """Evaluate a run or an export over a grid of preferences, beside image-blind controls. Or score report files."""
    check_flags()
    flags = Flags(**given)
    needs = ["jinja2", "matplotlib", "scipy"] if flags.run or flags.model or (flags.by and flags.out) else []
    if lacking := [name for name in (["onnx", "scipy"] if flags.tuned else needs) if not find_spec(name)]:
        raise UserError(f"this needs {', '.join(lacking)}; install mpo-rrg[evaluate]")
    if flags.table:
        results = saved.side_by_side(saved.read_runs(flags.runs, flags.split or "test"), flags.prefs)
    elif flags.seeds:
        results, tables = saved.over_seeds(saved.read_runs(flags.runs, flags.split or "test")), summary
    elif flags.tuned:
        from rrg.exporting.tuning import parse_targets, tune, tuning_tables

        targets, tables = parse_targets(flags.sensitivity), tuning_tables
        results = tune(flags.model, flags.tuned, open_export(flags), targets, load_method(flags))
    elif flags.predictions:
        results, tables = score_files(flags), file_tables
    else:
        results, tables = evaluate_model(flags), summary
    if as_json:
        print(json.dumps(results, allow_nan=False))
    elif flags.table:
        print(paper_table(results, flags.latex))
    else:
        print(conditions(results), *tables(results), sep="\n\n")
    for warning in results["warnings"]:
        log.warning("%s", warning)


def check_flags() -> None:
    """A flag that would have no effect is a mistake."""
    context = click.get_current_context()
    given = {
        option.name: option.opts[0] if option.name != "runs" else "an argument without a flag"
        for option in context.command.params
        if option.name and context.get_parameter_source(option.name) is ParameterSource.COMMANDLINE
    }
    mode = next((name for name in MODES if name in given), None)
    if mode is None or (mode == "predictions" and "references" not in given):
        raise click.UsageError("give --run, --model, --seeds, --table, or both --predictions and --references")
    if {"tuned", "sensitivity"} & given.keys() and not {"tuned", "model"} <= given.keys():
        raise click.UsageError("operating points need both --model and --tuned, a new folder for the tuned copy")
    clashes = [(mode, name) for name in given if name not in (mode, "as_json", *MODES[mode])]
    for first, second in [*clashes, ("grid", "prefs"), ("latex", "as_json"), ("text", "pretokenized")]:
        if first in given and second in given:
            raise click.UsageError(f"{given[second]} does not go with {given[first]}; leave one out")


def load_method(flags: Flags, default_labeler: str = "rules", objectives: Sequence[str] = ()) -> Method:
    """Whatever is missing shows here, before the long part."""
    labeler, radcliq = flags.labeler or default_labeler, flags.radcliq or "radcliq" in objectives
    learned, device = labeler == "chexbert" or radcliq, flags.device
    if learned and not find_spec("torch"):
        raise UserError("CheXbert and RadCliQ need PyTorch; install mpo-rrg[train], or use --labeler rules alone")
    if (learned and device != "cpu") or (flags.predictions and device == "cuda"):
        from rrg.training.processes import torch_device

        device = torch_device(device).type
    if malformed := [name for name in flags.metrics if ":" not in name]:
        raise UserError(f"--metric {malformed[0]} names no function; write it as module:function")
    extras = [own_metric(name) for name in dict.fromkeys([*objectives, *flags.metrics]) if ":" in name]
    if radcliq:
        from rrg.metrics.radcliq import RadCliQ

        extras.append(RadCliQ(device))
    return Method(load_labeler(labeler, device), flags.uncertain, extras, flags.meteor)


def own_metric(name: str) -> ReportMetric:
    reward = external_reward(name)
    return lambda hypotheses, references: {name: reward(hypotheses, references)}


def score_files(flags: Flags) -> Results:
    """One row of scores; or a grid of them, where the file has reports at several preferences."""
    files = flags.predictions, flags.references
    cleaning = CLEANING if flags.text in (None, "clinical") else flags.text
    if flags.pretokenized or (not flags.text and all(map(saved.is_saved_reports, files))):
        cleaning = "none"
    aligned = align(*files, cleaning, flags.naming)
    log.info("scoring %s", aligned.reading)
    studies = {pair.rows[1]: index for index, pair in enumerate(aligned.pairs)}  # a pair of each, by its reference
    patients = aligned.column("patient", *STUDY_COLUMNS["patient"])
    references = [aligned.pairs[index].reference for index in studies.values()]
    scorer = Scorer(references, load_method(flags), patients and [patients[index] for index in studies.values()])
    if flags.save_labels:
        save_labels(flags.save_labels, aligned.pairs, scorer, (*files, *flags.compare))

    def table(pairs: list[Pair]) -> tuple[list[str], list[list[Text]]]:
        """The preferences, and each study's reports at them."""
        reports = {(pair.rows[1], pair.preference): pair.prediction for pair in pairs}
        if flags.compare and reports.keys() != {(row, "") for row in studies}:
            raise UserError("--compare takes files with one report for each of the same studies; keep one preference")
        preferences = list(dict.fromkeys(pair.preference for pair in pairs))
        return preferences, [[reports[row, at] for at in preferences] for row in studies]

    preferences, reports = table(aligned.pairs)
    grid = scorer.sweep(preferences, reports)
    results: Results = saved.HEADER | {"studies": len(studies), "protocol": "full", "cleaning": cleaning}
    results |= {"unsigned": aligned.unsigned, "reading": aligned.reading, "warnings": aligned.warnings}
    results |= scorer.method.description | {"paired": [], "by": None}
    if len(grid) > 1:
        results["grid"] = [scored.row for scored in grid]
    else:
        results |= {key: value for key, value in grid[0].row.items() if key != "preference"}
    for path in flags.compare:
        rival = align(path, flags.references, cleaning, flags.naming)
        (theirs,) = scorer.sweep(*table(rival.pairs), skip_meteor=True)
        results["paired"] += [paired(score, grid[0], theirs) | {"control": str(path)} for score in theirs.resampled]
        for warning in sorted(set(rival.warnings) - set(aligned.warnings)):
            log.warning("%s: %s", path, warning)
    if flags.by:
        cells = aligned.column(flags.by) or months(aligned, flags.by)
        names, drafts = [cells[index] for index in studies.values()], list(map(Draft, reports))
        check_groups(names)
        results["by"] = {"column": flags.by, "groups": by_group(names, preferences, drafts, scorer)}
    if flags.out:
        write_json(flags.out / "results.json", results)
    if flags.out and flags.by:
        from rrg.evaluation.plot import trend_png

        write_bytes(flags.out / "trend.png", trend_png(results["by"]))
    return results


def months(aligned: Pairs, column: str) -> list[str]:
    if column.lower() != "month" or not (dates := aligned.column(*DATE_COLUMNS)):
        raise UserError(f"neither file has a column named {column!r}; add it, or for --by month a column date")
    found = {date: re.match(r"((?:19|20)\d\d)[-/.]?(0[1-9]|1[0-2])", date) for date in dates if date}
    if not all(found.values()):
        raise UserError("cannot tell the month of every date; write dates as 2025-01-31, or add a column month")
    return ["-".join(match.groups()) if (match := found.get(date)) else "" for date in dates]


def save_labels(path: Path, pairs: list[Pair], scorer: Scorer, inputs: Sequence[Path]) -> None:
    if path.exists() and any(map(path.samefile, inputs)):
        raise UserError(f"--save-labels would overwrite the reports in {path}; name another file")
    keys = ("id", "preference") if any(pair.preference for pair in pairs) else ("id",)
    labelled = zip(scorer.labels([pair.prediction for pair in pairs]), pairs, strict=True)
    write_csv(path, [*OBSERVATIONS, *keys], ([*map(CSV_LABELS.get, row), *pair[: len(keys)]] for row, pair in labelled))


def evaluate_model(flags: Flags) -> Results:
    subject = open_run(flags) if flags.run else open_export(flags)
    drafter, out = subject.drafter, flags.out or subject.out
    method = load_method(flags, subject.labeler, subject.objectives)
    results = describe(subject, flags) | method.description
    paths = {str(other): find_other(other, subject, flags) for other in flags.compare}
    others = {name: saved.read_results(path, subject.split) for name, path in paths.items()}
    for name, other in others.items():
        saved.check_comparable(results, other, name)
    out.mkdir(parents=True, exist_ok=True)

    drafted = draft_all({"model": drafter} | subject.controls, subject.studies, subject.studies)
    drafts, studies = drafted["model"], list(drafted["model"])
    results |= count(subject, studies)
    scorer = subject.scorer(studies, results["protocol"], method)
    grid = scorer.sweep(drafter.preferences, reports_of(drafts))
    mle = scorer.sweep(subject.controls["mle"].preferences, reports_of(drafted["mle"])) if "mle" in drafted else []
    judged = judge(grid, *blind_controls(subject, drafter, drafts, scorer, results["protocol"]), mle)
    results |= judged | {"warnings": results["warnings"] + judged["warnings"]}
    results |= seeing(list(drafts.values()), drafter.preferences, scorer)
    groups = flags.by and by_group([one.group for one in studies], drafter.preferences, list(drafts.values()), scorer)
    results["by"] = {"column": flags.by, "groups": groups} if groups else None
    results["as_exported"] = as_exported(subject, drafted["as_exported"], method) if "as_exported" in drafted else None

    for name, other in others.items():
        saved.check_comparable(results, other, name)  # again, now that the readable studies and the scores are known
        preferences = [row["preference"] for row in other["grid"]]
        if theirs := saved.read_reports(paths[name], [study.id for study in studies], preferences):
            results["paired"] += against(grid, {name: scorer.sweep(preferences, theirs, skip_meteor=True)})
    save(out, results, others, drafter, drafts, scorer)
    return results


def find_other(place: Path, subject: Subject, flags: Flags) -> Path:
    """The results of what --compare names. An export that has none on these studies gets them first."""
    if (place / exported.DESCRIPTION).is_file():
        source = subject.dataset.source
        theirs = {"run": None, "model": place, "data": source, "split": subject.split, "compare": (), "out": None}
        place = saved.export_folder(exported.read_description(place).id, subject.split, source)
        if not (place / "results.json").is_file():
            evaluate_model(Flags(**vars(flags) | theirs))
    return saved.find_results(place, subject.out.name)


def reports_of(drafts: Drafts) -> list[Sequence[Text]]:
    return [draft.reports for draft in drafts.values()]


def describe(subject: Subject, flags: Flags) -> Results:
    """What is scored, and how."""
    config, studies, free = subject.drafter.config, subject.studies, "as_exported" in subject.controls
    if len(studies) < 2:
        raise UserError(f"{subject.dataset.source} has under two such studies; add some, or choose another --split")
    check_groups([study.group for study in studies])
    start = subject.controls["mle"].config.training if "mle" in subject.controls else {}
    settings = (
        config.training
        | {"precision": config.precision, "ceiling": list(config.ceiling)}
        | {f"MLE {name}": start[name] for name in start}
    )
    protocol = flags.protocol or ("field" if free else "full")
    references = [reference.text for reference in subject.references(studies, protocol)]
    foreign = language_warning([study.report for study in studies])
    return {
        **saved.HEADER,
        "run": str(flags.run or flags.model),
        **{name: config.training[name] for name in ("checkpoint_sha256", "stage", "recipe", "dataset", "cleaning")},
        "settings": {name: value for name, value in settings.items() if name.split()[-1] not in saved.NO_METHOD},
        "objectives": list(config.objectives),
        "beam": flags.beam,
        "data": saved.data_name(subject.dataset.source),
        "own_data": subject.own_data,
        "split": subject.split,
        "overlap": subject.overlap,
        "references_sha256": saved.fingerprint(zip((study.id for study in studies), references, strict=True)),
        "protocol": protocol,
        "placeholders": "free" if free else "barred",
        "warnings": [*subject.warnings, foreign] if foreign else subject.warnings,
    }


def count(subject: Subject, studies: Sequence[Study]) -> Results:
    """The studies that were read and skipped, and the share whose indication has a word that the model knows."""
    config = subject.drafter.config
    listed = len(subject.studies) + sum(subject.dataset.missing[split] for split in subject.splits)
    ids = indication_ids([study.indication for study in studies], Vocabulary(config.vocabulary), config.indication)
    share = float(ids.any(1).mean()) if config.indication else None
    return {"studies": len(studies), "skipped": listed - len(studies), "with_indication": share}


def blind_controls(
    subject: Subject, drafter: Drafter, drafts: Drafts, scorer: Scorer, protocol: str
) -> tuple[list[Scored], list[Scored], int]:
    """The scores of the fixed reports, the grid on shuffled images, and the number of shuffles."""
    vocabulary, studies = Vocabulary(drafter.config.vocabulary), list(drafts)
    free = drafter is subject.drafter and "as_exported" in subject.controls
    barred = set() if free else set(vocabulary.decode(vocabulary.placeholders()))
    # Without a training split, the scored studies serve, which only makes that control stronger.
    training = (subject.split != "all" and subject.dataset.splits["train"]) or subject.studies
    sample = subject.references(controls.training_sample(training), protocol)
    fixed = [
        scorer([report] * len(studies)).named(built_for=name, report=readable(report.tokens))
        for name, report in controls.fixed_reports(sample, scorer.findings, drafter.config.objectives, barred).items()
    ]
    if not drafter.config.indication:
        shuffles = 1 if scorer.method.extras else controls.SHUFFLES  # learned metrics take a long time over each pair
        return fixed, controls.shuffled(scorer, drafter.preferences, reports_of(drafts), shuffles), shuffles
    # Moving the reports would move their indications too, so the model writes again.
    pictured = [studies[index] for index in controls.derangement(len(studies), 0)]
    shuffled = draft_all({"shuffled": drafter}, studies, pictured)["shuffled"]
    if len(shuffled) < len(studies):
        raise UserError("an image that was read a moment ago can no longer be; check the data's disk")
    return fixed, scorer.sweep(drafter.preferences, reports_of(shuffled), skip_meteor=True), 1


def as_exported(subject: Subject, drafts: Drafts, method: Method) -> Results:
    """With placeholders barred, against whole references. The model card holds these scores."""
    drafter, scorer = subject.controls["as_exported"], subject.scorer(list(drafts), "full", method)
    grid = scorer.sweep(drafter.preferences, reports_of(drafts), skip_meteor=True)
    judged = judge(grid, *blind_controls(subject, drafter, drafts, scorer, "full"))
    return {"protocol": "full", "placeholders": "barred"} | judged


def check_groups(names: Sequence[str]) -> None:
    if (groups := len(set(names))) > MAX_GROUPS:
        raise UserError(f"the column of --by has {groups:,} values; name one of at most {MAX_GROUPS}")


def by_group(names: Sequence[str], preferences: Sequence[Any], drafts: Sequence[Draft], scorer: Scorer) -> Results:
    """Each group of studies alone. Numbers and dates are sorted, and words keep the order in which they first come."""
    groups = {}
    for name in sorted(dict.fromkeys(names), key=lambda name: name.zfill(12) if name[:1].isdigit() else ""):
        members = [one == name for one in names]
        some, own = list(compress(drafts, members)), scorer.among(members)
        grid = [scored.row for scored in own.sweep(preferences, (one.reports for one in some), skip_meteor=True)]
        groups[name or "(blank)"] = {"studies": len(some), "grid": grid} | seeing(some, preferences, own)
    return groups


def save(out: Path, results: Results, others: Results, drafter: Drafter, drafts: Drafts, scorer: Scorer) -> None:
    """Each file is replaced whole, and nothing else in the folder is touched."""
    from rrg.evaluation import page, plot

    saved.write_reports(out, [study.id for study in drafts], drafter.preferences, reports_of(drafts), scorer.references)
    write_json(out / "results.json", results)
    write_bytes(out / "pareto.png", pareto := plot.pareto_png(results, others))
    write_bytes(out / "index.html", page.page(results, pareto, drafts, scorer, drafter.config).encode(errors="replace"))
    log.info("wrote results.json, reports.csv, pareto.png and index.html to %s", out)


if __name__ == "__main__":
    main()
