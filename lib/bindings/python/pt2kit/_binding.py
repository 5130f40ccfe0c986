"""Makes a live PyTorch model use resident weights."""

import re
from typing import Any

from ._commands import inspect
from ._leased_calls import Bond, lease_module, lease_package, lease_program, require_inputs_on
from ._live_names import find_live_tensors, untaken_names
from ._native import Error
from ._slots import Slot, byte_span, same_view_of, slots_in, storage_of, with_parts
from ._weights import Weights

# Old checkpoints store these buffers, and transformers now computes them.
_COMPUTED_BUFFERS = r"(^|\.)(position_ids|rotary_emb\.inv_freq|attn\.(masked_)?bias|lifted_tensor_\d+)$"
_COMPONENT_ADVICE = '; to bind one model of a folder, load it with model="NAME", or model="model" for the main one'


def _refuse(faults: list[str], any_match: bool) -> None:
    if faults or not any_match:
        shown = faults[:25] + ([f"and {len(faults) - 25} more"] if len(faults) > 25 else [])
        raise Error("cannot bind the weights:\n  " + "\n  ".join(shown or ["no name matches"]), kind="refused")


class _ModuleBinding:
    """Finds the live tensor for each slot of a module or an exported program, and what does not fit."""

    def __init__(self, model: Any, weights: Weights) -> None:
        import torch

        self.model = model
        self.live = {name: torch.from_dlpack(tensor) for name, tensor in weights.items()}
        self.slots = with_parts(slots_in(model), weights)
        converted = {name: torch.from_dlpack(capsule) for name, capsule in weights._converted().items()}
        self.new = find_live_tensors(model, self.slots, self.live, converted)
        self.faults = self._misfits() + self._follow_views() + self._offloaded_modules()

    def _misfits(self) -> list[str]:
        """A 16-bit model takes the few tensors that the weights keep in float32, such as a router's bias."""
        import torch

        pairs = {name: (self.slots[name].tensor, new) for name, new in self.new.items()}
        halves = (torch.float16, torch.bfloat16)
        kept = {name for name, (old, new) in pairs.items() if old.dtype in halves and new.dtype == torch.float32}
        if 2 * sum(self.new[name].numel() for name in kept) >= sum(new.numel() for new in self.new.values()):
            kept = set()
        return [
            f"{name}: the model has {old.dtype} {list(old.shape)}, and the weights have {new.dtype} {list(new.shape)}"
            for name, (old, new) in pairs.items()
            if old.shape != new.shape or (old.dtype != new.dtype and name not in kept)
        ]

    def _follow_views(self) -> list[str]:
        """A tensor that the weights lack may be a view of a tensor that they have, and must then view the live one."""
        bases: dict[int | None, list[str]] = {}
        for name in self.new:
            bases.setdefault(storage_of(self.slots[name].tensor), []).append(name)
        bases.pop(None, None)
        faults = []
        for name in self.lacking():
            view = self.slots[name].tensor
            for base in bases.get(storage_of(view), ()):
                old = self.slots[base].tensor
                inner, outer = byte_span(view), byte_span(old)
                if max(inner.start, outer.start) >= min(inner.stop, outer.stop):
                    continue
                if (followed := same_view_of(self.new[base], old, view)) is not None:
                    self.new[name] = followed
                    break
                faults.append(f"{name}: it shares memory with {base}, and cannot be made a view of the live tensor")
        return [fault for fault in faults if fault.partition(":")[0] not in self.new]

    def _offloaded_modules(self) -> list[str]:
        """An offload hook brings its own copy of a module's weights back before each call."""
        faults = []
        for path, module in self.model.named_modules() if hasattr(self.model, "named_modules") else ():
            hook = getattr(module, "_hf_hook", None)
            offloads = any(
                getattr(one, "offload", False) or "Offload" in type(one).__name__
                for one in getattr(hook, "hooks", [hook])
            )
            if offloads or "offloading" in str(getattr(getattr(module, "_diffusers_hook", None), "hooks", "")):
                faults.append(
                    f"{path or 'the model'}: an offload hook would put the old weights back; load it without offloading"
                )
        return faults

    def lacking(self) -> dict[str, Slot]:
        return {name: slot for name, slot in self.slots.items() if name not in self.new}

    def _is_ignored(self, name: str, is_under_prefix: bool) -> bool:
        """Whether transformers would pass over a stored tensor: an old buffer, or the head of a model that has none."""
        patterns = [_COMPUTED_BUFFERS, *(getattr(self.model, "_keys_to_ignore_on_load_unexpected", None) or ())]
        if getattr(getattr(self.model, "base_model", None), "pooler", True) is None:
            patterns.append(r"(^|\.)(pooler|seq_relationship)\.")
        is_head = is_under_prefix and not name.startswith(f"{self.model.base_model_prefix}.")
        return is_head or any(re.search(pattern, name) for pattern in patterns)

    def leftovers(self) -> list[str]:
        """The faults of a binding that is meant to be whole."""
        faults = []
        unsaved = getattr(self.model, "_keys_to_ignore_on_save", None) or ()
        for name, slot in self.lacking().items():
            if slot.is_saved and (name not in unsaved or slot.tensor.is_meta):
                faults.append(f"{name}: the weights have no such tensor")
            elif slot.tensor.is_meta and slot.tensor.numel() > 0:
                faults.append(
                    f"{name}: it is on the meta device, and no checkpoint has it; create it on a real device first"
                )
        untaken = untaken_names(self.live, self.new.values())
        prefix = getattr(self.model, "base_model_prefix", "")
        is_under_prefix = (
            bool(prefix)
            and not hasattr(self.model, prefix)
            and any(name.startswith(f"{prefix}.") and name not in self.slots for name in self.live.keys() - untaken)
        )
        return faults + [
            f"{name}: the model has no place for it{_COMPONENT_ADVICE if ':' in name else ''}"
            for name in untaken
            if ":" in name or not self._is_ignored(name, is_under_prefix)
        ]

    def replace(self) -> list[Any]:
        """Returns the model's new parameters."""
        import torch

        parameters: dict[tuple[int, int], Any] = {}  # Ties stay one object.
        for slot, old, new in [(self.slots[name], self.slots[name].tensor, new) for name, new in self.new.items()]:
            if isinstance(old, torch.nn.Parameter):
                new = parameters.setdefault((id(old), new.data_ptr()), torch.nn.Parameter(new, requires_grad=False))
            slot.table[slot.key] = new
        return list(parameters.values())


def _bind_module(model: Any, weights: Weights, strict: bool) -> Bond:
    model = getattr(model, "_orig_mod", model)  # The model that torch.compile wrapped.
    binding = _ModuleBinding(model, weights)
    _refuse(binding.faults + (binding.leftovers() if strict else []), bool(binding.new))
    parameters = binding.replace()
    return Bond(weights._leases, max(parameters, key=lambda parameter: parameter.numel(), default=None))


def _is_from_a_package(weights: Weights) -> bool:
    try:
        return weights._path is not None and any(model["compiled"] for model in inspect(weights._path)["models"])
    except Error:
        return False


def _device_faults(tensors: dict[str, Any], device: str) -> list[str]:
    """A package runs on one device. A package for a GPU may keep some constants on the CPU."""
    gpus = sorted({str(tensor.device) for tensor in tensors.values() if tensor.is_cuda})
    if tensors and len(gpus) != (0 if device == "cpu" else 1):
        where = "the CPU" if device == "cpu" else "one GPU"
        return [f"the weights are on {' and '.join(gpus) or 'the CPU'}, and the package runs on {where}"]
    return []


def _bind_package(package: Any, weights: Weights, strict: bool) -> Bond:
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
    faults += _device_faults(tensors, device)
    if strict:
        faults += [f"{name}: the weights have no such tensor" for name in names if name not in live]
        faults += [
            f"{name}: the package does not take it, and may have inlined it"
            for name, new in live.items()
            if new.data_ptr() not in taken
        ]
    if not _is_from_a_package(weights):
        faults.append(
            "a loaded package does not tell its dtypes and strides, so these weights cannot be checked against it; "
            "load them with pt2kit.load(PACKAGE, weights=CHECKPOINT)"
        )
    _refuse(faults, bool(tensors))
    package.load_constants(tensors, check_full_update=False, user_managed=True)
    # The package keeps only the addresses of the tensors.
    package._pt2kit_tensors = getattr(package, "_pt2kit_tensors", {}) | tensors
    if gpu := next((tensor.device for tensor in tensors.values() if tensor.is_cuda), None):
        require_inputs_on(package, gpu)
    return Bond(weights._leases)


def bind(model: Any, weights: Weights, *, strict: bool = True, lease: bool = True) -> None:
    """Points a model at the weights, with no copy, so that a commit changes its answers.

    The model is an `nn.Module`, an `ExportedProgram` or a loaded AOTInductor package, and may be on the meta device. Ties
    and views are followed. Non-persistent buffers that the weights lack stay as they are. With `strict=False`, so does any
    tensor that the weights lack, and weights that the model has no place for are passed over.

    Each call of the model then holds a lease. With `lease=False` the caller must take the leases.
    """
    import torch

    if isinstance(model, Weights):
        raise TypeError("bind takes the model first, and the weights second")
    is_package = hasattr(model, "get_constant_fqns")
    bond = (_bind_package if is_package else _bind_module)(model, weights, strict)
    if lease:
        is_program = isinstance(model, torch.export.ExportedProgram)
        add_leases = lease_package if is_package else lease_program if is_program else lease_module
        add_leases(model, bond)
