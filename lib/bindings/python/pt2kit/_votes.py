"""Lets the ranks of a process group tell each other how an update went."""

import datetime
import json
from typing import Any

import torch
import torch.distributed as dist

from ._native import Error


class Votes:
    """Uses a gloo group beside the caller's. Over NCCL, a dead rank makes the others hang, and is no exception."""

    def __init__(self, group: Any, timeout: float) -> None:
        rank, store = group.rank(), group.get_group_store()
        try:
            # `new_group` would not do: it counts groups, and the processes outside this group would keep another count.
            own_store = dist.PrefixStore(f"pt2kit/votes/{store.add(f'pt2kit/loads/{rank}', 1)}", store)
            self._gloo = dist.ProcessGroupGloo(own_store, rank, group.size(), datetime.timedelta(seconds=timeout))
        except RuntimeError as error:
            raise Error(f"a rank died or did not answer, so nothing was loaded: {error}", kind="io") from error

    def gather(self, value: object) -> list[Any]:
        """Each rank's value, as it comes back from JSON."""
        text = json.dumps(value).encode()
        longest = max(size for (size,) in self._gather([len(text)], torch.int64))
        return [json.loads(bytes(codes)) for codes in self._gather(list(text.ljust(longest)), torch.uint8)]

    def _gather(self, numbers: list[int], dtype: torch.dtype) -> list[list[int]]:
        own = torch.tensor(numbers, dtype=dtype, device="cpu")
        parts = [torch.empty_like(own) for _ in range(self._gloo.size())]
        try:
            self._gloo.allgather([parts], [own]).wait()
        except RuntimeError as error:
            raise Error(
                f"a rank died or did not answer, so this rank keeps its weights as they were: {error}", kind="io"
            ) from error
        return [part.tolist() for part in parts]
