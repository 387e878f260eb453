"""The MPO model (Xiao et al., AAAI 2025): visual extractor, encoder, preference fusion, decoder and checkpoint.

    model = MPO.load("runs/iu/rl/best.safetensors")
    hypotheses = model.generate(pixels, preferences=[(1, 0), (0.5, 0.5)])

The model comes first, then its backbones, then its checkpoint. To lift it out, copy this file with rrg/__init__.py and
rrg/core, which need only NumPy.

Shapes: B images, V views, S patches, P preferences an image, M objectives, R decoder rows, T tokens, D width,
H heads, L decoder layers. Rows are ordered by image, then preference, then beam or sample.
"""

import inspect
import json
import math
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any, NamedTuple, cast

import numpy as np
import torch
import torch.nn.functional as F
from safetensors import SafetensorError, safe_open
from safetensors.torch import save
from torch import Tensor, nn

from rrg.core.errors import UserError, first_line, quiet_transformers
from rrg.core.files import check_format, with_tuples, write_bytes
from rrg.core.limits import MAX_BEAM
from rrg.core.observations import NO_FINDING, SENSITIVE
from rrg.core.preference import Preference, parse_all
from rrg.core.preprocessing import Preprocessing
from rrg.core.search import Hypothesis, beam_search
from rrg.core.vocabulary import END, Vocabulary, indication_ids, is_clinical

BARRED = -1e4  # added to a logit that may not be chosen; finite in fp16

# A torchvision ResNet's name, the arguments of timm.create_model, or the config of a transformers encoder.
Architecture = str | dict[str, Any]


@dataclass(frozen=True)
class Config:
    vocabulary: tuple[str, ...]
    objectives: tuple[str, ...] = ("bleu1", "f1")
    cleaning: str = "clinical"  # see rrg.reading.text.tokenize
    max_length: int = 60
    preprocessing: Preprocessing = Preprocessing()
    views: int = 1
    backbone: Architecture = "resnet101"
    width: int = 512
    layers: int = 3
    heads: int = 8
    feed_forward: int = 512
    dropout: float = 0.1
    patch_dropout: float = 0.5
    fusion: str = "pvf"
    alpha: float = 3.0
    modulation: bool = False  # beyond the paper: the preference scales and shifts each decoder layer's input
    findings: bool = False  # beyond the paper: the decoder is prompted with predicted findings
    threshold: float = 0.2  # the probability from which a clinical corner prompts a finding, until one is fitted
    prompt_sharpness: float = 50.0  # a steep sigmoid in place of a step, so that rounding cannot flip a prompt
    prompt_gain: float = 4.0  # with less, beam search passes over the prompt and writes the commonest report
    modulation_gain: float = 20.0  # under Adam, the factor by which the modulation learns faster than the rest
    fusion_gain: float | None = 20.0  # the same for Eq. 4's Linear(p); None leaves p as it is, and uncentred
    backbone_depth: int = 0  # the stages or blocks that are kept; 0 is all
    patch_grid: int = 0  # the side of the grid to which a view's patches are pooled; 0 keeps them all
    prefix_tokens: bool = False  # a ViT's class and register tokens count as patches
    head_grid: int | None = 3  # the findings head reads a grid of this side, or the mean of all patches
    familiarity: bool = False  # beyond the paper: the model can tell an image that is unlike its training images
    indication: int = 0  # beyond the paper: how many words of the reason for the examination it reads
    maps: bool = False  # the findings head also gives a map of each finding, and its prompt says where that is
    sure_odds: tuple[float, float] = (1.5, 2.5)  # a side, and a zone, is prompted if this much likelier than the next


class Condition(NamedTuple):
    """What the preference and the prompt do to each decoder layer. Each part is [B*P, L, D]."""

    value_bias: Tensor  # added to what cross-attention reads
    scale: Tensor  # of the layer's input
    shift: Tensor  # of the layer's input


class Memory(NamedTuple):
    """All that the decoder needs of B images at P preferences each."""

    keys: list[Tensor]  # L x [B, H, S, D/H], or [B*P, ...] for the fusions that cannot share them
    values: list[Tensor]  # the same
    condition: Condition

    def select(self, rows: Tensor, total: int) -> "Memory":
        """The memory of some of `total` decoder rows, each with a copy of its own."""

        def own(tensor: Tensor) -> Tensor:
            return tensor.index_select(0, rows // (total // len(tensor)))

        return Memory([*map(own, self.keys)], [*map(own, self.values)], Condition(*map(own, self.condition)))


class Cache:
    """A decoder layer's self-attention keys and values so far, each [R, H, T, D/H]."""

    def __init__(self, keys: Tensor, values: Tensor) -> None:
        self.keys, self.values = keys, values

    def extend(self, keys: Tensor, values: Tensor) -> None:
        self.keys, self.values = torch.cat([self.keys, keys], dim=2), torch.cat([self.values, values], dim=2)

    def select(self, rows: Tensor) -> "Cache":
        return Cache(self.keys.index_select(0, rows), self.values.index_select(0, rows))


class ReservedCache(Cache):
    """Fills memory that was set aside for a whole report, which spares the sampler a copy at every token."""

    def __init__(self, keys: Tensor, values: Tensor, length: int = 0) -> None:
        self.all_keys, self.all_values = keys, values
        super().__init__(keys[:, :, :length], values[:, :, :length])

    def select(self, rows: Tensor) -> "ReservedCache":
        return ReservedCache(self.all_keys[rows], self.all_values[rows], self.keys.shape[2])

    def extend(self, keys: Tensor, values: Tensor) -> None:
        length = self.keys.shape[2] + 1
        self.keys, self.values = self.all_keys[:, :, :length], self.all_values[:, :, :length]
        self.keys[:, :, -1:], self.values[:, :, -1:] = keys, values


class VisualExtractor(nn.Module):
    """Eq. 2: 8-bit grey views [B, V, size, size] to patch features [B, S, channels], row by row, view after view."""

    mean: Tensor
    std: Tensor

    def __init__(self, config: Config) -> None:
        super().__init__()
        self.grid, self.prefix_tokens = config.patch_grid, config.prefix_tokens
        size = config.preprocessing.size
        self.network, self.channels = build_backbone(config.backbone, size, config.backbone_depth)
        with torch.no_grad():
            side = run_backbone(self.network.eval(), torch.zeros(1, 3, size, size)).shape[2]
        self.side = min(side, self.grid or side)  # of a view's square of patches
        self.network.train()
        self.register_buffer("mean", 255 * torch.tensor(config.preprocessing.mean).view(3, 1, 1), persistent=False)
        self.register_buffer("std", 255 * torch.tensor(config.preprocessing.std).view(3, 1, 1), persistent=False)

    def forward(self, pixels: Tensor) -> Tensor:
        x = (pixels.flatten(0, 1)[:, None].float() - self.mean) / self.std  # [B*V, 3, size, size]
        if not torch.compiler.is_exporting():
            x = x.contiguous(memory_format=torch.channels_last)
        x = run_backbone(self.network, x, self.prefix_tokens).flatten(2).transpose(1, 2)
        if self.grid:
            x = pool(x, self.grid)
        return x.unflatten(0, (-1, pixels.shape[1])).flatten(1, 2)


def pool(patches: Tensor, grid: int) -> Tensor:
    """A square of patches [..., side * side, C] averaged down to [..., grid * grid, C]. Cells may overlap."""
    side = math.isqrt(patches.shape[-2])
    grid = min(grid, side)
    along = np.zeros((grid, side), np.float32)
    for cell in range(grid):
        start, stop = cell * side // grid, math.ceil((cell + 1) * side / grid)
        along[cell, start:stop] = 1 / (stop - start)
    return patches.new_tensor(np.kron(along, along)) @ patches  # ONNX has no pooling with uneven windows


def draw(logits: Tensor) -> Tensor:
    """A token for each row, from one random number each. torch.multinomial takes one for each word."""
    cumulative = logits.softmax(1).cumsum(1)
    total = cumulative[:, -1:]
    return torch.searchsorted(cumulative, torch.rand_like(total) * total)[:, 0]


def centred(preference: Tensor) -> Tensor:
    return preference - 1 / preference.shape[-1]


def sinusoids(length: int, width: int) -> Tensor:
    angles = torch.arange(length)[:, None] * torch.exp(torch.arange(0, width, 2) * (-math.log(10_000) / width))
    return torch.stack([angles.sin(), angles.cos()], dim=-1).flatten(1)


def attend(query: Tensor, keys: Tensor, values: Tensor, causal: bool = False) -> Tensor:
    """Multi-head attention of queries [..., D] over keys and values [N, H, S, D/H], each of which serves an Nth."""
    groups, heads, _, depth = keys.shape
    by_head = query.reshape(groups, -1, heads, depth).transpose(1, 2)
    if torch.compiler.is_exporting() and not causal:  # the exported fused form would rescale every key at every step
        mixed = (by_head @ keys.transpose(2, 3) * depth**-0.5).softmax(-1) @ values
    else:
        mixed = F.scaled_dot_product_attention(by_head, keys, values, is_causal=causal)
    return mixed.transpose(1, 2).reshape(query.shape)


class Attention(nn.Module):
    def __init__(self, config: Config) -> None:
        super().__init__()
        self.heads = config.heads
        self.query, self.key, self.value, self.out = (nn.Linear(config.width, config.width) for _ in range(4))

    def project(self, source: Tensor) -> tuple[Tensor, Tensor]:
        """[N, S, D] to keys and values [N, H, S, D/H]."""
        keys, values = (f(source).unflatten(-1, (self.heads, -1)).transpose(1, 2) for f in (self.key, self.value))
        return keys, values

    def forward(self, x: Tensor, keys: Tensor, values: Tensor, causal: bool = False) -> Tensor:
        return self.out(attend(self.query(x), keys, values, causal))

    def causal(self, x: Tensor, cache: Cache | None) -> Tensor:
        """Self-attention within each report [B*P, beams, T, D]. With a cache, T is 1 and the token joins it."""
        keys, values = self.project(x.flatten(0, 1))
        if cache is None:
            return self(x, keys, values, causal=True)
        cache.extend(keys, values)
        return self(x, cache.keys, cache.values)


def feed_forward(config: Config) -> nn.Module:
    return nn.Sequential(
        nn.LayerNorm(config.width),
        nn.Linear(config.width, config.feed_forward),
        nn.ReLU(),
        nn.Dropout(config.dropout),
        nn.Linear(config.feed_forward, config.width),
    )


class EncoderLayer(nn.Module):
    def __init__(self, config: Config) -> None:
        super().__init__()
        self.norm, self.attention = nn.LayerNorm(config.width), Attention(config)
        self.feed_forward = feed_forward(config)
        self.dropout = nn.Dropout(config.dropout)

    def forward(self, x: Tensor) -> Tensor:
        normed = self.norm(x)
        x = x + self.dropout(self.attention(normed, *self.attention.project(normed)))
        return x + self.dropout(self.feed_forward(x))


class Encoder(nn.Module):
    """Eq. 3: patch features [B, S, channels] to E [B, S, D]. The indication's embedded `words` join the patches."""

    def __init__(self, config: Config, channels: int) -> None:
        super().__init__()
        self.embed = nn.Sequential(nn.Linear(channels, config.width), nn.ReLU(), nn.Dropout(config.patch_dropout))
        self.layers = nn.Sequential(*(EncoderLayer(config) for _ in range(config.layers)))
        self.norm = nn.LayerNorm(config.width)

    def forward(self, features: Tensor, words: Tensor | None = None) -> Tensor:
        x = self.embed(features)
        if words is not None:
            x = torch.cat([x, words.to(x)], dim=1)
        return self.norm(self.layers(x + sinusoids(x.shape[1], x.shape[2]).to(x)))


class Fusion(nn.Module):
    """Eq. 4 and 5 (PVF), and the alternatives of Table 6. Each starts as the identity, so it can join a trained model.

    The fused features U are returned as patches [B or B*P, S, D] plus a shift [B, P, D] that all patches get.
    """

    def __init__(self, config: Config) -> None:
        super().__init__()
        self.kind, self.alpha, self.gain = config.fusion, config.alpha, config.fusion_gain
        if self.kind != "none":
            self.expand = nn.Linear(len(config.objectives), config.width)
            nn.init.zeros_(self.expand.weight)
        if self.kind == "pvf":
            self.attention = Attention(config)
            _zero(self.attention.out)
        elif self.kind == "concat":
            self.merge = _zero(nn.Linear(2 * config.width, config.width))
            nn.init.eye_(self.merge.weight)
        elif self.kind in ("add", "mul"):
            _zero(self.expand)

    def forward(self, encoded: Tensor, preference: Tensor) -> tuple[Tensor, Tensor]:
        no_shift = encoded.new_zeros(*preference.shape[:2], encoded.shape[2])
        if self.kind == "none":
            return encoded, no_shift
        expanded = self.expand(self.gain * centred(preference) if self.gain else preference)  # [B, P, D]
        if self.kind == "pvf":  # the rows of Eq. 4's P are all the same, so one query gives all of H
            return encoded, self.alpha * self.attention(expanded, *self.attention.project(encoded))
        if self.kind == "add":
            return encoded, expanded
        patches, expanded = torch.broadcast_tensors(encoded[:, None], expanded[:, :, None])  # [B, P, S, D]
        fused = patches * (1 + expanded) if self.kind == "mul" else self.merge(torch.cat([patches, expanded], -1))
        return fused.flatten(0, 1), no_shift


def _zero(layer: nn.Linear) -> nn.Linear:
    for parameter in layer.parameters():
        nn.init.zeros_(parameter)
    return layer


def unfitted_thresholds(objectives: Sequence[str], threshold: float) -> Tensor:
    """Each finding's threshold for each objective, as log-odds [13, M], where none was fitted."""
    return torch.tensor([[threshold if name in SENSITIVE else 0.5 for name in objectives]] * NO_FINDING).logit()


def chest_areas(side: int) -> Tensor:
    """The patient's right and left, and the upper, middle and lower zones, as the log of each patch's share [5, S]."""

    def between(start: float, stop: float) -> Tensor:
        return (torch.arange(side + 1) / side).clamp(start, stop).diff()

    halves = [torch.outer(between(0, 1), between(*columns)) for columns in ((0, 0.5), (0.5, 1))]
    zones = [torch.outer(between(*rows), between(0, 1)) for rows in ((0, 0.35), (0.35, 0.55), (0.55, 1))]
    return torch.stack(halves + zones).flatten(1).log().clamp(min=BARRED)


class Findings(nn.Module):
    """Beyond the paper: a map of each of the 13 abnormal observations, and from the maps a prompt for the decoder.

    The prompt has 8 rows of 13: state it; do not deny it; if stated, it is right, left or both; and it is upper,
    middle or lower. How likely a finding must be for the first two is the preference's choice: each objective has its
    thresholds, and the preference mixes their log-odds. Without `config.maps` there is the first row alone.
    """

    slope: Tensor  # [13]: with the offset, what calibrates each observation's score
    offset: Tensor
    thresholds: Tensor  # [13, M]: the log-odds from which it is stated
    doubts: Tensor  # [13, M]: and from which it is not denied
    ceiling: Tensor  # [13]: a site may lower this in an export, to state a finding sooner at every preference
    place_slope: Tensor  # [13, 2, 1]: with their offset, what calibrates the scores of its side and its zone
    place_offset: Tensor
    centre: Tensor  # [channels]: a frozen backbone's mean patch, without which the head learns slowly
    areas: Tensor

    def __init__(self, config: Config, channels: int, side: int) -> None:
        super().__init__()
        self.config, self.side = config, side
        self.grid = min(config.head_grid or 0, side)
        self.head = _zero(nn.Linear((config.views * self.grid**2 or 1) * channels, NO_FINDING))
        nn.init.constant_(self.head.bias, -2.0)  # findings are rare
        self.embed = nn.Linear(NO_FINDING * (2 if config.maps else 1), config.layers * config.width)
        self.register_buffer("slope", torch.ones(NO_FINDING))
        self.register_buffer("offset", torch.zeros(NO_FINDING))
        self.register_buffer("thresholds", unfitted_thresholds(config.objectives, config.threshold))
        self.register_buffer("ceiling", torch.full((NO_FINDING,), 1e3), persistent=False)
        if config.maps:
            self.local = _zero(nn.Linear(channels, NO_FINDING))
            nn.init.constant_(self.local.bias, -2.0)
            self.register_buffer("centre", torch.zeros(channels))
            self.which, self.where = (nn.Parameter(torch.randn(rows, config.width)) for rows in (NO_FINDING, 6))
            self.position = nn.Parameter(torch.zeros(NO_FINDING, side, side))
            self.usual_place = nn.Parameter(torch.zeros(NO_FINDING, 2, 3))
            self.register_buffer("doubts", self.thresholds.clone())
            self.register_buffer("place_slope", torch.zeros(NO_FINDING, 2, 1))
            self.register_buffer("place_offset", torch.zeros(NO_FINDING, 2, 3))
            self.register_buffer("areas", chest_areas(side), persistent=False)

    def normalised(self, features: Tensor) -> Tensor:
        return F.layer_norm(features, features.shape[2:]) - self.centre

    def cells(self, features: Tensor) -> Tensor:
        """[B, V * grid * grid, channels]."""
        return pool(features.unflatten(1, (self.config.views, -1)), self.grid).flatten(1, 2)

    def patch_scores(self, features: Tensor) -> Tensor:
        """[B, 13, V, side * side]. Where a finding usually lies is the same on both sides, so it cannot pick one."""
        scores = self.local(self.normalised(features)).float().mT.unflatten(2, (self.config.views, -1))
        return scores + (self.position + self.position.flip(2)).flatten(1)[:, None]

    def maps(self, features: Tensor) -> Tensor:
        """The first view's scores [B, 13, side, side]."""
        return self.patch_scores(features)[:, :, 0].unflatten(2, (self.side, self.side))

    def verdicts(self, features: Tensor) -> Tensor:
        """[2, B, 13]: each map's soft maximum, and a look at the whole chest, which sees size and spread.

        Each is trained alone, or the whole would leave the maps little to learn.
        """
        peaks = self.patch_scores(features).flatten(2).logsumexp(2) - math.log(self.config.views * self.side**2)
        whole = self.cells(self.normalised(features)).flatten(1)
        # Scaled down, or under Adam a wide backbone's scores would jump at each step.
        return torch.stack([peaks, self.head(whole * 12 * self.head.in_features**-0.5).float()])

    def scores(self, features: Tensor) -> Tensor:
        """[B, 13]."""
        if self.config.maps:
            return self.verdicts(features).mean(0)
        if not self.grid:
            return self.head(F.layer_norm(features.mean(1), features.shape[2:]))
        cells = self.cells(features)
        return self.head(cells.flatten(1) / cells.shape[1])

    def place_scores(self, features: Tensor) -> Tensor:
        """[B, 13, 2, 3]: where a finding is, if it is there. The odds of both sides are the product of each one's."""
        pooled = (self.patch_scores(features)[:, :, :1] + self.areas).logsumexp(3)
        right, left, *zones = pooled.unbind(2)
        return torch.stack([right, left, right + left, *zones], dim=2).unflatten(2, (2, 3)) + self.usual_place

    def logits(self, features: Tensor) -> Tensor:
        return self.slope * self.scores(features) + self.offset

    def probabilities(self, features: Tensor) -> Tensor:
        return self.logits(features).sigmoid()

    def sure_places(self, features: Tensor) -> Tensor:
        """[B, 13, 2, 3]: near 1 for a side or zone that is likely enough to be named, else near 0."""
        scores = self.place_slope * self.place_scores(features) + self.place_offset
        lead = scores - torch.maximum(scores[..., [1, 2, 0]], scores[..., [2, 0, 1]])
        return self.passes(lead - lead.new_tensor(self.config.sure_odds).log()[:, None])

    def places(self, features: Tensor) -> Tensor:
        """Those as codes [B, 13, 2]: 0 for none, else 1 to 3 in the prompt's order."""
        return ((self.sure_places(features) > 0.5) * torch.arange(1, 4, device=features.device)).sum(3)

    def passes(self, margins: Tensor) -> Tensor:
        return (self.config.prompt_sharpness * margins.detach()).sigmoid()

    def likely(self, features: Tensor, preference: Tensor) -> Tensor:
        """The prompt [B, P, 8 * 13], each value near 0 or 1."""
        logits = self.logits(features)[:, None]
        stated = self.passes(logits - torch.minimum((preference[:, :, None] * self.thresholds).sum(3), self.ceiling))
        if not self.config.maps:
            return stated
        undenied = (1 - stated) * self.passes(logits - (preference[:, :, None] * self.doubts).sum(3))
        placed = self.sure_places(features).flatten(2).mT.flatten(1)[:, None].expand(-1, preference.shape[1], -1)
        return torch.cat([stated, undenied, placed], dim=2)

    def forward(self, prompt: Tensor) -> Tensor:
        """What to state and what not to deny, as a shift for each decoder layer: [B, P, L*D]."""
        return self.embed(prompt[..., : self.embed.in_features] * self.config.prompt_gain)

    def tokens(self, prompt: Tensor) -> Tensor:
        """Each finding with its place [B, 13, D], which no preference changes. The decoder attends to them.

        As part of the shift, the sides of two findings would be summed, and the decoder would mix them up.
        """
        return self.which + prompt[:, 0, 2 * NO_FINDING :].unflatten(1, (6, NO_FINDING)).mT @ self.where


class Familiarity(nn.Module):
    """Beyond the paper: the Mahalanobis distance [B] of the first view from the training images. 1 is the limit."""

    centre: Tensor
    whitening: Tensor

    def __init__(self, config: Config, channels: int) -> None:
        super().__init__()
        self.views = config.views
        self.register_buffer("centre", torch.zeros(channels))
        self.register_buffer("whitening", torch.zeros(channels, channels))

    def summary(self, features: Tensor) -> Tensor:
        return features.unflatten(1, (self.views, -1))[:, 0].mean(1)

    def forward(self, features: Tensor) -> Tensor:
        return ((self.summary(features) - self.centre) @ self.whitening).norm(dim=1)


class DecoderLayer(nn.Module):
    def __init__(self, config: Config) -> None:
        super().__init__()
        self.modulated = config.modulation or config.findings
        self.self_norm, self.self_attention = nn.LayerNorm(config.width), Attention(config)
        self.cross_norm, self.cross_attention = nn.LayerNorm(config.width), Attention(config)
        self.feed_forward = feed_forward(config)
        self.dropout = nn.Dropout(config.dropout)

    def forward(self, x: Tensor, keys: Tensor, values: Tensor, condition: Condition, cache: Cache | None) -> Tensor:
        """x is [B*P, beams, T, D], and this layer's condition [B*P, 1, 1, D]."""
        if self.modulated:
            x = x * condition.scale + condition.shift
        x = x + self.dropout(self.self_attention.causal(self.self_norm(x), cache))
        # All the rows of an image go on the query axis, so its keys and values are never copied.
        seen = attend(self.cross_attention.query(self.cross_norm(x)), keys, values) + condition.value_bias
        x = x + self.dropout(self.cross_attention.out(seen))
        return x + self.dropout(self.feed_forward(x))


class Decoder(nn.Module):
    """Eq. 6: tokens [R, T] to the logits of the next ones [R, T, vocabulary]."""

    positions: Tensor

    def __init__(self, config: Config) -> None:
        super().__init__()
        size = len(config.vocabulary) + 1
        self.embed = nn.Embedding(size, config.width)
        nn.init.normal_(self.embed.weight, std=config.width**-0.5)
        self.register_buffer("positions", sinusoids(config.max_length, config.width), persistent=False)
        self.dropout = nn.Dropout(config.dropout)
        self.layers = nn.ModuleList(DecoderLayer(config) for _ in range(config.layers))
        self.norm, self.out = nn.LayerNorm(config.width), nn.Linear(config.width, size)

    def embedded(self, tokens: Tensor) -> Tensor:
        return self.embed(tokens) * self.embed.embedding_dim**0.5

    def forward(self, tokens: Tensor, memory: Memory, caches: Sequence[Cache] = ()) -> Tensor:
        """Whole reports at once; or one more token, which joins the `caches`."""
        length = tokens.shape[1]
        start = caches[0].keys.shape[2] if caches else 0
        positions = self.positions.narrow(0, start, length)  # a lookup would cost an exported step five copies on a GPU
        beams = tokens.reshape(memory.condition.scale.shape[0], -1, length)  # those that share a condition
        x = self.dropout(self.embedded(beams) + positions)
        for i, layer in enumerate(self.layers):
            condition = Condition(*(part[:, None, i : i + 1] for part in memory.condition))
            x = layer(x, memory.keys[i], memory.values[i], condition, caches[i] if caches else None)
        return self.out(self.norm(x).reshape(*tokens.shape, -1))


class MPO(nn.Module):
    """The report generator of Eq. 1. `origin` says how it was trained, and is stored with it."""

    barred: Tensor

    def __init__(self, config: Config, origin: dict[str, Any] | None = None) -> None:
        super().__init__()
        self.config, self.origin = config, origin or {}
        self.vocabulary = Vocabulary(config.vocabulary)
        self.extractor = VisualExtractor(config)
        self.encoder = Encoder(config, self.extractor.channels)
        self.decoder = Decoder(config)
        self.fusion = Fusion(config)
        if config.modulation:
            self.modulation = _zero(nn.Linear(len(config.objectives), config.layers * 2 * config.width, bias=False))
        if config.findings:
            self.findings = Findings(config, self.extractor.channels, self.extractor.side)
        if config.familiarity:
            self.familiarity = Familiarity(config, self.extractor.channels)
        self.register_buffer("barred", torch.zeros(len(self.vocabulary)), persistent=False)
        if is_clinical(config.cleaning):  # the field's protocol lets a model write placeholders, and scores them
            self.bar_placeholders()

    @property
    def device(self) -> torch.device:
        return self.barred.device

    def bar_placeholders(self) -> None:
        self.barred[self.vocabulary.placeholders()] = BARRED

    def features(self, inputs: Tensor) -> Tensor:
        """Patch features of pixels [B, V, size, size]. Cached features [B, S, channels] pass through."""
        return self.extractor(inputs) if inputs.ndim == 4 else inputs.float()

    def indication_ids(self, indications: Sequence[str]) -> Tensor:
        """The reasons for the examinations as ids [B, words]."""
        return torch.from_numpy(indication_ids(indications, self.vocabulary, self.config.indication)).to(self.device)

    def encode(self, features: Tensor, preference: Tensor, indication: Tensor | None = None) -> Memory:
        """All the work before decoding, for preferences [B, P, M]."""
        return self.prompted(self.fuse(features, preference, indication), self.prompt(features, preference))

    def prompt(self, features: Tensor, preference: Tensor) -> Tensor | None:
        """What the report is to say, as `Findings` describes it. [B, P, :13] are the findings to state."""
        return self.findings.likely(features, self._heeded(preference)) if self.config.findings else None

    def _heeded(self, preference: Tensor) -> Tensor:
        """A model without fusion is blind to the preference."""
        return torch.full_like(preference, 1 / preference.shape[2]) if self.config.fusion == "none" else preference

    def fuse(self, features: Tensor, preference: Tensor, indication: Tensor | None = None) -> Memory:
        """Eq. 3 to 5: the memory before any prompt."""
        config, preference = self.config, self._heeded(preference)
        words = None
        if config.indication:
            words = self.decoder.embedded(
                self.indication_ids([""] * len(features)) if indication is None else indication
            )
        patches, added = self.fusion(self.encoder(features, words), preference)
        attentions = [cast(DecoderLayer, layer).cross_attention for layer in self.decoder.layers]
        keys, values = zip(*(attention.project(patches) for attention in attentions), strict=True)
        # What is added to all patches cancels in the softmax over their keys, and leaves only a bias on their values.
        value_bias = torch.stack([F.linear(added, attention.value.weight) for attention in attentions], dim=2)

        scale = shift = torch.zeros_like(value_bias)  # [B, P, L, D]
        if config.modulation:
            modulation = self.modulation(config.modulation_gain * centred(preference))
            scale, shift = modulation.unflatten(2, (2, config.layers, -1)).unbind(2)
        condition = Condition(*(part.flatten(0, 1) for part in (value_bias.float(), 1 + scale.float(), shift.float())))
        return Memory([k.contiguous() for k in keys], [v.contiguous() for v in values], condition)

    def prompted(self, memory: Memory, prompt: Tensor | None, told: Tensor | float = 1.0) -> Memory:
        """The memory with the prompt, except where `told` [B, 1, 1] is 0."""
        if prompt is None:
            return memory
        keys, values, (value_bias, scale, shift) = memory
        shift = shift + (self.findings(prompt) * told).flatten(0, 1).unflatten(1, (self.config.layers, -1))
        if self.config.maps:
            tokens = self.findings.tokens(prompt * told)
            if self.config.fusion in ("concat", "mul"):  # these have keys and values for each preference
                tokens = tokens[:, None].expand(-1, prompt.shape[1], -1, -1).flatten(0, 1)
            more = [cast(DecoderLayer, layer).cross_attention.project(tokens) for layer in self.decoder.layers]
            keys = [torch.cat([own, added], dim=2) for own, (added, _) in zip(keys, more, strict=True)]
            values = [torch.cat([own, added], dim=2) for own, (_, added) in zip(values, more, strict=True)]
        return Memory(keys, values, Condition(value_bias, scale, shift))

    def forward(self, memory: Memory, targets: Tensor) -> Tensor:
        """Teacher forcing: the logits [R, T, vocabulary] for each of the tokens `targets` [R, T]."""
        return self.decoder(F.pad(targets[:, :-1], (1, 0), value=END), memory).float()

    def log_probs(self, memory: Memory, tokens: Tensor) -> Tensor:
        """The policy [R, T, vocabulary] from which each of the `tokens` was drawn."""
        return (self(memory, tokens) + self.barred).log_softmax(2)

    @torch.no_grad()
    def sample(self, memory: Memory, count: int, greedy: bool = False) -> Tensor:
        """`count` reports for each image and preference: ids [B*P*count, T], padded with END."""
        rows = torch.arange(len(memory.condition.scale) * count, device=self.device)  # those still decoded
        drawn = rows.new_full((len(rows), self.config.max_length), END)
        tokens, ended = drawn[:, 0], torch.zeros_like(rows, dtype=torch.bool)
        caches = [ReservedCache(*pair) for pair in self.blank_caches(memory, len(rows), self.config.max_length)]
        for length in range(1, self.config.max_length + 1):
            logits = self.decoder(tokens[:, None], memory, caches)[:, 0].float() + self.barred
            tokens = (logits.argmax(1) if greedy else draw(logits)).masked_fill(ended, END)
            drawn[rows, length - 1], ended = tokens, tokens == END
            if length % 4:  # looking makes the host wait for the GPU, so look seldom
                continue
            (going,) = (~ended).nonzero(as_tuple=True)
            if not len(going):
                break
            if len(going) <= 0.7 * len(rows):  # dropping copies the others' keys and values, so wait until it pays
                memory, caches = memory.select(going, len(rows)), [cache.select(going) for cache in caches]
                rows, tokens, ended = rows[going], tokens[going], ended[going]
        return drawn[:, :length]

    def blank_caches(self, memory: Memory, rows: int, length: int) -> Tensor:
        """Room for each layer's keys and values: [L, 2, R, H, length, D/H]."""
        _, heads, _, depth = memory.keys[0].shape
        return memory.keys[0].new_empty(self.config.layers, 2, rows, heads, length, depth)

    def step(
        self, tokens: Tensor, parents: Tensor, memory: Memory, past: Sequence[Cache]
    ) -> tuple[Tensor, Tensor, list[Cache]]:
        """One step of beam search, as rrg.core.search.Stepper describes it. This is the exported step graph."""
        caches = [cache.select(parents) for cache in past]
        logits = self.decoder(tokens[:, None], memory, caches)[:, 0]
        best = (logits.float() + self.barred).log_softmax(-1).topk(min(MAX_BEAM, len(self.vocabulary)))
        return best.values, best.indices, caches

    @torch.no_grad()
    def generate(
        self, inputs: Tensor, preferences: Sequence[Preference], beam: int = 3, indications: Sequence[str] | None = None
    ) -> list[list[Hypothesis]]:
        """The report of each image at each preference, by beam search. An image is encoded once for all of them."""
        self._check(inputs)
        if not 1 <= beam <= MAX_BEAM:
            raise UserError(f"the beam width is 1 to {MAX_BEAM}, not {beam}")
        if indications is not None and not self.config.indication:
            raise UserError("this model does not read an indication; train one with --indication")
        if indications is not None and (isinstance(indications, str) or len(indications) != len(inputs)):
            raise UserError(f"give a list of {len(inputs)} indications, one for each study")
        weights = parse_all(preferences, self.config.objectives)
        stepper = Stepper(self, inputs, weights, None if indications is None else self.indication_ids(indications))
        return beam_search(stepper, len(inputs), len(weights), beam, self.config.max_length)

    def _check(self, inputs: Tensor) -> None:
        if inputs.ndim == 3 and inputs.shape[2] == self.extractor.channels and inputs.is_floating_point():
            return  # cached features
        views, size = self.config.views, self.config.preprocessing.size
        if inputs.ndim != 4 or (self.config.head_grid and inputs.shape[1:] != (views, size, size)):
            raise UserError(f"the model takes pixels [studies, {views}, {size}, {size}], not {list(inputs.shape)}")
        low, high = inputs.min().item(), inputs.max().item()
        if not 0 <= low <= high <= 255 or (inputs.is_floating_point() and high <= 1):
            raise UserError(f"pixels are grey values from 0 to 255, but these run from {low:.3g} to {high:.3g}")

    def save(self, path: str | Path) -> None:
        description = {"format": CHECKPOINT_FORMAT, "config": asdict(self.config), "origin": self.origin}
        write_tensors(Path(path), lasting_names(self.extractor.network, self.state_dict()), description)

    @classmethod
    def load(cls, path: str | Path) -> "MPO":
        """The model of a checkpoint, on the CPU and in evaluation mode."""
        tensors, description = read_checkpoint(Path(path))
        try:
            fields = with_tuples(description["config"])
            fields["preprocessing"] = Preprocessing(**with_tuples(fields["preprocessing"]))
            model = cls(Config(**fields), description["origin"])
            model.load_state_dict(current_names(model.extractor.network, tensors))
        except (KeyError, TypeError, ValueError, RuntimeError) as error:
            raise UserError(f"{path} is not a whole model checkpoint: {first_line(error)}") from error
        return model.eval()


class Stepper:
    """rrg.core.search.Stepper, under PyTorch."""

    def __init__(
        self, model: MPO, inputs: Tensor, preferences: Sequence[Sequence[float]], indication: Tensor | None = None
    ) -> None:
        weights = torch.tensor(preferences, dtype=torch.float32, device=model.device).expand(len(inputs), -1, -1)
        self.model, self.memory = model, model.encode(model.features(inputs.to(model.device)), weights, indication)
        self.caches = [Cache(*pair) for pair in model.blank_caches(self.memory, len(inputs) * len(preferences), 0)]

    def step(self, tokens: np.ndarray, parents: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        last, rows = (torch.as_tensor(array, device=self.model.device) for array in (tokens, parents))
        log_probs, ids, self.caches = self.model.step(last, rows, self.memory, self.caches)
        return log_probs.cpu().numpy(), ids.cpu().numpy()

    def keep(self, images: np.ndarray) -> None:
        rows = torch.as_tensor(np.flatnonzero(images), device=self.model.device)

        def kept(tensor: Tensor) -> Tensor:
            return tensor.unflatten(0, (len(images), -1)).index_select(0, rows).flatten(0, 1)

        keys, values, condition = self.memory
        self.memory = Memory([*map(kept, keys)], [*map(kept, values)], Condition(*map(kept, condition)))


# ---- Backbones: other libraries' networks, built from their architecture alone, so a checkpoint needs no hub ----


def build_backbone(architecture: Architecture, image_size: int, depth: int = 0) -> tuple[nn.Module, int]:
    """A network with random weights, and its channels. `depth` keeps that many stages or blocks; 0 keeps all."""
    if isinstance(architecture, str):
        network = _resnet(architecture, depth)
    elif "model_name" in architecture:
        network = _timm(architecture, depth)
    else:
        network = _transformers(architecture, depth)
    try:
        with torch.no_grad():
            channels = run_backbone(network.eval(), torch.zeros(1, 3, image_size, image_size)).shape[1]
    except Exception as error:  # these libraries check their input with every type of exception
        raise UserError(f"the backbone cannot read a {image_size}-pixel image ({first_line(error)})") from error
    return network.train(), channels


def run_backbone(network: Any, images: Tensor, prefix_tokens: bool = False) -> Tensor:
    """Normalised images [N, 3, size, size] to a feature map [N, C, h, w].

    With `prefix_tokens`, a transformers ViT keeps its class and register tokens, and gives one row [N, C, 1, tokens].
    """
    if isinstance(network, nn.Sequential) and not hasattr(network, "feature_info"):
        return network(images)
    if not _is_transformers(network):
        is_cut = hasattr(getattr(network, "feature_info", None), "out_indices")
        features = network(images)[0] if is_cut else network.forward_features(images)
        if features.ndim == 3:
            return _square(features[:, getattr(network, "num_prefix_tokens", 0) :])
        return features.permute(0, 3, 1, 2) if getattr(network, "output_fmt", None) == "NHWC" else features

    has_fixed_positions = "interpolate_pos_encoding" in inspect.signature(network.forward).parameters
    options = {"interpolate_pos_encoding": True} if has_fixed_positions else {}
    images = images[:, : getattr(network.config, "num_channels", 3)]
    features = network(pixel_values=images, **options).last_hidden_state
    if features.ndim == 4:
        return features
    if prefix_tokens:
        return features.transpose(1, 2)[:, :, None]
    patches = (images.shape[3] // network.config.patch_size) ** 2  # or fewer, as Swin merges them
    return _square(features[:, -patches:])


def _square(tokens: Tensor) -> Tensor:
    """The last side * side of the tokens [N, T, C], as [N, C, side, side]."""
    side = math.isqrt(tokens.shape[1])
    return tokens[:, -side * side :].transpose(1, 2).unflatten(2, (side, side))


def _is_transformers(network: nn.Module) -> bool:
    return hasattr(network, "from_pretrained")


def _check_depth(depth: int, whole: int) -> None:
    if depth > whole:
        raise UserError(f"--backbone-depth {depth} is too deep: this backbone has {whole} stages or blocks to cut at")


def _resnet(name: str, depth: int) -> nn.Module:
    from torchvision.models import get_model, resnet

    if name == "resnet10":  # for demonstrations and tests
        whole = resnet.ResNet(resnet.BasicBlock, [1, 1, 1, 1])
    else:
        whole = get_model(name, zero_init_residual=True)
    stem, stages = ["conv1", "bn1", "relu", "maxpool"], ["layer1", "layer2", "layer3", "layer4"]
    _check_depth(depth, len(stages))
    network = nn.Sequential()
    for part in stem + stages[: depth or None]:
        network.add_module(part, whole.get_submodule(part))
    return network


def _timm(arguments: dict[str, Any], depth: int) -> nn.Module:
    import timm

    arguments = arguments | {"num_classes": 0}
    whole = timm.create_model(**arguments)
    if not depth:
        return whole
    levels = getattr(whole, "feature_info", [])
    stages = [index for index, level in enumerate(levels) if level["reduction"] > 2]  # a stem is no stage
    _check_depth(depth, len(stages))
    return timm.create_model(**arguments, features_only=True, out_indices=[stages[depth - 1]])


def _transformers(settings: dict[str, Any], depth: int) -> nn.Module:
    from transformers import AutoConfig, AutoModel

    if depth and "depths" in settings:
        _check_depth(depth, len(settings["depths"]))
        cut = {name: settings[name][:depth] for name in ("depths", "hidden_sizes", "num_heads") if name in settings}
        derived = ("num_layers", "hidden_size", "stage_names")
        settings = {name: value for name, value in settings.items() if name not in derived} | cut
        settings["num_stages"] = depth
    elif depth:
        _check_depth(depth, settings.get("num_hidden_layers", 0))
        settings = settings | {"num_hidden_layers": depth}
    unused = ("out_features", "out_indices")  # they may name a stage that is cut off
    config = AutoConfig.for_model(**{name: value for name, value in settings.items() if name not in unused})
    return AutoModel.from_config(config, dtype=torch.float32)


# ---- The checkpoint: a safetensors file that describes itself. Nothing here is pickled ----

CHECKPOINT_FORMAT = 3
IN_MODEL = "extractor.network."  # how the names of the backbone's tensors start

# What format 1 left to constants in the code, or did in only one way.
FORMAT_1_CONFIG: dict[str, Any] = {
    "prompt_sharpness": 8.0,
    "prompt_gain": 4.0,
    "modulation_gain": 20.0,
    "fusion_gain": None,
    "backbone_depth": 0,
    "patch_grid": 0,
    "prefix_tokens": True,
    "head_grid": None,
    "familiarity": False,
}


def read_checkpoint(path: Path) -> tuple[dict[str, Tensor], dict[str, Any]]:
    """A model's tensors and description, in today's format whichever release wrote them."""
    read_checkpoint_description(path)
    tensors, description = read_tensors(path, CHECKPOINT_FORMAT)
    if spoilt := [name for name, tensor in tensors.items() if not tensor.isfinite().all()]:
        raise UserError(f"{path} holds NaN or infinity in {spoilt[0]}; use an earlier checkpoint, or train it again")
    config = description["config"]
    if description["format"] == 1:
        config |= FORMAT_1_CONFIG
        if config.get("findings"):
            tensors["findings.slope"], tensors["findings.offset"] = torch.ones(NO_FINDING), torch.zeros(NO_FINDING)
            tensors["findings.thresholds"] = unfitted_thresholds(config["objectives"], config["threshold"])
    return with_own_thresholds(tensors), description


def with_own_thresholds(tensors: dict[str, Tensor]) -> dict[str, Tensor]:
    """In format 2, all findings shared their thresholds."""
    return tensors | {name: tensors[name].expand(NO_FINDING, -1) for name in {"findings.thresholds"} & tensors.keys()}


def read_checkpoint_description(path: Path) -> dict[str, Any]:
    description = read_description(path, CHECKPOINT_FORMAT)
    if "step" in description:
        raise UserError(f"{path} is the state for resuming, not a checkpoint; give the best.safetensors beside it")
    if not {"config", "origin"} <= description.keys():
        raise UserError(f"{path} is not a whole model checkpoint: it does not describe a model")
    return description


def write_tensors(path: Path, tensors: Mapping[str, Tensor], description: dict[str, Any]) -> None:
    plain = {name: tensor.detach().cpu().contiguous() for name, tensor in tensors.items()}
    write_bytes(path, save(plain, {"mpo": json.dumps(description)}))


def read_tensors(path: Path, newest_format: int) -> tuple[dict[str, Tensor], dict[str, Any]]:
    with _opened(path, newest_format) as (file, description):
        return {name: file.get_tensor(name) for name in file.offset_keys()}, description


def read_description(path: Path, newest_format: int) -> dict[str, Any]:
    with _opened(path, newest_format) as (_, description):
        return description


@contextmanager
def _opened(path: Path, newest_format: int) -> Iterator[tuple[Any, dict[str, Any]]]:
    if not path.is_file():
        raise UserError(f"there is no checkpoint {path}; give a run's mle/best.safetensors or rl/best.safetensors")
    try:
        with safe_open(path, "pt") as file:
            description = json.loads((file.metadata() or {}).get("mpo", "{}"))
            check_format(path, description.get("format"), newest_format)
            yield file, description
    except (SafetensorError, json.JSONDecodeError) as error:
        with path.open("rb") as raw:
            pickled = raw.read(4).startswith((b"PK\x03\x04", b"\x80\x02", b"\x80\x03", b"\x80\x04", b"\x80\x05"))
        if pickled:
            raise UserError(f"{path} is a pickle, which can run code; give a .safetensors from train.py") from error
        raise UserError(f"{path} is damaged or half copied; copy it again") from error


# transformers renames and splits tensors between versions, but always reads them as they are named on the hub.


def lasting_names(network: Any, tensors: dict[str, Tensor], prefix: str = IN_MODEL) -> dict[str, Tensor]:
    """`tensors` for a file: those of the backbone, or their Adam moments, named as every later version reads them."""
    if not _is_transformers(network):
        return tensors
    from transformers.core_model_loading import revert_weight_conversion

    own, others = _split(tensors, prefix)
    return others | {prefix + name: tensor for name, tensor in revert_weight_conversion(network, own).items()}


def current_names(network: Any, tensors: dict[str, Tensor], prefix: str = IN_MODEL) -> dict[str, Tensor]:
    """`tensors` from a file, with those of the backbone named as the installed version names them."""
    own, others = _split(tensors, prefix)
    if not _is_transformers(network) or own.keys() <= network.state_dict().keys():
        return tensors
    with quiet_transformers():
        loaded, report = type(network).from_pretrained(
            None, config=network.config, state_dict=own, dtype=torch.float32, output_loading_info=True
        )
    state = loaded.state_dict()
    return others | {prefix + name: state[name] for name in state if name not in report["missing_keys"]}


def _split(tensors: dict[str, Tensor], prefix: str) -> tuple[dict[str, Tensor], dict[str, Tensor]]:
    own = {name.removeprefix(prefix): tensor for name, tensor in tensors.items() if name.startswith(prefix)}
    return own, {name: tensor for name, tensor in tensors.items() if not name.startswith(prefix)}
