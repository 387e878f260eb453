"""Export a trained model to ONNX, and refuse to leave one that differs from PyTorch.

    python export.py --run runs/mimic
    python export.py --run runs/mimic --out model-int8 --precision int8

docs/export.md is the contract of what is written.
"""

import atexit
import gc
import hashlib
import random
from dataclasses import replace
from pathlib import Path

import click
import numpy as np
import torch

import mpo
from mpo import MPO
from rrg.cli import PATH, Command, beam_option, section
from rrg.core.errors import UserError, log
from rrg.core.files import write_bytes, write_text
from rrg.core.folders import atomic_folder
from rrg.core.phrasebook import FINDINGS
from rrg.core.preference import uniform
from rrg.core.search import Stepper, beam_search
from rrg.data import synthetic
from rrg.data.loader import Loader, pixel_reader
from rrg.data.naming import Naming, naming_options
from rrg.data.runs import held_out, load_run_dataset
from rrg.data.tables import read_text
from rrg.evaluation.checkpoint import describe
from rrg.exporting.assembly import two_graphs, with_search
from rrg.exporting.card import model_card, scores_of, terms
from rrg.exporting.checks import check_int8
from rrg.exporting.folder import complete, made_up_indications
from rrg.exporting.precision import to_fp16, to_int8
from rrg.exporting.preprocess_graph import preprocess_graph
from rrg.exporting.tracing import Parts, trace_parts
from rrg.reading import phrases
from rrg.reading.phrasebook import printed, signed_off
from rrg.reading.text import readable
from rrg.runtime import exported, runner
from rrg.runtime.exported import PHRASEBOOK, Description
from rrg.training.run_folder import find_checkpoint

# The largest difference from PyTorch. int8 is judged on validation studies instead.
TOLERANCES = {
    "a log-probability": {"fp32": 2e-3, "fp16": 0.25},
    "a finding or the unfamiliarity": {"fp32": 2e-3, "fp16": 0.02},
}
PRECISIONS = ("fp32", "fp16", "int8")
CALIBRATION_STUDIES, VALIDATION_STUDIES = 64, 500
TOLD = ("dataset", "stage", "recipe", "labeler", "backbone", "cleaning", "checkpoint_sha256", "sections", "max_length")


@click.command(cls=Command)
@section("The export")
@click.option("--run", type=PATH, required=True, help="A run folder, a stage's folder or a checkpoint.")
@click.option("--out", type=PATH, default="model", help="The folder to write. An earlier export there is replaced.")
@click.option("--phrasebook", type=PATH, help="An export's phrasebook.txt, less the sentences that are struck from it.")
@click.option("--findings", is_flag=True, help="Refuse a model that has no findings head. One that has it exports it.")
@click.option("--maps", is_flag=True, help="The same for the findings' maps.")
@click.option("--precision", type=click.Choice(PRECISIONS), default="fp32", help="fp16 for GPUs, int8 for CPUs.")
@beam_option
@section("For int8")
@click.option("--allow-loss", is_flag=True, help="Export even if it loses more than 0.02 on validation.")
@click.option("--data", type=PATH, help="The images to calibrate and compare on.  [default: the run's]")
@naming_options
def main(
    run: Path,
    out: Path,
    phrasebook: Path | None,
    findings: bool,
    maps: bool,
    precision: str,
    beam: int,
    allow_loss: bool,
    data: Path | None,
    naming: Naming,
) -> None:
    """Write the encoder, the decoder step, and one self-contained graph with a search of width --beam."""
    checkpoint = find_checkpoint(run)
    model = with_sentences(MPO.load(checkpoint), phrasebook)
    model.bar_placeholders()
    description = describe_export(model, checkpoint, precision, beam, bool(phrasebook))
    if (findings and not description.observations) or (maps and not description.maps):
        lacking = "maps" if description.observations else "findings head"
        raise UserError(f"{checkpoint} has no {lacking}; leave the flag out, or train again with the default recipe")
    exported.check_replaceable(out, description.synthetic)
    if not phrasebook and exported.is_reviewed(out):
        raise UserError(f"{out / PHRASEBOOK} has been reviewed; keep it with --phrasebook, or choose another --out")
    if precision == "int8":
        calibration, validation = real_images(model, checkpoint, data, naming)
    log.info("tracing the graphs")
    parts = trace_parts(model)

    with atomic_folder(out) as folder:  # `out` changes only once everything is written and checked
        graphs = write_graphs(folder, parts, description)
        checks = check_against_pytorch(model, graphs, "fp32", beam)
        if precision == "fp16":
            graphs = write_graphs(folder, to_fp16(parts), description)
            checks |= check_against_pytorch(model, graphs, "fp16", beam)
        elif precision == "int8":
            log.info("calibrating on %d training studies", len(calibration))
            exact, graphs = graphs, write_graphs(folder, to_int8(parts, calibration), description)
            checks |= check_int8(exact, graphs, validation, description, allow_loss)
        write_bytes(folder / exported.PREPROCESS, preprocess_graph(description.preprocessing).SerializeToString())
        if model.phrasebook:
            write_text(folder / PHRASEBOOK, "".join(f"{printed(one)}\n" for one in model.config.phrasebook))
        listed = [f"- {name}: {value:.4g}" for name, value in checks.items()]
        complete(folder, graphs, description, model_card(description, scores_of(checkpoint, description), listed))
    log.info("\n".join(listed))
    log.info("wrote %s to %s", description.id, out)


def with_sentences(model: MPO, listed: Path | None) -> MPO:
    """The model with just those sentences that its head can call for, and that are `listed`."""
    if not model.phrasebook:
        if listed:
            raise UserError("this model has no phrasebook; train it with the default recipe, or leave out --phrasebook")
        return model
    book = model.config.phrasebook
    gives = dict(zip(FINDINGS, model.findings.detail_slope[..., 0].numpy() != 0, strict=True))
    if listed:  # a spreadsheet quotes some lines, and may add empty cells
        book = signed_off(book, [line.strip(' \t",;') for line in read_text(listed).splitlines()], listed)
    book = tuple(one for one in book if not one.states or all(gives[one.states] >= np.sign(one.details)))
    fewer = model.altered(with_head=True, phrasebook=book)
    fewer.load_state_dict(model.state_dict())
    return fewer.eval()


def describe_export(model: MPO, checkpoint: Path, precision: str, beam: int, is_reviewed: bool) -> Description:
    """An export travels, so it tells only some of the settings."""
    own, origin = describe(model, checkpoint, beam), model.origin
    if "settings" not in origin:
        raise UserError(f"{checkpoint} does not say how it was trained; export a checkpoint of train.py")
    if beam > len(model.vocabulary):
        raise UserError(f"--beam {beam} is more than the model's {len(model.vocabulary)} tokens; use a smaller one")
    training = {name: (own.training | origin)[name] for name in (*TOLD, "weights", "layout", "studies")}
    training |= {
        "backbone": Path(training["backbone"]).name,
        "terms": terms(origin),
        "urgent": origin.get("urgent", {}),
        "frontal_only": own.training.get("frontal_only", False),
        "held_out": held_out(own.training, checkpoint),
    }
    name = f"mpo-{training['dataset']}-{training['stage']}-{training['checkpoint_sha256'][:8]}-{precision}"
    if is_reviewed:
        training["phrasebook_sha256"] = hashlib.sha256(repr(model.config.phrasebook).encode()).hexdigest()
        name += f"-{training['phrasebook_sha256'][:8]}"
    patterns = ("|".join(filter(None, [phrases.FINDINGS[one], phrases.PARTS.get(one)])) for one in own.observations)
    return replace(
        own,
        id=name,
        precision=precision,
        training=training,
        spelling=tuple(readable(["X", token]).removeprefix("X") for token in own.vocabulary),
        prior_study=phrases.COMPARES,
        phrases=tuple(patterns) if own.maps else (),
    )


def write_graphs(folder: Path, parts: Parts, description: Description) -> runner.Runner:
    encoder, decoder = two_graphs(parts)
    write_bytes(folder / exported.ENCODER, encoder.SerializeToString())
    write_bytes(folder / exported.DECODER, decoder.SerializeToString())
    write_bytes(folder / exported.WHOLE, with_search(encoder, decoder, description).SerializeToString())
    return runner.Runner(folder, "cpu")


class Lockstep:
    """Two decoders in one search, with their largest difference. Both are fed the first one's choice of tokens."""

    def __init__(self, expected: Stepper, actual: Stepper) -> None:
        self.expected, self.actual, self.difference = expected, actual, 0.0

    def step(self, tokens: np.ndarray, parents: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        log_probs, ids = self.expected.step(tokens, parents)
        if not np.isfinite(log_probs).all():
            raise UserError("the checkpoint computes NaN or infinity, so nothing was written; its training diverged")
        other_log_probs, other_ids = self.actual.step(tokens, parents)
        # A token that is missing from the other's candidates is at best as likely as the last of them.
        matches = ids[:, :, None] == other_ids[:, None, :]
        others = np.where(matches, other_log_probs[:, None, :], other_log_probs[:, None, -1:]).max(axis=2)
        self.difference = np.abs(log_probs - others).max(where=log_probs > -10, initial=self.difference)
        return log_probs, ids

    def keep(self, images: np.ndarray) -> None:
        self.expected.keep(images)
        self.actual.keep(images)


@torch.no_grad()
def check_against_pytorch(model: MPO, graphs: runner.Runner, precision: str, beam: int) -> dict[str, float]:
    """Compare whole searches on drawn studies: one at equal weights, then three at every corner."""
    config, rng = model.config, random.Random(1)
    size, objectives = config.preprocessing.size, len(config.objectives)
    drawn = [synthetic.draw(synthetic.choose_findings(rng), size, rng) for _ in range(3 * config.views)]
    pixels = torch.from_numpy(np.array(drawn).reshape(3, config.views, size, size))
    indications = model.indication_ids(made_up_indications(config.vocabulary, config.indication))

    searches = []
    for studies, weights in ((1, np.array([uniform(objectives)])), (3, np.eye(objectives))):
        theirs = runner.Stepper(graphs, pixels[:studies].numpy(), weights, indications[:studies].numpy())
        ours = mpo.Stepper(model, pixels[:studies], weights.tolist(), indications[:studies])
        if model.phrasebook and precision != "fp32":  # rounding may tip a call, which the probabilities' check bounds
            ours.memory = ours.memory._replace(brief=torch.tensor(theirs.memory["brief"].numpy()))
        both = Lockstep(ours, theirs)
        beam_search(both, studies, len(weights), beam, model.longest)
        searches.append(both.difference)
    differences = {"a log-probability": float(np.max(searches))}
    if theirs.seen:
        seen, gaps = model.see(model.features(pixels), torch.ones(3, 1, objectives), indications), []
        for name in theirs.seen.keys() - {"calls"}:
            pair = torch.stack([seen[name], torch.tensor(theirs.seen[name])])
            expected, found = pair.sigmoid() if name == "maps" else pair
            gaps.append(((found - expected).abs() / expected.clamp(min=1)).max())
        differences["a finding or the unfamiliarity"] = torch.stack(gaps).max().item()

    for what, difference in differences.items():
        if not difference <= TOLERANCES[what][precision]:  # NaN fails too
            raise UserError(
                f"the {precision} graphs differ from PyTorch by {difference:.2g} in {what}, more than "
                f"{TOLERANCES[what][precision]}, so nothing was written; try --precision fp32 or another onnxruntime"
            )
    return {f"{precision} against PyTorch, largest difference of {what}": x for what, x in differences.items()}


def real_images(model: MPO, checkpoint: Path, data: Path | None, naming: Naming) -> tuple[np.ndarray, Loader]:
    """For int8: the pixels of some training studies, and a loader of some validation studies."""
    config = model.config
    splits = load_run_dataset(model.origin["settings"] | {"views": config.views}, checkpoint, data, naming).splits

    def some(split: str, count: int) -> Loader:
        studies = random.Random(0).sample(splits[split], min(count, len(splits[split])))
        return Loader(studies, pixel_reader(studies, config.views, config.preprocessing))

    calibration = some("train", CALIBRATION_STUDIES)
    return calibration.full_batch(range(len(calibration.studies)))[1], some("val", VALIDATION_STUDIES)


if __name__ == "__main__":
    gc.set_threshold(1_000_000)  # or seconds go into sweeping what the tracer makes, as it runs and at exit
    atexit.register(gc.freeze)
    main()
