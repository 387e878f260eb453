"""A checkpoint under PyTorch, with the description and the runner that its export would have."""

from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

import mpo
from mpo import MPO, NEVER
from rrg.core.errors import UserError
from rrg.core.files import sha256
from rrg.core.observations import NO_FINDING, OBSERVATIONS, POSSIBLE
from rrg.runtime.exported import Description
from rrg.runtime.runner import MAX_ROWS, Reading, Runner
from rrg.training.processes import torch_device


def describe(model: MPO, path: Path, beam: int) -> Description:
    config, origin, digest = model.config, model.origin, sha256(path)
    training = origin.get("settings", {"stage": None}) | {"cleaning": config.cleaning, "views": config.views}
    description = Description(
        id=f"mpo-checkpoint-{digest[:8]}",
        precision="fp32",
        objectives=config.objectives,
        views=config.views,
        preprocessing=config.preprocessing,
        max_length=model.longest,
        beam=beam,
        synthetic=origin.get("layout") == "synthetic",
        training=training | {"max_length": config.max_length, "checkpoint_sha256": digest},
        vocabulary=config.vocabulary,
        unfamiliarity_limit=1.0 if model.familiarity else None,
        far=model.familiarity.FAR if model.familiarity else Description.far,
        indication=config.indication,
        sentences=len(config.phrasebook),
    )
    if not model.findings:
        return description
    fitted = {name: values[:NO_FINDING] for name, values in model.findings.named_buffers()}
    urgent = zip(OBSERVATIONS, fitted.get("urgent", ()), strict=False)
    return replace(
        description,
        observations=OBSERVATIONS[:NO_FINDING],
        **{name: fitted[name].t().tolist() for name in ("thresholds", "doubts", "ceiling") if name in fitted},
        maps="position" in model.findings.state_dict(),
        urgent={name: log_odds.sigmoid().item() for name, log_odds in urgent if log_odds < NEVER},
    )


class TorchRunner(Runner):
    """It takes its features from `like`, if their backbones agree."""

    def __init__(self, path: Path, device: str, like: "TorchRunner | None" = None) -> None:
        self.path, self.model = path, MPO.load(path).to(torch_device(device))
        self.device = self.model.device.type
        self.rows = MAX_ROWS * (4 if self.device == "cuda" else 1)
        self._seer = like if like and _same(like.model.extractor, self.model.extractor) else self
        self._seen: tuple[np.ndarray, Tensor] | None = None

    def description(self, beam: int) -> Description:
        return describe(self.model, self.path, beam)

    @torch.inference_mode()
    def read(self, pixels: np.ndarray, *arguments: Any, **more: Any) -> list[Reading]:
        """The last batch's features are kept, as an evaluation's controls need them again."""
        seen = self._seer._seen
        if seen is None or seen[0] is not pixels:
            seen = self._seer._seen = pixels, self.model.features(torch.from_numpy(pixels).to(self.model.device))
        readings = super().read(seen[1], *arguments, **more)
        numbers = (x for one in readings for x in (*(found.score for found in one.hypotheses), *(one.findings or ())))
        if not np.isfinite(list(numbers)).all():  # finite weights can still overflow
            raise UserError(f"{self.path} computes NaN or infinity, so its training diverged; train it again")
        return readings

    def begin(self, inputs: Any, weights: np.ndarray, indications: np.ndarray | None) -> tuple[Any, dict[str, Any]]:
        model, preference = self.model, inputs.new_tensor(weights).expand(len(inputs), -1, -1)
        ids = None if indications is None else torch.from_numpy(indications).to(model.device)
        seen = model.see(inputs, preference, ids)
        if (brief := seen.pop("brief", None)) is not None:
            prompts = seen["calls"] >= POSSIBLE if model.phrasebook else brief[:, :NO_FINDING] > 0.5
            seen["prompts"] = prompts.view(*preference.shape[:2], -1)
        return mpo.Stepper(model, inputs, weights.tolist(), ids), {name: x.cpu().numpy() for name, x in seen.items()}


def _same(first: torch.nn.Module, second: torch.nn.Module) -> bool:
    ours, theirs = first.state_dict(), second.state_dict()
    return ours.keys() == theirs.keys() and all(torch.equal(ours[name], theirs[name]) for name in ours)
