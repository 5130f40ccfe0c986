import io
import json
import os
import shlex
from pathlib import Path

import pytest
import safetensors.torch
import torch
import transformers
from harness import (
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
    weights_of,
    zip_up,
)
from torch import nn

FILL = "materialize in.pt2 --weights new.safetensors -o out.pt2"


def suggested_flags(message):
    return shlex.join(shlex.split(message.split("(check them first):")[1]))


def test_placeholders_keep_their_strides_and_dtypes():
    def tensors():
        image = torch.randn(2, 3, 4, 5).contiguous(memory_format=torch.channels_last)
        return {
            "turned": torch.randn(600, 500).t(),
            "image": image,
            "gaps": torch.randn(9, 8)[1::2, 2:5],
            "spread": torch.arange(4).expand(3, 4),
            "nothing": torch.zeros(0, 2, dtype=torch.int8),
        }

    skeleton(lambda: Bag(tensors()))
    new = tensors()
    checkpoint(new)
    run(FILL)
    assert_weights("out.pt2", new)
    assert [tensor.stride() for tensor in weights_of("out.pt2").values()] == [
        tensor.stride() for tensor in new.values()
    ]
    checkpoint(new | {"spread": torch.arange(12).view(3, 4)})
    refuse(FILL, "spread", "different values")


def test_the_refusal_suggests_flags_that_work():
    config = transformers.BertConfig(
        vocab_size=40, hidden_size=8, num_hidden_layers=2, num_attention_heads=2, intermediate_size=16
    )
    skeleton(lambda: transformers.BertForMaskedLM(config).eval(), args=(TOKENS[None],))
    model = transformers.BertForMaskedLM(config).eval()
    for parameter in model.parameters():
        nn.init.normal_(parameter)
    old_names = {
        name.replace("Norm.weight", "Norm.gamma").replace("Norm.bias", "Norm.beta"): p
        for name, p in model.named_parameters()
    }
    checkpoint(old_names)
    line = f"{FILL} --weights {checkpoint(dict(model.named_buffers()), 'buffers.safetensors')}"
    run(f"{line} {suggested_flags(refuse(line, 'LayerNorm.weight', '--tie'))}")
    torch.testing.assert_close(program_of("out.pt2").module()(TOKENS[None]).logits, model(TOKENS[None]).logits)


def test_a_missing_prefix_is_suggested_and_spares_other_sources():
    skeleton(lambda: nn.Sequential(Scorer()))
    model = nn.Sequential(Scorer())
    checkpoint(model[0].state_dict() | {"head.bias": torch.zeros(12)})
    assert suggested_flags(refuse(FILL, "0.table.weight", "0.head.bias")) == "--rename =0."
    run(f"{FILL} --rename =0. --weights {checkpoint({'0.head.bias': model[0].head.bias}, 'later.safetensors')}")
    assert_answers_like("out.pt2", model)


def test_a_child_called_module_survives_a_wrapper():
    def make():
        outer = Bag({"weight": torch.randn(2)})
        outer.module = Bag({"weight": torch.randn(2)})
        return outer

    skeleton(make)
    state = make().state_dict()
    checkpoint({f"module.{name}": tensor for name, tensor in state.items()})
    assert "module." in run(FILL).stdout
    assert_weights("out.pt2", state)


@pytest.mark.parametrize("known_by", ["metadata", "storage", "flag"])
def test_ties_stay_ties(known_by):
    skeleton(lambda: Bag({"a": torch.empty(4), "b": torch.empty(4), "c": torch.empty(4)}))
    shared = torch.randn(4)
    model = Bag({"a": shared, "b": shared, "c": torch.randn(4)})
    if known_by == "metadata":
        safetensors.torch.save_model(model, "new.safetensors")
    elif known_by == "storage":
        torch.save(model.state_dict(), "new.safetensors")
    else:
        checkpoint({"a": shared, "c": model.c})
    run(FILL + (" --tie b=a" if known_by == "flag" else ""))
    assert_weights("out.pt2", model.state_dict())
    found = weights_of("out.pt2")
    assert found["a"].data_ptr() == found["b"].data_ptr() != found["c"].data_ptr()


def test_strict_nan_and_a_lifted_constant():
    archive(Scorer())
    checkpoint({"head.bias": torch.full((12,), torch.nan), "spare": torch.ones(1)})
    refuse(f"{FILL} --strict", "spare", "table.weight", "head.weight")
    report = run_json(f"{FILL} --allow-nan --allow unused-tensors")
    assert (report["unused"], report["unchanged"]) == (["spare"], ["table.weight", "head.weight"])
    assert "12 NaNs" in report["warnings"][0]
    refuse(f"{FILL} --only spare", "no name")

    class Lifted(Bag):
        def forward(self, tokens):
            return tokens + torch.tensor([1, 2, 3], device=tokens.device)

    skeleton(lambda: Lifted({}))
    refuse("materialize in.pt2 -o out.pt2", "lifted_tensor_0", "register it as a buffer")


def test_a_move_reaches_subgraphs_and_autocast_and_spares_cpu_scalars():
    class Mixed(Scorer):
        def __init__(self):
            super().__init__()
            self.register_buffer("calls", torch.tensor(2.0))

        def forward(self, tokens):
            with torch.autocast("cpu", torch.bfloat16):
                return super().forward(tokens) * self.calls

    model = archive(Mixed())
    run("materialize in.pt2 --device cuda:1 -o gpu.pt2")
    assert b'"cpu"' not in unzip("gpu.pt2")["models/model.json"]
    run("materialize gpu.pt2 --device cpu -o back.pt2")
    assert_answers_like("back.pt2", model)
    run("materialize in.pt2 --device cuda --place calls=cpu -o gpu.pt2")
    run("materialize gpu.pt2 --place cuda:0=cuda:3 -o gpu.pt2")
    run("materialize gpu.pt2 --device cuda2 -o gpu.pt2")
    assert {name: t["device"] for name, t in described("gpu.pt2").items() if t["device"] != "cuda:2"} == {
        "calls": "cpu"
    }
    run("verify gpu.pt2 --device cuda:2")
    assert "head.bias" in run("verify gpu.pt2 --device cpu", 1).stdout


def test_a_split_placement_needs_a_transfer_in_the_graph():
    class Split(Scorer):
        def forward(self, tokens):
            return self.head(self.table(tokens).to(self.head.weight.device))

    line = "materialize in.pt2 --device cuda --place table=cpu -o out.pt2"
    archive(Scorer())
    refuse(line, "table.weight", "head.weight", "no transfer")
    refuse("materialize in.pt2 --place tabel=cpu -o out.pt2", "tabel")
    archive(Split())
    run(line)
    model = run_json("inspect out.pt2 --graph")["models"][0]
    assert (model["inputs"][0]["device"], model["outputs"][0]["device"]) == ("cpu", "cuda:0")
    lines = model["graphs"][0]["lines"]
    assert [("cpu" in line, "cuda:0" in line) for line in lines if "device=" in line] == [(True, False), (False, True)]


def test_sample_inputs_keep_their_nesting_and_can_be_replaced():
    class Nested(nn.Module):
        def forward(self, pair, *, extras):
            return pair[0] * pair[1] + extras["shift"].float() + extras["n"]

    def inputs():
        return ((torch.randn(2), torch.randn(2)),), {
            "extras": {"shift": torch.ones(2).to(torch.float8_e5m2), "n": 2**40}
        }

    with torch.device("meta"):
        archive(Nested(), "in.pt2", *inputs())
    run("materialize in.pt2 -o out.pt2")
    assert run_json("inspect out.pt2")["models"][0]["sample_inputs"] == "stand-ins"
    args, kwargs = torch.load(io.BytesIO(unzip("out.pt2")["data/sample_inputs/model.pt"]), weights_only=True)
    assert (
        args[0][1].tolist() == [0, 0]
        and kwargs["extras"]["n"] == 2**40
        and kwargs["extras"]["shift"].dtype == torch.float8_e5m2
    )
    real = inputs()
    torch.save(real, "inputs.pt")
    checkpoint({"0": real[0][0][0], "1": real[0][0][1], "2": real[1]["extras"]["shift"]}, "inputs.safetensors")
    for file in ("inputs.pt", "inputs.safetensors"):
        run(f"materialize out.pt2 --inputs {file} -o real.pt2")
        assert program_of("real.pt2").example_inputs[0][0][1].tolist() == real[0][0][1].tolist()
        assert run_json("inspect real.pt2")["models"][0]["sample_inputs"] == "saved"
    torch.save((((torch.ones(3), torch.ones(2)),), real[1]), "inputs.pt")
    refuse("materialize out.pt2 --inputs inputs.pt -o real.pt2", "expected float32 [2]")


def test_views_go_to_xl_weights_together_and_come_back():
    flat = torch.randn(50)
    tensors = {"front": flat[:10], "back": flat[10:].view(5, 8).t(), "ids": torch.arange(40), "small": torch.ones(1)}
    archive(Bag(tensors))
    refuse("externalize in.pt2 -o xl.pt2", "320 bytes")
    run("externalize in.pt2 --match front -o xl.pt2")
    run("externalize xl.pt2 --min-size 0.3KB -o xl.pt2")
    assert {name: t.dtype for name, t in weights_of("xl.pt2").items() if t.is_meta} == {
        "front": torch.float32,
        "back": torch.float32,
        "ids": torch.int64,
    }
    assert described("xl.pt2", "--stats")["back"]["stats"] == described("in.pt2", "--stats")["back"]["stats"]
    run("diff in.pt2 xl.pt2")
    run("materialize xl.pt2 -o out.pt2")
    assert_weights("out.pt2", tensors)
    assert not any(name.startswith("xl_") for name in unzip("out.pt2"))


def test_weights_moved_to_safetensors_come_back_by_flag_or_from_the_xl_folder():
    model = archive(Scorer())
    run("externalize in.pt2 --match 'table.*' --to new.safetensors -o in.pt2")
    refuse("materialize in.pt2 -o out.pt2", "table.weight")
    run(FILL)
    assert_answers_like("out.pt2", model)
    xl = {"xl_model_weights/tables": Path("new.safetensors").read_bytes(), "xl_model_weights/other.bin": b"theirs"}
    zip_up(unzip("in.pt2") | xl, "xl.pt2")
    model.table.weight.data[3] = 1
    checkpoint({"table.weight.rows": torch.tensor([3]), "table.weight.values": torch.ones(1, 16)}, "rows.safetensors")
    run("apply-delta xl.pt2 rows.safetensors --in-place")
    run("materialize xl.pt2 -o out.pt2")
    assert_answers_like("out.pt2", model)
    assert [name for name in unzip("out.pt2") if name.startswith("xl_")] == ["xl_model_weights/other.bin"]


def test_a_shard_index_as_people_edit_it():
    skeleton(Scorer)
    model = Scorer()
    os.mkdir("shards")
    os.symlink(Path(checkpoint(model.state_dict())).resolve(), "shards/é.safetensors")
    index = Path("shards/model.safetensors.index.json")
    text = json.dumps({"weight_map": dict.fromkeys(model.state_dict(), "é.safetensors")}, indent=2, ensure_ascii=False)
    index.write_bytes(text.replace("\n", "\r\n").encode("utf-8-sig"))
    line = "materialize in.pt2 --weights shards -o out.pt2"
    run(line)
    assert_answers_like("out.pt2", model)
    for name, cause in (("gone.safetensors", "gone.safetensors is missing"), ("../new.safetensors", "outside")):
        index.write_text(text.replace("é.safetensors", name))
        refuse(line, cause)
    index.write_text(text, "utf-16")
    refuse(line, "UTF-16")


def test_without_an_output_it_loads_and_reports():
    archive(Scorer())
    report = run_json("materialize in.pt2")
    assert report["tensor_count"] == 3 and report["bytes_by_device"] == {"cpu": (20 * 16 + 16 * 12 + 12) * 4}
    refuse("materialize in.pt2 --place head=cuda:99", "cuda:99")


def test_buffers_that_the_graph_writes_stay_apart_whatever_the_source_shares():
    class Caches(Bag):
        def forward(self, tokens):
            return self.keys.add_(tokens) - self.values.add_(1)

    skeleton(lambda: Caches({"keys": torch.zeros(3), "values": torch.zeros(3)}))
    torch.save(dict.fromkeys(["keys", "values"], torch.zeros(3)), "new.safetensors")
    run(FILL)
    assert program_of("out.pt2").module()(TOKENS).tolist() == [3, -1, 8]
    torch.save({"tokens": TOKENS}, "inputs.pt")
    refuse("materialize out.pt2 --inputs inputs.pt -o out.pt2", "args.0", "kwargs.tokens")
