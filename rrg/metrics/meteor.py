"""METEOR 1.5, by the Java program that pycocoevalcap ships. nltk's METEOR is another, much higher, number."""

import os
import shutil
from collections.abc import Sequence
from importlib.util import find_spec
from unittest.mock import patch

from rrg.core.errors import log


def meteor(hypotheses: Sequence[str], references: Sequence[str]) -> float | None:
    """The corpus score of reports given as tokens joined by spaces, or None with a notice where it cannot run."""
    if not (shutil.which("java") and find_spec("pycocoevalcap")):
        log.warning("METEOR is left out: install %s", "pycocoevalcap" if shutil.which("java") else "Java")
        return None
    from pycocoevalcap.meteor.meteor import Meteor

    true, made = ({row: [_line(text)] for row, text in enumerate(texts)} for texts in (references, hypotheses))
    options = os.environ.get("JAVA_TOOL_OPTIONS", "") + " -Duser.language=en -Duser.country=US"
    with patch.dict(os.environ, JAVA_TOOL_OPTIONS=options):  # it fails where decimals have commas
        scorer = Meteor()
    try:
        return scorer.compute_score(true, made)[0] if made else None
    except (OSError, ValueError):
        scorer.lock.release()  # or its destructor waits for ever
        scorer.meteor_p.kill()
        said = scorer.meteor_p.communicate()[1].decode(errors="replace").splitlines()
        cause = next((line for line in said if not line.startswith("Picked up")), "no score")
        log.warning("METEOR is left out: Java failed: %s", cause)
        return None


def _line(report: str) -> str:
    """Java is sent a line for each pair, with ||| between the reports."""
    return " ".join(report.encode(errors="replace").decode().replace("|||", "").split())
