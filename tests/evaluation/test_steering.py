import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays

from rrg.evaluation.steering import hypervolume, steering, weights_on


@given(arrays(int, st.tuples(st.integers(1, 8), st.integers(1, 5)), elements=st.integers(-1, 4)))
def test_hypervolume_counts_the_covered_unit_cells(points):
    cells = np.indices([4] * points.shape[1]).reshape(points.shape[1], -1).T
    assert hypervolume(points.astype(float)) == (cells[:, None] < points).all(2).any(1).sum()


def grid(second, *rows):
    return [
        {"preference": {"bleu1": 1 - weight, second: weight}, "bleu1": bleu1, second: score, "abnormal_f1": abnormal}
        for weight, bleu1, score, abnormal in rows
    ]


def test_a_trade_off_has_spans_correlations_and_both_volumes():
    found, _ = steering(grid("f1", (0, 0.5, 0.4, 0.1), (0.5, 0.4, 0.3, 0.2), (1, 0.3, 0.2, 0.4)))
    assert found["hypervolume"] == pytest.approx(0.5 * 0.4)
    assert found["hypervolume_bleu1_abnormal_f1"] == pytest.approx(0.5 * 0.1 + 0.4 * 0.1 + 0.3 * 0.2)
    assert found["objectives"] == {
        "bleu1": {"span": pytest.approx(0.2), "spearman": 1},
        "f1": {"span": pytest.approx(0.2), "spearman": -1},
        "abnormal_f1": {"span": pytest.approx(0.3), "spearman": 1},
    }


def test_a_falling_radcliq_is_a_gain():
    found, _ = steering(grid("radcliq", (0, 0.5, 1.450143, 0), (1, 0.25, 0.450143, 0)))
    assert found["objectives"]["radcliq"]["spearman"] == 1
    assert found["hypervolume"] == pytest.approx(0.5 + 0.25, abs=1e-6)
    assert "hypervolume_bleu1_abnormal_f1" not in found


def test_abnormal_f1_has_no_weight_among_text_objectives():
    found, _ = steering(grid("rouge_l", (0, 0.5, 0.3, 0.1), (1, 0.4, 0.4, 0.2)))
    assert found["objectives"]["abnormal_f1"]["spearman"] is None


def test_abnormal_f1_as_an_objective_goes_by_its_own_weight_alone():
    rows = [{"preference": {"abnormal_f1": weight, "precision": 1 - weight}} for weight in (0, 0.5, 1)]
    rows = [row | row["preference"] for row in rows]
    assert steering(rows)[0]["objectives"] == dict.fromkeys(["abnormal_f1", "precision"], {"span": 1, "spearman": 1})


@pytest.mark.parametrize(
    ("name", "scores", "backwards"),
    [
        ("f1", [1, 2, 3, 4, 5, 6], False),
        ("f1", [3, 3, 3, 3, 3, 3], False),
        ("f1", [3.0001, 3, 3, 3, 3, 3], False),
        ("f1", [6, 5, 4, 3, 2, 1], True),
        ("f1", [1, 6, 5, 4, 3, 2], True),
        ("f1", [2, 3, 4, 5, 6, 1], True),
        ("radcliq", [6, 5, 4, 3, 2, 1], False),
        ("radcliq", [1, 2, 3, 4, 5, 6], True),
    ],
)
def test_a_knob_runs_backwards_in_rank_or_between_its_ends(name, scores, backwards):
    rows = grid(name, *((index / 5, 0.5, score, 0) for index, score in enumerate(scores)))
    assert [name in warning for warning in steering(rows)[1]] == ([True] if backwards else [])


@pytest.mark.parametrize("label", ["bleu1=0.25,own.x:f1=0.75", '{"bleu1": 0.25, "own.x:f1": 0.75}'])
def test_a_files_label_gives_its_weights(label):
    rows = [{"preference": label}, {"preference": "greedy"}]
    assert [weights_on(name, rows).tolist() for name in ("bleu1", "own.x:f1", "f1")] == [[0.25, 0], [0.75, 0], [0, 0]]
