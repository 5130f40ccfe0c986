"""Decides from a trace which names are updated as slices, and which need the engine's own reload."""

import gc
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass

import torch

from .._native import Error
from .._slices import Slice
from ._geometry import MOST_PIECES, Irregular, boxes_of
from ._ledger import UNSET, Held, has_memory, key_of
from ._sources import Stored
from ._trace import Trace

# A tensor up to this size that becomes Python's numbers is taken for a setting, such as the scale of a KV cache.
_MOST_SETTING_ELEMENTS = 4096


@dataclass(eq=False)
class Memory:
    """A live storage whose values come from the channel."""

    storage: torch.UntypedStorage
    held: list[Held]
    owner: str = "a tensor outside the model's modules"
    is_unexplained: bool = False  # Whether something other than an operator may have put the channel's values there.

    @property
    def key(self) -> int:
        return int(self.storage._cdata)

    @property
    def names(self) -> set[str]:
        return {name for held in self.held for name in held.label.names}

    def view(self, dtype: torch.dtype, offset: int, shape: Sequence[int], strides: Sequence[int]) -> torch.Tensor:
        return torch.empty(0, dtype=dtype, device=self.storage.device).set_(self.storage, offset, shape, strides)


@dataclass
class Placement:
    memories: list[Memory]
    slices: dict[str, list[Slice]]
    reloaded: dict[str, str]  # The reason for each name.
    reloaded_layers: set[torch.nn.Module]
    frozen: dict[str, str]  # The reason for each name that no update may change.


def _tensors_of(module: torch.nn.Module) -> Iterator[tuple[str, torch.Tensor]]:
    members = {**vars(module), **module._buffers, **module._parameters}
    for name, value in members.items():
        if isinstance(value, torch.Tensor):
            inner = value.__tensor_flatten__()[0] if hasattr(value, "__tensor_flatten__") else []
            yield from ((name, part) for part in (value, *(getattr(value, key) for key in inner)) if has_memory(part))


def _find_memories(
    trace: Trace, models: Sequence[torch.nn.Module]
) -> tuple[list[Memory], dict[torch.nn.Module, list[Memory]]]:
    """All live memory that owes something to the channel, and the part of it that each module holds."""
    gc.collect()
    trace.ledger.forget_dead()
    live = {
        key: Memory(storage, record.held)
        for key, record in trace.ledger.records.items()
        if (storage := record.storage()) is not None
    }
    # A buffer that other code has written may be a mere workspace, unless some values have gone missing.
    has_lost_values = not trace.used.keys() <= trace.kept | trace.numbers
    layers = defaultdict(list)
    for path, module in (named for model in models for named in model.named_modules()):
        for name, tensor in _tensors_of(module):
            if memory := live.get(key_of(tensor)):
                memory.owner = f"{path}.{name}".lstrip(".")
                if has_lost_values or name in module._parameters:
                    memory.is_unexplained |= any(not held.label.names and held.label != UNSET for held in memory.held)
                layers[module].append(memory)
    return [memory for memory in live.values() if memory.names or memory.is_unexplained], layers


def _find_slices(
    memories: list[Memory], stored: Mapping[str, Stored], reasons: dict[str, str]
) -> dict[str, list[Slice]]:
    """The exact copies of each name. A name that has any other kind of copy gets a reason."""
    slices = defaultdict(list)
    for memory in memories:
        for label, piece, _ in memory.held:
            for name in label.names - reasons.keys():
                if label.reason:
                    reasons[name] = label.reason
                    continue
                dtype = stored[name].dtype
                try:
                    for box in boxes_of(piece, stored[name].shape, dtype.itemsize):
                        slices[name].append(Slice(memory.view(dtype, box.offset, box.shape, box.strides), box.origin))
                    if len(slices[name]) > MOST_PIECES:
                        raise Irregular
                except Irregular:
                    reasons[name] = "shuffled into too many pieces"
    return slices


def _spread(reasons: dict[str, str], groups: Iterable[set[str]]) -> None:
    """Gives a reason to every name that a group links to a name with a reason, since engines reload whole layers."""
    groups_of = defaultdict(list)
    for group in groups:
        for name in group:
            groups_of[name].append(group)
    todo = [(name, name) for name in sorted(reasons)]
    while todo:
        name, cause = todo.pop()
        for group in groups_of[name]:
            for other in sorted(group - reasons.keys()):
                reasons[other] = f"in one layer with {cause}"
                todo.append((other, cause))
            group.clear()


def place(
    trace: Trace, stored: Mapping[str, Stored], models: Sequence[torch.nn.Module], doubts: Mapping[str, str]
) -> Placement:
    """`doubts` has the reason for each name whose slices were tried and proved wrong."""
    memories, layers = _find_memories(trace, models)
    live_names = {name for memory in memories for name in memory.names}
    if moved := trace.kept - live_names:
        raise Error(f"the engine has moved {min(moved)} since it loaded, and pt2kit cannot find it", kind="refused")
    has_unexplained = any(memory.is_unexplained for memory in memories)
    lost = set() if has_unexplained else trace.escapes.keys() - live_names
    small = {name for name in trace.escapes if stored[name].elements <= _MOST_SETTING_ELEMENTS}
    if lost - small:
        name = min(lost - small)
        raise Error(f"{name} was {trace.escapes[name]}, and pt2kit cannot find where its values went", kind="refused")
    frozen = {name: trace.escapes[name] for name in sorted(small & (lost | trace.numbers))}

    reasons = {name: reason for name, reason in trace.escapes.items() if name not in lost} | dict(doubts)
    # Native code can read a tensor with no trace, so a name that was read and is nowhere may still matter.
    reasons |= dict.fromkeys(
        sorted(trace.used.keys() - live_names - trace.escapes.keys()), "read, and then lost from sight"
    )
    slices = _find_slices(memories, stored, reasons)
    groups = [memory.names for memory in memories]
    for layer in layers.values():
        groups.append({name for memory in layer for name in memory.names})
        for memory in layer:
            if memory.is_unexplained:
                reasons = dict.fromkeys(groups[-1], f"{memory.owner} was written by no operator") | reasons
    by_prefix = defaultdict(set)
    for name in stored:
        by_prefix[name.rpartition(".")[0]].add(name)
    _spread(reasons, [*groups, *by_prefix.values()])
    return Placement(
        memories,
        slices={name: parts for name, parts in slices.items() if name not in reasons},
        reloaded={name: reasons[name] for name in stored if name in reasons},
        reloaded_layers={
            module for module, own in layers.items() if any(memory.names & reasons.keys() for memory in own)
        },
        frozen=frozen,
    )
