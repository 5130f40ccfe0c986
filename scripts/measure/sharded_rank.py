"""Run by torchrun: publishes steps of a sharded model of 1 GB, and writes this rank's figures to RANK.json."""

import json
import statistics
import sys
from functools import partial
from pathlib import Path

import psutil
import pt2kit
import torch
import torch.distributed as dist
from timing import seconds_of
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import parallel
from workloads import step_some, table_and_layers

STEPS = 4


def sharded_model(columns: int) -> torch.nn.Module:
    """FSDP2, over tensor parallelism if there are several columns of ranks."""
    mesh = dist.init_device_mesh("cpu", (dist.get_world_size() // columns, columns), mesh_dim_names=("dp", "tp"))
    with torch.device("meta"):
        model = table_and_layers(2_000_000, 64)
    if columns > 1:
        styles = {str(i): parallel.RowwiseParallel() if i % 2 else parallel.ColwiseParallel() for i in range(1, 66)}
        parallel.parallelize_module(model, mesh["tp"], styles | {"0": parallel.RowwiseParallel()})
    fully_shard(model, mesh=mesh["dp"])
    model.to_empty(device="cpu")
    return model


def peak_bytes() -> int:
    return next(
        int(line.split()[1]) * 1024 for line in Path("/proc/self/status").read_text().splitlines() if "VmHWM" in line
    )


def main(columns: int) -> None:
    dist.init_process_group("gloo")
    model = sharded_model(columns)
    local = {name: tensor.to_local() for name, tensor in model.state_dict().items()}
    for tensor in local.values():
        tensor.normal_(std=0.02)
    # The ranks of a column hold the same bias of a row-wise layer, and must move it alike.
    matrices = {name: tensor for name, tensor in local.items() if tensor.dim() == 2}
    step_some(matrices)
    before = psutil.Process().memory_info().rss
    publisher = pt2kit.Publisher("channel")
    peaks, seconds, traffic = [], [], []
    for step in range(STEPS + 1):
        step_some(matrices)
        dist.barrier()
        sent = psutil.net_io_counters(pernic=True)["lo"].bytes_sent
        Path("/proc/self/clear_refs").write_text("5")  # The peak begins anew.
        seconds.append(seconds_of(partial(publisher.publish, model, step)))
        peaks.append(peak_bytes())
        traffic.append(psutil.net_io_counters(pernic=True)["lo"].bytes_sent - sent)
    figures = {
        "memory": (max(peaks) - before) / sum(tensor.nbytes for tensor in local.values()),
        "traffic": max(traffic),
        "first": seconds[0],
        "step": statistics.median(seconds[2:]),
    }
    Path(f"{dist.get_rank()}.json").write_text(json.dumps(figures))
    dist.destroy_process_group()


if __name__ == "__main__":
    main(int(sys.argv[1]))
