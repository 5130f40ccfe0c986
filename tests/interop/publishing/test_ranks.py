"""Each rank of a sharded trainer publishes its own part. PyTorch's gathered tensors say what readers must get."""

import json
import os
import shutil
import time
from pathlib import Path
from unittest.mock import patch

import four_bits
import pt2kit
import pytest
import quantizers
import torch
import torch.distributed as dist
import transformers
from harness import Scorer, archive, assert_same_state, assert_weights, nudged, run, run_json, versions_of
from ranks import assert_holds, gathered, on_ranks
from safetensors.torch import load_file
from torch import nn
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard, distribute_tensor, parallel
from torch.distributed.tensor.placement_types import _StridedShard


def publish(publisher, *arguments, is_snapshot_due, **options):
    """A snapshot falls due only after many deltas, so this tells the publisher that one has."""
    publisher._parts._backlog.is_snapshot_due |= is_snapshot_due
    report = publisher.publish(*arguments, **options)
    assert not is_snapshot_due or report["snapshot_bytes"] > 0
    return report


def mesh_of(*shape):
    return dist.init_device_mesh("cpu", shape or (dist.get_world_size(),), mesh_dim_names=("a", "b")[: len(shape) or 1])


def sharded(state, placements=None, mesh=None):
    mesh = mesh or mesh_of()
    return {name: distribute_tensor(tensor, mesh, placements or [Shard(0)]) for name, tensor in state.items()}


def object_sizes(suffix, number):
    return sorted(path.stat().st_size for path in Path("channel/objects").glob(f"{number:010}-*.{suffix}"))


def with_every_placement():
    mesh = mesh_of(2, 2)
    choices = [Replicate(), Shard(0), Shard(1), Shard(2)]
    layouts = [(a, b) for a in choices for b in choices]
    layouts += [(_StridedShard(dim, split_factor=2), other) for dim in (0, 2) for other in (Shard(dim), Replicate())]
    dtypes = [torch.float32, torch.bfloat16, torch.int64, torch.complex64, torch.uint8]
    shapes = [(9, 7, 6), (1, 3, 1), (12, 101, 700), (4, 0, 2)]
    cases = {
        f"t{i}.{j}": (shape, dtypes[(i + j) % 5], layout)
        for i, layout in enumerate(layouts)
        for j, shape in enumerate(shapes)
        if j != 2 or i % 3 == 1
    }
    state = {name: (torch.rand(shape) * 99).to(dtype) for name, (shape, dtype, _) in cases.items()}
    publisher = pt2kit.Publisher("channel")
    for step in range(4):
        state = {name: torch.where(torch.rand(old.shape) < 0.1 * step**2, old + 1, old) for name, old in state.items()}
        lent = {name: distribute_tensor(state[name], mesh, cases[name][2], src_data_rank=None) for name in cases}
        plain = {"count": torch.tensor(step), "mask": torch.arange(5) > step}
        with patch.object(DTensor, "full_tensor", None), patch.object(DTensor, "redistribute", None):
            report = publish(publisher, lent | plain, step, is_snapshot_due=step == 2)
        assert (report["version"], report["snapshot_bytes"] > 0) == (str(step), step in (0, 2))
        if dist.get_rank() == 0:
            torch.save(state | plain, f"{step}.pt")


def test_every_placement_gives_the_whole_tensors():
    on_ranks(4, with_every_placement)
    for step in (0, 1, 2, 3, 1):
        run(f"pull channel@{step} replica")
        found, expected = load_file("replica/model.safetensors"), torch.load(f"{step}.pt")
        assert_same_state(found, expected)
    assert sorted(os.listdir("replica")) == ["model.safetensors", "model.safetensors.pt2-version"]
    run("prune channel --keep 1 --grace 0")
    run("verify channel")
    run("pull channel fresh")
    assert_same_state(load_file("fresh/model.safetensors"), torch.load("3.pt"))


def train_on_a_grid(columns, first_step, channel="channel"):
    model = nn.Sequential(nn.Linear(300, 1002), nn.ReLU(), nn.Linear(1002, 3))
    if first_step:
        model.load_state_dict(torch.load("last.pt"))
    mesh = mesh_of(dist.get_world_size() // columns, columns)
    if columns > 1:
        parallel.parallelize_module(
            model, mesh["b"], {"0": parallel.ColwiseParallel(), "2": parallel.RowwiseParallel()}
        )
    fully_shard(model, mesh=mesh["a"])
    optimizer, publisher = torch.optim.SGD(model.parameters(), 1e-4), pt2kit.Publisher(channel, "bfloat16")
    for step in range(first_step, first_step + 3):
        model(torch.randn(2, 300)).square().mean().backward()
        optimizer.step()
        publisher.publish(model, step, wait=step % 3 == 0)
        whole = gathered(model.state_dict())
        if dist.get_rank() == 0:
            torch.save(whole, "last.pt")
            torch.save(gathered(whole, torch.bfloat16), f"{step}.pt")
    publisher.flush()


def test_a_run_resumes_on_other_ranks_and_a_follower_takes_only_deltas(s3):
    on_ranks(4, train_on_a_grid, 2, 0, s3.channel)
    run(f"pull {s3.channel} replica")
    columns = torch.empty(3, 501, dtype=torch.bfloat16)
    live = pt2kit.attach(s3.channel, {"2.weight": pt2kit.Slice(columns, (0, 250))})
    on_ranks(3, train_on_a_grid, 1, 3, s3.channel)
    assert run_json(f"pull {s3.channel} replica")["way"] == "deltas"
    assert_same_state(load_file("replica/model.safetensors"), torch.load("5.pt"))
    live.pull(s3.channel)
    assert torch.equal(columns, torch.load("5.pt")["2.weight"][:, 250:751])
    for step in range(6):
        assert_holds(f"{s3.channel}@{step}", torch.load(f"{step}.pt"))
    pt2kit.publish(s3.channel, state := nudged(torch.load("5.pt")))
    assert_holds(s3.channel, state)
    run(f"verify {s3.channel}")


def as_replicas():
    state = {f"w{i}": torch.randn(200, 200) for i in range(6)}
    state["head"] = state["w0"]
    publisher = pt2kit.Publisher("channel", group=dist.group.WORLD)
    for step in range(2):
        state["mean"] = torch.full([4], float(dist.get_rank() + step))
        publisher.publish(state)
        for tensor in state.values():
            tensor[step] += 1
    pt2kit.Publisher("channel", group=dist.group.WORLD).publish(state | {"head": state["w0"].clone()})
    if dist.get_rank() == 0:
        assert_holds("channel", state)


def test_replicas_share_the_work_and_a_tie_is_stored_once():
    on_ranks(3, as_replicas)
    assert object_sizes("slices", 1) == [320_000, 320_000, 320_016]
    assert min(object_sizes("safetensors", 2)) > 1000


def as_unequal_replicas():
    rank, state = dist.get_rank(), {name: torch.randn(200, 200) for name in "abcd"}
    publisher = pt2kit.Publisher("channel", group=dist.group.WORLD)
    with pytest.raises(pt2kit.Error, match="c: ranks 0 and 1 hold unrelated values"):
        publisher.publish(state | {"c": state["c"].roll(rank, 0)})
    pt2kit.Publisher("channel").publish(sharded(state, [Replicate(), Shard(0)], mesh_of(2, 1)))
    publisher.publish({name: tensor + 1 + 0.01 * rank for name, tensor in state.items()})
    assert_holds("channel", {name: tensor + 1 for name, tensor in state.items()})


def test_replicas_that_drift_give_the_first_rank_s_model_and_hidden_slices_are_refused():
    on_ranks(2, as_unequal_replicas)


def as_stages():
    stage, mesh = dist.get_rank() // 2, mesh_of(2, 2)["b"]
    state = {f"layer{i}": torch.randn(5, 3) for i in range(4)}
    publisher = pt2kit.Publisher("channel")

    def own(names):
        return sharded({f"layer{i}": state[f"layer{i}"] for i in names[stage]}, mesh=mesh)

    for _ in range(2):
        state = nudged(state, 0.5)
        publisher.publish(own([[0, 1], [2, 3]]))
        assert_holds("channel", state)
    with pytest.raises(pt2kit.Error, match="layer3: no rank gives it"):
        publisher.publish(own([[0, 1], [2]]))
    overlapping = own([[0, 1], [2, 3]]) | ({"layer0": state["layer0"]} if stage else {})
    with pytest.raises(pt2kit.Error, match="layer0: several ranks give the same values"):
        publisher.publish(overlapping)
    state = nudged(state, 0.5) | {"layer3": state["layer3"]}
    pt2kit.Publisher("channel", exclude="layer3").publish(own([[0], [1, 2]]), snapshot=True)
    assert_holds("channel", state)
    del state["layer3"]
    publisher.publish(own([[0], [1, 2]]), snapshot=True)
    assert_holds("channel", state)


def test_stages_of_a_pipeline_must_make_up_the_model():
    on_ranks(4, as_stages)
    assert versions_of("channel") == ["1", "2", "3", "4"]


def mixtral():
    sizes = {"hidden_size": 8, "intermediate_size": 8, "num_attention_heads": 2, "num_key_value_heads": 2}
    config = transformers.MixtralConfig(
        vocab_size=31, num_hidden_layers=1, num_local_experts=3, tie_word_embeddings=True, **sizes
    )
    return transformers.MixtralForCausalLM(config)


def train_experts():
    model, publisher = mixtral(), pt2kit.Publisher("channel")
    fully_shard(model, mesh=mesh_of())
    publisher.publish(model, "by experts")
    whole = gathered(model.state_dict())
    assert_same_state(loaded_after_pull().state_dict(), whole)
    whole = nudged(whole, 0.5)
    whole["lm_head.weight"] = whole["model.embed_tokens.weight"]
    for axis in (1, 2):  # A cut of the gates and ups leaves each rank with other tensors of the channel.
        lent = {
            name: sharded({name: tensor}, [Shard(axis if tensor.dim() == 3 else 0)])[name]
            for name, tensor in whole.items()
        }
        publish(publisher, lent, is_snapshot_due=axis == 2)
        assert_same_state(loaded_after_pull().state_dict(), whole)


def loaded_after_pull():
    pt2kit.pull("channel", folder := f"replica{dist.get_rank()}")
    return transformers.MixtralForCausalLM.from_pretrained(folder)


def test_fused_experts_reach_a_channel_that_stores_each_expert():
    mixtral().save_pretrained("base", max_shard_size=2000)
    run("publish channel base")
    on_ranks(4, train_experts)
    assert len(list(Path("replica0").glob("*.safetensors"))) == len(list(Path("base").glob("*.safetensors")))
    assert any(".experts.2.w3." in name for name in pt2kit.load("replica0"))
    run("verify channel")


def publish_floats():
    publisher = pt2kit.Publisher("channel", max_change=3)
    for step, (placement, rows) in enumerate([(Shard(0), 256), (Shard(1), 256)]):
        weight = torch.randn(rows, 512) * (1 + step)
        publish(publisher, sharded({"a.weight": weight}, [placement]), is_snapshot_due=step == 1)
        assert_holds("channel", quantizers.by_transformers(weight))
    with pytest.raises(pt2kit.Error, match=r"a\.weight: its relative change is 9\.[0-9]"):
        publisher.publish(sharded({"a.weight": weight * 10.5}))
    with pytest.raises(pt2kit.Error, match=r"a\.weight: one scale covers a block of \[128, 128\] values"):
        publisher.publish(sharded({"a.weight": weight}, [_StridedShard(0, split_factor=2)]))


def test_a_quantized_channel_takes_shards_of_whole_blocks():
    quantizers.folder(quantizers.by_transformers(torch.randn(256, 512)), quantizers.BLOCK_FP8)
    run("publish channel in")
    on_ranks(2, publish_floats)
    assert len(versions_of("channel")) == 3


def publish_four_bits(preset):
    publisher = pt2kit.Publisher("channel", max_change=3)
    for step, placement in enumerate([Shard(0), Shard(0), Shard(1)]):
        state = torch.load(f"floats{step}.pt")
        placements = [placement if preset != "W4A16_ASYM" else Shard(0)]  # Its groups are as long as its rows.
        shards = {
            name: sharded({"": tensor}, placements if tensor.dim() == 2 else None)[""] for name, tensor in state.items()
        }
        publish(publisher, shards, wait=step != 1, is_snapshot_due=step == 2)
        publisher.flush()
        assert_holds("channel", four_bits.stored(f"expected{step}"))


@pytest.mark.parametrize("preset", ["NVFP4", "MXFP4", "W4A16_ASYM"])
def test_ranks_agree_on_the_codes_and_the_global_scales_of_four_bits(preset):
    model = four_bits.llama()
    four_bits.save_quantized(model, preset, "base")
    run("publish channel base")
    for step in range(3):
        for parameter in model.parameters():
            parameter += 0.003 * torch.randn_like(parameter)
        torch.save(model.state_dict(), f"floats{step}.pt")
        four_bits.save_quantized(model, preset, f"expected{step}")
    on_ranks(2, publish_four_bits, preset)
    run("verify channel")


def keep_global_scale():
    publisher, name = pt2kit.Publisher("channel", recipe="keep-global-scale"), "model.layers.0.mlp.down_proj.weight"
    state, scales = torch.load("floats.pt"), []
    for peak in (2, 1.5, 4, 3):
        state[name][-1, 0] = peak
        publisher.publish(sharded(state), wait=False)
        publisher.flush()
        scales.append(torch.from_dlpack(pt2kit.load("channel")[f"{name}_global_scale"]).item())
    assert scales == [1344, 1344, 672, 672]


def test_ranks_keep_the_global_scale_of_their_last_version():
    model = four_bits.llama()
    four_bits.save_quantized(model, "NVFP4A16", "base")
    run("publish channel base")
    torch.save(model.state_dict(), "floats.pt")
    on_ranks(2, keep_global_scale)


def publish_to_an_archive():
    state = Scorer().state_dict()
    publisher = pt2kit.Publisher("channel")
    for step in range(2):
        state = nudged(state, 0.5)
        publish(publisher, sharded(state), is_snapshot_due=step == 1)
    if dist.get_rank() == 0:
        pt2kit.pull("channel", "replica.pt2")
        assert_weights("replica.pt2", state)


def test_ranks_publish_to_a_channel_of_an_archive():
    archive(Scorer())
    run("publish channel in.pt2")
    on_ranks(2, publish_to_an_archive)
    assert run_json("inspect channel")["versions"][-1]["snapshot_bytes"] > 0
    run("verify channel")


def be_refused():
    rank, mesh = dist.get_rank(), mesh_of()
    state = {"w": torch.ones(4, 100)}
    publisher = pt2kit.Publisher("channel", max_change=0.5)
    publisher.publish(sharded(state))
    with pytest.raises(pt2kit.Error, match=r"ranks 0, 1: w: its placement Partial"):
        publisher.publish({"w": DTensor.from_local(state["w"], mesh, [Partial()])})
    with pytest.raises(pt2kit.Error, match=r"rank 1: refusing these values.*\n.*w: .*NaN"):
        publisher.publish(sharded({"w": state["w"].index_fill(0, torch.tensor([3]), torch.nan)}))
    with pytest.raises(pt2kit.Error, match="different versions: 0 in call 4, 1 in call 4"):
        publisher.publish(sharded(state), rank)
    with pytest.raises(pt2kit.Error, match="if_at= demands 7"):
        publisher.publish(sharded(state), if_at=7)
    assert not publisher.publish(sharded({"w": state["w"] * 1.1}), dry_run=True)["published"]
    # One rank's slice moves by 0.6, and the whole tensor by 0.42.
    state["w"][:2] = 1.6
    assert "0.424" in publisher.publish(sharded(state), "last")["notes"][0]
    assert not publisher.publish(sharded(state), "last")["published"]
    with pytest.raises(pt2kit.Error, match="w: its relative change is 1"):
        publisher.publish(sharded({"w": state["w"] * 2}))
    assert_holds("channel", state)
    with pytest.raises(pt2kit.Error, match="folder that they all have mounted"):
        pt2kit.Publisher(f"disk{rank}").publish(sharded(state))


def test_a_refusal_on_any_rank_reaches_all_and_changes_nothing():
    on_ranks(2, be_refused)
    assert versions_of("channel") == ["1", "last"]


def lose_a_rank(how):
    publisher, state = pt2kit.Publisher("channel", timeout=3), {"w": torch.zeros(6, 50)}
    lent, next_step = sharded(state), sharded({"w": state["w"] + 1})
    publisher.publish(lent)
    if dist.get_rank() == 2:
        write_part = pt2kit._native.core.write_part

        def write_and_stop(*arguments):
            write_part(*arguments)
            time.sleep(5 if how == "hangs" else 0)
            os._exit(9)

        pt2kit._native.core.write_part = write_and_stop
    start = time.monotonic()
    with pytest.raises(pt2kit.Error, match="a rank died or did not answer"):
        publisher.publish(next_step)
    assert time.monotonic() - start < 60


@pytest.mark.parametrize("how", ["dies", "hangs"])
def test_a_lost_rank_leaves_the_last_version_and_prune_clears_the_parts(how):
    on_ranks(3, lose_a_rank, how, statuses=[0, 0, 9])
    assert_holds("channel", {"w": torch.zeros(6, 50)})
    assert len(object_sizes("safetensors", 2)) == 3
    pt2kit.publish("channel", state := {"w": torch.full([6, 50], 2.0)})
    assert run_json("prune channel --keep 9 --grace 0")["objects_deleted"] == 3
    assert_holds("channel", state)
    run("verify channel")


def change_everything():
    publisher = pt2kit.Publisher("channel")
    for step in range(12):
        state = {"w": torch.randn(64, 500)}
        publisher.publish(sharded(state), step, wait=False)
    publish(publisher, sharded(state), is_snapshot_due=True)
    if dist.get_rank() == 0:
        pt2kit.prune("channel", keep=1, grace=0)
    publisher.publish(sharded(state := nudged(state)), wait=False).result()
    assert_holds("channel", state)


def test_the_ranks_write_each_snapshot_that_falls_due():
    on_ranks(2, change_everything)
    entries = [json.loads(path.read_text()) for path in sorted(Path("channel/log").iterdir())]
    assert sum("part_bytes" in (entry["snapshot"] or ()) for entry in entries) > 2
    run("prune channel --keep 2 --grace 0")
    run("verify channel")


def meet_damage():
    state = {"w": torch.randn(6, 50)}
    with pytest.warns(UserWarning, match="mends the channel"):
        pt2kit.Publisher("channel").publish(sharded(state))
    assert_holds("channel", state)


def test_ranks_that_resume_on_a_damaged_channel_mend_it():
    pt2kit.publish("channel", {"w": torch.zeros(6, 50)})
    pt2kit.publish("channel", {"w": torch.ones(6, 50)})
    next(Path("channel/objects").glob("0000000002-*")).unlink()
    on_ranks(2, meet_damage)


def test_a_reader_names_a_part_that_is_damaged_and_waits_for_one_that_is_late():
    on_ranks(2, train_on_a_grid, 1, 0)
    for pattern in ("0000000001-*.slices", "0000000002-*.safetensors", "0000000002-*.parts"):
        path = next(Path("channel/objects").glob(pattern))
        sound = path.read_bytes()
        path.write_bytes(sound[:-9] + bytes([sound[-9] ^ 1]) + sound[-8:])
        assert path.name in run("pull channel replica", 2).stderr
        assert not pt2kit.verify("channel")["passed"]
        path.write_bytes(sound)
    shutil.move(next(Path("channel/objects").glob("0000000003-*.safetensors")), "late")
    assert run_json("pull channel replica")["version"] == "1"
