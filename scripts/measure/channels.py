"""A step from a trainer's memory to a server's, many followers on one store, and a long history."""

import contextlib
import os
import shutil
import statistics
import subprocess
import tempfile
import time
import warnings
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path

import psutil
import pt2kit
import servers
import torch
import zstandard
from file_speed import COPY
from safetensors.torch import load_file, save_file
from timing import Figure, Figures, both, from_rest, output_of, pt2, seconds_of
from workloads import State, make_gigabyte, require_bits, save_rows, step_some, table_and_layers

STEPS = 5
warnings.filterwarnings("ignore", "The given buffer is not writable")  # It is only read.


def write_synced(path: str, content: bytes) -> None:
    with open(path, "wb") as file:
        file.write(content)
        os.fsync(file.fileno())


def ship_whole(state: State, served: State) -> None:
    save_file(state, "out")
    subprocess.run(["sync", "out"], check=True)
    for name, tensor in load_file("out").items():
        served[name].copy_(tensor)


def words_of(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.view(torch.int16).view(-1)


def ship_xor(state: State, kept: State, served: State) -> None:
    """The trainer keeps the last weights, and sends each tensor's XOR with them through zstd at level 1."""
    compressor = zstandard.ZstdCompressor(level=1, threads=-1)
    frames = []
    for name, tensor in state.items():
        frames.append(compressor.compress(words_of(kept[name]).bitwise_xor_(words_of(tensor)).numpy()))
        kept[name].copy_(tensor)
    write_synced("xor", b"".join(frames))
    with open("xor", "rb") as file:
        for tensor, frame in zip(served.values(), frames, strict=True):
            difference = zstandard.decompress(file.read(len(frame)))
            words_of(tensor).bitwise_xor_(torch.frombuffer(difference, dtype=torch.int16))


def compare_copies(state: State, copy: State) -> None:
    """Reads two equal copies in full, which is the least that finding a change can cost."""
    if not all(
        torch.equal(words_of(copy[name]).view(torch.int64), words_of(state[name]).view(torch.int64)) for name in state
    ):
        raise RuntimeError("the copies differ")


def seconds_from_idle(work: Callable[[], object]) -> float:
    """PyTorch's OpenMP threads spin for 0.2 s after their last work, and would take the cores from the next."""
    time.sleep(0.25)
    return seconds_of(work)


def fresh(*paths: str) -> None:
    for path in paths:
        shutil.rmtree(path, ignore_errors=True)


def relay() -> Figures:
    state: State = table_and_layers(2_000_000, 64).state_dict()
    plain, kept, patched = ({name: tensor.clone() for name, tensor in state.items()} for _ in range(3))
    size = sum(tensor.nbytes for tensor in state.values())
    fresh("channel")
    memory = psutil.Process().memory_info().rss
    publisher = pt2kit.Publisher("channel")
    for _ in range(2):
        publisher.publish(state)
    yield Figure(
        "a publisher's memory over the model's", (psutil.Process().memory_info().rss - memory) / size, at_most=1.25
    )
    weights = pt2kit.load("channel")
    rows = []
    for _ in range(STEPS):
        step_some(state)
        works = (
            partial(ship_whole, state, plain),
            partial(ship_xor, state, kept, patched),
            partial(compare_copies, state, plain),
            partial(publisher.publish, state),
            partial(weights.pull, "channel"),
        )
        rows.append([seconds_from_idle(work) for work in works])
    for served in (patched, {name: torch.from_dlpack(tensor) for name, tensor in weights.items()}):
        require_bits(served, state, "the steps")
    whole, xor, comparing, publishing, pulling = map(statistics.median, zip(*rows, strict=True))
    ours, sent = publishing + pulling, pt2kit.inspect("channel")["versions"][-1]["delta_bytes"]
    for what, took, goal in (("publish", publishing, 2), ("pull", pulling, 1.25)):
        yield Figure(f"a {what}: time over one comparison", took / comparing, both(took, comparing), at_most=goal)
    yield Figure("a step: times faster than all the weights", whole / ours, both(ours, whole), at_least=4)
    yield Figure("a step: times fewer bytes", size / sent, f"{sent / 1e6:.2f} MB", at_least=150)
    yield Figure("a step: times faster than XOR and zstd", xor / ours, both(ours, xor))
    yield Figure("a step: times fewer bytes than XOR and zstd", os.path.getsize("xor") / sent)
    yield Figure("seconds to load the channel", seconds_of(partial(pt2kit.load, "channel"), 3))


def small_changes() -> Figures:
    make_gigabyte()
    fresh("channel")
    Path("replica.pt2").unlink(missing_ok=True)
    output_of(f"{pt2('publish channel 1gb.pt2')} && {pt2('pull channel replica.pt2')}")
    pairs = []
    for _ in range(STEPS):
        save_rows(2_000_000, "new-rows.st")
        relay_rows = f"{pt2('publish channel --delta new-rows.st')} && {pt2('pull channel replica.pt2 --in-place')}"
        pairs.append((from_rest(relay_rows), from_rest(COPY)))
    rows = load_file("new-rows.st")
    table = torch.from_dlpack(pt2kit.load("replica.pt2")["0.weight"])
    require_bits({"rows": table[rows["0.weight.rows"]]}, {"rows": rows["0.weight.values"].bfloat16()}, "the rows")
    ours, copy = map(statistics.median, zip(*pairs, strict=True))
    yield Figure("2,000 rows to a replica: time over cp + sync", ours / copy, both(ours, copy), at_most=0.15)

    old = {f"layers.{i // 100}.experts.{i % 100}.weight": torch.randn(64) for i in range(100_000)}
    changed = old["layers.7.experts.7.weight"].clone()
    changed[3] += 1
    new = old | {"layers.7.experts.7.weight": changed}
    fresh("channel")
    pt2kit.publish("channel", old)
    pt2kit.make_delta(old, new, "one-value.st")
    sizes = {"publish": pt2kit.publish("channel", new)["delta_bytes"], "make-delta": os.path.getsize("one-value.st")}
    for command, size in sizes.items():
        yield Figure(f"one value among 100,000 tensors: kB from {command}", size / 1e3, at_most=100)


def seconds_until_served(version: str, replicas: list[str]) -> float:
    marks = [Path(f"{replica}.served") for replica in replicas]
    return seconds_of(
        lambda: servers.wait_for(lambda: all(mark.exists() and mark.read_text() == version for mark in marks), 600)
    )


@contextlib.contextmanager
def seaweed() -> Iterator[int]:
    """Starts SeaweedFS, points this process and its children at it, and yields its port."""
    with tempfile.TemporaryDirectory(dir=".") as folder, servers.seaweed(Path(folder).resolve()) as (port, _):
        os.environ.update(
            AWS_ENDPOINT_URL=f"http://127.0.0.1:{port}",
            AWS_ACCESS_KEY_ID=servers.KEY,
            AWS_SECRET_ACCESS_KEY=servers.SECRET,
            no_proxy="127.0.0.1",
        )
        yield port


def operations() -> Figures:
    make_gigabyte()
    fresh("channel", "small", "replica")
    state: State = table_and_layers(2_000_000, 64).state_dict()
    publisher = pt2kit.Publisher("channel")
    publisher.publish(state)
    pt2kit.pull("channel", "replica")
    rows = []
    for _ in range(STEPS):
        step_some(state)
        publisher.publish(state)
        took = from_rest(f"/usr/bin/time -f %M -o peak {pt2('pull channel replica')}")
        rows.append((took, from_rest(COPY), seconds_of(Path("out").unlink), int(Path("peak").read_text()) * 1024 / 1e6))
    require_bits(load_file("replica/model.safetensors"), state, "the safe pull")
    ours, copy, freeing, megabytes = map(statistics.median, zip(*rows, strict=True))
    yield Figure("a safe pull of 1%: time over cp + sync", ours / copy, both(ours, copy), at_most=1.3)
    yield Figure("a safe pull of 1%: time over cp + sync + rm", ours / (copy + freeing), both(ours, copy + freeing))
    yield Figure("a safe pull of 1%: MB", megabytes, at_most=128)

    for step in range(STEPS + 1):
        pt2kit.publish("small", {"w": torch.full([1000], float(step))})
    for what, line in {"a tag": "tag {} stable {}", "a revert": "publish {} --revert {}"}.items():
        large, small = (
            statistics.median(from_rest(pt2(line.format(channel, step + 1))) for step in range(STEPS))
            for channel in ("channel", "small")
        )
        yield Figure(f"{what}: time for 1 GB over 4 kB", large / small, both(large, small), at_most=1.5)

    with seaweed():
        pt2kit.publish("s3://models/fleet", "small")
        for number in range(1000):
            pt2kit.pull("s3://models/fleet", "small-replica", report=f"server-{number}")
        yield Figure("seconds for the status of 1,000 replicas", from_rest(pt2("status s3://models/fleet")), at_most=5)
        fresh("small-replica")


def followers() -> Figures:
    state: State = table_and_layers(100_000, 4).state_dict()
    channel, replicas = "s3://models/policy", [f"follower{number}" for number in range(32)]
    fresh(*replicas)
    with contextlib.ExitStack() as stack:
        stack.enter_context(seaweed())
        publisher = pt2kit.Publisher(channel)
        size = publisher.publish(state, "0")["snapshot_bytes"]
        for replica in replicas:
            Path(f"{replica}.served").unlink(missing_ok=True)
            hook = 'printf %s "$PT2_VERSION" >"$PT2_DEST.served"'
            stack.enter_context(
                servers.running(
                    [os.environ["PT2"], "pull", channel, replica, "--follow", "--exec", hook], stdout=subprocess.DEVNULL
                )
            )
        yield Figure(
            "32 followers on S3: seconds for all to join",
            seconds_until_served("0", replicas),
            f"{size / 1e6:.0f} MB each",
        )
        rows = []
        for step in range(1, STEPS + 1):
            step_some(state)
            rows.append(
                (seconds_of(partial(publisher.publish, state, step)), seconds_until_served(str(step), replicas))
            )
        publishing, spreading = map(statistics.median, zip(*rows, strict=True))
        yield Figure(
            "32 followers on S3: seconds for all to take a step",
            spreading,
            f"publishing takes {publishing * 1e3:.0f} ms",
        )
        waiting = [child for child in psutil.Process().children() if child.name() == "pt2"]
        before = sum(sum(child.cpu_times()[:2]) for child in waiting)
        time.sleep(10)
        yield Figure(
            "32 followers on S3: percent of a core for each to wait",
            (sum(sum(child.cpu_times()[:2]) for child in waiting) - before) * 10 / 32,
        )
    for replica in replicas:
        require_bits(load_file(f"{replica}/model.safetensors"), state, "following")


def history() -> Figures:
    table = torch.zeros(20_000, 64)
    fresh("channel", "near", "far")
    publisher = pt2kit.Publisher("channel")
    publisher.publish({"table": table})
    pt2kit.pull("channel", "far")
    seconds = []
    for _ in range(10_000):
        rows = torch.randperm(len(table))[:4]
        table[rows] += 1
        seconds.append(seconds_of(partial(publisher.publish_delta, {"table.rows": rows, "table.values": table[rows]})))
    early, late = statistics.median(seconds[:20]), statistics.median(seconds[-20:])
    yield Figure("a publish at version 10,000 over one at 10", late / early, both(late, early), at_most=1.5)
    pt2kit.pull("channel", "near", at=9001)
    for replica, behind in {"near": "1,000", "far": "10,000"}.items():
        command = f"ulimit -n 32; /usr/bin/time -f %M -o peak {pt2(f'pull channel {replica}')}"
        took, megabytes = from_rest(command), int(Path("peak").read_text()) * 1024 / 1e6
        require_bits(load_file(f"{replica}/model.safetensors"), {"table": table}, "catching up")
        yield Figure(f"seconds for a replica {behind} versions behind", took, f"{megabytes:.0f} MB")
