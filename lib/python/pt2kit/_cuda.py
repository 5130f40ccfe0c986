"""What the caller's CUDA state means for a load or a lease. Nothing here imports PyTorch or starts CUDA."""

import sys
from typing import Any

from ._native import Error

ANY_GPU = -1


def _started_torch_cuda() -> Any:
    cuda = getattr(sys.modules.get("torch"), "cuda", None)
    return cuda if cuda is not None and cuda.is_initialized() else None


def with_current_gpu(device: object) -> str:
    """PyTorch may have a current device that it has not yet told CUDA of, so it is asked first."""
    cuda = _started_torch_cuda()
    return f"cuda:{cuda.current_device()}" if cuda is not None and str(device) == "cuda" else str(device)


def current_streams(gpus: list[int]) -> list[tuple[int, int]]:
    """The handle and GPU of PyTorch's current stream on each GPU, or else of CUDA's default one."""
    cuda = _started_torch_cuda()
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
    raise Error(f"{stream!r} is not a CUDA stream: give a torch.cuda.Stream, a handle, or a pair of a handle and a GPU")
