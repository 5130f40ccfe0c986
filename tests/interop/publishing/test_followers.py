"""Followers that a server can trust: pulls that tear no reader, hooks that run until they succeed, and a status."""

import contextlib
import json
import os
import shlex
import shutil
import signal
import subprocess
import sys
import threading
from pathlib import Path

import pt2kit
import pytest
import torch
from harness import Bag, archive, assert_same_state, checkpoint, refuse, run, run_json
from safetensors import safe_open
from safetensors.torch import load_file
from servers import running, wait_for
from test_channel_layout import record, sha256, write_record


def filled(value):
    return {"w": torch.full((900,), float(value))}


def publish_shards(a, b, note):
    Path("run").mkdir(exist_ok=True)
    shards = {name: f"model-0000{i + 1}-of-00002.safetensors" for i, name in enumerate("ab")}
    for name, value in zip("ab", (a, b), strict=True):
        checkpoint({name: torch.full((9000,), float(value))}, f"run/{shards[name]}")
    Path("run/model.safetensors.index.json").write_text(json.dumps({"weight_map": shards}))
    Path("run/config.json").write_text(json.dumps({"note": note}))
    run("publish channel run")


def loaded(folder):
    """Reads a folder as transformers does."""
    note = json.loads(Path(folder, "config.json").read_text())["note"]
    shards = json.loads(Path(folder, "model.safetensors.index.json").read_text())["weight_map"]
    return (*(float(load_file(f"{folder}/{shards[name]}")[name].mean()) for name in "ab"), note)


def status():
    return json.loads(Path("status.json").read_text()) if Path("status.json").exists() else {}


def wait_until(state, version):
    wait_for(lambda: (status().get("state"), status().get("version")) == (state, version))


@contextlib.contextmanager
def following(line):
    words = shlex.split(f"pull {line} --follow --interval 20ms --status-file status.json")
    with open("log", "w") as log, running([os.environ["PT2"], *words], stdout=log, stderr=log) as follower:
        yield follower


def test_only_changed_shards_are_written_and_an_old_index_reaches_none_of_them():
    publish_shards(1, 1, "x")
    publish_shards(1, 2, "x")
    run("pull channel replica --at 1")
    old = json.loads(Path("replica/model.safetensors.index.json").read_text())["weight_map"]
    inode = Path("replica", old["a"]).stat().st_ino
    with safe_open(f"replica/{old['b']}", "pt") as reader:
        run("pull channel replica")
        assert reader.get_tensor("b").mean() == 1
    assert Path("replica", old["a"]).stat().st_ino == inode and not Path("replica", old["b"]).exists()
    assert loaded("replica") == (1, 2, "x") and len(os.listdir("replica")) == 5


@pytest.mark.parametrize("replica", ["replica.pt2", "replica.safetensors"])
def test_a_file_that_a_reader_has_open_changes_only_in_place(replica):
    archive(Bag(filled(1)))
    run(f"publish channel {'in.pt2' if replica.endswith('.pt2') else checkpoint(filled(1))}")
    pt2kit.publish("channel", filled(2))
    run(f"pull channel {replica} --at 1")
    for flags, is_seen in (("--at 2", False), ("--at 1 --in-place", True)):
        before = Path(replica).read_bytes()
        with open(replica, "rb") as reader:
            run(f"pull channel {replica} {flags}")
            assert (reader.read() != before) == is_seen
        run(f"diff {replica} channel@{flags.split()[1]}")
    assert not list(Path().glob(".*"))


@pytest.mark.parametrize("call", ["rename", "unlink", "link", "symlink", "fsync"])
def test_a_replica_is_one_version_after_a_kill_at_any_step(call):
    publish_shards(1, 1, "old")
    publish_shards(2, 2, "new")
    seen = set()
    for nth in range(1, 60):
        shutil.rmtree("replica", ignore_errors=True)
        pt2kit.pull("channel", "replica", at=1)
        tracer = ["strace", "-o", os.devnull, "-e", f"trace={call}", "-e", f"inject={call}:signal=KILL:when={nth}"]
        line = [*tracer, os.environ["PT2"], "pull", "channel", "replica", "--threads", "1"]
        if subprocess.run(line, capture_output=True).returncode == 0:
            break
        seen.add(loaded("replica"))
        pt2kit.pull("channel", "replica")
        assert loaded("replica") == (2, 2, "new") and len(os.listdir("replica")) == 5
        assert not any(path.is_symlink() for path in Path("replica").iterdir())
    assert seen and seen <= {(1, 1, "old"), (2, 2, "new")} and nth < 59


def test_a_hook_runs_until_it_succeeds_and_is_ended_when_its_time_is_up():
    pt2kit.publish("channel", filled(1))
    slow = run_json("pull channel replica --exec 'sleep 100; touch late' --exec-timeout 100ms", 1)
    assert slow["exec_status"] == 124 and "time was up" in slow["warnings"][0]
    for _ in range(2):
        run("pull channel replica --exec 'echo $PT2_VERSION >> served'")
    assert Path("served").read_text() == "1\n"


def test_a_follower_outlives_a_failing_hook_and_a_lost_channel_and_logs_each_event():
    pt2kit.publish("channel", filled(1))
    with following("channel replica --json --report one --exec 'test -e up'") as follower:
        wait_until("failing", "1")
        assert "--exec" in status()["error"] and run_json("status channel", 1)["replicas"][0]["state"] == "failing"
        Path("up").touch()
        wait_until("current", "1")
        os.rename("channel", "away")
        wait_until("failing", "1")
        pt2kit.publish("away", filled(2))
        os.rename("away", "channel")
        wait_until("current", "2")
        follower.send_signal(signal.SIGTERM)
        assert follower.wait() == 0
    events = [json.loads(line) for line in Path("log").read_text().splitlines()]
    expected = "pulled failing pulled recovered failing pulled recovered stopped"
    assert [event["event"] for event in events] == expected.split() and all(event["time"] for event in events)
    assert status()["error"] is None and status()["last_contact"]
    run("status channel", 1)  # The follower has stopped.


def test_a_follower_outlives_a_full_disk():
    Path("disk").mkdir()
    if subprocess.run(["mount", "-t", "tmpfs", "-o", "size=400k", "tmpfs", "disk"], capture_output=True).returncode:
        pytest.skip("mounting a small disk needs root")
    try:
        publish_shards(1, 1, "old")
        with following("channel disk/replica"):
            wait_until("current", "1")
            Path("disk/filler").write_bytes(bytes(shutil.disk_usage("disk").free - 50_000))
            publish_shards(2, 2, "new")
            wait_until("failing", "1")
            assert loaded("disk/replica") == (1, 1, "old")
            os.remove("disk/filler")
            wait_until("current", "2")
        assert loaded("disk/replica") == (2, 2, "new")
    finally:
        subprocess.run(["umount", "-l", "disk"], check=True)


def test_status_judges_each_replica_by_what_it_follows():
    for value in (1, 2):
        pt2kit.publish("channel", filled(value))
    run("tag channel stable 1")
    for name, source in {"../a\x1b": "channel@stable", "b": "channel", "c": "channel", "d": "channel"}.items():
        pt2kit.pull(source, sha256(name.encode()), report=name)
    assert "\x1b" not in run("status channel").stdout
    run("tag channel stable 2")
    silent, spoilt = (Path(f"channel/replicas/{sha256(name)}.json") for name in (b"c", b"d"))
    write_record(silent, record(silent) | {"next_by": "2020-01-01T00:00:00Z"})
    spoilt.write_text("{")
    assert [one["state"] for one in pt2kit.status("channel")["replicas"]] == ["behind", "current", "silent", "failing"]
    run("status channel --forget '../a\x1b' --forget c --forget d")
    refuse("status channel --forget c", "no report")
    refuse(f"pull channel replica --report {'n' * 257}", "256")


def test_live_weights_follow_a_tag_past_a_refused_version_and_a_failing_function():
    for value in (1, 2, 100):
        pt2kit.publish("channel", filled(value))
    pt2kit.tag("channel", "stable", 1)
    weights, calls = pt2kit.load("channel@stable"), []

    def on_update(update):
        calls.append(update["version"])
        assert len(calls) > 1

    with weights.follow("channel@stable", interval=0.02, on_update=on_update, status_file="status.json", max_change=5):
        wait_until("current", "1")
        pt2kit.tag("channel", "stable", 3)
        wait_until("failing", "1")
        pt2kit.tag("channel", "stable", 2)
        wait_until("current", "2")
    assert calls == ["2", "2"] and not any(thread.name == "pt2kit" for thread in threading.enumerate())
    assert_same_state({"w": torch.from_dlpack(weights["w"])}, filled(2))
    with pytest.raises(pt2kit.Error, match="interval="), weights.follow("channel", interval=0) as follower:
        wait_for(lambda: not follower.is_running)


def test_a_process_ends_cleanly_while_its_weights_follow():
    pt2kit.publish("channel", filled(1))
    script = "import pt2kit, time; pt2kit.load('channel').follow('channel', interval=0.001); time.sleep(0.1)"
    assert not subprocess.run([sys.executable, "-c", script], check=True, capture_output=True, timeout=60).stderr


def test_a_report_of_a_later_format_hides_no_other_and_can_be_forgotten():
    pt2kit.publish("channel", {"w": torch.ones(2)})
    for name in "ab":
        pt2kit.pull("channel", "copy", report=name)
    path = Path(f"channel/replicas/{sha256(b'b')}.json")
    write_record(path, record(path) | {"format_version": 3})
    good, bad = pt2kit.status("channel")["replicas"]
    assert (good["state"], bad["state"]) == ("current", "failing")
    assert pt2kit.status("channel", forget=bad["name"])["passed"]


def test_a_follower_that_has_stopped_is_silent():
    pt2kit.publish("channel", filled(1))
    with pt2kit.load("channel").follow("channel", report="one"):
        wait_for(lambda: [one["state"] for one in pt2kit.status("channel")["replicas"]] == ["current"])
    assert pt2kit.status("channel")["replicas"][0]["state"] == "silent"
