"""How often the middle of a finding's region lies in a radiologist's box, beside the best fixed point for each finding.

    python benchmarks/regions.py model data/boxed --split val --split test

The drafts are those at the last objective's corner. The fixed points are chosen on the
training split. The heart is in no total, as any point in the middle of the chest lies in its box.
"""

import csv
import sys
from collections import defaultdict
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parent.parent))

import click
import numpy as np

from rrg import Reporter, UserError
from rrg.cli import PATH, Command
from rrg.runtime.regions import region
from rrg.runtime.reporter import UNSOUND

OBSERVATIONS = {  # where the boxes' names are not the model's
    "Infiltration": "Lung Opacity",
    "Mass": "Lung Lesion",
    "Nodule": "Lung Lesion",
    "Effusion": "Pleural Effusion",
    "Pleural_Thickening": "Pleural Other",
}
POINTS = np.mgrid[0.005:1:0.01, 0.005:1:0.01].reshape(2, -1).T


def inside(points: np.ndarray, boxes: np.ndarray) -> np.ndarray:
    """Whether each of the points [N, 2] lies in any of the boxes [M, 4]."""
    return np.any([((box[:2] <= points) & (points <= box[2:])).all(1) for box in boxes], axis=0)


def is_one_sided(boxes: np.ndarray) -> bool:
    """By the rule that wrote the set's reports."""
    middles, spanning = boxes[:, ::2].mean(1), (boxes[:, 0] < 0.35) & (boxes[:, 2] > 0.65)
    return bool(not spanning.any() and (all(middles <= 0.46) or all(middles >= 0.54)))


@click.command(cls=Command, help=__doc__)
@click.argument("model", type=PATH)
@click.argument("boxed", type=PATH)
@click.option("--split", multiple=True, default=["val"], help="May be repeated.")
def main(model: Path, boxed: Path, split: tuple[str, ...]) -> None:
    boxes: dict[str, dict[str, np.ndarray]] = defaultdict(lambda: defaultdict(lambda: np.empty((0, 4))))
    by_nih = set()
    for row in csv.DictReader((boxed / "boxes.csv").read_text().splitlines()):
        name, own = OBSERVATIONS.get(row["finding"], row["finding"]), boxes[row["id"]]
        own[name] = np.vstack([own[name], [float(row[edge]) for edge in ("x0", "y0", "x1", "y1")]])
        if row["source"] == "NIH":
            by_nih.add((row["id"], name))
    manifest = list(csv.DictReader((boxed / "manifest.csv").read_text().splitlines()))
    votes: dict[str, np.ndarray] = defaultdict(lambda: np.zeros(len(POINTS)))
    for name, true in (item for row in manifest if row["split"] == "train" for item in boxes[row["id"]].items()):
        votes[name] += inside(POINTS, true)

    rows = [row for row in manifest if row["split"] in split and boxes[row["id"]]]
    reporter, groups = Reporter(model, device="cpu", allow=UNSOUND), defaultdict(list)
    results = reporter.batch([boxed / row["image"] for row in rows], [{reporter.objectives[-1]: 1}])
    for row, result in zip(rows, results, strict=True):
        if isinstance(result, UserError) or not result.maps:
            raise UserError(f"{row['image']} gives no maps; check the image and the model")
        (draft,) = result.reports
        for name, true in boxes[row["id"]].items():
            box = region(name, draft.report, result.maps[name], result.views.frame)["box"]
            hits = inside(np.array([np.reshape(box, (2, 2)).mean(0), POINTS[votes[name].argmax()]]), true)
            groups[name].append(hits)
            totals = {"All": True, "All that the draft states": name in draft.stated}
            totals["All one-sided, boxed by NIH"] = (row["id"], name) in by_nih and is_one_sided(true)
            for total in totals:
                if totals[total] and name != "Cardiomegaly":
                    groups[total].append(hits)

    print(f"{'Findings':30}{'Cases':>6}{'Region':>8}{'Fixed point':>13}")
    for group, cases in sorted(groups.items()):
        by_region, by_point = np.mean(cases, axis=0)
        print(f"{group:30}{len(cases):6}{by_region:8.0%}{by_point:13.0%}")


if __name__ == "__main__":
    main()
