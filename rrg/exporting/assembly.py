"""The files' graphs: the parts joined, and for report.onnx the beam search as a Loop around the decoder.

This is the only second copy of the search. export.py and the tests hold it to the first.
"""

import json
from collections.abc import Sequence
from string import Template

from onnx import GraphProto, ModelProto, TensorProto, ValueInfoProto, compose, helper, parser
from onnxscript.optimizer import remove_unused_nodes

from rrg.core.observations import NO_FINDING
from rrg.runtime.exported import SEEN, Description

# Before the loop. The encoder's names begin with e_. Every study starts with `beam` rows, and only the first is open.
_START = Template("""
start (uint8[batch, $views, $size, $size] pixels, float[batch, $objectives] preference)
    => (int64[batch, $max_length] tokens, float[batch] score)
<int64[1] axis0 = {0}, int64[1] axis1 = {1}, int64[1] flat = {-1}, int64[2] column = {-1, 1},
 int64[1] beam = {$beam}, int64[1] limit = {$max_length}, int64[2] by_pair = {-1, $pairs},
 int64 width = {$beam}, int64 steps = {$max_length},
 int64 zero = {0}, int64 one = {1}, float never = {-1e30}, float no_lead = {0}>
{
    e_pixels = Identity(pixels)
    e_preference = Unsqueeze(preference, axis1)
    batch = Shape<end = 1>(pixels)
    rows = Mul(batch, beam)
    row_count = Squeeze(rows)
    first_rows = Range(zero, row_count, width)
    offsets = Reshape(first_rows, column)
    parents0 = Range(zero, row_count, one)
    tokens0 = Expand(zero, rows)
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

_NO_PAST = Template("""
no_past () => ()
{
    ${name}_row = Constant<value_ints = [$shape]>()
    ${name}_shape = Concat<axis = 0>(rows, ${name}_row)
    ${name}_zeros = ConstantOfShape(${name}_shape)
    ${name}_0 = Cast<to = $type>(${name}_zeros)
}
""")

# One turn of the loop, after the decoder graph, whose names begin with d_, has given d_log_probs and d_candidates.
_TURN = """
turn (int64 step, bool going, int64[B, L] best, float[B, 1] best_score,
      int64[R] d_tokens, int64[R] d_parents, float[B, K] scores, int64[R, L] history)
    => (bool still_going, int64[B, L] next_best, float[B, 1] next_best_score,
        int64[R] next_tokens, int64[R] next_parents, float[B, K] next_scores, int64[R, L] next_history)
{
    log_probs = Slice(d_log_probs, axis0, beam, axis1)
    ids = Slice(d_candidates, axis0, beam, axis1)
    score_column = Reshape(scores, column)
    row_totals = Add(score_column, log_probs)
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


def joined(parts: Sequence[ModelProto], outputs: Sequence[str]) -> ModelProto:
    """One graph that gives these outputs. Its inputs are those that no part gives."""
    graph = helper.make_graph([], "joined", [], [])
    given: dict[str, ValueInfoProto] = {}
    for number, part in enumerate(parts):
        own = compose.add_prefix_graph(part.graph, f"p{number}_", rename_inputs=False, rename_outputs=False)
        graph.input.extend(port for port in own.input if port.name not in given)
        given |= {port.name: port for port in (*own.input, *own.output)}
        graph.node.extend(own.node)
        graph.initializer.extend(own.initializer)
        graph.value_info.extend(own.value_info)
    graph.output.extend(given[name] for name in outputs)
    model = _model(graph, parts)
    remove_unused_nodes(model)
    return model


def with_search(encoder: ModelProto, decoder: ModelProto, description: Description) -> ModelProto:
    first, step = compose.add_prefix_graph(encoder.graph, "e_"), compose.add_prefix_graph(decoder.graph, "d_")
    pasts = [port for port in step.input if port.name.startswith("d_past_")]
    presents = [port for port in step.output if port.name.startswith("d_present_")]
    sizes = {"size": description.preprocessing.size, "objectives": len(description.objectives)}
    sizes |= {"pairs": description.beam**2}
    graph, turn = parser.parse_graph(_START.substitute(vars(description) | sizes)), parser.parse_graph(_TURN)

    body = helper.make_graph(
        [*step.node, *turn.node], "turn", [*turn.input, *pasts], [*turn.output, *presents], step.initializer
    )
    working = ["tokens0", "parents0", "scores0", "history0", *(f"{port.name}_0" for port in pasts)]
    for port in pasts:
        kind = port.type.tensor_type
        shape = ", ".join(str(axis.dim_value) for axis in kind.shape.dim[1:])
        graph.node.extend(
            parser.parse_graph(_NO_PAST.substitute(name=port.name, shape=shape, type=kind.elem_type)).node
        )
    results = ["tokens", "final_score", *(f"unused_{index}" for index in range(len(working)))]
    for port in encoder.graph.input[2:]:  # the indication
        graph.input.append(port)
        graph.node.append(helper.make_node("Identity", [port.name], [f"e_{port.name}"]))
    graph.node.extend(first.node)
    for port in encoder.graph.output:
        if port.name == "calls":  # of the one preference
            graph.node.append(helper.make_node("Squeeze", ["e_calls", "axis1"], ["calls"]))
            graph.output.append(helper.make_tensor_value_info("calls", TensorProto.INT64, ["batch", NO_FINDING]))
        elif port.name in SEEN:
            graph.node.append(helper.make_node("Identity", [f"e_{port.name}"], [port.name]))
            graph.output.append(port)
        else:
            graph.node.append(helper.make_node("Identity", [f"e_{port.name}"], [f"d_{port.name}"]))
    graph.node.append(helper.make_node("Loop", ["steps", "go", "best0", "best_score0", *working], results, body=body))
    graph.node.append(helper.make_node("Reshape", ["final_score", "flat"], ["score"]))
    graph.initializer.extend(first.initializer)
    model = _model(graph, [encoder, decoder])
    helper.set_model_props(model, {name: json.dumps(value) for name, value in description.to_json().items()})
    return model


def _model(graph: GraphProto, parts: Sequence[ModelProto]) -> ModelProto:
    opsets = {opset.domain: opset for part in parts for opset in part.opset_import}
    return helper.make_model(graph, opset_imports=list(opsets.values()), ir_version=parts[0].ir_version)
