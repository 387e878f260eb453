"""A seeded data set of drawn chests whose reports name what the drawings show.

Word overlap and clinical accuracy pull apart here, as they do in real reports. A faint haze looks the same whichever of
four findings it hides, and each is less likely than not. Naming them is the better bet for F1. For BLEU the normal
sentences are, as they are long and nearly always the same, while a finding has many wordings.
"""

import random
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from PIL import Image

from rrg.core.errors import UserError
from rrg.core.files import write_json
from rrg.core.folders import atomic_folder
from rrg.data.studies import SPLITS

MARKER = "synthetic"  # a key of annotation.json, so that it stays with the file wherever that is copied
FAINT = 0.0  # the strength of a finding that shows only as a haze
HAZE = {"pneumonia": 0.44, "effusion": 0.42, "atelectasis": 0.4, "consolidation": 0.38}  # what it hides, how often
PLAIN = ("cardiomegaly", "nodule", "effusion", "pneumothorax", "pacemaker")

# For each part of a report: the usual normal sentence, then a rarer one.
NORMAL = {
    "heart": ["The heart is normal in size.", "Normal heart size."],
    "lungs": ["There is no nodule.", "No lung nodule is seen."],
    "air": ["No pneumothorax is seen.", "There is no pneumothorax."],
}

# For each finding: the part whose normal sentence it replaces, and its wordings.
FINDINGS = {
    "cardiomegaly": ("heart", "Cardiomegaly is present.|The heart is enlarged.|Cardiomegaly."),
    "nodule": ("lungs", "Round {} lung nodule.|A nodule projects on the {}.|Solitary {} pulmonary nodule."),
    "pneumothorax": ("air", "Apical {} pneumothorax.|Pneumothorax on the {}.|A {} pneumothorax is noted."),
    "effusion": ("base", "Layering {} effusion.|Loculated {} effusion.|Dependent {} pleural fluid."),
    "pneumonia": ("base", "Early {} pneumonia.|Developing {} infection.|Subtle {} bronchopneumonia."),
    "atelectasis": ("base", "Linear {} atelectasis.|Platelike {} atelectasis.|Partial {} collapse."),
    "consolidation": ("base", "Patchy {} consolidation.|Faint {} consolidation.|Hazy {} consolidations."),
    "pacemaker": ("device", "A {} pacemaker.|Implanted {} pacemaker.|Pacemaker with one lead."),
}


@dataclass(frozen=True)
class Finding:
    name: str
    side: str  # the patient's, so "left" is on the right of a frontal image
    strength: float  # 0 to 1


def generate(folder: Path, studies: int = 1500, size: int = 96, seed: int = 0) -> None:
    """Write annotation.json and images/, split 7:1:2. The folder appears whole or not at all."""
    if folder.exists() and (not folder.is_dir() or any(folder.iterdir())):
        raise UserError(f"{folder} already exists and is not empty; remove it or choose another folder")
    rng = random.Random(seed)
    splits: dict[str, list[object]] = {split: [] for split in SPLITS}
    with atomic_folder(folder) as scratch:
        for number in range(studies):
            name, findings = f"{number:04d}", choose_findings(rng)
            paths = [f"{name}/0.png", f"{name}/1.png"]
            (scratch / "images" / name).mkdir(parents=True)
            for path, lateral in zip(paths, (False, True), strict=True):
                draw(findings, size, rng, lateral).save(scratch / "images" / path, compress_level=1)
            split = {1: "val", 2: "test", 7: "test"}.get(number % 10, "train")
            report, drawn = describe(findings, rng), [vars(finding) for finding in findings]
            splits[split].append({"id": name, "report": report, "image_path": paths, "split": split, "drawn": drawn})
        write_json(scratch / "annotation.json", {MARKER: {"studies": studies, "size": size, "seed": seed}, **splits})


def choose_findings(rng: random.Random) -> list[Finding]:
    sides = ("left", "right")
    if rng.random() < 0.55:
        side, hidden = rng.choice(sides), [name for name, chance in HAZE.items() if rng.random() < chance]
        return [Finding(name, side, FAINT) for name in hidden or ["haze"]]
    names = rng.sample(PLAIN, rng.choices([0, 1, 2], weights=[20, 50, 30])[0])
    return [Finding(name, rng.choice(sides), round(rng.uniform(0.2, 1), 2)) for name in names]


def describe(findings: list[Finding], rng: random.Random) -> str:
    said: dict[str, list[str]] = {part: [] for part in (*NORMAL, "base", "device")}
    for finding in sorted(findings, key=lambda finding: finding.name):
        if finding.name in FINDINGS:
            part, wordings = FINDINGS[finding.name]
            said[part].append(rng.choice(wordings.split("|")).format(finding.side))
    for part, (usual, rarer) in NORMAL.items():
        said[part] = said[part] or [usual if rng.random() < 0.9 else rarer]
    return " ".join(sentence for sentences in said.values() for sentence in sentences)


class _Canvas:
    """A grey picture with coordinates from -1 to 1, x to the right and y down, placed a little off centre."""

    def __init__(self, size: int, rng: random.Random) -> None:
        axis = np.linspace(-1, 1, size, dtype=np.float32) * rng.uniform(0.96, 1.04)
        self.x = axis[None, :] + rng.uniform(-0.03, 0.03)
        self.y = axis[:, None] + rng.uniform(-0.03, 0.03)
        self.pixels = np.full((size, size), 0.05, dtype=np.float32)

    def oval(self, x: float, y: float, half_width: float, half_height: float, squareness: int = 2) -> np.ndarray:
        """A mask with a soft edge."""
        distance = np.abs((self.x - x) / half_width) ** squareness + np.abs((self.y - y) / half_height) ** squareness
        return np.clip((1 - distance) * 6, 0, 1)

    def paint(self, mask: np.ndarray, grey: float | np.ndarray) -> None:
        self.pixels += mask * (grey - self.pixels)


def draw(findings: list[Finding], size: int, rng: random.Random, lateral: bool = False) -> Image.Image:
    canvas = _Canvas(size, rng)
    canvas.paint(canvas.oval(0, 0.15, 0.8 if lateral else 0.95, 1.1, squareness=4), 0.55)
    centres = {"right": 0.0, "left": 0.0} if lateral else {"right": -0.43, "left": 0.43}
    lungs = {side: canvas.oval(x, -0.03, 0.58 if lateral else 0.34, 0.7, squareness=3) for side, x in centres.items()}
    ribs = 0.04 * np.sin(24 * (canvas.y - 0.3 * canvas.x**2))
    for lung in lungs.values():
        canvas.paint(lung, 0.3 + ribs)
    canvas.paint(canvas.oval(0.64 if lateral else 0, 0, 0.08, 1.1, squareness=4), 0.66)  # the spine

    growth = next((0.16 + 0.14 * finding.strength for finding in findings if finding.name == "cardiomegaly"), 0)
    canvas.paint(canvas.oval(-0.22 if lateral else 0.08, 0.32, 0.22 + growth, 0.24 + growth / 2), 0.7)
    shown = {one.name if one.strength > FAINT else "haze": one for one in findings}  # one haze, whatever it hides
    for finding in sorted(shown.values(), key=lambda one: one.name in ("nodule", "pacemaker")):  # small ones on top
        _draw_finding(canvas, finding, centres[finding.side], lungs[finding.side])

    noise = np.random.default_rng(rng.getrandbits(32)).normal(0, 0.012, canvas.pixels.shape)
    pixels = canvas.pixels * rng.uniform(0.95, 1.05) + noise
    return Image.fromarray((np.clip(pixels, 0, 1) * 255).astype(np.uint8))


def _draw_finding(canvas: _Canvas, finding: Finding, x: float, lung: np.ndarray) -> None:
    """Draw on the lung whose centre line is at `x`. A texture lets a small network find a thing from within it."""
    strength, streaks = finding.strength, 0.07 * np.sin(32 * canvas.x)
    if strength == FAINT:
        canvas.pixels += (0.13 + streaks) * canvas.oval(x, 0.5, 0.34, 0.3)
    elif finding.name == "nodule":
        blob = np.exp(-((canvas.x - x) ** 2 + (canvas.y + 0.3 * strength) ** 2) / 0.03)
        canvas.pixels += blob * (0.45 + 2 * streaks * np.sin(32 * canvas.y))
    elif finding.name == "effusion":  # fluid whitens the base, and climbs the chest wall
        level = 0.34 - 0.3 * strength - 0.6 * (canvas.x - x) ** 2
        canvas.paint(lung * np.clip((canvas.y - level) * 20, 0, 1), 0.78 + 0.1 * strength + streaks)
    elif finding.name == "pneumothorax":  # black air at the apex, above the thin white edge of the lung
        edge = -0.38 + 0.25 * strength
        canvas.paint(lung * (canvas.y < edge), 0.02)
        canvas.paint(lung * (np.abs(canvas.y - edge) < 0.02), 0.6)
    elif finding.name == "pacemaker":  # a metal box under the collar bone, and its lead down to the heart
        x = 1.2 * x or -0.5
        canvas.paint(canvas.oval(x / 2, -0.66, abs(x) / 2, 0.025, squareness=6), 1.0)
        canvas.paint(canvas.oval(0, -0.18, 0.025, 0.5, squareness=6), 1.0)
        canvas.paint(canvas.oval(x, -0.64, 0.16 + 0.06 * strength, 0.11 + 0.04 * strength, squareness=6), 1.0)
