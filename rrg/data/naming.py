"""The flags that say which columns of a table to read and where its images lie, so that nobody edits an export."""

import functools
from collections.abc import Callable, Mapping
from dataclasses import asdict, dataclass
from typing import Any

import click

HELP = {
    "id_column": "The table's column of study ids.",
    "image_column": "Its column of image paths, or one for each view: PA,LAT.",
    "report_column": "Its column of reference reports.",
    "image_root": "The folder that its image paths start from, or that has its DICOM files.  [default: the table's]",
    "prediction_column": "The column of generated reports in --predictions.",
}


@dataclass(frozen=True)
class Naming:
    """An empty name leaves a column to be found by its usual headers."""

    id_column: str = ""
    image_column: str = ""
    report_column: str = ""
    image_root: str = ""
    prediction_column: str = ""

    @classmethod
    def of(cls, settings: Mapping[str, Any]) -> "Naming":
        return cls(**{name: settings.get(name) or "" for name in HELP})

    def given(self) -> dict[str, str]:
        return {flag: name for flag, name in asdict(self).items() if name}


USUAL = Naming()


def naming_options(command: Callable[..., Any], scoring: bool = False) -> Callable[..., Any]:
    """Give a click command the flags, which reach it as one argument, `naming`."""
    names = [name for name in HELP if scoring or name != "prediction_column"]

    @functools.wraps(command)
    def with_naming(**flags: Any) -> Any:
        naming = Naming.of({name: flags.pop(name) for name in names})
        return command(naming=naming, **flags)

    for name in reversed(names):
        metavar = "FOLDER" if name == "image_root" else "NAME"
        click.option("--" + name.replace("_", "-"), metavar=metavar, help=HELP[name])(with_naming)
    return with_naming


def scoring_options(command: Callable[..., Any]) -> Callable[..., Any]:
    return naming_options(command, scoring=True)
