"""Takes all ranks of a server from version to version: prepare, pause, commit, resume. It runs in the HTTP server."""

import asyncio
import concurrent.futures
import json
import time
from collections.abc import Callable, Coroutine, Sequence
from typing import Any, Protocol, TypedDict

from .._following import Follower, Update
from .._native import Error, c_text, core
from .._options import option_list
from .._votes import raise_failures
from ._metrics import Metrics
from ._settings import Settings, log


class Reply(TypedDict, total=False):
    """A rank's answer to a step. Without an error, "ok" is false for a rank that is not there yet."""

    ok: bool
    error: list[str]  # The kind and the message.
    reloaded: dict[str, str]


class Server(Protocol):
    """What an engine's HTTP server does for pt2kit."""

    async def ask_ranks(self, step: str, entry: int) -> Sequence[Reply]: ...

    async def is_paused(self) -> bool: ...

    async def pause(self) -> None:
        """Stops generating, keeps the requests, and drops every cached result of the old weights."""

    async def set_version(self, version: str) -> None: ...

    async def resume(self) -> None: ...


def error_of(error: BaseException) -> list[str]:
    """The kind and the message of an error. One that is not pt2kit's gets a kind that a follower tries again."""
    if isinstance(error, Error):
        return [error.kind, str(error)]
    return ["out_of_memory" if isinstance(error, MemoryError) else "io", f"{type(error).__name__}: {error}"]


def follow(settings: Settings, update: Callable[[bytes], bytes], *calls: object, is_loaded: bool = True) -> None:
    """Runs the native follower, which owns the polling, the retries and the status."""
    present = {"version": settings.start.version, "entry_id": settings.start.entry_id} if is_loaded else {}
    core.follow_with(update, c_text(settings.channel, "the channel"), option_list(settings.following | present), *calls)


class Updater:
    def __init__(self, settings: Settings, server: Server) -> None:
        self._settings, self._server = settings, server
        self._entry_id = settings.start.entry_id
        self._metrics = Metrics(settings.start)
        self._reloaded: dict[str, str] = {}

    async def start(self) -> None:
        """Call this before the server takes requests."""
        self._loop, start = asyncio.get_running_loop(), self._settings.start
        # The launchers of several nodes may each have found another version.
        if not all(reply["ok"] for reply in await self._ask("check", start.entry)):
            await self._update(start.entry, start.version)
        await self._server.set_version(start.version)
        self._exporting = asyncio.create_task(self._metrics.keep_exported())
        self._follower = Follower(lambda *calls: follow(self._settings, self._answer, *calls), self._note)

    async def stop(self) -> None:
        self._exporting.cancel()
        await asyncio.to_thread(self._follower.stop)

    def _note(self, event: Update) -> None:
        self._metrics.is_failing = event["event"] == "failing"
        if event["event"] == "recovered":
            self._metrics.aim_at(self._metrics.entry)

    def _answer(self, text: bytes) -> bytes:
        goal = json.loads(text)
        try:
            if goal["entry_id"] != self._entry_id:
                self._metrics.aim_at(goal["entry"])
                self._run(self._update(goal["entry"], goal["version"]))
                self._entry_id = goal["entry_id"]
        except Exception as error:
            kind, message = error_of(error)
            return json.dumps({"error": {"kind": kind, "message": message}}).encode()
        status = {
            "prepare_ms": self._metrics.prepare_ms,
            "pause_ms": self._metrics.pause_ms,
            "reloaded": [{"name": name, "reason": reason} for name, reason in self._reloaded.items()],
        }
        return json.dumps({"status": status}).encode()

    def _run(self, work: Coroutine[Any, Any, None]) -> None:
        future = asyncio.run_coroutine_threadsafe(work, self._loop)
        while not concurrent.futures.wait([future], timeout=0.1).done:
            if not self._loop.is_running():
                raise Error("the server has ended", kind="cancelled")
        future.result()

    async def _ask(self, step: str, entry: int) -> Sequence[Reply]:
        replies = await self._server.ask_ranks(step, entry)
        raise_failures(step, [reply.get("error") for reply in replies])
        for reply in replies:
            self._reloaded |= reply.get("reloaded", {})
        return replies

    async def _update(self, entry: int, version: str) -> None:
        began = time.perf_counter()
        while not await self._is_prepared(entry):
            # Each question takes a core from the ranks, so few are asked before the last update's time has passed.
            taken, expected = time.perf_counter() - began, (self._metrics.prepare_ms or 0) / 1000
            await asyncio.sleep(min(max(0.7 * expected - taken, taken / 32, 0.001), 0.1))
        await self._commit(entry, version, began)
        await self._server.ask_ranks("discard", entry)

    async def _is_prepared(self, entry: int) -> bool:
        try:
            replies, is_paused = await asyncio.gather(self._ask("prepare", entry), self._server.is_paused())
        except Error:
            await self._server.ask_ranks("discard", entry)
            raise
        if is_paused:  # The ranks keep what they have prepared for the next try.
            raise Error("the engine is paused, and takes the new version once it is resumed", kind="conflict")
        return all(reply["ok"] for reply in replies)

    async def _commit(self, entry: int, version: str, began: float) -> None:
        prepared = time.perf_counter()
        try:
            await self._server.pause()
        except Exception:
            await self._server.resume()
            raise
        try:
            replies = await self._server.ask_ranks("commit", entry)
            count = sum(reply["ok"] for reply in replies)
            if count == len(replies):
                await self._server.set_version(version)
            elif count > 0:
                await self._server.ask_ranks("end", entry)
        except Exception as error:
            raise Error(f"the commit failed, so the server is out of service: {error}", kind="broken") from error
        # A rank that answers without committing was put to sleep just now. If all were, waking the engine resumes it.
        raise_failures("commit", [reply.get("error") for reply in replies])
        await self._server.resume()
        self._metrics.record(entry, version, prepared - began, time.perf_counter() - prepared)
        log.info(
            "prepared %r in %.0f ms, and paused for %.0f ms", version, self._metrics.prepare_ms, self._metrics.pause_ms
        )
