"""Watches PyTorch's operators while an engine loads a model, to learn where each of the channel's bytes went."""

import contextlib
import functools
import gc
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any
from unittest import mock

import torch
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from ._ledger import UNSET, UNSET_BYTE, Label, Ledger, derived, has_memory, key_of, region_of
from ._sources import LazyTensor, Reader

_aten = torch.ops.aten
_Key = torch._C.DispatchKey


def _operators(names: str) -> set[Any]:
    return {getattr(_aten, name) for name in names.split()}


_ALLOCATIONS = _operators("empty empty_like empty_strided empty_permuted new_empty new_empty_strided")
_READ_NO_VALUES = _ALLOCATIONS | _operators(
    "zeros_like ones_like full_like rand_like randn_like new_zeros new_ones new_full"
)
_OVERWRITES = _operators("fill_ zero_ uniform_ normal_ random_")
_METADATA = _operators("_unsafe_view unsafe_split set_ is_pinned is_set_to is_same_size record_stream")
_METADATA |= _operators("_has_compatible_shallow_copy_type")
_CLONES = _operators("clone _to_copy _pin_memory lift_fresh_copy")
_ESCAPES = {
    torch.Tensor.data_ptr: "data_ptr",
    torch.Tensor.numpy: "numpy",
    torch.Tensor.__array__: "numpy",
    torch.Tensor.tolist: "tolist",
    torch.Tensor.__dlpack__: "DLPack",
    torch.Tensor.__cuda_array_interface__.__get__: "the CUDA array interface",
}


@functools.cache
def _is_composite(operator: Any) -> bool:
    """Whether an operator only calls others. Inference mode hands such operators to a dispatch mode whole."""
    has_kernel = functools.partial(torch._C._dispatch_has_kernel_for_dispatch_key, operator.name())
    is_known = torch._C._dispatch_has_kernel(operator.name())
    return bool(
        is_known and has_kernel(_Key.CompositeImplicitAutograd) and not any(map(has_kernel, (_Key.CPU, _Key.CUDA)))
    )


def _written_by(operator: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> list[torch.Tensor]:
    values = [
        args[place] if place < len(args) else kwargs.get(argument.name)
        for place, argument in enumerate(operator._schema.arguments)
        if argument.alias_info is not None and argument.alias_info.is_write
    ]
    return [tensor for tensor in tree_leaves(values) if has_memory(tensor)]


def _submit_inline(_pool: object, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Future[Any]:
    future: Future[Any] = Future()
    try:
        future.set_result(function(*args, **kwargs))
    except Exception as error:
        future.set_exception(error)
    return future


class _EscapeMode(TorchFunctionMode):
    def __init__(self, trace: "Trace") -> None:
        super().__init__()
        self._trace = trace

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func in _ESCAPES or func is torch.Tensor.untyped_storage:
            with torch._C.DisableTorchFunction():
                if has_memory(args[0]):
                    self._trace.hand_out(args[0], _ESCAPES.get(func))
        return func(*args, **(kwargs or {}))


class _OperatorMode(TorchDispatchMode):
    supports_higher_order_operators = True

    def __init__(self, trace: "Trace") -> None:
        super().__init__()
        self._trace = trace

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if not isinstance(func, torch._ops.OpOverload):
            return func(*args, **kwargs)
        if any(kind.__torch_dispatch__ is not torch.Tensor.__torch_dispatch__ for kind in types):
            return NotImplemented  # A wrapper runs first, and what it does to its inner tensors comes back here.
        with torch._C.DisableTorchFunction():
            tensors = [value for value in tree_leaves((args, kwargs)) if has_memory(value)]
            if _is_composite(func) and func.namespace == "aten":
                with self:
                    return func._op_dk(_Key.CompositeImplicitAutograd, *args, **kwargs)
            if func.is_view or func.overloadpacket in _METADATA or torch.Tag.inplace_view in func.tags:
                return func(*args, **kwargs)
            if self._trace.is_loading or func.namespace == "aten" or not tensors:
                return self._trace.run(func, args, kwargs, tensors, func)
            return self._trace.run(func, args, kwargs, tensors, functools.partial(self._look_inside, func, tensors))

    def _look_inside(self, operator: Any, tensors: list[torch.Tensor], /, *args: Any, **kwargs: Any) -> Any:
        """Runs an engine's own operator with this mode on, since whole layers hide in such operators."""
        keys = functools.reduce(lambda a, b: a | b, map(torch._C._dispatch_keys, tensors))
        with self:
            return operator.redispatch(keys & torch._C._dispatch_keyset_full_after(_Key.Python), *args, **kwargs)


class Trace:
    """One rank's ledger, and the names whose values left the sight of the operators."""

    def __init__(self) -> None:
        self.ledger = Ledger()
        self.is_loading = False
        self.escapes: dict[str, str] = {}
        self.numbers: set[str] = (
            set()
        )  # The names from which Python took numbers, which no reload can be shown to renew.
        self.used: dict[str, range] = {}  # The elements of each name that the engine has read.
        self.kept: set[str] = set()  # The names whose values were in some memory as the load ended.
        self._last_item: tuple[Label, object] | None = None

    def tensors_of(self, reader: Reader, skips_implied: bool) -> Iterator[tuple[str, torch.Tensor]]:
        """What the engine's loader iterates over. Each tensor is blank until an operator reads it."""
        for index, stored in enumerate(reader.tensors):
            if stored.is_implied and skips_implied:
                continue
            with torch._C.DisableTorchFunction():
                tensor = stored.blank()
                if stored.elements:
                    record = self.ledger.record_of(tensor)
                    record.lazy = LazyTensor(reader, index)
                    record.add(Label(frozenset([stored.name])), region_of(tensor, tensor))
            yield stored.name, tensor

    @contextlib.contextmanager
    def loading(self) -> Iterator[None]:
        """Watches the making of a model. Work for thread pools runs on this thread, since a mode sees no other."""
        self.is_loading = True
        try:
            with self.running(), mock.patch.object(ThreadPoolExecutor, "submit", _submit_inline):
                yield
            self._give_up_item()
        finally:
            self.is_loading = False
        gc.collect()
        self.ledger.forget_dead()
        self.kept = set()
        for record in self.ledger.records.values():
            if (storage := record.storage()) is not None:
                if record.lazy is not None:
                    self._fill(record.lazy, storage, 0, storage.nbytes() - 1)
                record.find_unseen_writes(storage)
                record.held = [held for held in record.held if held.label != UNSET]
                self.kept.update(*(held.label.names for held in record.held))
            record.lazy = None

    @contextlib.contextmanager
    def running(self) -> Iterator[None]:
        """Watches a forward pass, for the copies of weights that a model makes when it first needs them."""
        with torch.compiler.set_stance("force_eager"), _EscapeMode(self), _OperatorMode(self):
            yield

    def hand_out(self, tensor: torch.Tensor, way: str | None) -> None:
        """Notes that other code gets at a tensor's memory. With no `way` it has only asked for the storage."""
        self._fill_tensor(tensor)
        labels = self.ledger.labels_in(tensor) if way else []
        if self.is_loading:
            self._escape(derived(labels, ""), f"read through {way}", is_number=way in ("tolist", "numpy"))
        if labels == [UNSET]:
            self.ledger.write(tensor, Label(frozenset(), f"written through {way}") if self.is_loading else None)

    def run(
        self, operator: Any, args: Any, kwargs: dict[str, Any], tensors: list[torch.Tensor], call: Callable[..., Any]
    ) -> Any:
        """Runs an operator that reads or writes values, and notes what it did."""
        kind = operator.overloadpacket
        last_item = self._last_item
        if last_item and operator is _aten.fill_.Scalar and args[1] == last_item[1] and has_memory(args[0]):
            self._last_item = None
            self.ledger.write(args[0], last_item[0])  # Loaders copy a scalar as `fill_(weight.item())`.
            return call(*args, **kwargs)
        self._give_up_item()
        if kind in _READ_NO_VALUES or (kind is _aten.copy_ and args[0].is_meta):
            tensors = []
        for tensor in tensors:
            self._fill_tensor(tensor)
        result = call(*args, **kwargs)
        if kind in _ALLOCATIONS and has_memory(result):
            self.ledger.write(result, UNSET)
            if self.is_loading:
                result.untyped_storage().fill_(UNSET_BYTE)
        elif (copies := _copies_made(operator, args, kwargs, result)) is not None:
            for source, target in copies:
                if has_memory(source) and has_memory(target):
                    self.ledger.copy(source, target)
        elif any(key_of(tensor) in self.ledger.records for tensor in tensors):
            self._note_computation(operator, tensors, _written_by(operator, args, kwargs), result)
        return result

    def _note_computation(
        self, operator: Any, tensors: list[torch.Tensor], written: list[torch.Tensor], result: Any
    ) -> None:
        if operator.overloadpacket in _OVERWRITES:
            tensors = tensors[1:]
        for tensor in tensors:
            if self.is_loading and UNSET in self.ledger.labels_in(tensor):
                self.ledger.record_of(tensor).find_unseen_writes(tensor.untyped_storage())
        found = [(tensor, self.ledger.labels_in(tensor)) for tensor in tensors]
        label = derived((label for _, labels in found for label in labels), f"changed by {operator.overloadpacket}")
        # In a forward pass nearly every result owes something to a weight. Only one of weights alone can be a cache.
        if not self.is_loading and not all(
            any(own.names for own in labels) or not tensor.dim() or (labels and any(tensor is out for out in written))
            for tensor, labels in found
        ):
            label = None
        old_keys = {key_of(tensor) for tensor in tensors}
        results = tree_leaves(result)
        for tensor in written + [out for out in results if has_memory(out) and key_of(out) not in old_keys]:
            self.ledger.write(tensor, label)
        if label is None or not self.is_loading or not any(isinstance(out, int | float | complex) for out in results):
            return
        if isinstance(result, bool):
            self._escape(label, "tested in Python", is_number=False)
        else:
            self._last_item = (label, result)

    def _give_up_item(self) -> None:
        if self._last_item is not None:
            self._escape(self._last_item[0], "read as a Python number", is_number=True)
        self._last_item = None

    def _escape(self, label: Label | None, reason: str, is_number: bool) -> None:
        for name in label.names if label else ():
            self.escapes.setdefault(name, reason)
            if is_number:
                self.numbers.add(name)

    def _fill_tensor(self, tensor: torch.Tensor) -> None:
        record = self.ledger.records.get(key_of(tensor))
        if record is not None and record.lazy is not None:
            region = region_of(tensor)
            self._fill(record.lazy, tensor.untyped_storage(), region.start[0], region.last())

    def _fill(self, lazy: LazyTensor, storage: torch.UntypedStorage, first_byte: int, last_byte: int) -> None:
        lazy.fill(storage, first_byte, last_byte)
        before = self.used.get(lazy.stored.name, lazy.filled)
        self.used[lazy.stored.name] = range(min(before.start, lazy.filled.start), max(before.stop, lazy.filled.stop))


def _copies_made(operator: Any, args: Any, kwargs: dict[str, Any], result: Any) -> list[tuple[Any, Any]] | None:
    """Each source with the view that it was copied to, if the operator does nothing but move values."""
    if operator in (_aten.copy_.default, _aten.fill_.Tensor) and isinstance(args[1], torch.Tensor):
        return [(args[1], args[0])]
    if operator.overloadpacket in _CLONES:
        return [(args[0], result)]
    if operator in (_aten.cat.default, _aten.stack.default):
        axis = args[1] if len(args) > 1 else kwargs.get("dim", 0)
        if operator is _aten.stack.default:
            return list(zip(args[0], result.unbind(axis), strict=True))
        parts = [part for part in args[0] if part.numel()]
        places = result.split([part.shape[axis] for part in parts], axis) if parts else ()
        return list(zip(parts, places, strict=True))
    if operator is _aten.constant_pad_nd.default and min(args[1], default=0) >= 0:
        place = result
        for back, before in enumerate(args[1][::2], start=1):
            place = place.narrow(-back, before, args[0].shape[-back])
        return [(args[0], place)]
    return None
