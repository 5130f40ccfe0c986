"""Changes that fit by name, shape and dtype, and would still give a model that answers wrongly."""

import json
from pathlib import Path

import pt2kit
import pytest
import torch
from harness import (
    TOKENS,
    Bag,
    Scorer,
    archive,
    assert_answers_like,
    assert_weights,
    checkpoint,
    compile_to,
    pasted_advice,
    refuse,
    run,
    run_json,
    skeleton,
)
from torch import nn
from torch.export.pt2_archive._package import package_pt2
from torch.nn.utils import prune

APPLY = "apply-delta in.pt2 new.safetensors -o out.pt2"
FILL = "materialize in.pt2 --weights new.safetensors -o out.pt2"
ROWS = (torch.linspace(-1, 1, 32).reshape(2, 16),)
CODES = torch.arange(-96, 96, dtype=torch.int8).reshape(12, 16)


@pytest.mark.parametrize("dtype", [torch.int8, torch.float8_e4m3fn])
def test_codes_are_not_cast_without_their_scale_whatever_it_is_called(dtype):
    archive(Scorer())
    for name, shape in {"weight_scale": (), "alpha": (12,), "step": (12, 2), "weight.q": (1,), "s": (2, 3)}.items():
        checkpoint({"head.weight": CODES.to(dtype), f"head.{name}": torch.full(shape, 0.01)})
        for line in (FILL, f"{APPLY} --ignore-unknown", f"{APPLY} --only head.weight", f"{FILL} --exclude head.{name}"):
            refuse(line, f"head.{name}")
    checkpoint({"head.weight": CODES.to(dtype), "head.bias": torch.ones(12), "table.step": torch.ones(())})
    run(f"{FILL} --allow unused-tensors")
    assert_weights("out.pt2", {"head.weight": CODES.to(dtype).float()})


def test_a_map_does_not_hide_a_scale():
    archive(Scorer())
    checkpoint({"fc.w": CODES.t(), "fc.k": torch.ones(12)})
    rules = [{"transpose": "fc.w"}, {"rename": "fc.w", "to": "head.weight"}]
    Path("map.json").write_text(json.dumps({"rules": rules}))
    refuse(f"{FILL} --map map.json", "fc.k")


@pytest.mark.parametrize(
    ("forward", "scale"),
    [
        (lambda self, x: x @ (self.codes * self.far.k[:, None]).t(), "far.k"),
        (lambda self, x: x @ (self.codes.float().t() / self.far.k), "far.k"),
        (lambda self, x: (x @ self.codes.float().t()) * self.far.k, "far.k"),
        (lambda self, x: x @ (self.codes.float() * 0.01).t(), "a number"),
        (lambda self, x: x @ self.codes.float().t() + self.far.k, None),
    ],
)
def test_the_graph_shows_the_scale_of_a_target(forward, scale):
    model = type("Model", (Bag,), {"forward": forward})({"codes": CODES})
    model.far = Bag({"k": torch.rand(12)})
    archive(model, args=ROWS)
    checkpoint({"codes": torch.ones(12, 16)})
    refuse(APPLY, scale) if scale else run(APPLY)
    model.codes = CODES.flip(0)
    checkpoint({"codes": model.codes})
    run(APPLY)
    assert_answers_like("out.pt2", model, ROWS)


class Leftover(nn.Module):
    """A float layer, and a quantized copy that is read instead."""

    def __init__(self, copy_name):
        super().__init__()
        self.head, self.spare, self.copy_name = nn.Linear(16, 12), nn.Linear(3, 3), copy_name
        self.register_buffer(copy_name, CODES)

    def forward(self, x):
        return nn.functional.linear(x, getattr(self, self.copy_name) * 0.01, self.head.bias)


@pytest.mark.parametrize("copy_name", ["_frozen_param3", "packed"])
def test_a_weight_that_the_graph_never_reads(copy_name):
    archive(Leftover(copy_name), args=ROWS)
    checkpoint({"head.weight": torch.ones(12, 16), "head.bias": torch.ones(12), "spare.bias": torch.ones(3)})
    for line in (APPLY, FILL):
        refuse(line, "head.weight", copy_name, "stale")
        warning = run(f"{line} --exclude head.weight").stderr
        assert "never reads spare.bias" in warning and "head.bias" not in warning
    with pytest.raises(pt2kit.Error, match="stale"):
        pt2kit.load("in.pt2").prepare("new.safetensors")


class Shared(Scorer):
    """As in T5: `shared` is in every checkpoint, and only the modules that are tied to it are called."""

    def __init__(self):
        super().__init__()
        self.shared = nn.Embedding(20, 16)
        self.table.weight = self.shared.weight


@pytest.mark.parametrize("origin", ["real", "meta", "copied"])
def test_the_unread_side_of_a_tie_reaches_the_outputs(origin):
    old, new = Shared(), Shared()
    if origin == "copied":
        old.table.weight = nn.Parameter(old.shared.weight.clone())
    if origin != "meta":
        archive(old)
    else:
        skeleton(Shared)
        run(f"materialize in.pt2 --weights {checkpoint(old.state_dict())} -o in.pt2")
    checkpoint({name: tensor for name, tensor in new.state_dict().items() if name != "table.weight"})
    assert not run(pasted_advice(APPLY) if origin == "copied" else APPLY).stderr
    assert_answers_like("out.pt2", new)


@pytest.mark.parametrize("name", ["table.weight", "shared.weight"])
def test_a_tie_is_read_under_either_name(name):
    archive(Shared())
    checkpoint({name: torch.ones(20, 16)})
    assert not run(APPLY).stderr


def test_an_export_that_ties_more_than_its_checkpoint():
    def tied():
        model = Shared()
        model.head.weight = model.table.weight = model.shared.weight = nn.Parameter(torch.randn(12, 16))
        return model

    skeleton(tied)
    state = {name: tensor for name, tensor in tied().state_dict().items() if name != "table.weight"}
    checkpoint(state)
    run(FILL)
    checkpoint(state | {"head.weight": torch.ones(12, 16)})
    refuse(FILL, "table.weight", "head.weight", "shared.weight")
    warning = run(f"{FILL} --weights {checkpoint({'table.weight': state['shared.weight']}, 'later')}").stderr
    assert "head.weight is tied to table.weight" in warning


def test_models_that_share_storage_change_together_or_not_at_all():
    table = nn.Embedding(20, 16)
    models = {"a": nn.Sequential(table, nn.ReLU()), "b": nn.Sequential(table, nn.Tanh())}
    settings = {"package": True, "package_constants_in_so": False, "package_constants_on_disk_format": "pickle_weights"}
    options = {f"aot_inductor.{key}": value for key, value in settings.items()}
    files = {
        name: torch._inductor.aot_compile(torch.export.export(model, (TOKENS,)).module(), (TOKENS,), options=options)
        for name, model in models.items()
    }
    package_pt2("in.pt2", aoti_files=files)
    checkpoint({"0.weight": torch.ones(20, 16)})
    for line in (APPLY, FILL):
        refuse(f"{line} --model a", "b:0.weight", "would change too")
    checkpoint({"a:0.weight": torch.ones(20, 16)})
    run(APPLY)
    run("extract out.pt2 --model b -o b.safetensors")
    assert_weights("b.safetensors", {"0.weight": torch.ones(20, 16)})


def test_a_frozen_package_takes_no_change():
    model = Scorer(12).eval()
    model.head.weight = model.table.weight
    with torch.no_grad(), torch._inductor.config.patch(freezing=True):
        compile_to("in.pt2", torch.export.export(model, (TOKENS,)))
    names = [tensor["name"] for tensor in run_json("inspect in.pt2")["models"][0]["tensors"]]
    checkpoint({name: torch.ones(12, 16) for name in names if "_frozen" not in name and name.endswith("weight")})
    refuse(APPLY, "froz")


class Cached(Scorer):
    def __init__(self):
        super().__init__()
        self.register_buffer("last", torch.zeros(3, 12), persistent=False)

    def forward(self, tokens):
        return self.last.add_(super().forward(tokens)) * 1


@pytest.mark.parametrize("decomposed", [False, True])
def test_a_cache_is_no_part_of_a_base(decomposed):
    program = torch.export.export(Cached().requires_grad_(False), (TOKENS,))
    torch.export.save(program.run_decompositions() if decomposed else program, "in.pt2")
    run(f"apply-delta in.pt2 {checkpoint({'head.bias': torch.ones(12)})} -o next.pt2")
    run("make-delta in.pt2 next.pt2 -o step")
    run(f"apply-delta in.pt2 {checkpoint({'last': torch.ones(3, 12)})} -o used.pt2")
    run("apply-delta used.pt2 step -o out.pt2")
    assert_weights("out.pt2", {"head.bias": torch.ones(12), "last": torch.ones(3, 12)})
    run("make-delta in.pt2 used.pt2 -o fill")
    run("apply-delta in.pt2 fill -o out.pt2")
    assert_weights("out.pt2", {"last": torch.ones(3, 12)})


def test_an_infinite_parameter_is_named_by_whatever_brings_it_in():
    model = Scorer()
    model.register_buffer("mask", torch.full((3,), -torch.inf))
    archive(model)
    assert not run_json("verify in.pt2 --strict")["findings"]
    state = model.state_dict() | {"head.bias": torch.full((12,), torch.inf)}
    checkpoint(state, "whole")
    checkpoint({name: tensor.half() for name, tensor in state.items()}, "half")
    checkpoint({"head.bias.rows": torch.tensor([2]), "head.bias.values": torch.tensor([-torch.inf])}, "rows")
    refuse("make-delta in.pt2 whole -o packed", "head.bias", "infinit")
    run("make-delta in.pt2 whole --allow-nan -o packed")
    lines = [f"apply-delta in.pt2 {delta}" for delta in ("whole", "half", "rows", "packed")]
    for line in [*lines, "materialize in.pt2 --weights whole"]:
        refuse(f"{line} -o out.pt2", "head.bias", "infinit")
        warning = run(f"{line} --allow-nan -o out.pt2").stderr
        assert [text.split()[2] for text in warning.splitlines() if "infinit" in text] == ["head.bias:"]
    assert [item["subject"] for item in run_json("verify out.pt2", 1)["findings"]] == ["head.bias"]
    run("verify out.pt2 --allow-nan")
    with pytest.warns(UserWarning, match="head.bias"):
        pt2kit.load("in.pt2").apply_delta("packed", allow_nan=True)


@pytest.mark.parametrize(
    ("wanted", "given"),
    [
        (["text.lm.p.weight", "eye.weight"], ["text.p.weight"]),
        (["a.x.weight", "a.y.weight"], ["it's here.x.weight", "it's here.y.weight"]),
        (["net.norm.weight", "net.norm.bias", "net.p.weight"], ["norm.gamma", "norm.beta", "p.weight"]),
    ],
)
def test_suggested_flags_work_when_pasted(wanted, given):
    model = Bag({})
    for size, name in enumerate(wanted, 2):
        *path, leaf = name.split(".")
        module = model
        for part in path:
            if not hasattr(module, part):
                module.add_module(part, Bag({}))
            module = getattr(module, part)
        module.register_buffer(leaf, torch.zeros(size))
    archive(model)
    checkpoint({name: torch.ones(size) for size, name in enumerate(given, 2)})
    run(pasted_advice(APPLY))
    assert_weights("out.pt2", {name: torch.ones(size) for size, name in enumerate(wanted[: len(given)], 2)})


def test_no_flag_is_suggested_where_equal_shapes_leave_a_choice():
    def attention(*names):
        return nn.ModuleDict({"layer": nn.ModuleDict({name: nn.Linear(4, 4) for name in names})})

    def exported(*names):
        model = Bag({})
        model.block = attention(*names)
        return model

    new = exported("query", "key", "value", "dense").state_dict()
    checkpoint(new)
    archive(exported("o_proj", "q_proj", "k_proj", "v_proj"))
    run(pasted_advice(APPLY))
    pairs = {"q_proj": "query", "k_proj": "key", "v_proj": "value", "o_proj": "dense"}
    assert_weights("out.pt2", {f"block.layer.{a}.weight": new[f"block.layer.{b}.weight"] for a, b in pairs.items()})
    archive(exported("first", "second", "third", "fourth"))
    assert "would help" not in refuse(APPLY)


@pytest.mark.parametrize("wrap", [prune.identity, nn.utils.spectral_norm, nn.utils.parametrizations.weight_norm])
def test_no_flag_is_suggested_that_takes_part_of_a_weight(wrap):
    skeleton(Scorer)
    model = Scorer()
    wrap(model.head, "weight")
    checkpoint(model.state_dict())
    assert "would help" not in refuse(FILL, "head.weight")
