"""Inputs for which the right model can be known, so a command gives it with no flag."""

import json
import os
import stat
import subprocess
import sys
from pathlib import Path

import pt2kit
import pytest
import torch
import transformers
from harness import (
    ROOT,
    TOKENS,
    Bag,
    Scorer,
    archive,
    assert_weights,
    checkpoint,
    compile_to,
    refuse,
    run,
    run_json,
    tiny_llama,
)
from quantizers import BLOCK_FP8, by_transformers, by_vllm, decoded_blocks, folder
from safetensors.torch import load_file
from torch import nn

IDS = TOKENS[None]


def mode_of(path):
    return stat.S_IMODE(os.stat(path).st_mode)


@pytest.mark.parametrize(("mode", "expected"), [(0o600, 0o600), (0o640, 0o640), (0o644, 0o644), (0o666, 0o644)])
def test_no_output_is_more_readable_than_its_model(mode, expected):
    state = archive(Scorer()).state_dict()
    Path("saved").mkdir(0o755)
    checkpoint(state, "saved/model.safetensors")
    checkpoint(Scorer().state_dict())
    Path("replaced").touch(0o644)
    for path in ("in.pt2", "saved/model.safetensors"):
        os.chmod(path, mode)
    os.chmod("new.safetensors", 0o644)
    for line, outputs in {
        "apply-delta in.pt2 new.safetensors -o patched --save-undo undo": ["patched", "undo"],
        "apply-delta in.pt2 new.safetensors -o replaced": ["replaced"],
        "materialize in.pt2 -o filled": ["filled"],
        "externalize in.pt2 --match '*' --to moved -o emptied": ["moved", "emptied"],
        "extract in.pt2 -o extracted": ["extracted"],
        "make-delta new.safetensors in.pt2 -o packed": ["packed"],
    }.items():
        run(line, umask=0o022)
        assert [mode_of(path) for path in outputs] == [expected] * len(outputs), line
    os.chmod("emptied", 0o644)
    run("materialize emptied --weights saved -o from_weights", umask=0o022)
    pt2kit.load("in.pt2").apply_delta("new.safetensors", save_undo="live_undo")
    os.chmod("saved", 0o700)
    run("apply-delta saved new.safetensors -o copy", umask=0o022)
    assert (mode_of("from_weights"), mode_of("copy")) == (expected, 0o700) and not mode_of("live_undo") & ~mode
    for line in ("publish channel saved", "pull channel replica"):
        run(line, umask=0o022)
    assert {mode_of(path) for top in ("channel", "replica") for path in Path(top).rglob("*")} == {0o644, 0o755}


def test_masks_and_observers_may_be_infinite():
    mask = torch.tensor([0, -torch.inf])
    model = Bag({"mask": mask, "min_val": torch.tensor(torch.inf)})
    archive(model)
    for source in ("in.pt2", checkpoint(model.state_dict())):
        for line in (f"verify {source}", f"materialize {source}", f"publish channel_{source} {source}"):
            assert not run(line).stderr
    run(f"make-delta in.pt2 {checkpoint(model.state_dict() | {'mask': mask.flip(0)})} -o packed")
    assert not run("apply-delta in.pt2 packed -o out.pt2").stderr


def test_a_load_judges_the_values_of_each_weight_and_not_the_gaps_between_them():
    whole = torch.randn(1200, 600)
    whole[:, 1::2] = torch.nan
    archive(Bag({"even": whole[:, ::2]}))
    assert torch.equal(torch.from_dlpack(pt2kit.load("in.pt2")["even"]), whole[:, ::2])
    table = torch.randn(4000, 600)
    table[3999, 599] = torch.nan
    checkpoint({"table": table})
    pt2kit.load("new.safetensors", shard="0/2", shard_tables="table")
    for options in ({}, {"shard": "1/2", "shard_tables": "table"}):
        with pytest.raises(pt2kit.Error, match="table: it holds 1 NaN"):
            pt2kit.load("new.safetensors", **options)


def router_model():
    sizes = {
        "hidden_size": 16,
        "intermediate_size": 16,
        "moe_intermediate_size": 8,
        "kv_lora_rank": 8,
        "q_lora_rank": 8,
    }
    heads = {
        "num_attention_heads": 2,
        "num_key_value_heads": 2,
        "qk_rope_head_dim": 4,
        "qk_nope_head_dim": 4,
        "v_head_dim": 4,
    }
    experts = {
        "n_routed_experts": 8,
        "n_group": 1,
        "topk_group": 1,
        "num_experts_per_tok": 2,
        "first_k_dense_replace": 0,
    }
    config = transformers.DeepseekV3Config(
        vocab_size=30, num_hidden_layers=1, initializer_range=0.3, **sizes, **heads, **experts
    )
    model = transformers.DeepseekV3ForCausalLM(config).eval()
    model.model.layers[0].mlp.gate.e_score_correction_bias.normal_(8, 0.1)
    return model


def test_a_narrowed_folder_is_what_transformers_loads_in_that_dtype():
    router_model().save_pretrained("router")
    config = transformers.T5Config(vocab_size=30, d_model=8, d_kv=4, d_ff=12, num_layers=1, num_heads=2)
    transformers.T5ForConditionalGeneration(config).save_pretrained("t5")
    for name, loader, dtype in (
        ("router", transformers.AutoModelForCausalLM, torch.bfloat16),
        ("t5", transformers.AutoModelForSeq2SeqLM, torch.float16),
        ("t5", transformers.AutoModelForSeq2SeqLM, torch.bfloat16),
    ):
        pt2kit.publish(channel := f"{name}_{dtype}", name, dtype=dtype)
        pt2kit.pull(channel, replica := f"{channel}_replica")
        found, expected = (
            loader.from_pretrained(replica).state_dict(),
            loader.from_pretrained(name, dtype=dtype).state_dict(),
        )
        assert all(
            found[key].dtype == value.dtype and torch.equal(found[key], value) for key, value in expected.items()
        )
    assert {tensor.dtype for tensor in load_file(f"{replica}/model.safetensors").values()} == {torch.bfloat16}


def test_a_state_dict_keeps_its_routers_bias_through_a_channel_into_a_bound_model():
    trainer, name = router_model(), "model.layers.0.mlp.gate.e_score_correction_bias"
    pt2kit.Publisher("channel", dtype="bfloat16").publish(trainer.state_dict())
    served = router_model().bfloat16()
    pt2kit.bind(served, pt2kit.load("channel"))
    assert torch.equal(served.state_dict()[name], trainer.state_dict()[name])
    assert served(IDS).logits.dtype == torch.bfloat16


def test_a_source_that_is_narrow_already_keeps_its_float32_tensors():
    state = {"big": torch.randn(9, 9).bfloat16(), "exact": torch.randn(9)}
    assert "kept in float32" in run(f"extract {checkpoint(state)} --dtype float16 -o out.safetensors").stdout
    assert_weights("out.safetensors", state | {"big": state["big"].half()})


def test_the_table_of_float32_tensors_covers_this_transformers():
    subprocess.run([sys.executable, ROOT / "scripts/make-float32-table", "--check"], check=True)


def test_other_copies_of_the_weights_are_left_out_and_stop_an_update_in_place():
    old, new = tiny_llama(), tiny_llama()
    old.save_pretrained("in")
    copies = ["pytorch_model.bin", "consolidated.safetensors", "onnx/model.onnx", "model.fp16.safetensors"]
    others = ["optimizer.pt", "rng_state.pth", "value_head.safetensors", "model.safetensors.index.json"]
    Path("in/onnx").mkdir()
    for name in copies + others:
        Path("in", name).touch()
    run(f"apply-delta in {checkpoint(new.state_dict())} -o out")
    assert [name for name in copies + others if Path("out", name).exists()] == others[:3]
    refuse(
        "apply-delta in new.safetensors --in-place", "pytorch_model.bin", "consolidated", "onnx", "--allow other-copies"
    )
    for name in copies:
        os.remove(f"in/{name}")
    os.rmdir("in/onnx")
    run("apply-delta in new.safetensors --in-place")
    assert torch.equal(transformers.LlamaForCausalLM.from_pretrained("in")(IDS).logits, new(IDS).logits)


@pytest.mark.parametrize("line", ["apply-delta in next -o out", "make-delta in next -o step", "publish channel next"])
def test_a_tied_head_that_is_stored_twice_follows_the_embedding(line):
    old, new = (tiny_llama(tie_word_embeddings=True) for _ in range(2))
    old.save_pretrained("in")
    checkpoint(old.state_dict(), "in/model.safetensors")
    new.save_pretrained("next")
    run("publish channel in")
    run(line)
    if not Path("out").exists():
        run("apply-delta in step -o out" if Path("step").exists() else "pull channel out")
    assert_weights("out/model.safetensors", new.state_dict())


def test_a_partial_delta_needs_a_base_that_something_vouches_for():
    state = archive(Scorer()).state_dict()
    part, line = {"head.bias": torch.ones(12)}, "apply-delta in.pt2 new.safetensors --dry-run"
    checkpoint(part, base_version="41", version="42")
    refuse(line, "is for version 41", "--allow unknown-base")
    run(f"{line} --allow unknown-base")
    for tensors, base in ((part, "0"), (state, "41")):
        checkpoint(tensors, base_version=base)
        assert not run(line).stderr
    run(f"make-delta in.pt2 {checkpoint(state | part)} --base-version 41 --new-version 42 -o packed")
    assert not run("apply-delta in.pt2 packed --dry-run").stderr

    run(f"apply-delta {checkpoint(state, 'file')} {checkpoint(part, base_version='0', version='1')} --in-place")
    checkpoint(Scorer().state_dict(), "file")
    refuse("apply-delta file new.safetensors --in-place", "another program has changed the weights")


def test_ignore_unknown_is_offered_and_obeyed_only_where_it_is_safe():
    config = transformers.MixtralConfig(
        vocab_size=30,
        hidden_size=8,
        intermediate_size=12,
        num_hidden_layers=1,
        num_attention_heads=2,
        num_key_value_heads=2,
    )
    (model := transformers.MixtralForCausalLM(config)).save_pretrained("experts")
    os.remove("experts/config.json")
    line = f"apply-delta experts {checkpoint(model.state_dict())} -o out"
    assert "--ignore-unknown" not in refuse(line, "gate_up_proj")
    refuse(f"{line} --ignore-unknown", "gate_up_proj", "would stay as it was")

    archive(Scorer())
    new = Scorer().state_dict()
    line = f"apply-delta in.pt2 {checkpoint(new | {'critic.weight': torch.ones(12, 16)})} -o out.pt2"
    refuse(line, "--ignore-unknown")
    run(f"{line} --ignore-unknown")
    assert_weights("out.pt2", new)


def test_a_map_that_would_change_an_adapters_layer_is_refused():
    from situations import adapter

    adapter(archive(Scorer()), "lora")
    for name, status in (("head.weight", 2), ("table.weight", 0)):
        Path("map.json").write_text(json.dumps({"rules": [{"transpose": name}]}))
        run("apply-delta in.pt2 lora --map map.json --dry-run", status)


def test_strict_refuses_any_warning():
    archive(Scorer())
    checkpoint(Scorer().state_dict())
    for line in (
        "apply-delta in.pt2 new.safetensors -o out",
        "extract in.pt2 -o out",
        "make-delta in.pt2 new.safetensors -o out",
    ):
        refuse(f"{line} --exclude typo --strict", "--strict", "typo matches no tensor")
        run(f"{line} --strict")


def test_views_that_the_graph_writes_do_not_leave_for_safetensors():
    class Counter(nn.Module):
        def __init__(self):
            super().__init__()
            self.register_buffer("whole", torch.zeros(8))
            self.register_buffer("front", self.whole[:4])

        def forward(self, tokens):
            self.front.add_(1)
            return self.whole + tokens[0]

    archive(Counter())
    refuse("externalize in.pt2 --match '*' --to weights -o out.pt2", "whole and front", "Leave out --to")
    run("externalize in.pt2 --match '*' -o out.pt2")


def test_a_package_takes_its_own_state_dict_and_a_gate_that_was_not_folded():
    class Normed(Scorer):
        def __init__(self):
            super().__init__()
            self.norm, self.gate = nn.BatchNorm1d(12), nn.Parameter(torch.full((1,), 0.25))

        def forward(self, tokens):
            return self.norm(super().forward(tokens)) * (1 + self.gate.tanh())

    with torch._inductor.config.patch(joint_graph_constant_folding=False):
        compile_to("in.pt2", torch.export.export(Normed().eval(), (TOKENS,)))
    new = Normed().eval()
    for gate, flags in ((0.25, ""), (1.5, "--allow folded-scalar")):
        new.gate.data.fill_(gate)
        run(f"apply-delta in.pt2 {checkpoint(new.state_dict())} {flags} -o out_{gate}.pt2")
        torch.testing.assert_close(torch._inductor.aoti_load_package(f"out_{gate}.pt2")(TOKENS), new(TOKENS))


@pytest.mark.parametrize("scale", ["a.weight_scale_inv", "a.scale"])
def test_scales_that_are_stored_as_powers_of_two(scale):
    def stored(parts):
        return {"a.weight": parts["a.weight"], scale: parts["a.weight_scale_inv"].to(torch.float8_e8m0fnu)}

    folder(stored(by_vllm(torch.randn(128, 256), powers_of_two=True)), BLOCK_FP8)
    new = torch.randn(128, 256) * 3
    run(f"apply-delta in {checkpoint({'a.weight': new})} --in-place")
    assert_weights("in/model.safetensors", stored(expected := by_vllm(new, powers_of_two=True)))
    run("extract in --dequantize -o out.safetensors")
    assert_weights("out.safetensors", {"a.weight": decoded_blocks(expected)})


def test_dequantize_leaves_no_codes_behind_and_a_recipe_is_not_passed_over():
    checkpoint({"a.weight": torch.ones(4, 8).to(torch.float8_e4m3fn), "a.gain": torch.ones(4)})
    refuse("extract new.safetensors --dequantize -o out", "a.weight", "a.gain")
    checkpoint({"a.weight": torch.ones(4, 8)})
    for line in ("publish channel new.safetensors", "apply-delta new.safetensors new.safetensors --dry-run"):
        refuse(f"{line} --recipe vllm", "--recipe", "no quantized weight")


def test_a_smoothed_model_takes_a_whole_checkpoint_and_its_own_codes():
    folder(by_transformers(torch.randn(128, 128)) | {"norm.weight": torch.ones(128)}, BLOCK_FP8)
    Path("in/recipe.yaml").write_text("stage:\n  modifiers:\n    SmoothQuantModifier: !!python/tuple [1]\n")
    new = torch.randn(128, 128)
    for source in ({"a.weight": new, "norm.weight": torch.zeros(128)}, by_transformers(new)):
        run(f"apply-delta in {checkpoint(source)} -o out")
        assert_weights("out/model.safetensors", by_transformers(new))


def test_verify_fails_a_replica_that_changed_and_a_folder_that_loaders_read_in_two_ways():
    tiny_llama().save_pretrained("base")
    run("publish channel base")
    run("pull channel replica")
    run("verify replica")
    checkpoint(tiny_llama().state_dict(), "replica/model.safetensors")
    assert "pull again" in run_json("verify replica", 1)["findings"][0]["remedy"]
    Path("base/adapter_config.json").write_text("{}")
    assert "adapter" in run("verify base", 1).stdout and "adapter" in run("inspect base").stderr
