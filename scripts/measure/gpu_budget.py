"""What the CUDA back end asks of a GPU, counted on a double of the CUDA runtime. Nothing here is a time."""

import math
import os
from collections.abc import Callable
from typing import Any

import torch
from safetensors.torch import load_file
from timing import Figure, Figures, output_of, pt2
from workloads import State, make_gigabyte, merged, require_bits, save_lora


def gpu_budget() -> Figures:
    make_gigabyte()
    yield from budgets("1gb.pt2", "stepped.st", "float32.st", "rows.st")


def budgets(archive: str, stepped: str, whole: str, rows: str) -> Figures:
    """For a model of `table_and_layers`, and checkpoints for it: with 1% changed, in float32, and of some rows."""
    import cuda_double as double

    weights = double.pt2kit.load(archive, device="cuda:0")
    state = load_file(stepped)
    model_bytes = sum(tensor.nbytes for tensor in state.values())

    def update(form: str, delta: str) -> tuple[dict[str, int], list[Figure]]:
        """Applies a delta that should give `state`, and returns the counts of all of that and the commit's figures."""
        prepared: list[Any] = []
        total = double.counts_of(lambda: prepared.append(weights.prepare(delta, allow="second-adapter")))
        commit = double.counts_of(lambda: weights.commit(prepared[0]))
        require_bits({name: double.live(weights, name, like) for name, like in state.items()}, state, form)
        return {name: total[name] + commit[name] for name in total}, [
            Figure(f"{form}: launches and copies in the commit", commit["launches"] + commit["copies"], at_most=3),
            Figure(f"{form}: waits in the commit", commit["waits"], at_most=1),
            Figure(f"{form}: kernels first loaded in the commit", commit["lazy_loads"], at_most=0),
        ]

    def moving(form: str, delta: str, whose: str, size: int, most: float) -> Figures:
        counts, commit = update(form, delta)
        detail = f"{counts['uploaded'] / 1e6:.3g} MB, in {counts['launches']} launches and {counts['waits']} waits"
        yield Figure(f"{form}: upload over {whose}", counts["uploaded"] / size, detail, at_most=most)
        read = counts["downloaded"]
        yield Figure(f"{form}: read back over the model", read / model_bytes, f"{read / 1e3:.3g} kB", at_most=0.001)
        yield from commit

    def again(form: str, delta: str) -> Figure:
        counts, _ = update(form, delta)
        return Figure(f"{form}, again: allocations and frees", counts["allocations"] + counts["frees"], at_most=0)

    output_of(pt2(f"make-delta {archive} {stepped} -o forward.st"))
    yield from moving("packed", "forward.st", "the model", model_bytes, 0.04)
    output_of(pt2(f"make-delta {stepped} {archive} -o backward.st"))
    state = dict(torch.export.load(archive).state_dict)
    yield again("packed", "backward.st")

    layers = {name: tensor for name, tensor in state.items() if tensor.ndim == 2 and name != "0.weight"}
    state |= merged(layers, save_lora(layers, "lora", torch.bfloat16))
    yield from moving("LoRA", "lora", "the adapter", os.path.getsize("lora/adapter_model.safetensors"), 2)
    state |= merged(state, save_lora(layers, "lora", torch.float32))
    yield again("LoRA", "lora")

    state = {name: tensor.bfloat16() for name, tensor in load_file(whole).items()}
    yield from update("whole tensors", whole)[1]
    given = load_file(rows)
    state["0.weight"][given["0.weight.rows"]] = given["0.weight.values"].bfloat16()
    yield from update("rows", rows)[1]
    yield again("rows", rows)
    yield from statistics(lambda: double.means(weights), double.counts_of, state)


def statistics(
    means: Callable[[], dict[str, float]], counts_of: Callable[..., dict[str, int]], state: State
) -> Figures:
    found: dict[str, float] = {}
    counts = counts_of(lambda: found.update(means()))
    for name, tensor in state.items():
        if not math.isclose(found[name], tensor.sum(dtype=torch.float64) / tensor.numel(), rel_tol=1e-9, abs_tol=1e-12):
            raise RuntimeError(f"the mean of {name} is not PyTorch's")
    dtypes = {tensor.dtype for tensor in state.values()}
    yield Figure(
        "statistics: launches for each dtype", counts["launches"] / len(dtypes), f"{len(state)} tensors", at_most=1
    )
    yield Figure("statistics: waits", counts["waits"], at_most=1)
