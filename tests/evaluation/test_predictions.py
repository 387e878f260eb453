import json
import re

import pytest
from fake_workbook import workbook
from hypothesis import given
from hypothesis import strategies as st

from rrg.core.errors import UserError
from rrg.data.datasets import read_image_manifest
from rrg.data.naming import Naming
from rrg.evaluation.predictions import align

REFERENCES = "id,report\n2,Ref two.\n1,Ref one.\n"
BOTH = "id,report,llm\n1,Ref one.,Made one.\n2,Ref two.,Made two.\n"


def columns(pairs):
    return [one.id for one in pairs], [one.prediction.text for one in pairs], [one.reference.text for one in pairs]


def lines(*records):
    return "".join(json.dumps(record) + "\n" for record in records)


@pytest.fixture(scope="module")
def paired(tmp_path_factory):
    folder = tmp_path_factory.mktemp("predictions")

    def run(predictions, references, suffixes=("csv", "csv"), cleaning="none", **names):
        paths = [folder / f"{name}.{suffix}" for name, suffix in zip(("made", "wanted"), suffixes, strict=True)]
        for path, text in zip(paths, (predictions, references), strict=True):
            path.write_bytes(text.encode("utf-8-sig"))
        return align(*paths, cleaning, Naming(**names))

    return run


@pytest.fixture(scope="module")
def aligned(paired):
    return lambda *files, **names: columns(paired(*files, **names).pairs)


def test_txt_is_one_report_a_line_whatever_it_holds(aligned):
    found = aligned('id,report\r\n\r\n"a\x0cb\r\n', "{}\nb\n\n", ("txt", "txt"))
    assert found == (["1", "2", "3"], ["id,report", "", '"a\x0cb'], ["{}", "b", ""])


@given(st.permutations(range(6)), st.permutations(range(6)))
def test_ids_decide_in_any_order(aligned, ours, theirs):
    predictions = lines(*({"id": number, "report": f"p{number}"} for number in ours))
    references = "Study ID;Reference\n" + "".join(f"{number};r{number}\n;\n" for number in theirs)
    ids, made, wanted = aligned(predictions, references, ("jsonl", "csv"))
    assert ids == [str(number) for number in ours]
    assert (made, wanted) == ([f"p{key}" for key in ids], [f"r{key}" for key in ids])


def test_csv_without_header(aligned):
    _, made, wanted = aligned('a b .\n"c, ""d""\ne ."\n""\n\n', "no edema, no effusion .\nb .\nc .\n")
    assert (made, wanted) == (["a b .", 'c, "d"\ne .', ""], ["no edema, no effusion .", "b .", "c ."])


def test_workbooks(tmp_path):
    (tmp_path / "made.xlsx").write_bytes(workbook([["Accession", "Prediction"], [2, "Made two."], [1, "Made one."]]))
    (tmp_path / "true.xlsx").write_bytes(workbook([["Accession", "Report"], ["01", "Ref one."], ["02", "Ref two."]]))
    pairs = align(tmp_path / "made.xlsx", tmp_path / "true.xlsx", "none").pairs
    assert columns(pairs) == (["2", "1"], ["Made two.", "Made one."], ["Ref two.", "Ref one."])


def test_one_file_with_both_columns(aligned):
    both = "id,report,prediction\n1,Wanted.,Made.\n"
    assert aligned(both, both) == (["1"], ["Made."], ["Wanted."])


def test_ids_that_lost_their_zeros(aligned):
    assert aligned("id,report\n001,a\n002,b\n", REFERENCES) == (["001", "002"], ["a", "b"], ["Ref one.", "Ref two."])


def test_ids_on_one_side_only_are_noticed(paired):
    found = paired("a b\nc d\n", REFERENCES, ("txt", "csv"))
    assert columns(found.pairs)[0] == ["2", "1"] and "paired by position" in found.warnings[0]


def test_a_prediction_whose_reference_is_absent_or_blank_is_left_out_and_counted(paired):
    found = paired("id,report\n3,c\n1,a\n4,d\n2,b\n", REFERENCES + "4,\n")
    assert columns(found.pairs) == (["1", "2"], ["a", "b"], ["Ref one.", "Ref two."])
    assert found.unsigned == 2 and "left out (line 2, line 4)" in found.warnings[0]


def test_references_with_an_id_and_a_study_id(aligned):
    references = "id,study_id,report\n1,2,First.\n2,1,Second.\n"
    assert aligned("id,report\n1,a\n2,b\n", references)[2] == ["Second.", "First."]
    assert aligned("id,report\n1,a\n2,b\n", "id,study_id,report\n1,s,Same.\n2,s,Same.\n")[2] == ["Same.", "Same."]


@pytest.mark.parametrize(
    "manifest",
    ["image,report\nx\\a.png,One.\nb.png,Two.\n", "accession,image,report\n07,a.png,\n8,b.png,Two.\n07,c.png,One.\n"],
)
def test_batch_output_against_its_own_manifest(aligned, tmp_path, manifest):
    (tmp_path / "m.csv").write_text(manifest)
    studies = list(read_image_manifest(tmp_path / "m.csv"))[::-1]
    output = lines(*({"id": s.id, "images": s.images, "preference": {"f1": 1}, "report": "Made."} for s in studies))
    assert aligned(output, manifest, ("jsonl", "csv"))[2] == ["Two.", "One."]


MADE, WANTED = ["Made one.", "Made two."], ["Ref one.", "Ref two."]
READ = {
    "less usual id": (
        ",Exam No,report\n0,a,Made one.\n1,b,Made two.",
        ",exam_no,report\n0,b,Ref two.\n1,a,Ref one.",
        {},
    ),
    "id named in one file": (
        "id,report\n1,Made one.\n2,Made two.",
        "Nr,image,report\n2,b,Ref two.\n1,a,Ref one.",
        {"id_column": "Nr"},
    ),
    "named id": (
        "id,Fall,text\n1,x,Made one.\n2,y,Made two.",
        "id,Fall,text\n1,y,Ref two.\n2,x,Ref one.",
        {"id_column": "fall"},
    ),
    "study before row number": (
        "id,study_id,text\n1,x,Made one.\n2,y,Made two.",
        "id,study_id,text\n1,y,Ref two.\n2,x,Ref one.",
        {},
    ),
    "usual name for predictions": (BOTH.replace("llm", "generated_text"), REFERENCES, {}),
    "named predictions": (BOTH, BOTH, {"prediction_column": "LLM"}),
    "named references": ("id,report,Gold\n1,Made one.,Ref one.\n2,Made two.,Ref two.",) * 2
    + ({"report_column": "Gold"},),
    "named header": ("Final Read\nMade one.\nMade two.", "Ref one.\nRef two.", {"prediction_column": "Final Read"}),
    "ids as floats": ("id,pred\n1.0,Made one.\n2.0,Made two.", REFERENCES, {}),
    "coco": (json.dumps([{"image_id": n + 1, "caption": text} for n, text in enumerate(MADE)]), REFERENCES, {}),
    "whole reports": (
        BOTH,
        'id,report\n1,"HISTORY: Edema.\nFINDINGS: Ref one."\n2,IMPRESSION: Ref two.',
        {"prediction_column": "llm"},
    ),
}


@pytest.mark.parametrize("form", READ)
def test_the_right_texts_are_paired(aligned, form):
    predictions, references, names = READ[form]
    assert aligned(predictions, references, **names)[1:] == (MADE, WANTED)


def test_the_reading_is_named(paired):
    pairs = paired("Case,Pred\n1,Made one.\n2,Made two.", REFERENCES)
    assert re.search("column 'Pred' of .* column 'report' of .* paired by 'Case' and 'id'", pairs.reading)
    assert not pairs.warnings


@pytest.mark.parametrize(
    ("predictions", "suffix", "warning"),
    [
        ("id\treport\n1\tClear.\n", "txt", "looks like a table"),
        ("Report Impression\nClear.\n", "txt", "looks like a table"),
        ("report,llm\nClear.,Made one.\nClear.,Made two.\n", "csv", "also has text in 'llm'"),
        ("Ref one.\nRef two.\n", "txt", "the same as its reference"),
        ("INDICATION: Cough. Clear.\nClear.\n", "txt", "with their indication"),
        ("Kein Erguss und keine Stauung.\n未见异常。\n", "txt", "English"),
    ],
)
def test_a_doubtful_reading_draws_a_warning(paired, predictions, suffix, warning):
    (found,) = paired(predictions, "Ref one.\nRef two.\n", (suffix, "txt")).warnings
    assert warning in found


def test_a_txt_is_a_table_once_a_column_is_named(aligned):
    files = "id\tout\n1\tMade one.\n2\tMade two.", REFERENCES.replace(",", "\t")
    assert aligned(*files, ("txt", "txt"), prediction_column="out", report_column="report")[1:] == (MADE, WANTED)


def test_several_preferences_come_apart(paired):
    both = "id,preference,prediction,reference\n1,a,1a,r1\n2,a,2a,r2\n2,b,'-2b,r2\n1,b,1b,r1\n"
    pairs = paired(both, both).pairs
    assert [(one.preference, one.rows[1]) for one in pairs] == [("a", 0), ("a", 1), ("b", 1), ("b", 0)]
    assert columns(pairs)[1:] == (["1a", "2a", "-2b", "1b"], ["r1", "r2", "r2", "r1"])


SECTIONS = {"findings": "No effusion.", "impression": "Normal."}


@pytest.mark.parametrize(
    "file",
    [
        "id,report\n1,FINDINGS: No effusion. IMPRESSION: Normal.\n",
        "id,report\n1,INDICATION: Cough. FINDINGS: No effusion. IMPRESSION: Normal.\n",
        "id,findings,impression\n1,No effusion,Normal.\n",
        "id,report,impression,sections\n1,No effusion. Normal.,Normal.,two\n",
        lines({"id": 1, "report": "No effusion. Normal.", "findings": {"Edema": 0.1}, "sections": SECTIONS}),
    ],
)
def test_the_impression_is_found_however_it_is_marked(paired, file):
    (pair,) = paired(file, file, cleaning="clinical-2").pairs
    for text in (pair.prediction, pair.reference):
        assert [text.part(name).text for name in SECTIONS] == ["no effusion .", "normal ."]
    assert paired(file, "id,report\n1,No effusion. Normal.\n").pairs[0].prediction.parted is None


def test_equal_texts_keep_their_own_impressions(paired):
    both = (
        "id,prediction,reference,prediction_impression,reference_impression\n1,a . b .,c .,b .,c .\n2,a . b .,c .,,\n"
    )
    *_, made, true = zip(*paired(both, both).pairs, strict=True)
    assert [text.part("impression").text for text in made + true] == ["b .", "", "c .", ""]


REFUSED = {
    "counts": ("a b.\n", "a b.\nc d.\n", "has 1 reports but .* has 2"),
    "fewer ids": ("id,report\n1,a\n", REFERENCES, r"1 without a prediction \(line 2\)"),
    "other ids": ("id,report\n1,a\n3,b\n", REFERENCES, r"1 without a prediction \(line 2\)"),
    "zeros that matter": ("id,report\n1,a\n01,b\n", REFERENCES, "only in their zeros"),
    "id twice": ("id,report\n1,a\n1,b\n", REFERENCES, "line 3 repeats an id"),
    "id blank": ("id,report\n1,a\n,b\n", REFERENCES, "line 3 has no id"),
    "two references": ("id,report\n1,a\n2,b\n", REFERENCES + "1,Other.\n", "second, different report"),
    "failed study": (lines({"id": 1, "report": "a"}, {"id": 2, "error": "cut\nshort"}), REFERENCES, "failed on line 2"),
    "a preference that a study lacks": (
        "id,preference,report\n1,a,x\n2,a,x\n1,b,x\n",
        REFERENCES,
        "several preferences",
    ),
    "manifest without reports": ("id,report\n1,a\n", "id,image\n1,a.png\n", "no column named report"),
    "unknown keys": (lines({"words": "a b"}), "a b\n", "no column named report"),
    "unknown header": ("Befund\na b\n", "Befund\na b\n", "a short line"),
    "header of two words": ("Final Report\na b.\n", "Final Report\nc d.\n", "pass it as --prediction-column"),
    "other exams": ("exam_no,report\n1,a\n2,b\n", "exam_no,report\n3,a\n4,b\n", "column 'exam_no'"),
    "an unknown id": ("Fall,report\n1,a\n2,b\n", REFERENCES, "'Fall'.*--id-column"),
    "row numbers with unsigned drafts": (
        "id,Fall,report\n1,x,a\n2,y,b\n3,z,c\n",
        "id,Fall,report\n1,x,d\n2,z,e\n",
        "'Fall'",
    ),
    "two unknown ids": ("row,Fall,report\n1,x,a\n2,y,b\n", "row,Fall,report\n1,y,c\n2,x,d\n", "'Fall'.*--id-column"),
    "ids that are row numbers": ("id,Fall,report\n1,x,a\n2,y,b\n", "id,Fall,report\n1,y,c\n2,x,d\n", "--id-column"),
    "row numbers beside ids of two names": (
        "index,Fall,pred\n0,x,a\n1,y,b\n",
        "index,Nr,report\n0,y,c\n1,x,d\n",
        "'Fall'.*--id-column",
    ),
    "a shuffled index of pandas": (",pred\n0,a\n1,b\n", ",report\n1,d\n0,c\n", "without a name"),
    "a series of pandas": ("0\na b.\n", "0\nc d.\n", "a short line"),
    "probabilities": ("id,prediction,report\n1,0.7,a\n2,0.1,b\n", REFERENCES, "numbers.*--prediction-column"),
    "reference numbers": ("id,pred\n1,a\n", "id,Ref,report\n1,AB-12,b\n", "numbers.*--report-column"),
    "reports in lists": ("id,pred\n1,['a']\n2,['b']\n", REFERENCES, "as one text"),
    "truth against itself": (BOTH, BOTH, "against its own text.*'llm'.*--prediction-column"),
    "truth against a copy": (BOTH, REFERENCES, "against its own text"),
    "list of texts": ('["a b", "c d"]', '["a b", "c d"]', "must be a JSON object"),
    "ids without header": ("1,a b\n2,c d\n", "2,c d\n1,a b\n", "add a header"),
    "quoted ids without header": ('"1","a b"\n"2","c d"\n', '"2","c d"\n"1","a b"\n', "add a header"),
    "gap without ids": ("report\na\n\nb\n", "report\n\na\nb\n", "empty row after report 1"),
    "gap without header": ("a b.\n\nc d.\n", "a b.\nc d.\n", "empty row after report 1"),
    "open quote": ('a b\n"c d\ne f\n', "a b\nc d\n", "unbalanced"),
    "header alone": ("id,report\n", REFERENCES, "holds no report"),
    "empty": ("", REFERENCES, "is empty"),
    "too long": ("a " * 20_000, "a b\n", "longer than 20,000"),
}


@pytest.mark.parametrize("fault", REFUSED)
def test_never_misaligned(aligned, fault):
    predictions, references, message = REFUSED[fault]
    with pytest.raises(UserError, match=message):
        aligned(predictions, references)


def test_a_published_run(shared_data):
    paths = [shared_data / "scores" / f"hi_ia_{name}.csv" for name in ("predictions", "references")]
    pairs, *_, warnings = align(*paths, "none")
    assert len(pairs) == 590 and not warnings
    assert columns(pairs)[1:] == tuple(path.read_text().splitlines() for path in paths)
