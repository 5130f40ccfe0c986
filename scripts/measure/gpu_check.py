"""The part of scripts/gpu-check that runs on the GPU machine: each step in a process of its own, under a time limit."""

import os
import shlex
import shutil
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

import gpu_channels
import gpu_engines
import gpu_forward
import gpu_serving
import gpu_speed
import torch
from timing import TABLE_HEADER, Figure, Figures, output_of, seconds_of

MISSED_STATUS = 3
SKIPPED_STATUS = 4
RUN_SECONDS = 580


def suite_line() -> str:
    return f"{shlex.quote(os.environ['PT2KIT_BUNDLE'])}/bin/pt2kit_tests --test-suite=device"


def suite(device: str) -> Figures:
    subcase = "cuda" if device == "cuda" else "host"
    seconds = seconds_of(lambda: output_of(f"{suite_line()} --subcase={subcase} >&2"))
    yield Figure("the device suite passed: seconds", seconds)


def sanitized(device: str, check: str) -> Figures:
    if device != "cuda":
        yield Figure(check, float("nan"), "not rehearsed: compute-sanitizer needs a GPU")
        return
    folders = os.pathsep.join([os.environ["PATH"], "/usr/local/cuda/bin"])
    tool = shlex.quote(shutil.which("compute-sanitizer", path=folders) or "compute-sanitizer")
    start = time.perf_counter()
    line = f"{tool} --error-exitcode 1 --tool {check} {suite_line()} --subcase=cuda"
    result = subprocess.run(line, shell=True, check=False, stdout=subprocess.PIPE, text=True)
    print(result.stdout)
    # The sanitizer's status does not always show that the suite crashed.
    if result.returncode != 0 or "Status: SUCCESS" not in result.stdout:
        raise RuntimeError(f"{check} found a fault, or the suite failed under it")
    yield Figure(f"{check} passed: seconds", time.perf_counter() - start, tool)


# Each step has the most seconds that it may take, and no step goes on past the end of its run.
RUNS: dict[str, dict[str, tuple[Callable[[str], Figures], int]]] = {
    "first": {
        "suite": (suite, 60),
        "deltas": (gpu_serving.deltas, 40),
        "channel": (gpu_channels.channel, 40),
        "slices": (gpu_channels.slices, 30),
        "fsdp": (gpu_channels.fsdp, 30),
        "spill": (gpu_serving.spill, 30),
        "leases": (gpu_serving.leases, 30),
        "graph": (gpu_serving.graph, 30),
        "nccl": (gpu_serving.nccl, 45),
        "speed": (gpu_speed.speed, 125),
        "publishing": (gpu_channels.publishing, 50),
        "latency": (gpu_speed.latency, 65),
    },
    "second": {
        "watch": (gpu_engines.watch, 30),
        "plugin": (gpu_forward.plugin, 90),
        "run": (gpu_forward.run, 40),
        "forward": (gpu_forward.exported, 70),
        "package": (gpu_forward.package, 150),
        "memcheck": (lambda device: sanitized(device, "memcheck --leak-check full"), 110),
        "racecheck": (lambda device: sanitized(device, "racecheck"), 110),
        "engines": (gpu_engines.engines, RUN_SECONDS),
    },
}
STEPS = RUNS["first"] | RUNS["second"]
NEED_THE_PLUGIN = {"run", "forward", "package"}


def run_step(name: str, device: str) -> int:
    missed = False
    try:
        for figure in STEPS[name][0](device):
            print(figure.row(), flush=True)
            missed |= figure.is_missed
    except gpu_engines.Skipped as reason:
        print(reason)
        return SKIPPED_STATUS
    return MISSED_STATUS if missed else 0


def outcome_of(name: str, device: str, log: Path, seconds_used: float) -> str:
    if name in NEED_THE_PLUGIN and not Path("plugin.so").exists():
        log.write_text("The plug-in did not compile: see plugin.log.\n")
        return "NOT RUN"
    slowness = 1 if device == "cuda" else 5  # Few cores take longer over a rehearsal.
    seconds = min(STEPS[name][1] * slowness, RUN_SECONDS * slowness - seconds_used)
    line = [sys.executable, "-W", "ignore", __file__, "step", device, name]
    with log.open("w") as out, subprocess.Popen(line, stdout=out, stderr=out, start_new_session=True) as step:
        try:
            return {0: "passed", MISSED_STATUS: "MISSED a goal", SKIPPED_STATUS: "skipped"}.get(
                step.wait(seconds), "FAILED"
            )
        except subprocess.TimeoutExpired:
            return "TIMED OUT"
        finally:
            if step.poll() is None:
                os.killpg(step.pid, signal.SIGKILL)


def main(device: str, folder: Path, asked: list[str]) -> int:
    names = [name for word in asked for name in RUNS.get(word, [word])]
    if not names or not STEPS.keys() >= set(names):
        print(f"name a run ({' or '.join(RUNS)}) or some steps: {' '.join(STEPS)}", file=sys.stderr)
        return 2
    if NEED_THE_PLUGIN & set(names) and "plugin" not in names:
        names.insert(0, "plugin")
    folder.mkdir(parents=True, exist_ok=True)
    has_gpu = device == "cuda" and torch.cuda.is_available()
    machine = torch.cuda.get_device_name() if has_gpu else "NO GPU: every figure is a CPU's"
    print(f"{machine}; PyTorch {torch.__version__}\n\n{TABLE_HEADER}", flush=True)
    summary, began = [], time.monotonic()
    with tempfile.TemporaryDirectory() as scratch:
        os.chdir(scratch)
        os.environ["PT2KIT_FORWARD_PLUGIN"] = str(Path("plugin.so").resolve())
        for name in names:
            start, log = time.monotonic(), folder / f"{name}.log"
            outcome = outcome_of(name, device, log, start - began)
            lines = log.read_text(errors="replace").splitlines()
            print("".join(f"{line}\n" for line in lines if line.startswith("| ")), end="", flush=True)
            cause = f": {lines[-1][:200]}" if lines and outcome in ("FAILED", "NOT RUN", "skipped") else ""
            summary.append((outcome, f"{name:10} {time.monotonic() - start:4.0f} s  {outcome}{cause}"))
    print(f"\n{machine}. Each step's whole output is in {folder}.", *(line for _, line in summary), sep="\n")
    return int(any(outcome not in ("passed", "skipped") for outcome, _ in summary))


if __name__ == "__main__":
    if sys.argv[1] == "step":
        sys.exit(run_step(sys.argv[3], sys.argv[2]))
    sys.exit(main(sys.argv[1], Path(sys.argv[2]), sys.argv[3:]))
