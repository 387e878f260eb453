"""Export a trained model to ONNX, and refuse to leave one that differs from PyTorch.

    python export.py --run runs/mimic
    python export.py --run runs/mimic --out model-int8 --precision int8

docs/export.md is the contract of what is written. The shapes are those of mpo.py.
"""

from pathlib import Path

import click

from rrg.cli import PATH, Command, beam_option


@click.command(cls=Command)
@click.option("--run", type=PATH, required=True, help="A run folder, a stage's folder or a checkpoint.")
@click.option("--out", type=PATH, default="model", help="The folder to write. An earlier export there is replaced.")
@click.option(
    "--precision", type=click.Choice(["fp32", "fp16", "int8"]), default="fp32", help="fp16 for GPUs, int8 for CPUs."
)
@click.option("--data", type=PATH, help="int8: the images to calibrate and compare on.  [default: the run's]")
@beam_option
def main(run: Path, out: Path, precision: str, data: Path | None, beam: int) -> None:
    """Write the encoder, the decoder step, and one self-contained graph with a search of width --beam."""
    checkpoint = find_checkpoint(run)
    model = MPO.load(checkpoint)
    description = describe(model, checkpoint, precision, beam)
    exported.check_replaceable(out, description.synthetic)
    calibration, validation = real_images(model, data) if precision == "int8" else (None, None)
    export(model, description, out, calibration, validation, find_scores(checkpoint))
    log.info("wrote %s to %s", description.id, out)


main.check_arguments()  # answers --help before PyTorch is imported

import logging
import random
import warnings
from itertools import chain
from typing import Any

import numpy as np
import onnx
import torch
from torch import Tensor, nn

import mpo
from mpo import MPO, Cache, Condition, Config, Memory
from rrg.data import synthetic
from rrg.data.datasets import load_dataset
from rrg.data.loader import Loader, pixel_reader
from rrg.errors import UserError, log
from rrg.exporting.card import find_scores, model_card
from rrg.exporting.precision import agreement, to_fp16, to_int8
from rrg.exporting.search_graph import with_search
from rrg.files import atomic_folder, sha256, write_bytes, write_json, write_text
from rrg.preference import uniform
from rrg.runtime import exported, runner
from rrg.runtime.exported import Description
from rrg.search import Stepper, beam_search
from rrg.text import END, readable
from rrg.training.run_folder import find_checkpoint
from rrg.views import read_views

OPSET = 18
TOLERANCE = {"fp32": 2e-3, "fp16": 0.25}  # on a likely token's log-probability; int8 is judged by its reports
CALIBRATION_STUDIES, VALIDATION_STUDIES = 64, 500


class EncoderGraph(nn.Module):
    """pixels [B, V, size, size] and preference [B, P, M] to the condition and each layer's keys and values."""

    def __init__(self, model: MPO) -> None:
        super().__init__()
        self.model = model

    def forward(self, pixels: Tensor, preference: Tensor) -> tuple[Tensor, ...]:
        keys, values, condition = self.model.encode(self.model.features(pixels), preference)
        return torch.stack(condition, dim=2), *chain(*zip(keys, values, strict=True))


class DecoderGraph(EncoderGraph):
    """One cached step: the last tokens and their parent rows to the best candidates and the next cache."""

    def forward(  # type: ignore[override]
        self, tokens: Tensor, parents: Tensor, condition: Tensor, cross: list[Tensor], past: list[Tensor]
    ) -> tuple[Tensor, ...]:
        memory = Memory(cross[::2], cross[1::2], Condition(*condition.unbind(2)))
        caches = [Cache(keys, values) for keys, values in zip(past[::2], past[1::2], strict=True)]
        log_probs, candidates, present = self.model.step(tokens, parents, memory, caches)
        return log_probs, candidates, *chain(*((cache.keys, cache.values) for cache in present))


def trace_graphs(model: MPO) -> tuple[onnx.ModelProto, onnx.ModelProto]:
    """The example sizes are all different and above 1, or the exporter would fix them or tie them together."""
    config, size = model.config, model.config.preprocessing.size
    parts = [f"{part}_{layer}" for layer in range(config.layers) for part in ("key", "value")]
    cross_names, past_names = [f"cross_{part}" for part in parts], [f"past_{part}" for part in parts]
    pixels = torch.zeros(2, config.views, size, size, dtype=torch.uint8)
    preference = torch.ones(2, 3, len(config.objectives))
    encoder = trace(
        EncoderGraph(model),
        (pixels, preference),
        ({0: "batch"}, {0: "batch", 1: "preferences"}),
        ["pixels", "preference"],
        ["condition", *cross_names],
    )

    condition, *cross = EncoderGraph(model)(pixels, preference)
    tokens, parents = torch.zeros(30, dtype=torch.int64), torch.zeros(30, dtype=torch.int64)
    past = [torch.zeros(7, config.heads, 11, config.width // config.heads) for _ in past_names]
    cross = [tensor[:2].clone() for tensor in cross]  # some fusions give as many as `condition` has
    axes = [{0: "rows"}, {0: "rows"}, {0: "searches"}]
    decoder = trace(
        DecoderGraph(model),
        (tokens, parents, condition, cross, past),
        (*axes, [{0: "groups"} for _ in cross], [{0: "past_rows", 2: "length"} for _ in past]),
        ["tokens", "parents", "condition", *cross_names, *past_names],
        ["log_probs", "candidates", *(f"present_{part}" for part in parts)],
    )
    return encoder, decoder


def trace(
    graph: nn.Module, example: tuple[Any, ...], axes: Any, inputs: list[str], outputs: list[str]
) -> onnx.ModelProto:
    for chatty in ("torch.onnx", "onnxscript", "onnx_ir"):
        logging.getLogger(chatty).setLevel(logging.ERROR)
    with warnings.catch_warnings(action="ignore"):
        program = torch.onnx.export(
            graph.eval(),
            example,
            input_names=inputs,
            output_names=outputs,
            dynamic_shapes=axes,
            opset_version=OPSET,
            dynamo=True,
            verbose=False,
        )
    assert program is not None
    proto = program.model_proto
    for node in proto.graph.node:
        del node.metadata_props[:]  # stack traces, with this machine's paths
    return proto


class Lockstep:
    """Two decoders in one search, with their largest difference. Both are fed the first one's choice of tokens."""

    def __init__(self, expected: Stepper, actual: Stepper) -> None:
        self.expected, self.actual, self.difference = expected, actual, 0.0

    def step(self, tokens: np.ndarray, parents: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        (log_probs, ids), (other_log_probs, other_ids) = (s.step(tokens, parents) for s in (self.expected, self.actual))
        # A token that is missing from the other's candidates is at best as likely as the last of them.
        matches = ids[:, :, None] == other_ids[:, None, :]
        others = np.where(matches, other_log_probs[:, None, :], other_log_probs[:, None, -1:]).max(axis=2)
        differences = np.nan_to_num(np.abs(log_probs - others), nan=np.inf)
        self.difference = max(self.difference, float(differences.max(where=log_probs > -10, initial=0)))
        return log_probs, ids

    def keep(self, images: np.ndarray) -> None:
        self.expected.keep(images)
        self.actual.keep(images)


def drawn_studies(count: int, config: Config) -> np.ndarray:
    """Pixels to check on, so that an export needs no data set."""
    size, rng = config.preprocessing.size, random.Random(1)
    drawn = [synthetic.draw(synthetic.choose_findings(rng), size, rng) for _ in range(count * config.views)]
    return np.array(drawn).reshape(count, config.views, size, size)


def check_against_pytorch(model: MPO, graphs: runner.Runner, pixels: np.ndarray, precision: str, beam: int) -> float:
    """Compare whole searches: one study at equal weights, then all of them at every corner."""
    count = len(model.config.objectives)
    largest = 0.0
    for studies, weights in ((pixels[:1], np.array([uniform(count)])), (pixels, np.eye(count))):
        both = Lockstep(
            mpo.Stepper(model, torch.from_numpy(studies), weights.tolist()), runner.Stepper(graphs, studies, weights)
        )
        beam_search(both, len(studies), len(weights), beam, model.config.max_length)
        largest = max(largest, both.difference)
    if largest > TOLERANCE[precision]:
        raise UserError(
            f"the {precision} graphs differ from PyTorch by {largest:.2g} in a log-probability, more than "
            f"{TOLERANCE[precision]}, so nothing was written; try --precision fp32 or another onnxruntime"
        )
    return largest


def write_test_case(model: MPO, folder: Path, graphs: runner.Runner, description: Description) -> None:
    """A drawn chest and its report, which must be the same from the two graphs and from the whole one."""
    whole = runner.open_session(folder / exported.WHOLE, "cpu")
    views = [folder / exported.TEST_IMAGE] * description.views
    weights = np.array([uniform(len(description.objectives))], np.float32)
    for seed in range(1 if description.precision == "fp32" else 5):  # coarse rounding can tip a near tie
        synthetic.draw([synthetic.Finding("effusion", "left", 0.8)], 320, random.Random(seed)).save(views[0])
        pixels = read_views(views, description.views, description.preprocessing).pixels[None]
        ((found,),) = graphs.generate(pixels, weights, description.beam, description.max_length)
        (tokens,), _ = whole.run(None, {"pixels": pixels, "preference": weights})
        if tuple(tokens[tokens != END]) == found.ids:
            break
    else:
        raise UserError(f"{exported.WHOLE} and the two graphs write different reports, so nothing was written")
    write_bytes(folder / exported.TEST_PIXELS, pixels.tobytes())
    expected = {"preference": weights[0].tolist(), "tokens": found.ids, "score": found.score}
    write_json(folder / exported.TEST_EXPECTED, expected | {"report": readable(model.vocabulary.decode(found.ids))})


@torch.no_grad()
def export(
    model: MPO,
    description: Description,
    out: Path,
    calibration: np.ndarray | None = None,
    validation: Loader | None = None,
    scores: dict[str, Any] | None = None,
) -> None:
    """`out` changes only once everything is written and checked."""
    model.eval().bar_placeholders()
    precision, probes = description.precision, drawn_studies(3, model.config)

    with atomic_folder(out) as folder:

        def opened(encoder: onnx.ModelProto, decoder: onnx.ModelProto) -> runner.Runner:
            write_bytes(folder / exported.ENCODER, encoder.SerializeToString())
            write_bytes(folder / exported.DECODER, decoder.SerializeToString())
            return runner.Runner(folder, "cpu")

        log.info("tracing the graphs")
        encoder, decoder = trace_graphs(model)
        graphs = opened(encoder, decoder)
        difference = check_against_pytorch(model, graphs, probes, "fp32", description.beam)
        checks = {"fp32 against PyTorch, largest difference of a log-probability": difference}
        if precision == "fp16":
            encoder, decoder = to_fp16(encoder), to_fp16(decoder)
            graphs = opened(encoder, decoder)
            difference = check_against_pytorch(model, graphs, probes, "fp16", description.beam)
            checks["fp16 against PyTorch, the same"] = difference
        elif precision == "int8":
            assert calibration is not None
            log.info("calibrating on %d training studies", len(calibration))
            encoder, decoder = to_int8(encoder, decoder, calibration, len(description.objectives))
            exact, graphs = graphs, opened(encoder, decoder)
            if validation:
                checks |= agreement(exact, graphs, validation, description, model.config.cleaning)
        for name, value in checks.items():
            log.info("%s: %.4g", name, value)

        write_bytes(folder / exported.WHOLE, with_search(encoder, decoder, description).SerializeToString())
        write_test_case(model, folder, graphs, description)
        write_json(folder / exported.DESCRIPTION, description.to_json())
        write_text(folder / exported.CARD, model_card(description, checks, scores))
        exported.write_checksums(folder)


def describe(model: MPO, checkpoint: Path, precision: str, beam: int) -> Description:
    config, origin = model.config, model.origin
    if "settings" not in origin:
        raise UserError(f"{checkpoint} does not say how it was trained; export a checkpoint of train.py")
    if beam > len(model.vocabulary):
        raise UserError(f"--beam {beam} is more than the model's {len(model.vocabulary)} tokens; use a smaller one")
    training = {name: origin["settings"][name] for name in ("dataset", "stage", "recipe", "labeler", "backbone")}
    training |= {name: origin[name] for name in ("weights", "layout", "studies")}
    training |= {"backbone": Path(training["backbone"]).name, "cleaning": config.cleaning}
    training["checkpoint_sha256"] = digest = sha256(checkpoint)
    return Description(
        id=f"mpo-{training['dataset']}-{training['stage']}-{digest[:8]}-{precision}",
        precision=precision,
        objectives=config.objectives,
        views=config.views,
        preprocessing=config.preprocessing,
        max_length=config.max_length,
        beam=beam,
        synthetic=origin["layout"] == "synthetic",
        training=training,
        vocabulary=config.vocabulary,
    )


def real_images(model: MPO, data: Path | None) -> tuple[np.ndarray, Loader]:
    """For int8: the pixels of some training studies, and a loader of some validation studies."""
    settings, config = model.origin["settings"], model.config
    source = data or Path(settings["data"])
    splits = load_dataset(settings["dataset"], source, views=config.views, sections=settings["sections"]).splits

    def some(split: str, count: int) -> Loader:
        studies = random.Random(0).sample(splits[split], min(count, len(splits[split])))
        return Loader(studies, pixel_reader(studies, config.views, config.preprocessing))

    calibration = some("train", CALIBRATION_STUDIES)
    return calibration.full_batch(range(len(calibration.studies)))[1], some("val", VALIDATION_STUDIES)


if __name__ == "__main__":
    main()
