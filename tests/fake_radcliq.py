"""Offline stand-ins for RadCliQ's three models. Scores rise with shared words and mean nothing more."""

import json
import os
import sys
from pathlib import Path

import torch
from fake_chexbert import VOCABULARY, make_chexbert, tiny_config
from transformers import BertModel, BertTokenizer

# radeval's interface and habits: every word is an entity, related to the word after it.
RADGRAPH = """
import os

import RadEval

CACHE_DIR = os.path.join(os.path.dirname(__file__), "cache")


class RadGraph:
    def __init__(self, model_type, cuda):
        print("Using device: cpu")

    def __call__(self, reports):
        return {str(index): {"entities": entities(report.split())} for index, report in enumerate(reports)}


def entities(words):
    return {
        str(place): {"tokens": word, "label": "OBS-DP", "relations": [["modify", str(place + 1)]][: len(words) - place]}
        for place, word in enumerate(words, start=1)
    }
"""


def make_radcliq(folder):
    """Write the stand-ins into `folder`. Returns the environment variables that make a new process use them."""
    folder = Path(folder)
    package = folder / "radeval" / "metrics"
    package.mkdir(parents=True, exist_ok=True)
    (package.parent / "__init__.py").touch()
    (package / "radgraph.py").write_text(RADGRAPH)
    (package / "cache/radgraph").mkdir(parents=True, exist_ok=True)
    (package / "cache/radgraph/weights.th").touch()
    reader = {"token_indexers": {"bert": {"model_name": "owner/pubmedbert"}}}
    (package / "cache/radgraph/config.json").write_text(json.dumps({"dataset_reader": reader}))
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(0)
        BertModel(tiny_config()).save_pretrained(folder / "bertscore")
    words = {word: index for index, word in enumerate(VOCABULARY)}
    BertTokenizer(vocab=words, model_max_length=512).save_pretrained(folder / "bertscore")
    return {
        "PYTHONPATH": os.pathsep.join(filter(None, [str(folder), os.environ.get("PYTHONPATH")])),
        "MPO_BERTSCORE": str(folder / "bertscore"),
        "MPO_CHEXBERT": str(make_chexbert(folder / "chexbert.pth")),
    }


def use_radcliq(folder, monkeypatch):
    """Make this process and its children use the stand-ins until the test ends."""
    for name, value in make_radcliq(folder).items():
        monkeypatch.setenv(name, value)
    monkeypatch.syspath_prepend(folder)
    for name in ("RadEval", "radeval", "radeval.metrics", "radeval.metrics.radgraph"):
        monkeypatch.setitem(sys.modules, name, None)  # so that the end of the test undoes the import
        del sys.modules[name]
