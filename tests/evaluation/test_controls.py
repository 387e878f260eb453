from itertools import permutations

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from rrg.evaluation import controls
from rrg.evaluation.scoring import Method, Scorer, Text
from rrg.metrics.overlap import bleu, bleu_counts, rouge_l
from rrg.rules import RuleLabeler

NORMAL = "the lungs are clear . there is no pneumothorax ."
HEART, EFFUSION, FRACTURE = "cardiomegaly .", "small pleural effusion .", "rib fracture ."
CORPUS = [
    Text.of_text(text, "none")
    for text in [NORMAL] * 24 + [f"{HEART} {NORMAL}"] * 8 + [f"{EFFUSION} {NORMAL}"] * 7 + [FRACTURE]
]
CORNERS = [{"bleu1": 1.0, "f1": 0.0}, {"bleu1": 0.0, "f1": 1.0}]


@pytest.fixture(scope="module")
def scorer():
    return Scorer(CORPUS, Method(RuleLabeler()))


@given(st.integers(2, 50), st.integers(0, 9))
def test_a_derangement_moves_everything(count, seed):
    order = controls.derangement(count, seed)
    assert sorted(order) == list(range(count))
    assert (order != np.arange(count)).all()


@pytest.mark.parametrize("name", ["bleu1", "bleu4", "rouge_l"])
def test_the_report_for_a_text_objective_equals_exhaustive_search(scorer, name):
    parts = ["the lungs are clear .", "there is no pneumothorax .", HEART, EFFUSION]
    corpus = [Text.of_text(" ".join(parts[i] for i in order), "none") for order in [(2, 1, 0), (3, 1, 0), (2, 3), (1,)]]

    def score(tokens):
        if name == "rouge_l":
            return sum(rouge_l(tokens, reference.tokens) for reference in corpus)
        return bleu(sum(bleu_counts(tokens, reference.tokens) for reference in corpus))[int(name[4]) - 1]

    best = max(score(" ".join(chosen).split()) for size in range(1, 5) for chosen in permutations(parts, size))
    fixed = controls.fixed_reports(corpus, scorer.findings, [name])
    assert max(score(report.tokens) for report in fixed.values()) == pytest.approx(best)


def test_the_clinical_reports_name_the_common_findings_or_none(scorer):
    fixed = controls.fixed_reports(CORPUS, scorer.findings)
    assert fixed["abnormal_f1"].text == f"{HEART} {EFFUSION}"
    assert max(scorer([report] * 40).scores["f1"] for report in fixed.values()) == 24 / 40
    assert len({report.text for report in fixed.values()}) == len(fixed)


def test_a_fixed_report_has_no_word_that_the_model_may_not_write(scorer):
    assert "clear" in controls.fixed_reports(CORPUS, scorer.findings)["bleu1"].tokens
    assert "clear" not in controls.fixed_reports(CORPUS, scorer.findings, barred={"clear"})["bleu1"].tokens
    assert list(controls.fixed_reports(CORPUS, scorer.findings, barred={t for r in CORPUS for t in r.tokens})) == [
        "bleu1"
    ]


def comparisons(scorer, columns, preferences=CORNERS):
    fixed = [scorer([report] * 40) for report in controls.fixed_reports(CORPUS, scorer.findings).values()]
    shuffled = [controls.shuffled(column, scorer, 3) for column in columns]
    return controls.compare(preferences, [scorer(column) for column in columns], shuffled, fixed)


def test_a_model_that_reads_the_image_at_one_corner_beats_every_control(scorer):
    found = comparisons(scorer, [CORPUS[:1] * 40, CORPUS])
    assert [one["preference"] for one in found] == [CORNERS[1]] * 6
    assert controls.blind_warnings(found) == []


def test_a_blind_model_beats_none(scorer):
    found = comparisons(scorer, [CORPUS[:1] * 40] * 2)
    assert len(controls.blind_warnings(found)) == 6
    assert [one["interval"] for one in found if one["control"] == "shuffled_images"] == [[0, 0]] * 3


def test_one_lucky_study_is_a_lead_but_no_win(scorer):
    column = CORPUS[:1] * 39 + CORPUS[-1:]
    lucky = next(one for one in comparisons(scorer, [column] * 2) if one["score"] == "f1")
    assert (lucky["lead"], lucky["beaten"]) == (pytest.approx(1 / 40), False)


def test_a_lower_radcliq_is_a_lead():
    def errors(hypotheses, references):
        return {"radcliq": np.not_equal(hypotheses, references).astype(float)}

    scorer = Scorer(CORPUS, Method(RuleLabeler(), extras=[errors]))
    found = comparisons(scorer, [CORPUS], [{"radcliq": 1.0}])[0]
    assert (found["score"], found["lead"], found["beaten"]) == ("radcliq", pytest.approx(0.4), True)
