"""What the CUDA back end asks of a GPU, counted on a double of the CUDA runtime. Nothing here is a time."""

import math
import os
import shutil
from collections import Counter
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from safetensors.torch import load_file
from timing import Figure, Figures, output_of, pt2
from workloads import State, make_gigabyte, merged, require_bits, save_lora, step_some

TILE_BYTES = 4 << 20
# A call ends with a wait on each stream that it used, and starts with some launches, however small its work is.
SPARE_WAITS, SPARE_LAUNCHES = 8, 16
THREADS = 2  # The number of streams follows the number of threads.

Counts = Counter[str]


def gpu_budget() -> Figures:
    make_gigabyte()
    yield from budgets("1gb.pt2", "stepped.st", "float32.st", "rows.st")


def budgets(archive: str, stepped: str, whole: str, rows: str) -> Figures:
    """For a model of `table_and_layers`, and checkpoints for it: with 1% changed, in float32, and of some rows."""
    import cuda_double

    output_of(pt2(f"make-delta {archive} {stepped} -o forward.st"))
    output_of(pt2(f"make-delta {stepped} {archive} -o backward.st"))
    meter = Meter(cuda_double, dict(torch.export.load(archive).state_dict))
    yield from meter.load(archive)
    yield from meter.packed_deltas(stepped)
    yield from meter.adapters()
    yield from meter.new_values(whole, rows)
    yield from meter.statistics()
    yield from meter.publish_and_pull(whole)
    yield from meter.strided_sources()
    yield Figure("all of these: waits for the whole GPU, or for the default stream", meter.total["stalls"], at_most=0)
    yield Figure("all of these: bytes staged in pinned memory", meter.total["spilled"], at_most=0)
    yield Figure("all of these: kernels first loaded at a launch", meter.total["lazy_loads"], at_most=0)


def setups(what: str, counts: Counts) -> Figure:
    made = counts["allocations"] + counts["frees"] + counts["streams"]
    return Figure(f"{what}, again: allocations, frees and new streams", made, at_most=0)


def within_tiles(what: str, count: int, size: int, most: float, spare: int) -> Figure:
    """The budget is `most` for each 4 MiB of `size`, and `spare` more."""
    tiles = size / TILE_BYTES
    return Figure(what, count, f"for {tiles:.3g} times 4 MiB", at_most=math.floor(most * tiles) + spare)


def download(what: str, counts: Counts, size: int) -> Figures:
    detail = f"{counts['downloaded'] / 1e6:.4g} MB"
    yield Figure(f"{what}: download over the served size", counts["downloaded"] / size, detail, at_most=1.05)
    yield within_tiles(f"{what}: waits", counts["waits"], size, 1, SPARE_WAITS)


class Meter:
    """Counts each piece of work, and compares the live weights with `state`, which PyTorch computes."""

    def __init__(self, double: Any, state: State) -> None:
        self.double, self.state = double, state
        self.size = sum(tensor.nbytes for tensor in state.values())
        self.total: Counts = Counter()
        self.weights: Any = None

    def count(self, work: Callable[[], object]) -> Counts:
        counts = Counter(self.double.counts_of(work))
        self.total += counts
        return counts

    def over_model(self, what: str, size: int, most: float) -> Figure:
        return Figure(f"{what} over the model", size / self.size, f"{size / 1e6:.4g} MB", at_most=most)

    def update(self, form: str, delta: Any, **options: Any) -> tuple[Counts, list[Figure]]:
        """Applies a delta that should give `state`, and returns the counts of all of that and the commit's figures."""
        prepared: list[Any] = []
        counts = self.count(lambda: prepared.append(self.weights.prepare(delta, allow="second-adapter", **options)))
        commit = self.count(lambda: self.weights.commit(prepared[0]))
        require_bits(self.double.live(self.weights), self.state, form)
        misplaced = counts["urgent_launches"] + commit["launches"] - commit["urgent_launches"]
        return counts + commit, [
            Figure(f"{form}: launches and copies in the commit", commit["launches"] + commit["copies"], at_most=3),
            Figure(f"{form}: waits in the commit", commit["waits"], at_most=1),
            Figure(f"{form}: launches at a high priority before the commit, or a low one in it", misplaced, at_most=0),
        ]

    def load(self, archive: str) -> Figures:
        load = partial(self.double.pt2kit.load, archive, device="cuda:0", threads=THREADS)
        counts = self.count(lambda: setattr(self, "weights", load()))
        require_bits(self.double.live(self.weights), self.state, "the load")
        yield self.over_model("load: upload", counts["uploaded"], 1.01)
        yield self.over_model("load: read back", counts["downloaded"], 0.001)
        yield within_tiles("load: waits", counts["waits"], self.size, 1.5, SPARE_WAITS)

    def packed_deltas(self, stepped: str) -> Figures:
        old, new = self.state, load_file(stepped)
        self.state = new
        counts, commit = self.update("packed", "forward.st")
        yield self.over_model("packed: upload", counts["uploaded"], 0.04)
        yield self.over_model("packed: read back", counts["downloaded"], 0.001)
        yield within_tiles("packed: launches", counts["launches"], self.size, 0.25, SPARE_LAUNCHES)
        yield within_tiles("packed: waits", counts["waits"], self.size, 0.1, SPARE_WAITS)
        yield from commit
        self.state = old
        yield setups("packed", self.update("packed", "backward.st")[0])
        self.state = new
        counts, _ = self.update("max_change", "forward.st", max_change=0.005)
        yield self.over_model("packed, with max_change=0.005: read back", counts["downloaded"], 0.001)
        self.state = old
        counts, _ = self.update("save_undo", "backward.st", save_undo="undo.st")
        read = counts["downloaded"]
        yield Figure(
            "save_undo: read back over the undo", read / os.path.getsize("undo.st"), f"{read / 1e6:.4g} MB", at_most=2
        )
        self.state = new
        self.update("the undo", "undo.st")

    def adapters(self) -> Figures:
        layers = {name: tensor for name, tensor in self.state.items() if tensor.ndim == 2 and name != "0.weight"}
        self.state |= merged(layers, save_lora(layers, "lora", torch.bfloat16))
        counts, commit = self.update("LoRA", "lora")
        sent, size = counts["uploaded"], os.path.getsize("lora/adapter_model.safetensors")
        yield Figure("LoRA: upload over the adapter", sent / size, f"{sent / 1e6:.4g} MB", at_most=2)
        yield self.over_model("LoRA: read back", counts["downloaded"], 0.001)
        yield from commit
        self.state |= merged(self.state, save_lora(layers, "lora", torch.float32))
        yield setups("LoRA", self.update("LoRA", "lora")[0])

    def new_values(self, whole: str, rows: str) -> Figures:
        floats = load_file(whole)
        self.state = {name: tensor.bfloat16() for name, tensor in floats.items()}
        yield from self.update("whole tensors", whole)[1]
        given = load_file(rows)
        self.state["0.weight"][given["0.weight.rows"]] = given["0.weight.values"].bfloat16()
        yield from self.update("rows", rows)[1]
        yield setups("rows", self.update("rows", rows)[0])

        form, trained = "a state dict on the same GPU", self.double.on_gpu(floats)
        self.state = {name: tensor.bfloat16() for name, tensor in floats.items()}
        counts, commit = self.update(form, trained)
        yield self.over_model(f"{form}: upload and read back", counts["uploaded"] + counts["downloaded"], 0.001)
        yield from commit
        yield setups(form, self.update(form, trained)[0])

    def statistics(self) -> Figures:
        found: dict[str, float] = {}
        counts = self.count(lambda: found.update(self.double.means(self.weights)))
        for name, tensor in self.state.items():
            mean = tensor.sum(dtype=torch.float64) / tensor.numel()
            if not math.isclose(found[name], mean, rel_tol=1e-9, abs_tol=1e-12):
                raise RuntimeError(f"the mean of {name} is not PyTorch's")
        launches = counts["launches"] / len({tensor.dtype for tensor in self.state.values()})
        yield Figure("statistics: launches for each dtype", launches, f"{len(self.state)} tensors", at_most=1)
        yield Figure("statistics: waits", counts["waits"], at_most=1)

    def new_publisher(self) -> Any:
        shutil.rmtree("channel", ignore_errors=True)
        return self.double.pt2kit.Publisher("channel", dtype="bfloat16")

    def publish_and_pull(self, whole: str) -> Figures:
        pt2kit, trained, publisher = self.double.pt2kit, self.double.on_gpu(load_file(whole)), self.new_publisher()
        yield from download("publish, the first version", self.count(lambda: publisher.publish(trained)), self.size)
        self.weights = pt2kit.load("channel", device="cuda:0", threads=THREADS)
        # A tensor-parallel rank holds half of each matrix's columns.
        halves = {name: tensor.shape[1] // 2 for name, tensor in self.state.items() if tensor.ndim == 2}
        held = self.double.on_gpu({name: self.state[name][:, half:].clone() for name, half in halves.items()})
        slices = {name: pt2kit.Slice(held[name], (0, half)) for name, half in halves.items()}
        attached: list[Any] = []
        counts = self.count(lambda: attached.append(pt2kit.attach("channel", slices, threads=THREADS)))
        yield self.over_model("attach half of the columns: upload", counts["uploaded"], 0.505)
        for is_first in (True, False):
            step_some(self.state)
            for name, tensor in self.state.items():
                trained[name].host.copy_(tensor)
            published = self.count(lambda: publisher.publish(trained))
            pulled, sliced = (self.count(partial(live.pull, "channel")) for live in (self.weights, attached[0]))
            require_bits(self.double.live(self.weights), self.state, "a pull")
            columns = {name: self.state[name][:, half:] for name, half in halves.items()}
            require_bits({name: tensor.host for name, tensor in held.items()}, columns, "a pull into slices")
            for form, counts, most in (("pull", pulled, 0.04), ("pull into those slices", sliced, 0.02)):
                if is_first:
                    yield self.over_model(f"{form}: upload", counts["uploaded"], most)
                    yield self.over_model(f"{form}: read back", counts["downloaded"], 0.001)
                    yield within_tiles(f"{form}: launches", counts["launches"], self.size, 0.25, SPARE_LAUNCHES)
                else:
                    yield setups(form, counts)
            yield from download("publish", published, self.size) if is_first else [setups("publish", published)]

    def strided_sources(self) -> Figures:
        """Publishes a transposed tensor, and then rows and elements of it whose ids are not sorted."""
        publisher, side = self.new_publisher(), 4096
        for _ in range(2):
            expected = torch.randn(side, side).T
            counts = self.count(partial(publisher.publish, tensors := self.double.on_gpu({"w": expected})))
        yield from download("publish a transposed tensor", counts, expected.nbytes // 2)
        expected = expected.contiguous()
        for form, key, table in (("rows", "w.rows", expected), ("elements", "w.indices", expected.view(-1))):
            ids = torch.randperm(len(table))[:2000].clone()
            table[ids] = torch.randn_like(table[ids])
            tensors = self.double.on_gpu({key: ids, "w.values": table[ids]})
            counts = self.count(partial(publisher.publish_delta, tensors))
            yield within_tiles(
                f"publish 2,000 unsorted {form}: waits", counts["waits"], table[ids].nbytes, 1, SPARE_WAITS
            )
        served = self.double.pt2kit.load("channel")
        require_bits({"w": torch.from_dlpack(served["w"])}, {"w": expected.bfloat16()}, "strided sources")
