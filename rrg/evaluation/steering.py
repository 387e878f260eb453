"""How far, and how faithfully, the preference moves the scores of a grid."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from rrg.evaluation.scoring import Scores
from rrg.metrics.objectives import CLINICAL
from rrg.metrics.radcliq import composite

RADCLIQ_ORIGIN = float(composite([0, 0, 0, 0]))  # the score of a report that has nothing in common with its reference


def direction(name: str) -> int:
    """1 for a score where higher is better, and -1 where lower is."""
    return -1 if name == "radcliq" else 1


def watched(objectives: Sequence[str]) -> list[str]:
    """The objectives, and abnormal F1, which a report of no finding cannot earn."""
    return [*objectives, "abnormal_f1"]


def weight_on(name: str, preference: dict[str, float]) -> float:
    """Abnormal F1 is no objective, so it goes by the weight of all the clinical ones."""
    names = (*CLINICAL, "radcliq") if name == "abnormal_f1" else (name,)
    return round(sum(preference.get(objective, 0) for objective in names), 9)


def preference_matrix(grid: Sequence[Scores]) -> np.ndarray:
    return np.array([list(row["preference"].values()) for row in grid], dtype=float)


def corners(preferences: np.ndarray) -> list[int]:
    """The rows that give some objective its largest weight."""
    return sorted(set(preferences.argmax(0).tolist()))


def steering(grid: Sequence[Scores], objectives: Sequence[str]) -> dict[str, Any]:
    """Each score's span and rank correlation with its weight, and the hypervolume of the front."""
    gains = {name: np.array([_gain(name, row[name]) for row in grid]) for name in watched(objectives)}
    found: dict[str, Any] = {"hypervolume": hypervolume(np.column_stack([gains[name] for name in objectives]))}
    if set(objectives) == {"bleu1", "f1"}:
        found["hypervolume_bleu1_abnormal_f1"] = hypervolume(np.column_stack([gains["bleu1"], gains["abnormal_f1"]]))
    found["objectives"] = {
        name: {
            "span": float(np.ptp(values)),
            "spearman": spearman(np.array([weight_on(name, row["preference"]) for row in grid]), values),
        }
        for name, values in gains.items()
    }
    return found


def _gain(name: str, score: float) -> float:
    """A score as its distance from the origin, in the better direction."""
    return RADCLIQ_ORIGIN - score if name == "radcliq" else score


def spearman(first: np.ndarray, second: np.ndarray) -> float | None:
    """None where either side is constant."""
    from scipy.stats import spearmanr

    return round(float(spearmanr(first, second).statistic), 12) if np.ptp(first) and np.ptp(second) else None


def hypervolume(points: np.ndarray) -> float:
    """The volume between the origin and the points [N, dimensions]. What lies below the origin adds none."""
    import moocore

    return float(moocore.hypervolume(points, ref=np.zeros(points.shape[1]), maximise=True))
