"""Whether a draft gives its findings the side, zone and size that its reference does.

Only stated findings count, and with `uncertain="positive"` hedged ones too.
"""

from collections import defaultdict
from collections.abc import Sequence
from functools import lru_cache

import numpy as np
from numpy.typing import ArrayLike

from rrg.metrics.clinical import counted_statuses, share
from rrg.reading.facts import facts

# A value's index is its code, as in `places`.
SIDES = ("", "right", "left", "both")
ZONES = ("", "upper", "middle", "lower")
SIZES = ("", "small", "moderate", "large")

_OPPOSITE = {"left": "right", "right": "left"}


def detail_counts(made: str, true: str, uncertain: str = "negative") -> tuple[int, int, int]:
    """The items that a draft shares with its reference, those of the draft, and those of the reference.

    So that listing them all never pays, the zones or sizes of one observation count only if all are true.
    """
    ours, theirs = _items(made, uncertain), _items(true, uncertain)
    hits = sum(len(values) for key, values in ours.items() if values <= theirs.get(key, set()))
    return hits, sum(map(len, ours.values())), sum(map(len, theirs.values()))


def detail_f1(counts: ArrayLike) -> np.ndarray:
    """F1 [...] from `detail_counts` [..., 3]. The counts of a corpus are the sum of its reports' counts."""
    hits, in_made, in_true = np.moveaxis(np.asarray(counts), -1, 0)
    return 2 * hits / np.where(in_made + in_true > 0, in_made + in_true, 1)


def side_scores(
    drafts: Sequence[str], references: Sequence[str], uncertain: str = "negative"
) -> dict[str, float | None]:
    """What the drafts make of the references' one-sided findings, as shares. A missed finding has no side."""
    pairs = [pair for texts in zip(drafts, references, strict=True) for pair in _one_sided(*texts, uncertain)]
    given, true = np.array(pairs, dtype=str).reshape(-1, 2).T
    return {
        "one_sided": len(pairs),
        "true_side": share(given == true),
        "opposite_side": share(np.isin(given, list(_OPPOSITE)) & (given != true)),
        "both_sides": share(given == "both"),
        "no_side": share(given == ""),
        "names_side": share(np.array([bool(_sides(draft, uncertain)) for draft in drafts])),
    }


@lru_cache(maxsize=2**16)
def _items(text: str, uncertain: str) -> dict[tuple[int, str], set[str]]:
    """The values of each observation's kinds of detail. Left and right together are the one side `both`."""
    items, counted = defaultdict(set), counted_statuses(uncertain)
    for fact in facts(text):
        if fact.status in counted:
            for kind, value in zip(("observation", "side", "zone", "size"), ("stated", *fact[2:]), strict=True):
                if value:
                    items[fact.observation, kind].add(value)
    return {key: {"both"} if key[1] == "side" and len(values) > 1 else values for key, values in items.items()}


def _sides(text: str, uncertain: str) -> dict[int, str]:
    items = _items(text, uncertain).items()
    return {observation: min(values) for (observation, kind), values in items if kind == "side"}


def _one_sided(made: str, true: str, uncertain: str) -> list[tuple[str, str]]:
    """The side given and the true side, for each one-sided finding of the reference."""
    given, sides = _sides(made, uncertain), _sides(true, uncertain)
    return [(given.get(observation, ""), side) for observation, side in sides.items() if side != "both"]
