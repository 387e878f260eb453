"""Kills, signals, full disks and bad data during training and export."""

import errno
import json
import multiprocessing
import os
import random
import shutil
import signal
import time
from pathlib import Path

import pytest
import torch
from tiny import SIZES, refusal, succeed

import train
from mpo import MPO, read_description, read_tensors
from rrg.core import files
from rrg.core.folders import atomic_folder
from rrg.training import run_folder as runs

# A server that has imported PyTorch once starts each trainer in an instant.
PROCESSES = multiprocessing.get_context("forkserver")
PROCESSES.set_forkserver_preload(["train", "torchvision", "torch._dynamo"])


def command(drawings, run, stage, steps=14):
    flags = f"{SIZES} --backbone-depth 1 --batch-size 6 --augment --no-freeze-backbone --device cpu"
    return f"--stage {stage} --dataset synthetic --data {drawings} --run {run} --steps {steps} {flags}"


def trainer(arguments, updates):
    """Train, announcing each update. One that is to be killed waits for that, however fast the machine."""
    update = train.Trainer.update
    train.Trainer.update = lambda *args, **kwargs: updates.send(1) or update(*args, **kwargs)
    train.main(arguments.split())
    if "--save-every 0" in arguments:
        signal.pause()


def run_until(target, arguments, stop=None, after=0, delay=0.0):
    """Send the signal `stop` a `delay` after the process's announcement number `after`. Returns its exit status."""
    announcements, sender = PROCESSES.Pipe(duplex=False)
    process = PROCESSES.Process(target=target, args=(arguments, sender))
    process.start()
    sender.close()
    if stop:
        for _ in range(after):
            announcements.recv()
        time.sleep(delay)
        os.kill(process.pid, stop)
    process.join(120)
    return process.exitcode


@pytest.fixture(scope="module")
def unbroken(drawings, tmp_path_factory):
    run = tmp_path_factory.mktemp("unbroken")
    for stage in ("mle", "rl"):
        succeed(train, command(drawings, run, stage))
    return run


@pytest.mark.slow
@pytest.mark.parametrize("stage", ["mle", "rl"])
def test_a_stage_that_is_stopped_twice_and_killed_ten_times_ends_as_an_unbroken_one(
    drawings, unbroken, tmp_path, stage
):
    arguments = command(drawings, tmp_path, stage) + (f" --init {unbroken}/mle" if stage == "rl" else "")
    folder, chance = runs.StageFolder(tmp_path / stage), random.Random(stage)

    def saved_step():
        return read_description(folder.state, runs.RUN_FORMAT)["step"]

    for number, stop in enumerate([signal.SIGTERM, signal.SIGINT], start=1):
        assert run_until(trainer, arguments, stop, after=1) == 128 + stop
        assert saved_step() >= number

    for _ in range(10):  # while computing, validating or writing
        before, had_best = saved_step(), folder.best.exists()
        after, delay = (chance.choice([1, 2]), chance.uniform(0, 0.2)) if before < 10 else (0, chance.uniform(0, 0.1))
        assert run_until(trainer, f"{arguments} --save-every 0", signal.SIGKILL, after, delay) == -signal.SIGKILL
        assert saved_step() >= before
        if had_best or folder.best.exists():
            MPO.load(folder.best)

    assert run_until(trainer, arguments) == 0
    for name in ("state.safetensors", "best.safetensors"):
        assert files.sha256(folder.path / name) == files.sha256(unbroken / stage / name)
    assert not list(folder.path.glob(".*"))
    logs = [[json.loads(line) for line in (run / stage / "log.jsonl").open()] for run in (tmp_path, unbroken)]
    assert [entry for entry in logs[0] if entry["split"] == "val"] == [
        entry for entry in logs[1] if entry["split"] == "val"
    ]


def test_a_stage_that_dies_between_its_best_checkpoint_and_its_state_ends_as_an_unbroken_one(
    drawings, unbroken, tmp_path, monkeypatch
):
    arguments, save = f"{command(drawings, tmp_path, 'mle')} --save-every 0", train.save_state
    with monkeypatch.context() as patch:
        patch.setattr(train, "save_state", lambda *given: 1 / 0 if given[3] == 10 else save(*given))
        with pytest.raises(ZeroDivisionError):
            train.main(arguments.split())
    assert MPO.load(tmp_path / "mle/best.safetensors").origin["step"] == 10
    assert "after step 9" in succeed(train, arguments).stderr
    for name in ("mle/state.safetensors", "mle/best.safetensors"):
        assert files.sha256(tmp_path / name) == files.sha256(unbroken / name)


def folder_writer(path, started):
    for number in range(10**6):
        with atomic_folder(path) as folder:
            for name in "abc":
                files.write_text(folder / name, f"{number} " * 10_000)
        started.send(1)


@pytest.mark.slow
def test_twenty_kills_never_leave_half_of_an_exported_folder(tmp_path):
    chance = random.Random(0)
    for _ in range(20):
        assert (
            run_until(folder_writer, tmp_path / "model", signal.SIGKILL, 1, chance.uniform(0, 0.05)) == -signal.SIGKILL
        )
        whole = next(filter(Path.exists, [tmp_path / "model", tmp_path / ".model.old"]))
        assert len({(whole / name).read_text() for name in "abc"}) == 1


def test_an_old_folder_outlives_a_stop_between_the_two_renames(tmp_path, monkeypatch):
    def stopping(path, target, rename=Path.rename):
        if path.parent != tmp_path:
            raise KeyboardInterrupt
        return rename(path, target)

    files.write_text(tmp_path / ".model.old/a", "old")  # as a kill leaves it
    monkeypatch.setattr(Path, "rename", stopping)
    for _ in range(2):
        with pytest.raises(KeyboardInterrupt), atomic_folder(tmp_path / "model") as folder:
            (folder / "a").write_text("new")
        assert (tmp_path / "model/a").read_text() == "old" and len(list(tmp_path.iterdir())) == 1


def test_of_two_writers_the_last_to_finish_wins(tmp_path):
    with atomic_folder(tmp_path / "model") as slow:
        (slow / "a").write_text("slow")
        with atomic_folder(tmp_path / "model") as quick:
            (quick / "a").write_text("quick")
    assert (tmp_path / "model/a").read_text() == "slow" and len(list(tmp_path.iterdir())) == 1


def fail_at(monkeypatch, step, failure):
    update = train.Trainer.update

    def failing(self, batch, number, epoch):
        if number == step:
            failure(self)
        return update(self, batch, number, epoch)

    monkeypatch.setattr(train.Trainer, "update", failing)


def test_a_full_disk_keeps_the_last_state_and_the_run_resumes(drawings, tmp_path, monkeypatch):
    def no_space(path):
        os.truncate(path, 10)
        raise OSError(errno.ENOSPC, "No space left on device")

    with monkeypatch.context() as patch:
        fail_at(patch, 6, lambda _: patch.setattr(files, "flush", no_space))
        assert "No space left" in refusal(train, command(drawings, tmp_path, "mle", 7))
    assert MPO.load(tmp_path / "mle/best.safetensors").origin["step"] == 5
    assert "after step 5 of 7" in succeed(train, command(drawings, tmp_path, "mle", 7)).stderr


def test_a_non_finite_loss_keeps_the_last_good_checkpoint(drawings, tmp_path, monkeypatch):
    fail_at(monkeypatch, 6, lambda trainer: trainer.stage.model.decoder.out.bias.data.fill_(torch.nan))
    assert "not finite at step 6" in refusal(train, command(drawings, tmp_path, "mle"))
    assert all(value.isfinite().all() for value in MPO.load(tmp_path / "mle/best.safetensors").parameters())

    monkeypatch.undo()
    assert "after step 5 of 7" in succeed(train, command(drawings, tmp_path, "mle", 7) + " --lr 1e-4").stderr
    record = json.loads((tmp_path / "mle/stage.json").read_text())
    assert record["changes"] == [{"after_step": 5, "steps": [14, 7], "lr": [0.005, 0.0001]}]


@pytest.mark.parametrize("stage", ["mle", "rl"])
def test_a_stage_that_is_extended_on_moved_data_ends_as_one_that_was_that_long(drawings, unbroken, tmp_path, stage):
    init = f" --init {unbroken}/mle" if stage == "rl" else ""
    moved = shutil.copytree(drawings, tmp_path / "moved")
    for data, steps in ((drawings, 3), (drawings, 8), (moved, 14)):  # none of them ends an epoch
        succeed(train, command(data, tmp_path, stage, steps) + init)
    for name in ("state.safetensors", "best.safetensors"):
        ours, theirs = (read_tensors(run / stage / name, runs.RUN_FORMAT)[0] for run in (tmp_path, unbroken))
        torch.testing.assert_close(ours, theirs, atol=0, rtol=0)


def test_a_finished_stage_is_only_replaced_on_request(drawings, unbroken, tmp_path):
    run = shutil.copytree(unbroken, tmp_path / "run")
    before = files.sha256(run / "mle/best.safetensors")
    assert "already finished" in succeed(train, command(drawings, run, "mle")).stderr
    assert "--seed 0 -> 1" in refusal(train, command(drawings, run, "mle") + " --seed 1")
    assert "give more --epochs" in refusal(train, command(drawings, run, "mle") + " --lr 0.1")
    assert "has done 14 steps" in refusal(train, command(drawings, run, "mle", 1))
    assert "gone.pth" in refusal(train, command(drawings, run, "mle", 1) + " --overwrite --weights gone.pth")
    assert "was not started from" in refusal(train, command(drawings, run, "rl") + f" --init {run}/rl")
    assert files.sha256(run / "mle/best.safetensors") == before
    assert "earlier-rl-1" in succeed(train, command(drawings, run, "mle", 1) + " --overwrite").stderr
    assert files.sha256(run / "mle/best.safetensors") != before


def test_two_trainers_cannot_share_a_run(drawings, tmp_path):
    with runs.locked(tmp_path):
        assert "another trainer" in refusal(train, command(drawings, tmp_path, "mle"))


def test_a_changed_label_table_is_noticed_on_resume(drawings, tmp_path):
    table, rows = tmp_path / "labels.csv", [f"{drawings}/images/{number}/1.png" for number in ("0000", "0003")]
    table.write_text(f"image,Edema\n{rows[0]},1\n{rows[1]},0\n")
    succeed(train, f"{command(drawings, tmp_path, 'mle', 1)} --labels {table}")
    table.write_text(f"image,Edema\n{rows[0]},0\n{rows[1]},1\n")
    assert "--labels table" in refusal(train, command(drawings, tmp_path, "mle", 2))


def test_another_image_under_the_same_name_is_noticed_on_resume(drawings, tmp_path):
    data = shutil.copytree(drawings, tmp_path / "data")
    succeed(train, command(data, tmp_path, "mle", 1))
    (data / "annotation.json").write_text((data / "annotation.json").read_text().replace("0000/0.png", "0002/0.png"))
    assert "studies have changed" in refusal(train, command(data, tmp_path, "mle", 2))


def test_changed_studies_are_noticed_on_resume(drawings, tmp_path, monkeypatch):
    data = shutil.copytree(drawings, tmp_path / "data")
    fail_at(monkeypatch, 1, lambda _: signal.raise_signal(signal.SIGTERM))
    with pytest.raises(SystemExit):
        train.main(command(data, tmp_path, "mle").split())
    (data / "annotation.json").write_text((data / "annotation.json").read_text().replace("heart", "hart", 1))
    assert "studies have changed" in refusal(train, command(data, tmp_path, "mle"))


@pytest.mark.parametrize("flags", ["", "--freeze-backbone"])
def test_a_corrupt_image_is_skipped_counted_and_named(drawings, tmp_path, flags):
    data = shutil.copytree(drawings, tmp_path / "data")
    annotation = json.loads((data / "annotation.json").read_text())
    spoilt = [data / "images" / annotation[split][1]["image_path"][0] for split in ("train", "val")]
    for path in spoilt:
        path.write_bytes(path.read_bytes()[:150])
    notices = succeed(train, f"{command(data, tmp_path, 'mle', 5)} {flags}").stderr
    assert "2 studies were skipped" in notices and "train record 2" in notices and "val record 2" in notices
