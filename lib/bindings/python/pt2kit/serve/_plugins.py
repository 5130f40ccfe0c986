"""The entry points that an engine calls in each of its processes, also when it serves no channel."""

from ._settings import exported_settings, log


def register_with_vllm() -> None:
    try:
        from . import _vllm_worker
    except ImportError as error:
        if exported_settings() is not None:
            raise
        # A vLLM that lacks a hook must still serve those who only have pt2kit installed beside it.
        log.warning("this vLLM cannot load from a channel: %s", error)
    else:
        _vllm_worker.register()


def register_with_sglang() -> None:
    if (settings := exported_settings()) is not None:
        from . import _sglang_worker

        _sglang_worker.register(settings)
