"""Runs and times commands."""

import json
import os
import shlex
import statistics
import subprocess
import sys
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any


@dataclass
class Figure:
    what: str
    value: float
    detail: str = ""
    at_least: float | None = None
    at_most: float | None = None

    @property
    def is_missed(self) -> bool:
        return (self.at_least is not None and self.value < self.at_least) or (
            self.at_most is not None and self.value > self.at_most
        )

    def row(self) -> str:
        goal = f">= {self.at_least}" if self.at_least else "" if self.at_most is None else f"<= {self.at_most}"
        return f"| {self.what} | {self.value:.3g} | {goal}{' MISSED' if self.is_missed else ''} | {self.detail} |"


Figures = Iterator[Figure]
TABLE_HEADER = "| Figure | Value | Goal | Detail |\n|---|---|---|---|"


def pt2(arguments: str) -> str:
    return f"{shlex.quote(os.environ['PT2'])} {arguments}"


def python(code: str) -> str:
    return f"{shlex.quote(sys.executable)} -W ignore -c {shlex.quote(code)}"


def output_of(command: str) -> str:
    return subprocess.run(command, shell=True, check=True, stdout=subprocess.PIPE, text=True).stdout


def report_of(arguments: str) -> Any:
    return json.loads(output_of(pt2(arguments + " --json")))


def medians_of(arguments: str) -> dict[str, Any]:
    """Each phase's aggregate row from a benchmark."""
    rows = report_of("benchmark " + arguments)["benchmarks"]
    return {row["run_name"]: row for row in rows if row["run_type"] == "aggregate"}


def seconds_of(work: Callable[[], object], runs: int = 1) -> float:
    samples = []
    for _ in range(runs):
        start = time.perf_counter()
        work()
        samples.append(time.perf_counter() - start)
    return statistics.median(samples)


def from_rest(command: str) -> float:
    """Times a command that may write the file `out`, with the disk idle at its start."""
    Path("out").unlink(missing_ok=True)
    os.sync()
    return seconds_of(lambda: output_of(command))


def in_turn(ours: str, theirs: str, rounds: int = 3) -> tuple[float, float]:
    """The median times of two commands that take turns, after one round that warms the cache. Ours runs last."""
    pairs = [(from_rest(theirs), from_rest(ours)) for _ in range(rounds + 1)][1:]
    return statistics.median(pair[1] for pair in pairs), statistics.median(pair[0] for pair in pairs)


def peak_megabytes(command: str) -> float:
    output_of(f"/usr/bin/time -f %M -o peak {command}")
    return int(Path("peak").read_text()) * 1024 / 1e6


def cost_of(line: str) -> tuple[float, float]:
    """The seconds of a pt2 command, as the best of two, and its peak megabytes."""
    command = f"exec >/dev/null 2>&1; /usr/bin/time -q -f %M -o peak {pt2(line)}"
    return min(from_rest(command) for _ in range(2)), int(Path("peak").read_text()) * 1024 / 1e6


def both(ours: float, theirs: float) -> str:
    return f"{ours * 1e3:.4g} ms against {theirs * 1e3:.4g} ms"
