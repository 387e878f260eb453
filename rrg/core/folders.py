"""Replacing a whole folder: nobody sees half of one, whenever the writer dies."""

import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory

from rrg.core.errors import UserError
from rrg.core.files import flush


@contextmanager
def atomic_folder(path: Path) -> Iterator[Path]:
    """Yield an empty folder, which takes the place of the folder `path` only if the block ends well.

    A kill between the two renames leaves the old folder as .NAME.old, and the next writer puts it back.
    """
    path = path.resolve()
    aside = path.with_name(f".{path.name}.old")
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with TemporaryDirectory(".new", f".{path.name}.", path.parent) as scratch:
            (new := Path(scratch, path.name)).mkdir()
            yield new
            for file in filter(Path.is_file, new.rglob("*")):
                flush(file)
            if path.exists():
                shutil.rmtree(aside, ignore_errors=True)
                path.rename(aside)
            new.rename(path)
        shutil.rmtree(aside, ignore_errors=True)
    except OSError as error:
        raise UserError(f"cannot write {path}: {error.strerror or error}") from error
    finally:
        if aside.exists() and not path.exists():
            aside.rename(path)
