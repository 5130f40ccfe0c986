"""The extension module, and its errors and warnings. Every long call releases the GIL."""

import importlib
import os
import threading
import warnings
from typing import Any, NoReturn

from ._messages import with_keywords

core: Any = importlib.import_module("._core", __package__)

StrPath = str | os.PathLike[str]


class Error(Exception):
    """Bad input, a refusal or a failure. The weights are as they were, unless its kind is "broken".

    `kind` is a word such as "not_found" or "wrong_base". `man pt2` lists them.
    """

    def __init__(self, *args: object, kind: str = "invalid") -> None:
        super().__init__(*args)
        self.kind = kind


def _raise_error(message: bytes, kind: bytes) -> NoReturn:
    raise Error(with_keywords(message.decode(errors="backslashreplace")), kind=kind.decode())


def _is_main_thread() -> bool:
    return threading.get_ident() == threading.main_thread().ident


core.set_up(_raise_error, _is_main_thread)


class Handle:
    """Owns a native object, and frees it with the last reference. `kept` lives as long."""

    def __init__(self, capsule: object, kept: object = None) -> None:
        self.capsule, self._kept = capsule, kept

    def __reduce__(self) -> NoReturn:
        raise TypeError(
            "live weights belong to one process, and cannot be pickled or deep-copied; torch.from_dlpack(tensor).clone() makes a copy"
        )


def pass_on_warnings() -> None:
    for line in core.last_warnings().decode(errors="backslashreplace").splitlines():
        warnings.warn(with_keywords(line), stacklevel=3)


def c_text(value: object, what: str) -> bytes:
    if isinstance(value, int | float):
        value = str(value)
    if not isinstance(value, str | bytes | os.PathLike):
        raise TypeError(f"{what} cannot be a {type(value).__name__}")
    text = os.fsencode(value)
    if b"\0" in text:
        raise Error(f"{what} holds a null character", kind="usage")
    return text
