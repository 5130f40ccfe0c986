"""A trainer's module as the weights and the files that a server should get."""

import copy
import sys
import tempfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from ._merging import has_adapters, keep_head_tied, with_adapters_merged
from ._native import Error
from ._shards import address_of

_WRAPPERS = ("DistributedDataParallel", "DataParallel", "DeepSpeedEngine")


def is_module(source: object) -> bool:
    return "torch" in sys.modules and isinstance(source, sys.modules["torch"].nn.Module)


def _class_names(module: Any) -> list[str]:
    return [kind.__name__ for kind in type(module).__mro__]


def _unwrapped(module: Any) -> Any:
    """The model inside the wrappers that add to its names."""
    kinds = _class_names(module)
    if "OptimizedModule" in kinds:
        return _unwrapped(module._orig_mod)
    if any(kind in kinds for kind in _WRAPPERS):
        return _unwrapped(module.module)
    if "PeftModel" in kinds and module.active_peft_config.is_prompt_learning:
        raise Error("a learned prompt cannot be merged into the weights of its model", kind="refused")
    if "PeftModel" in kinds or "PeftMixedModel" in kinds:
        return _unwrapped(module.base_model.model)
    return module


def _check_is_not_flat(model: Any) -> None:
    for name, parameter in model.named_parameters():
        if hasattr(parameter, "ds_id"):
            raise Error(
                f"{name}: ZeRO-3 has partitioned it; publish the state dict that DeepSpeed gathers", kind="refused"
            )
    if has_adapters(model) and any("FullyShardedDataParallel" in _class_names(module) for module in model.modules()):
        raise Error("adapters are merged under FSDP2, and this model has FSDP's flat parameters", kind="refused")


def _check_slices_are_known(model: Any, tensors: Mapping[str, Any]) -> None:
    """transformers may split a model into plain tensors, whose state dict then passes for a whole one."""
    meshes = [tensor.device_mesh for tensor in tensors.values() if hasattr(tensor, "device_mesh")]
    if (getattr(model, "_tp_size", None) or 1) > 1 and not any(
        "tp" in (mesh.mesh_dim_names or ["tp"]) for mesh in meshes
    ):
        raise Error("the model is tensor-parallel without DTensors, so its slices are not known", kind="refused")


def _with_undeclared_ties_apart(model: Any, tensors: dict[str, Any]) -> dict[str, Any]:
    """A tie is stored under one name, and transformers restores only the ties that the model's class declares."""
    declared = {name for pair in getattr(model, "all_tied_weights_keys", {}).items() for name in pair}
    seen = set()
    for name, tensor in sorted(tensors.items(), key=lambda item: item[0] not in declared):
        if address := hasattr(tensor, "data_ptr") and address_of(tensor):
            if address in seen and name not in declared:
                tensors[name] = tensor.clone()
            seen.add(address)
    return tensors


def _write_files(model: Any, folder: Path, is_head_untied: bool) -> None:
    config = copy.deepcopy(model.config)
    # FSDP2 gives the model a subclass, and FSDP wraps it.
    own = model.module if "FullyShardedDataParallel" in _class_names(model) else model
    config.architectures = [next(name for name in _class_names(own) if not name.startswith("FSDP"))]
    config.dtype = str(own.dtype).removeprefix("torch.")
    for part in (config, config.get_text_config()):
        if is_head_untied and getattr(part, "tie_word_embeddings", False):
            part.tie_word_embeddings = False
    config.to_json_file(folder / "config.json")
    if own.can_generate():
        own.generation_config.to_json_file(folder / "generation_config.json")


class ModuleSource:
    """A module as a source. `tensors` are its own, with any adapters not yet merged."""

    def __init__(self, module: Any) -> None:
        self._model = _unwrapped(module)
        _check_is_not_flat(self._model)
        self.tensors = self._model.state_dict()  # FSDP2 shards every parameter again for this.
        _check_slices_are_known(self._model, self.tensors)

    def read(self) -> tuple[dict[str, Any], "tempfile.TemporaryDirectory[str] | None"]:
        """The state dict to serve, and for a transformers model a folder with its config."""
        model, tensors, is_head_untied = self._model, self.tensors, False
        if has_adapters(model):
            merged = with_adapters_merged(model)
            is_head_untied = hasattr(model, "can_generate") and not keep_head_tied(model, merged)
            tensors = merged.state_dict()
        if not hasattr(model, "can_generate"):
            return tensors, None
        folder = tempfile.TemporaryDirectory(prefix="pt2kit-")
        _write_files(model, Path(folder.name), is_head_untied)
        return _with_undeclared_ties_apart(model, tensors), folder
