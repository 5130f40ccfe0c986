"""A target records the adapters that were merged into it, so that no retry adds one twice."""

import copy
import random
import shutil
from pathlib import Path

import pt2kit
import pytest
import torch
from harness import FIXTURES, Scorer, archive, checkpoint, folder_digest, refuse, run, run_either, weights_of
from safetensors.torch import load_file
from situations import adapter


def head_of(path):
    run(f"extract {path} -o head.safetensors")
    return load_file("head.safetensors")["head.weight"]


def saved(kind):
    model = archive(Scorer(), "target") if kind == "archive" else Scorer()
    if kind == "file":
        checkpoint(model.state_dict(), "target")
    if kind == "folder":
        Path("target").mkdir()
        checkpoint(model.state_dict(), "target/model.safetensors")
    return model


@pytest.mark.parametrize("kind", ["archive", "file", "folder"])
def test_a_retry_changes_nothing_and_keeps_the_undo(kind):
    model = saved(kind)
    merged = adapter(model, "lora")
    line = "apply-delta target lora --in-place --save-undo undo"
    run(line)
    before = folder_digest()
    assert "merged into these weights already" in " ".join(run(line).stdout.split())
    assert folder_digest() == before
    shutil.copytree("lora", "elsewhere")
    run("apply-delta target elsewhere lora -o copy")
    run("apply-delta copy lora -o again")
    for path in ("target", "copy", "again"):
        torch.testing.assert_close(head_of(path), merged.head.weight)

    run("apply-delta target undo --in-place")
    assert torch.equal(head_of("target"), model.head.weight)
    run("apply-delta target undo --reverse -o redone")
    run("apply-delta redone lora --in-place")
    run("apply-delta target lora --in-place")
    for path in ("redone", "target"):
        torch.testing.assert_close(head_of(path), merged.head.weight)


def test_a_channel_its_replicas_and_a_live_model_share_the_record():
    model = saved("folder")
    merged, other = adapter(model, "lora"), adapter(model, "other")
    run("publish channel target --new-version base")
    weights = pt2kit.load("channel")
    run("pull channel replica")
    run("publish channel --delta lora")
    assert pt2kit.publish("channel", delta="lora")["values_changed"] == 0
    run("prune channel --keep 3")
    run("pull channel replica")
    weights.pull("channel")
    weights.apply_delta("lora")
    torch.testing.assert_close(torch.from_dlpack(weights["head.weight"]), merged.head.weight)
    for path in ("replica", "channel"):
        refuse(f"apply-delta {path} other -o out", "another adapter")
    run("publish channel --revert base --delta other")
    torch.testing.assert_close(head_of("channel"), other.head.weight)


def test_the_record_follows_weights_that_leave_and_come_back():
    merged = adapter(saved("archive"), "lora")
    run("apply-delta target lora --in-place")
    run("externalize target --match '*' --to weights -o empty.pt2")
    run("materialize empty.pt2 --weights weights -o full.pt2")
    run("apply-delta full.pt2 lora --in-place")
    torch.testing.assert_close(weights_of("full.pt2")["head.weight"], merged.head.weight)


def test_weights_that_were_saved_over_hold_no_adapter():
    model = saved("folder")
    merged = adapter(model, "lora")
    run("apply-delta target lora --in-place")
    checkpoint(model.state_dict(), "target/model.safetensors")
    run("apply-delta target lora --in-place")
    torch.testing.assert_close(head_of("target"), merged.head.weight)


@pytest.mark.parametrize("kind", ["archive", "folder"])
def test_no_sequence_of_deltas_adds_an_adapter_twice_or_loses_one(kind):
    model, choices = saved(kind), random.Random(5)
    products = {name: adapter(model, name).head.weight - model.head.weight for name in "ab"}
    checkpoint({"head.bias": torch.ones(12)}, "bias")
    checkpoint({"head.weight": model.head.weight}, "head")
    checkpoint(copy.deepcopy(model).state_dict(), "whole")
    held, merges = None, 0
    for delta in choices.choices(["a", "a", "b", "bias", "head", "whole"], k=60):
        if run_either(f"apply-delta target {delta} --in-place"):
            merges += delta in products
            held = delta if delta in products else held if delta == "bias" else None
        torch.testing.assert_close(head_of("target"), model.head.weight + products.get(held, 0))
    assert merges > 5


def test_the_records_that_a_release_wrote_still_stop_a_second_merge():
    shutil.copytree(FIXTURES / "v3", ".", dirs_exist_ok=True)
    base, factors = load_file("base.safetensors")["head.weight"], load_file("lora/adapter_model.safetensors")
    a, b = (factors[f"base_model.model.head.lora_{side}.weight"] for side in "AB")
    run("apply-delta merged.safetensors undo.safetensors -o undone")
    run("apply-delta undone undo.safetensors --reverse -o redone")
    assert torch.equal(head_of("undone"), base)
    for number, target in enumerate(("merged.safetensors", "merged.pt2", "channel", "undone", "redone")):
        run(f"apply-delta {target} lora -o out{number}")
        torch.testing.assert_close(head_of(f"out{number}"), base + 2 * b @ a)


@pytest.mark.parametrize("kind", ["archive", "folder"])
@pytest.mark.parametrize(
    "lines",
    [
        ["apply-delta target merged -o moved"],
        ["make-delta target merged -o step", "apply-delta target step -o moved"],
        ["extract merged -o moved"],
        ["extract merged -o whole", "apply-delta target whole -o moved"],
        ["materialize base.pt2 --weights merged -o moved"],
        ["publish moved target", "publish moved merged"],
        ["publish moved target", "publish moved --delta lora", "pull moved replica", "publish moved replica"],
        ["publish other merged", "apply-delta target other -o moved"],
    ],
    ids=lambda lines: lines[-1],
)
def test_the_record_goes_wherever_the_merged_weights_go(kind, lines):
    model = archive(saved(kind), "base.pt2")
    merged = adapter(model, "lora")
    for line in ["apply-delta target lora -o merged", *lines, "apply-delta moved lora -o out"]:
        run(line)
    torch.testing.assert_close(head_of("out"), merged.head.weight)


def test_weights_that_were_saved_over_merged_ones_bring_no_record():
    model = saved("folder")
    merged = adapter(model, "lora")
    run("apply-delta target lora -o merged")
    checkpoint(model.state_dict(), "merged/model.safetensors")
    run("apply-delta target merged lora -o out")
    torch.testing.assert_close(head_of("out"), merged.head.weight)


def test_an_adapter_that_was_never_trained_is_not_recorded():
    model = saved("file")
    adapter(model, "fresh", size=0)
    merged = adapter(model, "lora")
    run("apply-delta target fresh --in-place")
    run("apply-delta target lora --in-place")
    torch.testing.assert_close(head_of("target"), merged.head.weight)


def test_base_weights_switch_the_adapter_of_a_channel_that_was_pruned():
    model = saved("folder")
    adapter(model, "lora")
    other = adapter(model, "other")
    for line in ("publish channel target", "publish channel --delta lora", "prune channel --keep 1"):
        run(line)
    refuse("publish channel --delta other", "first --delta")
    run("publish channel --delta target --delta other")
    torch.testing.assert_close(head_of("channel"), other.head.weight)
