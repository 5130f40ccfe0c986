"""Starts SGLang's server, and follows the channel in it."""

import contextlib
import json
import os
from collections.abc import AsyncIterator, Sequence
from typing import Any

from sglang.launch_server import run_server
from sglang.srt.arg_groups.model_override_base import resolving_view
from sglang.srt.managers import io_struct
from sglang.srt.plugins import load_plugins
from sglang.srt.server_args import prepare_server_args
from sglang.srt.utils import kill_process_tree

from .._native import Error
from .._votes import raise_failures
from ._settings import Settings
from ._updater import Reply, Updater


class _Server:
    def __init__(self, manager: Any) -> None:
        self._manager = manager

    async def ask_ranks(self, step: str, entry: int) -> Sequence[Reply]:
        self._manager.auto_create_handle_loop()
        request = io_struct.RpcReqInput(method="pt2kit", parameters={"step": step, "entry": entry})
        replies = [reply for out in await self._manager.rpc_communicator(request) for reply in json.loads(out.message)]
        if step == "commit" and self._manager.mm_processor is not None:
            self._manager.mm_processor.clear_preprocess_cache()
        return replies

    async def is_paused(self) -> bool:
        return bool(self._manager.is_pause)

    async def pause(self) -> None:
        await self._manager.pause_generation(io_struct.PauseGenerationReqInput(mode="retract"))
        replies = await self.ask_ranks("flush", 0)
        raise_failures("pause", [reply.get("error") for reply in replies])
        if not all(reply["ok"] for reply in replies):
            raise Error("SGLang could not clear its prefix cache", kind="conflict")

    async def set_version(self, version: str) -> None:
        request = io_struct.UpdateWeightVersionReqInput(new_version=version, abort_all_requests=False)
        await self._manager.update_weight_version(request)

    async def resume(self) -> None:
        await self._manager.continue_generation(io_struct.ContinueGenerationReqInput(torch_empty_cache=False))


def _check_arguments(arguments: Any, folder: str) -> None:
    is_elsewhere = arguments.use_ray or arguments.grpc_mode or arguments.encoder_only
    has_outside_cache = arguments.hicache_storage_backend or arguments.enable_lmcache or arguments.enable_flexkv
    for is_set, cause in (
        (
            has_outside_cache or arguments.disaggregation_mode != "null",
            "a cache that it shares with other servers would keep results of the old weights",
        ),
        (
            arguments.model_path != folder or arguments.load_format != "auto",
            "the channel gives the model and its format",
        ),
        (
            arguments.enable_eplb or arguments.elastic_ep_backend,
            "balancing or scaling experts moves weights between ranks",
        ),
        (arguments.cpu_offload_gb or arguments.offload_group_size > 0, "offloading moves weights while it serves"),
        (
            arguments.startup_weight_load_mode != "serial" or arguments.weight_cache_mode != "off",
            "it would not load the weights where pt2kit can watch",
        ),
        (arguments.tokenizer_worker_num > 1, "the follower needs the one tokenizer worker"),
        (
            is_elsewhere or os.environ.get("SGLANG_RUST_SERVER", "0") != "0",
            "only its Python HTTP server runs the follower",
        ),
    ):
        if is_set:
            raise Error(f"this SGLang cannot serve a channel: {cause}", kind="usage")


def run(settings: Settings, folder: str, flags: Sequence[str]) -> None:
    if "SGLANG_PLUGINS" in os.environ:
        os.environ["SGLANG_PLUGINS"] += ",pt2kit"
    load_plugins()
    arguments = prepare_server_args(["--model-path", folder, *flags])
    _check_arguments(resolving_view(arguments), folder)
    arguments.resolve_once()

    from sglang.srt.entrypoints import http_server

    lifespan = http_server.app.router.lifespan_context

    @contextlib.asynccontextmanager
    async def following(app: object) -> AsyncIterator[Any]:
        updater = Updater(settings, _Server(http_server._global_state.tokenizer_manager))
        await updater.start()
        async with lifespan(app) as state:
            yield state
            await updater.stop()

    http_server.app.router.lifespan_context = following
    try:
        run_server(arguments)
    finally:
        kill_process_tree(os.getpid(), include_parent=False)
