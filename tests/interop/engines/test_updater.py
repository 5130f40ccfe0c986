"""The server's side of an update, over two ranks of the small engine: none commits unless all could."""

import asyncio
import json
from pathlib import Path

import pt2kit
import pytest
import torch
from pt2kit.serve._metrics import Metrics
from pt2kit.serve._settings import Settings, Version, open_version
from pt2kit.serve._updater import Updater
from toy_engine import Engine, Layer


class Server:
    def __init__(self):
        self.calls, self.is_user_paused, self.version = [], False, None
        self.engines = [self.start_rank(rank) for rank in range(2)]

    @staticmethod
    def start_rank(rank):
        return Engine(lambda: {"a": Layer(2, lambda layer, w: layer.weight.copy_(w.chunk(2)[rank]))})

    def values(self):
        return torch.cat([engine.model["a"].weight for engine in self.engines]).tolist()

    async def ask_ranks(self, step, entry):
        self.calls += [step] * (step == "commit")
        return [engine.rank.answer(step, entry) for engine in self.engines]

    async def is_paused(self):
        return self.is_user_paused

    async def pause(self):
        self.calls.append("pause")

    async def set_version(self, version):
        self.version = version

    async def resume(self):
        self.calls.append("resume")


def publish(version, *values, **options):
    pt2kit.publish("channel", {"a.w": torch.tensor(values, dtype=torch.float32)}, new_version=version, **options)


async def status(version, state):
    for _ in range(3000):
        found = json.loads(Path("status.json").read_text()) if Path("status.json").exists() else {}
        if (found.get("version"), found.get("state")) == (version, state):
            return found
        await asyncio.sleep(0.01)
    raise TimeoutError(found)


def follow(server, story):
    async def run():
        start = Version(**open_version("channel")[1]["channel"])
        updater = Updater(Settings("channel", start, {"status_file": "status.json", "interval": 0.01}, {}), server)
        await updater.start()
        try:
            await story()
        finally:
            await updater.stop()

    asyncio.run(run())


@pytest.fixture(autouse=True)
def first_version(in_empty_folder, monkeypatch):
    monkeypatch.setattr(Metrics, "keep_exported", lambda self: asyncio.sleep(0))  # Only an engine brings Prometheus.
    publish("v1", 1, 2, 3, 4)


def test_a_version_that_one_rank_refuses_changes_no_rank():
    server = Server()

    async def story():
        await status("v1", "current")
        publish("v2", 5, 6, 7, float("nan"), allow_nan=True)
        assert "rank 1: " in (await status("v1", "failing"))["error"]
        assert (server.calls, server.values(), server.version) == ([], [1, 2, 3, 4], "v1")
        publish("v3", 5, 6, 7, 8)
        found = await status("v3", "current")
        assert (server.calls, server.values(), server.version) == (["pause", "commit", "resume"], [5, 6, 7, 8], "v3")
        assert found["prepare_ms"] > 0 and found["pause_ms"] > 0 and found["reloaded"] == []

    follow(server, story)


def test_an_engine_that_its_user_has_paused_is_left_paused():
    server = Server()

    async def story():
        server.is_user_paused = True
        publish("v2", 5, 6, 7, 8)
        assert "the engine is paused" in (await status("v1", "failing"))["error"] and server.calls == []
        server.is_user_paused = False
        await status("v2", "current")
        assert server.values() == [5, 6, 7, 8]

    follow(server, story)


def test_ranks_that_started_on_different_versions_agree_before_the_server_answers():
    server = Server()
    publish("v2", 5, 6, 7, 8)
    server.engines[1] = server.start_rank(1)

    async def story():
        assert (server.values(), server.version) == ([5, 6, 7, 8], "v2")

    follow(server, story)


def update_until_out_of_service(server, reason):
    async def story():
        publish("v2", 5, 6, 7, 8)
        await status("v1", "failing")

    with pytest.raises(pt2kit.Error, match=f"out of service: {reason}"):
        follow(server, story)


def test_a_server_is_not_resumed_after_a_commit_that_failed():
    class Dying(Server):
        async def ask_ranks(self, step, entry):
            if step == "commit":
                raise ConnectionError("a worker has ended")
            return await super().ask_ranks(step, entry)

    server = Dying()
    update_until_out_of_service(server, "a worker has ended")
    assert server.calls == ["pause"]


def test_the_workers_are_ended_if_only_some_could_commit():
    class HalfAsleep(Server):
        async def ask_ranks(self, step, entry):
            if step == "end":
                raise ConnectionError("the workers have ended")
            self.engines[1].rank.is_asleep = step == "commit"
            return await super().ask_ranks(step, entry)

    server = HalfAsleep()
    update_until_out_of_service(server, "the workers have ended")
    assert server.calls == ["pause", "commit"]
