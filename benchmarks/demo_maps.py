"""How often each finding's map peaks on what is drawn, on the test split of the synthetic set.

python benchmarks/demo_maps.py runs/synthetic data/synthetic
"""

import json
import random
import sys
from collections import defaultdict
from pathlib import Path

import numpy as np
from scipy.ndimage import binary_closing, binary_fill_holes

sys.path.insert(0, str(Path(__file__).resolve().parent.parent))

from rrg.data.synthetic import FINDINGS, Finding, draw
from rrg.documents.report import stated
from rrg.notebook import CheckpointReporter

SIZE = 192


def outline(finding: Finding) -> np.ndarray:
    """The pixels that it changes in a chest, with any that those enclose: an enlarged heart changes only its rim."""
    clear, drawn = (np.asarray(draw(findings, SIZE, random.Random(0)), float) for findings in ([], [finding]))
    changed = np.abs(drawn - clear) > 15
    if finding.name == "cardiomegaly":
        changed = binary_closing(changed, iterations=SIZE // 16)
    return binary_fill_holes(changed)


def main(run: str, folder: str, split: str = "test") -> None:
    studies, hits = json.loads(Path(folder, "annotation.json").read_text())[split], defaultdict(list)
    results = CheckpointReporter(run, device="cpu").batch(
        Path(folder, "images", one["image_path"][0]) for one in studies
    )
    for study, result in zip(studies, results, strict=True):
        assert not isinstance(result, Exception)
        for finding in (Finding(**one) for one in study["drawn"] if one["name"] in FINDINGS):
            log_odds = result.maps[stated(FINDINGS[finding.name][1].partition("|")[0])[0]]
            middle = (np.array(np.unravel_index(log_odds.argmax(), log_odds.shape)) + 0.5) * SIZE / len(log_odds)
            hits[finding.name].append(outline(finding)[tuple(middle.astype(int))])
    for name, found in sorted(hits.items()):
        print(f"{name:13} {sum(found)} of {len(found)} ({np.mean(found):.0%})")


if __name__ == "__main__":
    main(*sys.argv[1:])
