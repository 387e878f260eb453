import numpy as np
import pytest

from rrg.metrics.clinical import clinical_scores, positives
from rrg.metrics.details import detail_counts, detail_f1
from rrg.metrics.overlap import bleu, bleu_counts, rouge_l
from rrg.reading.rules import RuleLabeler
from rrg.reading.text import tokenize
from rrg.training.references import Pair, Text
from train import Reward, share_of_f1

NORMAL, ABNORMAL = "The heart is normal. No effusion.", "The heart is enlarged. No effusion."
LEFT, RIGHT = "The heart is enlarged. Left effusion.", "The heart is enlarged. Right effusion."
ALL = "bleu1,bleu2,bleu3,bleu4,rouge_l,f1,abnormal_f1,precision,recall"


def findings(*texts):
    return positives(RuleLabeler()(texts))


def text(report, ended=True):
    tokens = report.lower().replace(".", " .").split()
    return Text(tokens, ended, " ".join(tokens), findings(report)[0])


def sample(report, reference, ended=True):
    return Pair(text(report, ended), text(reference))


def judged(objectives, *pairs, uncertain="negative", **options):
    reward = Reward(objectives.split(","), uncertain)
    reward.measure(pairs, each=1, balance=False)
    return reward(pairs, **options)


def test_the_reference_earns_every_reward_in_full():
    assert judged(ALL, sample(ABNORMAL, ABNORMAL))[0] == pytest.approx(np.ones(9), abs=1e-6)


def test_columns_follow_the_order_of_the_objectives():
    assert judged("f1,bleu1", sample(NORMAL, ABNORMAL))[0] == pytest.approx([0, 8 / 9])


def test_the_end_token_counts():
    cut, whole = judged("bleu4,rouge_l", sample(NORMAL, NORMAL, ended=False), sample(NORMAL, NORMAL))
    assert (cut < whole - 0.05).all()


def test_the_mean_rewards_are_the_reported_scores():
    pairs = [(NORMAL, NORMAL), (ABNORMAL, LEFT), (LEFT, NORMAL), ("No effusion.", RIGHT), (RIGHT, LEFT)]
    samples, tokens = [sample(*pair) for pair in pairs], [list(map(tokenize, pair)) for pair in pairs]
    expected = clinical_scores(*(findings(*side) for side in zip(*pairs, strict=True)))
    clinical = [expected[name] for name in ALL.split(",")[5:]]
    text = [*bleu(sum(bleu_counts(*pair) for pair in tokens)), np.mean([rouge_l(*pair) for pair in tokens])]
    assert judged(ALL, *samples).mean(0)[5:] == pytest.approx(clinical)
    assert judged(ALL, *samples, as_reported=True).mean(0) == pytest.approx(text + clinical)


def test_a_reports_share_of_an_f1_is_what_it_adds_to_the_pooled_score():
    counts = np.random.default_rng(0).integers(3, size=(2000, 3)) + [0, 2, 2]
    changed = counts.copy()
    changed[0] += [1, 1, 0]
    before, after = (share_of_f1(one, counts.mean(0)) for one in (counts, changed))
    gain = len(counts) * (detail_f1(changed.sum(0)) - detail_f1(counts.sum(0)))
    assert after[0] - before[0] == pytest.approx(gain, rel=0.01) and gain > 0


def test_a_reward_does_not_depend_on_the_batch():
    reward, pairs = (
        Reward(["abnormal_f1", "detail_f1"]),
        [sample(LEFT, RIGHT), sample(NORMAL, LEFT), sample(LEFT, NORMAL)],
    )
    reward.usual = dict.fromkeys(reward.objectives, [1, 2, 3])
    assert reward(pairs) == pytest.approx(np.concatenate([reward([pair]) for pair in pairs]))


def test_under_detail_f1_the_true_side_earns_and_the_opposite_one_costs():
    pairs = [sample(report, LEFT) for report in (LEFT, "The heart is enlarged. Effusion.", RIGHT)]
    true, none, opposite = judged("detail_f1", *pairs)[:, 0]
    assert true > none > opposite
    counts = sum(np.array(detail_counts(pair.made.text, LEFT)) for pair in pairs)
    assert judged("detail_f1", *pairs, as_reported=True).mean() == pytest.approx(detail_f1(counts))


def test_a_possible_finding_earns_only_where_a_hedge_counts_as_named():
    pairs = sample("Possible left effusion.", LEFT), sample("No effusion.", LEFT)
    named, ignored = (judged("detail_f1", *pairs, uncertain=policy)[:, 0] for policy in ("positive", "negative"))
    assert named[0] > named[1] and ignored[0] == ignored[1]
