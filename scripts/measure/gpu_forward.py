"""The steps of scripts/gpu-check that run a model through the libtorch plug-in."""

import os
import shlex
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import torch
from timing import Figure, Figures, medians_of, output_of, pt2, report_of, seconds_of
from workloads import Recommender, export, save_tensors

ROOT = Path(__file__).resolve().parents[2]


def plugin(_device: str) -> Figures:
    """Compiles the plug-in with g++ alone, since the machine may have no CMake."""
    root = Path(output_of(shlex.join([str(ROOT / "scripts/torch-root"), sys.executable])).strip())
    sources = sorted(ROOT.glob("lib/forward/plugin/*.cpp"))
    if (root / "lib/libstdc++.so.6").exists():
        Path("plugin.so.preload").write_text(str(root / "lib/libstdc++.so.6"))
    includes = [f"-I{root}/include", f"-I{os.environ['PT2KIT_BUNDLE']}/include"]
    libraries = [f"-L{root}/lib", f"-Wl,-rpath,{root}/lib,--no-as-needed", "-ltorch", "-ltorch_cpu", "-lc10"]

    def build() -> None:
        lines = [shlex.join(["g++", "-std=c++20", "-O2", "-fPIC", "-c", str(path), *includes]) for path in sources]
        with ThreadPoolExecutor(os.cpu_count()) as threads:
            list(threads.map(output_of, lines))
        output_of(
            shlex.join(["g++", "-shared", "-o", "plugin.so", *(f"{path.stem}.o" for path in sources), *libraries])
        )

    yield Figure("the plug-in compiled: seconds", seconds_of(build))


def recommender() -> tuple[Recommender, tuple[torch.Tensor, ...]]:
    """Also writes its archive and inputs, and a delta with the answer that it should give."""
    old, new, args = Recommender(), Recommender(), Recommender.inputs()
    export(old, args, "dlrm.pt2")
    save_tensors(new.state_dict(), "new.st")
    save_tensors({"0": new(*args)}, "expected.st")
    save_tensors({str(i): arg for i, arg in enumerate(args)}, "inputs.st")
    return old, args


def under_load(name: str, line: str) -> Figure:
    """Two callers, so that a thread that has made no CUDA call runs the model too."""
    flags = "--forward --inputs inputs.st --delta new.st --expect-outputs expected.st --atol 1e-3"
    phases = medians_of(f"{line} {flags} --concurrency 2 --repetitions 2")
    detail = f"outputs match; a swap pauses it for {phases['swap/pause']['real_time']:.2f} ms"
    return Figure(f"forward, {name}: ms", phases["forward"]["real_time"], detail)


def run(device: str) -> Figures:
    """The gate of the README: `pt2 run` passes a model that gives the expected answer, and fails a changed model."""
    recommender()
    line = f"run dlrm.pt2 --device {device} --inputs inputs.st --delta new.st"
    report = report_of(f"{line} --expect expected.st --atol 1e-3")
    yield Figure("pt2 run: failures of a model that gives PyTorch's answer", not report["passed"], at_most=0)
    gate = subprocess.run(pt2(f"{line} --against dlrm.pt2 --rtol 0.05"), shell=True, check=False)
    yield Figure("pt2 run --against: changed models that did not give status 1", gate.returncode != 1, at_most=0)


def exported(device: str) -> Figures:
    model, args = recommender()
    output_of(pt2(f"materialize dlrm.pt2 --device {device} -o moved.pt2"))
    answer = torch.export.load("moved.pt2").module()(*(arg.to(device) for arg in args))
    torch.testing.assert_close(answer.cpu(), model(*args), rtol=1e-3, atol=1e-3)
    yield under_load("exported", f"dlrm.pt2 --device {device}")
    yield under_load("tables on the host", f"dlrm.pt2 --device {device} --place bags=cpu")


def package(device: str) -> Figures:
    """The model's last bias has 4 bytes, so on a GPU, where constants are not padded, their layout shows."""
    model, args = recommender()
    program = torch.export.export(model.to(device), tuple(arg.to(device) for arg in args))
    settings = {"always_keep_tensor_constants": True}
    torch._inductor.aoti_compile_and_package(
        program, package_path=str(Path("code.pt2").resolve()), inductor_configs=settings
    )
    save_tensors({name: tensor.cpu() for name, tensor in model.state_dict().items()}, "old.st")
    output_of(pt2("diff code.pt2 old.st"))
    yield under_load("compiled", "code.pt2")
