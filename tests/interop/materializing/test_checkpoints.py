import argparse
import json
import os
import re
from pathlib import Path

import pytest
import safetensors.torch
import torch
import transformers
from harness import (
    ROOT,
    TOKENS,
    Bag,
    Scorer,
    archive,
    assert_answers_like,
    assert_weights,
    checkpoint,
    described,
    program_of,
    refuse,
    run,
    run_json,
    skeleton,
    unzip,
    zip_up,
)
from torch.testing._internal.two_tensor import TwoTensor


class Trap:
    def __reduce__(self):
        return os.mkdir, ("sprung",)


@pytest.mark.parametrize(("protocol", "zipped"), [(2, True), (3, True), (4, True), (5, True), (2, False)])
def test_a_training_checkpoint_of_any_protocol_runs_nothing(protocol, zipped):
    skeleton(Scorer)
    model = Scorer()
    optimizer = torch.optim.Adam(model.parameters())
    model(TOKENS).sum().backward()
    optimizer.step()
    state = model.state_dict()
    state["head.weight"] = torch.cat([state["head.weight"].t()] * 2)[16:].t()
    extras = {
        "args": argparse.Namespace(tags={"a"}, seed=2**80, raw=bytearray(b"x")),
        "hook": Trap(),
        "loss": torch.tensor(0.5),
    }
    torch.save(
        {"optimizer": optimizer.state_dict(), "net": {"weights": state}, **extras},
        "last.ckpt",
        pickle_protocol=protocol,
        _use_new_zipfile_serialization=zipped,
    )
    run("materialize in.pt2 --weights last.ckpt -o out.pt2")
    assert_answers_like("out.pt2", model)
    assert not Path("sprung").exists()


def test_several_state_dicts_need_a_key():
    skeleton(Scorer)
    average = Scorer()
    torch.save({"model": Scorer().state_dict(), "ema": dict(average.named_parameters())}, "both.pth")
    refuse("materialize in.pt2 --weights both.pth -o out.pt2", "--key", "model, ema")
    run("materialize in.pt2 --weights both.pth --key ema -o out.pt2")
    assert_answers_like("out.pt2", average)
    torch.save(average, "whole.pt")
    refuse("inspect whole.pt", "state_dict()")


def test_sharded_bin_files():
    skeleton(Scorer)
    model = Scorer()
    os.mkdir("shards")
    places = {name: f"pytorch_model-0000{i + 1}-of-00003.bin" for i, name in enumerate(model.state_dict())}
    for name, file in places.items():
        torch.save({name: model.state_dict()[name]}, f"shards/{file}")
    Path("shards/pytorch_model.bin.index.json").write_text(json.dumps({"weight_map": places}))
    run("materialize in.pt2 --weights shards -o out.pt2")
    assert_answers_like("out.pt2", model)


def test_a_subclass_is_listed_carried_and_refused_as_a_target():
    archive(Bag({"pair": TwoTensor(torch.ones(2), torch.ones(2)), "plain": torch.zeros(2)}))
    assert described("in.pt2", "--stats")["pair"]["note"] == "a tensor subclass"
    refuse(f"apply-delta in.pt2 {checkpoint({'pair': torch.ones(2)})} -o out.pt2", "pair", "subclass")
    run(f"apply-delta in.pt2 {checkpoint({'plain': torch.ones(2)})} -o out.pt2")
    assert isinstance(program_of("out.pt2").state_dict["pair"], TwoTensor)
    assert "TwoTensor" in run("verify out.pt2 --strict", 1).stdout
    torch.save({"plain": TwoTensor(torch.ones(2), torch.ones(2))}, "sub.pt")
    refuse("apply-delta in.pt2 sub.pt -o out.pt2", "TwoTensor")


def test_the_manuals_map_fills_a_mixture_of_experts():
    config = transformers.MixtralConfig(
        vocab_size=32,
        hidden_size=16,
        intermediate_size=24,
        num_hidden_layers=2,
        num_attention_heads=2,
        num_key_value_heads=2,
        num_local_experts=11,
        use_cache=False,
        experts_implementation="batched_mm",
    )
    skeleton(lambda: transformers.MixtralForCausalLM(config).eval(), args=(TOKENS[None],))
    model = transformers.MixtralForCausalLM(config).eval()
    model.save_pretrained("saved", max_shard_size="40KB")
    rules = re.search(r'\{\s*"version": 1,\s*"rules".*?\n\}', (ROOT / "man/pt2-formats.5.md").read_text(), re.DOTALL)
    Path("map.json").write_text(rules.group())
    line = f"materialize in.pt2 --weights saved --weights {checkpoint(dict(model.named_buffers()))} --map map.json -o out.pt2"
    run(f"{line} --strict")
    torch.testing.assert_close(program_of("out.pt2").module()(TOKENS[None]).logits, model(TOKENS[None]).logits)


def test_a_map_transposes_and_refuses_a_gap():
    archive(Bag({"w": torch.zeros(2, 4, 3)}))
    parts = {"p.0": torch.randn(3, 4), "p.1": torch.randn(3, 4)}
    Path("map.json").write_text('{"rules": [{"stack": "p.{i}", "to": "w"}, {"transpose": "w"}]}')
    run(f"apply-delta in.pt2 {checkpoint(parts)} --map map.json -o out.pt2")
    assert_weights("out.pt2", {"w": torch.stack(list(parts.values())).mT})
    refuse(
        f"apply-delta in.pt2 {checkpoint({'p.0': parts['p.0'], 'p.2': parts['p.1']})} --map map.json -o out.pt2",
        "part 1 is missing",
    )


@pytest.mark.parametrize("flags", ["", "--max-shard-size 20KB"])
def test_transformers_loads_what_was_extracted(flags):
    config = transformers.GPT2Config(vocab_size=30, n_embd=16, n_layer=2, n_head=2, use_cache=False)
    model = archive(transformers.GPT2LMHeadModel(config).eval(), args=(TOKENS[None],))
    config.save_pretrained("saved")
    assert "lm_head.weight is tied" in run(f"extract in.pt2 -o saved {flags}").stdout
    assert Path("saved/model.safetensors.index.json").exists() == bool(flags)
    loaded = transformers.GPT2LMHeadModel.from_pretrained("saved")
    assert torch.equal(loaded(TOKENS[None]).logits, model(TOKENS[None]).logits)
    run("diff in.pt2 saved")


def test_extract_filters_and_refuses_what_it_cannot_hold():
    archive(
        Bag(
            {
                "big": torch.tensor([1e9]),
                "odd": torch.ones(3, dtype=torch.uint8),
                "wave": torch.ones(2, dtype=torch.complex128),
            }
        )
    )
    refuse("extract in.pt2 -o w.safetensors", "wave", "--exclude")
    refuse("extract in.pt2 --exclude wave --dtype float16 -o w.safetensors", "big", "--saturate")
    run("extract in.pt2 --exclude wave --dtype float16 --saturate --rename b=B -o w.safetensors")
    assert {name: t.tolist() for name, t in safetensors.torch.load_file("w.safetensors").items()} == {
        "Big": [65504],
        "odd": [1, 1, 1],
    }


def test_verify_names_each_fault():
    archive(
        Bag(
            {"spoilt": torch.tensor([torch.nan]), "short": torch.ones(4), "other": torch.ones(2), "fine": torch.ones(2)}
        )
    )
    files = unzip("in.pt2")
    config = json.loads(files["data/weights/model_weights_config.json"])
    config["config"]["short"]["tensor_meta"]["storage_offset"]["as_int"] = 1
    config["config"]["other"]["tensor_meta"]["dtype"] = 4
    graph = json.loads(files["models/model.json"])
    graph["schema_version"]["minor"] = 999
    stray = Path(checkpoint({"stray": torch.ones(1)})).read_bytes()
    changed = {
        "data/weights/model_weights_config.json": json.dumps(config),
        "models/model.json": json.dumps(graph),
        "xl_model_weights/x": stray,
    }
    zip_up(files | changed, "bad.pt2")
    findings = run_json("verify bad.pt2", 1)["findings"]
    assert {finding["subject"]: finding["severity"] for finding in findings} == {
        "spoilt": "fault",
        "short": "fault",
        "other": "fault",
        "stray": "fault",
        "the graph": "warning",
    }
    assert all(finding["remedy"] for finding in findings)
