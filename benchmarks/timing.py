"""What the parts of speed.py share: the model, its baseline, their studies, and the timer."""

import statistics
import time
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from random import Random
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torchvision.models import get_model
from transformers import BartConfig, BartForConditionalGeneration

from mpo import MPO, Config
from rrg.core.phrasebook import Phrase
from rrg.core.preprocessing import Preprocessing
from rrg.core.vocabulary import END, UNKNOWN
from rrg.data import synthetic
from rrg.reading.phrasebook import make_phrasebook

BEAM, SENTENCE = 3, 13
Job = Callable[[], object]
Writer = Callable[[np.ndarray], object]  # from studies' pixels to their reports
Figures = dict[str, float]


@dataclass(frozen=True)
class Size:
    backbone: str = "resnet101"
    image: int = 224
    views: int = 2
    width: int = 512
    layers: int = 3
    words: int = 760
    sentences: int = 4096
    tokens: int = 40  # with the end
    batch: int = 32  # where studies a second are measured


TINY = Size(backbone="resnet18", image=32, width=32, layers=1, words=200, sentences=500, tokens=14, batch=2)


@dataclass(frozen=True)
class Bench:
    device: str
    size: Size
    rounds: int

    def medians(self, jobs: dict[str, Job]) -> Figures:
        """Milliseconds. The first round warms up."""
        times: dict[str, list[float]] = {name: [] for name in jobs}
        for _ in range(self.rounds + 1):
            for name, job in jobs.items():
                time.sleep(0.1)  # the last contender's threads stop spinning
                start = time.perf_counter()
                job()
                if self.device == "cuda":
                    torch.cuda.synchronize()
                times[name].append(1000 * (time.perf_counter() - start))
        return {f"{name}_ms": statistics.median(values[1:]) for name, values in times.items()}


def random_phrasebook(size: Size, words: list[str]) -> tuple[Phrase, ...]:
    """The plain statements, and made-up denials of SENTENCE tokens on 30 topics."""
    rng, book = Random(0), [one for one in make_phrasebook({}, 1) if not one.denies]
    while len(book) < size.sentences:
        text = " ".join([*rng.choices(words[:20]), *rng.choices(words, k=SENTENCE - 2), "."])
        book.append(Phrase(text, (f"topic {rng.randrange(30)}",), denies=("Fracture",)))
    return tuple(book)


def random_model(size: Size) -> MPO:
    """Its head calls nothing and it never ends early, so every draft has as many denials as `size.tokens` can hold.

    With no `size.sentences` it has no head, and writes that many tokens freely.
    """
    book = random_phrasebook(size, [f"word{number}" for number in range(size.words - 100)]) if size.sentences else ()
    words = sorted({word for one in book for word in one.text.split()} | {UNKNOWN})
    config = Config(
        (*words, *(f"other{number}" for number in range(size.words - len(words)))),
        max_length=size.tokens,
        preprocessing=Preprocessing(size=size.image),
        views=size.views,
        backbone=size.backbone,
        width=size.width,
        layers=size.layers,
        feed_forward=size.width,
        phrasebook=book,
    )
    torch.manual_seed(0)
    settings = {"dataset": "synthetic", "stage": "rl", "recipe": "default", "labeler": "rules", "sections": "findings"}
    origin = {"weights": "random", "layout": "synthetic", "studies": 0}
    settings["data"] = "none"
    model = MPO(config, origin | {"settings": settings | {"backbone": size.backbone}}).eval()
    for module in model.modules():
        if isinstance(module, torch.nn.BatchNorm2d):  # a scale of zero would let a runtime skip whole branches
            module.weight.data.clamp_(min=0.1)
    model.decoder.out.bias.data[END] = -100
    if model.findings:
        model.findings.offset -= 9
    return model


def ending_unevenly(model: MPO) -> MPO:
    """Make the lengths of its samples follow a Weibull law: 0.53 of the limit on average, give or take 0.22."""
    places = torch.arange(model.longest + SENTENCE + 1) - SENTENCE / 2
    survival = -((places.clamp(min=0) / (0.6 * model.config.max_length)) ** 2.5)
    odds = (survival[:-SENTENCE] - survival[SENTENCE:]).expm1().clamp(1e-6, 1e6).to(model.device)  # after each sentence
    opens = model.vocabulary.known([f"word{number}" for number in range(20)])

    def set_end(_: Any, arguments: tuple[Any, ...], logits: Tensor) -> Tensor:
        tokens, _, *caches = arguments
        stop = caches[0][0].keys.shape[2] if caches else tokens.shape[1]
        logits[..., END] = logits.detach()[..., opens].float().logsumexp(2) + odds[stop - tokens.shape[1] : stop].log()
        return logits

    model.decoder.register_forward_hook(set_end)
    return model


def report(rng: Random, parts: int = 4) -> str:
    return " ".join(synthetic.describe(synthetic.choose_findings(rng), rng) for _ in range(parts))


def noise(studies: int, size: Size) -> np.ndarray:
    return np.random.default_rng(0).integers(256, size=(studies, size.views, size.image, size.image), dtype=np.uint8)


def baseline(bench: Bench, dtype: torch.dtype = torch.float32) -> Writer:
    """What a user would otherwise write: torchvision's ResNet, and a BART of the same size under `generate`."""
    size = bench.size
    resnet = get_model(size.backbone)
    cnn = torch.nn.Sequential(*list(resnet.children())[:-2])
    project = torch.nn.Linear(resnet.fc.in_features, size.width)
    sizes = {"layers": size.layers, "attention_heads": 8, "ffn_dim": size.width}
    stacks: dict[str, Any] = {f"{stack}_{name}": n for stack in ("encoder", "decoder") for name, n in sizes.items()}
    bart: Any = BartForConditionalGeneration(BartConfig(vocab_size=size.words + 1, d_model=size.width, **stacks))
    torch.nn.ModuleList([cnn, project, bart]).to(bench.device, dtype).eval()

    @torch.inference_mode()
    def write(pixels: np.ndarray) -> None:
        images = torch.from_numpy(pixels).to(bench.device).flatten(0, 1)[:, None].repeat(1, 3, 1, 1).to(dtype) / 255
        patches = project(cnn(images).flatten(2).transpose(1, 2)).reshape(len(pixels), -1, size.width)
        limits = {"min_new_tokens": size.tokens, "max_new_tokens": size.tokens}
        assert bart.generate(inputs_embeds=patches, num_beams=BEAM, **limits).shape == (len(pixels), size.tokens + 1)

    return write


def against_baseline(bench: Bench, name: str, write: Writer, half: bool) -> Figures:
    """The time of one report, and the studies a second in a batch."""
    size, rival = bench.size, f"{name}_baseline"
    writers = {name: write, rival: baseline(bench, torch.float16 if half else torch.float32)}
    one, many = (
        bench.medians({label: partial(writer, noise(studies, size)) for label, writer in writers.items()})
        for studies in (1, size.batch)
    )
    rates = {f"{label}_studies_per_s": 1000 * size.batch / many[f"{label}_ms"] for label in writers}
    return one | rates | {f"{name}_speedup": one[f"{rival}_ms"] / one[f"{name}_ms"]}
