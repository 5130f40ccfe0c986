"""What `pt2-serve` tells the engine's processes, and what they all share. This file does not import PyTorch."""

import importlib.metadata
import json
import logging
import os
from typing import Any, NamedTuple

from .._messages import keep_flags
from .._native import Error, c_text, core
from .._options import OptionValue

TESTED_ENGINES = {"vllm": "0.36.0", "sglang": "1.0.1"}
# The settings are no flag of the engine's, because engines log their flags, and a channel's URL may hold a secret.
VARIABLE = "PT2KIT_SERVE"

log = logging.getLogger("pt2kit")


class Version(NamedTuple):
    """A `Version` is one entry of a channel. Only `name` is safe to print, since a location may hold a secret."""

    name: str
    location: str  # The channel, without a version.
    pinned: str  # The channel at this entry.
    version: str
    entry: int
    entry_id: str


class Settings(NamedTuple):
    channel: str  # As the user named it, perhaps with a tag.
    start: Version
    following: dict[str, OptionValue]  # The follower's options.
    rules: dict[str, Any]  # The options for the values of each version.

    def export(self) -> None:
        os.environ[VARIABLE] = json.dumps(self)


def exported_settings() -> Settings | None:
    """The settings of the `pt2-serve` that started this process, if one did."""
    if VARIABLE not in os.environ:
        return None
    keep_flags()
    channel, start, following, rules = json.loads(os.environ[VARIABLE])
    return Settings(channel, Version(*start), following, rules)


def open_version(channel: str, entry: int = 0) -> tuple[object, dict[str, Any]]:
    """A native reader of a channel's entry, or of the version that `channel` names, and the reader's description."""
    reader = core.reader_open(c_text(channel, "the channel"), entry)
    description = json.loads(core.reader_describe(reader))
    if description["channel"] is None:
        raise Error("that is a model and no channel; 'pt2 publish CHANNEL MODEL' makes a channel of it", kind="usage")
    return reader, description


def start_logging() -> None:
    if not log.handlers:
        handler = logging.StreamHandler()
        handler.setFormatter(logging.Formatter("%(levelname)s %(asctime)s [pt2kit] %(message)s", "%m-%d %H:%M:%S"))
        log.addHandler(handler)
        log.setLevel(logging.INFO)
        log.propagate = False


def warn_if_untested(engine: str) -> None:
    version = importlib.metadata.version(engine)
    if version.partition("+")[0] != TESTED_ENGINES[engine]:
        log.warning("%s %s has not been tested with pt2kit; %s has", engine, version, TESTED_ENGINES[engine])
