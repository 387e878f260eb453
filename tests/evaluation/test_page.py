import html
import re

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from rrg.evaluation.page import marked, sample_indices

PIECES = ["<b>", "&amp;", '"', "no ", "effusion ", "heart ", "and mediastinum ", "are enlarged", ". ", "possible "]


def test_stated_findings_are_marked_and_denied_ones_are_not():
    page = marked("Mild cardiomegaly. No pneumothorax. Possible pneumonia.")
    assert re.findall(r">(\w+)</mark>", page) == ["cardiomegaly", "pneumonia"]


@given(st.lists(st.sampled_from(PIECES)).map("".join))
def test_marking_keeps_the_text_and_adds_no_other_markup(text):
    bare = re.sub(r'<mark title="[\w ]+">|</mark>', "", marked(text))
    assert "<" not in bare
    assert html.unescape(bare) == text


@pytest.mark.parametrize(("abnormal", "normal", "shown"), [(50, 50, (8, 4)), (2, 50, (2, 10)), (50, 0, (12, 0))])
def test_samples_favour_abnormal_studies(abnormal, normal, shown):
    true = np.zeros((abnormal + normal, 14), bool)
    true[:abnormal, 0] = True
    indices = set(sample_indices(true))
    assert (sum(index < abnormal for index in indices), sum(index >= abnormal for index in indices)) == shown
