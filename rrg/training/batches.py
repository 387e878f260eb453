"""From a stage's data set to the batches that it trains on."""

from collections.abc import Iterator, Mapping, Sequence
from functools import lru_cache
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from mpo import MPO
from rrg.core.errors import UserError, log
from rrg.core.phrasebook import FINDINGS
from rrg.core.threads import read_ahead
from rrg.data.label_tables import load_labels
from rrg.data.loader import Loader, pixel_reader, shuffled_batches
from rrg.data.runs import load_with, recall
from rrg.data.studies import Dataset, Record, Study
from rrg.metrics.objectives import OF_FINDINGS, parse_objectives
from rrg.reading.language import language_warning, require_english
from rrg.training.feature_cache import cache_features
from rrg.training.processes import Ranks
from rrg.training.references import References
from rrg.training.run_folder import code_hash

REMEMBERED = 2**28  # pixels, or values of features


class Batch(NamedTuple):
    inputs: Tensor  # pixels, or a frozen backbone's features
    studies: list[Study]
    labelled: tuple[Tensor, np.ndarray] | None = None  # as many images without a report, and their labels

    def part(self, rows: slice) -> "Batch":
        labelled = self.labelled and (self.labelled[0][rows], self.labelled[1][rows])
        return Batch(self.inputs[rows], self.studies[rows], labelled)


class Labelled(NamedTuple):
    images: Loader
    labels: np.ndarray  # [studies, K, 4]: whether a finding is there, or NaN; the codes of its details

    def features(self, model: MPO, size: int, first: int = 0, every: int = 1) -> Iterator[tuple[Tensor, list[Study]]]:
        """Batches of the readable studies, in order."""
        for indices, inputs in self.images.in_order(size, first, every):
            yield self._seen(model, inputs), [self.images.studies[i] for i in indices]

    @torch.no_grad()
    def remembered(self, model: MPO) -> "Labelled":
        """The same with their features at hand, if they are few: validation goes through them several times."""
        images, extractor = self.images, model.extractor
        if len(self.labels) * model.config.views * extractor.side**2 * extractor.channels > REMEMBERED:
            return self
        kept, features = zip(
            *((rows, self._seen(model, x).cpu().numpy()) for rows, x in images.in_order(16)), strict=True
        )
        rows = np.concatenate(kept)
        return Labelled(
            Loader([images.studies[row] for row in rows], np.concatenate(features).__getitem__), self.labels[rows]
        )

    @staticmethod
    def _seen(model: MPO, inputs: np.ndarray) -> Tensor:
        return model.features(torch.from_numpy(inputs).to(model.device))


class Data(NamedTuple):
    train: Labelled
    val: Labelled
    labelled: Labelled | None = None  # --labels

    def batches(self, size: int, seed: int, steps: range, ranks: Ranks, with_labelled: bool) -> Iterator[Batch]:
        """This rank's share of the batch of each of the updates `steps`."""
        labelled = self.labelled if with_labelled else None

        def read(images: Loader, rows: np.ndarray) -> tuple[list[int], Tensor]:
            indices, array = images.full_batch(rows[ranks.rank :: ranks.count].tolist())
            inputs = torch.from_numpy(array)
            return indices, inputs.pin_memory() if ranks.device.type == "cuda" else inputs

        def batch(rows: tuple[np.ndarray, ...]) -> Batch:
            indices, inputs = read(self.train.images, rows[0])
            studies = [self.train.images.studies[index] for index in indices]
            if not labelled:
                return Batch(inputs, studies)
            indices, pixels = read(labelled.images, rows[1])
            return Batch(inputs, studies, (pixels, labelled.labels[indices]))

        sources = filter(None, [self.train, labelled])
        orders = [shuffled_batches(len(one.labels), size, seed, steps.start, steps.stop) for one in sources]
        return read_ahead(batch, zip(*orders, strict=True), self.train.images.threads)

    def warn_of_skipped(self) -> None:
        if skipped := sum(len(source.images.skipped) for source in self if source):
            log.warning("%d studies were skipped for an unreadable image; they are named above", skipped)


def read_dataset(
    settings: Mapping[str, Any], earlier: tuple[Mapping[str, Any], Path] | None, download: bool, ranks: Ranks
) -> Dataset:
    """`earlier` is the settings and the folder of a stage whose split is to be kept."""
    path = Path(settings["data"])
    record = recall(*earlier, path) if earlier else Record()
    if not ranks.first:
        ranks.wait()  # the first rank may have to fetch or draw the data
    elif download:
        from rrg.data.download import download_iu

        download_iu(path)
    dataset = load_with(settings, path, record=record)
    if ranks.first:
        ranks.wait()
    if settings["indication"] and not any(study.indication for study in dataset.splits["train"]):
        raise UserError(f"no training study in {path} has an indication; add that column, or --no-indication")
    reports = [study.report for study in dataset.splits["train"]]
    if settings["findings"] or not set(OF_FINDINGS).isdisjoint(parse_objectives(settings["objectives"])):
        require_english(reports, "train with --no-findings, and with --objectives that score words alone")
    if doubt := language_warning(reports):
        log.warning("%s", doubt)
    return dataset


def prepare_data(
    settings: Mapping[str, Any],
    dataset: Dataset,
    model: MPO,
    references: References,
    cache: Path,
    ranks: Ranks,
    threads: int | None = None,
    most: int | None = None,
) -> Data:
    """Label the reports and, with a frozen backbone, compute the images' features: of all studies, or of `most`."""
    config, train, val = model.config, dataset.splits["train"], dataset.splits["val"]
    has_labels = settings["labels"] and model.findings
    unreported, labels = load_labels(Path(settings["labels"]), dataset) if has_labels else ([], np.empty(0))
    are_few = (len(train) + len(val) + len(unreported)) * config.views * config.preprocessing.size**2 <= REMEMBERED
    if most:  # from all over the tables, which may be sorted
        train, val, unreported = (studies[:: 1 + len(studies) // most] for studies in (train, val, unreported))
        labels = labels[:: 1 + len(labels) // most]
    for studies in (train, val):
        references.label(studies, cache, ranks, code_hash())
    references.describe(train)

    def inputs(studies: list[Study]) -> Loader:
        read = pixel_reader(studies, config.views, config.preprocessing)
        if not settings["freeze_backbone"]:  # a full-size image takes longer to decode than a small model to learn it
            return Loader(studies, lru_cache(None)(read) if are_few else read, threads)
        pixels, setup = Loader(studies, read, threads), repr((config.preprocessing, config.views))
        return Loader(studies, cache_features(model.extractor.eval(), pixels, cache, setup, ranks), threads)

    learned, held = (Labelled(inputs(studies), references.labels(studies)) for studies in (train, val))
    if not unreported:
        return Data(learned, held)
    present = np.pad(labels, [(0, 0), (0, len(FINDINGS) - labels.shape[1])], constant_values=np.nan)
    return Data(learned, held, Labelled(inputs(unreported), np.pad(present[..., None], [(0, 0), (0, 0), (0, 3)])))


def jittered(pixels: Tensor) -> Tensor:
    """Zoom into 7/8 to all of each view, tilt it by up to 7 degrees, and bend its greys by a gamma of 0.7 to 1.4."""
    views = pixels.flatten(0, 1)[:, None].float()
    zoom = 1 - torch.rand(len(views), 1, 1) / 8
    x, y, tilt, shade = 2 * torch.rand(4, len(views), 1, 1) - 1
    turned = torch.eye(2) + tilt / 8 * torch.tensor([[0, -1], [1, 0]])
    transform = torch.cat([zoom * turned, (1 - zoom) * torch.cat([x, y], dim=1)], dim=2)
    with torch.autocast(pixels.device.type, enabled=False):
        grid = F.affine_grid(transform.to(pixels.device), list(views.shape), align_corners=False)
        moved = F.grid_sample(views, grid, padding_mode="border", align_corners=False)
        return (255 * (moved / 255) ** (1.4 ** shade[..., None]).to(pixels.device)).view(pixels.shape)


def mirrored_features(model: MPO, pixels: Tensor, axes: Sequence[int]) -> Tensor:
    """The backbone sees half of the studies mirrored along each of the `axes`: 3 is left to right, and 2 up to down.

    Their patches are put back in their own places, so left stays left. That multiplies the backbone's data, and keeps a
    finding's map from lying beside it: a patch sees far, and could as well answer for its neighbour.
    """
    flips = [(axis, (torch.rand(len(pixels), 1, 1, 1, 1) < 0.5).to(pixels.device)) for axis in axes]

    def flipped(squares: Tensor) -> Tensor:
        for axis, chosen in flips:
            squares = squares.flip(axis).where(chosen, squares)
        return squares

    features, side = model.features(flipped(pixels[..., None])[..., 0]), model.extractor.side
    return flipped(features.unflatten(1, (-1, side, side))).flatten(1, 3)
