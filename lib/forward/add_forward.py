#!/usr/bin/env python3
"""Builds the libtorch plug-in that `pt2 run` and `pt2 benchmark --forward` need, and installs it beside libpt2kit.

It is built for the PyTorch of the Python that runs this, with $CXX or else c++. Run it again after upgrading either.
"""

import argparse
import importlib.util
import os
import shlex
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

PREFIX = Path(__file__).resolve().parents[1]


def torch_root() -> Path:
    """conda keeps libtorch in the environment, and pip inside the package."""
    package = importlib.util.find_spec("torch")
    if package is None or package.origin is None:
        sys.exit(f"pt2-add-forward: {sys.executable} has no PyTorch; run it with a Python that has")
    folder = Path(package.origin).parent
    return next((root for root in folder.parents[3:4] if (root / "lib/libtorch.so").exists()), folder)


def runtime_to_preload(compiler: list[str], libraries: Path) -> str:
    """The C++ runtime beside libtorch, if that is newer than the compiler's."""
    ours = subprocess.check_output([*compiler, "-print-file-name=libstdc++.so.6"], text=True).strip()
    theirs = (libraries / "libstdc++.so.6").resolve()
    versions = [[int(part) for part in path.name.split(".")[2:]] for path in (theirs, Path(ours).resolve())]
    return str(theirs) if versions[0] > versions[1] else ""


def build(compiler: list[str], root: Path, plugin: Path) -> None:
    source, libraries = PREFIX / "share/pt2kit/forward", root / "lib"
    flags = ["-std=c++20", "-O2", "-DNDEBUG", "-shared", "-fPIC", "-fvisibility=hidden", f"-I{source}"]
    flags += ["-isystem", str(source / "include"), "-isystem", str(root / "include"), f"-L{libraries}"]
    # libtorch itself has no symbol that we use, and is what brings in the CUDA kernels.
    links = ["-Xlinker", f"-rpath={libraries}", "-Wl,--no-as-needed", "-ltorch", "-ltorch_cpu", "-lc10", "-ldl"]
    # One translation unit, because libtorch's headers take far longer to compile than this code does.
    unit = "".join(f'#include "{file.name}"\n' for file in sorted(source.glob("*.cpp")))
    with tempfile.TemporaryDirectory(dir=plugin.parent) as folder:
        made = Path(folder, plugin.name)
        subprocess.run([*compiler, *flags, "-xc++", "-", "-o", made, *links], input=unit, text=True, check=True)
        Path(f"{plugin}.preload").write_text(runtime_to_preload(compiler, libraries))
        made.replace(plugin)


def main() -> None:
    argparse.ArgumentParser(prog="pt2-add-forward", description=__doc__).parse_args()
    compiler, root = shlex.split(os.environ.get("CXX") or "c++"), torch_root()
    if shutil.which(compiler[0]) is None:
        sys.exit(f"pt2-add-forward: there is no {compiler[0]}; install g++ 12 or later, or name a compiler in CXX")
    library = next(path for folder in ("lib*", "lib/*-linux-*") for path in PREFIX.glob(f"{folder}/libpt2kit.so.1"))
    plugin = Path(os.environ.get("PT2KIT_FORWARD_PLUGIN") or library.with_name("libpt2kit_forward.so")).absolute()
    print(f"Building {plugin} for the PyTorch in {root}, which takes a minute or two", flush=True)
    try:
        build(compiler, root, plugin)
    except OSError as error:
        sys.exit(f"pt2-add-forward: {error}; PT2KIT_FORWARD_PLUGIN may name another place for it")
    except subprocess.CalledProcessError:
        sys.exit("pt2-add-forward: the compiler failed; 'man pt2-run' has the versions that are supported")


if __name__ == "__main__":
    main()
