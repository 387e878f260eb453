"""Several evaluations as one: the spread between seeds, and the rows of --table."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from rrg.core.errors import UserError
from rrg.core.preference import parse_all
from rrg.evaluation.results import Results, label
from rrg.evaluation.scoring import Scores
from rrg.evaluation.steering import best_fixed, corners


def difference(ours: Results, theirs: Results) -> str | None:
    """What keeps two evaluated runs from being seeds of one method, as far as both have recorded it."""
    first, second = (
        {key: getattr(one, key) for key in ("dataset", "stage", "recipe", "objectives", "beam")}
        | (one.settings or {})
        | {"grid": [label(row["preference"]) for row in one.grid]}
        for one in (ours, theirs)
    )
    return next((f"{key}: {second[key]}, not {x}" for key, x in first.items() if x != second.get(key, x)), None)


def over_seeds(runs: Mapping[str, Results]) -> Results:
    """The runs' results in the shape of one run's, with the mean, min and max in place of each figure."""
    first = next(iter(runs.values()))
    for name, results in runs.items():
        first.require_same(results, name)
        if other := difference(first, results):
            raise UserError(f"{name} is no seed of the same method, as it has another {other}; use --table for those")
    if len({results.checkpoint_sha256 for results in runs.values()}) < len(runs):
        raise UserError(f"two of {', '.join(runs)} have the same checkpoint; give each seed once")
    parts = ("grid", "steering", "controls", "findings", "unfamiliar", "urgent")
    summed = {part: spread([getattr(one, part) for one in runs.values()]) for part in parts}
    warnings = [f"{name}: {warning}" for name, results in runs.items() for warning in results.warnings]
    return first.alike(**summed, objectives=first.objectives, warnings=warnings, more={"runs": list(runs)})


def spread(values: Sequence[Any]) -> Any:
    """None for what some run lacks. A run's intervals and calibration are left out, as their mean means nothing."""
    if None in values:
        return None
    if isinstance(first := values[0], dict):
        kept = [key for key in first if "interval" not in key and key not in ("calibration", "fixed_reports")]
        return {key: first[key] if key == "preference" else spread([one.get(key) for one in values]) for key in kept}
    if isinstance(first, list):
        return [spread(items) for items in zip(*values, strict=True)] if len(set(map(len, values))) == 1 else None
    return {"mean": float(np.mean(values)), "min": min(values), "max": max(values)}


def side_by_side(runs: Mapping[str, Results], prefs: Sequence[str]) -> Results:
    """Rows for each file, and for each run or group of seeds."""
    first, groups = next(iter(runs.values())), dict[str, dict[str, Results]]()
    for name, one in runs.items():
        first.require_same(one, name)
        seeds = (key for key in groups if one.settings and runs[key].settings and not difference(runs[key], one))
        groups.setdefault(next(seeds, name), {})[name] = one
    rows = [{"runs": list(group)} | row for group in groups.values() for row in _shown(over_seeds(group), prefs)]
    fixed = [row for results in runs.values() for row in results.controls.get("fixed_reports", ())]
    return first.alike(more={"rows": rows, "fixed_report": best_fixed(fixed)})


def _shown(results: Results, prefs: Sequence[str]) -> list[Scores]:
    """By default the row nearest to equal weights. If that gives some objective none, each objective's corner."""
    if not results.objectives:
        return results.grid
    grid = np.array([list(row["preference"].values()) for row in results.grid])
    distances = np.linalg.norm(grid - np.array(parse_all(prefs, results.objectives))[:, None], axis=2).round(6)
    if prefs and distances.min(1).any():
        raise UserError(f"{results.more['runs'][0]} was not evaluated at that preference; do so with the same --pref")
    nearest = distances.argmin(1)
    return [results.grid[index] for index in nearest] if prefs or grid[nearest].all() else corners(results.grid)
