"""An export on the meta device records choices that a real device would not have made."""

import pytest
import torch
import transformers
from harness import (
    TOKENS,
    Scorer,
    archive,
    assert_answers_like,
    assert_weights,
    checkpoint,
    program_of,
    refuse,
    run,
    skeleton,
)
from torch import nn

FILL = "materialize in.pt2 --weights new.safetensors -o out.pt2"
IDS = TOKENS[None]


def all_tensors(model):
    return model.state_dict() | dict(model.named_buffers())


class Attention(nn.Module):
    def __init__(self):
        super().__init__()
        self.table = nn.Embedding(20, 12)

    def forward(self, tokens):
        heads = self.table(tokens).view(1, 3, 2, 6).transpose(1, 2)
        with torch.no_grad():
            mixed = nn.functional.scaled_dot_product_attention(heads, heads, heads).contiguous()
            return mixed.view(6, 6), mixed.view_as(torch.empty(36)), mixed.view(torch.int32)


class Convolution(nn.Module):
    def __init__(self):
        super().__init__()
        self.table, self.conv = nn.Embedding(20, 32), nn.Conv2d(2, 3, 2)

    def forward(self, tokens):
        image = self.table(tokens).view(3, 4, 4, 2).permute(0, 3, 1, 2)
        return self.conv(image).contiguous().view(3, -1)


@pytest.mark.parametrize("build", [Attention, Convolution])
def test_a_view_of_a_result_that_is_not_contiguous_on_the_cpu(build):
    skeleton(build, args=(IDS,))
    model = build()
    checkpoint(model.state_dict())
    run(FILL)
    assert_answers_like("out.pt2", model, (IDS,))
    run("benchmark out.pt2 --forward --repetitions 1")


def test_a_write_through_a_view_still_reaches_its_base():
    class Writer(Scorer):
        def forward(self, tokens):
            scores = super().forward(tokens)
            scores.view(-1)[::5].zero_()
            return scores

    skeleton(Writer)
    model = Writer()
    checkpoint(model.state_dict())
    run(FILL)
    assert_answers_like("out.pt2", model)


def test_zeros_fill_caches_and_lost_constants():
    class Lossy(Scorer):
        def __init__(self):
            super().__init__()
            self.register_buffer("cache", torch.zeros(12), persistent=False)

        def forward(self, tokens):
            return super().forward(tokens).maximum(torch.tensor(0.0, device=tokens.device)) + self.cache

    skeleton(Lossy)
    model = Lossy()
    checkpoint(model.state_dict())
    refuse(FILL, "cache", "lifted_tensor", "--zeros")
    assert "--zeros tabel" in run(f"{FILL} --zeros '*' --zeros tabel").stderr
    assert_answers_like("out.pt2", model)
    run("materialize out.pt2 --zeros '*' -o again.pt2")
    assert_weights("again.pt2", model.state_dict())


def test_a_counter_that_the_graph_never_reads_is_not_demanded():
    def build(is_training):
        return nn.Sequential(nn.Embedding(20, 4), nn.BatchNorm1d(4)).train(is_training)

    model = build(False)
    checkpoint({name: tensor for name, tensor in model.state_dict().items() if "tracked" not in name})
    skeleton(lambda: build(True))
    refuse(FILL, "num_batches_tracked")
    skeleton(lambda: build(False))
    run(FILL)
    assert_answers_like("out.pt2", model)


def test_a_kernel_that_the_cpu_lacks_is_named_and_the_advice_works():
    def build(**settings):
        config = transformers.MixtralConfig(
            vocab_size=30, hidden_size=8, intermediate_size=12, num_hidden_layers=1, num_attention_heads=2, **settings
        )
        config.update({"num_key_value_heads": 1, "use_cache": False})
        return transformers.MixtralForCausalLM(config).eval()

    model = build()
    checkpoint(all_tensors(model))
    skeleton(build, args=(IDS,))
    refuse(FILL, "histc", "experts_implementation='batched_mm'")
    skeleton(lambda: build(experts_implementation="batched_mm"), args=(IDS,))
    run(FILL)
    torch.testing.assert_close(program_of("out.pt2").module()(IDS).logits, model(IDS).logits)


def test_a_kernel_that_a_gpu_lacks_is_named():
    class Counter(nn.Module):
        def forward(self, tokens):
            return tokens.T @ tokens

    archive(Counter(), args=(IDS,))
    refuse("materialize in.pt2 --device cuda -o out.pt2", "matmul", "int64")
