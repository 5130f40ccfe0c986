"""Makes each call of a bound model hold a lease, so that no answer comes from two versions."""

import contextlib
import copy
import functools
import sys
import weakref
from collections.abc import Callable
from typing import Any

from ._leases import Lease, Leases

_GRAPH_BREAK = "a model that pt2kit has bound takes a lease here; for one graph, call it inside `with weights.lease()`"


def _is_capturing() -> bool:
    """A CUDA graph is leased when it is replayed, and a lease must not end inside its capture."""
    cuda = sys.modules["torch"].cuda
    return bool(cuda.is_initialized() and cuda.is_current_stream_capturing())


def _begin_leases(owners: list["weakref.ref[Leases]"]) -> contextlib.ExitStack:
    with contextlib.ExitStack() as stack:
        for owner in owners:
            # Weights that no one refers to can take no update.
            if (leases := owner()) is not None and not (leases.gpus and _is_capturing()):
                stack.enter_context(Lease(leases, is_one_call=True))
        return stack.pop_all()


def _end_leases(leases: contextlib.ExitStack) -> None:
    leases.close()


def _needs_no_lease(owners: list["weakref.ref[Leases]"]) -> bool:
    """Taking a lease breaks a compiled graph, so a trace takes none if it is for export or the caller holds them all."""
    import torch

    return torch.compiler.is_dynamo_compiling() and (
        torch.compiler.is_exporting()
        or all((leases := owner()) is None or leases.is_held_on_this_thread() for owner in owners)
    )


class _LeasedMethod:
    """Stands in for a method of one object. A copy or a pickle of the object, which has its own tensors, has the plain one."""

    def __init__(self, method: Callable[..., Any]) -> None:
        import torch

        functools.update_wrapper(self, method)
        self.method = method
        self.owners: list[weakref.ref[Leases]] = []
        self.begin = torch.compiler.disable(_begin_leases, reason=_GRAPH_BREAK)
        self.end = torch.compiler.disable(_end_leases, reason=_GRAPH_BREAK)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if _needs_no_lease(self.owners):
            return self.method(*args, **kwargs)
        leases = self.begin(self.owners)
        try:
            return self.method(*args, **kwargs)
        finally:
            self.end(leases)

    @property
    def __code__(self) -> Any:
        """torch.export reads the names of a module's arguments from this."""
        return self.method.__code__

    def __deepcopy__(self, memo: dict[int, Any]) -> Callable[..., Any]:
        return copy.deepcopy(self.method, memo)

    def __reduce__(self) -> str | tuple[Any, ...]:
        return self.method.__reduce__()


def _lease_method(owner: Any, name: str, leases: Leases) -> None:
    method = getattr(owner, name)
    if not isinstance(method, _LeasedMethod):
        method = _LeasedMethod(method)
        setattr(owner, name, method)
    method.owners = [*(other for other in method.owners if other() not in (None, leases)), weakref.ref(leases)]


class _LeasedLoader:
    """Stands in for the loader of a package, whose native methods cannot be replaced."""

    def __init__(self, loader: Any) -> None:
        self._loader = loader

    def __getattr__(self, name: str) -> Any:
        return getattr(self._loader, name)


def lease_module(module: Any, leases: Leases) -> None:
    """All the tokens of one `generate` come from one version too."""
    for name in ("forward", "generate"):
        if callable(getattr(module, name, None)):
            _lease_method(module, name, leases)


def lease_program(program: Any, leases: Leases) -> None:
    """An exported program is run through the module that it makes."""
    make_module, owner = program.module, weakref.ref(leases)

    @functools.wraps(make_module)
    def leased_module(*args: Any, **kwargs: Any) -> Any:
        module = make_module(*args, **kwargs)
        if (live := owner()) is not None:
            lease_module(module, live)
        return module

    program.module = leased_module


def lease_package(package: Any, leases: Leases) -> None:
    if not isinstance(package.loader, _LeasedLoader):
        package.loader = _LeasedLoader(package.loader)
    for name in ("run", "boxed_run"):
        _lease_method(package.loader, name, leases)
