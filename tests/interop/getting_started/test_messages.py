import os
import pty
import subprocess
from pathlib import Path

import pytest
import torch
from harness import FIXTURES, Scorer, archive, checkpoint, refuse, run, run_json


@pytest.mark.parametrize(
    ("line", "words"),
    [
        ("inpsect m.pt2", "unknown command 'inpsect'; did you mean inspect?"),
        ("apply_delta m.pt2", "did you mean apply-delta?"),
        ("frobnicate", "unknown command 'frobnicate'\n"),
        ("materialize m.pt2 --weight w.st", "unknown flag '--weight'; did you mean --weights?"),
        ("apply-delta m.pt2 d.st --inplace", "did you mean --in-place?"),
        ("verify m.pt2 n.pt2", "one argument too many: 'n.pt2'"),
        ("verify", "TARGET is required"),
        ("log channel", "'pt2 inspect CHANNEL' lists"),
        ("rollback channel", "--revert VERSION"),
        ("inspect Qwen/Qwen2.5-0.5B", "write hf://Qwen/Qwen2.5-0.5B"),
    ],
)
def test_a_mistyped_line_is_explained(line, words):
    refuse(line, words)


def test_a_trainers_output_folder_is_answered_with_its_last_checkpoint():
    for step in (9, 10):
        Path(f"run/checkpoint-{step}").mkdir(parents=True)
    refuse("publish channel run", "last checkpoint is run/checkpoint-10")


def test_help_is_a_command_too():
    assert run("help inspect").stdout == run("inspect --help").stdout and run("help").stdout == run("--help").stdout


def test_one_cause_is_said_once():
    text = " ".join(run(f"verify {FIXTURES}/demo/ranker.pt2", 1).stdout.split())
    assert "items.weight, hidden.weight, hidden.bias, score.weight, score.bias: " in text


@pytest.mark.parametrize(
    "line", ["extract old.pt2 --dtype half-float -o /dev/null/out", "inspect ../saved/branches.pt2 --graph"]
)
def test_long_lines_are_wrapped_on_a_terminal_alone(line):
    command = [os.environ["PT2"], *line.split()]
    piped = subprocess.run(command, cwd=FIXTURES / "v1", stdout=subprocess.PIPE, stderr=subprocess.STDOUT).stdout
    terminal, other_end = pty.openpty()
    with subprocess.Popen(command, cwd=FIXTURES / "v1", stdout=other_end, stderr=other_end):
        shown = b""
        while len(shown.split()) < len(piped.split()) or not shown.endswith(b"\n"):
            shown += os.read(terminal, 65536)
    assert shown.split() == piped.split()
    assert max(map(len, shown.decode().splitlines())) <= 100 < max(map(len, piped.splitlines()))


def test_each_failure_has_its_kind():
    model = archive(Scorer())
    checkpoint({"head.bias": model.head.bias}, "same.st", version="1")
    checkpoint({"head.bias": model.head.bias}, "late.st", base_version="5")
    checkpoint({f"other.{i}": torch.ones(1) for i in range(100)}, "other.st")
    Path("cut.pt2").write_bytes(Path("in.pt2").read_bytes()[:-100])
    Path("notes").write_text("some notes")
    kinds = {
        "apply-delta in.pt2 same.st": "usage",
        "inspect in.pt2 --nonsense": "usage",
        "verify in.pt2 --model absent": "not_found",
        "verify notes": "invalid",
        "extract cut.pt2 -o out": "damaged",
        "apply-delta in.pt2 other.st --dry-run": "refused",
        "apply-delta in.pt2 same.st late.st --dry-run": "wrong_base",
        "materialize in.pt2 --device cuda:99": "device",
    }
    assert {line: run_json(line, 2)["error"]["kind"] for line in kinds} == kinds
    assert len(run_json("apply-delta in.pt2 other.st --dry-run", 2)["error"]["faults"]) == 100
    assert len(refuse("apply-delta in.pt2 other.st --dry-run").splitlines()) <= 30
