"""An exported model's folder: its files, their checksums and the description in model.json."""

import os
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import asdict, dataclass, field, fields
from pathlib import Path
from typing import Any

from rrg.core.errors import UserError
from rrg.core.files import read_versioned_json, sha256, with_tuples, write_text
from rrg.core.preprocessing import Preprocessing
from rrg.core.vocabulary import SEPARATOR

EXPORT_FORMAT = 4  # an export takes the lowest that its readers would not misread
ENCODER, DECODER, WHOLE, PREPROCESS = "encoder.onnx", "decoder.onnx", "report.onnx", "preprocess.onnx"
DESCRIPTION, CHECKSUMS, CARD, PHRASEBOOK = "model.json", "SHA256SUMS", "MODEL_CARD.md", "phrasebook.txt"
TEST_IMAGE, TEST_PIXELS, TEST_EXPECTED = "test_input.png", "test_pixels.bin", "test_expected.json"
FILES = (ENCODER, DECODER, WHOLE, PREPROCESS, DESCRIPTION, CARD, TEST_IMAGE, TEST_PIXELS, TEST_EXPECTED, PHRASEBOOK)
SEEN = ("findings", "unfamiliarity", "maps", "calls")  # the graphs' last outputs, as far as the model has them


@dataclass(frozen=True)
class Description:
    id: str
    precision: str
    objectives: tuple[str, ...]
    views: int
    preprocessing: Preprocessing
    max_length: int  # tokens in the longest draft
    beam: int  # of the search inside report.onnx
    synthetic: bool  # trained on drawings, so meaningless on a radiograph
    training: dict[str, Any]
    vocabulary: tuple[str, ...]  # the tokens of ids 1, 2, ...
    # An older export lacks the following, and is read with these defaults.
    observations: tuple[str, ...] = ()  # the columns of the output `findings`, if the graphs have it
    unfamiliarity_limit: float | None = None  # an image above it is unfamiliar
    spelling: tuple[str, ...] = ()  # for other hosts: each token as it stands in running text, with its space
    prior_study: str | None = None  # for other hosts: a regular expression for wording that refers to one
    indication: int = 0  # the length of the graphs' input `indication`, if they have it
    thresholds: Sequence[Sequence[float]] = ()  # log-odds [objectives, observations], which a preference mixes
    doubts: Sequence[Sequence[float]] = ()  # the same, from which an observation is not denied
    ceiling: Sequence[float] = ()  # log-odds that cap each observation's threshold at every preference
    maps: bool = False  # whether the graphs have the output `maps`
    phrases: tuple[str, ...] = ()  # for other hosts: a regular expression for each observation's names
    urgent: dict[str, float] = field(default_factory=dict)  # the probability from which an observation is urgent
    sentences: int = 0  # in its phrasebook. With one, the graphs have the output `calls`
    far: float = 1.5  # times the limit of unfamiliarity, above which an image is refused

    def to_json(self) -> dict[str, Any]:
        version = 3 if self.maps else 2 if self.indication or SEPARATOR in self.vocabulary else 1
        if self.sentences or (self.unfamiliarity_limit and not self.observations):
            version = 4
        return {"format": version} | asdict(self)


def default_folder() -> Path:
    return Path(os.environ.get("MPO_MODEL") or "model")


def read_description(folder: Path) -> Description:
    if not (folder / DESCRIPTION).is_file():
        raise UserError(
            f"there is no exported model in {folder} ({DESCRIPTION} is missing); "
            "make one with export.py or `make demo`, or point --model or MPO_MODEL at one"
        )
    stored = read_versioned_json(folder / DESCRIPTION, EXPORT_FORMAT)
    try:
        return _from_known(Description, stored | {"preprocessing": _from_known(Preprocessing, stored["preprocessing"])})
    except (KeyError, TypeError, AttributeError) as error:
        raise UserError(f"{folder / DESCRIPTION} has been altered; copy the model again") from error


def _from_known(kind: Any, stored: dict[str, Any]) -> Any:
    """The dataclass `kind`. Fields that a later release added are ignored, as the format promises."""
    return kind(**with_tuples({one.name: stored[one.name] for one in fields(kind) if one.name in stored}))


def write_checksums(folder: Path) -> None:
    files = filter(Path.exists, (folder / name for name in FILES))
    write_text(folder / CHECKSUMS, "".join(f"{sha256(file)}  {file.name}\n" for file in files))


def verify(folder: Path) -> str:
    """Check the files that inference reads, and return the model's hash: the SHA-256 of its checksum list."""
    for name in (CHECKSUMS, ENCODER, DECODER):
        if not (folder / name).is_file():
            raise UserError(f"{folder / name} is missing; copy the whole model folder again")
    for name in (DESCRIPTION, ENCODER, DECODER):
        if _is_altered(folder / name):
            raise UserError(f"{folder / name} does not match its checksum: it is half copied or altered; copy it again")
    if _is_altered(listed := folder / PHRASEBOOK):
        raise UserError(
            f"{listed} does not match its checksum, and the model still writes what was struck from it; "
            f"export the model again with --phrasebook {listed}"
        )
    return sha256(folder / CHECKSUMS)


def _is_altered(file: Path) -> bool:
    return file.exists() and f"{sha256(file)}  {file.name}".encode() not in file.with_name(CHECKSUMS).read_bytes()


def is_reviewed(folder: Path) -> bool:
    """Whether its phrasebook holds someone's work: it has been edited, or was given to the export."""
    with suppress(UserError, OSError):
        return _is_altered(folder / PHRASEBOOK) or "phrasebook_sha256" in read_description(folder).training
    return False


def check_replaceable(folder: Path, synthetic: bool) -> None:
    """An export replaces the whole folder, so that must hold nothing but an export, and a demo never a real one."""
    if not folder.exists():
        return
    if others := sorted({path.name for path in folder.iterdir()} - {*FILES, CHECKSUMS}):
        raise UserError(f"{folder} holds {others[0]}, which is no part of an export; move it, or choose another --out")
    if synthetic and any(folder.iterdir()) and not read_description(folder).synthetic:
        raise UserError(f"{folder} holds a real model, which a synthetic one never replaces; choose another --out")
