"""Give each report of R2Gen's IU X-Ray annotation a random image from a folder, so that a model has nothing to see.

    python benchmarks/unrelated_images.py data/iu/annotation.json RADIOGRAPHS runs/table1/data

Reports and splits stay as they are. The result holds IU's text, so keep it out of the repository.
"""

import json
import random
import shutil
import sys
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parent.parent))

import click

from rrg.cli import PATH, Command
from rrg.core.errors import UserError
from rrg.core.files import write_json


@click.command(cls=Command, help=__doc__)
@click.argument("annotation", type=PATH)
@click.argument("images", type=PATH)
@click.argument("out", type=PATH)
def main(annotation: Path, images: Path, out: Path) -> None:
    splits = json.loads(annotation.read_bytes())
    studies = [study for split in splits.values() for study in split]
    files = sorted(path for path in images.rglob("*") if path.suffix in (".png", ".jpg"))
    if len(files) < len(studies):
        raise UserError(f"{images} has {len(files)} PNG or JPEG images, too few for {len(studies)} reports")
    (out / "images").mkdir(parents=True, exist_ok=True)
    for study, file in zip(studies, random.Random(0).sample(files, len(studies)), strict=True):
        study["image_path"] = [study["id"] + file.suffix]  # its own name may tell a patient, who would span the splits
        shutil.copyfile(file, out / "images" / study["image_path"][0])
    write_json(out / "annotation.json", splits)


if __name__ == "__main__":
    main()
