"""What the gates cost, and whether they find the layer at fault in a real model."""

import functools
import json
import statistics
import subprocess
from typing import Any

import pt2kit
import torch
from real_models import GPT2, pretrained
from safetensors.torch import load_file, save_file
from timing import Figure, Figures, both, in_turn, output_of, pt2, report_of, seconds_of
from workloads import export, make_gigabyte

LIMIT = 0.05


def failed_run(arguments: str) -> Any:
    result = subprocess.run(pt2(f"run {arguments} --json"), shell=True, check=False, capture_output=True, text=True)
    if result.returncode != 1:
        raise RuntimeError(f"pt2 run {arguments} exited {result.returncode}: {result.stderr}")
    return json.loads(result.stdout)


def blame() -> Figures:
    model = pretrained(GPT2)
    for tokens in (32, 512):
        export(model, (torch.arange(1000, 1000 + tokens)[None],), "gpt2.pt2")
        lines = ("run gpt2.pt2", "run gpt2.pt2 --against gpt2.pt2")
        rounds = [[report_of(line)["seconds"] for line in lines] for _ in range(5)]
        alone, compared = (statistics.median(side) for side in zip(*rounds, strict=True))
        what = f"GPT-2 on {tokens} tokens: --against over two forward passes"
        yield Figure(what, compared / (2 * alone), both(compared, 2 * alone), at_most=3)

    ids = torch.arange(1000, 1032)[None]
    for dtype, layer, key in (
        (torch.float32, "attn.c_proj", "first_divergence"),
        (torch.half, "mlp.c_fc", "first_fault"),
    ):
        export(model.to(dtype), (ids,), "gpt2.pt2")
        missed = 0
        for name in (f"transformer.h.{number}.{layer}" for number in range(12)):
            weight = model.get_submodule(name).weight.detach()
            save_file(
                {f"{name}.weight": weight.T.contiguous() if key == "first_divergence" else weight.sign() * 6e4},
                "bad.st",
            )
            found = failed_run("gpt2.pt2 --delta bad.st --against gpt2.pt2 --rtol 0.01")[key]
            missed += name != (found if key == "first_divergence" else found["module"])
        yield Figure(f"a bad {layer} in each layer, in {dtype}: times that {key} is wrong", missed, at_most=0)


def max_change() -> Figures:
    make_gigabyte()
    output_of(pt2("make-delta 1gb.pt2 stepped.st -o packed.st"))
    weights, ids = pt2kit.load("1gb.pt2"), load_file("rows.st")["0.weight.rows"]
    save_file(
        {"0.weight.rows": ids, "0.weight.values": torch.from_dlpack(weights["0.weight"])[ids] * 1.01}, "nudged.st"
    )
    for delta in ("float32.st", "packed.st", "nudged.st"):
        line = f"apply-delta 1gb.pt2 {delta} -o out"
        limited, plain = in_turn(pt2(f"{line} --max-change {LIMIT}"), pt2(line), rounds=15)
        yield Figure(f"{delta} to a new file: limited over plain", limited / plain, both(limited, plain), at_most=1.15)
    for delta in ("float32.st", "packed.st", "nudged.st"):
        prepares = [functools.partial(weights.prepare, delta, max_change=limit) for limit in (LIMIT, None)]
        rounds = [[seconds_of(prepare) for prepare in prepares] for _ in range(15)]
        limited, plain = (statistics.median(side) for side in zip(*rounds, strict=True))
        yield Figure(f"{delta} prepared live: limited over plain", limited / plain, both(limited, plain), at_most=1.15)
