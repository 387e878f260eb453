"""The reward vector r(Y) of Eq. 10: one number for each objective of each sampled report."""

import importlib
import sys
from collections.abc import Callable, Sequence
from pathlib import Path

import numpy as np

from rrg.clinical import example_scores, positives
from rrg.errors import UserError, first_line
from rrg.labelers import load_labeler
from rrg.labels import NO_FINDING
from rrg.metrics import bleu, bleu_counts, rouge_l
from rrg.rules import contradictions
from rrg.text import END, Vocabulary, sentences

TEXT = ("bleu1", "bleu2", "bleu3", "bleu4", "rouge_l")
CLINICAL = ("f1", "precision", "recall")
END_TOKEN = "<end>"

TextScorer = Callable[[Sequence[str], Sequence[str]], np.ndarray]


def parse_objectives(text: str) -> tuple[str, ...]:
    names = tuple(name.strip() for name in text.split(","))
    for name in names:
        if name not in (*TEXT, *CLINICAL, "radcliq") and ":" not in name:
            raise UserError(f"unknown objective {name!r}; use {', '.join(TEXT + CLINICAL)}, radcliq or module:function")
    if len(set(names)) < len(names):
        raise UserError(f"--objectives {text} names one twice; name each once")
    return names


def external_reward(name: str, device: str = "cpu") -> TextScorer:
    """`radcliq`, negated so that higher is better, or a user's `module:function`, on hypotheses and references."""
    if name == "radcliq":
        from rrg.radcliq import RadCliQ

        scorer = RadCliQ(device)
        return lambda hypotheses, references: -scorer(hypotheses, references)["radcliq"]

    module, _, attribute = name.partition(":")
    if module.partition(".")[0] in sys.stdlib_module_names:  # the name may come from someone else's checkpoint
        raise UserError(f"the reward {name} is in Python's own library; name a function of yours")
    if str(Path.cwd()) not in sys.path:
        sys.path.append(str(Path.cwd()))
    try:
        function = getattr(importlib.import_module(module), attribute)
    except (ImportError, AttributeError, ValueError, TypeError) as error:
        raise UserError(f"cannot load the reward {name} ({first_line(error)}); put it on PYTHONPATH") from error

    def checked(hypotheses: Sequence[str], references: Sequence[str]) -> np.ndarray:
        values = np.asarray(function(list(hypotheses), list(references)), dtype=float)
        if values.shape != (len(hypotheses),) or not np.isfinite(values).all():
            raise UserError(f"the reward {name} must return one finite number for each of its hypotheses")
        return values

    return checked


class Rewards:
    def __init__(self, objectives, vocabulary, settings, device, corpus) -> None:
        self.objectives, self.vocabulary, self.s = objectives, vocabulary, settings
        self.labeler = load_labeler(settings.labeler, device) if set(objectives) & set(CLINICAL) else None
        self.external = {name: external_reward(name, device) for name in objectives if name not in TEXT + CLINICAL}
        self._known: dict[str, np.ndarray] = {}
        self.grams = {g for t in corpus for s in sentences(t) for g in grams(s)}

    def true(self, truths):
        if new := [text for text in dict.fromkeys(truths) if text not in self._known]:
            self._known.update(zip(new, positives(self.labeler(new)), strict=True))
        return np.array([self._known[text] for text in truths])

    def __call__(self, samples, references) -> np.ndarray:
        """[samples, objectives], for ids that hold END if they ended and the references' tokens."""
        reports = [self.vocabulary.decode(ids) for ids in samples]
        texts, truths = ([" ".join(tokens) for tokens in side] for side in (reports, references))
        # The end token counts as a word, or a report could gain by stopping in mid-sentence.
        pairs = [
            (report + [END_TOKEN] * (END in ids), [*reference, END_TOKEN])
            for report, ids, reference in zip(reports, samples, references, strict=True)
        ]
        columns = {name: score(texts, truths) for name, score in self.external.items()}
        if order := max((int(name[4]) for name in self.objectives if name in TEXT[:4]), default=0):
            columns.update(zip(TEXT, bleu([bleu_counts(*pair, order) for pair in pairs]).T, strict=False))
        if "rouge_l" in self.objectives:
            columns["rouge_l"] = np.array([rouge_l(*pair) for pair in pairs])
        if self.labeler:
            predicted, true = positives(self.labeler(texts)), self.true(truths)
            columns |= example_scores(predicted, true)
            gain = (predicted * (true - self.s.threshold))[:, :NO_FINDING].sum(1)
            columns["f1"] = self.s.f1_weight * columns["f1"] + self.s.finding_bonus * gain
        rewards = np.stack([columns[name] for name in self.objectives], axis=1)
        if self.s.flaw_penalty:
            rewards -= self.s.flaw_penalty * np.array([flaws(r, END in ids) for r, ids in zip(reports, samples)])[:, None]
        if self.s.novelty:
            rewards -= self.s.novelty * np.array([sum(g not in self.grams for s in sentences(r) for g in grams(s)) for r in reports])[:, None]
        return rewards


def grams(s):
    s = ("<s>", *s, ".")
    return zip(s, s[1:], s[2:])


def flaws(tokens, ended):
    found = sentences(tokens)
    return len(found) - len(set(found)) + (not ended or tokens[-1:] != ["."]) + contradictions(" ".join(tokens))
