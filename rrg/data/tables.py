"""The one reader for text, CSV, JSON and JSON Lines, in the forms that people and spreadsheets save them."""

import csv
import gzip
import io
import json
import re
import zlib
from collections.abc import Iterable, Iterator, Mapping, Sequence
from functools import lru_cache
from itertools import chain, islice
from pathlib import Path
from typing import Any

import chardet

from rrg.errors import UserError, first_line, log
from rrg.files import atomic
from rrg.limits import MAX_TABLE_BYTES

# A column's name, and the other headers that mean it, best first; or as a str, the header that the user gave for it.
Columns = Mapping[str, tuple[str, ...] | str]

HEADER_SEARCH_LINES = 30
_NO_DELIMITER = "\x1f"  # for a table of one column, whose commas are text
_FORMULA_START = ("=", "+", "-", "@", "\t", "\r")
_NUMBER = re.compile(r"[-+]?(?:\d+\.?\d*|\.\d+)(?:[eE][-+]?\d+)?")
_SPREADSHEET_TEXT = re.compile(r"""="(?P<formula>[^"]*)"|'(?P<prefixed>[-=+@].*|\d+)""", re.DOTALL)
# Left to choose among all code pages, a detector reads the "5°" of a short Windows file as Arabic.
_ENCODINGS = ("ascii", "utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32", "cp1252")


class Row(dict[str, str]):
    """Trimmed cells by column name. A column that the file lacks is absent; `where` is for messages."""

    __slots__ = ("where", "_headers", "_cells", "_positions")

    def __init__(self, where: str, headers: Sequence[str], cells: Sequence[str], positions: Mapping[str, int]) -> None:
        super().__init__({name: _cell(cells[position]) for name, position in positions.items()})
        self.where, self._headers, self._cells, self._positions = where, headers, cells, positions

    def header(self, column: str) -> str:
        """What the file calls a column."""
        return self._headers[self._positions[column]].strip()

    def unread(self) -> dict[str, str]:
        """The cells of the file's other columns, by header."""
        others = (position for position in range(len(self._headers)) if position not in self._positions.values())
        return {self._headers[position].strip(): _cell(self._cells[position]) for position in others}


class MissingColumn(UserError):
    """A table lacks a column that is required, or that the user named."""


def read_text(path: Path) -> str:
    """A whole file, with every kind of line end as a newline."""
    data = _read_bytes(path)
    encoding = chardet.detect(data, max_bytes=MAX_TABLE_BYTES, include_encodings=_ENCODINGS)["encoding"]
    not_text = f"{path} is cut short or not a text file; save it as UTF-8 text, or if it is a workbook, save it as CSV"
    try:
        text = io.TextIOWrapper(io.BytesIO(data), encoding or "utf-8").read()
    except UnicodeError as error:
        raise UserError(not_text) from error
    if "\0" in text:
        raise UserError(not_text)
    if encoding == "Windows-1252":
        log.warning("%s is not UTF-8; reading it as Windows-1252", path)
    return text


def read_json(path: Path) -> Any:
    return _parse_json(read_text(path), str(path))


def read_rows(path: Path, columns: Columns, required: Sequence[str] = (), keep_empty: bool = False) -> Iterator[Row]:
    """The rows of a CSV, TSV, JSON Lines or JSON array file, told apart by content.

    Headers match whatever their case, spacing and punctuation. A JSON list or object comes back as JSON text.
    An empty CSV row is skipped, or with `keep_empty` comes back with no cells.
    """
    text = read_text(path)
    if not text.strip():
        raise UserError(f"{path} is empty")
    if re.match(r"\s*\{ *\n", text):
        raise UserError(f"{path} is one JSON object; give a list of objects, or one object a line")
    if re.match(r'\s*\[\s*[{\]"]', text):
        for number, record in enumerate(_parse_json(text, str(path)), start=1):
            yield json_row(record, columns, required, f"{path}, record {number}")
    elif re.match(r"\s*\{", text):
        for number, line in enumerate(text.split("\n"), start=1):
            if line.strip():
                where = f"{path}, line {number}"
                yield json_row(_parse_json(line.lstrip("\ufeff"), where), columns, required, where)
    else:
        yield from (row for row in _csv_rows(path, text, columns, required) if row or keep_empty)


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
        writer = csv.writer(file)
        for row in chain([header], rows):
            writer.writerow(map(_inert, row))


@lru_cache(maxsize=1024)
def plain_name(header: str) -> str:
    """'Study ID', 'study_id' and 'StudyID' are one name."""
    return re.sub(r"[\W_]+", "", header).lower()


def tidy(text: str) -> str:
    """Trim, and make plain the no-break spaces that come with text pasted from a browser or a word processor."""
    return text.replace("\xa0", " ").strip()


def _inert(cell: object) -> object:
    if isinstance(cell, str) and not _NUMBER.fullmatch(cell):
        runs = cell.startswith(_FORMULA_START) or cell.lstrip().startswith(_FORMULA_START)
        return f"'{cell}" if runs else cell
    return cell


def _read_bytes(path: Path) -> bytes:
    """The content of a file, unpacked if it is gzipped."""
    try:
        if path.exists() and not path.is_file():
            raise UserError(f"{path} is a folder or a pipe; give a file")
        with path.open("rb") as file:
            stream = gzip.GzipFile(fileobj=file) if file.peek(2).startswith(b"\x1f\x8b") else file
            data = bytearray()
            while len(data) <= MAX_TABLE_BYTES and (chunk := stream.read(2**20)):
                data += chunk
    except (gzip.BadGzipFile, EOFError, zlib.error) as error:
        raise UserError(f"{path} is a damaged or incomplete gzip file; fetch it again") from error
    except OSError as error:
        raise UserError(f"cannot read {path}: {error.strerror or first_line(error)}") from error
    if len(data) > MAX_TABLE_BYTES:
        raise UserError(f"{path} holds more than {MAX_TABLE_BYTES:,} bytes, the limit for a table; split it")
    return bytes(data)


def _positions(header: Sequence[str], columns: Columns) -> dict[str, int]:
    """Where each known column stands in a header."""
    names = [plain_name(cell) for cell in header]
    found = {}
    for column, aliases in columns.items():
        for alias in map(plain_name, [aliases] if isinstance(aliases, str) else [column, *aliases]):
            if alias in names:
                found[column] = names.index(alias)
                break
    return found


def _lacking(columns: Columns, required: Sequence[str], found: Mapping[str, int]) -> str | None:
    """What is wrong with a header, if anything."""
    for name, header in columns.items():
        if isinstance(header, str) and name not in found:
            return f"has no column named {header!r}; give the name as its header has it"
    if found and all(name in found for name in required):
        return None
    name = next((name for name in required if name not in found), next(iter(columns)))
    others = f" (or {', '.join(columns[name][:4])})" if columns[name] else ""
    return f"has no column named {name}{others}; add or rename it"


def _find_header(path: Path, head: list[str], columns: Columns, required: Sequence[str]) -> tuple[int, str, list[str]]:
    """The line and delimiter that name the most columns. Whatever stands above that line is a title."""
    candidates = [
        (number, delimiter, next(csv.reader([line[:50_000]], delimiter=delimiter, skipinitialspace=True), []))
        for number, line in enumerate(head)
        if number == 0 or not line.rstrip().endswith(":")  # as "FINDINGS:" within a report does
        for delimiter in (_NO_DELIMITER, ",", ";", "\t", "|")
    ]

    def merit(candidate: tuple[int, str, list[str]]) -> tuple[int, int, int]:
        _, _, cells = candidate
        found = _positions(cells, columns)
        return sum(name in found for name in required), len(found), len(cells)

    number, delimiter, header = max(candidates, key=merit)
    found = _positions(header, columns)
    if fault := _lacking(columns, required, found):
        raise MissingColumn(f"{path} {fault}")
    names = [plain_name(cell) for cell in header]
    for position in found.values():
        if names.count(names[position]) > 1:
            raise UserError(f"{path} has two columns named {header[position].strip()!r}; remove or rename one")
    return number, delimiter, header


def _csv_rows(path: Path, text: str, columns: Columns, required: Sequence[str]) -> Iterator[Row]:
    lines = io.StringIO(text)
    head = list(islice(lines, HEADER_SEARCH_LINES))
    number, delimiter, header = _find_header(path, head, columns, required)
    positions = _positions(header, columns)
    reader = csv.reader(chain(head[number + 1 :], lines), delimiter=delimiter, skipinitialspace=True, strict=True)
    while True:
        where = f"{path}, line {number + reader.line_num + 2}"
        try:
            cells = next(reader, None)
        except csv.Error as error:
            if "field limit" in str(error):
                raise UserError(f"{where}: a cell is too long, or its quotation mark is never closed") from error
            raise UserError(f'{where}: unbalanced quotation marks; write one inside a quoted cell as ""') from error
        if cells is None:
            return
        if cells == header:  # joined files repeat their header
            continue
        if any(map(str.strip, cells[len(header) :])):
            raise UserError(f"{where} has more cells than the header; put text that holds {delimiter!r} in quotes")
        cells += [""] * (len(header) - len(cells))
        yield Row(where, header, cells, positions if any(map(str.strip, cells)) else {})


def _cell(text: str) -> str:
    """Trim, and undo the marks that keep a spreadsheet from interpreting text: ="007" and '007."""
    text = tidy(text)
    if text.startswith(("=", "'")) and (marked := _SPREADSHEET_TEXT.fullmatch(text)):
        return marked["formula"] or marked["prefixed"] or ""
    return text


def json_row(record: object, columns: Columns, required: Sequence[str], where: str) -> Row:
    """A JSON object as a row, its keys matched as headers are."""
    if not isinstance(record, dict):
        raise UserError(f"{where} must be a JSON object with named fields")
    found = _positions(list(record), columns)
    if fault := _lacking(columns, required, found):
        raise MissingColumn(f"{where} {fault}")
    return Row(where, list(record), list(map(_json_cell, record.values())), found)


def _json_cell(value: object) -> str:
    if value is None or isinstance(value, str):
        return value or ""
    return json.dumps(value, ensure_ascii=False)


def _parse_json(text: str, where: str) -> Any:
    try:
        return json.loads(text, parse_constant=lambda _: None)  # pandas writes an empty cell as NaN
    except json.JSONDecodeError as error:
        place = f"line {error.lineno}, column {error.colno}" if "\n" in text.strip() else f"column {error.colno}"
        raise UserError(f"{where} is not valid JSON: {error.msg} ({place})") from error
    except (ValueError, RecursionError) as error:
        raise UserError(f"{where} is not usable JSON: {first_line(error)}") from error
