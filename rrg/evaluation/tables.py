"""An evaluation's results as tables, for the terminal, the page and the model card."""

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from rrg.evaluation.results import Results
from rrg.evaluation.scoring import PARTS, Scores
from rrg.evaluation.steering import Weights, corners, far_apart, preference_matrix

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
    "distinct_reports": ("Distinct", ".0f"),
    "length": ("Tokens", ".1f"),
    "repeated_sentences": ("Repeats", ".1%"),
    "unfinished": ("Unfinished", ".1%"),
    "loops": ("Loops", ".1%"),
    "contradictions": ("Contradicts", ".1%"),
    "unsupported_sides": ("Unsupported side", ".1%"),
    "unsupported_lobes": ("Lobe", ".1%"),
    "abnormal_as_normal": ("Abnormal as normal", ".1%"),
}


class Table(NamedTuple):
    title: str
    header: list[str]
    rows: list[list[str]]

    def __str__(self) -> str:
        lines = [self.header, *self.rows]
        first, *widths = (max(map(len, column)) for column in zip(*lines, strict=True))
        aligned = ("  ".join([line[0].ljust(first), *map(str.rjust, line[1:], widths)]) for line in lines)
        return "\n".join([self.title, *aligned])

    def markdown(self) -> str:
        return "\n".join(f"| {' | '.join(line)} |" for line in [self.header, ["---"] * len(self.header), *self.rows])


def title(name: str) -> str:
    return TITLES.get(name, name)


def weights(preference: Weights) -> str:
    return ", ".join(f"{round(weight, 3):g}" for weight in preference.values())


def conditions(results: Results) -> str:
    """The line that no score should be quoted without."""
    split = "" if results.get("split", "all") == "all" else f"{results['split']} "
    data = f" of {results['data']}" if "data" in results else ""
    skipped = f" ({results['skipped']:,} more skipped as unreadable)" if results.get("skipped") else ""
    share = results.get("with_indication")
    indications = "" if share is None else f", {share:.0%} with an indication that the model reads"
    return (
        f"{results['studies']:,} {split}studies{data}{skipped}{indications}; "
        f"protocol {results['protocol']}, cleaning {results['cleaning']}; "
        f"labeler {results['labeler']}, uncertain as {results['uncertain']}; "
        "F1 example-based over 14 observations, abnormal F1 micro over 13"
    )


def run_tables(results: Results) -> list[Table]:
    tables = [
        *_grid_tables(results),
        _leads("Lead over the blind controls", results["comparisons"]),
        _leads("Lead over other models", results["paired"]),
        _overview(results),
    ]
    if findings := results["findings"]:
        tables += [auc_table(findings), _prompts(findings)]
    tables += [_by_observation(name, results["grid"]) for name in ("sensitivity", "specificity")]
    if results["by"]:
        tables.append(_groups(results["by"]))
    return [table for table in tables if table.rows]


def seed_tables(results: Results) -> list[Table]:
    return [table for table in (*_grid_tables(results), _overview(results)) if table.rows]


def _grid_tables(results: Results) -> list[Table]:
    controls, objectives = results["controls"], ", ".join(results["objectives"])
    rows = _labelled("", results["grid"]) + _labelled("MLE checkpoint at ", controls.get("mle_grid"))
    if results.get("as_exported"):
        rows += _labelled("as exported (protocol full) at ", results["as_exported"]["grid"])
    rows += [(f"fixed report for {title(row['built_for'])}", row) for row in controls.get("fixed_reports", ())]
    shuffled = _labelled("shuffled at ", controls["shuffled_images"])
    return [*_scores(objectives, rows + shuffled), _signs(objectives, rows), _steering(results["steering"])]


def file_tables(results: Results) -> list[Table]:
    if "grid" in results:
        rows = [(row["preference"], row) for row in results["grid"]]
        return [*_scores("Preference", rows), _signs("Preference", rows)]
    tables = _one_file(results)
    return [*tables, _leads("Lead over other files", results["paired"])] if results["paired"] else tables


def _one_file(row: Scores) -> list[Table]:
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
        *_parts("", [("predictions", row)]),
        Table("Clinical scores", ["", *map(title, parts), "Support"], averages + observations),
        _signs("", [("predictions", row)]),
    ]


def _score_names(row: Scores) -> list[str]:
    return [name for name in TITLES if name in row] + [name for name in row if ":" in name]


def _labelled(prefix: str, grid: Sequence[Scores] | None) -> list[tuple[str, Scores]]:
    return [(prefix + weights(row["preference"]), row) for row in grid or ()]


def _scores(corner: str, rows: Sequence[tuple[str, Scores]]) -> list[Table]:
    return [_score_table("Scores", corner, rows), *_parts(corner, rows)]


def _parts(corner: str, rows: Sequence[tuple[str, Scores]]) -> Iterator[Table]:
    for name in PARTS:
        if having := [(label, row["parts"][name]) for label, row in rows if name in (row.get("parts") or {})]:
            studies = _cell(having[0][1]["studies"], ",.0f")
            yield _score_table(f"Scores of the {name}, on {studies} studies", corner, having)


def _score_table(heading: str, corner: str, rows: Sequence[tuple[str, Scores]]) -> Table:
    names = _score_names(rows[0][1])
    cells = [[label, *(_cell(row[name]) for name in names)] for label, row in rows]
    return Table(heading, [corner, *map(title, names)], cells)


def _signs(corner: str, rows: Sequence[tuple[str, Scores]]) -> Table:
    cells = [[label, *(_cell(row.get(name), form) for name, (_, form) in SIGNS.items())] for label, row in rows]
    return Table("Signs of collapse", [corner, *(heading for heading, _ in SIGNS.values())], cells)


def _steering(steering: Scores) -> Table:
    volumes = f"hypervolume {_cell(steering['hypervolume'], '.4f')}"
    if "f1" in steering["objectives"] and "hypervolume_bleu1_abnormal_f1" in steering:
        volumes += f"; over BLEU-1 and abnormal F1 {_cell(steering['hypervolume_bleu1_abnormal_f1'], '.4f')}"
    rows = [
        [title(name), _cell(found["span"]), _cell(found["spearman"], "+.2f")]
        for name, found in steering["objectives"].items()
    ]
    return Table(f"Steering: {volumes}", ["Score", "Span", "Spearman"], rows)


def _leads(heading: str, comparisons: Sequence[Scores]) -> Table:
    names = {"fixed_reports": "fixed reports", "shuffled_images": "shuffled images", "mle": "MLE checkpoint"}
    rows = []
    for one in comparisons:
        score = title(one["score"]) + (f" at {weights(one['preference'])}" if "preference" in one else "")
        figures = [_cell(one["lead"], "+.3f"), _range(one["interval"], "+.3f"), _cell(one["p_value"])]
        rows.append([score, str(names.get(one["control"], one["control"])), *figures, "yes" if one["beaten"] else "NO"])
    return Table(heading, ["Score", "Against", "Lead", "95% interval", "p", "Beaten"], rows)


def _overview(results: Results) -> Table:
    rows = []
    if findings := results["findings"]:
        rows.append(["Mean AUC", _cell(findings["mean_auc"])])
    if results["unfamiliar"] is not None:
        rows.append(["Unfamiliar images", _cell(results["unfamiliar"], ".1%")])
    return Table("The images", ["", "Value"], rows)


def auc_table(findings: Scores) -> Table:
    rows = [
        [name, str(found["support"]), _cell(found["auc"]), _range(found["interval"])]
        for name, found in findings["observations"].items()
    ]
    rows.append(["Mean", "", _cell(findings["mean_auc"]), _range(findings["mean_auc_interval"])])
    return Table("The findings head", ["Observation", "Support", "AUC", "95% interval"], rows)


def _prompts(findings: Scores) -> Table:
    rows = [
        [label, str(row["prompted"]), _cell(row["prompted_stated"], ".1%")]
        + [str(row["stated"]), _cell(row["stated_unprompted"], ".1%")]
        for label, row in _labelled("", findings["prompts"])
    ]
    return Table("Reports against their prompts", ["", "Prompted", "Of those, stated", "Stated", "Unprompted"], rows)


def _by_observation(score: str, grid: Sequence[Scores]) -> Table:
    def cell(found: Scores) -> str:
        if found[score] is None:
            return "-"
        low, high = found["intervals"][score]
        return f"{100 * found[score]:.0f} ({100 * low:.0f}-{100 * high:.0f})"

    shown = [grid[index] for index in far_apart(grid)]
    rows = [
        [name, str(found["support"]), *(cell(row["observations"][name]) for row in shown)]
        for name, found in grid[0]["observations"].items()
    ]
    header = ["Observation", "Support", *(weights(row["preference"]) for row in shown)]
    return Table(f"{score.capitalize()} of the reports, in percent (95% interval)", header, rows)


def _groups(by: Scores) -> Table:
    rows = []
    for name, group in by["groups"].items():
        seen = [_cell((group["findings"] or {}).get("mean_auc")), _cell(group["unfamiliar"], ".1%")]
        for index in corners(preference_matrix(group["grid"])):
            row = group["grid"][index]
            scores = [_cell(row[score]) for score in ("bleu1", "f1", "abnormal_f1")]
            label = f"{name} at {weights(row['preference'])}"
            rows.append([label, str(group["studies"]), *scores, _range(row["intervals"]["abnormal_f1"]), *seen])
    header = ["", "Studies", "BLEU-1", "F1", "Abnormal F1", "95% interval", "Mean AUC", "Unfamiliar"]
    return Table(f"By {by['column']}", header, rows)


def _cell(value: Any, form: str = ".3f") -> str:
    """A figure, or its mean and range over seeds."""
    if not isinstance(value, dict):
        return "-" if value is None else format(value, form)
    mean, least, most = (format(value[part], form) for part in ("mean", "min", "max"))
    return mean if least == most else f"{mean} ({least} to {most})"


def _range(interval: list[float] | None, form: str = ".3f") -> str:
    return " to ".join(format(end, form) for end in interval) if interval else "-"
