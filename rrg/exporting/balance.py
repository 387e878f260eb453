"""Rescale a CNN's channels so that it survives int8, without changing what it computes.

An activation tensor gets one scale, and so does a filter. A pretrained ResNet's channels differ in range so much that
the small ones round to nothing. ReLU, max pooling and sums commute with a positive factor, so a channel can be divided
where convolutions write it and multiplied where they read it.
"""

import copy
from collections.abc import Iterable

import numpy as np
import onnx
from onnx import numpy_helper
from onnxscript.optimizer import remove_unused_nodes

from rrg.runtime.runner import CPU, ort

PASSING = ("Relu", "Add", "MaxPool")


def plain_convolutions(graph: onnx.GraphProto) -> list[onnx.NodeProto]:
    """Those over an image, with stored weights, that read all channels. Others are left as they are, in fp32."""
    ranks = {tensor.name: len(tensor.dims) for tensor in graph.initializer}
    return [
        node
        for node in graph.node
        if node.op_type == "Conv"
        and [ranks.get(name) for name in node.input[1:]] in ([4], [4, 1])  # the filters, and perhaps a bias
        and all(field.i == 1 for field in node.attribute if field.name == "group")
    ]


def balanced(model: onnx.ModelProto, feeds: Iterable[dict[str, np.ndarray]]) -> onnx.ModelProto:
    """Each channel's range on `feeds` is made equal to the range of the weights that read it."""
    model = copy.deepcopy(model)
    graph = model.graph
    convolutions = plain_convolutions(graph)
    constants = {tensor.name: tensor for tensor in graph.initializer}
    weights = {node.name: [numpy_helper.to_array(constants[name]) for name in node.input[1:]] for node in convolutions}
    peaks = _peaks(model, {node.input[0] for node in convolutions}, feeds)

    for stream in _streams(graph):
        readers = [node for node in convolutions if node.input[0] in stream]
        seen = np.max([peaks[node.input[0]] for node in readers], axis=0)
        filters = np.concatenate([np.abs(weights[node.name][0]).max(axis=(2, 3)) for node in readers])
        read = (filters / (filters.max(axis=1, keepdims=True) + 1e-12)).max(axis=0)
        factors = np.sqrt((seen + 1e-2 * seen.mean() + 1e-12) / (read + 1e-3))
        for node in readers:
            weights[node.name][0] = weights[node.name][0] * factors[:, None, None]
        for node in convolutions:
            if node.output[0] in stream:
                weights[node.name] = [(array.T / factors).T for array in weights[node.name]]

    for node in convolutions:  # under new names, as equal constants may have been shared
        for index, array in enumerate(weights[node.name], start=1):
            node.input[index] = f"{node.name}_balanced_{index}"
            graph.initializer.append(numpy_helper.from_array(array, node.input[index]))
    remove_unused_nodes(model)
    return model


def _streams(graph: onnx.GraphProto) -> list[set[str]]:
    """The sets of tensors that share their channels, and that only plain convolutions write and read."""
    streams: dict[str, set[str]] = {}
    exposed = {port.name for port in graph.output}
    plain = {node.name for node in plain_convolutions(graph)}
    for node in graph.node:
        if node.name in plain:
            streams[node.output[0]] = {node.output[0]}
        elif node.op_type in PASSING and all(name in streams for name in node.input):
            joined = {node.output[0]}.union(*(streams[name] for name in node.input))
            streams.update(dict.fromkeys(joined, joined))
        else:
            exposed.update(node.input)
    distinct = {id(stream): stream for stream in streams.values()}
    return [stream for stream in distinct.values() if not stream & exposed]


def _peaks(model: onnx.ModelProto, names: set[str], feeds: Iterable[dict[str, np.ndarray]]) -> dict[str, np.ndarray]:
    """The largest magnitude in each channel of these tensors."""
    probe = copy.deepcopy(model)
    probe.graph.output.extend(onnx.ValueInfoProto(name=name) for name in names)
    session = ort.InferenceSession(probe.SerializeToString(), providers=[CPU])
    peaks: dict[str, np.ndarray] = {}
    for feed in feeds:
        for name, value in zip(names, session.run(list(names), feed), strict=True):
            peaks[name] = np.maximum(peaks.get(name, 0), np.abs(value).max(axis=(0, 2, 3)))
    return peaks
