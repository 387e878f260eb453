import json
import shutil

import numpy as np
import pytest
import torch
from PIL import Image
from scipy import stats
from tiny import ROOT, noise, python, refusal, succeed, tiny_model

import evaluate
import export
from rrg import Reporter
from rrg.core.observations import OBSERVATIONS
from rrg.data.tables import write_csv
from rrg.evaluation import plot
from rrg.exporting import tuning

NAME, STUDIES, POSITIVES = "Pleural Effusion", 120, 20
FLAGS = "--model model --data site.csv --device cpu --grid 1 --json"


@pytest.fixture(scope="module")
def site(tmp_path_factory):
    """A site's studies, and the export of a model that names an effusion seldom at 1,0 and often at 0,1."""
    folder, pixels, index = tmp_path_factory.mktemp("site"), noise(STUDIES), OBSERVATIONS.index(NAME)
    model = tiny_model(layers=1, backbone_depth=1, max_length=3)
    head = model.findings
    with torch.no_grad():
        scores = head(model.features(pixels)).verdicts.mean(2)[:, index]
        head.slope[:], head.offset[:] = 1e-3, -5
        head.slope[index], head.offset[index] = 1 / scores.std(), -1.5 - scores.mean() / scores.std()
        head.thresholds[index] = torch.tensor([0.0, -2.0])
        distances = model.familiarity(model.features(pixels))
        model.familiarity.limit *= distances.quantile(0.9)
    model.save(folder / "best.safetensors")
    succeed(export, f"--run {folder}/best.safetensors --out {folder}/model --beam 2")
    ranks = (-scores).argsort().argsort().tolist()
    for rank, image in zip(ranks, pixels, strict=True):
        Image.fromarray(image[0].numpy()).save(folder / f"{rank}.png")
    reports = ["Effusion. Cardiomegaly.", "Clear."] * POSITIVES + ["Pneumothorax."] * 9 + ["Clear."] * 71
    write_csv(folder / "site.csv", ("image", "report"), [(f"{n}.png", report) for n, report in enumerate(reports)])
    return folder


def drafts(folder, model, pref):
    reporter = Reporter(model, device="cpu", allow=["foreign-image", "low-contrast", "polarity"])
    return [result.reports[0] for result in reporter.batch([folder / f"{n}.png" for n in range(STUDIES)], [pref])]


@pytest.fixture(scope="module")
def tuned(site):
    script = (
        f"import sys; sys.path.insert(0, {str(ROOT)!r}); import evaluate; evaluate.main(sys.argv[1:]);"
        "sys.exit('torch' in sys.modules)"
    )
    files = {path: path.read_bytes() for path in (site / "model").iterdir()}
    done = python(["-c", script, *f"{FLAGS} --sensitivity pleural_effusion=0.7 --tuned new".split()], cwd=site)
    assert done.returncode == 0, done.stderr
    assert files == {path: path.read_bytes() for path in (site / "model").iterdir()}
    return json.loads(done.stdout)


def test_a_tuned_copy_does_what_its_results_say_without_torch_and_leaves_the_rest(site, tuned):
    before, after = (tuned[key][0]["observations"][NAME] for key in ("grid_before", "grid"))
    old, new = (drafts(site, site / name, "1,0") for name in ("model", "new"))
    stated = [NAME in report.stated for report in new]
    assert before["sensitivity"] < 0.5 and after["sensitivity"] == np.mean(stated[: 2 * POSITIVES : 2]) >= 0.9
    assert 0.5 < after["specificity"] == pytest.approx(1 - (sum(stated) - POSITIVES * after["sensitivity"]) / 100)
    assert (tuned["uncertain"], tuned["beam"]) == ("positive", 2) and any(NAME in one.possible for one in new)

    flagged = [sum("unfamiliar-image" in report.warning_codes for report in reports) for reports in (old, new)]
    assert flagged == [tuned["unfamiliar"]["before"] * STUDIES, 0] and flagged[0] > 0
    assert new[0].model["id"] == tuned["model"] != old[0].model["id"] and new[0].model["hash"] != old[0].model["hash"]
    ceilings = (json.loads((site / name / "model.json").read_text())["ceiling"] for name in ("model", "new"))
    assert [name for name, one, other in zip(OBSERVATIONS, *ceilings, strict=False) if one != other] == [NAME]


def test_tuning_again_keeps_the_earlier_target_and_gives_the_sites_counts_of_a_mark(site, tuned, monkeypatch):
    monkeypatch.chdir(site)
    flags = "--model new --sensitivity Cardiomegaly=0.5 --urgent PleuralEffusion=0.5 --tuned newer"
    results = json.loads(succeed(evaluate, f"{FLAGS} {flags}").stdout)
    assert results["grid"][0]["observations"][NAME] == tuned["grid"][0]["observations"][NAME]
    marked = [NAME in report.urgent for report in drafts(site, "newer", "0,1")]
    flagged, found, mark = sum(marked), sum(marked[: 2 * POSITIVES : 2]), results["urgent"][NAME]
    assert (mark["share_flagged"], mark["sensitivity"]) == (flagged / STUDIES, found / POSITIVES) and 10 < found < 20
    card = (site / "newer/MODEL_CARD.md").read_text()
    assert f"marked {flagged} of the {STUDIES} studies on which it was set, and {found} of their 20" in card
    assert f"{NAME}, for a sensitivity of 0.7" in card and "Cardiomegaly, for a sensitivity of 0.5" in card
    assert "- Pneumothorax: a study is marked" in card


@pytest.mark.parametrize("law", [stats.norm, stats.logistic, stats.gumbel_l])
@pytest.mark.parametrize("positives", [20, 100])
def test_a_threshold_reaches_its_target_on_new_positives(law, positives):
    samples = law.rvs(size=(200, positives), random_state=0)
    reached = law.sf([tuning.threshold(scores, positives, 0.9) for scores in samples])
    assert np.mean(reached >= 0.9) > 0.9 and np.mean(reached >= 0.75) > 0.99 and reached.mean() < 0.985


def test_copies_of_a_patients_study_earn_no_narrower_margin():
    scores = np.arange(40.0)
    assert tuning.threshold(scores.repeat(5), 40, 0.8) == tuning.threshold(scores, 40, 0.8)


@pytest.mark.parametrize("junk", [1, 12])
def test_junk_does_not_raise_the_limit_and_nothing_raises_it_past_the_bound(junk):
    sound = np.random.default_rng(0).lognormal(0, 0.1, 60)
    clean, mixed = (tuning.familiar(some, 1, 1.5) for some in (sound, np.append(sound, [4.7] * junk)))
    assert (mixed["limit"], mixed["left_out"], clean["left_out"]) == (clean["limit"], junk, 0) and clean["limit"] > 1
    far = tuning.familiar(sound * 2, 1.4, 1.5)
    assert (far["limit"], far["expected"]) == (1.5, 1)


def test_an_older_export_is_tuned_only_as_far_as_its_drafts_follow(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    shutil.unpack_archive(ROOT / "tests/release/fixtures/data.tar.xz")
    images = sorted(tmp_path.glob("data/synthetic/images/*/0.png"))[:12]
    write_csv(tmp_path / "site.csv", ("image", "report"), [(image, "Rib fracture.") for image in images])
    flags = f"{FLAGS} --model {ROOT}/tests/release/fixtures_3/exports/findings --tuned new"
    assert "name Fracture in only 0% of its cases" in refusal(evaluate, f"{flags} --sensitivity Fracture=0.5")
    results = json.loads(succeed(evaluate, f"{flags} --urgent Fracture=0.5").stdout)
    assert results["uncertain"] == "negative" and results["urgent"]["Fracture"]["sensitivity"] > 0.5


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        ("--sensitivity Pneumothorax=0.9", "only 9 patients"),
        ("--urgent Pneumothorax=0.9", "only 9 patients"),
        ("--sensitivity Pneumothorax=1", "below 1"),
        ("--urgent Effusion=0.9", "Pleural Effusion"),
        ("--sensitivity Edema=0.9 --sensitivity edema=0.8", "once"),
        ("--pref 1,0", "--pref does not go with --tuned"),
        ("--tuned model", "not empty"),
        ("--data german.csv", "not in English"),
        (f"--model {ROOT}/tests/release/fixtures/exports/default", "export its checkpoint again"),
    ],
)
def test_what_cannot_be_tuned_is_refused_and_nothing_is_written(site, tmp_path, monkeypatch, flags, cause):
    monkeypatch.chdir(site)
    write_csv(site / "german.csv", ("image", "report"), [(f"{n}.png", "Kein Erguss.") for n in range(3)])
    assert cause in refusal(evaluate, f"{FLAGS} --tuned {tmp_path}/new {flags}")
    assert not list(tmp_path.iterdir())


def test_cautious_and_liberal_readers_are_told_apart_and_get_their_own_drafts(site, tmp_path, monkeypatch):
    monkeypatch.chdir(site)
    monkeypatch.setattr(plot, "_png", lambda figure: b"")
    readers = {"Dr Few": (20, 0, 2), "Dr Many": (70, 1, 2), "Dr New": (20, 0, 9)}  # each's cut, and share of the images
    rows = [
        (f"{name}{n}", f"{n}.png", "Effusion." if n < cut else "Clear.", name)
        for name, (cut, first, step) in readers.items()
        for n in range(first, STUDIES, step)
    ]
    write_csv(site / "read.csv", ("id", "image", "report", "Signed By"), rows)
    printed = succeed(evaluate, f"--model model --data read.csv --by signed_by --out {tmp_path}").stdout
    found = json.loads((tmp_path / "readers.json").read_text())
    assert list(found) == ["Dr Few", "Dr Many"] and found["Dr Few"]["f1"] + 0.3 < found["Dr Many"]["f1"]
    for text in (printed, (tmp_path / "index.html").read_text()):
        assert "14 studies are too few" in text and text.count("false calls") == 2
    stated = {
        name: NAME in one.stated for name, one in Reporter("model", allow="low-contrast").sweep("45.png", found).items()
    }
    assert stated == {"Dr Few": False, "Dr Many": True}
