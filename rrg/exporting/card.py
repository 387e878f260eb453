"""The model card of an export."""

import json
from pathlib import Path
from typing import Any

from rrg.files import sha256
from rrg.runtime.exported import Description

_DATA_TERMS = {
    "iu": "IU X-Ray (Open-i, U.S. National Library of Medicine) is under CC BY-NC-ND 4.0.",
    "mimic": "MIMIC-CXR is under PhysioNet's credentialed licence, which also governs sharing models trained on it.",
}
_SCORES = ("bleu1", "bleu4", "rouge_l", "f1", "abnormal_f1")


def find_scores(checkpoint: Path) -> dict[str, Any] | None:
    """evaluate.py's saved results for this very checkpoint, those of the test split first."""
    digest = sha256(checkpoint)
    for split in ("test", "val"):
        path = checkpoint.parent.parent / "evaluation" / split / "results.json"
        if path.is_file() and (results := json.loads(path.read_bytes())).get("checkpoint_sha256") == digest:
            return results
    return None


def model_card(description: Description, checks: dict[str, float], results: dict[str, Any] | None) -> str:
    training, size = description.training, description.preprocessing.size
    lines = [
        f"# {description.id}",
        "",
        "Drafts a chest X-ray report. Research software, not a medical device: its text is an unverified draft for a "
        "radiologist, never a diagnosis.",
        "\n**Trained on synthetic drawings: its text means nothing on a real image.**\n"
        if description.synthetic
        else "",
        "| | |",
        "|---|---|",
        f"| Data | {training['dataset']} ({training['layout']} layout), {training['studies']:,} training studies |",
        f"| Training | up to the {training['stage']} stage, {training['recipe']} recipe |",
        f"| Objectives, in the order of a preference | {', '.join(description.objectives)} |",
        f"| Labeler of the clinical rewards | {training['labeler']} |",
        f"| Backbone | {training['backbone']}, from the weights: {training['weights']} |",
        f"| Input | {description.views} x {size} x {size} pixels, 8-bit grey |",
        f"| Precision | {description.precision} |",
        "",
        "## Scores",
        "",
        *(_score_table(results) if results else ["Not evaluated. Run evaluate.py, then export again."]),
        "",
        "## Checks at export",
        "",
        *(f"- {name}: {value:.4g}" for name, value in checks.items()),
        "",
        "## Limits",
        "",
        "- It misses findings and invents others, in fluent language. A clinical preference names more of both kinds.",
        "- It sees no history and no prior study, though its wording may refer to one.",
        "- Sides, sizes and measurements are not checked by any of its rewards.",
        "- It has not been validated on any site, device or population but that of its training data.",
        "",
        "## Terms",
        "",
        *(f"- {term}" for term in _terms(description)),
    ]
    return "\n".join(lines) + "\n"


def _score_table(results: dict[str, Any]) -> list[str]:
    lines = [
        f"The PyTorch checkpoint on {results['studies']:,} studies of the {results['split']} split; "
        f"protocol {results['protocol']}, labeler {results['labeler']}.",
        "",
        f"| Preference | {' | '.join(_SCORES)} |",
        "|---" * (1 + len(_SCORES)) + "|",
    ]
    for row in results["grid"]:
        weights = ", ".join(f"{weight:.2g}" for weight in row["preference"].values())
        lines.append(f"| {weights} | " + " | ".join(f"{row[name]:.3f}" for name in _SCORES) + " |")
    return lines + [f"\nWarning: {warning}" for warning in results["warnings"]]


def _terms(description: Description) -> list[str]:
    training = description.training
    terms = [
        _DATA_TERMS.get(training["dataset"], "The terms of the training data apply; ask whoever trained the model.")
    ]
    if description.synthetic:
        terms = ["The training data was drawn by this project, and carries no terms."]
    if training["weights"] != "random":
        terms.append(
            f"The backbone started from {training['weights']}, whose licence applies. Weights pretrained on ImageNet "
            "also derive from images that are offered for non-commercial research only."
        )
    if training["labeler"] == "chexbert" and training["stage"] == "rl":
        terms.append("Clinical rewards came from CheXbert, which Stanford licenses for non-commercial academic use.")
    return terms
