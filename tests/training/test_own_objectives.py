"""RL alone teaches a preference its meaning: with no findings prompt, on objectives that a user brings."""

import numpy as np
import pytest
import torch
from tiny import succeed

import train
from mpo import MPO
from rrg.data import synthetic
from rrg.data.datasets import load_dataset
from rrg.data.loader import pixel_reader

pytestmark = pytest.mark.slow
SMALL = "--image-size 48 --width 48 --layers 1 --heads 2 --feed-forward 64 --max-length 40"
OBJECTIVES = """
def not_normal(hypotheses, references):
    return ["normal" not in text.split() for text in hypotheses]

def seen(hypotheses, references):
    return ["seen" in text.split() for text in hypotheses]

def not_seen(hypotheses, references):
    return ["seen" not in text.split() for text in hypotheses]
"""


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("steering")
    synthetic.generate(folder / "data", studies=230, size=48)
    (folder / "their_own.py").write_text(OBJECTIVES)
    common = f"--stage mle --dataset synthetic --data {folder}/data {SMALL} --steps 150 --lr 5e-3 --lr-decay 0.97"
    common += " --freeze-backbone"
    succeed(train, f"{common} --run {folder}/default")
    succeed(train, f"{common} --recipe paper --select loss --run {folder}/paper")
    return folder


def steered(folder, monkeypatch, recipe, objective, flags, against="bleu1"):
    """The test split's reports as the weight of the objective rises from 0 to 1."""
    monkeypatch.syspath_prepend(folder)
    run = f"--init {folder}/{recipe}/mle --run {folder}/{objective}"
    succeed(train, f"--stage rl --dataset synthetic {run} --objectives {against},their_own:{objective} {flags}")
    model, studies = (
        MPO.load(folder / objective / "rl/best.safetensors"),
        load_dataset("synthetic", folder / "data", views=1),
    )
    read = pixel_reader(studies.splits["test"], 1, model.config.preprocessing)
    pixels = torch.from_numpy(np.stack([read(index) for index in range(len(studies.splits["test"]))]))
    found = model.generate(pixels, [(1, 0), (0.5, 0.5), (0, 1)])
    return model, [[model.vocabulary.decode(one.ids) for one in column] for column in zip(*found, strict=True)]


def test_a_word_is_avoided_within_the_phrasebook(folder, monkeypatch):
    _, grid = steered(folder, monkeypatch, "default", "not_normal", "--steps 60 --lr 3e-4")
    fluent, middle, avoiding = (np.mean(["normal" in report for report in reports]) for reports in grid)
    assert fluent >= middle >= avoiding and fluent > 0.6 and avoiding < 0.1


def test_pvf_and_equation_14_alone_learn_to_steer(folder, monkeypatch):
    model, grid = steered(folder, monkeypatch, "paper", "not_seen", "--steps 60 --lr 3e-4", "their_own:seen")
    settings = model.origin["settings"]
    assert (model.config.fusion, model.findings, settings["kl"], settings["baseline"]) == ("pvf", None, 0, "greedy")
    fluent, middle, avoiding = (np.mean(["seen" in report for report in reports]) for reports in grid)
    assert fluent >= middle >= avoiding and fluent > 0.6 and avoiding < 0.1
