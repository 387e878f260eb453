"""The files' graphs: the parts joined, and for report.onnx the beam search as a Loop around the decoder.

This is the only second copy of the search. export.py and the tests hold it to the first.
"""

import copy
import json
from collections.abc import Sequence
from string import Template
from typing import Any

import numpy as np
from onnx import GraphProto, ModelProto, NodeProto, TensorProto, compose, helper, numpy_helper, parser

from rrg.core.observations import NO_FINDING
from rrg.exporting.tracing import Parts
from rrg.runtime.exported import SEEN, Description

_PORTS_STAY: dict[str, Any] = dict.fromkeys(["rename_inputs", "rename_outputs", "rename_value_infos"], False)

# Before the loop. Every study starts with `beam` rows, and only the first is open.
_START = Template("""
start (uint8[batch, $views, $size, $size] pixels, float[batch, $objectives] preference)
    => (int64[batch, $max_length] tokens, float[batch] score)
<int64[1] axis0 = {0}, int64[1] axis1 = {1}, int64[1] flat = {-1}, int64[2] column = {-1, 1},
 int64[1] beam = {$beam}, int64[1] limit = {$max_length}, int64[2] by_pair = {-1, $pairs},
 int64 width = {$beam}, int64 steps = {$max_length},
 int64 zero = {0}, int64 one = {1}, float never = {-1e30}, float no_lead = {0}>
{
    preferences = Unsqueeze(preference, axis1)
    batch = Shape<end = 1>(pixels)
    rows = Mul(batch, beam)
    row_count = Squeeze(rows)
    first_rows = Range(zero, row_count, width)
    offsets = Reshape(first_rows, column)
    zeros = Expand(zero, rows)
    beams = Range(zero, width, one)
    closed = Greater(beams, zero)
    first_only = Where(closed, never, no_lead)
    score_shape = Concat<axis = 0>(batch, beam)
    scores0 = Expand(first_only, score_shape)
    history_shape = Concat<axis = 0>(rows, limit)
    history0 = Expand(zero, history_shape)
    best_shape = Concat<axis = 0>(batch, limit)
    best0 = Expand(zero, best_shape)
    best_score_shape = Shape(offsets)
    best_score0 = Expand(never, best_score_shape)
    positions = Range(zero, steps, one)
    last_step = Sub(steps, one)
    go = Less(zero, one)
}
""")

# One turn of the loop, after the decoder has given its log_probs and candidates.
_TURN = """
turn (int64 step, bool going, int64[B, L] best, float[B, 1] best_score,
      int64[R] last_tokens, int64[R] parents, float[B, K] scores, int64[R, L] history)
    => (bool still_going, int64[B, L] next_best, float[B, 1] next_best_score,
        int64[R] next_tokens, int64[R] next_parents, float[B, K] next_scores, int64[R, L] next_history)
{
    best_log_probs = Slice(log_probs, axis0, beam, axis1)
    ids = Slice(candidates, axis0, beam, axis1)
    score_column = Reshape(scores, column)
    row_totals = Add(score_column, best_log_probs)
    totals = Reshape(row_totals, by_pair)
    pair_ids = Reshape(ids, by_pair)
    chosen_scores, chosen = TopK<axis = 1>(totals, beam)
    chosen_ids = GatherElements<axis = 1>(pair_ids, chosen)
    origins = Div(chosen, width)
    parent_rows = Add(offsets, origins)
    next_parents = Reshape(parent_rows, flat)
    next_tokens = Reshape(chosen_ids, flat)
    inherited = Gather(history, next_parents)
    here = Equal(positions, step)
    token_column = Reshape(chosen_ids, column)
    next_history = Where(here, token_column, inherited)

    is_end = Equal(chosen_ids, zero)
    is_last = Equal(step, last_step)
    ended = Or(is_end, is_last)
    ended_scores = Where(ended, chosen_scores, never)
    next_scores = Where(ended, never, chosen_scores)
    winner_score, winner = TopK<axis = 1>(ended_scores, axis1)
    winner_row = Add(offsets, winner)
    winner_rows = Reshape(winner_row, flat)
    winner_ids = Gather(next_history, winner_rows)
    better = Greater(winner_score, best_score)
    next_best = Where(better, winner_ids, best)
    next_best_score = Max(winner_score, best_score)

    lead = Sub(next_scores, next_best_score)
    largest_lead = ReduceMax<keepdims = 0>(lead)
    still_going = Greater(largest_lead, no_lead)
}
"""


def two_graphs(parts: Parts) -> tuple[ModelProto, ModelProto]:
    """encoder.onnx and decoder.onnx."""
    present = [port.name for part in (parts.decoder, parts.choice) for port in part.graph.output]
    outputs = ["log_probs", "candidates", *(name for name in present if name.startswith("present_"))]
    decoder = _joined(parts, ["decoder", "choice"], outputs)
    wanted = [*(port.name for port in decoder.graph.input), *SEEN]
    return _joined(parts, ["backbone", "head", "encoder"], wanted), decoder


def _joined(parts: Parts, names: Sequence[str], outputs: Sequence[str]) -> ModelProto:
    """One graph with those of the outputs that these parts give. Its inputs are those that none of them gives."""
    graph = helper.make_graph([], names[-1], [], [])
    given: dict[str, Any] = {}
    models = {name: part for name in names if (part := getattr(parts, name))}
    for name, part in models.items():
        own = compose.add_prefix_graph(part.graph, f"{name}_", **_PORTS_STAY)
        known = {*given, *(port.name for port in graph.input)}
        graph.input.extend(port for port in own.input if port.name not in known)
        given |= {port.name: port for port in own.output}
        graph.node.extend(own.node)
        graph.initializer.extend(own.initializer)
        graph.value_info.extend(own.value_info)
    graph.output.extend(given[name] for name in outputs if name in given)
    return _model(graph, list(models.values()))


def with_search(encoder: ModelProto, decoder: ModelProto, description: Description) -> ModelProto:
    """report.onnx."""
    sizes = {"size": description.preprocessing.size, "objectives": len(description.objectives)}
    graph = parser.parse_graph(_START.substitute(vars(description) | sizes, pairs=description.beam**2))
    graph.input.extend(encoder.graph.input[2:])  # the indication
    graph.node.extend(_renamed(encoder, preference="preferences", calls="all_calls"))
    graph.initializer.extend(encoder.graph.initializer)
    graph.output.extend(port for port in encoder.graph.output if port.name in SEEN and port.name != "calls")
    if description.sentences:  # those at the one preference
        graph.node.append(helper.make_node("Squeeze", ["all_calls", "axis1"], ["calls"]))
        graph.output.append(helper.make_tensor_value_info("calls", TensorProto.INT64, ["batch", NO_FINDING]))

    turn, carried = parser.parse_graph(_TURN), ["zeros", "zeros", "scores0", "history0"]
    inputs, outputs = [*turn.input], [*turn.output, *decoder.graph.output[2:]]
    for port in decoder.graph.input:
        if port.name.startswith("past_"):  # at first one row, of no length, which all rows continue
            kind = port.type.tensor_type
            shape = [1, *(axis.dim_value for axis in kind.shape.dim[1:])]
            nothing = np.zeros(shape, helper.tensor_dtype_to_np_dtype(kind.elem_type))
            graph.initializer.append(numpy_helper.from_array(nothing, f"no_{port.name}"))
            inputs, carried = [*inputs, port], [*carried, f"no_{port.name}"]
    nodes = [*_renamed(decoder, tokens="last_tokens"), *turn.node]
    body = helper.make_graph(nodes, "turn", inputs, outputs, decoder.graph.initializer)
    results = ["tokens", "final_score", *(f"unused_{index}" for index in range(len(carried)))]
    graph.node.append(helper.make_node("Loop", ["steps", "go", "best0", "best_score0", *carried], results, body=body))
    graph.node.append(helper.make_node("Reshape", ["final_score", "flat"], ["score"]))
    model = _model(graph, [encoder, decoder])
    helper.set_model_props(model, {name: json.dumps(value) for name, value in description.to_json().items()})
    return model


def _renamed(model: ModelProto, **names: str) -> list[NodeProto]:
    nodes = copy.deepcopy([*model.graph.node])
    for edges in (edges for node in nodes for edges in (node.input, node.output)):
        edges[:] = [names.get(name, name) for name in edges]
    return nodes


def _model(graph: GraphProto, parts: Sequence[ModelProto]) -> ModelProto:
    opsets = {opset.domain: opset for part in parts for opset in part.opset_import}
    return helper.make_model(graph, opset_imports=list(opsets.values()), ir_version=parts[0].ir_version)
