"""The fp16 and int8 forms of the exported graphs."""

import copy
import logging
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import numpy as np
import onnx
from onnx import helper, numpy_helper
from onnxscript.optimizer import remove_unused_nodes

from rrg.exporting.balance import PASSING, balanced, plain_convolutions
from rrg.runtime.runner import CPU, ort

Feeds = list[dict[str, np.ndarray]]

CONTRIBUTED = "com.microsoft"  # the domain of onnxruntime's own operators
EXACT_CONVOLUTIONS = 5  # the first ones stay in fp32: their 8-bit activations would lose a radiograph's faint contrasts


def to_fp16(graph: onnx.ModelProto) -> onnx.ModelProto:
    """The tensors between the graphs become fp16; what the host gives and gets stays fp32."""
    from onnxruntime.transformers.float16 import convert_float_to_float16
    from onnxruntime.transformers.onnx_model import OnnxModel

    with _quietly():
        half = convert_float_to_float16(
            graph,
            keep_io_types=["preference", "log_probs", "features"],
            op_block_list=["LogSoftmax", "TopK", "Range", "Resize"],
        )
    OnnxModel(half).topological_sort()
    return half


def to_int8(
    encoder: onnx.ModelProto, decoder: onnx.ModelProto, pixels: np.ndarray, objectives: int
) -> tuple[onnx.ModelProto, onnx.ModelProto]:
    """Convolutions get 8-bit activations, calibrated on `pixels`. Linear layers scale theirs as they run."""
    others: dict[str, np.ndarray] = {"preference": np.full((1, 1, objectives), 1 / objectives, np.float32)}
    for port in encoder.graph.input[2:]:  # the indication, which has no bearing on the features
        others[port.name] = np.zeros((1, port.type.tensor_type.shape.dim[1].dim_value), np.int64)
    feeds = [{"pixels": study[None], **others} for study in pixels]
    exact = _mean_features(encoder, feeds)
    rounded = _quantize_linear(_quantize_convolutions(encoder, feeds))
    _shift_features(rounded.graph, exact - _mean_features(rounded, feeds))
    return rounded, _quantize_linear(decoder)


def _mean_features(encoder: onnx.ModelProto, feeds: Feeds) -> np.ndarray:
    session = ort.InferenceSession(encoder.SerializeToString(), providers=[CPU])
    return np.mean([session.run(["features"], feed)[0] for feed in feeds], axis=0)


def route_through_features(graph: onnx.GraphProto) -> None:
    """The exporter merges chains of reshapes, so the findings head could bypass `features`, and int8's correction."""
    index, last = next((index, node) for index, node in enumerate(graph.node) if "features" in node.output)
    for node in graph.node[index + 1 :]:
        if node.op_type == last.op_type == "Reshape" and node.input[0] == last.input[0]:
            node.input[0] = "features"


def _shift_features(graph: onnx.GraphProto, shift: np.ndarray) -> None:
    """Rounding moves each feature's mean, which would bias the probabilities and make ordinary images unfamiliar."""
    index, last = next((index, node) for index, node in enumerate(graph.node) if "features" in node.output)
    last.output[0] = "rounded_features"
    graph.node.insert(index + 1, helper.make_node("Add", ["rounded_features", "feature_shift"], ["features"]))
    graph.initializer.append(numpy_helper.from_array(shift, "feature_shift"))


def _quantize_convolutions(encoder: onnx.ModelProto, feeds: Feeds) -> onnx.ModelProto:
    from onnxruntime import quantization as q

    class Calibration(q.CalibrationDataReader):
        remaining = iter(feeds)

        def get_next(self) -> dict[str, np.ndarray] | None:
            return next(self.remaining, None)

    # The CNN is all that the convolutions reach through passing operators.
    rounded = {node.name for node in plain_convolutions(encoder.graph)[EXACT_CONVOLUTIONS:]}
    cnn, reached = [], set[str]()
    for node in encoder.graph.node:
        if node.name in rounded or (node.op_type in PASSING and reached & {*node.input}):
            cnn.append(node)
            reached.update(node.output)
    if not cnn:  # a vision Transformer
        return encoder

    with tempfile.TemporaryDirectory() as scratch, _quietly():
        source, target = Path(scratch, "fp32.onnx"), Path(scratch, "int8.onnx")
        onnx.save(balanced(encoder, feeds), source)
        q.quantize_static(
            source,
            target,
            Calibration(),
            nodes_to_quantize=[node.name for node in cnn],
            op_types_to_quantize=sorted({node.op_type for node in cnn}),
            activation_type=q.QuantType.QUInt8,
            per_channel=True,
            reduce_range=True,  # 7-bit weights: AVX2 without VNNI would saturate on 8
        )
        return onnx.load(target)


def _quantize_linear(model: onnx.ModelProto) -> onnx.ModelProto:
    """Each product with stored weights becomes one in integers. The weights have 7 bits, as the convolutions' do."""
    model = copy.deepcopy(model)
    graph, nodes = model.graph, []
    matrices = {tensor.name: tensor for tensor in graph.initializer if len(tensor.dims) == 2}
    constants = {"int8_axis": np.array([-1]), "int8_step": np.array(1 / 127, "f"), "int8_zero": np.array(128, np.uint8)}
    for node in graph.node:
        if node.op_type == "MatMul" and node.input[1] in matrices:
            matrix, (y,) = numpy_helper.to_array(matrices[node.input[1]]), node.output
            scales = np.abs(matrix).max(axis=0).clip(min=1e-12) / 63
            constants |= {f"{y}_weights": np.round(matrix / scales).astype(np.int8), f"{y}_scales": scales}
            nodes += _integer_product(node.input[0], y)
        else:
            nodes.append(node)
    del graph.node[:]
    graph.node.extend(nodes)
    graph.initializer.extend(numpy_helper.from_array(array, name) for name, array in constants.items())
    if not any(opset.domain == CONTRIBUTED for opset in model.opset_import):
        model.opset_import.append(helper.make_opsetid(CONTRIBUTED, 1))
    remove_unused_nodes(model)
    return model


def _integer_product(x: str, y: str) -> list[onnx.NodeProto]:
    """Each row is scaled by its own peak, so a report does not depend on its batch.

    MatMulNBits does that in one node, but takes twice as long on many rows, and on AVX2 longer than fp32.
    """
    factors = [f"{y}_bytes", f"{y}_weights", "int8_step", f"{y}_scales", "int8_zero"]
    return [
        helper.make_node("Abs", [x], [f"{y}_sizes"]),
        helper.make_node("ReduceMax", [f"{y}_sizes", "int8_axis"], [f"{y}_peak"]),
        helper.make_node("Div", [x, f"{y}_peak"], [f"{y}_unit"]),  # whatever a row of zeros gives, Mul restores it
        helper.make_node("QuantizeLinear", [f"{y}_unit", "int8_step", "int8_zero"], [f"{y}_bytes"]),
        helper.make_node("MatMulIntegerToFloat", factors, [f"{y}_product"], domain=CONTRIBUTED),
        helper.make_node("Mul", [f"{y}_product", f"{y}_peak"], [y]),
    ]


@contextmanager
def _quietly() -> Iterator[None]:
    """onnxruntime's tools advise through the root logger."""
    logging.disable(logging.WARNING)
    try:
        yield
    finally:
        logging.disable(logging.NOTSET)
