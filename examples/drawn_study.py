"""Wrap a frontal and a lateral PNG as a new chest study of a made-up patient, to try an archive with.

python examples/drawn_study.py data/synthetic/images/0001 data/study
"""

import sys
from datetime import datetime
from pathlib import Path

import numpy as np
from PIL import Image
from pydicom import Dataset, uid


def write_study(pictures: list[Path], folder: Path) -> list[Path]:
    folder.mkdir(parents=True, exist_ok=True)
    study, now, paths = uid.generate_uid(), datetime.now(), []
    for picture, view in zip(pictures, ("PA", "LL"), strict=False):
        image = Dataset()
        image.set_pixel_data(np.asarray(Image.open(picture).convert("L")), "MONOCHROME2", 8)
        image.SOPClassUID, image.Modality = uid.ComputedRadiographyImageStorage, "CR"
        image.PatientName, image.PatientID = "Drawing^Test", "DRAWING"
        image.StudyDate, image.StudyTime = f"{now:%Y%m%d}", f"{now:%H%M%S}"
        image.StudyInstanceUID, image.SeriesInstanceUID = study, uid.generate_uid()
        image.BodyPartExamined, image.ViewPosition = "CHEST", view
        paths.append(folder / f"{view}.dcm")
        image.save_as(paths[-1], enforce_file_format=True)
    return paths


if __name__ == "__main__":
    source, folder = map(Path, sys.argv[1:])
    print(*write_study(sorted(source.glob("*.png")) or sys.exit(f"there is no PNG in {source}"), folder))
