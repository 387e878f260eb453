"""Evaluate a model over a grid of preferences, beside controls that never see the image; or score any system's files.

    python evaluate.py --run runs/mimic
    python evaluate.py --model model --data site/manifest.csv
    python evaluate.py --predictions ours.csv --references truth.csv
    python evaluate.py --seeds runs/mimic-seed*
    python evaluate.py --table runs/mimic-seed* theirs.csv --latex

Only --run needs PyTorch, and files need neither the plot's libraries nor onnxruntime, so those are imported late.
"""

import gc
import json
import os
import sys
from contextlib import redirect_stdout
from dataclasses import replace
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import click
from click.core import ParameterSource

from rrg.cli import PATH, Command, device_option, pref_option, section
from rrg.core.errors import UserError, log
from rrg.core.files import write_bytes, write_json
from rrg.core.limits import MAX_BEAM
from rrg.core.observations import BLANK, NEGATIVE, OBSERVATIONS, POSITIVE, UNCERTAIN
from rrg.data.naming import USUAL, scoring_options
from rrg.data.studies import SPLITS
from rrg.data.tables import has_columns, write_csv
from rrg.evaluation import results as saved
from rrg.evaluation import seeds, tables
from rrg.evaluation.controls import blind_controls
from rrg.evaluation.drafts import Drafts
from rrg.evaluation.files import PREDICTIONS, REFERENCES, Listing, pair, read_listing
from rrg.evaluation.findings import seeing
from rrg.evaluation.groups import by_group, means_reader
from rrg.evaluation.method import labeler_for, load_method
from rrg.evaluation.models import Flags, Model, open_export, open_run
from rrg.evaluation.results import REPORTS, RESULTS, Results
from rrg.evaluation.scoring import Method, Scored, Scorer
from rrg.evaluation.steering import against, judge
from rrg.metrics.objectives import OF_FINDINGS
from rrg.reading.labelers import LABELERS
from rrg.reading.language import language_warning
from rrg.reading.text import CLEANING
from rrg.runtime import exported

READING = ("device", "id_column", "report_column")
OF_A_MODEL = (*READING, "split", "grid", "beam", "data", "image_column", "image_root", "labeler", "uncertain")
SCORING = ("compare", "meteor", "radcliq", "metrics", "by", "out", "pretokenized", "prediction_column")
MODES = {  # the flag that chooses what is done, and those that go with it
    "tuned": ("model", "sensitivity", "urgent", *OF_A_MODEL),
    **dict.fromkeys(("run", "model"), ("prefs", "protocol", *OF_A_MODEL, *SCORING)),
    "seeds": ("runs", "split"),
    "table": ("runs", "split", "prefs", "latex", "metrics", "pretokenized", "prediction_column", *READING),
    "predictions": ("references", "text", "save_labels", "image_column", "labeler", "uncertain", *READING, *SCORING),
}
CSV_LABELS = {POSITIVE: 1, NEGATIVE: 0, UNCERTAIN: -1, BLANK: ""}
MAX_GROUPS = 200

Outcome = tuple[Results, list[Any]]  # with what the terminal gets


@click.command(cls=Command)
@section("What to evaluate (one of these)")
@click.option("--run", type=PATH, help="A run folder, a stage's folder or a checkpoint.")
@click.option("--model", type=PATH, help="An exported folder, on --data and without PyTorch.")
@click.option("--predictions", type=PATH, help="Any system's reports: one a line, or CSV or JSON Lines with ids.")
@click.option("--seeds", is_flag=True, help="The mean and range of the evaluated RUNS.")
@click.option("--table", is_flag=True, help="One Markdown table of evaluated RUNS and files of predictions.")
@click.option("--latex", is_flag=True, help="That table in LaTeX.")
@click.argument("runs", nargs=-1, type=PATH)
@section("A run or an export")
@click.option("--data", type=PATH, help="The data set's folder or file.  [default: the run's]")
@click.option("--split", type=click.Choice([*SPLITS, "all"]), help="[default: test; all for --model if there is none]")
@click.option("--grid", type=float, help="Every preference in steps of this.  [default: 0.2; 0.1 by reader]")
@pref_option
@click.option("--beam", type=click.IntRange(1, MAX_BEAM), help="Beam width.  [default: the export's; 3 for a run]")
@click.option(
    "--protocol",
    type=click.Choice(["field", "full"]),
    help="References cut and mapped to <unk>, or whole.  [default: field for a model trained with --text r2gen]",
)
@section("An export's operating points")
@click.option("--sensitivity", metavar="FINDING=SHARE", multiple=True, help="Such as Pneumothorax=0.9. Repeatable.")
@click.option("--urgent", metavar="FINDING=SHARE", multiple=True, help="The same for the urgent mark.")
@click.option("--tuned", type=PATH, help="A new folder for a copy of --model that reaches those on --data.")
@section("Files")
@click.option("--references", type=PATH, help="The true reports, in any of the forms of --predictions.")
@click.option("--text", type=click.Choice(["clinical", "r2gen-iu", "r2gen-mimic"]), help="[default: clinical]")
@click.option("--pretokenized", is_flag=True, help="Split on white space, and clean nothing.")
@click.option("--save-labels", type=PATH, help="Write the predictions' 14 labels to this CSV.")
@section("Columns")
@scoring_options
@section("Scores")
@click.option("--compare", type=PATH, multiple=True, help="An evaluated run, an export or predictions. Repeatable.")
@click.option("--labeler", type=click.Choice([*LABELERS, "none"]), help="[default: a run's own, else rules]")
@click.option("--uncertain", type=click.Choice(["negative", "positive"]), help="[default: positive with a phrasebook]")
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
    flags.grid = (0.1 if means_reader(flags.by) else 0.2) if flags.grid is None else flags.grid
    needs = ["jinja2", "matplotlib", "scipy"] if flags.run or flags.model or (flags.by and flags.out) else []
    if lacking := [name for name in (["onnx", "scipy"] if flags.tuned else needs) if not find_spec(name)]:
        raise UserError(f"this needs {', '.join(lacking)}; install mpo-rrg[evaluate]")
    with redirect_stdout(sys.stderr):  # a metric may print
        results, shown = (side_by_side if flags.table or flags.seeds else tuned if flags.tuned else evaluate)(flags)
    print(json.dumps(results.to_json(), allow_nan=False) if as_json else "\n\n".join(map(str, shown)), flush=True)
    for warning in results.warnings:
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
    if {"tuned", "sensitivity", "urgent"} & given.keys() and not {"tuned", "model"} <= given.keys():
        raise click.UsageError("operating points need both --model and --tuned, a new folder for the tuned copy")
    if mode in ("seeds", "table") and "runs" not in given:
        raise click.UsageError(f"--{mode} needs evaluated runs after it, such as runs/seed1 runs/seed2")
    clashes = [(mode, name) for name in given if name not in (mode, "as_json", *MODES[mode])]
    if "compare" not in given:
        clashes += [(first, second) for first in ("run", "model") for second in ("pretokenized", "prediction_column")]
    for first, second in [*clashes, ("grid", "prefs"), ("latex", "as_json"), ("text", "pretokenized")]:
        if first in given and second in given:
            raise click.UsageError(f"{given[second]} does not go with {given[first]}; leave one out")


def evaluate(flags: Flags) -> Outcome:
    """The one path of a run, an export and a file. All that can be refused is, before any drafting or scoring."""
    if model := None if flags.predictions else open_run(flags) if flags.run else open_export(flags):
        results, true, method = model.results, Listing(model.dataset.source, model.rows), method_of(model, flags)
        drafts, out = Drafts((), model.rows), flags.out or model.out
    else:
        (results, true, drafts), out = open_files(flags), flags.out
        method = method_under(flags, labeler_for(drafts.rows, flags.labeler or "rules"), "negative", False)
    results.note(method, drafts.rows)
    results.warnings += filter(None, [language_warning([row.study.report for row in drafts.rows])])
    if (groups := len({row.study.group for row in drafts.rows})) > MAX_GROUPS:
        raise UserError(f"the column of --by has {groups:,} values; name one of at most {MAX_GROUPS}")
    rivals = {str(place): rival(place, results, flags, model) for place in flags.compare}
    for listing in rivals.values():
        pair(listing, true, among=() if model else None)  # a model may yet skip some studies
    check_outputs(out, flags)

    drafts, controls = model.draft() if model else (drafts, {})
    theirs = {name: pair(one, true, {row.study for row in drafts.rows})[0] for name, one in rivals.items()}
    grid = score(results, drafts, scorer := Scorer(drafts.rows, method), model, controls)
    grids = {name: scorer.sweep(table) for name, table in theirs.items()}
    results.paired += against(grid, grids)
    if flags.by:
        by_group(results, drafts, method, flags.by)
    if flags.save_labels:
        save_labels(flags.save_labels, drafts, method)
    if out:
        save(out, results, drafts, scorer, model, grids)
    verdicts = [f"{name}: {found['verdict']}." for name, found in (results.readers or {}).items()]
    return results, [tables.conditions(results), *tables.tables(results, brief=bool(model)), *verdicts]


def open_files(flags: Flags) -> tuple[Results, Listing, Drafts]:
    files, named = (flags.predictions, flags.references), flags.naming.id_column
    if named and not any(has_columns(path, [named]) for path in files):
        raise UserError(f"neither {files[0]} nor {files[1]} has a column named {named!r}")
    cleaning = CLEANING if flags.text in (None, "clinical") else flags.text
    if flags.pretokenized or (not flags.text and set(map(saved.kind_of, files)) == {REPORTS}):
        cleaning = "none"
    true = read_listing(flags.references, REFERENCES, flags.naming, cleaning, flags.by)
    made = predictions(flags.predictions, cleaning, flags.labeler, flags)
    if str(made) == str(true):
        raise UserError(f"{true} would be scored against itself; name another with {PREDICTIONS} or {REFERENCES}")
    drafts, how, unsigned = pair(made, true)
    log.info("scoring %s", reading := f"{made} against {true}, paired by {how}")
    return Results(cleaning=cleaning, reading=reading, unsigned=unsigned), true, drafts


def predictions(path: Path, cleaning: str, labeler: str, flags: Flags) -> Listing:
    made = read_listing(path, PREDICTIONS, flags.naming, "none" if flags.pretokenized else cleaning)
    labeler_for(made.rows, labeler, name=f"those of {path}")
    texts = [row.study.report for row in made.rows]
    for doubt in filter(None, [language_warning(texts), "" in texts and f"{texts.count(''):,} reports are empty"]):
        log.warning("%s: %s", path, doubt)
    return made


def rival(place: Path, ours: Results, flags: Flags, model: Model | None) -> Listing:
    """Another system's reports, which are scored anew. An export with none of these studies is evaluated first."""
    if not saved.is_evaluation(place):
        return predictions(place, "none" if saved.kind_of(place) else ours.cleaning, ours.labeler, flags)
    if model and (place / exported.DESCRIPTION).is_file():
        data = {"data": model.dataset.source, "split": ours.split}
        flags = Flags(**vars(flags) | data | {"run": None, "model": place, "compare": (), "out": None})
        if not ((place := open_export(flags).out) / RESULTS).exists():
            evaluate(flags)
    theirs, reports = saved.read_results(place, model.out.name if model else flags.split or "test")
    ours.require_same(theirs, place, saved.SAME_STUDIES if theirs.objectives else ["cleaning"])
    return read_listing(reports, PREDICTIONS, USUAL, "none")


def method_of(model: Model, flags: Flags) -> Method:
    """No code is imported because a checkpoint or an export names it."""
    config = model.drafter.config
    labeler = flags.labeler or (config.training["labeler"] if flags.run else "rules")
    is_of_words = not config.observations and set(config.objectives).isdisjoint(OF_FINDINGS)
    lacking = [f"--metric {name}" for name in config.objectives if ":" in name and name not in flags.metrics]
    lacking += ["--radcliq"] * ("radcliq" in config.objectives and not flags.run and not flags.radcliq)
    if lacking and not flags.tuned:
        model.results.warnings.append(f"an objective is not scored unless you pass {' '.join(lacking)}")
    radcliq = bool(flags.run) and "radcliq" in config.objectives
    return method_under(flags, labeler_for(model.rows, labeler, is_of_words), model.drafter.uncertain, radcliq)


def method_under(flags: Flags, labeler: str, uncertain: str, radcliq: bool, meteor: bool = False) -> Method:
    more = flags.radcliq or radcliq, flags.meteor or meteor
    return load_method(labeler, flags.uncertain or uncertain, flags.device, flags.metrics, *more)


def check_outputs(out: Path | None, flags: Flags) -> None:
    """Only an earlier evaluation's reports.csv is replaced, and no file that is being read."""
    inputs = list(filter(None, (flags.predictions, flags.references, flags.data, *flags.compare)))
    for path in filter(Path.exists, filter(None, (flags.save_labels, out and out / REPORTS, out and out / RESULTS))):
        is_read = any(map(path.samefile, inputs)) and saved.kind_of(path) != RESULTS
        if is_read or (path != flags.save_labels and saved.kind_of(path) != path.name):
            raise UserError(f"this would overwrite the reports in {path}; write to another place")
    if out:
        out.mkdir(parents=True, exist_ok=True)


def score(results: Results, drafts: Drafts, scorer: Scorer, model: Model | None, controls: dict) -> list[Scored]:
    """Fill in the grid; and for a model its head's scores, its controls, and all that again as it would be exported."""
    grid = scorer.sweep(drafts, with_meteor=True)
    vars(results).update(seeing(drafts, scorer), grid=[one.row for one in grid])
    if model:
        # Without a training split, the scored studies serve, which only makes the fixed reports stronger.
        training = (results.split != "all" and model.dataset.splits["train"]) or [row.study for row in model.rows]
        blind, results.shuffles = blind_controls(model.drafter, drafts, scorer, training)
        judge(results, grid, blind, scorer.sweep(controls["mle"], with_meteor=True) if "mle" in controls else [])
        if table := controls.get("as_exported"):
            barred = replace(results, protocol="full", placeholders="barred", references_sha256=None, warnings=[])
            model = replace(model, drafter=model.controls["as_exported"])
            score(barred, table, Scorer(table.rows, scorer.method), model, {})
            results.as_exported = barred.to_json()
    return grid


def save_labels(path: Path, drafts: Drafts, method: Method) -> None:
    keys, lines = ("id", "preference")[: len(drafts.preferences)], []
    for preference, column in zip(drafts.preferences, drafts.columns, strict=True):
        labelled = zip(method.labels(column), drafts.rows, strict=True)
        lines += [[*map(CSV_LABELS.get, labels), *(row.study.id, preference)[: len(keys)]] for labels, row in labelled]
    write_csv(path, [*OBSERVATIONS, *keys], lines)


def save(out: Path, results: Results, drafts: Drafts, scorer: Scorer, model: Model | None, rivals: dict) -> None:
    """Each file is replaced whole, and nothing else in the folder is touched."""
    saved.write_reports(out, drafts)
    write_json(out / RESULTS, results.to_json())
    if results.readers:
        preferences = {name: one["preference"] for name, one in results.readers.items() if one["preference"]}
        write_json(out / "readers.json", preferences)
    if model:
        from rrg.evaluation import page, plot

        pareto = plot.pareto_png(results, {name: [one.scores for one in grid] for name, grid in rivals.items()})
        write_bytes(out / "pareto.png", pareto)
        write_bytes(out / "index.html", page.page(results, pareto, scorer, model.drafter).encode(errors="replace"))
    elif results.by and scorer.method.labeler:
        from rrg.evaluation import plot

        write_bytes(out / "trend.png", plot.trend_png(results.by))
    log.info("wrote the results to %s", out)


def side_by_side(flags: Flags) -> Outcome:
    """Runs come with their saved scores. In a table, a file is scored as the first run was, against its references."""
    found = {str(x): saved.read_results(x, flags.split or "test") for x in flags.runs if saved.is_evaluation(x)}
    runs = {name: results for name, (results, _) in found.items() if results.objectives}
    if files := [place for place in flags.runs if str(place) not in runs]:
        if flags.seeds or not runs:
            raise UserError(f"{files[0]} is not the evaluation of a run; set it beside one with --table")
        first, reports = found[next(iter(runs))]
        true = read_listing(reports, REFERENCES, USUAL, "none")
        true = true._replace(rows=true.rows[: first.studies])  # those of its first preference
        theirs = {str(place): pair(rival(place, first, flags, None), true)[0] for place in files}
        learned = (first.grid[0].get(name) is not None for name in ("radcliq", "meteor"))
        method = method_under(flags, first.labeler, first.uncertain, *learned)
        for name, table in theirs.items():
            runs[name] = first.alike(grid=[one.row for one in Scorer(table.rows, method).sweep(table, True)])
            runs[name].labeler_version = method.labeler.version if method.labeler else ""
    if flags.seeds:
        return (results := seeds.over_seeds(runs)), [tables.conditions(results), *tables.tables(results, brief=True)]
    results = seeds.side_by_side({str(place): runs[str(place)] for place in flags.runs}, flags.prefs)
    return results, [tables.paper_table(results, flags.latex)]


def tuned(flags: Flags) -> Outcome:
    from rrg.exporting.tuning import parse_targets, tune, tuning_tables

    targets = parse_targets(flags.sensitivity, "--sensitivity"), parse_targets(flags.urgent, "--urgent")
    results = tune(model := open_export(flags), method_of(model, flags), flags.tuned, *targets)
    return results, [tables.conditions(results), *tuning_tables(results)]


if __name__ == "__main__":
    gc.set_threshold(100_000)  # or much of the time goes into sweeping the parsed sentences
    sys.stdout = os.fdopen(os.dup(1), "w", encoding=sys.stdout.encoding)
    os.dup2(2, 1)  # so that what a metric's subprocess prints goes to stderr too
    main()
