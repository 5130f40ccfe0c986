"""Serves an exported program, and updates two rows while it runs: serve.py ARCHIVE"""

import sys

import pt2kit
import torch
from safetensors.torch import save_file

weights = pt2kit.load(sys.argv[1], device="cpu")
model = torch.export.load(sys.argv[1]).module()
pt2kit.bind(model, weights)
ids = torch.tensor([[7, 420] * 5] * 2)
before = model(ids)

# What a trainer does.
table, rows = torch.ones(500, 16), torch.tensor([7, 420])
delta = {"items.weight.rows": rows, "items.weight.values": table[rows]}
save_file(delta, "step_1.safetensors", metadata={"pt2kit.version": "1"})

weights.apply_delta("step_1.safetensors")
print(f"version {weights.version}, the answer changed: {not torch.equal(model(ids), before)}")
