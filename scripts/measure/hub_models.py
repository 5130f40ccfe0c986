"""Checks that the default rules pass published models as the hub serves them, and give PyTorch's answers."""

import copy
import shutil
import warnings
from pathlib import Path
from typing import Any

import peft
import pt2kit
import torch
import transformers
from huggingface_hub import snapshot_download
from safetensors.torch import save_file
from timing import Figure, Figures, output_of, pt2
from workloads import export

TOKENS = torch.arange(1000, 1032)[None]
SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"
# For each repository, the class that loads it and the arguments of a call.
MODELS: dict[str, tuple[str, dict[str, torch.Tensor]]] = {
    SMOL: ("AutoModelForCausalLM", {"input_ids": TOKENS}),
    "openai-community/gpt2": ("AutoModelForCausalLM", {"input_ids": TOKENS}),
    "distilbert/distilgpt2": ("AutoModelForCausalLM", {"input_ids": TOKENS}),
    "google-t5/t5-small": ("AutoModelForSeq2SeqLM", {"input_ids": TOKENS, "decoder_input_ids": TOKENS}),
    "sentence-transformers/all-MiniLM-L6-v2": ("AutoModel", {"input_ids": TOKENS}),
    "microsoft/resnet-50": ("AutoModelForImageClassification", {"pixel_values": torch.ones(1, 3, 224, 224)}),
}


def in_empty_folder() -> Path:
    shutil.rmtree("hub", ignore_errors=True)
    Path("hub").mkdir()
    return Path("hub")


def run_in(folder: Path, *lines: str) -> None:
    for line in lines:
        output_of(f"cd {folder} && {pt2(line)}")


def train(model: Any, inputs: dict[str, torch.Tensor], rate: float) -> None:
    optimizer = torch.optim.AdamW([parameter for parameter in model.parameters() if parameter.requires_grad], rate)
    for _ in range(2):
        model(**inputs)[0].square().mean().backward()
        optimizer.step()
        optimizer.zero_grad()


def largest_difference(found: Any, expected: Any) -> float:
    return float((found[0].float() - expected[0].float()).detach().abs().max())


def refresh() -> Figures:
    """A bfloat16 export on the meta device is filled, and takes a float32 fine-tune and then the same LoRA twice."""
    folder, source = in_empty_folder(), snapshot_download(SMOL)
    served = transformers.AutoModelForCausalLM.from_pretrained(source, dtype=torch.bfloat16, use_cache=False).eval()
    with torch.device("meta"):
        skeleton = transformers.AutoModelForCausalLM.from_config(served.config, dtype=torch.bfloat16).eval()
    export(skeleton, (TOKENS.to("meta"),), f"{folder}/skeleton.pt2")
    save_file({name: buffer.clone() for name, buffer in served.named_buffers()}, folder / "buffers.safetensors")

    tuned = transformers.AutoModelForCausalLM.from_pretrained(source, dtype=torch.float32, use_cache=False).eval()
    train(tuned, {"input_ids": TOKENS}, 1e-4)
    tuned.save_pretrained(folder / "tuned")
    served.load_state_dict(tuned.state_dict())
    tuned.load_state_dict(served.state_dict())
    adapted = peft.get_peft_model(tuned, peft.LoraConfig(r=8, lora_alpha=16, target_modules="all-linear"))
    train(adapted, {"input_ids": TOKENS}, 1e-3)
    # Products of bfloat16 factors are exact in float32, so it does not matter whether PyTorch's BLAS fuses its sums.
    adapted.load_state_dict({name: tensor.bfloat16() for name, tensor in adapted.state_dict().items()})
    adapted.save_pretrained(folder / "lora")
    before = served(TOKENS)
    served.load_state_dict(adapted.merge_and_unload().state_dict())

    run_in(
        folder,
        f"materialize skeleton.pt2 --weights {source} --weights buffers.safetensors -o model.pt2",
        "apply-delta model.pt2 tuned --in-place",
        *["apply-delta model.pt2 lora --in-place --save-undo undo.safetensors"] * 2,
        "apply-delta model.pt2 undo.safetensors -o undone.pt2",
    )
    for name, file, expected in (("a LoRA twice", "model.pt2", served(TOKENS)), ("its undo", "undone.pt2", before)):
        found = torch.export.load(folder / file).module()(TOKENS)
        yield Figure(
            f"SmolLM2 after {name}: largest difference in logits", largest_difference(found, expected), at_most=0
        )


def hub_folders() -> Figures:
    """Each folder and a fine-tune of it go through every command that takes a checkpoint, with no flag that lifts a check."""
    for repository, (kind, inputs) in MODELS.items():
        folder, source, loader = in_empty_folder(), snapshot_download(repository), getattr(transformers, kind)
        served = loader.from_pretrained(source).eval()
        tuned = copy.deepcopy(served)
        train(tuned, inputs, 1e-4)
        tuned.save_pretrained(folder / "tuned")
        run_in(
            folder,
            *(f"{command} {source}" for command in ("inspect --stats", "verify", "materialize", "publish channel")),
            f"extract {source} --dtype bfloat16 -o narrow.safetensors",
            f"publish narrow {source} --dtype bfloat16",
            f"apply-delta {source} tuned -o patched",
            f"make-delta {source} patched -o step.safetensors",
            f"benchmark {source} --delta step.safetensors --repetitions 1",
            "pull channel replica",
        )
        pt2kit.Publisher(folder / "channel").publish(tuned.state_dict())
        run_in(folder, "pull channel replica", "verify channel", "diff replica patched --exclude '*config.json'")
        with warnings.catch_warnings(action="error"):
            pt2kit.bind(served, weights := pt2kit.load(f"{folder}/channel@1"))
            weights.pull(folder / "channel")
        reloaded = loader.from_pretrained(folder / "replica").eval()
        error = max(largest_difference(model(**inputs), tuned(**inputs)) for model in (served, reloaded))
        yield Figure(f"{repository}, bound and as a replica: largest difference from its fine-tune", error, at_most=0)
