"""`pt2 run`, against PyTorch's own answers and forward hooks."""

import contextlib
import copy
import math

import pt2kit
import pytest
import safetensors.torch
import torch
from harness import TOKENS, Scorer, archive, checkpoint, refuse, run, run_json, skeleton, tiny_llama
from quantizers import by_pt2e, by_torchao
from torch import nn
from torch._higher_order_ops.scan import scan
from torch.utils._pytree import tree_leaves

X = torch.linspace(-2, 2, 24).view(3, 8)


def tower():
    return nn.Sequential(*(nn.Sequential(nn.Linear(8, 8), nn.ReLU(inplace=True), nn.LayerNorm(8)) for _ in range(3)))


def outputs_of(line):
    run(f"run {line} -o y.st")
    found = safetensors.torch.load_file("y.st")
    return [found[str(i)] for i in range(len(found))]


def hooked(model, *args):
    """What each module returns, call by call, in the order that they first return."""
    seen = {}
    model = copy.deepcopy(model)
    for name, module in model.named_modules():
        module.register_forward_hook(
            lambda _, __, out, name=name: seen.setdefault(name, []).append(
                tree_leaves(out)[0].detach().double().clone()
            )
        )
    model(*args)
    return seen


def assert_errors_match_hooks(report, found, expected):
    errors = {
        name: max(((a - b).norm() / b.norm()).item() for a, b in zip(calls, expected[name], strict=True))
        for name, calls in found.items()
    }
    assert [row["name"] for row in report["modules"]] == list(errors)
    assert [row["calls"] for row in report["modules"]] == [len(calls) for calls in found.values()]
    assert [row["relative_error"] for row in report["modules"]] == pytest.approx(list(errors.values()), 1e-2, 1e-6)


class Pair(nn.Module):
    def forward(self, left, Right):
        return left - 2 * Right


def test_inputs_by_name_and_their_checks():
    rows = torch.export.Dim("rows", min=3, max=9)
    archive(Pair(), args=(X, X + 1), dynamic_shapes=({0: rows}, {0: rows}))
    a, b = torch.randn(2, 4, 8)
    for names in (("left", "Right"), ("0", "1"), ("left", "right")):
        given = checkpoint(dict(zip(names, (a, b), strict=True)))
        torch.testing.assert_close(outputs_of(f"in.pt2 --inputs {given}"), [a - 2 * b])
    for tensors, words in [
        ({"left": a, "rihgt": b}, "named left, right"),
        ({"left": a}, "right is missing"),
        ({"left": a, "0": a}, "twice"),
        ({"left": a, "right": b.double()}, "expected float32"),
        ({"left": a, "right": b[:3]}, "other sizes make"),
        ({"left": a[:2], "right": b[:2]}, "below the smallest"),
        ({"left": a, "right": b[0]}, "found float32 [8]"),
    ]:
        refuse(f"run in.pt2 --inputs {checkpoint(tensors)} -o z.st", words)
    refuse("run in.pt2 --inputs new.safetensors -o new.safetensors", "would replace")
    refuse("run in.pt2 --rtol 0.1", "--against")


def test_expected_outputs_and_python():
    model = archive(Scorer())
    checkpoint({"0": model(TOKENS)}, "y.st")
    assert "in.pt2 passed" in run("run in.pt2 --expect y.st").stdout
    report = pt2kit.run("in.pt2", delta={"head.bias": model.head.bias + 1}, expect="y.st", against="in.pt2")
    assert not report["passed"] and report["first_divergence"] == "head" and len(report["failures"]) == 2


def test_stand_in_inputs_prove_nothing():
    skeleton(Scorer)
    weights = checkpoint(Scorer().state_dict())
    assert "--inputs" in run(f"run in.pt2 --weights {weights}").stderr
    refuse(f"run in.pt2 --weights {weights} --against in.pt2", "real inputs")
    flags = (
        f"--inputs {checkpoint({'tokens': TOKENS}, 'x.st')} --delta {checkpoint({'head.bias': torch.ones(12)}, 'd')}"
    )
    assert run_json(f"run in.pt2 --weights {weights} {flags} --against in.pt2", 1)["first_divergence"] == "head"


def test_scan():
    class Recurrence(nn.Module):
        def forward(self, x):
            def step(carry, row):
                state = (carry[0] * 0.5 + row * x[0]).tanh()
                return (state, carry[1] + 1), (state.sum(), row * carry[1])

            return scan(step, (torch.zeros(8), torch.ones(())), x, reverse=True)

    archive(Recurrence(), args=(X,))
    torch.testing.assert_close(outputs_of("in.pt2"), tree_leaves(Recurrence()(X)))


def test_auto_functionalized_v2_on_bases_and_views():
    with torch.library._scoped_library("gates", "FRAGMENT") as library:
        library.define("twice(Tensor(a!) x, Tensor(b!)[] more, Tensor(c!)? none, float by) -> Tensor")

        def twice(x, more, none, by):
            for tensor in (x, *more):
                tensor.mul_(by)
            return x.sum()

        library.impl("twice", twice, "CompositeExplicitAutograd")

        class Views(nn.Module):
            def forward(self, x):
                a, b, c = x + 1, x + 2, (x + 3).t()
                total = torch.ops.gates.twice(a, [b[1:], c[::2, 1]], None, 3.0)
                return x, a, b, c, total

        with torch._inductor.config.patch(enable_auto_functionalized_v2=True):
            program = torch.export.export(Views(), (X,)).run_decompositions()
        assert "auto_functionalized_v2" in program.graph_module.code
        torch.export.save(program, "in.pt2")
        refuse("run in.pt2", "gates.twice.default", "--load-library")
        # In this process the operator is there.
        pt2kit.run("in.pt2", output="y.st")
        found = safetensors.torch.load_file("y.st")
        torch.testing.assert_close([found[str(i)] for i in range(5)], list(Views()(X)))


@pytest.mark.parametrize("decompose", [False, True])
def test_module_errors_are_those_of_forward_hooks(decompose):
    class Shared(nn.Module):
        def __init__(self):
            super().__init__()
            self.tower, self.again = tower(), nn.Linear(8, 8)

        def forward(self, x):
            # Decomposing forgets the modules inside such a block.
            with contextlib.nullcontext() if decompose else torch.no_grad():
                x = self.tower(x)
            return self.again(self.again(x).sin())

    old = Shared()
    program = torch.export.export(old, (X,))
    torch.export.save(program.run_decompositions() if decompose else program, "in.pt2")
    new = copy.deepcopy(old).requires_grad_(False)
    new.tower[1][0].weight.copy_(old.tower[1][0].weight.t())
    report = run_json(f"run in.pt2 --delta {checkpoint(new.state_dict())} --against in.pt2", 1)
    assert report["first_divergence"] == "tower.1.0" and report["first_fault"] is None
    assert_errors_match_hooks(report, hooked(new, X), hooked(old, X))
    assert "first divergence" in run("run in.pt2 --delta new.safetensors --against in.pt2", 1).stdout
    summary = run("run in.pt2 --delta new.safetensors --against in.pt2 --rtol 100 --markdown").stdout
    assert summary.startswith("**in.pt2 + new.safetensors passed") and "| tower.1.0 |" in summary


def test_models_that_call_their_modules_in_different_orders():
    class Branches(nn.Module):
        def __init__(self, order):
            super().__init__()
            self.parts, self.order = nn.ModuleList(nn.Linear(8, 8) for _ in range(3)), order

        def forward(self, x):
            return sum(self.parts[i](x).relu_() for i in self.order)

    old, new = archive(Branches([0, 1, 2]), "old.pt2", (X,)), Branches([2, 0, 1])
    new.load_state_dict(old.state_dict() | {"parts.1.bias": torch.ones(8)})
    archive(new, args=(X,))
    assert_errors_match_hooks(run_json("run in.pt2 --against old.pt2", 1), hooked(new, X), hooked(old, X))


def test_a_parent_that_feeds_its_child_wrong_values_is_the_one_blamed():
    class Embedder(nn.Module):
        def __init__(self):
            super().__init__()
            self.first, self.offset, self.norm = nn.Linear(8, 8), nn.Parameter(torch.zeros(8)), nn.LayerNorm(8)

        def forward(self, x):
            return self.norm(self.first(x) + self.offset)

    archive(nn.Sequential(Embedder()), args=(X,))
    delta = checkpoint({"0.offset": torch.randn(8)})
    assert run_json(f"run in.pt2 --delta {delta} --against in.pt2", 1)["first_divergence"] == "0"


def test_a_module_that_writes_into_its_childs_output():
    class Patcher(nn.Module):
        def __init__(self):
            super().__init__()
            self.inner, self.patch = nn.Linear(8, 8), nn.Parameter(torch.zeros(3))

        def forward(self, x):
            y = self.inner(x)
            y[:, 0] = self.patch
            return y

    archive(nn.Sequential(Patcher(), nn.Tanh()), args=(X,))
    report = run_json(f"run in.pt2 --delta {checkpoint({'0.patch': torch.ones(3)})} --against in.pt2", 1)
    assert report["first_divergence"] == "0" and report["modules"][1]["relative_error"] > 0.1


def test_a_routers_choice_counts():
    class Router(nn.Linear):
        def forward(self, x):
            return super().forward(x).topk(2)

    class Experts(nn.Module):
        def __init__(self):
            super().__init__()
            self.gate, self.experts = Router(8, 6, bias=False), nn.Embedding(6, 8)

        def forward(self, x):
            weights, chosen = self.gate(x)
            return self.experts(chosen) * weights[..., None]

    delta = checkpoint({"gate.weight": archive(Experts(), args=(X,)).gate.weight.flip(0)})
    assert run_json(f"run in.pt2 --delta {delta} --against in.pt2", 1)["first_divergence"] == "gate"


def test_outputs_are_paired_by_their_keys():
    class Keyed(nn.Module):
        def __init__(self, **factors):
            super().__init__()
            self.factors = factors

        def forward(self, x):
            return {key: x * factor for key, factor in self.factors.items()}

    archive(Keyed(start=2, end=3), "old.pt2", (X,))
    for model, status in ((Keyed(end=3, start=2), 0), (Keyed(end=2, start=3), 1)):
        archive(model, args=(X,))
        run("run in.pt2 --against old.pt2", status)


def test_an_argument_that_the_graph_has_built_in():
    archive(Pair(), args=(X, 1.5))
    torch.save((X + 1, 1.5), "same.pt")
    torch.testing.assert_close(outputs_of("in.pt2 --inputs same.pt"), [X - 2])
    torch.save((X, 2.5), "other.pt")
    refuse("run in.pt2 --inputs other.pt", "args.1 is 2.5", "exported for 1.5")


def test_a_classifier_whose_scores_overflow():
    class Classifier(nn.Sequential):
        def forward(self, x):
            return super().forward(x).masked_fill(x > 1, -math.inf).argmax(-1)

    archive(Classifier(nn.Linear(8, 8)).half(), args=(X.half(),))
    run("run in.pt2")
    report = run_json(f"run in.pt2 --delta {checkpoint({'0.weight': torch.full((8, 8), -6e4)})}", 1)
    assert report["first_fault"]["module"] == "0" and "indices" in report["failures"][0]


def test_bfloat16_against_float32():
    wide = archive(tower(), "wide.pt2", (X,))
    narrow = archive(copy.deepcopy(wide).bfloat16(), args=(X.bfloat16(),))
    report = run_json(f"run in.pt2 --against wide.pt2 --rtol 0.2 --inputs {checkpoint({'input': X})}")
    assert_errors_match_hooks(report, hooked(narrow, X.bfloat16()), hooked(wide, X))
    assert run_json("run wide.pt2 --against in.pt2", 1)["first_divergence"] == "0.0"


def test_masks_of_different_dtypes_are_no_divergence():
    class Mask(nn.Module):
        def forward(self, x):
            return x.masked_fill(x > 1, torch.finfo(x.dtype).min).masked_fill(x < -1, -math.inf)

    archive(nn.Sequential(Mask(), nn.Softmax(0)), "wide.pt2", (X,))
    archive(nn.Sequential(Mask(), nn.Softmax(0)), args=(X.half(),))
    assert 1e-5 < run_json("run wide.pt2 --against in.pt2 --rtol 0.01")["modules"][0]["relative_error"] < 1e-3


@pytest.mark.parametrize("decompose", [False, True])
def test_torchao_against_float(decompose):
    floats = archive(tower().eval(), "floats.pt2", (X,))
    quantized = by_torchao(floats)
    program = torch.export.export(quantized, (X,))
    torch.export.save(program.run_decompositions() if decompose else program, "in.pt2")
    report = run_json("run in.pt2 --against floats.pt2 --rtol 0.2")
    assert_errors_match_hooks(report, hooked(quantized, X), hooked(floats, X))


@pytest.mark.parametrize("per_channel", [False, True])
def test_pt2e_against_float(per_channel):
    floats = archive(tower().eval(), "floats.pt2", (X,))
    quantized = archive(by_pt2e(floats, X, per_channel), args=(X,))
    assert torch.equal(outputs_of("in.pt2")[0], quantized(X))
    assert run_json("run in.pt2 --against floats.pt2", 1)["first_divergence"] == "0.0"


def test_activations_that_are_quantized_by_channel():
    import torch.ao.quantization.fx._decomposed  # noqa: F401

    class RoundTrip(nn.Module):
        def forward(self, x):
            operators, settings = torch.ops.quantized_decomposed, (1, -128, 127, torch.int8)
            scales, zero_points = torch.linspace(0.01, 0.2, 8), torch.arange(8)
            codes = operators.quantize_per_channel(x, scales, zero_points, *settings)
            return codes, operators.dequantize_per_channel(codes, scales, None, *settings, out_dtype=torch.half)

    archive(RoundTrip(), args=(X,))
    torch.testing.assert_close(outputs_of("in.pt2"), list(RoundTrip()(X)), rtol=0, atol=0)


def test_models_that_cannot_be_compared():
    archive(tower(), args=(X,))
    archive(nn.Linear(8, 5), "other.pt2", (X,))
    refuse("run in.pt2 --against other.pt2 --html page.html", "differ in number or in shape")
    archive(Pair(), "other.pt2", (X, X + 1))
    refuse("run in.pt2 --against other.pt2", "takes 2 tensors")
    archive(nn.Linear(8, 8), "other.pt2", (X,))
    assert "only the outputs" in run("run in.pt2 --against other.pt2", 1).stderr


def test_a_language_model():
    old = tiny_llama(attn_implementation="eager")
    ids = torch.randint(30, (2, 5))
    archive(old, args=(ids,))
    name = "model.layers.0.self_attn.o_proj"
    delta = checkpoint({f"{name}.weight": old.get_submodule(name).weight.t()})
    assert run_json(f"run in.pt2 --delta {delta} --against in.pt2", 1)["first_divergence"] == name
    archive(old.half(), args=(ids,))
    name = "model.layers.0.mlp.up_proj"
    delta = checkpoint({f"{name}.weight": torch.randn(12, 8).sign() * 6e4})
    assert run_json(f"run in.pt2 --delta {delta}", 1)["first_fault"]["module"] == name


class Attention(nn.Module):
    """Has every usual way to write a mask, and a harmless NaN, before the layers that may overflow."""

    def __init__(self):
        super().__init__()
        self.score, self.out = nn.Linear(8, 8), nn.Linear(8, 8)
        self.register_buffer("bias", torch.zeros(8).index_fill(0, torch.tensor(0), -math.inf))

    def forward(self, x, keep):
        mask = torch.empty_like(x)
        mask[:, :4] = 0
        mask[:, 4:] = torch.where(x[:, 4:] > 0, x[:, 4:].log(), 0)
        mask[:, 1] = -math.inf
        lowest = torch.zeros_like(x).masked_fill(torch.arange(8) == 2, torch.finfo(x.dtype).min)
        mask = (mask + lowest + lowest + self.bias).masked_fill(~keep, -math.inf)
        return self.out((self.score(x) + mask).softmax(-1) * 8)


@pytest.mark.parametrize("decompose", [False, True])
def test_an_overflow_is_blamed_and_masks_are_not(decompose):
    keep = torch.ones(3, 8, dtype=torch.bool)
    program = torch.export.export(Attention().half(), (X.half(), keep))
    torch.export.save(program.run_decompositions() if decompose else program, "in.pt2")
    assert run_json("run in.pt2")["first_fault"] is None
    for module in ("score", "out"):
        delta = checkpoint({f"{module}.weight": torch.full((8, 8), 6e4)})
        fault = run_json(f"run in.pt2 --delta {delta}", 1)["first_fault"]
        assert (fault["module"], fault["source"]) == (module, None)
        assert {node.name: str(node.target) for node in torch.export.load("in.pt2").graph.nodes}[
            fault["node"]
        ] == fault["operator"]


def test_faults_that_come_from_inputs_weights_and_a_row_that_is_all_masked():
    keep = torch.ones(3, 8, dtype=torch.bool)
    archive(Attention(), args=(X, keep))

    def fault_with(flags):
        return run_json(f"run in.pt2 {flags}", 1)["first_fault"]

    assert "softmax" in fault_with(f"--inputs {checkpoint({'x': X, 'keep': ~keep})}")["operator"]
    assert fault_with(f"--inputs {checkpoint({'x': X * math.nan, 'keep': keep})}")["source"] == "the input x"
    fault = fault_with(f"--delta {checkpoint({'out.bias': torch.full((8,), -math.inf)})} --allow-nan")
    assert (fault["module"], fault["source"]) == ("out", "the weight out.bias")


def test_a_trace_starts_from_the_buffers_as_they_were():
    class Running(nn.Module):
        def __init__(self):
            super().__init__()
            self.register_buffer("total", torch.zeros(3, 8))

        def forward(self, x):
            before = self.total + 1
            self.total.add_(x.log())
            return before + self.total

    archive(Running(), args=(X,))
    assert run_json("run in.pt2", 1)["first_fault"]["operator"] == "aten.log.default"


def test_an_output_that_is_masked_on_purpose():
    class Logits(nn.Linear):
        def forward(self, x):
            return super().forward(x).masked_fill(x < 0, -math.inf)

    archive(Logits(8, 8).half(), args=(X.half(),))
    report = run_json("run in.pt2", 1)
    assert report["first_fault"] is None and "--allow-masks" in report["failures"][0]
    run("run in.pt2 --allow-masks")
    delta = checkpoint({"weight": torch.full((8, 8), -6e4)})
    assert "linear" in run_json(f"run in.pt2 --allow-masks --delta {delta}", 1)["first_fault"]["operator"]
