"""Floats onto NVFP4 beside compressed-tensors, and how much of each layout of few bits a real optimizer step changes."""

import shutil
import statistics
from pathlib import Path

import pt2kit
import torch
import transformers
from four_bits import compressed, save_quantized, stored
from quantized import floats_onto
from safetensors.torch import load_file, save_file
from timing import Figure, Figures, output_of, pt2
from training import MODEL, TEXT
from workloads import require_bits

STEPS = 5


def nvfp4() -> Figures:
    layers = torch.nn.Sequential(*(torch.nn.Linear(2048, 2048, bias=False, dtype=torch.bfloat16) for _ in range(64)))
    old, compressor = compressed(layers, "NVFP4A16")
    Path("nvfp4").mkdir(exist_ok=True)
    compressor.update_config("nvfp4")
    save_file(old.state_dict(), "nvfp4/model.safetensors")
    save_file({name: torch.randn_like(weight) for name, weight in layers.state_dict().items()}, "floats.st")

    def convert() -> None:
        layers.load_state_dict(load_file("floats.st"), assign=True)
        save_file(compressed(layers, "NVFP4A16")[0].state_dict(), "expected.st")
        output_of("sync expected.st")

    yield from floats_onto("nvfp4", "NVFP4", convert, times_faster=10)


def quantized_bytes(scheme: str) -> int:
    return sum(tensor.nbytes for name, tensor in stored(f"few-bits/{scheme}").items() if "_proj." in name)


def four_bit_steps() -> Figures:
    """Each channel gets the same steps of SmolLM2, whose rows are too short for groups of 128."""
    ids = transformers.AutoTokenizer.from_pretrained(MODEL)(TEXT, return_tensors="pt").input_ids
    load = transformers.AutoModelForCausalLM.from_pretrained
    schemes = {
        "NVFP4": ("NVFP4A16", {}),
        "ModelOpt's NVFP4": ("NVFP4_DEFAULT_CFG", {}),
        "MXFP4": ("MXFP4", {}),
        "MXFP8": ("MXFP8", {}),
        "W4A16": ("W4A16", {"group_size": 64}),
        "W4A16_ASYM": ("W4A16_ASYM", {"group_size": 64}),
        "W8A16": ("W8A16", {"group_size": 64}),
        "ModelOpt's FP8": ("FP8_DEFAULT_CFG", {}),
    }
    shutil.rmtree("few-bits", ignore_errors=True)
    Path("few-bits").mkdir()
    for name, (preset, settings) in schemes.items():
        save_quantized(load(MODEL, dtype=torch.bfloat16), preset, f"few-bits/{name}", **settings)
    for rate in (1e-6, 1e-4):
        trainer = load(MODEL, dtype=torch.float32)
        optimizer = torch.optim.AdamW(trainer.parameters(), lr=rate)
        publishers, shares = {}, {}
        for name, recipe in [*((name, None) for name in schemes), ("NVFP4", "keep-global-scale")]:
            channel = f"few-bits/{name} {recipe} {rate}"
            pt2kit.publish(channel, f"few-bits/{name}")
            publishers[name, recipe], shares[name, recipe] = pt2kit.Publisher(channel, recipe=recipe), list[float]()
        for _ in range(STEPS):
            optimizer.zero_grad()
            trainer(ids, labels=ids).loss.backward()
            optimizer.step()
            # The embedding stays in bfloat16 in every scheme, so it is left as it is.
            trainer.get_input_embeddings().weight.data.copy_(stored("few-bits/NVFP4")["model.embed_tokens.weight"])
            for (name, recipe), publisher in publishers.items():
                shares[name, recipe].append(
                    publisher.publish(trainer.state_dict())["delta_bytes"] / quantized_bytes(name)
                )
        for (name, recipe), own in shares.items():
            what = f"a step at {rate:g} in {name}{f', {recipe}' if recipe else ''}: the delta over the quantized bytes"
            yield Figure(what, statistics.median(own), f"at most {max(own):.3g}")

    moved = {name: tensor.clone() for name, tensor in trainer.state_dict().items()}
    for tensor in (tensor.view(-1) for name, tensor in moved.items() if "_proj." in name):
        tensor[tensor.abs().argmax()] *= 0.98
    for recipe in (None, "keep-global-scale"):
        share = publishers["NVFP4", recipe].publish(moved)["delta_bytes"] / quantized_bytes("NVFP4")
        yield Figure(
            f"each layer's peak falls by 2% in NVFP4, {recipe or 'afresh'}: the delta over the quantized bytes", share
        )

    trainer.bfloat16().save_pretrained("few-bits/tuned")
    output_of(pt2("apply-delta few-bits/NVFP4 few-bits/tuned -o few-bits/patched"))
    found, expected = stored("few-bits/patched"), save_quantized(trainer, "NVFP4A16", "few-bits/afresh")
    require_bits(found, expected, "SmolLM2 in NVFP4")
    yield Figure("SmolLM2 in NVFP4, patched from its fine-tune: tensors that equal those quantized afresh", len(found))
