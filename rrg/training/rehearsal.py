"""Reports that open with their findings in plain sentences, on which the decoder practises following any prompt.

Real reports do not teach that. Most findings are rare in them and each is worded anew, so beam search passes over the
prompt to the commonest normal report; or it borrows a side and a lobe that the findings head knows nothing of.
"""

from collections.abc import Sequence
from functools import lru_cache

import numpy as np

from rrg.metrics.observations import NO_FINDING, POSITIVE
from rrg.rules import RuleLabeler, contradictions
from rrg.text import SEPARATOR, parts, sentences

# All that the head knows when it prompts an observation, in the order of OBSERVATIONS.
STATEMENTS = (
    "the mediastinum is widened .",
    "the heart is enlarged .",
    "there is a lung opacity .",
    "there is a lung nodule .",
    "there is pulmonary edema .",
    "there is consolidation .",
    "there is pneumonia .",
    "there is atelectasis .",
    "there is a pneumothorax .",
    "there is a pleural effusion .",
    "there is pleural thickening .",
    "there is a fracture .",
    "a line or tube is in place .",
)
WORDS = frozenset(" ".join(STATEMENTS).split())
ADDED = 0.1  # the chance of each finding to be added to a report, so that rare ones are practised too


def plainly(tokens: Sequence[str], findings: np.ndarray, rng: np.random.Generator) -> tuple[list[str], np.ndarray]:
    """A report whose findings [13], and maybe more, stand first in plain sentences; and all those findings."""
    prompt = findings | (rng.random(NO_FINDING) < ADDED)
    stated = np.flatnonzero(prompt)

    def rewritten(part: Sequence[str]) -> list[str]:
        rest = [one for one in _sentences(part) if not _states_a_finding(one)]
        rest = [one for one in rest if not any(_denies(one, index) for index in stated)]
        return " ".join([*(STATEMENTS[index] for index in stated), *rest]).split()

    first, impression = parts(tokens)
    return [*rewritten(first), SEPARATOR, *rewritten(impression)] if SEPARATOR in tokens else rewritten(tokens), prompt


def _sentences(tokens: Sequence[str]) -> list[str]:
    return [" ".join([*words, "."]) for words in sentences(tokens)]


@lru_cache(maxsize=2**16)
def _states_a_finding(sentence: str) -> bool:
    return POSITIVE in RuleLabeler()([sentence])[0, :NO_FINDING]


@lru_cache(maxsize=2**18)
def _denies(sentence: str, observation: int) -> bool:
    return contradictions(f"{STATEMENTS[observation]} {sentence}") > contradictions(sentence)
