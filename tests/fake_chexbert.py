"""A tiny checkpoint in CheXbert's layout. Its weights are random: its labels vary with the text and mean nothing."""

import string
from pathlib import Path

import torch
from transformers import BertConfig, BertModel

WIDTH = 16
WORDS = "the is are there no and or with of in normal heart size lungs clear left right pleural effusion pneumothorax"
CHARACTERS = string.ascii_lowercase + string.digits
VOCABULARY = list(
    dict.fromkeys(
        ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *WORDS.split(), *string.punctuation, *CHARACTERS]
        + [f"##{character}" for character in CHARACTERS]
    )
)


def tiny_config(layers=2):
    return BertConfig(
        vocab_size=len(VOCABULARY),
        hidden_size=WIDTH,
        num_hidden_layers=layers,
        num_attention_heads=1,
        intermediate_size=2 * WIDTH,
        initializer_range=0.5,  # at the usual 0.02, every text would get the same labels
    )


def make_chexbert(path):
    """Write the checkpoint to the file `path` and vocab.txt beside it. Returns the path, for MPO_CHEXBERT."""
    path = Path(path)
    path.parent.mkdir(parents=True, exist_ok=True)
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(0)
        state = {f"module.bert.{name}": value for name, value in BertModel(tiny_config()).state_dict().items()}
        for index, classes in enumerate([4] * 13 + [2]):
            state[f"module.linear_heads.{index}.weight"] = torch.randn(classes, WIDTH)
            state[f"module.linear_heads.{index}.bias"] = torch.randn(classes)
    torch.save({"epoch": 1, "model_state_dict": state, "optimizer_state_dict": {"state": {}, "param_groups": []}}, path)
    path.with_name("vocab.txt").write_text("\n".join(VOCABULARY) + "\n")
    return path
