"""Results as tables, for the terminal, the page, a paper and the model card."""

import html
import re
from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

from rrg.evaluation.drafts import PARTS
from rrg.evaluation.results import Results
from rrg.evaluation.scoring import FLAWS, Scores
from rrg.evaluation.steering import CONTROLS, corners, direction

SCORES = {
    **{f"bleu{n}": f"BLEU-{n}" for n in range(1, 5)},
    **{"meteor": "METEOR", "rouge_l": "ROUGE-L", "precision": "Precision", "recall": "Recall", "f1": "F1"},
    **{"abnormal_f1": "Abnormal F1", "detail_f1": "Detail F1", "radcliq": "RadCliQ", "radcliq_v0": "RadCliQ v0"},
    **{"radgraph_f1": "RadGraph F1", "bertscore": "BERTScore"},
}
TITLES = SCORES | {"auc": "AUC", "mean_auc": "Mean AUC", "interval": "95% interval", "p_value": "p", "length": "Tokens"}
HEADLINE = ("bleu1", "bleu4", "meteor", "rouge_l", "f1", "abnormal_f1", "detail_f1", "radcliq", "plain_precision")
SIDES = ("one_sided", "true_side", "opposite_side", "both_sides", "no_side", "names_side")
SIGNS = ("distinct_reports", "length", *FLAWS, "abnormal_as_normal", "plain_precision")
SHOWN = 6  # preferences, where there is no room for all
_LATEX = {sign: f"\\{sign}" for sign in "_%&#${}"} | {sign: f"{{{sign}}}" for sign in "[]*"}
_LATEX |= {"\\": r"\textbackslash{}", "^": r"\^{}", "~": r"\~{}", "<": "$<$", ">": "$>$", "|": "$|$"}


class Table(NamedTuple):
    title: str
    header: list[str]
    rows: list[list[str]]

    def __str__(self) -> str:
        first, *widths = (max(map(len, column)) for column in zip(self.header, *self.rows, strict=True))
        lines = (
            "  ".join([one[0].ljust(first), *map(str.rjust, one[1:], widths)]) for one in [self.header, *self.rows]
        )
        return "\n".join([self.title, *lines])

    def markdown(self) -> str:
        return "\n".join(f"| {' | '.join(line)} |" for line in [self.header, ["---"] * len(self.header), *self.rows])


def table(heading: str, rows: Mapping[str, Scores], keys: Iterable[str], corner: str = "") -> Table:
    """A column for each of the keys that some row has."""
    keys = [key for key in dict.fromkeys(keys) if any(row.get(key) is not None for row in rows.values())]
    cells = [[label, *(cell(row.get(key)) for key in keys)] for label, row in rows.items()]
    return Table(heading, [corner, *map(title, keys)], cells)


def cell(value: Any) -> str:
    """A figure, a count, an interval, or a mean and range over seeds."""
    if isinstance(value, dict):
        mean, least, most = (cell(value[part]) for part in ("mean", "min", "max"))
        return least if least == most else f"{mean} ({least} to {most})"
    if isinstance(value, list):
        return " to ".join(map(cell, value))
    return "-" if value is None else f"{value:,}" if isinstance(value, int) else f"{value:.3f}"


def title(name: str) -> str:
    return TITLES.get(name) or (name if ":" in name else name.replace("_", " ").capitalize())


def weights(preference: Any) -> str:
    return preference if isinstance(preference, str) else ", ".join(f"{round(x, 3):g}" for x in preference.values())


def at(name: str, row: Scores) -> str:
    return " at ".join(filter(None, (name, weights(row["preference"])))) or "predictions"


def markdown_text(text: str) -> str:
    """As Markdown that shows just this. An underscore within a word marks nothing."""
    line = html.escape(" ".join(text.split()), quote=False)
    return re.sub(r"[\\`*\[\]|~$]|(?<![^\W_])_|_(?![^\W_])", r"\\\g<0>", line)


def conditions(results: Results) -> str:
    """The line that no score should be quoted without."""
    notes = {"data": " of {}", "skipped": " ({:,} more are unreadable)", "unsigned": " ({:,} more have no reference)"}
    more = "".join(note.format(value) for name, note in notes.items() if (value := getattr(results, name)))
    split = "" if results.split in (None, "all") else f"{results.split} "
    hedges = "count" if results.uncertain == "positive" else "do not count"
    return (
        f"{results.studies:,} {split}studies{more}; protocol {results.protocol}, cleaning {results.cleaning}; "
        f"labeler {results.labeler}, hedged findings {hedges} as named (--uncertain {results.uncertain}); "
        "F1 example-based over 14 observations, abnormal F1 micro over 13"
    )


def tables(results: Results, brief: bool) -> list[Table]:
    """All of them, or one screen: a few preferences of the grid, and the corners of its controls."""
    controls, findings, corner = results.controls, results.findings or {}, ", ".join(results.objectives)
    rows = {at("", row): row for row in (corners(results.grid, SHOWN) if brief else results.grid)}
    grids = {"MLE checkpoint": controls.get("mle_grid"), "as exported": (results.as_exported or {}).get("grid")}
    for name, grid in (grids | {"shuffled": controls.get("shuffled_images")}).items():
        rows |= {at(name, row): row for row in (corners(grid) if brief and grid else grid) or ()}
    rows |= {f"fixed report for {title(row['built_for'])}": row for row in controls.get("fixed_reports", ())}
    names = [*(HEADLINE if brief else SCORES), *results.objectives, *(key for key in results.grid[0] if ":" in key)]
    ends = {at("", row): row["intervals"] for row in corners(results.grid) if not brief}
    ranges = {title(name): {key: ends[key][name] for key in ends} for name in results.grid[0].get("intervals", ())}
    steering = results.steering or {"objectives": {}}
    volumes = "; ".join(f"{key.replace('_', ' ')} {cell(steering[key])}" for key in steering if key != "objectives")
    tests = [one for one in results.comparisons + results.paired if not brief or one["control"] not in CONTROLS]
    leads = {f"{at(title(x['score']), x)}, over {CONTROLS.get(x['control'], x['control'])}": x for x in tests}
    by, groups = results.by or {"column": "", "groups": {}}, {}
    for name, group in by["groups"].items():
        for row in corners(group["grid"]):
            groups[at(name, row)] = (
                row | group | (group["findings"] or {}) | {"interval": row["intervals"].get("abnormal_f1")}
            )
    of_groups = ("studies", "bleu1", "f1", "detail_f1", "abnormal_f1", "interval", "mean_auc", "unfamiliar")
    found = [
        table("Scores", rows, names, corner),
        table("Their 95% intervals", ranges, ends),
        table(
            f"Steering: {volumes}", {title(key): x for key, x in steering["objectives"].items()}, ("span", "spearman")
        ),
        table("Leads", leads, ("lead", "interval", "p_value")),
        table("The studies", {"All": vars(results) | findings}, ("mean_auc", "unfamiliar", "with_indication")),
        urgent_table(results.urgent or {}),
        table(f"By {by['column']}", groups, of_groups),
    ]
    if not brief:
        for name in PARTS:
            parts = {label: row["parts"][name] for label, row in rows.items() if name in row.get("parts", ())}
            found.append(table(f"Scores of the {name}", parts, ("studies", *SCORES), corner))
        found += [table("Sides given to one-sided findings", rows, SIDES, corner), table("Flaws", rows, SIGNS, corner)]
        found += [auc_table(findings)] if findings else []
        found += [findings_table(at("Findings", x), x["observations"] or {}) for x in corners(results.grid, SHOWN)]
    return [one for one in found if len(one.header) > 1]


def findings_table(heading: str, rows: Mapping[str, Scores]) -> Table:
    rows = {name: x | {f"{key}_interval": ends for key, ends in x["intervals"].items()} for name, x in rows.items()}
    keys = ("support", "sensitivity", "sensitivity_interval", "specificity", "specificity_interval", "denied")
    return table(heading, rows, keys)


def auc_table(findings: Scores) -> Table:
    mean = {"Mean": {"auc": findings["mean_auc"], "interval": findings["mean_auc_interval"]}}
    return table("The findings head", findings["observations"] | mean, ("support", "auc", "interval"), "Observation")


def urgent_table(urgent: Scores) -> Table:
    return table("The urgent mark", urgent, ("cases", "sensitivity", "interval", "share_flagged"))


def paper_table(results: Results, latex: bool) -> str:
    """The rows of --table, with the best of each column in bold."""
    rows = {}
    for row in results.more["rows"]:
        rows[at(row["runs"][0] + (f" ({seeds} seeds)" if (seeds := len(row["runs"])) > 1 else ""), row)] = row
    rows |= {"Best fixed report, no image": fixed} if (fixed := results.more["fixed_report"]) else {}
    escape = (lambda text: " ".join(text.split()).translate(str.maketrans(_LATEX))) if latex else markdown_text
    plain = table("", rows, [*SCORES, *(key for row in rows.values() for key in row if ":" in key)], "Run")
    header, *lines = (list(map(escape, line)) for line in (plain.header, *plain.rows))
    for column, name in enumerate(plain.header[1:], start=1):
        means = {line[column]: float(line[column].split()[0]) for line in lines if line[column] != "-"}
        best = (min if direction(name.lower()) < 0 else max)(means.values())
        for line in (line for line in lines if means.get(line[column]) == best):
            line[column] = rf"\textbf{{{line[column]}}}" if latex else f"**{line[column]}**"
    if not latex:
        return f"{Table('', header, lines).markdown()}\n\n{conditions(results)}"
    head, *body = (" & ".join(line) + r" \\" for line in (header, *lines))
    start = f"% {conditions(results)}\n" + rf"\begin{{tabular}}{{l{'r' * (len(header) - 1)}}}"
    return "\n\\hline\n".join([start, head, "\n".join(body), r"\end{tabular}"])
