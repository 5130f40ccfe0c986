import os
import subprocess
from pathlib import Path

import pytest
import safetensors.torch
import torch
import torch.utils.cpp_extension
from harness import FIXTURES, TOKENS, Bag, Scorer, archive, checkpoint, compile_to, refuse, run, run_json, skeleton
from torch import nn
from torch._higher_order_ops import map as map_rows
from torch._higher_order_ops import while_loop
from torch.utils._pytree import tree_leaves

FORWARD = "benchmark in.pt2 --forward --repetitions 1"


def assert_forward(expected, flags=""):
    report = run_json(f"{FORWARD} --save-outputs y.safetensors {flags}")
    found = safetensors.torch.load_file("y.safetensors")
    leaves = [torch.as_tensor(leaf) for leaf in tree_leaves(expected) if leaf is not None]
    torch.testing.assert_close([found[str(i)] for i in range(len(found))], leaves)
    return report


class Arguments(nn.Module):
    def forward(self, x, nested, *, flag, scale):
        n = x.shape[0]
        picked = x[nested["ids"][0]][:, None, nested["ids"][1]]
        top, where = x.topk(2)
        kept = x[x > 0]
        return (
            picked,
            top,
            where,
            *x.split([1, 3], 1),
            torch.cat([x, x * 2 - 1]).view(n * 2 // 2, -1),
            n % 4 + max(n, 2),
            None,
            x.half().to(torch.float64).clamp(min=float("-inf"), max=0.5),
            nn.functional.gelu(x, approximate="tanh") * scale,
            nn.functional.interpolate(x[None, None], scale_factor=[2.0, 1.5]).contiguous(
                memory_format=torch.channels_last
            ),
            nn.functional.max_pool2d(x[None], 2),
            torch.full((n + 1,), 2, dtype=torch.int8),
            (x * 2j).imag,
            x / n + n**0.5,
            kept.sum() + kept.shape[0] + where.max().item(),
            torch.einsum("ij,kj->ik", x, x) if flag else x,
            x.half() + 3,
        )


@pytest.mark.parametrize("decompose", [False, True])
def test_every_kind_of_argument_with_symbolic_sizes(decompose):
    def inputs(rows):
        return (torch.randn(rows, 4), {"ids": [torch.tensor([1, 0]), torch.tensor([3, 2])]}), {
            "flag": True,
            "scale": torch.randn(4),
        }

    sizes = {"x": {0: torch.export.Dim.DYNAMIC}, "nested": {"ids": [None, None]}, "flag": None, "scale": None}
    program = torch.export.export(Arguments(), *inputs(6), dynamic_shapes=sizes)
    torch.export.save(program.run_decompositions() if decompose else program, "in.pt2")
    args, kwargs = inputs(10)
    torch.save((args, kwargs), "inputs.pt")
    assert_forward(Arguments()(*args, **kwargs), "--inputs inputs.pt")


def test_higher_order_operators():
    class Control(Scorer):
        def forward(self, tokens):
            x = self.table(tokens)
            with torch.no_grad():
                y = torch.cond(x.sum() > 0, lambda v: v.sin(), lambda v: v.cos(), (x,))
            count, z = while_loop(lambda i, v: i < 3, lambda i, v: (i + 1, v * 2 + x), (torch.tensor(0), y))
            with torch.autocast("cpu", torch.bfloat16):
                low = self.head(z)
            return count, low, map_rows(lambda row, other: row * other[0], z, y), self.head(y)

    model = archive(Control().requires_grad_(False))
    assert_forward(model(TOKENS))


@pytest.mark.parametrize("decompose", [False, True])
def test_a_mutated_buffer_is_written_back(decompose):
    class Counter(Bag):
        def forward(self, tokens):
            self.seen.add_(1)
            return tokens * self.seen

    program = torch.export.export(Counter({"seen": torch.tensor([10.0])}), (TOKENS,))
    torch.export.save(program.run_decompositions() if decompose else program, "in.pt2")
    report = assert_forward(TOKENS * 3.0, f"--delta {checkpoint({'seen': torch.tensor([2.0])})}")
    assert any("different answers" in warning for warning in report["warnings"])


def test_a_keyed_jagged_tensor_that_torchrec_wrote():
    run(
        f"benchmark {FIXTURES}/jagged.pt2 --forward --repetitions 1 --expect-outputs {FIXTURES}/jagged_answer.safetensors"
    )
    run(f"materialize {FIXTURES}/jagged.pt2 --device cuda -o in.pt2")
    run(f"{FORWARD} --device cpu --expect-outputs {FIXTURES}/jagged_answer.safetensors")


class Bags(nn.Module):
    def __init__(self, has_last_offset, takes_lengths=False):
        super().__init__()
        self.bags = nn.EmbeddingBag(30, 4, mode="sum", include_last_offset=has_last_offset)
        self.takes_lengths = takes_lengths

    def forward(self, ids, offsets, weights):
        return self.bags(ids, offsets.cumsum(0) if self.takes_lengths else offsets, weights)


@pytest.mark.parametrize("has_last_offset", [False, True])
def test_a_larger_batch_repeats_whole_bags(has_last_offset):
    inputs = torch.randint(30, (7,)), torch.tensor([0, 4, 4, 7][: 3 + has_last_offset]), torch.rand(7)
    ids, bags = torch.export.Dim("ids"), torch.export.Dim("bags")
    sizes = {0: ids}, {0: torch.export.Dim.AUTO if has_last_offset else bags}, {0: ids}
    model = archive(Bags(has_last_offset), args=inputs, dynamic_shapes=sizes)
    assert_forward(model(*inputs).repeat(3, 1)[:8], "--batch-size 8")
    archive(Bags(has_last_offset, takes_lengths=True), args=inputs, dynamic_shapes=sizes)
    refuse(f"{FORWARD} --batch-size 8", "offsets", "--inputs")


def test_a_graph_that_must_be_decomposed_is_told_so():
    class Mapped(nn.Module):
        def forward(self, x):
            return torch.vmap(torch.dot)(x, x)

    x = torch.randn(3, 4)
    archive(Mapped(), args=(x,))
    refuse(FORWARD, "run_decompositions()")
    torch.export.save(torch.export.export(Mapped(), (x,)).run_decompositions(), "in.pt2")
    assert_forward(Mapped()(x))


def test_batches_stand_ins_and_expected_outputs():
    model = archive(Scorer(), dynamic_shapes=({0: torch.export.Dim("batch", max=9)},))
    report = assert_forward(model(TOKENS.repeat(3)[:8]), "--batch-size 8 --profile --concurrency 2")
    assert {row["name"] for row in report["forward"]["by_module"]} == {"table", "head", "(top)"}
    assert {"forward", "forward/p99", "first_answer"} <= {row["run_name"] for row in report["benchmarks"]}
    refuse(f"{FORWARD} --batch-size 10", "past the largest")
    checkpoint({"0": model(TOKENS) + 1e-3}, "y.safetensors")
    assert "differs" in run(f"{FORWARD} --expect-outputs y.safetensors", 1).stdout
    run(f"{FORWARD} --expect-outputs y.safetensors --atol 2e-3")
    skeleton(Scorer)
    checkpoint(model.state_dict() | {"head.bias": torch.full((12,), torch.nan)})
    refuse(f"{FORWARD} --weights new.safetensors --allow-nan --expect-outputs y.safetensors", "stand-in")
    result = run(f"{FORWARD} --weights new.safetensors --allow-nan", 1)
    assert "36 NaNs" in result.stdout and "stand-in" in result.stderr
    refuse(FORWARD, "pt2-add-forward", env=os.environ | {"PT2KIT_FORWARD_PLUGIN": "absent.so"})


def test_a_plug_in_for_another_pytorch_is_refused():
    archive(Scorer())
    source = 'extern "C" unsigned long aoti_torch_abi_version() { return 0x026301ul << 40; }'
    subprocess.run([os.environ["CXX"], "-shared", "-xc++", "-", "-o", "newer.so"], input=source, text=True, check=True)
    built_for = f"for PyTorch {torch.__version__.split('+')[0]}, and this is 2.99.1"
    refuse("run in.pt2", built_for, "pt2-add-forward", env=os.environ | {"LD_PRELOAD": os.path.abspath("newer.so")})


@pytest.mark.parametrize("compiled", [False, True])
def test_every_answer_during_a_swap_is_wholly_old_or_wholly_new(compiled):
    def make():
        return nn.Sequential(nn.Embedding(10, 384), *(nn.Linear(384, 384) for _ in range(8)))

    old, new = archive(make()), make()
    if compiled:
        compile_to("in.pt2", torch.export.export(old, (TOKENS,)))
    flags = f"--inputs {checkpoint({'0': TOKENS}, 'x.st')} --delta {checkpoint(new.state_dict())} --concurrency 3 --threads 1"
    checkpoint({"0": new(TOKENS)}, "y.st")
    forward = run_json(f"benchmark in.pt2 --forward --repetitions 4 --expect-outputs y.st {flags}")["forward"]
    assert forward["old_answers"] >= 36 and forward["new_answers"] >= 36 and not forward["failures"]


CUSTOM = """
#include <ATen/core/Tensor.h>
#include <torch/custom_class.h>
#include <torch/library.h>
struct Offset : torch::CustomClassHolder {
  explicit Offset(double by) : amount(by) {}
  double amount;
};
TORCH_LIBRARY(kit, m) {
  m.class_<Offset>("Offset").def(torch::init<double>())
      .def("shift", [](const c10::intrusive_ptr<Offset>& self, const at::Tensor& x) { return x.add(self->amount); })
      .def("__obj_flatten__", [](const c10::intrusive_ptr<Offset>& self) { return std::make_tuple(std::make_tuple(std::string("amount"), self->amount)); })
      .def_pickle([](const c10::intrusive_ptr<Offset>& self) { return self->amount; }, [](double by) { return c10::make_intrusive<Offset>(by); });
  m.def("total(Tensor x, int[][] grid, bool[] on, str[] tags) -> Tensor");
}
TORCH_LIBRARY_IMPL(kit, CompositeExplicitAutograd, m) {
  m.impl("total", [](const at::Tensor& x, std::vector<std::vector<int64_t>> grid, c10::List<bool> on, std::vector<std::string> tags) {
    return x.add(grid[1][0] + (on.get(1) ? 100 : 0) + static_cast<int64_t>(tags[0].size()));
  });
}
"""


def test_custom_operators_and_objects_come_from_a_library():
    Path("kit.cpp").write_text(CUSTOM)
    paths = [f"-I{path}" for path in torch.utils.cpp_extension.include_paths()] + [
        f"-L{path}" for path in torch.utils.cpp_extension.library_paths()
    ]
    subprocess.run(
        ["g++", "-std=c++20", "-shared", "-fPIC", "kit.cpp", "-o", "kit.so", *paths, "-ltorch_cpu", "-lc10"], check=True
    )
    torch.ops.load_library("kit.so")

    @torch._library.register_fake_class("kit::Offset")
    class FakeOffset:
        @classmethod
        def __obj_unflatten__(cls, _):
            return cls()

        def shift(self, x):
            return x + 0.0

    class Custom(nn.Module):
        def __init__(self, with_object):
            super().__init__()
            self.offset = torch.classes.kit.Offset(0.5) if with_object else None

        def forward(self, tokens):
            total = torch.ops.kit.total(tokens, [[1], [20, 3]], [False, True], ["abc"])
            return self.offset.shift(total) if self.offset else total

    archive(Custom(False))
    refuse(FORWARD, "kit.total.default", "--load-library")
    assert_forward(TOKENS + 123, "--load-library kit.so")
    archive(Custom(True))
    assert_forward(TOKENS + 123.5, "--load-library kit.so")
