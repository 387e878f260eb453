"""The table of drafts: a row for each study, with its reference and its report at each preference.

A Drafter fills it from a checkpoint or an export, and files.py from another system's file. scoring.py reads it.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from tqdm import tqdm

from rrg.core.vocabulary import Vocabulary, indication_ids, parts, whole
from rrg.data.loader import Loader, pixel_reader
from rrg.data.studies import Study
from rrg.reading.text import reference_tokens
from rrg.runtime.exported import Description

IMAGES_AT_ONCE = 16
PARTS = ("findings", "impression")

Weights = dict[str, float]  # a preference, by objective


class Text(NamedTuple):
    """A report or a reference, as it is scored."""

    tokens: tuple[str, ...]  # for the text metrics
    text: str  # for the labeler and the learned metrics
    cut: bool = False  # by the length limit, or in a file before its full stop
    parted: tuple[str, ...] | None = None  # the tokens with their separator, where the source keeps the parts apart

    @classmethod
    def of(cls, tokens: Sequence[str], cut: bool = False, has_parts: bool = False) -> "Text":
        words = tuple(whole(tokens))
        return cls(words, " ".join(words), cut, tuple(tokens) if has_parts else None)

    def part(self, name: str) -> "Text":
        return Text.of(parts(self.parted or self.tokens)[PARTS.index(name)])


class Draft(NamedTuple):
    """A row. Only a model with such parts fills the last four."""

    study: Study
    reference: Text
    reports: Sequence[Text] = ()  # at each preference
    probabilities: Sequence[float] | None = None  # of the 13 abnormal observations
    unfamiliarity: float | None = None  # as a multiple of the limit
    urgent: Mapping[str, bool] = {}  # for each observation that has a mark, whether this study got it
    prompts: np.ndarray | None = None  # bool [preferences, 13]: what the reports are to state


class Drafts(NamedTuple):
    preferences: Sequence[Any]  # a model's Weights; a file's are mere labels, and empty where it has just one
    rows: Sequence[Draft]

    @property
    def columns(self) -> list[tuple[Text, ...]]:
        """All the studies' reports, at each preference."""
        return list(zip(*(row.reports for row in self.rows), strict=True))


@dataclass(frozen=True)
class Drafter:
    config: Description
    runner: Any  # rrg.runtime.runner.Runner, or rrg.evaluation.checkpoint.TorchRunner
    preferences: Sequence[Weights]
    protocol: str = "full"
    barred: bool = True  # it may not write placeholders

    @property
    def uncertain(self) -> str:
        """How a hedged finding counts by default. A phrasebook names as possible what is less likely than not."""
        return "positive" if self.config.sentences else "negative"

    def images(self, studies: Sequence[Study]) -> Loader:
        return Loader(studies, pixel_reader(studies, self.config.views, self.config.preprocessing))

    def blank(self, studies: Sequence[Study]) -> list[Draft]:
        """The rows before any image is read: each study's report, in the model's tokens."""
        vocabulary, training = Vocabulary(self.config.vocabulary), self.config.training
        how = training["cleaning"], vocabulary, training.get("max_length", self.config.max_length), self.protocol
        tokens = {study: reference_tokens(study.report, *how, study.impression) for study in studies}
        return [Draft(study, Text.of(tokens[study], has_parts=vocabulary.has_parts)) for study in studies]

    def __call__(self, studies: Sequence[Study], pixels: np.ndarray) -> list[Draft]:
        config, vocabulary, rows = self.config, Vocabulary(self.config.vocabulary), []
        weights = np.array([list(one.values()) for one in self.preferences])
        ids = indication_ids([study.indication for study in studies], vocabulary, config.indication)
        readings = self.runner.read(pixels, weights, config.beam, config.max_length, ids if config.indication else None)
        for (study, reference, *_), seen in zip(self.blank(studies), readings, strict=True):
            written = [(vocabulary.decode(one.ids), not one.finished) for one in seen.hypotheses]
            reports = [Text.of(tokens, cut, vocabulary.has_parts) for tokens, cut in written]
            unfamiliarity = seen.unfamiliarity / config.unfamiliarity_limit if config.unfamiliarity_limit else None
            urgent = {name: seen.findings[config.observations.index(name)] >= at for name, at in config.urgent.items()}
            rows.append(Draft(study, reference, reports, seen.findings, unfamiliarity, urgent, seen.prompts))
        return rows


def draft(drafters: Sequence[Drafter], images: Loader, studies: Sequence[Study] = ()) -> list[Drafts]:
    """Each drafter's table of the studies whose images can be read. Other `studies` may take those images in turn."""
    studies, tables = studies or images.studies, list[list[Draft]]([] for _ in drafters)
    with tqdm(desc="decoding", total=len(studies), unit="study", disable=None) as progress:
        for indices, pixels in images.in_order(IMAGES_AT_ONCE):
            for drafter, rows in zip(drafters, tables, strict=True):
                rows += drafter([studies[index] for index in indices], pixels)
            progress.update(indices[-1] + 1 - progress.n)
    return [Drafts(drafter.preferences, rows) for drafter, rows in zip(drafters, tables, strict=True)]
