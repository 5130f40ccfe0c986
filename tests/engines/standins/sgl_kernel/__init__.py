"""Stands in for SGLang's CPU kernels, of which PyPI has no build. All but one fail if they are called."""


def assign_req_to_token_pool_cpu(requests, pool, starts, ends, places, *_):
    taken = 0
    for request, start, end in zip(requests.tolist(), starts.tolist(), ends.tolist(), strict=True):
        pool[request, start:end] = places[taken : taken + end - start]
        taken += end - start


def __getattr__(name):
    if name.startswith("__"):
        raise AttributeError(name)

    def missing(*args, **kwargs):
        raise NotImplementedError(f"sgl_kernel.{name}")

    return missing
