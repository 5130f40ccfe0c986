"""Which live tensor belongs in each slot of a model."""

import bisect
import itertools
import re
from collections.abc import Iterable, Iterator
from typing import Any

from ._slots import Slot, byte_span

_WRAPPERS = r"(?<![^.])(_orig_mod|_checkpoint_wrapped_module|_fsdp_wrapped_module)\."


def _names_for(model: Any, name: str, slots: dict[str, Slot]) -> Iterator[str]:
    """The names under which the weights may have a slot's tensor, with the nearest first."""
    yield name
    yield (bare := re.sub(_WRAPPERS, "", name))
    if not slots[name].is_saved:
        return
    # transformers also loads a base model's checkpoint into a model with a head, and the reverse.
    if prefix := getattr(model, "base_model_prefix", ""):
        other = bare.removeprefix(f"{prefix}.") if hasattr(model, prefix) else f"{prefix}.{bare}"
        if other not in slots:
            yield other
    # sentence-transformers saves its first module at the top of its folder, and each other one as a component.
    if hasattr(model, "encode") and hasattr(model, "_first_module"):
        index, _, rest = bare.partition(".")
        if rest.startswith(("auto_model.", "model.")):
            rest = rest.partition(".")[2]
        yield f"{index}_{type(model.get_submodule(index)).__name__}:{rest}"
        if index == "0":
            yield rest


def find_live_tensors(
    model: Any, slots: dict[str, Slot], stored: dict[str, Any], converted: dict[str, Any]
) -> dict[str, Any]:
    """Maps the names of slots to live tensors. As in transformers, a converted name comes before a stored one."""
    found = {}
    for name, slot in slots.items():
        tensors = [
            table[key] for key in _names_for(model, name, slots) for table in (converted, stored) if key in table
        ]
        if tensors:
            found[name] = next((tensor for tensor in tensors if tensor.shape == slot.tensor.shape), tensors[0])
    by_tensor = {id(slots[name].tensor): tensor for name, tensor in found.items()}
    return {name: by_tensor[id(slot.tensor)] for name, slot in slots.items() if id(slot.tensor) in by_tensor} | found


def untaken_names(stored: dict[str, Any], taken: Iterable[Any]) -> list[str]:
    """The names of the stored tensors that begin in no taken tensor."""
    spans = sorted(
        (tensor.data_ptr(), tensor.data_ptr() + len(byte_span(tensor))) for tensor in taken if tensor.numel()
    )
    ends = list(itertools.accumulate((end for _, end in spans), max))

    def is_taken(tensor: Any) -> bool:
        before = bisect.bisect_left(spans, (tensor.data_ptr() + 1,))
        return before > 0 and bool(tensor.data_ptr() < ends[before - 1])

    return [name for name, tensor in stored.items() if tensor.numel() > 0 and not is_taken(tensor)]
