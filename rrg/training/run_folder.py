"""The run folder: where a stage keeps its settings, best checkpoint, resumable state and log."""

import filecmp
import hashlib
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import count
from pathlib import Path
from typing import Any

from rrg import __version__
from rrg.cli import option_name
from rrg.core.errors import UserError, log
from rrg.core.files import read_versioned_json, write_json
from rrg.core.folders import atomic_folder

RUN_FORMAT = 4

# What may differ when a stage goes on: its length, its rates, and where its files lie.
CHANGEABLE = ("epochs", "steps", "patience", "lr", "backbone_lr", "lr_decay", "data", "image_root", "labels")


def upgraded(settings: dict[str, Any]) -> dict[str, Any]:
    """A stage's settings, with what an earlier release did where it had no such setting."""
    is_default = settings["recipe"] == "default"
    lacking: dict[str, Any] = dict.fromkeys(("id_column", "image_column", "report_column", "image_root", "labels"), "")
    lacking |= {"backbone_depth": 0, "patch_grid": 0, "indication": False, "validate_every": 2000, "patience": 0}
    lacking |= {"kl": 0.003 * is_default, "balance": is_default, "small": False, "frontal_only": False}
    return lacking | settings | ({"threshold": 0.0} if "kl" not in settings and settings["threshold"] == 0.2 else {})


def code_hash(*scripts: Path) -> str:
    """Of these files, and of the modules that decide a label, a loss or a validation score."""
    package = Path(__file__).parent.parent
    modules = sorted(file for name in ("training", "metrics", "reading") for file in (package / name).glob("*.py"))
    return hashlib.sha256(b"".join(file.read_bytes() for file in [*scripts, *modules])).hexdigest()


@dataclass(frozen=True)
class StageFolder:
    path: Path  # RUN/mle or RUN/rl

    @property
    def record(self) -> Path:
        return self.path / "stage.json"

    @property
    def best(self) -> Path:
        return self.path / "best.safetensors"

    @property
    def initial(self) -> Path:
        """A copy of the checkpoint that the stage started from, if any."""
        return self.path / "initial.safetensors"

    @property
    def state(self) -> Path:
        return self.path / "state.safetensors"

    @property
    def earlier_best(self) -> Path:
        """The best checkpoint of the regular validations, where a last one between two of them did better."""
        return self.path / "earlier_best.safetensors"

    @property
    def started(self) -> bool:
        return self.state.exists() or self.best.exists()

    def read_record(self) -> dict[str, Any]:
        record = read_versioned_json(self.record, RUN_FORMAT)
        return {"changes": []} | record | {"settings": upgraded(record["settings"])}

    def note(self, **fields: Any) -> None:
        write_json(self.record, self.read_record() | {"format": RUN_FORMAT} | fields)

    def changes(self, settings: dict[str, Any]) -> dict[str, list[Any]]:
        """Each setting that differs from the stage's, as [before, now]. Those that would spoil the run are refused."""
        before = self.read_record()["settings"]
        changes = {name: [before[name], now] for name, now in settings.items() if before.get(name, now) != now}
        refused = [
            f"{name if name == 'processes' else option_name(name)} {old} -> {new}"
            for name, (old, new) in changes.items()
            if name not in CHANGEABLE or (name == "labels" and not (old and new))
        ]
        if refused:
            raise UserError(
                f"{self.path} holds a stage with other settings ({', '.join(refused)}); repeat its command, "
                "choose another --run, or pass --overwrite"
            )
        return changes

    def is_extended_by(self, changes: dict[str, list[Any]]) -> bool:
        """Whether these changes give a finished stage more to do."""
        if not changes.keys() & {"epochs", "steps", "patience"}:
            if rates := [option_name(name) for name in changes if "lr" in name]:
                raise UserError(f"{self.path} is finished; with another {rates[0]}, give more --epochs or --overwrite")
            return False
        if not self.state.exists():
            raise UserError(
                f"{self.path} is finished and has no {self.state.name} to go on from; "
                f"start from its checkpoint with --init {self.path} and another --run, or pass --overwrite"
            )
        return True

    def starting_checkpoint(self, init: Path | None, resuming: bool) -> Path | None:
        """The checkpoint that `--init` names; for the RL stage by default the best of the run's MLE stage."""
        if resuming:
            if init and not (self.initial.exists() and filecmp.cmp(find_checkpoint(init), self.initial, shallow=False)):
                raise UserError(f"{self.path} was not started from --init {init}; choose another --run, or --overwrite")
            return self.initial if self.initial.exists() else None
        if init or self.path.name == "mle":
            return find_checkpoint(init) if init else None
        mle = StageFolder(self.path.with_name("mle"))
        if not mle.best.exists():
            raise UserError(
                f"there is no MLE checkpoint in {mle.path}; run --stage mle first, or pass --init CHECKPOINT"
            )
        return find_checkpoint(mle.path)

    def reopen(self, settings: dict[str, Any], changes: dict[str, list[Any]], step: int) -> None:
        """Make the folder ready to go on after `step`, and record what changes from there."""
        for scratch in self.path.glob(".*.tmp"):  # left by a writer that was killed
            scratch.unlink()
        history = self.read_record()["changes"]
        if changes:
            history.append({"after_step": step} | changes)
            log.info("from here on: %s", ", ".join(f"{option_name(name)} {now}" for name, (_, now) in changes.items()))
        self.note(finished=False, version=__version__, settings=settings, changes=history)

    def open(self, settings: dict[str, Any], start: Path | None, code: str) -> None:
        """Make the folder ready for a new stage, which discards what it held. What came of that is set aside."""
        run = self.path.parent
        if self.path.name == "mle" and self.started and (run / "rl").exists():
            aside = next(path for number in count(1) if not (path := run / f"earlier-rl-{number}").exists())
            (run / "rl").rename(aside)
            if (run / "evaluation").exists() and not (aside / "evaluation").exists():
                (run / "evaluation").rename(aside / "evaluation")
            log.info("the RL stage came from the MLE stage that is replaced, and is now %s", aside)
        with atomic_folder(self.path) as fresh:
            if start:
                shutil.copyfile(start, fresh / self.initial.name)
            record = {"format": RUN_FORMAT, "finished": False, "version": __version__, "code": code}
            write_json(fresh / self.record.name, record | {"settings": settings, "changes": []})


@contextmanager
def locked(run: Path) -> Iterator[None]:
    """Hold the run for one trainer. The system lets go when the process dies, however it dies."""
    from filelock import FileLock, Timeout

    run.mkdir(parents=True, exist_ok=True)
    try:
        lock = FileLock(run / ".lock").acquire(blocking=False)
    except Timeout:
        raise UserError(f"another trainer is using {run}; wait for it, or choose another --run") from None
    with lock:
        yield


def find_checkpoint(run: Path) -> Path:
    """The best checkpoint of a run's last stage. A stage's folder or a checkpoint stands for itself."""
    if run.is_file():
        return run
    for stage in map(StageFolder, (run, run / "rl", run / "mle")):
        if stage.best.is_file():
            if stage.record.exists() and not read_versioned_json(stage.record, RUN_FORMAT).get("finished"):
                log.warning("%s is unfinished: using its best checkpoint so far", stage.path)
            return stage.best
    raise UserError(f"there is no checkpoint in {run}; train one with train.py --stage mle, or give another run")
