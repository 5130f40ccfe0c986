"""The commands for channels."""

from ._commands import Progress, Report, _run
from ._loans import Source, Sources
from ._native import OptionValue, StrPath

Version = str | int | None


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
