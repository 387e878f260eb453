"""What earlier releases stored of a stage, in today's terms."""

from typing import Any

ADDED_IN_2 = {
    **dict.fromkeys(("id_column", "image_column", "report_column", "image_root", "labels"), ""),
    **{"backbone_depth": 0, "patch_grid": 0, "rehearsal": 0.0, "indication": False, "validate_every": 2000},
}


def upgraded_settings(stored: dict[str, Any]) -> dict[str, Any]:
    """Release 1's values for the parts of its recipe that are gone or have another meaning do not hold."""
    if stored["recipe"] == "paper":
        stored = {"entropy": 0.0} | stored
    if "kl" in stored:
        return stored
    settings = ADDED_IN_2 | stored | {"anchor": 0.0, "finding_bonus": 0.0}
    settings |= {"kl": 0.0, "balance": False} if stored["recipe"] == "paper" else {"kl": 0.003, "balance": True}
    for name, old, new in (("threshold", 0.2, 0.0), ("flaw_penalty", 0.1, 0.2)):
        if stored[name] == old:
            settings[name] = new
    return settings


def upgraded_record(record: dict[str, Any]) -> dict[str, Any]:
    """stage.json. An earlier release had other defaults, so a stage that it began `keeps` all its settings."""
    if record["format"] > 2:
        return record
    settings = upgraded_settings(record["settings"]) | {"patience": 0, "brevity": 0.0, "entropy": 0.0}
    keeps = [name for name in settings if name != "processes"]
    return {"begun_in": record["format"], "changes": []} | record | {"settings": settings, "keeps": keeps}
