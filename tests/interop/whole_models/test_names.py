"""A model's state dict, its saved folder and its adapters fit one another. transformers and PEFT are the judges."""

import copy
import json
import random
import subprocess
import sys
from pathlib import Path

import peft
import pt2kit
import pytest
import torch
import transformers
from harness import ROOT, TOKENS, assert_same_state, assert_weights, checkpoint, refuse, run, tiny_llama, trained
from safetensors.torch import load_file
from situations import edit_json
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper

sys.path.append(str(ROOT / "scripts/measure"))
import every_model

IDS = TOKENS[None]
# One class for each kind of conversion: stacked experts, renamed towers, a split, a transpose and declared ties.
CONVERTED = [
    "MixtralForCausalLM",
    "Qwen3MoeForCausalLM",
    "LlavaForConditionalGeneration",
    "Qwen3VLMoeForConditionalGeneration",
    "NomicBertForMaskedLM",
    "BartForConditionalGeneration",
]


def with_experts(kind, **settings):
    sizes = {"vocab_size": 30, "hidden_size": 10, "num_hidden_layers": 1, "head_dim": 4, "num_experts_per_tok": 2}
    sizes |= {"num_attention_heads": 2, "num_key_value_heads": 2, "intermediate_size": 7}
    sizes |= {"num_experts": 3, "moe_intermediate_size": 7} if kind == "Qwen3Moe" else {"num_local_experts": 3}
    config = getattr(transformers, f"{kind}Config")(**sizes | settings)
    config._experts_implementation = "eager"
    return getattr(transformers, f"{kind}ForCausalLM")(config).eval()


def state_in(folder):
    return transformers.AutoModelForCausalLM.from_pretrained(folder).state_dict()


def assert_close_state(found, expected):
    torch.testing.assert_close(dict(found), dict(expected), atol=1e-6, rtol=1e-5)


def test_the_table_of_conversions_is_that_of_this_transformers():
    subprocess.run([sys.executable, ROOT / "scripts/make-conversion-table", "--check"], check=True)


@pytest.mark.parametrize("name", CONVERTED)
def test_a_converted_model_gets_from_a_trainer_to_a_server(name):
    assert every_model.outcome_of(name)[0] in (every_model.RIGHT, every_model.RIGHT_WEIGHTS)


def test_a_sample_of_all_models_gets_from_a_trainer_to_a_server():
    names = random.Random(1).sample(list(every_model.classes()), 20)
    outcomes = {name: every_model.outcome_in_new_folder(name) for name in names}
    assert {name: why for name, (verdict, why) in outcomes.items() if verdict in ("wrong", "refused")} == {}
    assert sum(verdict == every_model.RIGHT for verdict, _ in outcomes.values()) >= 12


def test_an_unknown_type_is_refused_until_a_map_says_where_its_experts_go():
    (model := with_experts("Mixtral")).save_pretrained("in")
    trained(model).save_pretrained("expected")
    edit_json("in/config.json", model_type="tomorrow", architectures=["TomorrowForCausalLM"])
    line = f"apply-delta in {checkpoint(model.state_dict())} -o out"
    refuse(line, "gate_up_proj", "--map")
    fused, apart = "model.layers.{l}.mlp.experts", "model.layers.{l}.block_sparse_moe.experts.{e}"
    rules = [
        {"split": f"{fused}.gate_up_proj", "dim": 1, "to": [f"{fused}.gate", f"{fused}.up"]},
        {"unstack": f"{fused}.gate", "to": f"{apart}.w1.weight"},
        {"unstack": f"{fused}.up", "to": f"{apart}.w3.weight"},
        {"unstack": f"{fused}.down_proj", "to": f"{apart}.w2.weight"},
        {"rename": "model.layers.0.mlp.", "to": "model.layers.0.block_sparse_moe."},
    ]
    Path("map.json").write_text(json.dumps({"version": 1, "rules": rules}))
    run(f"{line} --map map.json")
    assert_weights("out/model.safetensors", load_file("expected/model.safetensors"))


def test_a_map_splits_by_sizes_and_refuses_sizes_that_do_not_add_up():
    fused = torch.randn(3, 10)
    expected = dict(zip("qkv", fused.split([6, 2, 2], -1), strict=True))
    checkpoint({name: torch.zeros_like(part) for name, part in expected.items()}, "in.safetensors")
    line = f"apply-delta in.safetensors {checkpoint({'qkv': fused})} --map map.json -o out.safetensors"
    rule = {"split": "qkv", "dim": -1, "to": list("qkv")}
    for sizes in ({}, {"sizes": [6, 2, 1]}):
        Path("map.json").write_text(json.dumps({"version": 1, "rules": [rule | sizes]}))
        refuse(line, "qkv", "cannot be split")
    Path("map.json").write_text(json.dumps({"version": 1, "rules": [rule | {"sizes": [6, 2, 2]}]}))
    run(line)
    assert_weights("out.safetensors", expected)


def test_some_experts_of_a_fused_tensor_are_refused():
    (model := with_experts("Mixtral")).save_pretrained("fused", save_original_format=False)
    model.save_pretrained("apart")
    some = {name: tensor for name, tensor in load_file("apart/model.safetensors").items() if ".2.w3" not in name}
    refuse(f"apply-delta fused {checkpoint(some)} -o out", "gate_up_proj", "only some")


@pytest.mark.parametrize("is_original", [True, False])
@pytest.mark.parametrize("kind", ["Mixtral", "Qwen3Moe", "GptOss"])
def test_an_adapter_on_experts_merges_as_peft_merges_it(kind, is_original):
    (model := with_experts(kind)).save_pretrained("in", save_original_format=is_original)
    settings = {"target_modules": "all-linear", "target_parameters": ["experts.gate_up_proj", "experts.down_proj"]}
    if kind != "GptOss":
        del settings["target_parameters"]  # PEFT adds them.
    tuned = peft.get_peft_model(copy.deepcopy(model), peft.LoraConfig(r=2, init_lora_weights=False, **settings))
    tuned.save_pretrained("lora")
    expected = tuned.merge_and_unload().state_dict()
    name = "model.layers.0.mlp.experts.gate_up_proj"
    assert not torch.equal(expected[name], model.state_dict()[name])
    run("apply-delta in lora -o out")
    assert_close_state(state_in("out"), expected)
    pt2kit.bind(model, weights := pt2kit.load("in"))
    weights.apply_delta("lora")
    assert_close_state(model.state_dict(), expected)


def test_an_adapter_of_transformers_4_on_single_experts_merges_into_fused_ones():
    (model := with_experts("Mixtral")).save_pretrained("in", save_original_format=False)
    a, b, layer = torch.randn(2, 10), torch.randn(7, 2), "base_model.model.model.layers.0.block_sparse_moe.experts.1.w3"
    peft.LoraConfig(r=2, lora_alpha=2, target_modules=["w3"]).save_pretrained("lora")
    checkpoint({f"{layer}.lora_A.weight": a, f"{layer}.lora_B.weight": b}, "lora/adapter_model.safetensors")
    run("apply-delta in lora -o out")
    model.model.layers[0].mlp.experts.gate_up_proj.data[1, 7:] += b @ a
    assert_close_state(state_in("out"), model.state_dict())


@pytest.mark.parametrize("is_original", [True, False])
def test_bound_experts_are_the_live_weights_themselves(is_original):
    trainer, served = with_experts("Mixtral"), with_experts("Mixtral")
    trainer.save_pretrained("in", save_original_format=is_original)
    pt2kit.bind(served, weights := pt2kit.load("in"))
    weights.apply_delta(trained(trainer).state_dict())
    assert torch.equal(served(IDS).logits, trainer(IDS).logits) and weights.verify()["passed"]
    served.model.layers[0].mlp.experts.gate_up_proj.data[2, -1, -1] += 1
    assert not weights.verify()["passed"]


def test_a_declared_tie_that_is_stored_under_each_name_stays_one():
    config = transformers.T5Config(vocab_size=30, d_model=8, d_kv=4, d_ff=8, num_layers=1, num_heads=2)
    (model := transformers.T5ForConditionalGeneration(config)).save_pretrained("in")
    checkpoint(model.state_dict(), "in/model.safetensors")
    trained(model).save_pretrained("next")
    assert "lm_head.weight" not in load_file("next/model.safetensors")
    run("apply-delta in next -o out")
    assert_same_state(load_file("out/model.safetensors"), model.state_dict())


def test_wrappers_in_the_middle_of_a_name_are_dropped():
    plain = tiny_llama()
    wrapped = copy.deepcopy(plain)
    wrapped.model.layers[0].mlp = torch.compile(wrapped.model.layers[0].mlp)
    wrapped.model.layers[0] = checkpoint_wrapper(wrapped.model.layers[0])
    pt2kit.Publisher("channel").publish(dict(wrapped.named_parameters()))
    run("pull channel replica")
    assert_same_state(load_file("replica/model.safetensors"), plain.state_dict())
