"""Any system's files to a table of drafts. Tables pair by id, and files of one column by line."""

import csv
import io
import json
import re
from collections import defaultdict
from collections.abc import Container, Iterable, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

from rrg.core.errors import UserError, log
from rrg.core.limits import MAX_REPORT_CHARS
from rrg.data import manifests
from rrg.data.datasets import PLACEHOLDER
from rrg.data.naming import Naming
from rrg.data.studies import Study, bare, rows_of
from rrg.data.tables import WORKBOOKS, Columns, MissingColumn, Row, has_columns, read_rows, read_text
from rrg.evaluation.drafts import PARTS, Draft, Drafts, Text
from rrg.reading.sections import select
from rrg.reading.text import tokenize

PREDICTIONS, REFERENCES = "--prediction-column", "--report-column"
_HEADERS = {  # these win over _USUAL, so that a file with both sides can be given twice
    PREDICTIONS: ("prediction", "predictions", "pred", "predicted_report", "predicted_text", "generated")
    + ("generated_report", "generated_text", "hypothesis", "hyp", "candidate", "model_output"),
    REFERENCES: ("reference", "references", "ref", "reference_report", "ground_truth", "gt", "target"),
}
_USUAL = ("report", "reports", "report_text", "text", "caption", "report_impression")
_COLUMNS: Columns = {
    **manifests.IMAGE_COLUMNS,
    "study_id": ("study_instance_uid", "study_uid", "id", "uid", "study", "image_id", "dicom_id", "exam_id", "case_id"),
    "accession": manifests.DICOM_COLUMNS["accession"],
    "patient": (*manifests.STUDY_COLUMNS["patient"], "pid", *manifests.STUDY_COLUMNS["pid"]),
    "study_date": ("exam_date", "date", "report_date", "signed_date", "signed_at", "signed"),
    **dict.fromkeys((*PARTS, "sections", "error", "preference"), ()),
}
# The kinds that may pair predictions with references. The first that shares a value does.
_KINDS = (("accession", "accession"), ("id", "id"), ("accession", "id"), ("id", "accession"))
_FIELDS = re.compile(r"\S*(?:[;|{\[]|,\S)|.*\t")  # how a table's line starts


class Listing(NamedTuple):
    """A file's reports or a data set's, each as the reference of a row."""

    path: Path
    rows: Sequence[Draft]
    preferences: Sequence[str] = ()  # of each row, in a file
    header: str = ""  # of the column that was read, in a table of several
    has_ids: bool = True

    def ids(self, kind: str) -> set[str]:
        return {bare(name) for row in self.rows if (name := getattr(row.study, kind))}

    def __str__(self) -> str:
        return f"the column {self.header!r} of {self.path}" if self.header else str(self.path)


def read_listing(path: Path, flag: str, naming: Naming, cleaning: str, by: str = "") -> Listing:
    """`flag` says which side is wanted. Unless `cleaning` is none, text is cut to its findings and impression."""
    named = naming.prediction_column if flag == PREDICTIONS else naming.report_column
    columns = {**_COLUMNS, "the text": named or _HEADERS[flag] + _USUAL, "the group": (by,) if by else ()}
    columns["the end"] = (f"{named or _HEADERS[flag][0]}_impression",)
    if (ids := naming.id_column or naming.image_column.partition(",")[0]) and has_columns(path, [ids]):
        columns |= dict.fromkeys(["study_id", "accession"] if naming.id_column else ["image"], ids)
    rows = _rows(path, columns, flag, bool(named))
    if (header := next((row.headers[name] for name in ("the text", *PARTS) for row in rows if name in row), 0)) == 0:
        raise UserError(f"{path} has no report in a column named report; name its column with {flag}")
    if by and not any("the group" in row or (by.lower() == "month" and "study_date" in row) for row in rows):
        raise UserError(f"{path} has no column named {by!r}; add it, or for --by month a column date")
    ids_given = [row.get("study_id") or row.get("accession") or manifests.study_id(row) for row in rows]
    names = ids_given if any(ids_given) else [str(number + 1) for number in range(len(rows))]
    studies = [_study(row, name, flag, cleaning, by) for row, name in zip(rows, names, strict=True)]
    manifests.require_text(path, [study.report for study in studies], flag)
    has_parts, drafts = "the end" in rows[0] or 2 * sum(bool(one.impression) for one in studies) >= len(rows), []
    for study in studies:
        text = Text.of(tokenize(study.report, cleaning, study.impression), not study.report.endswith("."), has_parts)
        drafts.append(Draft(study, text._replace(text=study.report)))
    return Listing(path, drafts, [row.get("preference", "") for row in rows], str(header), any(ids_given))


def _rows(path: Path, columns: Columns, flag: str, is_named: bool) -> list[Row]:
    """A table's rows, less those of failed studies. In a file of one column, an empty row is an empty report."""
    if path.name.lower().endswith((".txt", ".txt.gz")) and not is_named:
        if (lines := list(io.StringIO(read_text(path)))) and _FIELDS.match(lines[0]):
            log.warning("%s looks like a table, but each whole line is scored; to read it as one, pass %s", path, flag)
    else:
        try:
            rows = list(read_rows(path, columns, keep_empty=True))
            filled = [number for number, row in enumerate(rows) if row.get("the text")]
            if not filled or any(len(row.written) > 1 for row in rows):
                return [row for row in rows if row and (row.get("the text") or not row.get("error"))]
            lines = [row.get("the text", "") for row in rows[: filled[-1] + 1]]
        except MissingColumn:
            if is_named or path.suffix.lower() in WORKBOOKS:
                raise
            lines = _headerless(path, flag)
    return [Row(f"{path}, line {n}", {"": line}, {"the text": ""}) for n, line in enumerate(lines, start=1)]


def _headerless(path: Path, flag: str) -> list[str]:
    """One column, as R2Gen and its heirs write their results. A few words with no full stop may be a header."""
    with suppress(csv.Error):
        rows = list(csv.reader(io.StringIO(read_text(path).rstrip()), strict=True))
        lines = ["".join(cells) for cells in rows]
        if max(map(len, rows)) == 1 and not _FIELDS.match(lines[0]) and re.search(r"\.|( \S+){4}|^$", lines[0]):
            return lines
    raise UserError(f"{path} has no known header; add one such as id,report, name it with {flag}, or use a .txt")


def _study(row: Row, name: str, flag: str, cleaning: str, by: str) -> Study:
    cells = ["the text"] if "the text" in row else PARTS
    if sum(len(row.get(cell, "")) for cell in cells) > MAX_REPORT_CHARS:
        raise UserError(f"{row.where} is longer than {MAX_REPORT_CHARS:,} characters, a report's limit")
    text = {cell.replace("the text", "report"): manifests.unescaped(row.get(cell, "")) for cell in cells}
    is_whole = cleaning == "none" and "report" in text
    report, end, _ = (text["report"], "", "") if is_whole else manifests.chosen_report(text, "both")
    with suppress(KeyError, TypeError, ValueError):
        end = row["the end"] if "the end" in row else str(json.loads(row["sections"])["impression"])  # of infer.py
    if flag == REFERENCES and not is_whole and report.endswith(end):
        parts = zip(PARTS, (report.removesuffix(end).strip(), end), strict=True)
        report, end, _ = select({part: said for part, said in parts if not PLACEHOLDER.fullmatch(said)}, "both")
    if report and not name:
        raise UserError(f"{row.where} has no id, though other rows have; fill it in")
    group, accession = row.get("the group", ""), row.get("accession", "")
    if by.lower() == "month" and "the group" not in row and (date := row.get("study_date")):
        if not (month := re.match(r"((?:19|20)\d\d)[-/.]?(0[1-9]|1[0-2])", date)):
            raise UserError(f"{row.where}: cannot tell the date's month; write it as 2025-01-31, or add a column month")
        group = "-".join(month.groups())
    return Study(name, (), report, row.get("patient", ""), (), group, end, where=row.where, accession=accession)


def pair(made: Listing, true: Listing, among: Container[Study] | None = None) -> tuple[Drafts, str, int]:
    """The table of the references, or of those `among` these; what paired it; and the studies that have none.

    A draft may be unsigned. But a reference needs its prediction, or a system could skip the hard studies.
    """
    how, ours, theirs = _keys(made, true)
    given = defaultdict[object, dict[str, Text]](dict)
    for (key, preference), row in _once(zip(zip(ours, made.preferences, strict=True), made.rows, strict=True)).items():
        given[key][preference] = row.reference
    signed = _once((key, row) for key, row in zip(theirs, true.rows, strict=True) if row.study.report)
    if signed.keys().isdisjoint(given):
        raise UserError(f"no report of {made.path} has a reference in {true.path}, by {how}; see --id-column")
    wanted = {key: row for key, row in signed.items() if among is None or row.study in among}
    if lacking := [row.study.where for key, row in wanted.items() if key not in given]:
        raise UserError(
            f"{made.path} has no prediction for {len(lacking):,} references ({rows_of(lacking)}), paired by {how}; "
            "draft those, remove them, or name another column of ids with --id-column"
        )
    preferences = list(dict.fromkeys(made.preferences))
    if (sizes := set(map(len, given.values()))) not in ({1}, {len(preferences)}):
        raise UserError(f"{made.path} has several preferences, but not each of them for every study; add the rest")
    rows = [row._replace(reports=[given[x][at] for at in preferences if at in given[x]]) for x, row in wanted.items()]
    return Drafts([""] if sizes == {1} else preferences, rows), how, len(given.keys() - signed.keys())


def _keys(made: Listing, true: Listing) -> tuple[str, Sequence[object], Sequence[object]]:
    """What pairs the two, and each side's values of it."""
    if made.has_ids and true.has_ids:
        ours, theirs = next((x for x in _KINDS if made.ids(x[0]) & true.ids(x[1])), ("id", "id"))
        sides = (made, ours), (true, theirs)
        first, second = ([bare(getattr(x.study, kind) or x.study.id) for x in side.rows] for side, kind in sides)
        return " and ".join(sorted({ours, theirs})), first, second
    if made.path != true.path and all(side.header or side.has_ids for side in (made, true)):
        raise UserError(f"{(true if made.has_ids else made).path} has no column of ids; name one with --id-column")
    if (count := len(made.rows)) != len(true.rows):
        raise UserError(f"{made.path} has {count:,} reports but {true.path} has {len(true.rows):,}; give both ids")
    return "line", range(count), range(count)


def _once(keyed: Iterable[tuple[Any, Draft]]) -> dict[Any, Draft]:
    """The first row of each key. A manifest may give a study's report on each of its rows."""
    first: dict[Any, Draft] = {}
    for key, row in keyed:
        if first.setdefault(key, row).study.report != row.study.report:
            raise UserError(f"{row.study.where} gives an id a second, different report; keep one (007 and 7 are one)")
    return first
