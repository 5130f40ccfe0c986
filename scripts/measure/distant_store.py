"""A channel on S3 at a distance, beside the programs that people use to copy files there."""

import os
import statistics
from pathlib import Path

import pt2kit
import servers
from channels import fresh, seaweed
from safetensors.torch import load_file, save_file
from slow_link import SlowLink
from timing import Figure, Figures, both, from_rest, output_of, pt2
from workloads import State, require_bits, step_some, table_and_layers

ROUNDS = 3
CONNECTIONS = 20


def peers(url: str, source: str, destination: str) -> dict[str, str]:
    """Each peer with its defaults, and with our number of connections."""
    s5cmd = f"{servers.installed('bin/s5cmd')} --endpoint-url {url} cp"
    rclone = f"{servers.installed('bin/rclone')} --config /dev/null -q --s3-provider SeaweedFS --s3-env-auth"
    rclone += f" --s3-endpoint {url} --s3-no-check-bucket copyto {source} {destination}".replace("s3://", ":s3:")
    wide = f"--s3-upload-concurrency {CONNECTIONS} --multi-thread-streams {CONNECTIONS}"
    return {
        "s5cmd": f"{s5cmd} {source} {destination}",
        "rclone": rclone,
        "s5cmd, tuned": f"{s5cmd} -c {CONNECTIONS} {source} {destination}",
        "rclone, tuned": f"{rclone} {wide} --s3-chunk-size 16M --multi-thread-chunk-size 16M",
    }


def run_measured(command: str) -> tuple[float, float]:
    """Seconds and peak megabytes. What is downloaded is synced, as a pull's files are."""
    seconds = from_rest(f"/usr/bin/time -f %M -o peak {command} && if [ -e out ]; then sync out; fi")
    return seconds, int(Path("peak").read_text()) * 1024 / 1e6


def figures_of(what: str, rounds: list[dict[str, tuple[float, float]]]) -> Figures:
    seconds = {name: statistics.median(row[name][0] for row in rounds) for name in rounds[0]}
    for kind, goal in (("", 1), (", tuned", None)):
        peer = min((f"s5cmd{kind}", f"rclone{kind}"), key=seconds.__getitem__)
        detail = f"{both(seconds['pt2'], seconds[peer])}, which takes {rounds[0][peer][1]:.0f} MB"
        yield Figure(f"{what}: time over {peer}", seconds["pt2"] / seconds[peer], detail, at_most=goal)
    yield Figure(f"{what}: MB", max(row["pt2"][1] for row in rounds), at_most=256)


def first_transfers(link: SlowLink, state: State) -> Figures:
    save_file(state, "model.safetensors")
    publishes, pulls = [], []
    for number in range(ROUNDS):
        fresh("replica")
        channel = f"s3://models/far{number}"
        remove = f"{servers.installed('bin/s5cmd')} --endpoint-url {link.url} rm"
        row = {"pt2": run_measured(pt2(f"publish {channel} model.safetensors"))}
        for name, command in peers(link.url, "model.safetensors", "s3://models/copy").items():
            output_of(f"{remove} s3://models/copy")
            row[name] = run_measured(command)
        publishes.append(row)
        commands = {"pt2": pt2(f"pull {channel} replica")} | peers(link.url, "s3://models/copy", "out")
        pulls.append({name: run_measured(command) for name, command in commands.items()})
        require_bits(load_file("replica/model.safetensors"), state, "the first pull")
        output_of(f"{remove} '{channel}/*'")
    rate = f"{link.bytes_per_second / 1e6:.0f} MB/s"
    yield from figures_of(f"a first publish at {rate}", publishes)
    yield from figures_of(f"a first pull at {rate}", pulls)


def round_trips(link: SlowLink, state: State) -> Figures:
    channel = "s3://models/steps"
    publisher = pt2kit.Publisher(channel)
    publisher.publish(state)
    pt2kit.tag(channel, "stable", 1)
    for name in (channel, f"{channel}@stable"):
        fresh("replica")
        pt2kit.pull(name, "replica")
        live = pt2kit.load(name)
        live.pull(name)
        step_some(state)
        report = publisher.publish(state)
        pt2kit.tag(channel, "stable", report["version"])
        link.round_trips.clear()
        what, size = f"one delta{' by a tag' if '@' in name else ''}", f"{report['delta_bytes'] / 1e6:.1f} MB"
        output_of(pt2(f"pull {name} replica"))
        yield Figure(f"{what}: round trips in a row for a new process", link.round_trips_in_a_row(), size, at_most=4)
        live.pull(name)
        yield Figure(f"{what}: round trips in a row for a follower", link.round_trips_in_a_row(), size, at_most=4)
        require_bits(load_file("replica/model.safetensors"), state, "the delta")


def stores() -> Figures:
    state: State = table_and_layers(2_000_000, 64).state_dict()
    os.environ.update(AWS_REGION="us-east-1", AWS_EC2_METADATA_DISABLED="true")
    os.environ.pop("AWS_CA_BUNDLE", None)
    for rate, work in ((85e6, round_trips), (85e6, first_transfers), (20e6, first_transfers)):
        with seaweed() as port, SlowLink(port, 0.05, rate) as link:
            os.environ["AWS_ENDPOINT_URL"] = link.url
            yield from work(link, state)
