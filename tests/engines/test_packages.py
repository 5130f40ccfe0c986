"""The pt2-serve of the wheel and of the tarball, with no other pt2kit on the path."""

import os
import shutil
import site
import subprocess
import sys
from pathlib import Path

import pt2kit
import pytest
from engine_models import PROMPT
from engine_server import Server

PACKAGES = Path(__file__).resolve().parents[2] / "build/packages"
pytestmark = pytest.mark.skipif(
    not os.environ.get("PT2KIT_TEST_CLONE"),
    reason="it needs the packages: run scripts/package, and set PT2KIT_TEST_CLONE=1",
)


def from_the_wheel():
    subprocess.run([sys.executable, "-m", "venv", "env"], check=True)
    subprocess.run(["env/bin/pip", "install", "--no-index", max(PACKAGES.glob("*.whl"))], check=True, env={})
    (next(Path("env").glob("lib/*/site-packages")) / "engine.pth").write_text(site.getsitepackages()[0])
    return "env/bin/pt2-serve"


def from_the_tarball():
    shutil.unpack_archive(max(PACKAGES.glob("*.tar.gz")), "unpacked")
    return next(Path("unpacked").glob("*/bin/pt2-serve"))


@pytest.mark.parametrize("install", [from_the_wheel, from_the_tarball])
def test_a_package_serves_a_channel_and_follows_it(engine, llama, install):
    pt2kit.publish("channel", llama.old, new_version="old")
    alone = {"PYTHONPATH": str(Path(__file__).parent / "standins")}
    with Server(engine, "channel", launcher=[install()], environment=alone) as server:
        server.wait_for_status("old")
        assert str(Path.cwd()) in Path(f"/proc/{server.process.pid}/maps").read_text()
        pt2kit.publish("channel", llama.new, new_version="new")
        server.wait_for_status("new")
        assert server.logprobs(PROMPT) == llama.answer
