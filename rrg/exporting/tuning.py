"""A site's own operating points: a copy of an export that names or marks chosen findings at a chosen sensitivity.

Each finding gets a ceiling on its threshold, which holds at every preference. Needs no PyTorch.
"""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np
from scipy.special import expit, logit
from scipy.stats import beta, median_abs_deviation

from rrg.core.errors import UserError, log
from rrg.core.observations import NO_FINDING, OBSERVATIONS
from rrg.data.tables import plain_name
from rrg.evaluation.drafts import draft
from rrg.evaluation.findings import urgent_marks
from rrg.evaluation.models import Model
from rrg.evaluation.results import Results
from rrg.evaluation.scoring import Method, Scorer, Scores
from rrg.evaluation.steering import corners
from rrg.evaluation.tables import Table, at, conditions, findings_table, table, urgent_table
from rrg.exporting.folder import retuned
from rrg.metrics.clinical import share
from rrg.runtime.exported import CARD
from rrg.runtime.runner import Runner

FEWEST_POSITIVES = 10  # patients
CONFIDENCE = 0.95  # that a threshold reaches its target on new studies of the same kind
MARGIN = 0.1  # in log-odds below a threshold's last positive, as hosts round and an older model's prompt is no step
FALSE_ALARMS = 0.01  # the share of the site's sound images that may be called unfamiliar
JUNK = 5.0  # robust standard deviations of log unfamiliarity, above which an image is no sound one


def parse_targets(texts: Sequence[str], flag: str) -> dict[int, float]:
    """Each `Finding=share`, by the observation's index."""
    indices, targets = {plain_name(name): index for index, name in enumerate(OBSERVATIONS[:NO_FINDING])}, {}
    for text in texts:
        name, _, number = text.partition("=")
        if (index := indices.get(plain_name(name))) is None or index in targets:
            raise UserError(f"{flag} {text}: name once one of {', '.join(OBSERVATIONS[:NO_FINDING])}")
        if not number.replace(".", "", 1).isdecimal() or not 0 < float(number) < 1:
            raise UserError(f"{flag} {text}: give a share above 0 and below 1, such as {name}=0.9")
        targets[index] = float(number)
    return targets


def tune(model: Model, method: Method, out: Path, stated: Mapping[int, float], marked: Mapping[int, float]) -> Results:
    """`stated` and `marked` are the sensitivities of the drafts and of the urgent mark. What they omit is kept."""
    results, source, drafter, config = model.results, Path(str(model.results.run)), model.drafter, model.drafter.config
    if not config.ceiling or not config.unfamiliarity_limit:
        raise UserError(f"{source} has no thresholds to set; export its checkpoint again, with --findings")
    if out.exists() and any(out.iterdir()):
        raise UserError(f"{out} is not empty; give --tuned a new folder")
    for index in {*stated, *marked}:  # before the long part
        _patients(Scorer(model.rows, method), index)
    scorer = Scorer((before := model.draft()[0]).rows, method)
    scores = logit(np.array([row.probabilities for row in before.rows])).clip(-80, 15)

    def fit(index: int, target: float) -> float:
        return threshold(scores[scorer.true[:, index], index], _patients(scorer, index), target)

    ceiling = [fit(index, stated[index]) if index in stated else old for index, old in enumerate(config.ceiling)]
    urgent = {OBSERVATIONS[index]: float(expit(fit(index, target))) for index, target in marked.items()}
    unfamiliar = familiar(np.array([row.unfamiliarity for row in before.rows]), config.unfamiliarity_limit, config.far)
    values: dict[str, Any] = {"ceiling": ceiling, "urgent": urgent, "unfamiliarity_limit": unfamiliar["limit"]}
    with TemporaryDirectory() as scratch:  # the copy's own drafts are what is reported
        trial = replace(retuned(source, folder := Path(scratch, "model"), notes=(), **values), beam=config.beam)
        drafter = replace(drafter, config=trial, runner=Runner(folder, drafter.runner.device))
        (after,) = draft([drafter], drafter.images([row.study for row in before.rows]))
    results.note(method, after.rows)
    results.grid, old = ([one.row for one in scorer.sweep(drafts)] for drafts in (after, before))
    results.urgent, targets = urgent_marks(Scorer(after.rows, method)) if method.labeler else {}, {}
    for index, target in stated.items():
        if (reached := min(row["observations"][OBSERVATIONS[index]]["sensitivity"] for row in results.grid)) < target:
            raise UserError(
                f"at some preference the drafts would name {OBSERVATIONS[index]} in only {reached:.0%} of its cases, "
                "as this model may ignore its prompt; ask for less, or train one with a phrasebook"
            )
        targets[OBSERVATIONS[index]] = {"target": target, "ceiling": float(expit(ceiling[index]))}
    results.more = {"targets": targets, "grid_before": old, "unfamiliar": unfamiliar, "tuned": str(out)}

    notes = [f"Fitted on {conditions(replace(results, data=None)).partition('; F1')[0]}.", ""]
    notes += [line for one in tuning_tables(results) for line in (f"{one.title}.", "", one.markdown(), "")]
    if earlier := (source / CARD).read_text("utf-8").partition("\nFitted on ")[2].partition("\n## ")[0]:
        notes.append(f"An earlier tuning's targets still hold, but for any set anew above. Fitted on {earlier.strip()}")
    counts = {name: results.urgent[name] for name in urgent}
    results.more["model"] = retuned(source, out, notes=notes, counts=counts, **values).id
    log.info("wrote %s to %s", results.more["model"], out)
    return results


def _patients(scorer: Scorer, index: int) -> int:
    if (count := len(set(scorer.people[scorer.true[:, index]]))) < FEWEST_POSITIVES:
        raise UserError(
            f"the reports of only {count} patients name {OBSERVATIONS[index]}, and a threshold needs "
            f"{FEWEST_POSITIVES}; add studies, or choose another --split"
        )
    return count


def threshold(scores: np.ndarray, patients: int, target: float) -> float:
    """The log-odds that, with CONFIDENCE, the `target` share of new positives will reach.

    Whatever their distribution, the share below the k-th lowest of n is Beta(k, n - k + 1). Where even the lowest
    leaves too much below it, the lowest quarter is carried on as an exponential tail.
    """
    ranked, k = np.sort(scores), np.arange(1, patients + 1)
    missed = beta.ppf(CONFIDENCE, k, patients - k + 1)
    passed_over = max(0, int((missed <= 1 - target).sum()) - 1) * len(ranked) // patients
    tail = np.mean(ranked[len(ranked) // 4] - ranked[: len(ranked) // 4])
    return float(ranked[passed_over] - tail * max(0, np.log(missed[0] / (1 - target))) - MARGIN)


def familiar(distances: np.ndarray, limit: float, far: float) -> Scores:
    """A new limit from distances in units of the old. It never passes `far`, from which training's refuses."""
    logs = np.log(distances + 1e-9)
    sound = np.sort(distances[logs <= np.median(logs) + JUNK * median_abs_deviation(logs, scale="normal")]) * limit
    gaps = len(sound) + 1  # a new image falls into each gap between the others equally often
    new = min(far, 1.001 * float(sound[min(len(sound), int(np.ceil((1 - FALSE_ALARMS) * gaps))) - 1]))
    expected, left_out = float((sound > new).sum() + 1) / gaps, len(distances) - len(sound)
    return {"before": share(distances > 1), "limit": new, "expected": expected, "left_out": left_out}


def tuning_tables(results: Results) -> list[Table]:
    tables, grids = [], {"Before": results.more["grid_before"], "Now": results.grid}
    for name, found in results.more["targets"].items():
        rows = {at(when, row): row["observations"][name] for when, grid in grids.items() for row in corners(grid)}
        heading = (
            f"{name}, for a sensitivity of {found['target']:g}: named from a probability of {found['ceiling']:.3g}"
        )
        tables.append(findings_table(heading, rows))
    heading = "Unfamiliar images: flagged before, expected of new sound ones, and left out as junk"
    tables += [urgent_table(results.urgent)] if results.urgent else []
    return [*tables, table(heading, {"All": results.more["unfamiliar"]}, ("before", "expected", "left_out"))]
