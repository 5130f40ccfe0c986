"""PEFT trains and saves each adapter, and says what the merged model must be."""

import copy
import dataclasses
import json
from pathlib import Path

import peft
import pytest
import torch
import transformers
from harness import (
    TOKENS,
    Bag,
    Scorer,
    archive,
    assert_weights,
    checkpoint,
    program_of,
    refuse,
    run,
    tiny_llama,
    weights_of,
)
from torch import nn

MERGE = "apply-delta in.pt2 adapter -o out.pt2"
IDS = TOKENS[None]


def tiny_gpt2(tied=False):
    config = transformers.GPT2Config(
        vocab_size=30, n_embd=8, n_layer=2, n_head=2, use_cache=False, tie_word_embeddings=tied
    )
    return transformers.GPT2LMHeadModel(config).eval(), (IDS,)


def tiny_convolution():
    return nn.Sequential(nn.Conv2d(3, 5, 3), nn.Flatten(), nn.Linear(20, 20)), (torch.ones(1, 3, 4, 4),)


def train(model, save_embedding_layers=False, **settings):
    tuned = peft.get_peft_model(copy.deepcopy(model), peft.LoraConfig(**{"r": 3, "lora_alpha": 7} | settings))
    for parameter in tuned.parameters():
        if parameter.requires_grad:
            nn.init.normal_(parameter)
    tuned.save_pretrained("adapter", save_embedding_layers=save_embedding_layers)
    return tuned.eval()


def configure(**settings):
    config = Path("adapter/adapter_config.json")
    config.write_text(json.dumps(json.loads(config.read_text("utf-8-sig")) | settings), "utf-8-sig")


def assert_merged_like(tuned):
    found = weights_of("out.pt2")
    for name, tensor in tuned.merge_and_unload().state_dict().items():
        torch.testing.assert_close(found[name], tensor, rtol=1e-6, atol=2e-6)


@pytest.mark.parametrize(
    ("make", "settings"),
    [
        (
            tiny_gpt2,
            {"target_modules": ["c_attn", "c_proj"], "fan_in_fan_out": True, "use_rslora": True, "bias": "lora_only"},
        ),
        (
            tiny_gpt2,
            {
                "target_modules": ["wte", "c_fc"],
                "rank_pattern": {"h.1.mlp.c_fc": 5},
                "alpha_pattern": {"wte": 1, r"h\.[01]\..*fc": 2},
                "modules_to_save": ["lm_head"],
                "save_embedding_layers": True,
            },
        ),
        (tiny_gpt2, {"target_modules": ["c_proj", "lm_head"]}),  # The head is wrapped last, and clears fan_in_fan_out.
        (tiny_convolution, {"target_modules": ["0", "2"], "use_rslora": 0, "init_lora_weights": "Gaussian"}),
        (tiny_convolution, {"target_modules": ["2"], "r": 2, "use_rslora": 1, "init_lora_weights": "orthogonal"}),
    ],
)
def test_lora_merges_as_peft_does(make, settings):
    model, args = make()
    tuned = train(archive(model, args=args), **settings)
    assert not run(MERGE).stderr
    assert_merged_like(tuned)


def test_every_setting_of_this_peft_is_known_and_others_are_named():
    train(archive(Scorer()), target_modules=["head"])
    saved = json.loads(Path("adapter/adapter_config.json").read_text())
    assert saved.keys() >= {field.name for field in dataclasses.fields(peft.LoraConfig)} - {"runtime_config"}
    assert not run(MERGE).stderr
    configure(use_tomorrows_lora=True)
    refuse(MERGE, "use_tomorrows_lora")
    configure(use_tomorrows_lora=[])
    assert not run(MERGE).stderr


def test_a_setting_that_changes_the_sum_or_the_base_is_refused_by_name():
    train(archive(Scorer()), target_modules=["head"])
    starts = ["pissa", "pissa_niter_4", "OLoRA", "loftq", "corda", "astra", "lora_ga", "one_of_next_year"]
    others = {
        "use_dora": 1,
        "lora_bias": True,
        "alora_invocation_tokens": [0],
        "layer_replication": [[0, 1]],
        "trainable_token_indices": {"table": [1]},
        "peft_type": "ADALORA",
        "lora_alpha": "7",
        "r": "3",
    }
    sound = Path("adapter/adapter_config.json").read_text()
    for key, value in [*(("init_lora_weights", start) for start in starts), *others.items()]:
        configure(**{key: value})
        refuse(MERGE, key)
        Path("adapter/adapter_config.json").write_text(sound)
    configure(use_dora=0, layer_replication=[], target_parameters=None)
    run(MERGE)


@pytest.mark.parametrize("claim", [False, True])
@pytest.mark.parametrize("decomposed", [False, True])
def test_the_graph_says_which_way_round_a_square_layer_is(claim, decomposed):
    model = nn.Sequential(nn.Linear(6, 6), transformers.pytorch_utils.Conv1D(6, 6))
    program = torch.export.export(model, (torch.ones(2, 6),))
    torch.export.save(program.run_decompositions() if decomposed else program, "in.pt2")
    tuned = train(model, target_modules=["0", "1"])
    configure(fan_in_fan_out=claim)
    run(MERGE)
    assert_merged_like(tuned)


def test_where_the_graph_is_silent_a_contradicted_config_is_not_trusted():
    model = nn.Sequential(transformers.pytorch_utils.Conv1D(6, 6), transformers.pytorch_utils.Conv1D(4, 6))
    silent = Bag({})
    for name, layer in model.named_children():
        silent.add_module(name, layer)
    archive(silent)
    tuned = train(model, target_modules=["0", "1"])
    run(MERGE)
    assert_merged_like(tuned)
    configure(fan_in_fan_out=False)
    refuse(MERGE, "0.weight", "square", "fan_in_fan_out")


@pytest.mark.parametrize(
    "settings",
    [
        {"target_modules": ["q_proj"], "modules_to_save": ["lm_head"]},
        {"target_modules": ["q_proj"], "modules_to_save": ["embed_tokens"]},
        {"target_modules": ["lm_head"]},
        {"target_modules": ["embed_tokens"]},
    ],
)
def test_an_adapter_may_not_split_a_tie(settings):
    train(archive(tiny_llama(tie_word_embeddings=True), args=(IDS,)), **settings)
    refuse(MERGE, "lm_head.weight", "embed_tokens.weight", "one tensor")


@pytest.mark.parametrize(
    "settings", [{"target_modules": ["wte"]}, {"target_modules": ["c_fc"], "modules_to_save": ["wte"]}]
)
def test_a_tie_that_peft_was_asked_to_keep_and_did_not(settings):
    model, args = tiny_gpt2(tied=True)
    train(archive(model, args=args), **settings, ensure_weight_tying=True)
    refuse(MERGE, "wte.weight", "one tensor")


def test_a_whole_peft_model_is_not_taken_for_its_base():
    model = archive(Scorer())
    checkpoint(train(model, target_modules=["head"]).state_dict())
    renames = "--rename base_model.model.= --rename-regex base_layer.= -o out.pt2"
    for line in ("materialize in.pt2 --weights new.safetensors", "apply-delta in.pt2 new.safetensors --ignore-unknown"):
        assert "would help" not in refuse(f"{line} -o out.pt2", "merge_and_unload")
        refuse(f"{line} {renames}", "lora_A", "not merged")
        run(f"{line} {renames} --exclude '*.lora_*'")


def test_a_grouped_convolution_is_named():
    train(archive(nn.Sequential(nn.Conv1d(4, 4, 1, groups=2)), args=(torch.ones(1, 4, 3),)), target_modules=["0"], r=2)
    refuse(MERGE, "grouped convolution")


@pytest.mark.parametrize("saves_base", [False, True])
def test_two_loras_on_a_tie_are_not_summed(saves_base):
    model = archive(tiny_llama(tie_word_embeddings=True), args=(IDS,))
    train(model, target_modules=["embed_tokens", "lm_head"]).save_pretrained(
        "adapter", save_embedding_layers=saves_base
    )
    refuse(MERGE, "lm_head.weight", "embed_tokens.weight", "different values")


@pytest.mark.parametrize("saves_base", [False, True])
@pytest.mark.parametrize(
    "settings",
    [{"target_modules": ["q_proj"], "modules_to_save": ["embed_tokens"]}, {"target_modules": ["embed_tokens"]}],
)
def test_an_adapter_that_keeps_a_tie_is_merged(settings, saves_base):
    model = archive(tiny_llama(tie_word_embeddings=True), args=(IDS,))
    tuned = train(model, **settings, ensure_weight_tying=True)
    tuned.save_pretrained("adapter", save_embedding_layers=saves_base)
    run(MERGE)
    torch.testing.assert_close(program_of("out.pt2").module()(IDS).logits, tuned(IDS).logits, rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize(("adapted", "replaced"), [("table", "head"), ("head", "table")])
def test_a_lora_is_not_wiped_out_by_its_tie(adapted, replaced):
    model = Scorer(12)
    model.head.weight = model.table.weight
    archive(model)
    Path("adapter_config.json").write_text('{"peft_type": "LORA", "r": 1, "lora_alpha": 1}')
    tensors = {
        f"{adapted}.lora_A.weight": torch.ones(1, 16),
        f"{adapted}.lora_B.weight": torch.ones(12, 1),
        f"{replaced}.weight": torch.zeros(12, 16),
    }
    checkpoint(tensors, "adapter_model.safetensors")
    refuse("apply-delta in.pt2 . -o out.pt2", "table.weight", "head.weight", "different values")


def test_the_file_that_is_named_is_the_one_read():
    model = archive(Scorer())
    tuned = train(model, target_modules=["head"])
    torch.save({name: 0 * t for name, t in peft.get_peft_model_state_dict(tuned).items()}, "adapter/adapter_model.bin")
    run("apply-delta in.pt2 adapter/adapter_model.bin -o out.pt2")
    assert_weights("out.pt2", model.state_dict())
    refuse("apply-delta in.pt2 adapter/adapter_model.pt -o out.pt2", "adapter_model.pt")
    run(MERGE)
    assert_merged_like(tuned)


def test_the_share_of_a_lora_that_rounding_erased():
    model = Scorer().bfloat16()
    nn.init.ones_(model.head.weight)
    archive(model)
    Path("adapter_config.json").write_text('{"peft_type": "LORA", "r": 1, "lora_alpha": 1}')
    factors = {"lora_A.weight": torch.tensor([[1e-4] * 12 + [0.5] * 4]), "lora_B.weight": torch.ones(12, 1)}
    checkpoint(
        {f"base_model.model.head.{name}": tensor for name, tensor in factors.items()}, "adapter_model.safetensors"
    )
    assert "75.0% of the changes erased" in " ".join(run("apply-delta in.pt2 . --dry-run").stdout.split())
