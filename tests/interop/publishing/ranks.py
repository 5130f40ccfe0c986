"""Runs a function as each rank of a gloo group. The ranks are forked from one process that has imported PyTorch."""

import multiprocessing
import os
import tempfile

import pt2kit
import torch
import torch.distributed as dist
from harness import bits

PROCESSES = multiprocessing.get_context("forkserver")
PROCESSES.set_forkserver_preload(
    [
        "torch.distributed.fsdp",
        "torch.distributed.tensor.parallel",
        "torch._dynamo",
        "peft",
        "transformers.trainer",
        "pytest",
    ]
)


def as_rank(rank, count, store, environment, function, arguments):
    os.environ.clear()
    os.environ.update(environment, GLOO_SOCKET_IFNAME="lo")
    torch.set_num_threads(1)
    torch.manual_seed(0)
    dist.init_process_group("gloo", init_method=f"file://{store}", rank=rank, world_size=count)
    function(*arguments)


def on_ranks(count, function, *arguments, statuses=None):
    store = tempfile.mktemp(dir=os.getcwd())
    processes = [
        PROCESSES.Process(target=as_rank, args=(rank, count, store, dict(os.environ), function, arguments))
        for rank in range(count)
    ]
    try:
        for process in processes:
            process.start()
        for process in processes:
            process.join(200)
        assert [process.exitcode for process in processes] == (statuses or [0] * count)
    finally:
        for process in processes:
            process.kill()


def gathered(state, dtype=None):
    whole = {name: tensor.full_tensor() if hasattr(tensor, "placements") else tensor for name, tensor in state.items()}
    return {name: tensor.detach().to(dtype or tensor.dtype, copy=True) for name, tensor in whole.items()}


def assert_holds(source, expected):
    weights = pt2kit.load(source)
    assert weights.keys() == expected.keys()
    for name, tensor in expected.items():
        assert bits(torch.from_dlpack(weights[name])) == bits(tensor), name
