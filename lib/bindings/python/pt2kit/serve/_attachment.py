"""An attachment ties a rank's weights to a channel where the engine keeps them, and proves that updates are right."""

import math
from collections.abc import Callable, Container, Iterable, Iterator, Mapping, Sequence
from typing import Any, Protocol

import torch

from .._native import Error
from .._slices import Slice, attach
from .._weights import PreparedDelta
from ._digests import digest
from ._ledger import UNSET_BYTE, bytes_at, has_memory
from ._placement import Memory, Placement, place
from ._saved_names import Tensors
from ._settings import Version
from ._sources import Stored
from ._trace import Trace


class Engine(Protocol):
    """What one worker of an engine does for pt2kit."""

    def models(self) -> Sequence[torch.nn.Module]: ...

    def run_forward(self) -> None: ...

    def reload(self, weights: Iterable[tuple[str, torch.Tensor]], layers: Container[torch.nn.Module]) -> None:
        """Loads all the weights of some layers again, into the memory that they have."""

    def wait_for_device(self) -> None: ...


def _rows_of(stored: Stored, elements: range) -> Any:
    """The index of the rows that hold some elements."""
    row = math.prod(stored.shape[1:]) or 1
    return slice(elements.start // row, -(-elements.stop // row)) if stored.shape else ...


class Attachment:
    def __init__(
        self,
        trace: Trace,
        tensors: Sequence[Stored],
        version: Version,
        rules: Mapping[str, Any],
        engine: Engine,
        as_saved: Callable[[Tensors], Tensors],
    ) -> None:
        self._as_saved = as_saved
        self._engine, self._location, self._rules = engine, version.location, dict[str, Any](rules)
        self._stored = {stored.name: stored for stored in tensors}
        self._rows = {
            stored.name: _rows_of(stored, trace.used.get(stored.name, range(stored.elements))) for stored in tensors
        }
        engine.wait_for_device()
        placement = place(trace, self._stored, engine.models(), {})
        if not placement.memories:
            raise Error(f"the engine has kept none of the values of {version.name}", kind="refused")
        loaded = {memory.key: digest(memory.storage) for memory in placement.memories}
        self._parameters = [
            (module._parameters, name, value.data_ptr())
            for model in engine.models()
            for module in model.modules()
            for name, value in module._parameters.items()
            if has_memory(value)
        ]

        # Attaching writes the channel's bits through the map. That changes nothing if the map is right.
        self._attach(version, placement)
        if wrong := _changed(placement, loaded):
            reason = "the engine's bits differ from the channel's"
            doubts = {name: reason for memory in wrong for name in memory.names}
            placement = place(trace, self._stored, engine.models(), doubts)
            self._attach(version, placement)
        self.reloaded, self.slice_count = placement.reloaded, sum(map(len, placement.slices.values()))
        if placement.reloaded or any(memory.is_unexplained for memory in placement.memories):
            self._prove_reload(placement, loaded)

        self._frozen = placement.frozen
        self._scratch = {name: self._stored[name].blank() for name in placement.frozen}
        self._scratch_weights = attach(version.pinned, self._scratch, **self._rules) if self._scratch else None
        self._frozen_bits = {name: digest(tensor.untyped_storage()) for name, tensor in self._scratch.items()}

    @property
    def host_bytes(self) -> int:
        return sum(copy[self._rows[name]].nbytes for name, copy in self._host_copies.items())

    def prepare(self, at: str | None) -> PreparedDelta:
        self._check_addresses()
        delta = self._weights.prepare_pull(self._location, at, **self._rules)
        if self._scratch_weights is not None:
            self._scratch_weights.pull(self._location, f"#{delta.entry}", **self._rules)
        for name, tensor in self._scratch.items():
            if digest(tensor.untyped_storage()) != self._frozen_bits[name]:
                raise Error(
                    f"version {delta.version} changes {name}, which was {self._frozen[name]} as the engine loaded, so "
                    "no update can reach it; start the server again",
                    kind="refused",
                )
        return delta

    def commit(self, delta: PreparedDelta) -> None:
        self._engine.wait_for_device()
        self._weights.commit(delta)
        # A model may key a cache of its own on this counter, which only PyTorch's operators advance.
        torch.autograd.graph.increment_version([table[name] for table, name, _ in self._parameters])
        if self.reloaded and delta._changes_weights:
            self._reload()

    def release_staging(self) -> None:
        self._weights.release_staging()

    def refill(self, entry: int) -> None:
        """Writes an entry's weights again, after the engine has given up their values."""
        if not self._weights.verify()["passed"]:
            self._weights.pull(self._location, f"#{entry}", **self._rules)
            self.release_staging()
        if self.reloaded:
            self._reload()

    def _attach(self, version: Version, placement: Placement) -> None:
        self._host_copies = {name: self._stored[name].blank() for name in placement.reloaded}
        self._layers, slices = placement.reloaded_layers, dict(placement.slices)
        for name, copy in self._host_copies.items():
            rows = self._rows[name]
            slices[name] = [Slice(copy[rows], (rows.start, *[0] * (copy.dim() - 1)) if copy.dim() else ())]
        self._weights = attach(version.pinned, slices, **self._rules)

    def _reload(self) -> None:
        with torch.no_grad():
            self._engine.reload(self._as_saved(self._fresh_copies()), self._layers)
        self._engine.wait_for_device()
        self._check_addresses()

    def _fresh_copies(self) -> Iterator[tuple[str, torch.Tensor]]:
        """The engine gets copies, since a loader may change or keep what it is given."""
        for name, copy in self._host_copies.items():
            fresh = self._stored[name].blank()
            fresh[self._rows[name]] = copy[self._rows[name]]
            yield name, fresh

    def _prove_reload(self, placement: Placement, loaded: Mapping[int, list[int]]) -> None:
        """Wipes what the engine's reload must write, and checks that the reload gives the bits of the first load."""
        for memory in placement.memories:
            for label, piece, _ in memory.held:
                if not label.names and memory.is_unexplained:
                    bytes_at(memory.storage, piece).fill_(UNSET_BYTE)
                elif not label.names.isdisjoint(placement.reloaded):
                    bytes_at(memory.storage, piece).zero_()  # Zeros, because a reload need not write a layer's padding.
        try:
            self._reload()
        except Exception as error:
            name, reason = next(iter(placement.reloaded.items()), ("a parameter", "written by no operator"))
            message = f"{name} needs the engine's own reload ({reason}), and that fails: {error}"
            raise Error(message, kind="refused") from error
        if wrong := _changed(placement, loaded):
            reasons = (placement.reloaded[name] for name in sorted(wrong[0].names) if name in placement.reloaded)
            reason = "written by no operator" if wrong[0].is_unexplained else next(reasons, "not meant to change")
            others = f" and {len(wrong) - 1} more tensors" if len(wrong) > 1 else ""
            raise Error(
                f"the engine's own reload does not give the bits of its first load for {wrong[0].owner} ({reason})"
                f"{others}, so updates would be wrong; try another kernel or quantization of the engine",
                kind="refused",
            )

    def _check_addresses(self) -> None:
        if any(
            table.get(name) is None or table[name].data_ptr() != address for table, name, address in self._parameters
        ):
            raise Error("the engine has moved a parameter to other memory; start the server again", kind="refused")


def _changed(placement: Placement, loaded: Mapping[int, list[int]]) -> list[Memory]:
    return [memory for memory in placement.memories if digest(memory.storage) != loaded[memory.key]]
