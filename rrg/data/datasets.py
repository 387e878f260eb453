"""A study's way from its table to a Dataset. A layout's reader yields entries, which are joined, split and checked."""

import os
import re
from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from rrg.core.errors import UserError, log
from rrg.core.limits import MAX_REPORT_CHARS
from rrg.data import iu, manifests, mimic, r2gen
from rrg.data.naming import USUAL, Naming
from rrg.data.splits import as_recorded, seeded
from rrg.data.studies import MISSING, Dataset, Dropped, Entry, Record, Study, header_of, person, rows_of, with_patients
from rrg.data.synthetic import MARKER, generate
from rrg.data.tables import WORKBOOKS
from rrg.imaging.header import Projection
from rrg.imaging.views import ranked, row_header, select

# What marks a layout in a folder, in order of preference.
_LANDMARKS = ("annotation.json", "annotation.json.gz", *mimic.LANDMARKS, *iu.LANDMARKS, "manifest.*")
_REMEDY = "put a manifest, MIMIC-CXR-JPG or IU X-Ray there (--download fetches it), or name another place with --data"
_NO_REPORT, _NO_IMAGE, _NO_FRONTAL = "no report text in the chosen sections", "no image listed", "no frontal view"
_NO_RECORD = Record()
# A section of these words alone says that it is empty, or points to another.
PLACEHOLDER = re.compile(
    r"""(?:1\.)? (?: [\W_] | (?:
        none | nil | null | n[/.]?a | not | no\s(?:report|text|separate) | pending | tbd | follow | applicable
        | available | given | provided | dictated | reported | recorded | described | discussed | stated | noted
        | see | refer | please | as | per | same | above | below | attached | included | combined | detail(?:s|ed)?
        | findings | impressions? | conclusions? | report | comments? | summary | section | full
        | the | to | in | for | and | under | with
    )\b )*+""",
    re.IGNORECASE | re.VERBOSE,
)


def load_dataset(name: str, path: Path, *, needs: Sequence[str] = ("train", "val"), **reading: Any) -> Dataset:
    """The usable studies of `index_dataset`, each with the views that it is read by. No split in `needs` is empty."""
    index = index_dataset(name, path, needs=needs, **reading)
    return _usable(index, reading["views"], reading.get("frontal_only", False), needs)


def index_dataset(
    name: str,
    path: Path,
    *,
    views: int,
    sections: str = "findings",
    frontal_only: bool = False,
    naming: Naming = USUAL,
    record: Record = _NO_RECORD,
    group: str = "",
    needs: Sequence[str] = ("train", "val"),
) -> Dataset:
    """Every study in its split, usable or not. This needs no image file.

    A run's `record` keeps a seeded split as that run had it. `group` is a manifest's column, which fills `Study.group`.
    """
    if name == "synthetic" and (not path.exists() or path.is_dir() and not any(path.iterdir())):
        log.info("drawing the synthetic set in %s", path)
        generate(path)
    source = find_source(path)
    layout, entries = _read(source, sections, naming, group)
    equalized = layout != "manifest" and mimic.is_mimic(entries)
    if equalized and (views > 1 or frontal_only):
        entries = mimic.with_views(entries, source.parent, by_study=views > 1)
    joined = _join(entries)
    dataset = Dataset([_study(entry, sections) for entry in joined], layout, source, equalized, record=record)
    if layout == "manifest":
        manifests.require_text(source, [study.report for study in dataset.studies], "--report-column")
    return _split(dataset, joined, needs)


def read_image_manifest(path: Path, naming: Naming = USUAL) -> list[Study]:
    """The studies of a manifest for inference, which needs no report or split, and checks each study as it reads it."""
    joined = _join(manifests.read(path, naming, for_inference=True))
    if empty := next((entry for entry in joined if not entry.images), None):
        raise UserError(f"{empty.where} names no image; fill in or delete that row")
    return [_study(entry, "both") for entry in joined]


def find_source(path: Path) -> Path:
    """The file, or the folder of XML reports, that lists the studies."""
    if not path.exists():
        raise UserError(f"{path} does not exist; {_REMEDY}")
    found = [file for landmark in _LANDMARKS for file in sorted(path.glob(landmark))]
    if found or not path.is_dir() or any(path.glob("[0-9]*.xml")):
        return found[0] if found else path
    tables = sorted(file for file in path.glob("[!.~]*") if file.name.lower().endswith(manifests.TABLES))
    tables = [file for file in tables if file.suffix.lower() not in WORKBOOKS] or tables
    if len(tables) > 1:
        raise UserError(f"{path} holds several tables ({tables[0].name}, {tables[1].name}); name one with --data")
    if not tables:
        raise UserError(f"{path} holds no data set; {_REMEDY}")
    return tables[0]


def _read(source: Path, sections: str, naming: Naming, group: str) -> tuple[str, list[Entry]]:
    """The layout's name, and its entries."""
    if source.is_dir() or source.suffix == ".tgz":
        layout, entries = "nlm", iu.read_nlm(source)
    elif source.match(iu.KAGGLE_REPORTS):
        layout, entries = "kaggle", iu.read_kaggle(source)
    elif source.match(mimic.SPLIT_TABLE):
        layout, entries = "mimic-cxr-jpg", mimic.read(source, sections)
    elif content := r2gen.content_of(source):
        layout, entries = "synthetic" if MARKER in content else "r2gen", r2gen.read(source, content, sections, naming)
        naming = replace(naming, image_root="")
    else:
        return "manifest", manifests.read(source, naming, group)
    if group:
        raise UserError(f"{source} is not a manifest, so it has no column {group!r}; list its studies in one")
    if naming != USUAL:
        log.warning("%s is not a manifest, so the names given for its columns or its image root have no effect", source)
    return layout, entries


def _join(entries: Iterable[Entry]) -> list[Entry]:
    """One entry for each study, with its images frontal first."""
    by_id = defaultdict(list)
    for entry in entries:
        by_id[entry.id].append(entry)
    return [rows[0] if len(rows) == 1 and len(rows[0].images) < 2 else _joined(rows) for rows in by_id.values()]


def _joined(rows: Sequence[Entry]) -> Entry:
    cells: dict[str, str] = {}
    for row in rows:
        for name, cell in {**row.text, "patient": row.patient, "split": row.split}.items():
            if cell and cells.setdefault(name, cell) != cell and name not in ("indication", "sentence"):
                remedy = "" if name in ("patient", "split") else "join the parts of one report in one cell, or "
                raise UserError(f"{row.where} gives its study a second, different {name}; {remedy}give it its own id")
    if sentences := list(dict.fromkeys(filter(None, (row.text.get("sentence") for row in rows)))):
        cells["sentence"] = " ".join([*(re.sub(r"(?<=\w)$", ".", one) for one in sentences[:-1]), sentences[-1]])
    first: dict[str, Entry] = {}  # to list each image
    images = [(image, row) for row in rows for image in row.images if first.setdefault(image.path, row) is row]
    images = [images[index] for index in ranked([row_header(image.view) for image, _ in images])]
    return rows[0]._replace(
        images=[image for image, _ in images],
        patient=cells.pop("patient", ""),
        split=cells.pop("split", ""),
        text=cells,
        group=next((row.group for _, row in images if row.group), ""),  # a study's views and scanners may differ
        patient_cell=max(row.patient_cell for row in rows),
    )


def _study(entry: Entry, sections: str) -> Study:
    report, impression, indication = manifests.chosen_report(entry.text, sections)
    name, where, listed, paths = entry.id, entry.where, tuple(entry.images), tuple(one.path for one in entry.images)
    return Study(name, paths, report, entry.patient, listed, entry.group, impression, indication, entry.split, where)


def _split(dataset: Dataset, entries: Sequence[Entry], needs: Sequence[str]) -> Dataset:
    """As the source states it. Failing that as the run had it, as another column or the folders suggest, or seeded."""
    studies, source, hint = with_patients(dataset.studies), dataset.source, entries[0].split_by if entries else ""
    given = {study.split for study in studies} - {""}
    unplaced = [study.where for study in studies if not study.split and study.images and study.report]
    if given and not hint:
        if unplaced:
            raise UserError(f"{unplaced[0]} has no split; write train, val or test")
        return replace(dataset, studies=studies)

    folder = "".join(os.path.commonprefix([entry.id for entry in entries if entry.by_path]).rpartition("/")[:2])
    how = f"taken from {hint}"
    if unplaced or not given:
        studies = seeded(studies, folder)
        how = "seeded 7:1:2 by " + ("patient" if any(study.patient for study in studies) else "study")
        how += "" if dataset.layout == "manifest" else " (published scores use R2Gen's annotation.json)"
    elif "val" not in given:
        val = {one.id for one in seeded([one for one in studies if one.split == "train"], folder) if one.split == "val"}
        studies = [replace(study, split="val") if study.id in val else study for study in studies]
        how += ", with a seeded tenth of train for val"

    if recorded := as_recorded(studies, entries, folder, dataset.record):
        if hint and set(recorded) != set(studies):
            log.warning("%s: the run's own split is kept, whatever %s may say; a new run would differ", source, hint)
        studies = recorded
    elif hint and unplaced and "train" in needs:
        remedy = "write train, val or test in a column named split, or rename what is no split"
        raise UserError(f"{source}: {hint} may hold the split, but is unclear ({rows_of(unplaced)}); {remedy}")
    elif needs or dataset.record.marks:  # otherwise the studies may be taken as a whole
        log.info("%s has no column named split, so that is %s", source, how)
    return replace(dataset, studies=studies, seeded=True)


def _usable(index: Dataset, views: int, frontal_only: bool, needs: Sequence[str]) -> Dataset:
    """Keep the studies that have a report and the files of their chosen views, and say what was dropped."""
    kept, dropped, doubted, missing = [], Dropped(), defaultdict(list), Counter[str]()
    for study in index.studies:
        try:
            study, warnings = _checked(study, index, views, frontal_only)
        except UserError as refusal:
            dropped[str(refusal).partition(";")[0]].append(study.where)
            missing[study.split] += str(refusal) == MISSING
            continue
        kept.append(study)
        for warning in warnings:
            doubted[warning].append(study.where)
    dataset, source = replace(index, studies=kept, indexed=index.studies, missing=missing), index.source
    if missing.total() > len(kept):
        raise UserError(
            f"{missing.total():,} of {missing.total() + len(kept):,} studies in {source} lack their image files "
            f"({rows_of(dropped[MISSING])}); put the images beside it, or correct --data or --image-root"
        )

    is_split = not index.seeded or bool(needs or index.record.marks or index.record.lost)
    sizes = ", ".join(f"{len(studies):,} {split}" for split, studies in dataset.splits.items())
    log.info("%s", f"{source} ({index.layout}): kept {len(kept):,} of {len(index):,} studies" + f": {sizes}" * is_split)
    dropped.announce(expected=(_NO_REPORT, _NO_IMAGE, _NO_FRONTAL))
    if empty := [split for split in needs if not dataset.splits[split]]:
        raise UserError(f"{source} has no usable {empty[0]} study ({sizes}{dropped.causes()}); add some to that split")
    homes = {person(study): study.split for study in reversed(kept) if study.patient and is_split}
    for study in kept:
        if study.patient and homes.get(person(study), study.split) != study.split:
            doubted["the patient is in more than one split"].append(study.where)
    for warning, places in doubted.items():
        log.warning("in %s of the studies kept (%s), %s", f"{len(places):,}", rows_of(places), warning)
    return dataset


def _checked(study: Study, index: Dataset, views: int, frontal_only: bool) -> tuple[Study, Sequence[str]]:
    """The study with its chosen views, and its warnings. Only a manifest's gets the choice and checks of inference."""
    report, impression = study.report, study.impression
    if len(report) > MAX_REPORT_CHARS:
        raise UserError(f"report longer than {MAX_REPORT_CHARS:,} characters")
    if impression and PLACEHOLDER.fullmatch(impression):
        report, impression = report.removesuffix(impression).rstrip(), ""
    if PLACEHOLDER.fullmatch(report.removesuffix(impression)):  # "Findings: None." would teach that it is normal
        report = impression
    if not report or not study.images:
        raise UserError(_NO_IMAGE if report else _NO_REPORT)

    order, warnings = select(study.listed, views) if index.layout == "manifest" else (range(len(study.listed)), [])
    chosen = tuple(study.listed[place] for place in order)[:views]
    usual = Projection.FRONTAL if index.equalized else Projection.UNKNOWN  # only MIMIC names each frontal's view
    if frontal_only and header_of(chosen[0]).projection not in (Projection.FRONTAL, usual):
        raise UserError(_NO_FRONTAL)
    paths = tuple(image.path for image in chosen)
    if not all(map(os.path.isfile, paths)):
        raise UserError(MISSING)
    return replace(study, images=paths, listed=chosen, report=report, impression=impression), warnings
