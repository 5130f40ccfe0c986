"""State dicts as sources and deltas. Their tensors are read where they lie."""

import os
import sys
from collections.abc import Iterable, Mapping, Sequence, Sized
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from typing import Any, cast

from ._native import Error, StrPath, c_text, core

# The values are PyTorch's tensors, or any that have `__dlpack__`.
Source = StrPath | Mapping[str, Any]
Sources = Source | Iterable[Source]


@dataclass(frozen=True)
class LentSlices:
    """The value of a state dict for a tensor of which this rank lends only some slices, each with its origin."""

    shape: Sequence[int]
    slices: Sequence[tuple[Any, Sequence[int]]]


def is_laid_out_over_ranks(tensor: Any) -> bool:
    """Whether a tensor is a DTensor of several ranks that is not just replicated."""
    placements = getattr(tensor, "placements", ())
    return not all(placement.is_replicate() for placement in placements) and tensor.device_mesh.size() > 1


def _whole(name: str, tensor: Any) -> Any:
    """A DTensor's local tensor, if that is all of it."""
    if is_laid_out_over_ranks(tensor):
        raise Error(
            f"{name} is a DTensor of which this rank holds only a part; a Publisher takes that on every rank. For "
            "anything else, gather it with full_tensor(), or save it with torch.distributed.checkpoint and pass that folder",
            kind="usage",
        )
    return tensor.to_local()


def _full_precision(tensor: Any) -> Any:
    """The weight inside a wrapper of torchao's float8 training, or any other tensor as it is."""
    kind = type(tensor).__name__
    if kind == "WeightWithDynamicFloat8CastTensor":
        return tensor._tensor
    return tensor._data if kind.endswith("TrainingWeightWrapperTensor") else tensor


def _plain(name: str, tensor: Any) -> Any:
    """A PyTorch tensor whose memory holds its values."""
    import torch

    if hasattr(tensor, "device_mesh"):
        tensor = _whole(name, tensor.detach())
    if type(tensor).__module__.startswith("torchao."):
        tensor = _full_precision(tensor)
    if tensor.is_meta:
        raise Error(f"{name} is on the meta device, so it has no values", kind="refused")
    is_wrapper = type(tensor).__torch_dispatch__ is not torch.Tensor.__torch_dispatch__
    if is_wrapper or tensor.layout != torch.strided or tensor.is_quantized or tensor.is_nested:
        raise Error(f"{name} is not a plain dense tensor, so its values cannot be read", kind="refused")
    return tensor.detach().resolve_conj().resolve_neg()


def _on_device_of(tensor: Any) -> AbstractContextManager[object]:
    """Waits for the work that writes a PyTorch tensor on a GPU. PyTorch shares one only from the current device."""
    if not getattr(tensor, "is_cuda", False):
        return nullcontext()
    cuda = sys.modules["torch"].cuda
    cuda.current_stream(tensor.device).synchronize()
    current: AbstractContextManager[object] = cuda.device(tensor.device)
    return current


def shareable(name: str, tensor: Any) -> Any:
    """The same memory in a form that DLPack takes."""
    torch: Any = sys.modules.get("torch")
    return _plain(name, tensor) if torch is not None and isinstance(tensor, torch.Tensor) else tensor


def exported(name: str, tensor: Any, versioned: bool = True) -> object:
    """A DLPack capsule of the tensor's own memory, which keeps that memory alive."""
    tensor = shareable(name, tensor)
    with _on_device_of(tensor):
        try:
            try:
                return tensor.__dlpack__(max_version=(1, 1) if versioned else None)
            except TypeError:  # The tensor's library is older than DLPack 1.0.
                return tensor.__dlpack__()
        except (BufferError, RuntimeError) as error:
            raise Error(f"{name} cannot be shared: {error}", kind="invalid") from error


class Loans:
    """Gives each source a path. The path of a state dict is valid for as long as this object lives."""

    def __init__(self) -> None:
        self._kept: list[object] = []

    def path(self, source: Source) -> StrPath:
        if hasattr(source, "state_dict"):
            raise TypeError(f"pass the state_dict() of the {type(source).__name__}")
        return self._lend(source) if isinstance(source, Mapping) else source

    def paths(self, sources: Any) -> list[StrPath]:
        """The paths of one source, or of any nesting of lists of sources."""
        if (
            isinstance(sources, str | bytes | Mapping)
            or hasattr(sources, "state_dict")
            or not isinstance(sources, Iterable)
        ):
            return [self.path(cast(Source, sources))]
        if hasattr(sources, "__dlpack__"):
            raise TypeError("a tensor needs a name; pass a mapping of names to tensors")
        return [path for source in sources for path in self.paths(source)]

    def _lend(self, tensors: Mapping[str, Any]) -> str:
        named: list[tuple[object, ...]] = []
        for name, tensor in tensors.items():
            if isinstance(tensor, Mapping | list | tuple) and not str(name).endswith("_extra_state"):
                raise Error(
                    f"{name} is a {type(tensor).__name__}; pass a flat mapping of names to tensors", kind="usage"
                )
            if not getattr(tensor, "is_whole", True):
                raise Error(f"{name}: only a part of it is held here, so it cannot be a source", kind="refused")
            if isinstance(tensor, LentSlices):
                text = c_text(name, "a tensor's name")
                named += [(text, exported(name, view), list(at), list(tensor.shape)) for view, at in tensor.slices]
            elif hasattr(tensor, "__dlpack__"):
                named.append((c_text(name, "a tensor's name"), exported(name, tensor)))
            elif tensor is not None and not (isinstance(tensor, Sized) and len(tensor) == 0):
                # The library decides whether such a value may be left out.
                named.append((c_text(name, "a tensor's name"), None))
        loan = core.lend(named)
        self._kept += [named, loan]
        return os.fsdecode(core.loan_path(loan))
