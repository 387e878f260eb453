"""Speed at the paper's size: ResNet-101, 3 + 3 layers, width 512, two views, beam 3, 40 tokens, random weights.

    python benchmarks/speed.py [--device cuda] [--only PART] [--json]

The contenders take turns within one run, on the same threads, and their medians are compared. docs/speed.md describes
the parts. Without --only they are training, frozen and inference.
"""

import json
import sys
import tempfile
from pathlib import Path

import click
import numpy as np
import torch

sys.path.insert(0, str(Path(__file__).resolve().parent.parent))

import time_training
from timing import BEAM, TINY, Bench, Figures, Size, against_baseline, random_model

from rrg.cli import PATH, Command
from rrg.core.errors import UserError
from rrg.core.threads import cores
from rrg.training.processes import torch_device

# In the order in which they run: training is first, so that the peak memory is its own.
PARTS = ("training", "frozen", "mimic", "pytorch", "onnx", "inference")


def pytorch(bench: Bench, precision: str) -> Figures:
    model, half = random_model(bench.size).to(bench.device), precision == "fp16"

    def write(pixels: np.ndarray) -> None:
        with torch.autocast(bench.device, torch.float16, enabled=half):
            found = model.generate(torch.from_numpy(pixels), [(0.5, 0.5)], BEAM)
        assert {len(one.ids) + one.finished for (one,) in found} == {bench.size.tokens}

    return against_baseline(bench, f"pytorch_{precision}", write, half)


def measure(part: str, bench: Bench, folder: Path, reuse: bool) -> Figures:
    if part in time_training.PARTS:
        return time_training.both_steps(bench, part)
    if part == "pytorch":
        return pytorch(bench, "fp32") | pytorch(bench, "fp16")
    import time_exports  # the parts above run without onnxruntime

    if not reuse:
        time_exports.write_exports(bench, folder)
    if part == "onnx":
        return time_exports.throughput(bench, folder)
    return time_exports.inference(bench, folder) | time_exports.start_up(bench, folder)


@click.command(cls=Command, help=__doc__)
@click.option("--device", type=click.Choice(["cpu", "cuda"]), default="cpu")
@click.option("--only", type=click.Choice(PARTS), multiple=True, help="May be repeated.")
@click.option("--rounds", type=click.IntRange(min=1), default=15, help="The timed rounds of each contender.")
@click.option("--keep", type=PATH, help="A folder in which to leave the exported models.")
@click.option("--reuse", is_flag=True, help="Time the models that an earlier run left in --keep.")
@click.option("--tiny", is_flag=True, help="A very small model, to try the benchmark itself.")
@click.option("--json", "as_json", is_flag=True, help="One object at the end. The lines go to stderr.")
def main(
    device: str, only: tuple[str, ...], rounds: int, keep: Path | None, reuse: bool, tiny: bool, as_json: bool
) -> None:
    torch_device(device)
    if reuse and not keep:
        raise UserError("--reuse needs the folder, as --keep")
    torch.set_num_threads(cores())
    bench, results = Bench(device, TINY if tiny else Size(), rounds), Figures()

    def show(figures: Figures) -> None:
        results.update(figures)
        for name, value in figures.items():
            click.echo(f"{name:36}{value:10.3f}", err=as_json)

    show({"threads": cores()})
    with tempfile.TemporaryDirectory() as scratch:
        for part in sorted({*only} or {"training", "frozen", "inference"}, key=PARTS.index):
            show(measure(part, bench, keep or Path(scratch), reuse))
    if as_json:
        print(json.dumps(results))


if __name__ == "__main__":
    main()
