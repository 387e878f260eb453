from itertools import permutations

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from rows import reports, scorer_of, table

from rrg.evaluation import controls
from rrg.evaluation.results import Results
from rrg.evaluation.steering import judge
from rrg.metrics.overlap import bleu, bleu_counts, rouge_l

NORMAL = "the lungs are clear . there is no pneumothorax ."
HEART, EFFUSION, FRACTURE = "cardiomegaly .", "small pleural effusion .", "rib fracture ."
CORPUS = reports(*[NORMAL] * 24, *[f"{HEART} {NORMAL}"] * 8, *[f"{EFFUSION} {NORMAL}"] * 7, FRACTURE)
CORNERS = [{"bleu1": 1.0, "f1": 0.0}, {"bleu1": 0.0, "f1": 1.0}]


@pytest.fixture(scope="module")
def scorer():
    return scorer_of(*CORPUS)


@given(st.integers(2, 50), st.integers(0, 9))
def test_a_derangement_moves_everything(count, seed):
    order = controls.derangement(count, seed)
    assert sorted(order) == list(range(count))
    assert (order != np.arange(count)).all()


@pytest.mark.parametrize("name", ["bleu1", "bleu4", "rouge_l"])
def test_the_report_for_a_text_objective_equals_exhaustive_search(scorer, name):
    parts = ["the lungs are clear .", "there is no pneumothorax .", HEART, EFFUSION]
    corpus = reports(*(" ".join(parts[i] for i in order) for order in [(2, 1, 0), (3, 1, 0), (2, 3), (1,)]))

    def score(tokens):
        if name == "rouge_l":
            return sum(rouge_l(tokens, reference.tokens) for reference in corpus)
        return bleu(sum(bleu_counts(tokens, reference.tokens) for reference in corpus))[int(name[4]) - 1]

    best = max(score(" ".join(chosen).split()) for size in range(1, 5) for chosen in permutations(parts, size))
    fixed = controls.fixed_reports(corpus, scorer.method, [name])
    assert max(score(report.tokens) for report in fixed.values()) == pytest.approx(best)


def test_the_clinical_reports_name_the_common_findings_or_none(scorer):
    fixed = controls.fixed_reports(CORPUS, scorer.method)
    assert fixed["abnormal_f1"].text == f"{HEART} {EFFUSION}"
    assert max(scorer([report] * 40).scores["f1"] for report in fixed.values()) == 24 / 40
    assert len({report.text for report in fixed.values()}) == len(fixed)


def test_a_fixed_report_has_no_word_that_the_model_may_not_write(scorer):
    assert "clear" in controls.fixed_reports(CORPUS, scorer.method)["bleu1"].tokens
    assert "clear" not in controls.fixed_reports(CORPUS, scorer.method, barred={"clear"})["bleu1"].tokens
    assert list(controls.fixed_reports(CORPUS, scorer.method, barred={t for r in CORPUS for t in r.tokens})) == [
        "bleu1"
    ]


def test_recall_meets_a_fixed_report_that_names_everything(scorer):
    report = controls.fixed_reports(CORPUS[20:], scorer.method, ["recall"])["recall"]
    assert scorer([report] * 40).scores["recall"] == 16 / 40


def judged(scorer, columns, preferences=CORNERS, mle=()):
    drafts, count = table(scorer, preferences, columns), len(scorer.rows)
    fixed = [scorer([report] * count) for report in controls.fixed_reports(CORPUS, scorer.method).values()]
    moved = scorer.sweep(drafts._replace(rows=[drafts.rows[index] for index in controls.derangement(count, 0)]))
    grid = scorer.sweep(drafts)
    judge(
        results := Results(grid=[one.row for one in grid]),
        grid,
        {"fixed_reports": fixed, "shuffled_images": moved},
        mle,
    )
    return results.to_json()


def comparisons(*arguments):
    return judged(*arguments)["comparisons"]


def test_a_model_that_reads_the_image_beats_every_control(scorer):
    assert judged(scorer, [CORPUS, CORPUS])["warnings"] == []


@pytest.mark.parametrize("second", ["f1", "abnormal_f1"])
def test_an_objective_is_judged_at_its_own_corner_and_not_at_its_best(scorer, second):
    corners = [{"bleu1": 1.0, second: 0.0}, {"bleu1": 0.0, second: 1.0}]
    results = judged(scorer, [CORPUS, CORPUS[:1] * 40], corners)
    names = list(dict.fromkeys(["bleu1", second, "abnormal_f1"]))
    found = [(one["score"], one["preference"], one["beaten"]) for one in results["comparisons"]]
    assert found[::2] == found[1::2] == [(name, corners[name != "bleu1"], name == "bleu1") for name in names]
    assert f"the knob for {second} runs backwards: 1.000 at weight 0 and" in results["warnings"][-1]


def test_a_blind_model_beats_none(scorer):
    results = judged(scorer, [CORPUS[:1] * 40] * 2)
    assert len(results["warnings"]) == 6
    shuffled = [one for one in results["comparisons"] if one["control"] == "shuffled_images"]
    assert [(one["interval"], one["p_value"]) for one in shuffled] == [([0, 0], 1)] * 3


def test_an_rl_stage_that_ends_below_its_start_at_a_corner_is_warned_of(scorer):
    blind = CORPUS[:1] * 40
    mle = scorer.sweep(table(scorer, CORNERS, [blind, CORPUS]))
    results = judged(scorer, [blind, blind], CORNERS, mle)
    assert [(one["score"], one["lead"]) for one in results["paired"]] == [
        ("bleu1", 0),
        ("f1", -0.4),
        ("abnormal_f1", -1),
    ]
    assert [warning[:20] for warning in results["warnings"] if "MLE" in warning] == ["on f1 the model does"]


def test_one_lucky_study_is_a_lead_but_no_win(scorer):
    column = CORPUS[:1] * 39 + CORPUS[-1:]
    lucky = next(one for one in comparisons(scorer, [column] * 2) if one["score"] == "f1")
    assert (lucky["lead"], lucky["beaten"]) == (pytest.approx(1 / 40), False)


def test_a_lower_radcliq_is_a_lead():
    def errors(hypotheses, references):
        return {"radcliq": np.not_equal(hypotheses, references).astype(float)}

    scorer = scorer_of(*CORPUS, extras=[errors])
    found = comparisons(scorer, [CORPUS], [{"radcliq": 1.0}])[0]
    assert (found["score"], found["lead"], found["beaten"]) == ("radcliq", pytest.approx(0.4), True)


def test_detail_f1_meets_a_fixed_report_with_the_commonest_side_and_steers_abnormal_f1():
    left, right = "left pleural effusion .", "right pleural effusion ."
    corpus = reports(*[f"{left} {NORMAL}"] * 3, *[right] * 9, *[NORMAL] * 20)
    scorer, corners = scorer_of(*corpus), [{"bleu1": 1 - w, "detail_f1": w} for w in (0, 1)]
    fixed = controls.fixed_reports(corpus, scorer.method, ["detail_f1"])
    best = max(scorer([report] * 32).scores["detail_f1"] for report in fixed.values())
    assert best == pytest.approx(2 * (12 + 9) / (2 * 32 + 2 * 12))
    results = judged(scorer, [corpus[-1:] * 32, corpus], corners)
    assert [results["steering"]["objectives"][name]["spearman"] for name in ("detail_f1", "abnormal_f1")] == [1, 1]
    assert [one["beaten"] for one in results["comparisons"] if one["score"] == "detail_f1"] == [True, True]
    assert results["controls"]["shuffled_images"][1]["true_side"] < results["grid"][1]["true_side"] == 1


@pytest.mark.parametrize(("uncertain", "best"), [("negative", 0), ("positive", 1)])
def test_the_fixed_report_for_details_follows_the_policy(uncertain, best):
    corpus = reports("possible left pleural effusion .", "possible left pleural effusion .")
    scorer = scorer_of(*corpus, uncertain=uncertain)
    _, merit = controls._detail_search("detail_f1", [corpus[0].tokens[:-1]], corpus, scorer.method)
    assert merit(corpus[:1]) == [best]
