"""Train MPO: first by likelihood (Eq. 7), then by multi-objective reinforcement learning (Eq. 14).

    python train.py --stage mle --dataset mimic
    python train.py --stage rl --dataset mimic
    torchrun --nproc-per-node 4 train.py --stage rl --dataset mimic

Run the same command again to resume. The shapes are those of mpo.py; N is the number of samples for a study.
"""

from pathlib import Path
from typing import Any

import click

from rrg.cli import PATH, Command, device_option
from rrg.training.settings import Settings, options, resolve


@click.command(cls=Command)
@click.option("--run", type=PATH, help="The run folder.  [default: runs/DATASET]")
@click.option("--init", type=PATH, help="The checkpoint or run to start from.  [default for rl: this run's MLE stage]")
@click.option("--overwrite", is_flag=True, help="Discard this stage of the run, and start it again.")
@click.option("--download", is_flag=True, help="First fetch IU X-Ray from the U.S. National Library of Medicine.")
@click.option("--cache", type=PATH, help="Where a frozen backbone's features go.  [default: RUN/features]")
@click.option("--save-every", type=click.FloatRange(min=0), default=300, help="Seconds between resumable states.")
@device_option
@options
def main(device: str, **given: Any) -> None:
    """Train one stage of MPO. The same command again resumes it.

    A setting that is left out comes from the data set's preset, the recipe or the starting checkpoint.
    """
    with join_ranks(device) as ranks:
        run_stage(ranks, **{name: value for name, value in given.items() if value is not None})


main.check_arguments()  # answers --help before PyTorch is imported

import time
from contextlib import closing, nullcontext
from dataclasses import asdict, replace

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from mpo import MPO, Config, Memory
from rrg import preference
from rrg.checkpoints import CHECKPOINT_FORMAT, read_description
from rrg.data.datasets import load_dataset
from rrg.data.loader import Loader, pixel_reader, shuffled_batches
from rrg.data.studies import Dataset, Study
from rrg.errors import UserError, log
from rrg.metrics.objectives import CLINICAL, parse_objectives
from rrg.metrics.observations import NO_FINDING
from rrg.metrics.overlap import bleu, bleu_counts
from rrg.text import END, Vocabulary, default_protocol, reference_tokens, tokenize
from rrg.threads import read_ahead
from rrg.training.backbones import find_backbone
from rrg.training.feature_cache import cache_features
from rrg.training.monitor import Monitor
from rrg.training.processes import Ranks, join_ranks
from rrg.training.resume import fingerprint, load_state, save_state, stop_requests
from rrg.training.rewards import Rewards
from rrg.training.run_folder import StageFolder, locked

IGNORED = -100  # pads the targets of Eq. 7
MAX_GRADIENT_NORM = 1.0
TEXT_ANCHOR = 0.05  # the share of --anchor left at a text objective's corner, where the reward itself minds the wording
VALIDATION_INTERVAL = 0.5  # of the preference grid on which the RL stage is selected


class Stage(nn.Module):
    """A loss and a validation score. The loss is a module's `forward`, as DistributedDataParallel requires."""

    def __init__(self, model: MPO, settings: Settings, rewards: Rewards) -> None:
        super().__init__()
        self.model, self.settings, self.rewards = model, settings, rewards

    def measure(self, inputs: Tensor, studies: list[Study]) -> list[Any]:
        """Rows of statistics on some validation studies."""
        raise NotImplementedError

    def summarise(self, measures: np.ndarray) -> tuple[float, dict[str, float]]:
        """From all those rows, the score that selects a checkpoint, higher being better, and what to log."""
        raise NotImplementedError

    def targets(self, studies: list[Study]) -> Tensor:
        config = self.model.config
        ids = (self.model.vocabulary.encode(tokenize(s.report, config.cleaning), config.max_length) for s in studies)
        return nn.utils.rnn.pad_sequence([torch.tensor(row) for row in ids], batch_first=True, padding_value=IGNORED)

    def references(self, studies: list[Study]) -> list[list[str]]:
        config = self.model.config
        how = (config.cleaning, self.model.vocabulary, config.max_length, default_protocol(config.cleaning))
        return [reference_tokens(study.report, *how) for study in studies]

    def true_findings(self, studies: list[Study]) -> Tensor:
        """The references' abnormal observations as a prompt [B, 1, 13]."""
        found = self.rewards.findings(self.references(studies))
        return torch.from_numpy(found[:, None, :NO_FINDING]).float().to(self.model.device)

    def generation_loss(self, features: Tensor, fused: Memory, studies: list[Study], tokens: float) -> Tensor:
        """Eq. 7 for each study [B], divided by `tokens`; plus the loss of the findings head, if any."""
        model, findings, head_loss = self.model, None, features.new_zeros(())
        if model.config.findings:
            findings = self.true_findings(studies)
            predicted = model.findings.logits(features)
            head_loss = F.binary_cross_entropy_with_logits(predicted, findings[:, 0], reduction="none").mean(1)
        targets = self.targets(studies).to(model.device, non_blocking=True)
        logits = model(model.prompted(fused, findings), targets.clamp(min=END))
        losses = F.cross_entropy(logits.flatten(0, 1), targets.flatten(), ignore_index=IGNORED, reduction="none")
        return losses.view_as(targets).sum(1) / tokens + head_loss


class Likelihood(Stage):
    """The MLE stage. The preference stays at equal weights, as nothing here could give it a meaning."""

    def forward(self, inputs: Tensor, studies: list[Study], tokens: float) -> dict[str, Tensor]:
        """Sums over the studies. `tokens` is the mean length of the whole update's targets."""
        weights = torch.tensor(preference.uniform(len(self.model.config.objectives))).expand(len(studies), 1, -1)
        features = self.model.features(inputs)
        fused = self.model.fuse(features, weights.to(self.model.device))
        return {"loss": self.generation_loss(features, fused, studies, tokens).sum()}

    def measure(self, inputs: Tensor, studies: list[Study]) -> list[Any]:
        """One row: the loss, the tokens and the BLEU counts, which all add up."""
        features, tokens = self.model.features(inputs), int((self.targets(studies) != IGNORED).sum())
        mean = tokens / len(studies)
        loss = mean * self(features, studies, mean)["loss"].item()
        counts = [np.zeros(9)]
        if self.settings.select == "bleu4":
            found = self.model.generate(features, [preference.uniform(len(self.model.config.objectives))])
            reports = (self.model.vocabulary.decode(hypothesis.ids) for (hypothesis,) in found)
            counts = [bleu_counts(*pair) for pair in zip(reports, self.references(studies), strict=True)]
        return [[loss, tokens, *np.sum(counts, axis=0)]]

    def summarise(self, measures: np.ndarray) -> tuple[float, dict[str, float]]:
        loss, tokens, *counts = measures.sum(0)
        scores = {"loss": loss / tokens}
        if self.settings.select == "bleu4":
            scores["bleu4"] = bleu(counts)[3]
        return scores.get("bleu4", -scores["loss"]), scores


class Reinforcement(Stage):
    """The RL stage."""

    def __init__(self, model: MPO, settings: Settings, rewards: Rewards) -> None:
        super().__init__(model, settings, rewards)
        self.grid = torch.tensor(preference.grid(len(model.config.objectives), settings.interval))
        self.validation_grid = preference.grid(len(model.config.objectives), VALIDATION_INTERVAL)

    def train(self, mode: bool = True) -> "Reinforcement":
        """No dropout and fixed batch norms, so that samples, baseline and gradient come from one policy."""
        return super().train(False)

    def forward(self, inputs: Tensor, studies: list[Study], tokens: float) -> dict[str, Tensor]:
        model, settings = self.model, self.settings
        weights = self.grid[torch.randint(len(self.grid), (len(studies), 1))]  # [B, 1, M]: one for each study
        features, on_device = model.features(inputs), weights.to(model.device)
        fused = model.fuse(features, on_device)
        memory = model.prompted(fused, self.prompt(features, on_device, studies))
        references = self.references(studies)

        samples = model.sample(memory, settings.samples)  # [B*N, T]
        rewards = self.reward(samples.tolist(), references)  # [B, N, M]
        weighted = (weights * rewards).sum(2)  # Eq. 10: [B, N]
        if settings.baseline == "greedy":  # b in Eq. 13
            baseline = (weights * self.reward(model.sample(memory, 1, greedy=True).tolist(), references)).sum(2)
        else:
            baseline = (weighted.sum(1, keepdim=True) - weighted) / (settings.samples - 1)

        torch.clear_autocast_cache()  # the weights that were cast for sampling carry no gradient
        loss = policy_loss(model, memory, samples, (weighted - baseline).to(model.device))
        if settings.anchor:
            anchors = settings.anchor * (TEXT_ANCHOR + (1 - TEXT_ANCHOR) * self.clinical_share(on_device))
            loss = loss + (anchors * self.generation_loss(features, fused, studies, tokens)).sum()
        each = dict(zip(model.config.objectives, rewards.mean(1).sum(0), strict=True))
        return {"loss": loss, "reward": weighted.mean(1).sum()} | each

    def clinical_share(self, weights: Tensor) -> Tensor:
        return weights[:, 0, [name in CLINICAL for name in self.model.config.objectives]].sum(1)

    def prompt(self, features: Tensor, weights: Tensor, studies: list[Study]) -> Tensor | None:
        """The true findings, as often as the preference is clinical; else the predicted ones.

        Predicted findings are so often wrong that, given only those, the decoder learns to call everything normal.
        """
        if not self.model.config.findings:
            return None
        told = (torch.rand_like(weights[:, 0, 0]) < self.clinical_share(weights))[:, None, None]
        return torch.where(told, self.true_findings(studies), self.model.findings.likely(features, weights))

    def reward(self, samples: list[list[int]], references: list[list[str]]) -> Tensor:
        count = len(samples) // len(references)
        rewards = self.rewards(samples, [reference for reference in references for _ in range(count)])
        return torch.from_numpy(rewards).float().unflatten(0, (-1, count))

    def measure(self, inputs: Tensor, studies: list[Study]) -> list[Any]:
        """Each study's rewards [P, M] under beam search."""
        found = self.model.generate(inputs, self.validation_grid)
        samples = [[*one.ids, END] if one.finished else [*one.ids] for row in found for one in row]
        return self.reward(samples, self.references(studies)).tolist()

    def summarise(self, measures: np.ndarray) -> tuple[float, dict[str, float]]:
        """The weighted reward, averaged over the grid; and each objective's reward at its own corner."""
        rewards, weights = measures.mean(0), np.array(self.validation_grid)
        score = (weights * rewards).sum(1).mean()
        corners = {name: rewards[weights[:, i].argmax(), i] for i, name in enumerate(self.model.config.objectives)}
        return score, {"reward": score} | corners


def policy_loss(model: MPO, memory: Memory, samples: Tensor, advantages: Tensor) -> Tensor:
    """The loss whose gradient is Eq. 14, summed over the studies, for samples [B*N, T] and advantages [B, N]."""
    log_probs = (model(memory, samples) + model.barred).log_softmax(2).gather(2, samples[..., None])[..., 0]
    was_drawn = F.pad(samples[:, :-1] != END, (1, 0), value=True)  # up to the first END, and that too
    log_policy = (log_probs * was_drawn).sum(1).view_as(advantages)
    return -(advantages * log_policy).mean(1).sum()


def random_crops(pixels: Tensor) -> Tensor:
    """Zoom into 7/8 to all of each view. Never a mirror image: that would swap left and right."""
    views = pixels.flatten(0, 1)[:, None].float()
    zoom = 1 - torch.rand(len(views), 1, 1) / 8
    transform = torch.cat([zoom * torch.eye(2), (1 - zoom) * (2 * torch.rand(len(views), 2, 1) - 1)], dim=2)
    grid = F.affine_grid(transform.to(pixels.device), list(views.shape), align_corners=False)
    return F.grid_sample(views, grid, padding_mode="border", align_corners=False).view(pixels.shape)


class Trainer:
    """Updates and validation, the same for both stages and for any number of processes."""

    def __init__(self, stage: Stage, ranks: Ranks) -> None:
        self.stage, self.ranks, self.settings = stage, ranks, stage.settings
        self.on_gpu = ranks.device.type == "cuda"
        self.mixed_precision = self.on_gpu and torch.cuda.is_bf16_supported(including_emulation=False)
        torch.backends.cudnn.benchmark = True

        backbone = stage.model.extractor.requires_grad_(not self.settings.freeze_backbone)
        backbone.to(memory_format=torch.channels_last)  # type: ignore[call-overload]
        if self.on_gpu and ranks.count > 1:
            nn.SyncBatchNorm.convert_sync_batchnorm(backbone)
        rest = [value for name, value in stage.model.named_parameters() if not name.startswith("extractor.")]
        groups = [{"params": list(backbone.parameters())}, {"params": rest}]
        self.optimizer = torch.optim.Adam(groups, betas=(0.9, 0.98), fused=True)
        self.parallel = None
        if ranks.count > 1:
            self.parallel = nn.parallel.DistributedDataParallel(stage, find_unused_parameters=True)

    def update(self, inputs: Tensor, studies: list[Study], step: int, epoch: int) -> dict[str, float]:
        """One step of Adam on this rank's share of a batch. Returns the means over the whole batch."""
        settings, ranks = self.settings, self.ranks
        torch.manual_seed(int(np.random.SeedSequence([settings.seed, step, ranks.rank]).generate_state(1)[0]))
        scale = min(1, step / max(1, settings.warmup)) * settings.lr_decay**epoch
        for group, rate in zip(self.optimizer.param_groups, (settings.backbone_lr, settings.lr), strict=True):
            group["lr"] = scale * rate
        batch = len(studies) * ranks.count
        tokens = ranks.total((self.stage.targets(studies) != IGNORED).sum()).item() / batch

        self.stage.train()
        totals: dict[str, Tensor] = {}
        for start in range(0, len(studies), settings.batch_size):
            stop = start + settings.batch_size
            part = inputs[start:stop].to(ranks.device, non_blocking=True)
            if settings.augment and not settings.freeze_backbone:
                part = random_crops(part)
            with self.parallel.no_sync() if self.parallel and stop < len(studies) else nullcontext():
                with torch.autocast(ranks.device.type, torch.bfloat16, enabled=self.mixed_precision):
                    sums = (self.parallel or self.stage)(part, studies[start:stop], tokens)
                (sums["loss"] / len(studies)).backward()
            totals = {name: totals.get(name, 0) + value.detach().to(ranks.device) for name, value in sums.items()}

        norm = nn.utils.clip_grad_norm_(self.stage.parameters(), MAX_GRADIENT_NORM)
        means = ranks.total(torch.stack([*totals.values(), norm])) / batch
        if not means.isfinite().all():
            raise UserError(f"the loss is not finite at step {step}; the last good checkpoint is kept; lower --lr")
        self.optimizer.step()
        self.optimizer.zero_grad()
        return dict(zip(totals, means.tolist(), strict=False))

    @torch.no_grad()
    def validate(self, loader: Loader) -> tuple[float, dict[str, float]]:
        self.stage.eval()
        for buffer in self.stage.buffers() if self.parallel else ():
            torch.distributed.broadcast(buffer, 0)  # the batch norms' statistics that will be saved
        measures = []
        for indices, inputs in loader.in_order(16, self.ranks.rank, self.ranks.count):
            studies = [loader.studies[index] for index in indices]
            measures += self.stage.measure(torch.from_numpy(inputs).to(self.ranks.device), studies)
        if not (measures := self.ranks.joined(measures)):
            raise UserError("no image of the validation split can be read; check the files named above")
        score, scores = self.stage.summarise(np.array(measures))
        if not np.isfinite(score):
            raise UserError("the validation score is not finite; the last good checkpoint is kept; lower --lr")
        return float(score), {name: float(value) for name, value in scores.items()}

    def fit(self, train: Loader, val: Loader, folder: StageFolder, save_every: float) -> None:
        settings, ranks, model = self.settings, self.ranks, self.stage.model
        size = settings.batch_size * settings.accumulate * ranks.count
        per_epoch = -(-len(train.studies) // size)
        steps = settings.steps or settings.epochs * per_epoch
        data = fingerprint([*train.studies, *val.studies])
        done = load_state(folder.state, model, self.optimizer, data) if folder.state.exists() else 0
        best = read_description(folder.best, CHECKPOINT_FORMAT)["origin"]["score"] if folder.best.exists() else -np.inf
        if done:
            log.info("resuming %s after step %d of %d", folder.path, done, steps)
        ranks.wait()

        def read(batch: np.ndarray) -> tuple[Tensor, list[Study]]:
            indices, inputs = train.full_batch(batch[ranks.rank :: ranks.count].tolist())
            tensor = torch.from_numpy(inputs)
            return tensor.pin_memory() if self.on_gpu else tensor, [train.studies[index] for index in indices]

        batches = read_ahead(read, shuffled_batches(len(train.studies), size, settings.seed, done, steps))
        saved_at = time.monotonic()
        with stop_requests() as stops, closing(Monitor(folder.path, done, steps, ranks.first)) as monitor:
            for step, (inputs, studies) in enumerate(batches, start=done + 1):
                monitor.trained(step, self.update(inputs, studies, step, epoch=(step - 1) // per_epoch))
                if validating := step % per_epoch == 0 or step == steps:
                    score, scores = self.validate(val)
                    monitor.validated(step, scores, best=score > best)
                    if score > best and ranks.first:
                        model.origin |= {"step": step, "score": score}
                        model.save(folder.best)
                    best = max(best, score)

                stopping = bool(ranks.total(torch.tensor(len(stops))))
                if ranks.first and (validating or stopping or time.monotonic() - saved_at > save_every):
                    save_state(folder.state, model, self.optimizer, step, data)
                    saved_at = time.monotonic()
                if stopping and step < steps:
                    ranks.wait()
                    log.info("stopped and saved after step %d; the same command resumes", step)
                    raise SystemExit(128 + max(stops, default=15))
        if skipped := len(train.skipped) + len(val.skipped):
            log.warning("%d studies were skipped for an unreadable image; they are named above", skipped)


def new_model(settings: Settings, dataset: Dataset) -> MPO:
    backbone = find_backbone(settings.backbone, settings.weights, settings.image_size)
    cleaning = settings.text
    if cleaning == "r2gen":
        cleaning += "-mimic" if settings.dataset == "mimic" else "-iu"
    reports = (tokenize(study.report, cleaning) for study in dataset.splits["train"])
    sizes = ("max_length", "views", "width", "layers", "heads", "feed_forward")
    config = Config(
        vocabulary=tuple(Vocabulary.build(reports, settings.min_count).tokens),
        cleaning=cleaning,
        preprocessing=replace(backbone.preprocessing, equalize=dataset.equalized),
        backbone=backbone.architecture,
        **{name: getattr(settings, name) for name in sizes},
        **adjustable(settings),
    )
    model = MPO(config, {"weights": backbone.source})
    backbone.load_into(model.extractor.network)
    return model


def adjustable(settings: Settings) -> dict[str, Any]:
    """The part of the model's config that may differ from the starting checkpoint's."""
    names = ("dropout", "patch_dropout", "fusion", "alpha", "modulation", "findings", "threshold")
    return {"objectives": parse_objectives(settings.objectives)} | {name: getattr(settings, name) for name in names}


def continued_model(checkpoint: Path, settings: Settings) -> MPO:
    """The checkpoint's weights under this stage's objectives and fusion. What no longer fits starts afresh."""
    earlier = MPO.load(checkpoint)
    model = MPO(replace(earlier.config, **adjustable(settings)), {"weights": earlier.origin["weights"]})
    afresh: tuple[str, ...] = ()
    if earlier.config.objectives != model.config.objectives:
        afresh += ("fusion.expand.", "modulation.")
    if earlier.config.fusion != model.config.fusion:
        afresh += ("fusion.",)
        if earlier.config.fusion != "none":
            log.warning("the starting checkpoint's fusion is dropped; train a shared MLE stage with --fusion none")
    model.load_state_dict({k: v for k, v in earlier.state_dict().items() if not k.startswith(afresh)}, strict=False)
    return model


def model_inputs(model: MPO, studies: list[Study], cache: Path | None, ranks: Ranks) -> Loader:
    """The studies' pixels or, with a `cache`, the frozen backbone's features."""
    config = model.config
    pixels = Loader(studies, pixel_reader(studies, config.views, config.preprocessing))
    if not cache:
        return pixels
    setup = repr((config.preprocessing, config.views))
    return Loader(studies, cache_features(model.extractor.eval(), pixels, cache, setup, ranks))


def run_stage(
    ranks: Ranks,
    overwrite: bool,
    download: bool,
    save_every: float,
    run: Path | None = None,
    init: Path | None = None,
    cache: Path | None = None,
    **flags: Any,
) -> None:
    run = run or Path("runs", flags["dataset"])
    folder = StageFolder(run / flags["stage"])
    resuming = folder.started and not overwrite
    start = folder.starting_checkpoint(init, resuming)
    earlier = read_description(start, CHECKPOINT_FORMAT)["origin"]["settings"] if start else None
    settings = resolve(flags, earlier)
    record = asdict(settings) | {"processes": ranks.count}

    with locked(run) if ranks.first else nullcontext():
        if resuming and folder.already_finished(record):
            log.info("%s is already finished; pass --overwrite to train it again", folder.path)
            return

        # All that can be missing is found here, before anything of an earlier run is touched.
        if download and ranks.first:
            from rrg.data.download import download_iu

            download_iu(Path(settings.data))
        if not ranks.first:
            ranks.wait()  # the first rank may have to fetch or draw the data
        dataset = load_dataset(settings.dataset, Path(settings.data), views=settings.views, sections=settings.sections)
        if ranks.first:
            ranks.wait()
        torch.manual_seed(settings.seed)
        model = (continued_model(start, settings) if start else new_model(settings, dataset)).to(ranks.device)
        train, val = dataset.splits["train"], dataset.splits["val"]
        model.origin |= {"settings": asdict(settings), "layout": dataset.layout, "studies": len(train)}
        corpus = (tokenize(study.report, model.config.cleaning) for study in train)
        rewards = Rewards(model.vocabulary, settings, str(ranks.device), corpus)
        trainer = Trainer({"mle": Likelihood, "rl": Reinforcement}[settings.stage](model, settings, rewards), ranks)
        cache = (cache or run / "features") if settings.freeze_backbone else None
        loaders = [model_inputs(model, studies, cache, ranks) for studies in (train, val)]

        if ranks.first:
            folder.open(record, start, resuming)
        ranks.wait()
        trainer.fit(loaders[0], loaders[1], folder, save_every)
        if ranks.first:
            folder.finish(record)
        log.info("finished: the best checkpoint is %s", folder.best)


if __name__ == "__main__":
    main()
