"""The one scorer: each column of a table of drafts to a row of scores, with bootstrap intervals."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property, lru_cache
from typing import Any, NamedTuple

import numpy as np
from tqdm import tqdm

from rrg.core.errors import UserError
from rrg.core.observations import NO_FINDING, OBSERVATIONS, POSITIVE, SUPPORT_DEVICES, Labeler
from rrg.core.vocabulary import SEPARATOR
from rrg.data.studies import person
from rrg.evaluation.drafts import PARTS, Draft, Drafts, Text
from rrg.metrics.clinical import clinical_scores, example_scores, per_observation, positives, share
from rrg.metrics.details import detail_counts, detail_f1, side_scores
from rrg.metrics.flaws import Flaws, flaws, unsupported_places
from rrg.metrics.meteor import meteor
from rrg.metrics.overlap import bleu, bleu_counts, rouge_l
from rrg.reading.rules import denials

RESAMPLES = 1000
FLAWS = (*Flaws._fields, "unsupported_sides", "unsupported_lobes")

Scores = dict[str, Any]
ReportMetric = Callable[[Sequence[str], Sequence[str]], Mapping[str, np.ndarray]]  # named values for each report


@dataclass(frozen=True)
class Method:
    labeler: Labeler | None  # without one, only words are scored
    uncertain: str = "negative"
    extras: Sequence[ReportMetric] = ()
    meteor: bool = False
    known: dict[str, np.ndarray] = field(default_factory=dict)  # the labels of each text so far

    def labels(self, reports: Sequence[Text]) -> np.ndarray:
        """The labeler's statuses. It sees each distinct text once."""
        if not self.labeler:
            return np.zeros((len(reports), len(OBSERVATIONS)), np.int8)
        if new := [text for text in dict.fromkeys(report.text for report in reports) if text not in self.known]:
            self.known.update(zip(new, self.labeler(new), strict=True))
        return np.array([self.known[report.text] for report in reports])

    def findings(self, reports: Sequence[Text]) -> np.ndarray:
        """Whether each report names each observation."""
        return positives(self.labels(reports), self.uncertain)


class Scored(NamedTuple):
    scores: Scores
    resampled: dict[str, np.ndarray]  # each headline score on each bootstrap resample

    @property
    def row(self) -> Scores:
        return self.scores | {"intervals": {name: interval(values) for name, values in self.resampled.items()}}


class Scorer:
    """Scores columns of reports against the references of these rows.

    Every column meets the same resamples, so the difference of two columns' `resampled` is paired. A resample draws
    patients, each with all their studies.
    """

    def __init__(self, rows: Sequence[Draft], method: Method) -> None:
        self.rows, self.method, self.references = rows, method, [row.reference for row in rows]
        self.true = method.findings(self.references)
        is_told = len({row.study.patient for row in rows}) > 1  # an anonymiser may give one id to all
        people = [person(row.study) if is_told and row.study.patient else index for index, row in enumerate(rows)]
        numbers = {name: number for number, name in enumerate(dict.fromkeys(people))}
        self.people, count, rng = np.array([numbers[name] for name in people]), len(numbers), np.random.default_rng(0)
        draws = [np.bincount(rng.integers(count, size=count), minlength=count).astype("u1") for _ in range(RESAMPLES)]
        self.times_drawn = np.array_split(np.stack(draws)[:, self.people], 20)  # [resamples, studies], in small parts

    def sweep(self, drafts: Drafts, with_meteor: bool = False) -> list[Scored]:
        """The scores at each preference."""
        columns = tqdm(drafts.columns, desc="scoring", unit="preference", disable=None, leave=False)
        return [self(one, with_meteor, preference=at) for one, at in zip(columns, drafts.preferences, strict=True)]

    def __call__(self, reports: Sequence[Text], with_meteor: bool = False, **about: object) -> Scored:
        """`about` are keys that say what is scored."""
        method, pairs = self.method, list(zip(reports, self.references, strict=True))
        counts, rouge, details, flawed = map(np.array, zip(*(_meet(*x, method.uncertain) for x in pairs), strict=True))
        named, each = method.findings(reports), {"rouge_l": rouge}
        for metric in method.extras:
            each |= metric([report.text for report in reports], [reference.text for reference in self.references])
        if broken := [name for name, values in each.items() if not np.isfinite(values).all()]:
            raise UserError(f"{broken[0]} is NaN or infinite for some report, so it has no mean; check its model")

        scores: Scores = about | {f"bleu{n}": float(value) for n, value in enumerate(bleu(counts.sum(0)), start=1)}
        if method.meteor:
            texts = ([" ".join(one.tokens) for one in side] for side in (reports, self.references))
            scores["meteor"] = meteor(*texts) if with_meteor else None
        scores |= {name: float(values.mean()) for name, values in each.items()}
        scores["distinct_reports"] = len({report.tokens for report in reports})
        scores["length"] = float(np.mean([len(report.tokens) for report in reports]))
        clinical = self._clinical(reports, named) | {"detail_f1": float(detail_f1(details.sum(0)))}
        clinical |= zip(FLAWS, (flawed > 0).mean(0).tolist(), strict=True)
        scores |= clinical if method.labeler else dict.fromkeys(clinical)
        if any(report.parted is not None for report in reports) and self._of_parts:
            scores["parts"] = {name: self._part(name, reports) for name in self._of_parts}
        resampled = self._resample(counts, details, each | example_scores(named, self.true), named)
        return Scored(scores, {name: values for name, values in resampled.items() if scores[name] is not None})

    def _clinical(self, reports: Sequence[Text], named: np.ndarray) -> Scores:
        made, true = [report.text for report in reports], self.true
        plain = self.method.labels(reports)[:, :NO_FINDING] == POSITIVE
        abnormal = true[:, :SUPPORT_DEVICES].any(1)  # a tube is no disease, as in CheXpert's No Finding
        denied, observations = np.zeros_like(true), per_observation(named, true)
        for row in np.flatnonzero(abnormal):
            denied[row, list(denials(made[row]))] = True
        for index, found in enumerate(observations.values()):
            found["denied"] = share(denied[true[:, index], index]) if index < SUPPORT_DEVICES else None
        return {
            **clinical_scores(named, true),
            **side_scores(made, [reference.text for reference in self.references], self.method.uncertain),
            "plain_precision": share(true[:, :NO_FINDING][plain]),
            "abnormal_as_normal": share(named[abnormal, :SUPPORT_DEVICES].sum(1) == 0),
            "observations": observations,
        }

    def _resample(
        self, counts: np.ndarray, details: np.ndarray, each: dict[str, np.ndarray], named: np.ndarray
    ) -> dict[str, np.ndarray]:
        """Every score is a function of sums over the studies, and a resample only weights those sums."""
        claimed, present = named[:, :NO_FINDING], self.true[:, :NO_FINDING]
        found = [(claimed & present).sum(1), claimed.sum(1) + present.sum(1), np.ones(len(counts)), *each.values()]
        stacked = np.column_stack([counts, details, *found])
        sums = np.concatenate([part @ stacked for part in self.times_drawn])
        counts, details, rest = np.split(sums, np.cumsum([counts.shape[1], details.shape[1]]), axis=1)
        hits, mentions, studies, *totals = rest.T
        return (
            {f"bleu{n}": values for n, values in enumerate(bleu(counts).T, start=1)}
            | {name: total / studies for name, total in zip(each, totals, strict=True)}
            | {"abnormal_f1": 2 * hits / np.maximum(mentions, 1), "detail_f1": detail_f1(details)}
        )

    @cached_property
    def _of_parts(self) -> dict[str, tuple[list[int], "Scorer"]]:
        """For each part, the rows whose reference has it, and their scorer. Empty if none has an impression."""
        found, method = {}, replace(self.method, extras=(), meteor=False)
        for name in PARTS if any(SEPARATOR in (one.parted or ()) for one in self.references) else ():
            rows = [Draft(row.study, row.reference.part(name)) for row in self.rows]
            if having := [index for index, row in enumerate(rows) if row.reference.tokens]:
                found[name] = having, Scorer([rows[index] for index in having], method)
        return found

    def _part(self, name: str, reports: Sequence[Text]) -> Scores:
        having, scorer = self._of_parts[name]
        row = scorer([reports[index].part(name) for index in having]).row
        return {"studies": len(having)} | {key: row[key] for key in (*row["intervals"], "length", "intervals")}


@lru_cache(maxsize=2**17)  # neighbouring preferences, the controls and the groups meet the same pairs again
def _meet(made: Text, true: Text, uncertain: str) -> tuple[np.ndarray, float, tuple[int, ...], tuple[int, ...]]:
    """BLEU's counts, ROUGE-L, detail F1's counts, and the number of each of FLAWS."""
    flawed = *flaws(made.parted or made.tokens, made.cut, bool(made.parted)), *unsupported_places(made.text, true.text)
    words = made.tokens, true.tokens
    return bleu_counts(*words), rouge_l(*words), detail_counts(made.text, true.text, uncertain), flawed


def interval(resampled: np.ndarray) -> list[float]:
    """The 95% percentile interval, over the resamples in which the score is defined."""
    return np.nanpercentile(resampled, [2.5, 97.5]).tolist()
