"""Random deltas on random models: each is refused, or the archive answers as the model that PyTorch updated."""

import random
from pathlib import Path

import pytest
import torch
from harness import archive, checkpoint, program_of, run_either
from torch import nn

SIZE = 6
INPUTS = (torch.linspace(-1, 1, 2 * SIZE).reshape(2, SIZE),)


class Layer(nn.Module):
    def __init__(self, weight, is_transposed):
        super().__init__()
        self.weight, self.is_transposed = weight, is_transposed

    def forward(self, x):
        return x @ self.weight if self.is_transposed else nn.functional.linear(x, self.weight)


class Model(nn.Module):
    """Square layers that are apart, tied, transposes of each other, or overlapping windows. Some are never called."""

    def __init__(self, choose):
        super().__init__()
        dtype = choose.choice([torch.float32, torch.bfloat16])
        pool = torch.randn(3 * SIZE, SIZE + 2).to(dtype)
        weights = [nn.Parameter(torch.randn(SIZE, SIZE).to(dtype))]
        for _ in range(choose.randint(2, 5)):
            row, column, earlier = choose.randrange(2 * SIZE), choose.randrange(3), choose.choice(weights)
            window = pool[row : row + SIZE, column : column + SIZE]
            kinds = [torch.randn(SIZE, SIZE).to(dtype), earlier.detach().t(), window]
            weights.append(choose.choice([earlier, *map(nn.Parameter, kinds)]))
        self.layers = nn.ModuleList(Layer(weight, choose.random() < 0.5) for weight in weights)
        self.called = [index for index in range(len(weights)) if index == 1 or choose.random() < 0.7]
        self.requires_grad_(False)

    def forward(self, x):
        for index in self.called:
            x = self.layers[index](x.to(self.layers[0].weight.dtype)).tanh()
        return x


def random_delta(model, choose):
    """Returns a path, and the values that it gives as (weight, index, values)."""
    names = choose.sample(range(len(model.layers)), choose.randint(1, 2))
    layers = {f"layers.{index}": model.layers[index] for index in names}
    tensors, writes = {}, []
    if choose.random() < 0.25:
        Path("adapter_config.json").write_text('{"peft_type": "LORA", "r": 2, "lora_alpha": 1}')
        for name, layer in layers.items():
            a, b = (torch.randint(-4, 5, shape) / 4 for shape in ((2, SIZE), (SIZE, 2)))  # So that sums are exact.
            tensors |= {f"{name}.lora_A.weight": a, f"{name}.lora_B.weight": b}
            is_transposed = layer.is_transposed and int(name[7:]) in model.called
            writes.append((layer.weight, ..., layer.weight.float() + ((b @ a).t() if is_transposed else b @ a) / 2))
        return checkpoint(tensors, "adapter_model.safetensors"), writes
    for name, layer in layers.items():
        form, dtype = choose.choice(["", ".rows", ".indices"]), choose.choice([torch.float32, torch.float16])
        ids = torch.tensor(choose.sample(range(SIZE if form == ".rows" else SIZE * SIZE), 3))
        index = {"": ..., ".rows": ids, ".indices": (ids // SIZE, ids % SIZE)}[form]
        values = torch.randn(layer.weight[index].shape).to(dtype)
        tensors |= (
            {f"{name}.weight{form}": ids, f"{name}.weight.values": values} if form else {f"{name}.weight": values}
        )
        writes.append((layer.weight, index, values))
    return checkpoint(tensors), writes


@pytest.mark.parametrize("seed", range(12))
def test_a_delta_is_refused_or_gives_pytorchs_outputs(seed):
    choose = random.Random(seed)
    torch.manual_seed(seed)
    model = archive(Model(choose), args=INPUTS)
    applied = 0
    for _ in range(10):
        path, writes = random_delta(model, choose)
        before = Path("in.pt2").read_bytes()
        if not run_either(f"apply-delta in.pt2 {path} {choose.choice(['--in-place', '-o in.pt2'])}"):
            assert Path("in.pt2").read_bytes() == before
            continue
        for weight, index, values in writes:
            weight[index] = values.to(weight.dtype)
        # No write may have undone another.
        assert all(torch.equal(weight[index], values.to(weight.dtype)) for weight, index, values in writes)
        assert torch.equal(program_of("in.pt2").module()(*INPUTS), model(*INPUTS))
        applied += 1
    assert applied > 0
