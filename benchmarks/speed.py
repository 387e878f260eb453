"""Speed at the paper's size: ResNet-101, 3 + 3 layers, width 512, two views, beam 3, 40 tokens, random weights.

    python benchmarks/speed.py [--device cuda] [--json]

The contenders take turns within one run, on the same threads, and their medians are compared. The baseline is what a
user would otherwise write: torchvision's ResNet-101, and a BART of the same size under transformers' `generate`.
"""

import json
import resource
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from dataclasses import asdict
from pathlib import Path
from random import Random
from typing import Any

import click
import numpy as np
import onnx
import torch
import torchvision
from onnx import helper, numpy_helper
from transformers import BartConfig, BartForConditionalGeneration

ROOT = Path(__file__).resolve().parent.parent
sys.path.insert(0, str(ROOT))

import export
import train
from mpo import MPO, Config
from rrg.cli import PATH, Command
from rrg.data import synthetic
from rrg.data.studies import Study
from rrg.errors import log
from rrg.preference import grid
from rrg.runtime import runner
from rrg.text import END, Vocabulary, tokenize
from rrg.threads import cores
from rrg.training.processes import Ranks, torch_device
from rrg.training.rewards import Rewards
from rrg.training.settings import Settings

TOKENS, BEAM, VOCABULARY = 40, 3, 760
Job = Callable[[], object]


def paper_model(max_length: int) -> MPO:
    """It never ends a report, so every search and every sample runs for `max_length` tokens."""
    rng = Random(0)
    words = Vocabulary.build((tokenize(report(rng)) for _ in range(200)), 1).tokens
    words += [f"word{number}" for number in range(VOCABULARY - len(words))]
    torch.manual_seed(0)
    origin = {"settings": asdict(Settings(stage="rl")), "weights": "random", "layout": "synthetic", "studies": 0}
    model = MPO(Config(tuple(words), views=2, max_length=max_length, modulation=True, findings=True), origin).eval()
    for module in model.modules():
        if isinstance(module, torch.nn.BatchNorm2d):  # a scale of zero would let a runtime skip whole branches
            module.weight.data.clamp_(min=0.1)
    model.decoder.out.bias.data[END] = -100
    return model


def report(rng: Random) -> str:
    return " ".join(synthetic.describe(synthetic.choose_findings(rng), rng) for _ in range(4))


def medians(jobs: dict[str, Job], rounds: int, device: str) -> dict[str, float]:
    """Milliseconds. The first round warms up."""
    times: dict[str, list[float]] = {name: [] for name in jobs}
    for _ in range(rounds + 1):
        for name, job in jobs.items():
            time.sleep(0.1)  # the last contender's threads stop spinning
            start = time.perf_counter()
            job()
            if device == "cuda":
                torch.cuda.synchronize()
            times[name].append(1000 * (time.perf_counter() - start))
    return {f"{name}_ms": statistics.median(values[1:]) for name, values in times.items()}


def baseline(device: str) -> Job:
    cnn = torch.nn.Sequential(*list(torchvision.models.resnet101().children())[:-2]).to(device).eval()
    project = torch.nn.Linear(2048, 512).to(device)
    sizes = {"layers": 3, "attention_heads": 8, "ffn_dim": 512}
    stacks: dict[str, Any] = {
        f"{stack}_{name}": size for stack in ("encoder", "decoder") for name, size in sizes.items()
    }
    bart: Any = BartForConditionalGeneration(BartConfig(vocab_size=VOCABULARY + 1, d_model=512, **stacks))
    bart.to(device).eval()
    images = torch.randn(2, 3, 224, 224)

    @torch.inference_mode()
    def job() -> None:
        patches = project(cnn(images.to(device)).flatten(2).transpose(1, 2).reshape(1, -1, 2048))
        tokens = bart.generate(inputs_embeds=patches, num_beams=BEAM, min_new_tokens=TOKENS, max_new_tokens=TOKENS)
        assert tokens.shape == (1, TOKENS + 1)

    return job


def floor(model: MPO, folder: Path, device: str) -> dict[str, Job]:
    """The bare CNN, and the matrix products of 40 decoder steps, under onnxruntime."""
    pixels = export.drawn_studies(1, model.config)
    cnn = export.trace(model.extractor, (torch.from_numpy(pixels),), None, ["pixels"], ["features"])
    sizes = [(512, 512)] * 8 * model.config.layers + [(512, VOCABULARY + 1)]
    rng = np.random.default_rng(0)
    weights = [numpy_helper.from_array(rng.normal(0, 0.044, size).astype("f"), f"w{i}") for i, size in enumerate(sizes)]
    nodes = [helper.make_node("MatMul", [f"x{i}", f"w{i}"], [f"x{i + 1}"]) for i in range(len(sizes))]
    first, last = (helper.make_tensor_value_info(f"x{i}", onnx.TensorProto.FLOAT, None) for i in (0, len(sizes)))
    graph = helper.make_graph(nodes, "products", [first], [last], weights)
    onnx.save(helper.make_model(graph, opset_imports=cnn.opset_import, ir_version=cnn.ir_version), folder / "products")
    onnx.save(cnn, folder / "cnn")
    convolve, multiply = (
        runner.open_session(folder / name, device, spin=name != "cnn") for name in ("cnn", "products")
    )
    rows = {"x0": np.ones((BEAM, 512), np.float32)}
    return {
        "floor_cnn": lambda: convolve.run(None, {"pixels": pixels}),
        "floor_products": lambda: [multiply.run(None, rows) for _ in range(TOKENS)],
    }


def inference(folder: Path, device: str, rounds: int) -> dict[str, float]:
    model = paper_model(TOKENS)
    pixels = export.drawn_studies(1, model.config)
    model.save(folder / "checkpoint")
    lower = "fp16" if device == "cuda" else "int8"
    graphs = {}
    for precision in ("fp32", lower):
        description = export.describe(model, folder / "checkpoint", precision, BEAM)
        export.export(model, description, folder / precision, calibration=export.drawn_studies(4, model.config))
        graphs[precision] = runner.Runner(folder / precision, device)

    def reports(precision: str, weights: np.ndarray) -> Job:
        def job() -> None:
            (found,) = graphs[precision].generate(pixels, weights, BEAM, TOKENS)
            assert [len(hypothesis.ids) for hypothesis in found] == [TOKENS] * len(weights)

        return job

    one, eleven = np.array([(0.5, 0.5)]), np.array(grid(2, 0.1))
    jobs = {"baseline": baseline(device), "infer": reports("fp32", one), f"infer_{lower}": reports(lower, one)}
    times = medians(jobs | {"eleven": reports("fp32", eleven)} | floor(model, folder, device), rounds, device)
    return times | {
        "infer_speedup": times["baseline_ms"] / times["infer_ms"],
        f"infer_{lower}_speedup": times["baseline_ms"] / times[f"infer_{lower}_ms"],
        "infer_over_floor": times["infer_ms"] / (times["floor_cnn_ms"] + times["floor_products_ms"]),
        "eleven_over_one": times["eleven_ms"] / times["infer_ms"],
    }


def start_up(model: Path, device: str) -> dict[str, float]:
    """Whole processes. A small launcher starts them, since a child's peak memory begins at its parent's size."""
    launcher = (
        "import resource, subprocess, sys; subprocess.run(sys.argv[1:], check=True, capture_output=True);"
        "print(resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss / 1000 * 1.024)"
    )
    peaks: dict[str, float] = {}

    def process(script: str, *arguments: object) -> Job:
        command = [sys.executable, "-c", launcher, sys.executable, str(ROOT / script), *map(str, arguments)]
        return lambda: peaks.update({str(arguments[0]): float(subprocess.check_output(command))})

    image = model / "test_input.png"
    jobs = {"cold_start": process("infer.py", image, image, "--pref", "0.5,0.5", "--model", model, "--device", device)}
    jobs |= {f"help_{name}": process(f"{name}.py", "--help") for name in ("train", "evaluate", "export", "infer")}
    return medians(jobs, 5, "cpu") | {"cold_start_mb": peaks[str(image)]}


def training(device: str, rounds: int) -> dict[str, float]:
    """Batch 8, four samples a study, 60 tokens, the backbone training."""
    settings = Settings(stage="rl", batch_size=8, samples=4, lr=1e-5, backbone_lr=1e-6, labeler="rules")
    ranks, rng = Ranks(torch_device(device)), Random(1)
    model = paper_model(60).to(ranks.device)
    pixels, studies = (
        torch.from_numpy(export.drawn_studies(8, model.config)),
        [Study("", (), report(rng)) for _ in range(8)],
    )
    rewarding: list[float] = []

    class TimedRewards(Rewards):
        def __call__(self, *arguments: Any) -> np.ndarray:
            start = time.perf_counter()
            rewards = super().__call__(*arguments)
            rewarding.append(1000 * (time.perf_counter() - start))
            return rewards

    rewards = TimedRewards(model.vocabulary, settings, device, [tokenize(study.report) for study in studies])
    mle = train.Trainer(train.Likelihood(paper_model(60).to(ranks.device), settings, rewards), ranks)
    rl = train.Trainer(train.Reinforcement(model, settings, rewards), ranks)
    steps = iter(range(1, 10**6))
    jobs: dict[str, Job] = {
        "mle_step": lambda: mle.update(pixels, studies, next(steps), 0),
        "rl_step": lambda: rl.update(pixels, studies, next(steps), 0),
    }
    times = medians(jobs, rounds, device)
    peak = torch.cuda.max_memory_allocated() if device == "cuda" else 1024 * resource.getrusage(0).ru_maxrss
    return times | {
        "rl_over_mle": times["rl_step_ms"] / times["mle_step_ms"],
        "rewards_share": statistics.median(rewarding) / times["rl_step_ms"],
        "training_peak_gb": peak / 1e9,  # of both trainers together
    }


@click.command(cls=Command, help=__doc__)
@click.option("--device", type=click.Choice(["cpu", "cuda"]), default="cpu")
@click.option("--only", type=click.Choice(["inference", "training"]))
@click.option("--rounds", type=click.IntRange(min=1), default=15, help="The timed rounds of each contender.")
@click.option("--keep", type=PATH, help="A folder in which to leave the exported models.")
@click.option("--json", "as_json", is_flag=True)
def main(device: str, only: str | None, rounds: int, keep: Path | None, as_json: bool) -> None:
    torch_device(device)
    torch.set_num_threads(cores())
    results: dict[str, float] = {"threads": cores()}
    if only != "inference":  # first, so that the peak memory is its own
        log.info("timing the training steps")
        results |= training(device, rounds)
    if only != "training":
        with tempfile.TemporaryDirectory() as scratch:
            folder = keep or Path(scratch)
            results |= inference(folder, device, rounds) | start_up(folder / "fp32", device)
    print(json.dumps(results) if as_json else "\n".join(f"{name:24}{value:10.3f}" for name, value in results.items()))


if __name__ == "__main__":
    main()
