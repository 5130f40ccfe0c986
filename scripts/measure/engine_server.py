"""Starts a server of vLLM or SGLang on loopback and talks to it. The tests of tests/engines use this too."""

import contextlib
import json
import os
import signal
import socket
import subprocess
import sys
import threading
import time
import urllib.request
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, TypeVar

T = TypeVar("T")
# The flags for a CPU, on which the stand-in kernels run.
CPU_FLAGS = {
    "vllm": '--enforce-eager --max-num-batched-tokens 256 --kv-cache-memory-bytes 67108864 --kernel-config {"enable_jit_warmup":false}',
    "sglang": "--device cpu --attention-backend torch_native --sampling-backend pytorch --max-total-tokens 1024 "
    "--disable-decode-cuda-graph --disable-prefill-cuda-graph --disable-overlap-schedule --grammar-backend none "
    "--skip-server-warmup",
}
GPU_FLAGS = {"vllm": "--gpu-memory-utilization 0.2", "sglang": "--mem-fraction-static 0.2"}
_FLAGS = {
    "vllm": "--max-model-len 256 --max-num-seqs 2",
    "sglang": "--context-length 256 --max-running-requests 2 --enable-metrics",
}
_STOCK = {
    "vllm": ["-m", "vllm.entrypoints.cli.main", "serve"],
    "sglang": ["-m", "sglang.launch_server", "--model-path"],
}


class Server(contextlib.AbstractContextManager["Server"]):
    """Serves a channel through pt2-serve, or with `is_stock` a folder without it. Its output goes to the file `log`."""

    def __init__(
        self,
        engine: str,
        model: str,
        flags: Sequence[str] = (),
        *,
        is_stock: bool = False,
        options: Sequence[str] = ("--status-file", "status.json", "--interval", "0.2"),
        environment: Mapping[str, str] | None = None,
        on_gpu: bool = False,
        launcher: Sequence[str] = (sys.executable, "-m", "pt2kit.serve"),
    ) -> None:
        with socket.create_server(("127.0.0.1", 0)) as probe:
            self._port = probe.getsockname()[1]
        self.engine, self.log = engine, Path(f"{engine}-{self._port}.log").absolute()
        command = [sys.executable, *_STOCK[engine], model] if is_stock else [*launcher, engine, model, *options, "--"]
        usual = f"--host 127.0.0.1 --port {self._port} {_FLAGS[engine]} {(GPU_FLAGS if on_gpu else CPU_FLAGS)[engine]}"
        with self.log.open("w") as out:
            self.process = subprocess.Popen(
                [*command, *usual.split(), *flags],
                stdout=out,
                stderr=out,
                env={**os.environ, "VLLM_SERVER_DEV_MODE": "1", **(environment or {})},
                start_new_session=True,
            )

    def __exit__(self, *_: object) -> None:
        with contextlib.suppress(ProcessLookupError):
            os.killpg(self.process.pid, signal.SIGKILL)
        self.process.wait()

    def request(self, path: str, body: object = None) -> str:
        data = None if body is None else json.dumps(body).encode()
        request = urllib.request.Request(
            f"http://127.0.0.1:{self._port}{path}", data, {"Content-Type": "application/json"}
        )
        with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(request, timeout=300) as response:
            return str(response.read().decode())

    def wait_for(self, ask: Callable[[], T], seconds: float = 500) -> T:
        """Asks until the answer is true and no OSError."""
        deadline = time.monotonic() + seconds
        while self.process.poll() is None and time.monotonic() < deadline:
            with contextlib.suppress(OSError):
                if answer := ask():
                    return answer
            time.sleep(0.05)
        raise RuntimeError(f"the server has ended, or took too long:\n{self.log.read_text()[-6000:]}")

    def wait_until_up(self) -> None:
        self.wait_for(lambda: self.request("/v1/models"))

    def wait_for_status(self, version: str, state: str = "current") -> dict[str, Any]:
        def status() -> dict[str, Any]:
            found: dict[str, Any] = json.loads(Path("status.json").read_text())
            return found if (found["version"], found["state"]) == (version, state) else {}

        self.wait_until_up()
        return self.wait_for(status, 120)

    def logprobs(self, prompt: Sequence[int]) -> dict[int, float]:
        """The five likeliest next tokens. Tokens alone often stay the same on wrong weights."""
        if self.engine == "vllm":
            body = {
                "prompt": prompt,
                "max_tokens": 1,
                "temperature": 0,
                "logprobs": 5,
                "return_tokens_as_token_ids": True,
            }
            top = json.loads(self.request("/v1/completions", body))["choices"][0]["logprobs"]["top_logprobs"][0]
            return {int(token.removeprefix("token_id:")): value for token, value in top.items()}
        sampling = {"temperature": 0, "max_new_tokens": 1}
        body = {"input_ids": prompt, "return_logprob": True, "top_logprobs_num": 5, "sampling_params": sampling}
        top = json.loads(self.request("/generate", body))["meta_info"]["output_top_logprobs"][0]
        return {token: value for value, token, _ in top}

    def generate(self, prompt: Sequence[int], tokens: int) -> int:
        """Asks for so many tokens, and returns how many came."""
        if self.engine == "vllm":
            body: dict[str, Any] = {"prompt": prompt, "max_tokens": tokens, "ignore_eos": True}
            return int(json.loads(self.request("/v1/completions", body))["usage"]["completion_tokens"])
        body = {"input_ids": prompt, "sampling_params": {"max_new_tokens": tokens, "ignore_eos": True}}
        return int(json.loads(self.request("/generate", body))["meta_info"]["completion_tokens"])

    @contextlib.contextmanager
    def under_load(self, prompt: Sequence[int], tokens: int) -> Iterator[list[bool]]:
        """Keeps a request in flight. The list says for each request whether it got all its tokens."""
        outcomes: list[bool] = []
        stopping = threading.Event()

        def ask() -> None:
            while not stopping.is_set():
                try:
                    outcomes.append(self.generate(prompt, tokens) == tokens)
                except (OSError, KeyError, ValueError):
                    outcomes.append(False)

        thread = threading.Thread(target=ask)
        thread.start()
        try:
            yield outcomes
        finally:
            stopping.set()
            thread.join()

    def metrics(self) -> dict[str, float]:
        lines = (line.rpartition(" ") for line in self.request("/metrics").splitlines() if line.startswith("pt2kit_"))
        return {name: float(value) for name, _, value in lines}


def fresh_logprobs(
    engine: str, folder: str, prompt: Sequence[int], flags: Sequence[str] = (), on_gpu: bool = False
) -> dict[int, float]:
    """What the stock engine answers after a cold start on a folder."""
    with Server(engine, folder, flags, is_stock=True, on_gpu=on_gpu) as server:
        server.wait_until_up()
        return server.logprobs(prompt)
