"""Images and a preference in, a draft report out."""

import os
import uuid
from collections.abc import Iterable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from itertools import compress, islice, repeat
from pathlib import Path
from typing import Any, TypeAlias, overload

import numpy as np

from rrg.core.errors import UserError
from rrg.core.limits import MAX_BEAM
from rrg.core.observations import UNDECIDED
from rrg.core.preference import Preference, parse_all
from rrg.core.search import Hypothesis
from rrg.core.threads import read_ahead
from rrg.core.vocabulary import Vocabulary, indication_ids, indication_words, parts
from rrg.documents.chain import FORMATS, Document, make_document, settle, standard, withdrawal
from rrg.documents.report import Report, derive, possible, stated
from rrg.imaging.header import Header, Notice
from rrg.imaging.images import Source
from rrg.imaging.views import Choice, Member, Views, common_study, describe
from rrg.reading.facts import compares_with_prior
from rrg.reading.text import readable
from rrg.runtime import exported
from rrg.runtime.regions import region
from rrg.runtime.runner import Reading, Runner

Images: TypeAlias = Source | Sequence[Member]  # one study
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
FOREIGN = Notice("the image is far outside those that the model was trained on", "foreign-image")
UNREAD = Notice("the model knows no word of the indication, so it wrote as if there were none", "unknown-indication")
# Every warning's code, as docs/warnings.md explains them: refused by default, refused only if strict, never refused.
UNSOUND = {"foreign-image", "colour", "few-pixels", "low-contrast", "polarity", "orientation", "other-body-part"}
UNSOUND |= {"child", "phantom", "derived-image", "document", "unusual-view", "lateral-only", "different-studies"}
DOUBTFUL = {"unfamiliar-image", "window", "bit-depth", "unstated-modality", "two-frontal-views", "missing-view"}
HARMLESS = {"view-left-out", "character-set", "synthetic-model", "unsteered-model", "unknown-indication"}
HARMLESS |= {"empty-report", "cut-off", "prior-study"}
NO_INDICATION = "this model reads no indication; leave it out, or use a model that was trained with --indication"


@dataclass(frozen=True)
class Result:
    """One study of a batch."""

    views: Views  # what the model saw
    reports: list[Report]  # one for each preference
    maps: dict[str, np.ndarray]  # by observation, if the export has them


def members(study: Any) -> Sequence[Member]:
    return study if isinstance(study, list | tuple) else [study]


class Reporter:
    """An exported model, loaded once. Any number of threads may call it.

    Bad input raises `rrg.UserError`. So does a study whose draft would be unsound, or with `strict` merely doubtful,
    unless its warning's code is in `allow`.
    """

    def __init__(
        self,
        model: str | os.PathLike[str] | None = None,
        *,
        device: str = "auto",
        beam: int | None = None,
        threads: int | None = None,
        strict: bool = False,
        allow: str | Iterable[str] = (),
    ) -> None:
        if beam is not None and not 1 <= beam <= MAX_BEAM:
            raise UserError(f"the beam width is 1 to {MAX_BEAM}, not {beam}")
        allowed = {allow} if isinstance(allow, str) else set(allow)
        if unknown := allowed - UNSOUND - DOUBTFUL - HARMLESS:
            raise UserError(f"no warning has the code {unknown.pop()!r}; allow one of {', '.join(sorted(UNSOUND))}")
        self._description, self._runner, digest = self._load(model, device, threads)
        self._beam = beam or self._description.beam
        if self._description.synthetic:  # to which every real image is foreign
            allowed.add(FOREIGN.code)
        self.refused = (UNSOUND | DOUBTFUL if strict else UNSOUND) - allowed
        self.model = {"id": self._description.id, "hash": digest}
        self.device: str = self._runner.device  # where the model really runs: cpu or cuda
        self.objectives, self.views = self._description.objectives, self._description.views
        self.reads_indication = self._description.indication > 0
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

    def __call__(self, images: Images, pref: Preference | None = None, *, indication: str | None = None) -> Report:
        """The report on one study: one image or its views. Without a preference the weights are equal.

        Without an `indication`, a model that reads one takes the DICOM header's. An empty one withholds that.
        """
        return self.sweep(images, [] if pref is None else [pref], indication=indication)[0]

    @overload
    def sweep(self, images: Images, prefs: Sequence[Preference], *, indication: str | None = None) -> list[Report]: ...
    @overload
    def sweep(
        self, images: Images, prefs: Mapping[str, Preference], *, indication: str | None = None
    ) -> dict[str, Report]: ...
    def sweep(self, images: Images, prefs: Any, *, indication: str | None = None) -> Any:
        """The reports on one study at several preferences, or by reader at each one's. They share the images' work."""
        if isinstance(prefs, Mapping):
            return dict(zip(prefs, self.sweep(images, list(prefs.values()), indication=indication), strict=False))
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

        It is the current draft among `earlier`, or else replaces that, or withdraws it if the study is refused or has
        no file left. `name` is for a study without DICOM headers.
        """
        if format not in FORMATS:
            raise UserError(f"a document's format is one of {', '.join(FORMATS)}, not {format!r}")
        weights = parse_all([] if pref is None else [pref], self.objectives)
        self._indication(indication, ())  # a wrong argument withdraws nothing
        ours = list(filter(None, map(standard(format).lineage, earlier)))
        try:
            result = self._one(self.choose(study, whole=True), weights, indication)
            views = result.views
            (request,) = self.keys(views.choice, weights, format, indication, name)
            drafts = [draft for draft in ours if draft.study == views.choice.study]
            return make_document(format, *settle(format, request, drafts, (), views), result.reports[0], views, name)
        except UserError as error:
            headers = list(map(describe, members(study)))
            drafts = [draft for draft in ours if not headers or draft.study == common_study(headers)]
            if document := withdrawal(format, drafts, error, self.model):
                return document
            raise

    def choose(self, study: Images, whole: bool = False) -> Choice:
        return Choice(members(study), self.views, whole)

    def keys(self, choice: Choice, weights: Weights, form: str, indication: str | None, name: str) -> list[uuid.UUID]:
        """What the UIDs at each preference are made from, which is known before the text is written."""
        marks = choice.marks(name)
        settings = [self.model["hash"], self._beam, self._indication(indication, choice.headers), form]
        return [derive(marks, [f"{weight:.6f}" for weight in one], *settings) for one in weights]

    def batch(
        self,
        studies: Iterable[Images],
        prefs: Sequence[Preference] = (),
        size: int = 8,
        *,
        indications: Iterable[str | None] | None = None,
    ) -> Iterator[Result | UserError]:
        """Each study's result, or the error that refused it, in order. `size` studies are decoded together."""
        if size < 1:
            raise UserError(f"the batch size is at least 1, not {size}")
        weights = parse_all(prefs, self.objectives)

        def read(pair: tuple[Images, str | None]) -> Views | UserError:
            try:
                return self.read(*pair)
            except UserError as error:
                return error

        pairs = zip(studies, repeat(None)) if indications is None else zip(studies, indications, strict=True)
        stream = read_ahead(read, pairs)
        while group := list(islice(stream, size)):
            readable = [views for views in group if isinstance(views, Views)]
            drafts = iter(self._draft(readable, weights) if readable else [])
            for views in group:
                yield next(drafts) if isinstance(views, Views) else views

    def _one(self, study: Images | Choice, weights: Weights, indication: str | None) -> Result:
        (result,) = self._draft([self.read(study, indication)], weights)
        if isinstance(result, UserError):
            raise result
        return result

    def read(self, study: Images | Choice, indication: str | None) -> Views:
        views = (study if isinstance(study, Choice) else self.choose(study)).read(self._description.preprocessing)
        if refusal := self._refusal(views.warnings):
            raise refusal
        return replace(views, indication=self._indication(indication, views.headers))

    def _refusal(self, warnings: Sequence[Notice]) -> UserError | None:
        if not (faults := [warning for warning in warnings if warning.code in self.refused]):
            return None
        codes = sorted({fault.code for fault in faults})
        mode = "" if UNSOUND.issuperset(codes) else " in strict mode"
        reasons = " and ".join(f"{fault} [{fault.code}]" for fault in faults)
        return UserError(f"refused{mode}: {reasons}; to draft it as it is, give --allow {' --allow '.join(codes)}")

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
        if reading.unfamiliarity is not None and limit is not None:
            bounds = {UNFAMILIAR: limit, FOREIGN: self._description.far * limit}
            doubts += [doubt for doubt, bound in bounds.items() if reading.unfamiliarity > bound]
        if refusal := self._refusal(doubts):
            return refusal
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
                model=dict(self.model),
                findings=dict(findings) or None,
                stated=named,
                warning_codes=tuple(warning.code for warning in warnings),
                sections=sections,
                indication=study.indication,
                regions={name: region(name, text, maps[name], study.frame) for name in named} if maps else None,
                possible=possible(text),
                undecided=() if reading.calls is None else tuple(compress(findings, reading.calls[row] == UNDECIDED)),
                urgent=urgent,
                accession=next(filter(None, (header.AccessionNumber for header in study.headers)), None),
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
