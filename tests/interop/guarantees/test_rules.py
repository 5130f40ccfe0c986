"""Each rule holds for every sink, whether it is reached by the command, from C++ or from Python."""

import os
import re
import shlex
import shutil
import subprocess
import warnings
from dataclasses import dataclass
from pathlib import Path

import pt2kit
import pytest
from harness import ROOT, folder_digest, output_of, run
from situations import ALONE, FILL, PATCH, PULL, SITUATIONS, WHOLE


@dataclass
class Sink:
    kind: str
    line: str | None  # None if the command has no such sink.
    call: object
    is_in_cpp: bool = True


T, S = "target", "source"
SINKS = {
    "new file": Sink(
        PATCH, "apply-delta target source -o out", lambda **o: pt2kit.apply_delta(T, S, output="out", **o)
    ),
    "in place": Sink(
        PATCH, "apply-delta target source --in-place", lambda **o: pt2kit.apply_delta(T, S, in_place=True, **o)
    ),
    "dry run": Sink(
        PATCH, "apply-delta target source --dry-run", lambda **o: pt2kit.apply_delta(T, S, dry_run=True, **o)
    ),
    "published delta": Sink(
        PATCH, "publish channel --delta source", lambda **o: pt2kit.Publisher("channel", **o).publish_delta(S)
    ),
    "live": Sink(
        PATCH, "benchmark target --delta source --repetitions 1", lambda **o: pt2kit.load(T).apply_delta(S, **o)
    ),
    "load": Sink(FILL, "materialize target --weights source", lambda **o: pt2kit.load(T, weights=S, **o)),
    "materialize": Sink(
        FILL, "materialize target --weights source -o out", lambda **o: pt2kit.materialize(T, "out", weights=S, **o)
    ),
    "pack": Sink(WHOLE, "make-delta target source -o out", lambda **o: pt2kit.make_delta(T, S, "out", **o)),
    "pack like": Sink(
        WHOLE, "make-delta target source --like target -o out", lambda **o: pt2kit.make_delta(T, S, "out", like=T, **o)
    ),
    "publish": Sink(WHOLE, "publish channel source", lambda **o: pt2kit.Publisher("channel", **o).publish(S)),
    "live pull": Sink(PULL, None, lambda **o: pt2kit.load(T).pull("other", **o)),
    "first publish": Sink(ALONE, "publish out source", lambda **o: pt2kit.publish("out", S, **o)),
    "load alone": Sink(ALONE, "materialize source", lambda **o: pt2kit.load(S, **o)),
    "extract": Sink(ALONE, "extract source -o out", lambda **o: pt2kit.extract(S, "out", **o), is_in_cpp=False),
}


@pytest.fixture(scope="session")
def cpp_program(tmp_path_factory):
    prefix, program = Path(os.environ["PT2"]).parents[1], tmp_path_factory.mktemp("sinks") / "sinks"
    flags = [f"-I{prefix}/include", f"-L{prefix}/lib", f"-Wl,-rpath,{prefix}/lib", "-lpt2kit"]
    output_of("g++", "-std=c++20", ROOT / "tests/interop/sinks.cpp", "-o", program, *flags)
    return program


def failure_of(*command):
    result = subprocess.run(command, capture_output=True, text=True, timeout=600)
    assert result.returncode in (0, 2), result.stderr
    return result.stderr if result.returncode else None


def by_command(name, lift, _):
    flags = [] if lift is None else ["--allow-nan"] if lift == "nan" else ["--allow", lift]
    return failure_of(os.environ["PT2"], *shlex.split(SINKS[name].line), *flags)


def by_cpp(name, lift, program):
    return failure_of(program, name, T, S, *([lift] if lift else []))


def by_python(name, lift, _):
    try:
        with warnings.catch_warnings(action="ignore"):
            SINKS[name].call(**{"allow_nan": True} if lift == "nan" else {"allow": lift})
    except pt2kit.Error as error:
        return str(error)
    return None


def advice_for(lift, way):
    if way is by_python:
        return "allow_nan=True" if lift == "nan" else f'allow="{lift}"'
    return "--allow-nan" if lift == "nan" else f"--allow {lift}"


def ways_to(sink):
    return [by_python, *([by_command] if sink.line else []), *([by_cpp] if sink.is_in_cpp else [])]


@pytest.mark.parametrize("name", SITUATIONS)
def test_a_rule_holds_everywhere_and_its_flag_lifts_it(name, cpp_program, tmp_path, monkeypatch):
    situation = SITUATIONS[name]
    Path("inputs").mkdir()
    monkeypatch.chdir("inputs")
    situation.write()
    run("publish channel target")
    if PULL in situation.sinks:
        run("publish other source --allow-nan")
    is_archive = Path(T).is_file() and Path(T).read_bytes().startswith(b"PK")
    sinks = [
        key
        for key, sink in SINKS.items()
        if {key, sink.kind} & situation.sinks and (is_archive or key != "materialize")
    ]
    assert sinks

    for sink, way in [(key, way) for key in sinks for way in ways_to(SINKS[key])]:
        where = f"{sink}, {way.__name__}"
        monkeypatch.chdir(shutil.copytree(tmp_path / "inputs", tmp_path / where))
        before = folder_digest()
        message = way(sink, None, cpp_program)
        assert message and all(word in " ".join(message.split()) for word in situation.words), f"{where}: {message}"
        assert folder_digest() == before, where
        assert "--ignore-unknown" not in message, where
        if situation.lift:
            assert advice_for(situation.lift, way) in " ".join(message.split()), where
            assert way(sink, situation.lift, cpp_program) is None, where


def test_the_manual_lists_every_check():
    known = run("extract absent -o out --allow everything", 2).stderr.split("expected one of")[1]
    listed = re.findall(r"^\| `([a-z-]+)` \|", (ROOT / "man/pt2-checks.7.md").read_text(), re.MULTILINE)
    assert sorted(listed) == re.findall(r"[a-z-]+", known.split("See 'pt2")[0])
