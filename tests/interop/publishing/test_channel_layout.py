"""A channel's files against pt2-formats(5): a reader made from that page alone, and channels that were tampered with."""

import hashlib
import itertools
import json
import math
import shutil
from pathlib import Path

import numpy
import pt2kit
import pytest
import torch
from harness import (
    FIXTURES,
    assert_same_state,
    assert_weights,
    checkpoint,
    error_of,
    folder_digest,
    nudged,
    run,
    run_json,
    versions_of,
)
from safetensors.torch import load_file


def sha256(content):
    return hashlib.sha256(content).hexdigest()


def record(path):
    content = Path(path).read_bytes()
    assert content[:77] == f'{{"sha256":"{sha256(content[77:])}",'.encode()
    return json.loads(content)


def write_record(path, members):
    rest = json.dumps({name: value for name, value in members.items() if name != "sha256"})[1:].encode()
    Path(path).write_bytes(f'{{"sha256":"{sha256(rest)}",'.encode() + rest)


def numbered(folder):
    paths = (Path(f"channel/{folder}/{number:010}.json") for number in itertools.count(1))
    return [record(path) for path in itertools.takewhile(Path.exists, paths)]


def checked_object(reference):
    path = Path("channel/objects", reference["object"])
    assert (path.stat().st_size, sha256(path.read_bytes())) == (reference["size"], reference["sha256"])
    return path


def history(count, size=2000):
    states = [{"w": torch.randn(size)}]
    for _ in range(count - 1):
        states.append(nudged(states[-1]))
    for state in states:
        run(f"publish channel {checkpoint(state)}")
    return states


def checked_blocks(path, file):
    content = Path(path).read_bytes()
    assert file["blocks"] == "".join(sha256(content[at : at + 2**20]) for at in range(0, file["size"], 2**20))
    return content


def assembled(tensor, parts):
    whole = numpy.empty(tensor["shape"], "uint8")
    for box in tensor["slices"]:
        place = tuple(slice(first, first + size) for first, size in zip(box["origin"], box["shape"], strict=True))
        values = numpy.frombuffer(parts[box["part"]], "uint8", math.prod(box["shape"]), box["offset"])
        whole[place] = values.reshape(box["shape"])
    return whole.tobytes()


def files_in(reference):
    manifest = checked_object(reference)
    document = json.loads(manifest.read_text())
    files = dict.fromkeys(document.get("removed", ()))
    parts = [checked_blocks(f"channel/objects/{part['object']}", part) for part in document.get("parts", ())]
    for index, file in enumerate(document["files"]):
        tensors = [assembled(tensor, parts) for tensor in file.get("tensors", ())]
        files[file["name"]] = b"".join([checked_blocks(f"{manifest}.{index}", file), *tensors])
    return files


def read_by_the_manual(number):
    """Writes the files of an entry into the folder "read"."""
    entries, prunes = numbered("log"), numbered("prunes")
    of_prunes = {item["entry_hash"]: item["snapshot"] for item in prunes[-1]["snapshots"]} if prunes else {}
    way = [entries[number - 1]]
    while not (snapshot := way[-1]["snapshot"] or of_prunes.get(way[-1]["sha256"])):
        way.append(entries[way[-1]["from"] - 1])
        assert way[-2]["parent"] == way[-1]["sha256"]
    files = files_in(snapshot)
    if way[0]["files"] and way[0]["files_at"] != way[-1]["files_at"]:
        files |= files_in(way[0]["files"])
    shutil.rmtree("read", ignore_errors=True)
    Path("read").mkdir()
    for name, content in files.items():
        Path("read", name).write_bytes(content) if content is not None else None
    for entry in reversed(way[:-1]):
        deltas = [entry["delta"]] if entry["delta"] else []
        if deltas and "part_bytes" in deltas[0]:
            deltas = json.loads(checked_object(deltas[0]).read_text())["parts"]
        for delta in deltas:
            run(f"apply-delta read {checked_object(delta)} --allow unknown-base --in-place")
            # A revert gives the same weights another name.
            Path("read/model.safetensors.pt2-version").unlink(missing_ok=True)


def test_the_manual_is_enough_to_read_a_channel():
    states = history(5, size=300_000)
    run("tag channel stable 2")
    run("publish channel --revert 3")
    Path("files").mkdir()
    Path("files/merges.txt").write_text("a b")
    run(f"publish channel {checkpoint(last := nudged(states[2]))} --files files --new-version 4")
    run("prune channel --keep 2 --grace 0s")
    records = [*numbered("log"), *numbered("prunes"), *numbered("tags")]
    assert {item["channel"] for item in records} == {record("channel/pt2-channel.json")["channel"]}
    assert [record(f"channel/names/{sha256(b'4')}{use}.json")["number"] for use in ("", ".2")] == [7, 7]
    assert record("channel/latest.json") == numbered("log")[-1]
    tagged = numbered("tags")[-1]["tags"]["stable"]["entry"]
    for number, state in {tagged: states[1], 6: states[2], 7: last}.items():
        read_by_the_manual(number)
        assert_same_state(load_file("read/model.safetensors"), state)
        assert Path("read/merges.txt").exists() == (number == 7)


def test_no_damaged_cut_missing_or_swapped_file_reaches_a_replica():
    history(3)
    shutil.move("channel", "other")
    states = history(3)
    run("pull channel old --at 1")
    for path in sorted(file for file in Path("channel").rglob("*") if file.is_file()):
        sound = path.read_bytes()
        twins = [
            file
            for file in Path("other", *path.parts[1:-1]).iterdir()
            if file.name[:10] == path.name[:10] and file.suffix == path.suffix
        ]
        neighbours = [
            file
            for file in path.parent.iterdir()
            if file != path and file.suffix == path.suffix and len(path.parts) > 2
        ]
        flipped = sound[:-9] + bytes([sound[-9] ^ 1]) + sound[-8:]
        for content in [
            flipped,
            sound[:-1],
            sound + b" ",
            None,
            *(file.read_bytes() for file in twins[:1] + neighbours[:1]),
        ]:
            path.unlink()
            if content is not None:
                path.write_bytes(content)
            shutil.copytree("old", "kept")
            for replica, before in {"new": None, "kept": states[0]}.items():
                try:
                    report = pt2kit.pull("channel", replica)
                    expected = states[int(report["version"]) - 1]
                    assert expected is states[2] or (content is None and path.name in report["warnings"][0])
                except pt2kit.Error:
                    expected = before
                assert_same_state(load_file(f"{replica}/model.safetensors"), expected) if expected else None
                assert Path(replica).exists() == bool(expected)
                shutil.rmtree(replica, ignore_errors=True)
            is_spare = path.name in ("latest.json", "0000000003.json") or path.parent.name == "names"
            if not is_spare:
                assert (path.name, content) == ("pt2-channel.json", None) or not pt2kit.verify("channel")["passed"], (
                    path,
                    content,
                )
            path.write_bytes(sound)
    assert not list(Path().glob(".*"))


def test_verify_finds_a_sound_delta_that_does_not_fit_the_version_before():
    history(2, size=300_000)
    Path("channel").rename("other")
    history(2, size=300_000)
    entry, foreign = (record(f"{channel}/log/0000000002.json") for channel in ("channel", "other"))
    Path("other/objects", foreign["delta"]["object"]).rename(checked_object(entry["delta"]))
    entry["delta"] |= {key: foreign["delta"][key] for key in ("size", "sha256")}
    write_record("channel/log/0000000002.json", entry)
    Path("channel/latest.json").unlink()
    assert "it does not fit" in run("verify channel", 1).stdout


def rewrite_manifest(change):
    entry = record("channel/log/0000000001.json")
    path = checked_object(entry["snapshot"])
    manifest = json.loads(path.read_text())
    change(manifest["files"], path)
    path.write_text(json.dumps(manifest))
    entry["snapshot"] |= {"size": path.stat().st_size, "sha256": sha256(path.read_bytes())}
    write_record("channel/log/0000000001.json", entry)
    Path("channel/latest.json").unlink(missing_ok=True)


@pytest.mark.parametrize(
    "name",
    [
        "../out",
        "/tmp/out",
        "a/../../out",
        "a//b",
        ".",
        "",
        "model.safetensors",
        "model.safetensors.pt2-journal",
        ".git/config",
        "a\0b",
    ],
)
def test_no_name_in_a_snapshot_leaves_the_replica(name):
    history(1)

    def add_file(files, path):
        files.append({"name": name, "size": 1, "blocks": sha256(b"x")})
        Path(f"{path}.1").write_text("x")

    rewrite_manifest(add_file)
    before = folder_digest()
    assert "not a name that a file of a snapshot may have" in error_of("pull channel replica")
    assert folder_digest() == before


def test_no_size_number_or_object_name_is_believed():
    history(2)
    path = "channel/log/0000000002.json"
    sound = record(path)
    Path("channel/latest.json").unlink()
    for change in [
        {"size": 2**62},
        {"size": 2**40},
        {"size": -1},
        {"object": "../../new.safetensors"},
        {"object": None},
    ]:
        write_record(path, sound | {"delta": sound["delta"] | change})
        assert error_of("pull channel replica").startswith("damaged")
    for change in [
        {"snapshot_at": 2**60},
        {"snapshot_at": 0},
        {"delta": None},
        {"parent": "0" * 64},
        {"version": "a\0b"},
    ]:
        write_record(path, sound | change)
        assert error_of("pull channel replica").startswith("damaged")
    write_record(path, sound | {"format_version": 3})
    assert "upgrade pt2kit" in error_of("pull channel replica")
    write_record(path, sound | {"a later member": [1]})
    run("verify channel")
    write_record("channel/latest.json", sound | {"number": 2**62})
    assert versions_of("channel") == ["1", "2"]
    Path("channel/latest.json").unlink()
    Path(path).unlink()
    rewrite_manifest(lambda files, _: files[0].update(size=2**50))
    assert "do not cover its size" in error_of("pull channel replica")


@pytest.mark.parametrize("release", ["v1", "v2", "v4", "v7"])
def test_a_channel_and_a_replica_of_format_1(release):
    shutil.copytree(FIXTURES / release, ".", dirs_exist_ok=True)
    old, new = load_file("old.safetensors"), load_file("new.safetensors")
    assert versions_of("channel") == ["new", "old again"]
    run("verify channel")
    run("pull channel fresh.pt2 --at new")
    assert_weights("fresh.pt2", new)
    assert run_json("pull channel replica.pt2")["way"] == "deltas"
    assert_weights("replica.pt2", old)
    run("publish channel new.safetensors")
    run("diff channel new.safetensors")
    for line in ("tag channel stable new", "publish channel --revert 'old again'", "prune channel --keep 1 --grace 0"):
        run(line)
    for version, state in {"@stable": new, "": old}.items():
        run(f"pull channel{version} replica.pt2")
        assert_weights("replica.pt2", state)
    run("verify channel")


def test_a_channel_and_a_replica_of_format_2():
    shutil.copytree(FIXTURES / "v6", ".", dirs_exist_ok=True)
    report = run_json("inspect channel")
    assert [(item["version"], item["meta"], item["reverts"]) for item in report["versions"]] == [
        ("old", {}, None),
        ("step", {"loss": "0.5"}, None),
        ("4", {}, "old"),
        ("step", {}, None),
    ]
    assert report["tags"] == {"stable": "old"}
    run("verify channel")
    assert [(item["name"], item["state"]) for item in run_json("status channel")["replicas"]] == [("web-1", "current")]
    assert run("pull channel@stable replica --exec 'echo again'").stdout == "replica is at version old already\n"
    for version, folder in {"@step": "new", "@4": "old", "@#3": "new", "@stable": "old"}.items():
        for replica in ("replica", "fresh"):
            run(f"pull channel{version} {replica}")
            assert_same_state(load_file(f"{replica}/model.safetensors"), load_file(f"{folder}/model.safetensors"))
            assert Path(replica, "merges.txt").read_text() == Path(folder, "merges.txt").read_text()
        shutil.rmtree("fresh")


def test_a_channel_of_format_2_that_ranks_wrote():
    shutil.copytree(FIXTURES / "v6/sharded", ".", dirs_exist_ok=True)
    run("verify channel")
    for number, name in {1: "old", 2: "new"}.items():
        run(f"pull channel@{name} replica")
        read_by_the_manual(number)
        for folder in ("replica", "read"):
            assert_same_state(load_file(f"{folder}/model.safetensors"), load_file(f"{name}.safetensors"))


def test_a_snapshot_cannot_name_files_beside_its_channel():
    history(1)
    index = json.dumps({"weight_map": {"w": "new.safetensors"}}).encode()

    def become_index(files, path):
        files[:] = [{"name": "", "size": len(index), "blocks": sha256(index)}]
        Path(f"{path}.0").write_bytes(index)

    rewrite_manifest(become_index)
    for line in ("pull channel replica", "inspect channel", "materialize channel"):
        assert "no archive" in error_of(line)


def test_a_lost_entry_is_not_taken_for_the_end():
    history(5)
    Path("channel/log/0000000003.json").unlink()
    write_record("channel/latest.json", record("channel/log/0000000002.json"))
    assert "0000000003.json is missing" in run("verify channel", 1).stdout.replace("\n           ", " ")
    Path("channel/latest.json").unlink()
    assert "is missing" in error_of("publish channel --delta new.safetensors")
    assert run_json("publish channel new.safetensors")["number"] == 6
