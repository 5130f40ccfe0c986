"""A publisher that lasts."""

from collections.abc import Mapping
from concurrent.futures import Future
from typing import Any, Literal, overload

from ._channels import Version
from ._commands import Progress, Report, _run_on
from ._loans import Sources
from ._modules import ModuleSource, is_module
from ._native import Handle, OptionValue, StrPath, c_text, core, option_list
from ._parts import PartPublisher, Step
from ._shards import is_sharded


class Publisher:
    """Adds versions to a channel. It keeps one copy of the newest weights in memory, in the channel's dtypes.

    `dtype`, such as "bfloat16" or `torch.bfloat16`, casts the first version. The options are the flags of
    `pt2 publish`. Any thread may use it.

    If the weights are sharded DTensors, or a process `group` is given, every rank makes a publisher and calls `publish`.
    Each then keeps and writes only its own part. A rank that keeps the others waiting for `timeout` seconds counts as dead.
    """

    def __init__(
        self, channel: StrPath, dtype: object = None, *, group: Any = None, timeout: float = 600, **options: OptionValue
    ) -> None:
        flags = option_list({"dtype": None if dtype is None else str(dtype), **options})
        self._publisher = Handle(core.publisher_open(c_text(channel, "the channel"), flags))
        self._group = group
        self._collective_calls = 0
        self._parts = PartPublisher(self._publisher, group, timeout)

    @overload
    def publish(
        self, source: Any, version: Version = None, *, wait: Literal[True] = True, **options: Any
    ) -> Report: ...

    @overload
    def publish(
        self, source: Any, version: Version = None, *, wait: Literal[False], **options: Any
    ) -> Future[Report]: ...

    def publish(
        self, source: Any, version: Version = None, *, wait: bool = True, progress: Progress = None, **options: Any
    ) -> Report | Future[Report]:
        """Publishes all the weights of a module, a state dict or a path. They may change again once this returns.

        A transformers model brings its config, and a PEFT model is published merged. The options of one version are
        `meta`, `if_at`, `snapshot`, `dry_run` and `threads`.

        With `wait=False` it returns a future as soon as the tensors have been read. If the version then fails, the
        future has the error, and the next call raises it too.
        """
        options["new_version"] = version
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
            return self._run({"source": step.tensors()}, progress, **step.options)
        if wait:
            return self._run({"source": source}, progress, **options)
        # Files must stay as they are until their version is committed.
        self.flush()
        return self._parts.run_now(version, lambda: self._run({"source": source}, progress, **options))

    def flush(self) -> None:
        """Waits for the versions that are pending, and raises the error of the first that failed."""
        self._parts.flush()

    def publish_delta(
        self,
        *deltas: Sources,
        version: Version = None,
        on: Version = None,
        progress: Progress = None,
        **options: OptionValue,
    ) -> Report:
        """Publishes the newest version, or the one that `on` names, with deltas of any form applied."""
        return self._run({"delta": deltas}, progress, revert=on, new_version=version, **options)

    def revert(
        self, old_version: str | int, version: Version = None, *, progress: Progress = None, **options: OptionValue
    ) -> Report:
        """Publishes an old version's weights again, as a new one."""
        return self._run({}, progress, revert=old_version, new_version=version, **options)

    def _run(self, sources: Mapping[str, object], progress: Progress, **options: OptionValue) -> Report:
        self.flush()
        self._parts.forget_last_part()
        return _run_on(core.publish, self._publisher.capsule, sources, progress, options)
