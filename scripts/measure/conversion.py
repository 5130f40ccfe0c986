"""What it costs to convert a model's names and layouts as transformers does."""

import shutil
from functools import partial

import pt2kit
import torch
import transformers
from timing import Figure, Figures, both, cost_of, seconds_of


def conversion() -> Figures:
    """A trainer with fused experts publishes to a channel that stores them apart, and to one that stores them fused."""
    config = transformers.Qwen3MoeConfig(num_hidden_layers=1, vocab_size=4000)  # One layer of Qwen3-30B-A3B.
    model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
    state, publishers, times = model.state_dict(), {}, {}
    for layout in ("apart", "fused"):
        for folder in (layout, f"{layout}-channel"):
            shutil.rmtree(folder, ignore_errors=True)
        model.save_pretrained(layout, save_original_format=layout == "apart")
        pt2kit.publish(f"{layout}-channel", layout)
        publishers[layout], times[layout] = pt2kit.Publisher(f"{layout}-channel"), list[float]()
    for step in range(16):
        for tensor in state.values():
            tensor.view(torch.int16).view(-1)[step::100] ^= 1
        for layout in sorted(publishers, reverse=step % 2 == 0):
            times[layout].append(seconds_of(partial(publishers[layout].publish, state)))
    converted, plain = (sorted(times[layout][1:])[7] for layout in ("apart", "fused"))
    yield Figure(
        "a publish with 384 converted tensors: times one with none",
        converted / plain,
        both(converted, plain),
        at_most=1.1,
    )

    model.save_pretrained("trained", save_original_format=False)
    for line in (
        "make-delta apart trained -o step",
        "apply-delta apart trained --in-place",
        "publish apart-channel fused",
    ):
        seconds, megabytes = cost_of(line)
        yield Figure(f"pt2 {line}: peak MB", megabytes, f"{seconds:.2f} s", at_most=128)
