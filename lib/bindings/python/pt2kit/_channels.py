"""The commands for channels, and a publisher that lasts."""

from collections.abc import Mapping

from ._commands import Progress, Report, _run, _run_on
from ._loans import Source, Sources
from ._native import Handle, OptionValue, StrPath, c_text, core, option_list

Version = str | int | None


class Publisher:
    """Adds versions to a channel. It keeps one copy of the newest weights in memory, in the channel's dtypes.

    `dtype`, such as "bfloat16" or `torch.bfloat16`, casts the first version. The options are the flags of
    `pt2 publish`. Any thread may use it.
    """

    def __init__(self, channel: StrPath, dtype: object = None, **options: OptionValue) -> None:
        flags = option_list({"dtype": None if dtype is None else str(dtype), **options})
        self._publisher = Handle(core.publisher_open(c_text(channel, "the channel"), flags))

    def publish(
        self, source: Source, version: Version = None, *, threads: int | None = None, progress: Progress = None
    ) -> Report:
        """Publishes all the weights, such as a state dict's. They may change again once this returns."""
        return self._run({"source": source}, progress, new_version=version, threads=threads)

    def publish_delta(
        self,
        *deltas: Sources,
        version: Version = None,
        on: Version = None,
        threads: int | None = None,
        progress: Progress = None,
    ) -> Report:
        """Publishes the newest version, or the one that `on` names, with deltas of any form applied."""
        return self._run({"delta": deltas}, progress, revert=on, new_version=version, threads=threads)

    def revert(
        self, old_version: str | int, version: Version = None, *, threads: int | None = None, progress: Progress = None
    ) -> Report:
        """Publishes an old version's weights again, as a new one."""
        return self._run({}, progress, revert=old_version, new_version=version, threads=threads)

    def _run(self, sources: Mapping[str, object], progress: Progress, **options: OptionValue) -> Report:
        return _run_on(core.publish, self._publisher.capsule, sources, progress, options)


def publish(
    channel: StrPath,
    source: Source | None = None,
    *,
    delta: Sources = (),
    revert: Version = None,
    new_version: Version = None,
    dtype: object = None,
    progress: Progress = None,
    **options: OptionValue,
) -> Report:
    """Adds one version to a channel. Give one of `source`, `delta` and `revert`. A `Publisher` is faster for many."""
    return _run(
        "publish",
        {"source": source, "delta": delta},
        progress,
        channel=channel,
        revert=revert,
        new_version=new_version,
        dtype=None if dtype is None else str(dtype),
        **options,
    )


def pull(
    channel: StrPath, dest: StrPath, *, at: Version = None, progress: Progress = None, **options: OptionValue
) -> Report:
    """Makes `dest` the newest version, or the one `at`. With `follow=True` it ends only by an exception."""
    return _run("pull", {}, progress, channel=channel, dest=dest, at=at, **options)


def prune(
    channel: StrPath, *, keep: int, grace: str | float | None = None, progress: Progress = None, **options: OptionValue
) -> Report:
    """Keeps the last `keep` versions. `grace` is seconds, or a text such as "10m"."""
    return _run("prune", {}, progress, channel=channel, keep=keep, grace=grace, **options)
