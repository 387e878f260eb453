"""The check of an int8 export: its reports and findings against fp32's, on validation studies."""

from itertools import chain
from operator import eq

import numpy as np

from rrg.core.errors import UserError, log
from rrg.data.loader import Loader
from rrg.evaluation.drafts import Drafter, Drafts, draft
from rrg.evaluation.method import labeler_for, load_method
from rrg.evaluation.models import preferences
from rrg.evaluation.scoring import Method, Scorer
from rrg.runtime.exported import Description
from rrg.runtime.runner import Runner

INT8_MARGIN = 0.02
SCORES = {"bleu1": "BLEU-1", "f1": "F1 (rules)", "abnormal_f1": "abnormal F1 (rules)"}


def check_int8(
    exact: Runner, rounded: Runner, loader: Loader, description: Description, allow_loss: bool
) -> dict[str, float]:
    """Compare int8 with fp32 on validation studies, pooled over the corners and the middle preferences."""
    drafters = [Drafter(description, one, preferences(description.objectives, (), 0.5)) for one in (exact, rounded)]
    fp32, int8 = draft(drafters, loader)
    if not fp32.rows:
        raise UserError("int8 is checked on validation studies, and none can be read; give --data that has some")
    method = load_method(labeler_for(fp32.rows, "rules", or_none=True), drafters[0].uncertain)
    before, after, where = _scores(fp32, method), _scores(int8, method), f"on {len(fp32.rows)} validation studies"
    same = list(map(eq, chain(*fp32.columns), chain(*int8.columns)))
    checks = {f"share of int8 reports equal to fp32's, {where}": float(np.mean(same))}
    for name in before:
        checks |= {f"{name}, fp32": before[name], f"{name}, int8": after[name]}
    losses = {name: before[name] - after[name] for name in before}
    if description.observations:
        changes = np.subtract(*(np.array([row.probabilities for row in one.rows]) for one in (fp32, int8)))
        losses["a finding's probability"] = largest = float(np.abs(changes).mean(axis=0).max())
        checks["mean change of the probability that int8 moves most"] = largest

    if lost := [f"{loss:.3f} in {name}" for name, loss in losses.items() if loss > INT8_MARGIN]:
        problem = f"{where} int8 loses {', '.join(lost)}, more than {INT8_MARGIN}"
        if not allow_loss:
            raise UserError(f"{problem}, so nothing was written; use --precision fp32, or accept it with --allow-loss")
        log.warning(problem)
        checks["largest loss of int8, accepted by --allow-loss"] = max(losses.values())
    return checks


def _scores(drafts: Drafts, method: Method) -> dict[str, float]:
    """Those for which more is better."""
    scores = Scorer([*drafts.rows] * len(drafts.preferences), method)([*chain(*drafts.columns)]).scores
    found = {title: scores[name] for name, title in SCORES.items() if scores[name] is not None}
    if familiar := [row.unfamiliarity <= 1 for row in drafts.rows if row.unfamiliarity is not None]:
        found["share of familiar images"] = float(np.mean(familiar))
    return found
