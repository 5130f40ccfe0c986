"""What a source holds is read as its own library reads it, or is named. Nothing is passed over in silence."""

import json
import zipfile
from pathlib import Path

import pytest
import safetensors.torch
import torch
from harness import Bag, Scorer, archive, assert_weights, checkpoint, described, refuse, run, run_json, tiny_llama
from torch.testing._internal.two_tensor import TwoTensor

EXTRACT = "extract saved -o out.safetensors"


def save_four_bits(value, path):
    codes = torch.full((2, 3), value, dtype=torch.uint8).view(torch.float4_e2m1fn_x2)
    safetensors.torch.save_file({"odd": codes, "plain": torch.ones(2)}, path)


def saver_of(wrap):
    return lambda value, path: torch.save({"odd": wrap(torch.full((2, 3), float(value))), "plain": torch.ones(2)}, path)


UNREADABLE = {
    "subclass": saver_of(lambda tensor: TwoTensor(torch.ones(2, 3), tensor)),
    "tuple": saver_of(lambda tensor: (torch.ones(1), tensor)),
    "sparse": saver_of(torch.Tensor.to_sparse),
    "quantized": saver_of(lambda tensor: torch.quantize_per_tensor(tensor, 0.5, 0, torch.qint8)),
    "only its scale": saver_of(lambda t: torch.quantize_per_tensor(t, float(t[0, 0]), 0, torch.qint8)),
}


@pytest.mark.parametrize("kind", UNREADABLE)
def test_what_cannot_be_read_is_not_called_equal(kind):
    for value, path in ((1, "old"), (1, "same"), (2, "new")):
        UNREADABLE[kind](value, path)
    run("diff old same")
    assert [(item["name"], item["change"]) for item in run_json("diff old new", 1)["tensors"]] == [("odd", "opaque")]
    run("make-delta old same -o delta")
    refuse("make-delta old new -o delta", "odd")
    run("make-delta old new --exclude odd -o delta")
    refuse("extract old -o out", "odd")


def test_the_size_of_four_bit_floats():
    save_four_bits(1, "old")
    assert described("old")["odd"]["bytes"] == 6


def test_the_state_dict_is_found_among_a_trainers_notes():
    state, score = Scorer().state_dict(), torch.tensor(0.5)
    callbacks = {"ModelCheckpoint": {"best_model_score": score, "best_k_models": {"a.ckpt": score, "b.ckpt": score}}}
    for saved in (
        {"state_dict": state, "callbacks": callbacks, "epoch": 3, "rng": {"cpu": torch.get_rng_state()}},
        {**state, "metrics": {"loss": score}},
        {"model": {**state, "revision": 2}, "loss": score},
    ):
        torch.save(saved, "saved")
        run(EXTRACT)
        assert_weights("out.safetensors", state)
    torch.save({"model": {**state, "revision": 2}, "ema": Scorer().state_dict()}, "saved")
    refuse(EXTRACT, "--key", "model", "ema")
    assert "revision" in run(f"{EXTRACT} --key model").stderr
    assert_weights("out.safetensors", state)


@pytest.mark.parametrize("beside", ["index", "stale index", "other files", "named in the config"])
def test_a_folder_is_read_as_transformers_reads_it(beside):
    model, other = tiny_llama(), tiny_llama()
    model.save_pretrained("saved", max_shard_size="1KB" if "index" in beside else "1GB")
    if beside == "index":
        safetensors.torch.save_file(other.state_dict(), "saved/model.safetensors", {"format": "pt"})
    elif beside == "stale index":
        other.save_pretrained("saved")
    else:
        safetensors.torch.save_file(other.state_dict(), "saved/consolidated.safetensors", {"format": "pt"})
        torch.save(other.state_dict(), "saved/pytorch_model.bin")
    if beside == "named in the config":
        config = Path("saved/config.json")
        config.write_text(
            json.dumps(json.loads(config.read_text()) | {"transformers_weights": "consolidated.safetensors"})
        )
    run(EXTRACT)
    assert_weights("out.safetensors", type(model).from_pretrained("saved").state_dict())


def test_renames_apply_to_both_checkpoints_under_like():
    old, new, wrapper = Scorer(), Scorer(), Bag({})
    wrapper.net = old
    archive(wrapper.bfloat16())
    checkpoint(old.state_dict(), "old"), checkpoint(new.state_dict(), "new")
    run("make-delta old new --like in.pt2 --rename =net. -o delta")
    run("apply-delta in.pt2 delta -o out.pt2")
    assert_weights("out.pt2", {f"net.{name}": tensor.bfloat16() for name, tensor in new.state_dict().items()})


def test_extract_names_the_buffers_that_load_model_rejects():
    model = Scorer()
    model.register_buffer("angles", torch.ones(4), persistent=False)
    archive(model)
    warning = run("extract in.pt2 -o out.safetensors").stderr
    assert "angles" in warning and "load_model" in warning
    assert_weights("out.safetensors", {"angles": model.angles})
    assert not run("extract in.pt2 --exclude angles -o out.safetensors").stderr
    safetensors.torch.load_model(model, "out.safetensors")


@pytest.mark.parametrize(("word", "dtype"), {"bf16": torch.bfloat16, "fp16": torch.half, "fp32": torch.float}.items())
def test_short_names_of_dtypes(word, dtype):
    values = torch.rand(3, dtype=torch.float64)
    run(f"extract {checkpoint({'a': values})} --dtype {word} -o out.safetensors")
    assert_weights("out.safetensors", {"a": values.to(dtype)})


@pytest.mark.parametrize("sink", ["-o in.pt2", "--in-place"])
def test_a_zip_comment_is_carried_over(sink):
    archive(Scorer())
    with zipfile.ZipFile("in.pt2", "a") as file:
        file.comment = b"signed by the release job"
    for version in "12":
        new = {"head.bias": torch.rand(12)}
        run(f"apply-delta in.pt2 {checkpoint(new, version=version)} {sink}")
        assert zipfile.ZipFile("in.pt2").comment == b"signed by the release job"
        assert_weights("in.pt2", new)


def test_a_number_in_quotes_is_named():
    Path("map.json").write_text('{"version": "1", "rules": []}')
    assert "upgrade" not in refuse(
        f"extract {checkpoint({'a': torch.ones(1)})} --map map.json -o out", "version", '"1"'
    )
