"""A publisher that lasts."""

from collections.abc import Mapping
from concurrent.futures import Future
from typing import Any, Literal, overload

from ._commands import _run_on
from ._loans import Sources
from ._messages import for_publisher
from ._modules import ModuleSource, is_module
from ._native import Error, Handle, StrPath, c_text, core
from ._options import Pairs, Progress, Report, Texts, Version, option_list, without
from ._parts import PartPublisher, Step
from ._shards import is_sharded


class Publisher:
    """Adds versions to a channel. It keeps one copy of the newest weights in memory, in the channel's dtypes.

    `dtype`, such as "bfloat16" or `torch.bfloat16`, casts the first version. Any thread may use a publisher.

    If the weights are sharded DTensors, or a process `group` is given, every rank makes a publisher and calls `publish`.
    Each then keeps and writes only its own part. A rank that keeps the others waiting for `timeout` seconds counts as dead.
    """

    def __init__(
        self,
        channel: StrPath,
        dtype: object = None,
        *,
        group: Any = None,
        timeout: float = 600,
        files: StrPath | None = None,
        include: Texts = (),
        max_change: float | None = None,
        allow: Texts = (),
        allow_nan: bool = False,
        strict: bool = False,
        saturate: bool = False,
        recipe: str | None = None,
        ignore_unknown: bool = False,
        rename: Pairs = (),
        rename_regex: Pairs = (),
        map: StrPath | None = None,
        only: Texts = (),
        exclude: Texts = (),
        key: str | None = None,
        tie: Pairs = (),
        model: str | None = None,
    ) -> None:
        flags = option_list(without(locals(), "channel", "group", "timeout"))
        self._publisher = Handle(core.publisher_open(c_text(channel, "the channel"), flags))
        self._group = group
        self._collective_calls = 0
        self._parts = PartPublisher(self._publisher, group, timeout)

    @overload
    def publish(
        self,
        source: Any,
        version: Version = None,
        *,
        wait: Literal[True] = True,
        meta: Pairs = ...,
        if_at: Version = ...,
        snapshot: bool = ...,
        dry_run: bool = ...,
        threads: int | None = ...,
        progress: Progress = ...,
    ) -> Report: ...

    @overload
    def publish(
        self,
        source: Any,
        version: Version = None,
        *,
        wait: Literal[False],
        meta: Pairs = ...,
        if_at: Version = ...,
        snapshot: bool = ...,
        dry_run: bool = ...,
        threads: int | None = ...,
        progress: Progress = ...,
    ) -> Future[Report]: ...

    def publish(
        self,
        source: Any,
        version: Version = None,
        *,
        wait: bool = True,
        meta: Pairs = (),
        if_at: Version = None,
        snapshot: bool = False,
        dry_run: bool = False,
        threads: int | None = None,
        progress: Progress = None,
    ) -> Report | Future[Report]:
        """Publishes all the weights of a module, a state dict or a path. They may change again once this returns.

        A transformers model brings its config, and a PEFT model is published merged.

        With `wait=False` it returns a future as soon as the tensors have been read. If the version then fails, the
        future has the error, and the next call raises it too.
        """
        options = without(locals(), "source", "version", "wait", "progress") | {"new_version": version}
        self._collective_calls += 1  # A call that fails before the other ranks hear of it counts too.
        if is_module(source):
            source = ModuleSource(source)
        tensors = source.tensors if isinstance(source, ModuleSource) else source
        is_collective = isinstance(tensors, Mapping) and (self._group is not None or is_sharded(tensors))
        self._collective_calls -= not is_collective
        if isinstance(tensors, Mapping):
            step = Step(self._collective_calls, source, options, progress, is_collective)
            if is_collective or not wait or self._parts.is_in_use:
                return self._parts.publish(step, wait)
            state = step.tensors()  # This call adds a module's config to the step's options.
            return self._run(step.options, source=state, progress=progress)
        if wait:
            return self._run(options, source=source, progress=progress)
        # Files must stay as they are until their version is committed.
        self.flush()
        return self._parts.run_now(version, lambda: self._run(options, source=source, progress=progress))

    def flush(self) -> None:
        """Waits for the versions that are pending, and raises the error of the first that failed."""
        self._parts.flush()

    def publish_delta(
        self,
        *deltas: Sources,
        version: Version = None,
        on: Version = None,
        meta: Pairs = (),
        if_at: Version = None,
        snapshot: bool = False,
        dry_run: bool = False,
        threads: int | None = None,
        progress: Progress = None,
    ) -> Report:
        """Publishes the newest version, or the one that `on` names, with deltas of any form applied."""
        return self._run(without(locals(), "deltas", "on", "version"), delta=deltas, revert=on, new_version=version)

    def revert(
        self,
        old_version: str | int,
        version: Version = None,
        *,
        meta: Pairs = (),
        if_at: Version = None,
        snapshot: bool = False,
        dry_run: bool = False,
        threads: int | None = None,
        progress: Progress = None,
    ) -> Report:
        """Publishes an old version's weights again, as a new one."""
        return self._run(without(locals(), "old_version", "version"), revert=old_version, new_version=version)

    def _run(self, options: Mapping[str, object], **more: object) -> Report:
        self.flush()
        self._parts.forget_last_part()
        try:
            return _run_on(core.publish, self._publisher.capsule, {**options, **more})
        except Error as error:
            error.args = (for_publisher(str(error)),)
            raise
