"""Floats into NVFP4, MX, packed integers and ModelOpt's FP8. The library that owns each layout is the judge."""

import json
from pathlib import Path

import pt2kit
import pytest
import safetensors.torch
import torch
import transformers
from four_bits import COMPRESSED_TENSORS, MODELOPT, SIZES, compressed, llama, save_quantized, stored, weights_only
from harness import assert_weights, bits, checkpoint, described, folder_digest, refuse, run, run_json
from torch import nn

Q, K, V, OUT = (f"model.layers.0.self_attn.{letter}_proj.weight" for letter in "qkvo")
DOWN = "model.layers.0.mlp.down_proj.weight"


def awkward(model):
    """Gives the layers groups of zeros, of -0, of one sign, of ties, and of every size that the dtype has."""
    limits = torch.finfo(model.dtype)
    for name in (Q, OUT, DOWN):
        weight = model.get_parameter(name)
        weight[0], weight[1], weight[2, :32], weight[3], weight[4] = 0, -0.0, 0, weight[3].abs(), -weight[4].abs()
        weight[5] = (torch.arange(weight.shape[1]) % 49 - 24) / 512
        weight[6, ::2] = -0.0
    sizes = torch.linspace(torch.tensor(limits.tiny).log2() - 4, torch.tensor(limits.max).log2() - 3, 120)
    model.get_parameter(OUT)[8:] = torch.randn(120, 128).clamp(-3, 3) * sizes.exp2()[:, None]
    model.get_parameter(DOWN)[8:] *= torch.logspace(-6, 0, 120)[:, None]
    return model


def assert_same(found, expected):
    assert weights_only(found).keys() == weights_only(expected).keys()
    for name, tensor in weights_only(expected).items():
        assert bits(found[name]) == bits(tensor), name


def takes_floats(preset, old, new, **settings):
    save_quantized(old, preset, "served", **settings)
    report = run_json(f"apply-delta served {checkpoint(new.state_dict())} -o out --allow calibration")
    assert_same(stored("out"), save_quantized(new, preset, "expected", **settings))
    return report


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32])
@pytest.mark.parametrize("preset", COMPRESSED_TENSORS)
def test_compressed_tensors_codes_and_scales(preset, dtype):
    takes_floats(preset, llama(dtype), awkward(llama(dtype)))


@pytest.mark.parametrize("preset", MODELOPT)
def test_modelopt_codes_and_scales(preset):
    new = awkward(llama())
    new.get_parameter(OUT).clamp_(-1e15, 1e15)  # ModelOpt calibrates by running the model, which must not overflow.
    assert {
        change["quantization"]["recipe"]
        for change in takes_floats(preset, llama(), new)["changes"]
        if change["name"] == Q
    } == {"modelopt"}


@pytest.mark.parametrize("settings", [{"strategy": "channel", "group_size": None}, {"group_size": 32, "num_bits": 8}])
@pytest.mark.parametrize("preset", ["W4A16", "W4A16_ASYM"])
def test_packed_integers_by_channel_and_in_other_groups(preset, settings):
    takes_floats(preset, llama(), awkward(llama()), **settings)


def test_a_modelopt_folder_that_has_only_its_own_config_file():
    new = llama()
    save_quantized(llama(), "NVFP4_DEFAULT_CFG", "served")
    config = json.loads(Path("served/config.json").read_text())
    del config["quantization_config"]
    Path("served/config.json").write_text(json.dumps(config))
    run(f"apply-delta served {checkpoint(new.state_dict())} -o out --allow calibration")
    assert_same(stored("out"), save_quantized(new, "NVFP4_DEFAULT_CFG", "expected"))


def test_float32_values_are_first_rounded_to_the_models_dtype():
    new = llama(torch.float32)
    save_quantized(llama(), "NVFP4A16", "served")
    run(f"apply-delta served {checkpoint(new.state_dict())} -o out")
    assert_same(stored("out"), save_quantized(new.bfloat16(), "NVFP4A16", "expected"))


def test_each_expert_shares_a_global_scale_between_its_gate_and_its_up_projection():
    """The trainer has fused experts, and the folder has a layer for each."""
    config = transformers.Qwen3MoeConfig(
        **SIZES, num_key_value_heads=2, num_experts=3, num_experts_per_tok=2, moe_intermediate_size=32
    )
    trainer = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)

    def quantized_experts():
        experts, fused = nn.ModuleList(), trainer.model.layers[0].mlp.experts
        for gate_up, down in zip(fused.gate_up_proj.data, fused.down_proj.data, strict=True):
            layers = dict(zip(("gate_proj", "up_proj", "down_proj"), (*gate_up.chunk(2), down), strict=True))
            experts.append(
                nn.ModuleDict({name: nn.Linear(*weight.T.shape, bias=False) for name, weight in layers.items()})
            )
            experts[-1].load_state_dict({f"{name}.weight": weight for name, weight in layers.items()}, assign=True)
        model, compressor = compressed(experts, "NVFP4A16")
        compressor.update_config("served")
        return model.state_dict(prefix="model.layers.0.mlp.experts.")

    trainer.save_pretrained("served")
    floats = {name: tensor.clone() for name, tensor in stored("served").items() if ".experts." not in name}
    checkpoint(floats | quantized_experts(), "served/model.safetensors")
    trainer.model.layers[0].mlp.experts.gate_up_proj.data.normal_()
    run(f"apply-delta served {checkpoint(trainer.state_dict())} -o out")
    assert_same(stored("out"), floats | quantized_experts())


def decoded(folder):
    run(f"extract {folder} --dequantize -o decoded.safetensors")
    return safetensors.torch.load_file("decoded.safetensors")


@pytest.mark.parametrize("preset", COMPRESSED_TENSORS)
def test_a_compressed_folder_as_a_source_has_the_values_that_its_library_decodes(preset):
    model = llama(torch.float32)
    save_quantized(model, preset, "served")
    judge, compressor = compressed(model, preset)
    compressor.decompress_model(judge)
    found, expected = decoded("served"), judge.get_parameter(Q)
    assert found.keys() == model.state_dict().keys()
    torch.testing.assert_close(found[Q].to(expected.dtype), expected.data, rtol=0, atol=0)
    assert described("served", "--stats")[Q]["stats"]["max"] == pytest.approx(found[Q].max().item())
    assert Q in {item["name"] for item in run_json(f"diff {checkpoint(model.state_dict())} served", 1)["tensors"]}


def test_modelopts_nvfp4_as_a_source():
    from modelopt.torch.quantization.qtensor import NVFP4QTensor

    parts = save_quantized(llama(), "NVFP4_DEFAULT_CFG", "served")
    scales = {"scale": parts[f"{Q}_scale"], "double_scale": parts[f"{Q}_scale_2"], "block_sizes": {-1: 16}}
    assert torch.equal(
        decoded("served")[Q], NVFP4QTensor(torch.Size([128, 128]), torch.float32, parts[Q]).dequantize(**scales)
    )


def global_scales(folder):
    return [stored(folder)[f"{name}_global_scale"].item() for name in (Q, K, V)]


def test_one_of_three_fused_layers_keeps_the_global_scale_or_is_refused():
    model = llama()
    save_quantized(model, "NVFP4A16", "served")
    weight = model.get_parameter(Q)
    refuse(f"apply-delta served {checkpoint({Q: 3 * weight})} -o out", K, V)

    model.get_parameter(K)[0, 0] = 0.5  # The peak is in another layer, so quantizing afresh keeps it too.
    save_quantized(model, "NVFP4A16", "peaked")
    weight.normal_(std=0.05)
    report = run_json(f"apply-delta peaked {checkpoint({Q: weight})} -o out")
    assert_same(stored("out"), save_quantized(model, "NVFP4A16", "expected"))
    assert any("is kept" in note for note in report["notes"])

    parts = {name: tensor for name, tensor in stored("out").items() if name.startswith(Q)}
    refuse(f"apply-delta served {checkpoint(parts)} -o mixed", "an engine fuses it with", K)


def test_the_recipe_that_keeps_a_global_scale_while_the_values_fit():
    model = llama()
    model.get_parameter(Q)[0, 0] = 0.5
    before = save_quantized(model, "NVFP4A16", "served")
    for peak, is_kept in ((0.4, True), (0.51, True), (0.6, False), (0.1, False)):
        model.get_parameter(Q)[0, 0] = peak
        report = run_json(
            f"apply-delta served {checkpoint(model.state_dict())} --recipe keep-global-scale -o out{peak}"
        )
        found = stored(f"out{peak}")
        assert any("quantizing afresh" in note for note in report["notes"]) == is_kept
        if is_kept:
            assert global_scales(f"out{peak}") == global_scales("served")
            assert torch.equal(found[f"{Q}_packed"][1:], before[f"{Q}_packed"][1:])
            assert decoded(f"out{peak}")[Q][0, 0].item() == pytest.approx(peak, rel=1 / 16)
        else:
            assert_same(found, save_quantized(model, "NVFP4A16", f"expected{peak}"))


@pytest.mark.parametrize("preset", ["NVFP4A16", "MXFP4", "MXFP8", "W4A16", "W8A16"])
def test_rows_change_alone(preset):
    model, rows = llama(), torch.tensor([77, 3])
    model.get_parameter(DOWN)[0, 0] = 1
    save_quantized(model, preset, "served")
    values = model.get_parameter(DOWN)[rows] = torch.randn(2, 256).bfloat16() / 9
    run(f"apply-delta served {checkpoint({f'{DOWN}.rows': rows, f'{DOWN}.values': values})} --in-place")
    assert_same(stored("served"), save_quantized(model, preset, "expected"))


@pytest.mark.parametrize("preset", ["NVFP4A16", "MXFP4", "W4A16_ASYM"])
def test_a_row_leaves_all_rows_that_share_nothing_with_it(preset):
    save_quantized(llama(), preset, "served")
    before, values = decoded("served")[DOWN], torch.randn(1, 256).clamp(-2, 2) / 50
    run(f"apply-delta served {checkpoint({f'{DOWN}.rows': torch.tensor([9]), f'{DOWN}.values': values})} --in-place")
    after = decoded("served")[DOWN]
    assert torch.equal(after[:8], before[:8]) and torch.equal(after[16:], before[16:])
    assert (after[9] - values[0]).norm() < 0.2 * values.norm() and (after[10] - before[10]).norm() < 0.05 * before[
        10
    ].norm()


@pytest.mark.parametrize("preset", ["NVFP4A16", "MXFP4", "W4A16_ASYM"])
def test_a_lora_is_added_to_the_decoded_values(preset):
    save_quantized(llama(), preset, "served")
    before, left, right = decoded("served")[DOWN], torch.randn(128, 2) / 4, torch.randn(2, 256) / 4
    Path("lora").mkdir()
    Path("lora/adapter_config.json").write_text('{"peft_type": "LORA", "r": 2, "lora_alpha": 2}')
    layer = "base_model.model." + DOWN.removesuffix("weight")
    checkpoint({f"{layer}lora_A.weight": right, f"{layer}lora_B.weight": left}, "lora/adapter_model.safetensors")
    run("apply-delta served lora -o out")
    expected = before + left @ right
    assert (decoded("out")[DOWN] - expected).norm() < 0.15 * expected.norm()


@pytest.mark.parametrize("preset", ["NVFP4", "MXFP8", "W4A16_ASYM"])
def test_live_weights_slices_channels_and_packed_deltas(preset):
    old, new = llama(), llama()
    save_quantized(old, preset, "served")
    expected = weights_only(save_quantized(new, preset, "expected"))
    run("publish channel served")
    live, follower = pt2kit.load("served"), pt2kit.load("channel")
    codes = next(name for name in (f"{DOWN}_packed", DOWN) if name in expected)
    half = expected[codes].shape[1] // 2
    columns = torch.empty_like(expected[codes][:, half:].contiguous())
    rank = pt2kit.attach("channel", {codes: pt2kit.Slice(columns, (0, half))})
    allowed = {"allow": "calibration"}
    live.apply_delta(new.state_dict(), **allowed)
    publisher = pt2kit.Publisher("channel", **allowed)
    for model in (llama(), new):
        publisher.publish(model.state_dict(), wait=False)
    publisher.flush()
    assert follower.pull("channel") and rank.pull("channel") and bits(columns) == bits(expected[codes][:, half:])
    for weights in (live, follower):
        assert_same({name: torch.from_dlpack(tensor) for name, tensor in weights.items()}, expected)
    pt2kit.make_delta(old.state_dict(), new.state_dict(), "step.safetensors", like="served", **allowed)
    run("apply-delta served step.safetensors --in-place")
    assert_same(stored("served"), expected)


@pytest.mark.parametrize("value", [float("nan"), float("inf")])
@pytest.mark.parametrize("preset", ["NVFP4A16", "MXFP4", "MXFP8", "W4A16_ASYM"])
def test_a_value_that_is_not_finite_is_refused_with_nothing_written(preset, value):
    model = llama()
    save_quantized(model, preset, "served")
    model.get_parameter(K)[100, 17] = value
    source, before = checkpoint(model.state_dict()), folder_digest()
    refuse(f"apply-delta served {source} --in-place --allow-nan", K, "not finite")
    assert folder_digest() == before


def edit_weight_rules(**settings):
    config = json.loads(Path("served/config.json").read_text())
    for group in config["quantization_config"]["config_groups"].values():
        group["weights"] |= settings
    Path("served/config.json").write_text(json.dumps(config))


SIGNS = {
    "GPTQModifier": lambda: Path("served/recipe.yaml").write_text("modifiers:\n  GPTQModifier: {block_size: 128}\n"),
    "AWQModifier": lambda: Path("served/recipe.yaml").write_text("modifiers:\n  AWQModifier: !!python/tuple [1]\n"),
    "the observer mse": lambda: edit_weight_rules(observer="mse"),
    "actorder": lambda: edit_weight_rules(actorder="weight"),
}


@pytest.mark.parametrize("sign", SIGNS)
@pytest.mark.parametrize("preset", ["W4A16", "FP8_DYNAMIC"])
def test_a_folder_that_was_not_made_by_plain_rounding_takes_codes_and_no_floats(preset, sign):
    new = llama()
    save_quantized(llama(), preset, "served")
    expected = save_quantized(new, preset, "expected")
    SIGNS[sign]()
    line = f"apply-delta served {checkpoint(new.state_dict())} -o out"
    refuse(line, sign, "--allow plain-rounding")
    for allowed in (f"{line} --allow plain-rounding", "apply-delta served expected/model.safetensors -o out"):
        run(allowed)
        assert_same(stored("out"), expected)


def test_modelopts_awq_takes_no_floats():
    model = llama()
    parts = save_quantized(model, "NVFP4_DEFAULT_CFG", "served")
    checkpoint(parts | {OUT.replace("weight", "pre_quant_scale"): torch.ones(128)}, "served/model.safetensors")
    refuse(f"apply-delta served {checkpoint(model.state_dict())} -o out", Q, "ModelOpt's")


def test_f4_takes_its_own_bytes_and_packed_deltas():
    old, new = ({"a": torch.randint(256, (5, 6), dtype=torch.uint8).view(torch.float4_e2m1fn_x2)} for _ in range(2))
    checkpoint(old, "old.safetensors")
    run(f"make-delta old.safetensors {checkpoint(new)} -o step.safetensors")
    run("publish channel old.safetensors")
    live = pt2kit.load("channel")
    for delta in ("step", "new"):
        run(f"apply-delta old.safetensors {delta}.safetensors -o out.safetensors")
        assert_weights("out.safetensors", new)
    pt2kit.publish("channel", new)
    assert live.pull("channel") and bits(torch.from_dlpack(live["a"])) == bits(new["a"])
    run("extract channel -o pulled.safetensors")
    assert_weights("pulled.safetensors", new)
    refuse(f"apply-delta old.safetensors {checkpoint({'a': torch.ones(5, 6)})} -o out.safetensors", "never cast")


def test_the_scales_of_activations_are_not_taken_from_another_scheme():
    model = llama()
    before = save_quantized(model, "FP8_DEFAULT_CFG", "served")
    save_quantized(model, "NVFP4_DEFAULT_CFG", "other")
    run("apply-delta served other -o out")
    name = Q.replace("weight", "input_scale")
    assert stored("out")[name] == before[name] != stored("other")[name]


@pytest.mark.parametrize("preset", ["W4A16", "MXFP4", "MXFP8"])
def test_a_quantized_head_that_is_tied_to_the_embedding_follows_it_or_is_refused(preset):
    def with_own_head(model):
        model.lm_head.weight = nn.Parameter(model.lm_head.weight.clone())
        return model

    old, new = (llama(tie_word_embeddings=True) for _ in range(2))
    new.save_pretrained("tuned")
    save_quantized(with_own_head(old), preset, "served", ignore=())
    refuse("apply-delta served tuned/model.safetensors -o out", "lm_head.weight")
    run("apply-delta served tuned -o out")
    assert_same(stored("out"), save_quantized(with_own_head(new), preset, "expected", ignore=()))


def test_the_codes_of_a_rotated_folder_are_refused_for_one_that_is_not():
    for folder in ("served", "rotated"):
        save_quantized(llama(), "W4A16", folder)
    config = json.loads(Path("rotated/config.json").read_text())
    config["quantization_config"]["transform_config"] = {"config_groups": {"R1": {"type": "hadamard"}}}
    Path("rotated/config.json").write_text(json.dumps(config))
    for line in ("served rotated", "rotated served"):
        refuse(f"apply-delta {line} -o out", "transform_config is not the target's")


def test_a_float_name_leaves_its_parts_out_of_an_extracted_folder():
    parts = save_quantized(llama(), "NVFP4A16", "served")
    run(f"extract served --exclude {Q} -o out/")
    assert stored("out").keys() == {name for name in parts if not name.startswith(Q)}


def test_a_last_word_that_is_not_full_is_not_decoded_as_values():
    save_quantized(llama(intermediate_size=100), "W4A16", "served", strategy="channel", group_size=None)
    refuse("extract served --dequantize -o out.safetensors", DOWN)


@pytest.mark.parametrize(("preset", "part", "value"), [("MXFP4", "scale", 255), ("NVFP4A16", "global_scale", 0)])
def test_verify_finds_a_scale_that_decodes_to_no_number(preset, part, value):
    parts = {name: tensor.clone() for name, tensor in save_quantized(llama(), preset, "served").items()}
    run("verify served")
    parts[f"{Q}_{part}"].view(-1)[0] = value
    checkpoint(parts, "served/model.safetensors")
    assert Q in run("verify served", 1).stdout


def test_a_group_of_packed_integers_does_not_hide_one_of_int8():
    new = llama()
    save_quantized(llama(), "W8A8", "served")
    config = json.loads(Path("served/config.json").read_text())
    packed = {"num_bits": 4, "type": "int", "strategy": "group", "group_size": 128}
    config["quantization_config"]["config_groups"] |= {
        "packed": {"format": "pack-quantized", "weights": packed},
        "unfinished": {"weights": packed | {"group_size": None}},
    }
    Path("served/config.json").write_text(json.dumps(config))
    run(f"apply-delta served {checkpoint(new.state_dict())} -o out")
    assert_same(stored("out"), save_quantized(new, "W8A8", "expected"))


def test_a_folder_that_only_modelopts_own_file_describes():
    save_quantized(llama(), "NVFP4_DEFAULT_CFG", "old")
    expected = save_quantized(model := llama(), "NVFP4_DEFAULT_CFG", "judge")
    config = json.loads(Path("old/config.json").read_text())
    del config["quantization_config"]
    Path("old/config.json").write_text(json.dumps(config))
    line = f"apply-delta old {checkpoint(model.state_dict())} -o out"
    run(line)
    name = "model.layers.0.mlp.down_proj.weight"
    assert torch.equal(stored("out")[name], expected[name])
    Path("old/hf_quant_config.json").write_text("")
    refuse(line, "hf_quant_config.json", "JSON")
