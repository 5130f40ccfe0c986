import json
import os
import re
import shutil
import subprocess
import sys
import textwrap
from pathlib import Path

import pt2kit
import pytest
import tomllib
from guides import blocks_of
from harness import COMMANDS, FIXTURES, ROOT, TOKENS, Scorer, archive, checkpoint, run, run_json


@pytest.mark.parametrize("command", COMMANDS)
def test_each_page_is_installed_and_its_examples_run(command):
    binary = Path(os.environ["PT2"])
    assert (binary.parents[1] / f"share/man/man1/pt2-{command}.1").exists()
    shutil.copytree(FIXTURES / "demo", ".", dirs_exist_ok=True)
    run("materialize ranker.pt2 --weights checkpoint.safetensors --inputs inputs.safetensors -o ready.pt2")
    run("apply-delta ready.pt2 step_1.safetensors -o patched.pt2")
    examples = re.search(r"# EXAMPLES\n\n```sh\n(.*?)```", (ROOT / f"man/pt2-{command}.1.md").read_text(), re.DOTALL)[1]
    subprocess.run(
        ["bash", "-ec", examples], check=True, env=os.environ | {"PATH": f"{binary.parent}:{os.environ['PATH']}"}
    )
    assert max(map(len, run(f"{command} --help").stdout.splitlines())) <= 100


def test_the_gate_for_ci_passes_a_small_step_and_stops_a_large_one():
    page = (ROOT / "man/pt2-run.1.md").read_text()
    script = textwrap.dedent(re.search(r"- run: \|\n(.*?)\n    - ", page, re.DOTALL)[1])
    settings = {"CHANNEL": "channel", "DEVICE": "cpu", "GITHUB_STEP_SUMMARY": "summary"}
    settings["PATH"] = f"{Path(os.environ['PT2']).parent}:{os.environ['PATH']}"
    weight = archive(Scorer()).head.weight
    checkpoint({"tokens": TOKENS}, "inputs.safetensors")
    run("publish channel in.pt2")
    run("tag channel stable 1")
    for factor, status, verdict in ((1.01, 0, "passed"), (2, 1, "failed"), (2.01, 1, "failed")):
        run(f"publish channel --delta {checkpoint({'head.weight': weight * factor})}")
        assert subprocess.run(["bash", "-ec", script], env=os.environ | settings).returncode == status
        assert f"**next.pt2 {verdict}" in Path("summary").read_text()
        assert run_json("inspect channel")["tags"] == {"stable": "2"}
    assert "divergence is in head" in Path("gate.html").read_text()


def test_the_guide_to_archives_runs_from_top_to_bottom():
    path = os.pathsep.join([str(Path(os.environ["PT2"]).parent), str(Path(sys.executable).parent), os.environ["PATH"]])
    # A test must not fail because a busy machine is slow.
    for _, block in blocks_of("pt2-archives.7.md", {"--max-regression 10": "--max-regression 1000000"}):
        subprocess.run(["bash", "-ec", block], check=True, env=os.environ | {"PATH": path})
    assert json.loads(Path("baseline.json").read_text())["benchmarks"]


def test_the_help_the_manual_and_the_packages_have_one_description_and_one_version():
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    texts = [
        run("--help").stdout,
        pt2kit.__doc__,
        *((ROOT / name).read_text() for name in ("README.md", "man/pt2.1.md")),
    ]
    assert all(project["description"].lower() in text[:200].lower() for text in texts)
    assert run("--version").stdout.split()[1] == pt2kit.__version__ == project["version"]


def without_figures(text):
    """Times, sizes and versions differ from one machine to another."""
    return re.sub(r"\b\d[\d.,e+-]*( [kMµm]?[Bs]\b)?", "N", text).split()


def test_each_example_of_the_readme_gives_the_output_that_it_shows():
    shutil.copytree(FIXTURES / "demo", ".", dirs_exist_ok=True)
    names, commands = {}, 0
    for language, block in re.findall(r"```(python|console)\n(.*?)```", (ROOT / "README.md").read_text(), re.DOTALL):
        if language == "python":
            exec(block, names)
        for line, shown in re.findall(r"^\$ pt2 (.*)\n((?:(?!\$ ).*\n)*)", block, re.MULTILINE):
            result = run(line, 2 if "pt2: error" in shown else 1 if "failed" in shown else 0)
            assert without_figures(result.stderr + result.stdout) == without_figures(shown)
            commands += 1
    assert commands == 4 and names["weights"].version == "2"
