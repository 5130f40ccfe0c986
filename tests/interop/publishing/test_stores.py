"""Sources and channels behind URLs, on real servers and behind a proxy that fails."""

import itertools
import os
import random
import shlex
import signal
import subprocess
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from urllib.parse import quote

import pt2kit
import pytest
import torch
from harness import (
    Bag,
    archive,
    assert_same_state,
    checkpoint,
    error_of,
    nudged,
    run,
    run_json,
    tiny_llama,
    versions_of,
)
from safetensors.torch import load_file
from servers import Server, running, wait_for
from stores import ON_BOTH, assert_pulls, publish_steps


@ON_BOTH
def test_any_characters_in_a_key_and_an_object_in_parts(s3):
    channel = shlex.quote(f"{s3.channel}/ü &<'x'>?#%2F+=@ 7")
    states = publish_steps(channel, 3, size=5_000_000)
    assert sum("partNumber" in path for _, path, _ in s3.proxy.requests) == 4
    assert_pulls(f"{channel}@2", states[1])
    run(f"publish {channel} {channel} --snapshot")
    assert run_json(f"prune {channel} --keep 1 --grace 0s")["objects_deleted"] == 5  # With a page table.
    assert assert_pulls(channel, states[2])["way"] == "snapshot"
    run(f"verify {channel}")


@ON_BOTH
def test_racing_publishers_on_s3_lose_nothing(s3, monkeypatch):
    monkeypatch.setenv("AWS_ENDPOINT_URL", f"http://127.0.0.1:{s3.port}")
    checkpoint({"w": torch.zeros(3000)})
    deltas = [
        checkpoint({"w.indices": torch.tensor([i]), "w.values": torch.ones(1)}, f"{i}.safetensors") for i in range(12)
    ]
    with ThreadPoolExecutor(6) as pool:
        list(pool.map(run, [f"publish {s3.channel} new.safetensors"] * 4))
        list(pool.map(run, [f"publish {s3.channel} --delta {delta}" for delta in deltas]))
    assert versions_of(s3.channel) == [str(number) for number in range(1, 17)]
    assert_pulls(s3.channel, {"w": (torch.arange(3000) < 12).float()})


@ON_BOTH
def test_cuts_drops_and_busy_replies_are_outlived(s3):
    chance, failed_last = random.Random(3), set()

    def misbehave(request):
        key = (request.command, request.path, request.headers["Range"])
        fault = (
            "none"
            if key in failed_last
            else chance.choice(["busy", "slow down", "drop", "cut", "lose", *["none"] * 12])
        )
        (failed_last.discard if fault == "none" else failed_last.add)(key)
        if fault in ("busy", "slow down"):
            return request.reply(503 if fault == "busy" else 429)
        answer = None if fault == "drop" else request.forward(s3.port)
        request.drop() if fault in ("drop", "lose") else request.reply(*answer, cut=fault == "cut")

    s3.proxy.answer = misbehave
    states = publish_steps(s3.channel, 3, size=2_500_000)
    assert versions_of(s3.channel) == ["1", "2", "3"]
    assert_pulls(s3.channel, states[-1])


@pytest.mark.parametrize("retries", ["0", "2"])
def test_a_lost_reply_to_the_deciding_write_is_settled(s3, monkeypatch, retries):
    publish_steps(s3.channel, 1)
    monkeypatch.setenv("PT2KIT_RETRIES", retries)

    def lose_success(request):
        answer = request.forward(s3.port)
        request.drop() if "/log/" in request.path and request.body and answer[0] == 200 else request.reply(*answer)

    s3.proxy.answer = lose_success
    (state,) = publish_steps(s3.channel, 1)
    assert versions_of(s3.channel) == ["1", "2"]
    assert_pulls(s3.channel, state)


def test_a_store_that_goes_away_at_the_deciding_write_keeps_the_objects(s3, monkeypatch):
    (state,) = publish_steps(s3.channel, 1)
    state, sound = nudged(state), s3.proxy.answer
    monkeypatch.setenv("PT2KIT_RETRIES", "0")

    def go_away(request):
        answer = request.forward(s3.port)
        is_gone = any("/log/" in path and method == "PUT" for method, path, _ in s3.proxy.requests[start:])
        request.drop() if is_gone else request.reply(*answer)

    s3.proxy.answer, start = go_away, len(s3.proxy.requests)
    line = f"publish {s3.channel} {checkpoint(state)} --new-version next"
    assert "is not known" in error_of(line)
    s3.proxy.answer = sound
    assert not run_json(line)["published"]
    assert_pulls(s3.channel, state)


def test_a_late_failure_of_an_upload_in_parts_is_no_success(s3, monkeypatch):
    monkeypatch.setenv("PT2KIT_RETRIES", "1")

    def fail_late(request):
        is_completion = request.command == "POST" and "uploadId" in request.path
        request.reply(
            *((200, b"  <Error><Code>InternalError</Code></Error>") if is_completion else request.forward(s3.port))
        )

    s3.proxy.answer = fail_late
    assert error_of(f"publish {s3.channel} {checkpoint({'w': torch.ones(2_500_000)})}").startswith("io")
    assert any(method == "DELETE" and "uploadId" in path for method, path, _ in s3.proxy.requests)
    assert "no version yet" in error_of(f"inspect {s3.channel}")


def test_a_store_that_ignores_conditional_writes_is_refused(s3):
    s3.proxy.answer = (
        lambda request: request.reply(200) if request.headers["If-None-Match"] and has_marker() else sound(request)
    )

    def has_marker():
        return sum(method == "PUT" for method, _, _ in s3.proxy.requests) > 1

    def sound(request):
        request.reply(*request.forward(s3.port))

    assert "ignores conditional writes" in error_of(f"publish {s3.channel} {checkpoint({'w': torch.ones(2)})}")
    assert not any("/log/" in path or "/objects/" in path for method, path, _ in s3.proxy.requests if method == "PUT")


def test_listings_come_in_pages(s3):
    publish_steps(s3.channel, 2)
    for number in range(1050):
        s3.put(f"{s3.channel.split('/')[-1]}/objects/0000000001-dead.{quote(f'left over+{number}')}", b"x")
    assert run_json(f"prune {s3.channel} --keep 5 --grace 0s")["objects_deleted"] == 1050
    assert any("continuation-token" in path for _, path, _ in s3.proxy.requests)
    assert run_json(f"prune {s3.channel} --keep 5 --grace 0s")["objects_deleted"] == 0
    run(f"verify {s3.channel}")


@ON_BOTH
def test_a_checkpoint_and_an_adapter_are_read_from_s3(s3):
    import peft

    model = tiny_llama()
    model.save_pretrained("base", max_shard_size=2000)
    peft.get_peft_model(model, peft.LoraConfig(r=2, init_lora_weights=False)).save_pretrained("lora")
    for file in [*Path("base").iterdir(), *Path("lora").iterdir()]:
        s3.put(f"{s3.channel.split('/')[-1]}/{file}", file.read_bytes())
    run("apply-delta base lora -o expected")
    run(f"apply-delta {s3.channel}/base/ {s3.channel}/lora -o found")
    assert {file.name: file.read_bytes() for file in Path("found").iterdir()} == {
        file.name: file.read_bytes() for file in Path("expected").iterdir()
    }
    assert "cannot be changed in place" in error_of(f"apply-delta {s3.channel}/base lora --in-place")
    assert "only 'pt2 publish'" in error_of(f"extract base -o {s3.channel}/out.safetensors")
    assert error_of(f"inspect {s3.channel}/bas").startswith("not_found")


def test_every_command_reads_a_url_and_inspect_only_descriptions(web):
    state = archive(Bag({f"t{i}": torch.randn(1_000_000) for i in range(8)})).state_dict()
    os.mkdir("folder")
    run("extract in.pt2 -o folder --max-shard-size 9MB")
    torch.save(state, "two words.pt")
    for source in ("in.pt2", "folder", "folder/model.safetensors.index.json", "'two words.pt'"):
        web.sent()
        assert run_json(f"inspect {web.url}/{source}")["models"][0]["weight_bytes"] == 32_000_000
        assert web.sent() < 500_000
        run(f"diff in.pt2 {web.url}/{source}")
        assert web.sent() < 34_000_000
        run(f"diff in.pt2 {web.url}/whole/{source}")
    for line in (
        "verify {}",
        "materialize {} -o out.pt2",
        "benchmark {} --repetitions 1",
        "publish channel {}",
        "externalize {} --min-size 1 -o out.pt2",
    ):
        run(line.format(f"{web.url}/in.pt2"))
    run("diff in.pt2 channel")
    assert error_of(f"inspect {web.url}/whole/absent").startswith("not_found")


def test_tls_is_verified_and_a_redirect_keeps_to_it(web, monkeypatch):
    states = publish_steps("channel", 2)
    assert "certificate" in error_of(f"pull {web.secure_url}/channel replica")
    monkeypatch.setenv("CURL_CA_BUNDLE", web.certificate)
    assert_pulls(f"{web.secure_url}/channel", states[1])
    assert "less safe" in error_of(f"inspect {web.secure_url}/down/new.safetensors")
    run(f"inspect {web.url}/down/new.safetensors")
    assert "can only be read" in error_of(f"publish {web.url}/channel new.safetensors")


@pytest.mark.parametrize(
    "form", ["http://reader:open-sesame@HOST/closed/{}", "http://HOST/signed/{}?token=open-sesame"]
)
def test_a_secret_in_a_url_is_used_and_never_printed(web, form):
    states = publish_steps("channel", 2)
    url = form.replace("HOST", web.url.removeprefix("http://"))
    assert_pulls(url.format("channel@1"), states[0])
    for line, status in {
        "inspect {}": 0,
        "verify {}": 0,
        "diff {} replica": 1,
        "publish {} replica": 2,
        "apply-delta replica {} --dry-run": 0,
        "prune {} --keep 1": 2,
        "extract replica -o {}": 2,
    }.items():
        for name, flag in itertools.product(("channel", "new.safetensors", "absent"), ("", " --json")):
            result = run(line.format(url.format(name)) + flag, 2 if name == "absent" else status)
            assert "sesame" not in result.stdout + result.stderr
    assert any(
        word in error_of(f"inspect {url.format('channel').replace('sesame', 'wrong')}") for word in ("401", "403")
    )


def test_an_object_that_changes_between_two_ranges_is_a_conflict():
    old, new = (Path(checkpoint({"w": torch.full([100_000], value)})).read_bytes() for value in (1.0, 2.0))
    with Server(
        lambda request: request.serve(
            *((old, {"ETag": '"a"'}) if len(server.requests) == 1 else (new, {"ETag": '"b"'}))
        )
    ) as server:
        assert error_of(f"extract {server.url}/a.safetensors -o out.safetensors").startswith("conflict")
    assert not Path("out.safetensors").exists()


def test_a_server_that_stops_taking_ranges_is_asked_for_the_whole_no_more_than_once_for_each_reader():
    content = Path(checkpoint({"w": torch.randn(5_000_000)})).read_bytes()

    def answer(request):
        if not request.path.endswith("a.safetensors"):
            return request.reply(404)
        request.serve(content, {"ETag": '"a"'}) if len(server.requests) == 1 else request.reply(
            200, content, {"ETag": '"a"'}
        )

    with Server(answer) as server:
        run(f"diff {server.url}/a.safetensors new.safetensors --threads 1")
    assert sum(path.endswith("a.safetensors") for _, path, _ in server.requests) == 2


def test_a_silent_server_times_out_and_a_signal_ends_the_wait(monkeypatch):
    with Server(lambda request: request.rfile.read(1)) as server:
        with running([os.environ["PT2"], "inspect", f"{server.url}/a.pt2"]) as process:
            wait_for(lambda: server.requests)
            process.send_signal(signal.SIGINT)
            assert process.wait(20) == -signal.SIGINT
        monkeypatch.setenv("PT2KIT_TIMEOUT", "1")
        monkeypatch.setenv("PT2KIT_RETRIES", "0")
        assert "too slow" in error_of(f"inspect {server.url}/a.pt2")


@pytest.mark.parametrize(
    "header",
    [
        {"Retry-After": "1"},
        {"Retry-After": "Thu, 01 Jan 2026 00:00:01 GMT", "Date": "Thu, 01 Jan 2026 00:00:00 GMT"},
        {"RateLimit": '"api";r=0;t=0'},
    ],
)
def test_a_wait_that_the_server_asks_for_is_kept(header):
    times, content = [], Path(checkpoint({"w": torch.ones(2)})).read_bytes()

    def answer(request):
        times.append(time.monotonic())
        request.reply(429, headers=header) if len(times) == 1 else request.serve(content)

    with Server(answer) as server:
        run(f"inspect {server.url}/a.safetensors")
    assert times[1] - times[0] >= 1


def test_a_follower_outlives_an_outage_and_a_channel_that_is_not_there_yet(s3, monkeypatch):
    monkeypatch.setenv("PT2KIT_RETRIES", "0")
    command = [
        os.environ["PT2"],
        "pull",
        s3.channel,
        "replica",
        "--follow",
        "--interval",
        "50ms",
        "--exec",
        "echo $PT2_VERSION >> seen",
    ]
    with open("warnings", "w") as warnings, running(command, stderr=warnings, stdout=subprocess.DEVNULL):
        wait_for(lambda: "is not a channel" in Path("warnings").read_text())
        publish_steps(s3.channel, 1)
        wait_for(Path("seen").exists)
        sound, s3.proxy.answer = s3.proxy.answer, lambda request: request.reply(503)
        start = len(s3.proxy.requests)
        wait_for(lambda: len(s3.proxy.requests) > start + 5)
        s3.proxy.answer = sound
        (state,) = publish_steps(s3.channel, 1)
        wait_for(lambda: Path("seen").read_text() == "1\n2\n")
    assert 1 <= Path("warnings").read_text().count("503") <= 2
    assert_same_state(load_file("replica/model.safetensors"), state)


@pytest.mark.parametrize("tag", ["", "@stable"])
def test_a_poll_that_finds_nothing_takes_three_small_requests(s3, tag):
    publish_steps(s3.channel, 2)
    run(f"tag {s3.channel} stable 1")
    weights = pt2kit.load(s3.channel + tag)
    weights.pull(s3.channel + tag)
    s3.proxy.requests.clear()
    assert not weights.pull(s3.channel + tag) and len(s3.proxy.requests) <= 3


@ON_BOTH
def test_of_racing_moves_of_a_tag_on_s3_one_wins(s3):
    publish_steps(s3.channel, 5)
    run(f"tag {s3.channel} stable 1")
    lines = [[os.environ["PT2"], "tag", s3.channel, "stable", str(number), "--if-at", "1"] for number in range(2, 6)]
    statuses = [process.wait() for process in [subprocess.Popen(line) for line in lines]]
    assert sorted(statuses) == [0, 2, 2, 2]
    run(f"pull {s3.channel}@stable replica --report one")
    assert run_json(f"status {s3.channel}")["replicas"][0]["version"] == str(2 + statuses.index(0))
