"""Give each stable chest study in Orthanc one current draft, as a DICOM SR.

    python examples/orthanc_bridge.py --model model --pref 0.5,0.5

A login comes from $ORTHANC_USER and $ORTHANC_PASSWORD. The log names a study only by a number in Orthanc's change feed.
"""

import io
import logging
import os
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import click
import httpx
import pydicom
from pyorthanc import Orthanc

from rrg import Reporter, UserError

RADIOGRAPHS = {"CR", "DX", "DR", "RG"}
# Every other warning leaves the study alone, and so does any that a later release adds.
HARMLESS = {"missing-view", "view-left-out", "unknown-indication"}
HARMLESS |= {"synthetic-model", "unsteered-model", "cut-off", "prior-study"}
POLL_SECONDS, RETRY_SECONDS = 0.2, 30

log = logging.getLogger("bridge")


@dataclass
class Bridge:
    """Orthanc holds all that matters. The state file only spares reading its feed from the start."""

    orthanc: Any
    reporter: Reporter
    state: Path
    pref: str | None = None
    form: str = "sr"
    allowed: Sequence[str] = ()
    pending: dict[str, int] = field(default_factory=dict)  # each study that awaits its draft, with its first change
    retry_at: dict[str, float] = field(default_factory=dict)

    def __post_init__(self) -> None:
        self.position = self.saved = int(self.state.read_text() or 0) if self.state.exists() else 0

    def step(self) -> bool:
        """Read a page of the feed, and draft what is stable. True if that was the feed's end."""
        page = self.orthanc.get_changes({"since": self.position, "limit": 100})
        # Not StableStudy: Orthanc never announces a study that was still arriving when it restarted.
        for change in page["Changes"]:
            if change["ChangeType"] == "NewInstance":
                series = unless_deleted(self.orthanc.get_instances_id_series, change["ID"])
                if series and series["MainDicomTags"].get("Modality") != "SR":
                    self.pending.setdefault(series["ParentStudy"], change["Seq"])
        self.position = page["Last"] if page["Last"] >= self.position else 0  # its database has been replaced
        for study, change in list(self.pending.items()):
            if self.retry_at.get(study, 0) <= time.monotonic():
                self.attempt(study, change)
        self.save()
        return page["Done"]

    def save(self) -> None:
        """Note the last change up to which nothing is pending, where a restart will go on."""
        done = min(self.pending.values(), default=self.position + 1) - 1
        if done != self.saved:
            scratch = self.state.with_name(f"{self.state.name}.new")
            scratch.write_text(str(done))
            scratch.replace(self.state)
            self.saved = done

    def attempt(self, study: str, change: int) -> None:
        try:
            found = unless_deleted(self.orthanc.get_studies_id, study)
            if found and not found["IsStable"]:
                return
            log.info("change %d: %s", change, self.draft(study) if found else "the study was deleted")
        except UserError as error:  # whose text never quotes a header
            log.info("change %d: left alone: %s", change, error)
        except httpx.TransportError:
            raise
        except Exception as error:  # one study must not hold up the others, and the text may name its patient
            log.warning("change %d: %s; trying again in %d s", change, cause(error), RETRY_SECONDS)
            self.retry_at[study] = time.monotonic() + RETRY_SECONDS
            return
        del self.pending[study]
        self.retry_at.pop(study, None)

    def draft(self, study: str) -> str:
        images: list[bytes] = []
        reports = []
        for series in self.orthanc.get_studies_id_series(study):
            files = map(self.orthanc.get_instances_id_file, series["Instances"])
            modality = series["MainDicomTags"].get("Modality")
            if modality in RADIOGRAPHS:
                images += files
            elif modality == "SR":
                reports += [pydicom.dcmread(io.BytesIO(file)) for file in files]
        if not images:
            raise UserError("the study has no radiograph")
        document = self.reporter.document(images, self.pref, format=self.form, earlier=reports)
        if doubts := set(document.report.warning_codes) - HARMLESS - set(self.allowed):
            raise UserError(", ".join(sorted(doubts)))
        if document.uid in {report.SOPInstanceUID for report in reports}:
            return "the study has its draft already"
        document.content.save_as(file := io.BytesIO(), enforce_file_format=True)
        self.orthanc.post_instances(file.getvalue())
        return "stored a draft"


def unless_deleted(get: Callable[[str], Any], resource: str) -> Any:
    try:
        return get(resource)
    except httpx.HTTPStatusError as error:
        if error.response.status_code != 404:
            raise
    return None


def cause(error: Exception) -> str:
    return f"HTTP {error.response.status_code}" if isinstance(error, httpx.HTTPStatusError) else type(error).__name__


def connect(url: str) -> Orthanc:
    login = os.environ.get("ORTHANC_USER"), os.environ.get("ORTHANC_PASSWORD")
    hooks = {"response": [httpx.Response.raise_for_status]}  # pyorthanc's own error has no status
    return Orthanc(url.rstrip("/"), *login, timeout=60, event_hooks=hooks, trust_env=False)  # never through a proxy


@click.command(context_settings={"show_default": True}, help=__doc__.partition("\n")[0])
@click.option("--url", default="http://127.0.0.1:8042", help="Orthanc's REST API.")
@click.option("--model", help="The exported model.  [default: $MPO_MODEL, or model]")
@click.option("--pref", help="Such as 0.5,0.5.  [default: equal weights]")
@click.option("--format", "form", type=click.Choice(["sr", "tid1500"]), default="sr")
@click.option("--allow", multiple=True, help="A warning's code that is no reason to leave a study alone.")
@click.option("--state", type=Path, default="bridge.state", help="The file that keeps the place in the change feed.")
def main(url: str, model: str | None, pref: str | None, form: str, allow: tuple[str, ...], state: Path) -> None:
    logging.basicConfig(format="%(asctime)s %(message)s")
    log.setLevel(logging.INFO)  # only ours: httpx would log each study's address
    try:
        reporter = Reporter(model)
        list(reporter.batch([], [pref] if pref else []))  # a wrong preference fails now, and not on every study
        bridge = Bridge(connect(url), reporter, state, pref, form, allow)
        state.touch()
    except (UserError, OSError, ValueError) as error:
        raise click.ClickException(str(error)) from None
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


if __name__ == "__main__":
    main()
