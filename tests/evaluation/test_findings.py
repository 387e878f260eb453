import json

import numpy as np
import pytest
from hypothesis import assume, given
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays
from rows import reports, scorer_of
from scipy.stats import mannwhitneyu

from rrg.evaluation.drafts import Drafts
from rrg.evaluation.findings import auc, calibration, head_scores, seeing
from rrg.evaluation.scoring import Scorer

NORMAL, HEART, EDEMA = reports("the lungs are clear .", "cardiomegaly .", "edema .")


@given(arrays(int, (3, 12), elements=st.integers(0, 3), fill=st.nothing()))
def test_the_auc_of_a_resample_is_that_of_its_studies_with_ties(columns):
    predicted, true, times = columns[0], columns[1] > 1, columns[2]
    positive, negative = (predicted[side].repeat(times[side]) for side in (true, ~true))
    assume(len(positive) and len(negative))
    expected = mannwhitneyu(positive, negative, method="asymptotic").statistic / len(positive) / len(negative)
    assert auc(predicted, true, times[None].astype("u1")).item() == pytest.approx(expected)


def test_the_interval_of_an_auc_has_the_width_that_theory_gives():
    probabilities = np.random.default_rng(0).random((400, 13))
    found = head_scores(probabilities, scorer_of(*[HEART, NORMAL] * 200))
    low, high = found["observations"]["Cardiomegaly"]["interval"]
    assert high - low == pytest.approx(2 * 1.96 * (401 / 12 / 200**2) ** 0.5, rel=0.1)


def test_calibration_shows_an_overconfident_head_and_never_splits_a_tie():
    rng = np.random.default_rng(0)
    predicted = rng.random(20_000)
    bins = calibration(predicted, rng.random(20_000) < predicted / 2)
    assert [one["studies"] for one in bins] == [4000] * 5
    assert [one["observed"] for one in bins] == pytest.approx([one["predicted"] / 2 for one in bins], abs=0.02)
    assert calibration(np.full(8, 0.5), np.arange(8) < 2) == [{"predicted": 0.5, "observed": 0.25, "studies": 8}]


def test_a_worked_example():
    def draft(report, heart, edema, unfamiliarity=0.9):
        probabilities = np.zeros(13)
        probabilities[[1, 4]] = heart, edema
        prompts = np.array([probabilities > 1, probabilities > 0.5])
        return [NORMAL, report], probabilities, unfamiliarity, {"Cardiomegaly": heart > 0.35}, prompts

    drafts = [draft(HEART, 0.9, 0.6), draft(NORMAL, 0.3, 0.1), draft(EDEMA, 0.4, 0.2), draft(HEART, 0.1, 0.3, 1.1)]
    blank = scorer_of(HEART, HEART, EDEMA, NORMAL)
    rows = [row._make([*row[:2], *rest]) for row, rest in zip(blank.rows, drafts, strict=True)]
    found = json.loads(
        json.dumps(seeing(Drafts([{"f1": 0}, {"f1": 1}], rows), Scorer(rows, blank.method)), allow_nan=False)
    )
    findings = found["findings"]
    areas = [findings["observations"][name]["auc"] for name in ("Cardiomegaly", "Edema", "Fracture")]
    assert areas == [3 / 4, 1 / 3, None]
    assert findings["observations"]["Edema"]["interval"] is None
    low, high = findings["mean_auc_interval"]
    assert low < findings["mean_auc"] == pytest.approx((3 / 4 + 1 / 3) / 2) and high == 1
    shares = [(row["prompted_stated"], row["stated_unprompted"]) for row in findings["prompts"]]
    assert shares == [(None, None), (1 / 2, 2 / 3)]
    assert found["unfamiliar"] == 1 / 4
    mark = found["urgent"]["Cardiomegaly"]
    assert [mark[key] for key in ("flagged", "found", "sensitivity", "share_flagged")] == [2, 1, 1 / 2, 2 / 4]


def test_what_a_model_lacks_or_the_studies_cannot_show_is_none():
    scorer = scorer_of(NORMAL, NORMAL)
    assert seeing(Drafts([], scorer.rows), scorer) == {"findings": None, "unfamiliar": None, "urgent": None}
    findings = seeing(Drafts([], [row._replace(probabilities=[0.1] * 13) for row in scorer.rows]), scorer)["findings"]
    assert findings["mean_auc"] is findings["prompts"] is None
