import numpy as np
import torch
from timm.layers import EcaModule, StdConv2d
from tiny import noise
from torchvision.models import resnet

import export
from rrg.exporting.balance import balanced
from rrg.exporting.precision import to_int8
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


class Unusual(torch.nn.Module):
    """What other backbones hold: grouped, standardised and one-dimensional convolutions, and concatenation."""

    def __init__(self):
        super().__init__()
        self.stem = torch.nn.Sequential(*(torch.nn.Conv2d(size, 8, 3, padding=1) for size in (1, 8, 8, 8, 8, 8)))
        self.depthwise, self.last = torch.nn.Conv2d(8, 8, 3, padding=1, groups=8), torch.nn.Conv2d(16, 8, 1, bias=False)
        self.standardised, self.gate = StdConv2d(8, 256, 3), EcaModule(8)
        self.narrow = torch.nn.Conv2d(256, 8, 1)

    def forward(self, pixels, preference):
        x = self.stem(pixels.float() / 255).relu()
        x = self.last(torch.cat([x, self.depthwise(x)], dim=1))
        x = self.narrow(self.standardised(self.gate(x)).relu())
        return 2 * preference, torch.nn.functional.adaptive_avg_pool2d(x, 2).flatten(2).transpose(1, 2)


def test_int8_takes_any_backbone_and_keeps_the_mean_of_its_features():
    torch.manual_seed(0)
    pixels, preference = noise(8, size=8).numpy(), np.ones((1, 1, 2), np.float32)
    example = torch.from_numpy(pixels[:1]), torch.from_numpy(preference)
    exact = export.trace(Unusual(), example, None, ["pixels", "preference"], ["other", "features"])
    rounded, _ = to_int8(exact, exact, pixels, 2)
    assert "QuantizeLinear" in {node.op_type for node in rounded.graph.node}

    def features(graph):
        session = ort.InferenceSession(graph.SerializeToString(), providers=[CPU])
        return np.concatenate([session.run(None, {"pixels": x[None], "preference": preference})[1] for x in pixels])

    error = features(rounded) - features(exact)
    assert 0 < np.abs(error).max() < 0.02 and np.abs(error.mean(axis=0)).max() < 1e-6
