"""The commands as Python functions, and state dicts in the place of files."""

import os
import signal
import subprocess
import sys
import threading
import time

import numpy as np
import pt2kit
import pytest
import torch
import transformers
from harness import (
    TOKENS,
    Scorer,
    archive,
    assert_weights,
    checkpoint,
    compile_to,
    folder_digest,
    run_json,
    tiny_llama,
)

IDS = TOKENS[None]


def test_each_function_returns_what_its_command_prints():
    archive(Scorer())
    checkpoint(Scorer().state_dict(), "new")
    for line, status, call in (
        ("inspect in.pt2 --stats --only head.*", 0, lambda: pt2kit.inspect("in.pt2", stats=True, only=["head.*"])),
        ("verify in.pt2 --device cuda", 1, lambda: pt2kit.verify("in.pt2", device="cuda")),
        ("materialize in.pt2 --weights new -o out", 0, lambda: pt2kit.materialize("in.pt2", "out", weights="new")),
        ("externalize in.pt2 --min-size 100 -o out", 0, lambda: pt2kit.externalize("in.pt2", "out", min_size=100)),
        ("extract in.pt2 --dtype fp16 -o out", 0, lambda: pt2kit.extract("in.pt2", "out", dtype=torch.float16)),
        ("diff in.pt2 new --atol 1e-9", 1, lambda: pt2kit.diff("in.pt2", "new", atol=1e-9)),
        ("make-delta in.pt2 new -o step", 0, lambda: pt2kit.make_delta("in.pt2", "new", "step")),
        ("apply-delta in.pt2 step new --dry-run", 0, lambda: pt2kit.apply_delta("in.pt2", "step", "new", dry_run=True)),
    ):
        assert call() == run_json(line, status), line
    report = pt2kit.benchmark("in.pt2", delta="step", forward=True, repetitions=1)
    assert {"delta/commit", "forward"} <= {row["run_name"] for row in report["benchmarks"]}


def test_tensors_of_any_layout_are_read_where_they_lie():
    base = torch.randn(6, 8, requires_grad=True)
    state = {
        "turned": base.t(),
        "window": base[1:5:2, 3:],
        "repeated": base[0].expand(3, 8),
        "product": base * 2,
        "scalar": torch.tensor(True),
        "empty": torch.zeros(0, 3),
        "small": base.detach().to(torch.float8_e4m3fn),
        "conjugate": torch.randn(3, dtype=torch.complex64).conj(),
    }
    with pytest.warns(UserWarning, match="epoch"):
        pt2kit.extract(state | {"array": np.arange(6).reshape(2, 3).T, "epoch": 3}, "out.safetensors")
    state["conjugate"] = state["conjugate"].resolve_conj()
    assert_weights("out.safetensors", state | {"array": torch.arange(6).reshape(2, 3).t()})


@pytest.mark.parametrize(
    ("value", "kind"),
    [
        (torch.ones(2, device="meta"), "refused"),
        (torch.eye(2).to_sparse(), "refused"),
        (torch.ones(3), "refused"),
        ({"nested": torch.ones(2)}, "usage"),
        (np.ones(2)[::-1], "invalid"),
        (torch.ones(2, dtype=torch.uint8).view(torch.float4_e2m1fn_x2), "refused"),
    ],
)
def test_a_bad_tensor_is_named_and_changes_nothing(value, kind):
    checkpoint({"first": torch.zeros(2), "second": torch.zeros(2)}, "in")
    digest, weights = folder_digest(), pt2kit.load("in")
    for apply in (weights.apply_delta, lambda delta: pt2kit.apply_delta("in", delta, in_place=True)):
        with pytest.raises(pt2kit.Error, match="second") as caught:
            apply({"first": torch.ones(2), "second": value})
        assert caught.value.kind == kind
    assert folder_digest() == digest and not torch.from_dlpack(weights["first"]).any()


def test_live_weights_may_be_their_own_delta():
    weights = pt2kit.load({"a": torch.zeros(2), "b": torch.ones(2)})
    weights.apply_delta({"a": weights["b"], "b": weights["a"]})
    assert [torch.from_dlpack(weights[name]).tolist() for name in "ab"] == [[1, 1], [0, 0]]


def test_progress_is_reported_and_may_stop_the_work():
    state, seen = {"a": torch.ones(8 << 20)}, []
    pt2kit.extract(state, "whole", progress=lambda done, total: seen.append((done, total)))
    assert len(seen) > 2 and seen == sorted(seen) and seen[-1][0] == seen[-1][1] >= state["a"].nbytes
    with pytest.raises(ZeroDivisionError):
        pt2kit.extract(state, "part", progress=lambda done, total: 1 / 0)
    assert os.listdir() == ["whole"]


def test_ctrl_c_stops_a_command_while_other_threads_run():
    def interrupt():
        time.sleep(0.2)
        os.kill(os.getpid(), signal.SIGINT)

    endless = {str(i): torch.ones(1).expand(1 << 31) for i in range(500)}
    with pytest.raises(KeyboardInterrupt):
        threading.Thread(target=interrupt).start()
        pt2kit.make_delta(endless, endless | {"0": torch.zeros(1).expand(1 << 31)}, "step")
    assert not os.listdir()


MEMORY = """
import re, pt2kit, torch
def peak(): return int(re.search(r"VmHWM:\\s+(\\d+)", open("/proc/self/status").read())[1]) >> 10
old, new = ({"w": torch.full((10_000, 8_000), value).t()} for value in (1.0, 2.0))
pt2kit.extract(old, "in", dtype="bf16")
weights = pt2kit.load("in")
before = peak()
pt2kit.make_delta(old, new, "step", like="in")
pt2kit.apply_delta("in", new, in_place=True)
weights.apply_delta(new)
print(peak() - before, float(torch.from_dlpack(weights["w"])[-1, -1]))
"""


def test_no_second_copy_is_made():
    growth, value = subprocess.run([sys.executable, "-c", MEMORY], capture_output=True, check=True).stdout.split()
    assert int(growth) < 128 and float(value) == 2


@pytest.mark.parametrize("tied", [False, True])
def test_a_server_follows_a_trainer_through_memory(tied):
    trainer = tiny_llama(tie_word_embeddings=tied)
    served, judge = (
        transformers.AutoModelForCausalLM.from_config(trainer.config, dtype=torch.bfloat16).eval() for _ in range(2)
    )
    served.save_pretrained("in")
    weights = pt2kit.load("in")
    pt2kit.bind(served, weights)
    optimizer = torch.optim.AdamW(trainer.parameters(), lr=0.01)
    for _ in range(3):
        trainer(IDS, labels=IDS).loss.backward()
        optimizer.step()
        weights.apply_delta(trainer.state_dict())
        judge.load_state_dict(trainer.state_dict())
        assert torch.equal(served(IDS).logits, judge(IDS).logits)
    assert (served.lm_head.weight is served.model.embed_tokens.weight) == tied


def test_bind_takes_a_base_models_checkpoint():
    config = transformers.GPT2Config(vocab_size=30, n_embd=8, n_layer=1, n_head=2)
    transformers.GPT2Model(config).save_pretrained("in")
    served = transformers.GPT2LMHeadModel(config).eval()
    pt2kit.bind(served, pt2kit.load("in"))
    assert torch.equal(served(IDS).logits, transformers.GPT2LMHeadModel.from_pretrained("in")(IDS).logits)


def test_bind_takes_a_compiled_package():
    compile_to("in.pt2", torch.export.export(Scorer(), (TOKENS,)))
    package, weights, new = torch._inductor.aoti_load_package("in.pt2"), pt2kit.load("in.pt2"), Scorer()
    with pytest.raises(pt2kit.Error, match="inlined"):
        pt2kit.bind(package, pt2kit.load(new.state_dict() | {"gain": torch.ones(1)}))
    with pytest.raises(pt2kit.Error, match="cannot be checked"):
        pt2kit.bind(package, pt2kit.load(new.state_dict()))
    pt2kit.bind(package, weights)
    weights.apply_delta(new.state_dict())
    del weights
    torch.testing.assert_close(package(TOKENS), new(TOKENS))
