"""What is fitted outright on validation: how sure the findings head is, its thresholds, and what is unfamiliar."""

from collections.abc import Callable, Sequence

import numpy as np
import torch
import torch.nn.functional as F
from scipy.ndimage import gaussian_filter1d
from scipy.special import expit
from torch import Tensor

from mpo import MPO, unfitted_thresholds
from rrg.core.observations import SENSITIVE, SUPPORT_DEVICES
from rrg.data.loader import Loader
from rrg.metrics.clinical import example_scores
from rrg.metrics.objectives import CLINICAL, DETAIL
from rrg.training.batches import Labelled

THRESHOLDS = np.arange(-3, 2.01, 0.1)  # the log-odds that are tried: probabilities of 0.05 to 0.88
PLACE_SLOPES = torch.arange(0, 3, 0.05)  # those that are tried
LEAST_DOUBT = 0.04  # a finding that is less likely than this may always be denied
PRIOR_STUDIES = 1000  # in calibration, the training reports' frequencies weigh as much as this many studies at most
FAMILIAR_IMAGES = 4000
FALSE_ALARMS = 0.01


@torch.no_grad()
def gather(model: MPO, images: Loader, read: Callable[[Tensor], Tensor], most: int = 0) -> tuple[list[int], Tensor]:
    """The indices of up to `most` readable studies, spread evenly, and what `read` makes of their features."""
    every = -(-len(images.studies) // most) if most else 1
    indices, found = [], []
    for some, inputs in images.in_order(16, 0, every):
        indices += some
        found.append(read(model.features(torch.from_numpy(inputs).to(model.device))).cpu())
    return indices, torch.cat(found)


def centre_head(model: MPO, images: Loader) -> None:
    """A head that has yet to learn takes the training images' mean patch as its origin."""
    findings = model.findings
    if not findings.local.weight.any():
        _, offsets = gather(model, images, lambda features: findings.normalised(features).mean(1), most=256)
        findings.centre += offsets.mean(0).to(model.device)


def calibrate(model: MPO, val: Labelled, training: np.ndarray, override: float) -> None:
    """Make the head's scores probabilities on validation, and fit each objective's thresholds on those.

    `training` is the training reports' labels. `override` is --threshold, or 0.
    """
    findings, config = model.findings, model.config

    def read(features: Tensor) -> Tensor:
        placed = [findings.place_scores(features).flatten(2)] if config.maps else []
        return torch.cat([findings.scores(features)[..., None], *placed], dim=2)

    indices, found = gather(model, val.images, read)
    scores, true, usual = found[..., 0], torch.from_numpy(val.labels[indices]), torch.from_numpy(training[..., 0])
    slope, offset = _platt(scores, true[..., 0], usual)
    thresholds = unfitted_thresholds(config.objectives, override or 0.5)
    for index, name in enumerate(config.objectives):
        if name in (*CLINICAL, DETAIL) and not (override and name in SENSITIVE):
            thresholds[:, index] = best_thresholds(name, (slope * scores + offset).numpy(), true[..., 0].numpy() > 0)
    findings.slope.copy_(slope)
    findings.offset.copy_(offset)
    findings.thresholds.copy_(thresholds)
    if config.maps:
        # An objective that minds a miss also withholds a denial, unless the image halves the finding's usual chance.
        doubts = (usual.mean(0)[:, None] / 2).clamp(min=LEAST_DOUBT).logit()
        findings.doubts.copy_(doubts.where(torch.tensor([name in SENSITIVE for name in config.objectives]), thresholds))
        codes = (labels[..., 1:].long() for labels in (true, torch.from_numpy(training)))
        slope, offset = _place_calibration(found[..., 1:].unflatten(2, (2, 3)), *codes)
        findings.place_slope.copy_(slope)
        findings.place_offset.copy_(offset)


def _place_calibration(scores: Tensor, codes: Tensor, training: Tensor) -> tuple[Tensor, Tensor]:
    """The slopes and offsets under which the places' scores [N, 13, 2, 3] best predict the true `codes` [N, 13, 2].

    A finding has few cases, so its slope leans on the others'. A slope of 0 leaves the `training` reports'
    frequencies, with the commonest place brought down to the next, so that none is named out of habit.
    """

    def symmetric(values: Tensor) -> Tensor:
        values[:, 0, :2] = values[:, 0, :2].mean(1, keepdim=True)
        return values

    usual = symmetric(F.one_hot(training, 4)[..., 1:].sum(0) + 2.0).log()
    usual = usual.minimum(usual.median(2, keepdim=True).values)
    is_known, is_true = (codes > 0)[..., None], F.one_hot(codes, 4)[..., 1:]
    centre = symmetric((scores * is_known).sum(0) / is_known.sum(0).clamp(min=1))
    fits = torch.stack([((s * (scores - centre) + usual).log_softmax(3) * is_true).sum((0, 3)) for s in PLACE_SLOPES])
    common = PLACE_SLOPES[(fits.sum(1) - PLACE_SLOPES[:, None] ** 2).argmax(0)]
    slope = PLACE_SLOPES[(fits - 4 * (PLACE_SLOPES[:, None, None] - common) ** 2).argmax(0)][..., None]
    return slope, usual - slope * centre


@torch.enable_grad()
def _platt(scores: Tensor, true: Tensor, training: Tensor) -> tuple[Tensor, Tensor]:
    """Each observation's slope and offset.

    A rare finding has few validation cases, so its slope leans on the others', and its frequency on the training one.
    """
    centre, rate = scores.mean(0), (training.sum(0) + 0.5) / (len(training) + 1)
    shared, own, level = (x.requires_grad_() for x in (torch.zeros(1), torch.zeros_like(rate), rate.logit()))
    optimizer = torch.optim.LBFGS([shared, own, level], max_iter=100, line_search_fn="strong_wolfe")

    def loss() -> Tensor:
        optimizer.zero_grad()
        logits = (shared + own).exp() * (scores - centre) + level
        frequency = logits.sigmoid().mean(0).logit(eps=1e-6)
        total = F.binary_cross_entropy_with_logits(logits, true, reduction="sum")
        total += min(len(training), PRIOR_STUDIES) * F.binary_cross_entropy_with_logits(
            frequency, rate, reduction="sum"
        )
        total += shared.square().sum() + 8 * own.square().sum()
        total.backward()
        return total

    optimizer.step(loss)
    slope = (shared + own).exp().detach()
    return slope, level.detach() - slope * centre


def best_thresholds(objective: str, logits: np.ndarray, true: np.ndarray) -> Tensor:
    """Each finding's log-odds [13] from which stating it scores best.

    Validation sets are small. So the scores are smoothed, a finding leaves the common threshold only for a gain, and a
    pooled F1 is counted half on the labels and half on the calibrated probabilities.
    """
    likely = (true + expit(logits)) / 2

    def with_no_finding(abnormal: np.ndarray) -> np.ndarray:
        return np.column_stack([abnormal, ~abnormal[:, :SUPPORT_DEVICES].any(1)])

    def total(thresholds: np.ndarray | float) -> float:
        stated = logits > thresholds
        if objective in ("abnormal_f1", DETAIL):
            return len(true) * 2 * likely[stated].sum() / (stated.sum() + likely.sum())
        return example_scores(with_no_finding(stated), with_no_finding(true))[objective].sum()

    def best(totals: list[float], cost: np.ndarray) -> float:
        return THRESHOLDS[np.argmax(gaussian_filter1d(np.array(totals, float), sigma=2.5, mode="nearest") - cost)]

    common = best([*map(total, THRESHOLDS)], 1e-4 * abs(THRESHOLDS))  # of equals, the nearest to even odds
    tried = [[total(np.where(own, one, common)) for one in THRESHOLDS] for own in np.eye(logits.shape[1], dtype=bool)]
    return torch.tensor([best(totals, 4 * (THRESHOLDS - common) ** 2) for totals in tried])


@torch.no_grad()
def fit_familiarity(model: MPO, training: Sequence[Loader], val: Loader) -> dict[str, float]:
    """One Gaussian over the training images, and a limit that few of them and of half the validation images pass.

    Returns the share of the other half that pass it.
    """
    familiarity = model.familiarity
    most = min(FAMILIAR_IMAGES, max(500, 3 * len(familiarity.centre))) // len(training)
    seen = torch.cat([gather(model, images, familiarity.summary, most)[1] for images in training]).double()
    unseen = gather(model, val, familiarity.summary, FAMILIAR_IMAGES)[1].double()
    centre = seen.mean(0)
    covariance = (seen - centre).T @ (seen - centre) / len(seen)
    shrinkage = len(centre) / len(seen) * covariance.diagonal().mean() / 10  # few images leave directions unexplored
    factor = torch.linalg.cholesky(covariance + (shrinkage + 1e-12) * torch.eye(len(centre)))
    whitening = torch.linalg.inv(factor).T
    on_training, on_validation = (((images - centre) @ whitening).norm(dim=1) for images in (seen, unseen))
    limit = max(distances.quantile(1 - FALSE_ALARMS) for distances in (on_training, on_validation[::2])) + 1e-6
    familiarity.centre.copy_(centre)
    familiarity.whitening.copy_(whitening / limit)
    alarms = on_validation[1::2] > limit
    return {"false_alarms": int(alarms.sum()) / max(1, len(alarms)), "validation_images": len(alarms)}
