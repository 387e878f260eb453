"""The one reader for text, CSV, JSON and JSON Lines, in the forms that people and spreadsheets save them."""

import codecs
import csv
import gzip
import io
import json
import re
import zlib
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import lru_cache
from itertools import chain, islice
from pathlib import Path
from typing import IO, Any, TextIO, cast

from rrg.errors import UserError, first_line, log
from rrg.files import atomic
from rrg.limits import MAX_TABLE_BYTES

Columns = Mapping[str, Sequence[str]]  # a column's name, and the other headers that mean it, best first

HEADER_SEARCH_LINES = 30
_NO_DELIMITER = "\x1f"  # for a table of one column, whose commas are text
_FORMULA_START = ("=", "+", "-", "@", "\t", "\r")
_NUMBER = re.compile(r"[-+]?(?:\d+\.?\d*|\.\d+)(?:[eE][-+]?\d+)?")
_SPREADSHEET_TEXT = re.compile(r"""="([^"]*)"|'([-=+@].*|\d+)""", re.DOTALL)
_WIDE_MARKS = {
    codecs.BOM_UTF32_LE: "utf-32",  # before UTF-16's mark, which starts the same way
    codecs.BOM_UTF32_BE: "utf-32",
    codecs.BOM_UTF16_LE: "utf-16",
    codecs.BOM_UTF16_BE: "utf-16",
}


class Row(dict[str, str]):
    """Trimmed cells by column name. A column that the file lacks is absent; `where` is for messages."""

    __slots__ = ("where",)
    where: str


class MissingColumn(UserError):
    """No line of a CSV file names the required columns."""


def read_text(path: Path) -> str:
    """A whole file, with every kind of line end as a newline."""
    with _open_text(path) as file:
        return file.read()


def read_json(path: Path) -> Any:
    return _parse_json(read_text(path), str(path))


def read_rows(path: Path, columns: Columns, required: Sequence[str] = (), keep_empty: bool = False) -> Iterator[Row]:
    """Stream the rows of a CSV, TSV, JSON Lines or JSON array file, told apart by content.

    Headers match whatever their case, spacing and punctuation. A JSON list or object comes back as JSON text.
    An empty CSV row is skipped, or with `keep_empty` comes back with no cells.
    """
    with _open_text(path) as file:
        head = list(islice(file, HEADER_SEARCH_LINES))
        start = "".join(head).lstrip()
        if not start:
            raise UserError(f"{path} is empty")
        if re.match(r"\{ *\n", start):
            raise UserError(f"{path} is one JSON object; give a list of objects, or one object a line")
        if start.startswith("{") or re.match(r"\[\s*[{\]]", start):
            yield from _json_rows(path, chain(head, file), start.startswith("["), columns, required)
        else:
            yield from (row for row in _csv_rows(path, head, file, columns, required) if row or keep_empty)


def write_csv(path: Path, header: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    """Write atomically. Text that a spreadsheet would run as a formula gets a leading apostrophe."""
    with atomic(path) as scratch, scratch.open("w", encoding="utf-8", errors="backslashreplace", newline="") as file:
        csv.writer(file).writerows([_inert(cell) for cell in row] for row in chain([header], rows))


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


@contextmanager
def _open_text(path: Path) -> Iterator[TextIO]:
    try:
        if path.exists() and not path.is_file():
            raise UserError(f"{path} is a folder or a pipe; give a file")
        if path.stat().st_size > MAX_TABLE_BYTES:
            raise _too_large(path)
        with path.open("rb") as raw:
            packed = raw.peek(2).startswith(b"\x1f\x8b")
            data = cast(IO[bytes], gzip.GzipFile(fileobj=raw)) if packed else raw
            encoding = _find_encoding(path, data)
            data.seek(0)
            with io.TextIOWrapper(data, encoding) as file:
                yield file
    except UnicodeError as error:
        raise UserError(f"{path} is cut short or in an unknown encoding; save it as UTF-8") from error
    except (gzip.BadGzipFile, EOFError, zlib.error) as error:
        raise UserError(f"{path} is a damaged or incomplete gzip file; fetch it again") from error
    except OSError as error:
        raise UserError(f"cannot read {path}: {error.strerror or first_line(error)}") from error


def _find_encoding(path: Path, data: IO[bytes]) -> str:
    """One pass over the bytes, which also holds a compressed file to the size limit."""
    first = data.read(4096)
    if first.startswith((b"PK\x03\x04", b"\xd0\xcf\x11\xe0")):
        raise UserError(f"{path} is a workbook or a zip archive, not text; save it as CSV")
    wide = next((name for mark, name in _WIDE_MARKS.items() if first.startswith(mark)), None)
    if not wide and first.count(0) > len(first) // 3:
        wide = "utf-16-le" if first[1::2].count(0) > first[::2].count(0) else "utf-16-be"

    decoder = codecs.getincrementaldecoder(wide or "utf-8")("replace")
    size = undecoded = accented = 0
    for chunk in chain([first], iter(lambda: data.read(2**20), b""), [b""]):
        size += len(chunk)
        if size > MAX_TABLE_BYTES:
            raise _too_large(path)
        text = decoder.decode(chunk, final=not chunk)
        if "\0" in text:
            raise UserError(f"{path} is not a text file; save it as UTF-8 text")
        if not text.isascii():
            bad = text.count("\ufffd") - chunk.count("\ufffd".encode())
            undecoded += bad
            accented += len(text) - len(text.encode("ascii", "ignore")) - bad
    if wide or undecoded <= 0:
        return wide or "utf-8-sig"
    if accented >= undecoded:
        raise UserError(f"{path} mixes UTF-8 with another encoding; save it as UTF-8")
    log.warning("%s is not UTF-8; reading it as Windows-1252", path)
    return "cp1252"


def _too_large(path: Path) -> UserError:
    return UserError(f"{path} holds more than {MAX_TABLE_BYTES:,} bytes, the limit for a table; split it")


def _positions(header: Sequence[str], columns: Columns) -> dict[str, int]:
    """Where each known column stands in a header."""
    names = [plain_name(cell) for cell in header]
    found = {}
    for column, aliases in columns.items():
        for alias in map(plain_name, (column, *aliases)):
            if alias in names:
                found[column] = names.index(alias)
                break
    return found


def _lacking(columns: Columns, required: Sequence[str], found: Mapping[str, int]) -> str | None:
    """What is wrong with a header, if anything."""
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
        for delimiter in (_NO_DELIMITER, ",", ";", "\t", "|")
    ]

    def merit(candidate: tuple[int, str, list[str]]) -> tuple[int, int, int]:
        cells = candidate[2]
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


def _csv_rows(path: Path, head: list[str], rest: TextIO, columns: Columns, required: Sequence[str]) -> Iterator[Row]:
    number, delimiter, header = _find_header(path, head, columns, required)
    positions = _positions(header, columns).items()
    reader = csv.reader(chain(head[number + 1 :], rest), delimiter=delimiter, skipinitialspace=True, strict=True)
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
        row = Row({name: _cell(cells[position]) for name, position in positions} if any(map(str.strip, cells)) else {})
        row.where = where
        yield row


def _cell(text: str) -> str:
    """Trim, and undo the marks that keep a spreadsheet from interpreting text: ="007" and '007."""
    text = tidy(text)
    if text.startswith(("=", "'")) and (marked := _SPREADSHEET_TEXT.fullmatch(text)):
        return marked[1] or marked[2] or ""
    return text


def _json_rows(
    path: Path, lines: Iterable[str], array: bool, columns: Columns, required: Sequence[str]
) -> Iterator[Row]:
    if array:
        items = enumerate(_parse_json("".join(lines), str(path)), start=1)
        records = ((f"{path}, record {number}", record) for number, record in items)
    else:
        placed = ((f"{path}, line {number}", line) for number, line in enumerate(lines, start=1) if line.strip())
        records = ((where, _parse_json(line.lstrip("\ufeff"), where)) for where, line in placed)
    for where, record in records:
        yield json_row(record, columns, required, where)


def json_row(record: object, columns: Columns, required: Sequence[str], where: str) -> Row:
    """A JSON object as a row, its keys matched as headers are."""
    if not isinstance(record, dict):
        raise UserError(f"{where} must be a JSON object with named fields")
    found = _positions(list(record), columns)
    if fault := _lacking(columns, required, found):
        raise UserError(f"{where} {fault}")
    values = list(record.values())
    row = Row({name: _json_cell(values[position]) for name, position in found.items()})
    row.where = where
    return row


def _json_cell(value: object) -> str:
    if value is None or isinstance(value, str):
        return tidy(value or "")
    return json.dumps(value, ensure_ascii=False)


def _parse_json(text: str, where: str) -> Any:
    try:
        return json.loads(text, parse_constant=lambda _: None)  # pandas writes an empty cell as NaN
    except json.JSONDecodeError as error:
        place = f"line {error.lineno}, column {error.colno}" if "\n" in text.strip() else f"column {error.colno}"
        raise UserError(f"{where} is not valid JSON: {error.msg} ({place})") from error
    except (ValueError, RecursionError) as error:
        raise UserError(f"{where} is not usable JSON: {first_line(error)}") from error
