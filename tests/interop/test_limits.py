"""Input past each limit of pt2-formats(5) is refused by name, in bounded memory. The timeout only catches a hang."""

import json
import os
import resource
import struct
import subprocess
import zipfile
from pathlib import Path

import pytest
import torch
from harness import FIXTURES, Bag, archive, checkpoint, refuse, run, unzip, zip_up

GRAPH, CONFIG = "models/model.json", "data/weights/model_weights_config.json"


def within(megabytes):
    return {"preexec_fn": lambda: resource.setrlimit(resource.RLIMIT_AS, (megabytes << 20,) * 2)}


def safetensors_with(header):
    Path("in").write_bytes(struct.pack("<Q", len(header)) + header.encode())


def pickle_with(*parts):
    zip_up({"data.pkl": b"".join([b"\x80\2", *parts, b"."])}, "in", compression=zipfile.ZIP_DEFLATED)


def archive_with(files, compression=zipfile.ZIP_STORED):
    zip_up(unzip(FIXTURES / "v1/old.pt2") | files, "in", compression=compression)


def long_header():
    with open("in", "wb") as file:
        file.write(struct.pack("<Q", 100_000_001) + b"{")
        file.truncate(200_000_000)


def long_json():
    with open("in", "wb") as file:
        file.write(b"{" + b" " * 20)
        file.truncate(2**31 + 1)


def many_entries():
    end64 = struct.pack("<IQHHIIQQQQ", 0x06064B50, 44, 45, 45, 0, 0, 2_000_001, 2_000_001, 0, 4)
    locator = struct.pack("<IIQI", 0x07064B50, 0, 4, 1)
    Path("in").write_bytes(b"PK\3\4" + end64 + locator + b"PK\5\6" + bytes(4) + b"\xff" * 12 + bytes(2))


def inflation():
    archive_with({}, zipfile.ZIP_DEFLATED)
    content = bytearray(Path("in").read_bytes())
    struct.pack_into("<I", content, content.index(b"PK\1\2") + 24, 2**31)
    Path("in").write_bytes(content)


def many_tensors(record="0"):
    return "{" + ",".join(f'"{i}":{record}' for i in range(1_000_001)) + "}"


def many_weights():
    record = '{"path_name":"w","is_param":false,"use_pickle":true,"tensor_meta":null}'
    archive_with({CONFIG: f'{{"config": {many_tensors(record)}}}'})


PAST = {
    "header": (long_header, "limit of 100000000"),
    "JSON size": (long_json, "limit of 2147483648"),
    "JSON nesting": (lambda: safetensors_with('{"a":' + "[" * 1_000_000), "limit of 200"),
    "graph nesting": (lambda: archive_with({GRAPH: '{"a":' * 1_000_000}), "limit of 200"),
    "pickle size": (lambda: pickle_with(bytes(256 << 20)), "limit of 268435456"),
    "pickle values": (lambda: pickle_with(b"N0" * 10_000_001), "limit of 10000000"),
    "pickle nesting": (lambda: pickle_with(b"N", b"\x85" * 1_000_000), "limit of 200"),
    "pickle sharing": (lambda: pickle_with(b"N", b"2\x86" * 60), "limit of 100 "),
    "entries": (many_entries, "limit of 2000000"),
    "name": (lambda: archive_with({"x" * 5000: ""}), "limit of 4096"),
    "tensors of a checkpoint": (lambda: safetensors_with(many_tensors()), "limit of 1000000"),
    "tensors of an archive": (many_weights, "limit of 1000000"),
    "rank": (
        lambda: safetensors_with(json.dumps({"a": {"dtype": "U8", "shape": [0] * 65, "data_offsets": [0, 0]}})),
        "limit of 64",
    ),
    "repeats": (lambda: torch.save({"a": torch.ones(1).expand(2**25, 2**25)}, "in"), "limit of 4294967296"),
    "inflation": (inflation, "limit of 1100"),
}


@pytest.mark.parametrize("limit", PAST)
def test_past_a_limit(limit):
    make, words = PAST[limit]
    make()
    result = run("inspect in --stats", 2, **within(1536 if limit in ("pickle values", "tensors of an archive") else 256))
    assert words in result.stderr and result.stderr.startswith(("pt2: error: in: ", "pt2: error: in "))


@pytest.mark.parametrize("entry", [GRAPH, CONFIG])
def test_running_out_of_memory_below_the_limits_ends_cleanly(entry):
    ballast = b'{"ballast": "' + b"x" * 100_000_000 + b'",'
    archive_with({entry: ballast + unzip(FIXTURES / "v1/old.pt2")[entry][1:]})
    for megabytes in range(64, 257, 32):
        refuse("materialize in -o out.pt2", "out of memory", **within(megabytes))
    run("materialize in -o out.pt2")


def test_a_read_only_folder_changes_nothing():
    archive(Bag({"a": torch.zeros(3)}))
    checkpoint({"a": torch.ones(3)})
    # Root writes anywhere, unless it gives that power up.
    powerless = ["setpriv", "--bounding-set=-dac_override"] if os.geteuid() == 0 else []
    before = Path("in.pt2").read_bytes()
    Path().chmod(0o555)
    for sink in (["-o", "out.pt2"], ["-o", "in.pt2"], ["--in-place"]):
        line = [*powerless, os.environ["PT2"], "apply-delta", "in.pt2", "new.safetensors", *sink]
        result = subprocess.run(line, capture_output=True, text=True)
        assert result.returncode == 2 and "Permission denied" in result.stderr
    Path().chmod(0o755)
    assert Path("in.pt2").read_bytes() == before and sorted(os.listdir()) == ["in.pt2", "new.safetensors"]
