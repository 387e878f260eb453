"""What the command lines share: notices on stderr, and one line for a user's mistake."""

import logging
import os
import re
import sys
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NoReturn

import click
from tqdm import tqdm

from rrg.core.errors import UserError, log
from rrg.core.limits import MAX_BEAM

SCRIPTS = ("train", "evaluate", "export", "infer")
PATH = click.Path(path_type=Path)

beam_option = click.option("--beam", type=click.IntRange(1, MAX_BEAM), default=3, help="Beam width.")
device_option = click.option(
    "--device", type=click.Choice(["auto", "cpu", "cuda"]), default="auto", help="cuda fails if it does not load."
)
pref_option = click.option(
    "--pref", "prefs", multiple=True, help="Such as 0.5,0.5 or 1/3,2/3 or bleu1=0.3,detail_f1=0.7. May be repeated."
)


def option_name(setting: str) -> str:
    return "--" + setting.replace("_", "-")


def section(title: str) -> Callable[[Any], Any]:
    """Among click's decorators, a heading in --help for the flags below it, down to the next one."""

    def mark(command: Any) -> Any:
        for option in command.__click_params__:
            vars(option).setdefault("section", title)
        return command

    return mark


class Command(click.Command):
    through_mpo = False  # the user typed `mpo infer`, and may have no infer.py

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        kwargs["context_settings"] = {"show_default": True, "max_content_width": 120}
        super().__init__(*args, **kwargs)

    def format_options(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
        sections = defaultdict(list)
        for option in self.get_params(ctx):
            if row := option.get_help_record(ctx):
                sections[getattr(option, "section", "Options")].append(row)
        for title, rows in sections.items():
            with formatter.section(title):
                formatter.write_dl(rows)

    def get_help(self, ctx: click.Context) -> str:
        return _as_typed(super().get_help(ctx))

    def main(self, *args: Any, **kwargs: Any) -> Any:
        log.handlers, log.propagate = [_Notices()], False
        log.setLevel(logging.INFO if os.environ.get("RANK", "0") == "0" else logging.WARNING)
        kwargs["standalone_mode"] = False
        with one_line_errors():
            return super().main(*args, **kwargs)


@contextmanager
def one_line_errors() -> Iterator[None]:
    """End the process on a mistake with one line, a non-zero exit and no traceback."""
    try:
        yield
    except click.exceptions.Exit as done:
        sys.exit(done.exit_code)
    except click.ClickException as error:
        script = f"{Path(sys.argv[0]).name} " if Command.through_mpo else ""
        _fail(f"{error.format_message()} (see {script}--help)", 2)
    except (click.Abort, KeyboardInterrupt):
        _fail("interrupted", 130)
    except UserError as error:
        _fail(str(error))
    except OSError as error:
        _fail(f"{error.filename}: {error.strerror}" if error.filename else str(error))


class _Notices(logging.Handler):
    """Writes above any progress bar."""

    def emit(self, record: logging.LogRecord) -> None:
        line = ("warning: " if record.levelno >= logging.WARNING else "") + _as_typed(record.getMessage())
        tqdm.write(line, file=sys.stderr)


def _as_typed(text: str) -> str:
    """Name the scripts as this user runs them."""
    script = rf"(?<![^\s(`])(?:python )?({'|'.join(SCRIPTS)})\.py\b"
    return re.sub(script, r"mpo \1", text) if Command.through_mpo else text


def _fail(message: str, status: int = 1) -> NoReturn:
    print("error:", _as_typed(" ".join(message.split())), file=sys.stderr)
    sys.exit(status)
