"""`attach`: weights in the caller's own memory, whole or as boxes."""

import gc
import itertools
import weakref
from pathlib import Path

import numpy
import pt2kit
import pytest
import torch
from harness import TOKENS, Bag, archive, bytes_read_by, checkpoint, nudged, run, tiny_llama
from pt2kit import Slice


def test_two_ranks_of_a_language_model_follow_a_channel_in_fused_buffers():
    """Each rank holds its rows of gate and up in one buffer, and its columns of down transposed."""
    model, prefix = tiny_llama(), "model.layers.0.mlp."
    publisher = pt2kit.Publisher("channel")
    publisher.publish(model.state_dict())
    ranks = []
    for first in (0, 6):
        gate_up, down = torch.empty(12, 8), torch.empty(6, 8)
        slices = {
            f"{prefix}gate_proj.weight": Slice(gate_up[:6], (first, 0)),
            f"{prefix}up_proj.weight": Slice(gate_up[6:], (first, 0)),
            f"{prefix}down_proj.weight": Slice(down.T, (0, first)),
        }
        ranks.append((pt2kit.attach("channel", slices), gate_up, down))
    hidden = torch.randn(3, 8)
    for share in (0.02, 1, 0):
        model.load_state_dict(nudged(model.state_dict(), share))
        version = publisher.publish(model.state_dict())["version"]
        total = 0
        for live, gate_up, down in ranks:
            assert live.pull("channel") and live.version == version and live.verify()["passed"]
            gate, up = (hidden @ gate_up.T).chunk(2, dim=1)
            total += (torch.nn.functional.silu(gate) * up) @ down
        torch.testing.assert_close(total, model.model.layers[0].mlp(hidden).detach())


def test_a_tied_state_dict_attaches_to_the_folder_that_stores_the_tie_once():
    trained, served = (tiny_llama(tie_word_embeddings=True) for _ in range(2))
    trained.save_pretrained("saved")
    run("publish channel saved")
    live = pt2kit.attach("channel", served.state_dict(keep_vars=True))
    for _ in range(2):
        assert torch.equal(served(TOKENS[None]).logits, trained(TOKENS[None]).logits)
        with torch.no_grad():
            for parameter in trained.parameters():
                parameter += 0.01
        pt2kit.publish("channel", trained.state_dict())
        live.pull("channel")


def test_interleaved_slices_experts_and_other_libraries():
    state = {"gate": torch.randn(4, 6), "up": torch.randn(4, 6), "experts": torch.randn(5, 4, 6), "n": torch.tensor(7)}
    fused, experts, count = torch.zeros(4, 12), numpy.zeros((2, 4, 3), "float32"), torch.tensor(0)
    slices = {
        "gate": fused[:, ::2],
        "up": fused[:, 1::2],
        "experts": [Slice(experts[:1], (4, 0, 3)), Slice(experts[1:], (1, 0, 3))],
        "n": count,
    }
    live = pt2kit.attach(state, slices)
    for _ in range(2):
        assert torch.equal(fused, torch.stack([state["gate"], state["up"]], dim=2).flatten(1)) and count == 7
        assert torch.equal(torch.from_numpy(experts), state["experts"][[4, 1], :, 3:])
        state |= {name: torch.randn_like(state[name]) for name in ("gate", "up", "experts")}
        live.apply_delta(state)
    assert list(live) == list(slices) and torch.from_dlpack(live["up"]).data_ptr() == slices["up"].data_ptr()


def test_boxes_of_one_name_may_overlap():
    state = {"a": torch.randn(700, 600)}
    publisher = pt2kit.Publisher("channel")
    publisher.publish(state)
    whole, turned, corner = torch.empty(700, 600), torch.empty(600, 500), torch.empty(3, 4)
    live = pt2kit.attach("channel", {"a": [Slice(whole, (0, 0)), Slice(turned.T, (200, 0)), Slice(corner, (199, 5))]})
    for share in (0.01, 1):
        state = nudged(state, share)
        publisher.publish(state)
        assert live.pull("channel") and live.verify()["passed"]
        assert torch.equal(whole, state["a"]) and torch.equal(turned.T, state["a"][200:])
        assert torch.equal(corner, state["a"][199:202, 5:9])


def test_a_name_that_is_not_given_is_not_read():
    state = {"small": torch.randn(8), "table": torch.randn(4096, 2048)}
    archive(Bag(state))
    for source in (checkpoint(state), "in.pt2"):
        assert bytes_read_by(pt2kit.attach, source, {"small": torch.empty(8)}) < 2**20
    live = pt2kit.attach("new.safetensors", {"table": Slice(torch.empty(128, 2048), (1024, 0))})
    assert bytes_read_by(live.apply_delta, "new.safetensors") < 2**21


MISFITS = {
    "float32": lambda memory: {"a": memory.view(torch.int32)[:, :6]},
    "shape [4, 6]": lambda memory: {"a": memory[:, :3]},
    "does not lie inside": lambda memory: {"a": Slice(memory[:, :3], (0, 4))},
    "at [-1, 0]": lambda memory: {"a": Slice(memory[:2, :3], (-1, 0))},
    "one number for each": lambda memory: {"a": Slice(memory[:, :3], (0,))},
    "overlaps the memory for a": lambda memory: {"a": memory[:, :6], "b": memory[:, 5:11]},
    "overlaps itself": lambda memory: {"a": memory[:1, :6].expand(4, 6)},
    "other values": lambda memory: {"a": memory[:, :6], "b": memory[:, :6]},
    "no tensor of this name": lambda memory: {"a": memory[:, :6], "c": memory[:, 6:]},
    "read-only": lambda memory: {"a": numpy.broadcast_to(memory[:, :6].numpy(), (4, 6))},
}


@pytest.mark.parametrize("words", MISFITS)
def test_a_misfit_is_refused_with_nothing_written(words):
    memory, sound = torch.zeros(4, 12), torch.zeros(2)
    source = {"a": torch.rand(4, 6) + 1, "b": torch.rand(4, 6) + 1, "first": torch.ones(2)}
    with pytest.raises(pt2kit.Error) as caught:
        pt2kit.attach(source, {"first": sound} | MISFITS[words](memory))
    assert words in str(caught.value) and not memory.any() and not sound.any()


def test_a_channel_that_splits_a_tie_of_the_live_weights_is_refused():
    state = {"table": torch.ones(4, 6), "head": torch.ones(4, 6)}
    pt2kit.publish("channel", state)
    memory = torch.empty(4, 6)
    live = pt2kit.attach("channel", {"table": memory, "head": memory})
    pt2kit.publish("channel", {name: tensor + 1 for name, tensor in state.items()})
    assert live.pull("channel") and memory.eq(2).all()
    pt2kit.publish("channel", delta={"head": torch.zeros(4, 6)})
    with pytest.raises(pt2kit.Error, match="different values"):
        live.pull("channel")
    assert memory.eq(2).all()


def test_the_limit_on_change_and_nans_are_judged_on_a_slice():
    live = pt2kit.attach({"w": torch.ones(4, 6)}, {"w": Slice(memory := torch.empty(4, 2), (0, 4))})
    for delta, options, words in ((2.0, {"max_change": 0.5}, "relative change is 1"), (torch.nan, {}, "NaN")):
        with pytest.raises(pt2kit.Error, match=words):
            live.apply_delta({"w": torch.full((4, 6), delta)}, **options)
    live.apply_delta({"w": torch.full((4, 6), 1.25)}, max_change=0.5)
    assert memory.eq(1.25).all()


def test_the_weights_keep_the_callers_memory_alive():
    memory = numpy.empty(8, "float32")
    watch = weakref.ref(memory)
    live = pt2kit.attach({"w": torch.ones(8)}, {"w": memory})
    del memory
    gc.collect()
    assert watch() is not None and live.verify()["passed"]
    shared = numpy.from_dlpack(live["w"])
    del live
    assert watch() is not None and shared.tolist() == [1] * 8
    del shared
    assert watch() is None


def test_a_part_of_a_weight_does_not_pass_for_the_whole():
    layer, other = torch.nn.Linear(8, 4, bias=False), torch.empty(4, 8)
    live = pt2kit.attach({"weight": torch.randn(8, 8)}, {"weight": [Slice(other, (0, 0)), Slice(layer.weight, (4, 0))]})
    with pytest.raises(BufferError, match="2 slices"):
        pt2kit.bind(layer, live)
    rows = pt2kit.load({"weight": torch.randn(8, 8)}, shard="0/2", shard_tables="weight")
    for part in (live, rows):
        with pytest.raises(pt2kit.Error, match="only a part of it"):
            pt2kit.publish("channel", part)


def test_a_tied_name_that_the_source_lacks_stays_a_name_of_the_weights():
    table = torch.empty(8, 4)
    live = pt2kit.attach({"emb": torch.zeros(8, 4)}, {"emb": table, "head": table})
    live.apply_delta({"head": torch.ones(8, 4)})
    assert list(live) == ["emb", "head"] and torch.equal(table, torch.ones(8, 4))
    pt2kit.publish("untied", {"emb": torch.randn(8, 4), "head": torch.randn(8, 4)})
    with pytest.raises(pt2kit.Error, match="different values"):
        live.pull("untied", ignore_unknown=True)


def test_a_last_pipeline_stage_attaches_a_tied_head_alone():
    model = tiny_llama(tie_word_embeddings=True)
    model.save_pretrained("saved")
    run("publish channel saved")
    head = torch.empty_like(model.lm_head.weight)
    live = pt2kit.attach("channel", {"lm_head.weight": head})
    model.load_state_dict(nudged(model.state_dict()))
    pt2kit.publish("channel", model.state_dict())
    assert live.pull("channel") and torch.equal(head, model.lm_head.weight) and not live.modified


def test_weights_that_are_not_held_are_not_demanded_of_another_channel():
    held = torch.empty(4)
    live = pt2kit.attach({"a.weight": torch.zeros(4), "b.weight": torch.zeros(4)}, {"a.weight": held})
    pt2kit.publish("channel", {"a.weight": torch.ones(4)})
    assert live.pull("channel") and torch.equal(held, torch.ones(4))


def test_memory_that_overlaps_its_source_is_refused_unless_it_is_that_source():
    own = torch.randn(600, 600)
    before = own.clone()
    for view in (own.T, Slice(own[:, :300], (0, 300))):
        with pytest.raises(pt2kit.Error, match="overlaps a tensor of the source"):
            pt2kit.attach({"w": own}, {"w": view})
    live = pt2kit.attach({"w": own}, {"w": Slice(own[:, 300:], (0, 300))})
    assert torch.equal(own, before) and live.verify()["passed"]


def test_a_slice_takes_no_packed_delta_whose_base_it_cannot_know():
    old, other, columns = torch.randn(8, 8), torch.randn(8, 8), torch.empty(8, 4)
    pt2kit.publish("channel", {"w": old})
    for state in (other, other + 1):
        pt2kit.publish("other", {"w": state})
    live = pt2kit.attach("channel", {"w": Slice(columns, (0, 4))})
    with pytest.raises(pt2kit.Error, match="unknown-base"):
        live.apply_delta(next(Path("other/objects").glob("*.safetensors")))
    assert torch.equal(columns, old[:, 4:])

    pt2kit.make_delta({"w": old}, {"w": old + 1}, "delta")
    columns.zero_()
    assert not live.verify()["passed"]
    with pytest.raises(pt2kit.Error, match="unknown-base"):
        live.apply_delta("delta")


@pytest.mark.parametrize(("attached", "is_seen_first"), itertools.product([False, True], repeat=2))
def test_weights_that_were_written_to_are_found_and_mended(attached, is_seen_first):
    state = {"w": torch.randn(50, 40), "other": torch.randn(3)}
    pt2kit.publish("channel", state)
    memory = {name: torch.empty_like(tensor) for name, tensor in state.items()}
    live = pt2kit.attach("channel", memory) if attached else pt2kit.load("channel")
    torch.from_dlpack(live["w"])[7, 7] += 1
    if is_seen_first:
        report = live.verify()
        assert [finding["subject"] for finding in report["findings"]] == ["w"] and live.modified
        assert live.pull("channel")
    else:
        state["w"][7] += 1
        pt2kit.publish("channel", state)
        with pytest.warns(UserWarning, match="all the weights are fetched"):
            assert live.pull("channel")
    assert torch.equal(torch.from_dlpack(live["w"]), state["w"]) and live.verify()["passed"] and not live.modified
