"""The losses, the settings, and several processes."""

import json
import socket
from dataclasses import replace
from itertools import product

import pytest
import torch
from tiny import SIZES, noise, python, refusal, succeed, tiny_model

import train
from mpo import MPO
from rrg.data.loader import shuffled_batches
from rrg.data.studies import Study
from rrg.text import END
from rrg.training.processes import Ranks
from rrg.training.rewards import Rewards
from rrg.training.settings import Settings, resolve

PLAIN = {"flaw_penalty": 0, "anchor": 0}


def gradient(model):
    return torch.cat([p.grad.flatten() for p in model.parameters() if p.grad is not None])


@pytest.mark.parametrize("baseline", ["greedy", "others"])
def test_the_rl_gradient_is_that_of_the_expected_reward(baseline):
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

    def rewards(samples, references):
        return table[[reports.index(tuple(ids)) for ids in samples]].numpy()

    model.zero_grad()
    stage = train.Reinforcement(model, Settings(stage="rl", interval=0.5, baseline=baseline, **PLAIN), rewards)
    count = 12_000
    (stage.train()(features.expand(count, -1, -1), [Study("", (), "a")] * count, 1)["loss"] / count).backward()
    assert (gradient(model) - exact).norm() < 0.08 * exact.norm()


@pytest.mark.parametrize("stage", ["mle", "rl"])
def test_every_part_learns_under_bf16_autocast(stage):
    model = tiny_model()
    settings = Settings(stage=stage, **PLAIN)
    rewards = Rewards(model.vocabulary, settings, "cpu", [])
    task = (train.Likelihood if stage == "mle" else train.Reinforcement)(model, settings, rewards)
    trainer = train.Trainer(task, Ranks(torch.device("cpu")))
    trainer.mixed_precision = True
    before = {name: value.clone() for name, value in model.named_parameters()}
    trainer.update(noise(4), [Study("", (), "large effusion")] * 4, step=200, epoch=0)
    idle = {"mle": {"modulation.weight"}, "rl": {"findings.head.weight", "findings.head.bias"}}
    unchanged = {name for name, value in model.named_parameters() if torch.equal(value, before[name])}
    assert {name for name in unchanged if not name.endswith("key.bias")} == idle[stage]


def test_rl_is_told_the_true_findings_only_at_clinical_preferences():
    model, settings = tiny_model(), Settings(stage="rl", **PLAIN)
    stage = train.Reinforcement(model, settings, Rewards(model.vocabulary, settings, "cpu", []))
    features, studies = torch.randn(2, 4, 512), [Study("", (), "Large effusion.")] * 2
    fluent, clinical = stage.prompt(features, torch.eye(2)[:, None], studies)
    assert clinical[0].nonzero().tolist() == [[9]]
    assert torch.equal(fluent, model.findings.likely(features, torch.eye(2)[:, None])[0])


def test_random_crops_never_mirror():
    ramp = torch.arange(64, dtype=torch.uint8).expand(50, 2, 64, 64)
    crops = train.random_crops(ramp)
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
    assert (rl.baseline, rl.modulation, rl.anchor, rl.flaw_penalty, rl.finding_bonus) == ("greedy", False, 0, 0, 0)
    assert resolve({"stage": "rl", "dataset": dataset}, vars(replace(mle, recipe="default"))).modulation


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
    first = json.loads((tmp_path / "runs/synthetic/rl/log.jsonl").read_text().splitlines()[0])
    assert first["mine:brevity"] < -5 and {"loss", "reward", "bleu4", "recall"} < first.keys()
    assert list((tmp_path / "runs/synthetic/rl/tensorboard").glob("events*"))


ON_EACH_RANK = """
import os, sys, torch, train

fit = train.Trainer.fit

def fit_and_dump(self, *arguments):
    fit(self, *arguments)
    torch.save(self.stage.model.state_dict(), f"{sys.argv[1]}/{self.settings.stage}{self.ranks.rank}.pt")

train.Trainer.fit = fit_and_dump
with train.join_ranks("cpu") as ranks:
    for arguments in sys.argv[2:]:
        flags = train.main.make_context("train", arguments.split()).params
        train.run_stage(ranks, **{k: v for k, v in flags.items() if v is not None and k != "device"})
"""


def test_two_processes_agree_with_each_other_and_with_one(drawings, tmp_path):
    common = f"--dataset synthetic --data {drawings} {SIZES} --image-size 64 --steps 2 --warmup 0"
    exact = f"--stage mle {common} --freeze-backbone --dropout 0 --patch-dropout 0"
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
