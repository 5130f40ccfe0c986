import copy
from pathlib import Path

import pytest
import torch
from harness import Bag, Scorer, archive, assert_weights, checkpoint, refuse, run, run_json, weights_of

APPLY = "apply-delta in.pt2 new.safetensors -o out.pt2"


@pytest.mark.parametrize("sink", ["-o in.pt2", "--in-place"])
def test_a_chain_applies_in_order_and_follows_its_lineage(sink):
    table = archive(Bag({"w": torch.randn(7, 9).bfloat16().t()})).w.clone()
    checkpoint({"w.rows": torch.tensor([8, 1], dtype=torch.int32), "w.values": torch.ones(2, 7)}, "1.st", version="1")
    checkpoint(
        {"w.indices": torch.tensor([62, 0]), "w.values": torch.tensor([5, 6])}, "2.st", base_version="1", version="2"
    )
    checkpoint(
        {"w.indices": torch.tensor([3]), "w.values": torch.tensor([torch.nan])}, "3.st", base_version="2", version="3"
    )
    refuse(f"apply-delta in.pt2 1.st 2.st 3.st {sink}", "NaN")
    run(f"apply-delta in.pt2 1.st {sink}")
    refuse(f"apply-delta in.pt2 3.st {sink}", "skipped")
    run(f"apply-delta in.pt2 2.st {sink}")
    refuse(f"apply-delta in.pt2 2.st {sink}", "applied before")
    table[[8, 1]] = 1
    table[8, 6], table[0, 0] = 5, 6
    assert_weights("in.pt2", {"w": table})
    assert run_json("inspect in.pt2")["version"] == "2"
    assert run_json("inspect 2.st")["delta"]["tensors"][0]["form"] == "elements"


def test_an_exact_name_wins_over_a_form():
    model = Bag({})
    model.w = Bag({"rows": torch.zeros(2, dtype=torch.int64), "values": torch.zeros(2)})
    archive(model)
    new = {"w.rows": torch.tensor([7, 7]), "w.values": torch.ones(2)}
    checkpoint(new)
    run(APPLY)
    assert_weights("out.pt2", new)


def test_diff_counts_what_changed():
    old = {
        "same": torch.ones(3),
        "moved": torch.randn(3000, 500),
        "zero": torch.zeros(1),
        "gone": torch.ones(1),
        "half": torch.ones(2),
        "wide": torch.ones(2),
    }
    new = {
        "same": old["same"],
        "moved": old["moved"].clone(),
        "zero": -old["zero"],
        "come": torch.ones(1),
        "half": torch.ones(2).half(),
        "wide": torch.ones(3),
    }
    new["moved"][[5, 2097]] += 0.25  # The second row lies across two tasks.
    checkpoint(old, "old.st"), checkpoint(new, "new.st")
    found = {tensor["name"]: tensor for tensor in run_json("diff old.st new.st", 1)["tensors"]}
    assert {name: tensor["change"] for name, tensor in found.items()} == {
        "moved": "changed",
        "zero": "changed",
        "gone": "removed",
        "come": "added",
        "half": "retyped",
        "wide": "reshaped",
    }
    error = new["moved"].double() - old["moved"].double()
    assert [found["moved"][key] for key in ("changed_elements", "changed_rows", "max_error")] == [
        1000,
        2,
        error.abs().max(),
    ]
    assert found["moved"]["relative_error"] == pytest.approx((error.norm() / old["moved"].double().norm()).item())
    run("diff old.st new.st --only moved --only zero --atol 0.26")
    run("diff old.st new.st --only moved --atol 0.24", 1)
    refuse("make-delta old.st new.st -o d.st", "gone", "come", "wide")


def test_a_graph_change_shows_and_a_stack_trace_does_not():
    class Elsewhere(Scorer):
        def forward(self, tokens):
            scores = self.head(self.table(tokens))
            return scores + torch.ones(12, device=tokens.device)

    class Other(Scorer):
        def forward(self, tokens):
            return super().forward(tokens).relu()

    state = archive(Scorer()).state_dict()
    for make, path in ((Elsewhere, "same.pt2"), (Other, "other.pt2")):
        model = make()
        model.load_state_dict(state)
        archive(model, path)
    run("diff in.pt2 same.pt2")
    assert "aten.relu.default" in run("diff in.pt2 other.pt2", 1).stdout
    refuse("make-delta in.pt2 other.pt2 -o d.st", "graph changed")


def test_two_float32_checkpoints_give_a_delta_for_a_bfloat16_archive():
    old = {name: torch.randn(600, 500) for name in ("idle", "sparse", "rows", "dense")}
    archive(Bag({name: tensor.bfloat16() for name, tensor in old.items()}))
    new = copy.deepcopy(old)
    new["sparse"][torch.rand(600, 500) < 0.01] *= 1.01
    new["rows"][::50] = torch.randn(12, 500)
    new["dense"] *= 1.1
    checkpoint(old, "old.st"), checkpoint(new, "new.st")
    run("make-delta old.st new.st -o wide.st")
    refuse("apply-delta in.pt2 wide.st -o out.pt2", "--like")
    run("make-delta old.st new.st --like in.pt2 --new-version b -o d.st")
    forms = {tensor["name"]: tensor["form"] for tensor in run_json("inspect d.st")["delta"]["tensors"]}
    assert forms == {"idle": "unchanged", "sparse": "sparse", "rows": "rows", "dense": "dense"}
    run("apply-delta in.pt2 d.st --in-place")
    assert_weights("in.pt2", {name: tensor.bfloat16() for name, tensor in new.items()})
    assert run_json("apply-delta in.pt2 d.st --in-place")["bytes_written"] == 0
    archive(Bag({name: tensor.bfloat16() for name, tensor in old.items()}))
    damaged = bytearray(Path("d.st").read_bytes())
    damaged[len(damaged) // 2] ^= 1
    Path("d.st").write_bytes(damaged)
    refuse("apply-delta in.pt2 d.st -o out.pt2", "d.st is damaged")


@pytest.mark.parametrize("width", ["byte", "4bit"])
@pytest.mark.parametrize("columns", [2, 50])
def test_quantized_tables_are_packed_as_pytorch_packs_them(width, columns):
    prepack = getattr(torch.ops.quantized, f"embedding_bag_{width}_prepack")

    class Lookup(Bag):
        def forward(self, tokens):
            return getattr(torch.ops.quantized, f"embedding_bag_{width}_rowwise_offsets")(self.q, tokens, tokens[1:2])

    archive(Lookup({"q": prepack(torch.zeros(40_000, columns))}))
    table = torch.randn(40_000, columns) * 10.0 ** torch.randint(-9, 4, (40_000, 1))
    table[1], table[2] = 0, 0.3
    checkpoint({"q": table})
    run(APPLY)
    assert torch.equal(weights_of("out.pt2")["q"], prepack(table))
    checkpoint({"q.rows": torch.tensor([5]), "q.values": torch.full((1, columns), torch.inf)})
    refuse(f"{APPLY} --allow-nan", "q:", "not finite")
