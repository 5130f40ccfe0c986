"""The steps of scripts/gpu-check for pt2-serve: a watched load under a CUDA graph, and each engine that is installed."""

import importlib.util
import os
import subprocess
import sys
from collections.abc import Container, Iterable
from pathlib import Path

import torch
from timing import Figure, Figures
from workloads import require_bits


class Skipped(Exception):
    """The machine lacks what a step needs."""


class SmallEngine(torch.nn.Module):
    """Holds a rank's columns transposed, which are slices, and a norm plus one, which needs a reload."""

    def __init__(self, device: str) -> None:
        super().__init__()
        self.linear, self.norm = (
            torch.nn.Linear(512, 256, bias=False, device=device),
            torch.nn.RMSNorm(256, device=device),
        )
        self.requires_grad_(False)
        self.inputs = torch.ones(4, 512, device=device)

    def load_weights(self, weights: Iterable[tuple[str, torch.Tensor]]) -> None:
        for name, tensor in weights:
            self.get_parameter(name).copy_(tensor[:, 256:].T if name == "linear.weight" else tensor + 1)

    def forward(self) -> torch.Tensor:
        return self.norm(self.linear(self.inputs))

    def models(self) -> list[torch.nn.Module]:
        return [self]

    def run_forward(self) -> None:
        self()

    def reload(self, weights: Iterable[tuple[str, torch.Tensor]], layers: Container[torch.nn.Module]) -> None:
        self.load_weights(weights)

    def wait_for_device(self) -> None:
        torch.get_device_module(self.inputs.device).synchronize()


def watch(device: str) -> Figures:
    import pt2kit
    from pt2kit.serve._rank import Rank
    from pt2kit.serve._settings import Version, open_version

    state = {"linear.weight": torch.randn(512, 512), "norm.weight": torch.randn(256)}
    pt2kit.publish("watched", state)
    engine, fresh = SmallEngine(device), SmallEngine(device)
    rank = Rank(Version(**open_version("watched")[1]["channel"]), {}, engine)
    with rank.loading():
        engine.load_weights(rank.tensors(model_ties_head=False))
    rank.attach(watches_forward=True)
    if device == "cuda":
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph):
            answer = engine()
    state = {name: torch.where(torch.rand(tensor.shape) < 0.05, -tensor, tensor) for name, tensor in state.items()}
    pt2kit.publish("watched", state)
    rank.commit(rank.prepare(None))
    if device == "cuda":
        graph.replay()
    else:
        answer = engine()
    fresh.load_weights(state.items())
    require_bits({"answer": answer}, {"answer": fresh()}, "a watched load after an update")
    yield Figure(
        "a watched load gave a fresh load's bits: tensors reloaded", len(rank.answer("check", 0)["reloaded"]), at_most=1
    )


def engines(device: str) -> Figures:
    installed = [engine for engine in ("vllm", "sglang") if importlib.util.find_spec(engine)]
    if not installed:
        raise Skipped(f"{sys.executable} has neither vllm nor sglang")
    # Both engines look for outside addresses, so they get a network of their own.
    isolated = ["unshare", "--net", "--map-root-user", "sh", "-c", 'ip link set lo up && exec "$@"', "-"]
    environment = os.environ | {"VLLM_HOST_IP": "127.0.0.1", "SGLANG_HOST_IP": "127.0.0.1", "HF_HUB_OFFLINE": "1"}
    for engine in installed:
        command = [*isolated, sys.executable, __file__, engine, device]
        output = subprocess.run(command, check=True, stdout=subprocess.PIPE, text=True, env=environment).stdout
        yield Figure(f"{engine} answered as a fresh engine after an update: ms of the pause", float(output.split()[-1]))


def follow_one_step(engine: str, on_gpu: bool) -> None:
    """On a GPU the engine runs with its own defaults, so with its compiled kernels and CUDA graphs."""
    import pt2kit
    from engine_models import PROMPT, save_versions, tied_llama
    from engine_server import Server, fresh_logprobs

    old, new = save_versions(tied_llama(), Path(engine))
    pt2kit.publish(f"{engine}/channel", old, new_version="old")
    with Server(engine, f"{engine}/channel", on_gpu=on_gpu) as server:
        server.wait_for_status("old")
        server.logprobs(PROMPT)
        pt2kit.publish(f"{engine}/channel", new, new_version="new")
        status = server.wait_for_status("new")
        answer = server.logprobs(PROMPT)
    if status["reloaded"] or answer != fresh_logprobs(engine, new, PROMPT, on_gpu=on_gpu):
        raise RuntimeError(f"{engine} reloads {status['reloaded']}, or its answer {answer} is not a fresh engine's")
    print(status["pause_ms"])


if __name__ == "__main__":
    follow_one_step(sys.argv[1], sys.argv[2] == "cuda")
