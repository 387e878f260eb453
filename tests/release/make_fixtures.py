"""How the files in fixtures/ were made. They are release 1's own output, so never make them with a later commit.

git worktree add ../release1 20f0885
pip install --target ../transformers-5.0.0 transformers==5.0.0
PYTHONPATH=../release1 python tests/release/make_fixtures.py convolutional
PYTHONPATH=../release1:../transformers-5.0.0 python tests/release/make_fixtures.py dinov2
"""

import copy
import inspect
import json
import lzma
import os
import pkgutil
import shutil
import signal
import sys
from pathlib import Path
from unittest.mock import patch

import numpy as np
import torch
import transformers
from click.testing import CliRunner
from safetensors.torch import save_file

import evaluate
import export
import infer
import mpo
import train
from rrg import synthetic
from rrg.images import read_image

SMALL = "--image-size 32 --width 24 --layers 1 --heads 2 --feed-forward 32 --max-length 36"
MLE = f"--stage mle --dataset synthetic {SMALL} --lr 1e-2 --backbone-lr 5e-3 --lr-decay 0.97"
RL = "--stage rl --dataset synthetic --lr 1e-3"
PREFERENCES = [(1, 0), (0.5, 0.5), (0, 1)]
TAUGHT = """rrg:Reporter rrg:Reporter.__call__ rrg:Reporter.sweep rrg:Report mpo:Config mpo:MPO mpo:MPO.load
    mpo:MPO.save mpo:MPO.generate rrg.images:read_image rrg.images:Preprocessing rrg.images:Radiograph
    rrg.sr:structured_report rrg.sr:write_sr rrg.fhir:diagnostic_report rrg.rules:mentions rrg.rules:contradictions
    rrg.rules:Mention rrg.rules:RuleLabeler"""


def run(script, arguments):
    result = CliRunner().invoke(script.main, arguments.split(), catch_exceptions=False)
    print(arguments, result.stderr[-400:], sep="\n", flush=True)
    assert result.exit_code in (0, 128 + signal.SIGTERM)
    return result.stdout


def interrupted(arguments, after):
    """A stage that got SIGTERM during update `after`."""
    update = train.Trainer.update

    def signalled(self, inputs, studies, step, epoch):
        if step == after:
            signal.raise_signal(signal.SIGTERM)
        return update(self, inputs, studies, step, epoch)

    with patch.object(train.Trainer, "update", signalled):
        run(train, arguments)
    return {"command": arguments, "step": after}


def backbone(name, config):
    config.save_pretrained(f"backbones/{name}")
    processor = {"image_processor_type": "ViTImageProcessor", "size": {"height": 32, "width": 32}}
    Path(f"backbones/{name}/preprocessor_config.json").write_text(json.dumps(processor))
    return f"--backbone backbones/{name}"


def reports(checkpoint):
    """The tokens for four studies with different reports. None is a near tie: noise on the weights changes none."""
    model = mpo.MPO.load(checkpoint)
    config = model.config
    studies = [[f"data/synthetic/images/{n:04d}/{view}.png" for view in range(config.views)] for n in range(40)]
    pixels = np.array([[read_image(image, config.preprocessing).pixels for image in study] for study in studies])
    pixels = torch.from_numpy(pixels)
    shaken = [copy.deepcopy(model) for _ in range(3)]
    for other in shaken:
        for parameter in other.parameters():
            parameter.data *= 1 + 3e-3 * torch.randn_like(parameter)
    found, *others = (each.generate(pixels, PREFERENCES) for each in (model, *shaken))

    cases = {}
    for index, images in enumerate(studies):
        tokens = [one.ids for one in found[index]]
        if all([one.ids for one in other[index]] == tokens for other in others):
            case = {"images": images, "tokens": tokens, "scores": [one.score for one in found[index]]}
            cases.setdefault(tuple(tokens), case)
    steered_first = sorted(cases.values(), key=lambda case: -len(set(case["tokens"])))
    print(checkpoint, "distinct reports of each case:", [len(set(case["tokens"])) for case in steered_first])
    return steered_first[:4]


def repeating_resnet10():
    """ResNet-10's 20 MB, made of 1,009 numbers over and over, so that a checkpoint compresses."""
    state = mpo._resnet("resnet10")[0].state_dict()
    numbers = np.random.default_rng(0).standard_normal(1009, np.float32)
    for name, tensor in state.items():
        if tensor.ndim == 4:
            state[name] = torch.from_numpy(np.resize(numbers, tensor.shape)) * (2 / tensor[0].numel()) ** 0.5
    save_file(state, "repeating.safetensors")
    return "--weights repeating.safetensors --freeze-backbone"


def interface():
    flags, signatures = {}, {}
    for script in (train, evaluate, export, infer):
        flags[script.__name__] = {
            flag: list(getattr(option.type, "choices", ()))
            for option in script.main.params
            for flag in option.opts + option.secondary_opts
        }
    for name in TAUGHT.split():
        parameters = inspect.signature(pkgutil.resolve_name(name)).parameters.values()
        signatures[name] = [f"{p.name} {p.kind.name}{'' if p.default is p.empty else ' optional'}" for p in parameters]
    return {"flags": flags, "signatures": signatures}


def convolutional():
    synthetic.generate(Path("data/synthetic"), studies=90, size=32)
    sizes = {"embedding_size": 8, "hidden_sizes": [12, 24], "depths": [1, 1], "layer_type": "basic"}
    cnn = backbone("resnet", transformers.ResNetConfig(**sizes))
    run(train, f"{MLE} {cnn} --steps 240 --run runs/default")
    run(train, f"{RL} --steps 60 --run runs/default")
    run(evaluate, "--run runs/default --grid 0.5")
    run(export, "--run runs/default --out exports/default")
    run(train, f"{MLE} {cnn} --steps 200 --run runs/paper --recipe paper --text r2gen --views 2 --select loss")
    run(train, f"{RL} --steps 8 --run runs/paper --objectives bleu1,rouge_l")
    run(export, "--run runs/paper --out exports/paper")
    shutil.copy("runs/paper/rl/best.safetensors", "paper.safetensors")
    run(train, f"{MLE} {repeating_resnet10()} --steps 200 --run runs/resnet10")
    shutil.copy("runs/resnet10/mle/best.safetensors", "resnet10.safetensors")

    checkpoints = ("runs/default/mle/best", "runs/default/rl/best", "paper", "resnet10")
    stage = interrupted(f"{RL} --steps 8 --run runs/interrupted --init runs/default/mle", after=6)
    line = run(infer, "data/synthetic/images/0000/0.png --model exports/default --format json")
    expected = {"reports": {name: reports(f"{name}.safetensors") for name in checkpoints}, "interrupted": stage}

    Path("resnet10.safetensors.xz").write_bytes(lzma.compress(Path("resnet10.safetensors").read_bytes()))
    for scratch in ("runs/paper", "runs/resnet10"):
        shutil.rmtree(scratch)
    for scratch in ("resnet10.safetensors", "repeating.safetensors"):
        Path(scratch).unlink()
    shutil.make_archive("data", "xztar", base_dir="data", owner="root", group="root")
    return expected | interface() | {"infer": json.loads(line)}


def dinov2():
    """With SwiGLU, whose first layer later versions of transformers not only rename but split in two."""
    assert transformers.__version__ == "5.0.0"
    sys.modules["kernels"] = None  # an optional package, whose later versions break 5.0.0
    shutil.unpack_archive("data.tar.xz")
    sizes = {"hidden_size": 16, "num_hidden_layers": 2, "num_attention_heads": 2, "mlp_ratio": 2}
    vit = backbone("dinov2", transformers.Dinov2Config(image_size=32, patch_size=8, use_swiglu_ffn=True, **sizes))
    run(train, f"{MLE} {vit} --steps 240 --run runs/dinov2")
    shutil.copy("runs/dinov2/mle/best.safetensors", "dinov2.safetensors")
    shutil.rmtree("runs/dinov2")
    stage = interrupted(f"{MLE} {vit} --steps 8 --run runs/interrupted", after=6)
    return {"reports": {"dinov2": reports("dinov2.safetensors")}, "interrupted": stage}


if __name__ == "__main__":
    folder = Path(__file__).parent / "fixtures"
    folder.mkdir(exist_ok=True)
    os.chdir(folder)
    torch.manual_seed(0)
    expected = {"convolutional": convolutional, "dinov2": dinov2}[sys.argv[1]]()
    Path(f"{sys.argv[1]}.json").write_text(json.dumps(expected) + "\n")
    for scratch in [Path("data"), *Path().glob("runs/*/features"), *Path().glob("runs/*/*/tensorboard")]:
        shutil.rmtree(scratch)
    for pattern in ("events.out.*", ".lock", "*.html", "pareto.*"):
        for scratch in list(Path("runs").rglob(pattern)):
            scratch.unlink()
