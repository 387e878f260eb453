"""The fp16 and int8 forms of a model's parts."""

import copy
import logging
import tempfile
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import onnx
from onnx import ModelProto, helper, numpy_helper
from onnxscript.optimizer import remove_unused_nodes

from rrg.exporting.tracing import Parts
from rrg.runtime.runner import CPU, ort

CONTRIBUTED = "com.microsoft"  # the domain of onnxruntime's own operators
PASSING = ("Relu", "Add", "MaxPool")  # they stay in 8 bits between two convolutions
EXACT_CONVOLUTIONS = 5  # the first ones stay in fp32: their 8-bit activations would lose a radiograph's faint contrasts


def to_fp16(parts: Parts) -> Parts:
    """The decoder's memory and cache become fp16. What the host and the other parts give and get stays fp32."""
    from onnxruntime.transformers.float16 import convert_float_to_float16
    from onnxruntime.transformers.onnx_model import OnnxModel

    def halved(part: ModelProto) -> ModelProto:
        ports = ["features", "preference", "brief", "logits"]
        half = convert_float_to_float16(part, keep_io_types=ports, op_block_list=["Range", "Resize"])
        OnnxModel(half).topological_sort()
        return half

    return parts._replace(backbone=halved(parts.backbone), encoder=halved(parts.encoder), decoder=halved(parts.decoder))


def to_int8(parts: Parts, pixels: np.ndarray) -> Parts:
    """Convolutions get 8-bit activations, calibrated on `pixels`. Linear layers scale theirs as they run."""
    backbone = _quantize_linear(_quantize_convolutions(parts.backbone, pixels))
    # Rounding moves each feature's mean, which would bias the probabilities and make ordinary images unfamiliar.
    shift = _mean_features(parts.backbone, pixels) - _mean_features(backbone, pixels)
    next(node for node in backbone.graph.node if "features" in node.output).output[0] = "rounded_features"
    backbone.graph.node.append(helper.make_node("Add", ["rounded_features", "feature_shift"], ["features"]))
    backbone.graph.initializer.append(numpy_helper.from_array(shift, "feature_shift"))
    return Parts(backbone, parts.head, _quantize_linear(parts.encoder), _quantize_linear(parts.decoder), parts.choice)


def _mean_features(backbone: ModelProto, pixels: np.ndarray) -> np.ndarray:
    session = ort.InferenceSession(backbone.SerializeToString(), providers=[CPU])
    return np.mean([session.run(None, {"pixels": study[None]})[0] for study in pixels], axis=0)


def _quantize_convolutions(backbone: ModelProto, pixels: np.ndarray) -> ModelProto:
    from onnxruntime.quantization import QuantType, quantize_static

    filters = {tensor.name for tensor in backbone.graph.initializer if len(tensor.dims) == 4}
    convolutions = [node for node in backbone.graph.node if node.op_type == "Conv" and node.input[1] in filters]
    ungrouped = [node.name for node in convolutions if helper.get_node_attr_value(node, "group") == 1]
    nodes, reached = [], set[str]()
    for node in backbone.graph.node:
        if node.name in ungrouped[EXACT_CONVOLUTIONS:] or (node.op_type in PASSING and reached & {*node.input}):
            nodes.append(node.name)
            reached.update(node.output)
    if not nodes:  # a vision Transformer
        return backbone

    feeds = ({"pixels": study[None]} for study in pixels)
    logging.disable(logging.WARNING)  # the tool advises through the root logger
    try:
        with tempfile.TemporaryDirectory() as scratch:
            quantize_static(
                copy.deepcopy(backbone),
                Path(scratch, "int8.onnx"),
                SimpleNamespace(get_next=lambda: next(feeds, None)),
                nodes_to_quantize=nodes,
                op_types_to_quantize=["Conv", *PASSING],
                activation_type=QuantType.QUInt8,
                per_channel=True,
                reduce_range=True,  # 7-bit weights: AVX2 without VNNI would saturate on 8
            )
            return onnx.load(Path(scratch, "int8.onnx"))
    finally:
        logging.disable(logging.NOTSET)


def _quantize_linear(model: ModelProto) -> ModelProto:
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

    onnxruntime's quantize_dynamic scales all rows together, and its MatMulNBits takes twice as long on many rows.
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
