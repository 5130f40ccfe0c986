"""Where a PyTorch model keeps its tensors."""

from collections.abc import Container, Iterator
from dataclasses import dataclass
from typing import Any


@dataclass
class Place:
    """One entry of a module's parameters, buffers or attributes, or of a list or dictionary among those."""

    table: Any
    key: Any
    is_saved: bool  # Whether a checkpoint of the model has it.

    @property
    def tensor(self) -> Any:
        return self.table[self.key]


def _places_of_module(module: Any) -> Iterator[tuple[str, Place]]:
    for table in (module._parameters, module._buffers):
        yield from ((key, Place(table, key, key not in module._non_persistent_buffers_set)) for key in table)
    for key, value in vars(module).items():
        yield key, Place(vars(module), key, False)
        if isinstance(value, list | dict) and value is not module._parameters and value is not module._buffers:
            inner_keys = range(len(value)) if isinstance(value, list) else value
            yield from ((f"{key}[{inner}]", Place(value, inner, False)) for inner in inner_keys)


def places_in(model: Any) -> dict[str, Place]:
    """Every place that holds a tensor, by its name in a state dict."""
    import torch

    if isinstance(model, torch.export.ExportedProgram):
        unsaved = set(model.graph_signature.non_persistent_buffers)
        tables = (model.state_dict, model.constants)
        places = {name: Place(table, name, name not in unsaved) for table in tables for name in table}
    else:
        places = {
            f"{path}.{key}".lstrip("."): place
            for path, module in model.named_modules(remove_duplicate=False)
            for key, place in _places_of_module(module)
        }
    return {name: place for name, place in places.items() if torch.is_tensor(place.tensor)}


def with_parts(places: dict[str, Place], stored: Container[str]) -> dict[str, Place]:
    """Takes apart each of torchao's tensors that the weights hold in parts."""
    parts = {}
    for name, place in places.items():
        module, dot, leaf = name.rpartition(".")
        prefix = f"{module}{dot}_{leaf}_"
        if f"{prefix}qdata" in stored and hasattr(place.tensor, "__tensor_flatten__"):
            for key in place.tensor.__tensor_flatten__()[0]:
                parts[prefix + key] = Place(vars(place.tensor), key, place.is_saved)
        else:
            parts[name] = place
    return parts


def storage_of(tensor: Any) -> int | None:
    """Equal for the views of one storage, on the meta device too. None for a tensor that has no plain storage."""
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
