import json

import numpy as np
import pytest
from rows import reports, rows
from rows import scorer_of as scorer

from rrg.core.errors import UserError
from rrg.evaluation.controls import average
from rrg.evaluation.drafts import Text
from rrg.evaluation.scoring import Method, Scorer
from rrg.reading.rules import RuleLabeler

NORMAL, EFFUSION, HEART = "the lungs are clear .", "there is a small pleural effusion .", "the heart is enlarged ."


def test_a_resample_scores_as_those_studies_would():
    truths = np.array([NORMAL, EFFUSION, HEART, f"{HEART} {EFFUSION}", NORMAL, HEART])
    made = np.array([NORMAL, f"{HEART} {EFFUSION}", NORMAL, HEART, EFFUSION, HEART])
    resampled = scorer(*truths)(reports(*made)).resampled
    rng = np.random.default_rng(0)
    for index in range(5):
        drawn = rng.integers(6, size=6)
        scores = scorer(*truths[drawn])(reports(*made[drawn])).scores
        assert {name: values[index] for name, values in resampled.items()} == pytest.approx(
            {name: scores[name] for name in resampled}
        )


def test_the_interval_of_a_share_is_the_binomial_one():
    row = scorer(*[HEART] * 400)(reports(*[HEART, NORMAL] * 200)).row
    assert row["intervals"]["f1"] == pytest.approx([0.5 - 1.96 * 0.025, 0.5 + 1.96 * 0.025], abs=0.006)


def test_signs_of_collapse():
    made = reports(f"{NORMAL} {NORMAL}", "the heart is", f"{EFFUSION} no pleural effusion .", NORMAL)
    made.append(Text(made[-1].tokens, NORMAL, cut=True))
    row = scorer(HEART, HEART, HEART, "a right picc line is in place .", NORMAL)(made).row
    assert (row["distinct_reports"], row["length"]) == (4, (10 + 3 + 11 + 5 + 5) / 5)
    assert (row["repeated_sentences"], row["unfinished"], row["contradictions"]) == (0.2, 0.4, 0.2)
    assert row["abnormal_as_normal"] == 2 / 3


@pytest.mark.parametrize(
    ("report", "sign"),
    [
        ("no effusion or effusion or effusion .", "loops"),
        ("nodular opacity . the lungs are clear .", "contradictions"),
        ("cardiomegaly . the cardiac silhouette is normal in size .", "contradictions"),
        ("right basilar opacity .", "unsupported_sides"),
        ("left upper lobe opacity .", "unsupported_lobes"),
    ],
)
def test_flaws_and_unsupported_places_are_shares_of_the_reports(report, sign):
    true = "left lower lobe opacity ."
    assert scorer(*[true] * 4)(reports(report, true, true, true)).row[sign] == 0.25


def test_a_metric_that_gives_nan_is_refused():
    with pytest.raises(UserError, match="radcliq is NaN"):
        scorer(HEART, extras=[lambda made, true: {"radcliq": np.array([np.nan])}])(reports(HEART))


def test_empty_reports_and_no_abnormal_study_give_valid_json():
    row = json.loads(json.dumps(scorer("", NORMAL)(reports("", "")).row, allow_nan=False))
    assert (row["bleu1"], row["abnormal_f1"], row["abnormal_as_normal"]) == (0, 0, None)


@pytest.mark.parametrize(("uncertain", "expected"), [("negative", 0), ("positive", 1)])
def test_the_policy_for_uncertain_reaches_details_and_sides(uncertain, expected):
    row = scorer("left pleural effusion .", uncertain=uncertain)(reports("possible left pleural effusion .")).row
    assert [row[key] for key in ("abnormal_f1", "detail_f1", "true_side")] == [expected] * 3


def test_plain_statements_and_denials_are_counted():
    made = reports(EFFUSION, f"{HEART} possible edema .", "no pleural effusion .", "no acute cardiopulmonary process .")
    row = scorer(*[EFFUSION] * 4, uncertain="positive")(made).row
    assert (row["plain_precision"], row["micro_precision_14"]) == (1 / 2, 1 / 5)
    assert [row["observations"][name]["denied"] for name in ("Pleural Effusion", "Edema")] == [2 / 4, None]


def test_without_a_labeler_only_words_are_scored():
    made = reports(HEART, NORMAL)
    words, every = Scorer(rows([HEART] * 2), Method(None))(made).row, scorer(HEART, HEART)(made).row
    kept = {"bleu1", "bleu2", "bleu3", "bleu4", "rouge_l"}
    assert words.pop("intervals") == {name: every["intervals"][name] for name in kept}
    assert words == {key: every[key] if key in {*kept, "length", "distinct_reports"} else None for key in words}


def test_the_labeler_sees_each_text_once():
    seen = []
    score = Scorer(rows([NORMAL, HEART, HEART]), Method(lambda texts: seen.extend(texts) or RuleLabeler()(texts)))
    score(reports(EFFUSION, EFFUSION, HEART))
    score(reports(HEART, EFFUSION, NORMAL))
    assert seen == [NORMAL, HEART, EFFUSION]


def test_average_reaches_nested_scores_and_keeps_counts_whole():
    score = scorer(HEART, NORMAL)
    row = average([score(reports(HEART, NORMAL)), score(reports(NORMAL, HEART))]).row
    heart = row["observations"]["Cardiomegaly"]
    assert [heart[key] for key in ("precision", "specificity", "support")] == [0.5, 0.5, 1]
    assert row["observations"]["Edema"]["sensitivity"] is None
    assert row["intervals"]["f1"] == [0.5, 0.5]
    assert type(row["distinct_reports"]) is int


def test_details_and_sides_tell_apart_what_f1_cannot():
    left, right, bare = "small left effusion .", "small right effusion .", "effusion ."
    row = scorer(left, left, left, left)(reports(left, left, right, bare)).row
    assert (row["f1"], row["detail_f1"]) == (1, pytest.approx(2 * (3 + 3 + 2 + 1) / (10 + 12)))
    assert [row[key] for key in ("true_side", "opposite_side", "no_side", "names_side")] == [0.5, 0.25, 0.25, 0.75]
    assert row["intervals"]["detail_f1"][0] < row["detail_f1"] < row["intervals"]["detail_f1"][1]


def test_copies_of_a_patients_study_do_not_narrow_the_interval():
    made = reports(HEART, NORMAL) * 20

    def width(copies, patients=()):
        low, high = scorer(*[HEART] * 40 * copies, patients=patients)(made * copies).row["intervals"]["f1"]
        return high - low

    assert width(4, [f"{'0' * copy}{patient}" for copy in range(4) for patient in range(1, 41)]) == width(1)
    assert width(4, ["anonymous"] * 160) == width(4) < 0.6 * width(1)


def test_a_resample_of_unequal_patients_is_a_mean_over_its_studies():
    score = scorer(*[HEART] * 5, patients=["a", "a", "a", "b", ""])
    assert set(score(reports(HEART) * 5).resampled["f1"]) == {1}
