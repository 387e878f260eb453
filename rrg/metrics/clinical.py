"""Clinical efficacy: how well the observations of generated reports agree with those of their references.

`predicted` and `true` are the boolean [N, observations] arrays of `positives`. In precision, recall and F1,
0 / 0 is 0, as in the field. A sensitivity or specificity of no case is None.
"""

from typing import Any

import numpy as np

from rrg.core.errors import UserError
from rrg.core.observations import NO_FINDING, OBSERVATIONS, POSITIVE, UNCERTAIN

# The observations of the CheXpert competition.
FIVE = [
    OBSERVATIONS.index(name) for name in ("Cardiomegaly", "Edema", "Consolidation", "Atelectasis", "Pleural Effusion")
]


def positives(labels: np.ndarray, uncertain: str = "negative") -> np.ndarray:
    """A labeler's statuses as booleans. `uncertain` counts as `negative` (the paper) or `positive` (f1chexbert)."""
    return np.isin(labels, counted_statuses(uncertain))


def counted_statuses(uncertain: str) -> tuple[int, ...]:
    if uncertain not in ("negative", "positive"):
        raise UserError(f"uncertain findings count as negative or positive, not {uncertain!r}")
    return (POSITIVE, UNCERTAIN) if uncertain == "positive" else (POSITIVE,)


def example_scores(predicted: np.ndarray, true: np.ndarray) -> dict[str, np.ndarray]:
    """The precision, recall and f1 of each report."""
    return _scores(predicted, true, axis=-1)


def micro_f1(predicted: np.ndarray, true: np.ndarray) -> float:
    """F1 from the counts of all reports and all the given observations, pooled."""
    return float(_scores(predicted, true, axis=None)["f1"])


def clinical_scores(predicted: np.ndarray, true: np.ndarray) -> dict[str, float]:
    """The headline `precision`, `recall`, `f1` and `abnormal_f1`, then every variant, named like `macro_f1_5`."""
    variants = {
        f"{averaging}_{name}_{size}": float(values.mean()) if values.size else 0.0
        for size, columns in ((14, slice(None)), (5, FIVE))
        for averaging, axis in (("micro", None), ("macro", 0), ("example", 1))
        for name, values in _scores(predicted[:, columns], true[:, columns], axis).items()
    }
    headline = {name: variants[f"example_{name}_14"] for name in ("precision", "recall", "f1")}
    return headline | {"abnormal_f1": micro_f1(predicted[:, :NO_FINDING], true[:, :NO_FINDING])} | variants


def per_observation(predicted: np.ndarray, true: np.ndarray) -> dict[str, dict[str, Any]]:
    """Each observation's scores, and its support: the number of references that state it."""
    columns = _scores(predicted, true, axis=0) | {"support": true.sum(axis=0)}
    found = {}
    for index, observation in enumerate(OBSERVATIONS):
        stated, present = predicted[:, index], true[:, index]
        right = {"sensitivity": stated[present], "specificity": ~stated[~present]}
        found[observation] = {name: values[index].item() for name, values in columns.items()}
        found[observation] |= {name: share(cases) for name, cases in right.items()}
        found[observation]["intervals"] = {name: wilson(cases) for name, cases in right.items()}
    return found


def share(cases: np.ndarray) -> float | None:
    return float(cases.mean()) if cases.size else None


def wilson(cases: np.ndarray) -> list[float] | None:
    """The 95% interval of a share. Unlike a bootstrap's, it does not shrink to a point at 3 of 3."""
    if not cases.size:
        return None
    hits, z = cases.sum(), 1.959964
    centre, half = hits + z**2 / 2, z * np.sqrt(hits * (1 - cases.mean()) + z**2 / 4)
    return (np.array([centre - half, centre + half]) / (cases.size + z**2)).clip(0, 1).tolist()


def _scores(predicted: np.ndarray, true: np.ndarray, axis: int | None) -> dict[str, np.ndarray]:
    """Precision, recall and F1, from counts pooled along `axis`."""
    if predicted.dtype != bool or true.dtype != bool:  # a NEGATIVE status is a true value
        raise TypeError("clinical scores take the booleans of positives(), not a labeler's statuses")
    hits, claimed, present = (predicted & true).sum(axis), predicted.sum(axis), true.sum(axis)
    return {
        "precision": hits / np.maximum(claimed, 1),
        "recall": hits / np.maximum(present, 1),
        "f1": 2 * hits / np.maximum(claimed + present, 1),
    }
