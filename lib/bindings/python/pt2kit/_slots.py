"""Where a PyTorch model keeps its tensors."""

from collections.abc import Container, Iterator
from dataclasses import dataclass
from typing import Any


@dataclass
class Slot:
    """One entry of a module's parameters, buffers or attributes, or of a list or dictionary among those."""

    table: Any
    key: Any
    is_saved: bool  # Whether a checkpoint of the model has the tensor.

    @property
    def tensor(self) -> Any:
        return self.table[self.key]


def _slots_of_module(module: Any) -> Iterator[tuple[str, Slot]]:
    for table in (module._parameters, module._buffers):
        yield from ((key, Slot(table, key, key not in module._non_persistent_buffers_set)) for key in table)
    for key, value in vars(module).items():
        yield key, Slot(vars(module), key, False)
        if isinstance(value, list | dict) and value is not module._parameters and value is not module._buffers:
            inner_keys = range(len(value)) if isinstance(value, list) else value
            yield from ((f"{key}[{inner}]", Slot(value, inner, False)) for inner in inner_keys)


def slots_in(model: Any) -> dict[str, Slot]:
    """Every slot that holds a tensor, by its name in a state dict."""
    import torch

    if isinstance(model, torch.export.ExportedProgram):
        unsaved = set(model.graph_signature.non_persistent_buffers)
        tables = (model.state_dict, model.constants)
        slots = {name: Slot(table, name, name not in unsaved) for table in tables for name in table}
    else:
        slots = {
            f"{path}.{key}".lstrip("."): slot
            for path, module in model.named_modules(remove_duplicate=False)
            for key, slot in _slots_of_module(module)
        }
    return {name: slot for name, slot in slots.items() if torch.is_tensor(slot.tensor)}


def with_parts(slots: dict[str, Slot], stored: Container[str]) -> dict[str, Slot]:
    """Takes apart each of torchao's tensors that the weights hold in parts."""
    parts = {}
    for name, slot in slots.items():
        module, dot, leaf = name.rpartition(".")
        prefix = f"{module}{dot}_{leaf}_"
        if f"{prefix}qdata" in stored and hasattr(slot.tensor, "__tensor_flatten__"):
            for key in slot.tensor.__tensor_flatten__()[0]:
                parts[prefix + key] = Slot(vars(slot.tensor), key, slot.is_saved)
        else:
            parts[name] = slot
    return parts


def storage_of(tensor: Any) -> int | None:
    """An id that the views of one storage share, on the meta device too. None if there is no plain storage."""
    import torch

    is_plain = type(tensor) in (torch.Tensor, torch.nn.Parameter) and tensor.layout == torch.strided
    return tensor.untyped_storage()._cdata if is_plain and tensor.numel() > 0 else None


def byte_span(tensor: Any) -> range:
    """The bytes of its storage between a tensor's first element and its last."""
    first = tensor.storage_offset()
    last = first + sum((size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True))
    return range(first * tensor.element_size(), (last + 1) * tensor.element_size())


def same_view_of(new: Any, old: Any, view: Any) -> Any | None:
    """The tensor that is to `new` what `view` is to `old`. None if `view` reaches outside `old`, or the layouts differ."""
    inner, outer = byte_span(view), byte_span(old)
    has_layout = old.dtype == new.dtype and (
        old.stride() == new.stride() or (old.is_contiguous() and new.is_contiguous())
    )
    offset, misalignment = divmod(byte_span(new).start + inner.start - outer.start, view.element_size())
    if not has_layout or misalignment or inner.start < outer.start or inner.stop > outer.stop:
        return None
    return new.new_empty(0, dtype=view.dtype).set_(new.untyped_storage(), offset, view.shape, view.stride())
