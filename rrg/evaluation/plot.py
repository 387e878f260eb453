"""The Pareto plot of a model's scores, with the controls and other runs; and the calibration of its findings."""

import io
import math
from collections.abc import Mapping, Sequence
from itertools import combinations, cycle, product
from typing import Any

import matplotlib as mpl
import numpy as np
from matplotlib.axes import Axes
from matplotlib.collections import LineCollection
from matplotlib.figure import Figure
from matplotlib.patheffects import withStroke
from matplotlib.ticker import MaxNLocator
from matplotlib.transforms import Bbox
from scipy.spatial.distance import pdist, squareform

from rrg.evaluation.results import Results
from rrg.evaluation.scoring import Scores
from rrg.evaluation.steering import corners, direction, preference_matrix, scored_objectives
from rrg.evaluation.tables import conditions, title, weights

Pair = tuple[str, str]

BLUE, RED, GREY, INK = "#1764ab", "#c2402a", "#8a929c", "#22272e"
OTHER_RUNS = list(zip(("#e08a00", "#12916b", "#a54fb0", "#7a5c3e", "#3fb0d6"), "s^Dv<", strict=True))
HEADER, FOOTER = 0.85, 0.45  # inches
# Where a point's label may stand, the nearest first: the offset in points, and the alignment.
ACROSS = [(6, "left"), (-6, "right"), (0, "center")]
NEAR = list(product(ACROSS, [(5, "bottom"), (-6, "top")]))
FAR = list(product(ACROSS, [(17, "bottom"), (-18, "top")]))
COLLISION = 100  # the cost of a label on another label or outside the panel; covering a point costs 1
LABELLED = 11  # a grid of more preferences is labelled only at its corners
STYLE: dict[Any, Any] = {
    "font.size": 10,
    "text.color": INK,
    "text.parse_math": False,  # a run's name may hold a dollar sign
    "axes.labelsize": 11.5,
    "axes.labelcolor": INK,
    "axes.edgecolor": GREY,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.axisbelow": True,
    "axes.grid": True,
    "axes.formatter.useoffset": False,
    "axes.xmargin": 0.1,
    "axes.ymargin": 0.08,
    "legend.handletextpad": 0.3,
    "grid.color": "#eceef1",
    "xtick.color": GREY,
    "ytick.color": GREY,
    "xtick.labelcolor": INK,
    "ytick.labelcolor": INK,
}


def panels(objectives: Sequence[str]) -> list[Pair]:
    """The first objective against abnormal F1, then the objectives in pairs. Past three, each against the first."""
    first, *rest = objectives
    pairs = list(combinations(objectives, 2) if len(objectives) <= 3 else product([first], rest))
    if "abnormal_f1" in objectives:
        return pairs or [("bleu1", "abnormal_f1")]
    return [(first, "abnormal_f1"), *pairs]


def pareto_png(results: Results, others: Mapping[str, Results]) -> bytes:
    return _png(pareto_figure(results, others))


@mpl.rc_context(STYLE)
def calibration_png(findings: Scores) -> bytes | None:
    """A panel for each observation that has an AUC."""
    shown = {name: found for name, found in findings["observations"].items() if found["auc"] is not None}
    if not shown:
        return None
    rows = math.ceil(len(shown) / 5)
    figure = Figure(figsize=(11, 0.4 + 2.3 * rows), dpi=130, layout="constrained")
    for number, (name, found) in enumerate(shown.items(), start=1):
        predicted, observed = _points(found["calibration"], ("predicted", "observed")).T
        top = 1.1 * max(predicted.max(), observed.max())
        axes = figure.add_subplot(rows, 5, number, xlim=(0, top), ylim=(0, top))
        axes.axline((0, 0), slope=1, color=GREY, linestyle=(0, (5, 3)), linewidth=1)
        axes.plot(predicted, observed, color=BLUE, marker="o", markersize=4, clip_on=False)
        axes.set_title(f"{name}\nAUC {found['auc']:.2f}, {found['support']:,} positive", fontsize=9.5)
        axes.locator_params(nbins=3)
    figure.supxlabel("Predicted probability, in fifths of the studies", fontsize=11.5)
    figure.supylabel("Share that state it", fontsize=11.5)
    return _png(figure)


@mpl.rc_context(STYLE)  # ticks are made as they are drawn
def _png(figure: Figure) -> bytes:
    file = io.BytesIO()
    figure.savefig(file, format="png")
    return file.getvalue()


@mpl.rc_context(STYLE)
def pareto_figure(results: Results, others: Mapping[str, Results]) -> Figure:
    pairs = panels(scored_objectives(results["grid"][0]))
    rows = (len(pairs) + 1) // 2
    columns = 5 if len(others) <= 1 else 4  # of the legend, which has up to four entries besides the other runs
    height = HEADER + 0.22 * ((len(others) + 3) // columns) + FOOTER + 4.2 * rows
    figure = Figure(figsize=(11, height), dpi=150)
    figure.set_layout_engine("constrained", rect=(0, FOOTER / height, 1, 4.2 * rows / height), w_pad=0.15, h_pad=0.08)
    for number, pair in enumerate(pairs, start=1):
        _panel(figure.add_subplot(rows, min(2, len(pairs)), number), pair, results, others)

    names = ", ".join(map(title, results["objectives"]))
    heading = f"Scores at each preference (the weights of {names})"
    figure.text(0.5, 1 - 0.15 / height, heading, ha="center", va="top", fontsize=13, weight="bold")
    footing = conditions(results).replace("; F1", "\nF1") + "; bars are 95% intervals"
    figure.text(0.5, 0.1 / height, footing, ha="center", va="bottom", fontsize=8.5, color="#59636e")
    entries = figure.axes[0].get_legend_handles_labels()
    figure.legend(*entries, loc="upper center", bbox_to_anchor=(0.5, 1 - 0.45 / height), ncols=columns, frameon=False)
    figure.draw_without_rendering()  # fixes the layout, so that labels can be placed in pixels
    figure.set_layout_engine("none")
    for axes, pair in zip(figure.axes, pairs, strict=True):
        _label(axes, pair, results["grid"])
    return figure


def _panel(axes: Axes, pair: Pair, results: Results, others: Mapping[str, Results]) -> None:
    grid, controls = results["grid"], results["controls"]
    _front(axes, pair, grid, _short(results["run"]), color=BLUE, marker="o", size=48, zorder=6)
    for row in (grid[index] for index in corners(preference_matrix(grid))):
        x, y = pair
        bars = [[(end, row[y]) for end in row["intervals"][x]], [(row[x], end) for end in row["intervals"][y]]]
        axes.add_collection(LineCollection(bars, colors=BLUE, alpha=0.16, linewidths=3.5))
    for (name, other), (color, marker) in zip(others.items(), cycle(OTHER_RUNS)):
        _front(axes, pair, other["grid"], _short(name), color=color, marker=marker, size=36, zorder=5)
    _front(axes, pair, controls["shuffled_images"], "shuffled images", color=GREY, marker="o", size=26, zorder=3)
    if controls["mle_grid"]:
        _front(axes, pair, controls["mle_grid"], "MLE checkpoint", color=INK, marker="X", size=36, zorder=4)

    # Each score has its own best fixed report, so that control is a line across each axis and not a point.
    x, y = (direction(name) * max(direction(name) * row[name] for row in controls["fixed_reports"]) for name in pair)
    axes.axvline(x, color=RED, linestyle=(0, (5, 3)), linewidth=1.1, label="best fixed report, no image")
    axes.axhline(y, color=RED, linestyle=(0, (5, 3)), linewidth=1.1)
    axes.update_datalim([(x, y)])
    axes.autoscale_view()
    for axis, name in zip((axes.xaxis, axes.yaxis), pair, strict=True):
        axis.set_label_text(title(name) if direction(name) > 0 else f"{title(name)} (lower is better)")
        axis.set_inverted(direction(name) < 0)
        axis.set_major_locator(MaxNLocator(8, steps=[1, 2, 5, 10]))
    left, bottom = axes.get_xlim()[0], axes.get_ylim()[0]
    axes.set_autoscale_on(False)
    axes.fill([left, x, x, left], [bottom, bottom, y, y], color=RED, alpha=0.045, linewidth=0, zorder=0)


def _front(
    axes: Axes, pair: Pair, grid: Sequence[Scores], label: str, color: str, marker: str, size: float, zorder: int
) -> None:
    """A grid's points, joined where their preferences are neighbours: a line for two objectives, a net for more."""
    points, preferences = _points(grid, pair), preference_matrix(grid)
    if preferences.shape[1] <= 2:
        axes.plot(*points[preferences[:, 0].argsort()].T, color=color, linewidth=size / 24, zorder=zorder)
    elif len(grid) > 1:
        distances = pdist(preferences, "cityblock")
        neighbours = np.argwhere(np.triu(squareform(np.isclose(distances, distances.min()))))
        axes.add_collection(LineCollection(list(points[neighbours]), colors=color, linewidths=0.8, alpha=0.4))
    size /= 1 if len(grid) <= LABELLED else 2
    x, y = points.T
    axes.scatter(x, y, s=size, c=color, marker=marker, edgecolors="white", lw=0.7, zorder=zorder + 0.5, label=label)


def _label(axes: Axes, pair: Pair, grid: Sequence[Scores]) -> None:
    """Write each point's weights where they cover the least, corners first. A crowded inner point goes without."""
    ends = corners(preference_matrix(grid))
    inner = [index for index in range(len(grid)) if index not in ends and len(grid) <= LABELLED]
    points = _points(grid, pair)
    marks = [np.asarray(collection.get_offsets()) for collection in axes.collections]
    lines = [np.asarray(line.get_xydata()) for line in axes.lines if line.get_transform() == axes.transData]
    marks += [np.linspace(line[:-1], line[1:], 20).reshape(-1, 2) for line in lines]
    covered = axes.transData.transform(np.concatenate(marks))
    taken: list[Bbox] = []

    def cost(box: Bbox) -> float:
        outside = not all(axes.bbox.contains(*corner) for corner in box.corners())
        return COLLISION * (outside + box.count_overlaps(taken)) + box.padded(5).count_contains(covered)

    for index in ends + inner:
        weight = "bold" if index in ends else "normal"
        style: Scores = {"textcoords": "offset points", "color": BLUE, "fontsize": 8.5, "weight": weight, "zorder": 8}
        style["path_effects"] = [withStroke(linewidth=3, foreground="white")]
        texts = [
            axes.annotate(weights(grid[index]["preference"]), points[index], (x, y), ha=across, va=up, **style)
            for (x, across), (y, up) in (NEAR + FAR if index in ends else NEAR)
        ]
        best = min(texts, key=lambda text: cost(text.get_window_extent()))
        if index in ends or cost(best.get_window_extent()) < COLLISION:
            taken.append(best.get_window_extent().padded(2))
            texts.remove(best)
        for text in texts:
            text.remove()


def _points(rows: Sequence[Scores], pair: Pair) -> np.ndarray:
    return np.array([[row[name] for name in pair] for row in rows])


def _short(run: str) -> str:
    """The end of a path. Matplotlib leaves out of the legend a label that starts with an underscore."""
    return (run if len(run) <= 32 else f"…{run[-31:]}").lstrip("_")
