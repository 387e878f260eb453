"""From a finding's map to its region and its picture. A map shows what moved the model, and outlines no disease."""

from typing import Any

import numpy as np
from PIL import Image

from rrg.core.observations import NEGATIVE, OBSERVATIONS
from rrg.imaging.images import Box
from rrg.reading.facts import facts

# The spans of x that a side leaves, each with a peak of its own. The patient's right is on the picture's left.
SPANS = {None: [(0.0, 1.0)], "right": [(0.0, 0.5)], "left": [(0.5, 1.0)], "both": [(0.0, 0.5), (0.5, 1.0)]}
LEVEL = 0.5  # of the peak's odds, which a patch of the region has


def region(name: str, text: str, log_odds: np.ndarray, frame: Box) -> dict[str, Any]:
    """On the side that the text gives the finding. `frame` is the part of the original image that the map covers."""
    found = [fact for fact in facts(text) if OBSERVATIONS[fact.observation] == name and fact.status != NEGATIVE]
    sides = {fact.side for fact in found if fact.side}
    side = "both" if len(sides) > 1 else next(iter(sides), None)
    rows, columns = np.nonzero(np.any([round_the_peak(odds(log_odds, *span)) for span in SPANS[side]], axis=0))
    left, top, right, bottom = frame
    x = np.linspace(left, right, log_odds.shape[1] + 1).clip(SPANS[side][0][0], SPANS[side][-1][1])
    y = np.linspace(top, bottom, log_odds.shape[0] + 1)
    box = x[columns.min()], y[rows.min()], x[columns.max() + 1], y[rows.max() + 1]
    return {"box": [round(float(edge), 4) for edge in box], "side": side}


def odds(log_odds: np.ndarray, start: float, end: float) -> np.ndarray:
    """As a share of the highest in a span of x, and 0 outside it."""
    edges = np.linspace(0, 1, log_odds.shape[1] + 1).round(6)
    inside = np.where((edges[1:] > start) & (edges[:-1] < end), log_odds, -np.inf)
    return np.exp(inside - inside.max())


def round_the_peak(shares: np.ndarray) -> np.ndarray:
    """The patches at LEVEL or above that are joined to the highest."""
    joined = np.arange(shares.size).reshape(shares.shape) == shares.argmax()
    while True:
        wide = np.pad(joined, 1)
        grown = (joined | wide[:-2, 1:-1] | wide[2:, 1:-1] | wide[1:-1, :-2] | wide[1:-1, 2:]) & (shares >= LEVEL)
        if np.array_equal(grown, joined):
            return joined
        joined = grown


def picture(pixels: np.ndarray, log_odds: np.ndarray, side: str | None) -> Image.Image:
    """The model's input under the map, in orange."""
    grey, shares = Image.fromarray(pixels), np.max([odds(log_odds, *span) for span in SPANS[side]], axis=0)
    opacity = Image.fromarray((128 * shares).astype(np.uint8)).resize(grey.size, Image.Resampling.BILINEAR)
    return Image.composite(Image.new("RGB", grey.size, "darkorange"), grey.convert("RGB"), opacity)
