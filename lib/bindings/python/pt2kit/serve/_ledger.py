"""The record of which bytes of which storages hold values from the channel."""

import contextlib
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import NamedTuple

import torch
from torch.multiprocessing.reductions import StorageWeakRef

from ._geometry import Axis, Irregular, Piece, copied, overlaps, without
from ._sources import LazyTensor


class Label(NamedTuple):
    """What some bytes hold: an exact copy of one name's bytes, or what `reason` made of these names."""

    names: frozenset[str]
    reason: str | None = None


UNSET = Label(frozenset(), "never written")
UNEXPLAINED = Label(frozenset(), "written by no operator")
# New memory is filled with this byte during a load, so that a write which no operator made can be found afterwards.
UNSET_BYTE = 1


class Held(NamedTuple):
    label: Label
    piece: Piece
    last_byte: int


@dataclass(eq=False)
class Record:
    """What one storage holds. The weak reference also keeps the storage's key from being used again."""

    reference: StorageWeakRef
    held: list[Held] = field(default_factory=list)
    lazy: LazyTensor | None = None

    def storage(self) -> torch.UntypedStorage | None:
        storage: torch.UntypedStorage | None = torch.UntypedStorage._new_with_weak_ptr(self.reference.cdata)
        return storage if storage is not None and storage.nbytes() else None

    def near(self, region: Piece) -> list[Held]:
        first, last = region.start[0], region.last()
        return [held for held in self.held if held.piece.start[0] <= last and first <= held.last_byte]

    def find_unseen_writes(self, storage: torch.UntypedStorage) -> None:
        for index, held in enumerate(self.held):
            if held.label == UNSET and bool((bytes_at(storage, held.piece) != UNSET_BYTE).any()):
                self.held[index] = held._replace(label=UNEXPLAINED)

    def add(self, label: Label, piece: Piece) -> None:
        self.held.append(Held(label, piece, piece.last()))


def key_of(tensor: torch.Tensor) -> int:
    return int(tensor.untyped_storage()._cdata)


def has_memory(tensor: object) -> bool:
    """Whether a value is a tensor whose elements lie in a storage of its own."""
    if not isinstance(tensor, torch.Tensor) or type(tensor).__torch_dispatch__ is not torch.Tensor.__torch_dispatch__:
        return False
    return tensor.layout == torch.strided and not tensor.is_meta and not tensor.is_nested and tensor.numel() > 0


def bytes_at(storage: torch.UntypedStorage, piece: Piece) -> torch.Tensor:
    sizes, strides = [axis.size for axis in piece.axes], [axis.steps[0] for axis in piece.axes]
    return torch.empty(0, dtype=torch.uint8, device=storage.device).set_(storage, piece.start[0], sizes, strides)


def region_of(*tensors: torch.Tensor) -> Piece:
    """The bytes of some tensors of one shape and dtype, with an address in each tensor's storage."""
    item_bytes = tensors[0].element_size()
    strides = zip(*(tensor.stride() for tensor in tensors), strict=True)
    axes = [
        Axis(size, tuple(n * item_bytes for n in steps)) for size, steps in zip(tensors[0].shape, strides, strict=True)
    ]
    start = tuple(int(tensor.storage_offset()) * item_bytes for tensor in tensors)
    return Piece(start, (*axes, Axis(item_bytes, (1,) * len(tensors)))).simplified()


def derived(labels: Iterable[Label], reason: str) -> Label | None:
    """The label for a result of these values. The first reason stays, since it names the step that lost the map."""
    known = [label for label in labels if label != UNSET]
    if not known:
        return None
    names = frozenset[str]().union(*(label.names for label in known))
    return Label(names, next((label.reason for label in known if label.reason), reason))


class Ledger:
    """Follows values through copies and writes. Where the geometry is too irregular, it errs towards `derived`."""

    def __init__(self) -> None:
        self.records: dict[int, Record] = {}

    def record_of(self, tensor: torch.Tensor) -> Record:
        key = key_of(tensor)
        if key not in self.records:
            self.records[key] = Record(StorageWeakRef(tensor.untyped_storage()))
        return self.records[key]

    def forget_dead(self) -> None:
        self.records = {key: record for key, record in self.records.items() if record.storage() is not None}

    def labels_in(self, tensor: torch.Tensor) -> list[Label]:
        record = self.records.get(key_of(tensor))
        if record is None:
            return []
        region, labels = _without_repeats(region_of(tensor)), []
        for held in record.near(region):
            with contextlib.suppress(Irregular):
                if held.label in labels or not overlaps(held.piece, region):
                    continue
            labels.append(held.label)
        return labels

    def write(self, tensor: torch.Tensor, label: Label | None) -> None:
        """Notes that a tensor was overwritten. With no label its values owe nothing to the channel."""
        if label is None and key_of(tensor) not in self.records:
            return
        record, region = self.record_of(tensor), _without_repeats(region_of(tensor))
        near = record.near(region)
        if near:
            changed = {id(held) for held in near}
            record.held = [held for held in record.held if id(held) not in changed]
        for held in near:
            try:
                for part in without(held.piece, region):
                    record.add(held.label, part)
            except Irregular:
                record.add(derived([held.label], "partly overwritten") or UNSET, held.piece)
        if label is not None:
            record.add(label, region)

    def copy(self, source: torch.Tensor, target: torch.Tensor) -> None:
        if source.dtype != target.dtype:
            cast = f"cast from {source.dtype} to {target.dtype}".replace("torch.", "")
            return self.write(target, derived(self.labels_in(source), cast))
        if source.is_conj() != target.is_conj() or source.is_neg() != target.is_neg():
            return self.write(target, derived(self.labels_in(source), "negated"))
        record = self.records.get(key_of(source))
        if record is None:
            return self.write(target, None)
        try:
            copy = region_of(source.expand(target.shape), target)
            parts = [(held.label, part) for held in record.near(copy) for part in copied(held.piece, copy)]
        except Irregular:
            return self.write(target, derived(self.labels_in(source), "repeated or shuffled by a copy"))
        self.write(target, None)
        for label, part in parts:
            self.record_of(target).add(label, part)


def _without_repeats(region: Piece) -> Piece:
    return Piece(region.start, tuple(axis for axis in region.axes if axis.steps[0]))
