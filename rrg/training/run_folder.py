"""The run folder: where a stage keeps its settings, best checkpoint, resumable state and log."""

import filecmp
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from rrg.errors import UserError, log
from rrg.files import atomic_folder, read_versioned_json, write_json
from rrg.training.settings import option_name

RUN_FORMAT = 1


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
    def started(self) -> bool:
        return self.state.exists() or self.best.exists()

    def already_finished(self, settings: dict[str, Any]) -> bool:
        """Refuse to go on with other settings than the stage was started with."""
        record = read_versioned_json(self.record, RUN_FORMAT)
        before = record.get("settings", {})
        changes = [
            f"{name if name == 'processes' else option_name(name)} {before[name]} -> {value}"
            for name, value in settings.items()
            if before.get(name, value) != value
        ]
        if changes:
            raise UserError(
                f"{self.path} holds a{' finished' if record.get('finished') else 'n unfinished'} stage with other "
                f"settings ({', '.join(changes)}); repeat its command, choose another --run, or pass --overwrite"
            )
        return bool(record.get("finished"))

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

    def open(self, settings: dict[str, Any], start: Path | None, resuming: bool) -> None:
        """Make the folder ready for training. Unless resuming, that discards what it held."""
        if resuming:
            for scratch in self.path.glob(".*.tmp"):  # left by a writer that was killed
                scratch.unlink()
            return
        with atomic_folder(self.path) as fresh:
            if start:
                shutil.copyfile(start, fresh / self.initial.name)
            write_json(fresh / self.record.name, {"format": RUN_FORMAT, "finished": False, "settings": settings})
        if self.path.name == "mle" and self.path.with_name("rl").exists():
            log.warning(
                "%s still comes from the earlier MLE stage; train it again with --overwrite", self.path.with_name("rl")
            )

    def finish(self, settings: dict[str, Any]) -> None:
        write_json(self.record, {"format": RUN_FORMAT, "finished": True, "settings": settings})
        self.state.unlink()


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
