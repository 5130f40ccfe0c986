"""Which slices of a state dict a rank holds, and which of those it publishes."""

import itertools
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from ._loans import LentSlices, shareable
from ._native import Error
from ._votes import Votes

# A smaller tensor comes from the first rank that holds it. So the statistics of a batch norm, which differ between
# replicas, all come from one.
_SMALLEST_SHARED_BYTES = 1 << 16


def is_sharded(tensors: Mapping[str, Any]) -> bool:
    """Whether some tensor is a DTensor that no rank holds whole."""
    return any(
        not placement.is_replicate() and tensor.device_mesh.size(axis) > 1
        for tensor in tensors.values()
        for axis, placement in enumerate(getattr(tensor, "placements", ()))
    )


def _chunk(runs: list[range], count: int, index: int) -> list[range]:
    """The indices that `torch.chunk` puts in one of `count` chunks, of the indices that some runs list."""
    size = -(-sum(map(len, runs)) // count)
    starts = itertools.accumulate(map(len, runs), initial=0)
    cuts = (
        run[max(size * index - at, 0) : max(size * (index + 1) - at, 0)] for run, at in zip(runs, starts, strict=False)
    )
    return [cut for cut in cuts if cut]


def _joined(runs: list[range]) -> list[range]:
    joined: list[range] = []
    for run in runs:
        joined.append(range(joined.pop().start, run.stop) if joined and joined[-1].stop == run.start else run)
    return joined


def _is_in_unknown_order(tensor: Any) -> bool:
    """A DTensor may record that one dimension was split over the mesh in another order than its placements show."""
    order = getattr(tensor._spec, "shard_order", None) or ()
    is_strided = any(hasattr(placement, "split_factor") for placement in tensor.placements)
    return not is_strided and any(list(entry.mesh_dims) != sorted(entry.mesh_dims) for entry in order)


def held_runs(name: str, tensor: Any) -> list[list[range]]:
    """For each dimension of a DTensor, the indices that this rank holds, in the order of its local tensor."""
    mesh = tensor.device_mesh
    runs = [[range(size)] for size in tensor.shape]
    for axis, placement in enumerate(tensor.placements):
        if placement.is_replicate() or mesh.size(axis) == 1:
            continue
        if type(placement).__name__ not in ("Shard", "_StridedShard") or _is_in_unknown_order(tensor):
            raise Error(
                f"{name}: its placement {placement!r} does not say which of its values a rank holds; "
                "redistribute it to Shard or Replicate",
                kind="refused",
            )
        # FSDP2 over tensor parallelism takes its chunk of each chunk that the later placement will make.
        factor = int(getattr(placement, "split_factor", 1))
        pieces = [_chunk(runs[placement.dim], factor, index) for index in range(factor)]
        own = [_chunk(piece, mesh.size(axis), mesh.get_coordinate()[axis]) for piece in pieces]
        runs[placement.dim] = _joined(list(itertools.chain(*own)))
    if (expected := [sum(map(len, along)) for along in runs]) != (found := list(tensor.to_local().shape)):
        raise Error(f"{name}: its placements give this rank the shape {expected}, and it holds {found}", kind="refused")
    return runs


@dataclass(frozen=True)
class Shard:
    """A rank's local tensor, and the indices that it has along each dimension of the whole one."""

    local: Any
    shape: list[int]
    runs: list[list[range]]

    def lent(self, is_own: bool) -> LentSlices:
        if not is_own:
            return LentSlices(self.shape, [(self.local.new_empty(0, device="cpu"), [0])])
        along = [zip(runs, itertools.accumulate(map(len, runs), initial=0), strict=False) for runs in self.runs]
        slices = [
            (self.local[tuple(slice(at, at + len(run)) for run, at in box)], [run.start for run, _ in box])
            for box in itertools.product(*along)
        ]
        return LentSlices(self.shape, slices)


def _shard_of(name: str, tensor: Any) -> Shard:
    import torch

    if not hasattr(tensor, "placements"):
        local = shareable(name, tensor if isinstance(tensor, torch.Tensor) else torch.from_dlpack(tensor))
        return Shard(local, list(local.shape), [[range(size)] for size in local.shape])
    tensor = tensor.detach()
    if tensor.device_mesh.get_coordinate() is None:
        return Shard(torch.empty(0, dtype=tensor.dtype, device="cpu"), list(tensor.shape), [])
    runs = held_runs(name, tensor)
    return Shard(shareable(name, tensor.to_local()), list(tensor.shape), runs)


def local_shards(tensors: Mapping[str, Any]) -> dict[str, Any]:
    """Turns each tensor into a `Shard`, and keeps any other value."""
    return {name: _shard_of(name, value) if hasattr(value, "__dlpack__") else value for name, value in tensors.items()}


class Division:
    """Gives each shard that several ranks hold to one of them. A tensor that is no DTensor counts as replicated."""

    def __init__(self) -> None:
        self._holdings: dict[str, int] | None = None
        self._own: set[str] = set()

    def own_slices(self, shards: Mapping[str, Any], votes: Votes) -> dict[str, Any]:
        """The state dict that this rank lends. The ranks tell each other what they hold only when that has changed."""
        keys, holdings = {}, {}
        first_names: dict[tuple[object, ...], str] = {}
        for name, shard in shards.items():
            if isinstance(shard, Shard) and shard.local.numel() > 0:
                # The names of a tie go to one rank.
                memory = (shard.local.device, shard.local.data_ptr(), shard.local.stride(), str(shard.runs))
                keys[name] = f"{first_names.setdefault(memory, name)} {shard.runs}"
                holdings[keys[name]] = shard.local.numel() * shard.local.element_size()
        if any(votes.gather(holdings != self._holdings)):
            self._holdings, self._own = holdings, self._divide(votes.gather(holdings))[votes.rank]
        return {
            name: shard.lent(keys.get(name) in self._own) if isinstance(shard, Shard) else shard
            for name, shard in shards.items()
        }

    @staticmethod
    def _divide(holdings: list[dict[str, int]]) -> list[set[str]]:
        """Shards with few holders go first, and then the largest, each to the holder that has the least so far."""
        holders: dict[str, list[int]] = {}
        for rank, held in enumerate(holdings):
            for key in held:
                holders.setdefault(key, []).append(rank)
        own: list[set[str]] = [set() for _ in holdings]
        loads = [0] * len(holdings)
        for key, ranks in sorted(holders.items(), key=lambda item: (len(item[1]), -holdings[item[1][0]][item[0]])):
            size = holdings[ranks[0]][key]
            rank = ranks[0] if size < _SMALLEST_SHARED_BYTES else min(ranks, key=loads.__getitem__)
            own[rank].add(key)
            loads[rank] += size
        return own
