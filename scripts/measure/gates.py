"""What the gates cost, and whether they find the layer at fault in a real model."""

import json
import statistics
import subprocess
from typing import Any

import pt2kit
import torch
from real_models import GPT2, pretrained
from safetensors.torch import save_file
from timing import Figure, Figures, both, in_turn, output_of, pt2, report_of, seconds_of
from workloads import export, make_gigabyte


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
    limit = "--max-change 0.05"
    for delta in ("float32.st", "packed.st", "rows.st"):
        line = f"apply-delta 1gb.pt2 {delta} -o out"
        limited, plain = in_turn(pt2(f"{line} {limit}"), pt2(line), rounds=9)
        yield Figure(
            f"{delta} to a new file: with a limit over without", limited / plain, both(limited, plain), at_most=1.15
        )
    weights = pt2kit.load("1gb.pt2")
    for delta in ("float32.st", "packed.st", "rows.st"):
        rounds = [
            [seconds_of(lambda d=delta, m=most: weights.prepare(d, max_change=m)) for most in (0.05, None)]
            for _ in range(9)
        ]
        limited, plain = (statistics.median(side) for side in zip(*rounds, strict=True))
        yield Figure(
            f"{delta} prepared live: with a limit over without", limited / plain, both(limited, plain), at_most=1.15
        )
