"""One file of reports to be scored: its texts, and the columns that could pair them with another file's."""

import csv
import io
import json
import re
from contextlib import suppress
from dataclasses import dataclass, field
from itertools import compress, zip_longest
from pathlib import Path

from rrg.core.errors import UserError
from rrg.core.limits import MAX_REPORT_CHARS
from rrg.data.manifests import IMAGE_COLUMNS, STUDY_COLUMNS, chosen_report, require_text, study_id, unescaped
from rrg.data.naming import Naming
from rrg.data.tables import WORKBOOKS, MissingColumn, Row, has_columns, plain_name, read_rows, read_text, tidy
from rrg.reading.sections import Chosen, select

PREDICTIONS, REFERENCES = "--prediction-column", "--report-column"
HEADERS = {  # these win over `report`, so that a file with both sides can be given twice
    PREDICTIONS: ("prediction", "predictions", "pred", "predicted_report", "predicted_text", "generated")
    + ("generated_report", "generated_text", "hypothesis", "hyp", "candidate", "model_output"),
    REFERENCES: ("reference", "references", "ref", "reference_report", "ground_truth", "gt", "target"),
}
_REPORT_HEADERS = ("reports", "report_text", "text", "caption", "report_impression")
_ID_BESIDE_TEXT = re.compile(r"^[^\s,;|]*[,;|]|\t|[,;|][^\s,;|]*$")
_HEADER = re.compile(r"\w+|(?:\w+ ){0,2}(?:report|text|impression|prediction|reference|truth|output)s?(?: \w+)?", re.I)
_ID = re.compile(r"(?:image|dicom|report|order)?id|(?:study|exam|case|acc|accession)(?:id|no|nr|num|number)?")


@dataclass
class Reports:
    path: Path
    texts: list[str]
    taken: str  # what was read, for the user
    rows: list[Row] = field(default_factory=list)  # of a table with a header
    filled: list[bool] = field(default_factory=list)  # for every row of a CSV file, the empty ones too
    warnings: list[str] = field(default_factory=list)

    def header(self, *names: str) -> str:
        """What the file calls the first of these columns that it has."""
        return next((row.headers[name] for name in names for row in self.rows if name in row), "")

    def others(self) -> dict[str, list[str]]:
        """The columns that were not asked for, by header."""
        cells = [row.unread() for row in self.rows]
        return {header: [row.get(header, "") for row in cells] for header in (cells[0] if cells else ())}

    def column(self, *names: str) -> list[str]:
        """Of those, the first with one of these names. Empty if there is none."""
        others = {plain_name(header): cells for header, cells in self.others().items()}
        return next((others[name] for name in map(plain_name, names) if name in others), [])

    def ids(self) -> dict[str, list[str]]:
        """The columns of ids, best first. A manifest's study is known by its image for want of one."""
        found = {self.header("study_id", *IMAGE_COLUMNS): list(map(study_id, self.rows))}
        found |= {header: cells for header, cells in self.others().items() if _ID.fullmatch(plain_name(header))}
        return {header: cells for header, cells in found.items() if any(cells)}

    def bodies(self) -> list[Chosen]:
        """Each text without its headings, and with its impression known. Empty if the file marks no impression."""
        found = [_parted(text, row or {}) for text, row in zip_longest(self.texts, self.rows)]
        return found if self.header("own_impression") or any(body.impression for body in found) else []


def read_reports(path: Path, flag: str, naming: Naming) -> Reports:
    """`flag` says which side is wanted: PREDICTIONS or REFERENCES."""
    named = naming.prediction_column if flag == PREDICTIONS else naming.report_column
    if path.name.lower().endswith((".txt", ".txt.gz")) and not named:
        reports = _lines(path, flag)
    else:
        try:
            reports = _table(path, flag, naming, named)
        except MissingColumn:
            if named or path.suffix.lower() in WORKBOOKS:
                raise
            reports = _headerless(path, flag)
    if not reports.texts:
        raise UserError(f"{path} holds no report")
    for number, text in enumerate(reports.texts, start=1):
        if len(text) > MAX_REPORT_CHARS:
            raise UserError(f"{path}: report {number} is longer than {MAX_REPORT_CHARS:,} characters, the limit")
    return reports


def _table(path: Path, flag: str, naming: Naming, named: str) -> Reports:
    columns: dict[str, tuple[str, ...] | str] = {"own": named or HEADERS[flag], "error": (), "preference": ()}
    columns["own_impression"] = tuple(f"{header}_impression" for header in ([named] if named else HEADERS[flag]))
    if not named:
        usual = (*_REPORT_HEADERS, naming.report_column) if naming.report_column else _REPORT_HEADERS
        columns |= {"report": usual, "findings": (), "impression": (), "sections": ()}
    columns |= {**IMAGE_COLUMNS, "study_id": STUDY_COLUMNS["study_id"]}
    for column, header in {"study_id": naming.id_column, "image": naming.image_column.partition(",")[0]}.items():
        if header and has_columns(path, [header]):  # it may be in one of the two files only
            columns[column] = header

    every = list(read_rows(path, columns, keep_empty=True))
    rows = [row for row in every if row]
    texts = [unescaped(row["own"] if "own" in row else row.get("report") or select(row, "both").report) for row in rows]
    require_text(path, texts, flag)
    reports = Reports(path, texts, "columns of findings and impression", rows, list(map(bool, every)))
    if header := reports.header("own", "report"):
        reports.taken = f"column {header!r}"
    elif rows and not reports.header("findings", "impression", "error"):
        raise UserError(f"{path} has no column named report (or {HEADERS[flag][0]}); name it with {flag}")
    return reports


def _lines(path: Path, flag: str) -> Reports:
    text = read_text(path)
    reports = Reports(path, [tidy(line) for line in text.removesuffix("\n").split("\n")] if text else [], "lines")
    if text.strip() and (_HEADER.fullmatch(reports.texts[0]) or _has_fields(text)):
        reports.warnings.append(
            f"{path} looks like a table, but each whole line of a .txt is scored, a header too; "
            f"to read it as a table, pass {flag}"
        )
    return reports


def _headerless(path: Path, flag: str) -> Reports:
    """A table of one column with no header, as R2Gen and its heirs write their results."""
    text = read_text(path)
    if _has_fields(text):
        raise UserError(f"{path} has no column named report; add a header, name it with {flag}, or use a .txt")
    try:
        rows = list(csv.reader(io.StringIO(text), strict=True))
    except csv.Error as error:
        raise UserError(f"{path} has unbalanced quotation marks; for one report a line, use a .txt") from error
    filled = [cells == [""] or any(map(str.strip, cells)) for cells in rows]  # pandas writes an empty report as ""
    texts = [tidy(",".join(cells)) for cells in compress(rows, filled)]
    if texts and 0 < len(texts[0].split()) <= 4 and not texts[0].endswith((".", "。")):
        raise UserError(f"{path} starts with a short line; if that is a header, pass it as {flag}; if not, use a .txt")
    return Reports(path, texts, "rows, which have no header,", filled=filled)


def _has_fields(text: str) -> bool:
    """Whether this is JSON, or most of its lines have an id beside their text."""
    lines = [re.sub(r'"[^"]*"', "_", line.strip()) for line in text.split("\n") if line.strip()]
    with_ids = sum(bool(_ID_BESIDE_TEXT.search(line)) for line in lines)
    return with_ids > len(lines) / 2 or bool(re.match(r'\s*(?:\{|\[\s*["{])', text))


def _parted(text: str, row: dict[str, str]) -> Chosen:
    """The impression is known by a cell that repeats the text's end, as in our own files, or else by its heading."""
    if "own_impression" in row:
        return Chosen(text, row["own_impression"])
    with suppress(KeyError, TypeError, ValueError):
        return Chosen(text, str(json.loads(row["sections"])["impression"]))  # infer.py's output
    body, cell = chosen_report({"report": text}, "both"), "" if "own" in row else row.get("impression", "")
    return Chosen(text, cell) if text.endswith(cell) and not body.impression else body
