"""Train MPO: first by likelihood (Eq. 7), then by multi-objective reinforcement learning (Eq. 14).

    python train.py --stage mle --dataset mimic
    python train.py --stage rl --dataset mimic
    torchrun --nproc-per-node 4 -- train.py --stage rl --dataset mimic

The parts, in order: settings, the MLE loss, the reward, the RL loss, the findings head's loss, validation, the loop.
The shapes are those of mpo.py, but here N is the number of samples for a study.
"""

import random
import time
from collections.abc import Iterable, Sequence
from contextlib import ExitStack, closing, nullcontext
from dataclasses import asdict, dataclass, fields
from functools import partial
from itertools import chain, cycle
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import click
import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

import mpo
from mpo import MPO, Memory, Samples
from rrg.cli import PATH, Command, device_option, section
from rrg.core import preference
from rrg.core.errors import UserError, log
from rrg.core.limits import MAX_TOKENS
from rrg.core.observations import NO_FINDING
from rrg.core.vocabulary import END
from rrg.data.naming import HELP
from rrg.data.splits import save_record
from rrg.data.studies import Dataset, Study
from rrg.metrics.clinical import example_scores
from rrg.metrics.details import detail_counts
from rrg.metrics.objectives import BLEU_ORDERS, CLINICAL, DETAIL, TEXT, external_reward
from rrg.metrics.overlap import bleu, bleu_counts, rouge_l
from rrg.reading.labelers import load_labeler
from rrg.training import dry_run, fitting
from rrg.training.batches import Batch, Data, jittered, mirrored_features, prepare_data, read_dataset
from rrg.training.flags import (
    AMOUNT,
    COUNT,
    DATA,
    MODEL,
    SCHEDULE,
    SHARE,
    STAGE,
    Preset,
    Values,
    flag,
    inherited,
    options,
    whole_number,
)
from rrg.training.monitor import Monitor
from rrg.training.processes import Ranks, has_bf16, join_ranks
from rrg.training.references import Pair, References, Text
from rrg.training.resume import fingerprints, load_state, resumed_model, save_state, saved_step, stop_requests
from rrg.training.run_folder import StageFolder, code_hash, locked, upgraded
from rrg.training.selection import Schedule, Scores, Selection, Validation
from rrg.training.start import starting_model, trained_with

# ---- Settings ----

BUILT_IN = (*TEXT, *CLINICAL, DETAIL)


@dataclass(frozen=True)
class Settings:
    """Each field is a flag, and is stored with the run. Its owner decides whether a later stage inherits it."""

    stage: str = flag("mle", ["mle", "rl"], "Likelihood (Eq. 7), then preference optimisation (Eq. 14).", "Required")
    dataset: str = flag("custom", ["synthetic", "iu", "mimic", "custom"], "Picks the preset.")

    data: str = flag("", str, "A folder or file, whose layout is detected.  [default: data/DATASET]", DATA)
    id_column: str = flag("", str, HELP["id_column"])
    image_column: str = flag("", str, HELP["image_column"])
    report_column: str = flag("", str, HELP["report_column"])
    image_root: str = flag("", str, HELP["image_root"])
    labels: str = flag("", str, "A table of images with labels and no report, which also train the findings head.")
    sections: str = flag("findings", ["findings", "impression", "both"], "The parts of a report to learn.")
    views: int = flag(1, whole_number(1, 2), "Images in a study.")
    frontal_only: bool = flag(True, bool, "Leave out a study whose first view is known to be lateral.")
    min_count: int = flag(3, COUNT, "The patients whose reports must have a normal sentence; without a head, a word.")
    max_length: int = flag(100, whole_number(2, MAX_TOKENS), "Tokens in a report. Only its findings can need more.")

    recipe: str = flag("default", ["default", "paper"], "paper follows every value that the paper states.", MODEL)
    small: bool = flag(False, bool, "Sizes and rates for a CPU: three stages of ResNet-18, and a width of 128.")
    findings: bool = flag(True, bool, "A head calls the findings, and a phrasebook words them.")
    indication: bool = flag(False, bool, "The model also reads the reason for the examination.")
    text: str = flag("clinical", ["clinical", "r2gen"], "r2gen is the field's cleaning, for comparable scores.")
    backbone: str = flag("resnet101", str, "A ResNet, a timm model, or a vision encoder's hub id or folder.")
    weights: str = flag("pretrained", str, "The backbone's: pretrained, random, a hub id or a file.")
    image_size: int = flag(0, whole_number(0, 2048), "The side of the model's input; 0 is the backbone's own.")
    backbone_depth: int = flag(0, whole_number(0), "Keep this many of its stages or blocks; 0 keeps all.")
    patch_grid: int = flag(0, whole_number(0), "Pool each view's patches to this many a side; 0 keeps all.")
    width: int = flag(512, whole_number(2, 8192), "Of the Transformer.")
    layers: int = flag(3, whole_number(1, 48), "In the encoder, and in the decoder.")
    heads: int = flag(8, COUNT, "Of every attention, PVF's too.")
    feed_forward: int = flag(512, whole_number(1, 32768), "The width inside a feed-forward block.")
    fusion: str = flag("pvf", ["pvf", "concat", "add", "mul", "none"], "How the preference joins the image.")

    objectives: str = flag("bleu1,detail_f1", str, f"{', '.join(BUILT_IN)}, radcliq, module:function.", STAGE)
    labeler: str = flag("rules", ["chexbert", "rules"], "Finds the 14 observations for the head and the rewards.")
    threshold: float = flag(0.0, click.FloatRange(0, 0.5), "The probability that a possible finding needs; 0 fits it.")
    alpha: float = flag(3.0, AMOUNT, "The scale of PVF's residual (Eq. 5).")
    batch_size: int = flag(16, COUNT, "Studies in one pass of one process.")
    accumulate: int = flag(1, COUNT, "Passes in an update.")
    freeze_backbone: bool = flag(False, bool, "Do not train the backbone, and cache its features on disk.")
    augment: bool = flag(True, bool, "Crop, tilt and shade at random while the backbone trains.")
    seed: int = flag(0, whole_number(0, 2**32 - 1), "Of the weights, the data order and the samples.")
    dropout: float = flag(0.1, SHARE, "MLE: in the Transformer.")
    patch_dropout: float = flag(0.5, SHARE, "MLE: on the embedded patches.")
    select: str = flag("loss", ["loss", "bleu4"], "MLE: the validation score that picks the best checkpoint.")
    interval: float = flag(0.1, float, "Preferences are drawn from this grid on the simplex.")
    samples: int = flag(4, whole_number(1, 64), "RL: reports sampled for a study (N in Eq. 14).")
    baseline: str = flag("others", ["greedy", "others"], "RL: the greedy report's reward, or the other samples' mean.")
    balance: bool = flag(True, bool, "RL: weigh each objective in units of its spread among the first samples.")
    kl: float = flag(0.0, AMOUNT, "RL: the weight of the divergence from the starting checkpoint.")

    epochs: int = flag(30, COUNT, "Passes over the training split, each followed by validation.", SCHEDULE)
    steps: int = flag(0, whole_number(0), "Train for this many updates instead; 0 goes by --epochs.")
    validate_every: int = flag(2000, COUNT, "Also validate after every so many updates.")
    patience: int = flag(5, whole_number(0), "Stop after so many validations without a better score; 0 never does.")
    lr: float = flag(5e-4, AMOUNT, "Adam's rate for all but the backbone. The default grows as --width shrinks.")
    backbone_lr: float = flag(1e-4, AMOUNT, "Adam's rate for the backbone.")
    lr_decay: float = flag(0.93, click.FloatRange(0, 1), "Multiplies both rates after each epoch.")
    warmup: int = flag(200, whole_number(0), "Updates over which the rates rise from zero.")


RL = {"epochs": 10, "lr": 1e-4, "backbone_lr": 1e-6, "lr_decay": 1.0, "warmup": 0}
PRESETS = {
    "iu": Preset(
        both={"views": 2, "max_length": 60, "batch_size": 8, "alpha": 3.0, "objectives": "bleu1,rouge_l"},
        mle={"epochs": 50, "lr_decay": 0.98},
        rl=RL | {"epochs": 30},
    ),
    "mimic": Preset(
        both={"min_count": 10, "max_length": 100, "batch_size": 32, "alpha": 0.5, "labeler": "chexbert"},
        mle={"epochs": 10, "lr_decay": 0.8, "warmup": 1000, "validate_every": 4000},
        rl=RL | {"epochs": 1, "validate_every": 500, "batch_size": 16},
    ),
    "custom": Preset(both={}, mle={}, rl=RL | {"epochs": 5, "lr_decay": 0.8}),
    "synthetic": Preset(
        both={"backbone": "resnet10", "weights": "random", "image_size": 64, "backbone_depth": 1, "patch_grid": 8}
        | {"width": 64, "layers": 2, "feed_forward": 128, "patch_dropout": 0.1, "alpha": 40.0}
        | {"max_length": 48, "min_count": 1, "patience": 0},
        mle={"epochs": 5, "lr": 5e-3, "backbone_lr": 3e-3, "lr_decay": 0.7, "warmup": 20},
        rl=RL | {"epochs": 2, "lr": 1.5e-4, "lr_decay": 0.9, "freeze_backbone": True},
    ),
}
SMALL = Preset(
    both={"backbone": "resnet18", "backbone_depth": 3, "patch_grid": 7, "max_length": 80}
    | {"width": 128, "layers": 2, "heads": 4, "feed_forward": 256},
    mle={"epochs": 10, "warmup": 50, "backbone_lr": 4e-4, "lr_decay": 0.85},
    rl={"freeze_backbone": True, "epochs": 4, "lr_decay": 0.6},
)
PAPER: Values = {"findings": False, "frontal_only": False, "balance": False, "baseline": "greedy", "select": "bleu4"}
PAPER_RL = {"lr": 1e-5, "backbone_lr": 1e-6}
PAPER_PRESETS = PRESETS | {
    "mimic": Preset(PRESETS["mimic"].both | {"batch_size": 6}, mle={"epochs": 30}, rl=RL | {"epochs": 3}),
    "synthetic": Preset(  # without a head, the decoder has to learn to see, and PVF to trade
        PRESETS["synthetic"].both,
        mle=PRESETS["synthetic"].mle | {"epochs": 12, "lr": 2e-3, "lr_decay": 0.85},
        rl=PRESETS["synthetic"].rl | {"epochs": 8},
    ),
}


def usual(given: Values) -> Values:
    """The settings that follow from the stage, the data set, the recipe, --small and the width."""
    stage, dataset, is_paper = given["stage"], given["dataset"], given.get("recipe") == "paper"
    values: Values = asdict(Settings()) | {"data": f"data/{dataset}"}
    if is_paper:
        values |= PAPER | {"objectives": "bleu1,f1", "patience": 0}
    values |= (PAPER_PRESETS if is_paper else PRESETS)[dataset].of(stage)
    if given.get("small"):
        values |= SMALL.of(stage)
    if dataset != "synthetic":  # the rates are for the usual width, and a narrower model needs more
        values["lr"] *= min(Settings.width / (values | given)["width"], 4)
        values |= PAPER_RL if is_paper and stage == "rl" else {}
    return values


def resolve(typed: Values, earlier: Values | None = None, stored: Values | None = None) -> Settings:
    """What is typed wins. Then come a resumed stage's `stored` settings, those of an `earlier` stage, and the usual."""
    if stored:
        given: Values = stored | ({"steps": 0} if "epochs" in typed else {}) | typed
    else:
        given = (inherited(Settings, earlier, usual(earlier), typed, PAPER) if earlier else {}) | typed
    values: Values = usual(given) | given
    if earlier and not stored and "max_length" not in given:  # other reports may be longer
        values["max_length"] = max(values["max_length"], earlier["max_length"])
    settings = Settings(**{field.name: values[field.name] for field in fields(Settings)})

    if ":" in settings.objectives and "objectives" not in typed:  # a stored name could be anyone's code
        raise UserError(
            f"only a function that you name is imported; if you trust it, pass --objectives {settings.objectives}"
        )
    if settings.width % settings.heads or settings.width % 2:
        raise UserError(f"--width {settings.width} must be even and a multiple of --heads {settings.heads}")
    if settings.stage == "rl" and settings.baseline == "others" and settings.samples < 2:
        raise UserError("--baseline others needs --samples 2 or more; with one sample use --baseline greedy")
    if typed.get("labels") and not settings.findings:
        raise UserError("--labels trains the findings head, which this recipe lacks; add --findings, or leave it out")
    return settings


class Stage(nn.Module):
    """The model with all that its losses need. They are a module's `forward`, as DistributedDataParallel requires."""

    def __init__(self, model: MPO, settings: Settings, start: Path | None = None) -> None:
        """Whatever cannot be loaded fails here, before the first step of either stage."""
        super().__init__()
        objectives, device = model.config.objectives, str(model.device)
        self.model, self.settings, self.is_rl = model, settings, settings.stage == "rl"
        self.is_clinical = bool(model.findings or set(objectives) & {*CLINICAL, DETAIL})
        self.trains_head = bool(model.findings) and not (self.is_rl and settings.freeze_backbone)
        uncertain = "positive" if model.phrasebook else "negative"  # a phrasebook names what is only possible
        self.references = References(
            model, load_labeler(settings.labeler if self.is_clinical else "rules", device), uncertain
        )
        self.reward = Reward(objectives, uncertain, device)
        self.grid = np.array(preference.grid(len(objectives), settings.interval), np.float32)
        self.start = MPO.load(start).to(device).requires_grad_(False) if start and self.is_rl and settings.kl else None

    def forward(self, batch: Batch) -> dict[str, Tensor]:
        """The loss and what is logged, summed over the studies."""
        model, studies = self.model, batch.studies
        (inputs, features), reasons = self.read(batch.inputs), indications(model, studies, hidden=0.2)
        if self.is_rl:
            sums = rl_loss(self, inputs, features, studies, reasons)
        else:
            sums = {"loss": mle_loss(self, features, studies, reasons) / self.references.usual_length}
        if self.trains_head:
            sums["head"] = head_loss(model, features, reasons, self.references.labels(studies))
            if batch.labelled:
                sums["head"] += head_loss(model, self.read(batch.labelled[0])[1], None, batch.labelled[1])
            sums["loss"] += sums["head"]
        return sums

    def train(self, mode: bool = True) -> "Stage":
        """RL has no dropout and fixed batch norms, so that samples, baseline and gradient come from one policy."""
        return super().train(mode and not self.is_rl)

    def read(self, inputs: Tensor) -> tuple[Tensor, Tensor]:
        """The inputs as they are augmented, and their features."""
        model, inputs = self.model, inputs.to(self.model.device, non_blocking=True)
        augments = self.settings.augment and not self.settings.freeze_backbone
        inputs, axes = jittered(inputs) if augments else inputs, []
        if augments and model.phrasebook and not self.is_rl:
            axes = [2, 3] if self.settings.weights == "random" else [3]  # a pretrained backbone knows which way is up
        with torch.autocast(model.device.type, torch.bfloat16, enabled=has_bf16(model.device)):
            return inputs, (mirrored_features(model, inputs, axes) if axes else model.features(inputs)).float()


def equal_weights(model: MPO, studies: int) -> Tensor:
    objectives = len(model.config.objectives)
    return torch.full((studies, 1, objectives), 1 / objectives, device=model.device)


def indications(model: MPO, studies: list[Study], hidden: float = 0.0) -> Tensor | None:
    """The reasons for the examinations. In training some are `hidden`, so that the model can also do without."""
    if not model.config.indication:
        return None
    kept = torch.rand(len(studies)) >= hidden
    return model.indication_ids([one.indication if keep else "" for one, keep in zip(studies, kept, strict=True)])


# ---- The MLE loss ----


def mle_loss(stage: Stage, features: Tensor, studies: list[Study], reasons: Tensor | None) -> Tensor:
    """Eq. 7, summed over the reports. The preference stays at equal weights, as nothing here gives it a meaning."""
    model, rng = stage.model, random.Random(int(torch.randint(2**31, ())))
    reports = [stage.references.target(study, rng) for study in studies]
    rows = [torch.tensor(model.vocabulary.encode(report, model.config.max_length)) for report in reports]
    targets = nn.utils.rnn.pad_sequence(rows, batch_first=True, padding_value=-1).to(model.device)
    logits = model(model.encode(features, equal_weights(model, len(studies)), reasons), targets.clamp(min=END))
    return F.cross_entropy(logits.flatten(0, 1), targets.flatten(), ignore_index=-1, reduction="sum")


# ---- The reward ----


class Reward:
    """r(Y) of Eq. 10. The steps' rewards of Eq. 8 and 9 add up to the whole report's, so only that is computed."""

    def __init__(self, objectives: Sequence[str], uncertain: str = "negative", device: str = "cpu") -> None:
        self.objectives, self.uncertain = objectives, uncertain
        self.external = {name: external_reward(name, device) for name in objectives if name not in BUILT_IN}
        self.usual: dict[str, list[float]] = {}  # a report's mean counts for each pooled F1, from the first samples
        self.scales = [1.0] * len(objectives)

    def __call__(self, pairs: Sequence[Pair], as_reported: bool = False) -> np.ndarray:
        """[reports, M]. `as_reported`, their means are the very scores that evaluate.py gives."""
        made, true = zip(*pairs, strict=True)
        scores = example_scores(np.array([one.findings for one in made]), np.array([one.findings for one in true]))
        for name, counts in self.counts(pairs).items():
            scores[name] = share_of_f1(counts, counts.mean(0) if as_reported else self.usual[name])
        for name, score in self.external.items():
            scores[name] = score([one.text for one in made], [one.text for one in true])

        def words(report: Text) -> list[str]:
            """In training the end counts as a word, or a report could gain by stopping in mid-sentence."""
            return report.tokens + ["<end>"] * (report.ended and not as_reported)

        if order := max(BLEU_ORDERS.get(name, 0) for name in self.objectives):
            counts = np.array([bleu_counts(words(pair.made), words(pair.true), order) for pair in pairs])
            if as_reported:
                counts[:] = counts.sum(0)
            scores.update(zip(BLEU_ORDERS, bleu(counts).T, strict=False))
        if "rouge_l" in self.objectives:
            scores["rouge_l"] = np.array([rouge_l(words(pair.made), words(pair.true)) for pair in pairs])
        return np.column_stack([scores[name] for name in self.objectives])

    def counts(self, pairs: Sequence[Pair]) -> dict[str, np.ndarray]:
        """For each F1 that pools all reports, [reports, 3]: the items that are shared, written, and true."""
        counts = {}
        if "abnormal_f1" in self.objectives:
            made = np.array([pair.made.findings[:NO_FINDING] for pair in pairs])
            true = np.array([pair.true.findings[:NO_FINDING] for pair in pairs])
            counts["abnormal_f1"] = np.column_stack([(made & true).sum(1), made.sum(1), true.sum(1)])
        if DETAIL in self.objectives:
            counts[DETAIL] = np.array([detail_counts(made.text, true.text, self.uncertain) for made, true in pairs])
        return counts

    def measure(self, pairs: Sequence[Pair], each: int, balance: bool) -> None:
        """From `each` samples of some studies. To `balance` brings each objective to BLEU-1's usual spread of 0.1.

        Otherwise the one that varies most would rule all mixtures.
        """
        self.usual = {name: counts.mean(0).tolist() for name, counts in self.counts(pairs).items()}
        if balance:
            spreads = np.sqrt(self(pairs).reshape(len(pairs) // each, each, -1).var(1, ddof=1).mean(0))
            self.scales = (0.1 / np.where(spreads > 0.01, spreads, 0.1)).tolist()


def share_of_f1(counts: np.ndarray, usual: Sequence[float]) -> np.ndarray:
    """The F1 of reports with the `usual` counts, plus what each report adds to it, to first order."""
    items = usual[1] + usual[2] or 1
    f1 = 2 * usual[0] / items
    return f1 + (2 * counts[:, 0] - f1 * (counts[:, 1] + counts[:, 2])) / items


# ---- The RL loss ----


def scalarise(p: np.ndarray, r: np.ndarray, settings: Settings) -> np.ndarray:
    """Eq. 10: the sum over the objectives of p_i r^i(Y)."""
    return (p * r).sum(-1)


def rl_loss(
    stage: Stage, inputs: Tensor, features: Tensor, studies: list[Study], reasons: Tensor | None
) -> dict[str, Tensor]:
    model, settings, start = stage.model, stage.settings, stage.start
    p = stage.grid[torch.randint(len(stage.grid), (len(studies), 1)).numpy()]  # [B, 1, M]: one for each study
    weights = torch.from_numpy(p).to(model.device)
    memory = model.encode(features, weights, reasons)

    def earned(reports: Samples) -> tuple[np.ndarray, np.ndarray]:
        """The weighted reward [B, N], and each objective's [B, N, M]."""
        r = stage.reward(stage.references.pair(reports.ids.tolist(), studies)).reshape(len(studies), -1, p.shape[2])
        return scalarise(p, r * stage.reward.scales, settings), r

    samples = model.sample(memory, settings.samples)  # Y, drawn from the policy
    reward, r = earned(samples)
    if settings.baseline == "greedy":
        b, _ = earned(model.sample(memory, 1, greedy=True))
    else:
        b = (reward.sum(1, keepdims=True) - reward) / (settings.samples - 1)
    advantage = torch.from_numpy(reward - b).flatten().float().to(model.device)  # Eq. 13

    at_start = None
    if start:
        weights = weights if start.config.objectives == model.config.objectives else equal_weights(start, len(studies))
        at_start = start.encode(start.features(inputs), weights, reasons)
    log_policy, kl = log_likelihoods(stage, samples, memory, at_start) / settings.samples
    loss = -(advantage * log_policy).sum() + settings.kl * kl.sum()  # the first term's gradient is Eq. 14

    logged = {"reward": scalarise(p, r, settings), "shaped_reward": reward}
    logged |= zip(model.config.objectives, np.moveaxis(r, 2, 0), strict=True)
    sums = {name: torch.tensor(values.mean(1).sum()).float() for name, values in logged.items()}
    return {"loss": loss, "kl": kl.sum(), "entropy": -log_policy.sum()} | sums  # of a whole report, in nats


def log_likelihoods(stage: Stage, samples: Samples, memory: Memory, at_start: Memory | None) -> Tensor:
    """Each sample's log pi(Y), and its divergence from the start: [2, B*N].

    Samples of like length are scored together, or most of the work would go into padding.
    """
    torch.clear_autocast_cache()  # the weights that were cast for sampling carry no gradient
    drawn = F.pad(samples.ids[:, :-1] != END, (1, 0), value=True)  # the tokens up to the first END, and that too
    lengths, sums = drawn.sum(1), torch.zeros(2, len(drawn), device=drawn.device)
    for rows in lengths.argsort(stable=True).chunk(4):
        longest = int(lengths[rows[-1]])
        ids, counted = samples.ids[rows, :longest], drawn[rows, :longest]
        allowed = None if samples.allowed is None else samples.allowed[rows, :longest]
        log_probs = stage.model.policy(stage.model(memory.select(rows, len(drawn)), ids), allowed)  # [rows, T, words]
        sums[0, rows] = (log_probs.gather(2, ids[..., None])[..., 0] * counted).sum(1)
        if stage.start and at_start:
            before = stage.model.policy(stage.start(at_start.select(rows, len(drawn)), ids), allowed)
            sums[1, rows] = ((log_probs.exp() * (log_probs - before)).sum(2) * counted).sum(1)
    return sums


# ---- The findings head's loss, which the paper does not have ----


def head_loss(model: MPO, features: Tensor, reasons: Tensor | None, labels: np.ndarray) -> Tensor:
    """Whether each finding is there and, where its report says so, its side, zone and size.

    The head's two verdicts are trained apart, or its look at the whole chest would leave its maps little to learn.
    """
    verdicts, details, _ = model.findings(features, reasons)
    true = torch.from_numpy(labels[:, : verdicts.shape[1], : 1 + details.shape[2]]).float().to(features.device)
    there, codes = true[..., :1].expand_as(verdicts), true[..., 1:].long().flatten()
    loss = F.binary_cross_entropy_with_logits(verdicts, there.nan_to_num(), ~there.isnan(), reduction="sum")
    loss = loss / verdicts.shape[2] + F.cross_entropy(
        details.flatten(0, 2), codes - 1, ignore_index=-1, reduction="sum"
    )
    return loss / 4  # so that it leads what the backbone learns, and leaves the decoder its share of the gradient


# ---- Validation ----


@torch.no_grad()
def prepare(stage: Stage, data: Data, ranks: Ranks) -> None:
    """What is fitted before a stage's first step. For RL, that is the reward, on eight samples of 128 studies."""
    model, pairs = stage.train().model, []  # the batch norms as the first step will have them
    fitting.centre(model, data.train.images)
    if stage.is_rl:
        calibrate(stage, data, ranks)  # first, as the thresholds decide what the samples say
        torch.manual_seed(stage.settings.seed)
        for features, studies in data.train.features(model, 16, every=-(-len(data.train.labels) // 128)):
            memory = model.encode(features, equal_weights(model, len(studies)), indications(model, studies))
            pairs += stage.references.pair(model.sample(memory, 8).ids.tolist(), studies)
        stage.reward.measure(pairs, each=8, balance=stage.settings.balance)


def calibrate(stage: Stage, data: Data, ranks: Ranks) -> None:
    if stage.eval().model.findings and ranks.first:
        fitting.calibrate(stage.model, data.val, data.train.labels, stage.settings.threshold)
    ranks.share(stage.model)


@torch.no_grad()
def validate(stage: Stage, data: Data, ranks: Ranks) -> Validation:
    """Calibrate the findings head on the validation split, and score the model there."""
    data = data._replace(val=data.val.remembered(stage.eval().model))
    calibrate(stage, data, ranks)
    model, scorer = stage.model, validate_rl if stage.is_rl else validate_mle
    score, scores, _ = scorer(stage, data.val.features(model, 32, ranks.rank, ranks.count), ranks)
    if not np.isfinite(score):
        raise UserError("the validation score is not finite; the last good state is kept; go on at a lower --lr")
    corners = preference.grid(len(model.config.objectives), 1)
    shown = write(stage, *next(data.val.features(model, 4)), corners)
    drafts = [f"At {p}: {made.text} (True: {true.text})" for (made, true), p in zip(shown, cycle(corners))]
    return Validation(float(score), {name: float(value) for name, value in scores.items()}, drafts)


def write(stage: Stage, features: Tensor, studies: list[Study], grid: Sequence[Sequence[float]]) -> list[Pair]:
    """Each study's report at each preference, by beam search."""
    model = stage.model
    reasons = [study.indication for study in studies] if model.config.indication else None
    found = model.generate(features, grid, indications=reasons)
    ids = [[*one.ids, END] if one.finished else [*one.ids] for one in chain(*found)]
    return stage.references.pair(ids, studies)


def validate_mle(stage: Stage, batches: Iterable[tuple[Tensor, list[Study]]], ranks: Ranks) -> Validation:
    """The training loss, with the head's; or BLEU-4."""
    model, sums, pairs = stage.model, [], []
    torch.manual_seed(0)  # the same targets each time
    for features, studies in batches:
        reasons = indications(model, studies)
        loss = mle_loss(stage, features, studies, reasons).item() / stage.references.usual_length
        head = head_loss(model, features, reasons, stage.references.labels(studies)).item() if model.findings else 0
        sums.append([loss + head, head, len(studies)])
        if stage.settings.select == "bleu4":
            pairs += write(stage, features, studies, [preference.uniform(len(model.config.objectives))])
    loss, head, count = np.sum(ranks.joined(sums), axis=0)
    scores = {"loss": loss / count} | ({"head": head / count} if head else {})
    if stage.settings.select == "bleu4":
        scores["bleu4"] = Reward(["bleu4"])(ranks.joined(pairs), as_reported=True).mean()
    return Validation(scores.get("bleu4", -scores["loss"]), scores)


def validate_rl(stage: Stage, batches: Iterable[tuple[Tensor, list[Study]]], ranks: Ranks) -> Validation:
    """The reward that is trained on, averaged over the 0.5 grid; and each objective as reported, at its own corner."""
    objectives, settings = stage.model.config.objectives, stage.settings
    grid = preference.grid(len(objectives), 0.5)
    pairs = ranks.joined([pair for batch in batches for pair in write(stage, *batch, grid)])
    p, columns = np.array(grid), [pairs[index :: len(grid)] for index in range(len(grid))]
    r = np.array([stage.reward(column, as_reported=True).mean(0) for column in columns])  # [P, M]
    scores = {
        "shaped_reward": scalarise(p, r * stage.reward.scales, settings).mean(),
        "reward": scalarise(p, r, settings).mean(),
        **{name: r[p[:, index].argmax(), index] for index, name in enumerate(objectives)},
        "length": np.mean([len(pair.made.tokens) for pair in pairs]),
        "distinct_reports": len({pair.made.text for pair in pairs}),
    }
    return Validation(scores["shaped_reward"], scores)


# ---- The loop ----


class Trainer:
    """The same for both stages, and for any number of processes."""

    def __init__(self, stage: Stage, ranks: Ranks) -> None:
        self.stage, self.model, self.settings, self.ranks = stage, stage.model, stage.settings, ranks
        is_wide = self.model.config.width >= 256  # on a CPU, a narrower Transformer gains nothing by bf16
        self.mixed_precision = has_bf16(ranks.device) and (ranks.device.type == "cuda" or is_wide)
        torch.backends.cudnn.benchmark = True
        torch.backends.cuda.enable_cudnn_sdp(False)  # it builds a plan for each shape, and reports come in all lengths
        backbone = self.model.extractor.requires_grad_(not self.settings.freeze_backbone)
        backbone.to(memory_format=torch.channels_last)  # type: ignore[call-overload]
        self.model.fusion.requires_grad_(stage.is_rl)  # at equal weights it would only learn to ignore the preference
        self.parallel = ranks.parallel(stage)
        rest = [value for name, value in self.model.named_parameters() if not name.startswith("extractor.")]
        groups = [{"params": list(backbone.parameters())}, {"params": rest}]
        self.optimizer = torch.optim.Adam(groups, betas=(0.9, 0.98), fused=True)

    def update(self, batch: Batch, step: int, epoch: int) -> Scores:
        """One step of Adam on this rank's share of a batch. Returns the means over the whole batch."""
        settings, ranks, studies = self.settings, self.ranks, len(batch.studies)
        torch.manual_seed(int(np.random.SeedSequence([settings.seed, step, ranks.rank]).generate_state(1)[0]))
        scale = min(1, step / max(1, settings.warmup)) * settings.lr_decay**epoch
        for group, rate in zip(self.optimizer.param_groups, (settings.backbone_lr, settings.lr), strict=True):
            group["lr"] = scale * rate

        self.stage.train()
        totals: dict[str, Tensor] = {}
        for start in range(0, studies, settings.batch_size):
            stop = start + settings.batch_size
            with self.parallel.no_sync() if self.parallel and stop < studies else nullcontext():
                with torch.autocast(ranks.device.type, torch.bfloat16, enabled=self.mixed_precision):
                    sums = (self.parallel or self.stage)(batch.part(slice(start, stop)))
                (sums["loss"] / studies).backward()
            totals = {name: totals.get(name, 0) + value.detach().to(ranks.device) for name, value in sums.items()}

        norm = nn.utils.clip_grad_norm_(self.model.parameters(), 1.0)
        means = ranks.total(torch.stack([*totals.values(), norm * studies])) / (studies * ranks.count)
        if not means.isfinite().all():
            raise UserError(f"the loss is not finite at step {step}; the last good state is kept; try a lower --lr")
        self.optimizer.step()
        self.optimizer.zero_grad()
        return dict(zip([*totals, "gradient_norm"], means.tolist(), strict=True)) | {"lr": scale * settings.lr}

    def fit(self, data: Data, selection: Selection, done: int, marks: dict[str, str], save_every: float) -> None:
        """From update `done` to the last. The first process alone writes."""
        stage, model, ranks, folder, schedule = self.stage, self.model, self.ranks, selection.folder, selection.schedule

        def select(step: int) -> bool:
            """Validate, and say whether to go on."""
            validation = validate(stage, data, ranks)
            if ranks.first:
                monitor.validated(step, validation.scores, validation.drafts, best=selection.offer(step, validation))
            return not any(ranks.joined([ranks.first and selection.has_stalled(step)]))

        if not (done and "reward" in (record := folder.read_record())):
            prepare(stage, data, ranks)
            record = {"reward": {"usual": stage.reward.usual, "scales": stage.reward.scales}}
        stage.reward.usual, stage.reward.scales = record["reward"]["usual"], record["reward"]["scales"]
        if ranks.first:
            folder.note(reward=record["reward"])
        if done:
            selection.recall(lambda: validate(stage, data, ranks), ranks)
            load_state(folder.state, model, self.optimizer)
            if selection.has_stalled(done):
                log.info("%s stopped for want of a better score; only more --patience extends it", folder.path)
                return
            log.info("resuming %s after step %d of %d", folder.path, done, schedule.steps)

        saved_at = time.monotonic()
        with stop_requests() as stops, ExitStack() as closer:
            if ranks.first:
                monitor = closer.enter_context(closing(Monitor(folder.path, done, schedule.steps)))
            if not done and folder.initial.exists():
                select(0)
            steps = range(done, schedule.steps)
            batches = data.batches(schedule.batch, self.settings.seed, steps, ranks, stage.trains_head)
            for step, batch in enumerate(batches, start=done + 1):
                means = self.update(batch, step, epoch=(step - 1) // schedule.per_epoch)
                if ranks.first:
                    monitor.trained(step, means)
                goes_on = select(step) if schedule.is_regular(step) else True
                stopping = bool(ranks.total(torch.tensor(len(stops))))
                is_due = schedule.is_regular(step) or step == schedule.steps or time.monotonic() - saved_at > save_every
                if ranks.first and (is_due or stopping):
                    save_state(folder.state, model, self.optimizer, step, marks)
                    saved_at = time.monotonic()
                if not goes_on:
                    log.info("stopping after step %d: %d validations were no better", step, schedule.patience)
                    return
                if stopping and step < schedule.steps:
                    ranks.wait()
                    log.info("stopped and saved after step %d; the same command resumes", step)
                    raise SystemExit(128 + max(stops, default=15))
            if not schedule.is_regular(schedule.steps):  # after the state is saved, as validation also calibrates
                select(schedule.steps)


def new_trainer(
    settings: Settings, dataset: Dataset, start: Path | None, ranks: Ranks, resumed: StageFolder | None = None
) -> Trainer:
    torch.manual_seed(settings.seed)
    if resumed:
        model = resumed_model(resumed, resumed.read_record()["settings"], dataset)
    else:
        model = starting_model(asdict(settings), dataset, start)
    model.origin |= {"settings": asdict(settings), "layout": dataset.layout, "studies": len(dataset.splits["train"])}
    if model.findings and not model.phrasebook:
        log.warning("this earlier model has no phrasebook; an MLE stage with --init and another --run gives it one")
    return Trainer(Stage(model.to(ranks.device), settings, start), ranks)


def cost_of(trainer: Trainer, dataset: Dataset, schedule: Schedule, threads: int | None) -> str:
    """--dry-run."""
    stage, ranks = trainer.stage, trainer.ranks
    with TemporaryDirectory() as scratch:
        cache, most = Path(ranks.joined([scratch])[0]), max(dry_run.STUDIES, dry_run.STEPS * schedule.batch)
        data = prepare_data(asdict(stage.settings), dataset, stage.model, stage.references, cache, ranks, threads, most)
        batches = data.batches(schedule.batch, 0, range(dry_run.STEPS), ranks, stage.trains_head)
        begin, check = (partial(part, stage, data, ranks) for part in (prepare, validate))
        update = partial(trainer.update, step=1, epoch=0)
        return dry_run.estimate(begin, update, check, batches, stage.model, data, dataset, schedule)


def run_stage(
    ranks: Ranks,
    overwrite: bool,
    download: bool,
    dry: bool,
    save_every: float,
    run: Path | None = None,
    init: Path | None = None,
    cache: Path | None = None,
    threads: int | None = None,
    **typed: Any,
) -> None:
    run = run or Path("runs", typed["dataset"])
    folder = StageFolder(run / typed["stage"])
    before = folder.read_record() if folder.started and not overwrite else {}
    start = folder.starting_checkpoint(init, resuming=bool(before))
    earlier = trained_with(start) if start else None
    settings = resolve(typed, earlier and upgraded(earlier), before.get("settings"))
    stored = asdict(settings) | {"processes": ranks.count}

    with locked(run) if ranks.first and not dry else nullcontext():
        changes = folder.changes(stored) if before else {}
        if before.get("finished") and not folder.is_extended_by(changes):
            log.info("%s is already finished; more --epochs extend it, and --overwrite trains it again", folder.path)
            return

        # All that can be missing is found here, before anything of an earlier run is touched.
        source = (before["settings"], folder.path) if before else (earlier, start.parent) if start and earlier else None
        dataset = read_dataset(stored, source, download, ranks)
        schedule = Schedule(stored, len(dataset.splits["train"]))
        trainer = new_trainer(settings, dataset, start, ranks, folder if before and folder.state.exists() else None)
        model, references = trainer.model, trainer.stage.references
        if dry:
            click.echo(cost_of(trainer, dataset, schedule, threads))
            return
        data = prepare_data(stored, dataset, model, references, cache or run / "features", ranks, threads)
        code, marks = code_hash(Path(__file__), Path(mpo.__file__)), fingerprints(data)
        done = saved_step(folder, dataset, marks, schedule.steps) if before else 0

        if ranks.first:
            if before:
                folder.reopen(stored, changes, done)
            else:
                folder.open(stored, start, code)
            save_record(folder.path, dataset, data.labelled.images.studies if data.labelled else ())
        ranks.wait()
        selection = Selection(folder, schedule, model, data, code)
        trainer.fit(data, selection, done, marks, save_every)
        data.warn_of_skipped()
        if ranks.first:
            selection.compare_with_start()
            folder.note(finished=True)
        ranks.wait()
        log.info("finished: the best checkpoint is %s", folder.best)


@click.command(cls=Command)
@options(Settings, PRESETS)
@section("The run")
@click.option("--run", type=PATH, help="The run folder.  [default: runs/DATASET]")
@click.option("--init", type=PATH, help="The checkpoint or run to start from.  [default for rl: this run's MLE stage]")
@click.option("--overwrite", is_flag=True, help="Discard this stage of the run, and start it again.")
@click.option("--dry-run", "dry", is_flag=True, help="Check the inputs and print the stage's cost. Stores nothing.")
@click.option("--download", is_flag=True, help="First fetch IU X-Ray from the U.S. National Library of Medicine.")
@click.option("--cache", type=PATH, help="For labels and a frozen backbone's features.  [default: RUN/features]")
@click.option("--save-every", type=click.FloatRange(min=0), default=300, help="Seconds between resumable states.")
@click.option("--threads", type=COUNT, help="That read images, in each process.  [default: up to 8]")
@device_option
def main(device: str, **given: Any) -> None:
    """Train one stage of MPO. The same command again resumes it, and more --epochs or --steps extend it.

    A setting that is left out comes from the data set's preset, the recipe or the starting checkpoint.
    """
    with join_ranks(device) as ranks:
        run_stage(ranks, **{name: value for name, value in given.items() if value is not None})


if __name__ == "__main__":
    main()
