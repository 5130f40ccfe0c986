"""Lets the ranks of a process group tell each other how an update went."""

import datetime
import json
import zlib
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

from ._native import Error

T = TypeVar("T")
Failure = Sequence[str]


def failure_of(error: BaseException) -> Failure:
    """The kind and the text of an error, for the other ranks."""
    return ["out_of_memory" if isinstance(error, MemoryError) else getattr(error, "kind", "usage"), str(error)]


def raise_failures(action: str, failures: Sequence[Failure | None]) -> None:
    """Raises if any rank has failed. Ranks that failed alike share a line."""
    ranks: dict[str, list[str]] = {}
    for rank, failure in enumerate(failures):
        if failure:
            ranks.setdefault(failure[1], []).append(str(rank))
    if first := next(filter(None, failures), None):
        lines = [f"rank{'s' * (len(some) > 1)} {', '.join(some)}: {text}" for text, some in list(ranks.items())[:8]]
        heading = f"not every rank could {action}, so nothing changed:"
        raise Error("\n".join([heading, *lines]) if len(failures) > 1 else first[1], kind=first[0])


class Votes:
    """Uses a gloo group beside the caller's. Over NCCL, a dead rank makes the others hang, and is no exception.

    With no `group` there is one rank, and PyTorch is not needed. `consequence` is what a dead rank means to the caller.
    """

    def __init__(self, group: Any, timeout: float, consequence: str) -> None:
        self.rank: int = 0 if group is None else group.rank()
        self.size: int = 1 if group is None else group.size()
        self._consequence = consequence
        self._gloo: Any = None
        if self.size == 1:
            return
        import torch.distributed as dist

        store = group.get_group_store()
        try:
            # `new_group` would not do: it counts groups, and the processes outside this group would keep another count.
            own_store = dist.PrefixStore(f"pt2kit/votes/{store.add(f'pt2kit/loads/{self.rank}', 1)}", store)
            self._gloo = dist.ProcessGroupGloo(own_store, self.rank, self.size, datetime.timedelta(seconds=timeout))
        except RuntimeError as error:
            raise self._silence(str(error)) from error

    def gather(self, value: object) -> list[Any]:
        """Each rank's value, as it comes back from JSON."""
        return self._exchange(value, lambda own, parts: self._gloo.allgather([parts], [own]))

    def on_all_ranks(self, action: str, work: Callable[[], T]) -> T:
        """Runs `work`, and raises on every rank if it fails on any."""
        if self.size == 1:
            return work()
        results, failure = [], None
        try:
            results.append(work())
        except Exception as error:  # The other ranks must hear of any error rather than wait.
            failure = failure_of(error)
        raise_failures(action, self.gather(failure))
        return results[0]

    def on_first_rank(self, value: object, work: Callable[[list[Any]], T]) -> T:
        """Gives every rank's value to `work` on the first rank. All ranks get its result, or its error."""
        if self.size == 1:
            return work([value])
        values = self._exchange(value, lambda own, parts: self._gloo.gather(parts * (self.rank == 0), own, 0))
        outcome: Any = None
        if self.rank == 0:
            try:
                outcome = {"result": work(values)}
            except Exception as error:
                outcome = {"failure": failure_of(error)}
        outcome = self._exchange(outcome, lambda own, parts: self._gloo.broadcast(parts[0].copy_(own), 0))[0]
        if "failure" in outcome:
            raise Error(outcome["failure"][1], kind=outcome["failure"][0])
        result: T = outcome["result"]
        return result

    def _exchange(self, value: object, send: Callable[[Any, list[Any]], Any]) -> list[Any]:
        """`send` fills a tensor for each rank, from this rank's. The value of a tensor that it leaves as it is is None."""
        text = json.dumps(value).encode()
        if self.size == 1:
            return [json.loads(text)]
        import torch

        packed = zlib.compress(text, 1)
        longest = torch.tensor([len(packed)], device="cpu")
        self._wait(lambda: self._gloo.allreduce(longest, torch.distributed.ReduceOp.MAX))
        buffers = [bytearray(int(longest)) for _ in range(self.size)]
        own = torch.frombuffer(bytearray(packed.ljust(int(longest), b"\0")), dtype=torch.uint8)
        self._wait(lambda: send(own, [torch.frombuffer(buffer, dtype=torch.uint8) for buffer in buffers]))
        return [json.loads(zlib.decompress(buffer)) if buffer[0] else None for buffer in buffers]

    def _wait(self, start: Callable[[], Any]) -> None:
        if self._gloo is None:
            raise self._silence("that was in an earlier call")
        try:
            start().wait()
        except RuntimeError as error:
            self._gloo = None  # Closing the connections tells the ranks that wait for this one.
            raise self._silence(str(error)) from None

    def _silence(self, cause: str) -> Error:
        return Error(f"a rank died or did not answer, so {self._consequence}: {cause}", kind="io")
