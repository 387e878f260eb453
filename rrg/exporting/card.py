"""The model card of an export."""

import re
from collections.abc import Sequence
from itertools import product
from pathlib import Path
from typing import Any

import numpy as np

from rrg.core.files import read_versioned_json, sha256
from rrg.evaluation.results import RESULTS_FORMAT
from rrg.evaluation.tables import Table, auc_table, cell, markdown_text, title, weights
from rrg.runtime.exported import CARD, Description

SCORES = ("bleu1", "bleu4", "rouge_l", "f1", "abnormal_f1")
CHECKS = "## Checks at export"
PURPOSE = (
    "Drafts a chest X-ray report. Research software, not a medical device: its text is an unverified draft for a "
    "radiologist, never a diagnosis."
)
SYNTHETIC = "**Trained on synthetic drawings: its text means nothing on a real image.**"
DATA_TERMS = {
    "iu": "IU X-Ray (Open-i, U.S. National Library of Medicine) is under CC BY-NC-ND 4.0.",
    "mimic": "MIMIC-CXR is under PhysioNet's credentialed licence, which also governs sharing models trained on it.",
}
FREE = "any of its vocabulary, which comes from the training reports and may hold names"
MAPS = (
    "A map shows where a finding's score comes from. It is no outline and no evidence: it peaks somewhere even when "
    "the finding is absent, and often in the wrong place."
)


def model_card(description: Description, scores: Sequence[str], checks: Sequence[str]) -> str:
    """`scores` and `checks` are lines of Markdown."""
    training, size = description.training, description.preprocessing.size
    indication = f", and up to {description.indication} words of the indication" if description.indication else ""
    facts = {
        "Data": f"{training['dataset']} ({training['layout']} layout), {training['studies']:,} training studies",
        "Training": f"up to the {training['stage']} stage, {training['recipe']} recipe",
        "Objectives, in the order of a preference": ", ".join(description.objectives),
        "Labeler": training["labeler"],
        "Backbone": f"{training['backbone']}, from the weights: {training['weights']}",
        "Input": f"{description.views} x {size} x {size} pixels, 8-bit grey{indication}",
        "Writes": training["sections"].replace("both", "findings and impression"),
        "Words": f"only the {description.sentences:,} sentences of phrasebook.txt" if description.sentences else FREE,
        "Precision": description.precision,
    }
    limits = [
        "It misses findings and invents others, in fluent language. A clinical preference names more of both kinds.",
        f"It sees {'' if indication else 'no history and '}no prior study.",
        "A side, zone or size that it gives may be wrong.",
        "It has not been validated on any site, device or population but those named here.",
        *([MAPS] if description.maps else []),
    ]
    if limit := description.unfamiliarity_limit:
        limits.append(f"An image is flagged above an unfamiliarity of {limit:.3f}. A mirrored one looks familiar.")
    paragraphs = [
        [f"# {markdown_text(description.id)}"],
        [PURPOSE],
        [SYNTHETIC] if description.synthetic else [],
        [Table("", ["", ""], [[name, markdown_text(value)] for name, value in facts.items()]).markdown()],
        ["## Scores", "", *scores],
        _thresholds(description) if description.thresholds else [],
        _urgent(description) if description.urgent else [],
        [CHECKS, "", *checks],
        ["## Limits", "", *(f"- {limit}" for limit in limits)],
        ["## Terms", "", *(f"- {markdown_text(term)}" for term in training["terms"])],
    ]
    return "\n\n".join("\n".join(lines) for lines in paragraphs if lines) + "\n"


def checks_of(folder: Path) -> list[str]:
    return (folder / CARD).read_text("utf-8").partition(f"{CHECKS}\n\n")[2].partition("\n\n")[0].splitlines()


def scores_of(checkpoint: Path, description: Description) -> list[str]:
    if not (results := _find_results(checkpoint)):
        return ["Not evaluated as exported. Run evaluate.py, then export again."]
    rows = [[weights(row["preference"]), *(cell(row[name]) for name in SCORES)] for row in results["grid"]]
    conditions = (
        f"The PyTorch checkpoint, with placeholders barred, on {results['studies']:,} studies of "
        f"{results.get('data', 'its own data')}, {results['split']} split; protocol {results['protocol']}, "
        f"labeler {results['labeler']}, hedged findings counted as {results['uncertain']}, beam {results['beam']}."
    )
    if "phrasebook_sha256" in description.training:
        conditions += " These scores are from before any sentence was struck from its phrasebook."
    lines = [markdown_text(conditions), "", Table("", ["Preference", *map(title, SCORES)], rows).markdown()]
    for warning in results["warnings"]:  # a card travels, and a warning names studies in its brackets
        lines += ["", "Warning: " + markdown_text(re.sub(r" \(.*\)", "", warning, flags=re.DOTALL))]
    if findings := results.get("findings"):
        lines += ["", "The findings' probabilities, on the same studies:", "", auc_table(findings).markdown()]
    if results.get("unfamiliar") is not None:
        lines += ["", f"False alarms: {results['unfamiliar']:.1%} of these studies are flagged as unfamiliar."]
    return lines


def _find_results(checkpoint: Path) -> dict[str, Any] | None:
    """evaluate.py's saved results for this very checkpoint on the run's own data, those of the test split first."""
    digest, stage = sha256(checkpoint), checkpoint.resolve().parent
    for split, folder in product(("test", "val"), (stage.parent, stage)):
        path = folder / "evaluation" / split / "results.json"
        results = read_versioned_json(path, RESULTS_FORMAT) if path.is_file() else {}
        if results.get("checkpoint_sha256") == digest and results.get("own_data", True):
            if not results["cleaning"].startswith("r2gen"):
                return results
            if barred := results.get("as_exported"):  # the other scores are with <unk> free, which the export bars
                return results | barred | {"warnings": list(dict.fromkeys(results["warnings"] + barred["warnings"]))}
    return None


def _thresholds(description: Description) -> list[str]:
    log_odds = np.array([*description.thresholds, description.ceiling, *description.doubts])
    chances, objectives = (1 + np.tanh(log_odds / 2)) / 2, list(map(markdown_text, description.objectives))
    header = ["Observation", *(f"Stated, {name}" for name in objectives), "Ceiling"]
    header += [f"Not denied, {name}" for name in objectives if description.doubts]
    rows = [[name, *(f"{x:.3f}" for x in row)] for name, row in zip(description.observations, chances.T, strict=True)]
    return [
        "## Thresholds",
        "",
        "The probabilities from which a finding is to be stated, or at least not denied, at each objective's corner. "
        "A preference mixes their log-odds. Above its ceiling a finding is to be stated at every preference.",
        "",
        Table("", header, rows).markdown(),
    ]


def _urgent(description: Description) -> list[str]:
    lines = ["## Urgent studies", ""]
    for name, least in description.urgent.items():
        lines.append(f"- {name}: a study is marked from a probability of {least:.3f}, at every preference.")
        if counts := description.training["urgent"].get(name):
            found, cases = counts["found"], counts["cases"]
            lines[-1] += f" That marked {counts['flagged']:,} of the {counts['studies']:,} studies on which it was set"
            lines[-1] += f", and {found:,} of their {cases:,} cases: "
            lines[-1] += f"a sensitivity of {found / cases:.0%}." if cases else "no measure."
    return [*lines, "", "**The mark's absence clears nobody.** It only says which studies to read first."]


def terms(origin: dict[str, Any]) -> list[str]:
    """Of all that a checkpoint learned from, in any stage."""
    found = []
    for settings in (*origin.get("earlier", []), origin["settings"]):
        if origin["layout"] != "synthetic" or settings.get("data") != origin["settings"].get("data"):
            found.append(
                DATA_TERMS.get(settings["dataset"], "The training data's terms apply; ask whoever trained it.")
            )
        if table := Path(settings.get("labels") or "").name:
            found.append(
                f"The findings head also learned from the images and labels of {table}, whose terms apply. CheXpert's "
                "and MIMIC-CXR's, for example, allow research only."
            )
        if settings["labeler"] == "chexbert" and (settings["stage"] == "rl" or settings.get("findings")):
            found.append(
                "It learned from CheXbert's labels. Stanford licenses CheXbert for non-commercial academic use."
            )
    if origin["weights"] != "random":
        found.append(
            f"The backbone started from {origin['weights']}, whose licence applies. Weights pretrained on ImageNet "
            "also derive from images that are offered for non-commercial research only."
        )
    return list(dict.fromkeys(found)) or ["The training data was drawn by this project, and carries no terms."]
