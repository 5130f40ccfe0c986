"""Input past each limit of pt2-formats(5) is refused by name, in bounded memory. The timeout only catches a hang."""

import itertools
import json
import os
import random
import resource
import shutil
import struct
import subprocess
import zipfile
import zlib
from pathlib import Path

import pytest
import safetensors.torch
import torch
from harness import FIXTURES, Bag, archive, assert_weights, checkpoint, refuse, run, run_json, skeleton, unzip, zip_up
from servers import Server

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
    "pickle memo": (lambda: pickle_with(b"N", b"\x94" * 10_000_001), "limit of 10000000"),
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
    result = run("inspect in --stats", 2, **within(1536 if limit == "tensors of an archive" else 256))
    assert words in result.stderr and result.stderr.startswith(("pt2: error: in: ", "pt2: error: in "))


@pytest.mark.parametrize("protocol", [2, 3, 4, 5])
def test_the_bytes_inside_a_value_do_not_count_as_values(protocol):
    """Every operand here is made of the opcode for None."""
    extras = ["N" * 11_000_000, "N" * 200, b"N" * 300, 78, 0x4E4E, 0x4E4E4E4E, 0x4E4E4E4E4E4E, 1.6e69, bytearray(b"N")]
    torch.save({"extras": extras, "a": torch.ones(3)}, "in", pickle_protocol=protocol)
    run("extract in -o out.safetensors")
    assert safetensors.torch.load_file("out.safetensors")["a"].tolist() == [1, 1, 1]


def grown(fixture, file, size):
    shutil.copytree(FIXTURES / fixture, "in")
    os.truncate(next(Path("in").glob(file)), size)


def long_journal_record():
    grown("v2/interrupted", "*.pt2-journal", 1 << 30)
    with open(next(Path("in").glob("*.pt2-journal")), "r+b") as file:
        header = file.read(44) + struct.pack("<Q", 1 << 30)
        file.seek(0)
        file.write(header + struct.pack("<III", zlib.crc32(header), 0, 900 << 20))


def long_model_file(name):
    shutil.copytree(FIXTURES / "v5/old", "in")
    with open(f"in/{name}", "a") as file:
        file.truncate(3 << 30)


def huge_packed_table():
    """The manifest is a zstd frame that claims to hold 1 GiB."""
    with safetensors.safe_open(path := FIXTURES / "v7/packed.safetensors", "pt") as file:
        tensors, metadata = safetensors.torch.load_file(path), file.metadata()
    frame = b"\x28\xb5\x2f\xfd\xa0" + struct.pack("<I", 1 << 30) + b"\1\0\0"
    safetensors.torch.save_file(
        tensors | {"pt2kit.manifest": torch.tensor(list(frame), dtype=torch.uint8)}, "in", metadata
    )


def wide_window():
    shutil.copytree(FIXTURES / "saved/xor", "in")
    frame = torch.tensor([0x28, 0xB5, 0x2F, 0xFD, 0, 20 << 3, 1, 0, 0], dtype=torch.uint8)
    sums = dict.fromkeys(("dense", "planes"), "0")
    safetensors.torch.save_file({name: frame.clone() for name in sums}, "in/model-1.safetensors", sums)


@pytest.mark.parametrize(
    ("make", "line", "words"),
    [
        (lambda: grown("saved/distcp", ".metadata", 1 << 30), "inspect in", "limit of 268435456"),
        (lambda: grown("v2/channel", "log/*3.json", 1 << 30), "inspect in", "65536"),
        (lambda: long_model_file("config.json"), "inspect in", "limit of 67108864"),
        (lambda: long_model_file("hf_quant_config.json"), "inspect in", "limit of 67108864"),
        (lambda: long_model_file("recipe.yaml"), "inspect in", "limit of 67108864"),
        (lambda: long_model_file("modules.json"), "inspect in", "limit of 2147483648"),
        (lambda: long_model_file("model.safetensors.pt2-version"), "inspect in", "limit of 2147483648"),
        (huge_packed_table, "inspect in", "past the limit"),
        (long_journal_record, f"apply-delta in {FIXTURES}/v2/new.safetensors --in-place", "pt2-journal"),
        (wide_window, f"apply-delta {FIXTURES}/v2/old.pt2 in --dry-run", "too much memory"),
    ],
)
def test_a_folder_past_a_limit(make, line, words):
    make()
    assert words in run(f"{line} --threads 1", 2, **within(256)).stderr


@pytest.mark.parametrize("fault", ["headers", "redirects", "error", "pages"])
def test_a_server_past_a_limit(fault, monkeypatch):
    tokens = itertools.count()

    def answer(request):
        page = "<ListBucketResult><IsTruncated>true</IsTruncated><NextContinuationToken>{}</NextContinuationToken></ListBucketResult>"
        if fault == "pages":
            return (
                request.reply(200, page.format(next(tokens) % 3).encode())
                if "list-type" in request.path
                else request.reply(404)
            )
        if fault == "redirects":
            return request.reply(302, headers={"Location": f"/{next(tokens)}"})
        return (
            request.reply(400, bytes(9 << 20))
            if fault == "error"
            else request.reply(200, headers={f"x{i}": "1" for i in range(2000)})
        )

    with Server(answer) as server:
        monkeypatch.setenv("AWS_ENDPOINT_URL", server.url)
        source = "s3://bucket/model" if fault == "pages" else f"{server.url}/model.pt2"
        words = {"headers": "too many headers", "redirects": "redirects", "error": "8388608", "pages": "does not end"}
        assert words[fault] in run(f"inspect {source} --threads 1", 2, **within(512)).stderr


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


def within_cpu_seconds(seconds):
    """A hundred times what the work needs, so that only a worse order of growth fails."""
    return {"preexec_fn": lambda: resource.setrlimit(resource.RLIMIT_CPU, (seconds,) * 2)}


def test_a_refusal_for_thousands_of_names_is_short():
    choose = random.Random(1).choices
    words = ["user", "item", "page", "click", "view", "share", "query", "topic", "device"]
    names = list(dict.fromkeys("_".join(choose(words, k=7)) for _ in range(6000)))
    skeleton(lambda: Bag({name: torch.zeros(2) for name in names[:300]}))
    checkpoint({name: torch.ones(2) for name in names[300:]})
    for line in ("materialize in.pt2 --weights new.safetensors -o out", "apply-delta in.pt2 new.safetensors -o out"):
        assert len(refuse(line, "more", **within_cpu_seconds(30)).splitlines()) <= 30
    assert len(run_json(line, 2)["error"]["faults"]) >= len(names) - 300


def test_no_pattern_takes_exponential_time():
    archive(Bag({"a" * 200: torch.zeros(2)}))
    line = f"apply-delta in.pt2 {checkpoint({'a' * 200: torch.ones(2)})} -o out.pt2"
    run(f"{line} --exclude '{'*a' * 40}b'", **within_cpu_seconds(30))
    refuse(f"{line} --rename-regex '^(a|aa)+[^a]=x'", "limit", **within_cpu_seconds(30))


@pytest.mark.parametrize("sink", ["-o in.pt2", "--in-place"])
def test_a_chain_longer_than_the_limit_on_open_files(sink):
    archive(Bag({"a": torch.zeros(300)}))
    steps = [{"a.indices": torch.tensor([i]), "a.values": torch.tensor([i + 0.5])} for i in range(300)]
    chain = [checkpoint(step, f"d{i}", base_version=str(i), version=str(i + 1)) for i, step in enumerate(steps)]
    few_files = {"preexec_fn": lambda: resource.setrlimit(resource.RLIMIT_NOFILE, (128, 128))}
    run(f"apply-delta in.pt2 {' '.join(chain)} {sink}", **few_files)
    assert_weights("in.pt2", {"a": torch.arange(300) + 0.5})


def test_extra_files_are_compared_in_blocks():
    for path, last in (("a.pt2", b"a"), ("b.pt2", b"b")):
        zip_up(unzip(FIXTURES / "v1/old.pt2") | {"extra/index": bytes(140 << 20) + last}, path)
    assert not run("diff a.pt2 a.pt2 --threads 1", **within(128)).stderr
    assert "index" in run("diff a.pt2 b.pt2 --threads 1", **within(128)).stderr
