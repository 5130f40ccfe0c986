"""Packed deltas against pt2-formats(5), by a reader made from that page alone, and what a small change costs."""

import json
import os
import re
import shutil
import struct
import subprocess
from pathlib import Path

import pt2kit
import pytest
import torch
import xxhash
import zstandard
from harness import (
    FIXTURES,
    archive,
    assert_same_state,
    assert_weights,
    bytes_read_by,
    checkpoint,
    error_of,
    nudged,
    refuse,
    run,
)
from safetensors.torch import load_file

WRAP = 2**64
CHUNK = 262_144


def tables_of(path):
    """Each tensor's record in the manifest by its name, with the records of its chunks; and the groups' hashes."""
    parts = {name: tensor.numpy().tobytes() for name, tensor in load_file(path).items()}
    table, payloads = zstandard.decompress(parts["pt2kit.chunks"]), parts["pt2kit.payloads"]
    manifest = json.loads(zstandard.decompress(parts["pt2kit.manifest"]))
    tensors, name, at = {}, "", 0
    for record in manifest["tensors"]:
        name = name[: record["prefix"]] + record["name"]
        layout = struct.Struct("<IIIBI" + ("QQ" if record["check"] == "hashes" else "Q"))
        chunks = [layout.unpack_from(table, at + i * layout.size) for i in range(record["chunks"])]
        at += len(chunks) * layout.size
        for _, _, size, _, payload_hash, *_ in chunks:
            assert payload_hash == (xxhash.xxh3_64_intdigest(payloads[:size]) % 2**32 if size else 0)
            payloads = payloads[size:]
        tensors[name] = record | {"chunks": chunks}
    assert not payloads
    return tensors, manifest["group_size"], [value for (value,) in struct.iter_unpack("<Q", table[at:])]


def term(position, word):
    mixed = (position * 0x9E3779B97F4A7C15 + word) * 0xBF58476D1CE4E5B9 % WRAP
    mixed = (mixed ^ mixed >> 32) * 0x94D049BB133111EB % WRAP
    return mixed ^ mixed >> 32


def hashes_of(tensor):
    return [xxhash.xxh3_64_intdigest(chunk.numpy().tobytes()) for chunk in tensor.flatten().split(CHUNK)]


def newest_delta():
    return max(Path("channel/objects").glob("*.safetensors"))


@pytest.mark.parametrize("share", [0.001, 0.6])
def test_a_channels_delta_lists_the_checksum_change_of_each_changed_chunk(share):
    old = {"layer.ä": torch.randn(3 * CHUNK).half(), "layer.ö": torch.randn(9).half(), "same": torch.ones(4).half()}
    new = nudged(old, share) | {"layer.ö": -old["layer.ö"], "same": old["same"]}
    new["layer.ä"][1000 : 2 * CHUNK + 5] = old["layer.ä"][1000 : 2 * CHUNK + 5]
    for state in (old, new):
        pt2kit.publish("channel", state)
    tensors, _, _ = tables_of(newest_delta())
    assert list(tensors) == ["layer.ä", "layer.ö"]
    for name, record in tensors.items():
        before, after = (side[name].view(torch.uint16).tolist() for side in (old, new))
        expected = {}
        for position in (old[name] != new[name]).nonzero().flatten().tolist():
            count, total = expected.get(position // CHUNK, (0, 0))
            change = term(position, after[position]) - term(position, before[position])
            expected[position // CHUNK] = count + 1, (total + change) % WRAP
        assert {index: (count, total) for index, count, *_, total in record["chunks"]} == expected


def test_a_loose_delta_lists_the_hashes_of_every_chunk():
    old = {"a": torch.randn(CHUNK + 5), "b": torch.randn(7)}
    new = old | {"a": nudged(old)["a"]}
    pt2kit.make_delta(old, new, "packed")
    tensors, _, groups = tables_of("packed")
    for name, record in tensors.items():
        assert [chunk[-2:] for chunk in record["chunks"]] == list(
            zip(hashes_of(old[name]), hashes_of(new[name]), strict=True)
        )
    assert list(tensors) == ["a", "b"] and not groups


def many_tensors():
    return {f"layers.{i // 100}.experts.{i % 100}.weight": torch.full((2,), float(i)) for i in range(9000)}


@pytest.mark.parametrize("release", [None, "v4"])
def test_thousands_of_unchanged_tensors_share_hashes_that_still_refuse_a_wrong_base(release):
    old = many_tensors()
    new = old | {"layers.0.experts.0.weight": torch.ones(2)}
    if release:
        shutil.copy(FIXTURES / release / "grouped.safetensors", "packed")
    else:
        pt2kit.make_delta(old, new, "packed")
    assert os.path.getsize("packed") < 4 * len(old)
    tensors, size, groups = tables_of("packed")
    members = [name for name, record in tensors.items() if record["check"] == "group"]
    digests = b"".join(struct.pack("<Q", hashes_of(old[name])[0]) for name in members[:size])
    assert (len(members), size, groups[0]) == (8999, 3, xxhash.xxh3_64_intdigest(digests))

    run(f"apply-delta {checkpoint(old)} packed -o out.safetensors")
    assert_same_state(load_file("out.safetensors"), new)
    assert "applied before" in " ".join(run("apply-delta out.safetensors packed --dry-run").stdout.split())
    swapped = old | {members[0]: old[members[1]], members[1]: old[members[0]]}
    refuse(f"apply-delta {checkpoint(swapped)} packed -o bad.safetensors", members[0], "not the base")
    with pytest.raises(pt2kit.Error, match="not the base"):
        pt2kit.load(swapped).apply_delta("packed")


def test_a_channels_delta_by_itself_needs_a_version_and_refuses_a_wrong_base_and_a_replay():
    old = {"w": torch.randn(1000)}
    new = nudged(old, 0.1)
    for state in (old, new):
        pt2kit.publish("channel", state)
    line = f"apply-delta new.safetensors {newest_delta()} -o out.safetensors"
    checkpoint(old)
    refuse(line, "--allow unknown-base")
    checkpoint(old, version="1")
    run(line)
    assert_weights("out.safetensors", new)
    refuse(f"apply-delta out.safetensors {newest_delta()} --dry-run", "applied before")
    for wrong in (new, {"w": old["w"] * 2}):
        checkpoint(wrong, version="1")
        assert error_of(line).startswith("wrong_base")


@pytest.mark.parametrize("release", ["v1", "v2"])
def test_a_channel_of_version_1_deltas_takes_version_2_deltas_and_every_reader_crosses_both(release):
    shutil.copytree(FIXTURES / release, ".", dirs_exist_ok=True)
    states = {"new": load_file("new.safetensors"), "old again": load_file("old.safetensors")}
    columns = torch.empty(40, 3, dtype=torch.bfloat16)
    live = pt2kit.attach("channel@new", {"table.weight": pt2kit.Slice(columns, (0, 5))})
    table = states["old again"]["table.weight"].clone()
    table[4] += 1
    states["later"] = states["old again"] | {"table.weight": table, "head.weight": table}
    pt2kit.publish("channel", states["later"], new_version="later")
    for version in ("later", "new", "old again"):
        assert pt2kit.pull("channel", "replica.pt2", at=version)["way"] == "deltas"
        assert_weights("replica.pt2", states[version])
        assert live.pull("channel", version) and torch.equal(columns, states[version]["table.weight"][:, 5:])
    run("verify channel")


def test_publishing_rows_reads_little_of_an_archive():
    archive(torch.nn.Embedding(65536, 128), args=(torch.tensor([1]),))
    pt2kit.publish("channel", "in.pt2")
    delta = {"weight.rows": torch.tensor([7, 60_000]), "weight.values": torch.ones(2, 128)}
    assert bytes_read_by(pt2kit.publish, "channel", delta=delta) < Path("in.pt2").stat().st_size / 10


class TestRowsOfALargeTable:
    SIZE = 32 << 20

    @pytest.fixture(autouse=True)
    def channel(self, in_empty_folder):
        self.table = torch.randn(self.SIZE // 512, 128)
        pt2kit.publish("channel", {"table": self.table})
        (self.pages,) = Path("channel/objects").glob("*.pages")
        self.snapshot = self.pages.with_suffix("")

    def publish_rows(self):
        rows = torch.arange(5, len(self.table), 1000)
        self.table[rows] += 1
        return bytes_read_by(pt2kit.publish, "channel", delta={"table.rows": rows, "table.values": self.table[rows]})

    def test_publishing_and_pulling_read_little_of_the_table(self):
        run("pull channel replica")
        for _ in range(2):
            assert self.publish_rows() < self.SIZE / 20
            assert bytes_read_by(pt2kit.pull, "channel", "replica", in_place=True) < self.SIZE / 20
        assert torch.equal(load_file("replica/model.safetensors")["table"], self.table)

    def test_the_page_table_is_as_the_manual_says(self):
        content, (file,) = self.snapshot.read_bytes(), json.loads(self.snapshot.with_suffix("").read_text())["files"]
        block_hashes = [xxhash.xxh3_64_intdigest(digits.encode()) for digits in re.findall(".{64}", file["blocks"])]
        expected = [
            xxhash.xxh3_64_intdigest(content[at : at + 4096]) ^ block_hashes[at >> 20]
            for at in range(0, len(content), 4096)
        ]
        assert file["pages"] and self.pages.read_bytes() == struct.pack(f"<{len(expected)}Q", *expected)

    @pytest.mark.parametrize("loss", ["zeroed", "cut", "missing"])
    def test_a_lost_page_table_costs_only_time(self, loss):
        self.pages.write_bytes(bytes(self.pages.stat().st_size - (loss == "cut")))
        if loss == "missing":
            self.pages.unlink()
        self.publish_rows()
        assert torch.equal(torch.from_dlpack(pt2kit.load("channel")["table"]), self.table)
        assert ".pages" in run("verify channel", 1).stdout

    def test_a_damaged_page_is_not_published_from(self):
        content = bytearray(self.snapshot.read_bytes())
        content[content.index(self.table[9005].numpy().tobytes())] ^= 1
        self.snapshot.write_bytes(content)
        with pytest.raises(pt2kit.Error, match="SHA-256"):
            self.publish_rows()


def test_a_publisher_writes_a_snapshot_from_its_copy():
    publisher, size = pt2kit.Publisher("channel"), 16 << 20
    states = [{"w": torch.randn(size // 4)} for _ in range(2)]
    publisher.publish(states[0])
    publisher.publish(states[0])
    # Were the publisher to read its weights from the channel again, it would find this damage.
    with next(Path("channel/objects").glob("*.snapshot.0")).open("r+b") as snapshot:
        snapshot.seek(size // 2)
        snapshot.write(b"spoilt")
    assert any([publisher.publish(states[step % 2])["snapshot_bytes"] for step in range(1, 4)])
    assert torch.equal(torch.from_dlpack(pt2kit.load("channel")["w"]), states[1]["w"])


def test_a_refused_publish_leaves_the_publishers_copy_as_it_was():
    publisher, state = pt2kit.Publisher("channel"), {"w": torch.randn(1000)}
    publisher.publish(state)
    spoilt = nudged(state, 0.5)
    spoilt["w"][999] = torch.nan
    with pytest.raises(pt2kit.Error, match="NaN"):
        publisher.publish(spoilt)
    assert publisher.publish(state)["values_changed"] == 0


def test_a_replicas_dense_step_keeps_only_the_delta_in_temporary_files():
    old = {"w": torch.randn(40 << 20).bfloat16()}
    new = {
        "w": (old["w"].view(torch.int16) + torch.randint(1, 200, old["w"].shape, dtype=torch.int16)).view(
            torch.bfloat16
        )
    }
    pt2kit.publish("channel", old)
    run("pull channel replica")
    delta_bytes = pt2kit.publish("channel", new)["delta_bytes"]
    scratch = Path("scratch").resolve()
    scratch.mkdir()
    trace = ["strace", "-f", "-y", "-s0", "-ff", "-e", "trace=pwrite64,write", "-o", "writes"]
    subprocess.run(
        [*trace, os.environ["PT2"], "pull", "channel", "replica"], env=os.environ | {"TMPDIR": str(scratch)}, check=True
    )
    lines = [line for path in Path().glob("writes.*") for line in path.read_text().splitlines()]
    assert 0 < sum(int(line.rpartition("= ")[2]) for line in lines if str(scratch) in line) <= delta_bytes
    assert torch.equal(load_file("replica/model.safetensors")["w"], new["w"])
