"""Leases for threads and for asyncio tasks."""

import functools
import inspect
import os
import sys
import threading
import weakref
from collections.abc import Callable, Iterable
from concurrent.futures import Future
from contextvars import ContextVar
from typing import Any, ParamSpec, TypeVar

from ._cuda import current_streams, handle_and_gpu
from ._native import Error, Handle, core

P = ParamSpec("P")
T = TypeVar("T")

# The leases that the running code lies inside, in its own task or in one that started it.
_enclosing: ContextVar[tuple["weakref.ref[Lease]", ...]] = ContextVar("pt2kit.leases", default=())


class _Hold:
    """One native lease, shared by the blocks that could not wait behind each other.

    It ends when the last leaves. Only they keep it alive, so it also ends if a signal stops one from leaving.
    """

    def __init__(self, user: object) -> None:
        self._lock = threading.RLock()
        self._users = {id(user)}
        self._handle: Handle | None = None
        self._streams: dict[tuple[int, int], Any] = {}  # Kept, since a stream must live until the lease ends.
        self._process = os.getpid()
        self.turn: Future[None] | None = None  # Set if another thread waits for the hold.

    def join(self, user: object) -> bool:
        """Returns False if the hold has ended, or belongs to a parent process."""
        if self._process != os.getpid():
            return False
        with self._lock:
            if self._users:
                self._users.add(id(user))
            return bool(self._users)

    def leave(self, user: object) -> None:
        with self._lock:
            self._users.discard(id(user))
            if not self._users:
                self._handle = None
                self._streams.clear()

    def try_take(self, model: Handle) -> bool:
        try:
            self._handle = Handle(core.lease_try(model.capsule))
        except Error as error:
            if error.kind != "conflict":
                raise
        return self._handle is not None

    def take(self, model: Handle) -> None:
        self._handle = Handle(core.lease_take(model.capsule))

    def take_on_a_thread(self, model: Handle) -> None:
        """Waits on a new thread, since the present holders may need the loop's executor before they can leave."""
        turn = self.turn = Future()
        turn.set_running_or_notify_cancel()  # Cancelling one task must not cancel every task.

        def wait() -> None:
            try:
                self.take(model)
            except Exception as error:
                turn.set_exception(error)
                return
            self.leave(None)  # All the tasks may have given up meanwhile.
            turn.set_result(None)

        threading.Thread(target=wait, name="pt2kit lease", daemon=True).start()

    def cover(self, streams: Iterable[Any]) -> None:
        for stream in streams:
            with self._lock:
                if self._handle is not None and (key := handle_and_gpu(stream)) not in self._streams:
                    core.lease_cover(self._handle.capsule, *key)
                    self._streams[key] = stream


class _ThreadLeases(threading.local):
    def __init__(self) -> None:
        self.begun: weakref.WeakSet[Lease] = weakref.WeakSet()
        self.hold: weakref.ref[_Hold] | None = None  # The hold of one of the blocks that are open.


class Leases:
    """The state that the leases of one model share."""

    def __init__(self, model: Handle, gpus: list[int]) -> None:
        self.model, self.gpus = model, gpus
        self.awaited: Callable[[], _Hold | None] = lambda: None  # The hold that tasks last waited for.
        self._thread = _ThreadLeases()
        self.blocks: dict[int, weakref.ref[Lease]] = {}  # The caller's own leases that are open, on any thread.
        self.has_changed = False  # Whether the weights have taken any update.

    def begun_on_this_thread(self) -> "weakref.WeakSet[Lease]":
        return self._thread.begun

    def record_open_hold(self) -> None:
        holds = (lease._hold for lease in self._thread.begun if lease._hold is not None)
        self._thread.hold = next((weakref.ref(hold) for hold in holds if hold._handle is not None), None)

    def is_held_on_this_thread(self) -> bool:
        """This only reads attributes, so torch.compile can trace it, and checks it again before each call."""
        hold = None if self._thread.hold is None else self._thread.hold()
        return hold is not None and hold._handle is not None

    def refuse_if_held(self) -> None:
        if any(lease._hold is not None for lease in self.begun_on_this_thread()):
            raise Error("this thread holds a lease, so an update would wait for ever", kind="usage")


def _has_running_loop() -> bool:
    try:
        return "asyncio" in sys.modules and sys.modules["asyncio"].get_running_loop() is not None
    except RuntimeError:
        return False


class Lease:
    """Made by `Weights.lease`, for `with`, for `async with`, or to decorate a function. It may end on any thread."""

    def __init__(self, leases: Leases, streams: Iterable[Any] | None = None, *, is_one_call: bool = False) -> None:
        """`is_one_call` says that the block is a plain call, during which no other task of its thread can run."""
        self._leases = leases
        self._is_one_call = is_one_call
        self._streams = None if streams is None else list(streams)
        self._hold: _Hold | None = None

    def __enter__(self) -> None:
        self._check_unused()
        try:
            if not self._join(self._enclosing_leases()):
                # A second lease on one thread would queue behind a commit that waits for the first.
                others = sorted(self._leases.begun_on_this_thread(), key=Lease._is_waiting)
                self._refuse_overlap(others)
                if not self._join(others) and not self._join_callers_block():
                    self._begin(_Hold(self)).take(self._leases.model)
            if self._hold is not None and self._hold.turn is not None:
                self._hold.turn.result()
            self._open()
        except BaseException:
            self._end()
            raise

    async def __aenter__(self) -> None:
        import asyncio

        self._check_unused()
        try:
            if not self._join(self._enclosing_leases()) and not self._begin(_Hold(self)).try_take(self._leases.model):
                self._queue()
            if self._hold is not None and self._hold.turn is not None:
                await asyncio.wrap_future(self._hold.turn)
            self._open()
        except BaseException:
            self._end()
            raise

    def __exit__(self, *failure: object) -> None:
        try:
            if self._hold is not None and self._streams is None:
                self._hold.cover(current_streams(self._leases.gpus))
        finally:
            self._end()

    async def __aexit__(self, *failure: object) -> None:
        self.__exit__()

    def __call__(self, function: Callable[P, T]) -> Callable[P, T]:
        """The lease of a coroutine or a generator lasts until it has finished, and not only until it is made."""
        inner: Any = function

        def call(*args: Any, **kwargs: Any) -> Any:
            with Lease(self._leases, self._streams, is_one_call=True):
                return inner(*args, **kwargs)

        def generate(*args: Any, **kwargs: Any) -> Any:
            with Lease(self._leases, self._streams):
                return (yield from inner(*args, **kwargs))

        async def await_call(*args: Any, **kwargs: Any) -> Any:
            async with Lease(self._leases, self._streams):
                return await inner(*args, **kwargs)

        async def await_each(*args: Any, **kwargs: Any) -> Any:
            async with Lease(self._leases, self._streams):
                async for item in inner(*args, **kwargs):
                    yield item

        wrapper: Any = call
        for is_kind, wrapper_of_kind in (
            (inspect.isgeneratorfunction, generate),
            (inspect.iscoroutinefunction, await_call),
            (inspect.isasyncgenfunction, await_each),
        ):
            if is_kind(function):
                wrapper = wrapper_of_kind
        return functools.wraps(function)(wrapper)

    def _check_unused(self) -> None:
        if self._hold is not None:
            raise Error("this lease is in use; call lease() for each block", kind="usage")

    def _is_waiting(self) -> bool:
        return self._hold is not None and self._hold.turn is not None and not self._hold.turn.done()

    def _refuse_overlap(self, others: list["Lease"]) -> None:
        """Blocks that overlap share one hold, so a steady stream of them would keep every commit out."""
        if not self._is_one_call and _has_running_loop() and any(other._hold is not None for other in others):
            raise Error(
                "this `with lease()` overlaps another task's, so updates could wait for ever; use `async with lease()`",
                kind="usage",
            )

    def _enclosing_leases(self) -> list["Lease"]:
        return [lease for ref in _enclosing.get() if (lease := ref()) is not None and lease._hold is not None]

    def _join(self, others: Iterable["Lease"]) -> bool:
        for other in others:
            if other._leases is self._leases and (hold := other._hold) is not None and hold.join(self):
                self._begin(hold)
                return True
        return False

    def _join_callers_block(self) -> bool:
        """Only a `CallLease` shares the hold of a block on another thread."""
        return False

    def _invite_calls(self) -> None:
        """Lets calls on other threads share this block's hold, unless the block is a call or lies inside one."""
        if not any(isinstance(lease, CallLease) for lease in self._enclosing_leases()):
            self._leases.blocks[id(self)] = weakref.ref(self)

    def _begin(self, hold: _Hold) -> _Hold:
        self._hold = hold
        self._leases.begun_on_this_thread().add(self)
        return hold

    def _queue(self) -> None:
        """All tasks that wait for the same commit share one thread and one native lease."""
        hold = self._leases.awaited()
        if hold is not None and hold.turn is not None and not hold.turn.done() and hold.join(self):
            self._begin(hold)
        else:
            hold = self._begin(_Hold(self))
            hold.take_on_a_thread(self._leases.model)
            self._leases.awaited = weakref.ref(hold)

    def _open(self) -> None:
        if self._hold is not None:
            self._hold.cover(current_streams(self._leases.gpus) if self._streams is None else self._streams)
        _enclosing.set(tuple(map(weakref.ref, {*self._enclosing_leases(), self})))
        self._leases.record_open_hold()
        self._invite_calls()

    def _end(self) -> None:
        hold, self._hold = self._hold, None
        self._leases.blocks.pop(id(self), None)
        if hold is not None:
            hold.leave(self)
            self._leases.record_open_hold()


class CallLease(Lease):
    """The lease that a call of a bound model takes by itself.

    A caller may hold a lease while a worker thread makes the call. Were the call to queue behind a commit, the three would
    wait for each other, so it shares the caller's hold. No call shares another's, so calls cannot starve a commit.
    """

    def __init__(self, leases: Leases) -> None:
        super().__init__(leases, is_one_call=True)

    def _join_callers_block(self) -> bool:
        return self._join(block for ref in self._leases.blocks.copy().values() if (block := ref()) is not None)
