"""Reports with findings added, on which the decoder practises following any prompt.

Real reports do not teach that. Most findings are rare in them and each is worded anew, so beam search passes over the
prompt to the commonest normal report; or it borrows a side and a lobe that the findings head knows nothing of.
"""

from collections.abc import Sequence
from functools import lru_cache

import numpy as np

from rrg.metrics.observations import NO_FINDING, POSITIVE
from rrg.rules import RuleLabeler, contradictions
from rrg.text import SEPARATOR, parts, sentences, whole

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
ONE_ADDED, MOST_ADDED = 0.45, 5  # the chance that a report gains just one finding, and the most that it gains


def with_more_findings(
    tokens: Sequence[str], findings: np.ndarray, rng: np.random.Generator
) -> tuple[list[str], np.ndarray]:
    """A report that opens with a few findings that it lacked, and no longer denies them; and all its findings [13]."""
    stating = [sentence for sentence in _sentences(whole(tokens)) if _states_a_finding(sentence)]
    absent = [index for index in np.flatnonzero(~findings) if not any(_denies(one, index) for one in stating)]
    added = sorted(rng.permutation(absent)[: min(rng.geometric(ONE_ADDED), MOST_ADDED)])

    def rewritten(part: Sequence[str]) -> list[str]:
        rest = [sentence for sentence in _sentences(part) if not any(_denies(sentence, index) for index in added)]
        return " ".join([*(STATEMENTS[index] for index in added), *rest]).split()

    first, impression = parts(tokens)
    report = [*rewritten(first), SEPARATOR, *rewritten(impression)] if SEPARATOR in tokens else rewritten(tokens)
    return report, findings | np.isin(np.arange(NO_FINDING), added)


def _sentences(tokens: Sequence[str]) -> list[str]:
    return [" ".join([*words, "."]) for words in sentences(tokens)]


@lru_cache(maxsize=2**16)
def _states_a_finding(sentence: str) -> bool:
    return POSITIVE in RuleLabeler()([sentence])[0, :NO_FINDING]


@lru_cache(maxsize=2**18)
def _denies(sentence: str, observation: int) -> bool:
    return contradictions(f"{STATEMENTS[observation]} {sentence}") > contradictions(sentence)
