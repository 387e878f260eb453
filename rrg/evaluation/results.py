"""An evaluation's results as tables, for the terminal and the page; and other runs' results, to compare with."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

from rrg.errors import UserError
from rrg.evaluation.scoring import Scores
from rrg.evaluation.steering import corners, preference_matrix, watched
from rrg.files import read_versioned_json
from rrg.training.run_folder import StageFolder

RESULTS_FORMAT = 1
TITLES = {
    **{f"bleu{n}": f"BLEU-{n}" for n in range(1, 5)},
    "meteor": "METEOR",
    "rouge_l": "ROUGE-L",
    "precision": "Precision",
    "recall": "Recall",
    "f1": "F1",
    "abnormal_f1": "Abnormal F1",
    "radcliq": "RadCliQ",
    "radcliq_v0": "RadCliQ v0",
    "radgraph_f1": "RadGraph F1",
    "bertscore": "BERTScore",
}
SIGNS = {
    "distinct_reports": ("Distinct", "d"),
    "length": ("Tokens", ".1f"),
    "repeated_sentences": ("Repeats", ".1%"),
    "unfinished": ("Unfinished", ".1%"),
    "contradictions": ("Contradicts", ".1%"),
    "abnormal_as_normal": ("Abnormal as normal", ".1%"),
}
# What two evaluations must share to stand in one plot.
COMPARABLE = ("split", "protocol", "cleaning", "labeler", "uncertain", "references_sha256", "studies")

Results = dict[str, Any]


class Table(NamedTuple):
    title: str
    header: list[str]
    rows: list[list[str]]

    def __str__(self) -> str:
        lines = [self.header, *self.rows]
        first, *widths = (max(map(len, column)) for column in zip(*lines, strict=True))
        aligned = ("  ".join([line[0].ljust(first), *map(str.rjust, line[1:], widths)]) for line in lines)
        return "\n".join([self.title, *aligned])


def title(name: str) -> str:
    return TITLES.get(name, name)


def weights(preference: dict[str, float]) -> str:
    return ", ".join(f"{round(weight, 3):g}" for weight in preference.values())


def conditions(results: Results) -> str:
    """The line that no score should be quoted without."""
    split = f"{results['split']} " if "split" in results else ""
    skipped = f" ({results['skipped']:,} more skipped as unreadable)" if results.get("skipped") else ""
    return (
        f"{results['studies']:,} {split}studies{skipped}; "
        f"protocol {results['protocol']}, cleaning {results['cleaning']}; "
        f"labeler {results['labeler']}, uncertain as {results['uncertain']}; "
        "F1 example-based over 14 observations, abnormal F1 micro over 13"
    )


def run_tables(results: Results) -> list[Table]:
    controls, steering = results["controls"], results["steering"]
    rows = [(weights(row["preference"]), row) for row in results["grid"]]
    if controls["mle"]:
        rows.append(("MLE checkpoint", controls["mle"]))
    rows += [(f"fixed report for {title(row['built_for'])}", row) for row in controls["fixed_reports"]]
    shuffled = [(f"shuffled at {weights(row['preference'])}", row) for row in controls["shuffled_images"]]
    corner = ", ".join(results["objectives"])

    volumes = f"hypervolume {steering['hypervolume']:.4f}"
    if "hypervolume_bleu1_abnormal_f1" in steering:
        volumes += f"; over BLEU-1 and abnormal F1 {steering['hypervolume_bleu1_abnormal_f1']:.4f}"
    moves = [
        [title(name), _cell(found["span"]), _cell(found["spearman"], "+.2f")]
        for name, found in steering["objectives"].items()
    ]
    leads = [
        [f"{title(one['score'])} at {weights(one['preference'])}", one["control"].replace("_", " ")]
        + [_cell(one["lead"], "+.3f"), _range(one["interval"], "+.3f"), "yes" if one["beaten"] else "NO"]
        for one in results["comparisons"]
    ]
    return [
        _scores(corner, rows + shuffled),
        _signs(corner, rows),
        Table(f"Steering: {volumes}", ["Score", "Span", "Spearman"], moves),
        Table("Lead over the blind controls", ["Score", "Control", "Lead", "95% interval", "Beaten"], leads),
    ]


def file_tables(row: Scores) -> list[Table]:
    scores = [[title(name), _cell(row[name], ".6f"), _range(row["intervals"].get(name))] for name in _score_names(row)]
    parts = ("precision", "recall", "f1")
    averages = [
        [f"{averaging} over {size}", *(_cell(row[f"{averaging}_{part}_{size}"]) for part in parts), ""]
        for size in (14, 5)
        for averaging in ("example", "micro", "macro")
    ]
    observations = [
        [name, *(_cell(found[part]) for part in parts), str(found["support"])]
        for name, found in row["observations"].items()
    ]
    return [
        Table("Scores", ["Score", "Value", "95% interval"], scores),
        Table("Clinical scores", ["", *map(title, parts), "Support"], averages + observations),
        _signs("", [("predictions", row)]),
    ]


def _score_names(row: Scores) -> list[str]:
    return [name for name in TITLES if name in row] + [name for name in row["intervals"] if name not in TITLES]


def _scores(corner: str, rows: Sequence[tuple[str, Scores]]) -> Table:
    names = _score_names(rows[0][1])
    cells = [[label, *(_cell(row[name]) for name in names)] for label, row in rows]
    return Table("Scores", [corner, *map(title, names)], cells)


def _signs(corner: str, rows: Sequence[tuple[str, Scores]]) -> Table:
    cells = [[label, *(_cell(row[name], form) for name, (_, form) in SIGNS.items())] for label, row in rows]
    return Table("Signs of collapse", [corner, *(heading for heading, _ in SIGNS.values())], cells)


def _cell(value: float | None, form: str = ".3f") -> str:
    return "-" if value is None else format(value, form)


def _range(interval: list[float] | None, form: str = ".3f") -> str:
    return " to ".join(format(end, form) for end in interval) if interval else "-"


def evaluation_folder(checkpoint: Path, split: str) -> Path:
    """In the run's folder for the checkpoint that stands for the run, and beside any other, so that none is lost."""
    run = checkpoint.parent.parent
    last = next((stage.best for stage in map(StageFolder, (run / "rl", run / "mle")) if stage.best.is_file()), None)
    return (run if checkpoint == last else checkpoint.parent) / "evaluation" / split


def read_results(place: Path, split: str) -> Results:
    """The saved evaluation of a run or a stage, or the one in a folder or file that --out made."""
    folders = (place / "evaluation" / split, place, evaluation_folder(StageFolder(place).best, split))
    candidates = (place, *(folder / "results.json" for folder in folders))
    path = next(filter(Path.is_file, candidates), None)
    if path is None:
        raise UserError(f"{place} has no saved evaluation; first run evaluate.py --run {place} --split {split}")
    if path.suffix != ".json":
        raise UserError(f"--compare takes an evaluated run or its results.json, not {path}")
    return read_versioned_json(path, RESULTS_FORMAT)


def check_comparable(ours: Results, theirs: Results, name: str) -> None:
    """Refuse results that were measured in another way than ours, as far as ours are known yet."""
    try:
        grid = theirs["grid"]
        corners(preference_matrix(grid))
    except (KeyError, TypeError, AttributeError, ValueError) as error:
        raise UserError(f"{name} is not the evaluation of a run; give --compare a run or its results.json") from error
    for key in COMPARABLE:
        if key in ours and ours[key] != theirs.get(key):
            difference = f"{key}: {theirs.get(key)}, not {ours[key]}" if key != "references_sha256" else "references"
            raise UserError(f"{name} is not comparable, as it differs in {difference}; evaluate both in the same way")
    for score in watched(ours["objectives"]):
        if not all(isinstance(row.get(score), int | float) for row in grid):
            raise UserError(f"{name} is not comparable, as it has no {score} score; evaluate both in the same way")
