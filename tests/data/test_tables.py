import contextlib
import csv
import gzip
import json
import re
from datetime import date

import pytest
from fake_workbook import workbook
from hypothesis import given
from hypothesis import strategies as st

from rrg.core.errors import UserError
from rrg.data import tables
from rrg.data.tables import read_rows, read_text, write_csv

COLUMNS = {"study_id": ("accession", "id"), "report": ("text",), "note": ()}
CLEAN = 'study_id,report\n007,"Heart normal, 5° tilt."\n8,Clear; no effusion.\n'
ROWS = [{"study_id": "007", "report": "Heart normal, 5° tilt."}, {"study_id": "8", "report": "Clear; no effusion."}]
BODY = CLEAN.split("\n", 1)[1]

SAME = {
    "clean": CLEAN.encode(),
    "byte-order mark": CLEAN.encode("utf-8-sig"),
    "utf-16": CLEAN.encode("utf-16"),
    "utf-16 little-endian, no mark": CLEAN.encode("utf-16-le"),
    "utf-16 big-endian, no mark": CLEAN.encode("utf-16-be"),
    "utf-32": CLEAN.encode("utf-32"),
    "windows-1252": CLEAN.encode("cp1252"),
    "gzip": gzip.compress(CLEAN.encode("utf-16")),
    "no-break spaces": CLEAN.replace(" ", "\xa0"),
    "crlf": CLEAN.replace("\n", "\r\n"),
    "cr": CLEAN.replace("\n", "\r"),
    "no last newline": CLEAN.strip(),
    "semicolons": 'sep=;\nstudy_id;report\n007;Heart normal, 5° tilt.\n8;"Clear; no effusion."\n',
    "tabs": "study_id\treport\n007\tHeart normal, 5° tilt.\n8\tClear; no effusion.\n",
    "header spelling": " Study ID , REPORT\n" + BODY,
    "aliases": "Accession,Text\n" + BODY,
    "empty rows": "\n" + CLEAN.replace("\n", "\n,\n\n"),
    "title": "Report\nExported 1 May, by radiology\n\n" + CLEAN,
    "repeated header": CLEAN.replace("8,", "study_id,report\n8,"),
    "joined by copy": "\ufeff" + CLEAN.replace("8,", "\ufeffstudy_id,report\n8,") + "\x1a",
    "underlined header": CLEAN.replace("report\n", "report\n--------,------\n"),
    "a workbook's carriage returns": CLEAN.replace("effusion.", "effusion._x000D_"),
    "trailing commas": CLEAN.replace("\n", ",,\n"),
    "spreadsheet text marks": CLEAN.replace("007", '="007"').replace("8,", "'8,"),
    "json lines": "\n\n".join(json.dumps(row) for row in ROWS),
    "json lines, number id": json.dumps(ROWS[0]) + '\r\n{"Text": "Clear; no effusion.", "Study ID": 8}',
    "json objects, as jq writes them": "\n".join(json.dumps(row, indent=1) for row in ROWS),
    "json by id": json.dumps({row["study_id"]: row["report"] for row in ROWS}),
    "json by id, as lists": json.dumps({row["study_id"]: [row["report"]] for row in ROWS}, indent=1),
    "json by id, as records": json.dumps({row["study_id"]: [{"Text": row["report"]}] for row in ROWS}),
    "json array": json.dumps(ROWS, indent=1).encode("utf-16"),
}
REFUSED = {
    "empty": (b" \n", "is empty"),
    "no such column": ("study_id,body\n1,a\n", r"no column named report \(or text\)"),
    "column twice": ("study_id,report,Report\n1,a,b\n", "two columns named"),
    "unquoted comma": ("study_id,report\n1,a\n2,a, b\n", "line 3 has more cells"),
    "unclosed quote": ('study_id,report\n1,"a\n2,b\n', "line 2: unbalanced"),
    "huge cell": ("study_id,report\n1," + "a" * 200_000, "too long"),
    "cut workbook": (b"PK\x03\x04\x14\0\x06\0", "save it as CSV"),
    "binary": (b"\x89PNG\r\n\x1a\n\0\0\0\rIHDR", "not a text file"),
    "cut gzip": (gzip.compress(CLEAN.encode())[:-9], "incomplete gzip"),
    "cut utf-16": (CLEAN.encode("utf-16")[:-1], "cut short"),
    "cut json line": (json.dumps(ROWS[0]) + '\n{"study_id": 8, "rep', "line 2 is not valid JSON"),
    "json lacks a key": ('{"study_id": 1}', "line 1 has no column named report"),
    "json value": (json.dumps(ROWS[0]) + "\n3", "line 2 must be a JSON object"),
    "json by columns": ('{"study_id":{"0":"007","1":"8"},"report":{"0":"a","1":"b"}}', 'orient="records"'),
    "json by id, several texts": ('{"7": ["a", "b"]}', "gives an id a list of 2"),
    "json by id, an id twice": ('{"7": "a", "8": "b", "7": "c"}', "same key twice"),
    "deep json": ('{"report":' + "[" * 100_000, "JSON"),
}


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    path = tmp_path_factory.mktemp("tables") / "table.csv"

    def save(content):
        path.write_bytes(content if isinstance(content, bytes) else content.encode())
        return path

    return save


def rows(path):
    return list(read_rows(path, COLUMNS, ["study_id", "report"]))


@pytest.mark.parametrize("form", SAME)
def test_every_form_reads_as_the_clean_file(saved, form):
    assert rows(saved(SAME[form])) == ROWS


@pytest.mark.parametrize("fault", REFUSED)
def test_refusal_names_the_cause(saved, fault):
    content, message = REFUSED[fault]
    with pytest.raises(UserError, match=message):
        rows(saved(content))


@pytest.mark.parametrize("name", ["absent", "."])
def test_not_a_file(tmp_path, name):
    with pytest.raises(UserError, match="there is no file"):
        read_text(tmp_path / name)


def test_a_workbooks_table_is_found_among_its_sheets(saved):
    table = [["Export"], [], ["Accession", "Text", "Note"], ["007", "A,\nb.", date(2025, 1, 2)], [], [8, '"C"', 1.5]]
    found = rows(saved(workbook([["Report"], ["Printed on", 2025]], table, [])))
    assert [list(row.values()) for row in found] == [["007", "A,\nb.", "2025-01-02"], ["8", '"C"', "1.5"]]
    assert [row.where.split(", ")[-1] for row in found] == ["row 4", "row 6"]
    with pytest.raises(UserError, match="several sheets"):
        rows(saved(workbook(table, [["id", "report"], [9, "D."]])))


@pytest.mark.parametrize("content", [b"a" * 2000, gzip.compress(b"a" * 2000)], ids=["plain", "gzip"])
def test_size_limit_counts_unpacked_bytes(saved, monkeypatch, content):
    monkeypatch.setattr(tables, "MAX_TABLE_BYTES", 1000)
    with pytest.raises(UserError, match="more than 1,000 bytes"):
        read_text(saved(content))


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-32", "cp1252"])
def test_short_files_with_one_sign_beyond_ascii(saved, encoding):
    for text in ["5° tilt.", "3×4 cm", "2–3 cm", "patient’s", "“clear”", "5 µm", "±2", "Müller.png", "é", "BMI,image"]:
        assert read_text(saved(text.encode(encoding))) == text


def test_windows_1252_is_noticed_late_in_a_file(saved, caplog):
    assert read_text(saved(b"a" * 2**21 + b"\x96")).endswith("a–")
    assert "Windows-1252" in caplog.text


def test_mixed_encodings_are_named_without_a_cell(saved, caplog):
    read_text(saved("report\n5° tilt\n".encode() + "2–3 cm, Müller\n".encode("cp1252")))
    assert "several" in caplog.text and not {"tilt", "ller"} & set(re.findall("[a-z]+", caplog.text))


@pytest.mark.parametrize("mark", ["NULL", "NA", "#N/A", "nan", "\\N"])
def test_a_mark_for_an_empty_cell_is_empty(saved, mark):
    assert rows(saved(f"study_id,report\n{mark},None.\n")) == [{"study_id": "", "report": "None."}]


def test_json_from_pandas_has_nan_for_an_empty_cell(saved):
    assert rows(saved('{"study_id": 1, "report": NaN}')) == [{"study_id": "1", "report": ""}]


def test_an_unquoted_line_break_is_pointed_out(saved, caplog):
    rows(saved("study_id\treport\n1\tClear.\nSmall effusion.\n"))
    assert "line 3 is read as a row" in caplog.text


def test_one_column_keeps_its_commas(saved):
    found = read_rows(saved('report\na, b\n"c, d"\n'), COLUMNS, ["report"])
    assert [row["report"] for row in found] == ["a, b", "c, d"]


def test_rows_know_their_line(saved):
    found = rows(saved('Title\nstudy_id,report\n1,"a\nb"\n\n2,c\n'))
    assert [row.where.split(", ")[-1] for row in found] == ["line 3", "line 6"]


def test_formulas_are_neutralised_and_numbers_are_not(tmp_path):
    write_csv(tmp_path / "out.csv", ["=head"], [["=1+1", "@a", "-x", " +cmd", "\tx", "-1", -1, 0.5, None, "a=b"]])
    written = list(csv.reader((tmp_path / "out.csv").read_text().splitlines()))
    assert written == [["'=head"], ["'=1+1", "'@a", "'-x", "' +cmd", "'\tx", "-1", "-1", "0.5", "", "a=b"]]


cells = st.text('ab1 ,;|"\n\t=-°胸', min_size=1).map(str.strip).filter(bool)


@given(st.lists(st.tuples(cells, cells), max_size=5))
def test_what_is_written_is_read_back(saved, table):
    path = saved(b"")
    write_csv(path, ["study_id", "report"], table)
    assert [tuple(row.values()) for row in rows(path)] == table


@given(st.sampled_from(list(SAME.values())), st.integers(0, 150), st.integers(0, 20), st.binary(max_size=8))
def test_fuzz_gives_rows_or_one_line(saved, content, start, removed, inserted):
    content = content if isinstance(content, bytes) else content.encode()
    try:
        found = rows(saved(content[:start] + inserted + content[start + removed :]))
    except UserError as error:
        assert "\n" not in str(error)
    else:
        assert all(isinstance(row["study_id"], str) and isinstance(row["report"], str) for row in found)


@given(st.binary(max_size=60))
def test_any_bytes_give_text_without_nul_or_a_refusal(saved, content):
    with contextlib.suppress(UserError):
        assert not {"\0", "\r"} & set(read_text(saved(content)))
