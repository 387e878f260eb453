from types import SimpleNamespace

import numpy as np
import pytest

from rrg.core.vocabulary import Vocabulary
from rrg.metrics.clinical import clinical_scores, positives
from rrg.metrics.details import detail_counts, detail_f1
from rrg.metrics.overlap import bleu, bleu_counts, rouge_l
from rrg.reading.rules import RuleLabeler
from rrg.reading.text import tokenize
from rrg.training.lessons import described
from rrg.training.references import Pair, Text
from train import Additions, Reward, Settings, share_of_f1

NORMAL, ABNORMAL = "The heart is normal. No effusion.", "The heart is enlarged. No effusion."
LEFT, RIGHT = "The heart is enlarged. Left effusion.", "The heart is enlarged. Right effusion."
VOCABULARY = Vocabulary.build(map(tokenize, [NORMAL, LEFT, RIGHT]), 1)
ALL = "bleu1,bleu2,bleu3,bleu4,rouge_l,f1,abnormal_f1,precision,recall"


def findings(*texts):
    return positives(RuleLabeler()(texts))


def text(report, ended=True):
    tokens = report.lower().replace(".", " .").split()
    return Text(tokens, ended, " ".join(tokens), findings(report)[0])


def sample(report, reference, ended=True, prompt=None):
    """A prompt is given as a report that would follow it."""
    told = prompt and described(prompt, findings(prompt)[0, :13])
    return Pair(text(report, ended), text(reference), told)


def judged(objectives, *pairs, **options):
    names = objectives.split(",")
    model = SimpleNamespace(vocabulary=VOCABULARY, config=SimpleNamespace(objectives=names, findings=False))
    reward = Reward(names)
    reward.usual = {name: counts.mean(0) for name, counts in reward.counts(pairs).items()}
    return SimpleNamespace(rewards=reward(pairs, **options), flaws=Additions(model, Settings(), None).flaws(pairs))


def test_the_reference_earns_every_reward_in_full():
    assert judged(ALL, sample(ABNORMAL, ABNORMAL)).rewards[0] == pytest.approx(np.ones(9), abs=1e-6)


def test_columns_follow_the_order_of_the_objectives():
    assert judged("f1,bleu1", sample(NORMAL, ABNORMAL)).rewards[0] == pytest.approx([0, 8 / 9])


def test_the_end_token_counts():
    cut, whole = judged("bleu4,rouge_l", sample(NORMAL, NORMAL, ended=False), sample(NORMAL, NORMAL)).rewards
    assert (cut < whole - 0.05).all()


def test_the_mean_rewards_are_the_reported_scores():
    pairs = [(NORMAL, NORMAL), (ABNORMAL, LEFT), (LEFT, NORMAL), ("No effusion.", RIGHT), (RIGHT, LEFT)]
    samples, tokens = [sample(*pair) for pair in pairs], [list(map(tokenize, pair)) for pair in pairs]
    expected = clinical_scores(*(findings(*side) for side in zip(*pairs, strict=True)))
    clinical = [expected[name] for name in ALL.split(",")[5:]]
    text = [*bleu(sum(bleu_counts(*pair) for pair in tokens)), np.mean([rouge_l(*pair) for pair in tokens])]
    assert judged(ALL, *samples).rewards.mean(0)[5:] == pytest.approx(clinical)
    assert judged(ALL, *samples, as_reported=True).rewards.mean(0) == pytest.approx(text + clinical)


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
    true, none, opposite = judged("detail_f1", *pairs).rewards[:, 0]
    assert true > none > opposite
    counts = sum(np.array(detail_counts(pair.made.text, LEFT)) for pair in pairs)
    assert judged("detail_f1", *pairs, as_reported=True).rewards.mean() == pytest.approx(detail_f1(counts))


@pytest.mark.parametrize(
    ("report", "flaws"),
    [
        ("Left effusion. The heart is enlarged.", 0),
        ("Effusion.", 0),
        ("Right effusion.", 2),  # a side that nothing supports, and it is the opposite one
        ("Effusion has increased since the prior study.", 1),
        ("No effusion. No effusion.", 1),
        ("No effusion. " * 20, 1),
        ("The heart is normal. No effusion", 1),
        ("The heart is normal. The heart is enlarged.", 1),
        ("The heart is. No effusion.", 1),
        ("", 1),
    ],
)
def test_a_kind_of_flaw_costs_the_same_however_often_it_comes(report, flaws):
    assert judged("bleu1,f1", sample(report, LEFT)).flaws == [flaws]


@pytest.mark.parametrize(
    ("report", "prompt", "reference", "flaws"),
    [
        (ABNORMAL, ABNORMAL, NORMAL, 0),
        (ABNORMAL, NORMAL, NORMAL, 2),
        (NORMAL, ABNORMAL, ABNORMAL, 2),
        (NORMAL, ABNORMAL, NORMAL, 0),
        (NORMAL, ABNORMAL, "Edema.", 2),
        ("Left effusion.", "Effusion.", "Left effusion.", 0),
        ("Left effusion.", "Effusion.", "Effusion.", 1),
        ("Effusion.", "Left effusion.", "Left effusion.", 1),
        ("Effusion.", "Left effusion.", NORMAL, 1),
        ("Left effusion.", "Left effusion.", NORMAL, 0),
        ("Left effusion.", "Left effusion.", "Right effusion.", 1),
        ("The heart is normal.", NORMAL, NORMAL, 0),
        (NORMAL, "The heart is normal.", "The heart is normal. Effusion.", 1),  # it denies what is in doubt
    ],
)
def test_a_draft_pays_where_both_its_prompt_and_its_reference_differ(report, prompt, reference, flaws):
    assert judged("bleu1,f1", sample(report, reference, prompt=prompt)).flaws == [flaws]


@pytest.mark.parametrize("prompt", [None, NORMAL, RIGHT, "Effusion."])
@pytest.mark.parametrize(
    "report", [NORMAL, LEFT, "Left effusion is unchanged since the prior study. No edema. No edema."]
)
def test_the_reference_itself_is_never_penalised(report, prompt):
    assert judged("bleu1,f1", sample(report, report, prompt=prompt)).flaws == [0]


@pytest.mark.parametrize(("objectives", "flaws"), [("bleu1,rouge_l", 4), ("bleu1,recall", 0)])
def test_false_and_missed_findings_are_flaws_only_where_no_objective_minds_them(objectives, flaws):
    assert judged(objectives, sample(ABNORMAL, "Effusion.")).flaws == [flaws]
