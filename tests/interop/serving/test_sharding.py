import os
import shutil
import subprocess
import sys
from pathlib import Path

import torch
import torch.distributed.checkpoint as dcp
from harness import ROOT, Scorer, archive, assert_weights, checkpoint, refuse, run, run_json
from torch import nn


class TwoTables(nn.ModuleList):
    def forward(self, tokens):
        return self[0](tokens) + self[1](tokens % 2)


def test_lookups_and_collective_deltas_under_torchrun():
    state = archive(TwoTables([nn.Embedding(299_999, 6), nn.Embedding(2, 6)])).state_dict()
    state["0.weight"][::7] += 1
    run(f"make-delta in.pt2 {checkpoint(state)} --new-version 1 -o packed.safetensors")
    rows, values = torch.tensor([100_000, 0, 299_998]), torch.randn(3, 6)
    checkpoint({"0.weight.rows": rows, "0.weight.values": values}, "rows.safetensors", base_version="1", version="2")
    checkpoint({"0.weight.rows": rows, "0.weight.values": values + 1}, "sound.safetensors")
    checkpoint(
        {"0.weight.rows": rows, "0.weight.values": values * torch.tensor([[2], [2], [torch.nan]])}, "spoilt.safetensors"
    )
    for step in ("in.pt2", "--delta packed.safetensors --new-version 2", "--delta sound.safetensors"):
        run(f"publish channel {step}")
    launch = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=3", "--master-addr=127.0.0.1"]
    subprocess.run(
        [*launch, ROOT / "tests/interop/sharded_ranks.py"],
        check=True,
        timeout=300,
        env=os.environ | {"GLOO_SOCKET_IFNAME": "lo"},
    )

    state["0.weight"][rows] = values
    run("apply-delta in.pt2 columns -o out.pt2")
    assert_weights("out.pt2", {"0.weight": state["0.weight"]})
    middle = sorted(Path("columns").rglob("*.safetensors"))[1]
    shutil.copy(middle, middle.with_name("again.safetensors"))
    refuse("inspect columns", "0.weight", "overlap")


def test_extracted_shards_load_in_pytorch_and_a_missing_one_is_noticed():
    state = archive(Scorer(rows=9)).state_dict()
    os.mkdir("shards")
    for rank in range(4):
        run("extract in.pt2 --shard auto -o shards", env=os.environ | {"SLURM_PROCID": str(rank), "SLURM_NTASKS": "4"})
    loaded = {name: torch.empty_like(tensor) for name, tensor in state.items()}
    dcp.load(loaded, storage_reader=dcp.HuggingFaceStorageReader("shards"), no_dist=True)
    torch.testing.assert_close(loaded, dict(state), rtol=0, atol=0)
    run("diff in.pt2 shards")
    sorted(Path("shards").iterdir())[2].unlink()
    refuse("diff in.pt2 shards", "table.weight", "gap")


def test_a_rank_reports_its_rows():
    archive(Scorer(rows=10))
    report = run_json("materialize in.pt2 --shard 3/4")
    assert report["shards"] == [{"name": "table.weight", "first_row": 9, "rows": 1, "total_rows": 10}]
    assert any("no CRC" in note for note in report["notes"])
    run("benchmark in.pt2 --shard 1/4 --repetitions 1")
    refuse("materialize in.pt2 --shard 4/4", "RANK/COUNT")
    refuse("materialize in.pt2 --shard 0/4 -o out.pt2", "extract")
