"""Give each stable chest study in Orthanc one current draft, as a DICOM SR.

A study is due once the change feed shows a new instance, or its files are not those that were last seen. It is known by
its Study Instance UID, as Orthanc splits one whose patient was corrected. The log names it by a number in the feed.
"""

import io
import json
import logging
import os
import random
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial
from itertools import islice
from pathlib import Path
from typing import Any

import click
import httpx
from pydicom import Dataset
from pydicom.uid import UID
from pyorthanc import Orthanc

from rrg.cli import PATH, Command, device_option
from rrg.core.errors import UserError
from rrg.core.files import write_text
from rrg.core.preference import parse_all
from rrg.documents import sr
from rrg.documents.chain import current
from rrg.documents.report import ALGORITHM, WITHDRAWN
from rrg.imaging.header import NOTES, RADIOGRAPHY, Header, text
from rrg.imaging.images import peek_header
from rrg.imaging.views import Remote, images_among
from rrg.runtime.reporter import FOREIGN, SYNTHETIC, Reporter

POLL_SECONDS, RETRY_SECONDS = 0.2, 30
LATEST, RECOUNTS = 100, 3  # the feed shows no deletion, so each step looks at a few of the latest studies, and of all
MENDING = 0.02  # the chance at each step that two current drafts are mended: two bridges at once would leave two again

log = logging.getLogger("bridge")


class NotStored(Exception):
    """Orthanc answers 200 even when a filter rejects an instance."""


@dataclass
class Study:
    change: int  # its name in the log
    is_due: bool = True
    seen: list[str] = field(default_factory=list)  # the marks of its files, when it last had the right draft
    storing: str = ""  # the UID of a document that is on its way


@dataclass
class State:
    """Where a restart goes on."""

    position: int | None = None  # in the feed; None for its end
    last: dict[str, Any] | None = None  # the last change that was read
    not_before: str = ""  # a replaced database's changes before this date are not news
    arrivals: dict[str, int] = field(default_factory=dict)  # the instances whose study is not known yet
    watched: dict[str, Study] = field(default_factory=dict)  # the oldest first


def read_state(path: Path) -> State:
    try:
        stored = json.loads(path.exists() and path.read_text().strip() or "null")
        if isinstance(stored, int | None):  # a bare position
            return State(stored)
        if "studies" in stored:  # of release 3, whose studies are found again in the feed
            changes = [study["change"] - 1 for study in stored["studies"].values()]
            return State(min([stored["position"], *changes]), arrivals=stored["arrivals"])
        return State(**stored | {"watched": {uid: Study(**study) for uid, study in stored["watched"].items()}})
    except (ValueError, TypeError, KeyError) as error:
        raise UserError(f"{path} is not a bridge's state; delete it, or choose another --state") from error


@dataclass
class Bridge:
    orthanc: Any
    reporter: Reporter
    path: Path
    pref: str | None = None
    form: str = "sr"
    since: int | None = None

    def __post_init__(self) -> None:
        self.state = read_state(self.path)
        if self.since is not None:
            self.state = State(self.since, arrivals=self.state.arrivals, watched=self.state.watched)
        self.retries: dict[str, tuple[float, float]] = {}  # for what has failed: when to try again, and the last pause
        self.rounds: dict[int | None, list[str]] = {LATEST: [], None: []}  # the studies still to be looked at
        self.save()

    def step(self) -> bool:
        """Read a page of the feed, and draft what is stable. True if that was the feed's end."""
        is_end, watched = self.read_feed(), self.state.watched
        for instance, change in list(self.state.arrivals.items()):
            self.attempt(self.place, instance, change)
        for count, left in self.rounds.items():
            left = left or list(islice(reversed(watched), count))
            self.rounds[count] = left[RECOUNTS:]
            for uid in left[:RECOUNTS]:
                if uid in watched and not watched[uid].is_due:
                    self.attempt(self.recount, uid, watched[uid].change)
        for uid in [uid for uid, study in watched.items() if study.is_due]:
            self.attempt(self.visit, uid, watched[uid].change)
        if not self.is_saved:
            self.save()
        return is_end

    def save(self) -> None:
        write_text(self.path, json.dumps(self.state, default=vars))
        self.is_saved = True

    def read_feed(self) -> bool:
        state = self.state
        if state.position is None:
            page = self.orthanc.get_changes({"last": ""})
            state.position, state.last, self.is_saved = page["Last"], next(iter(page["Changes"]), None), False
        page = self.orthanc.get_changes({"since": state.position, "limit": 100})
        if page["Last"] < state.position and not state.last:  # a place beyond the end
            state.position = None
        elif page["Last"] < state.position or self.is_another_feed():
            log.warning("Orthanc's database has been replaced, so its feed is read from the last change's date")
            state.position, state.not_before, state.last = 0, (state.last or {})["Date"], None
            return False
        for change in page["Changes"]:
            # Not StableStudy: Orthanc never announces a study that was still arriving when it restarted.
            if change["ChangeType"] == "NewInstance" and change["Date"] >= state.not_before:
                state.arrivals[change["ID"]] = change["Seq"]
            state.position, state.last, self.is_saved = change["Seq"], change, False
        if page["Done"]:
            state.not_before = ""  # as the clock may be set back
        return page["Done"]

    def is_another_feed(self) -> bool:
        """A change that was read may vanish with its study. But no other takes its number, nor a later one a lower."""
        if not (last := self.state.last):
            return False
        page = self.orthanc.get_changes({"since": max(0, last["Seq"] - 20), "limit": 20})
        known = [change for change in page["Changes"] if change["Seq"] <= last["Seq"]]
        return last not in known and any(one["Seq"] == last["Seq"] or one["Date"] > last["Date"] for one in known)

    def attempt(self, task: Callable[[str], None], name: str, change: int) -> None:
        """One failure must not hold up the other studies, and its text may name a patient."""
        due, pause = self.retries.get(name, (0, 0.5))
        if time.monotonic() < due:
            return
        try:
            task(name)
        except httpx.ConnectError:
            raise
        except Exception as error:
            pause = min(2 * pause, RETRY_SECONDS)
            if pause > 1 or cause(error) != "HTTP 404":  # a first 404 is a deletion as the study was read
                log.warning("change %d: %s; trying again in %d s", change, cause(error), pause)
            self.retries[name] = time.monotonic() + pause, pause
        else:
            self.retries.pop(name, None)

    def place(self, instance: str) -> None:
        """Make a new instance's study due, and the latest."""
        watched, change = self.state.watched, self.state.arrivals[instance]
        try:
            uid = self.orthanc.get_instances_id_study(instance)["MainDicomTags"]["StudyInstanceUID"]
        except httpx.HTTPStatusError as error:
            if error.response.status_code != 404:
                raise
        else:
            study = watched[uid] = watched.pop(uid, Study(change))
            study.change, study.is_due = study.change if study.is_due else change, True
        del self.state.arrivals[instance]
        self.is_saved = False

    def recount(self, uid: str) -> None:
        study = self.state.watched[uid]
        study.is_due = set(map(mark, self.instances(self.find(uid, "Study")))) != set(study.seen)

    def visit(self, uid: str) -> None:
        study = self.state.watched[uid]
        self.finish_storing(study)
        parts = self.find(uid, "Study")
        if not all(self.orthanc.get_studies_id(part)["IsStable"] for part in parts):
            return
        instances = self.instances(parts)
        series = {one["ID"]: one["MainDicomTags"] for part in parts for one in self.orthanc.get_studies_id_series(part)}

        def of(modalities: set[str]) -> list[Any]:
            return [one for one in instances if series[one["ParentSeries"]].get("Modality") in modalities]

        seen, files, members = set(study.seen), set(map(mark, instances)), of(RADIOGRAPHY | NOTES)
        if not of(RADIOGRAPHY) and not any(tags.get("Manufacturer") == ALGORITHM for tags in series.values()):
            reason = "the study has no radiograph" if parts else "the study was deleted"
            log.info("change %d: left alone: %s", study.change, reason)
            del self.state.watched[uid]
        elif files != seen:
            reports = [peek_header(self.orthanc.get_instances_id_file(one["ID"])) for one in of({"SR", "DOC"})]
            has_changed = not (seen and files >= seen >= set(map(mark, members)))  # other than by a new report
            earlier = [report.dataset for report in reports]
            drafts = [draft.content for draft in current(list(filter(None, map(sr.lineage, earlier))))]
            if any(map(is_verified, reports)):
                log.info("change %d: left alone: the study has a verified report", study.change)
            elif has_changed or len(drafts) > 1:
                if not has_changed and random.random() > MENDING:
                    return
                remotes = [self.remote(one["ID"]) for one in members]
                patients = {image.PatientID for image in images_among([one.header for one in remotes]).values()}
                if strays := [draft for draft in drafts if patients and draft.PatientID not in patients]:
                    earlier = strays + earlier  # the first one's patient gets the withdrawal
                    files |= self.draft(study, [], earlier)
                files |= self.draft(study, remotes, earlier)
        study.seen, study.is_due, self.is_saved = sorted(files), False, False

    def draft(self, study: Study, members: list[Remote], earlier: list[Any]) -> set[str]:
        """Store the study's document unless it is among `earlier`, which it then joins. Gives the new file's mark."""
        try:
            document = self.reporter.document(members, self.pref, format=self.form, earlier=earlier)
        except UserError as error:  # whose text never quotes a header
            log.info("change %d: left alone: %s", study.change, error)
            return set()
        report = document.report
        kind = f"withdrawal ({report.warnings[0]})" if WITHDRAWN in report.warning_codes else "draft"
        if document.uid in {text(one, "SOPInstanceUID") for one in earlier}:
            log.info("change %d: the study has its %s already", study.change, kind)
            return set()
        document.content.save_as(file := io.BytesIO(), enforce_file_format=True)
        study.storing = document.uid
        self.save()
        stored = self.orthanc.post_instances(file.getvalue())
        if stored["Status"] not in ("Success", "AlreadyStored"):
            raise NotStored
        self.finish_storing(study)
        marks = {mark(self.orthanc.get_instances_id(stored["ID"]))}
        log.info("change %d: stored a %s", study.change, kind)
        earlier.append(document.content)
        return marks

    def finish_storing(self, study: Study) -> None:
        """Take a document back if its study was deleted meanwhile, which the document has brought back."""
        for instance in self.find(study.storing, "Instance") if study.storing else ():
            if len(self.orthanc.get_instances_id_study(instance)["Series"]) == 1:
                self.orthanc.delete_instances_id(instance)
        study.storing = ""

    def find(self, uid: str, level: str) -> list[str]:
        found = self.orthanc.post(f"{self.orthanc.url}/tools/lookup", content=uid).json()
        return [one["ID"] for one in found if one["Type"] == level]

    def instances(self, parts: Sequence[str]) -> list[Any]:
        return [instance for part in parts for instance in self.orthanc.get_studies_id_instances(part)]

    def remote(self, instance: str) -> Remote:
        tags = self.orthanc.get_instances_id_tags(instance, {"short": ""})
        return Remote(peek_header(as_dataset(tags)), partial(self.orthanc.get_instances_id_file, instance))


def as_dataset(tags: dict[str, Any]) -> Dataset:
    """Orthanc gives each value as text, which is all that a Header reads."""
    dataset = Dataset()
    for tag, value in tags.items():
        form = ("SQ", list(map(as_dataset, value))) if isinstance(value, list) else ("UT", value)
        dataset.add_new(int(tag.replace(",", ""), 16), *form)
    return dataset


def mark(instance: Any) -> str:
    """Unlike its ID, this changes when an instance is overwritten."""
    return instance["FileUuid"][:8]


def is_verified(report: Header) -> bool:
    return report.VerificationFlag == "VERIFIED" and "Dose" not in UID(report.SOPClassUID).name


def cause(error: Exception) -> str:
    if isinstance(error, NotStored):
        return "Orthanc did not store the draft, as when a filter rejects SRs"
    return f"HTTP {error.response.status_code}" if isinstance(error, httpx.HTTPStatusError) else type(error).__name__


def connect(url: str, **options: Any) -> Orthanc:
    login = os.environ.get("ORTHANC_USER"), os.environ.get("ORTHANC_PASSWORD")
    options["event_hooks"] = {"response": [httpx.Response.raise_for_status]}  # pyorthanc's own error has no status
    options["headers"] = {"Accept-Encoding": "identity"}  # or Orthanc would gzip each image
    return Orthanc(url.rstrip("/"), *login, timeout=60, trust_env=False, **options)  # no proxy


@click.command(cls=Command)
@click.option("--url", default="http://127.0.0.1:8042", help="Orthanc's REST API.")
@click.option("--model", type=PATH, help="The exported model.  [default: $MPO_MODEL, or model]")
@click.option("--pref", help="Such as 0.5,0.5.  [default: equal weights]")
@click.option("--format", "form", type=click.Choice(["sr", "tid1500"]), default="sr")
@click.option("--strict", is_flag=True, help="Refuse a study whose input would draw a warning.")
@click.option("--allow", multiple=True, metavar="CODE", help="Draft a study that this warning's code would refuse.")
@click.option("--state", type=PATH, default="bridge.state", help="The file that keeps the place in the change feed.")
@click.option("--since", type=click.IntRange(0), help="Begin after this change; 0 drafts the whole archive.")
@device_option
def main(
    url: str, model: Path | None, pref: str | None, form: str, state: Path, since: int | None, **options: Any
) -> None:
    """Give each new chest study in Orthanc one current draft. A login is in $ORTHANC_USER and $ORTHANC_PASSWORD."""
    logging.basicConfig(format="%(asctime)s %(levelname)s %(message)s")
    log.setLevel(logging.INFO)  # only ours: httpx would log each study's address
    reporter = Reporter(model, **options)
    if SYNTHETIC in reporter.caveats and SYNTHETIC.code not in options["allow"]:
        raise UserError(f"{SYNTHETIC}; for a trial on drawn studies, give --allow {SYNTHETIC.code}")
    reporter.refused |= {FOREIGN.code} - set(options["allow"])  # so that a trial's model drafts no real patient
    parse_all([pref] if pref else [], reporter.objectives)  # a wrong preference fails now, and not on every study
    bridge = Bridge(connect(url), reporter, state, pref, form, since)
    for caveat in reporter.caveats:
        log.warning(caveat)
    last = ""
    with suppress(KeyboardInterrupt):
        while True:
            try:
                is_idle, status = bridge.step(), "following Orthanc's changes"
            except httpx.HTTPError as error:
                is_idle, status = True, f"waiting for Orthanc: {cause(error)}"
            if status != last:
                log.info(last := status)
            if is_idle:
                time.sleep(POLL_SECONDS)
