"""Run by torchrun: trains a sharded model for a step, and saves it as a distributed checkpoint and as rank files."""

import os

import pt2kit
import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from harness import TOKENS, Scorer, checkpoint
from torch.distributed.checkpoint.state_dict import get_state_dict
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import Replicate, Shard, distribute_tensor, init_device_mesh, parallel

dist.init_process_group("gloo")
mesh = init_device_mesh("cpu", (dist.get_world_size(),))
torch.manual_seed(0)
model = fully_shard(Scorer(), mesh=mesh)
optimizer = torch.optim.Adam(model.parameters())
model(TOKENS).sum().backward()
optimizer.step()
state, optimizer_state = get_state_dict(model, optimizer)
state["columns"] = distribute_tensor(torch.randn(4, 7).bfloat16(), mesh, [Shard(1)])
state["short"] = distribute_tensor(torch.arange(2), mesh, [Shard(0)])
state["scalar"] = distribute_tensor(torch.tensor(1.5), mesh, [Replicate()])
dcp.save(
    {"app": {"model": state, "optimizer": optimizer_state}, "step": torch.tensor(3), "name": "run"},
    checkpoint_id="saved",
)
os.makedirs("ranks", exist_ok=True)
torch.save(state, f"ranks/model_world_size_{dist.get_world_size()}_rank_{dist.get_rank()}.pt")
torch.save(optimizer_state, f"ranks/optim_world_size_{dist.get_world_size()}_rank_{dist.get_rank()}.pt")
whole = {name: tensor.full_tensor() for name, tensor in state.items()}
with pytest.raises(pt2kit.Error, match="full_tensor"):
    pt2kit.diff(whole, state)
assert not pt2kit.diff({"scalar": whole["scalar"]}, {"scalar": state["scalar"]})["differs"]
if dist.get_rank() == 0:
    checkpoint(whole, "expected")

# Tensor parallelism cuts first, and FSDP then cuts each of its parts.
grid = init_device_mesh("cpu", (2, 2), mesh_dim_names=("data", "tensor"))
torch.manual_seed(1)
layers = torch.nn.Sequential(torch.nn.Linear(6, 14), torch.nn.Linear(14, 3))
if dist.get_rank() == 0:
    checkpoint(layers.state_dict(), "expected-of-grid")
parallel.parallelize_module(layers, grid["tensor"], {"0": parallel.ColwiseParallel(), "1": parallel.RowwiseParallel()})
os.makedirs("grid", exist_ok=True)
torch.save(fully_shard(layers, mesh=grid["data"]).state_dict(), f"grid/model_world_size_4_rank_{dist.get_rank()}.pt")
dist.destroy_process_group()
