"""The one reader for text, CSV, workbooks, JSON and JSON Lines, in the forms that people and programs save them.

No message quotes a cell, which may hold a patient's name.
"""

import csv
import gzip
import io
import json
import re
import zlib
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from functools import lru_cache
from itertools import chain, islice
from pathlib import Path
from typing import Any

import chardet

from rrg.core.errors import UserError, first_line, log
from rrg.core.files import atomic
from rrg.core.limits import MAX_TABLE_BYTES

# A column's name, and the other headers that mean it, best first; or as a str, the header that the user gave for it.
Columns = Mapping[str, tuple[str, ...] | str]

WORKBOOKS = (".xlsx", ".xlsm", ".xls", ".ods")
HEADER_SEARCH_LINES = 30
_DELIMITERS = "\x1f,;\t|"  # the first is for a table of one column, whose commas are text
_FORMULA = re.compile(r"[\t\r]|\s*[-=+@]")
_NUMBER = re.compile(r"[-+]?(?:\d+\.?\d*|\.\d+)(?:[eE][-+]?\d+)?")
_SPREADSHEET_TEXT = re.compile(r"""="(?P<formula>[^"]*)"|'(?P<prefixed>[-=+@].*|\d+)""", re.DOTALL)
# How databases, R, pandas and spreadsheets write an empty cell.
_MISSING = {"NULL", "null", "\\N", "NA", "N/A", "n/a", "#N/A", "NaN", "nan", "<NA>"}
_NOT_SPACE = re.compile(r"\S")
# Left to choose among all code pages, a detector reads the "5°" of a short Windows file as Arabic.
_ENCODINGS = ("ascii", "utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32", "cp1252")


class Row(dict[str, str]):
    """Trimmed cells by column name. A column that the file lacks is absent; `where` is for messages."""

    __slots__ = ("where", "written", "headers")

    def __init__(self, where: str, written: Mapping[str, str], headers: Mapping[str, str]) -> None:
        """`written` has every cell as the file has it, by header. `headers` is what the file calls each column."""
        super().__init__({column: _cell(written[header]) for column, header in headers.items()})
        self.where, self.written, self.headers = where, written, headers

    def unread(self) -> dict[str, str]:
        """The cells of the file's other columns, by header."""
        return {header: _cell(cell) for header, cell in self.written.items() if header not in self.headers.values()}


class MissingColumn(UserError):
    """A table lacks a column that is required, or that the user named."""


def read_rows(path: Path, columns: Columns, required: Sequence[str] = (), keep_empty: bool = False) -> Iterator[Row]:
    """The rows of a table, whose headers match whatever their case, spacing and punctuation.

    A JSON list or object comes back as JSON text. An empty row is skipped, or with `keep_empty` has no cells.
    """
    is_workbook = (data := _read_bytes(path)).startswith((b"PK\x03\x04", b"\xd0\xcf\x11\xe0"))
    text = _sheet(path, data, columns) if is_workbook else _decoded(path, data)
    text = text.replace("\ufeff", "").rstrip("\x1a")  # the marks that joining files leaves behind
    if not text.strip():
        raise UserError(f"{path} is empty")
    if re.match(r'\s*(?:\{|\[\s*[{\]"])', text):
        return (json_row(record, columns, required, where) for where, record in _json_records(path, text, columns))
    return (row for row in _csv_rows(path, text, columns, required, is_workbook) if row or keep_empty)


def has_columns(path: Path, headers: Sequence[str]) -> bool:
    """False for a file that is no table, too."""
    try:
        next(read_rows(path, {header: header for header in headers}), None)
    except UserError:
        return False
    return True


def write_csv(path: Path, header: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    """Write atomically. Text that a spreadsheet would run as a formula gets a leading apostrophe."""
    with atomic(path) as scratch, scratch.open("w", encoding="utf-8", errors="backslashreplace", newline="") as file:
        csv.writer(file).writerows(map(_inert, row) for row in chain([header], rows))


def _inert(cell: object) -> object:
    return f"'{cell}" if isinstance(cell, str) and _FORMULA.match(cell) and not _NUMBER.fullmatch(cell) else cell


def read_text(path: Path) -> str:
    """A whole file, with every kind of line end as a newline."""
    return _decoded(path, _read_bytes(path))


def _read_bytes(path: Path) -> bytes:
    """Unpacked, if the file is gzipped."""
    if not path.is_file():
        raise UserError(f"there is no file {path}; give one, and no folder or pipe")
    data = bytearray()
    try:
        with path.open("rb") as file:
            stream = gzip.GzipFile(fileobj=file) if file.peek(2).startswith(b"\x1f\x8b") else file
            while chunk := stream.read(2**20):
                data += chunk
                if len(data) > MAX_TABLE_BYTES:
                    raise UserError(f"{path} holds more than {MAX_TABLE_BYTES:,} bytes, a table's limit; split it")
    except (gzip.BadGzipFile, EOFError, zlib.error) as error:
        raise UserError(f"{path} is a damaged or incomplete gzip file; fetch it again") from error
    return bytes(data)


def _decoded(path: Path, data: bytes) -> str:
    encoding = chardet.detect(data, max_bytes=MAX_TABLE_BYTES, include_encodings=_ENCODINGS)["encoding"]
    if encoding == "Windows-1252":
        log.warning("%s is read as Windows-1252; if it has another encoding or several, save it as UTF-8", path)
    with suppress(UnicodeError):
        if "\0" not in (text := io.TextIOWrapper(io.BytesIO(data), encoding or "utf-8").read()):
            return text
    raise UserError(f"{path} is cut short, in a rare encoding or not a text file; save it as CSV or text, in UTF-8")


def _sheet(path: Path, data: bytes, columns: Columns) -> str:
    """The one sheet of a workbook that has these columns, as CSV. A spreadsheet keeps 15 digits of a number."""
    from python_calamine import CalamineError, CalamineWorkbook

    try:
        book = CalamineWorkbook.from_filelike(io.BytesIO(data))
        sheets = [
            book.get_sheet_by_name(name, load_merged_cells=False).to_python(skip_empty_area=False)
            for name in book.sheet_names
        ]
    except CalamineError:
        raise UserError(f"{path} is damaged, locked by a password, too large or no workbook; save it as CSV") from None
    heads = ([_match(list(map(str, row)), columns) for row in rows[:HEADER_SEARCH_LINES]] for rows in sheets)
    known = [min(2, max(map(len, head), default=0)) for head in heads]  # one name may be a word on a sheet of notes
    if (most := max(known, default=0)) and known.count(most) > 1:
        raise UserError(f"{path} has several sheets with such a table; put all rows on one, and delete the others")
    rows, text = sheets[known.index(most)] if sheets else [], io.StringIO()
    csv.writer(text).writerows([f"{cell:.15g}" if isinstance(cell, float) else cell for cell in row] for row in rows)
    return text.getvalue()


@lru_cache(maxsize=1024)
def plain_name(header: str) -> str:
    """'Study ID', 'study_id' and 'StudyID' are one name."""
    return re.sub(r"[\W_]+", "", header).lower()


def tidy(text: str) -> str:
    """Trim, and make plain the no-break spaces that come with text pasted from a browser or a word processor."""
    return text.replace("\xa0", " ").replace("_x000D_", "").strip()  # the latter is a workbook's carriage return


def _cell(text: str) -> str:
    """Trim, and undo the marks that keep a spreadsheet from interpreting text: ="007" and '007."""
    text = tidy(text)
    if text.startswith(("=", "'")) and (marked := _SPREADSHEET_TEXT.fullmatch(text)):
        return marked["formula"] or marked["prefixed"] or ""
    return "" if text in _MISSING else text


def _match(headers: Sequence[str], columns: Columns) -> dict[str, str]:
    """The header of each known column that the file has."""
    by_name = {plain_name(header): header for header in reversed(headers)}
    found = {}
    for column, aliases in columns.items():
        names = map(plain_name, [aliases] if isinstance(aliases, str) else [column, *aliases])
        if (name := next((name for name in names if name in by_name), None)) is not None:
            found[column] = by_name[name]
    return found


def _require(headers: Sequence[str], columns: Columns, required: Sequence[str], where: object) -> dict[str, str]:
    """`_match`, which must find those that the user named, those that are required, and at least one."""
    found = _match(headers, columns)
    for name, header in columns.items():
        if isinstance(header, str) and name not in found:
            raise MissingColumn(f"{where} has no column named {header!r}; give the name as its header has it")
    for name in required if found or required else columns:
        if name not in found:
            others = f" (or {', '.join(columns[name][:4])})" if columns[name] else ""
            raise MissingColumn(f"{where} has no column named {name}{others}; add or rename it")
    return found


def _find_header(head: list[str], columns: Columns, required: Sequence[str]) -> tuple[int, str, list[str]]:
    """The line and delimiter that name the most columns. Whatever stands above that line is a title."""
    candidates = [
        (number, delimiter, next(csv.reader([line[:50_000]], delimiter=delimiter, skipinitialspace=True), []))
        for number, line in enumerate(head, start=1)
        if number == 1 or not line.rstrip().endswith(":")  # as "FINDINGS:" within a report does
        for delimiter in _DELIMITERS
    ]

    def merit(candidate: tuple[int, str, list[str]]) -> tuple[int, int, int]:
        found = _match(candidate[2], columns)
        return sum(name in found for name in required), len(found), len(candidate[2])

    return max(candidates, key=merit)


def _csv_rows(path: Path, text: str, columns: Columns, required: Sequence[str], is_sheet: bool) -> Iterator[Row]:
    lines = io.StringIO(text)
    head = list(islice(lines, HEADER_SEARCH_LINES))
    above, delimiter, header = _find_header(head, columns, required)
    headers = [cell.strip() for cell in header]
    found = _require(headers, columns, required, path)
    for name in found.values():
        if list(map(plain_name, headers)).count(plain_name(name)) > 1:
            raise UserError(f"{path} has two columns named {name!r}; remove or rename one")

    reader = csv.reader(chain(head[above:], lines), delimiter=delimiter, skipinitialspace=True, strict=True)
    line, warned = above + 1, False
    try:
        for number, cells in enumerate(reader, start=line):
            where, line = f"{path}, row {number}" if is_sheet else f"{path}, line {line}", above + reader.line_num + 1
            if cells == header or (len(cells) > 1 and all(cell.startswith("--") for cell in cells)):
                continue  # joined files repeat their header, and databases underline it
            if any(map(str.strip, cells[len(header) :])):
                raise UserError(f"{where} has more cells than the header; put text that holds {delimiter!r} in quotes")
            if 0 < len(cells) < len(header) and " " in cells[0].strip() and cells[-1].endswith(".") and not warned:
                log.warning("%s is read as a row, but may go on from the one above; quote text of several lines", where)
                warned = True
            cells += [""] * (len(header) - len(cells))
            yield Row(where, dict(zip(headers, cells, strict=False)), found if any(map(str.strip, cells)) else {})
    except csv.Error as error:
        advice = 'write a quotation mark inside a quoted cell as ""'
        raise UserError(f"{path}, line {line}: unbalanced quotation marks, or a cell is too long; {advice}") from error


def json_values(path: Path, text: str) -> Iterator[tuple[str, Any]]:
    """Each value after its place: one in a JSON file, and one a line in JSON Lines."""
    decoder = json.JSONDecoder(object_pairs_hook=_object, parse_constant=lambda _: None)  # NaN is pandas' empty cell
    line, start, end = 1, 0, 0
    while sign := _NOT_SPACE.search(text, end):
        line, start = line + text.count("\n", start, sign.start()), sign.start()
        try:
            value, end = decoder.raw_decode(text, start)
        except (ValueError, RecursionError) as error:
            raise UserError(f"{path}, line {line} is not valid JSON: {first_line(error)}") from error
        yield f"{path}, line {line}", value


def _object(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    if len(found := dict(pairs)) < len(pairs):
        raise ValueError("an object has the same key twice")
    return found


def _json_records(path: Path, text: str, columns: Columns) -> Iterable[tuple[str, object]]:
    values = list(json_values(path, text))
    whole = values[0][1] if len(values) == 1 else None
    if isinstance(whole, dict):  # texts under keys with no digit are more likely one record's unknown fields than ids
        nested = [isinstance(value, list | dict) for value in whole.values()]
        if (any(nested) or re.search(r"\d", "".join(whole))) and not _match(list(whole), columns):
            whole = [_keyed_record(path, key, value) for key, value in whole.items()]
        elif len(whole) > 1 and all(nested):
            raise UserError(f'{path} is one JSON object; give a list of objects (orient="records" in pandas)')
    return ((f"{path}, record {n}", one) for n, one in enumerate(whole, start=1)) if isinstance(whole, list) else values


def _keyed_record(path: Path, key: str, value: object) -> object:
    """From an object whose keys are ids. Each has a report or a record, which COCO's scorers wrap in a list."""
    if isinstance(value, list):
        if len(value) != 1:
            raise UserError(f"{path} gives an id a list of {len(value):,}; give each one text, or a list of objects")
        value = value[0]
    return {"id": key, **(value if isinstance(value, dict) else {"report": value})}


def json_row(record: object, columns: Columns, required: Sequence[str], where: str) -> Row:
    """A JSON object as a row, its keys matched as headers are."""
    if not isinstance(record, dict):
        raise UserError(f"{where} must be a JSON object with named fields")
    cells = {key.strip(): _json_cell(value) for key, value in record.items()}
    return Row(where, cells, _require(list(cells), columns, required, where))


def _json_cell(value: object) -> str:
    return (value or "") if isinstance(value, str | None) else json.dumps(value, ensure_ascii=False)
