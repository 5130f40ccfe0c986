"""Digests of whole storages, computed where they lie."""

import functools

import torch

_CHUNK_WORDS = 1 << 18


@functools.cache
def _factors(device: torch.device) -> torch.Tensor:
    generator = torch.Generator().manual_seed(0)
    return torch.randint(-(2**63), 2**63 - 1, (_CHUNK_WORDS,), generator=generator, device="cpu").to(device)


def digest(storage: torch.UntypedStorage) -> list[int]:
    """The digest of a storage has a sum for each chunk: the chunk's 32-bit words times random 64-bit factors.

    A digest misses at most one change in 2**32.
    """
    data = torch.empty(0, dtype=torch.uint8, device=storage.device).set_(storage)
    aligned = len(data) // 4 * 4
    chunks = [*data[:aligned].view(torch.int32).split(_CHUNK_WORDS), data[aligned:]]
    factors = _factors(storage.device)
    sums: list[int] = torch.stack([(chunk * factors[: len(chunk)]).sum() for chunk in chunks]).tolist()
    return sums
