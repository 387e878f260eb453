"""The `mpo` command. The wheel holds the four scripts as rrg/scripts/*.py."""

import runpy
import sys
from pathlib import Path

from rrg.cli import one_line_errors
from rrg.errors import UserError

SCRIPTS = ("train", "evaluate", "export", "infer")
USAGE = f"usage: mpo {{{'|'.join(SCRIPTS)}}} [--help | ARGUMENTS]"


def main() -> None:
    name = sys.argv.pop(1) if len(sys.argv) > 1 else ""
    with one_line_errors():
        if name in ("-h", "--help"):
            print(USAGE)
            return
        if name not in SCRIPTS:
            raise UserError(USAGE)
        package = Path(__file__).parent
        folder = package / "scripts" if (package / "scripts").is_dir() else package.parent
        try:
            runpy.run_path(str(folder / f"{name}.py"), run_name="__main__")
        except ModuleNotFoundError as error:
            raise UserError(f"mpo {name} needs {error.name}; install the extra mpo-rrg[train]") from error


if __name__ == "__main__":
    main()
