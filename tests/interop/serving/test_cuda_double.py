"""The real CUDA back end from Python and the command, with a double of the CUDA runtime beneath it."""

import ctypes
import json
import os
import shlex
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from harness import ROOT, Bag, archive, checkpoint, run_json
from quantizers import BLOCK_FP8, by_vllm, folder

if "PT2KIT_DOUBLE" not in os.environ:
    pytest.skip("the double is built only where there is a CUDA Toolkit", allow_module_level=True)
sys.path.append(str(ROOT / "scripts/measure"))
import cuda_double as double  # noqa: E402
import gpu_budget  # noqa: E402
import workloads  # noqa: E402

runtime = double.runtime


def test_the_budgets_hold_for_a_small_model():
    state = archive(workloads.table_and_layers(120_000, 2, 1024), args=(workloads.IDS,)).state_dict()
    checkpoint({name: tensor.float() * 1.01 for name, tensor in state.items()}, "float32.st")
    workloads.step_some(state)
    workloads.save_rows(120_000, "rows.st")
    figures = list(gpu_budget.budgets("in.pt2", checkpoint(state), "float32.st", "rows.st"))
    assert len(figures) == 54 and [figure.row() for figure in figures if figure.is_missed] == []


def test_floats_for_a_quantized_weight_reach_the_device_as_codes():
    folder(by_vllm(torch.randn(1024, 1000)), BLOCK_FP8)
    weights, new = double.pt2kit.load("in", device="cuda:0"), torch.randn(1024, 1000)
    counts = double.counts_of(lambda: weights.apply_delta({"a.weight": new}, recipe="vllm"))
    assert new.numel() < counts["uploaded"] < 1.01 * new.numel() and counts["downloaded"] < 100
    for name, part in by_vllm(new).items():
        assert torch.equal(double.on_host(weights[name]).view(torch.uint8), part.view(torch.uint8))


class Reader:
    """Queues copies of two weights on a stream, and lets only the first run."""

    def __init__(self):
        archive(Bag({"a": torch.zeros(1), "b": torch.zeros(1)}))
        self.weights = double.pt2kit.load("in.pt2", device="cuda:0")
        self.delta = self.weights.prepare(checkpoint({"a": torch.ones(1), "b": torch.ones(1)}))
        self.stream, self.answer = ctypes.c_void_p(), ctypes.c_void_p()
        assert runtime.cudaStreamCreateWithPriority(ctypes.byref(self.stream), 1, 0) == 0
        assert runtime.cudaHostAlloc(ctypes.byref(self.answer), ctypes.c_size_t(8), 0) == 0
        self.as_torch = SimpleNamespace(cuda_stream=self.stream.value, device=torch.device("cuda:0"))

    def read(self):
        for offset, name in ((0, "a"), (4, "b")):
            assert runtime.cudaStreamSynchronize(self.stream) == 0
            ends = map(ctypes.c_void_p, (self.answer.value + offset, double.on_host(self.weights[name]).data_ptr()))
            assert runtime.cudaMemcpyAsync(*ends, ctypes.c_size_t(4), 4, self.stream) == 0

    def answer_after_commit(self):
        self.weights.commit(self.delta)
        assert runtime.cudaStreamSynchronize(self.stream) == 0
        return list((ctypes.c_float * 2).from_address(self.answer.value))


@pytest.fixture
def torch_cuda(monkeypatch):
    """What pt2kit asks of a PyTorch that has started CUDA."""
    state = SimpleNamespace(stream=SimpleNamespace(cuda_stream=0), device=0)

    def start():
        monkeypatch.setattr(torch.cuda, "is_initialized", lambda: True)
        monkeypatch.setattr(torch.cuda, "current_stream", lambda gpu: state.stream)
        monkeypatch.setattr(torch.cuda, "current_device", lambda: state.device)
        return state

    return start


@pytest.mark.parametrize("form", ["none", "handle", "pair", "torch", "protocol"])
def test_a_lease_covers_the_streams_that_it_names(form):
    reader = Reader()
    handle = reader.stream.value
    protocol = SimpleNamespace(__cuda_stream__=lambda: (0, handle))
    streams = {
        "none": [],
        "handle": [handle],
        "pair": [(handle, 0)],
        "torch": [reader.as_torch],
        "protocol": [protocol],
    }

    def serve():
        with reader.weights.lease(), reader.weights.lease(streams[form]):
            reader.read()

    assert double.counts_of(serve)["waits"] == 2  # The reader's own.
    assert reader.answer_after_commit() == [0, 1 if form == "none" else 0]


@pytest.mark.parametrize("current_at", ["start", "end"])
def test_a_lease_covers_pytorchs_current_stream(torch_cuda, current_at):
    reader, cuda = Reader(), torch_cuda()
    first, last = (reader.as_torch, cuda.stream)[:: 1 if current_at == "start" else -1]
    cuda.stream = first
    with reader.weights.lease():
        reader.read()
        cuda.stream = last
    assert reader.answer_after_commit() == [0, 0]


def test_a_stream_that_is_refused_leaves_no_lease_behind():
    reader = Reader()
    for stream, words in (("main", "not a CUDA stream"), ((0, 1), "not loaded on cuda:1")):
        with pytest.raises(double.pt2kit.Error, match=words), reader.weights.lease([stream]):
            pass
    reader.read()
    assert reader.answer_after_commit() == [0, 1]


def test_a_failed_commit_says_what_it_left():
    reader = Reader()
    weights, error = reader.weights, double.pt2kit.Error
    runtime.pt2kit_double_fail_next(b"cudaLaunchKernel")
    with pytest.raises(error, match="as they were: cuda:0: cannot launch"):
        weights.commit(reader.delta)
    with weights.lease():
        assert double.on_host(weights["a"]) == 0
    runtime.pt2kit_double_fail_next(b"cudaStreamSynchronize")
    with pytest.raises(error, match="failed halfway"):
        weights.commit(reader.delta)
    for refused in (weights.lease().__enter__, weights["a"].__dlpack__, lambda: weights.apply_delta("new.safetensors")):
        with pytest.raises(error, match="load it again"):
            refused()


def test_staging_is_freed_when_asked():
    reader = Reader()
    reader.weights.commit(reader.delta)
    assert double.counts_of(reader.weights.release_staging)["frees"] == 1


def test_a_bare_cuda_is_pytorchs_current_device_or_else_the_ranks_own(torch_cuda, monkeypatch):
    archive(Bag({"a": torch.zeros(1)}))

    def gpu_in_new_thread(**options):
        return ThreadPoolExecutor().submit(double.pt2kit.load, "in.pt2", **options).result()["a"].__dlpack_device__()[1]

    monkeypatch.setenv("PT2", f"{os.environ['PT2KIT_DOUBLE']}/bin/pt2")
    for local_rank, gpu in (("1", 1), ("2", 0)):
        monkeypatch.setenv("LOCAL_RANK", local_rank)
        assert gpu_in_new_thread(device="cuda") == gpu
        assert list(run_json("materialize in.pt2 --device cuda")["bytes_by_device"]) == [f"cuda:{gpu}"]
    cuda = torch_cuda()
    for cuda.device in (0, 1):
        monkeypatch.setenv("LOCAL_RANK", str(1 - cuda.device))
        assert gpu_in_new_thread(device=torch.device("cuda")) == gpu_in_new_thread(place={"a": "cuda"}) == cuda.device
        assert list(double.pt2kit.materialize("in.pt2", device="cuda")["bytes_by_device"]) == [f"cuda:{cuda.device}"]
        assert gpu_in_new_thread(device="cuda", shard="0/1", shard_tables="a") == 1 - cuda.device
    assert gpu_in_new_thread(device="cuda:0") == 0
    double.pt2kit.materialize("in.pt2", "out.pt2", device="cuda")
    assert "cuda:0" in json.dumps(run_json("inspect out.pt2 --tensors"))


def test_a_package_takes_weights_and_inputs_of_one_gpu(monkeypatch):
    """No package for a GPU can be loaded here, so the package and the tensors' devices are imitations."""
    archive(Bag({"a": torch.zeros(1), "b": torch.zeros(1)}))

    def on(device):
        return SimpleNamespace(device=torch.device(device), is_cuda=device != "cpu", data_ptr=lambda: 0)

    def bound(**options):
        package = SimpleNamespace(
            get_constant_fqns=lambda: ["a", "b"],
            get_metadata=lambda: {"AOTI_DEVICE_KEY": "cuda"},
            load_constants=lambda *args, **kwargs: None,
            loader=SimpleNamespace(run=len, boxed_run=len),
        )
        double.pt2kit.bind(package, double.pt2kit.load("in.pt2", **options))
        return package.loader

    devices = {(1, 0): "cpu", (2, 0): "cuda:0", (2, 1): "cuda:1"}
    monkeypatch.setattr(torch, "from_dlpack", lambda tensor: on(devices[tensor.__dlpack_device__()]))
    monkeypatch.setattr(double.pt2kit._binding, "_is_from_a_package", lambda weights: True)
    for options, words in (({}, "on the CPU"), ({"device": "cuda:0", "place": {"b": "cuda:1"}}, "cuda:0 and cuda:1")):
        with pytest.raises(double.pt2kit.Error, match=f"{words}, and the package runs on one GPU"):
            bound(**options)
    loader = bound(device="cuda:1", place={"b": "cpu"})
    for run in (loader.run, loader.boxed_run):
        assert run([on("cuda:1"), on("cpu")]) == 2
        with pytest.raises(double.pt2kit.Error, match="input is on cuda:0, and its weights are on cuda:1"):
            run([on("cuda:0")])


def test_the_counts_show_what_would_hold_up_a_server():
    reader, plain = Reader(), ctypes.c_void_p()
    assert double.counts_of(runtime.cudaDeviceSynchronize)["stalls"] == 1
    assert runtime.cudaStreamCreateWithPriority(ctypes.byref(plain), 0, 0) == 0
    assert double.counts_of(reader.read)["stalls"] == 0
    reader.stream = plain  # A stream with no flags waits for the default stream.
    assert double.counts_of(reader.read)["stalls"] == 2
    values = {"a": torch.randn(1000, 1000)}
    weights = double.pt2kit.load({"a": torch.zeros(1000, 1000)}, device="cuda:0")
    runtime.pt2kit_double_refuse_allocations(True)
    try:
        with pytest.warns(UserWarning, match="pinned host memory"):
            counts = double.counts_of(lambda: weights.apply_delta(values))
    finally:
        runtime.pt2kit_double_refuse_allocations(False)
    assert counts["spilled"] >= 4e6 and counts["uploaded"] >= 4e6
    assert torch.equal(double.on_host(weights["a"]), values["a"])


@pytest.mark.parametrize("seed", range(6))
def test_any_view_on_a_gpu_gives_what_the_same_view_on_the_cpu_gives(seed):
    torch.manual_seed(seed)
    floats = [torch.float32, torch.bfloat16, torch.float16, torch.float64, torch.float8_e4m3fn, torch.int32]
    old, new = {}, {}
    for name, dtype in zip("abcdef", floats, strict=True):
        shape = torch.randint(2, 90, (3,)).tolist()
        new[name] = (torch.randn(shape) * 9).to(dtype).permute(torch.randperm(3).tolist())[:, :: seed % 2 + 1]
        old[name] = torch.ones(new[name].shape, dtype=floats[seed % 3] if dtype.is_floating_point else torch.int64)
    expected = {name: tensor.to(old[name].dtype) for name, tensor in new.items()}
    reports = []
    for place, tensors in (("cpu", new), ("cuda:0", double.on_gpu(new)), ("cuda:1", double.on_gpu(new))):
        publisher = double.pt2kit.Publisher(channel := place.replace(":", ""))
        publisher.publish(old)
        weights = double.pt2kit.load(channel, device=place)
        reports.append([change | {"source": ""} for change in publisher.publish(tensors)["changes"]])
        weights.apply_delta(tensors, save_undo="undo.st")
        for live in (weights, double.pt2kit.load(channel)):
            workloads.require_bits(double.live(live), expected, place)
        weights.apply_delta("undo.st")
        workloads.require_bits(double.live(weights), old, "the undo")
    assert reports[0] == reports[1] == reports[2]


def test_slices_on_a_gpu_are_cast_there_and_cross_the_bus_once():
    package, state = double.pt2kit, {"rows": torch.randn(2048, 1024), "columns": torch.randn(2048, 1024)}
    ranks = [package.Publisher("channel", "bfloat16")._publisher for _ in range(2)]

    def publish(lent):
        descriptions = []
        for rank, tensors in zip(ranks, lent, strict=True):
            loans = package._loans.Loans()
            part = package._native.core.prepare_part(rank.capsule, [(b"source", loans.path(tensors).encode())], None)
            descriptions.append(package._native.core.write_part(rank.capsule, part))
        package._native.core.commit_parts(ranks[0].capsule, descriptions, [])

    def slices_of(rank):
        views = {"rows": state["rows"].chunk(2, 0)[rank], "columns": state["columns"].chunk(2, 1)[rank]}
        origins = {"rows": (1024 * rank, 0), "columns": (0, 512 * rank)}
        return {
            name: package._loans.LentSlices(
                (2048, 1024), [(double.GpuTensor(view.contiguous().clone()), origins[name])]
            )
            for name, view in views.items()
        }

    for _ in range(2):
        state = {name: torch.where(torch.rand(old.shape) < 0.01, old * 1.1, old) for name, old in state.items()}
        lent = [slices_of(0), slices_of(1)]
        counts = double.counts_of(lambda lent=lent: publish(lent))
        assert 1 <= counts["downloaded"] / (2 * 2 * 2048 * 1024) < 1.01 and counts["waits"] < 20
        served = {name: tensor.bfloat16() for name, tensor in state.items()}
        workloads.require_bits(double.live(package.load("channel")), served, "the parts")


def test_a_kernel_with_a_stack_frame_fails_the_build():
    commands = json.loads((ROOT / "build/release/compile_commands.json").read_text())
    words = shlex.split(
        next(entry["command"] for entry in commands if "cuda" in entry["file"] and entry["file"].endswith(".cu"))
    )
    flags = [word for word in words if word.startswith("--ptxas")]
    for count, status in (("99", 0), ("out[0]", 255)):  # An array stays in registers only if its loops unroll.
        body = f"int a[99];\n#pragma unroll\nfor (int i = 0; i < {count}; ++i) a[i] = out[i]; *out = a[{count} - 5];"
        Path("k.cu").write_text(f"__global__ void k(int* out) {{ {body} }}")
        result = subprocess.run([words[0], *flags, "-c", "k.cu"], capture_output=True, text=True)
        assert result.returncode == status and ("Local memory used" in result.stderr) == bool(status), result.stderr


def test_a_load_takes_large_tensors_from_a_gpu():
    state = {"a": torch.randn(3000, 2000)}
    target = checkpoint({"a": torch.zeros(3000, 2000, dtype=torch.bfloat16)})
    weights = double.pt2kit.load(target, double.on_gpu(state), device="cuda:0")
    assert torch.equal(double.on_host(weights["a"]), state["a"].bfloat16())


def test_tensors_on_a_gpu_are_a_source():
    state = {"a": torch.randn(300, 500), "b": torch.arange(5)}
    weights = double.pt2kit.load(checkpoint(state), device="cuda:1")
    assert double.counts_of(lambda: double.pt2kit.extract(weights, "out"))["downloaded"] >= state["a"].nbytes
    assert run_json("diff out new.safetensors")["equal_tensors"] == 2
