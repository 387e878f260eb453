"""The MPO model (Xiao et al., AAAI 2025), with a findings head and a phrasebook that keep its drafts sound.

    model = MPO.load("runs/iu/rl/best.safetensors")
    hypotheses = model.generate(pixels, preferences=[(1, 0), (0.5, 0.5)])

In order: the paper's model, which writes; the head, which says what may be said; the phrasebook, which says how; the
whole; its backbones; its checkpoint. To lift it out, copy this file with rrg/__init__.py and rrg/core, which need only
NumPy.

Shapes: B images, V views, S patches, P preferences an image, M objectives, R decoder rows, T tokens, D width,
H heads, L decoder layers, K findings, N sentences. Rows are ordered by image, then preference, then beam or sample.
"""

import inspect
import json
import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import asdict, dataclass, replace
from itertools import product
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
from rrg.core.observations import LIKELY, NO_FINDING, POSSIBLE, UNDECIDED
from rrg.core.phrasebook import FINDINGS, FURTHER, Details, Phrase
from rrg.core.preference import Preference, parse_all
from rrg.core.preprocessing import Preprocessing
from rrg.core.search import Hypothesis, beam_search
from rrg.core.vocabulary import END, SEPARATOR, Vocabulary, indication_ids, is_clinical

BARRED = -1e4  # the logit of what may not be chosen; finite in fp16
NEVER = 1e3  # log-odds that no finding reaches
PREFERENCE_GAIN = 20.0  # under Adam, Eq. 4's Linear(p) learns this much faster than the rest

# A torchvision ResNet's name, the arguments of timm.create_model, or the config of a transformers encoder.
Architecture = str | dict[str, Any]


@dataclass(frozen=True)
class Config:
    vocabulary: tuple[str, ...]
    objectives: tuple[str, ...] = ("bleu1", "detail_f1")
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
    backbone_depth: int = 0  # the stages or blocks that are kept; 0 is all
    patch_grid: int = 0  # the side of the grid to which a view's patches are pooled; 0 keeps them all
    indication: int = 0  # how many words of the reason for the examination it reads
    phrasebook: tuple[Phrase, ...] = ()  # without one it has no findings head, and writes freely as in the paper


# ---- The paper's model ----


class Memory(NamedTuple):
    """All that the decoder needs of B images at P preferences each."""

    keys: list[Tensor]  # L x [B, H, S, D/H], or [B*P, ...] for the fusions that cannot share them
    values: list[Tensor]  # the same
    condition: Tensor  # [B*P, L, 1, D]: what the preference adds to each layer's values
    brief: Tensor | None = None  # [B*P, N]: what each sentence costs, given what the head sees

    def map(self, change: Any) -> "Memory":
        brief = None if self.brief is None else change(self.brief)
        return Memory([*map(change, self.keys)], [*map(change, self.values)], change(self.condition), brief)

    def select(self, rows: Tensor, total: int) -> "Memory":
        """The memory of some of `total` decoder rows, each with a copy of its own."""
        return self.map(lambda tensor: tensor.index_select(0, rows // (total // len(tensor))))


class Cache:
    """A decoder layer's self-attention keys and values so far, each [R, H, T, D/H]."""

    def __init__(self, keys: Tensor, values: Tensor) -> None:
        self.keys, self.values = keys, values

    def extend(self, keys: Tensor, values: Tensor) -> None:
        self.keys, self.values = torch.cat([self.keys, keys], dim=2), torch.cat([self.values, values], dim=2)

    def select(self, rows: Tensor) -> "Cache":
        return Cache(self.keys.index_select(0, rows), self.values.index_select(0, rows))


class ReservedCache(Cache):
    """Sets memory aside for several tokens at a time, which spares the sampler a copy at every one."""

    def __init__(self, keys: Tensor, values: Tensor) -> None:
        super().__init__(keys, values)
        self.room = keys, values

    def select(self, rows: Tensor) -> "ReservedCache":
        return ReservedCache(self.keys[rows], self.values[rows])

    def extend(self, keys: Tensor, values: Tensor) -> None:
        length = self.keys.shape[2] + 1
        if length > self.room[0].shape[2]:
            self.room = F.pad(self.keys, (0, 0, 0, 16)), F.pad(self.values, (0, 0, 0, 16))
        self.keys, self.values = (tensor[:, :, :length] for tensor in self.room)
        self.keys[:, :, -1:], self.values[:, :, -1:] = keys, values


class VisualExtractor(nn.Module):
    """Eq. 2: 8-bit grey views [B, V, size, size] to patch features [B, S, channels], row by row, view after view."""

    mean: Tensor
    std: Tensor

    def __init__(self, config: Config) -> None:
        super().__init__()
        self.grid, self.prefix_tokens = config.patch_grid, False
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


def draw(log_probs: Tensor) -> Tensor:
    """A token for each row, from one random number each. torch.multinomial takes one for each word."""
    cumulative = log_probs.exp().cumsum(1)
    total = cumulative[:, -1:]
    return torch.searchsorted(cumulative, (1 - torch.rand_like(total)) * total)[:, 0]  # never one of no chance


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


class Centred(nn.Module):
    """Patch features at unit scale, less the training images' mean patch.

    A backbone's patches have much in common. Under Adam, a layer that reads them as they are grows fastest along that
    part, until its outputs are all alike.
    """

    centre: Tensor

    def __init__(self, channels: int) -> None:
        super().__init__()
        self.register_buffer("centre", torch.zeros(channels))

    def forward(self, features: Tensor) -> Tensor:
        return F.layer_norm(features, features.shape[2:]) - self.centre


class Encoder(nn.Module):
    """Eq. 3: patch features [B, S, channels] to E [B, S, D]. The indication's embedded `words` join the patches."""

    def __init__(self, config: Config, channels: int) -> None:
        super().__init__()
        self.centred: nn.Module = Centred(channels)
        self.embed = nn.Sequential(nn.Linear(channels, config.width), nn.ReLU(), nn.Dropout(config.patch_dropout))
        self.layers = nn.Sequential(*(EncoderLayer(config) for _ in range(config.layers)))
        self.norm = nn.LayerNorm(config.width)

    def forward(self, features: Tensor, words: Tensor | None = None) -> Tensor:
        x = self.embed(self.centred(features))
        if words is not None:
            x = torch.cat([x, words.to(x)], dim=1)
        return self.norm(self.layers(x + sinusoids(x.shape[1], x.shape[2]).to(x)))


class Fusion(nn.Module):
    """Eq. 4 and 5 (PVF), and the alternatives of Table 6. Each starts as the identity, and only RL trains it.

    The fused features U are returned as patches [B or B*P, S, D] plus a shift [B, P, D] that all patches get.
    """

    def __init__(self, config: Config) -> None:
        super().__init__()
        self.kind, self.alpha = config.fusion, config.alpha
        if self.kind != "none":
            self.expand = nn.Linear(len(config.objectives), config.width)
        if self.kind == "pvf":
            self.attention = Attention(config)
            _zero(self.attention.out)
        elif self.kind == "concat":
            self.merge = _zero(nn.Linear(2 * config.width, config.width))
            nn.init.eye_(self.merge.weight)
            nn.init.zeros_(self.expand.weight)
        elif self.kind in ("add", "mul"):
            _zero(self.expand)

    def inputs(self, encoded: Tensor, preference: Tensor) -> tuple[Tensor, Tensor]:
        """PVF can only weigh the patches anew. So it reads how they differ, at unit scale, and not what they share."""
        differences = encoded - encoded.mean(1, keepdim=True)
        scale = (differences.square().mean((1, 2), keepdim=True) + 1e-4).rsqrt()
        return differences * scale, PREFERENCE_GAIN * (preference - 1 / preference.shape[2])

    def forward(self, encoded: Tensor, preference: Tensor) -> tuple[Tensor, Tensor]:
        no_shift = encoded.new_zeros(*preference.shape[:2], encoded.shape[2])
        if self.kind == "none":
            return encoded, no_shift
        weighed, preference = self.inputs(encoded, preference)
        expanded = self.expand(preference)  # [B, P, D]
        if self.kind == "pvf":  # the rows of Eq. 4's P are all the same, so one query gives all of H
            return encoded, self.alpha * self.attention(expanded, *self.attention.project(weighed))
        if self.kind == "add":
            return encoded, expanded
        patches, expanded = torch.broadcast_tensors(encoded[:, None], expanded[:, :, None])  # [B, P, S, D]
        fused = patches * (1 + expanded) if self.kind == "mul" else self.merge(torch.cat([patches, expanded], -1))
        return fused.flatten(0, 1), no_shift


def _zero(layer: nn.Linear) -> nn.Linear:
    for parameter in layer.parameters():
        nn.init.zeros_(parameter)
    return layer


class DecoderLayer(nn.Module):
    def __init__(self, config: Config) -> None:
        super().__init__()
        self.self_norm, self.self_attention = nn.LayerNorm(config.width), Attention(config)
        self.cross_norm, self.cross_attention = nn.LayerNorm(config.width), Attention(config)
        self.feed_forward = feed_forward(config)
        self.dropout = nn.Dropout(config.dropout)

    def forward(self, x: Tensor, keys: Tensor, values: Tensor, condition: Tensor, cache: Cache | None) -> Tensor:
        """x is [B*P, beams, T, D], and this layer's condition [B*P, 1, 1, D]."""
        x = x + self.dropout(self.self_attention.causal(self.self_norm(x), cache))
        # All the rows of an image go on the query axis, so its keys and values are never copied.
        seen = attend(self.cross_attention.query(self.cross_norm(x)), keys, values) + condition
        x = x + self.dropout(self.cross_attention.out(seen))
        return x + self.dropout(self.feed_forward(x))


class Decoder(nn.Module):
    """Eq. 6: tokens [R, T] to the logits of the next ones [R, T, vocabulary]."""

    positions: Tensor

    def __init__(self, config: Config, longest: int) -> None:
        super().__init__()
        size = len(config.vocabulary) + 1
        self.embed = nn.Embedding(size, config.width)
        nn.init.normal_(self.embed.weight, std=config.width**-0.5)
        self.register_buffer("positions", sinusoids(longest, config.width), persistent=False)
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
        beams = tokens.reshape(memory.condition.shape[0], -1, length)  # those that share a condition
        x = self.dropout(self.embedded(beams) + positions)
        for i, layer in enumerate(self.layers):
            x = layer(
                x, memory.keys[i], memory.values[i], memory.condition[:, i : i + 1], caches[i] if caches else None
            )
        return self.out(self.norm(x).reshape(*tokens.shape, -1))


# ---- The head: what may be said ----


class Scores(NamedTuple):
    """Before calibration."""

    verdicts: Tensor  # [B, K, 2]: each map's soft maximum, and a look at the whole chest, which sees size and spread
    details: Tensor  # [B, K, 3, 3]: of each side, zone and size, should the finding be there
    maps: Tensor  # [B, K, side, side], of the first view


def chest_areas(side: int) -> Tensor:
    """The patient's right and left, and the upper, middle and lower zones, as each patch's share [S, 5]."""

    def between(start: float, stop: float) -> Tensor:
        return (torch.arange(side + 1) / side).clamp(start, stop).diff()

    halves = [torch.outer(between(0, 1), between(*columns)) for columns in ((0, 0.5), (0.5, 1))]
    zones = [torch.outer(between(*rows), between(0, 1)) for rows in ((0, 0.35), (0.35, 0.55), (0.55, 1))]
    return torch.stack(halves + zones, dim=2).flatten(0, 1)


class Head(nn.Module):
    """A map, a probability and the details of each finding. rrg.training.fitting settles its buffers."""

    SURE = (1.5, 2.5, 2.5)  # a side, a zone or a size is given if it is this much likelier than the next

    slope: Tensor  # [K]: with the offset, what makes a score log-odds
    offset: Tensor
    detail_slope: Tensor  # [K, 3, 1]: the same for its details. At 0, that kind is never given
    detail_offset: Tensor
    thresholds: Tensor  # [K, M]: each objective's log-odds from which a finding is stated. The preference mixes them
    doubts: Tensor  # the same, from which it is not denied
    ceiling: Tensor  # [K]: a site may lower this in an export, to state a finding sooner at every preference
    urgent: Tensor  # [K]: from here a study is to be read first, and the finding is never denied
    parents: Tensor
    areas: Tensor

    def __init__(self, config: Config, channels: int, side: int) -> None:
        super().__init__()
        count, self.views, self.side, self.grid = len(FINDINGS), config.views, side, min(3, side)
        self.centred = Centred(channels)
        self.local = _zero(nn.Linear(channels, count))
        self.whole = _zero(nn.Linear(config.views * self.grid**2 * channels, count))
        self.extent = _zero(nn.Linear(channels, count))
        for layer in (self.local, self.whole):
            nn.init.constant_(layer.bias, -2.0)  # findings are rare
        self.position = nn.Parameter(torch.zeros(count, side, side))
        self.usual = nn.Parameter(torch.zeros(count, 3, 3))
        self.words = nn.Parameter(torch.zeros(len(config.vocabulary) + 1, count)) if config.indication else None
        shapes = {
            "offset": [count],
            "detail_slope": [count, 3, 1],
            "detail_offset": [count, 3, 3],
        }
        for name, shape in (shapes | dict.fromkeys(["thresholds", "doubts"], [count, len(config.objectives)])).items():
            self.register_buffer(name, torch.zeros(shape))
        self.register_buffer("slope", torch.ones(count))
        self.register_buffer("urgent", torch.full((count,), NEVER))
        self.register_buffer("ceiling", torch.full((count,), NEVER), persistent=False)
        self.register_buffer("areas", chest_areas(side), persistent=False)
        parents = torch.tensor([FINDINGS.index(FURTHER.get(name) or name) for name in FINDINGS])
        self.register_buffer("parents", parents, persistent=False)

    def settle(self, **fitted: Tensor) -> None:
        for name, values in fitted.items():
            self.get_buffer(name).copy_(values)

    def forward(self, features: Tensor, indication: Tensor | None = None) -> Scores:
        patches = self.centred(features).unflatten(1, (self.views, -1))  # [B, V, side * side, channels]
        # Where a finding usually lies is the same on both sides, so it cannot pick one.
        maps = (
            self.local(patches).float().permute(0, 3, 1, 2)
            + (self.position + self.position.flip(2)).flatten(1)[:, None]
        )
        peaks = maps.flatten(2).logsumexp(2) - math.log(self.views * self.side**2)
        # Scaled down, or under Adam a wide backbone's scores would jump at each step.
        whole = self.whole(pool(patches, self.grid).flatten(1) * 12 * self.whole.in_features**-0.5).float()
        verdicts = torch.stack([peaks, whole], dim=2)
        if self.words is not None and indication is not None:
            verdicts = verdicts + (self.words[indication] * (indication != END)[..., None]).sum(1)[..., None]

        first = maps[:, :, 0]
        shares = (first.softmax(2)[..., None] * self.areas).sum(2)
        right, left, *zones = ((shares + 1e-9).log() + first.logsumexp(2, keepdim=True)).unbind(2)
        extent = self.extent(patches[:, 0].mean(1)).float()
        # The odds of both sides are the product of each one's.
        details = torch.stack([right, left, right + left, *zones, -extent, 0 * extent, extent], dim=2)
        return Scores(verdicts, details.unflatten(2, (3, 3)) + self.usual, first.unflatten(2, (self.side, self.side)))

    def log_odds(self, scores: Scores) -> Tensor:
        """[B, K]. A pacemaker is never likelier than a support device."""
        log_odds = self.slope * scores.verdicts.mean(2) + self.offset
        return log_odds.minimum(log_odds[:, self.parents])

    def calls(self, log_odds: Tensor, preference: Tensor) -> Tensor:
        """[B, P, K], each UNLIKELY, UNDECIDED, POSSIBLE or LIKELY."""
        thresholds, doubts = ((preference[:, :, None] * edge).sum(3) for edge in (self.thresholds, self.doubts))
        possible = thresholds.clamp(max=0).minimum(self.ceiling)
        undecided = doubts.minimum(self.urgent).minimum(possible)
        return sum(
            ((log_odds[:, None] >= edge).long() for edge in (undecided, possible)), (log_odds[:, None] >= 0).long()
        )

    def sure_details(self, scores: Scores) -> Tensor:
        """[B, K, 3], as the codes of rrg.core.phrasebook.Details."""
        logits = self.detail_slope * scores.details + self.detail_offset
        lead = logits - torch.maximum(logits[..., [1, 2, 0]], logits[..., [2, 0, 1]])
        is_sure = lead > lead.new_tensor(self.SURE).log()[:, None]
        return (is_sure * lead.new_tensor([1, 2, 3])).sum(3).long()


class Familiarity(nn.Module):
    """How far [B] the first view is from the training images, by a Gaussian of low rank. 1 is the limit.

    It reads what lies where, on a coarse grid. The mean of all patches would rather tell hospitals apart than views.
    """

    GRID, RANK = 3, 64
    FAR = 1.3  # sound radiographs of other hospitals stay below this, so past it an image is refused

    centre: Tensor
    usual: Tensor  # the directions in which training images vary most, each as long as is discounted along it
    limit: Tensor

    def __init__(self, config: Config, channels: int, side: int) -> None:
        super().__init__()
        self.views, size = config.views, min(self.GRID, side) ** 2 * channels
        self.register_buffer("centre", torch.zeros(size))
        self.register_buffer("usual", torch.zeros(size, self.RANK))
        self.register_buffer("limit", torch.tensor(NEVER))

    def summary(self, features: Tensor) -> Tensor:
        return pool(features.unflatten(1, (self.views, -1))[:, 0], self.GRID).flatten(1)

    def fit(self, seen: Tensor, unseen: Tensor) -> None:
        """From the summaries of training and of validation images."""
        self.centre.copy_(seen.mean(0))
        offsets = (seen - self.centre).double()
        squares, mixes = (x.flip(-1)[..., : self.RANK] for x in torch.linalg.eigh(offsets @ offsets.T))
        # Each direction's variance is raised by the mean of all, as few images leave most directions unexplored.
        floor = offsets.square().sum() / offsets.shape[1] + 1e-12
        self.usual.zero_()[:, : len(squares)] = offsets.T @ mixes / (squares + floor).sqrt()
        self.limit.fill_(max(self.past_most(self.distance(images)) for images in (seen, unseen)))

    @staticmethod
    def past_most(distances: Tensor) -> Tensor:
        """What about one in a hundred passes. That quantile itself would hang on one or two odd images."""
        return distances.median().lerp(distances.quantile(0.9), 2.3) + 1e-6

    def distance(self, summary: Tensor) -> Tensor:
        offset = summary - self.centre
        return (offset.square().sum(1) - (offset @ self.usual).square().sum(1)).clamp(min=0).sqrt()

    def forward(self, features: Tensor) -> Tensor:
        return self.distance(self.summary(features)) / self.limit


# ---- The phrasebook: how it may be said ----


def _key(finding: Any, hedged: Any, side: Any, zone: Any, size: Any) -> Any:
    """What a statement says, as one number."""
    return (((finding * 2 + hedged) * 4 + side) * 4 + zone) * 4 + size


def _table(names: Sequence[str], sets: Iterable[Sequence[str]]) -> Tensor:
    """[names, sets]: 1 where the set has the name."""
    return torch.tensor([[name in own for name in names] for own in sets]).T.float().contiguous()


class Phrasebook(nn.Module):
    """Keeps a draft to whole sentences that the head permits: each finding that it calls, then some denials.

    Each sentence has a cost, and only the cheapest may come next. The end of the draft and the start of its impression
    are sentences too, of one token. A row's state has, for each sentence that agrees with its words so far, the next
    token plus 1; then the topics that it has covered; then how far it is into its sentence, and into the draft.
    """

    STATEMENT, DENIAL, LONG_DENIAL, INCONCLUSIVE, EARLY_END, OUT = 0, 1, 2, 3, 4, 16  # a later end costs as a denial

    keys: Tensor  # [N]: what each states, or -1
    nearest: Tensor  # for each key, the one in the book that gives most of its details
    states: Tensor  # [N]: the finding of each key
    kinds: Tensor  # [K, K]: 1 where the first is a kind of the second
    denies: Tensor  # [K, N]
    otherwise: Tensor  # [N]
    first_costs: Tensor  # [N]
    marks: Tensor  # [N, topics]: what each covers
    costs: Tensor  # [topics, N]: what a covered topic adds
    latest: Tensor  # [N]: the length of the draft up to which each fits
    tokens: Tensor  # [the longest + 1, N], plus 1
    effects: Tensor  # [vocabulary, 2]: whether a token ends a sentence, and whether the topics stay covered

    def __init__(self, config: Config, vocabulary: Vocabulary) -> None:
        super().__init__()
        book = [Phrase(""), *[Phrase(SEPARATOR)] * vocabulary.has_parts, *config.phrasebook]
        rows = [vocabulary.known(one.text.split()) or [END] for one in book]
        for name, table in (self._meanings(book) | self._order(book, rows, config.max_length, vocabulary)).items():
            self.register_buffer(name, table, persistent=False)
        self.sizes = [len(book), len(self.costs), 1, 1]
        # Only what a section owes can take a draft past max_length: its findings, or else one sentence.
        longest = {one.states: one.text.count(" ") + 1 for one in sorted(book, key=lambda one: one.text.count(" "))}
        section = max(longest.pop(""), sum(longest.values())) + 1
        self.longest = max(config.max_length, section) + section * vocabulary.has_parts

    @staticmethod
    def _meanings(book: Sequence[Phrase]) -> dict[str, Tensor]:
        states = [FINDINGS.index(one.states or FINDINGS[0]) for one in book]
        keys = [_key(k, one.hedged, *one.details) if one.states else -1 for k, one in zip(states, book, strict=True)]
        known, every = set(keys), product(range(len(FINDINGS)), (0, 1), *[range(4)] * 3)
        lessened = ((_key(k, hedged, *less) for less in Details(*codes).lessened()) for k, hedged, *codes in every)
        return {
            "keys": torch.tensor(keys),
            "nearest": torch.tensor([next(filter(known.__contains__, some), -2) for some in lessened]),
            "states": torch.tensor(states),
            "kinds": _table(FINDINGS, ([FURTHER.get(name, "")] for name in FINDINGS)).T.contiguous(),
            "denies": _table(FINDINGS, (one.denies for one in book)),
            "otherwise": torch.tensor([one.otherwise for one in book]).float(),
        }

    def _order(
        self, book: Sequence[Phrase], rows: list[list[int]], max_length: int, vocabulary: Vocabulary
    ) -> dict[str, Tensor]:
        """Two more topics say that the section has a sentence, and that it is the impression."""
        closers, topics = 1 + vocabulary.has_parts, sorted({topic for one in book for topic in one.topics})
        marks = F.pad(_table(topics, (one.topics for one in book)), (0, 0, 0, 2))
        costs, begun, impression = self.OUT * marks, -2, -1
        first = [self.STATEMENT if one.states else self.DENIAL if one.denies else self.INCONCLUSIVE for one in book]
        first[:closers] = [self.EARLY_END] * closers
        marks[begun, closers:], costs[begun, :closers] = 1, self.DENIAL - self.EARLY_END
        if vocabulary.has_parts:  # the draft cannot end before its impression, nor have two
            first[0] += self.OUT
            marks[impression, 1], costs[impression, 0], costs[impression, 1] = 1, -self.OUT, self.OUT
        latest = [max_length - len(row) if one.denies else -BARRED for one, row in zip(book, rows, strict=True)]
        return {
            "first_costs": torch.tensor(first).float(),
            "marks": marks.T.contiguous(),
            "costs": costs,
            "latest": torch.tensor(latest).float(),
            "tokens": nn.utils.rnn.pad_sequence([torch.tensor([*row, -1.0]) + 1 for row in rows]),
            "effects": torch.tensor(
                [[t in ("", ".", SEPARATOR), t != SEPARATOR] for t in ("", *vocabulary.tokens)]
            ).float(),
        }

    def brief(self, calls: Tensor, details: Tensor) -> Tensor:
        """Each sentence's first cost [B, P, N], for the head's calls [B, P, K] and details [B, K, 3]."""
        stated, undecided = (calls >= POSSIBLE).float(), (calls == UNDECIDED).float()
        findings = torch.arange(len(FINDINGS), device=calls.device)
        owed = self.nearest[_key(findings, (calls < LIKELY).long(), *details[:, None].unbind(3))]
        owed = owed.where(stated > stated @ self.kinds, -2)  # a further finding takes its general word's place
        is_true = (undecided @ self.denies == 0) & ((stated @ self.denies).clamp(max=1) == self.otherwise)
        permitted = (owed[..., self.states] == self.keys) | (is_true & (self.keys < 0))
        return self.first_costs + self.OUT * (~permitted).float()

    def forward(self, tokens: Tensor, state: Tensor, brief: Tensor) -> tuple[Tensor, Tensor]:
        """Which tokens may follow `tokens` [R], as booleans [R, vocabulary], and the next state. The first is all 0."""
        following, covered, position, length = state.split(self.sizes, dim=1)
        ended, kept = self.effects.index_select(0, tokens).split(1, dim=1)
        agreeing = (following == tokens[:, None].float() + 1).float()
        covered, length = (covered * kept).maximum(ended * self.marks.index_select(0, agreeing.argmax(1))), length + 1
        costs = ((covered @ self.costs).unflatten(0, (brief.shape[0], -1)) + brief[:, None]).flatten(0, 1)
        costs = costs + (length > self.latest).float()
        opening = (costs < costs.amin(1, keepdim=True) + ended).float()  # none in mid-sentence
        position = (position + 1).clamp(max=len(self.tokens) - 1)
        following = agreeing * self.tokens.index_select(0, position[:, 0].long()) + opening * self.tokens[0]
        allowed = following.new_zeros(tokens.shape[0], len(self.effects) + 1).scatter(1, following.long(), following)
        return allowed[:, 1:] > 0, torch.cat([following, covered, position * (1 - ended), length], dim=1)


# ---- The whole ----

State = Tensor | None  # a phrasebook's


def _rows(state: State, rows: Tensor) -> State:
    return None if state is None else state.index_select(0, rows)


class Samples(NamedTuple):
    ids: Tensor  # [R, T], padded with END
    allowed: Tensor | None  # [R, T, vocabulary]: the tokens among which a phrasebook let each be drawn


class MPO(nn.Module):
    """The report generator of Eq. 1. `origin` says how it was trained, and is stored with it."""

    FORMAT = 4  # of its checkpoint

    barred: Tensor

    def __init__(self, config: Config, origin: dict[str, Any] | None = None) -> None:
        super().__init__()
        self.config, self.origin = config, origin or {}
        self.vocabulary = Vocabulary(config.vocabulary)
        self.phrasebook = Phrasebook(config, self.vocabulary) if config.phrasebook else None
        self.longest = self.phrasebook.longest if self.phrasebook else config.max_length  # tokens in a draft
        self.extractor = VisualExtractor(config)
        self.encoder = Encoder(config, self.extractor.channels)
        self.decoder = Decoder(config, self.longest)
        self.fusion = Fusion(config)
        self.findings: Any = Head(config, self.extractor.channels, self.extractor.side) if self.phrasebook else None
        self.familiarity: Any = Familiarity(config, self.extractor.channels, self.extractor.side)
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

    def heeded(self, preference: Tensor) -> Tensor:
        """A model without fusion is blind to the preference."""
        return torch.full_like(preference, 1 / preference.shape[2]) if self.config.fusion == "none" else preference

    def judge(self, features: Tensor, preference: Tensor, indication: Tensor | None = None) -> dict[str, Tensor]:
        """What the head makes of the 13 observations, by the names of an export's outputs; and the decoder's brief."""
        if not self.phrasebook:
            return {}
        scores = self.findings(features, indication)
        log_odds = self.findings.log_odds(scores)
        calls = self.findings.calls(log_odds, self.heeded(preference))
        return {
            "findings": log_odds[:, :NO_FINDING].sigmoid(),
            "maps": scores.maps[:, :NO_FINDING],
            "calls": calls[..., :NO_FINDING],
            "brief": self.phrasebook.brief(calls, self.findings.sure_details(scores)).flatten(0, 1),
        }

    def see(self, features: Tensor, preference: Tensor, indication: Tensor | None = None) -> dict[str, Tensor]:
        """That, and how unlike the training images each study is."""
        seen = self.judge(features, preference, indication)
        return seen | ({"unfamiliarity": self.familiarity(features)} if self.familiarity else {})

    def fuse(self, features: Tensor, preference: Tensor, indication: Tensor | None, brief: Tensor | None) -> Memory:
        """Eq. 3 to 5."""
        words = None
        if self.config.indication:
            words = self.decoder.embedded(
                self.indication_ids([""] * len(features)) if indication is None else indication
            )
        patches, added = self.fusion(self.encoder(features, words), self.heeded(preference))
        attentions = [cast(DecoderLayer, layer).cross_attention for layer in self.decoder.layers]
        keys, values = zip(*(attention.project(patches) for attention in attentions), strict=True)
        # What is added to all patches cancels in the softmax over their keys, and leaves only a bias on their values.
        bias = torch.stack([F.linear(added, attention.value.weight) for attention in attentions], dim=2)
        condition = bias.flatten(0, 1)[:, :, None].float()
        return Memory([k.contiguous() for k in keys], [v.contiguous() for v in values], condition, brief)

    def encode(self, features: Tensor, preference: Tensor, indication: Tensor | None = None) -> Memory:
        """All the work before decoding, for preferences [B, P, M]. The head judges in fp32, as in an export."""
        with torch.no_grad(), torch.autocast(self.device.type, enabled=False):
            brief = self.judge(features.float(), preference, indication).get("brief")
        return self.fuse(features, preference, indication, brief)

    def forward(self, memory: Memory, targets: Tensor) -> Tensor:
        """Teacher forcing: the logits [R, T, vocabulary] for each of the tokens `targets` [R, T]."""
        return self.decoder(F.pad(targets[:, :-1], (1, 0), value=END), memory).float()

    def policy(self, logits: Tensor, allowed: Tensor | None) -> Tensor:
        """Log-probabilities, over the tokens that may be written."""
        return (logits + self.barred if allowed is None else logits.where(allowed, BARRED)).log_softmax(-1)

    def advance(
        self, tokens: Tensor, memory: Memory, caches: Sequence[Cache], state: State
    ) -> tuple[Tensor, Tensor | None, State]:
        """One more token for each row: the logits of the next, those that the phrasebook allows, and its new state."""
        logits = self.decoder(tokens[:, None], memory, caches)[:, 0].float()
        return logits, *(self.phrasebook(tokens, state, memory.brief) if self.phrasebook else (None, state))

    def start(self, memory: Memory, rows: int, kind: type[Cache] = Cache) -> tuple[list[Cache], State]:
        """Each layer's empty cache, and the phrasebook's state."""
        _, heads, _, depth = memory.keys[0].shape
        empty = memory.keys[0].new_empty(rows, heads, 0, depth)
        state = torch.zeros(rows, sum(self.phrasebook.sizes), device=self.device) if self.phrasebook else None
        return [kind(empty, empty) for _ in self.decoder.layers], state

    @torch.no_grad()
    def sample(self, memory: Memory, count: int, greedy: bool = False) -> Samples:
        """`count` reports for each image and preference."""
        rows = torch.arange(len(memory.condition) * count, device=self.device)  # those still decoded
        drawn, masks = rows.new_full((len(rows), self.longest), END), []
        tokens, ended = drawn[:, 0], torch.zeros_like(rows, dtype=torch.bool)
        caches, state = self.start(memory, len(rows), ReservedCache)
        for length in range(1, self.longest + 1):
            logits, allowed, state = self.advance(tokens, memory, caches, state)
            log_probs = self.policy(logits, allowed)
            tokens = (log_probs.argmax(1) if greedy else draw(log_probs)).masked_fill(ended, END)
            drawn[rows, length - 1], ended = tokens, tokens == END
            if allowed is not None:
                masks.append(allowed.new_ones(len(drawn), allowed.shape[1]).index_put((rows,), allowed))
            if length % 4:  # looking makes the host wait for the GPU, so look seldom
                continue
            (going,) = (~ended).nonzero(as_tuple=True)
            if not len(going):
                break
            if len(going) <= 0.7 * len(rows):  # dropping copies the others' keys and values, so wait until it pays
                memory, caches = memory.select(going, len(rows)), [cache.select(going) for cache in caches]
                rows, tokens, ended, state = rows[going], tokens[going], ended[going], _rows(state, going)
        return Samples(drawn[:, :length], torch.stack(masks, dim=1) if masks else None)

    def step(
        self, tokens: Tensor, parents: Tensor, memory: Memory, past: Sequence[Cache], state: State
    ) -> tuple[Tensor, Tensor, list[Cache], State]:
        """One step of beam search, as rrg.core.search.Stepper describes it. This is the exported step graph."""
        caches = [cache.select(parents) for cache in past]
        logits, allowed, state = self.advance(tokens, memory, caches, _rows(state, parents))
        best = self.policy(logits, allowed).topk(min(MAX_BEAM, len(self.vocabulary)))
        return best.values, best.indices, caches, state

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
        return beam_search(stepper, len(inputs), len(weights), beam, self.longest)

    def _check(self, inputs: Tensor) -> None:
        if inputs.ndim == 3 and inputs.shape[2] == self.extractor.channels and inputs.is_floating_point():
            return  # cached features
        views, size = self.config.views, self.config.preprocessing.size
        if inputs.ndim != 4 or (self.phrasebook and inputs.shape[1:] != (views, size, size)):
            raise UserError(f"the model takes pixels [studies, {views}, {size}, {size}], not {list(inputs.shape)}")
        low, high = inputs.min().item(), inputs.max().item()
        if not 0 <= low <= high <= 255 or (inputs.is_floating_point() and high <= 1):
            raise UserError(f"pixels are grey values from 0 to 255, but these run from {low:.3g} to {high:.3g}")

    @property
    def description(self) -> dict[str, Any]:
        """All but the tensors."""
        return {"format": self.FORMAT, "config": asdict(self.config), "origin": self.origin}

    @classmethod
    def described(cls, description: dict[str, Any]) -> "MPO":
        """With random weights."""
        fields = with_tuples(description["config"])
        fields["preprocessing"] = Preprocessing(**fields["preprocessing"])
        if description["format"] < MPO.FORMAT:
            from rrg.earlier import earlier_model

            return earlier_model(description["format"], fields, description["origin"])
        fields["phrasebook"] = tuple(map(Phrase.from_json, fields["phrasebook"]))
        return cls(Config(**fields), description["origin"])

    def altered(self, with_head: bool, **changes: Any) -> "MPO":
        """A model of this kind, with random weights."""
        config = replace(self.config, **changes)
        return MPO(config if with_head else replace(config, phrasebook=()), self.origin)

    def restore(self, tensors: dict[str, Tensor]) -> None:
        self.load_state_dict(current_names(self.extractor.network, tensors))

    def save(self, path: str | Path) -> None:
        write_tensors(Path(path), lasting_names(self.extractor.network, self.state_dict()), self.description)

    @classmethod
    def load(cls, path: str | Path) -> "MPO":
        """The model of a checkpoint, on the CPU and in evaluation mode."""
        description = read_checkpoint_description(Path(path))
        tensors, _ = read_tensors(Path(path), MPO.FORMAT)
        if spoilt := [name for name, tensor in tensors.items() if not tensor.isfinite().all()]:
            raise UserError(
                f"{path} holds NaN or infinity in {spoilt[0]}; use an earlier checkpoint, or train it again"
            )
        try:
            model = cls.described(description)
            model.restore(tensors)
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
        self.past = model.start(self.memory, len(inputs) * len(preferences))

    def step(self, tokens: np.ndarray, parents: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        last, rows = (torch.as_tensor(array, device=self.model.device) for array in (tokens, parents))
        log_probs, ids, caches, state = self.model.step(last, rows, self.memory, *self.past)
        self.past = caches, state
        return log_probs.cpu().numpy(), ids.cpu().numpy()

    def keep(self, images: np.ndarray) -> None:
        rows = torch.as_tensor(np.flatnonzero(images), device=self.model.device)
        self.memory = self.memory.map(lambda x: x.unflatten(0, (len(images), -1)).index_select(0, rows).flatten(0, 1))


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

IN_MODEL = "extractor.network."  # how the names of the backbone's tensors start


def read_checkpoint_description(path: Path) -> dict[str, Any]:
    description = read_description(path, MPO.FORMAT)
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
