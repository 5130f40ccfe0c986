"""Makes a live PyTorch model use resident weights."""

from collections.abc import MutableMapping
from typing import Any

from ._native import Error
from ._weights import Weights


def _places_in(model: Any) -> dict[str, tuple[MutableMapping[str, Any], str, bool]]:
    """For each name: the dictionary that holds its tensor, the key there, and whether the weights must have it."""
    import torch

    if isinstance(model, torch.export.ExportedProgram):
        tables = (model.state_dict, model.constants)
        return {name: (table, name, True) for table in tables for name in table if torch.is_tensor(table[name])}
    return {
        f"{path}.{key}".lstrip("."): (table, key, table is not vars(module))
        for path, module in model.named_modules(remove_duplicate=False)
        for table in (module._parameters, module._buffers, vars(module))
        for key in table
        if torch.is_tensor(table[key])
    }


def bind(model: Any, weights: Weights, *, strict: bool = True) -> None:
    """Points an `nn.Module` or an `ExportedProgram` at the weights, with no copy, so that a commit changes its answers.

    The model may be on the meta device. With `strict=False`, tensors that the weights lack stay as they are.
    """
    import torch

    faults, replacements = [], []
    parameters: dict[int, Any] = {}
    for name, (table, key, required) in _places_in(model).items():
        if name not in weights:
            faults += [f"{name}: the weights have no such tensor"] if strict and required else []
            continue
        old, new = table[key], torch.from_dlpack(weights[name])
        if (old.dtype, old.shape) != (new.dtype, new.shape):
            faults.append(f"{name}: expected {old.dtype} {list(old.shape)}, found {new.dtype} {list(new.shape)}")
        if isinstance(old, torch.nn.Parameter):
            new = parameters.setdefault(id(old), torch.nn.Parameter(new, requires_grad=False))  # Ties stay one object.
        replacements.append((table, key, new))
    if faults or not replacements:
        raise Error("cannot bind the weights:\n  " + "\n  ".join(faults or ["no name matches"]), kind="refused")
    for table, key, new in replacements:
        table[key] = new
