"""Where evaluations are kept, how they are read back, which can be compared, and the spread between seeds."""

import csv
import hashlib
import json
import re
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from rrg import __version__
from rrg.core.errors import UserError, log
from rrg.core.files import read_versioned_json
from rrg.core.preference import parse_all
from rrg.data.tables import write_csv
from rrg.evaluation.scoring import Text
from rrg.evaluation.steering import Weights, corners, direction, watched
from rrg.training.run_folder import StageFolder

Results = dict[str, Any]

RESULTS_FORMAT = 1
HEADER: Results = {"format": RESULTS_FORMAT, "version": __version__}
REPORT_COLUMNS = ("id", "preference", "prediction", "reference")  # of reports.csv
IMPRESSION_COLUMNS = ("prediction_impression", "reference_impression")  # its last, for a model with both parts
# What two evaluations must share to be compared.
COMPARABLE = ("split", "protocol", "cleaning", "labeler", "uncertain", "references_sha256", "studies")
NO_METHOD = ("seed", "data", "image_root", "studies", "checkpoint_sha256", "held_out")  # in which seeds may differ


def fingerprint(references: Iterable[tuple[str, str]]) -> str:
    return hashlib.sha256(json.dumps(sorted(references)).encode()).hexdigest()


def data_name(source: Path) -> str:
    """Enough to know a data set by, and fit to publish on a model card."""
    source = source.resolve()
    return f"{source.parent.name}/{source.name}"


def other_data_folder(split: str, source: Path) -> str:
    """A folder's name that no evaluation on another file has."""
    readable = re.sub(r"\W+", "-", data_name(source))[:60]
    return f"{split}-{readable}-{hashlib.sha256(bytes(source.resolve())).hexdigest()[:8]}"


def preference_label(preference: Weights) -> str:
    return ",".join(f"{name}={weight:g}" for name, weight in preference.items())


def evaluation_folder(checkpoint: Path, name: str) -> Path:
    """In the run's folder for the checkpoint that stands for the run, and beside any other, so that none is lost."""
    run = checkpoint.parent.parent
    last = next((stage.best for stage in map(StageFolder, (run / "rl", run / "mle")) if stage.best.is_file()), None)
    return (run if checkpoint == last else checkpoint.parent) / "evaluation" / name


def export_folder(model_id: str, split: str, source: Path) -> Path:
    return Path("runs", Path(model_id).name, "evaluation", other_data_folder(split, source))


def find_results(place: Path, name: str) -> Path:
    """The saved evaluation of a run or a stage, or the one in a folder or file that --out made.

    What is other data to one model may be another's own split, so that is looked for too.
    """
    split, best = name.partition("-")[0], StageFolder(place).best
    folders = [place / "evaluation" / name, place, evaluation_folder(best, name)]
    folders += [place / "evaluation" / split, evaluation_folder(best, split)]
    path = next(filter(Path.is_file, (place, *(folder / "results.json" for folder in folders))), None)
    if path is None:
        raise UserError(f"{place} has no saved evaluation of the {split} studies; first run evaluate.py on it")
    if path.suffix != ".json":
        raise UserError(f"{path} is neither an evaluated run nor its results.json; give one of those")
    return path


def read_results(place: Path, name: str) -> Results:
    path = find_results(place, name)
    results = read_versioned_json(path, RESULTS_FORMAT)
    try:
        corners(results["grid"])
    except (KeyError, TypeError, AttributeError, ValueError) as error:
        raise UserError(f"{path} is not the evaluation of a run; give a run or its results.json") from error
    return results


def is_saved_reports(path: Path) -> bool:
    with path.open("rb") as file:
        header = tuple(file.readline(100).decode(errors="replace").strip().split(","))
    return header in (REPORT_COLUMNS, REPORT_COLUMNS + IMPRESSION_COLUMNS)


def write_reports(
    folder: Path, ids: list[str], preferences: Sequence[Weights], reports: list[Sequence[Text]], true: Sequence[Text]
) -> None:
    has_parts = true[0].parted is not None

    def cells(*texts: Text) -> list[str]:
        return [text.text for text in texts] + [text.part("impression").text for text in texts if has_parts]

    lines = (
        (name, preference_label(preference), *cells(made[index], reference))
        for index, preference in enumerate(preferences)
        for name, made, reference in zip(ids, reports, true, strict=True)
    )
    write_csv(folder / "reports.csv", REPORT_COLUMNS + (IMPRESSION_COLUMNS if has_parts else ()), lines)


def read_reports(results: Path, ids: Sequence[str], preferences: Sequence[Weights]) -> list[list[Text]]:
    """Each study's reports at these preferences, from beside a results.json, less the apostrophes for spreadsheets."""
    path = results.with_name("reports.csv")
    if results.name != "results.json" or not path.is_file():
        log.warning("%s comes without its reports.csv, so it is plotted but not tested", results)
        return []
    try:
        with path.open(encoding="utf-8", newline="") as file:
            rows = list(csv.DictReader(file))
        saved = {(row["id"].lstrip("'"), row["preference"]): row["prediction"].lstrip("'") for row in rows}
        labels = list(map(preference_label, preferences))
        return [[Text.of_text(saved[name.lstrip("'"), label], "none") for label in labels] for name in ids]
    except (KeyError, AttributeError, ValueError, csv.Error) as error:
        raise UserError(f"{path} is altered or holds other studies; evaluate that run again") from error


def check_comparable(ours: Results, theirs: Results, name: str) -> None:
    """Refuse results that were measured in another way than ours, as far as ours are known yet."""
    for key in COMPARABLE:
        if key in ours and ours[key] != theirs.get(key):
            difference = f"{key}: {theirs.get(key)}, not {ours[key]}" if key != "references_sha256" else "references"
            raise UserError(f"{name} is not comparable, as it differs in {difference}; evaluate both in the same way")
    for score in watched(ours["grid"][0]) if "grid" in ours else ():
        if not all(isinstance(row.get(score), int | float) for row in theirs["grid"]):
            raise UserError(f"{name} is not comparable, as it has no {score} score; evaluate both in the same way")


def read_runs(places: Sequence[Path], split: str) -> dict[str, Results]:
    if not places:
        raise UserError("this needs evaluated runs after it, such as runs/seed1 runs/seed2")
    runs = {str(place): read_results(place, split) for place in places}
    for name, results in runs.items():
        check_comparable({key: runs[str(places[0])].get(key) for key in COMPARABLE}, results, name)
    return runs


def difference(ours: Results, theirs: Results) -> str | None:
    """What keeps two evaluated runs from being seeds of one method, as far as both have recorded it."""
    first, second = (
        {key: results[key] for key in ("dataset", "stage", "recipe", "objectives", "beam")}
        | results.get("settings", {})
        | {"grid": [list(row["preference"].values()) for row in results["grid"]]}
        for results in (ours, theirs)
    )
    differing = (key for key in first if first[key] != second.get(key, first[key]))
    return next((f"{key}: {second[key]}, not {first[key]}" for key in differing), None)


def over_seeds(runs: dict[str, Results]) -> Results:
    """The runs' results in the shape of one run's, with the mean, min and max in place of each figure."""
    first = next(iter(runs.values()))
    for name, results in runs.items():
        if other := difference(first, results):
            raise UserError(f"{name} is no seed of the same method, as it has another {other}; use --table for those")
    if len({results["checkpoint_sha256"] for results in runs.values()}) < len(runs):
        raise UserError(f"two of {', '.join(runs)} have the same checkpoint; give each seed once")
    parts = ("grid", "steering", "controls", "findings", "unfamiliar")
    return {
        **HEADER,
        "runs": list(runs),
        **{key: first[key] for key in ("objectives", *COMPARABLE)},
        **{part: spread([results.get(part) for results in runs.values()]) for part in parts},
        "warnings": [f"{name}: {warning}" for name, results in runs.items() for warning in results["warnings"]],
    }


def spread(values: Sequence[Any]) -> Any:
    """None for what some run lacks. A run's intervals and calibration are left out, as their mean means nothing."""
    if None in values:
        return None
    first = values[0]
    if isinstance(first, dict):
        kept = [key for key in first if "interval" not in key and key not in ("calibration", "fixed_reports")]
        return {key: first[key] if key == "preference" else spread([one.get(key) for one in values]) for key in kept}
    if isinstance(first, list):
        return [spread(items) for items in zip(*values, strict=True)] if len(set(map(len, values))) == 1 else None
    return {"mean": float(np.mean(values)), "min": min(values), "max": max(values)}


def side_by_side(runs: dict[str, Results], prefs: Sequence[str]) -> Results:
    """A row for each run or group of seeds at each preference, by default the one nearest to equal weights."""
    groups: list[dict[str, Results]] = []
    for name, results in runs.items():
        for group in groups if "settings" in results else ():
            if all("settings" in one and not difference(one, results) for one in group.values()):
                group[name] = results
                break
        else:
            groups.append({name: results})
    rows = []
    for group in groups:
        name, summed = next(iter(group)), over_seeds(group)
        grid = np.array([list(row["preference"].values()) for row in summed["grid"]])
        for wanted in parse_all(prefs, summed["objectives"]):
            distances = np.linalg.norm(grid - wanted, axis=1).round(6)
            if prefs and distances.min():
                raise UserError(f"{name} was not evaluated at that preference; evaluate it with the same --pref")
            rows.append({"runs": list(group)} | summed["grid"][distances.argmin()])
    fixed = [row for results in runs.values() for row in results["controls"]["fixed_reports"]]
    scores = dict.fromkeys(name for row in fixed for name in row["intervals"])
    best = {name: direction(name) * max(direction(name) * row[name] for row in fixed if name in row) for name in scores}
    return {**HEADER, **{key: summed[key] for key in COMPARABLE}, "rows": rows, "fixed_report": best, "warnings": []}
