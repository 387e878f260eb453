"""The Pareto plot of a model's scores beside its controls, its head's calibration, and a trend over groups."""

import io
from collections.abc import Mapping, Sequence
from typing import Any

import matplotlib as mpl
import numpy as np
from matplotlib.figure import Figure

from rrg.evaluation.results import Results
from rrg.evaluation.scoring import Scores
from rrg.evaluation.steering import best_fixed, corners, direction, watched
from rrg.evaluation.tables import conditions, title, weights

STYLE: dict[Any, Any] = {"text.parse_math": False, "axes.grid": True, "grid.color": "#eceef1"}  # a name may hold a $


@mpl.rc_context(STYLE)
def pareto_png(results: Results, others: Mapping[str, Sequence[Scores]]) -> bytes:
    """A panel for each watched score against the first."""
    x, *scores = watched(results.grid[0])
    controls, fixed = results.controls, best_fixed(results.controls["fixed_reports"])
    fronts = {str(results.run): results.grid, "shuffled images": controls["shuffled_images"]}
    fronts |= {"MLE checkpoint": controls["mle_grid"] or [], **others}
    figure = Figure(figsize=(max(11, 4 * len(scores)), 5), dpi=150, layout="constrained")
    for number, y in enumerate(scores or ["rouge_l"], start=1):
        axes = figure.add_subplot(1, len(scores) or 1, number, xlabel=title(x), ylabel=title(y), xmargin=0.12)
        for (name, grid), marker in zip(fronts.items(), "o.x" + "s" * len(fronts), strict=False):
            style = marker + "-" * (len(results.objectives) <= 2)  # matplotlib hides a label that starts with _
            axes.plot(*([row[one] for row in grid] for one in (x, y)), style, label=name[-32:].lstrip("_") * bool(grid))
        for row in corners(results.grid):
            axes.hlines(row[y], *row["intervals"][x], alpha=0.16, linewidth=3.5)
            axes.vlines(row[x], *row["intervals"][y], alpha=0.16, linewidth=3.5)
            axes.annotate(weights(row["preference"]), (row[x], row[y]), (5, 6), textcoords="offset points", color="C0")
        axes.axvline(fixed[x], color="black", linestyle="--", linewidth=1, label="best fixed report, no image")
        axes.axhline(fixed[y], color="black", linestyle="--", linewidth=1)
        axes.xaxis.set_inverted(direction(x) < 0)
        axes.yaxis.set_inverted(direction(y) < 0)
    heading = f"Scores at each preference (the weights of {', '.join(map(title, results.objectives))})"
    figure.legend(*axes.get_legend_handles_labels(), title=heading, loc="outside upper center", ncols=5, frameon=False)
    figure.supxlabel(conditions(results).replace("; labeler", "; bars are 95% intervals\nlabeler"), fontsize=8.5)
    return _png(figure)


@mpl.rc_context(STYLE)
def calibration_png(findings: Scores) -> bytes:
    """A panel for each observation that has an AUC."""
    shown = {name: found for name, found in findings["observations"].items() if found["auc"] is not None}
    figure = Figure(figsize=(11, 0.4 + 2.3 * (rows := -(-len(shown) // 5))), dpi=130, layout="constrained")
    for number, (name, found) in enumerate(shown.items(), start=1):
        axes = figure.add_subplot(rows, 5, number, xlabel="Predicted", ylabel="Observed")
        axes.axline((0, 0), slope=1, color="grey", linestyle="--", linewidth=1)
        axes.plot(*np.transpose([(one["predicted"], one["observed"]) for one in found["calibration"]]), "o-")
        axes.set_title(f"{name}\nAUC {found['auc']:.2f}, {found['support']:,} positive", fontsize=9.5)
    return _png(figure)


@mpl.rc_context(STYLE)
def trend_png(by: Scores) -> bytes:
    """The abnormal F1 of each group in turn, at the first preference."""
    figure = Figure(figsize=(11, 4), dpi=130, layout="constrained")
    axes = figure.add_subplot(xlabel=by["column"], ylabel="Abnormal F1, with its 95% interval")
    names, rows = list(by["groups"]), [group["grid"][0] for group in by["groups"].values()]
    axes.plot(names, [row["abnormal_f1"] for row in rows], "o-")
    axes.vlines(names, *np.transpose([row["intervals"]["abnormal_f1"] for row in rows]), alpha=0.3)
    axes.tick_params(axis="x", rotation=45)
    return _png(figure)


def _png(figure: Figure) -> bytes:
    figure.savefig(file := io.BytesIO(), format="png")
    return file.getvalue()
