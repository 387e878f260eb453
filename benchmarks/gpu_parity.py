"""What `make gpu-check` runs before the benchmark: both stages on a GPU, and its reports against the CPU's.

python benchmarks/gpu_parity.py
"""

import sys
import tempfile
from pathlib import Path

import click
import numpy as np
import torch

sys.path.insert(0, str(Path(__file__).resolve().parent.parent))

import export
import train
from mpo import MPO
from rrg.cli import Command
from rrg.errors import UserError
from rrg.runtime import runner
from rrg.training.processes import torch_device


@click.command(cls=Command, help=__doc__)
@click.option("--device", type=click.Choice(["cuda", "cpu"]), default="cuda", help="cpu tries this script itself.")
def main(device: str) -> None:
    torch_device(device)
    with tempfile.TemporaryDirectory() as run, torch.no_grad():
        for stage in ("mle", "rl"):
            with torch.enable_grad():
                flags = f"--stage {stage} --epochs 2 --no-freeze-backbone --dataset synthetic --device {device}"
                train.main([*flags.split(), "--run", run, "--data", f"{run}/data"])
        model = MPO.load(Path(run, "rl/best.safetensors"))
        pixels = export.drawn_studies(8, model.config)
        for precision in ("fp32", "fp16"):
            export.main(["--run", run, "--out", f"{run}/{precision}", "--precision", precision])
            graphs = runner.Runner(Path(run, precision), device)
            difference = export.check_against_pytorch(model, graphs, pixels, precision, beam=3)
            print(f"{precision} on {device} against PyTorch on the CPU: log-probabilities within {difference:.2g}")

        whole = runner.open_session(Path(run, "fp32/report.onnx"), device)
        tokens, _ = whole.run(None, {"pixels": pixels, "preference": np.full((len(pixels), 2), 0.5, np.float32)})
        expected = [found.ids for (found,) in model.generate(torch.from_numpy(pixels), [(0.5, 0.5)])]
        if [tuple(row[row != 0]) for row in tokens] != expected:
            raise UserError(f"report.onnx on {device} and PyTorch on the CPU write different reports")
        print(f"report.onnx on {device}: the same tokens")


if __name__ == "__main__":
    main()
