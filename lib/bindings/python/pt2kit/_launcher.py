"""The `pt2` that pip puts on the PATH."""

import os
import sys
from pathlib import Path


def main() -> None:
    os.execv(Path(__file__).parent / "bin" / "pt2", ["pt2", *sys.argv[1:]])
