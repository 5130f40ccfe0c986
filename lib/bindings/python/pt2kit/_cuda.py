"""PyTorch's current GPU and streams. Nothing here imports PyTorch or starts CUDA."""

import re
import sys
from typing import Any

from ._native import Error
from ._options import Flags

ANY_GPU = -1


def _started_cuda() -> Any:
    """`torch.cuda` if PyTorch has started CUDA, or else None."""
    cuda: Any = getattr(sys.modules.get("torch"), "cuda", None)
    return cuda if cuda is not None and cuda.is_initialized() else None


def with_current_gpu(flags: Flags) -> Flags:
    """Gives each bare `cuda` PyTorch's current device, which CUDA does not know until PyTorch has used that device."""
    # A shard goes to its rank's own GPU, though PyTorch calls GPU 0 current wherever no one has chosen another.
    if (cuda := _started_cuda()) is None or b"shard" in dict(flags):
        return flags
    index = b":%d" % cuda.current_device()
    return [
        (name, value + index if value and name in (b"device", b"place") and re.search(rb"(^|=)cuda$", value) else value)
        for name, value in flags
    ]


def current_streams(gpus: list[int]) -> list[tuple[int, int]]:
    """The handle and GPU of PyTorch's current stream on each GPU, or else of CUDA's default one."""
    cuda = _started_cuda()
    return [(0 if cuda is None else cuda.current_stream(gpu).cuda_stream, gpu) for gpu in gpus]


def handle_and_gpu(stream: Any) -> tuple[int, int]:
    if isinstance(stream, tuple) and len(stream) == 2 and all(isinstance(part, int) for part in stream):
        return stream[0], stream[1]
    if isinstance(stream, int):
        return stream, ANY_GPU
    if hasattr(stream, "cuda_stream"):
        return stream.cuda_stream, stream.device.index
    if hasattr(stream, "__cuda_stream__"):
        return stream.__cuda_stream__()[1], ANY_GPU
    raise Error(
        f"{stream!r} is not a CUDA stream: give a torch.cuda.Stream, a handle, or a pair of a handle and a GPU",
        kind="usage",
    )
