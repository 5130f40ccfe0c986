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

import gpu_forward
import gpu_serving
import gpu_speed
import torch
from timing import TABLE_HEADER, Figure, Figures, output_of, seconds_of

TOTAL_SECONDS = 570
MISSED_STATUS = 3


def suite_line() -> str:
    return f"{shlex.quote(os.environ['PT2KIT_BUNDLE'])}/bin/pt2kit_tests --test-suite=device"


def suite(device: str) -> Figures:
    subcase = "cuda" if device == "cuda" else "host"
    seconds = seconds_of(lambda: output_of(f"{suite_line()} --subcase={subcase} >&2"))
    yield Figure("the device suite passed: seconds", seconds)


def sanitized(device: str, check: str) -> Figures:
    # The machine's own matches its driver, and the bundle's may not.
    folders = os.pathsep.join([os.environ["PATH"], "/usr/local/cuda/bin", f"{os.environ['PT2KIT_BUNDLE']}/sanitizer"])
    tool = shlex.quote(shutil.which("compute-sanitizer", path=folders) or "compute-sanitizer")
    if device != "cuda":
        yield Figure(f"{check} checks nothing here", float("nan"), output_of(f"{tool} --version").splitlines()[-1])
        return
    start = time.perf_counter()
    line = f"{tool} --error-exitcode 1 --tool {check} {suite_line()} --subcase=cuda"
    result = subprocess.run(line, shell=True, check=False, stdout=subprocess.PIPE, text=True)
    # Its own status does not always show that the suite crashed.
    if result.returncode != 0 or "Status: SUCCESS" not in result.stdout:
        raise RuntimeError(result.stdout[:4000])
    yield Figure(f"{check} passed: seconds", time.perf_counter() - start, tool)


# With the most seconds that each may take. What matters most comes first.
STEPS: dict[str, tuple[Callable[[str], Figures], int]] = {
    "suite": (suite, 60),
    "deltas": (gpu_serving.deltas, 45),
    "leases": (gpu_serving.leases, 30),
    "graph": (gpu_serving.graph, 30),
    "nccl": (gpu_serving.nccl, 45),
    "speed": (gpu_speed.speed, 120),
    "memcheck": (lambda device: sanitized(device, "memcheck --leak-check full"), 90),
    "forward": (gpu_forward.exported, 90),
    "package": (gpu_forward.package, 150),
    "racecheck": (lambda device: sanitized(device, "racecheck"), 120),
}


def run_step(name: str, device: str) -> int:
    missed = False
    for figure in STEPS[name][0](device):
        print(figure.row(), flush=True)
        missed |= figure.is_missed
    return MISSED_STATUS if missed else 0


def outcome_of(name: str, device: str, seconds: float) -> str:
    if seconds <= 0:
        return "NOT RUN, for lack of time"
    with subprocess.Popen(
        [sys.executable, "-W", "ignore", __file__, "step", device, name], start_new_session=True
    ) as step:
        try:
            return {0: "passed", MISSED_STATUS: "MISSED a goal"}.get(step.wait(seconds), "FAILED")
        except subprocess.TimeoutExpired:
            return "TIMED OUT"
        finally:
            if step.poll() is None:
                os.killpg(step.pid, signal.SIGKILL)


def main(device: str, names: list[str]) -> int:
    if not STEPS.keys() >= set(names):
        print(f"the steps are: {' '.join(STEPS)}", file=sys.stderr)
        return 2
    deadline = time.monotonic() + TOTAL_SECONDS
    has_gpu = device == "cuda" and torch.cuda.is_available()
    machine = torch.cuda.get_device_name() if has_gpu else "NO GPU: every figure is a CPU's"
    print(f"{machine}; PyTorch {torch.__version__}\n\n{TABLE_HEADER}", flush=True)
    outcomes = {}
    with tempfile.TemporaryDirectory() as folder:
        os.chdir(folder)
        os.environ["PT2KIT_FORWARD_PLUGIN"] = str(Path("plugin.so").resolve())
        compiler = gpu_forward.start_compiling_plugin() if {"forward", "package"} & set(names or STEPS) else None
        for name in names or STEPS:
            if compiler is not None and name in ("speed", "forward", "package"):
                compiler.wait()  # It is needed, or would disturb the timings.
            start = time.monotonic()
            # Few cores take longer over a rehearsal.
            seconds = min(STEPS[name][1], deadline - start) if device == "cuda" else 5 * STEPS[name][1]
            outcomes[name] = outcome_of(name, device, seconds)
            print(f"| step {name}: seconds | {time.monotonic() - start:.0f} | | {outcomes[name]} |", flush=True)
    print("\n" + "; ".join(f"{name} {outcome}" for name, outcome in outcomes.items()))
    return int(set(outcomes.values()) != {"passed"})


if __name__ == "__main__":
    sys.exit(run_step(sys.argv[3], sys.argv[2]) if sys.argv[1] == "step" else main(sys.argv[1], sys.argv[2:]))
