"""The commands that pip puts on the PATH."""

import os
import runpy
import sys
from pathlib import Path

# Inside a wheel's package, or above this file if PYTHONPATH puts another installation first.
_PROGRAMS = next(folder / "bin" for folder in Path(__file__).resolve().parents if (folder / "bin/pt2").exists())


def main() -> None:
    os.execv(_PROGRAMS / "pt2", ["pt2", *sys.argv[1:]])


def add_forward() -> None:
    runpy.run_path(str(_PROGRAMS / "pt2-add-forward"), run_name="__main__")
