"""Loads a PT2 archive's weights once, and updates them while they serve. See `man pt2kit`."""

from ._binding import bind
from ._native import Error
from ._weights import PreparedDelta, Tensor, Weights, load

__all__ = ["Error", "PreparedDelta", "Tensor", "Weights", "bind", "load"]
