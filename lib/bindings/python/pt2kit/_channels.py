"""The commands for channels."""

from ._commands import _run
from ._loans import Source, Sources
from ._native import StrPath
from ._options import Duration, Pairs, Progress, Report, Texts, Version


def publish(
    channel: StrPath,
    source: Source | None = None,
    *,
    delta: Sources = (),
    revert: Version = None,
    new_version: Version = None,
    meta: Pairs = (),
    if_at: Version = None,
    snapshot: bool = False,
    dry_run: bool = False,
    dtype: object = None,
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
    threads: int | None = None,
    progress: Progress = None,
) -> Report:
    """Adds one version to a channel. Give one of `source`, `delta` and `revert`. A `Publisher` is faster for many."""
    return _run("publish", locals())


def tag(
    channel: StrPath,
    name: str,
    version: Version = None,
    *,
    delete: bool = False,
    if_at: Version = None,
    meta: Pairs = (),
    threads: int | None = None,
) -> Report:
    """Makes the tag `name` stand for a version, or with `delete=True` deletes the tag."""
    return _run("tag", locals(), name="tag")


def status(channel: StrPath, *, forget: Texts = (), threads: int | None = None) -> Report:
    """Lists the replicas that have reported. A replica that is behind is no exception: see "passed" in the report."""
    return _run("status", locals())


def pull(
    channel: StrPath,
    dest: StrPath,
    *,
    at: Version = None,
    in_place: bool = False,
    follow: bool = False,
    interval: Duration = None,
    exec: str | None = None,
    exec_timeout: Duration = None,
    status_file: StrPath | None = None,
    report: str | None = None,
    threads: int | None = None,
    progress: Progress = None,
) -> Report:
    """Makes `dest` the newest version, or the one `at`. With `follow=True` the call ends only by an exception."""
    return _run("pull", locals())


def prune(
    channel: StrPath, *, keep: int, grace: Duration = None, threads: int | None = None, progress: Progress = None
) -> Report:
    """Keeps the last `keep` versions readable, and deletes what they and the tags do not need."""
    return _run("prune", locals())
