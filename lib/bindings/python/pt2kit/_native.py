"""The C interface through ctypes, which releases the GIL for the length of each call."""

import ctypes
import os
import warnings
from collections.abc import Iterable, Mapping
from ctypes import POINTER, c_char_p, c_int, c_int32, c_int64, c_size_t, c_void_p
from pathlib import Path
from typing import Any

StrPath = str | os.PathLike[str]
OptionValue = StrPath | bool | int | Iterable[StrPath] | Mapping[str, str] | None


class Error(Exception):
    """Bad input, a refusal or a failure. The weights are as they were, unless its kind is "broken".

    `kind` is a word such as "not_found" or "wrong_base". `man pt2` lists them.
    """

    def __init__(self, *args: object, kind: str = "invalid") -> None:
        super().__init__(*args)
        self.kind = kind


class Option(ctypes.Structure):
    _fields_ = (("name", c_char_p), ("value", c_char_p))


_PROTOTYPES: dict[str, tuple[Any, ...]] = {
    "last_error": (c_char_p,),
    "last_error_kind": (c_char_p,),
    "last_warnings": (c_char_p,),
    "load": (c_void_p, c_char_p, POINTER(Option), c_size_t),
    "model_free": (None, c_void_p),
    "model_version": (c_char_p, c_void_p),
    "tensor_count": (c_size_t, c_void_p),
    "tensor_name": (c_char_p, c_void_p, c_size_t),
    "tensor": (c_void_p, c_void_p, c_char_p),
    "tensor_unversioned": (c_void_p, c_void_p, c_char_p),
    "tensor_device": (c_int, c_void_p, c_char_p, POINTER(c_int32), POINTER(c_int32)),
    "tensor_shard": (c_int, c_void_p, c_char_p, POINTER(c_int64), POINTER(c_int64)),
    "lease_take": (c_void_p, c_void_p),
    "lease_cover": (c_int, c_void_p, c_void_p, c_int32),
    "lease_free": (None, c_void_p),
    "prepare": (c_void_p, c_void_p, POINTER(c_char_p), c_size_t, POINTER(Option), c_size_t),
    "commit": (c_int, c_void_p, c_void_p),
    "delta_free": (None, c_void_p),
    "release_staging": (c_int, c_void_p),
}


def _open_library() -> ctypes.CDLL:
    package = Path(__file__).resolve().parent
    in_wheel = package / "lib" / "libpt2kit.so.1"
    opened = ctypes.CDLL(str(in_wheel if in_wheel.exists() else package.parents[1] / in_wheel.name))
    for name, (result, *arguments) in _PROTOTYPES.items():
        function = getattr(opened, f"pt2kit_{name}")
        function.restype, function.argtypes = result, arguments
    return opened


library = _open_library()
_free_capsule = ctypes.cast(ctypes.PyDLL(str(Path(__file__).parent / "_capsule.so")).pt2kit_free_capsule, c_void_p)
_new_capsule = ctypes.PYFUNCTYPE(ctypes.py_object, c_void_p, c_char_p, c_void_p)(("PyCapsule_New", ctypes.pythonapi))
# A capsule keeps only a pointer to its name, so these live as long as the module.
_CAPSULE_NAMES = {False: b"dltensor", True: b"dltensor_versioned"}


def checked(result: int | None) -> int:
    if result is None or result == -1:
        message = library.pt2kit_last_error().decode(errors="backslashreplace")
        raise Error(message, kind=library.pt2kit_last_error_kind().decode())
    return result


def pass_on_warnings() -> None:
    for line in library.pt2kit_last_warnings().decode(errors="backslashreplace").splitlines():
        warnings.warn(line, stacklevel=3)


def capsule(tensor: int, versioned: bool) -> object:
    return _new_capsule(tensor, _CAPSULE_NAMES[versioned], _free_capsule)


def option_array(options: Mapping[str, OptionValue]) -> "ctypes.Array[Option]":
    """True is a switch, a mapping gives KEY=VALUE pairs, and a list repeats the option."""
    pairs: list[tuple[str, bytes | None]] = []
    for name, value in options.items():
        if value is None or isinstance(value, bool):
            pairs += [(name, None)] if value else []
        elif isinstance(value, Mapping):
            pairs += [(name, f"{left}={right}".encode()) for left, right in value.items()]
        elif isinstance(value, int | str | os.PathLike):
            pairs.append((name, os.fsencode(str(value) if isinstance(value, int) else value)))
        else:
            pairs += [(name, os.fsencode(item)) for item in value]
    return (Option * len(pairs))(*(Option(name.replace("_", "-").encode(), value) for name, value in pairs))
