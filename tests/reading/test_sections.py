import pytest
from hypothesis import example, given
from hypothesis import strategies as st

from rrg.reading.sections import parse, parse_mimic, select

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
        ("Indication\nCough.\n\nFindings\nClear.\n\nImpression\nNormal.", BOTH),
        ("indication\nfall, rib fracture\nfindings\nClear.\nimpression\nNormal.", BOTH),
        ("Clinical details\nKnown effusion\nReport\nClear.\nOpinion\nNormal.", BOTH),
        ("REPORT\nHistory\nCough\nresults\nClear.\n\nconclusion\n\nNormal.", BOTH),
        ("Findings Clear. Impression Normal.", BOTH),
        ("findings\nunchanged from the prior\nexam\nedema", ("unchanged from the prior exam edema", None)),
        ("## Findings\nClear.\n**Impression:** Normal.", BOTH),
        ("FINDINGS - Clear.\rIMPRESSION - Normal.", BOTH),
        ("FINDINGS Clear. IMPRESSION Normal.", BOTH),
        ("1. Findings : Clear.\n2. Conclusions: Normal.\nElectronically signed by: Dr. A", BOTH),
        ("Report: Clear.\nOpinion: Normal.", BOTH),
        ("WET READ: 9 PM\n Findings: maybe edema\n ____\n FINAL REPORT\n IMPRESSION: Normal.", (None, "Normal.")),
        ("WET READ: 9 PM\nFindings: maybe edema\nFINDINGS: Clear.\nIMPRESSION: Normal.", BOTH),
        ("FINDINGS: Clear.\nIMPRESSION: Normal.\nFinal report", ("Clear.", "Normal. Final report")),
        ("FINDINGS: Edema.\nRIBS: Intact.\nLATERAL VIEW: Same.", ("Edema. RIBS: Intact. LATERAL VIEW: Same.", None)),
        ("FINDINGS: Edema.\nOTHER FINDINGS: None.", ("Edema. OTHER FINDINGS: None.", None)),
        ("IMPRESSION: Edema.\nCRITICAL FINDINGS: None.", (None, "Edema. CRITICAL FINDINGS: None.")),
        (
            "COMPARISON: None.\nLUNGS: Clear.\nNODES: None.\nIMPRESSION: Normal.",
            ("LUNGS: Clear. NODES: None.", "Normal."),
        ),
        ("FINDINGS:\nCOMPARISON: None.\nHEART: Large.", ("HEART: Large.", None)),
        ("FINDINGS: Edema.\nIMPRESSION: A.\nFINDINGS: Ileus.\nIMPRESSION: B.", ("Edema. Ileus.", "A. B.")),
        ("FINDINGS:\nNo pleural\neffusion\nCardiomegaly", ("No pleural effusion\nCardiomegaly", None)),
        ("FINDINGS: No acute\nfindings\nIMPRESSION: Normal.", ("No acute findings", "Normal.")),
        ("FINDINGS: Edema.\nHistory of surgery\nis evident.", ("Edema. History of surgery is evident.", None)),
        ("FINDINGS: Seen at\n 10:30 today.", ("Seen at 10:30 today.", None)),
    ],
)
def test_headings(report, expected):
    found = parse(report)
    assert (found.get("findings"), found.get("impression")) == expected


def test_choice_of_sections():
    assert select(parse(USUAL), "findings").report == "Heart size is normal."
    assert select(parse(USUAL), "impression").report == "No acute process."
    assert select(parse("FINDINGS: Clear\nIMPRESSION: Normal."), "both") == ("Clear. Normal.", "Normal.", "")


def test_mimic_is_read_by_the_rules_of_its_own_parser():
    report = (
        " WET READ: ___\n Findings: maybe edema\n    FINAL REPORT\n CHEST, PA AND LATERAL:\n \n HISTORY:  Cough.\n \n"
        " FINDINGS:  Old.\n \n FINDNGS:  Lungs are\n clear.  Impression: none.\n \n ABDOMEN:  Gas.\n \n"
        " CONCLUSION:  Normal.\n \n RECOMMENDATION(S):  None.\n"
    )
    found = parse_mimic(report)
    assert (found["findings"], found["impression"]) == ("Lungs are clear. Impression: none.", "Normal.")
    assert found["indication"] == "Cough."
    assert parse_mimic(USUAL) == parse(USUAL) | {"preamble": "FINAL REPORT"}


def test_the_indication_is_kept_apart():
    report = "Clinical history: Smoker.\nReason for exam: Cough.\nComparison: None.\nFindings: Clear."
    assert parse(report) == {"indication": "Smoker. Cough.", "findings": "Clear."}


def test_findings_without_a_heading_stay_whole():
    found = parse("Large effusion.\nOTHER FINDINGS: None.\nRIBS: Intact.\nIMPRESSION: Effusion.")
    assert found == {"preamble": "Large effusion. OTHER FINDINGS: None. RIBS: Intact.", "impression": "Effusion."}


prose = st.text("abc 12.,\n", min_size=1).filter(str.strip)
SUBHEADINGS = """lungs,chest,chest wall,lymph nodes,ribs,ap view,additional findings,bone findings,pneumothorax,other
,lines/tubes,comment,note,technical quality,prior surgery,study quality,upper abdomen,description,views"""
subheadings = st.sampled_from(SUBHEADINGS.replace("\n", "").split(",")) | st.text("bgkqz", min_size=2, max_size=9)


@given(
    st.lists(st.tuples(subheadings, prose), max_size=5),
    st.sampled_from([str.upper, str.title, str.capitalize]),
    st.sampled_from(["\n", "\n\n", "\n ", ". "]),
)
def test_no_subheading_loses_text(fields, case, gap):
    text = gap.join(["Edema", *(f"{case(title)}: {body}" for title, body in fields)])
    found = parse(f"HISTORY: Cough.\nFINDINGS: {text}\nIMPRESSION: {text}")
    assert found["findings"].split() == found["impression"].split() == text.split()


@given(prose, prose, prose, st.permutations(range(3)))
def test_sections_come_back_in_any_order(findings, impression, history, order):
    parts = [f"\n FINDINGS:  {findings}", f"\n IMPRESSION:  {impression}", f"\n HISTORY:  {history}"]
    found = parse("".join(parts[index] for index in order))
    expected = {"findings": findings.split(), "impression": impression.split(), "indication": history.split()}
    assert {name: text.split() for name, text in found.items()} == expected


@given(st.lists(st.sampled_from(["FINDINGS", "Impression", "CHEST", "LUNGS", ":", "\n", " "]) | st.text(max_size=4)))
@example(["[]"])
def test_fuzz_never_invents_text(pieces):
    report = "".join(pieces)
    for text in parse(report).values():
        assert text and all(word in report for word in text.split())


@pytest.mark.parametrize(
    "report",
    [
        "FINDINGS\n--------\nLeft effusion.\n\nIMPRESSION\n----------\nEffusion.",
        "FINDINGS:-\nLeft effusion.\nIMPRESSION:-\nEffusion.",
        "[FINDINGS]\nLeft effusion.\n[IMPRESSION]\nEffusion.",
        "FINDINGS.\nLeft effusion.\nIMPRESSION.\nEffusion.",
        "FINDINGS; Left effusion.\nIMP: Effusion.\nDictated by A. B. on 1/1/20",
        "FINDINGS:\nComparison: None.\nLeft effusion.\nIMPRESSION: Effusion.",
        "FINDINGS:\nTechnique: PA and lateral\nLeft effusion.\nIMPRESSION Effusion.",
    ],
)
def test_house_styles_give_the_same_sections(report):
    assert parse(report) == {"findings": "Left effusion.", "impression": "Effusion."}


def test_surgical_history_is_a_subheading():
    assert parse("FINDINGS:\nSURGICAL HISTORY: CABG.\nNODES: Large.") == {
        "findings": "SURGICAL HISTORY: CABG. NODES: Large."
    }
