"""BLEU and ROUGE-L as the field computes them (pycocoevalcap's formulas), on tokens or ids.

Both are rewards too, called for every sample of every step.
"""

from collections import Counter
from collections.abc import Hashable, Sequence

import numpy as np
from numpy.typing import ArrayLike

ROUGE_BETA = 1.2

# pycocoevalcap's guards against 0 / 0. They decide the score of a report that shares no n-gram with its reference.
_TINY, _SMALL = 1e-15, 1e-9


def bleu_counts(hypothesis: Sequence[Hashable], reference: Sequence[Hashable], order: int = 4) -> np.ndarray:
    """Clipped matches of each order, the hypothesis's n-grams of each order, and the reference's length.

    The counts of a corpus are the sum of its reports' counts.
    """
    orders = range(1, order + 1)
    matches = [_matches(hypothesis, reference, n) for n in orders]
    candidates = [max(0, len(hypothesis) - n + 1) for n in orders]
    return np.array([*matches, *candidates, len(reference)])


def _matches(hypothesis: Sequence[Hashable], reference: Sequence[Hashable], n: int) -> int:
    ours, theirs = (
        tokens if n == 1 else list(zip(*[tokens[start:] for start in range(n)], strict=False))
        for tokens in (hypothesis, reference)
    )
    if len(distinct := set(ours)) == len(ours):  # as most longer n-grams are, and then none needs clipping
        return len(distinct.intersection(theirs))
    return (Counter(ours) & Counter(theirs)).total()


def bleu(counts: ArrayLike) -> np.ndarray:
    """BLEU-1 to BLEU-order [..., order] from the `bleu_counts` of reports or corpora [..., 2 * order + 1]."""
    counts = np.asarray(counts, dtype=np.float64)
    order = counts.shape[-1] // 2
    matches, candidates, reference_length = counts[..., :order], counts[..., order:-1], counts[..., -1:]
    precisions = (matches + _TINY) / (candidates + _SMALL)
    length_ratio = (candidates[..., :1] + _TINY) / (reference_length + _SMALL)
    brevity_penalty = np.exp(np.minimum(0, 1 - 1 / length_ratio))
    return brevity_penalty * np.cumprod(precisions, axis=-1) ** (1 / np.arange(1, order + 1))


def rouge_l(hypothesis: Sequence[Hashable], reference: Sequence[Hashable]) -> float:
    """The F-measure of the longest common subsequence. A corpus scores the mean of its reports."""
    common = _lcs_length(hypothesis, reference)
    if common == 0:
        return 0.0
    precision, recall = common / len(hypothesis), common / len(reference)
    return (1 + ROUGE_BETA**2) * precision * recall / (recall + ROUGE_BETA**2 * precision)


def _lcs_length(first: Sequence[Hashable], second: Sequence[Hashable]) -> int:
    """Bit-parallel: one integer holds a row of the usual table, with a 0 wherever the row steps up."""
    places: dict[Hashable, int] = {}
    for index, token in enumerate(second):
        places[token] = places.get(token, 0) | 1 << index
    row = ones = (1 << len(second)) - 1
    for token in first:
        matched = row & places.get(token, 0)
        row = ((row + matched) | (row - matched)) & ones
    return len(second) - row.bit_count()
