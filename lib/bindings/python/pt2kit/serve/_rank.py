"""A rank is an engine's worker. It loads from a channel, and takes each step of an update when its server asks."""

import contextlib
import ctypes
import os
import time
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

from .._native import Error
from .._weights import PreparedDelta
from ._attachment import Attachment, Engine
from ._saved_names import Tensors, conversion_to_saved
from ._settings import Version, log
from ._sources import Reader
from ._trace import Trace
from ._updater import Reply, error_of

FOREIGN_UPDATE = "these weights follow a channel, so only pt2kit may change them; publish a version to the channel"
# An update that took this long to prepare was a large one. Its staging is not worth keeping for the next.
_LONG_PREPARE_SECONDS = 1


class Rank:
    def __init__(self, start: Version, rules: Mapping[str, Any], engine: Engine) -> None:
        self.entry = start.entry
        self.is_asleep = False
        self._location, self._rules, self._engine = start.location, rules, engine
        # The trace lasts, so that a later load still knows the copies that the first forward pass made.
        self._trace = Trace()
        self._reader: Reader | None = None
        self._attachment: Attachment | None = None
        self._preparer = ThreadPoolExecutor(1, thread_name_prefix="pt2kit")
        self._preparing: tuple[int, Future[PreparedDelta]] | None = None
        self._committed: PreparedDelta | None = None
        self._was_large = False
        self._may_load = False

    @contextlib.contextmanager
    def loading(self, folder: str = "") -> Iterator[None]:
        """Watches the engine load the present entry, for the config in `folder`. `attach` must follow."""
        self.stop_reading()
        self._reader = Reader(self._location, self.entry)
        self._loaded = self._reader.tensors, self._reader.version
        self._as_saved = conversion_to_saved(folder, self._reader.tensors)
        self._attachment = None
        try:
            with self._loading_allowed(), self._trace.loading():
                yield
        finally:
            self._reader = None

    def running(self) -> contextlib.AbstractContextManager[None]:
        """Watches other work of the engine between its load and `attach`."""
        return self._trace.running()

    def tensors(self, model_ties_head: bool) -> Tensors:
        if self._reader is None:
            raise Error(FOREIGN_UPDATE, kind="refused")
        return self._as_saved(self._trace.tensors_of(self._reader, skips_implied=model_ties_head))

    def attach(self, watches_forward: bool) -> None:
        if watches_forward:
            with self._trace.running():
                self._engine.run_forward()
            for model in self._engine.models():
                model.load_weights = self._guarded(model.load_weights)
        tensors, version = self._loaded
        with self._loading_allowed():
            self._attachment = attached = Attachment(
                self._trace, tensors, version, self._rules, self._engine, self._as_saved
            )
        # The C library would keep the heap that the watch and the checks have used, which is tens of megabytes.
        ctypes.CDLL(None).malloc_trim(0)
        log.info("attached %d slices of %s at version %r", attached.slice_count, version.name, version.version)
        if attached.reloaded:
            causes = {
                reason: name for name, reason in attached.reloaded.items() if not reason.startswith("in one layer")
            }
            log.warning(
                "the engine reloads %d tensors whole at each update, from %.1f MB of host memory, because of: %s",
                len(attached.reloaded),
                attached.host_bytes / 1e6,
                "; ".join(f"{name} ({reason})" for reason, name in causes.items()),
            )

    def answer(self, step: str, entry: int) -> Reply:
        """Takes one step of `Updater`. It returns at once, since requests wait while it runs."""
        try:
            if step == "check":
                return Reply(ok=entry == self.entry, reloaded=self._attached().reloaded)
            if step == "prepare":
                return Reply(ok=self._is_prepared(entry))
            if step == "commit":
                self._commit_entry(entry)
            elif step == "end":
                with self.fatal_if_failing():
                    raise Error("only some ranks could commit", kind="broken")
            else:
                self.discard()
            return Reply(ok=True)
        except Exception as error:
            return Reply(ok=False, error=error_of(error))

    def prepare(self, at: str | None) -> PreparedDelta:
        began = time.monotonic()
        delta = self._attached().prepare(at)
        self._was_large = time.monotonic() - began > _LONG_PREPARE_SECONDS
        return delta

    def commit(self, delta: PreparedDelta) -> None:
        attachment = self._attached()
        with self.fatal_if_failing(), self._loading_allowed():
            attachment.commit(delta)
            self.entry = delta.entry or self.entry
        # Freeing the delta now would lengthen the pause.
        self._preparing, self._committed = None, delta

    def discard(self) -> None:
        """Frees the last delta and a large update's staging, on the thread that prepares, once that is done."""
        deltas, self._preparing, self._committed = [self._preparing, self._committed], None, None
        self._preparer.submit(self._free, deltas)

    def stop_reading(self) -> None:
        """Waits until nothing reads the weights, so that the engine may move them."""
        self.discard()
        self._preparer.submit(lambda: None).result()

    def wake_up(self, was_discarded: bool) -> None:
        self.is_asleep = False
        if was_discarded:
            with self.fatal_if_failing(), self._loading_allowed():
                self._attached().refill(self.entry)

    @contextlib.contextmanager
    def fatal_if_failing(self) -> Iterator[None]:
        """Ends the process if a write fails. Other ranks may have written, so the engine must not answer again."""
        try:
            yield
        except BaseException:
            log.critical("an update failed halfway, so this worker ends before it can answer from a mix", exc_info=True)
            os._exit(1)

    def _free(self, deltas: list[Any]) -> None:
        deltas.clear()
        if self._was_large and self._attachment is not None:
            self._attachment.release_staging()

    def _attached(self) -> Attachment:
        if self.is_asleep:
            raise Error("the engine is asleep", kind="conflict")
        if self._attachment is None:
            raise Error("the engine's weights are not attached to the channel", kind="broken")
        return self._attachment

    def _is_prepared(self, entry: int) -> bool:
        self._attached()
        if self._preparing is not None and self._preparing[0] != entry:
            self.discard()
        if self._preparing is None:
            self._preparing = entry, self._preparer.submit(self.prepare, f"#{entry}")
        future = self._preparing[1]
        # The result stays until the server discards it, so that a rank which failed does not start again meanwhile.
        return future.done() and future.result() is not None

    def _commit_entry(self, entry: int) -> None:
        self._attached()
        with self.fatal_if_failing():
            self._is_prepared(entry)  # The engine may have reloaded since the server asked, which drops the delta.
            assert self._preparing is not None
            self.commit(self._preparing[1].result())

    @contextlib.contextmanager
    def _loading_allowed(self) -> Iterator[None]:
        self._may_load = True
        try:
            yield
        finally:
            self._may_load = False

    def _guarded(self, load_weights: Callable[..., Any]) -> Callable[..., Any]:
        def guarded(*args: Any, **kwargs: Any) -> Any:
            if not self._may_load:
                raise Error(FOREIGN_UPDATE, kind="refused")
            return load_weights(*args, **kwargs)

        return guarded
