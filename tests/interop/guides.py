"""Reads a guide of the manual as its user does: from top to bottom."""

import re
from pathlib import Path

MANUAL = Path(__file__).resolve().parents[2] / "man"


def blocks_of(page, replacements):
    """Yields each block as its language and its text. A Python block is saved under the name in its first line."""
    text = (MANUAL / page).read_text()
    for old, new in replacements.items():
        assert old in text
        text = text.replace(old, new)
    for language, block in re.findall(r"```(\w+)\n(.*?)```", text, re.DOTALL):
        if language == "python":
            Path(block.partition("\n")[0].removeprefix("# ")).write_text(block)
        else:
            yield language, block
