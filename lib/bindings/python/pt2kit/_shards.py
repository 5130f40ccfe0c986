"""Which slices of a state dict a rank holds."""

import itertools
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from ._loans import LentSlices, is_laid_out_over_ranks, shareable
from ._native import Error


def address_of(tensor: Any) -> int:
    """Where a tensor or a DTensor's local tensor begins, or 0 if that is empty."""
    address: int = (tensor.to_local() if hasattr(tensor, "placements") else tensor).data_ptr()
    return address


def is_sharded(tensors: Mapping[str, Any]) -> bool:
    return any(map(is_laid_out_over_ranks, tensors.values()))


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
