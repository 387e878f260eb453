"""The parts of speed.py that run the exported graphs."""

import shutil
import subprocess
import sys
from dataclasses import replace
from functools import cache, partial
from pathlib import Path
from unittest import mock

import numpy as np
import onnx
from onnx import numpy_helper, parser
from timing import BEAM, Bench, Figures, Job, against_baseline, baseline, noise, random_model

import export
from rrg.core.preference import grid
from rrg.runtime import exported
from rrg.runtime.runner import Runner, open_session

ROOT = Path(__file__).resolve().parent.parent
ONE, ELEVEN = np.array([(0.5, 0.5)], np.float32), np.array(grid(2, 0.1))
LOWER = {"cpu": "int8", "cuda": "fp16"}  # the precision that is timed beside fp32


@cache
def write_exports(bench: Bench, folder: Path) -> None:
    """Both precisions, and the graphs that are timed alone. The products are those of one decoder step."""
    size, model = bench.size, random_model(bench.size)
    model.save(folder / "checkpoint")
    parts = export.trace_parts(model)
    with mock.patch.object(export, "trace_parts", lambda _: parts):
        export.main(["--run", str(folder / "checkpoint"), "--out", str(folder / "fp32")])
    rounded = export.to_fp16(parts) if bench.device == "cuda" else export.to_int8(parts, noise(4, size))
    lower = shutil.copytree(folder / "fp32", folder / LOWER[bench.device], dirs_exist_ok=True)
    export.write_graphs(lower, rounded, exported.read_description(lower))

    free = random_model(replace(size, sentences=0))
    shutil.copytree(folder / "fp32", folder / "free", dirs_exist_ok=True)
    export.write_graphs(folder / "free", export.trace_parts(free), exported.read_description(lower))

    widths = [size.width] * 8 * size.layers + [size.words + 1]
    nodes = " ".join(f"x{i + 1} = MatMul(x{i}, w{i})" for i in range(len(widths)))
    ports = f"(float[R, D] x0) => (float[R, W] x{len(widths)})"
    products = parser.parse_model(f'<ir_version: 10, opset_import: ["": 18]> products {ports} {{ {nodes} }}')
    for i, width in enumerate(widths):
        matrix = np.random.default_rng(i).normal(0, size.width**-0.5, (size.width, width))
        products.graph.initializer.append(numpy_helper.from_array(matrix.astype("f"), f"w{i}"))
    for name, graph in {"cnn": parts.backbone, "head": parts.head, "products": products}.items():
        onnx.save(graph, folder / name)  # type: ignore[arg-type]  # this model has a head


def write(bench: Bench, graphs: Runner, pixels: np.ndarray, weights: np.ndarray = ONE) -> None:
    readings = graphs.read(pixels, weights, BEAM, bench.size.tokens)
    assert {len(found.ids) + found.finished for reading in readings for found in reading.hypotheses} == {
        bench.size.tokens
    }


def throughput(bench: Bench, folder: Path) -> Figures:
    figures = Figures()
    for precision in ("fp32", LOWER[bench.device]):
        writer = partial(write, bench, Runner(folder / precision, bench.device))
        figures |= against_baseline(bench, f"onnx_{precision}", writer, half=precision == "fp16")
    return figures


def inference(bench: Bench, folder: Path) -> Figures:
    size, device, lower = bench.size, bench.device, LOWER[bench.device]
    exact, rounded = Runner(folder / "fp32", device), Runner(folder / lower, device)
    whole, cnn, head = (open_session(folder / name, device) for name in (f"fp32/{exported.WHOLE}", "cnn", "head"))
    products = open_session(folder / "products", device, spin=True)
    pixels, rows = noise(1, size), np.ones((BEAM, size.width), np.float32)
    (features,) = cnn.run(None, {"pixels": pixels})
    jobs: dict[str, Job] = {
        "baseline": partial(baseline(bench), pixels),
        "infer": partial(write, bench, exact, pixels),
        f"infer_{lower}": partial(write, bench, rounded, pixels),
        "without_phrasebook": partial(write, bench, Runner(folder / "free", device), pixels),
        "eleven": partial(write, bench, exact, pixels, ELEVEN),
        "report_onnx": lambda: whole.run(None, {"pixels": pixels, "preference": ONE}),
        "findings": lambda: head.run(None, {"features": features, "preference": ONE[None]}),
        "floor_cnn": lambda: cnn.run(None, {"pixels": pixels}),
        "floor_products": lambda: [products.run(None, {"x0": rows}) for _ in range(size.tokens)],
    }
    times = bench.medians(jobs)
    return times | {
        "infer_speedup": times["baseline_ms"] / times["infer_ms"],
        f"infer_{lower}_speedup": times["baseline_ms"] / times[f"infer_{lower}_ms"],
        "infer_over_floor": times["infer_ms"] / (times["floor_cnn_ms"] + times["floor_products_ms"]),
        "phrasebook_over_none": times["infer_ms"] / times["without_phrasebook_ms"],
        "eleven_over_one": times["eleven_ms"] / times["infer_ms"],
        "report_onnx_over_infer": times["report_onnx_ms"] / times["infer_ms"],
        "findings_share": times["findings_ms"] / times["infer_ms"],
    }


def start_up(bench: Bench, folder: Path) -> Figures:
    """Whole processes. A small launcher starts them, since a child's peak memory begins at its parent's size."""
    launcher = (
        "import resource, subprocess, sys; subprocess.run(sys.argv[1:], check=True, capture_output=True);"
        "print(resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss / 1000 * 1.024)"
    )
    peaks: Figures = {}

    def process(script: str, *arguments: object) -> Job:
        command = [sys.executable, "-c", launcher, sys.executable, str(ROOT / script), *map(str, arguments)]
        return lambda: peaks.update({str(arguments[0]): float(subprocess.check_output(command))})

    image = folder / "fp32" / exported.TEST_IMAGE
    flags = "--pref", "0.5,0.5", "--model", image.parent, "--device", bench.device
    jobs = {"cold_start": process("infer.py", image, image, *flags)}
    jobs |= {f"help_{name}": process(f"{name}.py", "--help") for name in ("train", "evaluate", "export", "infer")}
    return replace(bench, rounds=min(5, bench.rounds)).medians(jobs) | {"cold_start_mb": peaks[str(image)]}
