"""Images and a preference in, a draft report out."""

import os
import uuid
from collections.abc import Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from itertools import compress, islice, repeat
from pathlib import Path
from typing import Any, TypeAlias

import numpy as np

from rrg.core.errors import UserError
from rrg.core.limits import MAX_BEAM
from rrg.core.observations import UNDECIDED
from rrg.core.preference import Preference, parse_all
from rrg.core.search import Hypothesis
from rrg.core.threads import read_ahead
from rrg.core.vocabulary import Vocabulary, indication_ids, indication_words, parts
from rrg.documents.chain import FORMATS, Document, make_document, settle, standard, study_of
from rrg.documents.report import Report, derive, possible, stated
from rrg.imaging.header import Header, Notice
from rrg.imaging.images import Source
from rrg.imaging.views import Choice, Listed, Views
from rrg.reading.facts import compares_with_prior
from rrg.reading.text import readable
from rrg.runtime import exported
from rrg.runtime.regions import region
from rrg.runtime.runner import Reading, Runner

Images: TypeAlias = Source | Sequence[Source | Listed]  # one study
Weights: TypeAlias = Sequence[tuple[float, ...]]  # parsed preferences

SYNTHETIC = Notice(
    "this model was trained on synthetic drawings: its text means nothing on a real image", "synthetic-model"
)
UNSTEERED = Notice(
    "this model has not had the RL stage, so it has not learned to follow the preference, "
    "though that may still change which findings it names",
    "unsteered-model",
)
UNFAMILIAR = Notice(
    "the image is unlike those that the model was trained on, so it may be no upright chest radiograph",
    "unfamiliar-image",
)
UNREAD = Notice("the model knows no word of the indication, so it wrote as if there were none", "unknown-indication")
HARMLESS = {"view-left-out", "character-set"}  # these cast no doubt on the images that were read
NO_INDICATION = "this model reads no indication; leave it out, or use a model that was trained with --indication"


@dataclass(frozen=True)
class Result:
    """One study of a batch."""

    views: Views  # what the model saw
    reports: list[Report]  # one for each preference
    maps: dict[str, np.ndarray]  # by observation, if the export has them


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
        self._beam, self._strict = beam, strict
        self._description, self._runner, digest = self._load(model, device, threads)
        self._model = {"id": self._description.id, "hash": digest}
        self._vocabulary = Vocabulary(self._description.vocabulary)
        self.caveats = [SYNTHETIC] if self._description.synthetic else []  # the warnings that every report carries
        if self._description.training["stage"] != "rl":
            self.caveats.append(UNSTEERED)

    def _load(self, model: Any, device: str, threads: int | None) -> tuple[exported.Description, Any, str]:
        """The model's description, what runs it, and its hash."""
        folder = exported.default_folder() if model is None else Path(model)
        description = exported.read_description(folder)
        with ThreadPoolExecutor(1) as pool:  # hashing beside loading costs no time
            checked = pool.submit(exported.verify, folder)
            try:
                runner = Runner(folder, device, threads)
            finally:  # a wrong checksum is the better explanation of a graph that does not load
                digest = checked.result()
        return description, runner, digest

    @property
    def reads_indication(self) -> bool:
        return self._description.indication > 0

    @property
    def objectives(self) -> tuple[str, ...]:
        """What a preference weighs, in order."""
        return self._description.objectives

    @property
    def device(self) -> str:
        """Where the model really runs: `cpu` or `cuda`."""
        return self._runner.device

    def __call__(self, images: Images, pref: Preference | None = None, *, indication: str | None = None) -> Report:
        """The report on one study: one image or its views. Without a preference the weights are equal.

        Without an `indication`, a model that reads one takes the DICOM header's. An empty one withholds that.
        """
        return self.sweep(images, [] if pref is None else [pref], indication=indication)[0]

    def sweep(self, images: Images, prefs: Sequence[Preference], *, indication: str | None = None) -> list[Report]:
        """The reports on one study at several preferences, which share the work on the images."""
        return self._one(images, parse_all(prefs, self.objectives), indication).reports

    def document(
        self,
        study: Images,
        pref: Preference | None = None,
        *,
        format: str = "sr",
        indication: str | None = None,
        name: str = "",
        earlier: Iterable[Any] = (),
    ) -> Document:
        """The SR or FHIR resource on all of a study's files or data sets, of which the best views are read.

        It is the current draft among `earlier`, or else replaces that. `name` is for a study without DICOM headers.
        """
        if format not in FORMATS:
            raise UserError(f"a document's format is one of {', '.join(FORMATS)}, not {format!r}")
        weights = parse_all([] if pref is None else [pref], self.objectives)
        choice = self.choose(study, whole=True)
        result = self._one(choice.read(self._description.preprocessing), weights, indication)
        (request,) = self.keys(choice, weights, format, indication, name)
        ours = filter(None, map(standard(format).lineage, earlier))
        key, replaces = settle(format, request, [draft for draft in ours if draft.study == study_of(choice.headers)])
        return make_document(format, key, replaces, result.reports[0], result.views, name)

    def choose(self, study: Images, whole: bool = False) -> Choice:
        sources: Any = study if isinstance(study, list | tuple) else [study]
        return Choice(sources, self._description.views, whole)

    def keys(self, choice: Choice, weights: Weights, form: str, indication: str | None, name: str) -> list[uuid.UUID]:
        """What the UIDs at each preference are made from: all that decides the text, known before it is written."""
        marks = choice.marks()
        if not choice.headers[0].identity:  # two studies may hold the same plain picture
            marks.append(name)
        settings = [self._model["hash"], self._beam, self._indication(indication, choice.headers), form]
        return [derive(marks, [f"{weight:.6f}" for weight in one], *settings) for one in weights]

    def batch(
        self,
        studies: Iterable[Images | Views],
        prefs: Sequence[Preference] = (),
        size: int = 8,
        *,
        indications: Iterable[str | None] | None = None,
    ) -> Iterator[Result | UserError]:
        """Each study's result, or the error that refused it, in order. `size` studies are decoded together."""
        if size < 1:
            raise UserError(f"the batch size is at least 1, not {size}")
        weights = parse_all(prefs, self.objectives)

        def read(pair: tuple[Images | Views, str | None]) -> Views | UserError:
            try:
                return self._read(*pair)
            except UserError as error:
                return error

        pairs = zip(studies, repeat(None)) if indications is None else zip(studies, indications, strict=True)
        stream = read_ahead(read, pairs)
        while group := list(islice(stream, size)):
            readable = [views for views in group if isinstance(views, Views)]
            drafts = iter(self._draft(readable, weights) if readable else [])
            for views in group:
                yield next(drafts) if isinstance(views, Views) else views

    def _one(self, study: Images | Views, weights: Weights, indication: str | None) -> Result:
        (result,) = self._draft([self._read(study, indication)], weights)
        if isinstance(result, UserError):
            raise result
        return result

    def _read(self, study: Images | Views, indication: str | None) -> Views:
        views = study if isinstance(study, Views) else self.choose(study).read(self._description.preprocessing)
        return replace(views, indication=self._indication(indication, views.headers))

    def _indication(self, given: str | None, headers: Sequence[Header]) -> str | None:
        if not isinstance(given, str | None):
            raise UserError(f"an indication is a string or None, not {type(given).__name__}")
        if self.reads_indication:
            return next((header.reason for header in headers if header.reason), "") if given is None else given
        if given:
            raise UserError(NO_INDICATION)
        return None

    def _draft(self, studies: Sequence[Views], weights: Weights) -> list[Result | UserError]:
        pixels, ids = np.stack([study.pixels for study in studies]), None
        if self.reads_indication:
            texts = [study.indication or "" for study in studies]
            ids = indication_ids(texts, self._vocabulary, self._description.indication)
        readings = self._runner.read(pixels, np.array(weights), self._beam, self._description.max_length, ids)
        return [self._result(study, reading, weights) for study, reading in zip(studies, readings, strict=True)]

    def _result(self, study: Views, reading: Reading, weights: Weights) -> Result | UserError:
        doubts, limit = list(study.warnings), self._description.unfamiliarity_limit
        if reading.unfamiliarity is not None and limit is not None and reading.unfamiliarity > limit:
            doubts.append(UNFAMILIAR)
        faults = [f"{doubt} [{doubt.code}]" for doubt in doubts if doubt.code not in HARMLESS]
        if self._strict and faults:
            return UserError(f"refused in strict mode: {'; '.join(faults)}")
        if study.indication and not self._vocabulary.known(indication_words(study.indication)):
            doubts.append(UNREAD)
        findings = dict(zip(self._description.observations, reading.findings or (), strict=True))
        maps = {} if reading.maps is None else dict(zip(findings, reading.maps, strict=True))
        reports = []
        urgent = tuple(name for name, least in self._description.urgent.items() if findings[name] >= least)
        for row, (found, preference) in enumerate(zip(reading.hypotheses, weights, strict=True)):
            tokens = self._vocabulary.decode(found.ids)
            text, sections = readable(tokens), None
            if self._vocabulary.has_parts:
                sections = dict(zip(("findings", "impression"), map(readable, parts(tokens)), strict=True))
            warnings = [*self.caveats, *doubts, *self._flaws(text, found)]
            named = stated(text)
            report = Report(
                report=text,
                preference=dict(zip(self.objectives, preference, strict=True)),
                score=found.score,
                warnings=tuple(map(str, warnings)),
                tokens=found.ids,
                model=dict(self._model),
                findings=dict(findings) or None,
                stated=named,
                warning_codes=tuple(warning.code for warning in warnings),
                sections=sections,
                indication=study.indication,
                regions={name: region(name, text, maps[name], study.frame) for name in named} if maps else None,
                possible=possible(text),
                undecided=() if reading.calls is None else tuple(compress(findings, reading.calls[row] == UNDECIDED)),
                urgent=urgent,
            )
            reports.append(report)
        return Result(study, reports, maps)

    def _flaws(self, text: str, found: Hypothesis) -> Iterator[Notice]:
        if not text:
            yield Notice("the model wrote nothing", "empty-report")
        if not found.finished:
            limit = self._description.max_length
            yield Notice(f"the report hit the length limit of {limit} tokens and is cut off", "cut-off")
        if compares_with_prior(text):
            yield Notice("the report refers to a prior study, which the model never saw", "prior-study")
