"""What the DICOM SR and the FHIR report have in common."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING

from rrg.dicom import silence_parsers
from rrg.errors import UserError
from rrg.header import Header, check_patient, read_header

if TYPE_CHECKING:
    from pydicom import Dataset

ALGORITHM = "mpo-rrg"
DRAFT = "Draft written by an algorithm and not verified by a radiologist. Research software, not for diagnosis."


def checked_headers(text: str, headers: Sequence[Header | Dataset]) -> list[Header]:
    """The records of a report's images, if a standard report can be made of them and the text."""
    silence_parsers()
    records = [header if isinstance(header, Header) else read_header(header) for header in headers]
    check_patient(records)
    if not text.strip():
        raise UserError("the report is empty, which a standard report cannot hold; use the text or JSON output")
    return records


def parameters(model_hash: str, preference: dict[str, float]) -> str:
    weights = ",".join(f"{name}={weight:.4g}" for name, weight in preference.items())
    return f"preference {weights}; model hash {model_hash}"
