"""A channel's tensors as an engine's loader gets them: only the parts that it uses are read."""

import math
import mmap
from typing import NamedTuple

import torch

from .._native import Error, core
from ._settings import Version, open_version


class Stored(NamedTuple):
    """One tensor of the channel. `is_implied` says that the channel records it only as a tie to another name."""

    name: str
    dtype: torch.dtype
    shape: tuple[int, ...]
    is_implied: bool

    @property
    def elements(self) -> int:
        return math.prod(self.shape)

    def blank(self) -> torch.Tensor:
        """A tensor of this form, which takes host memory only where it is written and gives all of that back."""
        if not self.elements:
            return torch.empty(self.shape, dtype=self.dtype, device="cpu")
        pages = mmap.mmap(-1, self.elements * self.dtype.itemsize, flags=mmap.MAP_PRIVATE)
        return torch.frombuffer(pages, dtype=self.dtype).view(self.shape)


class Reader:
    """One version of a channel, opened once."""

    def __init__(self, channel: str, entry: int) -> None:
        self._handle, description = open_version(channel, entry)
        self.version = Version(**description["channel"])
        self.tensors: list[Stored] = []
        for item in description["tensors"]:
            dtype = getattr(torch, item["dtype"], None)
            if not isinstance(dtype, torch.dtype):
                raise Error(f"{item['name']} is {item['dtype']}, which this PyTorch lacks", kind="refused")
            self.tensors.append(Stored(item["name"], dtype, tuple(item["shape"]), item["implied"]))

    def read(self, index: int, elements: range, storage: torch.UntypedStorage) -> None:
        """Reads some elements of a tensor to their place in the memory for all of it."""
        offset = elements.start * self.tensors[index].dtype.itemsize
        if elements:
            out = storage.data_ptr() + offset
            core.reader_read(self._handle, index, elements.start, len(elements), out, storage.nbytes() - offset)


class LazyTensor:
    """Knows which elements of one blank tensor have been read from the channel."""

    def __init__(self, reader: Reader, index: int) -> None:
        self._reader, self._index = reader, index
        self.stored = reader.tensors[index]
        self.filled = range(0)

    def fill(self, storage: torch.UntypedStorage, first_byte: int, last_byte: int) -> None:
        item_bytes = self.stored.dtype.itemsize
        first, end = first_byte // item_bytes, last_byte // item_bytes + 1
        have = self.filled or range(first, first)
        # What was read before is not read again, since the engine may have changed it in place.
        self._reader.read(self._index, range(first, have.start), storage)
        self._reader.read(self._index, range(have.stop, end), storage)
        self.filled = range(min(first, have.start), max(end, have.stop))
