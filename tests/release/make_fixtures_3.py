"""How the files in fixtures_3/ were made. They are release 3's own output, so never make them with a later commit.

git worktree add ../release3 dff99f8
PYTHONPATH=../release3:../release3/tests:../release3/examples python tests/release/make_fixtures_3.py

The drawings and the backbone's description are those of release 1's fixtures.
"""

import json
import os
import shutil
import signal
from dataclasses import asdict
from pathlib import Path
from unittest.mock import patch

import make_fixtures_2 as second
import torch
from tiny import call, succeed

import export
import train
from rrg import Reporter

SMALL = second.SMALL.replace("--image-size 32", "--image-size 48")
MLE = second.MLE.replace(second.SMALL, SMALL)
second.COMMANDS = {name: line.replace(second.MLE, MLE) for name, line in second.COMMANDS.items()}
second.COMMANDS["rl"] += " --objectives bleu1,detail_f1"
INTERRUPTED = f"{MLE} --dataset synthetic --max-length 36 --run runs/interrupted --steps 8 --validate-every 100"


def interrupt(after):
    """A stage that got SIGTERM during update `after`."""
    update = train.Trainer.update

    def signalled(self, batch, step, epoch):
        if step == after:
            signal.raise_signal(signal.SIGTERM)
        return update(self, batch, step, epoch)

    with patch.object(train.Trainer, "update", signalled):
        call(train, INTERRUPTED)
    return {"command": INTERRUPTED, "step": after}


def with_maps(script, arguments):
    return succeed(script, arguments + " --maps" * (script is export))


if __name__ == "__main__":
    first = Path(__file__).parent.resolve() / "fixtures"
    shutil.copytree(first / "backbones", first.with_name("fixtures_3") / "backbones")
    os.chdir(first.with_name("fixtures_3"))
    shutil.unpack_archive(first / "data.tar.xz")
    torch.manual_seed(0)
    with patch.object(second, "succeed", with_maps):
        expected = second.make() | {"interrupted": interrupt(after=6)}
    drafts = (Reporter("exports/findings")(case["images"], (0, 1)) for case in expected["reports"]["default/rl"])
    Path("expected.json").write_text(json.dumps(expected | {"drafts": list(map(asdict, drafts))}) + "\n")
    for pattern in ("data", "backbones", "scratch", "runs/*/features", "runs/*/*/tensorboard"):
        for scratch in list(Path().glob(pattern)):
            shutil.rmtree(scratch)
    for pattern in (".lock", "*.html", "pareto.*"):
        for scratch in list(Path("runs").rglob(pattern)):
            scratch.unlink()
