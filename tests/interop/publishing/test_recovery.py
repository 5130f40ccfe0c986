"""A channel and its followers after lost or damaged files, restored backups, and channels that vanish."""

import contextlib
import json
import os
import shutil
import warnings
from pathlib import Path

import pt2kit
import pytest
import torch
from harness import assert_same_state, checkpoint, error_of, nudged, run
from safetensors.torch import load_file

CONFIG = {"hidden_size": 8}


def narrow(state):
    return {name: tensor.bfloat16() for name, tensor in state.items()}


def live_state(weights):
    return {name: torch.from_dlpack(tensor) for name, tensor in weights.items()}


def history_with_every_kind_of_file():
    """Returns the publisher, and followers that stopped at the second version."""
    Path("files").mkdir()
    Path("files/config.json").write_text(json.dumps(CONFIG))
    publisher, state = pt2kit.Publisher("channel", dtype="bfloat16", files="files"), {"w": torch.randn(3000)}
    for name in "abbcd":
        publisher.publish(state := nudged(state), name)
        if name == "b":
            Path("files/merges.txt").write_text("a b")
            pt2kit.pull("channel", "replica", report="one")
            weights = pt2kit.load("channel")
    for version in "bc":
        pt2kit.tag("channel", "stable", version)
    for keep in (4, 3):
        pt2kit.prune("channel", keep=keep)
    return publisher, weights, state


def spoil(path, how):
    content = path.read_bytes()
    path.unlink()
    if how == "damaged":
        at = max(len(content) - 9, 0)
        path.write_bytes(content[:at] + bytes([content[at] ^ 1]) + content[at + 1 :])


@pytest.mark.parametrize("how", ["lost", "damaged"])
@pytest.mark.parametrize("writer", ["running", "new"])
def test_whole_weights_mend_a_channel_whichever_file_is_spoilt(how, writer, tmp_path, monkeypatch):
    index, count = 0, 1
    while index < count:
        (tmp_path / str(index)).mkdir()
        monkeypatch.chdir(tmp_path / str(index))
        publisher, weights, state = history_with_every_kind_of_file()
        files = sorted(path for path in Path("channel").rglob("*") if path.is_file())
        spoil(files[index], how)
        state = nudged(state)
        with warnings.catch_warnings(action="ignore"):
            (publisher if writer == "running" else pt2kit.Publisher("channel")).publish(state, "mended")
            assert weights.pull("channel"), files[index]
            for replica in ("replica", "new"):
                assert pt2kit.pull("channel", replica)["version"] == "mended", files[index]
                assert_same_state(load_file(f"{replica}/model.safetensors"), narrow(state))
            assert_same_state(live_state(weights), narrow(state))
            assert json.loads(Path("replica/config.json").read_text()) == CONFIG, files[index]
            assert writer == "new" or Path("new/merges.txt").exists(), files[index]

            pt2kit.tag("channel", "stable", "mended")
            pt2kit.prune("channel", keep=1, grace=0)
            assert pt2kit.verify("channel")["passed"], files[index]
            assert pt2kit.load("channel@stable").version == "mended"
        index, count = index + 1, len(files)
    assert count >= 28


def publish_steps(count, **options):
    publisher, states = pt2kit.Publisher("channel"), [{"w": torch.randn(3000)}]
    publisher.publish(states[0])
    for _ in range(count - 1):
        states.append(nudged(states[-1]))
        publisher.publish(states[-1], **options)
    return publisher, states


def lose(pattern):
    (path,) = Path("channel/objects").glob(pattern)
    path.unlink()


def test_verify_says_which_versions_are_lost_and_what_mends_them():
    _, states = publish_steps(4)
    lose("0000000003-*")
    text = " ".join(run("verify channel", 1).stdout.split())
    assert "2 versions lost: 3 and 4" in text.replace("3, 4", "3 and 4") and "publish whole weights" in text
    assert "whole weights mends it" in error_of(f"publish channel --delta {checkpoint(states[0])}")
    assert error_of("tag channel stable 4").startswith("damaged")
    assert error_of("publish channel --revert 3").startswith("damaged")
    assert "mends the channel" in run("publish channel new.safetensors").stderr
    assert "'pt2 prune --keep 1'" in " ".join(run("verify channel", 1).stdout.split())


def test_a_lost_newest_entry_loses_no_delta():
    _, states = publish_steps(3)
    os.remove("channel/log/0000000003.json")
    pt2kit.publish("channel", delta={"w.indices": torch.tensor([0]), "w.values": torch.ones(1)})
    states[2]["w"][0] = 1
    assert_same_state(live_state(pt2kit.load("channel")), states[2])
    run("verify channel")


@pytest.mark.parametrize(("lost", "wanted"), [("0000000002-*.snapshot.0", 2), ("0000000001-*.snapshot.0", 1)])
def test_a_reader_goes_by_an_earlier_or_a_later_snapshot(lost, wanted):
    _, states = publish_steps(3, snapshot=True)
    lose(lost)
    assert_same_state(live_state(pt2kit.load(f"channel@{wanted}")), states[wanted - 1])


def test_a_replica_whose_bytes_have_rotted_takes_whole_weights():
    _, states = publish_steps(2)
    run("pull channel replica --at 1")
    path = Path("replica/model.safetensors")
    status = path.stat()
    spoil(path, "damaged")
    os.utime(path, ns=(status.st_atime_ns, status.st_mtime_ns))
    assert "all the weights were fetched" in run("pull channel replica").stderr
    assert_same_state(load_file(path), states[1])


def test_after_a_restored_backup_followers_wait_for_the_next_version():
    publisher, states = publish_steps(2)
    shutil.copytree("channel", "backup")
    for _ in range(3):
        publisher.publish(nudged(states[1]))
    run("pull channel replica")
    weights = pt2kit.load("channel")
    shutil.rmtree("channel")
    os.rename("backup", "channel")
    assert "stale copy" in error_of("pull channel replica")
    with pytest.raises(pt2kit.Error, match="backup"):
        publisher.publish_delta({"w": states[0]["w"]})
    assert publisher.publish(states[0])["number"] == 3
    run("pull channel replica")
    weights.pull("channel")
    for found in (load_file("replica/model.safetensors"), live_state(weights)):
        assert_same_state(found, states[0])


@pytest.mark.parametrize("is_replaced", [False, True])
def test_a_publisher_writes_to_no_other_channel_than_its_own(is_replaced):
    publisher, states = publish_steps(1)
    os.rename("channel", "away")
    if is_replaced:
        pt2kit.publish("channel", states[0])
    with pytest.raises(pt2kit.Error, match="no longer at"):
        publisher.publish(states[0])
    with contextlib.suppress(FileNotFoundError):
        assert len(os.listdir("channel/log")) == 1


def test_floats_do_not_mend_a_quantized_channel_that_has_lost_its_layout():
    from quantizers import BLOCK_FP8, by_vllm, folder

    folder(by_vllm(torch.randn(128, 128)), BLOCK_FP8)
    run("publish channel in")
    lose("*.snapshot.0")
    assert "quantized model" in error_of(f"publish channel {checkpoint({'a.weight': torch.randn(128, 128)})}")
    run("publish channel in")
    run("diff channel in")
