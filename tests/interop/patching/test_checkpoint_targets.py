"""transformers saves each folder, and judges what becomes of it."""

import copy
import os
import shutil
import subprocess
from pathlib import Path

import peft
import pt2kit
import pytest
import safetensors
import safetensors.torch
import torch
import transformers
from harness import (
    TOKENS,
    assert_weights,
    bits,
    checkpoint,
    flip_bit_in,
    refuse,
    run,
    run_json,
    tiny_llama,
)

UP, NORM = "model.layers.0.mlp.up_proj.weight", "model.norm.weight"
IDS = TOKENS[None]
SINKS = pytest.mark.parametrize(("sink", "result"), [("-o out", "out"), ("-o in", "in"), ("--in-place", "in")])


def saved(folder="in", **settings):
    model = tiny_llama(**settings).bfloat16()
    model.save_pretrained(folder, max_shard_size="1KB")
    return model


def loaded(folder):
    return transformers.LlamaForCausalLM.from_pretrained(folder, dtype=torch.bfloat16)


def state_bits(model):
    return {name: bits(tensor) for name, tensor in model.state_dict().items()}


def stepped(model):
    for parameter in model.parameters():
        parameter.data += torch.randn_like(parameter) * (torch.rand(parameter.shape) < 0.3)
    return model


def version_of(path):
    report = run_json(f"inspect {path}")
    return report["version"], report["modified"]


@SINKS
@pytest.mark.parametrize("tied", [False, True])
def test_a_folder_takes_each_form_and_keeps_its_other_files(sink, result, tied):
    model = saved(tie_word_embeddings=tied)
    Path("in/templates").mkdir()
    Path("in/templates/chat.jinja").write_text("{{ it }}")
    names = sorted(os.listdir("in"))
    checkpoint({name: tensor.float() for name, tensor in stepped(model).state_dict().items()}, "whole")
    pt2kit.make_delta("whole", stepped(model).state_dict(), "packed", like="in")
    checkpoint({f"{UP}.rows": torch.tensor([3]), f"{UP}.values": torch.ones(1, 8)}, "rows")
    model.get_parameter(UP).data[3] = 1
    run("apply-delta in whole packed rows --dry-run")
    run(f"apply-delta in whole packed rows {sink}")
    assert state_bits(loaded(result)) == state_bits(model)
    assert sorted(os.listdir(result)) == names and Path(result, "templates/chat.jinja").read_text() == "{{ it }}"


@SINKS
def test_a_refusal_changes_and_makes_nothing(sink, result):
    saved()
    refuse(f"apply-delta in {checkpoint({UP: torch.full((12, 8), torch.nan)})} {sink} --save-undo undo", UP, "NaN")
    refuse(f"apply-delta in {checkpoint({UP: torch.ones(12, 8), 'up': torch.zeros(12, 8)})} {sink}", "up:")
    assert not Path("out").exists()


@pytest.mark.parametrize("link", [os.symlink, os.link])
def test_links_are_copied_and_never_written_through(link):
    old = state_bits(saved("blobs"))
    os.mkdir("in")
    for name in os.listdir("blobs"):
        link(Path("blobs", name).resolve(), f"in/{name}")
    checkpoint({NORM: torch.zeros(8)})
    refuse("apply-delta in new.safetensors --in-place", "link")
    refuse("apply-delta in new.safetensors -o in", "link")
    run("apply-delta in new.safetensors -o out")
    run("apply-delta out new.safetensors --in-place")
    shutil.copytree("out", "own")
    shutil.rmtree("out")
    shutil.copytree("in", "out", symlinks=True, copy_function=os.link)
    run("apply-delta own new.safetensors -o out")
    assert state_bits(loaded("blobs")) == old and not loaded("out").model.norm.weight.any()


def test_other_weights_in_either_folder_are_named():
    model = saved()
    torch.save(model.state_dict(), "in/pytorch_model.bin")
    model.save_pretrained("out")
    line = f"apply-delta in {checkpoint({NORM: torch.zeros(8)})} -o out"
    refuse(line, "out/model.safetensors")
    os.remove("out/model.safetensors")
    Path("out/consolidated.safetensors").touch()
    refuse(line, "out/consolidated.safetensors")
    os.remove("out/consolidated.safetensors")
    assert "left out pytorch_model.bin" in run(line).stdout and not Path("out/pytorch_model.bin").exists()


def test_a_copy_that_the_index_passes_over_changes_too():
    checkpoint({"a": torch.zeros(2)}, "1.safetensors")
    checkpoint({"a": torch.zeros(2), "b": torch.zeros(1)}, "2.safetensors")
    Path("model.safetensors.index.json").write_text('{"weight_map": {"a": "1.safetensors", "b": "2.safetensors"}}')
    run(f"apply-delta model.safetensors.index.json {checkpoint({'a': torch.ones(2)}, 'delta')} --in-place")
    for shard in ("1.safetensors", "2.safetensors"):
        assert_weights(shard, {"a": torch.ones(2)})


@SINKS
def test_a_version_survives_a_copy_and_not_other_weights(sink, result):
    model = saved()
    run(f"apply-delta in {checkpoint({NORM: torch.zeros(8)}, version='7')} {sink}")
    shutil.copytree(result, "copy", copy_function=shutil.copyfile)
    assert version_of(result) == version_of("copy") == ("7", False) and pt2kit.load("copy").version == "7"
    refuse(f"apply-delta copy {checkpoint({NORM: torch.ones(8)}, base_version='6')} --in-place", "version 6")
    run(f"apply-delta copy {checkpoint({NORM: torch.ones(8)})} --in-place")
    assert version_of("copy") == ("7", True) and not run_json("verify copy")["findings"]
    model.save_pretrained(result, max_shard_size="1KB")
    assert version_of(result) == (None, True)


@pytest.mark.parametrize("sink", ["-o in.safetensors", "--in-place"])
def test_a_version_in_a_header_does_not_outlive_its_weights(sink):
    metadata = {"format": "pt", "pt2kit.version": "1", "b": "a"}
    safetensors.torch.save_file({"a": torch.zeros(3)}, "in.safetensors", metadata)
    for step in (2, 3):
        delta = checkpoint({"b": torch.ones(3) * step}, base_version=str(step - 1), version=str(step))
        assert not run(f"apply-delta in.safetensors {delta} {sink}").stderr
    assert version_of("in.safetensors") == ("3", False)
    with safetensors.safe_open("in.safetensors", "pt") as file:
        assert file.metadata() == {"format": "pt", "b": "a"} and file.get_tensor("a").tolist() == [3] * 3


def test_verify_finds_what_would_stop_a_server():
    values = torch.randn(40)
    run(f"apply-delta {checkpoint({'a': values}, 'in')} {checkpoint({'a': values})} --new-version 1 --in-place")
    written = os.stat("in").st_mtime_ns
    flip_bit_in("in", values)
    os.utime("in", ns=(written, written))
    assert "CRC" in run("verify in", 1).stdout
    saved("folder")
    shard = next(Path("folder").glob("*.safetensors"))
    shard.write_bytes(shard.read_bytes()[:-1])
    assert "cut off" in run("verify folder", 1).stdout
    torch.save({"a": values, "b": torch.tensor([torch.nan, 1]), "c": print}, "pickled")
    report = run_json("verify pickled", 1)
    assert "b" in [item["subject"] for item in report["findings"]] and any(
        "print" in item["name"] for item in report["imports"]
    )


def test_ranks_load_their_rows_of_a_folder():
    table = saved().model.embed_tokens.weight
    parts = [pt2kit.load("in", shard=f"{rank}/4", shard_tables="*embed*") for rank in range(4)]
    assert torch.equal(torch.cat([torch.from_dlpack(part["model.embed_tokens.weight"]) for part in parts]), table)


def adapter(model, folder, **settings):
    tuned = peft.get_peft_model(copy.deepcopy(model).float(), peft.LoraConfig(r=2, init_lora_weights=False, **settings))
    tuned.save_pretrained(folder, save_embedding_layers=False)
    return tuned


def test_adapters_are_swapped_exactly_in_files_and_in_memory():
    model = saved()
    adapter(model, "first", target_modules=["q_proj", "up_proj"])
    adapter(model, "second", target_modules=["q_proj"])
    run("apply-delta in second -o expected")
    weights = pt2kit.load("in")
    run("apply-delta in first --in-place --save-undo undo --new-version first")
    run("diff in expected", 1)
    run("apply-delta in undo second --in-place")
    assert state_bits(loaded("in")) == state_bits(loaded("expected")) and version_of("in") == (None, False)
    weights.apply_delta("first", save_undo="live-undo")
    weights.apply_delta("live-undo", "second")
    assert not pt2kit.diff("expected", weights)["differs"]
    refuse("apply-delta in first --reverse --in-place", "--save-undo")
    refuse("apply-delta in first --dry-run --save-undo again", "dry run")
    checkpoint({"a": torch.ones(1)}, "a")
    refuse(f"apply-delta a {checkpoint({'a': torch.zeros(1)})} -o b --save-undo b", "twice")


def test_an_adapter_may_not_split_a_tie_that_only_the_config_shows():
    model = saved(tie_word_embeddings=True)
    adapter(model, "half", target_modules=["embed_tokens"])
    refuse("apply-delta in half -o out", "embed_tokens", "config.json")
    tuned = adapter(model, "both", target_modules=["embed_tokens"], ensure_weight_tying=True)
    run("apply-delta in both -o out")
    torch.testing.assert_close(loaded("out").float()(IDS).logits, tuned(IDS).logits, atol=0.05, rtol=0.02)


@pytest.mark.parametrize("versions", ["--base-version a --new-version b", "--new-version b"])
def test_going_back_restores_the_version(versions):
    model = saved()
    old = state_bits(model)
    stepped(model).save_pretrained("next")
    run(f"make-delta in next {versions} -o step")
    run("apply-delta in step --in-place")
    run("apply-delta in step --reverse --in-place")
    assert state_bits(loaded("in")) == old and version_of("in") == ("a" if "base" in versions else None, False)


def test_an_undo_restores_the_version_and_its_mark():
    checkpoint({"a": torch.zeros(2), "b": torch.zeros(2)}, "in", version="1")
    unnamed = checkpoint({"a": torch.ones(2)}, "unnamed")
    named = checkpoint({"b": torch.ones(2)}, "named", base_version="1", version="2")
    for line, state in (
        (f"{unnamed} --save-undo first", ("1", True)),
        (f"{unnamed} --save-undo first", ("1", True)),
        (f"{named} --save-undo second", ("2", True)),
        ("second", ("1", True)),
        ("first", ("1", False)),
        ("first --reverse", ("1", True)),
        ("first", ("1", False)),
    ):
        run(f"apply-delta in {line} --in-place")
        assert version_of("in") == state, line
    assert not any(tensor.any() for tensor in safetensors.torch.load_file("in").values())


def test_outputs_in_and_over_a_folder():
    os.mkdir("in")
    os.chmod(checkpoint({"a": torch.zeros(2)}, "blob"), 0o600)
    os.symlink("../blob", "in/unet.safetensors")
    line = f"apply-delta in {checkpoint({'a': torch.ones(2)})} -o out --save-undo out/undo"
    refuse(f"{line}.safetensors", "taken for a shard")
    run(line)
    assert os.stat("out/unet.safetensors").st_mode & 0o777 == 0o600
    run("apply-delta in/unet.safetensors new.safetensors -o in/unet.safetensors")
    run("apply-delta out out/undo --in-place")
    run("diff out blob")
    run("diff in new.safetensors")


def test_an_adapter_fits_a_base_models_folder():
    config = transformers.GPT2Config(vocab_size=32, n_embd=8, n_layer=2, n_head=2)
    transformers.GPT2Model(config).save_pretrained("in")
    tuned = adapter(transformers.GPT2LMHeadModel.from_pretrained("in"), "lora", target_modules=["c_attn"]).eval()
    run("apply-delta in lora -o out")
    torch.testing.assert_close(transformers.GPT2LMHeadModel.from_pretrained("out")(IDS).logits, tuned(IDS).logits)


def traced(line, *options):
    calls = "pwrite64,fsync,rename,unlink,linkat"
    command = [
        "strace",
        "-o",
        "trace",
        "-e",
        f"trace={calls}",
        *options,
        os.environ["PT2"],
        *line.split(),
        "--threads",
        "1",
    ]
    subprocess.run(command, capture_output=True)
    return [text.partition("(")[0] for text in Path("trace").read_text().splitlines() if "(" in text]


def test_after_a_kill_at_any_step_transformers_finds_old_or_new_or_an_error():
    model = saved("old")
    old = state_bits(model)
    changed = {name: torch.zeros_like(model.get_parameter(name)) for name in (UP, "lm_head.weight")}
    new = old | {name: bits(tensor) for name, tensor in changed.items()}
    line = f"apply-delta in {checkpoint(changed, version='2')} --in-place"
    shutil.copytree("old", "in")
    steps, outcomes = traced(line), set()
    for index, call in enumerate(steps):
        shutil.rmtree("in")
        shutil.copytree("old", "in")
        traced(line, "-e", f"inject={call}:signal=KILL:when={steps[: index + 1].count(call)}")
        try:
            outcomes.add([old, new].index(state_bits(loaded("in"))))
        except safetensors.SafetensorError:
            outcomes.add("error")
        run(line)
        assert state_bits(loaded("in")) == new and version_of("in") == ("2", False)
    assert outcomes == {0, 1, "error"}


def test_the_journal_follows_the_change():
    values = torch.randn(1 << 20).bfloat16()
    checkpoint({"a": values}, "in")
    values[::100] += 1
    traced(f"apply-delta in {checkpoint({'a': values})} --in-place", "-e", "inject=unlink:signal=KILL")
    assert 0 < os.path.getsize("in.pt2-journal") < 5 * len(values[::100])
    assert run_json("diff in new.safetensors")["equal_tensors"] == 1
