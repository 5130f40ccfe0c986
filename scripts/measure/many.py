"""How time and memory grow with the number of tensors, graph nodes and shards."""

import json
import shutil
import zipfile
from pathlib import Path
from typing import Any

import torch
from timing import Figure, Figures, cost_of, output_of, pt2
from torch import nn
from workloads import export, save_tensors

GRAPH, CONFIG = "models/model.json", "data/weights/model_weights_config.json"
COMMANDS = (
    "inspect {0}.pt2 --stats --graph",
    "verify {0}.pt2",
    "materialize {0}.pt2 --weights {0}-new --device cuda -o out",
    "materialize {0}.pt2 --weights {0}-new",
    "externalize {0}.pt2 --min-size 1 -o out",
    "extract {0}.pt2 -o out",
    "diff {0}.pt2 {0}.pt2",
    "make-delta {0}.pt2 {0}-new -o {0}-packed",
    "apply-delta {0}.pt2 {0}-packed -o out",
    "apply-delta {0}.pt2 {0}-new --rename =wrong. --rename-regex 0=x -o out || test $? = 2",
)
GATES_AND_CHANNELS = (
    "run {0}.pt2",
    "run {0}.pt2 --against {0}.pt2 --html out",
    "diff {0}.pt2 {0}-new --sort change --html out || test $? = 1",
    "inspect {0}.pt2 --stats --html out",
    "apply-delta {0}.pt2 {0}-new --max-change 1000 -o out",
    "publish {0}-channel {0}-new",
    "pull {0}-channel out",
    "prune {0}-channel --keep 1 --grace 0",
)


class OneStep(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.register_buffer("WEIGHT", torch.zeros(64))

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return x + self.WEIGHT


def write_archive(stem: str, tensors: int, nodes: int) -> list[str]:
    """Repeats what PyTorch writes for one weight and one node, since exporting so many would take hours."""
    export(OneStep(), (torch.zeros(64),), "step.pt2")
    with zipfile.ZipFile("step.pt2") as file:
        files = {name.partition("/")[2]: file.read(name) for name in file.namelist()}
    program, record = json.loads(files[GRAPH]), json.loads(files[CONFIG])["config"]["WEIGHT"]
    graph, signature = program["graph_module"]["graph"], program["graph_module"]["signature"]
    names = [f"layers.{i // 10}.weight_{i % 10}" for i in range(tensors)]
    results = [*(f"add_{i}" for i in range(nodes - 1)), "add"]

    def tensor(name: str) -> Any:
        return {"as_tensor": {"name": name}}

    def node(i: int) -> Any:
        operands = zip(graph["nodes"][0]["inputs"], (results[i - 1] if i else "x", f"b{i % tensors}"), strict=True)
        inputs = [template | {"arg": tensor(name)} for template, name in operands]
        return graph["nodes"][0] | {"inputs": inputs, "outputs": [tensor(results[i])], "name": results[i]}

    weights = [f"b{i}" for i in range(tensors)]
    graph["nodes"] = [node(i) for i in range(nodes)]
    graph["inputs"] = [tensor(name) for name in (*weights, "x")]
    graph["tensor_values"] = dict.fromkeys((*weights, "x", *results), graph["tensor_values"]["x"])
    signature["input_specs"][:1] = [
        {"buffer": {"arg": {"name": weight}, "buffer_name": name, "persistent": True}}
        for weight, name in zip(weights, names, strict=True)
    ]
    config = {name: record | {"path_name": f"weight_{i}"} for i, name in enumerate(names)}
    files |= {GRAPH: json.dumps(program).encode(), CONFIG: json.dumps({"config": config}).encode()}
    files |= {f"data/weights/weight_{i}": bytes(256) for i in range(tensors)}
    with zipfile.ZipFile(f"{stem}.pt2", "w") as file:
        for name, content in files.items():
            file.writestr(f"archive/{name}", content)
    return names


def write_workload(stem: str, tensors: int, nodes: int, shards: int) -> None:
    if Path(f"{stem}-new").exists():
        return
    save_tensors({name: torch.randn(64) for name in write_archive(stem, tensors, nodes)}, "whole.st")
    Path(f"{stem}-new").mkdir()
    output_of(pt2(f"extract whole.st --max-shard-size {tensors * 256 // shards} -o {stem}-new"))


def growth(what: str, tensors: int, nodes: int, shards: int, lines: tuple[str, ...] = COMMANDS) -> Figures:
    """Each command at this size and at a tenth of it. Caches and sorting make linear work grow a little more than 10."""
    stem = what.split()[-1]
    write_workload(stem, tensors, nodes, shards)
    write_workload(f"tenth-{stem}", max(tensors // 10, 1), max(nodes // 10, 1), max(shards // 10, 1))
    for name in (stem, f"tenth-{stem}") if lines is GATES_AND_CHANNELS else ():
        shutil.rmtree(f"{name}-channel", ignore_errors=True)
        output_of(pt2(f"publish {name}-channel {name}.pt2"))
    for line in lines:
        (small_time, small_peak), (time, peak) = (cost_of(line.format(name)) for name in (f"tenth-{stem}", stem))
        detail = f"{time:.2f} s; {peak:.0f} MB, which is {peak / small_peak:.1f} times as much"
        yield Figure(
            f"{what}, `{line.format('a').split(' ||')[0]}`: time over a tenth's", time / small_time, detail, at_most=20
        )


def many() -> Figures:
    yield from growth("100,000 tensors", 100_000, 1, 1)
    yield from growth("500,000 nodes", 1, 500_000, 1)
    yield from growth("2,000 shards", 4_000, 1, 2_000)


def many_gates() -> Figures:
    yield from growth("100,000 tensors", 100_000, 1, 1, GATES_AND_CHANNELS)
    yield from growth("100,000 operators", 1, 100_000, 1, GATES_AND_CHANNELS)
