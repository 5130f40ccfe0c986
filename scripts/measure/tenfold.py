"""Four bits, `status` and pt2-serve at their usual size, and at ten times that size."""

import json
import shutil
import statistics
import sys
import time
from pathlib import Path

import pt2kit
import torch
import transformers
from engine_server import Server
from engine_speed import anonymous_megabytes, figures_beside_vllm, print_figures, step
from safetensors.torch import load_file, save_file
from timing import Figure, Figures, cost_of
from training import MODEL


def growth(what: str, costs: list[tuple[float, float]]) -> Figure:
    """`costs` has the seconds and the megabytes at the usual size, and then at ten times that size."""
    (usual, usual_peak), (large, peak) = costs
    detail = f"{large:.3g} s and {peak:.0f} MB, against {usual:.3g} s and {usual_peak:.0f} MB"
    return Figure(f"{what}: time over a tenth's", large / usual, detail, at_most=20)


def cost_of_nvfp4(layers: int) -> tuple[float, float]:
    shutil.rmtree("tenfold", ignore_errors=True)
    Path("tenfold/old").mkdir(parents=True)
    settings = {"quant_method": "modelopt", "quant_algo": "NVFP4", "group_size": 16}
    Path("tenfold/old/config.json").write_text(json.dumps({"dtype": "bfloat16", "quantization_config": settings}))
    parts = {
        "weight": torch.zeros(2048, 1024, dtype=torch.uint8),
        "weight_scale": torch.ones(2048, 128).to(torch.float8_e4m3fn),
        "weight_scale_2": torch.tensor(1.0),
    }
    stored = {f"{layer}.{name}": part.clone() for layer in range(layers) for name, part in parts.items()}
    save_file(stored, "tenfold/old/model.safetensors")
    floats = torch.randn(2048, 2048).bfloat16()
    save_file({f"{layer}.weight": floats.clone() for layer in range(layers)}, "tenfold/floats.st")
    return cost_of("apply-delta tenfold/old tenfold/floats.st -o tenfold/new")


def cost_of_status(replicas: int) -> tuple[float, float]:
    shutil.rmtree("tenfold", ignore_errors=True)
    Path("tenfold").mkdir()
    pt2kit.publish("tenfold/channel", {"w": torch.ones(4)})
    for number in range(replicas):
        pt2kit.pull("tenfold/channel", "tenfold/replica", report=f"server-{number}")
    return cost_of("status tenfold/channel")


def tenfold() -> Figures:
    yield growth("5.4 GB of bfloat16 onto NVFP4", [cost_of_nvfp4(layers) for layers in (64, 640)])
    yield growth("the status of 10,000 replicas", [cost_of_status(replicas) for replicas in (1000, 10_000)])
    shutil.rmtree("tenfold")
    for name, layers in (("usual", 30), ("large", 372)):
        config = transformers.AutoConfig.from_pretrained(MODEL, num_hidden_layers=layers)
        transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).save_pretrained(f"tenfold/{name}")
        transformers.AutoTokenizer.from_pretrained(MODEL).save_pretrained(f"tenfold/{name}")
    yield from figures_beside_vllm(__file__, Path("tenfold"))
    shutil.rmtree("tenfold")


def costs_of_serving(folder: str) -> dict[str, tuple[float, float]]:
    state = {name: tensor.clone() for name, tensor in load_file(f"{folder}/model.safetensors").items()}
    shutil.rmtree("channel", ignore_errors=True)
    publisher, statuses = pt2kit.Publisher("channel"), []
    publisher.publish(folder, version="0")
    start = time.perf_counter()
    with Server("vllm", "channel", ["--kv-cache-memory-bytes", str(256 << 20)]) as server:
        server.wait_for_status("0")
        starting = time.perf_counter() - start
        for version in "12345":
            step(state, 0.01)
            publisher.publish(state, version=version)
            statuses.append(server.wait_for_status(version))
        megabytes = anonymous_megabytes(server)
    phases = {
        name: statistics.median(status[f"{name}_ms"] for status in statuses) / 1e3 for name in ("prepare", "pause")
    }
    return {name: (seconds, megabytes) for name, seconds in {"start": starting, **phases}.items()}


def serving(folder: str) -> Figures:
    usual, large = (costs_of_serving(f"{folder}/{name}") for name in ("usual", "large"))
    for phase in usual:
        yield growth(f"pt2-serve with 1.35B parameters, {phase}", [usual[phase], large[phase]])


if __name__ == "__main__":
    print_figures(serving(sys.argv[1]))
