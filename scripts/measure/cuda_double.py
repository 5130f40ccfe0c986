"""The Python package on the tests' double of the CUDA runtime, whose prefix $PT2KIT_DOUBLE names."""

import ctypes
import importlib.util
import os
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch

COUNTS = ("uploaded", "downloaded", "copies", "launches", "waits", "allocations", "frees", "lazy_loads")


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
runtime.pt2kit_tensor_unversioned.restype = ctypes.c_void_p
runtime.pt2kit_tensor_unversioned.argtypes = [ctypes.c_void_p, ctypes.c_char_p]


def _model_of(weights: Any) -> ctypes.c_void_p:
    pointer_in = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(
        ("PyCapsule_GetPointer", ctypes.pythonapi)
    )
    return ctypes.c_void_p(pointer_in(weights._model.capsule, b"pt2kit.model"))


def counts_of(work: Callable[[], object]) -> dict[str, int]:
    before = {name: runtime.pt2kit_double_count(name.encode()) for name in COUNTS}
    work()
    return {name: runtime.pt2kit_double_count(name.encode()) - before[name] for name in COUNTS}


def address_of(weights: Any, name: str) -> int | None:
    """A DLPack tensor begins with its data's address, and its deleter is its last field."""
    fields = ctypes.cast(
        runtime.pt2kit_tensor_unversioned(_model_of(weights), name.encode()), ctypes.POINTER(ctypes.c_void_p)
    )
    address: int | None = fields[0]
    ctypes.CFUNCTYPE(None, ctypes.c_void_p)(fields[7])(fields)
    return address


def live(weights: Any, name: str, like: torch.Tensor) -> torch.Tensor:
    """A row-major weight with no copy, since the double keeps device memory on the host. `weights` must outlive it."""
    memory = (ctypes.c_char * like.nbytes).from_address(address_of(weights, name) or 0)
    return torch.frombuffer(memory, dtype=like.dtype).view(like.shape)


def means(weights: Any) -> dict[str, float]:
    found = (ctypes.c_double * len(weights))()
    runtime.pt2kit_double_means(_model_of(weights), found)
    return dict(zip(weights, found, strict=True))
