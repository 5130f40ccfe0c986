"""Weights in the caller's own memory."""

import operator
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from ._loans import Loans, Source, Sources, exported, shareable
from ._native import Error, Handle, StrPath, c_text, core, pass_on_warnings
from ._options import Pairs, Texts, Version, option_list, without
from ._weights import Attached, Weights


@dataclass(frozen=True, eq=False)
class Slice:
    """Memory for one box of a weight. `view` has the box's shape, and `origin` says where the box begins."""

    view: Any
    origin: Sequence[int]


def _native_slice(name: str, given: Any) -> tuple[bytes, object, list[int]]:
    view = given.view if isinstance(given, Slice) else given
    if not hasattr(view, "__dlpack__"):
        raise TypeError(f"{name}: pass a tensor, a Slice or a list of slices, and not a {type(view).__name__}")
    if hasattr(view, "is_conj") and (view.is_conj() or view.is_neg()):
        raise Error(f"{name}: its memory holds the conjugates or negatives of its values", kind="refused")
    if isinstance(given, Slice) and not hasattr(given.origin, "__iter__"):
        raise TypeError(f"{name}: the origin must be a tuple, with one number for each axis")
    origin = [operator.index(number) for number in given.origin] if isinstance(given, Slice) else []
    if isinstance(given, Slice) and len(origin) != len(view.shape):
        raise Error(f"{name}: the origin {origin} needs one number for each of {len(view.shape)} axes", kind="usage")
    return c_text(name, "a tensor's name"), exported(name, view), origin


def attach(
    source: Source,
    slices: Mapping[str, Any],
    weights: Sources = (),
    *,
    zeros: Texts = (),
    new_version: Version = None,
    allow: Texts = (),
    allow_nan: bool = False,
    strict: bool = False,
    saturate: bool = False,
    recipe: str | None = None,
    rename: Pairs = (),
    rename_regex: Pairs = (),
    map: StrPath | None = None,
    only: Texts = (),
    exclude: Texts = (),
    key: str | None = None,
    tie: Pairs = (),
    model: str | None = None,
    no_verify: bool = False,
    threads: int | None = None,
) -> Weights:
    """Fills the caller's own memory from an archive, a checkpoint or a channel, and keeps it current from then on.

    Each of the source's names maps to a tensor, a `Slice`, or a list of slices. A name that is not given costs nothing.
    """
    options = without(locals(), "source", "slices")
    for name, parts in slices.items():
        if isinstance(parts, list | tuple) and not parts:
            raise Error(f"{name}: its list of slices is empty; leave the name out", kind="usage")
    given = [
        (name, part)
        for name, parts in slices.items()
        for part in (parts if isinstance(parts, list | tuple) else [parts])
    ]
    native = [_native_slice(name, part) for name, part in given]
    loans = Loans()
    flags = option_list(options | {"weights": loans.paths(weights)})
    handle = Handle(core.attach(c_text(loans.path(source), "the source"), native, flags), kept=native)
    pass_on_warnings()
    attached: dict[bytes, list[Attached]] = {}
    for name, part in given:
        view = shareable(name, part.view if isinstance(part, Slice) else part)
        attached.setdefault(c_text(name, "a name"), []).append(Attached(view, isinstance(part, Slice)))
    return Weights(handle, source, attached)
