"""A resident model as a mapping of names to DLPack tensors."""

import json
import os
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from ._cuda import with_current_gpu
from ._following import Follower, Update
from ._leases import Lease, Leases
from ._loans import Loans, Source, Sources, exported
from ._native import Handle, StrPath, c_text, core, pass_on_warnings
from ._options import Duration, Pairs, Texts, Version, option_list, without

_DLPACK_CPU = 1
_DLPACK_GPUS = (2, 13)  # CUDA's device memory, and its managed memory.


class Attached(NamedTuple):
    """The caller's own memory for a weight."""

    view: Any
    is_slice: bool


class Tensor:
    """A live weight. Pass it to `torch.from_dlpack` or its like; what that returns keeps the memory alive."""

    def __init__(self, model: Handle, name: bytes, attached: Sequence[Attached] = ()) -> None:
        self._model, self._name, self._attached = model, name, attached

    @property
    def is_whole(self) -> bool:
        """False for a rank's rows of a table, and for a weight that was attached as a `Slice`."""
        return self.shard is None and not any(part.is_slice for part in self._attached)

    @property
    def shard(self) -> tuple[int, int] | None:
        """This rank's first row and the table's number of rows, or None if the tensor is no sharded table."""
        shard: tuple[int, int] | None = core.tensor_shard(self._model.capsule, self._name)
        return shard

    def __dlpack_device__(self) -> tuple[int, int]:
        device: tuple[int, int] = core.tensor_device(self._model.capsule, self._name)
        return device

    def __dlpack__(
        self,
        *,
        stream: int | None = None,
        max_version: tuple[int, int] | None = None,
        dl_device: tuple[int, int] | None = None,
        copy: bool | None = None,
    ) -> object:
        device = self.__dlpack_device__()
        if copy or (dl_device is not None and tuple(dl_device) != device):
            raise BufferError("pt2kit shares its weights where they are, and makes no copies")
        # Loads and commits finish on the device before they return, so the data is ready on every valid stream.
        if stream not in (None, -1) and (device[0] == _DLPACK_CPU or not isinstance(stream, int) or stream <= 0):
            raise BufferError(f"{stream!r} is not a DLPack stream for this device")
        versioned = max_version is not None and max_version[0] >= 1
        capsule = core.tensor(self._model.capsule, self._name, versioned)  # This fails if the model is broken.
        name = os.fsdecode(self._name)
        if len(self._attached) > 1:
            raise BufferError(f"{name} is attached as {len(self._attached)} slices, which are not one tensor")
        # Only the caller's own tensor can keep its memory alive.
        return exported(name, self._attached[0].view, versioned) if self._attached else capsule


class PreparedDelta:
    """A delta that is read, cast and checked, and waits for `Weights.commit`."""

    def __init__(self, handle: Handle) -> None:
        self._handle = handle
        self._loans: Loans | None = None  # Set if the commit will read the caller's tensors.

    @property
    def version(self) -> str | None:
        """The version that the weights have once the delta is committed."""
        version: str | None = core.delta_version(self._handle.capsule)
        return version

    @property
    def entry(self) -> int | None:
        """The number of the channel's entry that a prepared pull reaches. Unlike a name, it is never used twice."""
        return int(core.delta_entry(self._handle.capsule)) or None

    @property
    def _changes_weights(self) -> bool:
        return not core.delta_is_idle(self._handle.capsule)


class Weights(Mapping[str, Tensor]):
    """Live weights, made by `load` or `attach`. Any thread may use them."""

    def __init__(
        self, model: Handle, source: Source, attached: Mapping[bytes, Sequence[Attached]] | None = None
    ) -> None:
        self._model = model
        path = None if isinstance(source, Mapping) else os.fsdecode(source)
        self._path = path if path is None or "://" in path else os.path.abspath(path)
        names = (core.tensor_name(model.capsule, i) for i in range(core.tensor_count(model.capsule)))
        attached = attached or {}
        self._tensors = {
            name.decode(errors="surrogateescape"): Tensor(model, name, attached.get(name, ())) for name in names
        }
        views = (part.view for parts in attached.values() for part in parts)
        devices = {tensor.__dlpack_device__() for tensor in (*self._tensors.values(), *views)}
        self._leases = Leases(model, sorted({index for kind, index in devices if kind in _DLPACK_GPUS}))

    def __getitem__(self, name: str) -> Tensor:
        return self._tensors[name]

    def __iter__(self) -> Iterator[str]:
        return iter(self._tensors)

    def __len__(self) -> int:
        return len(self._tensors)

    def _converted(self) -> dict[str, object]:
        """A DLPack capsule for each tensor that transformers would make of these weights under another name or layout."""
        model = self._model.capsule
        return {
            core.converted_name(model, i).decode(errors="surrogateescape"): core.converted_tensor(model, i)
            for i in range(core.converted_count(model))
        }

    @property
    def version(self) -> str | None:
        """The version from the last delta that named one."""
        version: str | None = core.model_version(self._model.capsule)
        return version

    @property
    def modified(self) -> bool:
        """Whether the weights have changed in a way that the version does not name."""
        return bool(core.model_modified(self._model.capsule))

    def lease(self, streams: Iterable[Any] | None = None) -> Lease:
        """Keeps commits out, until the work that it leaves on `streams` has run. Leaving the block does not wait.

        By default they are PyTorch's current streams on the weights' GPUs, as the block begins and as it ends.
        In an event loop use `async with`, which waits for a commit without blocking other tasks.
        """
        return Lease(self._leases, streams)

    def prepare(
        self,
        *deltas: Source,
        max_change: float | None = None,
        allow: Texts = (),
        allow_nan: bool = False,
        strict: bool = False,
        saturate: bool = False,
        recipe: str | None = None,
        new_version: Version = None,
        ignore_unknown: bool = False,
        reverse: bool = False,
        save_undo: StrPath | None = None,
        rename: Pairs = (),
        rename_regex: Pairs = (),
        map: StrPath | None = None,
        only: Texts = (),
        exclude: Texts = (),
        key: str | None = None,
        tie: Pairs = (),
        model: str | None = None,
        no_staging: bool = False,
    ) -> PreparedDelta:
        """Reads and checks deltas, and changes nothing."""
        flags = option_list(without(locals(), "deltas"))
        self._leases.refuse_if_held()
        loans = Loans()
        paths = [c_text(path, "a delta") for path in loans.paths(deltas)]
        handle = Handle(core.prepare(self._model.capsule, paths, flags))
        pass_on_warnings()
        prepared = PreparedDelta(handle)
        prepared._loans = loans if no_staging else None
        return prepared

    def commit(self, delta: PreparedDelta) -> None:
        """Waits for earlier leases, and writes the new values at the same addresses."""
        self._leases.refuse_if_held()
        self._leases.has_changed = True
        core.commit(self._model.capsule, delta._handle.capsule)

    def apply_delta(
        self,
        *deltas: Source,
        max_change: float | None = None,
        allow: Texts = (),
        allow_nan: bool = False,
        strict: bool = False,
        saturate: bool = False,
        recipe: str | None = None,
        new_version: Version = None,
        ignore_unknown: bool = False,
        reverse: bool = False,
        save_undo: StrPath | None = None,
        rename: Pairs = (),
        rename_regex: Pairs = (),
        map: StrPath | None = None,
        only: Texts = (),
        exclude: Texts = (),
        key: str | None = None,
        tie: Pairs = (),
        model: str | None = None,
        no_staging: bool = True,
    ) -> None:
        """Prepares and commits. On the CPU a state dict is not staged, so the pause lasts as long as casting it."""
        self.commit(self.prepare(*deltas, **without(locals(), "deltas")))

    def prepare_pull(
        self,
        channel: StrPath,
        at: Version = None,
        *,
        max_change: float | None = None,
        allow: Texts = (),
        allow_nan: bool = False,
        strict: bool = False,
        saturate: bool = False,
        recipe: str | None = None,
        new_version: Version = None,
        ignore_unknown: bool = False,
        save_undo: StrPath | None = None,
        rename: Pairs = (),
        rename_regex: Pairs = (),
        map: StrPath | None = None,
        only: Texts = (),
        exclude: Texts = (),
        key: str | None = None,
        tie: Pairs = (),
        model: str | None = None,
    ) -> PreparedDelta:
        """The slow part of `pull`, which changes nothing."""
        handle = Handle(self._call_with_channel(core.prepare_pull, locals()))
        pass_on_warnings()
        return PreparedDelta(handle)

    def pull(
        self,
        channel: StrPath,
        at: Version = None,
        *,
        max_change: float | None = None,
        allow: Texts = (),
        allow_nan: bool = False,
        strict: bool = False,
        saturate: bool = False,
        recipe: str | None = None,
        new_version: Version = None,
        ignore_unknown: bool = False,
        save_undo: StrPath | None = None,
        rename: Pairs = (),
        rename_regex: Pairs = (),
        map: StrPath | None = None,
        only: Texts = (),
        exclude: Texts = (),
        key: str | None = None,
        tie: Pairs = (),
        model: str | None = None,
    ) -> bool:
        """Reaches a channel's newest version, or the one `at`, in one commit. False if the weights were that already."""
        has_changed = self._call_with_channel(core.pull, locals())
        self._leases.has_changed |= bool(has_changed)
        pass_on_warnings()
        return bool(has_changed)

    def follow(
        self,
        channel: StrPath,
        *,
        at: Version = None,
        interval: Duration = None,
        on_update: Callable[[Update], object] | None = None,
        status_file: StrPath | None = None,
        report: str | None = None,
        max_change: float | None = None,
        allow: Texts = (),
        allow_nan: bool = False,
        strict: bool = False,
        saturate: bool = False,
        recipe: str | None = None,
        new_version: Version = None,
        ignore_unknown: bool = False,
        save_undo: StrPath | None = None,
        rename: Pairs = (),
        rename_regex: Pairs = (),
        map: StrPath | None = None,
        only: Texts = (),
        exclude: Texts = (),
        key: str | None = None,
        tie: Pairs = (),
        model: str | None = None,
    ) -> Follower:
        """Pulls in a thread, through any outage, as `pt2 pull --follow` does. The result is a context manager.

        `on_update` gets the report of each pull that changed the weights, and is called again later if it raises.
        """

        flags = option_list(without(locals(), "channel", "on_update"))

        def take_update(event: Update) -> None:
            if event["event"] == "updated":
                self._leases.has_changed = True
                if on_update is not None:
                    on_update(event)

        handle, text = self._model, c_text(channel, "the channel")
        return Follower(lambda *calls: core.follow(handle.capsule, text, flags, *calls), take_update)

    def _call_with_channel(self, function: Any, given: Mapping[str, Any]) -> object:
        self._leases.refuse_if_held()
        return function(
            self._model.capsule, c_text(given["channel"], "the channel"), option_list(without(given, "channel"))
        )

    def verify(self) -> dict[str, Any]:
        """Reads the live values. "passed" in the report is False if another program has changed them.

        The weights then count as modified, and the next `pull` replaces them whole.
        """
        self._leases.refuse_if_held()
        report: dict[str, Any] = json.loads(core.verify(self._model.capsule))
        return report

    def release_staging(self) -> None:
        """Frees the memory that is kept for the next delta."""
        core.release_staging(self._model.capsule)


def load(
    archive: Source,
    weights: Sources = (),
    device: object = None,
    *,
    place: Pairs = (),
    shard: str | None = None,
    shard_tables: Texts = (),
    zeros: Texts = (),
    new_version: Version = None,
    allow: Texts = (),
    allow_nan: bool = False,
    strict: bool = False,
    saturate: bool = False,
    recipe: str | None = None,
    rename: Pairs = (),
    rename_regex: Pairs = (),
    map: StrPath | None = None,
    only: Texts = (),
    exclude: Texts = (),
    key: str | None = None,
    tie: Pairs = (),
    model: str | None = None,
    no_verify: bool = False,
    threads: int | None = None,
) -> Weights:
    """Loads an archive, a checkpoint or a channel, as `pt2 materialize` does."""
    options = without(locals(), "archive")
    loans = Loans()
    flags = option_list(options | {"weights": loans.paths(weights)})
    handle = Handle(core.load(c_text(loans.path(archive), "the archive"), with_current_gpu(flags)))
    pass_on_warnings()
    return Weights(handle, archive)
