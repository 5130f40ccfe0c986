"""What each rank of test_sharding.py runs under torchrun."""

import datetime
import os

import pt2kit
import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
import torch.testing._internal.distributed.fake_pg  # noqa: F401
from pt2kit.distributed import ShardedWeights
from torch.distributed.tensor import Replicate, Shard, distribute_tensor

dist.init_process_group("gloo", timeout=datetime.timedelta(seconds=60))
rank = dist.get_rank()
weights, whole = ShardedWeights("in.pt2"), pt2kit.load("in.pt2")
table, expected = weights.tables["0.weight"], torch.from_dlpack(whole["0.weight"])
ids = torch.tensor([0, 99_999, 100_000, 150_001, 299_998])


def assert_lookups_match():
    found = torch.nn.functional.embedding(distribute_tensor(ids, table.device_mesh, [Replicate()]), table)
    assert torch.equal(found.full_tensor(), expected[ids])


assert_lookups_match()
assert len(weights.tables["1.weight"].to_local()) == [1, 1, 0][rank]
for delta in ("packed.safetensors", "rows.safetensors"):
    weights.apply_delta(delta)
    whole.apply_delta(delta)
    assert_lookups_match()
assert weights.check_versions() == "2"

# Only the last rank reads the row that holds a NaN.
with pytest.raises(pt2kit.Error, match=r"nothing changed:\nrank 2: "):
    weights.apply_delta("spoilt.safetensors")
assert torch.equal(table.full_tensor(), expected)

dcp.save(
    {"0.weight": table.redistribute(placements=[Shard(1)])},
    storage_writer=dcp.HuggingFaceStorageWriter("columns", save_distributed=True),
)

follower = ShardedWeights("channel@1")
if rank == 0:
    # As if a version had been published between its look at the channel and the others'.
    follower.local.prepare_pull = lambda channel, at: pt2kit.Weights.prepare_pull(follower.local, channel, at or "2")
assert follower.pull("channel") and follower.check_versions() == "2"
assert follower.pull("channel", at="3") and not follower.pull("channel", at="3")
assert torch.equal(follower.tables["0.weight"].full_tensor(), torch.from_dlpack(pt2kit.load("channel")["0.weight"]))

other = ShardedWeights("in.pt2", tables=["1.*"])
if rank == 1:
    other.local.apply_delta("packed.safetensors")
with pytest.raises(pt2kit.Error, match="rank 1 has version 1"):
    other.check_versions()

# Two of the three ranks, on a back end that, like NCCL, cannot carry a vote. The third takes no part.
pair = dist.new_group([0, 2], backend="fake")
if rank != 1:
    impatient = ShardedWeights("in.pt2", group=pair, timeout=3)
    with pytest.raises(pt2kit.Error, match=r"nothing changed:\nrank 1: "):
        impatient.apply_delta("spoilt.safetensors")
if rank == 0:
    with pytest.raises(pt2kit.Error, match="did not answer.*3000ms"):
        impatient.check_versions()
dist.barrier(dist.new_group())  # It would hang if the pair now counted groups differently.

if rank == 1:
    weights.local.prepare = lambda *deltas: os._exit(0)
with pytest.raises(pt2kit.Error, match="died"):
    weights.apply_delta("sound.safetensors")
assert torch.equal(table.to_local(), expected.chunk(3)[rank])
os._exit(0)
