"""The findings head, its calibration, the thresholds and the familiarity, on features whose truth is known."""

import numpy as np
import pytest
import torch
from tiny import tiny_model

from rrg.core.observations import UNLIKELY
from rrg.core.phrasebook import FINDINGS
from rrg.data.loader import Loader
from rrg.data.studies import Study
from rrg.training.fitting import Labelled, best_thresholds, calibrate, fit_familiarity
from train import head_loss


def images(features):
    return Loader([Study(str(index), (), "") for index in range(len(features))], features.__getitem__)


def drawn(count, seed):
    """Observation k brightens channel k in one of four patches. The reports place the first six, and guess the rest."""
    rng = np.random.default_rng(seed)
    there, patch = rng.random((count, 13)) < 0.2, rng.integers(4, size=(count, 13))
    features = rng.normal(size=(count, 4, 64)).astype(np.float32)
    features[..., :13] += 3 * (there[:, None] & (patch[:, None] == np.arange(4)[:, None]))
    patch[:, 6:] = rng.integers(4, size=(count, 7))
    labels = np.stack([there, 1 + patch % 2, 1 + patch // 2 * 2, rng.integers(1, 4, patch.shape)], axis=2)
    labels = np.pad(labels * there[..., None], [(0, 0), (0, len(FINDINGS) - 13), (0, 0)])
    labels[:, -1, 0] = rng.random(count) < 0.3  # and a further finding that no image shows
    return Labelled(images(features), labels.astype(np.float32)), torch.from_numpy(features)


def small_model(**changes):
    return tiny_model(backbone_depth=1, patch_grid=2, **changes)


@pytest.fixture(scope="module")
def fitted():
    model, (train, features), (val, _) = small_model(), drawn(600, 0), drawn(300, 2)
    optimizer = torch.optim.Adam(model.findings.parameters(), 0.05)
    for _ in range(60):
        optimizer.zero_grad()
        head_loss(model, features, None, train.labels).backward()
        optimizer.step()
    calibrate(model, val, train.labels, 0)
    return model.findings.requires_grad_(False), *drawn(3000, 3)


def test_the_probabilities_are_calibrated(fitted):
    findings, test, features = fitted
    probabilities = findings.log_odds(findings(features)).sigmoid().numpy()
    for low, high in ((0, 0.1), (0.1, 0.3), (0.3, 1)):
        chosen = (low < probabilities) & (probabilities <= high)
        assert test.labels[..., 0][chosen].mean() == pytest.approx(probabilities[chosen].mean(), abs=0.05)


def test_details_are_given_where_they_can_be_seen_and_not_where_they_are_noise(fitted):
    findings, test, features = fitted
    given, true = findings.sure_details(findings(features)).numpy()[:, :13], test.labels[:, :13, 1:]
    there = test.labels[:, :13, 0] > 0
    seen, guessed = there & (np.arange(13) < 6), there & (np.arange(13) >= 6)
    assert ((given == true)[seen].mean(0)[:2] > 0.75).all() and (given[guessed] > 0).mean() < 0.1
    assert not given[..., 2].any() and (findings.log_odds(findings(features))[:, -1] > 0).float().mean() < 0.01


def test_each_objective_gets_its_own_threshold():
    rng = np.random.default_rng(0)
    logits = rng.normal(-2.5, 1.5, (4000, 13))
    true = rng.random(logits.shape) < 1 / (1 + np.exp(-logits))
    recall, pooled, precision = (best_thresholds(name, logits, true) for name in ("recall", "abnormal_f1", "precision"))
    assert recall.mean() < pooled.mean() < precision.mean()
    stated = logits > pooled.numpy()
    f1 = 2 * (stated & true).sum() / (stated.sum() + true.sum())
    assert 1 / (1 + np.exp(-pooled.mean().item())) == pytest.approx(
        f1 / 2, abs=0.03
    )  # the optimum, for true probabilities


def test_a_finding_whose_scores_run_high_gets_a_higher_threshold():
    rng = np.random.default_rng(0)
    logits = rng.normal(-2.5, 1.5, (4000, 13))
    true = rng.random(logits.shape) < 1 / (1 + np.exp(-logits))
    thresholds = best_thresholds("abnormal_f1", logits + 1.5 * (np.arange(13) == 4), true)
    assert thresholds[4] > thresholds.median() + 0.4


def test_the_threshold_flag_overrides_and_a_text_objective_keeps_even_odds():
    model, (val, _) = small_model(objectives=("bleu1", "abnormal_f1", "recall")), drawn(50, 0)
    calibrate(model, val, val.labels, 0.3)
    assert model.findings.thresholds[0].sigmoid().tolist() == pytest.approx([0.5, 0.3, 0.3])


def test_images_like_the_training_ones_are_familiar_and_those_off_their_plane_are_not():
    rng, model = np.random.default_rng(0), small_model()
    plane = rng.normal(size=(8, 64))

    def usual(count):
        return (rng.normal(size=(count, 4, 8)) @ plane + 0.1 * rng.normal(size=(count, 4, 64))).astype(np.float32)

    fit_familiarity(model, [images(usual(500))], images(usual(300)))
    others = torch.from_numpy(usual(1000))
    assert (model.familiarity(others) > 1).float().mean() < 0.03
    assert (model.familiarity(others + 1.5 * torch.randn(1000, 1, 64)) > 1).float().mean() > 0.95


def test_no_preference_denies_many_pneumothoraces_though_the_fluent_one_denies_other_findings(fitted):
    findings, test, features = fitted
    calls = findings.calls(findings.log_odds(findings(features)), torch.eye(2).expand(len(features), 2, 2))
    denied = [(calls[test.labels[:, index, 0] > 0, :, index] == UNLIKELY).float().mean(0) for index in (8, 9)]
    assert denied[0].max() < 0.15 < denied[1][0] and denied[1][1] < denied[1][0]


def test_the_same_parts_in_other_places_are_unfamiliar():
    rng, model = np.random.default_rng(0), small_model()
    seen, unseen = (rng.normal(size=(4, 64)) + rng.normal(size=(2, 300, 4, 64))).astype(np.float32)
    fit_familiarity(model, [images(seen)], images(unseen))
    assert model.familiarity(torch.from_numpy(unseen).flip(1)).min() > 1
