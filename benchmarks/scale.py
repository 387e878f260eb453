"""Time per study and peak memory at 1,000 and 10,000 studies, in training and in batch inference.

    python benchmarks/scale.py

The model is small, so that whatever grows with the number of studies stands out. Times leave out the start-up.
"""

import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import click

ROOT = Path(__file__).resolve().parent.parent
sys.path.insert(0, str(ROOT))

from rrg.data import synthetic

SMALL = "--dataset synthetic --image-size 32 --width 32 --layers 1 --max-length 16 --batch-size 50 --epochs 1"


def measure(folder: Path, script: str, arguments: str, begins_after: str) -> tuple[float, float]:
    """The seconds from a notice to the process's last one, and its peak memory in MB."""
    command = [sys.executable, str(ROOT / script), *arguments.split()]
    process = subprocess.Popen(command, cwd=folder, stdout=subprocess.DEVNULL, stderr=subprocess.PIPE, text=True)
    assert process.stderr
    notices = [(time.perf_counter(), line) for line in process.stderr]
    _, status, usage = os.wait4(process.pid, 0)
    if status:
        raise click.ClickException(notices[-1][1])
    return notices[-1][0] - next(when for when, line in notices if begins_after in line), usage.ru_maxrss * 1024 / 1e6


@click.command(help=__doc__)
@click.argument("sizes", nargs=-1, type=click.IntRange(min=50))
def main(sizes: tuple[int, ...]) -> None:
    sizes = sizes or (1_000, 10_000)
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        synthetic.generate(folder / "drawings", studies=200, size=48)
        drawn = json.loads((folder / "drawings/annotation.json").read_text())["train"]
        print("| Job | Studies | ms a study | Peak MB |\n|---|---|---|---|")
        for size in sizes:
            rows = ["id,image,report,split"]
            for number in range(size):
                study, split = drawn[number % len(drawn)], "val" if number % 50 == 0 else "train"
                rows.append(f'{number},drawings/images/{study["image_path"][0]},"{study["report"]} {number}.",{split}')
            (folder / "studies.csv").write_text("\n".join(rows))

            common = f"{SMALL} --data studies.csv --run run{size} --min-count 3"
            results = {
                stage: measure(folder, "train.py", f"--stage {stage} {common}", "kept") for stage in ("mle", "rl")
            }
            if size == sizes[0]:
                measure(folder, "export.py", f"--run run{size}", "tracing")
            results["inference"] = measure(folder, "infer.py", "studies.csv --pref 0.5,0.5", "draft")
            for job, (seconds, peak) in results.items():
                print(f"| {job} | {size:,} | {1000 * seconds / size:.1f} | {peak:.0f} |", flush=True)


if __name__ == "__main__":
    main()
