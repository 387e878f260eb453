"""The fp16 and int8 forms of the exported graphs."""

import logging
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import numpy as np
import onnx
from onnx import helper, numpy_helper

from rrg.exporting.balance import PASSING, balanced, plain_convolutions
from rrg.runtime.runner import CPU, ort

Feeds = list[dict[str, np.ndarray]]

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
    """Convolutions get 8-bit activations, calibrated on `pixels`. Linear layers get 8-bit weights."""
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


def _quantize_linear(graph: onnx.ModelProto) -> onnx.ModelProto:
    """MatMulNBits scales each row's activations by themselves, so a report does not depend on its batch."""
    from onnxruntime.quantization.matmul_nbits_quantizer import DefaultWeightOnlyQuantConfig, MatMulNBitsQuantizer

    with _quietly():
        config = DefaultWeightOnlyQuantConfig(block_size=128, is_symmetric=True, accuracy_level=4, bits=8)
        quantizer = MatMulNBitsQuantizer(graph, algo_config=config)
        quantizer.process()
    quantizer.model.topological_sort()
    return quantizer.model.model


@contextmanager
def _quietly() -> Iterator[None]:
    """onnxruntime's tools advise through the root logger."""
    logging.disable(logging.WARNING)
    try:
        yield
    finally:
        logging.disable(logging.NOTSET)
