"""A Reporter on a checkpoint, under PyTorch, for work before any export."""

import os
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from rrg.evaluation.checkpoint import TorchRunner
from rrg.runtime.exported import Description
from rrg.runtime.reporter import Reporter
from rrg.training.run_folder import find_checkpoint


class CheckpointReporter(Reporter):
    """Takes a run folder, a stage's folder or a checkpoint, and reports as its fullest export would."""

    def __init__(
        self,
        run: str | os.PathLike[str],
        *,
        device: str = "auto",
        beam: int | None = None,
        strict: bool = False,
        allow: str | Iterable[str] = (),
    ) -> None:
        super().__init__(run, device=device, beam=beam, strict=strict, allow=allow)

    def _load(self, model: Any, device: str, threads: int | None) -> tuple[Description, Any, str]:
        runner = TorchRunner(find_checkpoint(Path(model)), device)
        runner.model.bar_placeholders()
        description = runner.description(3)
        return description, runner, description.training["checkpoint_sha256"]
