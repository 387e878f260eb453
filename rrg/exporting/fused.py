"""The decoder's self-attention in fewer nodes. A step's tensors are so small that each node's fixed cost counts."""

import copy
from typing import cast

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from mpo import MPO, Attention, Cache


class FusedStep(nn.Module):
    """Attention.causal for one token. One product gives the scaled query, the key and the value, with no transposes."""

    def __init__(self, attention: Attention) -> None:
        super().__init__()
        query, key, value = attention.query, attention.key, attention.value
        self.heads, self.depth, self.out = attention.heads, query.out_features // attention.heads, attention.out
        scale = self.depth**-0.5  # in the weights, as onnxruntime's quick kernel for one row takes no factor
        self.weight = nn.Parameter(torch.cat([query.weight * scale, key.weight, value.weight]))
        self.bias = nn.Parameter(torch.cat([query.bias * scale, key.bias, value.bias]))

    def causal(self, x: Tensor, cache: Cache) -> Tensor:
        projected = F.linear(x, self.weight, self.bias).reshape(-1, 3 * self.heads, 1, self.depth)
        query, key, value = projected.chunk(3, dim=1)
        cache.extend(key, value)
        mixed = (query @ cache.keys.transpose(2, 3)).softmax(-1) @ cache.values
        return self.out(mixed.reshape(x.shape))


def with_fused_steps(model: MPO) -> MPO:
    """A copy for tracing MPO.step, and good for nothing else."""
    model = copy.deepcopy(model, memo={id(model.extractor): None})
    for layer in model.decoder.layers:
        layer.self_attention = FusedStep(cast(Attention, layer.self_attention))
    return model
