import numpy as np
import pytest
from rows import scorer_of, table

from rrg.evaluation.groups import fitting, means_reader

GRID = [{"bleu1": 1 - step / 10, "detail_f1": step / 10} for step in range(11)]


def fitted(own, studies=400):
    """A reader who names an effusion from `own` on a noisy scale, and drafts that do from 0.8 down to 0.3."""
    rng = np.random.default_rng(0)
    seen = rng.random(studies)

    def named(scale, least):
        return ["pleural effusion ." if one > least else "the lungs are clear ." for one in scale]

    scorer = scorer_of(*named(seen + rng.normal(0, 0.05, studies), own))
    return fitting(table(scorer, GRID, [named(seen, 0.8 - 0.5 * one["detail_f1"]) for one in GRID]), scorer)


@pytest.mark.parametrize(("own", "weight"), [(0.75, 0.1), (0.55, 0.5), (0.35, 0.9)])
def test_a_reader_gets_the_preference_that_calls_as_readily(own, weight):
    found = fitted(own)
    assert found["preference"]["detail_f1"] == weight and found["signed"] == pytest.approx(100 * (1 - own), abs=6)
    assert found["drafted"] - found["false_calls"] == pytest.approx(found["signed"] - found["misses"])
    assert f"miss {found['misses']:.0f} of the reader's, and make {found['false_calls']:.0f} false" in found["verdict"]


@pytest.mark.parametrize(
    ("own", "studies", "verdict"),
    [(0.5, 49, "49 studies are too few"), (0.1, 400, "nearest is bleu1=0,"), (0.95, 400, "nearest is bleu1=1,")],
)
def test_too_few_studies_or_a_reader_beyond_the_grid_get_none(own, studies, verdict):
    found = fitted(own, studies)
    assert found["preference"] is None and verdict in found["verdict"]


def test_the_headers_that_mean_a_reader():
    assert all(map(means_reader, ["reader", "Radiologist ID", "Signed By", "reporting_physician", "ReadBy"]))
    assert not any(map(means_reader, ["", "scanner", "Referring Physician", "ordered by", "signed"]))
