"""Compiled code checks nothing itself, so a wrong machine or input must be refused before it is loaded."""

import json
import platform
import struct

import pt2kit
import pytest
import safetensors.torch
import torch
from harness import checkpoint, compile_to, refuse, run, run_json, unzip, zip_up
from torch import nn


class Mixed(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv, self.table = nn.Conv2d(3, 4, 1), nn.Parameter(torch.randn(40, 40))

    def forward(self, image, *, half, whole):
        return self.conv(image), half.repeat(2, 1) @ (self.table.t() * 2) - whole


def inputs(rows):
    return {"0": torch.randn(2, 3, 5, 6), "whole": torch.randn(2 * rows, 40), "half": torch.randn(rows, 40)}


def answers(model, given):
    return list(model(given["0"], half=given["half"], whole=given["whole"]))


@pytest.fixture(scope="module")
def compiled(tmp_path_factory):
    model, given, rows = Mixed(), inputs(4), torch.export.Dim("rows", min=3, max=64)
    program = torch.export.export(
        model,
        (given["0"].contiguous(memory_format=torch.channels_last),),
        {"half": given["half"], "whole": given["whole"]},
        dynamic_shapes={"image": None, "half": {0: rows}, "whole": {0: 2 * rows}},
    )
    folder = tmp_path_factory.mktemp("compiled")
    torch.export.save(program, folder / "exported.pt2")
    compile_to(folder / "package.pt2", program, use_runtime_constant_folding=True)
    return model, folder / "package.pt2"


def saved_outputs():
    found = safetensors.torch.load_file("y.st")
    return [found["0"], found["1"]]


def test_inputs_are_given_in_the_order_and_the_layout_that_it_was_compiled_for(compiled):
    model, package = compiled
    given = inputs(5)
    torch.save(((given["0"],), {"whole": given["whole"], "half": given["half"]}), "x.pt")
    for file in (checkpoint(given), "x.pt"):
        run(f"run {package} --inputs {file} -o y.st")
        torch.testing.assert_close(saved_outputs(), answers(model, given))
    assert "only the outputs" in run(f"run {package} --inputs x.pt --against {package.parent}/exported.pt2").stderr


@pytest.mark.parametrize("command", ["run", "benchmark --forward"])
def test_inputs_that_do_not_fit(compiled, command):
    for wrong, words in [
        ({"0": torch.ones(2, 3, 5, 6).double()}, "expected float32"),
        ({"0": torch.ones(2, 3, 5)}, "[2, 3, 5, 6]"),
        ({"0": torch.ones(2, 3, 6, 5)}, "[2, 3, 5, 6]"),
        ({"whole": torch.ones(8, 40)}, "other sizes make"),
        (inputs(65), "past the largest"),
        (inputs(2), "below the smallest"),
    ]:
        refuse(f"{command} {compiled[1]} --inputs {checkpoint(inputs(5) | wrong)}", words)


def test_folded_constants_follow_a_delta_or_refuse_the_bind(compiled):
    package, new, given = compiled[1], Mixed(), inputs(3)
    run(f"run {package} --inputs {checkpoint(given, 'x.st')} --delta {checkpoint(new.state_dict())} -o y.st")
    torch.testing.assert_close(saved_outputs(), answers(new, given))
    with pytest.raises(pt2kit.Error, match="made from other weights"):
        pt2kit.bind(torch._inductor.aoti_load_package(str(package)), pt2kit.load(package), strict=False)


def with_metadata(**settings):
    return "metadata.json", lambda text: json.dumps(json.loads(text) | {f"AOTI_{k}": v for k, v in settings.items()})


EM_RISCV = 243


@pytest.mark.parametrize(
    ("suffix", "change", "words"),
    [
        (*with_metadata(MACHINE="ppc64le"), ["needs ppc64le", platform.machine()]),
        (*with_metadata(PLATFORM="win32"), ["needs win32"]),
        (*with_metadata(CPU_ISA="ZVECTOR"), ["ZVECTOR", "lacks vx"]),
        (*with_metadata(DEVICE_KEY="cuda", COMPUTE_CAPABILITY="35"), ["compute capability 3.5"]),
        (".so", lambda code: code[:18] + struct.pack("<H", EM_RISCV) + code[20:], ["needs riscv64"]),
        (".so", lambda code: code.replace(b"GLIBC_2.", b"GLIBC_9."), ["needs GLIBC_9.", "has GLIBC_2."]),
        (".so", lambda code: code.replace(b"GLIBCXX_3.4", b"GLIBCXX_3.9"), ["needs GLIBCXX_3.9", "libstdc++"]),
    ],
)
def test_a_package_for_another_machine(compiled, suffix, change, words):
    assert run_json(f"verify {compiled[1]} --host")["passed"]
    files = unzip(compiled[1])
    zip_up({name: change(data) if name.endswith(suffix) else data for name, data in files.items()}, "in.pt2")
    run("verify in.pt2")
    problems = " ".join(finding["problem"] for finding in run_json("verify in.pt2 --host", 1)["findings"])
    assert all(word in problems for word in words), problems
    refuse(f"run in.pt2 --inputs {checkpoint(inputs(3))}", "cannot run", *words)
