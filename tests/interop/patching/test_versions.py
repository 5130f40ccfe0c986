"""A recorded version names the weights that are there, or `modified` says that it does not."""

import zipfile
from pathlib import Path

import pt2kit
import pytest
import torch
from harness import Scorer, archive, checkpoint, flip_bit_in, refuse, run, run_json, unzip, zip_up

SINKS = pytest.mark.parametrize("sink", ["-o in.pt2", "--in-place"])


def state_of(path="in.pt2"):
    report = run_json(f"inspect {path}")
    return report["version"], report["modified"]


def step(path, **versions):
    return checkpoint({"head.bias": torch.rand(12), "table.weight": torch.rand(20, 16)}, path, **versions)


@pytest.fixture
def model():
    model = archive(Scorer())
    run("materialize in.pt2 --new-version 1 -o in.pt2")
    assert state_of() == ("1", False)
    return model


@SINKS
def test_with_no_version_nothing_is_recorded(sink):
    archive(Scorer())
    assert not run(f"apply-delta in.pt2 {step('a')} {sink}").stderr
    assert state_of() == (None, False) and "pt2kit/notes.json" not in unzip("in.pt2")


@SINKS
@pytest.mark.parametrize(("flags", "version"), [("", "1"), ("--only 'head.*'", "2"), ("--exclude 'head.*'", "2")])
def test_an_unversioned_delta_or_part_of_one_modifies(model, sink, flags, version):
    first = step("a", base_version="1", version="2") if flags else step("a")
    assert "modified" in run(f"apply-delta in.pt2 {first} {flags} {sink}").stderr
    assert state_of() == (version, True)
    assert "modified" in run(f"apply-delta in.pt2 {step('b', base_version=version, version='3')} {sink}").stderr
    assert state_of() == ("3", True)
    run(f"apply-delta in.pt2 {checkpoint(model.state_dict(), version='4')} {sink}")
    assert state_of() == ("4", False)


@SINKS
def test_a_whole_delta_or_a_new_version_does_not(model, sink):
    assert not run(f"apply-delta in.pt2 {step('a', base_version='1', version='2')} --only '*' {sink}").stderr
    assert state_of() == ("2", False)
    assert not run(f"apply-delta in.pt2 {step('b')} --new-version 'two and a half' {sink}").stderr
    assert state_of() == ("two and a half", False)


def test_moving_weights_keeps_their_version(model):
    run("externalize in.pt2 --match table.weight -o xl.pt2")
    run("materialize xl.pt2 --device cuda -o gpu.pt2")
    run("externalize in.pt2 --match table.weight --to table -o bare.pt2")
    run("materialize bare.pt2 --weights table -o back.pt2")
    assert {state_of(name) for name in ("xl.pt2", "gpu.pt2", "back.pt2")} == {("1", False)}
    run(f"materialize bare.pt2 --weights {step('a')} -o other.pt2")
    assert state_of("other.pt2") != ("1", False)


def test_another_program_modifies(model):
    files = unzip("in.pt2")
    zip_up(files | {"extra/readme": b"hello"}, "rezipped.pt2", compression=zipfile.ZIP_DEFLATED)
    name = next(name for name, content in files.items() if content == model.head.bias.detach().numpy().tobytes())
    zip_up(files | {name: bytes(48)}, "edited.pt2")
    zipfile.ZipFile("rezipped.pt2").extractall()
    assert state_of("rezipped.pt2") == state_of("again") == ("1", False)
    flip_bit_in(f"again/{name}", model.head.bias)
    for path in ("edited.pt2", "again"):
        assert state_of(path) == ("1", True) and pt2kit.load(path).modified
        assert "modified" in run(f"apply-delta {path} {step('a', version='2')} -o out.pt2").stderr
        assert state_of("out.pt2") == ("2", True)


def test_a_folder_of_deltas_is_not_one_delta(model):
    Path("steps").mkdir()
    checkpoint({"head.bias": torch.ones(12)}, "steps/2.safetensors", base_version="1", version="2")
    checkpoint({"table.weight": torch.ones(20, 16)}, "steps/4.safetensors", base_version="3", version="4")
    refuse("apply-delta in.pt2 steps -o out.pt2", "different versions")


def test_live_weights_follow_the_same_rules(model):
    weights = pt2kit.load("in.pt2")
    weights.apply_delta(step("a", base_version="1", version="2"))
    assert (weights.version, weights.modified) == ("2", False)
    with pytest.warns(UserWarning, match="modified"):
        prepared = weights.prepare(step("b"))
    assert not weights.modified
    weights.commit(prepared)
    assert (weights.version, weights.modified) == ("2", True)
    with pytest.warns(UserWarning, match="modified"):
        weights.apply_delta(step("c"), new_version="3")
    assert (weights.version, weights.modified) == ("3", False)
