"""Every cell of the table in man/pt2.1.md: each command on each kind of file, with the result run by PyTorch."""

import os
import re
import shutil
import subprocess
import zipfile
from pathlib import Path

import pytest
import safetensors.torch
import torch
from harness import (
    FIXTURES,
    ROOT,
    TOKENS,
    Scorer,
    archive,
    assert_weights,
    checkpoint,
    compile_to,
    described,
    program_of,
    refuse,
    run,
    run_json,
    unzip,
    zip_up,
)
from torch.export.pt2_archive._package import load_pt2

HOMES = {
    "library": {},
    "appended": {"force_mmap_weights": True},
    "blob": {"package_constants_in_so": False, "package_constants_on_disk_format": "binary_blob"},
    "pickles": {"package_constants_in_so": False, "package_constants_on_disk_format": "pickle_weights"},
    "library,pickles": {"package_constants_on_disk_format": "pickle_weights"},
}
COLUMNS = {
    "2.9+": ["current", "2.9"],
    "unzipped": ["folder", "deflated"],
    "2.6-2.8": ["2.6", "2.7", "2.8"],
    "package": list(HOMES),
    "safetensors": ["safetensors"],
    "torch.save": ["torch.save"],
}


def table_column(title):
    rows = [
        [cell.strip(" `") for cell in line.split("|")[1:-1]]
        for line in (ROOT / "man/pt2.1.md").read_text().splitlines()
        if line.startswith("|")
    ]
    header = next(row for row in rows if title in row)
    return {
        row[0]: row[header.index(title)] == "yes" for row in rows[rows.index(header) + 2 :] if len(row) == len(header)
    }


def make_input(kind):
    """Writes in.pt2, and returns the name and the values of its embedding table, and the model if it was made here."""
    if kind[0] == "2":
        shutil.copy(FIXTURES / f"older/torch-{kind}.pt2", "in.pt2")
        return (
            "words.weight",
            safetensors.torch.load_file(FIXTURES / f"older/torch-{kind}.safetensors")["words.weight"],
            None,
        )
    model = archive(Scorer(), "plain.pt2")
    if kind in HOMES:
        compile_to("in.pt2", torch.export.export(model, (TOKENS,)), **HOMES[kind])
    elif kind == "folder":
        shutil.unpack_archive("plain.pt2", "in.pt2", "zip")
    elif kind == "deflated":
        zip_up(unzip("plain.pt2"), "in.pt2", compression=zipfile.ZIP_DEFLATED)
    elif kind == "safetensors":
        checkpoint(model.state_dict(), "in.pt2")
    elif kind == "torch.save":
        torch.save(model.state_dict(), "in.pt2")
    else:
        shutil.copy("plain.pt2", "in.pt2")
    return "table.weight", model.table.weight.detach().clone(), model


@pytest.mark.parametrize(("column", "kind"), [(column, kind) for column, kinds in COLUMNS.items() for kind in kinds])
def test_each_command(column, kind):
    name, table, model = make_input(kind)
    new = table.clone()
    new[[4, 1]] = 0.5
    checkpoint({name: new}, "whole.st")
    checkpoint({f"{name}.rows": torch.tensor([4, 1]), f"{name}.values": new[[4, 1]].double()}, "rows.st")
    checkpoint({"0": TOKENS}, "inputs.st")

    def has_new_table(path):
        if column == "safetensors":
            return torch.equal(safetensors.torch.load(Path(path).read_bytes())[name], new)
        if kind not in HOMES:
            assert_weights(path, {name: new})
            return program_of(path).module()(TOKENS).shape == (3, 12)
        model.table.weight.data = new
        assert zipfile.ZipFile(path).testzip() is None
        for from_disk in {location == "pickles" for location in kind.split(",")}:
            torch.testing.assert_close(
                load_pt2(path, load_weights_from_disk=from_disk).aoti_runners["model"](TOKENS), model(TOKENS)
            )
        return run(f"verify {path}").returncode == 0

    def applies_to_plain_copy():
        target = "plain.pt2" if column == "torch.save" else "in.pt2"
        return run(f"apply-delta {target} packed.st -o out.pt2") and has_new_table("out.pt2")

    def times_the_two_rows():
        rows = run_json("benchmark in.pt2 --delta rows.st --repetitions 1")["benchmarks"]
        sizes = {row["name"]: round(row.get("bytes_per_second", 0) * row["real_time"] / 1000) for row in rows}
        return sizes["materialize"] > table.nbytes >= sizes["delta/commit"] >= new[[4, 1]].nbytes

    def comes_back():
        return run("materialize out.pt2 -o out.pt2") and run("diff out.pt2 in.pt2") and program_of("out.pt2")

    masks = "--allow-masks" if model is None else ""  # The older archives return masked scores.
    cells = {
        "inspect": (
            "inspect in.pt2 --graph",
            lambda: described("in.pt2", "--stats")[name]["stats"]["max"] == table.max(),
        ),
        "verify": ("verify in.pt2 --strict", lambda: bool(run_json("verify in.pt2")["libraries"]) == (kind in HOMES)),
        "extract": (
            "extract in.pt2 -o w.safetensors",
            lambda: torch.equal(safetensors.torch.load_file("w.safetensors")[name], table),
        ),
        "diff": ("diff in.pt2 w.safetensors", lambda: run(f"diff in.pt2 whole.st --only {name}", 1)),
        "make-delta": (f"make-delta in.pt2 whole.st --only {name} -o packed.st", applies_to_plain_copy),
        "apply-delta -o": ("apply-delta in.pt2 rows.st -o out.pt2", lambda: has_new_table("out.pt2")),
        "materialize -o": ("materialize in.pt2 --weights whole.st -o out.pt2", lambda: has_new_table("out.pt2")),
        "materialize -o --device": (
            "materialize in.pt2 --device cuda -o out.pt2",
            lambda: run("materialize out.pt2 --device cpu -o out.pt2") and comes_back(),
        ),
        "materialize": (
            "materialize in.pt2",
            lambda: run_json("materialize in.pt2")["bytes_by_device"]["cpu"] > table.nbytes,
        ),
        "externalize": (f"externalize in.pt2 --match {name} -o out.pt2", comes_back),
        "run": (f"run in.pt2 --delta rows.st --inputs inputs.st -o y.st {masks}", lambda: answers_like_patched()),
        "benchmark": ("benchmark in.pt2 --delta rows.st --repetitions 1", times_the_two_rows),
        "benchmark --forward": (
            "benchmark in.pt2 --forward --delta rows.st --inputs inputs.st --repetitions 1 --save-outputs y.st",
            lambda: answers_like_patched(),
        ),
        "apply-delta --in-place": ("apply-delta in.pt2 rows.st --in-place", lambda: has_new_table("in.pt2")),
    }

    def answers_like_patched():
        run("apply-delta in.pt2 rows.st -o out.pt2")
        expected = model(TOKENS) if kind in HOMES else program_of("out.pt2").module()(TOKENS)
        return torch.allclose(safetensors.torch.load_file("y.st")["0"], expected, atol=1e-5)

    supported = table_column(column)
    assert supported.keys() == cells.keys()
    for command, (line, is_right) in cells.items():
        if supported[command]:
            assert run(line) and is_right(), command
        else:
            refuse(line, "in.pt2")
    if kind in HOMES:
        assert sorted(run_json("inspect in.pt2")["models"][0]["compiled"]["weight_homes"]) == sorted(kind.split(","))


def test_a_package_beside_its_program_changes_in_both_and_inlined_weights_are_refused():
    model = Scorer()
    model.head = torch.nn.Sequential(torch.nn.Linear(16, 4), torch.nn.Linear(4, 12))
    program = archive(model, "plain.pt2") and torch.export.export(model, (TOKENS,))
    compile_to("code.pt2", program, keep_small=False)
    zip_up(unzip("plain.pt2") | unzip("code.pt2"), "in.pt2")
    model.table.reset_parameters()
    run(f"apply-delta in.pt2 {checkpoint(model.state_dict())} --dry-run")  # The inlined bias has not changed.
    changed = model.state_dict() | {"head.0.bias": torch.ones(4)}
    checkpoint(changed)
    for path in ("in.pt2", "code.pt2"):
        refuse(
            f"apply-delta {path} new.safetensors --ignore-unknown -o out.pt2",
            "head.0.bias",
            "always_keep_tensor_constants",
        )
        refuse(f"materialize {path} --weights new.safetensors -o out.pt2", "head.0.bias")
    run("apply-delta in.pt2 new.safetensors --exclude head.0.bias -o out.pt2")
    both = load_pt2("out.pt2")
    for runner in (both.aoti_runners["model"], both.exported_programs["model"].module()):
        torch.testing.assert_close(runner(TOKENS), model(TOKENS))
    files = unzip("code.pt2")
    source = next(name for name in files if name.endswith("wrapper.cpp"))
    zip_up(files | {source: files[source].replace(b"data_size = 1280", b"data_size = 1344")}, "bad.pt2")
    refuse("apply-delta bad.pt2 new.safetensors -o out.pt2", "do not add up")


class SaysCuda(torch.Tensor):
    is_cuda = True


@pytest.mark.parametrize("kind", ["library", "appended", "blob"])
def test_constants_that_are_all_on_cuda_follow_each_other_with_no_padding(kind, monkeypatch):
    """PyTorch lays them out itself, from CPU tensors that say they are on CUDA."""
    from torch._inductor.graph import GraphLowering

    original = GraphLowering.get_original_value_of_constant
    monkeypatch.setattr(
        GraphLowering, "get_original_value_of_constant", lambda *args: original(*args).as_subclass(SaysCuda)
    )
    old, new = (torch.nn.Sequential(torch.nn.Embedding(11, 3), torch.nn.Linear(3, 5)) for _ in range(2))
    with torch._inductor.config.patch(force_disable_caches=True):
        compile_to("in.pt2", torch.export.export(old, (TOKENS,)), **HOMES[kind])
    source = next(text for name, text in unzip("in.pt2").items() if name.endswith("wrapper.cpp"))
    assert re.findall(rb"data_size = (\d+)", source) == [b"132", b"60", b"20"]
    run(f"diff in.pt2 {checkpoint(old.state_dict(), 'old.st')}")
    run(f"apply-delta in.pt2 {checkpoint(new.state_dict())} -o out.pt2")
    torch.testing.assert_close(load_pt2("out.pt2").aoti_runners["model"](TOKENS), new(TOKENS))


OLD_PACKAGE = """
import os, subprocess, sys, torch
from safetensors.torch import save_file
from torch.export.pt2_archive._package import load_pt2
model, x = torch.nn.Linear(20, 10), torch.randn(2, 20)
for settings in ({}, {"force_mmap_weights": True}, {"package_constants_in_so": False, "package_constants_on_disk": True}):
    configs = {"aot_inductor." + key: value for key, value in settings.items()}
    torch._inductor.aoti_compile_and_package(torch.export.export(model, (x,)), package_path=os.path.abspath("in.pt2"), inductor_configs=configs)
    model.reset_parameters()
    save_file(model.state_dict(), "new.st")
    subprocess.run([sys.argv[1], "apply-delta", "in.pt2", "new.st", "-o", "out.pt2"], check=True)
    runner = load_pt2("out.pt2", load_weights_from_disk="package_constants_on_disk" in settings).aoti_runners["model"]
    torch.testing.assert_close(runner(x), model(x))
"""


def older_python(version):
    prefix = subprocess.run(
        [ROOT / "scripts/python-env", version], check=True, stdout=subprocess.PIPE, text=True
    ).stdout
    return Path(prefix.strip()) / "bin/python"


def test_packages_compiled_by_pytorch_2_9_run_there_once_patched():
    subprocess.run([older_python("2.9.1"), "-c", OLD_PACKAGE, os.environ["PT2"]], check=True)


@pytest.mark.parametrize("version", ["2.6.0", "2.7.1", "2.8.0", "2.9.1"])
def test_a_patched_archive_loads_in_the_version_that_wrote_it(version):
    if version != "2.9.1" and not os.environ.get("PT2KIT_TEST_OLDER"):
        pytest.skip("each older PyTorch is a 2 GB installation; set PT2KIT_TEST_OLDER=1 to run this")
    shutil.copy(FIXTURES / f"older/torch-{version[:3]}.pt2", "in.pt2")
    run(f"apply-delta in.pt2 {checkpoint({'tags.bias': torch.ones(12)}, version='1')} -o out.pt2")
    run("apply-delta in.pt2 new.safetensors --in-place")
    script = (
        "import torch\nfor p in ('in.pt2', 'out.pt2'): assert torch.export.load(p).state_dict['tags.bias'].sum() == 12"
    )
    subprocess.run([older_python(version), "-c", script], check=True)
