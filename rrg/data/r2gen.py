"""R2Gen's annotation.json: one object with a list of records for each split."""

import os
from pathlib import Path
from typing import Any

from rrg.core.errors import log
from rrg.data import iu
from rrg.data.manifests import STUDY_COLUMNS, image_names, image_root, sample, under
from rrg.data.naming import Naming
from rrg.data.studies import Entry, known_split
from rrg.data.tables import Columns, json_row, json_values, read_text
from rrg.imaging.views import Listed

_NEEDED: Columns = {"id": (), "report": (), "image_path": ("image_paths", "images", "image")}
_COLUMNS = {**_NEEDED, "patient": ("patient_id", "subject_id"), "indication": STUDY_COLUMNS["indication"]}


def content_of(path: Path) -> dict[str, Any] | None:
    """None for any other file."""
    is_json = path.name.lower().endswith((".json", ".json.gz"))
    values = [value for _, value in json_values(path, read_text(path))] if is_json else []
    return values[0] if len(values) == 1 and isinstance(values[0], dict) and any(map(known_split, values[0])) else None


def read(path: Path, content: dict[str, Any], sections: str, naming: Naming) -> list[Entry]:
    if sections != "findings":
        log.warning("%s has one text a study, which is used as it is: the choice of sections has no effect", path)
    rows = []
    for key, records in content.items():
        if (split := known_split(key)) and isinstance(records, list):
            for number, record in enumerate(records, start=1):
                rows.append((json_row(record, _COLUMNS, list(_NEEDED), f"{path}, {key} record {number}"), split))
        elif split or isinstance(records, list):
            log.warning("%s: ignoring %r, which is not a list under train, val or test", path, key)

    names = [name for row, _ in sample(rows) for name in image_names(row["image_path"])[:1]]
    places = [str(Path(image_root(path, naming), place)) for place in ("images", ".", "files", "images/files")]
    root = next((place for place in places if any(os.path.isfile(under(place, name)) for name in names)), "")  # noqa: PTH113
    entries, section = [], sections.replace("both", "findings")
    for row, split in rows:
        images = [Listed(under(root or places[0], name)) for name in image_names(row["image_path"])]
        text = {section: row["report"], "indication": row.get("indication", "")}
        entries.append(Entry(row.where, row["id"], images, text, row.get("patient", ""), split))
    is_iu = not root and names and names[0].startswith("CXR")
    return iu.with_published_images(entries, path.parent) if is_iu else entries
