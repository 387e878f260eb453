import numpy as np
import torch
from torchvision.models import resnet

import export
from rrg.exporting.balance import balanced
from rrg.runtime.runner import CPU, ort


def test_balancing_keeps_the_output_and_narrows_the_channels_ranges():
    torch.manual_seed(0)
    network = torch.nn.Sequential(
        torch.nn.Conv2d(1, 8, 3), torch.nn.ReLU(), resnet.BasicBlock(8, 8), torch.nn.Conv2d(8, 4, 1)
    )
    network[0].weight.data[0] *= 1000
    feed = {"x": np.random.default_rng(0).normal(size=(2, 1, 8, 8)).astype(np.float32)}
    before = export.trace(network, (torch.from_numpy(feed["x"]),), None, ["x"], ["y"])
    after = balanced(before, [feed])

    def run(model):
        model.graph.output.add().name = next(node.output[0] for node in model.graph.node if node.op_type == "Relu")
        output, hidden = ort.InferenceSession(model.SerializeToString(), providers=[CPU]).run(None, feed)
        peaks = hidden.max(axis=(0, 2, 3))
        return output, peaks.max() / np.median(peaks)

    (expected, wide), (actual, narrow) = run(before), run(after)
    np.testing.assert_allclose(actual, expected, atol=1e-3)
    assert narrow < wide / 4
