"""Starts vLLM's server, and follows the channel in it."""

import importlib.metadata
import os
import sys
from collections.abc import Sequence
from typing import Any

from .._native import Error
from ._settings import VARIABLE, Settings, exported_settings, start_logging
from ._updater import Reply, Updater


class _Server:
    def __init__(self, client: Any) -> None:
        self._client = client

    async def ask_ranks(self, step: str, entry: int) -> Sequence[Reply]:
        # `collective_rpc` of the client would return only the replies of the first data-parallel engine.
        call = ("collective_rpc", "answer_pt2kit", None, (step, entry), None)
        return [reply for replies in await self._client.engine_core.call_utility_all_async(*call) for reply in replies]

    async def is_paused(self) -> bool:
        return bool(await self._client.is_paused())

    async def pause(self) -> None:
        # `pause_generation` of the client does the same, and then sleeps for 20 ms.
        await self._client.engine_core.pause_generation_async("keep", True)

    async def set_version(self, version: str) -> None:
        await self._client.update_weight_version(version)

    async def resume(self) -> None:
        await self._client.resume_generation()


class FollowerPlugin:
    """An endpoint plugin with no routes, for the hooks that it gets in the server's event loop."""

    name = "pt2kit"
    required_tasks = None
    _updater: Updater | None = None

    def attach_router(self, app: object) -> None:
        pass

    async def init_state(self, engine_client: Any, state: object, args: object) -> None:
        settings = exported_settings()
        if settings is None or engine_client is None:
            return
        config = engine_client.vllm_config
        # A trainer that names the versions takes the follower's place. Of several API servers, the first follows.
        if config.weight_transfer_config is None and config.parallel_config._api_process_rank <= 0:
            start_logging()
            self._updater = Updater(settings, _Server(engine_client))

    async def start(self, state: object) -> None:
        if self._updater is not None:
            await self._updater.start()

    async def stop(self, state: object) -> None:
        if self._updater is not None:
            await self._updater.stop()


def _add_to_list(variable: str, names: Sequence[str]) -> None:
    os.environ[variable] = ",".join(dict.fromkeys(filter(None, [*os.environ.get(variable, "").split(","), *names])))


def run(settings: Settings, folder: str, flags: Sequence[str]) -> None:
    given = {flag.partition("=")[0].replace("_", "-") for flag in flags}
    for flag in sorted(given & {"--grpc", "--load-format", "--model"}):
        raise Error(f"vLLM's {flag} cannot be used with a channel", kind="usage")
    if os.environ.get("VLLM_USE_RUST_FRONTEND", "0") != "0":
        raise Error("vLLM's Rust frontend runs no follower; unset VLLM_USE_RUST_FRONTEND", kind="usage")
    # vLLM loads an endpoint plugin only if this list names it, and then loads no other plugin that the list lacks.
    if "VLLM_PLUGINS" not in os.environ:
        points = [point for package in importlib.metadata.distributions() for point in package.entry_points]
        groups = {point.group for point in points if point.group.startswith("vllm")} - {"vllm.endpoint_plugins"}
        _add_to_list("VLLM_PLUGINS", [point.name for point in points if point.group in groups])
    _add_to_list("VLLM_PLUGINS", ["pt2kit"])
    _add_to_list("VLLM_RAY_EXTRA_ENV_VARS_TO_COPY", [VARIABLE])

    from vllm.entrypoints.cli.main import main

    sys.argv = ["vllm", "serve", folder, "--load-format", "pt2kit", *flags]
    main()
