"""The reward vector r(Y) of Eq. 10: one number for each objective of each sampled report."""

from collections.abc import Iterable, Iterator, Sequence

import numpy as np

from rrg.metrics.clinical import example_scores, positives
from rrg.metrics.flaws import flaws
from rrg.metrics.labelers import load_labeler
from rrg.metrics.objectives import BLEU_ORDERS, CLINICAL, TEXT, external_reward, parse_objectives
from rrg.metrics.observations import NO_FINDING
from rrg.metrics.overlap import bleu, bleu_counts, rouge_l
from rrg.text import END, Vocabulary, sentences
from rrg.training.settings import Settings

END_TOKEN = "<end>"
F1_SCALE = 0.2  # F1 varies far more between samples than BLEU does, and would drown it at any mixed preference
STRANGE_PHRASE = 0.05  # the share of a flaw that a four-word phrase counts for, if no training report has it
CLINICAL_FLAW = 2.0  # a labeler reads any jumble of findings, so a flaw costs a clinical objective this much more

Tokens = Sequence[str]


class Rewards:
    """With `finding_bonus` and `flaw_penalty` at 0 and `brevity` at 1, these are the paper's rewards."""

    def __init__(self, vocabulary: Vocabulary, settings: Settings, device: str, corpus: Iterable[Tokens]) -> None:
        """`corpus` is the training reports. Whatever cannot be loaded fails here, before the first step."""
        self.vocabulary, self.settings = vocabulary, settings
        self.objectives = parse_objectives(settings.objectives)
        self.clinical = any(name in CLINICAL for name in self.objectives)
        if self.clinical or settings.findings:
            self.labeler = load_labeler(settings.labeler, device)
        self.external = {name: external_reward(name, device) for name in self.objectives if name not in TEXT + CLINICAL}
        self._findings: dict[str, np.ndarray] = {}
        if settings.stage == "rl" and settings.flaw_penalty:
            self._phrases = {phrase for tokens in corpus for phrase in _phrases(tokens)}

    def findings(self, references: Sequence[Tokens]) -> np.ndarray:
        """The positive observations [N, 14]. Each reference is labelled once."""
        texts = [" ".join(tokens) for tokens in references]
        if new := [text for text in texts if text not in self._findings]:
            self._findings.update(zip(new, positives(self.labeler(new)), strict=True))
        return np.array([self._findings[text] for text in texts])

    def __call__(self, samples: Sequence[Sequence[int]], references: Sequence[Tokens]) -> np.ndarray:
        """Rewards [samples, objectives]. A sample's ids hold END unless the length limit cut it."""
        reports, ended = [self.vocabulary.decode(ids) for ids in samples], [END in ids for ids in samples]
        texts, truths = ([" ".join(tokens) for tokens in side] for side in (reports, references))
        columns = {name: score(texts, truths) for name, score in self.external.items()}

        # The end token counts as a word, or a report could gain by stopping in mid-sentence.
        pairs = [
            (report + [END_TOKEN] * has_end, [*reference, END_TOKEN])
            for report, has_end, reference in zip(reports, ended, references, strict=True)
        ]
        if order := max(BLEU_ORDERS.get(name, 0) for name in self.objectives):
            counts = np.array([bleu_counts(*pair, order) for pair in pairs], dtype=float)
            counts[:, -1] *= self.settings.brevity  # the reference's length
            columns.update(zip(TEXT, bleu(counts).T, strict=False))
        if "rouge_l" in self.objectives:
            columns["rouge_l"] = np.array([rouge_l(*pair) for pair in pairs])
        if self.clinical:
            columns |= self._clinical(positives(self.labeler(texts)), self.findings(references))

        rewards = np.stack([columns[name] for name in self.objectives], axis=1)
        if self.settings.flaw_penalty:
            costs = self.settings.flaw_penalty * np.where(np.isin(self.objectives, CLINICAL), CLINICAL_FLAW, 1)
            rewards -= np.outer([*map(self._flaws, reports, ended)], costs)
        return rewards

    def _clinical(self, predicted: np.ndarray, true: np.ndarray) -> dict[str, np.ndarray]:
        """Calling every study normal earns a high F1, but no bonus: a finding pays if it is right often enough."""
        scores = example_scores(predicted, true)
        if bonus := self.settings.finding_bonus:
            named = (predicted * (true - self.settings.threshold))[:, :NO_FINDING].sum(axis=1)
            scores["f1"] = F1_SCALE * (scores["f1"] + bonus * named)
        return scores

    def _flaws(self, tokens: Tokens, ended: bool) -> float:
        """What no reader wants at any preference, and no metric minds."""
        strange = sum(phrase not in self._phrases for phrase in _phrases(tokens))
        return sum(flaws(tokens, cut=not ended)) + STRANGE_PHRASE * strange


def _phrases(tokens: Tokens) -> Iterator[tuple[str, ...]]:
    """Four tokens at a time within each sentence, with its start and its end."""
    for words in sentences(tokens):
        padded = (".", ".", *words, ".")
        yield from zip(padded, padded[1:], padded[2:], padded[3:], strict=False)
