"""Exact, fast delivery of PyTorch weights from trainers to servers. See `man pt2-python`."""

from ._binding import bind
from ._channels import prune, publish, pull, status, tag
from ._commands import apply_delta, benchmark, diff, externalize, extract, inspect, make_delta, materialize, run, verify
from ._following import Follower
from ._native import Error, core
from ._publisher import Publisher
from ._slices import Slice, attach
from ._weights import PreparedDelta, Tensor, Weights, load

__version__: str = core.version()

__all__ = [
    "Error",
    "Follower",
    "PreparedDelta",
    "Publisher",
    "Slice",
    "Tensor",
    "Weights",
    "apply_delta",
    "attach",
    "benchmark",
    "bind",
    "diff",
    "externalize",
    "extract",
    "inspect",
    "load",
    "make_delta",
    "materialize",
    "prune",
    "publish",
    "pull",
    "run",
    "status",
    "tag",
    "verify",
]
