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
        self, source: Source, version: Version = None, *, progress: Progress = None, **options: OptionValue
    ) -> Report:
        """Publishes all the weights, such as a state dict's. They may change again once this returns.

        The options of one version are `meta`, `if_at`, `snapshot`, `dry_run` and `threads`.
        """
        return self._run({"source": source}, progress, new_version=version, **options)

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


def tag(
    channel: StrPath, name: str, version: Version = None, *, if_at: Version = None, **options: OptionValue
) -> Report:
    """Makes the tag `name` stand for a version, or with `delete=True` deletes it."""
    return _run("tag", {}, None, channel=channel, tag=name, version=version, if_at=if_at, **options)


def status(channel: StrPath, **options: OptionValue) -> Report:
    """Lists the replicas that have reported. One that is not current is no exception: see "passed" in the report."""
    return _run("status", {}, None, channel=channel, **options)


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
