"""Whether a GPU computes what the CPU does. `make gpu-check` runs it beside the benchmark.

    python benchmarks/gpu_parity.py [--only PART]

sampler: the RL stage's sampler, in fp32 and bf16. stages: both stages train. exports: after that, the graphs of the
trained model run. Only the last needs onnxruntime.
"""

import copy
import json
import sys
import tempfile
from dataclasses import replace
from pathlib import Path
from unittest import mock

import click
import numpy as np
import torch
import torch.nn.functional as F

sys.path.insert(0, str(Path(__file__).resolve().parent.parent))

from timing import TINY, Size, ending_unevenly, noise, random_model

import train
from mpo import MPO, Memory, Samples
from rrg.cli import Command
from rrg.core.errors import UserError
from rrg.core.vocabulary import END
from rrg.data import synthetic
from rrg.training.processes import torch_device

PARTS = ("sampler", "stages", "exports")
SHORTFALL = {"fp32": 0.01, "bf16": 0.5}  # of a greedy token's log-probability from the best one's
STANDARD_ERRORS = 5


@torch.no_grad()
def check_sampler(device: str, size: Size) -> None:
    """Reports from the cached sampler on `device`, judged by the CPU's uncached decoder in fp32."""
    reference = random_model(replace(size, backbone="resnet10", tokens=80))  # several sentences, so rows end unevenly
    for parameter in reference.decoder.layers.parameters():  # so that the image and the earlier tokens matter
        parameter.mul_(2)
    reference.decoder.out.weight.mul_(6)
    model = ending_unevenly(copy.deepcopy(reference).to(device))
    ending_unevenly(reference)
    features = 4 * torch.randn_like(reference.features(torch.from_numpy(noise(8, size))))
    preference = torch.full((len(features), 1, 2), 0.5)
    memory = reference.encode(features, preference)

    for precision, limit in SHORTFALL.items():
        with torch.autocast(device, torch.bfloat16, enabled=precision == "bf16"):
            own = model.encode(features.to(device), preference.to(device))
            greedy, drawn = model.sample(own, 1, greedy=True), model.sample(own, 256)
        policy, chosen = judged(reference, memory, greedy)
        shortfall = (policy.amax(1) - chosen).max().item()
        # Tokens drawn from the policy are on average as likely as it expects them to be.
        policy, chosen = judged(reference, memory, drawn)
        expected = (policy.exp() * policy).sum(1)
        variance = (policy.exp() * (policy - expected[:, None]) ** 2).sum()
        surprise = abs((chosen - expected).sum() / variance.sqrt()).item()
        click.echo(
            f"sampler in {precision} on {device}: greedy tokens within {shortfall:.2g} of the best; "
            f"{len(chosen)} drawn tokens within {surprise:.1f} standard errors of their expected likelihood"
        )
        if not (shortfall <= limit and surprise <= STANDARD_ERRORS):
            raise UserError(f"the sampler in {precision} on {device} does not follow the model")


def judged(model: MPO, memory: Memory, samples: Samples) -> tuple[torch.Tensor, torch.Tensor]:
    """For each token up to its report's end, the policy [tokens, vocabulary] and its own log-probability."""
    reports, allowed = (part.cpu() for part in samples if part is not None)
    was_drawn = F.pad(reports[:, :-1] != END, (1, 0), value=True)
    policy = model.policy(model(memory, reports), allowed)[was_drawn]
    return policy, policy.gather(1, reports[was_drawn][:, None])[:, 0]


def train_stages(device: str, run: Path, tiny: bool) -> None:
    synthetic.generate(run / "data", studies=20 if tiny else 400)
    flags = f"--epochs 2 --no-freeze-backbone --dataset synthetic --device {device}"
    flags += " --image-size 32 --width 16 --layers 1 --max-length 12" if tiny else ""
    for stage in ("mle", "rl"):
        train.main([*flags.split(), "--stage", stage, "--run", str(run), "--data", str(run / "data")])
        click.echo(f"the {stage} stage trains on {device}")


@torch.no_grad()
def check_exports(device: str, run: Path) -> None:
    import export
    from rrg.runtime import runner

    model = export.with_sentences(MPO.load(run / "rl/best.safetensors"), None)
    model.bar_placeholders()
    parts = export.trace_parts(model)
    for precision in ("fp32", "fp16"):
        with mock.patch.object(export, "trace_parts", lambda _: parts):  # tracing is the slow part
            export.main(["--run", str(run), "--out", str(run / precision), "--precision", precision])
        checks = export.check_against_pytorch(model, runner.Runner(run / precision, device), precision, beam=3)
        click.echo(f"{precision} on {device} against PyTorch on the CPU: within {max(checks.values()):.2g}")

    case = json.loads((run / "fp32/test_expected.json").read_text())
    size, whole = model.config.preprocessing.size, runner.open_session(run / "fp32/report.onnx", device)
    pixels = np.fromfile(run / "fp32/test_pixels.bin", np.uint8).reshape(1, -1, size, size)
    ((tokens,),) = whole.run(["tokens"], {"pixels": pixels, "preference": np.array([case["preference"]], np.float32)})
    if list(tokens[tokens != END]) != case["tokens"]:
        raise UserError(f"report.onnx on {device} does not write the report of its test case")
    click.echo(f"report.onnx on {device}: the same tokens")


@click.command(cls=Command, help=__doc__)
@click.option("--device", type=click.Choice(["cuda", "cpu"]), default="cuda", help="cpu tries this script itself.")
@click.option("--only", type=click.Choice(PARTS), multiple=True, default=PARTS, help="May be repeated.")
@click.option("--tiny", is_flag=True, help="Very small models, to try this script itself.")
def main(device: str, only: tuple[str, ...], tiny: bool) -> None:
    torch_device(device)
    if "sampler" in only:
        check_sampler(device, TINY if tiny else Size())
    with tempfile.TemporaryDirectory() as run:
        if "stages" in only or "exports" in only:
            train_stages(device, Path(run), tiny)
        if "exports" in only:
            check_exports(device, Path(run))


if __name__ == "__main__":
    main()
