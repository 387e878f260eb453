import csv
import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from rrg.core.errors import UserError
from rrg.core.vocabulary import END, UNKNOWN, Vocabulary
from rrg.data.studies import Study
from rrg.reading.facts import facts
from rrg.reading.language import language_warning, require_english
from rrg.reading.layout import plain_sentences
from rrg.reading.text import CLEANING, readable, sentences, tokenize
from rrg.training.start import _language

PIECES = ["No", "effusion", "T11", "4.5", "cm", "1.", "2)", "s/p", "___", "Dr.", "é", *" \n.,;:?/-%<'()"]
reports = st.lists(st.sampled_from(PIECES) | st.just(" "), max_size=30).map("".join) | st.text(max_size=60)


@pytest.mark.parametrize(
    ("cleaning", "text", "expected"),
    [
        ("r2gen-iu", "Aorta is tortuous. Bones intact.", "aorta is tortuous . bones intact ."),
        ("r2gen-iu", "1. Low volumes. 2. No edema. 3. Old XXXX.", "low volumes . no edema . old xxxx ."),
        ("r2gen-iu", "A 2.3 cm mass, left-sided; PA/lateral (3).", "a 23 cm mass left-sided palateral 3 ."),
        ("r2gen-iu", "Fracture of L1. Heart normal.", "fracture of lheart normal ."),
        ("r2gen-iu", "No mass.\nNo fluid... It's >20%.", "no mass no fluid . its 20 ."),
        ("r2gen-iu", "5. Edema. 6. Mass.", "5 . edema . 6 . mass ."),
        ("r2gen-iu", "", "."),
        ("r2gen-mimic", "Heart is normal.  No\n focal opacity.", "heart is normal . no focal opacity ."),
        ("r2gen-mimic", "Since ___, the tip is 3.2 cm lower.", "since the tip is 32 cm lower ."),
        ("r2gen-mimic", "FINDINGS:\n 1.  Small effusion.\n 2.  No mass.", "findings small effusion . no mass ."),
        (
            "r2gen-mimic",
            "Drains total 3. Told Dr. ___ at 9:15 p.m. sharp",
            "drains total . told dr . at 915 pm . sharp .",
        ),
        ("r2gen-mimic", "Stable. ___. Clear.", "stable . . clear ."),
        ("r2gen-mimic", "S/p MVR & CABG; edema?  See #4.Clear", "sp mvr cabg edema see #4clear ."),
    ],
)
def test_r2gen_cleaning_keeps_the_fields_faults(cleaning, text, expected):
    assert tokenize(text, cleaning) == expected.split()


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("The tube is 4.5 cm above the carina.", "the tube is 4.5 cm above the carina ."),
        ("Wedging of T11. No pneumothorax.", "wedging of t11 . no pneumothorax ."),
        ("Fractures of ribs 4 and 5. No effusion.", "fractures of ribs 4 and 5 . no effusion ."),
        ("S/p CABG; left-sided loss of <50%", "s/p cabg , left-sided loss of < 50% ."),
        ("1. Edema.\n2) No mass...", "edema . no mass ."),
        ("1.5 cm nodule at L1-L2.", "1.5 cm nodule at l1-l2 ."),
        ("Told Dr. _____ at 10:30 a.m. today", "told dr ___ at 10:30 am today ."),
        ("Nodule of 1.2 x .8 cm.", "nodule of 1.2 x 0.8 cm ."),
        ("Number of drains: 2. No effusion.", "number of drains 2 . no effusion ."),
        ("IMPRESSION: 1. Edema. 2. No mass.", "impression . edema . no mass ."),
        (" ... ", ""),
    ],
)
def test_the_first_clinical_cleaning_stays_as_released(text, expected):
    assert tokenize(text, "clinical") == expected.split()


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("The tube is 4.5 cm above T11. No edema", "the tube is 4.5 cm above t11 . no edema ."),
        ("Fractures of ribs 4 and 5. No effusion.", "fractures of ribs 4 and 5 . no effusion ."),
        ("Number of drains: 2. No effusion.", "number of drains : 2 . no effusion ."),
        ("S/p CABG; left-sided loss of <50%", "s/p cabg ; left-sided loss of < 50% ."),
        ("1.5 cm nodule at L1-L2, 1.2 x .8 cm.", "1.5 cm nodule at l1-l2 , 1.2 x 0.8 cm ."),
        ("Told Dr. _____ at 10:30 a.m. today", "told dr ___ at 10:30 am today ."),
        ("IMPRESSION: 1. Edema 2. No mass...", "edema . no mass ."),
        ("HISTORY: Cough.\nFINDINGS:\n- No edema\n- Heart: normal", "no edema . heart : normal ."),
        ("No pleural\n e\N{LATIN SMALL LIGATURE FF}usion or œdema", "no pleural effusion or oedema ."),
        ("Mass of 1½ cm", "mass of 1 1/2 cm ."),
        (" ... ", ""),
    ],
)
def test_the_default_cleaning_keeps_boundaries_measurements_and_levels(text, expected):
    assert tokenize(text) == expected.split()


def test_an_unknown_cleaning_is_refused():
    with pytest.raises(UserError, match="clinical-9"):
        tokenize("No edema.", "clinical-9")


@given(reports, st.sampled_from([CLEANING, "clinical", "r2gen-iu", "r2gen-mimic"]))
def test_tokens_survive_being_joined_and_end_in_a_full_stop(text, cleaning):
    tokens = tokenize(text, cleaning)
    assert " ".join(tokens).split() == tokens
    assert tokens[-1:] in (["."], [])


PROSE = ["No", "edema", "left", "small", "Dr", "vs", "a", "o", "History", "FINDINGS", "4", "x-ve", ",", ".", "Effusion"]


@given(st.lists(st.sampled_from(PROSE), min_size=1, max_size=9), st.booleans())
def test_plain_prose_is_read_as_any_other_text_would_be(words, is_spaced):
    text = " ".join([*words, "."]).replace(" .", " ." if is_spaced else ".")
    assert not plain_sentences(f"{text} ")
    assert tokenize(text) == tokenize(f"{text} ")
    assert facts(text) == facts(f"{text} ")


@given(reports)
def test_clinical_cleaning_is_idempotent(text):
    tokens = tokenize(text)
    assert tokenize(" ".join(tokens)) == tokens


@given(st.lists(st.sampled_from(["no", "edema", "rare", "."]), max_size=12), st.integers(2, 12))
def test_encoding_cuts_and_maps_unknown_words(tokens, max_length):
    vocabulary = Vocabulary([".", UNKNOWN, "edema", "no"])
    ids = vocabulary.encode(tokens, max_length)
    assert vocabulary.decode(ids) == [UNKNOWN if token == "rare" else token for token in tokens][: max_length - 1]
    assert (ids[-1] == END) == (len(tokens) < max_length - 1)


def test_placeholders_are_unknown_and_deidentified_words():
    vocabulary = Vocabulary([UNKNOWN, "xxxx", "___", "x-xxxx", "lung"])
    assert set(vocabulary.decode(vocabulary.placeholders())) == {UNKNOWN, "xxxx", "___", "x-xxxx"}


def test_sentences_include_an_unfinished_one():
    assert sentences(["no", "edema", ".", ".", "heart", "is"]) == [("no", "edema"), ("heart", "is")]


@pytest.mark.parametrize(
    "text",
    [
        "PICC ends 4.5 cm from the SVC, at T4. No edema.",
        "Pneumothorax: none; nodules ≤5 mm.",
        "A 3\N{MULTIPLICATION SIGN}4 cm mass, 2\N{EN DASH}3 cm from the hilum.",
        "A 3 \N{MULTIPLICATION SIGN} 4 cm mass, tilted by 30°.",
    ],
)
def test_readable_restores_capitals_and_punctuation(text):
    assert readable(tokenize(text)) == text


@pytest.mark.parametrize(
    "report",
    [
        "Kein Pneumothorax.",
        "Herz normal groß.",
        "Unauffälliger Thorax.",
        "Kardiomegalie.",
        "Sin alteraciones.",
        "Derrame pleural bilateral.",
        "Cardiomegalia.",
        "Pas de pneumothorax.",
        "Épanchement pleural gauche.",
        "Non versamento pleurico.",
        "Sem alterações.",
        "Zwerchfell glatt begrenzt.",
        "Pneumothorax links.",
        "Absence de pneumothorax.",
        "Estudio normal.",
        "Het hart is vergroot.",
        "Nao ha pneumotorax.",
        "Addensamento basale.",
        "सामान्य छाती",
        "Geen afwijkingen.",
        "Cor dan pulmo normal.",
        "Akciğerler doğal.",
        "心影增大。",
        "肺野に異常なし",
        "Без патологии.",
        "لا يوجد",
    ],
)
def test_other_languages_are_refused_or_warned_of(report):
    with pytest.raises(UserError, match=r"^100% of the reports are not in English.*; translate them$") as refusal:
        require_english([report, ""], "translate them")
    assert report not in str(refusal.value)
    assert "English" in language_warning([report, report])
    assert "English" in language_warning([report, "The lungs are clear.", "No edema."])
    assert language_warning([report] + ["The lungs are clear."] * 99) is None


@pytest.mark.parametrize(
    "report",
    [
        "",
        "NAD",
        "WNL.",
        "Normal.",
        "No suspicion.",
        "Situs inversus.",
        "Œdema.",
        "3 µm",
        "Sjögren syndrome.",
        "DES in LAD",
        "D/w Dr. Müller.",
        "Normal. Signed Dan Lee",
        "De novo nodule.",
        "Cor pulmonale.",
    ],
)
def test_terse_english_draws_none(report):
    assert language_warning([report, report]) is None
    require_english([report], "translate them")


def test_real_english_is_not_refused_even_one_report_at_a_time(shared_data):
    with (shared_data / "notes" / "manifest.csv").open() as file:
        studies = [*csv.DictReader(file), *json.loads((shared_data / "iu" / "annotation.json").read_text())["train"]]
    assert [study["report"] for study in studies if "English" in (language_warning([study["report"]]) or "")] == []


@pytest.mark.parametrize(
    ("report", "name"),
    [
        ("<p>No pneumothorax</p><p>Cardiomegaly</p>", "HTML"),
        ("<U><B>FINDINGS</B></U><br>The lungs are clear.", "HTML"),
        ("No&nbsp;effusion.", "HTML"),
        ("No pneumothorax\\X0A\\Cardiomegaly", "HL7"),
        ("No pneumothorax~Cardiomegaly", "HL7"),
        ("No pneumothorax\\.sp\\Cardiomegaly", "HL7"),
        ("{\\rtf1\\ansi No pneumothorax\\par Cardiomegaly}", "RTF"),
    ],
)
def test_markup_is_named(report, name):
    assert f"1 of 100 reports hold {name}" in language_warning([report] + ["The lungs are clear."] * 99)


def test_signs_in_plain_text_are_no_markup():
    reports = ["The <unk> is <5 mm and >3 mm.", "PA&lateral; tip ~2 cm up", "No edema<br>Clear", "Clear\\.br\\No edema"]
    assert language_warning(reports) is None


def test_the_iu_vocabulary_and_published_references_are_rebuilt(shared_data):
    splits = json.loads((shared_data / "iu" / "annotation.json").read_text())
    train = [Study(study["id"], (), study["report"]) for study in splits["train"]]
    settings = {"dataset": "iu", "text": "r2gen", "min_count": 3, "findings": False, "indication": False}
    language = _language(settings, train, known=())
    test = [tokenize(study["report"], language["cleaning"]) for study in splits["test"]]
    vocabulary = Vocabulary(language["vocabulary"])
    assert len(vocabulary.tokens) == 760
    assert vocabulary.encode([".", UNKNOWN], 60) == [1, 18, END]

    published = (shared_data / "scores" / "hi_ia_references.csv").read_text().splitlines()
    assert len(published) == 590
    assert [" ".join(vocabulary.decode(vocabulary.encode(tokens, 60))) for tokens in test] == published
