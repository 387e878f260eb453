"""Tiny models, and the scripts run as a user runs them."""

import os
import subprocess
import sys

import torch
from checkout import ROOT
from click.testing import CliRunner

from mpo import MPO, Config
from rrg.core.observations import LIKELY, NO_FINDING, POSITIVE, POSSIBLE, UNCERTAIN, UNLIKELY
from rrg.core.phrasebook import FINDINGS, FURTHER, Details
from rrg.core.preprocessing import Preprocessing
from rrg.core.vocabulary import SEPARATOR
from rrg.core.vocabulary import parts as split_parts
from rrg.metrics.flaws import flaws
from rrg.reading.phrasebook import make_phrasebook
from rrg.reading.rules import RuleLabeler, denials
from rrg.reading.text import sentence_texts, tokenize
from rrg.reading.wording import plain

WORDS = (",", ".", "<unk>", "clear", "effusion", "heart", "is", "large", "lungs", "no", "normal", "xxxx")
FUSIONS = ("pvf", "concat", "add", "mul", "none")
SIZES = "--image-size 32 --width 16 --layers 1 --heads 2 --feed-forward 16 --max-length 12"
SAID = """The lungs are otherwise clear. No acute cardiopulmonary abnormality. Bony structures are intact. Heart normal.
    No focal consolidation, effusion, or pneumothorax. The lungs are well expanded and clear. The trachea is midline.
    The cardiomediastinal silhouette is normal. Small left effusion. An opacity is seen in the right lower lobe."""
BOOK = make_phrasebook(dict.fromkeys(sentence_texts(tokenize(SAID)), 1), min_count=1)


def tiny_model(seed=0, findings=True, parts=False, **changes):
    """Random throughout: the parts that start at zero would hide a fault in them."""
    torch.manual_seed(seed)
    fields = {"width": 16, "layers": 2, "heads": 2, "feed_forward": 24, "max_length": 9, "objectives": ("bleu1", "f1")}
    words = sorted({word for one in BOOK for word in one.text.split()}) if findings else WORDS
    fields |= {"vocabulary": (*words, *[SEPARATOR] * parts), "phrasebook": BOOK * findings}
    fields |= {"backbone": "resnet10", "preprocessing": Preprocessing(size=64)} | changes
    settings = {"dataset": "custom", "stage": "rl", "recipe": "default", "labeler": "rules", "backbone": "resnet10"}
    settings |= {"data": "data/custom", "sections": "findings"}
    model = MPO(Config(**fields), {"settings": settings, "weights": "random", "layout": "manifest", "studies": 1})
    with torch.no_grad():
        for name, parameter in model.named_parameters():
            if not name.startswith("extractor."):
                parameter += torch.randn_like(parameter) * (0.02 if name == "fusion.expand.weight" else 0.3)
        if head := model.findings:
            head.slope.fill_(0.2)
            head.offset.fill_(-2)
            head.detail_slope += 1
            head.thresholds[:NO_FINDING, 1], head.doubts[:] = -1.5, torch.linspace(-1, -2.5, head.doubts.shape[1])
            head.urgent[FINDINGS.index("Pneumothorax")] = -2
        model.familiarity.usual.normal_(0, 1e-3)
    return model.eval()


def assert_sound(config, tokens, calls, details):
    """By the phrasebook's own records, and apart from those by the rule labeler."""
    book, calls = {one.text: one for one in config.phrasebook}, dict(zip(FINDINGS, calls, strict=True))
    called = {name for name in FINDINGS if calls[name] >= POSSIBLE}
    has_parts = SEPARATOR in config.vocabulary
    assert tokens.count(SEPARATOR) == has_parts and not any(flaws(tokens, has_parts=has_parts)), tokens
    for part in split_parts(tokens)[: 1 + has_parts]:
        phrases, text = [book[sentence] for sentence in sentence_texts(part)], " ".join(part)
        topics, stated = [topic for one in phrases for topic in one.topics], [one for one in phrases if one.states]
        assert len(topics) == len(set(topics)) and phrases[: len(stated)] == stated
        assert {one.states for one in stated} == called - set(map(FURTHER.get, called))
        for one in stated:
            sure = plain(one.states, Details(*details[FINDINGS.index(one.states)]), calls[one.states] == POSSIBLE)
            assert one[1:] == sure.phrase()[1:]
        for one in phrases:
            assert {calls[name] for name in set(one.denies) - (called if one.otherwise else set())} <= {UNLIKELY}
            assert not one.otherwise or called & set(one.denies)
        assert len(part) < config.max_length or len(phrases) == max(1, len(stated))
        (labels,) = RuleLabeler()([text])
        for index, (name, label) in enumerate(zip(FINDINGS[:NO_FINDING], labels, strict=False)):
            assert (label == POSITIVE, label == UNCERTAIN) == (calls[name] == LIKELY, calls[name] == POSSIBLE), text
            assert calls[name] == UNLIKELY or index not in denials(text), text


def noise(studies, views=1, size=64):
    """Images that differ enough for a random model to tell them apart."""
    generator = torch.Generator().manual_seed(studies)
    coarse = torch.randint(256, (studies, views, 2, 2), generator=generator, dtype=torch.uint8)
    return coarse.repeat_interleave(size // 2, 2).repeat_interleave(size // 2, 3)


def call(script, arguments):
    """A script's command line, in this process. An exception that a user would see as a traceback is raised."""
    return CliRunner().invoke(script.main, arguments.split(), catch_exceptions=False)


def succeed(script, arguments):
    result = call(script, arguments)
    assert result.exit_code == 0, result.stderr
    return result


def refusal(script, arguments):
    """The one line with which a script refuses."""
    result = call(script, arguments)
    errors = [line for line in result.stderr.splitlines() if line.startswith("error: ")]
    assert result.exit_code != 0 and errors == result.stderr.splitlines()[-1:], result.stderr
    return errors[0]


def python(arguments, cwd=ROOT, **environment):
    command = [sys.executable, *(arguments.split() if isinstance(arguments, str) else arguments)]
    return subprocess.run(command, cwd=cwd, env=os.environ | environment, capture_output=True, text=True, timeout=300)
