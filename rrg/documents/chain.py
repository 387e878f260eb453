"""A report as a standard document, and its place among the drafts of its study.

The current draft is the one that no other names as its predecessor. `settle` keeps that the one last asked for.
"""

import hashlib
import json
import os
import re
import uuid
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from functools import lru_cache
from importlib import import_module
from pathlib import Path
from types import ModuleType
from typing import Any

from rrg.core.errors import UserError
from rrg.core.files import write_text
from rrg.documents import fhir
from rrg.documents.report import WITHDRAWN, Lineage, Report, derive, patient
from rrg.imaging.header import INHERITED
from rrg.imaging.images import peek_header
from rrg.imaging.views import Views

FORMATS = ("sr", "tid1500", "fhir")
# How a Study Instance UID looks in a file's bytes: after its tag and length, or as a URN.
STUDY_IN_SR, STUDY_IN_FHIR = re.compile(rb"(?s) \0\r\0....([\d.]+)"), re.compile(rb"urn:oid:([\d.]+)")


@dataclass(frozen=True)
class Document:
    uid: str  # the SR's SOP Instance UID, or the FHIR resource's id
    content: Any  # a pydicom data set, or a FHIR resource as a dict
    report: Report


def standard(form: str) -> ModuleType:
    """Both modules have `uid(key)` and `lineage(document)`. The SR's libraries are slow to load, so only on demand."""
    return fhir if form == "fhir" else import_module("rrg.documents.sr")


def current(drafts: Sequence[Lineage]) -> list[Lineage]:
    """Those that nothing replaces. A signed report is no longer a draft."""
    replaced = {uid for draft in drafts for uid in draft.replaces}
    return list({draft.uid: draft for draft in drafts if draft.uid not in replaced and not draft.signed}.values())


@lru_cache(4096)
def keys(form: str, request: uuid.UUID, replaces: frozenset[str]) -> dict[str, uuid.UUID]:
    """By UID, the keys that a draft on a request may have: the request's own, then some made from what it replaces."""
    series = [request]
    for _ in range(8):  # more than one is needed only where drafts were deleted
        series.append(derive(series[-1], sorted(replaces)))
    return {standard(form).uid(key): key for key in series}


def basis(views: Views) -> dict[str, str]:
    """What may change under the same UIDs. A draft records the mark, or in earlier releases only the patient."""
    inherited = [getattr(header, keyword) for header in views.headers for keyword in INHERITED]
    doubts = sorted({warning.code for warning in views.warnings} - {"view-left-out"})
    mark = derive(hashlib.sha256(views.pixels.tobytes()).hexdigest(), inherited, doubts)
    return {"mark": f"input {mark}"} | (patient(views.headers[0]) if views.headers else {})


def settle(
    form: str,
    request: uuid.UUID,
    drafts: Sequence[Lineage],
    together: Sequence[uuid.UUID] = (),
    views: Views | None = None,
) -> tuple[uuid.UUID, list[Lineage]]:
    """The key of the draft that answers a request, and what it replaces among its study's `drafts`.

    That is an existing draft if it is the only current one, or if signing has left none, and it rests on these `views`.
    Otherwise it is a new one, which replaces every current draft but those on the requests made `together` with it.
    """
    histories = {frozenset(draft.replaces) for draft in drafts}
    spared = {uid for other in together if other != request for old in histories for uid in keys(form, other, old)}
    rivals = [draft for draft in current(drafts) if draft.uid not in spared]
    standing = rivals if len(rivals) == 1 else []
    if not rivals and any(draft.signed for draft in drafts):
        standing = list(drafts)
    for draft in standing:
        key = keys(form, request, frozenset(draft.replaces)).get(draft.uid)
        if key and (views is None or draft.basis.items() <= basis(views).items()):
            return key, [old for old in drafts if old.uid in draft.replaces]
    taken = {uid for draft in drafts for uid in (draft.uid, *draft.replaces)}
    free = (key for uid, key in keys(form, request, frozenset(old.uid for old in rivals)).items() if uid not in taken)
    return next(free, uuid.uuid4()), rivals


def make_document(
    form: str, key: uuid.UUID, replaces: Sequence[Lineage], report: Report, views: Views, name: str
) -> Document:
    if form == "tid1500" and report.regions and 0 < len(views.headers) < len(views.order):
        raise UserError("a region in tid1500 needs every view as DICOM; use the format sr")
    own = {"name": name} if form == "fhir" else {"tid1500": form == "tid1500"}
    content = standard(form).build(report, views.headers, key, replaces, basis(views)["mark"], **own)
    return Document(standard(form).uid(key), content, report)


def withdrawal(form: str, drafts: Sequence[Lineage], refusal: UserError, model: dict[str, str]) -> Document | None:
    """What takes the place of a refused study's current drafts, if it has any. It may be among `drafts` already."""
    if not current(drafts) or len({draft.study for draft in drafts}) > 1:
        return None
    text, reason = "The earlier draft on this study is withdrawn. Do not use it.", str(refusal).partition(";")[0]
    report = Report(text, {}, 0.0, (reason,), (), model, warning_codes=(WITHDRAWN,))
    key, replaces = settle(form, derive(drafts[0].study, WITHDRAWN), drafts)
    uid = standard(form).uid(key)
    there = {draft.uid: draft.content for draft in drafts}
    return Document(uid, there.get(uid) or standard(form).build(report, (), key, replaces), report)


class Shelf:
    """A folder with a file for each draft. It is its own record of what is done, so files may come and go by hand."""

    def __init__(self, folder: Path, form: str) -> None:
        self.folder, self.form = folder, form
        self.suffix, pattern = (".json", STUDY_IN_FHIR) if form == "fhir" else (".dcm", STUDY_IN_SR)
        self.requests: dict[str, dict[str, list[uuid.UUID]]] = defaultdict(dict)  # this command's, by study and name
        self.drafts = lru_cache(16)(self._drafts)
        # Parsing is slow, so files are sorted by the studies that their bytes name as the command begins.
        self.files: dict[bytes, list[str]] = defaultdict(list)
        for entry in os.scandir(folder) if folder.is_dir() else ():
            is_readable = entry.name.endswith(self.suffix) or os.access(entry, os.R_OK)
            if entry.is_file() and is_readable and not entry.name.startswith("."):
                with open(entry, "rb", buffering=0) as file:  # noqa: PTH123
                    named = set(pattern.findall(start := file.read(2**16)))
                # It may be deflated, or in UTF-16.
                if not named and (form != "fhir" or b"{" in start[:16]) and (draft := self._lineage(Path(entry))):
                    named = {digits(draft.study)}
                for study in named or {b""}:
                    self.files[study].append(entry.path)

    def _lineage(self, path: Path) -> Lineage | None:
        try:
            document = json.loads(path.read_bytes()) if self.form == "fhir" else peek_header(path).dataset
            return standard(self.form).lineage(document)
        except (UserError, ValueError):  # no document, and so none of ours
            return None

    def _drafts(self, study: str) -> dict[Path, Lineage]:
        paths = map(Path, sorted(self.files.get(digits(study), []) if study else []))
        return {path: draft for path in paths if (draft := self._lineage(path)) and draft.study == study}

    def settle(self, study: str, request: uuid.UUID, views: Views | None) -> tuple[uuid.UUID, list[Lineage]]:
        together = [key for keys in self.requests[study].values() for key in keys] if study else []
        return settle(self.form, request, list(self.drafts(study).values()), together, views)

    def path(self, study: str, uid: str) -> Path:
        """Where a document is, or will be."""
        copies = (path for path, draft in self.drafts(study).items() if draft.uid == uid)
        return next(copies, self.folder / f"{uid}{self.suffix}")

    def has(self, study: str, name: str, views: Views | None = None) -> bool:
        """Whether all that was asked under a name is answered. Without `views`, going by UIDs alone."""
        keys = [self.settle(study, request, views)[0] for request in self.requests[study].get(name, [])]
        return bool(keys) and all(self.path(study, standard(self.form).uid(key)).exists() for key in keys)

    def add(self, study: str, document: Document) -> dict[str, str]:
        """Write it, unless it is there, and give its path under the name of its standard."""
        path = self.path(study, document.uid)
        if not path.exists() and self.form == "fhir":
            write_text(path, json.dumps(document.content))
        elif not path.exists():
            standard(self.form).write_sr(document.content, self.folder)
        return {"fhir" if self.form == "fhir" else "sr": str(path)}


def digits(uid: str) -> bytes:
    """As much of a UID as the patterns take."""
    return re.split(rb"[^\d.]", uid.encode(errors="replace"))[0]
