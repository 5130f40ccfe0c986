"""The .deb, the tarball, the wheel and a clone each do the main job away from the checkout."""

import json
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from harness import FIXTURES, ROOT, assert_weights, output_of
from safetensors.torch import load_file

slow = pytest.mark.skipif(
    not os.environ.get("PT2KIT_TEST_CLONE"), reason="it compiles pt2kit again; set PT2KIT_TEST_CLONE=1"
)


@pytest.fixture(scope="module")
def packages(tmp_path_factory):
    folder = tmp_path_factory.mktemp("packages")
    output_of("cpack", "--config", ROOT / "build/release/CPackConfig.cmake", "-B", folder)
    return folder


@pytest.fixture(scope="module")
def portable():
    output_of(ROOT / "scripts/package-portable")
    return ROOT / "build/packages"


@pytest.fixture(params=["deb", pytest.param("tarball", marks=slow)])
def prefix(request):
    if request.param == "deb":
        output_of("dpkg-deb", "--extract", next(request.getfixturevalue("packages").glob("*.deb")), "unpacked")
    else:
        shutil.unpack_archive(next(request.getfixturevalue("portable").glob("*.tar.gz")), "unpacked")
    return next(Path("unpacked").iterdir()).rename("moved").resolve()


def check_main_job(pt2):
    shutil.copytree(FIXTURES / "demo", ".", dirs_exist_ok=True)
    output_of(pt2, *["materialize", "ranker.pt2", "--weights", "checkpoint.safetensors", "-o", "ready.pt2"], env={})
    output_of(pt2, "apply-delta", "ready.pt2", "step_1.safetensors", "--in-place", env={})
    expected, step = load_file("checkpoint.safetensors"), load_file("step_1.safetensors")
    expected["items.weight"][step["items.weight.rows"]] = step["items.weight.values"]
    expected["score.bias"] = step["score.bias"]
    assert_weights("ready.pt2", {name: tensor.bfloat16() for name, tensor in expected.items()})


def test_a_package_does_the_main_job_from_anywhere(prefix):
    check_main_job(prefix / "bin/pt2")
    assert f"libpt2kit.so.1 => {prefix}/" in output_of("ldd", prefix / "bin/pt2", env={"PATH": os.defpath})
    for path in ("man/man1/pt2.1", "man/man5/pt2-formats.5", "doc/pt2kit/copyright", "pt2kit/forward/CMakeLists.txt"):
        assert (prefix / "share" / path).is_file()
    assert not list(prefix.glob("lib/*forward*"))
    code = "import pt2kit; print(len(pt2kit.load('ready.pt2')))"
    assert output_of(sys.executable, "-c", code, env={"PYTHONPATH": prefix / "lib/python3/dist-packages"}) == "5\n"
    launcher = [sys.executable, "-c", "from pt2kit._launcher import main; main()", "verify", "ready.pt2", "--json"]
    assert json.loads(output_of(*launcher, env={"PYTHONPATH": prefix / "lib/python3/dist-packages"}))

    serve = subprocess.run([prefix / "bin/pt2-serve", "--help"], env={"PATH": os.environ["PATH"]}, capture_output=True)
    assert b"CHANNEL[@TAG]" in serve.stdout
    code = "import importlib.metadata as m; print(*m.entry_points(group='vllm.general_plugins').names)"
    assert output_of(sys.executable, "-c", code, env={"PYTHONPATH": prefix / "lib/python3/dist-packages"}) == "pt2kit\n"

    search = os.environ | {"PKG_CONFIG_PATH": str(prefix / "lib/pkgconfig")}
    version = output_of("pkg-config", "--modversion", "pt2kit", env=search)
    assert output_of(prefix / "bin/pt2", "--version") == f"pt2 {version}"
    assert f'version = "{version.strip()}"' in (ROOT / "pyproject.toml").read_text()
    flags = output_of("pkg-config", "--cflags", "--libs", "pt2kit", env=search).split()
    output_of("cc", ROOT / "tests/examples/serve.c", "-o", "serve", *flags, f"-Wl,-rpath,{prefix}/lib")
    assert output_of("./serve", "ranker.pt2", "checkpoint.safetensors", "step_1.safetensors").startswith("version 1")
    Path("CMakeLists.txt").write_text(
        f"cmake_minimum_required(VERSION 3.22)\nproject(user C)\nfind_package(pt2kit 0.1 REQUIRED)\n"
        f"add_executable(serve {ROOT}/tests/examples/serve.c)\ntarget_link_libraries(serve pt2kit::pt2kit)\n"
    )
    output_of("cmake", "-B", "made", f"-DCMAKE_PREFIX_PATH={prefix}")
    output_of("cmake", "--build", "made")


def test_the_deb_names_its_dependencies(packages):
    depends = output_of("dpkg-deb", "--field", next(packages.glob("*.deb")), "Depends")
    assert "libzip" in depends and "libzstd" in depends and "cuda" not in depends and "torch" not in depends


@slow
def test_the_tarball_runs_on_glibc_2_28_and_has_the_licences_of_what_it_carries(portable):
    shutil.unpack_archive(next(portable.glob("*.tar.gz")), "unpacked")
    prefix, tools = next(Path("unpacked").resolve().iterdir()), Path(output_of(ROOT / "scripts/portable-env").strip())
    glibc = next(tools.glob("*/sysroot/lib64"))
    Path("old").write_text(
        f'#!/bin/sh\nexec {glibc}/ld-2.28.so --library-path {glibc}:{tools}/lib {prefix}/bin/pt2 "$@"'
    )
    Path("old").chmod(0o755)
    check_main_job("./old")
    owners = {}
    for record in tools.glob("conda-meta/*.json"):
        package = json.loads(record.read_text())
        owners |= {Path(file).name: f"{package['name']}-{package['version']}" for file in package["files"]}
    carried = [re.sub(r"-[0-9a-f]{8}\.so", ".so", path.name) for path in prefix.glob("lib/lib*-*.so*")]
    assert len(carried) > 10
    assert {owners[name] for name in carried} <= set(os.listdir(prefix / "share/doc/pt2kit/licences"))


@slow
def test_the_wheel_names_the_command_that_lets_it_run_a_model(portable):
    output_of(sys.executable, "-m", "venv", "--system-site-packages", "env")
    alone = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
    output_of("env/bin/pip", "install", "--no-index", next(portable.glob("*.whl")), env=alone)
    check_main_job("env/bin/pt2")
    line = ["env/bin/pt2", "run", "ready.pt2", "--inputs", "inputs.safetensors"]
    assert "Run pt2-add-forward" in subprocess.run(line, env=alone, capture_output=True, text=True).stderr
    output_of("env/bin/pt2-add-forward", env=alone)
    assert "ready.pt2 passed" in output_of(*line, env=alone)


@slow
def test_a_clone_does_the_main_job():
    output_of("git", "clone", "-q", f"file://{ROOT}", "clone")
    assert "patched.pt2 passed" in output_of("clone/scripts/demo")
    Path("clone/build/install").rename("moved")
    shutil.rmtree("clone")
    check_main_job("moved/bin/pt2")


@slow
@pytest.mark.parametrize("origin", ["clone", "wheel", "git URL"])
def test_pip_installs_the_package_and_the_command(origin):
    output_of(sys.executable, "-m", "venv", "env")
    output_of("git", "clone", "-q", ROOT, "clone")
    source = f"git+file://{ROOT}" if origin == "git URL" else "./clone"
    alone = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
    if origin == "wheel":
        output_of("env/bin/pip", "wheel", source, env=alone)
        source = next(Path().glob("*.whl"))
    output_of("env/bin/pip", "install", source, env=alone)
    check_main_job("env/bin/pt2")
    assert output_of("env/bin/python", "-I", "-c", "import pt2kit; print(len(pt2kit.load('ready.pt2')))") == "5\n"
