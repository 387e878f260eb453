"""What an export of `make pairs` sees: its findings against NIH's labels, and the pictures that it finds unfamiliar.

    python benchmarks/seeing.py model data/pairs --split val --pictures FOLDER

The labels are those in the set's sources.csv, which NIH mined from its reports.
"""

import csv
import random
import sys
from itertools import compress
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parent.parent))

import click
import numpy as np
from PIL import Image, ImageDraw, ImageOps
from scipy.stats import mannwhitneyu

from rrg import Report, Reporter
from rrg.cli import PATH, Command
from rrg.core.observations import OBSERVATIONS
from rrg.core.phrasebook import FURTHER
from rrg.core.preference import grid
from rrg.reading.rules import denials
from rrg.reading.text import sentence_texts, tokenize
from rrg.reading.wording import statements
from rrg.runtime.reporter import UNSOUND

NIH_LABELS = {
    "Cardiomegaly": {"Cardiomegaly"},
    "Lung Opacity": {"Infiltration"},
    "Lung Lesion": {"Mass", "Nodule"},
    "Edema": {"Edema"},
    "Consolidation": {"Consolidation"},
    "Atelectasis": {"Atelectasis"},
    "Pneumothorax": {"Pneumothorax"},
    "Pleural Effusion": {"Effusion"},
}
REFUSING = {"foreign-image", "polarity"}
CHANGES = {
    "turned a quarter left": lambda image: image.rotate(90),
    "turned a quarter right": lambda image: image.rotate(-90),
    "upside down": lambda image: image.rotate(180),
    "negative": ImageOps.invert,
    "mirrored": ImageOps.mirror,
}
CHANGED = 100
CLINICAL, GRID = (0, 1), grid(2, 0.1)


def document(rng: random.Random) -> Image.Image:
    page = Image.new("L", (600, 800), rng.randint(215, 255))
    words = ["patient", "name", "date", "chest", "request", "ward", "signature", "cough", "12", "________"]
    size = rng.randint(10, 28)
    for top in range(40, rng.randint(300, 780), 2 * size):
        ImageDraw.Draw(page).text((40, top), " ".join(rng.choices(words, k=rng.randint(2, 8))), 0, font_size=size)
    return page.rotate(rng.uniform(-3, 3), fillcolor=255)


def gives_detail(report: str) -> bool:
    """A side, zone, size or further finding, which in this set no image shows."""
    said = [one for sentence in sentence_texts(tokenize(report)) for one in statements(sentence)]
    return any(any(one.details) or one.finding in FURTHER for one in said)


def micro_f1(stated: np.ndarray, true: np.ndarray) -> float:
    return 2 * (stated & true).sum() / (stated.sum() + true.sum())


@click.command(cls=Command, help=__doc__)
@click.argument("model", type=PATH)
@click.argument("pairs", type=PATH)
@click.option("--split", default="val")
@click.option("--pictures", type=PATH, multiple=True, help="A folder of more pictures to try.")
def main(model: Path, pairs: Path, split: str, pictures: tuple[Path, ...]) -> None:
    reporter = Reporter(model, device="cpu", allow=UNSOUND)
    sources = csv.DictReader((pairs / "sources.csv").read_text().splitlines())
    rows = [row for row in sources if row["split"] == split]
    images = [Image.open(pairs / "images" / f"{row['id']}.jpg").convert("L") for row in rows]
    drafts = [reporter(np.array(image), CLINICAL) for image in images]

    true = np.array(
        [[bool(names & set(row["nih_labels"].split("|"))) for names in NIH_LABELS.values()] for row in rows]
    )
    stated = np.array([[name in draft.stated for name in NIH_LABELS] for draft in drafts])
    aucs = []
    for name, has in zip(NIH_LABELS, true.T, strict=True):
        scores = np.array([(draft.findings or {})[name] for draft in drafts])
        aucs.append(mannwhitneyu(scores[has], scores[~has]).statistic / has.sum() / (~has).sum())
        print(f"{name}: AUC {aucs[-1]:.3f} on {has.sum()} cases")
    commonest = true.sum(0).argsort()[::-1]
    constant = max(micro_f1(np.tile(np.isin(range(8), commonest[:n]), (len(true), 1)), true) for n in range(1, 9))
    print(f"{len(rows)} images: mean AUC {np.mean(aucs):.3f}, micro F1 {micro_f1(stated, true):.3f}")
    print(f"the best constant answer: micro F1 {constant:.3f}")

    cases = true[:, list(NIH_LABELS).index("Pneumothorax")]
    marked = np.array([bool(draft.urgent) for draft in drafts])
    print(f"urgent: {marked.sum()} studies, with {marked[cases].sum()} of {cases.sum()} pneumothoraces")
    sweeps = [reporter.sweep(np.array(image), GRID) for image in images]
    for preference, column in zip(GRID, zip(*sweeps, strict=True), strict=True):
        denied = sum(OBSERVATIONS.index("Pneumothorax") in denials(one.report) for one in compress(column, cases))
        detailed = np.mean([gives_detail(one.report) for one in column])
        print(f"at {preference}: {denied} pneumothoraces denied; {detailed:.1%} of drafts give a detail")

    def tell(name: str, found: list[Report]) -> None:
        codes = [set(one.warning_codes) for one in found]
        flagged = sum(bool(own & {"unfamiliar-image", *REFUSING}) for own in codes)
        print(f"{name}: {flagged} of {len(found)} flagged, {sum(bool(own & REFUSING) for own in codes)} refused")

    tell("as they are", drafts)
    for name, change in CHANGES.items():
        tell(name, [reporter(np.array(change(image)), CLINICAL) for image in images[:CHANGED]])
    tell("drawn documents", [reporter(np.array(document(random.Random(n))), CLINICAL) for n in range(CHANGED)])
    for folder in pictures:
        tell(str(folder), [reporter(file, CLINICAL) for file in sorted(folder.iterdir())])


if __name__ == "__main__":
    main()
