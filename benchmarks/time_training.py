"""The training steps of speed.py. The rule labeler gives the clinical rewards."""

import resource
import tempfile
import time
from collections.abc import Callable
from dataclasses import replace
from itertools import count
from pathlib import Path
from random import Random
from typing import Any
from unittest import mock

import torch
from timing import TINY, Bench, Figures, Job, ending_unevenly, noise, random_model, report

import train
from rrg.data.studies import Study
from rrg.training.processes import Ranks, torch_device
from rrg.training.references import References

MIMIC = train.PRESETS["mimic"].both
PARTS: dict[str, tuple[train.Settings, dict[str, Any]]] = {  # the settings, and the changes to the model's size
    "training": (train.Settings(batch_size=8), {"tokens": 66}),
    "frozen": (train.Settings(batch_size=8, freeze_backbone=True), {"tokens": 100}),
    "mimic": (
        train.Settings(batch_size=MIMIC["batch_size"]),
        {"tokens": MIMIC["max_length"], "views": 1, "words": 760},
    ),
}


def both_steps(bench: Bench, part: str) -> Figures:
    """In the part `training` every report and sample has the full length. In the others they are uneven."""
    (settings, changes), uneven = PARTS[part], part != "training"
    size, ranks, rng = bench.size, Ranks(torch_device(bench.device)), Random(1)
    size = size if size == TINY else replace(size, **changes)
    studies = [Study("", (), report(rng, rng.randint(1, 3) if uneven else 4)) for _ in range(settings.batch_size)]
    rewarding: list[float] = []

    def step(name: str) -> Job:
        model, inputs = random_model(size), torch.from_numpy(noise(len(studies), size))
        if settings.freeze_backbone:
            with torch.no_grad():
                inputs = model.features(inputs).half()
        model.to(ranks.device)
        if uneven and name == "rl":
            ending_unevenly(model)
        stage = train.Stage(model, replace(settings, stage=name, lr=1e-5, backbone_lr=1e-6))
        book = [one.text.split() for one in model.config.phrasebook if one.denies]
        # MLE learns reports as long as RL's samples.
        stage.references.rewrite = lambda tokens, rng: sum(rng.sample(book, min(5, len(tokens) // 10)), [])
        with tempfile.TemporaryDirectory() as scratch:
            stage.references.label(studies, Path(scratch), ranks, code="")
        stage.reward.usual = {"detail_f1": [1, 2, 2]}
        trainer, steps = train.Trainer(stage, ranks), count(1)
        return lambda: trainer.update(train.Batch(inputs, studies), next(steps), 0)

    def timed(owner: type, name: str) -> Any:
        method: Callable[..., Any] = getattr(owner, name)

        def call(*arguments: Any, **options: Any) -> Any:
            start, result = time.perf_counter(), method(*arguments, **options)
            rewarding.append(1000 * (time.perf_counter() - start))
            return result

        return mock.patch.object(owner, name, call)

    with timed(References, "pair"), timed(train.Reward, "__call__"):
        figures = bench.medians({f"{name}_step": step(name) for name in ("mle", "rl")})
    figures["rl_over_mle"] = figures["rl_step_ms"] / figures["mle_step_ms"]
    figures["rewards_share"] = sum(rewarding) / (bench.rounds + 1) / figures["rl_step_ms"]
    if uneven:
        return {f"{part}_{name}": value for name, value in figures.items()}
    peak = torch.cuda.max_memory_allocated() if bench.device == "cuda" else 1024 * resource.getrusage(0).ru_maxrss
    return figures | {"training_peak_gb": peak / 1e9}  # of both trainers together
