"""The command `pt2-serve`."""

import argparse
import importlib
import importlib.metadata
import os
import sys
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor

from .._messages import keep_flags
from .._native import Error
from ._model_folder import folder_of
from ._settings import TESTED_ENGINES, Settings, Version, log, open_version, start_logging, warn_if_untested
from ._updater import follow


def _parse(words: Sequence[str]) -> tuple[argparse.Namespace, list[str]]:
    parser = argparse.ArgumentParser(
        prog="pt2-serve",
        usage="%(prog)s (vllm | sglang) CHANNEL[@TAG] [OPTIONS] [-- ENGINE-FLAGS]",
        description="Starts an engine's own server on a channel, and keeps its weights current. See 'man pt2-serve'.",
        allow_abbrev=False,
    )
    parser.add_argument("engine", choices=list(TESTED_ENGINES), help="The engine, which this Python must have")
    parser.add_argument("channel", metavar="CHANNEL[@TAG]", help="A folder or a URL")
    parser.add_argument("--interval", metavar="TIME", help="How often to look for a new version; by default 1s")
    parser.add_argument("--status-file", metavar="FILE", type=os.path.abspath, help="Keep the status in this file")
    parser.add_argument("--report", metavar="NAME", help="Write the status into the channel too")
    parser.add_argument("--allow-nan", action="store_true", help="Let NaNs and infinities in")
    parser.add_argument("--allow", metavar="CHECK", action="append", help="Lift a check of pt2-checks(7)")
    end = words.index("--") if "--" in words else len(words)
    arguments, unknown = parser.parse_known_args(words[:end])
    if unknown:
        parser.error(f"unknown arguments: {' '.join(unknown)}; the engine's own flags go after --")
    return arguments, list(words[end + 1 :])


def _report_starting(settings: Settings) -> None:
    """Checks the follower's options, and replaces the status of an earlier run before the slow start."""
    with ThreadPoolExecutor(1) as thread:
        thread.submit(follow, settings, lambda goal: b"", lambda event: False, lambda: True, is_loaded=False).result()


def _serve(arguments: argparse.Namespace, flags: list[str]) -> None:
    engine = arguments.engine
    try:
        warn_if_untested(engine)
    except importlib.metadata.PackageNotFoundError:
        raise Error(f"{sys.executable} has no {engine}; run this with the Python that has", kind="not_found") from None
    if not importlib.metadata.entry_points(group="vllm.general_plugins", name="pt2kit"):
        raise Error("the engine cannot find pt2kit's entry points; install the wheel, or put lib/python on PYTHONPATH")
    channel = arguments.channel if "://" in arguments.channel else os.path.abspath(arguments.channel)
    description = open_version(channel)[1]
    start = Version(**description["channel"])
    following = {name: getattr(arguments, name) for name in ("interval", "status_file", "report")}
    settings = Settings(channel, start, following, {"allow_nan": arguments.allow_nan, "allow": arguments.allow})
    folder = folder_of(start, description)
    _report_starting(settings)
    settings.export()
    log.info("starting %s on %s at version %r", engine, start.name, start.version)
    # The user's flags come last, so that they win.
    named = ["--served-model-name", start.name.rstrip("/").rpartition("/")[2]]
    importlib.import_module(f"._{engine}_server", __package__).run(settings, str(folder), [*named, *flags])


def main() -> None:
    arguments, flags = _parse(sys.argv[1:])
    keep_flags()
    start_logging()
    try:
        _serve(arguments, flags)
    except Error as error:
        print(f"pt2-serve: {error}", file=sys.stderr)
        sys.exit(2)
