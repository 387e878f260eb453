"""A model's parts as ONNX graphs, which join where their ports have the same name. The shapes are those of mpo.py."""

import copy
import logging
import warnings
from collections.abc import Callable
from typing import NamedTuple, cast

import torch
import torch.nn.functional as F
from onnx import ModelProto
from onnx.utils import Extractor
from torch import Tensor, nn

from mpo import MPO, Attention, Cache, Memory

Tensors = dict[str, Tensor]

OPSET = 18
TUNABLE = ("findings.ceiling", "findings.urgent")  # a tuned export finds these tensors by name, and sets them
AXES = {  # the axes of any size, by an input's name or its first word
    **dict.fromkeys(["pixels", "features", "indication"], {0: "batch"}),
    "preference": {0: "batch", 1: "preferences"},
    **dict.fromkeys(["tokens", "parents"], {0: "rows"}),
    **dict.fromkeys(["condition", "brief"], {0: "searches"}),
    "cross": {0: "groups"},
    "past": {0: "past_rows", 2: "length"},
    "past_state": {0: "past_rows"},
}


class Parts(NamedTuple):
    """The head and the choice stay fp32 in every precision, so that the text follows the probabilities exactly."""

    backbone: ModelProto
    head: ModelProto | None
    encoder: ModelProto
    decoder: ModelProto  # a step as far as its logits
    choice: ModelProto  # the rest of it: the phrasebook, and the best tokens


def backbone(model: MPO, pixels: Tensor) -> Tensors:
    return {"features": model.features(pixels)}


def encoder(model: MPO, features: Tensor, preference: Tensor, **optional: Tensor) -> Tensors:
    memory = model.fuse(features, preference, optional.get("indication"), optional.get("brief"))
    return {"condition": memory.condition} | by_layer("cross", memory.keys, memory.values)


def decoder(model: MPO, tokens: Tensor, parents: Tensor, condition: Tensor, **more: Tensor) -> Tensors:
    def each(kind: str) -> list[Tensor]:
        return [more[f"{kind}_{layer}"] for layer in range(model.config.layers)]

    memory = Memory(each("cross_key"), each("cross_value"), condition, more.get("brief"))
    past = list(map(Cache, each("past_key"), each("past_value")))
    outputs: Tensors = {}
    with model.decoder.register_forward_hook(lambda _, __, logits: outputs.update(logits=logits)):
        step = model.step(tokens, parents, memory, past, more.get("past_state"))
    outputs["log_probs"], outputs["candidates"], caches, state = step
    outputs |= by_layer("present", [cache.keys for cache in caches], [cache.values for cache in caches])
    return outputs if state is None else outputs | {"present_state": state}


def by_layer(kind: str, keys: list[Tensor], values: list[Tensor]) -> Tensors:
    halves = {"key": keys, "value": values}
    return {f"{kind}_{half}_{layer}": halves[half][layer] for layer in range(len(keys)) for half in halves}


class FusedStep(nn.Module):
    """Attention.causal for one token in fewer nodes: a step's tensors are so small that each node's cost counts."""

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


@torch.no_grad()
def trace_parts(model: MPO) -> Parts:
    """The example sizes differ and are above 1, or the exporter would tie them together or fix them."""
    config, size = model.config, model.config.preprocessing.size
    pixels = {"pixels": torch.zeros(2, config.views, size, size, dtype=torch.uint8)}
    backbone_graph, features = trace(model, backbone, pixels)

    inputs = features | {"preference": torch.ones(2, 3, len(config.objectives))}
    if config.indication:
        inputs["indication"] = torch.ones(2, config.indication, dtype=torch.int64)
    head_graph, seen = trace(model, type(model).see, inputs) if model.findings or model.familiarity else (None, {})
    brief = {"brief": seen["brief"]} if "brief" in seen else {}  # for the phrasebook, or an earlier model's encoder
    encoder_graph, memory = trace(model, encoder, inputs | ({} if model.phrasebook else brief))

    model = copy.deepcopy(model, memo={id(model.extractor): None})
    for layer in model.decoder.layers:
        layer.self_attention = FusedStep(cast(Attention, layer.self_attention))
    rows = dict.fromkeys(["tokens", "parents"], torch.zeros(30, dtype=torch.int64))
    cross = {name: x[:2] for name, x in memory.items() if name != "condition"}  # some fusions give one for each search
    past = [torch.zeros(7, config.heads, model.longest - 1, config.width // config.heads)] * config.layers
    inputs = rows | memory | cross | by_layer("past", past, past)
    state = brief | {"past_state": torch.zeros(7, sum(model.phrasebook.sizes))} if model.phrasebook else {}
    step, outputs = trace(model, decoder, inputs | state)
    rounded, cut = ["logits", *by_layer("present", past, past)], Extractor(step).extract_model
    choice = cut(["logits", *rows, *state], [name for name in outputs if name not in rounded])
    return Parts(backbone_graph, head_graph, encoder_graph, cut([*inputs], rounded), choice)


def trace(model: nn.Module, part: Callable[..., Tensors], example: Tensors) -> tuple[ModelProto, Tensors]:
    """The graph of `part(model, **example)`, and what that returns."""

    class Graph(nn.Module):
        def __init__(self) -> None:
            super().__init__()
            self.model = model

        def forward(self, inputs: Tensors) -> Tensors:
            return part(self.model, **inputs)

    graph, example = Graph().eval(), {name: x.clone() for name, x in example.items()}  # or equal inputs become one
    outputs = graph(example)
    for chatty in ("torch.onnx", "onnxscript", "onnx_ir"):
        logging.getLogger(chatty).setLevel(logging.ERROR)
    with warnings.catch_warnings(action="ignore"):
        program = torch.onnx.export(
            graph,
            kwargs={"inputs": example},
            input_names=list(example),
            output_names=list(outputs),
            dynamic_shapes={"inputs": {name: AXES.get(name) or AXES[name.split("_")[0]] for name in example}},
            opset_version=OPSET,
            optimize=False,
            verbose=False,
        )
        assert program is not None
        traced = program.model.graph
        tunable = {one: one.const_value for name, one in traced.initializers.items() if name.endswith(TUNABLE)}
        for one in tunable:  # so that no constant is folded into it, nor it into another
            traced.inputs.append(traced.initializers.pop(str(one.name)))
            one.const_value = None
        program.optimize()
        for one, value in tunable.items():
            traced.inputs.remove(one)
            one.const_value = value
            traced.register_initializer(one)
    proto = program.model_proto
    for node in proto.graph.node:
        del node.metadata_props[:]  # stack traces, with this machine's paths
    return proto, outputs
