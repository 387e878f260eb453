"""What a grid shows: how far the preference moves its scores, and its lead over each control at each corner."""

import re
from collections.abc import Mapping, Sequence

import numpy as np

from rrg.evaluation.results import Results
from rrg.evaluation.scoring import Scored, Scores, interval
from rrg.metrics.objectives import OF_FINDINGS
from rrg.metrics.radcliq import composite

RADCLIQ_ORIGIN = float(composite([0, 0, 0, 0]))  # the score of a report that has nothing in common with its reference
CONTROLS = {"fixed_reports": "a fixed report", "shuffled_images": "itself on shuffled images", "mle": "its MLE start"}


def direction(name: str) -> int:
    """1 for a score where higher is better, and -1 where lower is."""
    return -1 if name == "radcliq" else 1


def best_fixed(rows: Sequence[Scores]) -> Scores:
    """Each score has its own best fixed report."""
    names = dict.fromkeys(name for row in rows for name in row["intervals"])
    return {name: direction(name) * max(direction(name) * row[name] for row in rows if name in row) for name in names}


def watched(row: Scores) -> list[str]:
    """The objectives that are scored, or else BLEU-1; and abnormal F1, which a report of no finding cannot earn."""
    names = [name for name in row["preference"] if row.get(name) is not None] or ["bleu1"]
    return list(dict.fromkeys(names + ["abnormal_f1"] * (row["abnormal_f1"] is not None)))


def weights_on(name: str, rows: Sequence[Scores]) -> np.ndarray:
    """Abnormal F1, if no objective, has the weight of all the clinical ones. A file's label may spell weights out."""
    spelt = [dict(re.findall(r"([\w.:]+)['\"]?[=:] ?([\d.]+(?:e-\d+)?)", str(row.get("preference")))) for row in rows]
    names = OF_FINDINGS if name == "abnormal_f1" and name not in spelt[0] else (name,)
    return np.round([sum(float(weights.get(one, 0)) for one in names) for weights in spelt], 9)


def corners(grid: Sequence[Scores], between: int = 0) -> list[Scores]:
    """The rows that give some objective its largest weight, and up to `between` at even steps. Of a file, all."""
    if isinstance(grid[0]["preference"], str):
        return list(grid)
    ends = np.array([list(row["preference"].values()) for row in grid]).argmax(0)
    return [grid[index] for index in sorted({*ends, *np.linspace(0, len(grid) - 1, between).round().astype(int)})]


def judge(results: Results, grid: Sequence[Scored], blind: Mapping[str, list[Scored]], mle: Sequence[Scored]) -> None:
    """Add the controls to the results, with the leads over them, the steering, and a warning for each failure."""
    results.controls = {name: [one.row for one in rows] or None for name, rows in {**blind, "mle_grid": mle}.items()}
    results.comparisons, results.paired = against(grid, blind), against(grid, {"mle": mle} if mle else {})
    failed = [one for one in results.comparisons if not one["beaten"]]
    for one in failed + [one for one in results.paired if one["interval"][1] < 0 and one["score"] in one["preference"]]:
        results.warnings.append(
            f"on {one['score']} the model does not beat {CONTROLS[one['control']]}: {one['model_score']:.3f} against "
            + "{:.3f} (95% interval of its lead: {:+.3f} to {:+.3f})".format(one["control_score"], *one["interval"])
        )
    results.steering, backwards = steering(results.grid)
    results.warnings += backwards


def against(grid: Sequence[Scored], controls: Mapping[str, Sequence[Scored]]) -> list[Scores]:
    """Each watched score at its own corner, against each control. Of a file, every score that has an interval.

    The preference alone picks our corner. A control that has several candidates for it gets the strongest.
    """
    found, first = [], grid[0]
    for name in watched(first.scores) if isinstance(first.scores["preference"], dict) else first.resampled:
        corner, sign = int(weights_on(name, [one.scores for one in grid]).argmax()), direction(name)
        for kind, rows in controls.items():
            ours, rows = grid[corner], [rows[corner]] if kind == "shuffled_images" else rows
            ranks = [sign * one.scores[name] for one in rows], weights_on(name, [one.scores for one in rows])
            theirs = rows[np.lexsort(np.negative(ranks))[0]]
            # Rounded, as the mean of equal scores may differ from them in the last digit. Adding 0 turns -0 into 0.
            lead, leads = (np.round(sign * (a[name] - b[name]), 12) + 0 for a, b in zip(ours, theirs, strict=True))
            p_value = min(1.0, 2 * (int(min((leads <= 0).sum(), (leads >= 0).sum())) + 1) / (len(leads) + 1))
            test = {"score": name, "preference": ours.scores["preference"], "control": kind, "lead": float(lead)}
            test |= {"model_score": ours.scores[name], "control_score": theirs.scores[name], "p_value": p_value}
            found.append(test | {"interval": interval(leads), "beaten": interval(leads)[0] > 0})
    return found


def steering(grid: Sequence[Scores]) -> tuple[Scores, list[str]]:
    """Each score's span and rank correlation with its weight, and the front's volume; and which knobs run backwards."""
    from scipy.stats import spearmanr

    knobs, gains, warnings = {}, {}, []  # a gain is a score's distance from the origin, in the better direction
    for name in watched(grid[0]):
        weights, scores = weights_on(name, grid), np.array([row[name] for row in grid])
        gains[name] = gain = RADCLIQ_ORIGIN - scores if name == "radcliq" else scores
        rank = round(float(spearmanr(weights, gain).statistic), 12) if np.ptp(weights) and np.ptp(gain) else None
        knobs[name] = {"span": float(np.ptp(gain)), "spearman": rank}
        least, most = (scores[weights == end].mean() for end in (weights.min(), weights.max()))
        is_backwards = rank is not None and min(rank, direction(name) * (most - least)) < 0
        if is_backwards and name in grid[0]["preference"] and np.ptp(gain) >= 5e-4:  # less does not show
            ends = f"{least:.3f} at weight {weights.min():.2g} and {most:.3f} at weight {weights.max():.2g}"
            warnings.append(f"the knob for {name} runs backwards: {ends} (Spearman {rank:+.2f})")
    fronts = {"hypervolume": [name for name in gains if name in grid[0]["preference"]] or ["bleu1"]}
    if set(fronts["hypervolume"]) in ({"bleu1", "f1"}, {"bleu1", "abnormal_f1"}, {"bleu1", "detail_f1"}):
        fronts["hypervolume_bleu1_abnormal_f1"] = ["bleu1", "abnormal_f1"]
    volumes = {key: hypervolume(np.column_stack([gains[name] for name in names])) for key, names in fronts.items()}
    return volumes | {"objectives": knobs}, warnings


def hypervolume(points: np.ndarray) -> float:
    """The volume between the origin and the points [N, dimensions]. What lies below the origin adds none."""
    points = np.unique(points[(points > 0).all(1)], axis=0)  # by their first score, rising
    points = points[(points[:, None] <= points).all(2).sum(1) == 1]  # those that no other covers
    volume = points.prod(1).sum()
    for row, point in enumerate(points[:-1]):  # less the part of each box that the later ones cover
        volume -= point[0] * hypervolume(np.minimum(points[row + 1 :, 1:], point[1:]))
    return float(volume)
