"""Makes a live PyTorch model use resident weights."""

import warnings
from collections.abc import MutableMapping
from dataclasses import dataclass
from typing import Any

from ._commands import inspect
from ._native import Error
from ._weights import Weights


@dataclass
class _Place:
    table: MutableMapping[str, Any]
    key: str
    is_saved: bool  # Whether a checkpoint of the model has it.

    @property
    def tensor(self) -> Any:
        return self.table[self.key]


def _places_in(model: Any) -> dict[str, _Place]:
    import torch

    if isinstance(model, torch.export.ExportedProgram):
        unsaved = set(model.graph_signature.non_persistent_buffers)
        tables = (model.state_dict, model.constants)
        return {
            name: _Place(table, name, name not in unsaved)
            for table in tables
            for name in table
            if torch.is_tensor(table[name])
        }
    return {
        f"{path}.{key}".lstrip("."): _Place(
            table, key, table is not vars(module) and key not in module._non_persistent_buffers_set
        )
        for path, module in model.named_modules(remove_duplicate=False)
        for table in (module._parameters, module._buffers, vars(module))
        for key in table
        if torch.is_tensor(table[key])
    }


def _with_parts(places: dict[str, _Place], weights: Weights) -> dict[str, _Place]:
    """Takes apart each of torchao's tensors that the weights hold in parts."""
    parts = {}
    for name, place in places.items():
        module, dot, leaf = name.rpartition(".")
        prefix = f"{module}{dot}_{leaf}_"
        if f"{prefix}qdata" in weights and hasattr(place.tensor, "__tensor_flatten__"):
            for key in place.tensor.__tensor_flatten__()[0]:
                parts[prefix + key] = _Place(vars(place.tensor), key, place.is_saved)
        else:
            parts[name] = place
    return parts


def _stored_names(model: Any, places: dict[str, _Place], weights: Weights) -> dict[str, str]:
    """The name in the weights for each of the model's names that has one: its own, or that of a tie."""
    names = {name: name for name in places if name in weights}
    # transformers also loads a base model's checkpoint into a model with a head, and the reverse.
    if prefix := getattr(model, "base_model_prefix", ""):
        for name in places.keys() - names.keys():
            other = name.removeprefix(f"{prefix}.") if hasattr(model, prefix) else f"{prefix}.{name}"
            if other in weights and other not in places and places[name].is_saved:
                names[name] = other
    by_tensor = {id(places[name].tensor): stored for name, stored in names.items()}
    return {
        name: by_tensor[id(place.tensor)] for name, place in places.items() if id(place.tensor) in by_tensor
    } | names


def _misfit(name: str, old: Any, new: Any) -> list[str]:
    if (old.dtype, old.shape) == (new.dtype, new.shape):
        return []
    return [f"{name}: expected {old.dtype} {list(old.shape)}, found {new.dtype} {list(new.shape)}"]


def _refuse(faults: list[str], any_match: bool, advice: str = "") -> None:
    if faults or not any_match:
        shown = faults[:25] + ([f"and {len(faults) - 25} more"] if len(faults) > 25 else [])
        raise Error("cannot bind the weights:\n  " + "\n  ".join(shown or ["no name matches"]) + advice, kind="refused")


def _is_from_a_package(weights: Weights) -> bool:
    try:
        return weights._path is not None and any(model["compiled"] for model in inspect(weights._path)["models"])
    except Error:
        return False


def _bind_package(package: Any, weights: Weights, strict: bool) -> None:
    import torch

    names = package.get_constant_fqns()
    live = {name: torch.from_dlpack(tensor) for name, tensor in weights.items()}
    tensors = {name: live[name] for name in names if name in live}
    taken = {tensor.data_ptr() for tensor in tensors.values()}
    device = package.get_metadata().get("AOTI_DEVICE_KEY", "cpu")
    faults = [
        f"{name}: it is made from other weights, and would not follow them"
        for name in names
        if "_frozen_param" in name or "_FOLDED_CONST_" in name
    ]
    faults += [
        f"{name}: it is on {new.device}, and the package runs on {device}"
        for name, new in tensors.items()
        if device == "cpu" and new.is_cuda
    ]
    if strict:
        faults += [f"{name}: the weights have no such tensor" for name in names if name not in live]
        faults += [
            f"{name}: the package does not take it, and may have inlined it"
            for name, new in live.items()
            if new.data_ptr() not in taken
        ]
    _refuse(faults, bool(tensors))
    if not _is_from_a_package(weights):
        warnings.warn(
            "a loaded package does not tell its dtypes and strides, so they are not checked; "
            "pt2kit.load(PACKAGE, weights=CHECKPOINT) gives the weights those that it needs",
            stacklevel=3,
        )
    package.load_constants(tensors, check_full_update=False, user_managed=True)
    # The package keeps only their addresses.
    package._pt2kit_tensors = getattr(package, "_pt2kit_tensors", {}) | tensors


def bind(model: Any, weights: Weights, *, strict: bool = True) -> None:
    """Points a model at the weights, with no copy, so that a commit changes its answers.

    It is an `nn.Module`, an `ExportedProgram` or a loaded AOTInductor package, and may be on the meta device. Ties are
    followed. Non-persistent buffers that the weights lack stay as they are, and with `strict=False` so does all else.
    """
    import torch

    if hasattr(model, "get_constant_fqns"):
        return _bind_package(model, weights, strict)
    places = _with_parts(_places_in(model), weights)
    stored = _stored_names(model, places, weights)
    lacking = {name: place for name, place in places.items() if name not in stored}
    faults = [
        f"{name}: the weights have no such tensor" for name, place in lacking.items() if strict and place.is_saved
    ]
    replacements = []
    parameters: dict[tuple[int, int], Any] = {}
    for name, source in stored.items():
        old, new = places[name].tensor, torch.from_dlpack(weights[source])
        faults += _misfit(name, old, new)
        if isinstance(old, torch.nn.Parameter):
            # Ties stay one object.
            new = parameters.setdefault((id(old), new.data_ptr()), torch.nn.Parameter(new, requires_grad=False))
        replacements.append((places[name], new))
    renamed = "\nsave_pretrained renames or splits some weights, unless it is given save_original_format=False."
    is_renamed = hasattr(model, "save_pretrained") and any(place.is_saved for place in lacking.values())
    _refuse(faults, bool(replacements), renamed if is_renamed else "")
    if empty := [name for name, place in lacking.items() if strict and place.tensor.is_meta]:
        warnings.warn(f"these stay on the meta device, since the weights lack them: {', '.join(empty)}", stacklevel=2)
    for place, new in replacements:
        place.table[place.key] = new
