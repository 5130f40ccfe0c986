"""Floats go into quantized weights, and the library that owns each scheme says which bits must come out."""

from pathlib import Path

import pt2kit
import pytest
import torch
from harness import (
    TOKENS,
    Bag,
    archive,
    assert_weights,
    bits,
    checkpoint,
    described,
    program_of,
    refuse,
    run,
    run_json,
    skeleton,
    tiny_llama,
    weights_of,
)
from quantizers import (
    BLOCK_FP8,
    Recommender,
    TableBatched,
    awkward,
    by_compressed_tensors,
    by_pt2e,
    by_torchao,
    by_transformers,
    by_vllm,
    decoded_blocks,
    folder,
    layer_of,
)
from safetensors.torch import load_file
from torch import nn

APPLY = "apply-delta in.pt2 new.safetensors -o out.pt2"
IN_PLACE = "apply-delta in new.safetensors --in-place"
STORED = "in/model.safetensors"
X = torch.linspace(-1, 1, 192).view(2, 96)


def parts_of(path):
    found = {}
    for name, tensor in weights_of(path).items():
        keys = tensor.__tensor_flatten__()[0] if hasattr(tensor, "qdata") else ()
        found |= {f"{name}.{key}": bits(getattr(tensor, key)) for key in keys} or {name: bits(tensor)}
    return found


@pytest.mark.parametrize(
    ("judge", "config", "flag"),
    [
        (by_transformers, {}, ""),
        (by_vllm, {}, "--recipe vllm"),
        (lambda weight: by_vllm(weight, True), {"scale_fmt": "ue8m0"}, ""),
    ],
)
@pytest.mark.parametrize("shape", [(300, 700), (130, 200)])
def test_block_fp8(judge, config, flag, shape):
    folder(judge(torch.randn(shape)) | {"a.input_scale": torch.ones(())}, BLOCK_FP8 | config)
    new = awkward(*shape, torch.bfloat16)
    checkpoint({"a.weight": new})
    report = run_json(f"{IN_PLACE} {flag} --allow calibration")
    assert_weights(STORED, judge(new) | {"a.input_scale": torch.ones(())})
    (change,), error = report["changes"], decoded_blocks(judge(new)).double() - new
    assert change["max_error"] == pytest.approx(error.abs().max().item(), 1e-4)
    assert change["quantization"]["relative_error"] == pytest.approx((error.norm() / new.double().norm()).item(), 1e-3)
    assert change["quantization"]["recipe"] == ("transformers" if judge is by_transformers else "vllm")
    assert "calibration" in report["notes"][0]


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32])
@pytest.mark.parametrize("codes", [{"type": "float"}, {"type": "int"}, {"type": "int", "symmetric": False}])
def test_compressed_tensors(dtype, codes):
    extras = {"group": {"group_size": 32}, "block": {"block_structure": [16, 32]}}
    for strategy in ("tensor", "channel", "group", "block"):
        settings = codes | {"strategy": strategy} | extras.get(strategy, {})
        folder(*by_compressed_tensors(torch.randn(64, 640).to(dtype), settings))
        new = awkward(64, 640, dtype)
        checkpoint({"a.weight": new})
        run(IN_PLACE)
        assert_weights(STORED, by_compressed_tensors(new, settings)[0])


@pytest.mark.parametrize("decomposed", [False, True])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
@pytest.mark.parametrize("kind", ["Int8WeightOnly", "Float8WeightOnly", "groups"])
def test_torchao_in_archives(kind, dtype, decomposed):
    from torchao.quantization import PerGroup

    settings = {"granularity": PerGroup(32)} if kind == "groups" else {"kind": kind}
    new = awkward(40, 96, zeros=kind != "Float8WeightOnly")
    for weight, path in ((torch.randn(40, 96), "in.pt2"), (new, "fresh.pt2")):
        program = torch.export.export(by_torchao(layer_of(weight.to(dtype)), **settings), (X.to(dtype),))
        torch.export.save(program.run_decompositions({}) if decomposed else program, path)
    checkpoint({"0.weight": new})
    run("materialize in.pt2 --weights new.safetensors --strict -o filled.pt2")
    run("apply-delta in.pt2 fresh.pt2 -o copied.pt2")
    run("apply-delta in.pt2 new.safetensors --in-place")
    assert parts_of("in.pt2") == parts_of("filled.pt2") == parts_of("copied.pt2") == parts_of("fresh.pt2")
    run("extract in.pt2 --rename 0.weight=w -o parts.safetensors")
    assert decomposed or described("parts.safetensors")["w"]["parts"][:2] == ["_w_qdata", "_w_scale"]
    run("verify in.pt2")


def test_torchao_in_checkpoints():
    from safetensors.torch import save_file
    from torchao.prototype.safetensors.safetensors_support import flatten_tensor_state_dict

    old, new = (by_torchao(layer_of(torch.randn(40, 96).bfloat16())).state_dict() for _ in range(2))
    save_file(*flatten_tensor_state_dict(old)[:1], "in.safetensors", flatten_tensor_state_dict(old)[1])
    torch.save(new, "new.pt")
    run("apply-delta in.safetensors new.pt --in-place")
    assert_weights("in.safetensors", flatten_tensor_state_dict(new)[0])
    floats = layer_of(awkward(40, 96, torch.bfloat16))
    pt2kit.apply_delta("in.safetensors", floats.state_dict(), in_place=True)
    assert_weights("in.safetensors", flatten_tensor_state_dict(by_torchao(floats).state_dict())[0])


def test_a_live_language_model_follows_floats_and_a_quantized_tie_is_not_left_stale():
    old, new = (tiny_llama(tie_word_embeddings=True) for _ in range(2))
    served = by_torchao(old)
    torch.save(served.state_dict(), "in.pt")
    for model, path in ((old, "old"), (new, "new")):
        model.save_pretrained(path)
    expected = by_torchao(new)(TOKENS[None]).logits
    run("extract in.pt -o in.safetensors")
    run("apply-delta in.safetensors new -o out.safetensors")
    run("make-delta old new --like in.safetensors -o step.safetensors")
    weights = pt2kit.load("in.pt")
    pt2kit.bind(served, weights)
    for delta, options in ((new.state_dict(), {}), (old.state_dict(), {"no_staging": True}), ("step.safetensors", {})):
        weights.apply_delta(delta, **options)
        assert torch.equal(served(TOKENS[None]).logits, expected) == (not options)
    run("apply-delta in.safetensors step.safetensors --in-place")
    assert_weights("in.safetensors", load_file("out.safetensors"))


@pytest.mark.parametrize("per_channel", [True, False])
def test_pt2e(per_channel):
    new = awkward(40, 96)
    archive(by_pt2e(layer_of(new.flip(0) * 1.1), X, per_channel), args=(X,))
    archive(by_pt2e(layer_of(new), X, per_channel), "fresh.pt2", args=(X,))

    def weight_scale(path):
        nodes = [node for node in program_of(path).graph.nodes if "frozen" in str(node.args)]
        return [] if per_channel else nodes[0].args[1:]

    checkpoint({"0.weight": new})
    if not per_channel:
        refuse(f"{APPLY} --save-undo undo.safetensors", "number in the graph")
        with pytest.raises(pt2kit.Error, match="number in the graph"):
            pt2kit.load("in.pt2").apply_delta("new.safetensors")
    assert "calibration" in run(APPLY).stdout
    run("materialize in.pt2 --weights fresh.pt2 -o copied.pt2")
    run("apply-delta in.pt2 new.safetensors --in-place")
    for path in ("in.pt2", "out.pt2", "copied.pt2"):
        assert (parts_of(path), weight_scale(path)) == (parts_of("fresh.pt2"), weight_scale("fresh.pt2"))


def test_pt2e_in_unsigned_codes():
    spec, new = {"dtype": torch.uint8, "quant_min": 0, "quant_max": 255}, awkward(40, 96)
    for weight, path in ((new.flip(0) * 1.1, "in.pt2"), (new, "fresh.pt2")):
        archive(by_pt2e(layer_of(weight), X, True, **spec), path, args=(X,))
    checkpoint({"0.weight": new})
    run(APPLY)
    assert parts_of("out.pt2") == parts_of("fresh.pt2")
    checkpoint({"_frozen_param0": torch.ones(40, 96, dtype=torch.uint8)})
    refuse(APPLY, "come without _scale_0")


@pytest.mark.parametrize("bias", [True, False])
@pytest.mark.parametrize("kind", ["convolution", "linear"])
def test_pt2e_takes_only_codes_for_a_layer_with_a_folded_norm(bias, kind):
    model, example = nn.Sequential(nn.Linear(96, 4, bias=bias), nn.BatchNorm1d(4)).eval(), X
    if kind == "convolution":
        model, example = nn.Sequential(nn.Conv2d(2, 4, 3, bias=bias), nn.BatchNorm2d(4)).eval(), X.view(1, 2, 8, 12)
    archive(by_pt2e(model, example, True), args=(example,))
    checkpoint(model.state_dict() if bias else {"0.weight": model[0].weight})
    refuse(f"{APPLY} --ignore-unknown", "batch norm")
    nn.init.normal_(model[0].weight)
    archive(by_pt2e(model, example, True), "fresh.pt2", args=(example,))
    run("extract fresh.pt2 -o new.safetensors")
    run("make-delta in.pt2 new.safetensors -o step.safetensors")
    for delta in ("new", "step"):
        run(f"apply-delta in.pt2 {delta}.safetensors -o out.pt2")
        assert parts_of("out.pt2") == parts_of("fresh.pt2")


@pytest.mark.parametrize("folded", [lambda weight: weight * 0.9, torch.t])
def test_pt2e_takes_no_floats_where_it_has_folded_more_than_the_weight(folded):
    forward = {"forward": lambda self, x: nn.functional.linear(x, folded(self.weight))}
    model = nn.Sequential(type("Layer", (nn.Linear,), forward)(96, 96))
    archive(by_pt2e(model, X, True), args=(X,))
    checkpoint(model.state_dict())
    refuse(APPLY, "folded")


def test_codes_of_another_layout_are_decoded_and_quantized_again():
    symmetric = {"type": "int", "strategy": "channel"}
    parts, config = by_compressed_tensors(torch.randn(8, 64), symmetric)
    folder(parts, config, "new")
    folder(*by_compressed_tensors(torch.rand(8, 64), symmetric | {"symmetric": False}))
    run("apply-delta in new --in-place")
    values = parts["a.weight"] * parts["a.weight_scale"]
    assert_weights(STORED, by_compressed_tensors(values, symmetric | {"symmetric": False})[0])
    refuse("apply-delta new new --exclude a.weight_scale -o out", "left behind")


@pytest.mark.parametrize("alignment", [1, 16])
def test_table_batched_embeddings(alignment):
    def named(tables):
        return {f"bags.tables.{number}.weight": table for number, table in enumerate(tables)}

    def assert_holds(tables, path="in.pt2"):
        assert_weights(path, {"bags.weights_host": TableBatched(tables, alignment).bags.weights_host})

    old, new = ([awkward(rows, 24) for rows in (9, 20_000, 7, 6, 8)] for _ in range(2))
    archive(TableBatched(old, alignment), args=TableBatched.IDS)
    checkpoint(named(old), "old.safetensors")
    checkpoint(named(new))
    run("publish channel in.pt2")
    run("publish channel new.safetensors")
    run("pull channel out.pt2")
    assert_holds(new, "out.pt2")
    refuse("publish channel " + checkpoint(named(old[:4]), "some.safetensors"), "bags.tables.4.weight")
    run("make-delta old.safetensors new.safetensors --like in.pt2 -o step.safetensors")
    run("apply-delta in.pt2 step.safetensors --in-place")
    ids, delta = torch.tensor([5, 0, 2]), {}
    for name, table in named(new).items():
        table[ids] = torch.randn(3, 24)
        delta |= {f"{name}.rows": ids, f"{name}.values": table[ids]}
    run(f"apply-delta in.pt2 {checkpoint(delta)} --in-place")
    assert_holds(new)
    run("extract in.pt2 --dequantize -o values.safetensors")
    values = load_file("values.safetensors")
    looked_up = [values[f"bags.tables.{table}.weight"][row] for row, table in enumerate((0, 1, 1, 2, 3, 4))]
    torch.testing.assert_close(program_of("in.pt2").module()(*TableBatched.IDS)[0], torch.cat(looked_up))
    checkpoint({"bags.weights_host.rows": torch.tensor([1]), "bags.weights_host.values": torch.ones(1)})
    refuse(APPLY, "FBGEMM", "bags.tables.0.weight")


def test_torchrec_tables_have_the_trainers_names():
    old, new = ({"users": torch.randn(10, 8), "goods": torch.randn(7, 16)} for _ in range(2))
    archive(Recommender(old), args=Recommender.IDS, strict=False)
    fresh = Recommender(new)
    for delta in ({f"ebc.embedding_bags.{name}.weight": table for name, table in new.items()}, fresh.state_dict()):
        checkpoint(delta)
        assert not run(APPLY).stderr
        assert torch.equal(program_of("out.pt2").module()(*Recommender.IDS), fresh(*Recommender.IDS))


def test_partial_changes_requantize_the_rows_that_share_their_scales():
    parts = by_transformers(torch.randn(300, 256))
    folder(parts, BLOCK_FP8)
    floats, row = decoded_blocks(parts), torch.randn(1, 256) * 9
    floats[130] = row
    checkpoint({"a.weight.rows": torch.tensor([130]), "a.weight.values": row})
    assert f"{127 * 256} values of a.weight" in run_json(IN_PLACE)["notes"][0].replace(",", "")
    fresh = by_transformers(floats)
    parts["a.weight"][128:256], parts["a.weight_scale_inv"][1] = (
        fresh["a.weight"][128:256],
        fresh["a.weight_scale_inv"][1],
    )
    assert_weights(STORED, parts)


def test_a_rank_quantizes_its_own_rows():
    settings, new = {"type": "int", "strategy": "channel"}, awkward(6000, 128)
    folder(*by_compressed_tensors(torch.randn(6000, 128), settings))
    weights = pt2kit.load("in", shard="1/2", shard_tables="a.weight*")
    weights.apply_delta({"a.weight": new})
    new[[5999, 3]] = torch.randn(2, 128)
    weights.apply_delta({"a.weight.rows": torch.tensor([5999, 3]), "a.weight.values": new[[5999, 3]]})
    for name, part in by_compressed_tensors(new, settings)[0].items():
        assert torch.equal(torch.from_dlpack(weights[name]), part[3000:])


def test_a_lora_after_new_floats_and_what_rounding_erases():
    folder(by_transformers(torch.randn(256, 384)), BLOCK_FP8)
    base, left, right = torch.randn(256, 384), torch.randint(1, 9, (256, 1)) / 64, torch.randint(1, 9, (1, 384)) / 64
    checkpoint({"a.weight": base})
    Path("lora").mkdir()
    Path("lora/adapter_config.json").write_text('{"peft_type": "LORA", "r": 1, "lora_alpha": 1}')
    factors = {"base_model.model.a.lora_A.weight": right, "base_model.model.a.lora_B.weight": left}
    checkpoint(factors, "lora/adapter_model.safetensors")
    before = by_transformers(base)
    after = by_transformers(decoded_blocks(before) + left @ right)
    survives = ((decoded_blocks(after) - decoded_blocks(before)) * (left @ right)).sum() / (left @ right).square().sum()
    line = "apply-delta in new.safetensors lora --in-place --save-undo undo.safetensors"
    refuse(line, f"keep only {survives:.0%}")
    change = run_json(f"{line} --allow erased-adapter")["changes"][1]
    assert_weights(STORED, after)
    kept = (before["a.weight"].float() == after["a.weight"].float()).double().mean().item()
    assert change["quantization"]["erased_share"] == pytest.approx(kept)


def test_a_quantized_source_is_one_tensor_of_values():
    parts = by_transformers(awkward(200, 300))
    folder(parts, BLOCK_FP8)
    values = decoded_blocks(parts)
    skeleton(lambda: Bag({"w": torch.empty(300, 200).bfloat16()}))
    Path("map.json").write_text('{"rules": [{"transpose": "a.weight"}]}')
    run("materialize in.pt2 --weights in --map map.json --rename a.weight=w --strict -o out.pt2")
    assert_weights("out.pt2", {"w": values.t().bfloat16()})
    listed = described("in", "--stats")["a.weight"]
    assert listed["scheme"] == "FP8 float8_e4m3fn in blocks of 128x128" and listed["parts"] == list(parts)
    assert listed["stats"]["max"] == values.max().item()
    checkpoint({"a.weight": values + 0.5})
    (difference,) = run_json("diff in new.safetensors", 1)["tensors"]
    assert difference["max_error"] == pytest.approx(0.5, 1e-4)
    run("extract in --only a.weight -o parts.safetensors")
    run("diff in parts.safetensors")
    refuse("apply-delta parts.safetensors new.safetensors --in-place", "--recipe")
    refuse("extract in --dtype bfloat16 -o cast.safetensors", "--dequantize")


@pytest.mark.parametrize("bad", [torch.nan, torch.inf])
def test_values_and_scales_that_are_not_finite(bad):
    parts, new = by_transformers(torch.randn(256, 128)), torch.randn(256, 128)
    folder(parts, BLOCK_FP8)
    new[200, 3] = parts["a.weight_scale_inv"][1] = bad
    checkpoint({"a.weight": new})
    refuse(f"{IN_PLACE} --allow-nan --saturate", "a.weight", "not finite")
    folder(parts, BLOCK_FP8)
    assert "scales" in run_json("verify in", 1)["findings"][0]["problem"]


@pytest.mark.parametrize(
    ("method", "word", "codes", "dtype", "scales"),
    [
        ("gptq", "GPTQ", "qweight", torch.int32, "scales"),
        ("awq", "AWQ", "qweight", torch.int32, "scales"),
        ("bitsandbytes", "bitsandbytes", "weight", torch.uint8, "weight.absmax"),
        ("modelopt", "FP4", "weight", torch.uint8, "weight_scale_2"),
    ],
)
def test_an_unknown_scheme_is_named_and_takes_only_its_own_bytes(method, word, codes, dtype, scales):
    old, new = ({f"a.{codes}": torch.randint(99, (8, 8), dtype=dtype), f"a.{scales}": torch.rand(8)} for _ in range(2))
    folder(old, {"quant_method": method})
    checkpoint({"a.weight": torch.ones(8, 8)})
    refuse(f"{IN_PLACE} --ignore-unknown", word)
    refuse("apply-delta new.safetensors in --in-place --ignore-unknown", word)
    refuse("extract in --dequantize -o values.safetensors", word)
    run(f"make-delta in {checkpoint(new)} -o step.safetensors")
    for delta in ("step", "new"):
        run(f"apply-delta in {delta}.safetensors -o {delta}")
        assert_weights(f"{delta}/model.safetensors", new)


@pytest.mark.parametrize("sizes", [[128.0, 128.0], ["128", "128"], 128])
def test_a_block_size_that_is_no_pair_of_integers_is_named(sizes):
    folder(by_vllm(torch.randn(8, 8)), BLOCK_FP8 | {"weight_block_size": sizes})
    refuse(f"apply-delta in {checkpoint({'a.weight': torch.ones(8, 8)})} --dry-run", "weight_block_size")
