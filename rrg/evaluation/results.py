"""An evaluation's results, and the files that keep them."""

import hashlib
import json
import re
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, field, fields
from itertools import product
from pathlib import Path
from typing import Any

from rrg import __version__
from rrg.core.errors import UserError
from rrg.core.files import read_versioned_json, sha256
from rrg.data.tables import write_csv
from rrg.evaluation.drafts import Draft, Drafts
from rrg.evaluation.scoring import Method, Scores
from rrg.training.run_folder import find_checkpoint

RESULTS_FORMAT = 1
RESULTS, REPORTS = "results.json", "reports.csv"
REPORT_COLUMNS = ("id", "preference", "prediction", "reference", "prediction_impression", "reference_impression")
SAME_STUDIES = ("split", "protocol", "cleaning", "references_sha256")
SAME_SCORES = (*SAME_STUDIES, "labeler", "labeler_version", "uncertain", "studies")


@dataclass
class Results:
    """The keys of the JSON, as docs/evaluation.md defines them. What a release did not store keeps its default."""

    format: int = RESULTS_FORMAT
    version: str = __version__
    studies: int = 0
    split: str | None = None
    protocol: str = "full"
    cleaning: str = ""
    references_sha256: str | None = None
    labeler: str = "rules"
    labeler_version: str = ""
    uncertain: str = "negative"
    warnings: list[str] = field(default_factory=list)
    grid: list[Scores] = field(default_factory=list)  # a row of scores for each preference
    paired: list[Scores] = field(default_factory=list)  # the leads over the MLE checkpoint and --compare
    by: Scores | None = None
    reading: str | None = None  # this and the next are of files, and the rest of a model
    unsigned: int | None = None
    run: str | None = None
    checkpoint_sha256: str | None = None
    stage: str | None = None
    recipe: str | None = None
    dataset: str | None = None
    settings: dict[str, Any] | None = None
    objectives: Sequence[str] = ()
    beam: int | None = None
    placeholders: str | None = None
    data: str | None = None
    own_data: bool = False  # the run's own split, wherever it lies now
    skipped: int = 0
    overlap: int | None = None  # studies that were left out as trained on; an older export cannot tell
    with_indication: float | None = None
    findings: Scores | None = None
    unfamiliar: float | None = None
    urgent: Scores | None = None
    readers: Scores | None = None
    shuffles: int | None = None
    controls: Scores = field(default_factory=dict)
    steering: Scores = field(default_factory=dict)
    comparisons: list[Scores] = field(default_factory=list)  # the leads over the blind controls
    as_exported: Scores | None = None
    more: Scores = field(default_factory=dict)  # the further keys of --seeds, --table and --tuned

    def note(self, method: Method, rows: Sequence[Draft]) -> None:
        """What is scored, and how."""
        references = sorted((row.study.id, " ".join(row.reference.tokens)) for row in rows)
        self.studies, self.references_sha256 = len(rows), hashlib.sha256(json.dumps(references).encode()).hexdigest()
        self.labeler, self.labeler_version = (one.name, one.version) if (one := method.labeler) else ("none", "")
        self.uncertain = method.uncertain

    def alike(self, **others: Any) -> "Results":
        """New results under the same conditions."""
        return Results(**{key: getattr(self, key) for key in SAME_SCORES}, **others)

    def require_same(self, theirs: "Results", name: object, keys: Sequence[str] = SAME_SCORES) -> None:
        for key in keys:
            if None not in (values := (getattr(theirs, key), getattr(self, key))) and values[0] != values[1]:
                difference = "references" if key == "references_sha256" else f"{key}: {values[0]}, not {values[1]}"
                raise UserError(f"{name} is not comparable, as it differs in {difference}; evaluate both alike")

    def to_json(self) -> dict[str, Any]:
        """A file's one row stands in the place of a grid."""
        row = self.grid[0] if self.grid and self.grid[0]["preference"] == "" else {}
        left_out = ("more", "preference", "grid" if row else "")
        return {key: value for key, value in (vars(self) | row | self.more).items() if key not in left_out}


def label(preference: Any) -> str:
    return preference if isinstance(preference, str) else ",".join(f"{name}={x:g}" for name, x in preference.items())


def write_reports(folder: Path, drafts: Drafts) -> None:
    """As tokens, so that they are never cleaned twice."""
    has_parts, lines = drafts.rows[0].reference.parted is not None, []
    for (index, preference), row in product(enumerate(drafts.preferences), drafts.rows):
        texts = [row.reports[index], row.reference]
        texts += [text.part("impression") for text in texts if has_parts]
        lines.append((row.study.id, label(preference), *(" ".join(text.tokens) for text in texts)))
    write_csv(folder / REPORTS, REPORT_COLUMNS[: len(lines[0])], lines)


def kind_of(path: Path) -> str | None:
    """RESULTS or REPORTS for a file that an evaluation wrote, whatever its name. Others' files have these names too."""
    with suppress(OSError), path.open("rb") as file:
        if re.match(rb'\s*\{\s*"format"', start := file.read(200)):
            return RESULTS
        return REPORTS if re.match("{},{},{},{}(,{},{})?\r?\n".format(*REPORT_COLUMNS).encode(), start) else None
    return None


def is_evaluation(place: Path) -> bool:
    return not place.is_file() or place.suffix == ".safetensors" or kind_of(place) == RESULTS


def read_results(place: Path, name: str) -> tuple[Results, Path]:
    """The evaluation `name` of a run's present checkpoint, or the one in a folder or file; and its reports.csv.

    What is other data to one model may be another's own split, so that is looked for too.
    """
    split, homes, digest = name.partition("-")[0], [place], None
    with suppress(UserError):
        if (checkpoint := find_checkpoint(place)).suffix == ".safetensors":
            homes, digest = [checkpoint.parent.parent, checkpoint.parent], sha256(checkpoint)
    paths = [home / "evaluation" / one / RESULTS for one, home in product((name, split), homes)] + [place / RESULTS]
    for path in (saved := list(filter(Path.is_file, paths if digest else [place, *paths]))):
        stored = read_versioned_json(path, RESULTS_FORMAT)
        stored.setdefault("labeler_version", f"that of version {stored.get('version', '1.0.0')}")
        results = Results(**{one.name: stored[one.name] for one in fields(Results) if one.name in stored})
        if digest in (None, results.checkpoint_sha256) and results.studies:
            return results, path.with_name(REPORTS)
    whose = " by its present checkpoint, only by another" if saved and digest else ""
    raise UserError(f"{place} has no saved evaluation of the {split} studies{whose}; first run evaluate.py on it")
