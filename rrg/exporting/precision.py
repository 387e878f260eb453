"""The fp16 and int8 forms of the exported graphs, and how well int8's reports agree with fp32's."""

import logging
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import numpy as np
import onnx
from tqdm import tqdm

from rrg.data.loader import Loader
from rrg.errors import log
from rrg.exporting.balance import PASSING, balanced
from rrg.metrics.clinical import clinical_scores, positives
from rrg.metrics.labelers import load_labeler
from rrg.metrics.overlap import bleu, bleu_counts
from rrg.preference import grid
from rrg.runtime.exported import Description
from rrg.runtime.runner import Runner
from rrg.text import Vocabulary, tokenize

SCORE_TOLERANCE = 0.01
EXACT_CONVOLUTIONS = 5  # the first ones stay in fp32: their 8-bit activations would lose a radiograph's faint contrasts


def to_fp16(graph: onnx.ModelProto) -> onnx.ModelProto:
    """The tensors between the graphs become fp16; what the host gives and gets stays fp32."""
    from onnxruntime.transformers.float16 import convert_float_to_float16
    from onnxruntime.transformers.onnx_model import OnnxModel

    with _quietly():
        half = convert_float_to_float16(
            graph, keep_io_types=["preference", "log_probs"], op_block_list=["LogSoftmax", "TopK", "Range", "Resize"]
        )
    OnnxModel(half).topological_sort()
    return half


def to_int8(
    encoder: onnx.ModelProto, decoder: onnx.ModelProto, pixels: np.ndarray, objectives: int
) -> tuple[onnx.ModelProto, onnx.ModelProto]:
    """Convolutions get 8-bit activations, calibrated on `pixels`. Linear layers get 8-bit weights."""
    return _quantize_linear(_quantize_convolutions(encoder, pixels, objectives)), _quantize_linear(decoder)


def _quantize_convolutions(encoder: onnx.ModelProto, pixels: np.ndarray, objectives: int) -> onnx.ModelProto:
    from onnxruntime import quantization as q

    preference = np.full((1, 1, objectives), 1 / objectives, np.float32)
    feeds = [{"pixels": study[None], "preference": preference} for study in pixels]

    class Calibration(q.CalibrationDataReader):
        remaining = iter(feeds)

        def get_next(self) -> dict[str, np.ndarray] | None:
            return next(self.remaining, None)

    # The CNN is all that the convolutions reach through passing operators.
    exact = [node.name for node in encoder.graph.node if node.op_type == "Conv"][:EXACT_CONVOLUTIONS]
    cnn, reached = [], set[str]()
    for node in encoder.graph.node:
        if (node.op_type == "Conv" and node.name not in exact) or (node.op_type in PASSING and reached & {*node.input}):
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


def agreement(
    exact: Runner, rounded: Runner, loader: Loader, description: Description, cleaning: str
) -> dict[str, float]:
    """Compare the two models' reports on validation studies, pooled over the corners and the middle preferences."""
    vocabulary, labeler = Vocabulary(description.vocabulary), load_labeler("rules")
    weights = np.array(grid(len(description.objectives), 0.5))
    references: list[list[str]] = []
    reports: dict[str, list[list[str]]] = {"fp32": [], "int8": []}
    for indices, pixels in tqdm(loader.in_order(1), "comparing", len(loader.studies), leave=False, disable=None):
        references += [tokenize(loader.studies[index].report, cleaning) for index in indices for _ in weights]
        for written, graphs in zip(reports.values(), (exact, rounded), strict=True):
            found = graphs.generate(pixels, weights, description.beam, description.max_length)
            written += [vocabulary.decode(hypothesis.ids) for row in found for hypothesis in row]

    def findings(texts: list[list[str]]) -> np.ndarray:
        return positives(labeler([" ".join(tokens) for tokens in texts]))

    same = np.mean([a == b for a, b in zip(*reports.values(), strict=True)])
    checks = {
        f"share of int8 reports equal to fp32's, on {len(references) // len(weights)} validation studies": float(same)
    }
    for precision, written in reports.items():
        counts = sum(bleu_counts(*pair, order=1) for pair in zip(written, references, strict=True))
        checks[f"BLEU-1, {precision}"] = float(bleu(counts)[0])
        checks[f"F1 (rules), {precision}"] = clinical_scores(findings(written), findings(references))["f1"]
    for score in ("BLEU-1", "F1 (rules)"):
        if abs(change := checks[f"{score}, int8"] - checks[f"{score}, fp32"]) > SCORE_TOLERANCE:
            log.warning("int8 moves %s by %+.3f on validation; prefer --precision fp32 for this model", score, change)
    return checks
