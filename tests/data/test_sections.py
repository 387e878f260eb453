import pytest
from hypothesis import given
from hypothesis import strategies as st

from rrg.data.sections import extract, parse

USUAL = (
    "      FINAL REPORT\n EXAMINATION:  CHEST (PA AND LAT)\n \n INDICATION:  ___ with cough\n \n"
    " FINDINGS: \n \n Heart size is\n normal.\n \n IMPRESSION: \n \n No acute process.\n \n NOTIFICATION:  Dr. ___\n"
)
BOTH = ("Clear.", "Normal.")


@pytest.mark.parametrize(
    ("report", "expected"),
    [
        (USUAL, ("Heart size is normal.", "No acute process.")),
        (USUAL.replace("\n", "\r\n"), ("Heart size is normal.", "No acute process.")),
        ("Findings: Clear.\nImpression: Normal.\nRecommendation: None.", BOTH),
        ("HISTORY: Cough. FINDINGS: Clear. IMPRESSION: Normal.", BOTH),
        ("FINDINGS\nClear.\nIMPRESSION\nNormal.", BOTH),
        ("\n FINDINGS:Clear.\n IMPRESSION:Normal.", BOTH),
        ("\n FINDNGS: Clear.\n IMPRESION: Normal.", BOTH),
        ("\n CHEST, TWO VIEWS: Clear.\n CONCLUSION: Normal.", BOTH),
        ("\n PORTABLE AP CHEST: Old.\n FINDINGS: Clear.\n IMPRESSION: Normal.", BOTH),
        ("\n FINDINGS AND IMPRESSION: Normal.", (None, "Normal.")),
        ("\n FINDINGS/IMPRESSION: Normal.", (None, "Normal.")),
        ("\n FINDINGS: \n \n IMPRESSION: Normal.", (None, "Normal.")),
        ("\n REASON FOR CHEST RADIOGRAPH: Cough.\n CHEST HISTORY: None.", (None, None)),
        ("FINDINGS:\nLUNGS: Clear.\nCHEST WALL: Intact.", ("LUNGS: Clear. CHEST WALL: Intact.", None)),
        ("FINDINGS: Seen at\n 10:30 today.", ("Seen at 10:30 today.", None)),
    ],
)
def test_headings(report, expected):
    found = parse(report)
    assert (found.get("findings"), found.get("impression")) == expected


def test_choice_of_sections():
    assert extract(USUAL, "findings") == "Heart size is normal."
    assert extract(USUAL, "impression") == "No acute process."
    assert extract("FINDINGS: Clear\nIMPRESSION: Normal.", "both") == "Clear. Normal."


def test_last_paragraph_stands_in_only_for_both():
    report = "  FINAL REPORT\n HISTORY: Cough.\n \n COMPARISON: ___.\n \n Lungs are\n clear.\n"
    assert [extract(report, sections) for sections in ("findings", "impression", "both")] == [
        "",
        "",
        "Lungs are clear.",
    ]


prose = st.text("abc 12.,\n", min_size=1).filter(str.strip)


@given(prose, prose, prose, st.permutations(range(3)))
def test_sections_come_back_in_any_order(findings, impression, history, order):
    parts = [f"\n FINDINGS:  {findings}", f"\n IMPRESSION:  {impression}", f"\n HISTORY:  {history}"]
    found = parse("".join(parts[index] for index in order))
    assert found == {"findings": " ".join(findings.split()), "impression": " ".join(impression.split())}


@given(st.lists(st.sampled_from(["FINDINGS", "Impression", "CHEST", "LUNGS", ":", "\n", " "]) | st.text(max_size=4)))
def test_fuzz_never_invents_text(pieces):
    report = "".join(pieces)
    for text in parse(report).values():
        assert text and text in " ".join(report.split())
