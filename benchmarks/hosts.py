"""How often the Node example writes the report that infer.py writes, on a data set's validation images.

python benchmarks/hosts.py model data/pairs
"""

import json
import random
import subprocess
import sys
import tempfile
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
sys.path.insert(0, str(ROOT))

import click
from PIL import Image

from rrg import Reporter
from rrg.cli import PATH, Command
from rrg.data.datasets import load_dataset


@click.command(cls=Command, help=__doc__)
@click.argument("model", type=PATH)
@click.argument("data", type=PATH)
@click.option("--count", default=200, help="Images to draw. Node is given each as a PNG.")
def main(model: Path, data: Path, count: int) -> None:
    reporter = Reporter(model, device="cpu")
    files = [study.images[0] for study in load_dataset("custom", data, views=1).splits["val"]]
    images = random.Random(0).sample(files, min(count, len(files)))
    prefs, same = ["1,0", "0.5,0.5", "0,1"], 0
    with tempfile.NamedTemporaryFile(suffix=".png") as png:
        command = ["node", f"{ROOT}/examples/node/report.mjs", str(model), png.name, "--json"]
        command += [f"--pref={pref}" for pref in prefs]
        for image in images:
            Image.open(image).save(png.name)
            written = subprocess.run(command, capture_output=True, text=True, check=True).stdout
            reports = [json.loads(line)["report"] for line in written.splitlines()]
            same += reports == [draft.report for draft in reporter.sweep(image, prefs)]
    print(f"{same} of {len(images)} images have the same report at each of {'; '.join(prefs)}")


if __name__ == "__main__":
    main()
