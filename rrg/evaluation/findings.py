"""How well a model sees: its head's ranking, calibration and urgent marks, and how far the reports follow the head."""

import numpy as np

from rrg.core.observations import NO_FINDING, OBSERVATIONS
from rrg.evaluation.drafts import Drafts
from rrg.evaluation.scoring import Scorer, Scores, interval
from rrg.metrics.clinical import share, wilson

CALIBRATION_BINS = 5
FEWEST_CASES = 5  # of either kind, for an interval: resamples of fewer are all alike, which would look like certainty


def seeing(drafts: Drafts, scorer: Scorer) -> Scores:
    """Each is None where the table lacks those columns."""
    first, findings = drafts.rows[0], None
    if first.probabilities is not None and scorer.method.labeler:
        findings = head_scores(np.array([row.probabilities for row in drafts.rows]), scorer)
        findings["prompts"] = None if first.prompts is None else following(drafts, scorer)
    flagged = np.array([row.unfamiliarity > 1 for row in drafts.rows if row.unfamiliarity is not None])
    return {"findings": findings, "unfamiliar": share(flagged), "urgent": findings and urgent_marks(scorer) or None}


def urgent_marks(scorer: Scorer) -> Scores:
    found = {}
    for name in scorer.rows[0].urgent:
        flagged, cases = np.array([row.urgent[name] for row in scorer.rows]), scorer.true[:, OBSERVATIONS.index(name)]
        counts = {"studies": len(cases), "flagged": flagged.sum(), "cases": cases.sum(), "found": flagged[cases].sum()}
        rates = {"share_flagged": share(flagged), "sensitivity": share(flagged[cases])}
        found[name] = {key: int(count) for key, count in counts.items()} | rates | {"interval": wilson(flagged[cases])}
    return found


def head_scores(probabilities: np.ndarray, scorer: Scorer) -> Scores:
    """An observation has an AUC if some references state it and some do not. The mean is over those."""
    observations, areas, resampled = {}, [], []
    for name, predicted, true in zip(OBSERVATIONS, probabilities.T, scorer.true.T, strict=False):
        found: Scores = {"auc": None, "interval": None, "support": int(true.sum())}
        if true.any() and not true.all():
            areas.append(auc(predicted, true, np.ones((1, len(true)))).item())
            resampled.append(np.concatenate([auc(predicted, true, part) for part in scorer.times_drawn]))
            enough = min(true.sum(), (~true).sum()) >= FEWEST_CASES
            found |= {"auc": areas[-1], "interval": interval(resampled[-1]) if enough else None}
        observations[name] = found | {"calibration": calibration(predicted, true)}
    if not areas:
        return {"mean_auc": None, "mean_auc_interval": None, "observations": observations}
    means = np.ma.masked_invalid(resampled).mean(0).filled(np.nan)
    return {"mean_auc": float(np.mean(areas)), "mean_auc_interval": interval(means), "observations": observations}


def auc(predicted: np.ndarray, true: np.ndarray, times_drawn: np.ndarray) -> np.ndarray:
    """The chance that a positive outranks a negative, in each resample [resamples, studies]. NaN where one is absent.

    A tie counts as half. One sort serves all the resamples, for which a library would sort a thousand times.
    """
    negatives = np.flatnonzero(~true)[predicted[~true].argsort()]
    so_far = np.pad(times_drawn[:, negatives].cumsum(1, dtype=float), ((0, 0), (1, 0)))
    below, up_to = (so_far[:, predicted[negatives].searchsorted(predicted[true], side)] for side in ("left", "right"))
    positives = times_drawn[:, true]
    with np.errstate(invalid="ignore"):
        return (positives * (below + up_to) / 2).sum(1) / (positives.sum(1) * so_far[:, -1])


def calibration(predicted: np.ndarray, true: np.ndarray) -> list[Scores]:
    """The mean probability and the observed frequency, in bins of about equal size. Equal values share a bin."""
    bins = np.quantile(predicted, np.arange(1, CALIBRATION_BINS) / CALIBRATION_BINS).searchsorted(predicted)
    return [
        {"predicted": float(predicted[some].mean()), "observed": float(true[some].mean()), "studies": int(some.sum())}
        for some in np.unique(bins)[:, None] == bins
    ]


def following(drafts: Drafts, scorer: Scorer) -> list[Scores]:
    rows, prompts = [], np.array([row.prompts for row in drafts.rows]).swapaxes(0, 1)
    for preference, reports, prompted in zip(drafts.preferences, drafts.columns, prompts, strict=True):
        stated = scorer.method.findings(reports)[:, :NO_FINDING]
        shares = {"prompted_stated": share(stated[prompted]), "stated_unprompted": share(~prompted[stated])}
        rows.append({"preference": preference, "prompted": int(prompted.sum()), "stated": int(stated.sum())} | shares)
    return rows
