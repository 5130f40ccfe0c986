"""Which of the shards that several ranks hold each rank publishes."""

import math
import zlib
from collections.abc import Mapping
from typing import Any

from ._native import Error
from ._shards import Shard
from ._votes import Votes

# A smaller tensor comes from the first rank that holds it. So the statistics of a batch norm, which differ between
# replicas, all come from one.
_SMALLEST_SHARED_BYTES = 1 << 16
_SAMPLED_VALUES = 32
# Replicas that have drifted apart differ by far less than their size, and unrelated values differ by more.
_LARGEST_DRIFT = 0.5


def _samples_of(shards: list[Shard]) -> list[list[float]]:
    """A few values from all over each shard. A GPU is waited for once."""
    import torch

    samples = []
    for shard in shards:
        steps = torch.arange(1, _SAMPLED_VALUES + 1, device=shard.local.device)
        index = tuple(
            steps * (size * 1009 // 1031 // _SAMPLED_VALUES + axis + 1) % size
            for axis, size in enumerate(shard.local.shape)
        )
        values = shard.local[index] if index else shard.local.expand(_SAMPLED_VALUES)
        samples.append((values.real if values.is_complex() else values).float().to(shards[0].local.device))
    rows: list[list[float]] = torch.stack(samples).nan_to_num().tolist() if samples else []
    return rows


class Division:
    """Gives each shard that several ranks hold to one of them. A tensor that is no DTensor counts as replicated."""

    def __init__(self) -> None:
        self._layout: object = None
        self._keys: dict[str, str] = {}  # Shards with one key go to one rank, and replicas have the same key.
        self._holdings: list[dict[str, int]] = []  # The bytes that each rank holds, by key.
        self._holders: dict[str, tuple[int, ...]] = {}
        self._own: set[str] = set()
        self._have_replicas_drifted = False

    def own_slices(self, values: Mapping[str, Any], votes: Votes) -> dict[str, Any]:
        """The state dict that this rank lends. The ranks tell each other what they hold only when that has changed."""
        shards = {name: value for name, value in values.items() if isinstance(value, Shard) and value.local.numel()}
        first_names: dict[object, str] = {}
        layout = {
            name: (first_names.setdefault((shard.local.device, shard.local.data_ptr()), name), shard.runs)
            for name, shard in shards.items()
        }
        if any(votes.gather(layout != self._layout)):
            self._layout = None
            self._exchange_holdings(shards, {name: first for name, (first, _) in layout.items()}, votes)
            self._divide(votes.rank)
            self._layout = layout
        if not self._have_replicas_drifted and self._do_replicas_differ(shards, votes):
            self._have_replicas_drifted = True
            self._divide(votes.rank)
        return {
            name: value.lent(name in shards and self._keys[name] in self._own) if isinstance(value, Shard) else value
            for name, value in values.items()
        }

    def _exchange_holdings(self, shards: dict[str, Shard], first_names: dict[str, str], votes: Votes) -> None:
        """The names of a tie get one key. So do copies, which a tie becomes when a state dict is cast or moved."""
        by_values: dict[str, str] = {}
        held: dict[str, int] = {}
        self._keys = {}
        for (name, shard), sample in zip(shards.items(), _samples_of(list(shards.values())), strict=True):
            first = first_names[name]
            if len(set(sample)) > _SAMPLED_VALUES // 2:
                first = by_values.setdefault(f"{shard.runs} {sample}", first)
            self._keys[name] = f"{first} {shard.runs}"
            held[self._keys[name]] = shard.local.numel() * shard.local.element_size()
        self._holdings = votes.gather(held)
        holders: dict[str, list[int]] = {}
        for rank, keys in enumerate(self._holdings):
            for key in keys:
                holders.setdefault(key, []).append(rank)
        self._holders = {key: tuple(ranks) for key, ranks in holders.items()}

    def _size_of(self, key: str) -> int:
        return self._holdings[self._holders[key][0]][key]

    def _is_shared_out(self, key: str) -> bool:
        return len(self._holders[key]) > 1 and self._size_of(key) >= _SMALLEST_SHARED_BYTES

    def _divide(self, own_rank: int) -> None:
        """Shards with few holders go first, and then the largest, each to the holder that has the least so far."""
        loads = [0] * len(self._holdings)
        self._own = set()
        for key in sorted(self._holders, key=lambda key: (len(self._holders[key]), -self._size_of(key))):
            is_shared_out = self._is_shared_out(key) and not self._have_replicas_drifted
            rank = min(self._holders[key], key=loads.__getitem__) if is_shared_out else self._holders[key][0]
            loads[rank] += self._size_of(key)
            if rank == own_rank:
                self._own.add(key)

    def _do_replicas_differ(self, shards: dict[str, Shard], votes: Votes) -> bool:
        """Compares samples of the replicas. Raises if some are unrelated, as slices that pass for whole tensors are."""
        if not any(map(self._is_shared_out, self._holders)):
            return False
        shared = {self._keys[name]: shard for name, shard in shards.items() if self._is_shared_out(self._keys[name])}
        samples = dict(sorted(zip(shared, _samples_of(list(shared.values())), strict=True)))
        digests: dict[str, int] = {}
        for key, sample in samples.items():
            group = str(zlib.crc32(str(self._holders[key]).encode()))
            digests[group] = zlib.crc32(str(sample).encode(), digests.get(group, 0))
        found = {item for theirs in votes.gather(digests) for item in theirs.items()}
        if len(found) == len(dict(found)):
            return False
        all_samples = votes.gather(samples)
        for key in filter(self._is_shared_out, self._holders):
            first, *others = self._holders[key]
            for rank in others:
                ours, theirs = all_samples[first][key], all_samples[rank][key]
                if math.dist(ours, theirs) > _LARGEST_DRIFT * max(math.hypot(*ours), math.hypot(*theirs)):
                    raise Error(
                        f"{key.partition(' [')[0]}: ranks {first} and {rank} hold unrelated values as the same part of it; "
                        "lend a slice as a DTensor, and give each stage of a pipeline names of its own",
                        kind="refused",
                    )
        return True
