"""Readers that are early: behind a cache that remembers "not found", or on a mirror that is still being filled."""

import gzip
import itertools
import json
import random
import shutil
from pathlib import Path

import pt2kit
import pytest
import torch
from harness import assert_same_state, checkpoint, error_of, nudged, run, run_json
from safetensors.torch import load_file
from servers import Server
from stores import assert_pulls, publish_steps
from test_channel_layout import record, write_record


def serve_file(request, **headers):
    file = Path(request.path[1:])
    request.serve(file.read_bytes(), headers) if file.is_file() else request.reply(404)


def test_a_cache_that_keeps_every_404_only_delays_its_readers():
    misses = set()

    def cache(request):
        if not Path(request.path[1:]).is_file():
            misses.add(request.path)
        request.reply(404) if request.path in misses else serve_file(request)

    publisher, state = pt2kit.Publisher("channel"), {"w": torch.randn(3000)}
    publisher.publish(state)
    with Server(cache) as server:
        url = f"{server.url}/channel"
        live = pt2kit.load(url)
        live.pull(url)
        for number in range(2, 6):
            run(f"pull {url} replica")
            publisher.publish(state := nudged(state))
            assert live.pull(url) and live.version == str(number)
        report = run_json(f"pull {url} replica --status-file status.json")
        assert not report["changed"] and "has not arrived whole" in report["warnings"][0]
        assert json.loads(Path("status.json").read_text())["state"] == "behind"
        misses.clear()
        assert not assert_pulls(url, state)["warnings"]


@pytest.mark.parametrize("seed", range(4))
@pytest.mark.parametrize("tag", ["", "@stable"])
def test_a_mirror_that_copies_in_any_order_always_gives_a_whole_version(seed, tag):
    states = {"1": {"w": torch.randn(3000)}}
    pt2kit.publish("channel", states["1"])
    pt2kit.tag("channel", "stable", 1)
    shutil.copytree("channel", "mirror")
    live = pt2kit.load("mirror")
    Path("files").mkdir()
    for number in range(2, 6):
        states[str(number)] = nudged(states[str(number - 1)])
        Path("files/merges.txt").write_text(f"a {number // 2}")
        pt2kit.publish("channel", states[str(number)], snapshot=number == 4, files="files")
        pt2kit.tag("channel", "stable", number)
    files = sorted(file for file in Path("channel").rglob("*") if file.is_file())
    random.Random(seed).shuffle(files)
    reached = ["1"]
    for file in files:
        shutil.copy(file, Path("mirror", *file.parts[1:]))
        shutil.rmtree("fresh", ignore_errors=True)
        for replica in ("fresh", "replica"):
            version = pt2kit.pull("mirror" + tag, replica)["version"]
            assert_same_state(load_file(f"{replica}/model.safetensors"), states[version])
            assert version == "1" or Path(replica, "merges.txt").read_text() == f"a {int(version) // 2}"
        reached.append(version)
        pt2kit.extract("mirror" + tag, f"folder{len(reached)}/")
        live.pull("mirror" + tag)
        assert torch.equal(torch.from_dlpack(live["w"]), states[live.version]["w"])
    assert reached == sorted(reached) and reached[-1] == live.version == "5"


def test_only_the_newest_or_a_tag_that_moved_on_may_be_late():
    publish_steps("channel", 3)
    run("pull channel replica --at 1")
    next(Path("channel/objects").glob("0000000003-*")).unlink()
    assert "this is version 2" in run("extract channel -o out.safetensors").stderr
    assert "is missing" in error_of("pull channel@3 replica")
    shutil.copytree("channel", "old")
    write_record("old/latest.json", record("old/latest.json") | {"time": "2020-01-01T00:00:00Z"})
    assert "is missing" in error_of("pull old fresh")
    for name in ("channel", "channel@3"):
        run(f"verify {name}", 1)
    run(f"publish channel {checkpoint({'w': torch.ones(3000), 'b': torch.ones(4)})}")
    for version in (4, 2):
        run(f"tag channel stable {version}")
    run("pull channel replica")
    next(Path("channel/objects").glob("0000000002-*")).unlink()
    for replica in ("replica", "fresh"):
        assert "is missing" in error_of(f"pull channel@stable {replica}")


def test_objects_with_hashes_need_no_stable_etag():
    states = publish_steps("channel", 2, size=1_500_000)
    tags = itertools.cycle(['"a"', '"b"', 'W/"a"'])
    with Server(lambda request: serve_file(request, ETag=next(tags))) as server:
        assert_pulls(f"{server.url}/channel", states[1])


NOW = "Thu, 01 Jan 2026 00:00:09 GMT"


@pytest.mark.parametrize("headers", [{}, {"ETag": 'W/"a"'}, {"Last-Modified": NOW, "Date": NOW}])
def test_ranges_are_not_joined_without_a_strong_validator(headers):
    values = [torch.cat([torch.zeros(100_000), torch.full([1_000_000], value)]) for value in (1.0, 2.0)]
    contents = itertools.cycle([Path(checkpoint({"w": value})).read_bytes() for value in values])
    with Server(lambda request: request.serve(next(contents), headers)) as server:
        run(f"extract {server.url}/a.safetensors -o out.safetensors")
    assert any(torch.equal(load_file("out.safetensors")["w"], value) for value in values)


@pytest.mark.parametrize("changes", [False, True])
def test_small_ranges_with_no_validator_are_read_again(changes):
    def content(value):
        state = {"a": torch.full([4], value), "b": torch.zeros(1_000_000), "c": torch.full([4], value)}
        return Path(checkpoint(state)).read_bytes()

    old, new = content(1.0), content(2.0)

    def answer(request):
        if request.path != "/a.safetensors":
            return request.reply(404)
        request.serve(new if changes and len(server.requests) > 1 else old)

    with Server(answer) as server:
        result = run(f"extract {server.url}/a.safetensors --exclude b -o out.safetensors", 2 if changes else 0)
    assert ("changed while" in result.stderr) == changes
    assert all(headers["Range"] for _, _, headers in server.requests)


def test_a_file_with_an_old_date_comes_by_range_in_few_requests():
    checkpoint({"w": torch.randn(2 << 20)})
    headers = {"Last-Modified": "Thu, 01 Jan 2026 00:00:00 GMT", "Date": NOW}
    with Server(lambda request: serve_file(request, **headers)) as server:
        run(f"extract {server.url}/new.safetensors -o out.safetensors")
    run("diff new.safetensors out.safetensors")
    assert len(server.requests) <= 20 and all(headers["Range"] for _, _, headers in server.requests)


def test_a_server_that_compresses_is_asked_not_to():
    content = Path(checkpoint({"w": torch.ones(9)})).read_bytes()

    def answer(request):
        if request.headers["Accept-Encoding"] == "identity" and "always" not in request.path:
            return request.reply(200, content)
        request.reply(200, gzip.compress(content), {"Content-Encoding": "gzip"})

    with Server(answer) as server:
        run(f"diff new.safetensors {server.url}/a.safetensors")
        assert "compressed as gzip" in error_of(f"inspect {server.url}/always.safetensors")


def test_a_folder_that_the_server_shows_as_an_empty_object():
    Path("model").mkdir()
    checkpoint({"w": torch.ones(9)}, "model/model.safetensors")
    with Server(lambda request: request.reply(416) if request.path == "/model" else serve_file(request)) as server:
        run(f"diff model {server.url}/model")
