"""The CUDA streams that a lease covers. Nothing here imports PyTorch or starts CUDA."""

import sys
from typing import Any

from ._native import Error

ANY_GPU = -1


def current_streams(gpus: list[int]) -> list[tuple[int, int]]:
    """The handle and GPU of PyTorch's current stream on each GPU, or else of CUDA's default one."""
    cuda: Any = getattr(sys.modules.get("torch"), "cuda", None)
    has_started = cuda is not None and cuda.is_initialized()
    return [(cuda.current_stream(gpu).cuda_stream if has_started else 0, gpu) for gpu in gpus]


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
