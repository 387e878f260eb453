import numpy as np
import onnx
from onnx import numpy_helper, parser
from tiny import noise

from rrg.exporting.precision import _quantize_linear, _shift_features
from rrg.runtime.runner import CPU, ort


def test_an_integer_product_is_close_in_every_row_whatever_the_others_hold():
    rng = np.random.default_rng(0)
    matrix = (rng.normal(size=(64, 4)) * [1, 1e-3, 0, 1]).astype("f")
    matrix[:, 3] = 1  # with a row of ones, the largest sums that there are: 8-bit weights would overflow on AVX2
    rows = (rng.normal(size=(4, 64)) * [[1e4], [1e-4], [0], [1]]).astype("f")
    rows[3] = 1
    model = parser.parse_model(
        '<ir_version: 10, opset_import: ["": 18]> product (float[n, 64] x) => (float[n, 4] y) { y = MatMul(x, w) }'
    )
    model.graph.initializer.append(numpy_helper.from_array(matrix, "w"))
    rounded = _quantize_linear(model)
    assert onnx.TensorProto.INT8 in {tensor.data_type for tensor in rounded.graph.initializer if len(tensor.dims) == 2}

    session = ort.InferenceSession(rounded.SerializeToString(), providers=[CPU])
    (together,) = session.run(None, {"x": rows})
    assert (np.abs(together - rows @ matrix) <= 0.01 * np.abs(rows) @ np.abs(matrix)).all()
    for row, expected in zip(rows, together, strict=True):
        np.testing.assert_array_equal(session.run(None, {"x": row[None]})[0][0], expected)


def test_the_correction_of_the_features_reaches_all_that_reads_them(traced, talkative):
    """Under a shift that swamps them, nothing that the encoder gives may depend on the image."""
    encoder, _ = traced(talkative)
    _shift_features(encoder.graph, np.array(1e12, "f"))
    margins = next(node.input[0] for node in encoder.graph.node if node.op_type == "Sigmoid")  # of the prompt
    encoder.graph.output.add().name = margins
    session = ort.InferenceSession(encoder.SerializeToString(), providers=[CPU])
    preference = np.full((1, 1, 2), 0.5, "f")
    first, second = (session.run(None, {"pixels": x[None], "preference": preference}) for x in noise(2, 2).numpy())
    for one, other in zip(first, second, strict=True):
        np.testing.assert_array_equal(one, other)
