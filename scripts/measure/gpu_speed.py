"""The steps of scripts/gpu-check that time loading, deltas, statistics and serving on the 1 GB archive."""

import importlib.util
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import torch
from timing import Figure, Figures, both, medians_of, output_of, pt2, seconds_of
from workloads import IDS, export, make_gigabyte, save_lora, table_and_layers


def speed(device: str) -> Figures:
    on_gpu = device == "cuda"
    make_gigabyte()
    output_of(pt2("make-delta 1gb.pt2 stepped.st -o packed.st"))
    save_lora({f"{layer}.weight": torch.empty(2048, 2048) for layer in range(2, 66)}, "lora", torch.bfloat16)
    for form, delta in (
        ("1% packed", "packed.st"),
        ("LoRA", "lora"),
        ("2,000 rows", "rows.st"),
        ("float32", "float32.st"),
    ):
        phases = medians_of(f"1gb.pt2 --device {device} --delta {delta} --repetitions 3")
        yield Figure(
            f"{form}: the pause, ms",
            phases["delta/commit"]["real_time"],
            f"prepared in {phases['delta/prepare']['real_time']:.3g} ms",
            at_most=1 if on_gpu and delta == "packed.st" else None,
        )
    for phase, goal in (("materialize", 0.9), ("delta/commit", 0.8)):
        row = phases[phase]
        rate = f"{row['bytes_per_second'] / 1e9:.1f} GB/s"
        yield Figure(
            f"{phase}: share of {row['ceiling']}", row["share_of_ceiling"], rate, at_least=goal if on_gpu else None
        )
    yield from statistics(device, phases["statistics"])
    yield from against_peers(device)


def statistics(device: str, row: dict[str, Any]) -> Figures:
    """The kernel's time is the whole call's, less that for as many tensors with next to no values."""
    export(table_and_layers(10, 64, 8), (IDS,), "tiny.pt2")
    whole, fixed = row["real_time"], medians_of(f"tiny.pt2 --device {device}")["statistics"]["real_time"]
    share = row["share_of_ceiling"] / 2  # A copy reads and writes each byte, and statistics only read it.
    yield Figure(f"statistics, the whole call: share of {row['ceiling']}", share, f"{whole:.3g} ms")
    yield Figure(
        "statistics, the kernel: the same",
        share * whole / (whole - fixed),
        f"{whole - fixed:.3g} ms",
        at_least=0.8 if device == "cuda" else None,
    )


def against_peers(device: str) -> Figures:
    """Unlike the benchmark's phase, each load here also sets up its pinned memory and streams."""
    import pt2kit

    kept = []  # Freeing is not timed.
    ours = seconds_of(lambda: kept.append(pt2kit.load("1gb.pt2", device=device)), 3)

    def wait(_result: object) -> None:
        if device == "cuda":
            torch.cuda.synchronize()

    theirs = seconds_of(lambda: wait([t.to(device) for t in torch.export.load("1gb.pt2").state_dict.values()]), 3)
    yield Figure("load: times faster than torch.export.load and .to()", theirs / ours, both(ours, theirs))
    if importlib.util.find_spec("safetensors") is None:
        yield Figure(
            "load: times faster than safetensors", float("nan"), "not measured: this machine lacks the package"
        )
        return
    from safetensors.torch import load_file

    theirs = seconds_of(lambda: wait(load_file("stepped.st", device=device)), 3)
    yield Figure("load: times faster than safetensors", theirs / ours, both(ours, theirs))


def latency(device: str) -> Figures:
    """Times requests, each of which reads one layer and waits for its answer, alone and beside a prepare."""
    import pt2kit

    make_gigabyte()
    output_of(pt2("make-delta 1gb.pt2 stepped.st -o packed.st"))
    weights = pt2kit.load("1gb.pt2", device=device)
    layer = torch.from_dlpack(weights["2.weight"])

    def request() -> None:
        with weights.lease():
            (layer @ layer[0]).cpu()

    def prepare_often(delta: str) -> None:
        for _ in range(3):
            weights.prepare(delta)

    alone = sorted(seconds_of(request) for _ in range(1000))[989]
    for form, delta in (("1% packed", "packed.st"), ("float32", "float32.st")):
        times = [seconds_of(request)]
        with ThreadPoolExecutor() as threads:
            preparing = threads.submit(prepare_often, delta)
            while not preparing.done():
                times.append(seconds_of(request))
            preparing.result()
        times.sort()
        detail = f"{alone * 1e3:.3g} ms alone; the slowest of {len(times)} took {times[-1] * 1e3:.3g} ms"
        yield Figure(
            f"a request beside a prepare of {form}: 99th percentile, ms", times[len(times) * 99 // 100] * 1e3, detail
        )
