"""Find out how a data set is laid out, and load it."""

from pathlib import Path

from rrg import synthetic
from rrg.errors import UserError, log
from rrg.studies import Dataset, Study, empty_splits, known_split, usable
from rrg.tables import read_json


def load_dataset(name: str, path: Path, *, views: int, sections: str = "findings") -> Dataset:
    if name == "synthetic" and not path.exists():
        log.info("drawing the synthetic set in %s", path)
        synthetic.generate(path)
    file = path / "annotation.json" if path.is_dir() else path
    if not file.exists():
        raise UserError(f"{file} does not exist; point --data at the data set")
    content, splits = read_json(file), empty_splits()
    for key, records in content.items():
        if split := known_split(key):
            for record in records:
                images = tuple(str(file.parent / "images" / image) for image in record["image_path"])
                splits[split].append(Study(str(record["id"]), images, record["report"]))
    return usable(Dataset(splits, "synthetic" if synthetic.MARKER in content else "r2gen", file), views)
