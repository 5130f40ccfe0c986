"""Sharded trainers under torchrun, publishing in the background, and a real TRL run that is killed and resumes."""

import json
import os
import statistics
import subprocess
import sys
from functools import partial
from pathlib import Path

import psutil
import pt2kit
import servers
import torch
import transformers
from channels import fresh, seaweed, seconds_from_idle
from pt2kit.transformers import from_pretrained
from slow_link import SlowLink
from timing import Figure, Figures, both, from_rest, pt2, seconds_of
from training import MODEL, TEXT
from workloads import State, require_bits, step_some, table_and_layers


def torchrun(count: int, script: str, argument: object) -> subprocess.Popen[bytes]:
    launch = [sys.executable, "-m", "torch.distributed.run", f"--nproc-per-node={count}", "--master-addr=127.0.0.1"]
    environment = os.environ | {"GLOO_SOCKET_IFNAME": "lo", "OMP_NUM_THREADS": "1"}
    environment |= {"HF_HUB_OFFLINE": "1", "HF_HUB_DISABLE_TELEMETRY": "1"}  # TRL would report each run to the hub.
    return subprocess.Popen(
        [*launch, Path(__file__).parent / script, str(argument)], env=environment, stdout=sys.stderr
    )


def finish(launcher: subprocess.Popen[bytes]) -> None:
    if launcher.wait() != 0:
        raise RuntimeError("a rank failed")


def state_of(source: str) -> State:
    return {name: torch.from_dlpack(tensor) for name, tensor in pt2kit.load(source).items()}


def seconds_to_pull(source: str) -> float:
    fresh("replica")
    return from_rest(pt2(f"pull {source} replica"))


def sharded(count: int, columns: int) -> Figures:
    fresh("channel", "single")
    finish(torchrun(count, "sharded_rank.py", columns))
    rows = [json.loads(Path(f"{rank}.json").read_text()) for rank in range(count)]
    what = f"{count} ranks{' with tensor parallelism' if columns > 1 else ''}"
    first, parts = pt2kit.inspect("channel")["versions"][:2]
    yield Figure(f"{what}: a rank's extra memory over its share", max(row["memory"] for row in rows), at_most=1.2)
    traffic = rows[0]["traffic"]
    share = 100 * traffic / first["snapshot_bytes"]
    yield Figure(f"{what}: percent of the model through the group", share, f"{traffic / 1e3:.0f} kB", at_most=0.1)
    pt2kit.publish("single", state_of("channel@0"))
    alone = pt2kit.publish("single", state_of("channel@1"))["delta_bytes"]
    yield Figure(
        f"{what}: the parts over one rank's delta", parts["delta_bytes"] / alone, f"{alone / 1e6:.2f} MB", at_most=1.1
    )
    yield Figure(f"{what}: seconds for a step", rows[0]["step"], f"{rows[0]['first']:.1f} for the first version")
    ours, theirs = (min(seconds_to_pull(f"{name}@#1") for _ in range(2)) for name in ("channel", "single"))
    yield Figure(f"{what}: a first pull over that of one rank's snapshot", ours / theirs, both(ours, theirs))


def in_background() -> Figures:
    state: State = table_and_layers(2_000_000, 64).state_dict()
    fresh("channel")
    with seaweed() as port, SlowLink(port, 0, 1e9) as link:
        os.environ["AWS_ENDPOINT_URL"] = link.url
        near, far = pt2kit.Publisher("channel"), pt2kit.Publisher("s3://models/far")
        for _ in range(2):
            near.publish(state)
            far.publish(state, wait=False).result()
        link.delay = 0.125
        rows = []
        for _ in range(5):
            step_some(state)
            local = seconds_from_idle(partial(near.publish, state))
            held = seconds_from_idle(partial(far.publish, state, wait=False))
            rows.append((held, local, seconds_of(far.flush)))
        held, local, behind = map(statistics.median, zip(*rows, strict=True))
        detail = f"{both(held, local)}; the store takes {behind:.1f} s more"
        yield Figure("the time that wait=False holds a trainer over a local publish", held / local, detail, at_most=1)
        link.delay = 0
        require_bits(state_of("s3://models/far"), state, "the last step")


def ranks() -> Figures:
    for count, columns in ((2, 1), (4, 1), (4, 2)):
        yield from sharded(count, columns)
    yield from in_background()


def trl() -> Figures:
    fresh("run")
    channel = "s3://models/policy"
    ids = transformers.AutoTokenizer.from_pretrained(MODEL)(TEXT, return_tensors="pt").input_ids
    judge = transformers.AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.bfloat16)

    def has_version(name: str) -> bool:
        try:
            return any(entry["version"] == name for entry in pt2kit.inspect(channel)["versions"])
        except pt2kit.Error:
            return False

    with seaweed():
        launcher = torchrun(2, "trl_rank.py", channel)
        servers.wait_for(lambda: launcher.poll() is not None or has_version("1"), 600)
        served, weights = from_pretrained(channel)
        follower = weights.follow(channel, interval=0.5)
        servers.wait_for(lambda: launcher.poll() is not None or has_version("3"), 600)
        for process in [*psutil.Process(launcher.pid).children(), launcher]:
            process.kill()
        launcher.wait()
        finish(torchrun(2, "trl_rank.py", channel))
        servers.wait_for(lambda: weights.version == "6")
        follower.stop()
        versions = pt2kit.inspect(channel)["versions"]
        judge.load_state_dict(torch.load("trained.pt"))
        with torch.no_grad():
            differing = int((served(ids).logits != judge(ids).logits).sum())
        names = ", ".join(entry["version"] for entry in versions)
        yield Figure(
            "TRL: the follower's logits that differ from the trainer's", differing, f"versions {names}", at_most=0
        )
        yield Figure(
            "TRL: MB for the last step", versions[-1]["delta_bytes"] / 1e6, str(versions[-1]["meta"].get("loss"))
        )
