"""With `wait=False` the trainer goes on while its version is written."""

import subprocess
import sys
import threading
from pathlib import Path

import pt2kit
import pytest
import quantizers
import torch
from harness import archive, checkpoint, nudged, run, versions_of
from ranks import assert_holds


class Gate:
    """Holds every request to the store until it is opened, or denies each."""

    def __init__(self, s3):
        self.is_open, self.denies = threading.Event(), False
        self.is_open.set()
        s3.proxy.answer = self.handle
        self.port = s3.port

    def handle(self, call):
        self.is_open.wait()
        call.reply(403, b"<Error><Code>AccessDenied</Code></Error>") if self.denies else call.reply(
            *call.forward(self.port)
        )


def warm_publisher(channel, **options):
    publisher, state = pt2kit.Publisher(channel, **options), {"w": torch.randn(300, 300)}
    for name in ("a", "b"):
        publisher.publish(state := nudged(state), name, wait=False).result()
    return publisher, state


def test_a_store_that_does_not_answer_holds_only_a_trainer_that_is_far_ahead(s3):
    gate, (publisher, state) = Gate(s3), warm_publisher(s3.channel)
    gate.is_open.clear()
    futures, states, meta = [], [], {}
    for step in range(4):
        state["w"][step] = step
        meta["step"] = step
        futures.append(publisher.publish(state, step, wait=False, meta=meta))
        states.append({"w": state["w"].clone()})
    fifth = threading.Thread(target=publisher.publish, args=(state, "last"), kwargs={"wait": False})
    fifth.start()
    fifth.join(0.3)
    assert fifth.is_alive() and not any(future.done() or future.cancel() for future in futures)
    gate.is_open.set()
    fifth.join()
    state["w"].fill_(-1)
    publisher.flush()
    assert versions_of(s3.channel) == ["a", "b", "0", "1", "2", "3", "last"]
    for step, expected in enumerate(states):
        assert pt2kit.inspect(s3.channel)["versions"][2 + step]["meta"] == {"step": str(step)}
        assert_holds(f"{s3.channel}@{step}", expected)


def test_a_failure_reaches_its_future_and_the_next_call(s3):
    gate, (publisher, state) = Gate(s3), warm_publisher(s3.channel)
    gate.is_open.clear()
    gate.denies = True
    futures = [publisher.publish(state := nudged(state), wait=False) for _ in range(2)]
    gate.is_open.set()
    assert all(isinstance(future.exception(), pt2kit.Error) for future in futures)
    gate.denies = False
    with pytest.raises(pt2kit.Error, match="an earlier version was not published"):
        publisher.publish(state, wait=False)
    assert "NaN" in str(publisher.publish({"w": state["w"] * torch.nan}, wait=False).exception())
    with pytest.raises(pt2kit.Error, match="NaN"):
        publisher.revert("a")
    publisher.publish(state, "c", wait=False).result()
    assert versions_of(s3.channel) == ["a", "b", "c"]
    assert_holds(s3.channel, state)


def test_a_revert_by_another_process_stops_no_trainer():
    publisher, state = warm_publisher("channel")
    run("pull channel replica")
    run("publish channel --revert a")
    run("pull channel replica")
    publisher.publish(state := nudged(state), "c", wait=False).result()
    assert_holds("channel", state)
    run("pull channel replica")
    assert_holds("replica", state)
    # The trainer's version would take back a file that it does not know of.
    Path("files").mkdir()
    Path("files/merges.txt").write_text("a b")
    run(f"publish channel {checkpoint(state)} --files files")
    assert publisher.publish(state := nudged(state), wait=False).exception().kind == "conflict"
    with pytest.raises(pt2kit.Error):
        publisher.flush()
    publisher.publish(state)
    run("pull channel replica")
    assert_holds("replica", state)
    assert Path("replica/merges.txt").exists()


def test_every_kind_of_publish_keeps_its_order():
    publisher, state = warm_publisher("channel", max_change=9)
    publisher.publish(state := nudged(state), "c", wait=False)
    publisher.publish_delta({"w": state["w"] + 1}, version="d")
    publisher.publish(state := nudged(state), "e", wait=False)
    assert publisher.publish(checkpoint(state := nudged(state)), "f", wait=False).done()
    publisher.publish(state := nudged(state), "g")
    publisher.publish(state := {"other": torch.ones(2)}, "h", snapshot=True, wait=False)
    publisher.publish(state := {"other": torch.zeros(2)}, "i", wait=False).result()
    assert versions_of("channel") == list("abcdefghi")
    assert_holds("channel", state)
    run("verify channel")


def test_a_quantizer_s_range_is_read_once_and_kept():
    model = quantizers.by_torchao(quantizers.layer_of(torch.randn(64, 32)))
    archive(model, args=(torch.randn(2, 32),))
    run("publish channel in.pt2")
    run("publish whole in.pt2")
    publisher = pt2kit.Publisher("channel")
    for _ in range(3):
        state = quantizers.layer_of(torch.randn(64, 32)).state_dict()
        publisher.publish(state, wait=False).result()
        pt2kit.publish("whole", state)
        run("diff channel whole")


def test_exit_waits_for_what_is_pending_and_tells_of_a_failure():
    script = """
import numpy, pt2kit
publisher = pt2kit.Publisher("channel")
for step in range(4):
    publisher.publish({"w": numpy.full(9, step, "float32")}, step, wait=False, if_at="none" if step == 3 else None)
"""
    result = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, check=True)
    assert versions_of("channel") == ["0", "1", "2"]
    assert "version 3 was not published" in result.stderr and "if_at= demands none" in result.stderr
