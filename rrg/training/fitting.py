"""What is fitted outright on validation: how sure the findings head is, its thresholds, and what is unfamiliar."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from scipy.ndimage import gaussian_filter1d
from scipy.special import expit
from torch import Tensor

from mpo import MPO, NEVER, Centred
from rrg.core.observations import NO_FINDING, SENSITIVE, SUPPORT_DEVICES
from rrg.core.phrasebook import FINDINGS, URGENT
from rrg.data.loader import Loader
from rrg.metrics.clinical import example_scores
from rrg.metrics.objectives import CLINICAL, DETAIL
from rrg.training.batches import Labelled

THRESHOLDS = np.arange(-30, 1) / 10  # the log-odds that are tried: probabilities of 0.05 to 0.5
DETAIL_SLOPES = torch.arange(0, 3, 0.05)  # those that are tried
EVIDENCE = 4.0  # nats by which the head must beat chance on validation, before it gives any side, any zone or any size
FEWEST_CASES = 3  # in validation, before one finding gets that kind of detail
UNLIKELY = 1 / 3  # no finding is denied above this probability
LEAST_DOUBT = 0.04  # where a miss matters most, one of the 13 is denied only below this, or half its usual probability
DENIED_URGENT = 0.1  # the share of an urgent finding's cases that denials may be expected to hide, at any preference
PRIOR_STUDIES = 1000  # in calibration, the training reports' frequencies weigh as much as this many studies at most
FAMILIAR_IMAGES = 1000


@torch.no_grad()
def gather(model: MPO, images: Loader, read: Callable[..., Tensor], most: int = 0) -> tuple[list[int], Tensor]:
    """The indices of up to `most` readable studies, spread evenly, and what `read` makes of features and reasons."""
    every = -(-len(images.studies) // most) if most else 1
    indices, found = [], []
    for some, inputs in images.in_order(16, 0, every):
        indices += some
        reasons = model.indication_ids([images.studies[index].indication for index in some])
        found.append(read(model.features(torch.from_numpy(inputs).to(model.device)), reasons).cpu())
    return indices, torch.cat(found)


def centre(model: MPO, images: Loader) -> None:
    """Each part that has no origin yet takes the training images' mean patch."""
    if parts := [part for part in model.modules() if isinstance(part, Centred) and not part.centre.any()]:
        _, means = gather(model, images, lambda features, _: parts[0](features).mean(1), most=256)
        for part in parts:
            part.centre += means.mean(0).to(model.device)


def calibrate(model: MPO, val: Labelled, training: np.ndarray, override: float) -> None:
    """Make the head's scores probabilities on validation, and fit each objective's thresholds on those.

    `training` is the training reports' labels. `override` is --threshold, or 0.
    """
    head, objectives = model.findings, model.config.objectives

    def read(features: Tensor, reasons: Tensor) -> Tensor:
        scores = head(features, reasons)
        return torch.cat([scores.verdicts.mean(2, keepdim=True), scores.details.flatten(2)], dim=2)

    indices, found = gather(model, val.images, read)
    true, usual = (torch.from_numpy(labels[:, : found.shape[1]]) for labels in (val.labels[indices], training))
    # The further findings are fitted apart, as a head may see the 13 and none of those.
    groups = zip(*(x[..., 0].tensor_split([NO_FINDING], dim=1) for x in (found, true, usual)), strict=True)
    slope, offset = map(torch.cat, zip(*(_platt(*group) for group in groups), strict=True))
    log_odds, chances = slope * found[..., 0] + offset, usual[..., 0].mean(0)

    thresholds = torch.zeros(len(slope), len(objectives))
    doubts = torch.full_like(thresholds, UNLIKELY).logit()
    for index, name in enumerate(objectives):
        if override and name in SENSITIVE:
            thresholds[:NO_FINDING, index] = torch.tensor(override).logit()
        elif name in (*CLINICAL, DETAIL):
            among = log_odds[:, :NO_FINDING].numpy(), true[:, :NO_FINDING, 0].numpy() > 0
            thresholds[:NO_FINDING, index] = best_thresholds(name, *among)
        if name in SENSITIVE:
            doubts[:NO_FINDING, index] = (chances[:NO_FINDING] / 2).clamp(LEAST_DOUBT, UNLIKELY).logit()

    urgent, model.origin["urgent"] = torch.full_like(slope, NEVER), {}
    for name, index in ((name, FINDINGS.index(name)) for name in URGENT):
        ranked = log_odds[:, index].sort().values
        hidden = ranked.sigmoid().cumsum(0) / ranked.sigmoid().sum()
        doubts[index] = ranked[(hidden < DENIED_URGENT).sum()].minimum(torch.tensor(LEAST_DOUBT).logit())
        urgent[index] = (2 * chances[index]).clamp(LEAST_DOUBT, 0.5).logit()
        flagged, cases = log_odds[:, index] >= urgent[index], true[:, index, 0] > 0
        counts: dict[str, Any] = {
            "studies": len(cases),
            "flagged": flagged.sum(),
            "cases": cases.sum(),
            "found": flagged[cases].sum(),
        }
        model.origin["urgent"][name] = {what: int(count) for what, count in counts.items()}

    details = _detail_calibration(found[..., 1:].unflatten(2, (-1, 3)), true[..., 1:].long(), usual[..., 1:].long())
    head.settle(slope=slope, offset=offset, thresholds=thresholds, doubts=doubts, urgent=urgent, **details)


def _detail_calibration(scores: Tensor, codes: Tensor, training: Tensor) -> dict[str, Tensor]:
    """The slopes and offsets under which the details' scores [N, K, kinds, 3] best predict the `codes` [N, K, kinds].

    A finding has few cases, so its slope leans on the others'. A slope of 0 leaves the `training` reports'
    frequencies, with the commonest value brought down to the next, so that none is given out of habit.
    """

    def symmetric(values: Tensor) -> Tensor:
        values[:, :1, :2] = values[:, :1, :2].mean(2, keepdim=True)
        return values

    codes, training = codes[..., : scores.shape[2]], training[..., : scores.shape[2]]
    usual = symmetric(F.one_hot(training, 4)[..., 1:].sum(0) + 2.0).log()
    is_known, is_true = (codes > 0)[..., None], F.one_hot(codes, 4)[..., 1:]
    centre = symmetric((scores * is_known).sum(0) / is_known.sum(0).clamp(min=1))
    fits = torch.stack([((s * (scores - centre) + usual).log_softmax(3) * is_true).sum((0, 3)) for s in DETAIL_SLOPES])
    gain, common = (fits.sum(1) - fits[0].sum(0) - DETAIL_SLOPES[:, None] ** 2).max(0)
    slope = DETAIL_SLOPES[(fits - 4 * (DETAIL_SLOPES[:, None, None] - DETAIL_SLOPES[common]) ** 2).argmax(0)]
    slope = (slope * (gain > EVIDENCE))[..., None] * (is_known.sum(0) >= FEWEST_CASES)
    return {"detail_slope": slope, "detail_offset": usual.minimum(usual.median(2, True).values) - slope * centre}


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
def fit_familiarity(model: MPO, training: Sequence[Loader], val: Loader) -> None:
    def summaries(images: Loader, most: int) -> Tensor:
        return gather(model, images, lambda features, _: model.familiarity.summary(features), most)[1].to(model.device)

    seen = torch.cat([summaries(images, FAMILIAR_IMAGES // len(training)) for images in training])
    model.familiarity.fit(seen, summaries(val, FAMILIAR_IMAGES))
