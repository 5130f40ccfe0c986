"""Publishes in parts: each rank writes its own, and the writing may go on in the background."""

import collections
import itertools
import json
import sys
import threading
import warnings
import weakref
from collections.abc import Callable, Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass, field
from typing import Any

from ._division import Division
from ._loans import Loans
from ._modules import ModuleSource
from ._native import Error, Handle, core
from ._options import Flags, OptionValue, Progress, Report, option_list
from ._shards import local_shards
from ._votes import Votes, failure_of, raise_failures

# Each pending version holds a delta in a temporary file.
_MOST_PENDING = 4
_MOST_ATTEMPTS = 4


@dataclass
class Step:
    """One call of `publish`. `number` counts the calls, so that ranks notice if one of them has skipped a call."""

    number: int
    source: Mapping[str, Any] | ModuleSource
    options: dict[str, OptionValue]
    progress: Progress
    is_collective: bool
    folder: object = None  # The temporary folder of a module's config.

    def tensors(self) -> Mapping[str, Any]:
        if isinstance(self.source, ModuleSource):
            self.source, folder = self.source.read()
            self.folder = folder
            self.options = {"source_files": folder.name if folder else None, **self.options}
        return self.source


@dataclass
class _Backlog:
    """The versions in the background, oldest first and each with its name, and the first failure that no call has raised yet."""

    pending: collections.deque[tuple[Future[Report], str]] = field(default_factory=collections.deque)
    failure: Error | None = None
    is_snapshot_due: bool = False
    # The last version that was given a snapshot. The versions before it no longer say whether one is due.
    last_snapshot: Future[Report] | None = None

    def add(self, future: Future[Report], version: object) -> None:
        self.pending.append((future, "an earlier version" if version is None else f"version {version}"))

    def settle(self, most_pending: int) -> None:
        """Takes the finished versions out, and waits until at most so many are left."""
        while self.pending and (len(self.pending) > most_pending or self.pending[0][0].done()):
            failure = self.pending[0][0].exception()
            future, name = self.pending.popleft()
            if failure is not None and self.failure is None:
                self.failure = Error(f"{name} was not published: {failure}", kind=failure_of(failure)[0])
                self.failure.__cause__ = failure
            if self.last_snapshot in (None, future):
                self.last_snapshot = None
                self.is_snapshot_due |= failure is None and future.result().get("snapshot_due", False)

    def print_failure(self) -> None:
        self.settle(len(self.pending))
        if self.failure is not None:
            print(f"pt2kit: {self.failure}", file=sys.stderr)


def _running_future() -> Future[Report]:
    """A future that cannot be cancelled, since the other ranks would go on waiting for its part."""
    future: Future[Report] = Future()
    future.set_running_or_notify_cancel()
    return future


def _fulfil(future: Future[Report], work: Callable[[], Report]) -> None:
    try:
        future.set_result(work())
    except Exception as error:
        future.set_exception(error)


class PartPublisher:
    """A version has two halves. The caller's thread reads the tensors, and any thread then writes and commits the parts."""

    def __init__(self, publisher: Handle, group: Any, timeout: float) -> None:
        self._publisher, self._group, self._timeout = publisher, group, timeout
        self._lock = threading.RLock()
        self._backlog = _Backlog()
        self._writer = ThreadPoolExecutor(1, "pt2kit-publisher")  # Python waits for its work at exit.
        self._division = Division()
        # The two halves run at once, so each has a group of its own.
        self._votes: dict[bool, tuple[Votes, Votes]] = {}
        self._follows_last_part = False
        self.is_in_use = False
        weakref.finalize(self, self._backlog.print_failure)

    def flush(self) -> None:
        if not self._backlog.pending and self._backlog.failure is None:
            return
        with self._lock:
            self._backlog.settle(0)
            failure, self._backlog.failure = self._backlog.failure, None
            if failure is not None:
                self._follows_last_part = False
                raise failure

    def run_now(self, version: object, work: Callable[[], Report]) -> Future[Report]:
        """Returns a future that is done. If it failed, the next call raises that as for any other."""
        future = _running_future()
        _fulfil(future, work)
        self._backlog.add(future, version)
        return future

    def publish(self, step: Step, wait: bool) -> Report | Future[Report]:
        with self._lock:
            reading, writing = self._votes_for(step)
            self._backlog.settle(0 if wait else _MOST_PENDING - 1)
            self._agree(step, reading)
            if wait:
                return self._publish_now(step, reading, writing)
            if step.options.get("snapshot"):  # The tensors may be needed again, if they do not fit the channel.
                self._backlog.settle(0)
                return self.run_now(step.options["new_version"], lambda: self._publish_now(step, reading, writing))
            return self._publish_later(step, reading, writing)

    def forget_last_part(self) -> None:
        """Has the next part follow the channel's newest version."""
        self._follows_last_part = False

    def _votes_for(self, step: Step) -> tuple[Votes, Votes]:
        if step.is_collective not in self._votes:
            group = (self._group or sys.modules["torch"].distributed.group.WORLD) if step.is_collective else None
            self._votes[step.is_collective] = (
                Votes(group, self._timeout, "nothing was published"),
                Votes(group, self._timeout, "the version is published whole or not at all"),
            )
        return self._votes[step.is_collective]

    def _agree(self, step: Step, votes: Votes) -> None:
        """Ranks hear from the background at different times, and must all act on it in the same call."""
        backlog = self._backlog
        own = {
            "call": f"{step.options['new_version']} in call {step.number}",
            "failed": backlog.failure is not None,
            "due": backlog.is_snapshot_due,
            "follows": self._follows_last_part,
        }
        ranks = votes.gather(own)
        self._follows_last_part = all(rank["follows"] for rank in ranks)
        if any(rank["failed"] for rank in ranks):
            self.flush()
            raise Error("an earlier version was not published", kind="conflict")
        if len(calls := dict.fromkeys(rank["call"] for rank in ranks)) > 1:
            raise Error(f"the ranks publish different versions: {', '.join(calls)}", kind="usage")
        if any(rank["due"] for rank in ranks) and not step.options.get("dry_run"):
            step.options["adds_snapshot"], backlog.is_snapshot_due = True, False

    def _publish_now(self, step: Step, reading: Votes, writing: Votes) -> Report:
        for attempts_left in reversed(range(_MOST_ATTEMPTS)):
            try:
                self._follows_last_part = False
                part = self._prepare(step, reading)
                report = self._finish(part, option_list(step.options), writing)
                break
            except Error as error:
                self._follows_last_part = False
                is_lost_race = error.kind == "conflict" and step.options.get("if_at") is None
                # Only a source that does not fit the channel is refused with this advice.
                is_misfit = bool(step.options.get("snapshot")) and " publishes a model that has other " in str(error)
                if attempts_left == 0 or not (is_lost_race or is_misfit):
                    raise
                if is_misfit:
                    step.options["afresh"] = True
        self._backlog.is_snapshot_due = report["snapshot_due"]
        return report

    def _publish_later(self, step: Step, reading: Votes, writing: Votes) -> Future[Report]:
        future = _running_future()
        try:
            part = self._prepare(step, reading)
        except Error as error:
            future.set_exception(error)
        else:
            step.source = {}  # Merged weights are a copy, which need not wait for the store.
            flags = option_list(step.options)  # The caller may change its `meta` from now on.
            self._writer.submit(self._finish_later, future, part, flags, writing, step.folder)
        self._backlog.add(future, step.options["new_version"])
        if step.options.get("adds_snapshot"):
            self._backlog.last_snapshot = future
        return future

    def _finish_later(self, future: Future[Report], part: object, flags: Flags, votes: Votes, _kept: object) -> None:
        _fulfil(future, lambda: self._finish(part, flags, votes))

    def _prepare(self, step: Step, votes: Votes) -> object:
        follows_last_part, self._follows_last_part = self._follows_last_part, False
        if step.is_collective:
            shards = votes.on_all_ranks("lend its slices", lambda: local_shards(step.tensors()))
            tensors: Mapping[str, Any] = self._division.own_slices(shards, votes)
        else:
            tensors = step.tensors()
        try:
            part = self._read_on_all_ranks(tensors, step, follows_last_part, votes)
        except Error as error:
            if error.kind != "damaged" or step.options.get("adds_snapshot"):
                raise
            step.options["adds_snapshot"] = True  # Whole weights mend a channel.
            part = self._read_on_all_ranks(tensors, step, False, votes)
        self._follows_last_part = self.is_in_use = True
        return part

    def _read_on_all_ranks(
        self, tensors: Mapping[str, Any], step: Step, follows_last_part: bool, votes: Votes
    ) -> object:
        """A global scale, such as NVFP4's, follows from the values of all ranks, so they exchange their peaks first."""
        part = votes.on_all_ranks("prepare its part", lambda: self._read(tensors, step, follows_last_part, None))
        if not step.is_collective:
            return part
        peaks = votes.gather(json.loads(core.part_report(part))["peaks"])
        if not any(peaks):
            return part
        largest = json.dumps([max(each) for each in itertools.zip_longest(*peaks, fillvalue=0)])
        return votes.on_all_ranks("prepare its part", lambda: self._read(tensors, step, follows_last_part, largest))

    def _read(self, tensors: Mapping[str, Any], step: Step, follows_last_part: bool, peaks: str | None) -> object:
        loans = Loans()
        options = {**step.options, "source": loans.path(tensors), "peaks": peaks}
        if follows_last_part:
            try:
                return core.prepare_part(self._publisher.capsule, option_list({**options, "next": True}), step.progress)
            except Error as error:
                if error.kind != "conflict":
                    raise
        self._backlog.settle(0)
        return core.prepare_part(self._publisher.capsule, option_list(options), step.progress)

    def _finish(self, part: object, flags: Flags, votes: Votes) -> Report:
        """Writes this rank's part, and has the first rank commit all parts."""

        def commit(written: list[dict[str, Any]]) -> Report:
            raise_failures("write its part", [rank.get("failure") for rank in written])
            descriptions = [rank["description"].encode() for rank in written]
            report: Report = json.loads(core.commit_parts(self._publisher.capsule, descriptions, flags))
            return report

        written: dict[str, Any]
        try:
            written = {"description": core.write_part(self._publisher.capsule, part).decode()}
        except Exception as error:  # The other ranks must hear of any error rather than wait.
            written = {"failure": failure_of(error)}
        report = votes.on_first_rank(written, commit)
        own = json.loads(core.part_report(part))
        for key in ("changes", "unused", "unchanged"):
            report[key] = own[key]
        for key in ("notes", "warnings"):
            report[key] = list(dict.fromkeys(own[key] + report[key]))
        for line in report["warnings"]:
            warnings.warn(line, stacklevel=5)
        return report
