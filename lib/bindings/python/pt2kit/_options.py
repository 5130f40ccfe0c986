"""The types of keywords, and their conversion to the library's options.

A function that takes the library's options begins with `given = locals()`, or passes `locals()` on at once. Each keyword
then stands only in its signature.
"""

from collections.abc import Callable, Iterable, Mapping
from typing import Any

from ._native import StrPath, c_text

Texts = str | Iterable[str]
Pairs = Mapping[str, object] | Texts  # A text is "KEY=VALUE".
Version = str | int | None
Size = int | str | None  # Bytes, or a text such as "5GB".
Duration = float | str | None  # Seconds, or a text such as "10m".
Progress = Callable[[int, int], object] | None
Report = dict[str, Any]

OptionValue = StrPath | bool | int | float | Iterable[StrPath] | Mapping[str, object] | None
Flags = list[tuple[bytes, bytes | None]]


def without(given: Mapping[str, Any], *names: str) -> dict[str, Any]:
    """The arguments of a call, apart from `self` and `names`."""
    return {name: value for name, value in given.items() if name != "self" and name not in names}


def option_list(options: Mapping[str, OptionValue]) -> Flags:
    """True is a switch, a mapping gives KEY=VALUE pairs, and a list repeats the option."""
    pairs: list[tuple[str, bytes | None]] = []
    for name, value in options.items():
        if value is None or isinstance(value, bool):
            pairs += [(name, None)] if value else []
        elif name in ("dtype", "device"):  # Either may be PyTorch's object.
            pairs.append((name, c_text(str(value).removeprefix("torch."), name)))
        elif isinstance(value, Mapping):
            pairs += [(name, c_text(f"{left}={right}", name)) for left, right in value.items()]
        elif isinstance(value, Iterable) and not isinstance(value, str | bytes):
            pairs += [(name, c_text(item, name)) for item in value]
        else:
            pairs.append((name, c_text(value, name)))
    return [(name.replace("_", "-").encode(), value) for name, value in pairs]
