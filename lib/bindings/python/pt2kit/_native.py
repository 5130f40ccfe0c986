"""The C interface through ctypes, which releases the GIL for the length of each call."""

import ctypes
import os
import threading
import warnings
from collections.abc import Iterable, Mapping
from ctypes import POINTER, c_bool, c_char_p, c_int, c_int32, c_int64, c_size_t, c_void_p, py_object
from pathlib import Path
from typing import Any, NoReturn, TypeVar

T = TypeVar("T")
StrPath = str | os.PathLike[str]
OptionValue = StrPath | bool | int | float | Iterable[StrPath] | Mapping[str, str] | None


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
    "model_version": (c_char_p, c_void_p),
    "model_modified": (c_int, c_void_p),
    "tensor_count": (c_size_t, c_void_p),
    "tensor_name": (c_char_p, c_void_p, c_size_t),
    "tensor_device": (c_int, c_void_p, c_char_p, POINTER(c_int32), POINTER(c_int32)),
    "tensor_shard": (c_int, c_void_p, c_char_p, POINTER(c_int64), POINTER(c_int64)),
    "lease_cover": (c_int, c_void_p, c_void_p, c_int32),
    "release_staging": (c_int, c_void_p),
    "delta_version": (c_char_p, c_void_p),
    "loan_path": (c_char_p, c_void_p),
}
# Those of capsule.cpp.
_GUARDED_PROTOTYPES: dict[str, tuple[Any, ...]] = {
    "python_run": (py_object, c_bool, c_char_p, POINTER(Option), c_size_t, c_bool, py_object),
    "python_lend": (py_object, POINTER(c_char_p), POINTER(c_void_p), c_size_t),
    "python_load": (py_object, c_bool, c_char_p, POINTER(Option), c_size_t),
    "python_prepare": (py_object, c_bool, c_void_p, POINTER(c_char_p), c_size_t, POINTER(Option), c_size_t),
    "python_prepare_pull": (py_object, c_bool, c_void_p, c_char_p, POINTER(Option), c_size_t),
    "python_pull": (c_int, c_bool, c_void_p, c_char_p, POINTER(Option), c_size_t),
    "python_publisher_open": (py_object, c_char_p, POINTER(Option), c_size_t),
    "python_publish": (py_object, c_bool, c_void_p, POINTER(Option), c_size_t, c_bool, py_object),
    "python_commit": (c_int, c_bool, c_void_p, c_void_p),
    "python_lease_take": (py_object, c_bool, c_void_p),
    "python_lease_try": (py_object, c_void_p),
    "python_tensor": (py_object, c_void_p, c_char_p, c_bool),
}


def _declared(opened: ctypes.CDLL, prototypes: Mapping[str, tuple[Any, ...]]) -> ctypes.CDLL:
    for name, (result, *arguments) in prototypes.items():
        function = getattr(opened, f"pt2kit_{name}")
        function.restype, function.argtypes = result, arguments
    return opened


_PACKAGE = Path(__file__).resolve().parent
_IN_WHEEL = _PACKAGE / "lib" / "libpt2kit.so.1"
library = _declared(
    ctypes.CDLL(str(_IN_WHEEL if _IN_WHEEL.exists() else _PACKAGE.parents[1] / _IN_WHEEL.name)), _PROTOTYPES
)
guarded = _declared(ctypes.PyDLL(str(_PACKAGE / "_capsule.so")), _GUARDED_PROTOTYPES)
pointer_in = ctypes.PYFUNCTYPE(c_void_p, py_object, c_char_p)(("PyCapsule_GetPointer", ctypes.pythonapi))


def checked(result: T | None) -> T:
    if result is None or result == -1:
        message = library.pt2kit_last_error().decode(errors="backslashreplace")
        raise Error(message, kind=library.pt2kit_last_error_kind().decode())
    return result


def is_main_thread() -> bool:
    return threading.get_ident() == threading.main_thread().ident


class Handle:
    """A native object, which is freed with the last reference to this."""

    def __init__(self, capsule: object) -> None:
        self._capsule = checked(capsule)
        self.pointer: int = pointer_in(capsule, None)

    def __reduce__(self) -> NoReturn:
        raise TypeError(
            "live weights belong to one process, and cannot be pickled or deep-copied; torch.from_dlpack(tensor).clone() makes a copy"
        )


def pass_on_warnings() -> None:
    for line in library.pt2kit_last_warnings().decode(errors="backslashreplace").splitlines():
        warnings.warn(line, stacklevel=3)


def c_text(value: object, what: str) -> bytes:
    if isinstance(value, int | float):
        value = str(value)
    if not isinstance(value, str | bytes | os.PathLike):
        raise TypeError(f"{what} cannot be a {type(value).__name__}")
    text = os.fsencode(value)
    if b"\0" in text:
        raise Error(f"{what} holds a null character", kind="usage")
    return text


def option_array(options: Mapping[str, OptionValue]) -> "ctypes.Array[Option]":
    """True is a switch, a mapping gives KEY=VALUE pairs, and a list repeats the option."""
    pairs: list[tuple[str, bytes | None]] = []
    for name, value in options.items():
        if value is None or isinstance(value, bool):
            pairs += [(name, None)] if value else []
        elif isinstance(value, Mapping):
            pairs += [(name, c_text(f"{left}={right}", name)) for left, right in value.items()]
        elif isinstance(value, Iterable) and not isinstance(value, str | bytes):
            pairs += [(name, c_text(item, name)) for item in value]
        else:
            pairs.append((name, c_text(value, name)))
    return (Option * len(pairs))(*(Option(name.replace("_", "-").encode(), value) for name, value in pairs))
