"""The commands that read and write archives, and resident models, against PyTorch and the machine."""

import os
import statistics
import subprocess
import sys
from pathlib import Path

import torch
from safetensors.torch import load_file
from timing import (
    Figure,
    Figures,
    both,
    cost_of,
    from_rest,
    in_turn,
    medians_of,
    output_of,
    peak_megabytes,
    pt2,
    python,
    seconds_of,
)
from workloads import LORA_SCALE, entropy_bytes, make_gigabyte, make_table, save_lora

COPY = "cp 1gb.pt2 out && sync out"
TORCH_LOAD = "import torch\nprogram = torch.export.load('1gb.pt2')\n"
TORCH_STATS = (
    "for t in program.state_dict.values(): t = t.data; t.aminmax(), t.mean(), t.std(), t.isnan().sum(), t.isinf().sum()"
)
TORCH_PATCH = """import os, safetensors.torch
for name, t in safetensors.torch.load_file('float32.st').items(): program.state_dict[name].data.copy_(t)
with open('out', 'w+b') as file: torch.export.save(program, file); os.fsync(file)"""


def require_weights(source: str) -> None:
    with open("out", "rb") as file:
        found = torch.export.load(file).state_dict
    if not all(torch.equal(found[name], tensor.bfloat16()) for name, tensor in load_file(source).items()):
        raise RuntimeError(f"the output does not hold {source}, so its time means nothing")


def against_pytorch(what: str, ours: str, code: str, goal: float) -> Figure:
    fast, slow = in_turn(pt2(ours), python(TORCH_LOAD + code))
    return Figure(f"{what}: times faster than PyTorch", slow / fast, both(fast, slow), at_least=goal)


def against_copy(what: str, ours: str, goal: float) -> Figure:
    mine, copy = in_turn(pt2(ours), COPY)
    return Figure(f"{what}: time over cp + sync", mine / copy, both(mine, copy), at_most=goal)


def files() -> Figures:
    make_gigabyte()
    yield against_pytorch("inspect", "inspect 1gb.pt2 --tensors", "", 250)
    yield against_pytorch("inspect --stats", "inspect 1gb.pt2 --stats", TORCH_STATS, 40)
    verify, read = in_turn(pt2("verify 1gb.pt2"), "cat 1gb.pt2 >/dev/null", rounds=7)
    yield Figure("verify: speed over that of cat", read / verify, both(verify, read), at_least=0.8)
    patch = "apply-delta 1gb.pt2 float32.st -o out"
    yield against_pytorch("float32 delta", patch, TORCH_PATCH, 5)
    yield against_copy("float32 delta", patch, 1.3)
    require_weights("float32.st")
    fill = "materialize meta.pt2 --weights stepped.st -o out"
    yield against_copy("materialize", fill, 1.15)
    require_weights("stepped.st")
    make = "make-delta 1gb.pt2 stepped.st -o packed.st"
    yield against_copy("make-delta", make, 0.6)
    size, floor = os.path.getsize("packed.st"), entropy_bytes(os.path.getsize("stepped.st") // 2)
    yield Figure("packed delta: size over its entropy", size / floor, f"{size / 1e6:.2f} MB", at_most=1.15)
    yield against_copy("packed delta", "apply-delta 1gb.pt2 packed.st -o out", 1.3)
    require_weights("stepped.st")
    yield Figure(
        "peak MB of any of these",
        max(peak_megabytes(pt2(line)) for line in (patch, fill, make, "verify 1gb.pt2")),
        at_most=128,
    )


def in_place_seconds(stem: str) -> float:
    """Of the same rows, set to new values and back to zero in turn, so that each run has changes to write."""
    rows = load_file(f"{stem}.st")
    torch.save({**rows, "0.weight.values": torch.zeros(2000, 128)}, "back.pt")
    return statistics.median(
        from_rest(pt2(f"apply-delta {stem}.pt2 {delta} --in-place")) for delta in [f"{stem}.st", "back.pt"] * 3
    )


def scale() -> Figures:
    make_table(4_000_000, "small")
    make_table(40_000_000, "large")
    small, large, copy = in_place_seconds("small"), in_place_seconds("large"), from_rest("cp small.pt2 out && sync out")
    yield Figure("2,000 rows in place: time over cp + sync", small / copy, both(small, copy), at_most=0.15)
    yield Figure("2,000 rows in place: 10 GB over 1 GB", large / small, both(large, small), at_most=2)
    for line in (
        "inspect {0}.pt2 --stats",
        "verify {0}.pt2",
        "apply-delta {0}.pt2 {0}-zeros.st -o out",
        "materialize {0}-meta.pt2 --weights {0}-zeros.st -o out",
    ):
        (small, _), (large, peak) = (cost_of(line.format(stem)) for stem in ("small", "large"))
        yield Figure(f"`{line.format('a')}` at 10 GB: peak MB", peak, f"{both(large, small)} at 1 GB", at_most=128)
    copies = [min(from_rest(f"cp {stem}.pt2 out && sync out") for _ in range(2)) for stem in ("large", "small")]
    yield Figure("cp + sync: 10 GB over 1 GB", copies[0] / copies[1], both(*copies))
    Path("out").unlink()


def resident() -> Figures:
    make_gigabyte()
    phases = medians_of("1gb.pt2 --delta float32.st --repetitions 9")
    for what, row in (("load", phases["materialize"]), ("commit", phases["delta/commit"])):
        yield Figure(
            f"{what}: share of {row['ceiling']}", row["share_of_ceiling"], f"{row['real_time']:.0f} ms", at_least=0.8
        )
    ours = phases["materialize"]["real_time"] / 1e3
    # Cloned, since otherwise the tensors are the file's own pages and not memory that a delta could be written to.
    peers = {
        "torch.export.load": lambda: torch.export.load("1gb.pt2"),
        "safetensors": lambda: [t.clone() for t in load_file("stepped.st").values()],
    }
    for name, load in peers.items():
        theirs = seconds_of(load, 3)
        yield Figure(f"load: times faster than {name}", theirs / ours, both(ours, theirs), at_least=1)


def in_place() -> Figures:
    make_gigabyte()
    output_of(pt2("extract 1gb.pt2 -o 1gb.st") + " && " + pt2("make-delta 1gb.pt2 stepped.st -o packed.st"))
    for what, source in (("an archive", "1gb.pt2"), ("a checkpoint", "1gb.st")):
        output_of(f"cp {source} live")
        lines = [pt2(f"apply-delta live packed.st --in-place {flag}") for flag in ["", "--reverse"] * 3]
        pairs = [(from_rest(line), from_rest(COPY)) for line in lines]
        output_of(pt2(f"diff live {source}"))
        mine, copy = (statistics.median(times) for times in zip(*pairs, strict=True))
        yield Figure(f"packed delta in place on {what}: time over cp + sync", mine / copy, both(mine, copy), at_most=1)
    yield Figure("the same: peak MB", peak_megabytes(lines[0]), at_most=128)
    Path("live").unlink()


def lora() -> Figures:
    make_gigabyte()
    layers = {name: tensor for name, tensor in load_file("stepped.st").items() if tensor.shape == (2048, 2048)}
    factors = save_lora(layers, "rank-128", torch.float32, rank=128)
    product = torch.empty(2048, 2048)

    def multiply() -> None:
        for pair in factors.values():
            torch.mm(pair["left"], pair["right"], out=product)

    def merge() -> None:
        for name, pair in factors.items():
            torch.addmm(layers[name].float(), pair["left"], pair["right"], alpha=LORA_SCALE).bfloat16()

    ours = seconds_of(lambda: output_of(pt2("apply-delta 1gb.pt2 rank-128 --dry-run")), 5)
    for name, work, goal in (("bare products", multiply, 2), ("merge", merge, None)):
        theirs = seconds_of(work, 5)
        yield Figure(f"LoRA of rank 128: time over PyTorch's {name}", ours / theirs, both(ours, theirs), at_most=goal)


RANK_USAGE = """
import os, pt2kit, re
def usage():
    text = open("/proc/self/io").read() + open("/proc/self/status").read()
    return int(re.search(r"rchar: (\\d+)", text)[1]), int(re.search(r"VmRSS:\\s+(\\d+)", text)[1]) * 1024
before = usage()
weights = pt2kit.load("small.pt2", shard=os.environ["RANK"] + "/" + os.environ["WORLD_SIZE"])
os.write(1, b"%d %d\\n" % tuple(now - then for now, then in zip(usage(), before)))
"""


def shards() -> Figures:
    make_table(4_000_000, "small")
    make_table(400_000, "tenth")
    Path("rank.py").write_text(RANK_USAGE)
    for ranks in (1, 2, 4):
        launch = [
            sys.executable,
            "-m",
            "torch.distributed.run",
            f"--nproc-per-node={ranks}",
            "--master-addr=127.0.0.1",
            "rank.py",
        ]
        lines = subprocess.run(launch, check=True, capture_output=True, text=True).stdout.splitlines()
        read, memory = (
            max(int(line.split()[column]) for line in lines) / (4_000_000 * 256 / ranks) for column in (0, 1)
        )
        yield Figure(f"a rank of {ranks}: memory over its share", memory, f"bytes read: {read:.3f}", at_most=1.1)
    times = []
    for stem in ("small", "tenth"):
        phases = medians_of(f"{stem}.pt2 --delta {stem}.st --repetitions 9")
        times.append((phases["delta/prepare"]["real_time"] + phases["delta/commit"]["real_time"]) / 1e3)
    yield Figure("2,000 live rows: 1 GB table over 0.1 GB", times[0] / times[1], both(*times), at_most=1.5)
    Path("rank.py").unlink()
