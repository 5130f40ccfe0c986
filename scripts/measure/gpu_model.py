"""Published models through the CUDA back end, on the double of the CUDA runtime, against PyTorch."""

import copy
import shutil
from collections.abc import Callable
from typing import Any

import torch
import transformers
from hub_models import SMOL
from real_models import GPT2, TOKENS, checkpoint_of, pretrained
from timing import Figure, Figures, output_of, pt2
from workloads import export, merged, require_bits, save_lora, save_tensors


def gpu_model() -> Figures:
    torch.manual_seed(0)
    for dtype in (torch.float32, torch.bfloat16):
        yield from follow_training(pretrained(GPT2), dtype)
    yield from through_a_channel()


def follow_training(trainer: Any, dtype: torch.dtype) -> Figures:
    import cuda_double as double
    import peft

    judge = copy.deepcopy(trainer).to(dtype)
    with torch.device("meta"):
        server = type(trainer)(trainer.config).eval().to(dtype)
    export(server, (TOKENS.to("meta"),), "skeleton.pt2")
    weights = double.pt2kit.load("skeleton.pt2", checkpoint_of(GPT2), "cuda:0", rename={"": "transformer."})
    server.load_state_dict(double.live(weights), assign=True)

    def after(what: str, update: Callable[[], object]) -> Figure:
        counts = double.counts_of(update)
        require_bits(server.state_dict(), judge.state_dict(), what)
        differing = int((server(TOKENS).logits != judge(TOKENS).logits).sum())
        detail = (
            f"{counts['uploaded'] / 1e6:.3g} MB up, {counts['downloaded'] / 1e3:.3g} kB back"
            if any(counts.values())
            else ""
        )
        return Figure(f"GPT-2 in {dtype}, {what}: logits that differ from PyTorch's", differing, detail, at_most=0)

    yield after("loaded", lambda: None)

    save_tensors(judge.state_dict(), "served.st")
    trainer(TOKENS, labels=TOKENS).loss.backward()
    torch.optim.AdamW(trainer.parameters(), lr=3e-6).step()
    judge.load_state_dict(trainer.state_dict())
    save_tensors(judge.state_dict(), "trained.st")
    output_of(pt2("make-delta served.st trained.st -o step.st"))
    yield after("a step of AdamW, packed", lambda: weights.apply_delta("step.st"))

    layers = {name: tensor for name, tensor in judge.state_dict().items() if ".c_" in name and tensor.ndim == 2}
    factors = save_lora(layers, "lora", torch.bfloat16, transposed=True)
    by_peft = (
        peft.PeftModel.from_pretrained(copy.deepcopy(judge).float(), "lora").merge_and_unload().to(dtype).state_dict()
    )
    judge.load_state_dict(merged(layers, factors), strict=False)
    yield after("a LoRA", lambda: weights.apply_delta("lora"))
    differing = sum(int((server.state_dict()[name] != by_peft[name]).sum()) for name in layers)
    yield Figure(f"GPT-2 in {dtype}, a LoRA: values that differ from PEFT's merge in float32", differing)


def through_a_channel() -> Figures:
    """A trainer's float32 tensors on a GPU go into a bfloat16 channel, and out to a model that is bound to a GPU."""
    import cuda_double as double

    load = transformers.AutoModelForCausalLM.from_pretrained
    trainer, server, judge = (load(SMOL, dtype=dtype) for dtype in (torch.float32, torch.bfloat16, torch.bfloat16))
    tensors = double.on_gpu(trainer.state_dict())
    for name, parameter in trainer.named_parameters():
        parameter.data = tensors[name].host
    shutil.rmtree("channel", ignore_errors=True)
    publisher = double.pt2kit.Publisher("channel", dtype="bfloat16")
    publisher.publish(tensors)
    weights = double.pt2kit.load("channel", device="cuda:1")
    double.bind(server, weights)
    optimizer = torch.optim.AdamW(trainer.parameters(), lr=3e-6)
    for step in range(1, 4):
        optimizer.zero_grad()
        trainer(TOKENS, labels=TOKENS).loss.backward()
        optimizer.step()
        down = double.counts_of(lambda: publisher.publish(tensors))["downloaded"]
        up = double.counts_of(lambda: weights.pull("channel"))["uploaded"]
        judge.load_state_dict(trainer.state_dict())
        require_bits(server.state_dict(), judge.state_dict(), f"step {step}")
        yield Figure(
            f"SmolLM2 after step {step}, through a channel: logits that differ from PyTorch's",
            int((server(TOKENS).logits != judge(TOKENS).logits).sum()),
            f"{down / 1e6:.4g} MB down, {up / 1e6:.4g} MB up",
            at_most=0,
        )
