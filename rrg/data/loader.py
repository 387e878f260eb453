"""Studies to batches of model inputs, read ahead on threads. An unreadable study is skipped, counted and named."""

from collections.abc import Callable, Iterable, Iterator, Sequence

import numpy as np

from rrg.core.errors import UserError, log
from rrg.core.preprocessing import Preprocessing
from rrg.core.threads import read_ahead
from rrg.data.studies import Study
from rrg.imaging.views import read_views

Reader = Callable[[int], np.ndarray]  # a study's index to its pixels [V, size, size] or its features [S, channels]


def pixel_reader(studies: Sequence[Study], views: int, preprocessing: Preprocessing) -> Reader:
    return lambda index: read_views(studies[index].images, views, preprocessing).pixels


class Loader:
    def __init__(self, studies: Sequence[Study], read: Reader, threads: int | None = None) -> None:
        self.studies, self.read, self.threads = studies, read, threads
        self.skipped: set[int] = set()

    def in_order(self, size: int, rank: int = 0, ranks: int = 1) -> Iterator[tuple[list[int], np.ndarray]]:
        """The indices and inputs of this rank's share of the studies, each readable one once."""
        mine = range(rank, len(self.studies), ranks)
        batches = (mine[start : start + size] for start in range(0, len(mine), size))
        for batch in read_ahead(self._readable, batches, self.threads):
            if batch:
                yield list(batch), np.stack(list(batch.values()))

    def full_batch(self, indices: Iterable[int]) -> tuple[list[int], np.ndarray]:
        """The next readable study stands in for an unreadable one, so that every rank's batch keeps its size."""
        kept, inputs = zip(*map(self._first_readable, indices), strict=True)
        return list(kept), np.stack(inputs)

    def _first_readable(self, start: int) -> tuple[int, np.ndarray]:
        for index in range(start, start + min(len(self.studies), 100)):
            if found := self._readable([index % len(self.studies)]):
                return found.popitem()
        raise UserError(f"no image from {self.studies[start].where} on can be read; check the data's disk")

    def _readable(self, indices: Iterable[int]) -> dict[int, np.ndarray]:
        found = {}
        for index in indices:
            try:
                found[index] = self.read(index)
            except UserError as error:
                if index not in self.skipped:
                    self.skipped.add(index)
                    log.warning("skipped %s: %s", self.studies[index].where, error)
        return found


def shuffled_batches(studies: int, size: int, seed: int, start: int, stop: int) -> Iterator[np.ndarray]:
    """The study indices of updates `start` to `stop`. They depend on nothing else, so a run resumes at any update.

    An epoch's last batch is filled up from its first.
    """
    per_epoch = -(-studies // size)
    for epoch in range(start // per_epoch, -(-stop // per_epoch)):
        order = np.resize(np.random.default_rng([seed, epoch]).permutation(studies), (per_epoch, size))
        yield from order[max(0, start - epoch * per_epoch) : stop - epoch * per_epoch]
