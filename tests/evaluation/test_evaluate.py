import csv
import html
import json
import shutil
import subprocess
import sys
from html.parser import HTMLParser

import numpy as np
import pytest
import torch
from markdown_it import MarkdownIt
from PIL import Image
from tiny import ROOT, python, refusal, succeed, tiny_model

import evaluate
from mpo import MPO, Config, VisualExtractor
from rrg.core.files import sha256
from rrg.core.observations import OBSERVATIONS
from rrg.core.preprocessing import Preprocessing
from rrg.core.search import Hypothesis
from rrg.core.vocabulary import SEPARATOR, UNKNOWN
from rrg.data import synthetic
from rrg.data.tables import write_csv
from rrg.evaluation import checkpoint, controls, drafts, plot
from rrg.evaluation.results import read_results
from rrg.reading.rules import RuleLabeler
from rrg.reading.text import CLEANING, tokenize
from rrg.runtime import runner

DRAW = plot._png


@pytest.fixture(scope="module")
def drawn(tmp_path_factory):
    folder = tmp_path_factory.mktemp("evaluate") / "data"
    synthetic.generate(folder, studies=30, size=32)
    return folder


@pytest.fixture
def data(drawn, tmp_path, monkeypatch):
    """A copy of the set in the working folder. Only the tests that look at the plot pay for drawing it."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(plot, "_png", lambda figure: b"")
    return shutil.copytree(drawn, tmp_path / "data")


def cli(arguments, fails=False):
    """The command's result, as text or parsed; or with `fails` its one line of error."""
    if fails:
        return refusal(evaluate, arguments)
    out = succeed(evaluate, arguments).stdout
    return json.loads(out, parse_constant=pytest.fail) if "--json" in arguments else out


def make_run(data, name="run", objectives=("bleu1", "f1"), more_words=(), **config):
    """Both stages of a random model, whose RL checkpoint reacts to the preference."""
    torch.manual_seed(0)
    training = json.loads((data / "annotation.json").read_text())["train"]
    words = (*sorted({UNKNOWN, *(word for study in training for word in tokenize(study["report"]))}), *more_words)
    small = {"backbone": "resnet10", "preprocessing": Preprocessing(32), "width": 16, "layers": 1, "max_length": 8}
    settings = {"dataset": "synthetic", "data": str(data), "sections": "findings", "labeler": "rules", "kl": 0}
    model = MPO(Config(words, objectives, fusion="add", **small | config)).eval()
    model.origin["settings"] = settings | {"recipe": "default", "stage": "mle"}
    model.save(data.parent / name / "rl" / "initial.safetensors")
    model.origin["settings"]["stage"] = "rl"
    steer(model)
    model.save(data.parent / name / "rl" / "best.safetensors")
    return model


def steer(model):
    for parameter in model.fusion.parameters():
        torch.nn.init.normal_(parameter, std=0.3)


def sound_run(data, name="run"):
    """A run with a head and a phrasebook."""
    model = tiny_model(layers=1, backbone_depth=1, cleaning=CLEANING)
    model.origin["settings"] |= {"dataset": "synthetic", "data": str(data)}
    model.findings.slope[1], model.findings.offset[1] = 0, -1  # a possible cardiomegaly, at the clinical corner
    model.save(data.parent / name / "rl" / "best.safetensors")


def edit_annotation(data, change):
    content = json.loads((data / "annotation.json").read_text())
    change(content)
    (data / "annotation.json").write_text(json.dumps(content))
    return content


def read_csv(path):
    with path.open(newline="") as file:
        return list(csv.DictReader(file))


def test_a_run_gets_a_grid_controls_and_four_files(data, tmp_path, monkeypatch):
    make_run(data)
    monkeypatch.setattr(plot, "_png", DRAW)
    out = tmp_path / "run/evaluation/test"
    out.mkdir(parents=True)
    (out / "notes.txt").write_text("mine")
    results = cli("--run run --json")

    assert results == json.loads((out / "results.json").read_text())
    assert results["checkpoint_sha256"] == sha256(tmp_path / "run/rl/best.safetensors")
    assert [results[key] for key in ("format", "split", "studies", "protocol")] == [1, "test", 6, "full"]
    assert [row["preference"]["f1"] for row in results["grid"]] == [0, 0.2, 0.4, 0.6, 0.8, 1]
    for row, shuffled in zip(results["grid"], results["controls"]["shuffled_images"], strict=True):
        assert row.keys() == shuffled.keys() >= {"bleu4", "rouge_l", "f1", "abnormal_f1", "contradictions"}
        assert row["preference"] == shuffled["preference"]
    assert results["steering"]["objectives"]["bleu1"]["span"] > 0
    assert (results["uncertain"], results["labeler_version"]) == ("negative", RuleLabeler().version)
    assert "on bleu1 the model does not beat a fixed report" in results["warnings"][0]
    assert [row["preference"] for row in results["controls"]["mle_grid"]] == [
        row["preference"] for row in results["grid"]
    ]
    assert (results["own_data"], results["overlap"], results["as_exported"]) == (True, 0, None)
    assert len(read_csv(out / "reports.csv")) == 6 * 6
    assert Image.open(out / "pareto.png").width > 1000
    assert (out / "notes.txt").read_text() == "mine"


def test_saved_reports_score_the_same_as_files(data):
    make_run(data, cleaning="r2gen-iu")
    results = cli("--run run --grid 0.5 --out out --json")
    again = cli("--predictions out/reports.csv --references out/reports.csv --save-labels labels.csv --json")
    assert [row["preference"] for row in again["grid"]] == ["bleu1=1,f1=0", "bleu1=0.5,f1=0.5", "bleu1=0,f1=1"]
    for name in ("bleu1", "rouge_l", "f1", "abnormal_f1", "intervals"):
        assert [row[name] for row in again["grid"]] == [row[name] for row in results["grid"]]
    labels, reports = (read_csv(data.parent / name) for name in ("labels.csv", "out/reports.csv"))
    assert [(row["id"], row["preference"]) for row in labels] == [(row["id"], row["preference"]) for row in reports]


def test_an_mle_start_with_other_objectives_is_swept_over_its_own(data, tmp_path):
    make_run(data, objectives=("bleu1", "abnormal_f1"))
    make_run(data, "other", objectives=("bleu1", "precision", "recall"))
    shutil.copy("other/rl/initial.safetensors", "run/rl")
    results = cli("--run run --grid 1 --json")
    assert results["controls"]["mle_grid"] == cli("--run other/rl/initial.safetensors --grid 1 --json")["grid"]
    assert [(one["score"], one["control"]) for one in results["paired"]] == [("bleu1", "mle"), ("abnormal_f1", "mle")]


def test_a_model_that_may_write_placeholders_is_also_scored_as_exported(data):
    model = make_run(data, cleaning="r2gen-iu")
    model.decoder.out.bias.data[model.vocabulary.placeholders()] = 50
    model.decoder.out.bias.data[model.vocabulary.known(["no"])] = 25
    model.save("run/rl/best.safetensors")
    results = cli("--run run --grid 1 --json")
    assert (results["placeholders"], results["as_exported"]["protocol"]) == ("free", "full")
    assert results["grid"][0]["bleu1"] < 1e-6 < results["as_exported"]["grid"][0]["bleu1"]


def test_other_data_keeps_clear_of_the_runs_own_results_and_names_what_was_trained_on(data, tmp_path):
    make_run(data)
    own = cli("--run run --pref 1,0 --json")
    other = shutil.copytree(data, tmp_path / "other")
    edit_annotation(other, lambda content: content["test"].append(content["train"].pop()))
    results = cli("--run run --pref 1,0 --data other --json")
    assert (results["own_data"], results["data"], results["overlap"]) == (False, "other/annotation.json", 1)
    assert "(test record 7), and are left out" in results["warnings"][0] and results["grid"] == own["grid"]
    kept = [json.loads(path.read_text()) for path in sorted(tmp_path.glob("run/evaluation/*/results.json"))]
    assert kept == [own, results]
    shutil.copytree("run/evaluation/test", "second/evaluation/test")
    edit_annotation(other, lambda content: content["test"].pop(0))
    assert "differs in references" in cli("--run run --pref 1,0 --data other --compare second", fails=True)
    shutil.copytree(data, tmp_path / "copy")
    assert cli("--run run --pref 1,0 --data copy --json")["own_data"]


def test_a_model_that_overflows_is_refused(data, tmp_path):
    model = make_run(data)
    model.decoder.embed.weight.data.fill_(3e38)
    model.save("run/rl/best.safetensors")
    assert "NaN or infinity" in cli("--run run --pref 1,0 --json", fails=True)
    assert not list(tmp_path.glob("run/**/results.json"))


def test_two_runs_are_tested_in_pairs_and_seeds_are_summed_up(data):
    model = make_run(data)
    first = cli("--run run --grid 1 --json")
    steer(model)
    model.origin["settings"]["seed"] = 1
    model.save("second/rl/best.safetensors")
    second = cli("--run second --grid 1 --compare run --json")
    scores = [results["grid"][0]["bleu1"] for results in (first, second)]
    lead = second["paired"][0]
    assert (lead["score"], lead["control"], lead["lead"]) == ("bleu1", "run", pytest.approx(scores[1] - scores[0]))
    assert lead["interval"][0] < lead["lead"] < lead["interval"][1]

    spread = cli("--seeds run second --json")["grid"][0]["bleu1"]
    assert spread == {"mean": pytest.approx(sum(scores) / 2), "min": min(scores), "max": max(scores)}
    assert f"({min(scores):.3f} to {max(scores):.3f})" in cli("--seeds run second")
    assert "same checkpoint" in cli("--seeds run run/rl", fails=True)

    model.origin["settings"] |= {"kl": 0.5}
    model.save("no_kl/rl/best.safetensors")
    other = cli("--run no_kl --grid 1 --json")["grid"][0]
    assert "another kl: 0.5, not 0" in cli("--seeds run no_kl", fails=True)
    assert [row["preference"]["f1"] for row in cli("--table no_kl --json")["rows"]] == [0, 1]
    printed = cli("--table run second no_kl --pref 1,0").splitlines()
    header, _, seeds, alone, blind = (line.split(" | ") for line in printed[:5])
    assert [header[1], seeds[0], alone[0]] == ["BLEU-1", "| run (2 seeds) at 1, 0", "| no_kl at 1, 0"]
    assert seeds[1] == f"{sum(scores) / 2:.3f} ({min(scores):.3f} to {max(scores):.3f})"
    assert (
        alone[1] == f"{other['bleu1']:.3f}" and blind[1] == f"**{first['controls']['fixed_reports'][0]['bleu1']:.3f}**"
    )
    latex = cli("--table run no_kl --latex --pref 0,1")
    assert r"no\_kl at 0, 1 & " in latex and r"no image & \textbf{" in latex and latex.endswith("\\end{tabular}\n")
    assert "not evaluated at that preference" in cli("--table run --pref 1,1", fails=True)
    cli("--run second --pref 1,0")
    assert "another grid" in cli("--seeds run second", fails=True)


def test_an_export_gets_the_evaluation_of_its_checkpoint_without_torch(exported, data, tmp_path):
    folder, model = exported
    studies = edit_annotation(data, len)["train"][:8]
    (data / "images" / studies[0]["image_path"][0]).write_bytes(b"no image")
    rows = [(study["id"], study["image_path"][0], study["report"], "FM"[n % 2]) for n, study in enumerate(studies)]
    write_csv(tmp_path / "site.csv", ("Exam", "Scan", "report", "sex"), rows)
    write_csv(tmp_path / "split.csv", ("Exam", "Scan", "report", "sex", "split"), [(*row, "test") for row in rows])
    flags = "--id-column Exam --image-column Scan --image-root data/images --by sex --grid 1 --device cpu --json"
    script = (
        f"import sys; sys.path.insert(0, {str(ROOT)!r}); import evaluate; evaluate.main(sys.argv[1:]);"
        "sys.exit(' '.join({'torch', 'transformers', 'onnx', 'safetensors'} & set(sys.modules)) or 0)"
    )
    done = python(["-c", script, "--model", str(folder), "--data", "site.csv", *flags.split()], cwd=tmp_path)
    assert done.returncode == 0, done.stderr
    results = json.loads(done.stdout)
    assert (results["split"], results["studies"], results["skipped"]) == ("all", 7, 1)
    assert {name: group["studies"] for name, group in results["by"]["groups"].items()} == {"F": 3, "M": 4}
    assert len(list(tmp_path.glob("runs/*/evaluation/all-*/index.html"))) == 1

    model.save("checkpoint/rl/best.safetensors")
    expected = cli(f"--run checkpoint --data split.csv {flags}")
    assert results.keys() == expected.keys()
    for ours, theirs in [(results, expected), (results["by"]["groups"]["F"], expected["by"]["groups"]["F"])]:
        assert [row["bleu1"] for row in ours["grid"]] == pytest.approx([row["bleu1"] for row in theirs["grid"]])


def test_an_export_is_compared_with_another_wherever_that_was_evaluated(exported, data, tmp_path):
    studies = edit_annotation(data, len)["test"]
    write_csv(
        tmp_path / "site.csv",
        ("image", "report"),
        [(f"data/images/{one['image_path'][0]}", one["report"]) for one in studies],
    )
    flags = f"--model {exported[0]} --data site.csv --pref 1,0"
    result = succeed(evaluate, f"{flags} --compare {exported[0]} --out out --json")
    assert "seeded" not in result.stderr and "set aside" not in result.stderr
    assert {(one["control"], one["lead"]) for one in json.loads(result.stdout)["paired"]} == {(str(exported[0]), 0)}
    again = succeed(evaluate, f"{flags} --compare {exported[0]} --out out")
    assert (result.stderr.count("wrote the"), again.stderr.count("wrote the")) == (2, 1)


def test_a_findings_head_is_scored_and_its_calibration_is_on_the_page(data, tmp_path, monkeypatch):
    monkeypatch.setattr(plot, "_png", lambda figure: b"drawn")
    sound_run(data)
    tables = cli("--run run --grid 1 --split train --out out")
    results = json.loads((tmp_path / "out/results.json").read_text())
    findings, mark = results["findings"], results["urgent"]["Pneumothorax"]
    assert [results[key] for key in ("uncertain", "protocol", "as_exported")] == ["positive", "full", None]
    assert "hedged findings count as named" in tables and "The urgent mark" in tables
    assert (mark["studies"], mark["cases"]) == (21, findings["observations"]["Pneumothorax"]["support"])
    assert [findings["prompts"][1][key] for key in ("prompted_stated", "stated_unprompted")] == [1, 0]
    assert len(findings["prompts"]) == 2 and "Mean AUC" in tables
    page = (tmp_path / "out/index.html").read_text()
    assert all(part in page for part in ("Observed against predicted", "Denied", "Detail F1"))


def test_each_image_meets_the_backbone_once_however_the_grid_is_cut(data, tmp_path, monkeypatch):
    make_run(data, objectives=("bleu1", "rouge_l", "f1"))
    seen, forward = [], VisualExtractor.forward
    monkeypatch.setattr(VisualExtractor, "forward", lambda self, x: seen.append(len(x)) or forward(self, x))
    tables = cli("--run run --grid 0.5 --out whole")
    assert len(tables.splitlines()) <= 35 and max(map(len, tables.splitlines()[1:])) <= 120
    assert all(part in tables for part in ("labeler rules", "0, 1, 0", "MLE checkpoint", "hypervolume"))
    monkeypatch.setattr(checkpoint, "MAX_ROWS", 12)
    monkeypatch.setattr(drafts, "IMAGES_AT_ONCE", 4)
    cli("--run run --grid 0.5 --out cut --device cpu")
    assert seen == [6, 4, 2]
    assert read_csv(tmp_path / "whole/reports.csv") == read_csv(tmp_path / "cut/reports.csv")


def test_the_mle_control_uses_its_own_backbone_where_that_differs(data, tmp_path):
    model = make_run(data)
    for parameter in model.extractor.parameters():
        torch.nn.init.normal_(parameter)
    model.save(tmp_path / "run/rl/best.safetensors")
    results = cli("--run run --pref 1,1 --json")
    alone = cli("--run run/rl/initial.safetensors --pref 1,1 --json")
    assert results["controls"]["mle_grid"][0]["bleu1"] == alone["grid"][0]["bleu1"] != results["grid"][0]["bleu1"]
    assert alone["controls"]["mle_grid"] is None
    assert json.loads((tmp_path / "run/evaluation/test/results.json").read_text()) == results


def test_shuffling_the_reports_equals_shuffling_the_images(data, monkeypatch):
    model = make_run(data)
    model.extractor.train()(torch.randint(256, (8, 1, 32, 32)))  # so that images differ more than the positions do
    model.encoder.embed[0].weight.data *= 50
    model.save("run/rl/best.safetensors")
    monkeypatch.setattr(controls, "SHUFFLES", 1)
    results = cli("--run run --pref 1,1 --json")

    def swap_images(content):
        paths = [study["image_path"] for study in content["test"]]
        for study, index in zip(content["test"], controls.derangement(6, 0), strict=True):
            study["image_path"] = paths[index]

    edit_annotation(data, swap_images)
    assert cli("--run run --pref 1,1 --json")["grid"] == results["controls"]["shuffled_images"] != results["grid"]


@pytest.mark.parametrize("cleaning", ["clinical", "r2gen-iu"])
def test_shuffled_images_keep_their_studys_indication(data, monkeypatch, cleaning):
    """In batches of two with unreadable images, so that some studies are alone in theirs."""
    model = make_run(data, indication=4, cleaning=cleaning)
    model.extractor.train()(torch.randint(256, (8, 1, 32, 32)))
    model.encoder.embed[0].weight.data *= 2
    model.decoder.layers[0].cross_attention.out.weight.data *= 20
    model.save("run/rl/best.safetensors")
    monkeypatch.setattr(drafts, "IMAGES_AT_ONCE", 2)
    without = cli("--run run --pref 1,1 --json")

    def indicate(content):
        for study, word in zip(content["test"], ("heart", "left", "nodule", "", "effusion", "no"), strict=True):
            study["indication"] = f"{word} " * 4

    studies = edit_annotation(data, indicate)["test"]
    assert without["grid"] != cli("--run run --pref 1,1 --json")["grid"]
    (data / "images" / studies[1]["image_path"][0]).write_bytes(b"no image")
    results = cli("--run run --pref 1,1 --json")
    assert (without["with_indication"], results["with_indication"], results["studies"]) == (0, 0.8, 5)

    def swap_images(content):
        del content["test"][1]
        paths = [study["image_path"] for study in content["test"]]
        for study, index in zip(content["test"], controls.derangement(5, 0), strict=True):
            study["image_path"] = paths[index]

    edit_annotation(data, swap_images)
    swapped = cli("--run run --pref 1,1 --json")
    assert swapped["grid"] == results["controls"]["shuffled_images"] != results["grid"]
    if cleaning == "r2gen-iu":
        assert swapped["as_exported"]["grid"] == results["as_exported"]["controls"]["shuffled_images"]


def test_each_part_is_scored_and_scores_the_same_as_files(data, tmp_path, monkeypatch):
    model = make_run(data, more_words=[SEPARATOR], max_length=12)
    model.origin["settings"]["sections"] = "both"
    model.save("run/rl/best.safetensors")

    images = [data / "images" / study["image_path"][0] for study in edit_annotation(data, len)["test"]]
    rows = [(image, "No effusion.", "The heart is normal." * (n < 4), "test") for n, image in enumerate(images)]
    write_csv(tmp_path / "site.csv", ("image", "findings", "impression", "split"), rows)

    ids = model.vocabulary.known(f"no effusion . {SEPARATOR} the nodule is normal .".split())
    written = Hypothesis(tuple(ids), -1.0, True)
    monkeypatch.setattr(runner, "beam_search", lambda _, images, count, *__, **___: [[written] * count] * images)
    cli("--run run --data site.csv --pref 1,0 --out out")
    assert "Scores of the impression" in (tmp_path / "out/index.html").read_text()
    (row,) = json.loads((tmp_path / "out/results.json").read_text())["grid"]
    parts = [(part["studies"], round(part["bleu1"], 6)) for part in row["parts"].values()]
    assert parts == [(6, 1), (4, 0.8)] and row["bleu1"] == pytest.approx((4 * 7 + 2 * 3) / (6 * 8))
    assert "<b>Impression:</b>" in (tmp_path / "out/index.html").read_text()
    assert SEPARATOR not in (tmp_path / "out/reports.csv").read_text()
    again = cli("--predictions out/reports.csv --references out/reports.csv --json")
    assert all(again[name] == row[name] for name in row.keys() - {"preference"})


def test_fixed_reports_never_see_the_evaluated_text(data):
    make_run(data)
    before = cli("--run run --pref 1,0 --json")["controls"]["fixed_reports"]
    edit_annotation(data, lambda content: [study.update(report="Rib fracture.") for study in content["test"]])
    after = cli("--run run --pref 1,0 --json")["controls"]["fixed_reports"]
    assert [row["report"] for row in before] == [row["report"] for row in after]
    assert before[0]["bleu1"] > after[0]["bleu1"]


def test_the_field_protocol_cuts_references_and_is_the_default_for_its_cleaning(data, tmp_path):
    make_run(data, cleaning="r2gen-iu")
    assert cli("--run run --pref 1,0 --out field --json")["protocol"] == "field"
    assert cli("--run run --pref 1,0 --out full --protocol full --json")["protocol"] == "full"
    field, full = (read_csv(tmp_path / name / "reports.csv")[0]["reference"].split() for name in ("field", "full"))
    assert len(field) == 7 < len(full)
    sound_run(data, "sound")  # its drafts may be far longer than the 9 tokens that it was trained at
    cli("--run sound --pref 1,0 --out sound/field --protocol field")
    assert len(read_csv(tmp_path / "sound/field/reports.csv")[0]["reference"].split()) == 8


def test_unreadable_studies_are_counted(data):
    make_run(data)
    images = [data / "images" / study["image_path"][0] for study in edit_annotation(data, len)["test"]]
    images[2].write_bytes(b"no image")
    images[3].unlink()
    results = cli("--run run --pref 1,0 --json")
    assert (results["studies"], results["skipped"]) == (4, 2)
    for image in images[1:]:
        image.write_bytes(b"")
    assert "fewer than two studies" in cli("--run run", fails=True)


def test_own_rewards_and_radcliq_are_scored(data, tmp_path, monkeypatch):
    def errors(hypotheses, references):
        return {"radcliq": np.ones(len(hypotheses))}

    (tmp_path / "own_score.py").write_text("def words(made, true):\n    return [len(text.split()) for text in made]\n")
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr("rrg.metrics.radcliq.RadCliQ", lambda device: errors)
    make_run(data, objectives=("own_score:words", "radcliq"))
    unnamed = cli("--run run --pref 1,0 --json")
    assert "own_score" not in sys.modules and "own_score:words" not in unnamed["grid"][0]
    assert unnamed["warnings"][0].endswith("unless you pass --metric own_score:words")
    figures = []
    monkeypatch.setattr(plot, "_png", lambda figure: figures.append(figure) or b"")
    results = cli("--run run --pref 1,0 --metric own_score:words --json")
    (row,) = results["grid"]
    assert (row["own_score:words"], row["radcliq"]) == (row["length"], 1)
    assert results["steering"]["hypervolume"] == pytest.approx(row["length"] * 1.450143)
    assert [bool(axes.yaxis_inverted()) for axes in figures[0].axes] == [True, False]


@pytest.mark.parametrize(
    ("objectives", "panels"),
    [("bleu1", 1), ("bleu1,abnormal_f1", 1), ("bleu1,rouge_l,f1", 3)],
)
def test_the_plot_shows_every_point_and_labels_the_corners(data, objectives, panels, monkeypatch):
    make_run(data, objectives=tuple(objectives.split(",")))
    results = cli("--run run --grid 1 --beam 1 --json")
    monkeypatch.setattr(plot, "_png", lambda figure: DRAW(figure) and figure)
    figure = plot.pareto_png(read_results(data.parent / "run", "test")[0], {"_other$x^$": results["grid"]})
    assert len(figure.axes) == panels
    assert [text.get_text() for text in figure.legends[0].texts][:4] == [
        "run",
        "shuffled images",
        "MLE checkpoint",
        "other$x^$",
    ]
    assert len(figure.axes[0].texts) == len(results["grid"])
    drawn = figure.axes[-1].lines[0].get_xydata()
    assert sorted(drawn.tolist()) == sorted([row["bleu1"], row["abnormal_f1"]] for row in results["grid"])


def test_compare_scores_anew_what_is_of_the_same_studies_and_tables_mix_nothing(data, tmp_path):
    make_run(data)
    assert "no saved evaluation" in cli("--run run --compare run", fails=True)
    saved = cli("--run run/rl --grid 1 --json")
    places = ["run", "run/rl", "run/rl/best.safetensors", "run/evaluation/test/results.json"]
    results = cli(f"--run run --grid 1 --uncertain positive --out out --json --compare {' --compare '.join(places)}")
    assert {(one["control"], one["lead"]) for one in results["paired"][3:]} == {(place, 0) for place in places}
    assert "differs in protocol" in cli("--run run --compare out --protocol field", fails=True)
    for change, cause in [
        ({"split": "val"}, "differs in split"),
        ({"labeler": "chexbert"}, "differs in labeler"),
        ({"labeler_version": "0"}, "differs in labeler_version"),
        ({"uncertain": "positive"}, "differs in uncertain"),
        ({"references_sha256": "0"}, "differs in references"),
        ({"studies": 5}, "differs in studies"),
        ({"format": 2}, "upgrade"),
    ]:
        (tmp_path / "other.json").write_text(json.dumps(saved | change))
        assert all(cause in cli(f"{mode} run other.json", fails=True) for mode in ("--table", "--seeds"))


def test_an_earlier_checkpoints_evaluation_is_not_the_runs(data, tmp_path):
    model = make_run(data)
    cli("--run run --pref 1,0")
    (tmp_path / "run/mle").mkdir()
    shutil.move("run/rl/best.safetensors", "run/mle")
    steer(model)
    model.save("run/rl/best.safetensors")
    for flags in ("--seeds", "--table", "--run run/mle --compare"):
        assert "only by another" in cli(f"{flags} run", fails=True)
    assert cli("--seeds run/mle --json")["runs"] == ["run/mle"]


@pytest.mark.parametrize("release", ["fixtures", "fixtures_2", "fixtures_3"])
def test_a_releases_results_open_but_meet_no_other_labelers(release, tmp_path):
    run = ROOT / "tests/release" / release / "runs/default"
    stored = json.loads((run / "evaluation/test/results.json").read_text())
    assert all(f"{stored['grid'][1]['bleu4']:.3f}" in cli(f"{mode} {run}") for mode in ("--seeds", "--table"))
    assert "differs in labeler_version" in cli(f"--table {run} {run}/evaluation/test/reports.csv", fails=True)


def test_another_systems_file_stands_beside_a_run_under_its_policy(data, tmp_path):
    sound_run(data)
    edit_annotation(data, lambda content: [study.update(report="Effusion.") for study in content["test"]])
    ids, odd = [study["id"] for study in edit_annotation(data, len)["test"]], "[a]_<b>*|&.txt"
    write_csv(tmp_path / "theirs.csv", ("id", "report"), [(name, "Possible effusion.") for name in ids[::-1]])
    (tmp_path / odd).write_text("Possible effusion.\n" * 3 + "Clear.\n" * 3)
    write_csv(tmp_path / "true.csv", ("id", "report"), [(name, "Effusion.") for name in ids])
    assert cli("--predictions theirs.csv --references true.csv --out alone --json")["abnormal_f1"] == 0
    results = cli(f"--run run --grid 0.5 --compare theirs.csv --compare {odd} --compare alone --json")
    assert [one["control_score"] for one in results["paired"] if one["score"] == "abnormal_f1"] == [1, 2 / 3, 1]
    rows = cli(f"--table theirs.csv run {odd} alone --json")["rows"]
    assert [row["abnormal_f1"]["mean"] for row in rows] == [1, results["grid"][1]["abnormal_f1"], 2 / 3, 1]
    assert f"<td>{html.escape(odd)}</td>" in MarkdownIt("commonmark").enable("table").render(cli(f"--table run {odd}"))
    assert r"{[}a{]}\_$<$b$>${*}$|$\&.txt & " in cli(f"--table run {odd} --latex")
    assert "not the evaluation of a run" in cli("--table theirs.csv", fails=True)

    write_csv(tmp_path / "theirs.csv", ("id", "report"), [(name, "Clear.") for name in ids[1:]])
    assert "no prediction for 1 references" in cli("--run run --compare theirs.csv", fails=True)
    (data / "images" / edit_annotation(data, len)["test"][0]["image_path"][0]).write_bytes(b"no image")
    assert cli("--run run --grid 1 --compare theirs.csv --json")["studies"] == 5


def test_report_text_stays_text_in_the_page_and_the_csv(data, tmp_path):
    make_run(data)
    hostile = {"id": '=1+1<script>alert("id")</script>', "report": "<script>alert(1)</script> Cardiomegaly."}
    edit_annotation(data, lambda content: content["test"][0].update(hostile))
    cli("--run run --grid 1 --out out")
    tags, text = [], []
    parser = HTMLParser()
    parser.handle_starttag, parser.handle_data = lambda tag, pairs: tags.append((tag, dict(pairs))), text.append
    parser.feed((tmp_path / "out/index.html").read_text())
    names = [tag for tag, _ in tags]
    assert names.count("article") == 6 and not {"script", "link", "a"} & set(names)
    assert [pairs["src"][:11] for _, pairs in tags if "src" in pairs] == ["data:image/"] * 7
    assert hostile["id"] in text
    assert read_csv(tmp_path / "out/reports.csv")[0]["id"] == "'" + hostile["id"]


def test_mistakes_about_a_run_get_one_line(data, tmp_path):
    model = make_run(data)
    model.origin = {}
    model.save("bare.safetensors")
    (tmp_path / "junk").write_text("junk")
    for arguments, cause in [
        ("--run nowhere", "no checkpoint in nowhere"),
        ("--run junk", "junk"),
        ("--run bare.safetensors", "what it was trained on"),
        ("--run run --grid 0.3", "does not divide 1"),
        ("--run run --grid nan", "does not divide 1"),
        ("--run run --grid 0.0001", "past the limit"),
        ("--run run --pref 1,2,3", "2 objectives, not 3"),
        ("--run run --data junk", "junk"),
        ("--run run --data moved", "moved does not exist"),
        ("--run run --out junk", "junk"),
        ("--run run --compare junk", "no known header"),
    ]:
        assert cause in cli(arguments, fails=True)
    edit_annotation(data, lambda content: content["test"].clear())
    assert "choose another --split" in cli("--run run", fails=True)
    assert not (tmp_path / "run/evaluation").exists()


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ("", "give --run"),
        ("--predictions a", "both --predictions and --references"),
        ("--run r --predictions a", "--predictions does not go with --run"),
        ("--run r --pretokenized", "--pretokenized does not go with --run"),
        ("--run r --grid 0.5 --pref 1,0", "--pref does not go with --grid"),
        ("--predictions a --references b --protocol field", "--protocol does not go with --predictions"),
        ("--predictions a --references b --text r2gen-iu --pretokenized", "does not go with --text"),
        ("--model m", "--model needs --data"),
        ("--run r --model m", "--model does not go with --run"),
        ("--run r other", "an argument without a flag does not go with --run"),
        ("--run r --split all", "is for --model"),
        ("--model m --urgent Edema=0.9", "need both --model and --tuned"),
        ("--seeds", "needs evaluated runs"),
        ("--seeds a --beam 2", "--beam does not go with --seeds"),
        ("--seeds a --latex", "--latex does not go with --seeds"),
        ("--run r --split dev", "--split"),
        ("--run r --beam 0", "--beam"),
    ],
)
def test_flags_that_cannot_work_are_refused(arguments, cause):
    assert cause in cli(arguments, fails=True)


@pytest.fixture
def files(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "made.txt").write_text("No Pneumothorax.\n\n" + "Lungs are clear. " * 200 + "Possible edema.\n")
    (tmp_path / "true.txt").write_text("no pneumothorax .\nCardiomegaly.\nEdema.\n")
    return "--predictions made.txt --references true.txt"


def test_files_are_cleaned_unless_pretokenized(files):
    cleaned, raw = cli(f"{files} --json"), cli(f"{files} --json --pretokenized")
    assert (cleaned["studies"], cleaned["protocol"], cleaned["labeler"]) == (3, "full", "rules")
    assert (cleaned["cleaning"], raw["cleaning"]) == (CLEANING, "none")
    assert cleaned["rouge_l"] > 1 / 3 and raw["rouge_l"] == 0
    assert cli(f"{files} --json --text r2gen-iu")["cleaning"] == "r2gen-iu"
    assert f"{cleaned['intervals']['bleu1'][1]:.3f}" in cli(files)
    assert "a column named 'Nr'" in cli(f"{files} --id-column Nr", fails=True)
    assert "against itself" in cli("--predictions true.txt --references true.txt", fails=True)


def test_labels_are_saved_in_order_from_the_whole_text(files, tmp_path):
    assert cli(f"{files} --save-labels labels.csv --uncertain positive --json")["abnormal_f1"] == 2 / 3
    labels = read_csv(tmp_path / "labels.csv")
    assert tuple(labels[0]) == (*OBSERVATIONS, "id")
    cells = [(row["Pneumothorax"], row["Edema"], row["No Finding"]) for row in labels]
    assert cells == [("0", "", "1"), ("", "", "1"), ("", "-1", "")]
    assert "would overwrite" in cli(f"{files} --save-labels true.txt", fails=True)
    (tmp_path / "reports.csv").write_text("mine")
    assert "would overwrite" in cli(f"{files} --out .", fails=True)


def test_two_files_are_tested_in_pairs_whatever_their_order(files, tmp_path):
    true = [(f"s{n}", "Cardiomegaly." if n % 2 else "Small pleural effusion.") for n in range(40)]
    worse = [(key, "The lungs are clear." if n < 10 else text) for n, (key, text) in enumerate(true)]
    better = [(key, text.lower()) for key, text in true]
    for name, rows in {"true": true, "better": better, "worse": worse[::-1]}.items():
        write_csv(tmp_path / f"{name}.csv", ("id", "report"), rows)
    both = "--predictions better.csv --references true.csv --compare worse.csv"
    lead = next(one for one in cli(f"{both} --json")["paired"] if one["score"] == "f1")
    assert (lead["lead"], lead["p_value"], lead["beaten"]) == (0.25, 2 / 1001, True)
    assert "F1, over worse.csv" in cli(both)


def test_drafts_are_monitored_by_month_without_the_unsigned_ones(files, tmp_path):
    drafts = [{"id": n, "preference": {"f1": 1}, "report": "Cardiomegaly." if n < 10 else "Clear."} for n in range(25)]
    (tmp_path / "drafts.jsonl").write_text("".join(json.dumps(draft) + "\n" for draft in drafts))
    signed = [(n, "2025-12-31 09:00" if n < 10 else "20260102", "Cardiomegaly.") for n in reversed(range(20))]
    write_csv(tmp_path / "signed.csv", ("id", "date", "report"), signed)
    command = "--predictions drafts.jsonl --references signed.csv --by month"
    assert "5 more have no reference" in cli(f"{command} --out watch") and Image.open("watch/trend.png").width > 1000
    results = json.loads((tmp_path / "watch/results.json").read_text())
    trend = [(name, one["studies"], one["grid"][0]["abnormal_f1"]) for name, one in results["by"]["groups"].items()]
    assert (results["unsigned"], trend) == (5, [("2025-12", 10, 1), ("2026-01", 10, 0)])
    assert "'months'" in cli(f"{command}s", fails=True)
    write_csv(tmp_path / "signed.csv", ("id", "date", "report"), [(1, "01/02/2025", "Edema.")])
    assert "the date's month" in cli(command, fails=True)


def test_patients_are_resampled_in_files_and_in_a_manifest(data, tmp_path):
    model = make_run(data)
    model.decoder.out.bias.data[model.vocabulary.known(["no"])] = 25
    model.save("run/rl/best.safetensors")
    studies = edit_annotation(data, len)["test"]
    rows = [
        (f"data/images/{one['image_path'][0]}", one["report"], "test", f"P{n // 3}") for n, one in enumerate(studies)
    ]
    write_csv(tmp_path / "site.csv", ("image", "report", "split", "MRN"), rows)
    (row,) = cli("--run run --data site.csv --pref 1,0 --out out --json")["grid"]
    saved = zip(read_csv(tmp_path / "out/reports.csv"), rows, strict=True)
    made = [(one["id"], one["prediction"], one["reference"], listed[-1]) for one, listed in saved]
    write_csv(tmp_path / "made.csv", ("id", "prediction", "reference", "MRN"), made)
    alone = cli("--predictions out/reports.csv --references out/reports.csv --json")["intervals"]["rouge_l"]
    together = cli("--predictions made.csv --references made.csv --pretokenized --json")["intervals"]["rouge_l"]
    assert row["intervals"]["rouge_l"] == pytest.approx(together) != alone


def test_a_users_metric_scores_files(files, tmp_path, monkeypatch):
    (tmp_path / "own_metric.py").write_text("def blank(made, true):\n    return [not text for text in made]\n")
    monkeypatch.syspath_prepend(tmp_path)
    results = cli(f"{files} --metric own_metric:blank --json")
    assert (results["own_metric:blank"], results["intervals"]["own_metric:blank"]) == (1 / 3, [0, 1])
    assert "module:function" in cli(f"{files} --metric blank", fails=True)


@pytest.mark.parametrize("value", ["0.5", "None", "{'a': 1}", "['0.5'] * len(made)", "[[1], [1, 2]]", "1 / 0", "(("])
def test_a_faulty_metric_gets_one_line_before_any_scoring(files, tmp_path, monkeypatch, value):
    (tmp_path / "faulty.py").write_text(f"def score(made, true):\n    return {value}\n")
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(evaluate, "Scorer", None)
    assert "faulty:score" in cli(f"{files} --metric faulty:score", fails=True)
    sys.modules.pop("faulty", None)


def test_a_metric_that_prints_does_not_spoil_the_json(files, tmp_path):
    code = "import os\nprint('a')\ndef score(made, true):\n    os.system('echo b')\n    return [1] * len(made)\n"
    (tmp_path / "chatty.py").write_text(code)
    done = python(f"{ROOT}/evaluate.py {files} --metric chatty:score --json", cwd=tmp_path)
    assert json.loads(done.stdout)["chatty:score"] == 1 and {"a", "b"} <= set(done.stderr.split())


def test_reports_in_another_language_get_no_clinical_scores(data, files, tmp_path):
    (tmp_path / "german.txt").write_text("Kein Pneumothorax.\nKein Erguss.\nHerz nicht verbreitert.\n")
    edit_annotation(data, lambda content: [study.update(report="Kein Erguss.") for study in content["test"]])
    make_run(data)
    make_run(data, "words", objectives=("bleu1", "rouge_l"))
    for flags in (f"{files} --references", f"{files} --predictions", f"{files} --compare"):
        assert "not in English" in cli(f"{flags} german.txt", fails=True)
    assert "not in English" in cli("--run run", fails=True)
    assert cli(f"{files} --references german.txt --labeler none --json")["f1"] is None
    results = cli("--run words --grid 1 --json")
    assert (results["labeler"], list(results["steering"]["objectives"])) == ("none", ["bleu1", "rouge_l"])
    assert results["grid"][0]["abnormal_f1"] is None and results["controls"]["fixed_reports"][0]["bleu1"] > 0
    assert "ROUGE-L" in (printed := cli("--table words")) and "F1 |" not in printed


def test_meteor_runs_only_on_request_and_not_for_shuffles(data, files, monkeypatch):
    calls = []
    monkeypatch.setattr("rrg.evaluation.scoring.meteor", lambda made, true: calls.append(made) or 0.25)
    assert "meteor" not in cli(f"{files} --json")
    assert cli(f"{files} --json --meteor")["meteor"] == 0.25
    assert calls[0][:2] == ["no pneumothorax .", ""]
    make_run(data)
    results = cli("--run run --pref 1,0 --meteor --json")
    assert (results["grid"][0]["meteor"], results["controls"]["shuffled_images"][0]["meteor"]) == (0.25, None)


def test_scoring_files_imports_nothing_heavy(files):
    script = (
        f"import sys; sys.path.insert(0, {str(ROOT)!r}); import evaluate; evaluate.main({files.split()});"
        "sys.exit(' '.join({'torch', 'matplotlib', 'scipy', 'transformers', 'onnxruntime'} & set(sys.modules)) or 0)"
    )
    result = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert result.returncode == 0, result.stderr


def test_the_published_run_gets_its_published_scores(shared_data, monkeypatch):
    monkeypatch.chdir(shared_data / "scores")
    row = cli("--predictions hi_ia_predictions.csv --references hi_ia_references.csv --pretokenized --json")
    scores = [row[name] for name in ("bleu1", "bleu2", "bleu3", "bleu4", "rouge_l")]
    assert scores == pytest.approx([0.407917, 0.271721, 0.199861, 0.152463, 0.380470], abs=1e-6)
    assert (row["studies"], row["distinct_reports"]) == (590, 2)
