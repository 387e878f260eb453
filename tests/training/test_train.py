"""The losses, the settings, and several processes."""

import json
import re
import runpy
import shutil
import socket
from itertools import product
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from tiny import ROOT, SIZES, noise, python, refusal, succeed, tiny_model

import rrg
import train
from mpo import MPO
from rrg.core.vocabulary import END
from rrg.data import loader
from rrg.data.datasets import load_dataset
from rrg.data.loader import Loader, shuffled_batches
from rrg.data.studies import Dataset, Study
from rrg.reading.text import sentence_texts
from rrg.training.batches import Batch, jittered, mirrored_features
from rrg.training.fitting import centre
from rrg.training.processes import Ranks
from rrg.training.run_folder import find_checkpoint
from rrg.training.start import starting_model
from train import Settings, resolve

PLAIN = {"augment": False}
MANUAL = ROOT / "docs/training.md"
CPU = Ranks(torch.device("cpu"))


def labelled_stage(model, studies, folder, **settings):
    model.save(folder / "start.safetensors")
    stage = train.Stage(model, Settings(**settings), folder / "start.safetensors")
    stage.references.label(studies, folder, CPU, code="")
    return stage


def gradient(model):
    return torch.cat([p.grad.flatten() for p in model.parameters() if p.grad is not None])


@pytest.mark.parametrize("baseline", ["greedy", "others"])
def test_the_rl_gradient_is_that_of_the_expected_reward(baseline, tmp_path):
    """Reports of up to two tokens out of two can be listed, and so can the preferences of the grid."""
    model = tiny_model(vocabulary=("<unk>", "a", "b"), max_length=2, layers=1, findings=False)
    model.decoder.out.weight.data *= 0.3
    reports = [(END, END), (2, END), (3, END), *product((2, 3), repeat=2)]
    table = torch.rand(len(reports), 2, generator=torch.Generator().manual_seed(1))
    features = torch.randn(1, 1, 512)

    grid = torch.tensor([[1, 0], [0.5, 0.5], [0, 1]])
    tokens = torch.tensor(reports * 3)
    each = (model(model.encode(features, grid[None]), tokens) + model.barred).softmax(2).gather(2, tokens[..., None])
    chances = (each[:, 0] * each[:, 1].where(tokens[:, :1] != END, 1)).view(3, -1)
    torch.testing.assert_close(chances.sum(1), torch.ones(3))
    (-(chances * (grid @ table.T)).sum(1).mean()).backward()
    exact = gradient(model)

    rows = {" ".join(model.vocabulary.decode(report)): row.numpy() for report, row in zip(reports, table, strict=True)}
    model.zero_grad()
    studies, count = [Study("", (), "a")], 8000
    stage = labelled_stage(model, studies, tmp_path, stage="rl", interval=0.5, baseline=baseline, **PLAIN)
    stage.reward = lambda pairs: np.array([rows[pair.made.text] for pair in pairs])
    stage.reward.scales = [1, 1]
    batch = Batch(features.expand(count, -1, -1), studies * count)
    (stage.train()(batch)["loss"] / count).backward()
    assert (gradient(model) - exact).norm() < 0.1 * exact.norm()


@torch.no_grad()
def test_a_part_is_centred_once():
    model, features = tiny_model(), torch.randn(8, 4, 512) + torch.randn(512)
    images = Loader([Study("", (), "")] * 8, lambda index: features[index].numpy())
    model.encoder.centred.centre += 1
    for _ in range(2):
        centre(model, images)
        assert model.findings.centred(features).mean((0, 1)).abs().max() < 1e-5
    assert (model.encoder.centred.centre == 1).all()


@pytest.mark.parametrize("stage", ["mle", "rl"])
def test_every_part_learns_under_bf16_autocast(stage, tmp_path):
    model, studies = tiny_model(), [Study("", (), "large left effusion")] * 4
    trainer = train.Trainer(labelled_stage(model, studies, tmp_path, stage=stage), CPU)
    trainer.mixed_precision = True
    before = {name: value.clone() for name, value in model.named_parameters()}
    trainer.update(Batch(noise(4), studies), step=200, epoch=0)
    idle = {name for name in before if name.startswith("fusion.") and stage == "mle" and not name.endswith("key.bias")}
    unchanged = {name for name, value in model.named_parameters() if torch.equal(value, before[name])}
    assert {name for name in unchanged if not name.endswith("key.bias")} == idle


def test_labels_without_reports_train_the_head_where_they_are_known(tmp_path):
    model, studies = tiny_model(), [Study("", (), "large effusion")] * 2
    stage, labels = (
        labelled_stage(model, studies, tmp_path, augment=False).eval(),
        np.tile([np.nan, 0, 0, 0], (2, 35, 1)),
    )
    labels[:, 3, 0] = 1
    alone, joined = (
        torch.autograd.grad(stage(Batch(noise(2), studies, more))["loss"], model.findings.whole.bias)[0]
        for more in (None, (noise(2), labels))
    )
    assert (joined - alone).nonzero().tolist() == [[3]]


def test_kl_is_nothing_at_the_start_and_pulls_back_to_it(tmp_path):
    model, studies = tiny_model(fusion="none", findings=False), [Study("", (), "large effusion")] * 4
    stage = labelled_stage(model, studies, tmp_path, stage="rl", kl=1000, augment=False).train()
    assert stage(Batch(torch.randn(4, 4, 512), studies))["kl"].item() == pytest.approx(0, abs=1e-4)
    model.decoder.out.bias.data[5] += 3
    stage(Batch(torch.randn(4, 4, 512), studies))["loss"].backward()
    assert model.decoder.out.bias.grad.argmax() == 5


def test_kl_sees_a_backbone_that_drifts(tmp_path):
    model, studies = tiny_model(fusion="none"), [Study("", (), "large effusion")] * 4
    stage = labelled_stage(model, studies, tmp_path, stage="rl", kl=1).train()
    assert stage(Batch(noise(4), studies))["kl"].item() == pytest.approx(0, abs=1e-4)
    model.extractor.network.conv1.weight.data *= -1
    assert stage(Batch(noise(4), studies))["kl"].item() > 1e-3


def test_the_mirror_leaves_each_patch_in_its_place():
    model = SimpleNamespace(extractor=SimpleNamespace(side=4), features=lambda pixels: pixels.flatten(1)[..., None])
    pixels, seen = torch.arange(20 * 2 * 16).view(20, 2, 4, 4), []
    watched = SimpleNamespace(extractor=model.extractor, features=lambda x: seen.append(x) or model.features(x))
    assert torch.equal(mirrored_features(watched, pixels, [2, 3]), model.features(pixels))
    assert 0 < (seen[0] != pixels).flatten(1).any(1).sum() < 20


def test_jitter_never_mirrors():
    ramp = torch.arange(64, dtype=torch.uint8).expand(50, 2, 64, 64)
    crops = jittered(ramp)
    assert (crops.diff(dim=3) > -1e-3).all() and len(crops[:, :, 0, 0].unique()) > 50


def test_an_epoch_holds_every_study_and_can_be_entered_anywhere():
    whole = [batch.tolist() for batch in shuffled_batches(10, 4, 0, 0, 8)]
    assert set(sum(whole[:3], [])) == set(sum(whole[3:6], [])) == set(range(10)) and whole[:3] != whole[3:6]
    assert all([batch.tolist() for batch in shuffled_batches(10, 4, 0, at, 8)] == whole[at:] for at in range(9))


@pytest.mark.parametrize(
    ("dataset", "stated"),
    [("iu", (50, 8, 3, 60, "bleu1,rouge_l")), ("mimic", (30, 6, 0.5, 100, "bleu1,f1"))],
)
def test_the_paper_recipe_has_the_papers_values(dataset, stated):
    mle = resolve({"stage": "mle", "dataset": dataset, "recipe": "paper"})
    assert (mle.epochs, mle.batch_size, mle.alpha, mle.max_length, mle.objectives) == stated
    rl = resolve({"stage": "rl", "dataset": dataset}, vars(mle))
    assert (rl.backbone, rl.heads, rl.fusion, rl.interval, rl.backbone_lr, rl.lr) == (
        "resnet101",
        8,
        "pvf",
        0.1,
        1e-6,
        1e-5,
    )
    assert (rl.baseline, rl.findings, rl.frontal_only, rl.kl, rl.balance) == ("greedy", False, False, 0, False)
    assert resolve({"stage": "rl", "dataset": dataset, "recipe": "default"}, vars(mle)).balance


@pytest.mark.parametrize(
    "ablation",
    [{"seed": 7}, {"batch_size": 3}, {"findings": False}, {"baseline": "greedy"}, {"kl": 1}, {"threshold": 0.3}],
)
def test_a_choice_carries_over_from_mle_to_rl(ablation):
    mle = resolve({"stage": "mle", "dataset": "custom"} | ablation)
    assert ablation.items() <= vars(resolve({"stage": "rl", "dataset": "custom"}, vars(mle))).items()


def test_another_data_set_brings_its_own_preset():
    iu = vars(resolve({"stage": "mle", "dataset": "iu", "width": 64, "labels": "labels.csv"}))
    tuned = resolve({"stage": "mle", "dataset": "mimic"}, iu)
    assert (tuned.labeler, tuned.objectives, tuned.max_length, tuned.views) == ("chexbert", "bleu1,detail_f1", 100, 1)
    assert (tuned.width, tuned.data, tuned.labels) == (64, "data/mimic", "")


@pytest.fixture(scope="module")
def trained(drawings, tmp_path_factory):
    run = tmp_path_factory.mktemp("trained")
    succeed(train, f"--stage mle --dataset synthetic --data {drawings} --run {run} {SIZES} --steps 1")
    return run


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("--stage rl", "run --stage mle first"),
        ("--stage rl --init TRAINED --width 32", "has --width 16, not 32"),
        ("--stage rl --init TRAINED --samples 1", "--baseline greedy"),
        ("--stage rl --init TRAINED --interval 0.3", "does not divide 1"),
        ("--stage rl --init TRAINED --objectives bleu1,cider", "unknown objective 'cider'"),
        ("--stage rl --init TRAINED --objectives bleu1,nowhere:score", "PYTHONPATH"),
        ("--stage rl --init TRAINED --objectives bleu1,os:system", "Python's own library"),
        ("--stage rl --init TRAINED --labeler chexbert", "--labeler rules"),
        ("--stage rl --init TRAINED/mle/state.safetensors", "state for resuming"),
        ("--stage mle --labels gone.csv", "gone.csv"),
        ("--stage mle --recipe paper --labels labels.csv", "findings head"),
        ("--stage mle --weights pretrained", "--weights random"),
        ("--stage mle --weights gone.pth", "gone.pth"),
        ("--stage mle --backbone vgg", "unknown backbone"),
        ("--stage mle --width 20", "multiple of --heads"),
        ("--stage mle --max-length 100000", "--max-length"),
        ("--stage mle --dataset mimic --data nowhere", "nowhere"),
    ],
)
def test_a_mistake_is_refused_before_the_first_step(drawings, trained, tmp_path, monkeypatch, arguments, message):
    monkeypatch.setenv("MPO_CHEXBERT", str(tmp_path / "absent.pth"))
    arguments = arguments.replace("TRAINED", str(trained))
    assert message in refusal(train, f"--dataset synthetic --data {drawings} --run {tmp_path} {arguments}")
    assert not list(tmp_path.glob("*/stage.json"))


@pytest.mark.skipif(torch.cuda.is_available(), reason="there is a CUDA device")
def test_a_missing_gpu_is_refused():
    assert "no CUDA device" in refusal(train, "--stage mle --dataset synthetic --device cuda")


def test_a_reward_of_ones_own_is_trained_and_logged(trained, tmp_path, monkeypatch):
    (tmp_path / "mine.py").write_text("def brevity(reports, references):\n    return [-len(r) for r in reports]\n")
    monkeypatch.chdir(tmp_path)
    succeed(train, f"--stage rl --dataset synthetic --init {trained} --objectives bleu4,recall,mine:brevity --steps 1")
    start, first, _ = map(json.loads, (tmp_path / "runs/synthetic/rl/log.jsonl").read_text().splitlines())
    assert (start["split"], start["step"]) == ("val", 0)
    assert first["mine:brevity"] < -5 and {"loss", "reward", "shaped_reward", "bleu4", "recall"} < first.keys()
    assert list((tmp_path / "runs/synthetic/rl/tensorboard").glob("events*"))
    for flags in ("--steps 2", "--init runs/synthetic --run other"):  # a stored name alone imports nothing
        assert "pass --objectives bleu4,recall,mine:brevity" in refusal(
            train, f"--stage rl --dataset synthetic {flags}"
        )


def test_reports_in_another_language_train_no_head_and_no_clinical_reward(drawings, tmp_path):
    data = shutil.copytree(drawings, tmp_path / "data")
    annotation = json.loads((data / "annotation.json").read_text())
    for record in annotation["train"] + annotation["val"]:
        record["report"] = "Kein Pneumothorax. Herz nicht vergrößert."
    (data / "annotation.json").write_text(json.dumps(annotation))
    flags = f"--stage mle --dataset synthetic --data {data} --run {tmp_path} {SIZES} --steps 1"
    for choice in ("--objectives bleu1,rouge_l", "--no-findings", "--recipe paper"):
        assert "not in English" in refusal(train, f"{flags} {choice}")
    succeed(train, f"{flags} --no-findings --objectives bleu1,rouge_l")


@pytest.mark.parametrize("flags", ["--text r2gen", "--min-count 999", "--max-length 2"])
def test_a_phrasebook_is_made_of_any_text(drawings, tmp_path, flags):
    for stage in (f"mle {SIZES} {flags}", "rl"):
        succeed(train, f"--stage {stage} --dataset synthetic --data {drawings} --run {tmp_path} --steps 1")
    model = MPO.load(tmp_path / "rl/best.safetensors")
    ((found,),) = model.generate(noise(1, size=32), [(1, 0)])
    written = sentence_texts(model.vocabulary.decode(found.ids))
    assert written and set(written) <= {one.text for one in model.config.phrasebook}


def test_the_head_learns_from_the_indication(tmp_path):
    model = tiny_model(indication=3)
    model.findings.words.data.zero_()
    studies = [Study("", (), "large effusion", indication="heart"), Study("", (), "no effusion", indication="lungs")]
    stage, features = labelled_stage(model, studies, tmp_path, augment=False), torch.zeros(2, 4, 512)
    optimizer = torch.optim.Adam([model.findings.words], 0.5)
    for _ in range(10):
        stage(Batch(features, studies))["head"].backward()
        optimizer.step()
    seen = model.judge(features, train.equal_weights(model, 2), train.indications(model, studies))["findings"]
    assert seen[0, 9] > 2 * seen[1, 9]


def test_the_rewards_constants_are_stored_and_the_log_shows_a_runs_health(trained, tmp_path):
    flags = f"--stage rl --dataset synthetic --init {trained} --run {tmp_path} --objectives bleu1,detail_f1"
    succeed(train, f"{flags} --steps 1")
    record = json.loads((tmp_path / "rl/stage.json").read_text())
    assert record["reward"]["usual"]["detail_f1"][2] > 0 and record["version"] == rrg.__version__

    record["reward"] |= {"scales": [0, 0]}
    (tmp_path / "rl/stage.json").write_text(json.dumps(record))
    succeed(train, f"{flags} --steps 2")
    entry = json.loads((tmp_path / "rl/log.jsonl").read_text().splitlines()[-2])
    assert entry["shaped_reward"] == 0 < entry["reward"]
    assert min(entry[name] for name in ("seconds", "lr", "peak_gb", "entropy")) > 0 == entry["gradient_norm"]


def test_a_stage_stops_when_validation_no_longer_improves(trained, tmp_path):
    flags = f"--stage rl --dataset synthetic --init {trained} --run {tmp_path} --lr 0 --steps 50 --validate-every 1"
    assert "stopping after step 2" in succeed(train, f"{flags} --patience 2").stderr
    assert "already finished" in succeed(train, flags).stderr
    assert "only more --patience" in succeed(train, f"{flags} --steps 60").stderr
    assert json.loads((tmp_path / "rl/log.jsonl").read_text().splitlines()[-1])["step"] == 2
    assert "stopping after step 3" in succeed(train, f"{flags} --patience 3").stderr


@pytest.mark.parametrize("stage", ["mle", "rl"])
def test_a_dry_run_gives_the_cost_and_stores_nothing(stage, trained, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    flags = f"--stage {stage} --dataset synthetic --init {trained} --epochs 100 --batch-size 2 --dry-run"
    assert re.fullmatch(
        r"updates +1,400 of 2 .*\nvalid.*\nhours .*\npeak memory .*\ndisk .*B\n", succeed(train, flags).stdout
    )
    assert not list(tmp_path.iterdir())


def test_a_dry_run_samples_the_whole_of_a_sorted_table(drawings, tmp_path):
    image = next(drawings.rglob("*.png"))
    reports = ["The lungs are clear."] * 300 + ["There is a pneumothorax."] * 300
    rows = [f"{n},{image},{report},{'val' if n % 60 == 1 else 'train'}" for n, report in enumerate(reports)]
    (tmp_path / "sorted.csv").write_text("\n".join(["id,image,report,split", *rows]))
    flags = f"--stage mle --dataset synthetic --data {tmp_path}/sorted.csv --views 1 --image-size 32 --dry-run"
    assert re.search(r"findings in 197 training reports: Pneumothorax (49|50)\.\d%", succeed(train, flags).stderr)


def test_a_small_set_is_decoded_once(drawings, tmp_path, monkeypatch):
    decoded, read_views = [], loader.read_views
    monkeypatch.setattr(loader, "read_views", lambda files, *rest: decoded.append(files) or read_views(files, *rest))
    flags = "--no-freeze-backbone --image-size 32 --epochs 3 --threads 1"
    succeed(train, f"--stage mle --dataset synthetic --data {drawings} --run {tmp_path} {flags}")
    assert len(decoded) == len(set(decoded)) > 20


def test_a_stage_that_never_beats_its_start_keeps_it_and_says_so(trained, tmp_path):
    notices = succeed(
        train, f"--stage rl --dataset synthetic --init {trained} --run {tmp_path} --steps 2 --lr 0"
    ).stderr
    assert "never beat its starting checkpoint" in notices
    assert MPO.load(tmp_path / "rl/best.safetensors").origin["step"] == 0


def test_validation_can_come_every_few_steps_and_a_long_warm_up_is_named(drawings, tmp_path):
    flags = f"--stage mle --dataset synthetic --data {drawings} --run {tmp_path} {SIZES} --batch-size 4 --steps 5"
    assert "--warmup 20 outlasts" in succeed(train, f"{flags} --validate-every 2").stderr
    entries = map(json.loads, (tmp_path / "mle/log.jsonl").read_text().splitlines())
    assert [entry["step"] for entry in entries if entry["split"] == "val"] == [2, 4, 5]


def test_fine_tuning_takes_the_new_reports_phrasebook_and_keeps_the_known_words(drawings, trained, tmp_path):
    data = shutil.copytree(drawings, tmp_path / "data")
    annotation = json.loads((data / "annotation.json").read_text())
    for record in annotation["train"] + annotation["val"]:
        record["report"] = "The trachea is midline. " + record["report"]
    (data / "annotation.json").write_text(json.dumps(annotation))
    flags = f"--stage mle --dataset synthetic --data {data} --init {trained} --run {tmp_path} --max-length 60"
    assert "0.0% of the training words are unknown" in succeed(train, f"{flags} --steps 20 --warmup 0 --lr 0.02").stderr
    earlier, tuned = (MPO.load(run / "mle/best.safetensors") for run in (trained, tmp_path))
    ((found,),) = tuned.generate(noise(1, size=32), [(1, 0)], beam=1)
    assert "midline" in tuned.vocabulary.decode(found.ids) and "midline" not in earlier.config.vocabulary

    dataset, words = load_dataset("synthetic", data, views=1), ["the", "no", "pneumothorax"]
    start, features = (
        starting_model(tuned.origin["settings"], dataset, trained / "mle/best.safetensors"),
        earlier.features(noise(1, size=32)),
    )

    def logits(model):
        ids = model.vocabulary.known(words)
        return model.eval()(model.encode(features, torch.eye(2)[None, :1]), torch.tensor([ids]))[..., ids]

    torch.testing.assert_close(logits(start), logits(earlier))


def test_the_edit_that_the_manual_shows_works(trained, tmp_path):
    """A new flag and another scalarisation, in a copy of train.py alone, from a checkpoint that knows neither."""
    source, (diff,) = (ROOT / "train.py").read_text(), re.findall("(?s)```diff\n(.*?)```", MANUAL.read_text())
    for hunk in diff.split("\n\n"):
        old, new = ("\n".join(line[1:] for line in hunk.splitlines() if line[0] != gone) for gone in "+-")
        assert source.count(old) == 1
        source = source.replace(old, new)
    (tmp_path / "edited.py").write_text(source)
    edited = SimpleNamespace(**runpy.run_path(str(tmp_path / "edited.py"), run_name="train"))
    flags = f"--stage rl --dataset synthetic --init {trained} --run {tmp_path}/run"
    succeed(train, f"{flags} --steps 2")
    usual = (tmp_path / "run/rl/log.jsonl").read_text().splitlines()[1]
    assert "other code" in succeed(edited, f"{flags} --steps 3").stderr
    succeed(edited, f"{flags} --steps 2 --overwrite --power 0.5")
    assert json.loads((tmp_path / "run/rl/log.jsonl").read_text().splitlines()[1])["loss"] != json.loads(usual)["loss"]


def test_help_groups_the_flags_and_shows_defaults():
    text = " ".join(succeed(train, "--help").stdout.split())
    assert "schedule: --epochs" in text and "[default: 1; iu 2]" in text


def test_references_are_labelled_once_to_disk(drawings, tmp_path, monkeypatch):
    flags = f"--stage mle --dataset synthetic --data {drawings} --run {tmp_path} {SIZES} --steps 1 --overwrite"
    succeed(train, flags)
    monkeypatch.setattr("rrg.training.references.statements", None)
    succeed(train, flags)
    assert len(list((tmp_path / "features").glob("findings-*"))) == 2
    monkeypatch.undo()
    monkeypatch.setattr("rrg.reading.rules.RuleLabeler.version", "other rules")
    succeed(train, flags)
    assert len(list((tmp_path / "features").glob("findings-*"))) == 4


ON_EACH_RANK = """
import os, sys, torch, train

fit = train.Trainer.fit

def fit_and_dump(self, *arguments):
    fit(self, *arguments)
    self.model.familiarity = None  # the first rank alone fits it, as it saves
    torch.save(self.model.state_dict(), f"{sys.argv[1]}/{self.settings.stage}{self.ranks.rank}.pt")

train.Trainer.fit = fit_and_dump
with train.join_ranks("cpu") as ranks:
    for arguments in sys.argv[2:]:
        flags = train.main.make_context("train", arguments.split()).params
        train.run_stage(ranks, **{k: v for k, v in flags.items() if v is not None and k != "device"})
"""


@pytest.mark.slow
def test_two_processes_agree_with_each_other_and_with_one(drawings, tmp_path):
    common = f"--dataset synthetic --data {drawings} {SIZES} --image-size 64 --steps 2 --warmup 0"
    exact = f"--stage mle {common} --freeze-backbone --dropout 0 --patch-dropout 0 --recipe paper --select loss"
    stages = [
        f"{exact} --run {tmp_path}/two --batch-size 2 --accumulate 2",
        f"--stage mle {common} --run {tmp_path}/whole --batch-size 4",
        f"--stage rl {common} --run {tmp_path}/whole --batch-size 2 --accumulate 2 --no-freeze-backbone",
    ]
    (tmp_path / "ranks.py").write_text(ON_EACH_RANK)
    launch = ["-m", "torch.distributed.run", "--nproc-per-node", "2", "--master-addr", "127.0.0.1", "--master-port"]
    result = python([*launch, str(free_port()), f"{tmp_path}/ranks.py", str(tmp_path), *stages], PYTHONPATH=".")
    assert result.returncode == 0, result.stderr
    for stage in ("mle", "rl"):
        torch.testing.assert_close(*(torch.load(tmp_path / f"{stage}{rank}.pt") for rank in (0, 1)), atol=0, rtol=0)

    succeed(train, f"{exact} --run {tmp_path}/one --batch-size 8 --device cpu")
    one, two = (MPO.load(tmp_path / run / "mle/best.safetensors") for run in ("one", "two"))
    assert one.origin["score"] == pytest.approx(two.origin["score"], abs=1e-4)
    for (name, ours), theirs in zip(one.state_dict().items(), two.state_dict().values(), strict=True):
        if not name.endswith("key.bias"):  # its gradient is pure rounding error, which Adam scales up
            torch.testing.assert_close(ours, theirs, atol=1e-4, rtol=0, msg=name)


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def test_rl_scores_its_samples_under_the_masks_that_they_were_drawn_with(tmp_path):
    """A draft's chance is then the share of the samples that are that draft."""
    model = tiny_model(max_length=8)
    model.findings.offset.fill_(-30)
    stage = labelled_stage(model, [], tmp_path, stage="rl")
    memory = model.encode(torch.randn(1, 4, 512), torch.tensor([[[0.5, 0.5]]]))
    samples = model.sample(memory, 2000)
    chances = train.log_likelihoods(stage, samples, memory, None)[0].exp()
    _, which, counts = samples.ids.unique(dim=0, return_inverse=True, return_counts=True)
    assert len(counts) > 3 and (chances - counts[which] / 2000).abs().max() < 0.04


def test_rl_takes_its_own_schedule_and_its_presets_batch():
    mle = vars(resolve({"stage": "mle", "dataset": "mimic", "epochs": 3, "lr": 0.1}))
    rl = resolve({"stage": "rl", "dataset": "mimic"}, mle)
    assert (mle["batch_size"], rl.batch_size, rl.epochs, rl.lr) == (32, 16, 1, 1e-4)


def test_min_count_counts_patients(tmp_path):
    studies = [
        Study(str(n), (), "Normal heart. No edema." if n < 3 else "No edema.", "AAABC"[n], split="train")
        for n in range(5)
    ]
    dataset, flags = Dataset(studies, "manifest", tmp_path), {"stage": "mle", "dataset": "synthetic", "min_count": 3}
    texts = {one.text for one in starting_model(vars(resolve(flags)), dataset, None).config.phrasebook}
    assert "no edema ." in texts and "normal heart ." not in texts
    words = starting_model(vars(resolve(flags | {"recipe": "paper"})), dataset, None).config.vocabulary
    assert words == (".", "<unk>", "edema", "no")


def test_a_stage_without_the_head_resumes_after_one_with_labels(drawings, tmp_path):
    shutil.copy(drawings / "images/0000/1.png", tmp_path / "a.png")
    (tmp_path / "labels.csv").write_text("image,Edema\na.png,1\n")
    flags = f"--dataset synthetic --data {drawings} --run {tmp_path}"
    succeed(train, f"--stage mle {flags} {SIZES} --labels {tmp_path}/labels.csv --steps 1")
    succeed(train, f"--stage rl {flags} --no-findings --steps 1")
    assert "after step 1 of 2" in succeed(train, f"--stage rl {flags} --no-findings --steps 2").stderr


def test_an_extended_stage_keeps_the_features_of_its_own_random_backbone(drawings, tmp_path):
    flags = f"--stage mle --dataset synthetic --data {drawings} {SIZES} --freeze-backbone"
    for run, steps in (("broken", 2), ("broken", 4), ("whole", 4)):
        succeed(train, f"{flags} --run {tmp_path / run} --steps {steps}")
    broken, whole = (MPO.load(tmp_path / run / "mle/best.safetensors").state_dict() for run in ("broken", "whole"))
    torch.testing.assert_close(broken, whole, rtol=0, atol=0)
    assert len([path for path in (tmp_path / "broken/features").iterdir() if path.is_dir()]) == 1


def test_a_new_mle_stage_sets_the_old_rl_stage_aside(drawings, tmp_path):
    flags = f"--dataset synthetic --data {drawings} --run {tmp_path} --steps 1"
    for stage in (f"mle {SIZES}", "rl", f"mle {SIZES} --overwrite"):
        succeed(train, f"{flags} --stage {stage}")
    assert find_checkpoint(tmp_path) == tmp_path / "mle/best.safetensors"
    assert MPO.load(find_checkpoint(tmp_path / "earlier-rl-1")).origin["settings"]["stage"] == "rl"
