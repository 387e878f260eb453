import numpy as np
import pytest

from rrg.metrics.details import detail_counts, detail_f1, side_scores


@pytest.mark.parametrize(
    ("made", "true", "expected"),
    [
        ("Large right effusion.", "There is a large effusion on the right.", (3, 3, 3)),
        ("Tiny left effusion.", "Large right effusion.", (1, 3, 3)),
        ("There is a lung nodule.", "A 6 cm mass in the right upper lobe.", (1, 1, 4)),
        ("Right effusion. Right effusion.", "Right effusion.", (2, 2, 2)),
        ("Right pneumothorax.", "Right effusion.", (0, 2, 2)),
        ("No right effusion. Possible left pneumonia.", "Right effusion.", (0, 0, 2)),
        ("Left effusion. Right effusion.", "Bilateral effusions.", (2, 2, 2)),
        ("Right upper lobe opacity.", "Right upper and lower lobe opacities.", (3, 3, 4)),
        # Hedging earns nothing.
        ("Bilateral effusions.", "Right effusion.", (1, 2, 2)),
        ("Small effusion. Large effusion.", "Large effusion.", (1, 3, 2)),
    ],
)
def test_detail_counts(made, true, expected):
    assert detail_counts(made, true) == expected


def test_f1_of_reports_and_of_their_corpus():
    counts = np.array([(1, 1, 3), (0, 0, 0), (2, 2, 2)])
    assert detail_f1(counts).tolist() == [0.5, 0, 1]
    assert detail_f1(counts.sum(axis=0)) == 0.75


def test_what_drafts_make_of_one_sided_findings():
    drafts = ["Left effusion.", "Right effusion.", "Bilateral effusions.", "Effusion.", "No left effusion."]
    shares = {"true_side": 0.2, "opposite_side": 0.2, "both_sides": 0.2, "no_side": 0.4, "names_side": 0.6}
    assert side_scores(drafts, ["Left effusion. Bibasilar atelectasis."] * 5) == {"one_sided": 5, **shares}
    assert [side_scores([draft], ["Left effusion."])["opposite_side"] for draft in drafts] == [0, 1, 0, 0, 0]
    assert side_scores(["Right effusion."], ["Bilateral effusions."])["one_sided"] == 0
    assert side_scores(["Left effusion."], ["Normal."]) == dict.fromkeys(shares) | {"one_sided": 0, "names_side": 1}


def test_a_hedged_finding_counts_in_both_texts_if_asked():
    hedged, plain = "Possible small left effusion. No edema.", "Left effusion."
    assert detail_counts(hedged, plain) == (0, 0, 2)
    assert detail_counts(hedged, plain, "positive") == (2, 3, 2)
    assert detail_counts(plain, hedged, "positive") == (2, 2, 3)
    assert side_scores([hedged], [hedged])["one_sided"] == 0
    assert side_scores([hedged], [hedged], "positive")["true_side"] == 1
    assert side_scores(["Right effusion."], [hedged], "positive")["opposite_side"] == 1
