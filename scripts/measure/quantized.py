"""Floats onto FP8 and into FBGEMM's tables, and a real language model that torchao has quantized."""

import copy
import shutil
import statistics
from collections.abc import Callable
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import torch
import transformers
from quantizers import BLOCK_FP8, TableBatched, by_torchao, folder
from safetensors.torch import load_file, save_file
from timing import Figure, Figures, both, from_rest, output_of, peak_megabytes, pt2, report_of, seconds_of
from transformers.integrations.finegrained_fp8 import Fp8Quantize
from workloads import State, require_bits


def as_fp8(state: State) -> State:
    converter = Fp8Quantize(SimpleNamespace(quantization_config=BLOCK_FP8))
    return {name: part for key, weight in state.items() for name, part in converter.convert({key: weight}).items()}


def floats_onto(base: str, layout: str, convert: Callable[[], None], times_faster: float) -> Figures:
    """Times `pt2` putting floats.st onto the folder `base`, beside `convert`, which must write expected.st."""
    line = pt2(f"apply-delta {base}/model.safetensors floats.st -o out")
    pairs = [(seconds_of(convert), from_rest(line)) for _ in range(3)]
    theirs, ours = (statistics.median(times) for times in zip(*pairs, strict=True))
    require_bits(load_file("out"), load_file("expected.st"), line)
    yield Figure(f"bfloat16 onto {layout}: times faster", theirs / ours, both(ours, theirs), at_least=times_faster)
    yield Figure("the same: peak MB", peak_megabytes(line), at_most=128)


def fp8() -> Figures:
    state = {f"{layer}.weight": torch.randn(2048, 2048).bfloat16() for layer in range(64)}
    save_file(state, "floats.st")
    folder(as_fp8({name: -weight for name, weight in state.items()}), BLOCK_FP8, "fp8")

    def convert() -> None:
        save_file(as_fp8(load_file("floats.st")), "expected.st")
        output_of("sync expected.st")

    yield from floats_onto("fp8", "block FP8", convert, times_faster=5)


def batched_rows() -> Figures:
    rows = 8_000_000
    model = TableBatched([torch.zeros(rows, 128)] + [torch.zeros(8, 128)] * 4, 1)
    torch.export.save(torch.export.export(model, model.IDS), "tables.pt2")
    del model
    line, times = pt2("apply-delta tables.pt2 bag-rows.st --in-place"), []
    for _ in range(5):
        delta = {"rows": torch.randperm(rows)[:2000].clone(), "values": torch.randn(2000, 128)}
        save_file({f"bags.tables.0.weight.{key}": tensor for key, tensor in delta.items()}, "bag-rows.st")
        times.append((from_rest(line), from_rest("cp tables.pt2 out && sync out")))
    ours, copy = (statistics.median(side) for side in zip(*times, strict=True))
    yield Figure("2,000 float rows into 1 GB of tables: over cp + sync", ours / copy, both(ours, copy), at_most=0.15)
    yield Figure("the same: peak MB", peak_megabytes(line), at_most=128)
    Path("tables.pt2").unlink()


def follow_in_int8(what: str, base: Any, tuned: Any) -> Figures:
    ids = torch.arange(100, 116)[None]
    for model, path in ((base, "base"), (tuned, "tuned")):
        shutil.rmtree(path, ignore_errors=True)
        model.eval().save_pretrained(path)
    torch.export.save(torch.export.export(by_torchao(base), (ids,)), "int8.pt2")
    report_of("apply-delta int8.pt2 tuned -o patched.pt2")
    found = torch.export.load("patched.pt2").module()(ids).logits
    yield Figure(f"{what} in int8: logits that differ", int((found != by_torchao(tuned)(ids).logits).sum()), at_most=0)
    made = report_of("make-delta base tuned --like int8.pt2 -o step.st")
    report_of("apply-delta int8.pt2 step.st --in-place")
    report_of("diff int8.pt2 patched.pt2")
    yield Figure("its packed delta: MB", made["bytes_written"] / 1e6, f"of {made['weight_bytes'] / 1e6:.1f} MB")


def quantized_models() -> Figures:
    load = transformers.AutoModelForSequenceClassification.from_pretrained
    name = "distilbert/distilbert-base-uncased"
    pair = (load(name + suffix, dtype=torch.bfloat16) for suffix in ("", "-finetuned-sst-2-english"))
    yield from follow_in_int8("DistilBERT to SST-2", next(pair), next(pair))

    name = "HuggingFaceTB/SmolLM2-135M-Instruct"
    base = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32, use_cache=False)
    tuned, ids = copy.deepcopy(base), torch.arange(1000, 1032)[None]
    optimizer = torch.optim.AdamW(tuned.parameters(), lr=1e-5)
    for _ in range(3):
        tuned(ids, labels=ids).loss.backward()
        optimizer.step()
        optimizer.zero_grad()
    yield from follow_in_int8("SmolLM2 after 3 steps", base, tuned)
