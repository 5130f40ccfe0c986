"""A served folder and a live model follow a real trainer, through deltas that are made from its memory."""

import shutil
import statistics
from functools import partial

import pt2kit
import torch
import transformers
from timing import Figure, Figures, seconds_of

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
TEXT = "A trainer changes a few of a model's weights at each step, and every server must follow it exactly."


def training() -> Figures:
    load = transformers.AutoModelForCausalLM.from_pretrained
    ids = transformers.AutoTokenizer.from_pretrained(MODEL)(TEXT, return_tensors="pt").input_ids
    trainer, served = load(MODEL, dtype=torch.float32), load(MODEL, dtype=torch.bfloat16)
    shutil.rmtree("served", ignore_errors=True)
    served.save_pretrained("served", max_shard_size="100MB")
    weights = pt2kit.load("served", new_version="0")
    pt2kit.bind(served, weights)
    judge = load(MODEL, dtype=torch.bfloat16)
    optimizer = torch.optim.AdamW(trainer.parameters(), lr=1e-6)
    rows = []
    for step in range(1, 11):
        optimizer.zero_grad()
        trainer(ids, labels=ids).loss.backward()
        optimizer.step()
        state = trainer.state_dict()
        making = seconds_of(partial(pt2kit.make_delta, "served", state, "step.st", new_version=str(step)))
        applying = seconds_of(partial(pt2kit.apply_delta, "served", "step.st", in_place=True))
        rows.append(
            (
                making,
                applying,
                seconds_of(partial(weights.apply_delta, state, new_version=str(step))),
                pt2kit.inspect("step.st")["bytes"] / 1e6,
            )
        )
        judge.load_state_dict(state)
        with torch.no_grad():
            expected = judge(ids).logits
            if not all(
                torch.equal(model(ids).logits, expected) for model in (served, load("served", dtype=torch.bfloat16))
            ):
                raise RuntimeError(f"after step {step} the logits are not those of the trainer's weights")
    names = (
        "seconds to make a delta",
        "seconds to apply it in place",
        "seconds to update live weights",
        "MB of a delta",
    )
    for name, values in zip(names, zip(*rows, strict=True), strict=True):
        yield Figure(f"ten AdamW steps of SmolLM2-135M: {name}", statistics.median(values))
