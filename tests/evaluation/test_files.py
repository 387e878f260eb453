import json

import pytest
from fake_workbook import workbook
from hypothesis import given
from hypothesis import strategies as st

from rrg.core.errors import UserError
from rrg.data.datasets import read_image_manifest
from rrg.data.naming import Naming
from rrg.evaluation.files import PREDICTIONS, REFERENCES, pair, read_listing

TRUE = "id,report\n1,Ref one.\n2,Ref two.\n"
BOTH = "id,report,llm\n1,Ref one.,Made one.\n2,Ref two.,Made two.\n"
MADE, WANTED = ["Made one.", "Made two."], ["Ref one.", "Ref two."]


def lines(*records):
    return "".join(json.dumps(record) + "\n" for record in records)


@pytest.fixture(scope="module")
def paired(tmp_path_factory):
    folder = tmp_path_factory.mktemp("files")

    def run(made, true, suffixes=("csv", "csv"), cleaning="clinical-2", **names):
        paths = [folder / f"{name}.{suffix}" for name, suffix in zip(("made", "true"), suffixes, strict=True)]
        for path, text in zip(paths, (made, true), strict=True):
            path.write_bytes(text if isinstance(text, bytes) else text.encode("utf-8-sig"))
        sides = zip([paths[0]] * 2 if made == true else paths, (PREDICTIONS, REFERENCES), strict=True)
        return pair(*(read_listing(path, flag, Naming(**names), cleaning) for path, flag in sides))

    return run


@pytest.fixture(scope="module")
def texts(paired):
    def run(*files, **names):
        rows = paired(*files, **names)[0].rows
        return [row.reports[0].text for row in rows], [row.reference.text for row in rows]

    return run


def test_txt_is_one_report_a_line_whatever_it_holds(texts, caplog):
    found = texts('id,report\r\n\r\n"a\x0cb\r\n', "a\nb\nc\n", ("txt", "txt"))
    assert found == (["id,report", "", '"a\x0cb'], ["a", "b", "c"]) and "looks like a table" in caplog.text


@given(st.permutations(range(6)), st.permutations(range(6)))
def test_ids_decide_in_any_order(texts, ours, theirs):
    made = lines(*({"id": number, "report": f"p{number}"} for number in ours))
    true = "Study ID;Reference\n" + "".join(f"{number};r{number}\n;\n" for number in theirs)
    assert texts(made, true, ("jsonl", "csv")) == ([f"p{n}" for n in theirs], [f"r{n}" for n in theirs])


def test_a_column_pairs_by_line_with_its_empty_rows(texts):
    made, true = 'a b .\n"c, ""d""\ne ."\n\n""\n\n', 'report\n"no edema, no effusion ."\nb .\nc .\nd .\n\n'
    assert texts(made, true) == (["a b .", 'c, "d"\ne .', "", ""], ["no edema, no effusion .", "b .", "c .", "d ."])


@pytest.mark.parametrize("absent", ["", "NULL", "None.", "See report", "FINDINGS: pending IMPRESSION: As above."])
def test_a_blank_or_a_placeholder_is_no_reference(paired, absent):
    drafts, _, unsigned = paired("id,report\n3,c\n1,a\n4,d\n2,b\n", f"{TRUE}4,{absent}\n")
    assert ([row.reference.text for row in drafts.rows], unsigned) == (WANTED, 2)
    assert paired("a\nb\n", f"Ref one.\n{absent}\n", ("txt", "txt"))[2] == 1


@pytest.mark.parametrize(
    "manifest",
    [
        "image,report\nx\\a.png,Ref one.\nb.png,Ref two.\n",
        "accession,image,report\n07,a.png,\n07,c.png,Ref one.\n8,b.png,Ref two.\n",
        "id,accession,image,report\n1,A2,a.png,Ref one.\n2,A1,b.png,Ref two.\n",
    ],
)
def test_batch_output_against_its_own_manifest(texts, tmp_path, manifest):
    (tmp_path / "m.csv").write_text(manifest)
    studies = zip(read_image_manifest(tmp_path / "m.csv"), MADE, strict=True)
    records = [{"id": one.id, "images": one.images, "report": text, "accession": None} for one, text in studies]
    assert texts(lines(*records[::-1]), manifest, ("jsonl", "csv")) == (MADE, WANTED)


DRAFTS = lines(
    {"id": "2", "error": "cut short"},
    {"id": "1", "accession": "0077", "report": "Made two.", "findings": {"Edema": 0.1}},
    {"id": "2", "accession": "0066", "report": "Made one.", "findings": {"Edema": 0.1}},
)
READ = {
    "drafts by accession": (DRAFTS, "id,Accession No,report\n1,66,Ref one.\n2,77,Ref two.", {}),
    "drafts by id": (DRAFTS, "id,report\n2,Ref one.\n1,Ref two.", {}),
    "drafts by a named id": (DRAFTS, "id,accession,report\n2,77,Ref one.\n1,66,Ref two.", {"id_column": "id"}),
    "id named in one file": ("id,text\n2,Made two.\n1,Made one.", TRUE.replace("id", "Nr"), {"id_column": "Nr"}),
    "study before row number": ("id,study_id,text\n1,2,Made two.\n2,1,Made one.", TRUE, {}),
    "usual name for predictions": (BOTH.replace("llm", "generated_text"), TRUE, {}),
    "named predictions": (BOTH, BOTH, {"prediction_column": "LLM"}),
    "one file without ids": ("gt,pred\nRef one.,Made one.\nRef two.,Made two.",) * 2 + ({},),
    "named header": ("Final Read\nMade one.\nMade two.", "Ref one.\nRef two.", {"prediction_column": "Final Read"}),
    "lines beside a table": ("Made one.\nMade two.", TRUE, {}),
    "ids as floats": ("id,pred\n2.0,Made two.\n1.0,Made one.", TRUE, {}),
    "coco": (json.dumps([{"image_id": n + 1, "caption": text} for n, text in enumerate(MADE)]), TRUE, {}),
    "a workbook": (workbook([["Accession", "Prediction"], [2, "Made two."], [1, "Made one."]]), TRUE, {}),
    "whole reports": (
        BOTH,
        'id,report\n1,"HISTORY: Edema.\nFINDINGS: Ref one.\nIMPRESSION: See above."\n2,IMPRESSION: Ref two.',
        {"prediction_column": "llm"},
    ),
}


@pytest.mark.parametrize("form", READ)
def test_the_right_texts_are_paired(texts, form):
    made, true, names = READ[form]
    assert texts(made, true, **names) == (MADE, WANTED)


def test_several_preferences_come_apart(paired):
    both = "id,preference,prediction,reference\n1,a,1a,r1\n2,a,2a,r2\n2,b,'-2b,r2\n1,b,1b,r1\n"
    drafts = paired(both, both)[0]
    assert drafts.preferences == ["a", "b"]
    assert [[text.text for text in column] for column in drafts.columns] == [["1a", "2a"], ["1b", "-2b"]]
    assert paired("id,preference,report\n1,a,x\n2,b,y\n", TRUE)[0].preferences == [""]


SECTIONS = {"findings": "No effusion.", "impression": "Normal."}


@pytest.mark.parametrize(
    "file",
    [
        "id,report\n1,INDICATION: Cough. FINDINGS: No effusion. IMPRESSION: Normal.\n",
        "id,findings,impression\n1,No effusion,Normal.\n",
        "id,prediction,reference,prediction_impression,reference_impression\n1"
        + ",No effusion. Normal." * 2
        + ",Normal." * 2,
        lines({"id": 1, "report": "No effusion. Normal.", "findings": {"Edema": 0.1}, "sections": SECTIONS}),
    ],
)
def test_the_impression_is_found_however_it_is_marked(paired, file):
    (row,) = paired(file, file)[0].rows
    for text in (*row.reports, row.reference):
        assert [text.part(name).text for name in SECTIONS] == ["no effusion .", "normal ."]


def test_a_stray_heading_does_not_make_every_report_owe_an_impression(paired):
    file = "id,report\n1,Clear. Impression: Normal.\n2,Clear.\n3,Clear.\n"
    assert [row.reports[0].parted for row in paired(file, file)[0].rows] == [None] * 3


REFUSED = {
    "counts": ("a b.\n", "a b.\nc d.\n", "has 1 reports but .* has 2"),
    "a gap": ("a b.\n\nc d.\n", "a b.\nc d.\n", "has 3 reports but .* has 2"),
    "fewer ids": ("id,report\n1,a\n3,b\n", TRUE, r"no prediction for 1 references \(line 3\)"),
    "other ids": ("id,report\n3,a\n4,b\n", TRUE, "no report of .* has a reference"),
    "an accession short": (DRAFTS, "id,accession,report\n1,66,a\n2,88,b\n", "no prediction .* by accession"),
    "zeros that matter": ("id,report\n1,a\n01,b\n", TRUE, "line 3 gives an id a second"),
    "id blank": ("id,report\n1,a\n,b\n", TRUE, "line 3 has no id"),
    "two references": ("id,report\n1,a\n2,b\n", TRUE + "1,Other.\n", "second, different report"),
    "failed study": (lines({"id": 1, "report": "a"}, {"id": 2, "error": "cut"}), TRUE, "no prediction for 1"),
    "a preference that a study lacks": ("id,preference,report\n1,a,x\n2,a,x\n1,b,x\n", TRUE, "several preferences"),
    "manifest without reports": ("id,report\n1,a\n", "id,image\n1,a.png\n", "no report in a column"),
    "unknown keys": (lines({"words": "a b."}), "a b.\n", "no known header"),
    "unknown header": ("Final Report\na b.\n", "Final Report\nc d.\n", "name it with --prediction-column"),
    "an unknown id": ("Fall,report\n1,a\n2,b\n", TRUE, "made.csv has no column of ids"),
    "an index of pandas": (",pred\n0,a\n1,b\n", ",report\n1,d\n0,c\n", "no column of ids"),
    "a series of pandas": ("0\na b.\n", "0\nc d.\n", "no known header"),
    "probabilities": ("id,prediction,report\n1,0.7,a\n2,0.1,b\n", TRUE, "numbers.*--prediction-column"),
    "reports in lists": ("id,pred\n1,['a']\n2,['b']\n", TRUE, "as one text"),
    "ids without header": ("1,a b.\n2,c d.\n", "2,c d.\n1,a b.\n", "no known header"),
    "ids before semicolons": ("1;a b.\n2;c d.\n", "2;c d.\n1;a b.\n", "no known header"),
    "open quote": ('a b.\n"c d\ne f\n', "a b.\nc d.\n", "no known header"),
    "header alone": ("id,report\n", TRUE, "has no report"),
    "empty": ("", TRUE, "is empty"),
    "too long": ("a " * 20_000, "a b.\n", "longer than 20,000"),
}


@pytest.mark.parametrize("fault", REFUSED)
def test_never_misaligned(texts, fault):
    made, true, message = REFUSED[fault]
    with pytest.raises(UserError, match=message):
        texts(made, true)
