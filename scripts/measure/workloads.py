"""The models and files that are measured. Each is made once, in the current folder."""

import json
import math
from pathlib import Path

import torch
from timing import output_of, pt2
from torch import nn

IDS = torch.tensor([5, 1, 8])
CHANGED_SHARE = 0.01
LORA_RANK, LORA_SCALE = 16, 2

State = dict[str, torch.Tensor]


def save_tensors(tensors: dict[str, torch.Tensor], path: str) -> None:
    """By way of pt2, since a GPU machine may lack the safetensors package."""
    torch.save({name: tensor.detach() for name, tensor in tensors.items()}, "staging.pt")
    output_of(pt2(f"extract staging.pt -o {path}"))
    Path("staging.pt").unlink()


def export(model: nn.Module, args: tuple[torch.Tensor, ...], path: str) -> None:
    torch.export.save(torch.export.export(model, args), path)


def table_and_layers(rows: int, layers: int, width: int = 2048) -> nn.Module:
    return nn.Sequential(
        nn.Embedding(rows, 128), nn.Linear(128, width), *(nn.Linear(width, width) for _ in range(layers))
    ).bfloat16()


def save_rows(rows: int, path: str) -> None:
    save_tensors(
        {"0.weight.rows": torch.randperm(rows)[:2000].clone(), "0.weight.values": torch.randn(2000, 128)}, path
    )


def step_some(state: State) -> None:
    """Moves a share of the 16-bit values to a neighbour, as a step of training does."""
    for tensor in state.values():
        words = tensor.view(torch.int16).view(-1)
        chosen = ((torch.rand(len(words)) < CHANGED_SHARE) & (tensor.view(-1) != 0)).nonzero().view(-1)
        words[chosen] += torch.randint_like(chosen, 2, dtype=torch.int16) * 2 - 1


def save_lora(
    layers: State, folder: str, dtype: torch.dtype, transposed: bool = False, rank: int = LORA_RANK
) -> dict[str, State]:
    """Writes a random adapter as PEFT would, and returns each weight's left and right factors."""
    tensors: State = {}
    factors = {}
    for name, weight in layers.items():
        outputs, inputs = weight.T.shape if transposed else weight.shape
        a, b = (torch.randn(shape).div(32).to(dtype) for shape in ((rank, inputs), (outputs, rank)))
        stem = f"base_model.model.{name.removesuffix('.weight')}"
        tensors |= {f"{stem}.lora_A.weight": a, f"{stem}.lora_B.weight": b}
        factors[name] = {"left": a.T, "right": b.T} if transposed else {"left": b, "right": a}
    Path(folder).mkdir(exist_ok=True)
    config: dict[str, object] = {
        "peft_type": "LORA",
        "r": rank,
        "lora_alpha": rank * LORA_SCALE,
        "fan_in_fan_out": transposed,
    }
    config["target_modules"] = [name.removesuffix(".weight") for name in layers]
    Path(folder, "adapter_config.json").write_text(json.dumps(config))
    save_tensors(tensors, f"{folder}/adapter_model.safetensors")
    return factors


def merged(state: State, factors: dict[str, State]) -> State:
    """Sums in order of rank, since a matrix product leaves its order, and so its last bits, to the processor."""
    result = {}
    for name, pair in factors.items():
        product = torch.zeros(state[name].shape)
        for column, row in zip(pair["left"].float().T, pair["right"].float(), strict=True):
            product += torch.outer(column, row)
        result[name] = (state[name].detach().float() + LORA_SCALE * product).to(state[name].dtype)
    return result


def require_bits(found: State, expected: State, after: str) -> None:
    for name, tensor in expected.items():
        if not torch.equal(*(side.detach().cpu().reshape(-1).view(torch.uint8) for side in (found[name], tensor))):
            raise RuntimeError(f"{name} is not what PyTorch gives, after: {after}")


def make_gigabyte() -> None:
    """A bfloat16 archive that is half table and half dense layers, and a delta of each form for it."""
    if Path("rows.st").exists():
        return
    torch.manual_seed(0)
    with torch.device("meta"):
        export(table_and_layers(2_000_000, 64), (IDS.to("meta"),), "meta.pt2")
    model = table_and_layers(2_000_000, 64)
    export(model, (IDS,), "1gb.pt2")
    state = model.state_dict()
    save_tensors({name: tensor.float() * 1.001 for name, tensor in state.items()}, "float32.st")
    step_some(state)
    save_tensors(state, "stepped.st")
    save_rows(2_000_000, "rows.st")


def entropy_bytes(elements: int) -> float:
    """Of which elements moved, and in which direction."""
    p = CHANGED_SHARE
    return elements * (p - p * math.log2(p) - (1 - p) * math.log2(1 - p)) / 8


def make_table(rows: int, stem: str) -> None:
    """STEM.pt2 with one bfloat16 table of zeros, made without holding it, and STEM.st with 2,000 new rows."""
    if Path(f"{stem}.st").exists():
        return
    with torch.device("meta"):
        export(nn.Sequential(nn.Embedding(rows, 128, dtype=torch.bfloat16)), (IDS.to("meta"),), f"{stem}-meta.pt2")
    header = json.dumps({"0.weight": {"dtype": "BF16", "shape": [rows, 128], "data_offsets": [0, rows * 256]}}).encode()
    with open(f"{stem}-zeros.st", "wb") as file:
        file.write(len(header).to_bytes(8, "little") + header)
        file.truncate(file.tell() + rows * 256)
    output_of(pt2(f"materialize {stem}-meta.pt2 --weights {stem}-zeros.st -o {stem}.pt2"))
    save_rows(rows, f"{stem}.st")


class Recommender(nn.Module):
    """In the style of DLRM: embedding bags and a dense tower, whose pairwise products feed a second tower."""

    def __init__(self, tables: int = 8, rows: int = 100_000) -> None:
        super().__init__()
        self.bags = nn.ModuleList(nn.EmbeddingBag(rows, 32, mode="sum") for _ in range(tables))
        self.bottom = nn.Sequential(nn.Linear(13, 128), nn.ReLU(), nn.Linear(128, 32))
        self.top = nn.Sequential(nn.Linear((tables + 1) ** 2, 256), nn.ReLU(), nn.Linear(256, 1), nn.Sigmoid())

    def forward(self, dense: torch.Tensor, ids: torch.Tensor) -> torch.Tensor:
        features = torch.stack([self.bottom(dense), *(bag(ids[i]) for i, bag in enumerate(self.bags))], 1)
        return self.top((features @ features.mT).flatten(1))

    @staticmethod
    def inputs() -> tuple[torch.Tensor, ...]:
        return torch.randn(64, 13), torch.randint(100_000, (8, 64, 10))
