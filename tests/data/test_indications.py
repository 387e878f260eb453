"""Each layout's indication and impression, and their way into tokens."""

import json

import pytest
from fake_mimic import make_mimic

from rrg.core.vocabulary import SEPARATOR, Vocabulary, indication_ids, parts, whole
from rrg.data.datasets import index_dataset
from rrg.metrics.flaws import flaws
from rrg.reading.text import readable, reference_tokens, tokenize

NLM = (
    '<eCitation><uId id="CXR1"/><AbstractText Label="INDICATION">Cough.</AbstractText>'
    '<AbstractText Label="FINDINGS">Clear</AbstractText><AbstractText Label="IMPRESSION">Well.</AbstractText>'
    '<parentImage id="CXR1_IM-0001-1001"/></eCitation>'
)
LAYOUTS = {
    "nlm": {"ecgen-radiology/1.xml": NLM, "images/CXR1_IM-0001-1001.png": ""},
    "kaggle": {
        "indiana_reports.csv": "uid,indication,findings,impression\n1,Cough.,Clear,Well.\n",
        "indiana_projections.csv": "uid,filename,projection\n1,1.png,Frontal\n",
        "images/images_normalized/1.png": "",
    },
    "columns": {"manifest.csv": "image,Reason for exam,findings,impression\na.png,Cough.,Clear,Well.\n"},
    "headings": {"manifest.csv": "image,report\na.png,HISTORY: Cough. FINDINGS: Clear. IMPRESSION: Well.\n"},
    "two rows": {"manifest.csv": "id,image,indication,findings,impression\n1,a.png,,Clear,Well.\n1,b.png,Cough.,,\n"},
}


def only_study(folder, files, sections="both"):
    for name, text in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(text)
    source = folder / "manifest.csv" if "manifest.csv" in files else folder
    (study,) = sum(index_dataset("custom", source, views=2, sections=sections).splits.values(), [])
    return study.indication, study.report, study.impression


@pytest.mark.parametrize("layout", LAYOUTS)
def test_every_layout_gives_the_indication_and_the_impression(tmp_path, layout):
    assert only_study(tmp_path, LAYOUTS[layout]) == ("Cough.", "Clear. Well.", "Well.")
    assert only_study(tmp_path, LAYOUTS[layout], "impression") == ("Cough.", "Well.", "")


@pytest.mark.parametrize("views", [1, 2])
def test_mimic_gives_them_too(tmp_path, views):
    for study in index_dataset("mimic", make_mimic(tmp_path, studies=12), views=views, sections="both").splits["test"]:
        assert study.indication == "___ year old with cough"
        assert study.impression and study.report.endswith(f". {study.impression}")


def test_an_annotation_file_may_have_indications(tmp_path):
    record = {"id": "1", "image_path": ["a.png"], "report": "Clear.", "indication": "Cough."}
    files = {"annotation.json": json.dumps({"train": [record], "val": [], "test": []})}
    assert only_study(tmp_path, files, "findings") == ("Cough.", "Clear.", "")


def test_an_indication_that_may_hold_the_findings_is_not_taken(tmp_path):
    assert only_study(tmp_path, {"manifest.csv": "image,report\na.png,HISTORY: Cough. Large effusion.\n"})[0] == ""


def test_an_indication_is_its_first_known_words():
    vocabulary = Vocabulary([".", "<unk>", "chest", "pain", "xxxx"])
    ids = indication_ids(["XXXX-year-old, CHEST pain.", "", "pain pain pain chest"], vocabulary, 3)
    assert ids.tolist() == [[3, 4, 0], [0, 0, 0], [4, 4, 4]]


@pytest.mark.parametrize("cleaning", ["clinical-2", "clinical", "r2gen-iu", "r2gen-mimic"])
def test_the_separator_parts_a_report_and_cannot_be_written_in_one(cleaning):
    tokens = tokenize("Clear. Well.", cleaning, "Well.")
    assert tokens == ["clear", ".", SEPARATOR, "well", "."] and parts(tokens) == (["clear", "."], ["well", "."])
    assert whole(tokens) == tokenize("Clear. Well.", cleaning) and readable(tokens) == "Clear. Well."
    assert parts(tokenize("Well.", cleaning, "Well.")) == ([], ["well", "."])
    assert SEPARATOR not in tokenize(f"Clear. {SEPARATOR} Well.", cleaning)


def test_only_a_model_that_knows_the_separator_gets_it():
    known = Vocabulary(["<unk>", SEPARATOR])
    for vocabulary, count in ((known, 1), (Vocabulary(["<unk>"]), 0)):
        assert reference_tokens("Clear. Well.", "clinical", vocabulary, 60, "full", "Well.").count(SEPARATOR) == count


def test_an_impression_may_repeat_the_findings_but_is_owed_once():
    sentence = ["no", "effusion", "."]
    assert not any(flaws([*sentence, SEPARATOR, *sentence]))
    assert flaws(sentence, has_parts=True).unfinished and flaws([*sentence, SEPARATOR] * 2 + sentence).unfinished
