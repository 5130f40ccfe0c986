"""The steps of scripts/gpu-check that serve from Python: deltas, staging, leases, CUDA graphs and NCCL."""

import contextlib
import ctypes
import os
import warnings
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from timing import Figure, Figures, output_of, pt2, seconds_of
from workloads import IDS, State, export, merged, require_bits, save_lora, save_tensors, step_some, table_and_layers

LONG_KERNEL_CYCLES = 500_000_000  # About a quarter of a second.


def small_model() -> State:
    model = table_and_layers(40_000, 3)
    model.register_buffer("empty", torch.zeros(0, 4, dtype=torch.bfloat16))
    export(model, (IDS,), "small.pt2")
    return dict(model.state_dict())


def load(device: str) -> tuple[Any, State]:
    import pt2kit

    weights = pt2kit.load("small.pt2", device=device)
    return weights, {name: torch.from_dlpack(tensor) for name, tensor in weights.items()}


def context_after_loading() -> int | None:
    import pt2kit

    pt2kit.load("small.pt2", device="cuda")
    context = ctypes.c_void_p()
    ctypes.CDLL("libcuda.so.1").cuCtxGetCurrent(ctypes.byref(context))
    return context.value


def deltas(device: str) -> Figures:
    state = small_model()
    weights, live = load(device)
    assert {tensor.device.type for tensor in live.values()} == {device}
    require_bits(live, state, "the load")
    step_some(state)
    save_tensors(state, "small-stepped.st")
    output_of(pt2("make-delta small.pt2 small-stepped.st -o small-packed.st"))
    seconds = seconds_of(lambda: weights.apply_delta("small-packed.st"))
    require_bits(live, state, "a packed delta")
    yield Figure("a packed delta gave PyTorch's bits: ms", seconds * 1e3)
    for dtype in (torch.bfloat16, torch.float32):
        state |= merged(state, save_lora({name: state[name] for name in ("1.weight", "3.weight")}, "small-lora", dtype))
        seconds = seconds_of(lambda: weights.apply_delta("small-lora", allow="second-adapter"))
        require_bits(live, state, "a LoRA")
        yield Figure(f"a LoRA in {dtype} gave PyTorch's bits: ms", seconds * 1e3)
    if device == "cuda":
        context = ThreadPoolExecutor().submit(context_after_loading).result()
        yield Figure("contexts that a load left in a new thread", context is not None, at_most=0)


def spill(device: str) -> Figures:
    """A delta waits in pinned memory while the server holds nearly all of the GPU, and on the GPU afterwards."""
    state = small_model()
    weights, live = load(device)
    taken = torch.empty(
        torch.cuda.mem_get_info()[0] - (200 << 20) if device == "cuda" else 0, dtype=torch.uint8, device=device
    )
    for where, should_spill in (("a full GPU", device == "cuda"), ("the GPU, freed again", False)):
        state = {name: torch.randn_like(tensor) for name, tensor in state.items()}
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            prepared = weights.prepare(state)
        seconds = seconds_of(partial(weights.commit, prepared))
        require_bits(live, state, where)
        has_spilled = any("pinned host memory" in str(warning.message) for warning in caught)
        detail = f"the commit took {seconds * 1e3:.3g} ms"
        yield Figure(f"{where}: deltas staged in the wrong memory", has_spilled != should_spill, detail, at_most=0)
        taken = taken.new_empty(0)
        torch.cuda.empty_cache()


class SlowReader:
    """Reads one value, keeps its stream busy, and reads another that every delta sets to the same."""

    def __init__(self, device: str) -> None:
        # Streams that share a hardware queue run in order, which would hide the race.
        os.environ["CUDA_DEVICE_MAX_CONNECTIONS"] = "32"
        small_model()
        self.weights, self.live = load(device)
        self.stream = torch.cuda.Stream() if device == "cuda" else None
        self.answer = torch.zeros(2, dtype=torch.bfloat16, device=device)
        self.value = 0
        self.weights.commit(self.next_delta())
        self.read()  # Loads its kernels.
        self.finish()

    def next_delta(self) -> Any:
        self.value += 1
        save_tensors({name: torch.full((2048,), float(self.value)) for name in ("1.bias", "2.bias")}, "biases.st")
        return self.weights.prepare("biases.st")

    def read(self) -> None:
        self.answer[0].copy_(self.live["1.bias"][0])
        if self.stream is not None:
            torch.cuda._sleep(LONG_KERNEL_CYCLES)
        self.answer[1].copy_(self.live["2.bias"][0])

    def finish(self) -> None:
        if self.stream is not None:
            torch.cuda.synchronize()

    def old_values(self, read: Callable[[], None], streams: tuple[()] | None) -> int:
        """How many of the two values were those of the lease's own time, with a commit right after it."""
        delta = self.next_delta()
        on_stream = contextlib.nullcontext() if self.stream is None else torch.cuda.stream(self.stream)
        with on_stream, self.weights.lease(streams):
            read()
        if self.stream is not None and self.stream.query():
            raise RuntimeError("the reader's work had finished when its lease ended, so the lease waited for it")
        self.weights.commit(delta)
        self.finish()
        return int((self.answer == self.value - 1).sum())

    def race(self, what: str, read: Callable[[], None]) -> Figures:
        yield Figure(f"{what}: values that a later commit spoilt", 2 - self.old_values(read, None), at_most=0)
        if self.stream is not None:
            yield Figure(f"{what}: the same with no stream covered", 2 - self.old_values(read, ()), at_least=1)


def leases(device: str) -> Figures:
    reader = SlowReader(device)
    yield from reader.race("queued work", reader.read)


def graph(device: str) -> Figures:
    if device != "cuda":
        yield Figure("CUDA graphs", float("nan"), "not rehearsed: they need a GPU")
        return
    reader, captured = SlowReader(device), torch.cuda.CUDAGraph()
    with torch.cuda.graph(captured), reader.weights.lease():
        reader.read()
        # A server's other threads must not spoil its capture.
        ThreadPoolExecutor().submit(reader.weights.prepare, "biases.st").result()
    yield from reader.race("a CUDA graph's replay", captured.replay)


def nccl(device: str) -> Figures:
    from pt2kit.distributed import ShardedWeights

    os.environ |= {"GLOO_SOCKET_IFNAME": "lo", "NCCL_SOCKET_IFNAME": "lo"}
    state, backend = small_model(), "nccl" if device == "cuda" else "gloo"
    dist.init_process_group(backend, init_method=Path("rendezvous").resolve().as_uri(), rank=0, world_size=1)
    weights = ShardedWeights("small.pt2", device=device, timeout=20)
    rows, values = torch.tensor([39_999, 4]), torch.randn(2, 128)
    save_tensors({"0.weight.rows": rows, "0.weight.values": values}, "small-rows.st")
    state["0.weight"][rows] = values.bfloat16()
    seconds = seconds_of(lambda: weights.apply_delta("small-rows.st"))
    table = weights.tables["0.weight"].full_tensor()
    dist.all_reduce(table)
    require_bits({"0.weight": table}, {"0.weight": state["0.weight"]}, "rows on one rank")
    dist.destroy_process_group()
    yield Figure(f"a sharded delta with one rank on {backend}: ms", seconds * 1e3)
