import numpy as np
import pytest

from rrg.evaluation.page import sample_indices


@pytest.mark.parametrize(("abnormal", "normal", "shown"), [(50, 50, (8, 4)), (2, 50, (2, 10)), (50, 0, (12, 0))])
def test_samples_favour_abnormal_studies(abnormal, normal, shown):
    true = np.zeros((abnormal + normal, 14), bool)
    true[:abnormal, 0] = True
    indices = set(sample_indices(true))
    assert (sum(index < abnormal for index in indices), sum(index >= abnormal for index in indices)) == shown
