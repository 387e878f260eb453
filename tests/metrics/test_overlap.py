from types import SimpleNamespace

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from nltk.translate.bleu_score import corpus_bleu
from pycocoevalcap.bleu.bleu import Bleu
from rouge_score.rouge_scorer import RougeScorer

from rrg.metrics.overlap import bleu, bleu_counts, rouge_l

reports = st.lists(st.sampled_from(["no", "edema", "or", "."]), max_size=90)
long_reports = st.lists(st.sampled_from(["no", "edema"]), min_size=8, max_size=40)


def test_the_published_run_is_reproduced(shared_data):
    files = (shared_data / "scores" / f"hi_ia_{name}.csv" for name in ("predictions", "references"))
    pairs = list(zip(*([line.split() for line in file.read_text().splitlines()] for file in files), strict=True))
    scores = bleu(sum(bleu_counts(*pair) for pair in pairs))
    assert scores == pytest.approx([0.407917, 0.271721, 0.199861, 0.152463], abs=1e-6)
    assert np.mean([rouge_l(*pair) for pair in pairs]) == pytest.approx(0.380470, abs=1e-6)


@given(st.lists(st.tuples(long_reports, long_reports), min_size=1, max_size=4))
def test_corpus_bleu_agrees_with_nltk(pairs):
    pairs = [*pairs, (list("abcd"), list("abcd"))]  # the two differ where an order has no match at all
    weights = [(1 / order,) * order for order in range(1, 5)]
    expected = corpus_bleu([[reference] for _, reference in pairs], [hypothesis for hypothesis, _ in pairs], weights)
    assert bleu(sum(bleu_counts(*pair) for pair in pairs)) == pytest.approx(expected)


@given(reports, reports)
def test_one_reports_bleu_agrees_with_pycocoevalcap(hypothesis, reference):
    _, expected = Bleu().compute_score({0: [" ".join(reference)]}, {0: [" ".join(hypothesis)]}, verbose=0)
    assert bleu(bleu_counts(hypothesis, reference)) == pytest.approx(np.ravel(expected), rel=1e-9, abs=0)


@given(reports, reports)
def test_rouge_l_agrees_with_rouge_score(hypothesis, reference):
    scorer = RougeScorer(["rougeL"], tokenizer=SimpleNamespace(tokenize=str.split))
    precision, recall, _ = scorer.score(" ".join(reference), " ".join(hypothesis))["rougeL"]
    expected = 2.44 * precision * recall / (recall + 1.44 * precision) if recall else 0
    assert rouge_l(hypothesis, reference) == pytest.approx(expected)


def test_bleu_is_vectorised_and_takes_ids_and_lower_orders():
    counts = np.array([bleu_counts([1, 2, 3], [1, 2, 4, 5]), bleu_counts((), (7,))])
    assert bleu(np.stack([counts] * 3)).shape == (3, 2, 4)
    assert bleu(counts)[0, :2] == pytest.approx(bleu(bleu_counts([1, 2, 3], [1, 2, 4, 5], order=2)))
    assert bleu(counts)[1].tolist() == [0, 0, 0, 0]
