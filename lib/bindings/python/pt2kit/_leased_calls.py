"""Makes each call of a bound model hold a lease, so that no answer comes from two versions."""

import contextlib
import copy
import functools
import inspect
import sys
import weakref
from collections.abc import Callable
from typing import Any

from ._leases import CallLease, Leases
from ._native import Error

_GRAPH_BREAK = "a model that pt2kit has bound takes a lease here; for one graph, call it inside `with weights.lease()`"


def _is_capturing() -> bool:
    """A CUDA graph is leased when it is replayed, and a lease must not end inside its capture."""
    cuda = sys.modules["torch"].cuda
    return bool(cuda.is_initialized() and cuda.is_current_stream_capturing())


class Bond:
    """A model's link to one set of weights. The link keeps neither alive."""

    def __init__(self, leases: Leases, parameter: Any = None) -> None:
        """`parameter` is any parameter of the model that lies in the weights."""
        self.leases = weakref.ref(leases)
        self._parameter = None if parameter is None else weakref.ref(parameter)
        self._address = 0 if parameter is None else parameter.data_ptr()

    def is_broken(self) -> bool:
        """`Module.to` gives the same parameter objects new memory."""
        parameter = None if self._parameter is None else self._parameter()
        return parameter is not None and parameter.data_ptr() != self._address


def _begin_leases(bonds: list[Bond]) -> contextlib.ExitStack:
    with contextlib.ExitStack() as stack:
        for bond in bonds:
            # Weights that no one refers to can take no update.
            if (leases := bond.leases()) is None or (leases.gpus and _is_capturing()):
                continue
            stack.enter_context(CallLease(leases))
            if leases.has_changed and bond.is_broken():
                raise Error(
                    "the model was moved or cast after bind, so it has missed an update; load the weights in the "
                    "dtype and on the device that serve, and bind again",
                    kind="usage",
                )
        return stack.pop_all()


def _end_leases(leases: contextlib.ExitStack) -> None:
    leases.close()


def _needs_no_lease(bonds: list[Bond]) -> bool:
    """Taking a lease breaks a compiled graph, so a trace takes none if it is for export or the caller holds them all."""
    import torch

    return torch.compiler.is_dynamo_compiling() and (
        torch.compiler.is_exporting()
        or all((leases := bond.leases()) is None or leases.is_held_on_this_thread() for bond in bonds)
    )


class _LeasedMethod:
    """Stands in for a method of one object. A copy or a pickle has its own tensors, and gets the plain method."""

    def __init__(self, method: Callable[..., Any]) -> None:
        import torch

        functools.update_wrapper(self, method)
        self.method = method
        self.bonds: list[Bond] = []
        self.begin = torch.compiler.disable(_begin_leases, reason=_GRAPH_BREAK)
        self.end = torch.compiler.disable(_end_leases, reason=_GRAPH_BREAK)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if _needs_no_lease(self.bonds):
            return self.method(*args, **kwargs)
        leases = self.begin(self.bonds)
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


class _LeasedGenerator(_LeasedMethod):
    """Holds the leases until the generator has finished, as a `generate` that streams its tokens needs."""

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        with self.begin(self.bonds):
            return (yield from self.method(*args, **kwargs))


def _lease_method(owner: Any, name: str, bond: Bond) -> None:
    method = getattr(owner, name)
    if not isinstance(method, _LeasedMethod):
        method = _LeasedGenerator(method) if inspect.isgeneratorfunction(method) else _LeasedMethod(method)
        setattr(owner, name, method)
    method.bonds = [*(other for other in method.bonds if other.leases() not in (None, bond.leases())), bond]


class _BoundLoader:
    """Stands in for the loader of a package, whose native methods cannot be replaced."""

    def __init__(self, loader: Any) -> None:
        self._loader = loader
        self.gpu: Any = None

    def __getattr__(self, name: str) -> Any:
        return getattr(self._loader, name)

    def run(self, inputs: list[Any], *args: Any, **kwargs: Any) -> Any:
        return self._loader.run(self._checked(inputs), *args, **kwargs)

    def boxed_run(self, inputs: list[Any], *args: Any, **kwargs: Any) -> Any:
        return self._loader.boxed_run(self._checked(inputs), *args, **kwargs)

    def _checked(self, inputs: list[Any]) -> list[Any]:
        for tensor in inputs if self.gpu is not None else ():
            if tensor.is_cuda and tensor.device != self.gpu:
                raise Error(
                    f"the package's input is on {tensor.device}, and its weights are on {self.gpu}; load the weights "
                    f'with device="{tensor.device}", or the package with device_index={self.gpu.index}',
                    kind="usage",
                )
        return inputs


def _bound_loader(package: Any) -> _BoundLoader:
    if not isinstance(package.loader, _BoundLoader):
        package.loader = _BoundLoader(package.loader)
    loader: _BoundLoader = package.loader
    return loader


def require_inputs_on(package: Any, gpu: Any) -> None:
    """A loaded package does not tell which GPU it runs on, but its inputs must lie there."""
    _bound_loader(package).gpu = gpu


def lease_module(module: Any, bond: Bond) -> None:
    """All the tokens of one `generate` come from one version too."""
    for name in ("forward", "generate"):
        if callable(getattr(module, name, None)):
            _lease_method(module, name, bond)


def lease_program(program: Any, bond: Bond) -> None:
    """An exported program is run through the module that it makes."""
    make_module = program.module

    @functools.wraps(make_module)
    def leased_module(*args: Any, **kwargs: Any) -> Any:
        module = make_module(*args, **kwargs)
        lease_module(module, bond)
        return module

    program.module = leased_module


def lease_package(package: Any, bond: Bond) -> None:
    for name in ("run", "boxed_run"):
        _lease_method(_bound_loader(package), name, bond)
