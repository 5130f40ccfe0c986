import json
import os
import shutil
import subprocess
import zipfile
from pathlib import Path

import pytest
import torch
from harness import (
    TOKENS,
    Bag,
    Scorer,
    archive,
    bits,
    checkpoint,
    described,
    refuse,
    run,
    run_json,
    skeleton,
    unzip,
    weights_of,
    zip_up,
)
from torch import nn
from torch._export.serde.serialize import _TORCH_TO_SERIALIZE_DTYPE


def test_every_dtype_of_the_schema_is_listed_and_copied():
    def random_tensors():
        noise = torch.randint(0, 2, (3, 32), dtype=torch.uint8)
        return {"t_" + str(dtype)[6:]: noise.clone().view(dtype) for dtype in _TORCH_TO_SERIALIZE_DTYPE}

    archive(Bag(random_tensors()))
    new = archive(Bag(random_tensors()), "new.pt2").state_dict()
    assert {name: "t_" + tensor["dtype"] for name, tensor in described("in.pt2").items()} == {
        name: name for name in new
    }
    run("apply-delta in.pt2 new.pt2 -o out.pt2")
    found = weights_of("out.pt2")
    assert all(bits(found[name]) == bits(tensor) for name, tensor in new.items())


def test_statistics_cover_the_logical_elements_of_any_view():
    storage = torch.randn(700, 900)
    storage[5, 5] = 0
    views = {
        "plain": storage.bfloat16(),
        "turned": storage.t(),
        "gaps": storage[1::3, 2:-7:2],
        "spread": storage[4].expand(5, 900),
        "far": storage.double() + 1e9,
        "tiny": storage[0, :9].to(torch.float8_e5m2),
        "flags": storage > 1,
        "whole": (storage * 50).to(torch.int16),
    }
    archive(Bag(views))
    for name, tensor in described("in.pt2", "--stats").items():
        values, stats = views[name].double(), tensor["stats"]
        assert (stats["min"], stats["max"], stats["zeros"]) == (values.min(), values.max(), (values == 0).sum())
        assert (stats["mean"], stats["std"]) == pytest.approx((values.mean().item(), values.std().item()), rel=1e-7)
        edges, sizes = stats["histogram"]["edges"], values.abs()[values != 0]
        assert stats["histogram"]["counts"] == [
            ((sizes >= a) & (sizes < b)).sum() for a, b in zip(edges, edges[1:], strict=False)
        ]
    assert (
        run("inspect in.pt2 --stats --json --threads 1").stdout
        == run("inspect in.pt2 --stats --json --threads 5").stdout
    )


def test_finite_figures_stand_beside_the_others_and_integers_stay_exact():
    archive(Bag({"mixed": torch.tensor([1, -torch.inf, 3, torch.inf]), "ids": torch.tensor([2**62 + 1, -(2**62) - 1])}))
    found = {name: tensor["stats"] for name, tensor in described("in.pt2", "--stats").items()}
    assert [found["mixed"][key] for key in ("min", "max", "mean", "finite_min", "finite_mean")] == [
        "-inf",
        "inf",
        "nan",
        1,
        2,
    ]
    assert (found["ids"]["min"], found["ids"]["max"]) == (-(2**62) - 1, 2**62 + 1)


def test_the_first_screen_and_the_graph():
    class Branching(Scorer):
        def forward(self, tokens):
            return torch.cond(tokens.sum() > 3, torch.sin, torch.cos, (super().forward(tokens),))

    archive(Branching(), dynamic_shapes=({0: torch.export.Dim("batch", max=64)},))
    text = run("inspect in.pt2 --graph").stdout
    symbol = run_json("inspect in.pt2")["models"][0]["inputs"][0]["shape"][0]
    for part in (
        f"tokens: int64 [{symbol}] on cpu",
        f"float32 [{symbol}, 12]",
        f"{symbol} <= 64",
        "subgraph true_graph_0",
        "= aten.sin.default(",
    ):
        assert part in text
    assert run_json("inspect in.pt2")["models"][0]["operators"]["aten.cos.default"] == 1
    skeleton(Scorer)
    assert "3 placeholders: table.weight" in run("inspect in.pt2").stdout
    assert list(described("in.pt2", "--only 'head.*' --exclude '*.bias'")) == ["head.weight"]


def test_names_stay_text_and_tables_fit():
    name = "evil\x1b[2J\n\u202e|é"
    model = Bag({name: torch.ones(2)})
    model.add_module("m" * 70, nn.Linear(3, 3))
    checkpoint(model.state_dict())
    text = run("inspect new.safetensors --tensors --stats").stdout
    assert "evil\\x1b[2J\\x0a\\u202e|é" in text and "\x1b" not in text
    assert max(map(len, text.splitlines())) <= 100
    assert name in described("new.safetensors")


@pytest.mark.parametrize("way", ["finder", "from inside", "zip64", "folder", "backslashes"])
def test_an_archive_however_it_was_zipped(way):
    archive(Scorer())
    files, source = unzip("in.pt2"), "odd.zip"
    if way == "finder":
        litter = {"__MACOSX/in/._models": b"x", "in/models/.DS_Store": b"x", "in/models/": b""}
        zip_up({f"in/{name}": content for name, content in files.items()} | litter, source, "", zipfile.ZIP_DEFLATED)
    elif way == "backslashes":
        zip_up({name.replace("/", "\\"): content for name, content in files.items()}, source, "in\\")
    elif way == "from inside":
        zip_up(files, source, "")
    else:
        shutil.unpack_archive("in.pt2", "tree", "zip")
        subprocess.run(["zip", "-qr0", "-fz", "../odd.zip", "in"], cwd="tree", check=True)
        source = "tree" if way == "folder" else source
    assert described(source, "--stats") == described("in.pt2", "--stats")
    warnings = run(f"materialize {source} -o out.pt2").stderr
    assert ("__MACOSX" in warnings) == (way == "finder")
    assert unzip("out.pt2") == files and torch.export.load("out.pt2").module()(TOKENS).shape == (3, 12)


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (b"", "empty"),
        (b"version https://git-lfs.github.com/spec/v1\noid sha256:00\n", "git lfs pull"),
        (b"<!DOCTYPE html>", "HTML"),
        (b"PK\x03\x04abc", "cut off"),
    ],
)
def test_a_wrong_kind_of_file_is_named(content, cause):
    archive(Scorer())
    Path("bad.bin").write_bytes(content)
    for line in ("inspect bad.bin", "materialize bad.bin -o out.pt2", "apply-delta in.pt2 bad.bin -o out.pt2"):
        refuse(line, "bad.bin", cause)


def test_an_archive_cut_off_anywhere_is_refused():
    archive(Scorer())
    content = Path("in.pt2").read_bytes()
    after_nested_zip = content.index(b"PK\x05\x06") + 22
    for size in (100, len(content) // 2, after_nested_zip, len(content) - 1):
        Path("cut.pt2").write_bytes(content[:size])
        refuse("inspect cut.pt2", "cut.pt2", "cut off")


@pytest.mark.parametrize(
    ("size", "cause"), [(21, "needs 1344 bytes"), (2**62, "overflows"), (-1, "negative"), (1.5, "integer")]
)
def test_sizes_that_lie_are_refused(size, cause):
    archive(Scorer())
    files = unzip("in.pt2")
    config = json.loads(files["data/weights/model_weights_config.json"])
    config["config"]["table.weight"]["tensor_meta"]["sizes"][0]["as_int"] = size
    zip_up(files | {"data/weights/model_weights_config.json": json.dumps(config)}, "bad.pt2")
    refuse("inspect bad.pt2", "table.weight", cause)


def test_a_name_cannot_reach_outside_and_a_closed_pipe_is_quiet():
    archive(Scorer())
    zip_up(unzip("in.pt2") | {"../../escape": b""}, "bad.pt2")
    refuse("materialize bad.pt2 -o out.pt2", "outside")
    reader, writer = os.pipe()
    os.close(reader)
    result = subprocess.run(
        [os.environ["PT2"], "inspect", "in.pt2"], stdout=writer, stderr=subprocess.PIPE, check=False
    )
    assert (result.returncode, result.stderr) == (-13, b"")
