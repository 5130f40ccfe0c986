"""Merges PEFT's adapters by PEFT's own arithmetic, and leaves the model that is being trained as it is."""

import sys
from collections.abc import Callable
from typing import Any

from ._native import Error
from ._shards import address_of, held_runs


def _twin(module: Any) -> Any:
    """A module with the same children and tensors, whose tables can change without changing the original's."""
    twin = object.__new__(type(module))
    twin.__dict__.update(
        {key: value.copy() if isinstance(value, dict | list | set) else value for key, value in vars(module).items()}
    )
    return twin


def _with_tensors(module: Any, replace: Callable[[Any], Any]) -> Any:
    """A copy of a module and all below it, with each tensor replaced."""
    twin = _twin(module)
    for table in (twin._parameters, twin._buffers):
        table.update({key: replace(tensor) for key, tensor in table.items() if tensor is not None})
    twin._modules.update(
        {key: _with_tensors(child, replace) for key, child in twin._modules.items() if child is not None}
    )
    return twin


def _local_index(tensor: Any) -> tuple[Any, ...]:
    """An index that picks a DTensor's local values out of the whole tensor."""
    import torch

    along = [[index for run in runs for index in run] for runs in held_runs("a layer with an adapter", tensor)]
    indices = [torch.tensor(some, dtype=torch.int64, device=tensor.device) for some in along]
    return tuple(torch.meshgrid(*indices, indexing="ij"))


def _only_adds(layer: Any) -> bool:
    """Whether merging changes each value of the base without looking at the others. DoRA, for one, does look."""
    from peft.tuners.lora import LoraLayer
    from peft.tuners.tuners_utils import BaseTunerLayer

    tuners = [module for module in layer.modules() if isinstance(module, BaseTunerLayer)]
    return all(isinstance(tuner, LoraLayer) and not tuner.lora_variant for tuner in tuners)


def _merged_layer(name: str, layer: Any) -> Any:
    """The base layer with new tensors on the host. Only one layer's tensors are whole at a time."""
    import torch

    base = layer.get_base_layer()
    own = dict(base.named_parameters())
    if not own or not all(tensor.is_floating_point() and tensor.element_size() > 1 for tensor in own.values()):
        raise Error(
            f"{name}: an adapter cannot be merged into quantized weights exactly; begin the channel with the base model, "
            "and pass the saved adapter to publish_delta",
            kind="refused",
        )
    not_gathered = {id(tensor) for tensor in own.values()} if _only_adds(layer) else set()

    def whole(tensor: Any) -> Any:
        if not hasattr(tensor, "placements"):
            values = tensor.detach().clone()
        elif id(tensor) in not_gathered:
            values = tensor.to_local().new_zeros(tensor.shape)
            values[_local_index(tensor)] = tensor.to_local()
        else:
            values = tensor.to(tensor.device_mesh.device_type).full_tensor().to(tensor.device, copy=True)
        return torch.nn.Parameter(values, requires_grad=False) if isinstance(tensor, torch.nn.Parameter) else values

    twin = _with_tensors(layer, whole)
    if hasattr(twin, "unload_and_optionally_merge_module"):
        merged = twin.unload_and_optionally_merge_module(merge=True, safe_merge=False, adapter_names=None)
    else:
        twin.merge()
        merged = twin.get_base_layer()
    for path, tensor in list(merged.named_parameters()):
        owner, _, key = path.rpartition(".")
        merged.get_submodule(owner)._parameters[key] = _placed_like(own.get(path), tensor)
    return merged


def _placed_like(original: Any, values: Any) -> Any:
    from torch.distributed.tensor import DTensor

    if not hasattr(original, "placements"):
        return values.cpu()
    # `from_local` would move the values back to the mesh's device.
    return DTensor(values[_local_index(original)].cpu(), original._spec, requires_grad=False)


def _merged(name: str, module: Any) -> Any:
    from peft.tuners.tuners_utils import BaseTunerLayer
    from peft.utils import ModulesToSaveWrapper, TrainableTokensWrapper

    if isinstance(module, ModulesToSaveWrapper):
        active = [adapter for adapter in module.active_adapters if adapter in module.modules_to_save]
        is_used = active and not module.disable_adapters
        return _merged(name, module.modules_to_save[active[0]] if is_used else module.original_module)
    if isinstance(module, TrainableTokensWrapper):
        return _merged(name, module.token_adapter)
    if isinstance(module, BaseTunerLayer):
        return module.get_base_layer() if module.merged or module.disable_adapters else _merged_layer(name, module)
    children = {
        key: _merged(f"{name}.{key}".lstrip("."), child) for key, child in module._modules.items() if child is not None
    }
    if all(child is module._modules[key] for key, child in children.items()):
        return module
    twin = _twin(module)
    twin._modules.update(children)
    return twin


def has_adapters(model: Any) -> bool:
    if "peft" not in sys.modules:
        return False
    from peft.tuners.tuners_utils import BaseTunerLayer
    from peft.utils.other import AuxiliaryTrainingWrapper

    return any(isinstance(module, BaseTunerLayer | AuxiliaryTrainingWrapper) for module in model.modules())


def with_adapters_merged(model: Any) -> Any:
    """A copy of a model that shares the tensors that no adapter changes."""
    import torch

    with torch.no_grad():
        return _merged("", model)


def keep_head_tied(model: Any, merged: Any) -> bool:
    """Ties the merged head of a transformers model to its embedding, if both have one base and one adapter.

    The values cannot tell, since a new adapter changes nothing yet. Returns False if the two are apart.
    """

    def tensors_of(module: Any) -> set[int]:
        return {address_of(tensor) or id(tensor) for tensor in module.parameters() if tensor.dim() > 1}

    if (head := model.get_output_embeddings()) is None:
        return True
    if tensors_of(head) != tensors_of(model.get_input_embeddings()):
        return False
    merged.get_output_embeddings()._parameters["weight"] = merged.get_input_embeddings().weight
    return True
