"""A channel's files against pt2-formats(5): a reader made from that page alone, and channels that were tampered with."""

import hashlib
import itertools
import json
import shutil
from pathlib import Path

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


def test_the_manual_is_enough_to_read_a_channel():
    states = history(5, size=300_000)
    run("prune channel --keep 3 --grace 0s")
    entries, (prune,) = numbered("log"), numbered("prunes")
    assert {item["channel"] for item in [*entries, prune]} == {record("channel/pt2-channel.json")["channel"]}
    assert [entry["parent"] for entry in entries] == ["", *(entry["sha256"] for entry in entries[:-1])]
    assert record(f"channel/names/{sha256(b'4')}.json")["number"] == 4 and record("channel/latest.json")["number"] == 5
    base = max(entries[-1]["snapshot_at"], prune["first"])
    assert prune["first_hash"] == entries[base - 1]["sha256"]
    manifest = checked_object(entries[base - 1]["snapshot"] or prune["snapshot"])
    (file,) = json.loads(manifest.read_text())["files"]
    content = Path(f"{manifest}.0").read_bytes()
    assert file["blocks"] == "".join(sha256(content[at : at + 2**20]) for at in range(0, file["size"], 2**20))
    Path(file["name"]).write_bytes(content)
    for entry in entries[base:]:
        run(f"apply-delta {file['name']} {checked_object(entry['delta'])} --allow unknown-base --in-place")
    assert_same_state(load_file(file["name"]), states[-1])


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
                    expected = states[int(pt2kit.pull("channel", replica)["version"]) - 1]
                    assert expected is states[2]
                except pt2kit.Error:
                    expected = before
                assert_same_state(load_file(f"{replica}/model.safetensors"), expected) if expected else None
                assert Path(replica).exists() == bool(expected)
                shutil.rmtree(replica, ignore_errors=True)
            is_spare = path.name == "latest.json" or path.stem == sha256(b"3")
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
    assert "it does not fit" in run("verify channel", 1).stdout


def rewrite_manifest(change):
    entry = record("channel/log/0000000001.json")
    path = checked_object(entry["snapshot"])
    manifest = json.loads(path.read_text())
    change(manifest["files"], path)
    path.write_text(json.dumps(manifest))
    entry["snapshot"] |= {"size": path.stat().st_size, "sha256": sha256(path.read_bytes())}
    write_record("channel/log/0000000001.json", entry)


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
    write_record(path, sound | {"format_version": 2})
    assert "upgrade pt2kit" in error_of("pull channel replica")
    write_record(path, sound | {"a later member": [1]})
    run("verify channel")
    write_record("channel/latest.json", record("channel/latest.json") | {"number": 2**62})
    assert error_of("inspect channel").startswith("damaged")
    Path("channel/latest.json").unlink()
    Path(path).unlink()
    rewrite_manifest(lambda files, _: files[0].update(size=2**50))
    assert "do not cover its size" in error_of("pull channel replica")


@pytest.mark.parametrize("release", ["v1", "v2", "v4"])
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
    write_record("channel/latest.json", record("channel/latest.json") | {"number": 2})
    assert "0000000003.json is missing" in run("verify channel", 1).stdout.replace("\n           ", " ")
    Path("channel/latest.json").unlink()
    assert "is missing" in error_of("publish channel new.safetensors")
