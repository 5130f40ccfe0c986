"""What trainers write: torch.distributed.checkpoint's default format, and slime's XOR deltas."""

import json
import os
import subprocess
import sys
import zlib
from pathlib import Path

import pt2kit
import pytest
import safetensors.torch
import torch
import torch.distributed.checkpoint as dcp
import xxhash
import zstandard
from harness import ROOT, Bag, archive, assert_weights, checkpoint, flip_bit_in, refuse, run, run_json


def test_a_checkpoint_from_four_ranks_of_torchrun():
    launch = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=4", "--master-addr=127.0.0.1"]
    subprocess.run(
        [*launch, ROOT / "tests/interop/saving_ranks.py"],
        check=True,
        env=os.environ | {"GLOO_SOCKET_IFNAME": "lo"},
    )
    for key in ("", "--key app.model"):
        assert run_json(f"diff expected saved {key}")["equal_tensors"] == 6
    assert not pt2kit.diff("expected", pt2kit.load("saved"))["differs"]
    refuse("apply-delta saved expected --in-place", "pt2 extract")
    os.remove("saved/__1_0.distcp")
    refuse("diff expected saved", "__1_0.distcp", "missing")

    assert run_json("diff expected ranks")["equal_tensors"] == 6
    assert run_json("diff expected-of-grid grid")["equal_tensors"] == 4
    os.remove("ranks/model_world_size_4_rank_2.pt")
    refuse("extract ranks -o out.safetensors", "rank")


@pytest.mark.parametrize("form", ["memory", "torch.save", "distributed"])
def test_float8_training_gives_its_full_precision_weights(form):
    from torchao.float8 import Float8LinearConfig, convert_to_float8_training

    model = torch.nn.Sequential(torch.nn.Linear(16, 16))
    expected = {name: tensor.clone() for name, tensor in model.state_dict().items()}
    config = Float8LinearConfig(enable_fsdp_float8_all_gather=True, emulate=True)
    state = convert_to_float8_training(model, config=config).state_dict()
    assert type(state["0.weight"]) is not torch.Tensor
    torch.save(state, "torch.save")
    dcp.save(state, checkpoint_id="distributed")
    pt2kit.extract(state if form == "memory" else form, "out.safetensors")
    assert_weights("out.safetensors", expected)


def test_several_state_dicts_damage_and_another_runs_file():
    first, second = {"w": torch.randn(3, 4).t()}, {"w": torch.randn(4, 3)}
    dcp.save({"model": first, "ema": second}, checkpoint_id="saved")
    refuse("extract saved -o out.safetensors", "--key", "ema, model")
    run("extract saved --key ema -o out.safetensors")
    assert_weights("out.safetensors", second)
    flip_bit_in("saved/__0_0.distcp", second["w"])
    refuse("extract saved --key ema -o out.safetensors", "CRC")
    dcp.save({"model": {"w": torch.ones(12)}, "ema": {"w": torch.ones(12)}}, checkpoint_id="other")
    os.replace("other/__0_0.distcp", "saved/__0_0.distcp")
    refuse("extract saved --key model -o out.safetensors", "__0_0.distcp")


def raw(tensor):
    return tensor.contiguous().view(-1).view(torch.uint8).numpy()


def xor_delta(old, new, version, kind="xxh3-128", **metadata):
    digest = xxhash.xxh3_128_hexdigest if kind == "xxh3-128" else lambda data: f"{zlib.adler32(data):08x}"
    folder = Path(f"weight_v{version:06d}")
    folder.mkdir(exist_ok=True)
    for name in new:
        frame = torch.frombuffer(bytearray(zstandard.compress(raw(old[name]) ^ raw(new[name]), 1)), dtype=torch.uint8)
        safetensors.torch.save_file({name: frame}, folder / f"{name}.safetensors", {name: digest(raw(new[name]))})
    about = {
        "version": f"{version:06d}",
        "base_version": f"{version - 1:06d}",
        "delta_encoding": "xor",
        "compression_format": "zstd",
        "checksum_format": kind,
    }
    index = {"metadata": about | metadata, "weight_map": {name: f"{name}.safetensors" for name in new}}
    (folder / "model.safetensors.index.json").write_text(json.dumps(index))
    return folder


def history():
    steps = [{"a": torch.randn(700, 400).bfloat16().t(), "b": torch.randn(5)}]
    for _ in range(2):
        steps.append({name: tensor + (torch.rand(tensor.shape) < 0.4) for name, tensor in steps[-1].items()})
    return steps


@pytest.mark.parametrize("kind", ["xxh3-128", "adler32"])
def test_a_chain_of_xor_deltas_on_each_kind_of_target(kind):
    steps = history()
    chain = [xor_delta(steps[0], steps[1], 1, kind), xor_delta(steps[1], steps[2], 2, kind), xor_delta({}, {}, 3, kind)]
    archive(Bag(steps[0]))
    checkpoint(steps[0], "in.safetensors")
    weights = pt2kit.load("in.safetensors", new_version="000000")
    weights.apply_delta(*chain)
    assert not pt2kit.diff(steps[2], weights)["differs"] and weights.version == "000003"
    for target in ("in.pt2", "in.safetensors"):
        run(f"apply-delta {target} {chain[0]} {chain[1]} --in-place")
        assert not pt2kit.diff(steps[2], target)["differs"]
        run(f"apply-delta {target} {chain[1]} --reverse --in-place")
        assert not pt2kit.diff(steps[1], target)["differs"] and pt2kit.inspect(target)["version"] == "000001"
    assert {item["form"] for item in run_json(f"inspect {chain[0]}")["delta"]["tensors"]} == {"xor"}


def test_an_xor_delta_that_does_not_fit():
    steps = history()
    line = f"apply-delta {checkpoint(steps[1], 'in')} {xor_delta(steps[0], steps[1], 1)} --in-place"
    refuse(line, "checksum")
    refuse("diff in weight_v000001", "XOR delta")
    for dtype in (torch.float8_e5m2, torch.float64):
        checkpoint({name: tensor.to(dtype) for name, tensor in steps[0].items()}, "in")
        refuse(line, "size")
    for setting, value in (("delta_encoding", "overwrite"), ("checksum_format", "blake3")):
        xor_delta(steps[0], steps[1], 1, **{setting: value})
        refuse(line, setting, value)
