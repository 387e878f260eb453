import random
from collections import Counter

import numpy as np
import pytest

from rrg.core.errors import UserError
from rrg.data import synthetic
from rrg.data.synthetic import FAINT, FINDINGS, HAZE, Finding, choose_findings, describe, draw, generate
from rrg.reading.text import tokenize


def content(folder):
    return {path.relative_to(folder): path.read_bytes() for path in folder.rglob("*.*")}


def test_the_seed_fixes_every_byte(tmp_path):
    for name, seed in (("a", 0), ("b", 0), ("c", 1)):
        generate(tmp_path / name, studies=10, size=32, seed=seed)
    assert len(content(tmp_path / "a")) == 21
    assert content(tmp_path / "a") == content(tmp_path / "b") != content(tmp_path / "c")


def test_reports_fit_the_demos_length():
    rng = random.Random(0)
    lengths = [len(tokenize(describe(choose_findings(rng), rng))) for _ in range(2000)]
    assert min(lengths) >= 10 and max(lengths) < 48


@pytest.mark.parametrize("name", FINDINGS)
@pytest.mark.parametrize("lateral", [False, True])
def test_even_the_faintest_finding_shows_on_its_side(name, lateral):
    normal, abnormal = (
        np.asarray(draw(findings, 64, random.Random(0), lateral), dtype=float)
        for findings in ([], [Finding(name, "left", 0.0)])
    )
    _, columns = np.nonzero(np.abs(abnormal - normal) > 40)
    assert len(columns) > 30
    if not lateral:
        assert columns.mean() > 32  # the patient's left


def test_a_haze_looks_the_same_whatever_it_hides_and_no_finding_is_likely():
    hidden = [["haze"], list(HAZE), *([name] for name in HAZE)]
    pictures = (draw([Finding(name, "left", FAINT) for name in names], 64, random.Random(0)) for names in hidden)
    assert len({picture.tobytes() for picture in pictures}) == 1
    rng = random.Random(0)
    hazy = [findings for _ in range(4000) if (findings := choose_findings(rng)) and findings[0].strength == FAINT]
    counts = Counter(one.name for findings in hazy for one in findings)
    assert all(0.3 < counts[name] / len(hazy) < 0.5 for name in HAZE)
    assert ["left" in describe([Finding(name, "left", FAINT)], rng) for name in ("effusion", "haze")] == [True, False]


def test_a_failure_leaves_nothing(tmp_path, monkeypatch):
    def full_disk(*_):
        raise OSError(28, "No space left on device")

    monkeypatch.setattr(synthetic, "write_json", full_disk)
    with pytest.raises(UserError, match="No space left"):
        generate(tmp_path / "set", studies=2)
    assert not list(tmp_path.iterdir())


def test_other_files_are_never_replaced(tmp_path):
    (tmp_path / "mine.txt").touch()
    with pytest.raises(UserError, match="not empty"):
        generate(tmp_path)
