"""A trainer's module as the weights and the files that a server should get."""

import copy
import sys
import tempfile
from pathlib import Path
from typing import Any

from ._merging import with_adapters_merged
from ._native import Error
from ._shards import is_sharded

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


def _check_holds_weights(model: Any, tensors: dict[str, Any]) -> None:
    """Some frameworks shard a model with plain tensors, whose state dict then passes for a whole one."""
    for name, parameter in model.named_parameters():
        if hasattr(parameter, "ds_id"):
            raise Error(
                f"{name}: ZeRO-3 has partitioned it; publish the state dict that DeepSpeed gathers", kind="refused"
            )
    if (getattr(model, "_tp_size", None) or 1) > 1 and not is_sharded(tensors):
        raise Error("the model is tensor-parallel without DTensors, so its slices are not known", kind="refused")


def _unties_head(model: Any) -> bool:
    """Whether the head has parted from the embedding, as it does if an adapter changes only one of them."""
    try:
        embedding, head = model.get_input_embeddings().weight, model.get_output_embeddings().weight
    except (AttributeError, NotImplementedError):
        return False
    return embedding is not head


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


def read_module(module: Any) -> tuple[dict[str, Any], "tempfile.TemporaryDirectory[str] | None"]:
    """The state dict to serve, and for a transformers model a folder with its config."""
    model = _unwrapped(module)
    tensors = model.state_dict()  # FSDP2 shards every parameter again for this.
    _check_holds_weights(model, tensors)
    merged = with_adapters_merged(model)
    if merged is not model:
        tensors = merged.state_dict()
    if not hasattr(model, "can_generate"):
        return tensors, None
    folder = tempfile.TemporaryDirectory(prefix="pt2kit-")
    _write_files(model, Path(folder.name), merged is not model and _unties_head(merged))
    return tensors, folder
