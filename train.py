"""Train MPO: first by likelihood (Eq. 7), then by multi-objective reinforcement learning (Eq. 14).

    python train.py --stage mle --dataset mimic
    python train.py --stage rl --dataset mimic
    torchrun --nproc-per-node 4 -- train.py --stage rl --dataset mimic

The parts, in order: settings, the MLE loss, the reward, the RL loss, what the default recipe adds, validation, the
loop. The shapes are those of mpo.py; N is the number of samples for a study.
"""

import copy
import time
from collections.abc import Iterable, Sequence
from contextlib import ExitStack, closing, nullcontext
from dataclasses import asdict, dataclass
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

from mpo import MPO, Memory
from rrg.cli import PATH, Command, device_option, option_name, section
from rrg.core import preference
from rrg.core.errors import UserError, log
from rrg.core.limits import MAX_TOKENS
from rrg.core.observations import NO_FINDING
from rrg.core.vocabulary import END
from rrg.data.naming import HELP
from rrg.data.splits import save_record
from rrg.data.studies import Dataset, Study
from rrg.metrics.clinical import example_scores
from rrg.metrics.details import detail_counts, opposite_sides
from rrg.metrics.flaws import flaws
from rrg.metrics.objectives import BLEU_ORDERS, CLINICAL, DETAIL, TEXT, external_reward
from rrg.metrics.overlap import bleu, bleu_counts, rouge_l
from rrg.reading.facts import compares_with_prior
from rrg.reading.labelers import load_labeler
from rrg.training import dry_run, fitting, rehearsal
from rrg.training.batches import Batch, Data, jittered, mirrored_features, prepare_data, read_dataset
from rrg.training.flags import AMOUNT, COUNT, SHARE, Preset, flag, inherited, options, whole_number
from rrg.training.lessons import described, lesson, with_fewer_denials
from rrg.training.monitor import Monitor
from rrg.training.processes import Ranks, join_ranks
from rrg.training.references import Pair, References, Text
from rrg.training.resume import code_hash, fingerprints, load_state, save_state, saved_step, stop_requests
from rrg.training.run_folder import StageFolder, locked
from rrg.training.selection import Schedule, Scores, Selection, Validation
from rrg.training.start import starting_model, trained_with

# ---- Settings ----

BUILT_IN = (*TEXT, *CLINICAL, DETAIL)


@dataclass(frozen=True)
class Settings:
    """Each field is a flag, and is stored with the run. A `heading` starts a group in --help."""

    stage: str = flag("mle", ["mle", "rl"], "Likelihood (Eq. 7), then preference optimisation (Eq. 14).", "Method")
    dataset: str = flag("custom", ["synthetic", "iu", "mimic", "custom"], "Picks the preset.")
    recipe: str = flag("default", ["default", "paper"], "paper follows every value that the paper states.")

    data: str = flag("", str, "A folder or file, whose layout is detected.  [default: data/DATASET]", "Data")
    id_column: str = flag("", str, HELP["id_column"])
    image_column: str = flag("", str, HELP["image_column"])
    report_column: str = flag("", str, HELP["report_column"])
    image_root: str = flag("", str, HELP["image_root"])
    sections: str = flag("findings", ["findings", "impression", "both"], "The parts of a report to learn.")
    text: str = flag("clinical", ["clinical", "r2gen"], "r2gen is the field's cleaning, for comparable scores.")
    min_count: int = flag(3, COUNT, "Rarer words become <unk>.")
    max_length: int = flag(100, whole_number(2, MAX_TOKENS), "Tokens in a report.")
    views: int = flag(1, whole_number(1, 2), "Images in a study.")
    indication: bool = flag(False, bool, "The model also reads the reason for the examination.")

    backbone: str = flag("resnet101", str, "A ResNet, a timm model, or a vision encoder's hub id or folder.", "Model")
    weights: str = flag("pretrained", str, "The backbone's: pretrained, random, a hub id or a file.")
    image_size: int = flag(0, whole_number(0, 2048), "The side of the model's input; 0 is the backbone's own.")
    backbone_depth: int = flag(0, whole_number(0), "Keep this many of its stages or blocks; 0 keeps all.")
    patch_grid: int = flag(0, whole_number(0), "Pool each view's patches to this many a side; 0 keeps all.")
    width: int = flag(512, whole_number(2, 8192), "Of the Transformer.")
    layers: int = flag(3, whole_number(1, 48), "In the encoder, and in the decoder.")
    heads: int = flag(8, COUNT, "Of every attention, PVF's too.")
    feed_forward: int = flag(512, whole_number(1, 32768), "The width inside a feed-forward block.")
    dropout: float = flag(0.1, SHARE, "In the Transformer, during MLE.")
    patch_dropout: float = flag(0.5, SHARE, "On the embedded patches, during MLE.")
    fusion: str = flag("pvf", ["pvf", "concat", "add", "mul", "none"], "How the preference joins the image.")
    alpha: float = flag(3.0, AMOUNT, "The scale of PVF's residual (Eq. 5).")

    epochs: int = flag(30, COUNT, "Passes over the training split, each followed by validation.", "Optimisation")
    steps: int = flag(0, whole_number(0), "Train for this many updates instead; 0 goes by --epochs.")
    validate_every: int = flag(2000, COUNT, "Also validate after every so many updates.")
    patience: int = flag(5, whole_number(0), "Stop after so many validations without a better score; 0 never does.")
    batch_size: int = flag(16, COUNT, "Studies in one pass of one process.")
    accumulate: int = flag(1, COUNT, "Passes in an update.")
    lr: float = flag(5e-4, AMOUNT, "Adam's rate for all but the backbone. The default grows as --width shrinks.")
    backbone_lr: float = flag(1e-4, AMOUNT, "Adam's rate for the backbone.")
    lr_decay: float = flag(0.93, click.FloatRange(0, 1), "Multiplies both rates after each epoch.")
    warmup: int = flag(200, whole_number(0), "Updates over which the rates rise from zero.")
    freeze_backbone: bool = flag(False, bool, "Do not train the backbone, and cache its features on disk.")
    augment: bool = flag(True, bool, "Crop, tilt and shade at random while the backbone trains.")
    seed: int = flag(0, whole_number(0, 2**32 - 1), "Of the weights, the data order and the samples.")
    select: str = flag("loss", ["loss", "bleu4"], "MLE: the validation score that picks the best checkpoint.")

    objectives: str = flag("bleu1,f1", str, f"{', '.join(BUILT_IN)}, radcliq, module:function.", "RL")
    labeler: str = flag("rules", ["chexbert", "rules"], "Finds the 14 observations for the clinical rewards.")
    interval: float = flag(0.1, float, "Preferences are drawn from this grid on the simplex.")
    samples: int = flag(4, whole_number(1, 64), "Reports sampled for a study (N in Eq. 14).")
    baseline: str = flag("others", ["greedy", "others"], "The greedy report's reward, or the other samples' mean.")

    findings: bool = flag(True, bool, "Prompt the decoder with the findings that a head predicts.", "Default recipe")
    labels: str = flag("", str, "A table of images with labels and no report, which also train that head.")
    threshold: float = flag(0.0, click.FloatRange(0, 0.99), "The probability that a finding needs; 0 fits it.")
    findings_first: bool = flag(True, bool, "MLE: learn a report with the sentences that state a finding in front.")
    rehearsal: float = flag(0.0, SHARE, "MLE: the share of reports that are learned with fixed sentences for findings.")
    modulation: bool = flag(True, bool, "Let the preference scale and shift each decoder layer's input.")
    entropy: float = flag(0.4, AMOUNT, "RL: first sharpen the model down to so many nats a token; 0 does not.")
    kl: float = flag(0.003, AMOUNT, "RL: the weight of the divergence from the starting checkpoint.")
    flaw_penalty: float = flag(0.2, AMOUNT, "RL: the cost of each kind of flaw in a report, at every preference.")
    balance: bool = flag(True, bool, "RL: weigh each objective in units of its spread among the first samples.")

    anchor: float = flag(0.0, AMOUNT, "")  # those without a text are hidden: they are accepted, and have no effect
    finding_bonus: float = flag(0.0, AMOUNT, "")
    brevity: float = flag(0.0, AMOUNT, "")


RETIRED = ("anchor", "finding_bonus", "brevity")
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
        both={"backbone": "resnet10", "weights": "random", "image_size": 64, "max_length": 48, "min_count": 1}
        | {"width": 64, "layers": 2, "feed_forward": 128, "patch_dropout": 0.1, "augment": False, "patience": 0},
        mle={"epochs": 12, "lr": 2e-3, "backbone_lr": 1e-3, "lr_decay": 0.9, "warmup": 20},
        rl=RL | {"epochs": 6, "lr": 3e-4, "freeze_backbone": True},
    ),
}
PAPER: dict[str, Any] = {
    "findings": False,
    "rehearsal": 0.0,
    "modulation": False,
    "entropy": 0.0,
    "kl": 0.0,
    "flaw_penalty": 0.0,
    "balance": False,
    "baseline": "greedy",
    "select": "bleu4",
}
PAPER_RL = {"lr": 1e-5, "backbone_lr": 1e-6}
PAPER_MIMIC = Preset(PRESETS["mimic"].both | {"batch_size": 6}, mle={"epochs": 30}, rl=RL | {"epochs": 3})


def resolve(flags: dict[str, Any], earlier: dict[str, Any] | None = None) -> Settings:
    """Later sources win: defaults, the preset, the recipe, the `earlier` stage, the preset of this stage, flags."""
    for name in filter(flags.get, RETIRED):
        log.warning("%s has no effect: the recipe no longer has that part", option_name(name))
    flags = {name: value for name, value in flags.items() if name not in RETIRED}
    preset, is_rl = PRESETS[flags["dataset"]], flags["stage"] == "rl"
    values: dict[str, Any] = asdict(Settings()) | {"data": f"data/{flags['dataset']}"} | preset.both
    passed_on = inherited(values | earlier, flags, values, PAPER) if earlier else {}
    is_paper = (passed_on | flags).get("recipe") == "paper"
    if is_paper:
        preset = PAPER_MIMIC if flags["dataset"] == "mimic" else preset
        values |= preset.both | PAPER | {"patience": 0}
    values |= passed_on | (preset.rl if is_rl else preset.mle)
    if is_paper and is_rl and flags["dataset"] != "synthetic":
        values |= PAPER_RL
    elif flags["dataset"] != "synthetic":  # the presets' rates are for the usual width, and a narrower model needs more
        values["lr"] *= min(Settings.width / (values | flags)["width"], 4)
    settings = Settings(**values | flags)

    if settings.width % settings.heads or settings.width % 2:
        raise UserError(f"--width {settings.width} must be even and a multiple of --heads {settings.heads}")
    if is_rl and settings.baseline == "others" and settings.samples < 2:
        raise UserError("--baseline others needs --samples 2 or more; with one sample use --baseline greedy")
    if flags.get("labels") and not settings.findings:
        raise UserError("--labels trains the findings head, which this recipe lacks; add --findings, or leave it out")
    return settings


class Stage(nn.Module):
    """The model with all that its losses need. They are a module's `forward`, as DistributedDataParallel requires."""

    def __init__(self, model: MPO, settings: Settings) -> None:
        """Whatever cannot be loaded fails here, before the first step of either stage."""
        super().__init__()
        config, device = model.config, str(model.device)
        is_clinical = config.findings or set(config.objectives) & set(CLINICAL)
        self.model, self.settings, self.is_rl = model, settings, settings.stage == "rl"
        self.references = References(model, load_labeler(settings.labeler if is_clinical else "rules", device))
        self.reward = Reward(config.objectives, device)
        self.grid = np.array(preference.grid(len(config.objectives), settings.interval), np.float32)
        self.additions = Additions(model, settings, self.references)

    def forward(self, batch: Batch, tokens: float) -> dict[str, Tensor]:
        """The loss and what is logged, summed over the studies. `tokens` is the mean length of an update's reports."""
        studies, additions = batch.studies, self.additions
        inputs, features = self.read(batch.inputs)
        sums = rl_loss(self, inputs, features, studies) if self.is_rl else mle_loss(self, features, studies, tokens)
        if additions.trains_head:
            sums["head"] = additions.head_loss(features, self.references.labels(studies))
            if batch.labelled:
                sums["head"] += additions.head_loss(self.read(batch.labelled[0])[1], batch.labelled[1])
            sums["loss"] += sums["head"]
        return sums

    def train(self, mode: bool = True) -> "Stage":
        """RL has no dropout and fixed batch norms, so that samples, baseline and gradient come from one policy."""
        return super().train(mode and not self.is_rl)

    def read(self, inputs: Tensor) -> tuple[Tensor, Tensor]:
        """The inputs as they are augmented, and their features."""
        model, inputs = self.model, inputs.to(self.model.device, non_blocking=True)
        if self.settings.freeze_backbone or not self.settings.augment:
            return inputs, model.features(inputs)
        inputs, with_mirror = jittered(inputs), model.config.maps and not self.is_rl
        return inputs, mirrored_features(model, inputs) if with_mirror else model.features(inputs)


def equal_weights(model: MPO, studies: int) -> Tensor:
    objectives = len(model.config.objectives)
    return torch.full((studies, 1, objectives), 1 / objectives, device=model.device)


def indications(model: MPO, studies: list[Study]) -> Tensor | None:
    """The reasons for the examinations. A fifth are hidden, so that the model can also do without."""
    if not model.config.indication:
        return None
    kept = torch.rand(len(studies)) >= 0.2
    return model.indication_ids([one.indication if keep else "" for one, keep in zip(studies, kept, strict=True)])


# ---- The MLE loss ----


def mle_loss(stage: Stage, features: Tensor, studies: list[Study], tokens: float) -> dict[str, Tensor]:
    """The preference stays at equal weights, as nothing here could give it a meaning."""
    model = stage.model
    features, reports, prompt, told = stage.additions.lessons(features, studies)  # the paper changes nothing here
    memory = model.fuse(features, equal_weights(model, len(studies)), indications(model, studies))
    return {"loss": generation_loss(model, model.prompted(memory, prompt, told), reports) / tokens}


def generation_loss(model: MPO, memory: Memory, reports: Sequence[list[str]]) -> Tensor:
    """Eq. 7, summed over the reports."""
    rows = [torch.tensor(model.vocabulary.encode(report, model.config.max_length)) for report in reports]
    targets = nn.utils.rnn.pad_sequence(rows, batch_first=True, padding_value=-1).to(model.device)
    logits = model(memory, targets.clamp(min=END))
    return F.cross_entropy(logits.flatten(0, 1), targets.flatten(), ignore_index=-1, reduction="sum")


# ---- The reward ----


class Reward:
    """r(Y) of Eq. 10. The steps' rewards of Eq. 8 and 9 add up to the whole report's, so only that is computed."""

    def __init__(self, objectives: Sequence[str], device: str = "cpu") -> None:
        self.objectives = objectives
        self.external = {name: external_reward(name, device) for name in objectives if name not in BUILT_IN}
        self.usual: dict[str, list[float]] = {}  # a report's mean counts for each pooled F1, from the first samples

    def __call__(self, pairs: Sequence[Pair], as_reported: bool = False) -> np.ndarray:
        """[reports, M]. `as_reported`, their means are the very scores that evaluate.py gives."""
        made, true, _ = zip(*pairs, strict=True)
        scores = example_scores(np.array([one.findings for one in made]), np.array([one.findings for one in true]))
        for name, counts in self.counts(pairs).items():
            scores[name] = share_of_f1(counts, counts.mean(0) if as_reported else self.usual[name])
        for name, score in self.external.items():
            scores[name] = score([one.text for one in made], [one.text for one in true])

        def words(report: Text) -> list[str]:
            """In training the end counts as a word, or a report could gain by stopping in mid-sentence."""
            return report.text.split() + ["<end>"] * (report.ended and not as_reported)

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
            counts[DETAIL] = np.array([detail_counts(pair.made.text, pair.true.text) for pair in pairs])
        return counts


def share_of_f1(counts: np.ndarray, usual: Sequence[float]) -> np.ndarray:
    """The F1 of reports with the `usual` counts, plus what each report adds to it, to first order."""
    items = usual[1] + usual[2] or 1
    f1 = 2 * usual[0] / items
    return f1 + (2 * counts[:, 0] - f1 * (counts[:, 1] + counts[:, 2])) / items


# ---- The RL loss ----


def scalarise(p: np.ndarray, r: np.ndarray, settings: Settings) -> np.ndarray:
    """Eq. 10: the sum over the objectives of p_i r^i(Y)."""
    return (p * r).sum(-1)


def rl_loss(stage: Stage, inputs: Tensor, features: Tensor, studies: list[Study]) -> dict[str, Tensor]:
    model, settings, additions = stage.model, stage.settings, stage.additions
    p = stage.grid[torch.randint(len(stage.grid), (len(studies), 1)).numpy()]  # [B, 1, M]: one for each study
    weights, reasons = torch.from_numpy(p).to(model.device), indications(model, studies)
    prompt = model.prompt(features, weights)
    memory = model.prompted(model.fuse(features, weights, reasons), prompt)

    def earned(reports: Tensor) -> tuple[np.ndarray, dict[str, np.ndarray]]:
        """The weighted reward [B, N] of reports [B*N, T], and its parts for the log."""
        pairs = stage.references.pair(reports.tolist(), studies, prompt)
        r = stage.reward(pairs).reshape(len(studies), -1, p.shape[2])  # [B, N, M]
        flawed = additions.flaws(pairs).reshape(len(studies), -1)
        parts = dict(zip(model.config.objectives, np.moveaxis(r, 2, 0), strict=True))
        shaped = scalarise(p, additions.scales * r, settings) - settings.flaw_penalty * flawed  # Eq. 10, less the flaws
        return shaped, {"reward": scalarise(p, r, settings), "shaped_reward": shaped, "flaws": flawed} | parts

    samples = model.sample(memory, settings.samples)  # Y, drawn from the policy
    reward, logged = earned(samples)
    if settings.baseline == "greedy":
        b, _ = earned(model.sample(memory, 1, greedy=True))
    else:
        b = (reward.sum(1, keepdims=True) - reward) / (settings.samples - 1)
    advantage = torch.from_numpy(reward - b).flatten().float().to(model.device)  # Eq. 13

    log_policy, kl = log_likelihoods(stage, samples, memory, additions.start_memory(inputs, reasons, prompt))
    loss = -(advantage * log_policy).sum() / settings.samples  # its gradient is Eq. 14

    kl = kl.sum() / settings.samples
    sums = {name: torch.tensor(values.mean(1).sum()).float() for name, values in logged.items()}
    entropy = -log_policy.sum() / settings.samples  # of a whole report, in nats
    return {"loss": loss + settings.kl * kl, "kl": kl, "entropy": entropy} | sums


def was_drawn(samples: Tensor) -> Tensor:
    """The tokens up to the first END, and that too."""
    return F.pad(samples[:, :-1] != END, (1, 0), value=True)


def log_likelihoods(stage: Stage, samples: Tensor, memory: Memory, at_start: Memory | None) -> Tensor:
    """Each sample's log pi(Y), and its divergence from the start: [2, B*N].

    Samples of like length are scored together, or most of the work would go into padding.
    """
    torch.clear_autocast_cache()  # the weights that were cast for sampling carry no gradient
    drawn = was_drawn(samples)
    lengths, sums = drawn.sum(1), torch.zeros(2, len(samples), device=samples.device)
    for rows in lengths.argsort(stable=True).chunk(4):
        longest = int(lengths[rows[-1]])
        ids, counted = samples[rows, :longest], drawn[rows, :longest]
        log_probs = stage.model.log_probs(memory.select(rows, len(samples)), ids)  # [rows, T, vocabulary]
        sums[0, rows] = (log_probs.gather(2, ids[..., None])[..., 0] * counted).sum(1)
        if at_start:
            divergence = stage.additions.divergence(log_probs, at_start.select(rows, len(samples)), ids)
            sums[1, rows] = (divergence * counted).sum(1)
    return sums


# ---- What the default recipe adds to the paper. Under --recipe paper, none of it changes a loss. ----


class Additions:
    """A findings head with its prompt, a cost for flaws, a common scale for the objectives, and a pull to the start."""

    def __init__(self, model: MPO, settings: Settings, references: References) -> None:
        self.model, self.settings, self.references = model, settings, references
        is_mle, is_frozen = settings.stage == "mle", settings.freeze_backbone
        self.trains_head = model.config.findings and (not is_frozen or is_mle and model.config.maps)
        self.scales = np.ones(len(model.config.objectives))
        if settings.kl and not is_mle:  # with a backbone of its own, unless the policy's cannot drift
            left_out = {id(model.extractor): None} if is_frozen else {}
            self.start = copy.deepcopy(model, left_out).requires_grad_(False).eval()

    def lessons(self, features: Tensor, studies: list[Study]) -> tuple[Tensor, list[list[str]], Tensor | None, Tensor]:
        """The features to read, the reports to learn, their prompts, and whether each is told its prompt [B, 1, 1].

        A prompt describes its own report, as a predicted one is too often wrong to teach a decoder to follow it.
        A quarter come with another study's image, or the decoder would trust its own eyes over the head's. Some go
        without a prompt, so that RL may use --no-findings.
        """
        config, rng = self.model.config, np.random.default_rng(int(torch.randint(2**31, ())))
        reports, prompts, told = [], [], rng.random(len(studies)) >= (0.15 if config.findings else 1)
        for study, labels, is_told in zip(studies, self.references.labels(studies), told, strict=True):
            report, prompt = self.references.target(study), labels[:, 0] > 0
            if rng.random() < self.settings.rehearsal:
                report, prompt = rehearsal.variant(report, prompt, is_told, rng)
            if config.maps:
                report, prompt = lesson(report, prompt, self.settings.findings_first and is_told, rng)
            elif self.settings.recipe == "default" and not config.findings:
                report = with_fewer_denials(report, rng)
            reports.append(report)
            prompts.append(prompt.reshape(1, -1))
        swapped = told & (rng.random(len(studies)) < 0.25)
        features = features[(np.arange(len(studies)) - swapped).tolist()]
        rows, gates = (torch.tensor(np.array(x), device=self.model.device).float() for x in (prompts, told))
        return features, reports, rows if config.findings else None, gates[:, None, None]

    def head_loss(self, features: Tensor, labels: np.ndarray) -> Tensor:
        """Whether each finding is there and, where its report says so, on which side and in which zone."""
        findings, true = self.model.findings, torch.from_numpy(labels).float().to(features.device)
        scores = findings.verdicts(features) if self.model.config.maps else findings.scores(features)[None]
        there, codes = true[..., 0].expand_as(scores), true[..., 1:].long()
        loss = F.binary_cross_entropy_with_logits(scores, there.nan_to_num(), ~there.isnan(), reduction="none")
        loss = loss.mean(0).sum()
        if self.model.config.maps:
            places = findings.place_scores(features).flatten(0, 2)
            loss += F.cross_entropy(places, codes.flatten() - 1, ignore_index=-1, reduction="sum")
        return loss / 4  # so that it leads what the backbone learns, and leaves the decoder its share of the gradient

    def flaws(self, pairs: Sequence[Pair]) -> np.ndarray:
        return np.array([self.count_flaws(*pair) for pair in pairs])

    def count_flaws(self, made: Text, true: Text, prompt: np.ndarray | None) -> int:
        """Each kind of flaw that the reference lacks, and each item on which both the prompt and the reference differ.

        So the reference itself has none, true detail never costs, and the count cannot grow with a report's length.
        A finding counts twice, or leaving it out would be cheaper than wording it badly.
        """

        def kinds(report: Text) -> np.ndarray:
            found = flaws(report.tokens, not report.ended, self.model.vocabulary.has_parts)
            return np.array([*found, compares_with_prior(report.text)], bool)

        said, meant = (described(report.text, report.findings[:NO_FINDING]) for report in (made, true))
        told = np.zeros_like(said)
        if prompt is not None:
            told[: len(prompt)] = prompt
            told[2:] &= told[0] & said[0]
        else:  # a clinical objective minds the findings; without one, nothing else keeps a report from turning false
            told[0] = said[0] if set(self.model.config.objectives) & {*CLINICAL, DETAIL} else meant[0]
        departs = (said != told) & (said != meant)
        if (said[0] != meant[0]).any():  # only a report with the very findings of the reference may ignore its prompt
            departs[0] |= told[0] & ~said[0]
        misplaced = (departs | (said != told) & ~meant[0])[2:].any(0)
        denied = told[1] & ~said[:2].any(0) & meant[:2].any(0)
        details = misplaced.sum() + denied.sum() + opposite_sides(made.text, true.text)
        return 2 * departs[0].sum() + (kinds(made) & ~kinds(true)).sum() + details

    @torch.no_grad()
    def start_memory(self, inputs: Tensor, reasons: Tensor | None, prompt: Tensor | None) -> Memory | None:
        if not self.settings.kl:
            return None
        start = self.start
        return start.prompted(start.fuse(start.features(inputs), equal_weights(start, len(inputs)), reasons), prompt)

    def divergence(self, log_probs: Tensor, at_start: Memory, ids: Tensor) -> Tensor:
        """KL plus a tenth of chi-squared, which makes a word dear that the start would never write."""
        log_ratio = log_probs - self.start.log_probs(at_start, ids)
        return (log_probs.exp() * (log_ratio + log_ratio.clamp(max=12).expm1() / 10)).sum(-1)

    def temperature(self, features: Tensor) -> float:
        """The highest, from 1 down to a quarter, at which the policy's mean entropy is within --entropy.

        The samples of an unsure model are nothing like its beam search, so RL would never meet the latter's flaws.
        """
        if not self.settings.entropy:
            return 1.0
        memory = self.model.encode(features, equal_weights(self.model, len(features)))
        samples = self.model.sample(memory, 1)
        log_probs = self.model.log_probs(memory, samples)[was_drawn(samples)]
        for temperature in 0.9 ** np.arange(14):
            if torch.special.entr((log_probs / temperature).softmax(1)).sum(1).mean() <= self.settings.entropy:
                break
        return float(temperature)

    def sharpen(self, temperature: float) -> None:
        """In the weights, so that samples, beam search and the export stay one policy."""
        for model in [self.model, self.start] if self.settings.kl else [self.model]:
            for parameter in model.decoder.out.parameters():
                parameter.div_(temperature)

    def balance(self, pairs: list[Pair], reward: Reward, each: int) -> None:
        """Bring each objective to BLEU-1's usual spread of 0.1, or the one that varies most would rule all mixtures."""
        spreads = np.sqrt(reward(pairs).reshape(len(pairs) // each, each, -1).var(1, ddof=1).mean(0))
        self.scales = 0.1 / np.where(spreads > 1e-6, spreads, 0.1)


# ---- Validation ----


@torch.no_grad()
def prepare_rl(stage: Stage, data: Data, ranks: Ranks, stored: dict[str, Any] | None = None) -> dict[str, Any]:
    """Sharpen the model, and measure the reward on eight samples for each of 128 studies; or do as was `stored`."""
    model, reward, additions, pairs = stage.model, stage.reward, stage.additions, []
    if stored:
        reward.usual, additions.scales = stored["usual"], np.array(stored["scales"])
        additions.sharpen(stored["temperature"])
        return stored
    torch.manual_seed(stage.settings.seed)
    batches = list(data.train.features(model, 8, every=-(-len(data.train.labels) // 128)))
    temperature, *_ = ranks.joined([additions.temperature(torch.cat([features for features, _ in batches[:4]]))])
    additions.sharpen(temperature)
    for features, studies in batches:
        weights = equal_weights(model, len(studies))
        samples = model.sample(model.encode(features, weights), 8)
        pairs += stage.references.pair(samples.tolist(), studies, model.prompt(features, weights))
    reward.usual = {name: counts.mean(0).tolist() for name, counts in reward.counts(pairs).items()}
    if stage.settings.balance:
        additions.balance(pairs, reward, each=8)
    return {"usual": reward.usual, "scales": additions.scales.tolist(), "temperature": temperature}


def calibrate(stage: Stage, data: Data, ranks: Ranks) -> None:
    if stage.eval().model.config.findings and ranks.first:
        fitting.calibrate(stage.model, data.val, data.train.labels, stage.settings.threshold)
    ranks.share(stage.model)


@torch.no_grad()
def validate(stage: Stage, data: Data, ranks: Ranks) -> Validation:
    """Calibrate the findings head on the validation split, and score the model there."""
    calibrate(stage, data, ranks)
    model, scorer = stage.model, validate_rl if stage.is_rl else validate_mle
    score, scores, _ = scorer(stage, data.val.features(model, 16, ranks.rank, ranks.count), ranks)
    if not np.isfinite(score):
        raise UserError("the validation score is not finite; the last good state is kept; go on at a lower --lr")
    corners = preference.grid(len(model.config.objectives), 1)
    shown = write(stage, *next(data.val.features(model, 4)), corners)
    drafts = [f"At {p}: {made.text} (True: {true.text})" for (made, true, _), p in zip(shown, cycle(corners))]
    return Validation(float(score), {name: float(value) for name, value in scores.items()}, drafts)


def write(stage: Stage, features: Tensor, studies: list[Study], grid: Sequence[Sequence[float]]) -> list[Pair]:
    """Each study's report at each preference, by beam search."""
    model = stage.model
    reasons = [study.indication for study in studies] if model.config.indication else None
    found = model.generate(features, grid, indications=reasons)
    ids = [[*one.ids, END] if one.finished else [*one.ids] for one in chain(*found)]
    prompt = model.prompt(features, features.new_tensor(grid).expand(len(studies), -1, -1))
    return stage.references.pair(ids, studies, prompt)


def validate_mle(stage: Stage, batches: Iterable[tuple[Tensor, list[Study]]], ranks: Ranks) -> Validation:
    """The training loss, with the head's; or BLEU-4."""
    model, sums, pairs = stage.model, [], []
    torch.manual_seed(0)  # the same lessons each time
    for features, studies in batches:
        loss = mle_loss(stage, features, studies, tokens=1)["loss"].item()
        labels = stage.references.labels(studies)
        head = stage.additions.head_loss(features, labels).item() if model.config.findings else 0
        sums.append([loss, sum(len(stage.references.ids(study)) for study in studies), head, len(studies)])
        if stage.settings.select == "bleu4":
            pairs += write(stage, features, studies, [preference.uniform(len(model.config.objectives))])
    loss, tokens, head, count = np.sum(ranks.joined(sums), axis=0)
    scores = {"loss": loss / tokens + head / count} | ({"head": head / count} if head else {})
    if stage.settings.select == "bleu4":
        scores["bleu4"] = Reward(["bleu4"])(ranks.joined(pairs), as_reported=True).mean()
    return Validation(scores.get("bleu4", -scores["loss"]), scores)


def validate_rl(stage: Stage, batches: Iterable[tuple[Tensor, list[Study]]], ranks: Ranks) -> Validation:
    """The shaped reward, averaged over the 0.5 grid; and each objective as it is reported, at its own corner."""
    objectives, settings, additions = stage.model.config.objectives, stage.settings, stage.additions
    grid = preference.grid(len(objectives), 0.5)
    pairs = ranks.joined([pair for batch in batches for pair in write(stage, *batch, grid)])
    p, columns = np.array(grid), [pairs[index :: len(grid)] for index in range(len(grid))]
    r = np.array([stage.reward(column, as_reported=True).mean(0) for column in columns])  # [P, M]
    flawed = np.array([additions.flaws(column).mean() for column in columns])
    scores = {
        "shaped_reward": (scalarise(p, additions.scales * r, settings) - settings.flaw_penalty * flawed).mean(),
        "reward": scalarise(p, r, settings).mean(),
        **{name: r[p[:, index].argmax(), index] for index, name in enumerate(objectives)},
        "flaws": flawed.mean(),
        "length": np.mean([len(pair.made.tokens) for pair in pairs]),
        "distinct_reports": len({pair.made.text for pair in pairs}),
    }
    return Validation(scores["shaped_reward"], scores)


# ---- The loop ----


class Trainer:
    """The same for both stages, and for any number of processes."""

    def __init__(self, stage: Stage, ranks: Ranks) -> None:
        self.stage, self.model, self.settings, self.ranks = stage, stage.model, stage.settings, ranks
        self.mixed_precision = ranks.device.type == "cuda" and torch.cuda.is_bf16_supported(including_emulation=False)
        torch.backends.cudnn.benchmark = True
        torch.backends.cuda.enable_cudnn_sdp(False)  # it builds a plan for each shape, and reports come in all lengths
        backbone = self.model.extractor.requires_grad_(not self.settings.freeze_backbone)
        backbone.to(memory_format=torch.channels_last)  # type: ignore[call-overload]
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
        own_tokens = sum(len(self.stage.references.ids(study)) for study in batch.studies)
        tokens = ranks.total(torch.tensor(own_tokens)).item() / (studies * ranks.count)

        self.stage.train()
        totals: dict[str, Tensor] = {}
        for start in range(0, studies, settings.batch_size):
            stop = start + settings.batch_size
            with self.parallel.no_sync() if self.parallel and stop < studies else nullcontext():
                with torch.autocast(ranks.device.type, torch.bfloat16, enabled=self.mixed_precision):
                    sums = (self.parallel or self.stage)(batch.part(slice(start, stop)), tokens)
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

        if stage.is_rl:  # the thresholds come first, as they decide what the samples say
            calibrate(stage, data, ranks)
            model.origin["reward"] = prepare_rl(stage, data, ranks, selection.stored_reward())
            if ranks.first:
                folder.note(reward=model.origin["reward"])
        elif model.config.maps and self.settings.freeze_backbone:
            fitting.centre_head(model, data.train.images)
        if done:
            selection.recall(lambda: validate(stage, data, ranks), ranks)
            load_state(folder.state, model, self.optimizer)
            log.info("resuming %s after step %d of %d", folder.path, done, schedule.steps)

        saved_at = time.monotonic()
        with stop_requests() as stops, ExitStack() as closer:
            if ranks.first:
                monitor = closer.enter_context(closing(Monitor(folder.path, done, schedule.steps)))
            if not done and folder.initial.exists():
                select(0)
            steps = range(done, schedule.steps)
            batches = data.batches(schedule.batch, self.settings.seed, steps, ranks, stage.additions.trains_head)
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
    settings: Settings, dataset: Dataset, start: Path | None, ranks: Ranks, resumed: StageFolder | None
) -> Trainer:
    torch.manual_seed(settings.seed)
    model = starting_model(asdict(settings), dataset, start, resumed).to(ranks.device)
    model.origin |= {"settings": asdict(settings), "layout": dataset.layout, "studies": len(dataset.splits["train"])}
    return Trainer(Stage(model, settings), ranks)


def cost_of(trainer: Trainer, dataset: Dataset, schedule: Schedule, threads: int | None) -> str:
    """--dry-run."""
    stage, ranks, steps = trainer.stage, trainer.ranks, range(dry_run.STEPS)
    with TemporaryDirectory() as scratch:
        cache, most = Path(ranks.joined([scratch])[0]), len(steps) * schedule.batch
        data = prepare_data(asdict(stage.settings), dataset, stage.model, stage.references, cache, ranks, threads, most)
        if stage.is_rl:
            prepare_rl(stage.eval(), data, ranks)
        batches = data.batches(schedule.batch, 0, steps, ranks, stage.additions.trains_head)
        update, check = partial(trainer.update, step=1, epoch=0), partial(validate, stage, data, ranks)
        return dry_run.estimate(update, check, batches, stage.model, data, dataset, schedule)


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
    **flags: Any,
) -> None:
    run = run or Path("runs", flags["dataset"])
    folder = StageFolder(run / flags["stage"])
    before = folder.read_record() if folder.started and not overwrite else {}
    start = folder.starting_checkpoint(init, resuming=bool(before))
    earlier = trained_with(start) if start else None
    settings = resolve(folder.resumed_flags(flags) if before else flags, earlier)
    stored = asdict(settings) | {"processes": ranks.count}

    with locked(run) if ranks.first and not dry else nullcontext():
        changes = folder.changes(stored, RETIRED) if before else {}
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
        code, marks = code_hash(Path(__file__)), fingerprints(data)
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
