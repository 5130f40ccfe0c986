"""A version is a whole model with a name that may come again, and a tag says which version serves."""

import shlex
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pt2kit
import pytest
import torch
import transformers
from harness import (
    TOKENS,
    Bag,
    archive,
    assert_answers_like,
    assert_same_state,
    bytes_read_by,
    checkpoint,
    error_of,
    folder_digest,
    nudged,
    refuse,
    run,
    run_json,
    tiny_llama,
    trained,
    versions_of,
)
from safetensors.torch import load_file


def logits_of(folder):
    return transformers.AutoModelForCausalLM.from_pretrained(folder)(TOKENS[None]).logits


def filled(value):
    return {"w": torch.full((900,), float(value))}


def value_at(name):
    return float(torch.from_dlpack(pt2kit.load(name)["w"])[0])


def row_delta(base, version):
    return checkpoint(
        {"w.indices": torch.tensor([0]), "w.values": torch.ones(1)}, "rows", base_version=base, version=version
    )


@pytest.mark.parametrize("way", ["", "--in-place"])
def test_files_follow_each_version_forwards_and_back(way):
    model = tiny_llama()
    for step in (1, 2, 3):
        model.config.rms_norm_eps = step / 4
        trained(model.model.norm)
        model.save_pretrained(f"step{step}", max_shard_size=2000)
        if step == 2:
            Path("step2/chat_template.jinja").write_text("new")
            Path("step2/README.md").write_text("card")
        run(f"publish channel step{step}")
    run("publish channel --revert 1")
    for version, step in ((1, 1), (3, 3), (2, 2), (4, 1), (3, 3)):
        report = run_json(f"pull channel replica --at {version} {way}")
        assert report["way"] == "deltas" or version == 1
        assert torch.equal(logits_of("replica"), logits_of(f"step{step}"))
        assert Path("replica/chat_template.jinja").exists() == Path("replica/README.md").exists() == (step > 1)
        assert not run("verify replica").stderr
    run("pull channel fresh --at 3")
    run("diff fresh replica")


def test_a_users_own_files_and_edits_stay_until_the_channel_changes_them():
    (model := tiny_llama()).save_pretrained("run")
    run("publish channel run")
    run("pull channel replica")
    for name in ("generation_config.json", "mine.txt"):
        Path("replica", name).write_text("{}")
    model.config.rms_norm_eps = 0.5
    model.save_pretrained("run")
    run("publish channel run")
    run("pull channel replica")
    assert [Path("replica", name).read_text() for name in ("generation_config.json", "mine.txt")] == ["{}", "{}"]
    assert torch.equal(logits_of("replica"), logits_of("run"))


def test_a_state_dict_takes_its_files_from_a_folder_and_no_secret():
    (model := tiny_llama()).config.save_pretrained("files")
    Path("files/training_args.bin").write_text("secret")
    publisher = pt2kit.Publisher("channel", files="files")
    for eps in (0.25, 0.5):
        model.config.rms_norm_eps = eps
        model.config.save_pretrained("files")
        trained(model).save_pretrained("expected")
        publisher.publish(model.state_dict())
        run("pull channel replica")
        assert torch.equal(logits_of("replica"), logits_of("expected"))
    assert not Path("replica/training_args.bin").exists()


def test_a_snapshot_takes_other_shapes_and_live_weights_stay_behind():
    (model := tiny_llama()).save_pretrained("run", max_shard_size=2000)
    Path("run/merges.txt").write_text("a b")
    run("publish channel run --dtype bfloat16")
    run("pull channel replica")
    weights = pt2kit.load("channel")
    model.resize_token_embeddings(40)
    model.save_pretrained("grown")
    refuse("publish channel grown", "--snapshot")
    refuse(f"publish channel {checkpoint(model.state_dict())} --snapshot", "--files")
    run("publish channel grown --snapshot")
    for at, rows in ((2, 40), (1, 30), (2, 40)):
        run(f"pull channel replica --at {at}")
        found = transformers.AutoModelForCausalLM.from_pretrained("replica")
        assert (len(found.lm_head.weight), found.dtype) == (rows, torch.bfloat16)
        assert len(list(Path("replica").glob("*.pt2-version"))) == 1 and Path("replica/merges.txt").exists()
    assert_same_state(found.state_dict(), model.bfloat16().state_dict())
    with pytest.raises(pt2kit.Error, match="Load the model again"):
        weights.pull("channel")
    assert weights.version == "1"
    run("publish channel --revert 1")
    assert weights.pull("channel")


def test_live_weights_stay_behind_for_another_config_shape_or_graph():
    (model := tiny_llama()).save_pretrained("run")
    run("publish configs run")
    pt2kit.publish("shapes", filled(1))
    archive(Bag(filled(1)))
    run("publish graphs in.pt2")
    run("pull graphs replica.pt2")
    live = {name: pt2kit.load(name) for name in ("configs", "shapes", "graphs")}
    model.config.rope_parameters["rope_theta"] = 5.0
    model.save_pretrained("run")
    run("publish configs run")
    pt2kit.publish("shapes", {"w": torch.ones(3)}, snapshot=True)
    other = archive(type("Other", (Bag,), {"forward": lambda self, tokens: self.w[tokens] * 3})(filled(2)))
    run("publish graphs in.pt2 --snapshot")
    for name, weights in live.items():
        with pytest.raises(pt2kit.Error, match="(?i)load the model again"):
            weights.pull(name)
    run("pull graphs replica.pt2")
    assert_answers_like("replica.pt2", other)
    refuse(f"publish graphs {checkpoint({'v': torch.ones(2)})} --snapshot", "holds an archive")


def test_a_name_means_its_newest_use_and_a_retry_changes_nothing():
    publisher = pt2kit.Publisher("channel")
    for value, name in enumerate("abababac"):
        publisher.publish(filled(value), name)
    assert [value_at(f"channel@{name}") for name in ("a", "b", "#2")] == [6, 5, 1]
    run("diff channel@a 'channel@#1'", 1)
    before = folder_digest()
    assert not publisher.publish(filled(7), "c")["published"] and not publisher.revert("c", "c")["published"]
    assert folder_digest() == before
    assert publisher.publish(filled(8), "c")["number"] == 9
    publisher.publish(filled(9), 11)
    assert publisher.publish(filled(10))["version"] == "#11" and value_at("channel@11") == 9


@pytest.mark.parametrize("kind", ["checkpoint", "archive"])
def test_only_a_given_name_is_a_deltas_base(kind):
    archive(Bag(filled(0)))
    run(f"publish channel {'in.pt2' if kind == 'archive' else checkpoint(filled(0))}")
    run(f"publish channel --delta {row_delta('0', '7')}")
    pt2kit.publish("channel", filled(3))
    run("pull channel replica")
    refuse(f"publish channel --delta {row_delta('3', '4')}", "only the number of an entry")
    refuse("apply-delta replica rows --in-place", "only the number of an entry")
    with pytest.raises(pt2kit.Error, match="only the number"):
        pt2kit.load("channel").apply_delta("rows")
    run("publish channel --revert 7 --new-version back")
    run(f"publish channel --delta {row_delta('7', '8')}")
    assert versions_of("channel") == ["1", "7", "3", "back", "8"]


def test_a_dry_run_and_a_failed_demand_leave_the_channel_alone():
    assert run_json(f"publish channel {checkpoint(filled(1))} --dry-run")["snapshot_bytes"] > 3600
    assert not Path("channel").exists()
    publisher = pt2kit.Publisher("channel")
    publisher.publish(filled(1), "a")
    before = folder_digest()
    report = publisher.publish(filled(2), dry_run=True)
    assert (report["values_changed"], report["published"]) == (900, False)
    with pytest.raises(pt2kit.Error, match="if_at=") as caught:
        publisher.publish(filled(2), if_at="b")
    assert caught.value.kind == "conflict" and folder_digest() == before
    publisher.publish(filled(3), if_at="a")
    assert value_at("channel") == 3


def test_a_revert_and_a_tag_read_no_weights():
    for value in (1, 2):
        pt2kit.publish("channel", {"w": torch.randn(2_000_000) + value})
    assert bytes_read_by(pt2kit.publish, "channel", revert=1) < 50_000
    assert bytes_read_by(pt2kit.tag, "channel", "stable", 2) < 50_000
    run("diff channel channel@1")


def test_of_racing_moves_of_a_tag_one_wins():
    for value in range(9):
        pt2kit.publish("channel", filled(value), new_version=f"v{value}")
    pt2kit.tag("channel", "stable", "v0")

    def move(value):
        try:
            return pt2kit.tag("channel", "stable", f"v{value}", if_at="v0")["version"]
        except pt2kit.Error as error:
            return error.kind

    outcomes = list(ThreadPoolExecutor(8).map(move, range(1, 9)))
    (winner,) = (outcome for outcome in outcomes if outcome != "conflict")
    assert run_json("inspect channel")["tags"] == {"stable": winner}


def test_a_tag_keeps_its_version_and_its_history_and_texts_stay_texts():
    text = "<b>$(x)\x1b[31m=\n"
    for value in range(6):
        pt2kit.publish("channel", filled(value), new_version=f"v{value}", meta={"note": text})
    for version in ("v3", "v1"):
        run(f"tag channel '../st<able' {version} --meta {shlex.quote('why=' + text)}")
    run("publish channel --revert v2")
    run("prune channel --keep 1 --grace 0")
    report = run_json("inspect channel --html page.html")
    assert [(entry["version"], entry["reverts"]) for entry in report["versions"]] == [("v1", None), ("7", "v2")]
    assert report["versions"][0]["meta"] == {"note": text}
    assert [(move["version"], move["meta"]) for move in report["tag_history"]] == [
        (name, {"why": text}) for name in ("v3", "v1")
    ]
    assert "\x1b" not in run("inspect channel").stdout and "<b>$" not in Path("page.html").read_text()
    assert "st&lt;able" in Path("page.html").read_text()
    assert (value_at("channel@../st<able"), value_at("channel")) == (1, 2)
    run("verify channel")
    run("tag channel '../st<able' --delete")
    assert "was pruned" in error_of("inspect channel@v1")
    for line in (
        "12 7",
        "'#2' 7",
        "'' 7",
        f"{'t' * 129} 7",
        "v0 7",
        "gone --delete",
        "x",
        f"x 7 --meta k={'v' * 9000}",
    ):
        refuse(f"tag channel {line}")


def test_a_prune_keeps_what_a_moved_tag_named_for_the_grace_period():
    for value in range(5):
        pt2kit.publish("channel", filled(value), snapshot=True)
    run("tag channel stable 1")
    run("prune channel --keep 1 --grace 0")
    run("tag channel stable 5")
    assert run_json("prune channel --keep 1")["objects_deleted"] == 0
    assert run_json("prune channel --keep 1 --grace 0")["bytes_deleted"] > 3600


def test_a_prune_writes_a_snapshot_only_where_that_frees_more():
    publisher, state, written = pt2kit.Publisher("channel"), {"w": torch.randn(20_000)}, []
    for _ in range(30):
        publisher.publish(state := nudged(state))
        written.append(pt2kit.prune("channel", keep=2, grace=0)["bytes_written"])
        assert sum(path.stat().st_size for path in Path("channel/objects").iterdir()) < 2.2 * 80_000
    assert 1 <= sum(map(bool, written)) <= 2
    run("verify channel")
    run("pull channel replica")
    assert_same_state(load_file("replica/model.safetensors"), state)


def publish_random(count):
    states = [{"w": torch.randn(30_000)}]
    for _ in range(count - 1):
        states.append({"w": torch.cat([torch.randn(6000), states[-1]["w"][6000:]])})
    for state in states:
        pt2kit.publish("channel", state)
    return states


def test_a_version_after_a_pruned_revert_can_be_read():
    states = publish_random(5)
    run("publish channel --revert 4")
    assert run_json("prune channel --keep 1 --grace 0s")["bytes_written"] > 0
    pt2kit.publish("channel", last := nudged(states[3]))
    run("prune channel --keep 2 --grace 0s")
    for version, state in {"6": states[3], "7": last}.items():
        run(f"pull channel@{version} replica{version}")
        assert_same_state(load_file(f"replica{version}/model.safetensors"), state)


@pytest.mark.parametrize("lost", [["latest.json", "log/*[45].json"], ["tags/latest.json", "tags/*1.json"]])
def test_a_prune_deletes_nothing_if_a_log_only_seems_to_end(lost):
    publish_random(5)
    for version in (2, 1):
        run(f"tag channel stable {version}")
    run("publish channel --revert 5 --snapshot" if "tags" in lost[0] else "tag channel stable --delete")
    run("prune channel --keep 1")
    objects = set(Path("channel/objects").iterdir())
    for pattern in lost:
        for path in Path("channel").glob(pattern):
            path.unlink()
    assert "Nothing is deleted" in run("prune channel --keep 1 --grace 0s").stderr
    assert set(Path("channel/objects").iterdir()) == objects


def test_a_lost_move_of_a_tag_is_not_passed_over_in_silence():
    publish_random(2)
    for version in (2, 1):
        run(f"tag channel stable {version}")
    for name in ("latest", "0000000002"):
        Path(f"channel/tags/{name}.json").write_text("spoilt")
    assert error_of("tag channel stable 1 --if-at 2").startswith("damaged")
    assert "stable was #2" in run("tag channel other 1").stderr


def test_no_version_takes_an_entrys_number_as_its_name():
    publish_random(2)
    assert "means an entry's number" in error_of("publish channel --revert 2 --new-version '#1'")


def test_messages_tell_tags_and_entries_from_names():
    publish_random(3)
    run("publish channel --revert 3 --new-version again")
    run("tag channel stable 1")
    assert "its tags are stable" in error_of("inspect channel@stabel")
    assert "Write #4" in error_of("inspect channel@4")
    report = run_json("prune channel --keep 1")
    assert (report["versions_kept"], report["versions_dropped"]) == (2, 2)


def test_a_dry_run_finds_that_a_place_is_taken():
    assert "holds other things" in error_of(f"publish . {checkpoint({'w': torch.ones(2)})} --dry-run")
