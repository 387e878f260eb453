"""The table of docs/results.md, from evaluated runs. Runs named NAME-seedN share a row of means and ranges.

python benchmarks/ablations.py runs/ablations/*
"""

import re
import sys
from collections import defaultdict
from pathlib import Path

import click
import numpy as np

sys.path.insert(0, str(Path(__file__).resolve().parent.parent))

from rrg.cli import PATH, Command
from rrg.evaluation.results import Results, check_comparable, read_results


def figures(results: Results) -> dict[str, float]:
    fluent, clinical = results["grid"][0], results["grid"][-1]
    return {
        "BLEU-1 at (1, 0)": fluent["bleu1"],
        "BLEU-1 at (0, 1)": clinical["bleu1"],
        "Abnormal F1 at (1, 0)": fluent["abnormal_f1"],
        "Abnormal F1 at (0, 1)": clinical["abnormal_f1"],
        "The same, images shuffled": results["controls"]["shuffled_images"][-1]["abnormal_f1"],
        "F1 at (0, 1)": clinical["f1"],
        "Hypervolume": results["steering"]["hypervolume_bleu1_abnormal_f1"],
    }


def cell(values: np.ndarray) -> str:
    return f"{values.mean():.3f}" + (f" ({values.min():.3f} to {values.max():.3f})" if np.ptp(values) >= 5e-4 else "")


@click.command(cls=Command, help=__doc__)
@click.argument("runs", nargs=-1, required=True, type=PATH)
def main(runs: tuple[Path, ...]) -> None:
    first = read_results(runs[0], "test")
    rows = defaultdict(list)
    for run in runs:
        check_comparable(first, results := read_results(run, "test"), str(run))
        rows[re.sub(r"-seed\d+$", "", run.name)].append(list(figures(results).values()))
    print("| | Seeds |", " | ".join(figures(first)), "|\n" + "|---" * (2 + len(figures(first))) + "|")
    for name, seeds in rows.items():
        print(f"| {name} | {len(seeds)} |", " | ".join(map(cell, np.array(seeds).T)), "|")


if __name__ == "__main__":
    main()
