import numpy as np
import pytest

from rrg.text import Vocabulary, tokenize
from rrg.training.rewards import Rewards
from rrg.training.settings import Settings

NORMAL, ABNORMAL = "The heart is normal. No effusion.", "The heart is enlarged. No effusion."
CORPUS = [tokenize(NORMAL), tokenize(ABNORMAL)]
VOCABULARY = Vocabulary.build(CORPUS, 1)


def rewards(report, reference, objectives, ended=True, **changes):
    plain = {"flaw_penalty": 0, "finding_bonus": 0, "brevity": 1}
    settings = Settings(stage="rl", objectives=objectives, **plain | changes)
    ids = VOCABULARY.encode(report.split(), 99)[: None if ended else -1]
    return Rewards(VOCABULARY, settings, "cpu", CORPUS)([ids], [tokenize(reference)])[0]


def test_the_reference_earns_every_reward_in_full():
    names = "bleu1,bleu2,bleu3,bleu4,rouge_l,f1,precision,recall"
    assert rewards(" ".join(CORPUS[1]), ABNORMAL, names) == pytest.approx(np.ones(8), abs=1e-6)


def test_columns_follow_the_order_of_the_objectives():
    assert rewards(" ".join(CORPUS[0]), ABNORMAL, "f1,bleu1") == pytest.approx([0, 8 / 9])


def test_the_end_token_counts():
    text = " ".join(CORPUS[0])
    assert (rewards(text, NORMAL, "bleu4,rouge_l", ended=False) < rewards(text, NORMAL, "bleu4,rouge_l") - 0.05).all()


def test_brevity_lengthens_the_reference_for_bleu_alone():
    assert rewards(" ".join(CORPUS[0]), NORMAL, "bleu1,rouge_l", brevity=1.2) == pytest.approx([np.exp(-0.2), 1])


def test_a_true_finding_earns_a_bonus_a_false_one_costs_and_no_finding_earns_none():
    def f1(report, reference):
        return rewards(" ".join(tokenize(report)), reference, "f1", finding_bonus=1)[0]

    assert f1(ABNORMAL, ABNORMAL) > f1(NORMAL, NORMAL) > f1(NORMAL, ABNORMAL) == 0 > f1(ABNORMAL, NORMAL)


@pytest.mark.parametrize(
    ("report", "flawed"),
    [
        ("no effusion . the heart is enlarged .", False),
        ("no effusion . no effusion .", True),
        ("the heart is normal . no effusion", True),
        ("the heart is normal . the heart is enlarged .", True),
        ("the heart is . no effusion .", True),
        ("the heart is normal . . no effusion .", True),
        (".", True),
    ],
)
def test_flaws_cost_every_objective_and_a_clinical_one_twice(report, flawed):
    cost = rewards(report, NORMAL, "bleu1,f1") - rewards(report, NORMAL, "bleu1,f1", flaw_penalty=1)
    assert 2 * cost[0] == pytest.approx(cost[1]) and (cost[0] > 0) == flawed
