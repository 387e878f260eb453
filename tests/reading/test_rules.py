import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from rrg.core.observations import BLANK, NEGATIVE, NO_FINDING, OBSERVATIONS, POSITIVE, SUPPORT_DEVICES, UNCERTAIN
from rrg.reading.facts import LONGEST, sentences_of
from rrg.reading.rules import RuleLabeler, contradictions, denials, mentions
from rrg.reading.text import CLEANING, tokenize

NAMES = "mediastinum heart opacity lesion edema consolidation pneumonia atelectasis pneumothorax effusion"
NAMES = [*NAMES.split(), "pleura", "fracture", "device"]
SIGNS = {POSITIVE: "+", NEGATIVE: "-", UNCERTAIN: "?"}

CASES = {
    # Negation and its scope
    "No focal consolidation, pleural effusion, or pneumothorax.": "-consolidation -effusion -pneumothorax",
    "No pneumothorax, but there is a left effusion.": "-pneumothorax +effusion",
    "No pneumothorax; small left effusion.": "-pneumothorax +effusion",
    "Mild edema without effusion. Old rib fractures.": "+edema -effusion +fracture",
    "The lungs are well inflated and without consolidation.": "-consolidation",
    "Lungs are clear of airspace disease.": "-opacity",
    "No opacity to suggest pneumonia.": "-opacity -pneumonia",
    "No consolidation concerning for pneumonia.": "-consolidation -pneumonia",
    "No opacity consistent with pneumonia.": "-opacity -pneumonia",
    "Edema, effusion or pneumothorax is not seen.": "-edema -effusion -pneumothorax",
    "Cardiomegaly persists, pneumothorax is not seen.": "+heart -pneumothorax",
    "The film does not show a fracture.": "-fracture",
    "Atelectasis rather than pneumonia.": "+atelectasis -pneumonia",
    "There is no pneumothorax and the effusion is smaller.": "-pneumothorax +effusion",
    "There is cardiomegaly without evidence of congestive heart failure.": "+heart -edema",
    "No edema, pneumonia, or vascular congestion.": "-edema -pneumonia",
    "Pneumothorax: none.": "-pneumothorax",
    "The opacity is not due to pneumonia.": "+opacity -pneumonia",
    "No pneumothorax and left effusion is unchanged.": "-pneumothorax +effusion",
    # Change since a prior study
    "The right effusion has resolved.": "-effusion",
    "The right effusion has nearly resolved.": "+effusion",
    "The right effusion has not resolved.": "+effusion",
    "Pulmonary edema has almost completely resolved.": "+edema",
    "Interval resolution of the edema, with residual atelectasis.": "-edema +atelectasis",
    "Partial resolution of the consolidation.": "+consolidation",
    "Edema has resolved and bibasilar atelectasis persists.": "-edema +atelectasis",
    "No significant interval change in the left effusion.": "+effusion",
    "No change in the effusion and atelectasis.": "+effusion +atelectasis",
    "The pneumothorax is unchanged.": "+pneumothorax",
    "The pneumothorax is no longer visible.": "-pneumothorax",
    "A nodule not seen on the prior study.": "+lesion",
    "No pleural effusion or interval change in the heart size.": "-effusion",
    # What has not gone, or is only hoped to go
    "No interval resolution of the left pneumothorax.": "+pneumothorax",
    "Lack of clearing of the consolidation.": "+consolidation",
    "The tube has not been removed.": "+device",
    "The effusion has largely resolved.": "+effusion",
    "No pneumothorax, interval resolution of the effusion.": "-pneumothorax -effusion",
    "Follow-up is advised to ensure resolution of the pneumonia.": "+pneumonia",
    "Follow until the pneumonia has resolved.": "+pneumonia",
    "Repeat after resolution of the pneumonia.": "+pneumonia",
    "Removal of the catheter is recommended.": "+device",
    "CT confirms resolution of the pneumonia.": "-pneumonia",
    # Risks and histories
    "The patient is at risk of pneumothorax.": "",
    "Chest tube placed to prevent a pneumothorax.": "+device",
    "Pneumothorax risk is high.": "",
    "High risk of infection given the effusion.": "+effusion",
    "No history of pneumonia, effusion or fracture.": "-pneumonia -effusion -fracture",
    "No effusion. History of CHF.": "-effusion ?edema",
    # Uncertainty
    "This film does not allow exclusion of a small pneumothorax.": "?pneumothorax",
    "A small pneumothorax could not be excluded.": "?pneumothorax",
    "This view does not allow a pneumothorax to be excluded.": "?pneumothorax",
    "A small pneumothorax could be missed.": "?pneumothorax",
    "The supine position limits detection of a pneumothorax.": "?pneumothorax",
    "Pneumonia cannot be excluded.": "?pneumonia",
    "Left basilar atelectasis, superimposed infection is not entirely excluded.": "+atelectasis ?pneumonia",
    "Underlying consolidation would be difficult to exclude.": "?consolidation",
    "Cannot exclude a small effusion.": "?effusion",
    "A small effusion is difficult to exclude.": "?effusion",
    "It is difficult to exclude a small effusion.": "?effusion",
    "Opacity may represent atelectasis or pneumonia.": "+opacity ?atelectasis ?pneumonia",
    "Questionable opacity.": "?opacity",
    "Opacity likely reflects atelectasis.": "+opacity +atelectasis",
    "Opacity concerning for pneumonia.": "+opacity ?pneumonia",
    "Basilar atelectasis/scarring.": "?atelectasis +opacity",
    "Consolidation and/or effusion.": "?consolidation ?effusion",
    "Atelectasis versus crowding.": "?atelectasis",
    "No effusion, possible early pneumonia.": "-effusion ?pneumonia",
    "Evaluate for pneumothorax.": "?pneumothorax",
    "Mild pulmonary vascular congestion.": "?edema",
    "Mild vascular congestion without overt edema.": "?edema",
    # The heart and mediastinum
    "Heart size is normal.": "-heart",
    "Heart size is top-normal.": "-heart",
    "Normal heart size and mediastinal contours.": "-heart -mediastinum",
    "The heart and mediastinum are within normal limits.": "-heart -mediastinum",
    "The heart is enlarged, mediastinum is unremarkable.": "+heart -mediastinum",
    "Heart size is mildly enlarged, pulmonary vascularity normal.": "+heart",
    "Heart size stable, enlarged pulmonary arteries.": "",
    "There is moderate enlargement of the cardiac silhouette.": "+heart",
    "Enlarged cardiac and mediastinal silhouettes.": "+heart +mediastinum",
    "Gas behind the heart represents a large hernia.": "",
    "The heart is not enlarged.": "-heart",
    "No mediastinal widening.": "-mediastinum",
    "Anterior mediastinal mass.": "+mediastinum",
    "Widened superior mediastinum.": "+mediastinum",
    "No effusion, heart is enlarged.": "-effusion +heart",
    "Enlarged mediastinal lymph nodes.": "",
    "Cardiac and mediastinal silhouettes are stable.": "",
    "Mediastinal and hilar contours are stable and the heart is enlarged.": "+heart",
    "The mediastinal contours are stable, heart is enlarged.": "+heart",
    # Lines and tubes
    "ET tube terminates 4.5 cm above the carina.": "+device",
    "Right IJ central line ends in the SVC, no pneumothorax.": "+device -pneumothorax",
    "The nasogastric tube has been removed.": "-device",
    "Interval removal of the chest tube with a tiny pneumothorax.": "-device +pneumothorax",
    "No pneumothorax after chest tube placement.": "-pneumothorax +device",
    "The ET tube was removed. The PICC is unchanged.": "+device",
    "NG tube courses below the diaphragm, tip not seen.": "+device",
    "Monitoring and support devices are unchanged.": "+device",
    "Left-sided dual-lead pacemaker.": "+device",
    # Look-alikes
    "Pericardial effusion. Mass effect on the trachea. Kerley B lines.": "",
    "Fracture of the top sternotomy wire.": "",
    "A calcified nodule in the left upper lobe.": "",
    "The nodule in the left lung is calcified.": "",
    "Nodule (calcified) in the left lung.": "",
    "A non-calcified nodule.": "+lesion",
    "Calcified and noncalcified nodules.": "+lesion",
    "Left hydro-pneumothorax.": "+pneumothorax +effusion",
    "No haemopneumothorax on the left.": "-pneumothorax",
    "Possible hemothorax.": "?effusion",
    "A 1.5 cm nodular opacity.": "+lesion",
    "Biapical pleural thickening.": "+pleura",
}

WORDS = sorted({word for text in CASES for word in text.split()})
jumbles = st.lists(st.sampled_from(WORDS), max_size=25).map(" ".join)
texts = jumbles | st.text(max_size=80) | st.lists(jumbles | st.text(max_size=3), max_size=4).map("".join)
label = RuleLabeler()


def signs(text):
    statuses = label([text])[0, :NO_FINDING]
    return {SIGNS[status] + name for name, status in zip(NAMES, statuses, strict=True) if status != BLANK}


@pytest.mark.parametrize(("text", "expected"), CASES.items())
def test_raw_and_cleaned_text_get_the_expected_labels(text, expected):
    assert signs(text) == set(expected.split())
    for cleaning in (CLEANING, "clinical", "r2gen-mimic"):
        assert signs(" ".join(tokenize(text, cleaning))) == set(expected.split())


def test_no_finding_allows_devices_and_nothing_else():
    reports = ["", "No edema.", "PICC in place.", "Possible edema.", "Edema."]
    assert label(reports)[:, NO_FINDING].tolist() == [POSITIVE] * 3 + [BLANK] * 2


def test_no_reports_give_an_empty_table():
    assert label([]).shape == (0, 14)


def test_mentions_point_into_the_text():
    text = "İ. The HEART is mildly-enlarged.\n  No pleural  effusion; atelectasis/scar."
    assert [(OBSERVATIONS[found.observation], text[found.start : found.end]) for found in mentions(text)] == [
        ("Cardiomegaly", "HEART is mildly-enlarged"),
        ("Pleural Effusion", "pleural  effusion"),
        ("Atelectasis", "atelectasis"),
        ("Lung Opacity", "scar"),
    ]


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("no effusion . small left effusion .", 1),
        ("heart size is normal . mild cardiomegaly .", 1),
        ("the heart is enlarged . normal heart size .", 1),
        ("the lungs are clear . right basilar opacity .", 1),
        ("the lungs are clear . there is atelectasis .", 1),
        ("no focal consolidation . left lower lobe consolidation .", 1),
        ("the lungs are clear without effusion . basilar opacity .", 1),
        ("no large effusion . large effusion .", 1),
        ("bilateral effusions . no right effusion .", 1),
        ("no edema or pneumothorax . edema . edema . pneumothorax .", 2),
        ("no pneumothorax or large effusion . small pneumothorax .", 1),
        ("left effusion . no right effusion .", 0),
        ("effusion on the left , no effusion on the right .", 0),
        ("no large effusion . small effusion .", 0),
        ("no acute fracture . old rib fracture .", 0),
        ("right opacity . the left lung is clear .", 0),
        ("right opacity . the lungs are otherwise clear .", 0),
        ("right opacity . no other opacity .", 0),
        ("no focal airspace disease . diffuse interstitial opacities .", 0),
        ("a small nodule . no mass .", 0),
        ("no effusion . possible effusion .", 0),
        ("the chest tube was removed . the picc remains .", 0),
        ("there is a fracture . no acute bony abnormality .", 1),
        ("there is a fracture . visualized osseous structures appear intact .", 1),
        ("old rib fracture . no acute bony abnormality .", 0),
        ("there is a fracture . the bones are otherwise intact .", 0),
        ("there is a fracture . no acute cardiopulmonary abnormality .", 0),
        ("there is pleural thickening . the pleural spaces are clear .", 1),
        ("there is pneumonia . no focal airspace disease .", 1),
        ("there is consolidation . no focal alveolar consolidation .", 1),
        ("the heart is enlarged . the heart and pulmonary xxxx are normal .", 1),
        ("the heart is enlarged . normal size and configuration of the cardiac silhouette .", 1),
        ("there is a lung nodule . no xxxx nodule .", 0),
    ],
)
def test_contradictions(text, expected):
    assert contradictions(text) == expected


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("no large effusion . heart size is normal . mild edema .", "effusion heart"),
        ("the lungs are clear .", "opacity lesion edema consolidation pneumonia atelectasis"),
        ("no acute disease .", "opacity edema consolidation pneumonia pneumothorax effusion"),
        ("no acute bony abnormality .", "fracture"),
        ("the lungs are otherwise clear . possible effusion . the tube was removed .", ""),
    ],
)
def test_denials(text, expected):
    assert {NAMES[index] for index in denials(text)} == set(expected.split())


@given(texts)
def test_any_text_gives_labels_that_its_mentions_explain(text):
    labels, found = label([text])[0], mentions(text)
    assert labels.dtype == np.int8
    assert all(0 <= mention.start < mention.end <= len(text) for mention in found)
    for observation, status in enumerate(labels[:NO_FINDING]):
        assert status in ({mention.status for mention in found if mention.observation == observation} or {BLANK})
    assert contradictions(text) <= np.sum(labels[:SUPPORT_DEVICES] == POSITIVE)


@given(jumbles)
def test_case_spacing_and_tokenising_change_nothing(text):
    variants = [text, text.upper(), text.replace(" ", "  "), " ".join(tokenize(text))]
    assert len(np.unique(label(variants), axis=0)) == 1


@given(st.lists(st.sampled_from(list(CASES)), max_size=5))
def test_the_order_and_repetition_of_sentences_change_nothing(parts):
    forward, backward = " ".join(parts), " ".join(parts[::-1] * 2)
    assert signs(forward) == signs(backward)
    assert contradictions(forward) == contradictions(backward)


@pytest.mark.parametrize(
    "unit", ["heart ", "edema or ", "no ", "1.", "scar", "edema not seen ", "☐ a\n", "side ", "small edema "]
)
def test_a_long_report_that_repeats_itself_is_read_in_pieces(unit):
    text = unit * (6000 // len(unit)) + ". Rib fracture."
    assert "+fracture" in signs(text)
    assert max(len(sentence.text) for sentence in sentences_of(text)) <= LONGEST
