"""The expected facts are model-labelled."""

import csv
import re

import pytest
from hypothesis import given
from hypothesis import strategies as st

from rrg.core.observations import NEGATIVE, OBSERVATIONS, POSITIVE, UNCERTAIN
from rrg.reading.facts import compares_with_prior, facts
from rrg.reading.text import tokenize

SIGNS = {POSITIVE: "", NEGATIVE: "no ", UNCERTAIN: "maybe "}
CASES = {
    # Several places
    "Small left and large right effusions.": "effusion left small; effusion right large",
    "Small left and right pleural effusions.": "effusion both small",
    "Cardiomegaly and small left and large right effusions.": "cardiomegaly; effusion left small; effusion right large",
    "Bilateral effusions, left greater than right.": "effusion both",
    "Left greater than right effusions.": "effusion both",
    "Bilateral effusions, larger on the left, with atelectasis.": "effusion both; atelectasis",
    "Effusions, right greater than left, and left rib fractures.": "effusion both; fracture left",
    "Bibasilar atx.": "atelectasis both lower",
    "Opacities in the right upper and lower lobes.": "opacity right upper; opacity right lower",
    "Patchy right lower lobe and left lower lobe infiltrates.": "opacity both lower",
    "Opacity in the right apex and the left base and a small effusion.": (
        "opacity right upper; opacity left lower; effusion small"
    ),
    # Several findings
    "Right upper lobe opacity and left basilar atelectasis.": "opacity right upper; atelectasis left lower",
    "Pneumothorax on the left and effusion on the right.": "pneumothorax left; effusion right",
    "Left effusion right pneumothorax": "effusion left; pneumothorax right",
    "Small left effusion, no right pneumothorax.": "effusion left small; no pneumothorax right",
    "Left effusion and no pneumothorax.": "effusion left; no pneumothorax",
    "Left effusion and edema.": "effusion left; edema",
    "There is a left pneumothorax and a pleural effusion.": "pneumothorax left; effusion",
    "Left base opacity, likely atelectasis.": "opacity left lower; atelectasis left lower",
    "Atelectasis or scarring at the left base.": "maybe atelectasis left lower; opacity left lower",
    "Large left hydropneumothorax.": "pneumothorax left large; effusion left large",
    "RLL pneumonia and effusion.": "pneumonia right lower; effusion right",
    "Blunting of the right angle suggests a small effusion.": "effusion right small",
    "Left rib deformity compatible with an old fracture.": "fracture left",
    # Places away from their finding, and those of something else
    "In the right lung base, there is an opacity.": "opacity right lower",
    "A nodule, which projects over the lingula.": "lesion left middle",
    "Old left 5th and 6th rib fractures.": "fracture left",
    "Effusion: small, on the left.": "effusion left small",
    "Left effusion and right shoulder arthroplasty.": "effusion left",
    "Hyperlucency of the right lung and a small effusion.": "effusion small",
    "Large hiatal hernia with left basilar atelectasis.": "atelectasis left lower",
    "Left-sided pacemaker with lead in the right ventricle.": "devices left",
    "Right PICC with its tip in the left subclavian vein.": "devices right; devices",
    "The NG tube ends in the left upper quadrant.": "devices",
    "Large bore right apical chest tube.": "devices right",
    # Sizes
    "Tiny right apical pneumothorax.": "pneumothorax right upper small",
    "Small to moderate left effusion.": "effusion left moderate",
    "The left effusion is slightly larger.": "effusion left",
    "The heart is markedly enlarged.": "cardiomegaly large",
    "Heart and mediastinum are mildly enlarged.": "cardiomegaly small; cardiomediastinum small",
    "The heart is large.": "cardiomegaly",
    "Mild cardiomegaly and severe edema.": "cardiomegaly small; edema large",
    "A 6 cm mass in the right upper lobe.": "lesion right upper large",
    "Left nodule measuring 0.6 cm.": "lesion left small",
    "A 2.5 x 3.5cm mass.": "lesion large",
    "A 15-mm nodule 4 cm above the left hilum.": "lesion left moderate",
    # Fields under a finding
    "Effusion:\n- Side: right\n- Size: small": "effusion right small",
    "Pneumothorax:\nLeft: none\nRight: small": "pneumothorax right small; no pneumothorax left",
    "Effusion:\n  R: moderate\n  L: absent\nPneumothorax:\n  R: no\n  L: no": (
        "effusion right moderate; no effusion left; no pneumothorax right; no pneumothorax left"
    ),
    "Effusion:\n- Right: small\n- Left: large, loculated": "effusion right small; effusion left large",
    "Effusion\nRight - none\nLeft - large": "effusion left large; no effusion right",
    "Effusion: right: none, left: large, edema: none": "effusion left large; no effusion right; no edema",
    "Effusion: Right: none Left: large": "effusion left large; no effusion right",
    "Effusion: right none; left large": "effusion left large; no effusion right",
    "Effusion: none on the right, small on the left": "effusion left small; no effusion right",
    "Effusion: small on the left, none on the right": "effusion left small; no effusion right",
    "Pneumothorax: yes\nLaterality: left\nTension: no\nLocation: apex\nSize: N/A": "pneumothorax left upper",
    "Pneumothorax: none\nSide: N/A\nSize: N/A": "no pneumothorax",
    "Pneumothorax:\n- Present: no\n- Side: N/A": "no pneumothorax",
    "Pneumothorax:\n- Status: possible\n- Side: right": "maybe pneumothorax right",
    "Effusion:\nSize: none": "no effusion",
    "Effusion:\n- left\n- large": "effusion left large",
    "Nodule:\n* Location: RUL\n* Size: 0.8 cm\n* Previous size: 4 cm": "lesion right upper small",
    "Finding: consolidation\nSide: both\nZone: lower": "consolidation both lower",
    "Consolidation:\nRUL: present\nLLL: absent": "consolidation right upper; no consolidation left lower",
    "Effusion or pneumothorax:\nRight: none\nLeft: none": (
        "no effusion right; no effusion left; no pneumothorax right; no pneumothorax left"
    ),
    "Effusion: left\nHiatal hernia: yes\nSize: large": "effusion left",
    "Effusion: left\nHeart:\n- Size: enlarged": "effusion left; cardiomegaly",
    "Cardiomegaly.\nRight: clear\nLeft: clear": "cardiomegaly",
    "Right: no effusion\nLeft: small effusion": "no effusion right; effusion left small",
    # Shadows
    "Ill-defined shadowing at the left base.": "opacity left lower",
    "There is a shadow in the right upper zone.": "opacity right upper",
    "Bilateral perihilar shadows.": "opacity both middle",
    "A soft tissue shadow in the left upper lobe.": "opacity left upper",
    "A nodular shadow on the right.": "lesion right",
    "No abnormal shadowing.": "no opacity",
    "The heart shadow is enlarged.": "cardiomegaly",
    "The cardiac and mediastinal shadows are normal.": "no cardiomegaly; no cardiomediastinum",
    "Nipple shadows project over both lower zones.": "",
    "A round shadow at the left base is the nipple.": "",
    "The shadow of the left breast is absent. Both hilar shadows are prominent.": "",
    # The cardiothoracic ratio
    "Increased cardiothoracic ratio (61%).": "cardiomegaly",
    "The cardio-thoracic ratio is mildly raised at 0.54.": "cardiomegaly small",
    "The CTR is above normal.": "cardiomegaly",
    "Elevated cardiothoracic index with a left effusion.": "cardiomegaly; effusion left",
    "Heart size is increased at 17 cm.": "cardiomegaly",
    "CTR: 0.62 (normal < 0.5)": "cardiomegaly",
    "CTR 18/30.": "cardiomegaly",
    "The cardiothoracic ratio is > 50%.": "cardiomegaly",
    "The cardiothoracic ratio measures 44%.": "no cardiomegaly",
    "The cardiothoracic ratio is normal (0.46).": "no cardiomegaly",
    "CTR 0.52, within normal limits for an AP film.": "no cardiomegaly",
    "The cardiothoracic ratio is not increased at 0.45.": "no cardiomegaly",
    "No increase in the cardiothoracic ratio.": "",
    "CTR 0.45, increased interstitial markings.": "no cardiomegaly; opacity",
    # What has gone
    "The right pneumothorax has disappeared.": "no pneumothorax right",
    "The opacity is gone, and there is a left effusion.": "no opacity; effusion left",
    "The effusion has entirely vanished since Monday.": "no effusion",
    "The left effusion disappeared after drainage.": "no effusion left",
    "Interval disappearance of the nodule.": "no lesion",
    "The edema has completely regressed.": "no edema",
    "The effusion can no longer be seen.": "no effusion",
    "The mediastinal widening has disappeared.": "no cardiomediastinum",
    "The effusion has not yet disappeared.": "effusion",
    "The effusion has all but disappeared.": "effusion",
    "The effusion has almost entirely gone.": "effusion",
    "The effusion has not completely regressed.": "effusion",
    "The effusion has gone down.": "effusion",
    "Follow until the opacity has disappeared.": "opacity",
    "Disappearance of the lung markings indicates a pneumothorax.": "pneumothorax",
    "Pulmonary vascular engorgement appears within limits of normal.": "no edema",
    "The interstitial markings are normal.": "no opacity",
    "Vascular congestion, normal heart size.": "maybe edema; no cardiomegaly",
    # Former sizes, and degrees of change
    "The large left effusion has slightly enlarged.": "effusion left large",
    "The small pneumothorax has increased markedly.": "pneumothorax small",
    "Slight interval enlargement of the large effusion.": "effusion large",
    "Minimally decreased moderate effusion.": "effusion moderate",
    "Slightly increased large effusion.": "effusion large",
    "Mildly increased interstitial markings.": "opacity small",
    "The heart is slightly enlarged.": "cardiomegaly small",
    "Small left pneumothorax, previously large.": "pneumothorax left small",
    "Small effusion (was moderate to large) and atelectasis.": "effusion small; atelectasis",
    "Moderate effusion, which was small on the prior study.": "effusion moderate",
    "The large effusion is now small.": "effusion small",
    "Effusion, formerly large, now small, and edema.": "effusion small; edema",
    "The effusion has increased from small to large.": "effusion large",
    "The effusion has gone from large to small.": "effusion small",
    "The previously seen small effusion is unchanged.": "effusion small",
    "There was a small effusion.": "effusion small",
    "Large opacity from a small effusion.": "opacity large; effusion small",
    "A 7 mm right apical nodule, previously 1.4 cm.": "lesion right upper small",
    "A 7 mm nodule (14 mm previously).": "lesion small",
    "The nodule has shrunk to 7 mm from 14 mm.": "lesion small",
    "The nodule has decreased from 3.5 x 2 cm to 7 mm.": "lesion small",
    "The nodule measures 7 mm, compared with 14 mm in 2019.": "lesion small",
    "The 4 cm mass now measures .9 cm.": "lesion small",
    "A nodule, previously 14 mm.": "lesion",
    "Mild cardiomegaly, previously severe.": "cardiomegaly small",
    "The previously enlarged heart is now normal in size.": "no cardiomegaly",
}


def described(text):
    return "; ".join(
        SIGNS[status] + " ".join(filter(None, [OBSERVATIONS[observation].split()[-1].lower(), *details]))
        for observation, status, *details in facts(text)
    )


@pytest.mark.parametrize(("text", "expected"), CASES.items())
def test_raw_and_cleaned_text_give_the_expected_facts(text, expected):
    assert described(text) == described(" ".join(tokenize(text))) == expected


@given(st.lists(st.sampled_from(re.findall(r"\w+|\S", " ".join(CASES))), max_size=25).map(" ".join))
def test_no_side_is_invented(text):
    if not re.search(r"(?i)left|lingula|\bl(ll)?\b", text):
        assert "left" not in {fact.side for fact in facts(text)}


def test_every_place_and_size_of_the_boxed_reports_is_read(shared_data):
    with (shared_data / "boxed" / "manifest.csv").open() as file:
        sentences = {part for row in csv.DictReader(file) for part in row["report"].lower().split(". ")}
    for sentence in sentences:
        said = re.findall(r"\b(?:left|right|both|upper|middle|lower|small|moderate|large)\b", sentence)
        assert sorted(detail for fact in facts(sentence) for detail in fact[2:] if detail) == sorted(said), sentence


@pytest.mark.parametrize(
    "text",
    [
        "Stable cardiomegaly.",
        "The tube is in stable position.",
        "No significant change in the effusion.",
        "Similar to prior.",
        "Larger compared to ___.",
        "The prior radiograph showed edema.",
        "More prominent than on the previous study.",
        "The nodule has increased.",
        "The effusion is slightly larger.",
        "The heart remains enlarged.",
        "The PICC has been removed.",
        "No new opacity.",
        "Compared to the study of 1/15/2021, there is edema.",
        "In comparison with the study of ___, there is edema.",
        "As compared with the portable chest radiograph, the lungs are clearer.",
        "Larger than on the CT dated 3 May 2020.",
        "Edema since January.",
        "Relative to the examination from two days ago there is more fluid.",
        "The effusion has disappeared.",
        "Small pneumothorax, previously large.",
    ],
)
def test_a_comparison_with_a_prior_study_is_found(text):
    assert compares_with_prior(text) and compares_with_prior(" ".join(tokenize(text)))


@pytest.mark.parametrize(
    "text",
    [
        "Sequelae of prior granulomatous disease.",
        "Clips from previous surgery.",
        "Degenerative change of the spine.",
        "No acute degenerative change.",
        "No prior study is available for comparison.",
        "Comparison with prior radiographs would be helpful.",
        "Stable fixation of the clavicle.",
        "Increased interstitial markings.",
        "The right base is denser compared to the left.",
        "Recommend comparison with CT.",
        "Better seen compared with the lateral radiograph.",
        "A study of the chest in two views.",
        "The left hilum is larger than the right.",
        "Short interval follow-up to ensure resolution of the opacity.",
    ],
)
def test_other_uses_of_such_words_are_no_comparison(text):
    assert not compares_with_prior(text)
