"""The scores that a preference can weigh, by name."""

import importlib
import sys
from collections.abc import Callable, Sequence
from pathlib import Path

import numpy as np

from rrg.core.errors import UserError, first_line

BLEU_ORDERS = {"bleu1": 1, "bleu2": 2, "bleu3": 3, "bleu4": 4}
TEXT = (*BLEU_ORDERS, "rouge_l")
CLINICAL = ("f1", "abnormal_f1", "precision", "recall")  # those that score a labeler's observations
DETAIL = "detail_f1"  # it scores facts, which the rules read whatever the labeler is
OF_FINDINGS = (*CLINICAL, DETAIL, "radcliq")  # all that score more than words

TextScorer = Callable[[Sequence[str], Sequence[str]], np.ndarray]


def parse_objectives(text: str) -> tuple[str, ...]:
    names = tuple(name.strip() for name in text.split(","))
    known = (*TEXT, *OF_FINDINGS)
    for name in names:
        if name not in known and ":" not in name:
            raise UserError(f"unknown objective {name!r}; use {', '.join(known)} or module:function")
    if len(set(names)) < len(names):
        raise UserError(f"--objectives {text} names one twice; name each once")
    return names


def external_reward(name: str, device: str = "cpu") -> TextScorer:
    """`radcliq`, negated so that higher is better, or a user's `module:function`, on hypotheses and references."""
    if name == "radcliq":
        from rrg.metrics.radcliq import RadCliQ

        scorer = RadCliQ(device)
        return lambda hypotheses, references: -scorer(hypotheses, references)["radcliq"]

    module, _, attribute = name.partition(":")
    if not attribute:
        raise UserError(f"{name} names no function; write it as module:function")
    if module.partition(".")[0] in sys.stdlib_module_names:
        raise UserError(f"the reward {name} is in Python's own library; name a function of yours")
    if str(Path.cwd()) not in sys.path:
        sys.path.append(str(Path.cwd()))
    try:
        function = getattr(importlib.import_module(module), attribute)
    except Exception as error:  # a module may raise anything
        raise UserError(f"cannot load the reward {name} ({first_line(error)}); put it on PYTHONPATH") from error

    def checked(hypotheses: Sequence[str], references: Sequence[str]) -> np.ndarray:
        try:
            values = np.asarray(function(list(hypotheses), list(references)))
        except Exception as error:
            raise UserError(f"the reward {name} failed with {type(error).__name__}: {first_line(error)}") from error
        if values.shape != (len(hypotheses),) or values.dtype.kind not in "biuf" or not np.isfinite(values).all():
            raise UserError(f"the reward {name} must return one finite number for each of its hypotheses")
        return values.astype(float)

    return checked
