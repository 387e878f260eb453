"""Where the drafts of an evaluation come from. An export needs no PyTorch; for a checkpoint see checkpoint.py."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
from tqdm import tqdm

from rrg.data.loader import Loader, Reader, pixel_reader
from rrg.data.studies import Study
from rrg.errors import UserError
from rrg.evaluation.scoring import Text
from rrg.evaluation.steering import Weights
from rrg.runtime import exported
from rrg.search import Hypothesis
from rrg.text import Vocabulary, reference_tokens

if TYPE_CHECKING:
    from mpo import Config

IMAGES_AT_ONCE = 16


@dataclass
class Draft:
    """All that a model says of one study."""

    reports: Sequence[Text]  # at each preference
    probabilities: Sequence[float] | None = None  # of the 13 abnormal observations
    unfamiliar: bool | None = None
    prompts: np.ndarray | None = None  # bool [preferences, 13]
    mle: Sequence[Text] = ()  # the MLE checkpoint's reports, at each of `mle_preferences`
    as_exported: Sequence[Text] = ()  # with placeholders barred, if `reports` may hold them


class Drafter(ABC):
    config: "Config | exported.Description"
    training: dict[str, Any]  # dataset, sections, cleaning, stage, recipe, labeler and checkpoint_sha256
    bars_placeholders = True

    @abstractmethod
    def draft(self, pixels: np.ndarray, preferences: Sequence[Weights], beam: int) -> list[Draft]: ...

    def mle_preferences(self, preferences: Sequence[Weights]) -> list[Weights]:
        """Where the MLE control is swept, with equal weights last. Empty where there is no such control."""
        return []

    @property
    def placeholders(self) -> set[str]:
        vocabulary = Vocabulary(self.config.vocabulary)
        return set(vocabulary.decode(vocabulary.placeholders()))

    def pixels(self, studies: Sequence[Study]) -> Reader:
        return pixel_reader(studies, self.config.views, self.config.preprocessing)

    def references(self, studies: Sequence[Study], protocol: str) -> list[Text]:
        vocabulary, length = Vocabulary(self.config.vocabulary), self.config.max_length
        cleaning = self.training["cleaning"]
        return [Text.of_tokens(reference_tokens(one.report, cleaning, vocabulary, length, protocol)) for one in studies]

    def draft_all(self, studies: Sequence[Study], preferences: Sequence[Weights], beam: int) -> dict[Study, Draft]:
        """The drafts of the studies that can be read."""
        drafts: dict[Study, Draft] = {}
        with tqdm(desc="decoding", total=len(studies), unit="study", disable=None) as progress:
            for indices, pixels in Loader(studies, self.pixels(studies)).in_order(IMAGES_AT_ONCE):
                drafts |= zip((studies[index] for index in indices), self.draft(pixels, preferences, beam), strict=True)
                progress.update(indices[-1] + 1 - progress.n)
        if len(drafts) < 2:
            raise UserError("fewer than two studies of this split can be read; check the files named above")
        return drafts


class Export(Drafter):
    config: exported.Description

    def __init__(self, folder: Path, device: str) -> None:
        from rrg.runtime.runner import Runner

        self.config = exported.read_description(folder)
        self.training = {"sections": "findings"} | self.config.training  # release 1 did not record the sections
        exported.verify(folder)
        self.runner, self.vocabulary = Runner(folder, device), Vocabulary(self.config.vocabulary)

    def draft(self, pixels: np.ndarray, preferences: Sequence[Weights], beam: int) -> list[Draft]:
        weights, limit = np.array([list(one.values()) for one in preferences]), self.config.unfamiliarity_limit
        drafts = []
        for reading in self.runner.read(pixels, weights, beam, self.config.max_length):
            unfamiliar = None if reading.unfamiliarity is None or limit is None else reading.unfamiliarity > limit
            drafts.append(Draft(texts(reading.hypotheses, self.vocabulary), reading.findings, unfamiliar))
        return drafts


def texts(hypotheses: Sequence[Hypothesis], vocabulary: Vocabulary) -> list[Text]:
    return [Text.of_tokens(vocabulary.decode(one.ids), cut=not one.finished) for one in hypotheses]
