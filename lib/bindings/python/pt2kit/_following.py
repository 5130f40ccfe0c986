"""A thread that keeps live weights at a channel's version."""

import atexit
import json
import logging
import threading
from collections.abc import Callable
from typing import Any

from ._native import Error

Update = dict[str, Any]
# A native follower. Its arguments are the function that takes each event, and the one that says when to stop.
Loop = Callable[[Callable[[bytes], bool], Callable[[], bool]], object]
_log = logging.getLogger("pt2kit")


class Follower:
    """Made by `Weights.follow`. It follows until `stop`, the end of a `with` block, or the end of the process."""

    def __init__(self, loop: Loop, on_event: Callable[[Update], object]) -> None:
        self._on_event = on_event
        self._stopping = threading.Event()
        self._error: Error | None = None
        self._thread = threading.Thread(target=self._run, args=(loop,), name="pt2kit", daemon=True)
        atexit.register(self._join)  # The thread must not call into an interpreter that has ended.
        self._thread.start()

    @property
    def is_running(self) -> bool:
        """False once it was stopped, or has met a failure that waiting cannot mend."""
        return self._thread.is_alive()

    def stop(self) -> None:
        """Waits for the thread, and raises the failure that ended it, if one did. No update is left half done."""
        self._join()
        error, self._error = self._error, None
        if error is not None:
            raise error

    def __enter__(self) -> "Follower":
        return self

    def __exit__(self, *_: object) -> None:
        self.stop()

    def _join(self) -> None:
        self._stopping.set()
        if threading.current_thread() is not self._thread:
            self._thread.join()
            atexit.unregister(self._join)

    def _run(self, loop: Loop) -> None:
        try:
            loop(self._has_failed_for, self._stopping.is_set)
        except Error as error:
            _log.error("no longer following: %s", error)
            self._error = error

    def _has_failed_for(self, line: bytes) -> bool:
        event: Update = json.loads(line)
        try:
            self._on_event(event)
        except Exception:
            _log.exception("on_update failed for version %r, and will be called again", event.get("version"))
            return True
        if event["event"] == "failing":
            _log.warning("%s; still trying", event["error"]["message"])
        elif event["event"] == "recovered":
            _log.warning("recovered")
        elif event["event"] == "pulled":
            _log.info("at version %r", event["version"])
            for warning in event["warnings"]:
                _log.warning("%s", warning)
        return False
