"""The steps of scripts/gpu-check that go from a trainer's tensors through a channel to a server's."""

import shutil
from typing import Any

import torch
from timing import Figure, Figures, both, seconds_of
from workloads import IDS, State, require_bits, table_and_layers


def new_publisher(channel: str) -> Any:
    import pt2kit

    shutil.rmtree(channel, ignore_errors=True)
    return pt2kit.Publisher(channel, dtype="bfloat16")


def as_served(state: State) -> State:
    return {name: tensor.bfloat16() for name, tensor in state.items()}


def train(model: torch.nn.Module, device: str) -> None:
    """Leaves its work queued, as a trainer does."""
    model.zero_grad()
    model(IDS.to(device)).square().mean().backward()
    torch.optim.AdamW(model.parameters(), lr=1e-5).step()


def channel(device: str) -> Figures:
    """The README's loop: a `Publisher` with the trainer's tensors, and a bound model that pulls."""
    import pt2kit

    trainer, publisher = table_and_layers(40_000, 3).float().to(device), new_publisher("policy")
    turned = trainer.get_parameter("2.weight")
    turned.data = turned.data.T.contiguous().T
    publisher.publish(trainer.state_dict())
    with torch.device("meta"):
        server = table_and_layers(40_000, 3)
    weights, judge = pt2kit.load("policy", device=device), table_and_layers(40_000, 3).to(device)
    pt2kit.bind(server, weights)
    for step in range(1, 4):
        train(trainer, device)
        publisher.publish(trainer.state_dict())
        seconds = seconds_of(lambda: weights.pull("policy"))
        judge.load_state_dict(trainer.state_dict())
        require_bits(server.state_dict(), judge.state_dict(), f"step {step}")
        require_bits({"answer": server(IDS.to(device))}, {"answer": judge(IDS.to(device))}, f"step {step}")
        yield Figure(f"step {step} reached a bound model with PyTorch's bits: ms of the pull", seconds * 1e3)
    train(trainer, device)
    weights.apply_delta(trainer.state_dict(), max_change=0.5, save_undo="undo.st")
    require_bits(server.state_dict(), as_served(trainer.state_dict()), "a state dict on the same device")
    seconds = seconds_of(lambda: weights.apply_delta("undo.st"))
    require_bits(server.state_dict(), judge.state_dict(), "its undo")
    yield Figure("a state dict on the same device, and its undo, gave PyTorch's bits: ms of the undo", seconds * 1e3)


def slices(device: str) -> Figures:
    """One rank's fused rows and transposed columns follow a channel."""
    import pt2kit

    trainer, publisher = table_and_layers(40_000, 3).float().to(device), new_publisher("sliced")
    publisher.publish(trainer.state_dict())
    fused, turned = (torch.empty(rows, 2048, dtype=torch.bfloat16, device=device) for rows in (2048, 1024))
    held = {"2.weight": fused[:1024], "3.weight": fused[1024:], "4.weight": turned.T}
    origins = {"2.weight": (1024, 0), "3.weight": (1024, 0), "4.weight": (0, 1024)}
    live = pt2kit.attach("sliced", {name: pt2kit.Slice(view, origins[name]) for name, view in held.items()})
    train(trainer, device)
    publisher.publish(trainer.state_dict())
    seconds = seconds_of(lambda: live.pull("sliced"))
    state = as_served(trainer.state_dict())
    require_bits(held, {name: state[name][row:, column:] for name, (row, column) in origins.items()}, "a pull")
    yield Figure("attached slices took a step with PyTorch's bits: ms", seconds * 1e3)
    yield Figure("faults that verify found in them", not live.verify()["passed"], at_most=0)
    turned[5, 7] += 1
    yield Figure("writes by PyTorch that verify missed", live.verify()["passed"], at_most=0)


def fsdp(device: str) -> Figures:
    """A model under FSDP2 publishes in the background. One GPU makes a group of one rank."""
    import pt2kit
    import torch.distributed as dist
    from torch.distributed.fsdp import fully_shard

    shutil.rmtree("sharded", ignore_errors=True)
    dist.init_process_group("nccl" if device == "cuda" else "gloo", store=dist.HashStore(), rank=0, world_size=1)
    trainer = fully_shard(table_and_layers(40_000, 3).float().to(device), mesh=dist.init_device_mesh(device, (1,)))
    publisher = pt2kit.Publisher("sharded", dtype="bfloat16", group=dist.group.WORLD)
    for _ in range(4):
        train(trainer, device)
        seconds = seconds_of(lambda: publisher.publish(trainer, wait=False))
    publisher.flush()
    found = {name: torch.from_dlpack(tensor) for name, tensor in pt2kit.load("sharded", device=device).items()}
    require_bits(found, as_served({name: tensor.to_local() for name, tensor in trainer.state_dict().items()}), "FSDP2")
    dist.destroy_process_group()
    yield Figure("FSDP2's tensors reached a channel with PyTorch's bits: ms that the trainer was held", seconds * 1e3)


def publishing(device: str) -> Figures:
    """Publishes float32 tensors that are served as 1.05 GB of bfloat16, of which each step changes 1%."""
    with torch.device(device):
        state = table_and_layers(2_000_000, 64).float().state_dict()
    publisher, times = new_publisher("timed"), []
    size = sum(tensor.numel() * 2 for tensor in state.values())
    source = torch.zeros(size, dtype=torch.uint8, device=device)
    pinned = torch.zeros(size, dtype=torch.uint8, pin_memory=device == "cuda")
    for _ in range(5):
        for tensor in state.values():
            tensor[torch.rand_like(tensor) < 0.01] *= 1.008
        pinned[0] = source[0]  # This waits for the step.
        times.append(seconds_of(lambda: publisher.publish(state)))
    ours, download = sorted(times[2:])[1], seconds_of(lambda: pinned.copy_(source), 3)
    goal = 0.7 if device == "cuda" else None
    yield Figure(
        "publish: share of the rate of a pinned download", download / ours, both(ours, download), at_least=goal
    )
