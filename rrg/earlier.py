"""The models in checkpoints of formats 1 to 3, which write what they wrote. mpo.MPO.load comes here for such a file.

They have no phrasebook. Their head prompts the decoder, and the preference also scales and shifts each of its layers.
"""

import math
from collections import Counter
from dataclasses import dataclass, replace
from typing import Any, cast

import torch
import torch.nn.functional as F
from torch import Tensor, nn

import mpo
from rrg.core.observations import NO_FINDING, SENSITIVE
from rrg.core.vocabulary import SEPARATOR, UNKNOWN, indication_words

REHEARSED = """the mediastinum is widened heart enlarged there a lung opacity nodule pulmonary edema consolidation
    pneumonia atelectasis pneumothorax pleural effusion thickening fracture line or tube in place ."""


@dataclass(frozen=True)
class Config(mpo.Config):
    """The defaults are what format 1 left to constants in the code, or did in only one way."""

    modulation: bool = False
    findings: bool = False
    threshold: float = 0.2
    prompt_sharpness: float = 8.0
    prompt_gain: float = 4.0
    modulation_gain: float = 20.0
    fusion_gain: float | None = None
    prefix_tokens: bool = True
    head_grid: int | None = None
    familiarity: bool = False
    maps: bool = False
    sure_odds: tuple[float, float] = (1.5, 2.5)


def earlier_model(version: int, fields: dict[str, Any], origin: dict[str, Any]) -> "EarlierMPO":
    model = EarlierMPO(Config(**fields), origin)
    model.version = version
    return model


def as_begun(version: int, settings: dict[str, Any], dataset: Any) -> "EarlierMPO":
    """The model of an MLE stage that was stopped before its first checkpoint, built as its release built it."""
    from rrg.reading.text import tokenize
    from rrg.training.start import starting_model

    today = starting_model(settings | {"findings": False}, dataset, None)
    has_head, studies = settings["findings"], dataset.splits["train"]
    cleaning = today.config.cleaning.removesuffix("-2" if version == 1 else "")
    counts = Counter(word for one in studies for word in tokenize(one.report, cleaning, one.impression * (version > 1)))
    counts.update(word for one in studies if settings["indication"] for word in indication_words(one.indication))
    words = {word for word, count in counts.items() if count >= settings["min_count"] or word == SEPARATOR}
    words |= {UNKNOWN, *(REHEARSED.split() if has_head and settings.get("rehearsal") else ())}
    fields = vars(today.config) | {"vocabulary": tuple(sorted(words)), "cleaning": cleaning, "findings": has_head}
    fields |= {"modulation": settings["modulation"]}
    if version > 1:
        fields |= {"prompt_sharpness": 50.0, "fusion_gain": 20.0, "prefix_tokens": False, "head_grid": 3}
        fields |= {"familiarity": has_head, "maps": has_head and version > 2}
    return earlier_model(version, fields, today.origin)


def centred(preference: Tensor) -> Tensor:
    return preference - 1 / preference.shape[-1]


class Fusion(mpo.Fusion):
    gain: float | None

    def inputs(self, encoded: Tensor, preference: Tensor) -> tuple[Tensor, Tensor]:
        return encoded, self.gain * centred(preference) if self.gain else preference


class DecoderLayer(mpo.DecoderLayer):
    def forward(self, x: Tensor, keys: Tensor, values: Tensor, condition: Tensor, cache: mpo.Cache | None) -> Tensor:
        bias, scale, shift = condition.split(1, dim=2)
        return super().forward(x * scale + shift, keys, values, bias, cache)


class Head(nn.Module):
    """Its prompt has 8 rows of 13: state it; do not deny it; its side; and its zone. Without maps, the first alone."""

    slope: Tensor
    offset: Tensor
    thresholds: Tensor
    doubts: Tensor
    ceiling: Tensor
    place_slope: Tensor
    place_offset: Tensor
    centre: Tensor
    areas: Tensor

    def __init__(self, config: Config, channels: int, side: int) -> None:
        super().__init__()
        self.config, self.side, self.grid = config, side, min(config.head_grid or 0, side)
        self.head = nn.Linear((config.views * self.grid**2 or 1) * channels, NO_FINDING)
        self.embed = nn.Linear(NO_FINDING * (2 if config.maps else 1), config.layers * config.width)
        chances = [config.threshold if name in SENSITIVE else 0.5 for name in config.objectives]
        stored = {"slope": torch.ones(NO_FINDING), "offset": torch.zeros(NO_FINDING)}
        stored["thresholds"] = torch.tensor([chances] * NO_FINDING).logit()
        self.register_buffer("ceiling", torch.full((NO_FINDING,), mpo.NEVER), persistent=False)
        if config.maps:
            self.local = nn.Linear(channels, NO_FINDING)
            self.which, self.where = (nn.Parameter(torch.zeros(rows, config.width)) for rows in (NO_FINDING, 6))
            self.position = nn.Parameter(torch.zeros(NO_FINDING, side, side))
            self.usual_place = nn.Parameter(torch.zeros(NO_FINDING, 2, 3))
            stored |= {"centre": torch.zeros(channels), "doubts": stored["thresholds"].clone()}
            stored |= {"place_slope": torch.zeros(NO_FINDING, 2, 1), "place_offset": torch.zeros(NO_FINDING, 2, 3)}
            self.register_buffer("areas", mpo.chest_areas(side).T.log().clamp(min=mpo.BARRED), persistent=False)
        for name, tensor in stored.items():
            self.register_buffer(name, tensor)

    def settle(self, **fitted: Tensor) -> None:
        for name, buffer in self.named_buffers():
            buffer.copy_(fitted.get(name.replace("place_", "detail_"), buffer))

    def forward(self, features: Tensor, indication: Tensor | None = None) -> mpo.Scores:
        config, none = self.config, features.new_zeros(features.shape[0], NO_FINDING, 0, 3)
        if config.maps:
            features = F.layer_norm(features, features.shape[2:]) - self.centre
        if not self.grid:
            return mpo.Scores(self.head(F.layer_norm(features.mean(1), features.shape[2:]))[..., None], none, none)
        cells = mpo.pool(features.unflatten(1, (config.views, -1)), self.grid).flatten(1, 2)
        if not config.maps:
            return mpo.Scores(self.head(cells.flatten(1) / cells.shape[1])[..., None], none, none)
        maps = self.local(features).float().mT.unflatten(2, (config.views, -1))
        maps = maps + (self.position + self.position.flip(2)).flatten(1)[:, None]
        peaks = maps.flatten(2).logsumexp(2) - math.log(config.views * self.side**2)
        whole = self.head(cells.flatten(1) * 12 * self.head.in_features**-0.5).float()
        right, left, *zones = (maps[:, :, :1] + self.areas).logsumexp(3).unbind(2)
        places = torch.stack([right, left, right + left, *zones], dim=2).unflatten(2, (2, 3)) + self.usual_place
        return mpo.Scores(
            torch.stack([peaks, whole], dim=2), places, maps[:, :, 0].unflatten(2, (self.side, self.side))
        )

    def judge(self, features: Tensor, preference: Tensor) -> dict[str, Tensor]:
        def passes(margins: Tensor) -> Tensor:
            return (self.config.prompt_sharpness * margins).sigmoid()

        scores = self(features)
        logits = (self.slope * scores.verdicts.mean(2) + self.offset)[:, None]
        stated = passes(logits - torch.minimum((preference[:, :, None] * self.thresholds).sum(3), self.ceiling))
        if not self.config.maps:
            return {"findings": logits[:, 0].sigmoid(), "brief": stated.flatten(0, 1)}
        undenied = (1 - stated) * passes(logits - (preference[:, :, None] * self.doubts).sum(3))
        places = self.place_slope * scores.details + self.place_offset
        lead = places - torch.maximum(places[..., [1, 2, 0]], places[..., [2, 0, 1]])
        placed = passes(lead - lead.new_tensor(self.config.sure_odds).log()[:, None]).flatten(2).mT.flatten(1)
        prompt = torch.cat([stated, undenied, placed[:, None].expand(-1, preference.shape[1], -1)], dim=2)
        return {"findings": logits[:, 0].sigmoid(), "maps": scores.maps, "brief": prompt.flatten(0, 1)}


class Familiarity(nn.Module):
    FAR = 1.5

    centre: Tensor
    whitening: Tensor

    def __init__(self, config: Config, channels: int) -> None:
        super().__init__()
        self.views = config.views
        self.register_buffer("centre", torch.zeros(channels))
        self.register_buffer("whitening", torch.zeros(channels, channels))

    def summary(self, features: Tensor) -> Tensor:
        return features.unflatten(1, (self.views, -1))[:, 0].mean(1)

    def fit(self, seen: Tensor, unseen: Tensor) -> None:
        covariance = seen.double().T.cov()
        covariance += (covariance.trace() / len(seen) / 10 + 1e-12) * torch.eye(len(covariance), device=seen.device)
        self.centre.copy_(seen.mean(0))
        self.whitening.copy_(torch.linalg.cholesky(covariance).inverse().T)
        self.whitening /= mpo.Familiarity.past_most(
            ((torch.cat([seen, unseen]) - self.centre) @ self.whitening).norm(dim=1)
        )

    def forward(self, features: Tensor) -> Tensor:
        return ((self.summary(features) - self.centre) @ self.whitening).norm(dim=1)


class EarlierMPO(mpo.MPO):
    FORMAT = 3
    version = 3  # of the file that it came from
    config: Config

    def __init__(self, config: Config, origin: dict[str, Any]) -> None:
        super().__init__(config, origin)
        self.extractor.prefix_tokens = config.prefix_tokens
        self.encoder.centred = nn.Identity()
        self.decoder.layers = nn.ModuleList(DecoderLayer(config) for _ in range(config.layers))
        self.fusion = Fusion(config)
        self.fusion.gain = config.fusion_gain
        if config.modulation:
            self.modulation = nn.Linear(len(config.objectives), config.layers * 2 * config.width, bias=False)
        self.findings = Head(config, self.extractor.channels, self.extractor.side) if config.findings else None
        self.familiarity = Familiarity(config, self.extractor.channels) if config.familiarity else None

    def altered(self, with_head: bool, **changes: Any) -> "EarlierMPO":
        parts: Any = {name: with_head and getattr(self.config, name) for name in ("findings", "maps")}
        return EarlierMPO(replace(self.config, **parts, **changes), {})

    def restore(self, tensors: dict[str, Tensor]) -> None:
        """Format 1 lacks what validation fits, and in format 2 all findings share their thresholds."""
        if self.findings:
            tensors = (dict(self.findings.named_buffers("findings")) if self.version == 1 else {}) | tensors
            tensors.pop("findings.ceiling", None)
            tensors["findings.thresholds"] = tensors["findings.thresholds"].expand(NO_FINDING, -1)
        super().restore(tensors)

    def judge(self, features: Tensor, preference: Tensor, indication: Tensor | None = None) -> dict[str, Tensor]:
        return self.findings.judge(features, self.heeded(preference)) if self.findings else {}

    def fuse(self, features: Tensor, preference: Tensor, indication: Tensor | None, brief: Tensor | None) -> mpo.Memory:
        config, (keys, values, bias, _) = self.config, super().fuse(features, preference, indication, None)
        scale = shift = torch.zeros_like(bias)  # [B*P, L, 1, D]
        if config.modulation:
            modulation = self.modulation(config.modulation_gain * centred(self.heeded(preference))).flatten(0, 1)
            scale, shift = modulation.float().unflatten(1, (2, config.layers, 1, -1)).unbind(1)
        if brief is not None:
            prompted = self.findings.embed(brief[:, : self.findings.embed.in_features] * config.prompt_gain)
            shift = shift + prompted.unflatten(1, (config.layers, 1, -1))
        if brief is not None and config.maps:  # the decoder attends to each finding with its place
            if config.fusion not in ("concat", "mul"):  # only these have keys and values for each preference
                brief = brief.unflatten(0, preference.shape[:2])[:, 0]
            places = brief[:, 2 * NO_FINDING :].unflatten(1, (6, NO_FINDING)).mT
            tokens = self.findings.which + places @ self.findings.where
            more = [cast(DecoderLayer, layer).cross_attention.project(tokens) for layer in self.decoder.layers]
            keys = [torch.cat([own, added], dim=2) for own, (added, _) in zip(keys, more, strict=True)]
            values = [torch.cat([own, added], dim=2) for own, (_, added) in zip(values, more, strict=True)]
        return mpo.Memory(keys, values, torch.cat([bias, 1 + scale, shift], dim=2))
