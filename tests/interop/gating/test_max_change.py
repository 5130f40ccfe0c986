"""`--max-change` on every way that weights change, with PyTorch's norms as the judge."""

import math
import re

import pt2kit
import pytest
import torch
from harness import Bag, Scorer, archive, checkpoint, refuse, run, run_json, versions_of, weights_of
from quantizers import BLOCK_FP8, TableBatched, awkward, by_pt2e, by_transformers, decoded_blocks, folder, layer_of


def change_of(old, new):
    return ((new.double() - old.double()).norm() / old.double().norm()).item()


def assert_limit_is(line, change, name):
    message = refuse(f"{line} --max-change {change * 0.999}", name, "--max-change")
    assert float(re.search(r"relative change is (\S+)", message)[1]) == pytest.approx(change, 6e-3)
    run(f"{line} --max-change {change * 1.001}")


@pytest.mark.parametrize("sink", ["-o out --save-undo undo", "--in-place", "--dry-run"])
@pytest.mark.parametrize("target", ["in.pt2", "in.safetensors"])
@pytest.mark.parametrize("form", ["whole", "rows", "packed", "there and back"])
def test_each_form_and_sink(form, target, sink):
    old = torch.randn(3000, 200).bfloat16()
    new = old.index_fill(0, torch.tensor([7, 2999]), 3)
    archive(Bag({"w": old}))
    checkpoint({"w": old}, "in.safetensors")
    deltas = checkpoint({"w": new.float()})
    if form == "rows":
        checkpoint({"w.rows": torch.tensor([7, 2999]), "w.values": new[[7, 2999]]})
    if form == "packed":
        run(f"make-delta in.pt2 {deltas} --like in.pt2 -o {(deltas := 'packed')}")
    if form == "there and back":
        deltas = f"{checkpoint({'w': old * 50}, 'far')} {deltas}"
    judged = [7, 2999] if form == "rows" else slice(None)
    assert_limit_is(f"apply-delta {target} {deltas} {sink}", change_of(old[judged], new[judged]), "w")


def test_values_near_zero_are_judged_against_a_floor_and_what_is_not_finite_passes_no_limit():
    tiny, mask = torch.full((5000,), 1e-30), torch.tensor([1, -math.inf])
    archive(
        Bag(
            {"zeros": torch.zeros(9), "flat": torch.zeros(3, 4), "tiny": tiny, "mask": mask, "vast": tiny * 1e30 * 1e30}
        )
    )
    line = "apply-delta in.pt2 new.safetensors --dry-run --allow-nan"
    halves = {"zeros": torch.full((9,), 0.005), "flat": torch.full((3, 4), 0.0005), "tiny": tiny + 0.005}
    for name, values in (halves | {"mask": mask * 1.5, "vast": tiny * 1e30 * 1.5e30}).items():
        checkpoint({name: values})
        assert_limit_is(line, 0.5, name)
    for bad in (math.nan, math.inf):
        checkpoint({"tiny": tiny.index_fill(0, torch.tensor(3), bad)})
        refuse(f"{line} --max-change 1e9", "not all finite")


def test_a_batch_norms_counter_is_exempt():
    archive(Bag({"num_batches_tracked": torch.tensor(100)}))
    run(f"apply-delta in.pt2 {checkpoint({'num_batches_tracked': torch.tensor(200)})} --dry-run --max-change 0")


def test_a_mask_may_be_mended_and_not_spoilt():
    archive(Bag({"mask": torch.tensor([1, -math.inf])}))
    line = "apply-delta in.pt2 new.safetensors --dry-run --allow-nan --max-change 0"
    for value in (math.inf, math.nan):
        checkpoint({"mask": torch.tensor([1, value])})
        refuse(line, "not all finite")
    checkpoint({"mask": torch.tensor([1, -1e9])})
    run(line)


def test_a_view_of_the_tensor_that_is_given_is_judged_too():
    whole = torch.ones(1000)
    archive(Bag({"whole": whole, "start": whole[:2]}))
    checkpoint({"whole": whole.index_fill(0, torch.arange(2), 2)})
    assert_limit_is("apply-delta in.pt2 new.safetensors --in-place", 1, "start")


def test_the_floats_that_pt2e_leaves_are_judged_too():
    example, weight = torch.randn(2, 8), torch.randn(8, 8)
    archive(by_pt2e(layer_of(weight), example, True), args=(example,))
    checkpoint(weights_of("in.pt2") | {"0.weight": weight * 3})
    assert_limit_is("apply-delta in.pt2 new.safetensors --dry-run --allow unread", 2, "0.weight")


def test_publishing_and_live_updates():
    old = archive(Scorer()).state_dict()
    new = old | {"head.weight": old["head.weight"] * 1.25}
    run("publish channel in.pt2 --max-change 0")
    replica = pt2kit.load("channel")
    assert_limit_is(f"publish channel {checkpoint(new)}", 0.25, "head.weight")
    assert versions_of("channel") == ["1", "2"]
    with pytest.raises(pt2kit.Error, match="head.weight: its relative change is 0.2"):
        pt2kit.Publisher("channel", max_change=0.1).publish(old)
    for update in (replica.apply_delta, replica.prepare, lambda _, **limit: replica.pull("channel", **limit)):
        with pytest.raises(pt2kit.Error, match="head.weight: its relative change is 0.25") as refusal:
            update(new, max_change=0.24)
        assert refusal.value.kind == "refused"
    assert torch.equal(torch.from_dlpack(replica["head.weight"]), old["head.weight"])
    assert replica.pull("channel", max_change=0.26)


def test_a_rank_judges_the_rows_that_it_has():
    table = archive(Scorer(100_000)).table.weight.detach()
    rows = {"table.weight.rows": torch.tensor([0]), "table.weight.values": table[:1] + 100}
    pt2kit.load("in.pt2", shard="1/2").apply_delta(rows, max_change=0)
    first, change = pt2kit.load("in.pt2", shard="0/2"), 400 / table[0].norm().item()
    with pytest.raises(pt2kit.Error, match="table.weight"):
        first.apply_delta(rows, max_change=change * 0.999)
    first.apply_delta(rows, max_change=change * 1.001)


@pytest.mark.parametrize("form", ["whole", "rows", "packed"])
def test_a_quantized_weight_is_measured_by_its_values(form):
    old = by_transformers(awkward(300, 260))
    new = decoded_blocks(old)
    new[200] = 5
    folder(old, BLOCK_FP8)
    delta = checkpoint(
        {"a.weight.rows": torch.tensor([200]), "a.weight.values": new[200:201]} if form == "rows" else {"a.weight": new}
    )
    if form == "packed":
        # Only scales change, so the codes say nothing.
        folder(old | {"a.weight_scale_inv": old["a.weight_scale_inv"] * 2}, BLOCK_FP8, "doubled")
        run(f"make-delta in doubled -o {(delta := 'packed')}")
    expected = 1 if form == "packed" else change_of(decoded_blocks(old), decoded_blocks(by_transformers(new)))
    if form == "rows":
        expected *= (decoded_blocks(old).norm() / decoded_blocks(old)[200].norm()).item()
    assert_limit_is(f"apply-delta in {delta} --in-place", expected, "a.weight")


def test_one_table_of_a_batch():
    tables = [torch.randn(20, 16) for _ in range(5)]
    archive(TableBatched(tables, 16), args=TableBatched.IDS)
    names = [t["name"] for t in run_json("inspect in.pt2")["models"][0]["tensors"] if t["scheme"]]
    delta = checkpoint({f"{names[4]}.rows": torch.tensor([3]), f"{names[4]}.values": tables[4][3:4] + 1})
    assert_limit_is(f"apply-delta in.pt2 {delta} --in-place", 4 / tables[4][3].norm().item(), names[4])


def test_an_unknown_scheme_cannot_be_measured():
    parts = {"a.qweight": torch.ones(4, 8, dtype=torch.int32), "a.scales": torch.ones(1, 8).half()}
    folder(parts, {"quant_method": "gptq"})
    refuse(f"apply-delta in {checkpoint(parts)} --dry-run --max-change 9", "cannot be measured")


def publish_scaled(*factors, **options):
    """Each version is the last one times a factor."""
    publisher, values = pt2kit.Publisher("channel", **options), torch.randn(40, 30)
    publisher.publish({"w": values})
    follower = pt2kit.load("channel")
    for factor in factors:
        publisher.publish({"w": (values := values * factor)})
    return publisher, follower, values


def test_a_follower_judges_each_step_and_not_their_sum():
    publisher, follower, values = publish_scaled(1.04, 1.04, 1.04)
    with pytest.raises(pt2kit.Error, match="step to version 2: (.|\n)*w: its relative change is 0.04"):
        follower.pull("channel", max_change=0.03)
    assert follower.pull("channel", max_change=0.05) and torch.equal(torch.from_dlpack(follower["w"]), values)
    for factor in (1.01, 2):
        publisher.publish({"w": values * factor})
    with pytest.raises(pt2kit.Error, match="step to version 6"):
        follower.pull("channel", max_change=0.05)
    assert follower.version == "4"


def test_a_revert_is_not_judged_and_neither_is_the_step_that_it_takes_back():
    _, lagging, _ = publish_scaled(1.04, 1.04, 3)
    current = pt2kit.load("channel")
    run("publish channel --revert 3 --max-change 0.05")
    for follower in (lagging, current):
        assert follower.pull("channel", max_change=0.05) and follower.version == "5"
    assert current.pull("channel", at=1, max_change=0.05)
    first = torch.from_dlpack(current["w"])
    assert_limit_is(f"publish channel --revert 1 --delta {checkpoint({'w': first * 1.02})}", 0.02, "w")
