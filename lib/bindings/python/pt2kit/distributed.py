"""Tables sharded by rows over a `torch.distributed` process group."""

import contextlib
from collections.abc import Iterable, Mapping
from typing import Any

import torch
import torch.distributed as dist
from torch.distributed.tensor import DeviceMesh, DTensor, Shard

from ._loans import Source
from ._native import Error, StrPath
from ._options import Version
from ._votes import Votes
from ._weights import load

__all__ = ["ShardedWeights"]


class ShardedWeights:
    """Each rank holds its rows of the tables and all other weights. Every method is collective.

    `tables` maps names to DTensors over the live memory, and `local` is this rank's `pt2kit.Weights`. A rank that
    keeps the others waiting for `timeout` seconds counts as dead.
    """

    def __init__(
        self,
        archive: StrPath,
        tables: Iterable[str] = (),
        group: Any = None,
        device: str = "cpu",
        *,
        timeout: float = 1800,
        **options: Any,
    ) -> None:
        self._group = group or dist.group.WORLD
        self._votes = Votes(self._group, timeout, "this rank keeps its weights as they were")
        self._commits = 0
        shard = f"{dist.get_rank(self._group)}/{dist.get_world_size(self._group)}"
        self.local = self._votes.on_all_ranks(
            "load", lambda: load(archive, device=device, shard=shard, shard_tables=tables, **options)
        )
        if any(version != self.local.version for version in self._votes.gather(self.local.version)):
            # A channel may have moved on while the ranks loaded it. For anything else, `check_versions` tells.
            with contextlib.suppress(Error):
                self._pull(archive, None, {})
        self.tables: dict[str, DTensor] = {}
        for name, tensor in self.local.items():
            if tensor.shard is not None:
                rows = torch.from_dlpack(tensor)
                shape = torch.Size([tensor.shard[1], *rows.shape[1:]])
                mesh = DeviceMesh.from_group(self._group, rows.device.type)
                self.tables[name] = DTensor.from_local(rows, mesh, [Shard(0)], shape=shape, stride=rows.stride())

    def apply_delta(self, *deltas: Source, **options: Any) -> None:
        """Every rank prepares its part, and none commits unless all could."""
        self.check_versions()
        prepared = self._votes.on_all_ranks("prepare the delta", lambda: self.local.prepare(*deltas, **options))
        self.local.commit(prepared)
        self._commits += 1

    def pull(self, channel: StrPath, at: Version = None, **options: Any) -> bool:
        """Every rank reaches the version that rank 0 finds, or none does. False if they were at it already."""
        self.check_versions()
        return self._pull(channel, at, options)

    def _pull(self, channel: StrPath, at: Version, options: Mapping[str, Any]) -> bool:
        prepared = self._votes.on_all_ranks("prepare the pull", lambda: self.local.prepare_pull(channel, at, **options))
        entries = self._votes.gather(prepared.entry)
        if any(entry != entries[0] for entry in entries):
            del prepared  # Its staging may be as large as the weights.
            prepared = self._votes.on_all_ranks(
                "prepare the pull", lambda: self.local.prepare_pull(channel, f"#{entries[0]}", **options)
            )
        self.local.commit(prepared)
        self._commits += 1
        return prepared._changes_weights

    def check_versions(self) -> str | None:
        """Returns the version that all ranks hold, or raises if they differ in it or in their number of commits."""
        states = self._votes.gather([self.local.version, self._commits])
        if any(state != states[0] for state in states):
            found = ", ".join(
                f"rank {rank} has version {version} after {commits} commits"
                for rank, (version, commits) in enumerate(states)
            )
            raise Error(f"the ranks hold different weights: {found}; load them again", kind="conflict")
        return self.local.version
