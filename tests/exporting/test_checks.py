import html
import json
from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pytest
from markdown_it import MarkdownIt
from tiny import succeed, tiny_model

import evaluate
from rrg import UserError
from rrg.core.files import sha256, write_json
from rrg.core.search import Hypothesis
from rrg.data.loader import Loader
from rrg.data.studies import Study
from rrg.exporting.card import model_card, scores_of, terms
from rrg.exporting.checks import check_int8
from rrg.runtime.exported import read_description
from rrg.runtime.runner import Reading

WORDS = (",", ".", "possible", "clear", "effusion", "heart", "is", "large", "lungs", "no", "normal")
SOUND = Reading([Hypothesis((6, 7, 8, 2), -1.0, True)] * 3, (0.1,) * 13, 0.9)  # "heart is large ."


def int8_check(folder, rounded, studies=2, report="Heart is large.", **changes):
    loader = Loader([Study("s", ("a.png",), report)] * studies, lambda index: np.zeros((2, 64, 64)))
    exact, other = (SimpleNamespace(read=lambda pixels, *_, one=one: [one] * len(pixels)) for one in (SOUND, rounded))
    description = replace(read_description(folder), vocabulary=WORDS, **changes)
    return check_int8(exact, other, loader, description, allow_loss=False)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"unfamiliarity": 1.01}, "1.000 in share of familiar images"),
        ({"findings": (0.1,) * 12 + (0.07,)}, "0.030 in a finding's probability"),
        ({"hypotheses": [Hypothesis((6, 7, 11, 2), -1.0, True)] * 3}, "0.250 in BLEU-1"),
    ],
)
def test_int8_may_spoil_neither_reports_nor_findings(exported, change, message):
    with pytest.raises(UserError, match=message):
        int8_check(exported[0], replace(SOUND, **change))


def test_int8_passes_within_the_margin_but_not_unchecked(exported):
    checks = int8_check(exported[0], replace(SOUND, findings=(0.11,) * 13, unfamiliarity=0.95))
    assert checks["BLEU-1, int8"] == pytest.approx(1)
    with pytest.raises(UserError, match="none can be read"):
        int8_check(exported[0], SOUND, studies=0)


def test_int8_is_scored_under_the_models_policy_and_on_words_alone_in_another_language(exported):
    hedged = replace(SOUND, hypotheses=[Hypothesis((3, 5, 2), -1.0, True)] * 3)  # "possible effusion ."
    for sentences, expected in ((9, 1), (0, 0)):
        checks = int8_check(exported[0], hedged, report="Effusion.", sentences=sentences)
        assert checks["abnormal F1 (rules), int8"] == expected
    checks = int8_check(exported[0], SOUND, report="Kein Erguss und keine Stauung.")
    assert "BLEU-1, int8" in checks and not any("F1" in name for name in checks)


def card_of(folder, checkpoint):
    description = read_description(folder)
    return model_card(description, scores_of(checkpoint, description), [])


def grid(score):
    return [{"preference": {"a": 1}} | dict.fromkeys(("bleu1", "bleu4", "rouge_l", "f1", "abnormal_f1"), score)]


@pytest.fixture
def card(exported, tmp_path):
    """The card of a run's checkpoint after an evaluation with these results."""
    checkpoint = tmp_path / "mle/best.safetensors"
    checkpoint.parent.mkdir()
    checkpoint.write_bytes(b"weights")

    def after(folder="evaluation/val", **changes):
        results = {"format": 1, "checkpoint_sha256": sha256(checkpoint), "data": "site/all.csv", "own_data": True}
        results |= {"studies": 9, "split": "val", "protocol": "full", "cleaning": "clinical", "labeler": "rules"}
        results |= {"uncertain": "positive", "beam": 3, "grid": grid(0.111), "warnings": []}
        write_json(tmp_path / folder / "results.json", results | changes)
        return card_of(exported[0], checkpoint)

    return after


@pytest.mark.parametrize("folder", ["evaluation/val", "mle/evaluation/test"])
def test_the_card_names_the_data_of_its_scores(card, folder):
    assert "9 studies of site/all.csv" in card(folder) and "0.111" in card(folder)


@pytest.mark.parametrize("change", [{"checkpoint_sha256": "0"}, {"own_data": False}, {"cleaning": "r2gen-iu"}])
def test_the_card_takes_no_scores_of_another_model_or_other_data(card, change):
    assert "Not evaluated" in card(**change) and "0.111" not in card(**change)


def test_the_card_of_an_r2gen_model_has_the_scores_with_placeholders_barred(card):
    barred = {"protocol": "full", "grid": grid(0.222), "warnings": ["a flat knob"]}
    text = card(cleaning="r2gen-iu", protocol="field", as_exported=barred, warnings=["trained on", "a flat knob"])
    assert "0.222" in text and "protocol full" in text and "0.111" not in text
    assert text.count("trained on") == text.count("a flat knob") == 1


def test_the_card_reads_what_evaluate_writes(exported, drawings, tmp_path):
    model, checkpoint = tiny_model(cleaning="r2gen-iu"), tmp_path / "rl/best.safetensors"
    model.origin["settings"] |= {"data": str(drawings), "views": 1}
    model.save(checkpoint)
    results = json.loads(succeed(evaluate, f"--run {tmp_path} --split val --grid 1 --json").stdout)
    text = card_of(exported[0], checkpoint)
    assert f"| 1, 0 | {results['as_exported']['grid'][0]['bleu1']:.3f} |" in text and "data/annotation.json" in text
    support = results["findings"]["observations"]["Cardiomegaly"]["support"]
    assert f"| Cardiomegaly | {support} |" in text and f"False alarms: {results['unfamiliar']:.1%}" in text


def test_the_card_gives_aucs_and_false_alarms(card):
    observations = {
        "Edema": {"auc": 0.75, "interval": [0.6, 0.9], "support": 4},
        "Fracture": {"auc": None, "interval": None, "support": 0},
    }
    findings = {"observations": observations, "mean_auc": 0.75, "mean_auc_interval": [0.6, 0.9]}
    text = card(findings=findings, unfamiliar=0.0123)
    assert "| Edema | 4 | 0.750 | 0.600 to 0.900 |" in text and "| Fracture | 0 | - | - |" in text and "1.2%" in text


def test_the_card_counts_an_overlap_and_names_no_study(card):
    warning = "2 of 9 val studies have a patient that the model was trained on (s57 (a), s58\n); the scores flatter it"
    text = card(warnings=[warning])
    assert "2 of 9 val studies have a patient that the model was trained on; the scores" in text and "s5" not in text


def test_text_on_the_card_stays_text(exported, card):
    odd = "<img src=x> [a](b) | *c* _d_ `e` f_g &amp; \\\n# h"
    description = read_description(exported[0])
    training = description.training | {"weights": odd, "terms": [odd]}
    markdown = MarkdownIt("commonmark").enable("table")
    for text, count in (
        (card(data=odd, warnings=[odd]), 2),
        (model_card(replace(description, training=training), [], []), 2),
    ):
        assert markdown.render(text).count(html.escape(" ".join(odd.split()))) == count


@pytest.mark.parametrize(
    ("mle", "rl", "named"),
    [
        ({}, None, []),
        ({"labeler": "chexbert"}, None, ["CheXbert"]),
        ({"labeler": "chexbert", "findings": False}, None, []),
        ({"findings": False}, {"labeler": "chexbert"}, ["CheXbert"]),
        (
            {"labeler": "chexbert", "labels": "/home/me/nih.csv", "dataset": "mimic"},
            {},
            ["CheXbert", "nih.csv", "PhysioNet"],
        ),
    ],
)
def test_the_terms_are_those_of_all_that_any_stage_learned_from(mle, rl, named):
    usual = {"dataset": "custom", "labeler": "rules", "findings": True, "labels": ""}
    *earlier, last = [usual | {"stage": "mle"} | mle, *([] if rl is None else [usual | {"stage": "rl"} | rl])]
    text = " ".join(terms({"earlier": earlier, "settings": last, "layout": "manifest", "weights": "random"}))
    assert [name for name in ("CheXbert", "nih.csv", "PhysioNet", "/home") if name in text] == named
