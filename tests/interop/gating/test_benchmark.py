import ctypes
import json
import os
import subprocess
from pathlib import Path

import torch
from harness import Scorer, archive, checkpoint, refuse, run, run_json


def write_baseline(report, factor, **context):
    rows = [row | {"real_time": row["real_time"] * factor} for row in report["benchmarks"]]
    text = json.dumps(report | {"benchmarks": rows, "context": report["context"] | context}, indent=1)
    Path("base.json").write_bytes(text.replace("\n", "\r\n").encode("utf-8-sig"))


def opened_during(work, folder):
    libc, opening = ctypes.CDLL(None), 0x20
    watcher = libc.inotify_init1(os.O_NONBLOCK)
    libc.inotify_add_watch(watcher, folder.encode(), opening)
    work()
    with open(watcher, "rb") as file:
        events, names = file.read(), set()
    while events:
        end = 16 + int.from_bytes(events[12:16], "little")
        names.add(events[16:end].rstrip(b"\0").decode())
        events = events[end:]
    return names - {""}


def test_each_phase_has_its_ceiling_in_every_form():
    archive(Scorer(5000))
    line = f"benchmark in.pt2 --delta {checkpoint({'table.weight': torch.ones(5000, 16)})} --repetitions 3 --cold"
    medians = {row["run_name"]: row for row in run_json(line)["benchmarks"] if row["run_type"] == "aggregate"}
    assert {name: row.get("ceiling") for name, row in medians.items()} == {
        "open": None,
        "materialize": "disk read",
        "delta/prepare": "disk read",
        "delta/commit": "memory copy",
        "statistics": "memory copy",
    }
    assert "| delta/commit |" in run(f"{line} --markdown").stdout
    assert max(map(len, run(line).stdout.splitlines())) <= 100


def test_the_gate():
    # The factors are far beyond any noise, so no outcome depends on the clock.
    archive(Scorer())
    line = "benchmark in.pt2 --baseline base.json --repetitions"
    report = run_json("benchmark in.pt2 --repetitions 5")
    write_baseline(report, 1e-6)
    assert run_json(f"{line} 5", 1)["verdict"] == "regression"
    assert run_json(f"{line} 1")["verdict"] == "inconclusive"
    run(f"{line} 1 --fail-inconclusive", 1)
    refuse(f"{line} 1 --gate forward", "--gate forward")
    refuse(f"{line} 1 --cold", "workload")
    write_baseline(report, 1e6, hardware="an abacus")
    refuse(f"{line} 5", "an abacus", "--ignore-mismatch")
    assert [phase["name"] for phase in run_json(f"{line} 5 --ignore-mismatch --gate open")["gate"]] == ["open"]


def test_cold_touches_only_the_files_that_are_read():
    model = archive(Scorer())
    os.mkdir("trained")
    checkpoint(model.state_dict(), "trained/model.safetensors")
    for name in ("optimizer.pt", "tokenizer.json"):
        Path("trained", name).write_text("{}")
    opened = opened_during(lambda: run("benchmark in.pt2 --weights trained --cold --repetitions 1"), "trained")
    assert opened == {"model.safetensors"}


def test_a_rank_takes_its_share_of_the_cores():
    archive(Scorer())
    # A library in front of the C library's own shows the command 12 cores.
    Path("cores.c").write_text(
        "#define _GNU_SOURCE\n#include <sched.h>\nint get_nprocs(void) { return 12; }\n"
        "int sched_getaffinity(pid_t p, size_t size, cpu_set_t* set) {\n"
        "  CPU_ZERO_S(size, set); for (int i = 0; i < 12; ++i) CPU_SET_S(i, size, set); return 0; }"
    )
    subprocess.run(["cc", "-shared", "-fPIC", "cores.c", "-o", "cores.so"], check=True)
    for variables, threads in (
        ({"LOCAL_WORLD_SIZE": "4", "OMP_NUM_THREADS": "1"}, 3),  # torchrun sets both.
        ({"LOCAL_WORLD_SIZE": "4", "OMP_NUM_THREADS": "5"}, 5),
        ({"LOCAL_WORLD_SIZE": "1", "OMP_NUM_THREADS": "1"}, 1),
        ({"LOCAL_WORLD_SIZE": "16"}, 1),
        ({"OMPI_COMM_WORLD_LOCAL_SIZE": "2"}, 6),
    ):
        report = run("benchmark in.pt2 --repetitions 1 --json", env={"LD_PRELOAD": "./cores.so"} | variables)
        assert f" {threads} thread" in json.loads(report.stdout)["context"]["workload"]


def test_omp_num_threads_caps_the_default():
    archive(Scorer())
    cores = len(os.sched_getaffinity(0))
    for value, flags, threads in (("1", "", 1), ("1,4", "", 1), ("1", "--threads 3", 3), ("many", "", cores)):
        report = run(f"benchmark in.pt2 --repetitions 1 --json {flags}", env=os.environ | {"OMP_NUM_THREADS": value})
        assert f" {threads} thread" in json.loads(report.stdout)["context"]["workload"]
