"""The Python package on the tests' double of the CUDA runtime, whose prefix $PT2KIT_DOUBLE names."""

import ctypes
import importlib.util
import os
import sys
import weakref
from collections.abc import Callable
from pathlib import Path
from typing import Any
from unittest import mock

import torch

COUNTS = "uploaded downloaded spilled copies launches urgent_launches waits stalls allocations frees streams lazy_loads"
DLPACK_CPU, DLPACK_CUDA = 1, 2


def _import_beside_the_real_package() -> Any:
    package = Path(os.environ["PT2KIT_DOUBLE"], "lib/python/pt2kit/__init__.py")
    spec = importlib.util.spec_from_file_location("pt2kit_on_double", package)
    assert spec is not None and spec.loader is not None
    module = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


pt2kit = _import_beside_the_real_package()
runtime = ctypes.CDLL(pt2kit._native.core.__file__)  # Its symbols include those of the library that it links.
runtime.pt2kit_double_count.restype = ctypes.c_uint64
_pointer_in = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)
_from_dlpack = torch.from_dlpack


def counts_of(work: Callable[[], object]) -> dict[str, int]:
    before = {name: runtime.pt2kit_double_count(name.encode()) for name in COUNTS.split()}
    work()
    return {name: runtime.pt2kit_double_count(name.encode()) - before[name] for name in COUNTS.split()}


def _labelled(capsule: Any, device_type: int, index: int) -> Any:
    """The double keeps device memory on the host, so a tensor changes sides by its label, which follows its address."""
    (ctypes.c_int32 * 2).from_address(_pointer_in(capsule, b"dltensor") + 8)[:] = [device_type, index]
    return capsule


def on_host(tensor: Any) -> torch.Tensor:
    """A PyTorch tensor over the memory of a tensor on the double, or of a capsule in the form of DLPack 1.0."""
    if hasattr(tensor, "__dlpack__"):
        return _from_dlpack(_labelled(tensor.__dlpack__(), DLPACK_CPU, 0))
    ctypes.c_int64.from_address(_pointer_in(tensor, b"dltensor_versioned") + 40).value = DLPACK_CPU
    return _from_dlpack(tensor)


def live(weights: Any) -> dict[str, torch.Tensor]:
    return {name: on_host(tensor) for name, tensor in weights.items()}


def bind(model: Any, weights: Any) -> None:
    """Binds a model that runs on the CPU, and so reads the double's memory as a model on a GPU would read its own."""
    with mock.patch.object(torch, "from_dlpack", on_host):
        pt2kit.bind(model, weights)


class GpuTensor:
    """A copy of a tensor, with the same strides, in memory from cudaMalloc. PyTorch reaches that memory as `host`."""

    def __init__(self, tensor: torch.Tensor) -> None:
        address, size = ctypes.c_void_p(), tensor.untyped_storage().nbytes()
        if runtime.cudaMalloc(ctypes.byref(address), ctypes.c_size_t(size)) != 0:
            raise MemoryError(f"the double has no room for {size} bytes")
        memory = (ctypes.c_char * size).from_address(address.value or 0)
        weakref.finalize(memory, runtime.cudaFree, address)
        self.host = torch.frombuffer(memory, dtype=tensor.dtype).as_strided(tensor.shape, tensor.stride())
        self.host.copy_(tensor.detach())
        self.shape = tensor.shape

    def __dlpack__(self, max_version: object = None) -> Any:
        return _labelled(self.host.__dlpack__(), DLPACK_CUDA, 0)

    def __dlpack_device__(self) -> tuple[int, int]:
        return DLPACK_CUDA, 0


def on_gpu(state: dict[str, torch.Tensor]) -> dict[str, GpuTensor]:
    """Copies tensors to the double's first GPU, and keeps their ties."""
    copies: dict[int, GpuTensor] = {}
    for tensor in state.values():
        if tensor.data_ptr() not in copies:
            copies[tensor.data_ptr()] = GpuTensor(tensor)
    return {name: copies[tensor.data_ptr()] for name, tensor in state.items()}


def means(weights: Any) -> dict[str, float]:
    found = (ctypes.c_double * len(weights))()
    runtime.pt2kit_double_means(ctypes.c_void_p(_pointer_in(weights._model.capsule, b"pt2kit.model")), found)
    return dict(zip(weights, found, strict=True))
