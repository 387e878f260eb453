"""The training steps of speed.py. The rule labeler gives the clinical rewards."""

import resource
import statistics
import tempfile
import time
from dataclasses import replace
from itertools import count
from pathlib import Path
from random import Random
from typing import Any

import torch
from timing import TINY, Bench, Figures, Job, ending_unevenly, noise, random_model, report

import train
from rrg.data.studies import Study
from rrg.training.processes import Ranks, torch_device
from rrg.training.settings import PRESETS, Settings


def training(bench: Bench) -> Figures:
    """Batch 8, and every report and sample 60 tokens long."""
    figures = both_steps(sized(bench, tokens=60), Settings(batch_size=8), uneven=False)
    peak = torch.cuda.max_memory_allocated() if bench.device == "cuda" else 1024 * resource.getrusage(0).ru_maxrss
    return figures | {"training_peak_gb": peak / 1e9}  # of both trainers together


def frozen(bench: Bench) -> Figures:
    """Batch 8 of cached features, and samples of uneven length up to 100 tokens."""
    figures = both_steps(sized(bench, tokens=100), Settings(batch_size=8, freeze_backbone=True), uneven=True)
    return {f"frozen_{name}": value for name, value in figures.items()}


def mimic(bench: Bench) -> Figures:
    """MIMIC's preset with 4,000 words, and samples of uneven length."""
    preset = PRESETS["mimic"].both
    bench = sized(bench, views=1, words=4000, tokens=preset["max_length"])
    figures = both_steps(bench, Settings(batch_size=preset["batch_size"]), uneven=True)
    return {f"mimic_{name}": value for name, value in figures.items()}


def sized(bench: Bench, **changes: Any) -> Bench:
    return bench if bench.size == TINY else replace(bench, size=replace(bench.size, **changes))


def both_steps(bench: Bench, settings: Settings, uneven: bool) -> Figures:
    ranks, rng = Ranks(torch_device(bench.device)), Random(1)
    studies = [Study("", (), report(rng, rng.randint(1, 3) if uneven else 4)) for _ in range(settings.batch_size)]
    rewarding: list[float] = []

    def timed(rewards: Any) -> Any:
        def call(*arguments: Any) -> Any:
            start = time.perf_counter()
            judged = rewards(*arguments)
            rewarding.append(1000 * (time.perf_counter() - start))
            return judged

        return call

    def step(name: str) -> Job:
        model, inputs = random_model(bench.size), torch.from_numpy(noise(len(studies), bench.size))
        if settings.freeze_backbone:
            with torch.no_grad():
                inputs = model.features(inputs).half()
        model.to(ranks.device)
        if uneven and name == "rl":
            ending_unevenly(model)
        stage = train.new_stage(model, replace(settings, stage=name, lr=1e-5, backbone_lr=1e-6, labeler="rules"))
        with tempfile.TemporaryDirectory() as scratch:
            stage.references.label(studies, Path(scratch), ranks)
        if isinstance(stage, train.Reinforcement):
            stage.rewards = timed(stage.rewards)
        trainer, steps = train.Trainer(stage, ranks), count(1)
        return lambda: trainer.update(train.Batch(inputs, studies), next(steps), 0)

    times = bench.medians({f"{name}_step": step(name) for name in ("mle", "rl")})
    return times | {
        "rl_over_mle": times["rl_step_ms"] / times["mle_step_ms"],
        "rewards_share": statistics.median(rewarding) / times["rl_step_ms"],
    }
