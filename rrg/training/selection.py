"""When a stage is validated, which of its checkpoints is the best, and what to say of a stage gone wrong."""

import math
import shutil
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

from mpo import MPO, read_checkpoint_description
from rrg.core.errors import log
from rrg.core.files import atomic
from rrg.training.batches import Data
from rrg.training.fitting import fit_familiarity
from rrg.training.processes import Ranks
from rrg.training.run_folder import StageFolder

Scores = dict[str, float]


class Validation(NamedTuple):
    score: float  # it selects the checkpoint, and higher is better
    scores: Scores  # what is logged
    drafts: Sequence[str] = ()  # a few, for TensorBoard


class Schedule:
    def __init__(self, settings: Mapping[str, Any], studies: int) -> None:
        self.studies, self.validate_every, self.patience = studies, settings["validate_every"], settings["patience"]
        self.batch = settings["batch_size"] * settings["accumulate"] * settings["processes"]
        self.per_epoch = math.ceil(studies / self.batch)
        self.steps = settings["steps"] or settings["epochs"] * self.per_epoch
        if settings["warmup"] >= self.steps:
            log.warning("--warmup %d outlasts the stage's %d steps; lower it", settings["warmup"], self.steps)

    def is_regular(self, step: int) -> bool:
        """Whether a stage of any length is validated after this update. Its last one is validated in any case."""
        return step % self.per_epoch == 0 or step % self.validate_every == 0


class Selection:
    """Keeps the best checkpoint. A stage that is extended selects as if it had been that long."""

    def __init__(self, folder: StageFolder, schedule: Schedule, model: MPO, data: Data, code: str) -> None:
        """`code` is the hash of the training code."""
        self.folder, self.schedule, self.model, self.data, self.code = folder, schedule, model, data, code
        self.objectives = model.config.objectives if folder.path.name == "rl" else ()
        self.start: Scores = folder.read_record().get("start", {})  # those of the starting checkpoint
        self.best, self.best_step = -math.inf, 0

    def _origin(self) -> dict[str, Any]:
        return read_checkpoint_description(self.folder.best)["origin"]

    def recall(self, validate: Callable[[], Validation], ranks: Ranks) -> None:
        """Take up the best checkpoint so far. This may change the model's weights."""
        folder, is_other_code = self.folder, self.folder.read_record().get("code") != self.code
        if ranks.first and folder.best.exists() and folder.earlier_best.exists():
            folder.earlier_best.replace(folder.best)
        ranks.wait()
        if is_other_code:
            log.warning("%s was trained with other code, so its best checkpoint is scored anew", folder.path)
        if folder.best.exists() and self.schedule.is_regular((origin := self._origin())["step"]):
            self.best, self.best_step = origin["score"], origin["step"]
            if is_other_code:
                self.model.load_state_dict(MPO.load(folder.best).state_dict(), strict=False)
                self.best, scores, _ = validate()
                if ranks.first:
                    self._save(origin["step"], scores)
        if ranks.first:
            folder.note(code=self.code)
        ranks.wait()

    def _save(self, step: int, scores: Scores) -> None:
        model, data = self.model, self.data
        model.origin |= {"step": step, "score": self.best, "validation": scores}
        if model.familiarity:
            seen = [source.images for source in (data.train, data.labelled) if source]
            fit_familiarity(model, seen, data.val.images)
        model.save(self.folder.best)

    def offer(self, step: int, validation: Validation) -> bool:
        """Keep the model if it is the best so far, and say whether it was."""
        if not step:
            self.start = validation.scores
            self.folder.note(start=self.start)
        elif self.start and self.objectives:
            self._warn_of_collapse(self.start, validation.scores)
        is_repeated = (step, validation.score) == (self.best_step, self.best)  # a kill came before its state was saved
        if validation.score <= self.best and not is_repeated:
            return False
        if not self.schedule.is_regular(step) and self.best > -math.inf:
            with atomic(self.folder.earlier_best) as scratch:
                shutil.copyfile(self.folder.best, scratch)
        self.best, self.best_step = validation.score, step
        self._save(step, validation.scores)
        return True

    def has_stalled(self, step: int) -> bool:
        """Whether --patience validations have passed since the best one."""
        return 0 < self.schedule.patience <= sum(map(self.schedule.is_regular, range(self.best_step + 1, step + 1)))

    def _warn_of_collapse(self, start: Scores, now: Scores) -> None:
        signs = [
            f"{name} at its own corner fell from {start[name]:.3f} to {now[name]:.3f}"
            for name in self.objectives
            if now[name] < start[name] / 2 < start[name]
        ]
        if now["length"] < start["length"] / 3:
            signs.append(f"reports shrank from {start['length']:.0f} to {now['length']:.0f} tokens")
        if now["distinct_reports"] == 1:
            signs.append("every image and preference gets the same report")
        if signs:
            log.warning("the model may have collapsed: %s; a lower --lr or some --kl may help", "; ".join(signs))

    def compare_with_start(self) -> None:
        origin = self._origin()
        if not self.start:
            return
        if not origin["step"]:
            log.warning("this stage never beat its starting checkpoint on validation, so that stays the best one")
        for name in self.objectives:
            before, after = self.start[name], origin["validation"][name]
            if round(after, 3) < round(before, 3):
                log.warning("on validation, %s at its own corner is %.3f, below the start's %.3f", name, after, before)
