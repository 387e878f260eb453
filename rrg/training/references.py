"""A study's own report as training needs it: the tokens to learn, those to score against, and the findings."""

import hashlib
import math
import random
from collections.abc import Sequence
from functools import lru_cache
from pathlib import Path
from typing import NamedTuple

import numpy as np
from tqdm import tqdm

from mpo import MPO
from rrg.core.errors import log
from rrg.core.files import write_bytes
from rrg.core.observations import NO_FINDING, OBSERVATIONS, Labeler
from rrg.core.phrasebook import FINDINGS, Details
from rrg.core.vocabulary import END, UNKNOWN, whole
from rrg.data.studies import Study
from rrg.metrics.clinical import positives
from rrg.reading.phrasebook import Rewriter
from rrg.reading.text import default_protocol, reference_tokens, sentence_texts, tokenize
from rrg.reading.wording import statements
from rrg.training.processes import Ranks

LABELLED_AT_ONCE = 256
DESCRIBED = 5_000  # the reports from which lengths and the share of unknown words are estimated
TOO_MANY_UNKNOWN = 0.2
LABELS = np.dtype([("observations", "?", len(OBSERVATIONS)), ("head", "i1", (len(FINDINGS), 1 + len(Details._fields)))])


class Text(NamedTuple):
    tokens: list[str]  # without a separator
    ended: bool  # False where the length limit cut it
    text: str  # as it is scored: tokens joined by spaces
    findings: np.ndarray  # the observations that it names [14]


class Pair(NamedTuple):
    made: Text  # a report that the model wrote
    true: Text  # its study's own


class References:
    def __init__(self, model: MPO, labeler: Labeler, uncertain: str) -> None:
        """`uncertain` is how a hedged finding counts."""
        self.vocabulary, self.config, self.labeler, self.uncertain = model.vocabulary, model.config, labeler, uncertain
        self.rewrite = Rewriter(model.config.phrasebook) if model.phrasebook else lambda tokens, _: tokens
        self.usual_length = 1.0  # of what is learned
        self.tokens = lru_cache(maxsize=2**13)(self._tokens)
        self._labels: dict[str, np.ndarray] = {}  # by report

    def pair(self, reports: list[list[int]], studies: Sequence[Study]) -> list[Pair]:
        """`reports` are ids, as many for each study."""
        written = [whole(self.vocabulary.decode(ids)) for ids in reports]
        texts = [" ".join(tokens) for tokens in written]
        made = map(Text, written, [END in ids for ids in reports], texts, self._named(texts))
        true = [
            Text(t := self.tokens(one), True, " ".join(t), self._labels[one.report]["observations"]) for one in studies
        ]
        return [Pair(text, true[row * len(studies) // len(reports)]) for row, text in enumerate(made)]

    def target(self, study: Study, rng: random.Random) -> list[str]:
        """What the model is to write: uncut, in its phrasebook's sentences, and with the separator if it knows one."""
        impression = study.impression if self.vocabulary.has_parts else ""
        return self.rewrite(tokenize(study.report, self.config.cleaning, impression), rng)

    def _tokens(self, study: Study) -> list[str]:
        """What a report is scored against."""
        cleaning, max_length = self.config.cleaning, self.config.max_length
        protocol = default_protocol(cleaning)
        return whole(reference_tokens(study.report, cleaning, self.vocabulary, max_length, protocol, study.impression))

    def _named(self, texts: Sequence[str]) -> np.ndarray:
        return positives(self.labeler(texts), self.uncertain)

    def labels(self, studies: Sequence[Study]) -> np.ndarray:
        """[N, K, 4] of studies that `label` has seen: whether a finding is named, and the codes of its details."""
        return np.array([self._labels[study.report]["head"] for study in studies], np.float32)

    def label(self, studies: Sequence[Study], folder: Path, ranks: Ranks, code: str) -> None:
        """Read the studies' reports once. The file in `folder` serves other stages and runs of the same `code` too."""
        texts = [" ".join(self._tokens(study)) for study in studies]
        about = "\n".join([self.labeler.version, self.uncertain, code, *texts])
        path = folder / f"findings-{hashlib.sha256(about.encode(errors='replace')).hexdigest()[:20]}.bin"
        if not all(ranks.joined([path.exists() and path.stat().st_size == len(texts) * LABELS.itemsize])):
            mine, rows = texts[ranks.rank * (share := math.ceil(len(texts) / ranks.count)) :][:share], []
            for start in tqdm(range(0, len(mine), LABELLED_AT_ONCE), "labelling", leave=False, disable=None):
                some = mine[start : start + LABELLED_AT_ONCE]
                rows += [(named, _for_head(text, named)) for text, named in zip(some, self._named(some), strict=True)]
            rows = ranks.joined(rows)
            if ranks.first:
                write_bytes(path, np.array(rows, LABELS).tobytes())
            ranks.wait()
        self._labels.update(zip((study.report for study in studies), np.fromfile(path, LABELS), strict=True))

    def describe(self, studies: Sequence[Study]) -> None:
        """Measure what the model is to learn of these reports, and say what they find."""
        max_length, known = self.config.max_length, set(self.vocabulary.tokens) - {UNKNOWN}
        reports = [self.target(study, random.Random(0)) for study in studies[:: 1 + len(studies) // DESCRIBED]]
        self.usual_length = float(np.mean([min(len(report) + 1, max_length - 1) for report in reports]))
        unknown = sum(token not in known for report in reports for token in report) / max(1, sum(map(len, reports)))
        cut = np.mean([len(report) >= max_length - 1 for report in reports])
        log.info(
            f"vocabulary: {len(self.vocabulary.tokens):,} tokens; {unknown:.1%} of the training words are unknown, "
            f"and {cut:.1%} of the reports are cut at --max-length {max_length}"
        )
        if unknown > TOO_MANY_UNKNOWN:
            log.warning("the model cannot write unknown words; an MLE stage learns those that reach --min-count")
        shares = zip(FINDINGS, self.labels(studies)[:, :, 0].mean(0), strict=True)
        listed = ", ".join(f"{name} {share:.1%}" for name, share in shares if share)
        log.info(f"findings in {len(studies):,} training reports: {listed}")


def _for_head(text: str, named: np.ndarray) -> np.ndarray:
    """The labeler says which of the 13 observations are there. The rules give the details, and the further findings."""
    labels = np.zeros(LABELS["head"].shape, np.int8)
    for sentence in reversed(sentence_texts(text.split())):
        for one in statements(sentence):
            row, details = labels[FINDINGS.index(one.finding)], one._replace(hedged=False).phrase().details
            row[:] = 1, row[1] | details.side, details.zone or row[2], details.size or row[3]  # right | left is both
    labels[:NO_FINDING, 0] = 1
    labels[:NO_FINDING] *= named[:NO_FINDING, None]
    return labels
