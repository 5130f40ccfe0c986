"""A source that is a folder brings a config and other files, and a target that is one holds files of its training."""

import json
import os
import stat
from pathlib import Path

import pytest
import torch
import transformers
from harness import TOKENS, Scorer, checkpoint, run, tiny_llama
from quantizers import by_torchao
from situations import adapter

IDS = TOKENS[None]


def logits_of(folder):
    return transformers.AutoModelForCausalLM.from_pretrained(folder)(IDS).logits


def test_a_source_that_ties_its_head_gives_an_untied_target_both_tensors():
    tiny_llama().save_pretrained("target")
    tiny_llama(tie_word_embeddings=True).save_pretrained("source")
    for line in ("apply-delta target source -o out", "publish channel target", "publish channel source"):
        run(line)
    run("pull channel replica")
    assert torch.equal(logits_of("out"), logits_of("source")) and torch.equal(logits_of("replica"), logits_of("source"))


def test_a_source_that_ties_its_head_gives_a_quantized_head_its_values():
    base, tuned = (tiny_llama(tie_word_embeddings=True) for _ in range(2))
    base.save_pretrained("base")
    tuned.save_pretrained("tuned")
    torch.export.save(torch.export.export(by_torchao(base), (IDS,)), "int8.pt2")
    run("apply-delta int8.pt2 tuned -o patched.pt2")
    run("make-delta base tuned --like int8.pt2 -o step")
    run("apply-delta int8.pt2 step --in-place")
    for path in ("patched.pt2", "int8.pt2"):
        assert torch.equal(torch.export.load(path).module()(IDS).logits, by_torchao(tuned)(IDS).logits)


@pytest.mark.parametrize(
    "old",
    [
        {"model_type": "gemma3_text", "rope_theta": 1e6, "rope_scaling": {"rope_type": "linear", "factor": 8.0}},
        {"model_type": "qwen2", "rope_theta": 1e6, "sliding_window": 32768, "use_sliding_window": False},
        {"model_type": "qwen2_vl", "rope_theta": 1e6, "rope_scaling": {"type": "mrope", "mrope_section": [16, 24, 24]}},
        {"model_type": "llama", "rope_scaling": None, "head_dim": None, "num_key_value_heads": None},
        {"model_type": "mamba2", "time_step_limit": [0.0, float("inf")]},
    ],
    ids=lambda config: config["model_type"],
)
def test_a_config_of_transformers_4_that_was_saved_again_for_training_is_no_change(old):
    for name in ("target", "source"):
        Path(name).mkdir()
        checkpoint(Scorer().state_dict(), f"{name}/model.safetensors")
    training = {"use_cache": True, "attention_dropout": 0.0, "torch_dtype": "bfloat16"}
    Path("target/config.json").write_text(json.dumps(old | training))
    config = transformers.AutoConfig.from_pretrained("target")
    config.update({"use_cache": False, "attention_dropout": 0.1, "dtype": "float32"})
    config.save_pretrained("source")
    run("apply-delta target source --strict -o out")


def test_no_copy_or_replica_gets_the_files_of_a_training():
    (model := tiny_llama()).save_pretrained("target")
    model.save_pretrained("target/checkpoint-5")
    for name in ("training_args.bin", ".env", "old.pth", "notes.txt"):
        Path("target", name).write_text("secret")
    adapter(model, "lora", modules=["q_proj"])
    Path("lora/sampler.bin").write_text("accelerate's")
    run("apply-delta target lora -o out")
    run("apply-delta target lora --allow other-copies -o kept")
    added = {"model.safetensors.pt2-version", "notes.txt"}
    assert (
        set(os.listdir("out")) == {*os.listdir("target/checkpoint-5"), *added} == set(os.listdir("kept")) - {"old.pth"}
    )

    run("publish wide target --include '*.bin'")
    assert "training_args" not in run("verify wide").stdout
    run("publish channel target --include training_args.bin")
    run("pull channel replica")
    assert not Path("replica/training_args.bin").exists()


def test_a_private_folder_or_fine_tune_gives_a_private_output():
    for name in ("target", "source"):
        tiny_llama().save_pretrained(name)
        Path(name, "model.safetensors").chmod(0o644)
    Path("source").chmod(0o700)
    for line, output in (
        ("extract source -o weights", "weights"),
        ("make-delta target source -o step", "step"),
        ("apply-delta target source -o out", "out/model.safetensors"),
    ):
        run(line)
        assert stat.S_IMODE(os.stat(output).st_mode) == 0o600


def test_a_torchao_folder_that_was_narrowed_loads_in_transformers():
    from torchao.quantization import Int8WeightOnlyConfig

    tiny_llama().save_pretrained("floats")
    settings = {"quantization_config": transformers.TorchAoConfig(Int8WeightOnlyConfig(version=2))}
    transformers.AutoModelForCausalLM.from_pretrained("floats", dtype=torch.bfloat16, **settings).save_pretrained(
        "int8"
    )
    run("publish channel int8 --dtype bf16")
    run("pull channel replica")
    assert torch.equal(logits_of("replica"), logits_of("int8"))
