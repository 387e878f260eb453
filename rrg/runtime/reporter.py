"""Images and a preference in, a draft report out."""

import os
from collections.abc import Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np

from rrg.checks import Notice
from rrg.errors import UserError
from rrg.images import Source
from rrg.limits import MAX_BEAM
from rrg.metrics.observations import NO_FINDING, OBSERVATIONS, POSITIVE
from rrg.preference import Preference, parse_all
from rrg.rules import RuleLabeler
from rrg.runtime import exported
from rrg.runtime.runner import Reading, Runner
from rrg.search import Hypothesis
from rrg.text import Vocabulary, mentions_prior_study, readable
from rrg.threads import read_ahead
from rrg.views import Listed, Views, read_views

SYNTHETIC = Notice(
    "this model was trained on synthetic drawings: its text means nothing on a real image", "synthetic-model"
)
UNSTEERED = Notice("this model has not had the RL stage, so the preference means nothing to it", "unsteered-model")
UNFAMILIAR = Notice(
    "the image is unlike those that the model was trained on, so it may be no upright chest radiograph",
    "unfamiliar-image",
)


@dataclass(frozen=True)
class Report:
    """An unverified draft for a radiologist, never a diagnosis."""

    report: str
    preference: dict[str, float]
    score: float  # the text's log-probability under the model, which is no measure of its truth
    warnings: tuple[str, ...]
    tokens: tuple[int, ...]
    model: dict[str, str]  # id and hash
    findings: dict[str, float] | None = None  # each observation's probability, if the export gives them
    stated: tuple[str, ...] = ()  # the observations that the text states as present, by the rule labeler
    warning_codes: tuple[str, ...] = ()  # one for each of `warnings`


@dataclass(frozen=True)
class Result:
    """One study of a batch."""

    views: Views  # what the model saw
    reports: list[Report]  # one for each preference


class Reporter:
    """An exported model, loaded once. Any number of threads may call it.

    Bad input raises `rrg.UserError`. With `strict`, so does input that would only draw a warning.
    """

    def __init__(
        self,
        model: str | os.PathLike[str] | None = None,
        *,
        device: str = "auto",
        beam: int = 3,
        threads: int | None = None,
        strict: bool = False,
    ) -> None:
        if not 1 <= beam <= MAX_BEAM:
            raise UserError(f"the beam width is 1 to {MAX_BEAM}, not {beam}")
        folder = exported.default_folder() if model is None else Path(model)
        self._description, self._beam, self._strict = exported.read_description(folder), beam, strict
        self._vocabulary = Vocabulary(self._description.vocabulary)
        with ThreadPoolExecutor(1) as pool:  # hashing beside loading costs no time
            checked = pool.submit(exported.verify, folder)
            try:
                self._runner = Runner(folder, device, threads)
            finally:  # a wrong checksum is the better explanation of a graph that does not load
                self._model = {"id": self._description.id, "hash": checked.result()}
        self.caveats = [SYNTHETIC] if self._description.synthetic else []  # the warnings that every report carries
        if self._description.training["stage"] != "rl":
            self.caveats.append(UNSTEERED)

    @property
    def objectives(self) -> tuple[str, ...]:
        """What a preference weighs, in order."""
        return self._description.objectives

    @property
    def device(self) -> str:
        """Where the model really runs: `cpu` or `cuda`."""
        return self._runner.device

    def __call__(self, images: Source | Sequence[Source], pref: Preference | None = None) -> Report:
        """The report on one study: one image or its views. Without a preference the weights are equal."""
        return self.sweep(images, [] if pref is None else [pref])[0]

    def sweep(self, images: Source | Sequence[Source], prefs: Sequence[Preference]) -> list[Report]:
        """The reports on one study at several preferences, which share the work on the images."""
        weights = parse_all(prefs, self.objectives)
        (result,) = self._draft([self._read(images)], weights)
        if isinstance(result, UserError):
            raise result
        return result.reports

    def batch(
        self,
        studies: Iterable[Source | Sequence[Source | Listed] | Views],
        prefs: Sequence[Preference] = (),
        size: int = 8,
    ) -> Iterator[Result | UserError]:
        """Each study's result, or the error that refused it, in order. `size` studies are decoded together."""
        if size < 1:
            raise UserError(f"the batch size is at least 1, not {size}")
        weights = parse_all(prefs, self.objectives)

        def read(study: Source | Sequence[Source | Listed] | Views) -> Views | UserError:
            try:
                return study if isinstance(study, Views) else self._read(study)
            except UserError as error:
                return error

        stream = read_ahead(read, studies)
        while group := list(islice(stream, size)):
            readable = [views for views in group if isinstance(views, Views)]
            drafts = iter(self._draft(readable, weights) if readable else [])
            for views in group:
                yield next(drafts) if isinstance(views, Views) else views

    def _read(self, images: Source | Sequence[Source | Listed]) -> Views:
        sources: Sequence[Any] = images if isinstance(images, list | tuple) else [images]
        return read_views(sources, self._description.views, self._description.preprocessing)

    def _draft(self, studies: Sequence[Views], weights: Sequence[tuple[float, ...]]) -> list[Result | UserError]:
        pixels = np.stack([study.pixels for study in studies])
        readings = self._runner.read(pixels, np.array(weights), self._beam, self._description.max_length)
        return [self._result(study, reading, weights) for study, reading in zip(studies, readings, strict=True)]

    def _result(self, study: Views, reading: Reading, weights: Sequence[tuple[float, ...]]) -> Result | UserError:
        doubts, limit = list(study.warnings), self._description.unfamiliarity_limit
        if reading.unfamiliarity is not None and limit is not None and reading.unfamiliarity > limit:
            doubts.append(UNFAMILIAR)
        # A view that was left out casts no doubt on those that were read.
        faults = [f"{doubt} [{doubt.code}]" for doubt in doubts if doubt.code != "view-left-out"]
        if self._strict and faults:
            return UserError(f"refused in strict mode: {'; '.join(faults)}")
        findings = dict(zip(self._description.observations, reading.findings or (), strict=True))
        pairs = zip(reading.hypotheses, weights, strict=True)
        return Result(study, [self._report(found, preference, doubts, findings) for found, preference in pairs])

    def _report(
        self, found: Hypothesis, weights: tuple[float, ...], doubts: list[Notice], findings: dict[str, float]
    ) -> Report:
        text = readable(self._vocabulary.decode(found.ids))
        warnings = [*self.caveats, *doubts]
        if not text:
            warnings.append(Notice("the model wrote nothing", "empty-report"))
        if not found.finished:
            limit = self._description.max_length
            warnings.append(Notice(f"the report hit the length limit of {limit} tokens and is cut off", "cut-off"))
        if mentions_prior_study(text):
            warnings.append(Notice("the report refers to a prior study, which the model never saw", "prior-study"))
        (labels,) = RuleLabeler()([text])
        return Report(
            report=text,
            preference=dict(zip(self.objectives, weights, strict=True)),
            score=found.score,
            warnings=tuple(map(str, warnings)),
            tokens=found.ids,
            model=dict(self._model),
            findings=dict(findings) or None,
            stated=tuple(OBSERVATIONS[index] for index in np.flatnonzero(labels[:NO_FINDING] == POSITIVE)),
            warning_codes=tuple(warning.code for warning in warnings),
        )
