"""The commands that pip puts on the PATH."""

import os
import runpy
import sys
from pathlib import Path

_PROGRAMS = Path(__file__).parent / "bin"


def main() -> None:
    os.execv(_PROGRAMS / "pt2", ["pt2", *sys.argv[1:]])


def add_forward() -> None:
    runpy.run_path(str(_PROGRAMS / "pt2-add-forward"), run_name="__main__")
