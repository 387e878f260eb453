"""Pair a file of generated reports with a file of references, by id or by position, and never by luck."""

import csv
import io
import re
from dataclasses import dataclass
from itertools import compress, pairwise
from pathlib import Path

from rrg.data.datasets import IMAGE_COLUMNS, MANIFEST_COLUMNS, study_id, whole_report
from rrg.data.studies import first_few
from rrg.data.tables import Columns, MissingColumn, Row, read_rows, read_text, tidy
from rrg.errors import UserError, log
from rrg.limits import MAX_REPORT_CHARS

_SHARED: Columns = {
    "report": ("reports", "report_text", "text"),
    "findings": (),
    "impression": (),
    "study_id": (*MANIFEST_COLUMNS["study_id"], "dicom_id", "image_id"),
    "id": (),
    **IMAGE_COLUMNS,
}
# A side's own column wins over `report`, so that one file with both sides' columns can be given twice.
_PREDICTIONS: Columns = {
    **_SHARED,
    "own": ("prediction", "predictions", "pred", "predicted_report", "generated", "generated_report", "hypothesis"),
    "error": (),
    "preference": (),
}
_REFERENCES: Columns = {
    **_SHARED,
    "own": ("reference", "references", "ref", "reference_report", "ground_truth", "gt", "target"),
}
_TEXT_COLUMNS = {"own", "report", "findings", "impression", "error"}
_ID_BESIDE_TEXT = re.compile(r"^[^\s,;|]*[,;|]|\t|[,;|][^\s,;|]*$")


@dataclass
class _Reports:
    texts: list[str]
    ids: list[str] | None = None


def align(predictions: Path, references: Path) -> tuple[list[str], list[str], list[str]]:
    """Ids, predictions and references, in the predictions' order. Without ids, the ids are line numbers."""
    made, wanted = _read(predictions, _PREDICTIONS), _read(references, _REFERENCES)
    ours = made if isinstance(made, _Reports) else _predictions(predictions, made)
    theirs = wanted if isinstance(wanted, _Reports) else _references(wanted, set(ours.ids or ()))
    for path, reports in ((predictions, ours), (references, theirs)):
        _check(path, reports)

    if ours.ids and theirs.ids:
        return ours.ids, ours.texts, _by_id(ours.ids, dict(zip(theirs.ids, theirs.texts, strict=True)), references)
    if len(ours.texts) != len(theirs.texts):
        raise UserError(
            f"{predictions} has {len(ours.texts):,} reports but {references} has {len(theirs.texts):,}; "
            "give each the same studies in the same order, or give both an id column"
        )
    if ours.ids or theirs.ids:
        log.warning("%s has no ids, so reports are paired by position", references if ours.ids else predictions)
    numbers = [str(number) for number in range(1, len(ours.texts) + 1)]
    return ours.ids or theirs.ids or numbers, ours.texts, theirs.texts


def _read(path: Path, columns: Columns) -> _Reports | list[Row]:
    """Rows if they have ids, else just the texts."""
    if path.name.lower().endswith((".txt", ".txt.gz")):
        text = read_text(path)
        return _Reports([tidy(line) for line in text.removesuffix("\n").split("\n")] if text else [])
    try:
        rows = list(read_rows(path, columns, keep_empty=True))
    except MissingColumn:
        return _Reports(_headerless(path))
    if any(rows) and not any(_TEXT_COLUMNS & row.keys() for row in rows):
        raise UserError(f"{path} has no column named report (or {columns['own'][0]}); add or rename it")
    if any(study_id(row) for row in rows):
        return [row for row in rows if row]
    _refuse_gaps(path, [bool(row) for row in rows])
    return _Reports([_text(row) for row in rows if row])


def _headerless(path: Path) -> list[str]:
    """A table of one column and no header, as R2Gen and its heirs write their results."""
    text = read_text(path)
    lines = [line.strip() for line in text.split("\n") if line.strip()]
    unquoted = [re.sub(r'"[^"]*"', "_", line) for line in lines]
    if sum(bool(_ID_BESIDE_TEXT.search(line)) for line in unquoted) > len(lines) / 2 or lines[0].isidentifier():
        raise UserError(f"{path} has no header that names a report column; add one such as id,report, or use a .txt")
    try:
        rows = list(csv.reader(io.StringIO(text), strict=True))
    except csv.Error as error:
        raise UserError(f"{path} has unbalanced quotation marks; for one report a line, use a .txt") from error
    filled = [cells == [""] or any(map(str.strip, cells)) for cells in rows]  # pandas writes an empty report as ""
    _refuse_gaps(path, filled)
    return [tidy(",".join(cells)) for cells in compress(rows, filled)]


def _refuse_gaps(path: Path, filled: list[bool]) -> None:
    """Without ids, an empty row may be an empty report or only a gap, and a wrong guess shifts every later pair."""
    if any(after and not before for before, after in pairwise(filled)):
        raise UserError(
            f"{path} has an empty row after report {filled.index(False)} and no ids; "
            "delete the row, add an id column, or use a .txt, where a blank line is an empty report"
        )


def _text(row: Row) -> str:
    return row["own"] if "own" in row else whole_report(row)


def _key(row: Row, by_row: bool) -> str:
    if key := (by_row and row.get("id")) or study_id(row):
        return key
    raise UserError(f"{row.where} has no id, though other rows have; fill it in")


def _predictions(path: Path, rows: list[Row]) -> _Reports:
    found: dict[str, Row] = {}
    failed: dict[str, str] = {}
    for row in rows:
        key = _key(row, by_row=True)
        if row.get("error") and not _text(row):
            failed[key] = row["error"]
        elif key not in found:
            found[key] = row
        elif found[key].get("preference") != row.get("preference"):
            raise UserError(f"{row.where}: study {key!r} has reports at several preferences; score one at a time")
        else:
            raise UserError(f"{row.where} repeats the id {key!r}; keep one prediction for each study")
    if unmade := [key for key in failed if key not in found]:
        raise UserError(
            f"{path}: inference failed on {len(unmade):,} of the studies, first on {unmade[0]!r} "
            f"({' '.join(failed[unmade[0]].split())[:120]}); run them again, or remove them from both files"
        )
    return _Reports([_text(row) for row in found.values()], list(found))


def _references(rows: list[Row], predicted: set[str]) -> _Reports:
    """A manifest may spread a study over rows, with its report on one of them or on all."""
    # Rows with both an id and a study id go by the study, unless the predictions plainly go by the id.
    by_row = set(map(study_id, rows)) != predicted and {row.get("id") for row in rows} == predicted
    found: dict[str, str] = {}
    for row in rows:
        key, text = _key(row, by_row), _text(row)
        if text and found.get(key) not in (None, "", text):
            raise UserError(f"{row.where} gives {key!r} a second, different report; keep one for each study")
        found[key] = text or found.get(key, "")
    return _Reports(list(found.values()), list(found))


def _check(path: Path, reports: _Reports) -> None:
    if not reports.texts:
        raise UserError(f"{path} holds no report")
    for number, text in enumerate(reports.texts, start=1):
        if len(text) > MAX_REPORT_CHARS:
            raise UserError(f"{path}: report {number} is longer than {MAX_REPORT_CHARS:,} characters, the limit")
    if empty := sum(not text.strip() for text in reports.texts):
        log.warning("%s: %d of %d reports are empty, and are scored as such", path, empty, len(reports.texts))


def _by_id(ids: list[str], references: dict[str, str], path: Path) -> list[str]:
    if set(ids) == references.keys():
        return [references[key] for key in ids]
    # A spreadsheet turns 007 into 7, and pandas 7 into 7.0. That is harmless while no two ids become one.
    bare = {_bare(key): text for key, text in references.items()}
    if len(bare) == len(references) == len(ids) and set(map(_bare, ids)) == bare.keys():
        log.warning("the ids in %s differ from the predictions' only in their zeros; matching them as numbers", path)
        return [bare[_bare(key)] for key in ids]
    known = set(ids)
    strays = {
        "without a reference": [key for key in ids if key not in references],
        "without a prediction": [key for key in references if key not in known],
    }
    detail = " and ".join(f"{len(keys):,} {what} ({first_few(keys)})" for what, keys in strays.items() if keys)
    raise UserError(f"the ids in {path} differ from the predictions': {detail}; give both files the same studies")


def _bare(key: str) -> str:
    match = re.fullmatch(r"(\d+)(?:\.0)?", key)
    return match[1].lstrip("0") if match else key
