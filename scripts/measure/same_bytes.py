"""Checks that two builds of pt2 write the same bytes. Usage: same_bytes.py PT2 OTHER_COMMAND..."""

import json
import os
import shlex
import subprocess
import sys
import tempfile
from pathlib import Path

import torch
from safetensors.torch import save_file
from torch import nn
from workloads import export, save_lora, step_some

FLOATS = ("float32", "float16", "bfloat16", "float8_e4m3fn", "float8_e5m2", "float64")


class Tables(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.register_buffer("bytes", torch.ops.quantized.embedding_bag_byte_prepack(torch.randn(300, 64)))
        self.register_buffer("nibbles", torch.ops.quantized.embedding_bag_4bit_prepack(torch.randn(300, 64)))

    def forward(self, ids: torch.Tensor, offsets: torch.Tensor) -> torch.Tensor:
        wide = torch.ops.quantized.embedding_bag_byte_rowwise_offsets(self.bytes, ids, offsets)
        return wide + torch.ops.quantized.embedding_bag_4bit_rowwise_offsets(self.nibbles, ids, offsets)


def write_inputs() -> None:
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(700, 500), nn.Linear(500, 300)).bfloat16()
    export(model, (torch.ones(1, 700).bfloat16(),), "model.pt2")
    state = model.state_dict()
    save_lora({name: state[name] for name in ("0.weight", "1.weight")}, "lora", torch.float32)
    floats = {
        name: torch.randn(tensor.shape) * 10.0 ** torch.randint(-9, 3, tensor.shape) for name, tensor in state.items()
    }
    save_file(floats, "floats.st")
    step_some(state)
    save_file(state, "stepped.st")
    # Every pattern of bits, NaNs included.
    halves = torch.arange(-(2**15), 2**15).short()
    words = torch.randint(-(2**31), 2**31, (100_001,)).int().view(torch.float32)
    patterns = {"half": halves.view(torch.half), "brain": halves.clone().view(torch.bfloat16), "single": words}
    # In modules of their own, so that none could be the scale of another.
    save_file({f"{name}.weight": bits for name, bits in patterns.items()}, "bits.st")
    Path("fp8").mkdir()
    blocks = {"0.weight": torch.zeros(500, 700, dtype=torch.float8_e4m3fn), "0.weight_scale_inv": torch.ones(4, 6)}
    save_file(blocks, "fp8/model.safetensors")
    config = {"quantization_config": {"quant_method": "fp8", "weight_block_size": [128, 128]}}
    Path("fp8/config.json").write_text(json.dumps(config))
    export(Tables(), (torch.tensor([1, 2]), torch.tensor([0])), "tables.pt2")
    save_file({"bytes": torch.randn(300, 64), "nibbles": torch.randn(300, 64)}, "tables.st")


LINES = (
    *(f"extract bits.st --dtype {dtype} --saturate --allow-nan" for dtype in FLOATS),
    "materialize model.pt2 --weights floats.st --device cuda",
    "externalize model.pt2 --min-size 1000",
    "apply-delta model.pt2 lora",
    "apply-delta model.pt2 packed.st --max-change 0.01",
    "apply-delta tables.pt2 tables.st",
    *(
        f"apply-delta fp8/model.safetensors floats.st --only 0.weight --recipe {r}"
        for r in ("transformers", "vllm", "torchao")
    ),
    "make-delta model.pt2 stepped.st",
    "make-delta model.pt2 floats.st --like model.pt2",
)


def output_by(command: list[str], line: str, path: str = "out") -> bytes:
    subprocess.run([*command, *shlex.split(line), "-o", path], check=True, stdout=subprocess.DEVNULL)
    return Path(path).read_bytes()


def main(ours: list[str], theirs: list[str]) -> int:
    os.environ["PT2"] = ours[0]
    write_inputs()
    output_by(ours, "make-delta model.pt2 stepped.st", "packed.st")
    differing = [line for line in LINES if output_by(ours, line) != output_by(theirs, line)]
    print(
        *(f"other bytes from: {line}" for line in differing),
        f"{len(LINES) - len(differing)} of {len(LINES)} outputs are the same",
        sep="\n",
    )
    return int(bool(differing))


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        os.chdir(folder)
        sys.exit(main(sys.argv[1:2], sys.argv[2:]))
