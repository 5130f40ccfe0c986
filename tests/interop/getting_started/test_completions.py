"""Each shell is given a line and a tab on a terminal, as a user would."""

import os
import pty
import select
import subprocess
from pathlib import Path

import pytest

PREFIX = Path(os.environ["PT2"]).parents[1]
SHELLS = {
    "bash": (["bash", "--norc", "-i"], f"source {PREFIX}/share/bash-completion/completions/pt2"),
    "zsh": (["zsh", "-fi"], f"fpath+={PREFIX}/share/zsh/vendor-completions; autoload compinit; compinit -uD"),
    "fish": (["fish", "--no-config", "-i"], f"source {PREFIX}/share/fish/vendor_completions.d/pt2.fish"),
}
COMPLETED = {
    "apply-d": "apply-delta",
    "apply-delta x --in-p": "apply-delta x --in-place",
    "extract x --outp": "extract x --output",
    "extract x --dtype bf": "extract x --dtype bfloat16",
    "materialize --device cu": "materialize --device cuda",
    "inspect mod": "inspect model.pt2",
}


@pytest.mark.parametrize("shell", SHELLS)
def test_commands_flags_values_and_files_complete(shell):
    command, setup = SHELLS[shell]
    Path("model.pt2").touch()
    # Stands before the real command, to note each line that is run.
    Path("pt2").write_text(f'#!/bin/sh\ncase $* in *--help) exec {PREFIX}/bin/pt2 "$@";; esac\necho "$*" >>lines\n')
    Path("pt2").chmod(0o755)
    terminal, shell_end = pty.openpty()
    environment = {"PATH": f"{Path.cwd()}:{os.defpath}", "HOME": str(Path.cwd()), "TERM": "dumb"}
    process = subprocess.Popen(
        ["setsid", "-c", *command], stdin=shell_end, stdout=shell_end, stderr=shell_end, env=environment
    )
    keys = "".join([f"{setup}\n", *(f"pt2 {line}\t\n" for line in COMPLETED), "exit\n"])
    os.write(terminal, keys.encode())
    for _ in range(3000):
        if process.poll() is not None:
            break
        if select.select([terminal], [], [], 0.1)[0]:
            os.read(terminal, 65536)
    process.kill()
    assert Path("lines").read_text().splitlines() == list(COMPLETED.values())
