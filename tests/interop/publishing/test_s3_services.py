"""S3 as the services' documentation says that it may behave, and the manual's policies on MinIO."""

import base64
import hashlib
import json
import os
import re
import signal
import threading
import zlib
from pathlib import Path

import pt2kit
import pytest
import torch
from harness import ROOT, checkpoint, error_of, nudged, run, run_json, tiny_llama, versions_of
from servers import Server, allow_anyone, running, signed_request, wait_for
from stores import ON_BOTH, assert_pulls, publish_steps, refuse

ON_MINIO = pytest.mark.parametrize("s3", ["minio"], indirect=True)


def intercept(s3, quirk):
    """`quirk(request)` answers first, and returns True to pass the request on."""
    s3.proxy.answer = lambda request: quirk(request) and request.reply(*request.forward(s3.port))


@pytest.mark.parametrize("stale_reads", [1, 99])
@pytest.mark.parametrize("answer", [(404, "NoSuchKey"), (403, "AccessDenied")])
def test_a_lost_reply_and_stale_reads_cost_no_object(s3, monkeypatch, answer, stale_reads):
    (state,) = publish_steps(s3.channel, 1)
    monkeypatch.setenv("PT2KIT_RETRIES", "1")
    seen = []

    def unlucky(request):
        if not request.path.endswith("log/0000000002.json"):
            return True
        if request.command == "PUT" and not seen:
            seen.append(request.forward(s3.port))
            return request.drop()
        if request.command == "GET" and 0 < len(seen) <= stale_reads:
            seen.append(None)
            return refuse(request, *answer)
        return True

    intercept(s3, unlucky)
    result = run(f"publish {s3.channel} {checkpoint(state := nudged(state))}", 0 if stale_reads == 1 else 2)
    assert ("is not known" in result.stderr) == (stale_reads > 1)
    intercept(s3, lambda _: True)
    assert_pulls(s3.channel, state)
    assert versions_of(s3.channel) == ["1", "2"]


@pytest.mark.parametrize("status", [504, 403])
def test_only_a_write_that_may_still_land_is_called_unknown(s3, monkeypatch, status):
    publish_steps(s3.channel, 1)
    monkeypatch.setenv("PT2KIT_RETRIES", "0")
    intercept(
        s3, lambda request: request.command != "PUT" or "/log/" not in request.path or refuse(request, status, "No")
    )
    assert ("is not known" in error_of(f"publish {s3.channel} new.safetensors")) == (status == 504)


@pytest.mark.parametrize("tag", ["", "@stable"])
@pytest.mark.parametrize("says_why", [True, False])
def test_a_follower_that_may_not_decrypt_is_not_current(s3, says_why, tag):
    publish_steps(s3.channel, 1)
    run(f"tag {s3.channel} stable 1")
    encrypted = set()

    def follower(request):
        is_absent = "list-type" in request.path or request.forward(s3.port)[0] == 404
        if not is_absent and request.path not in encrypted:
            return True
        action = "s3:ListBucket" if is_absent else "kms:Decrypt"
        refuse(request, 403, "AccessDenied", f"not authorized to perform: {action}" if says_why else "Access Denied")

    intercept(s3, follower)
    run(f"pull {s3.channel}{tag} replica")
    intercept(s3, lambda request: request.command == "PUT" and encrypted.add(request.path) or True)
    publish_steps(s3.channel, 1)
    run(f"tag {s3.channel} stable 2")
    encrypted = {path for path in encrypted if "pt2-channel" not in path}
    intercept(s3, follower)
    assert ("kms:Decrypt" if says_why else "cannot tell whether") in error_of(f"pull {s3.channel}{tag} replica")


@ON_BOTH
def test_each_upload_has_its_checksum_and_signs_what_it_must(s3):
    def check(request):
        signed = re.search("SignedHeaders=([^,]*)", request.headers["Authorization"])[1].split(";")
        needed = {name.lower() for name in request.headers if re.match("content-type|x-amz-|host", name.lower())}
        checksum = base64.b64encode(zlib.crc32(request.body).to_bytes(4, "big")).decode()
        is_sound = needed <= set(signed) and (
            request.command != "PUT" or request.headers["x-amz-checksum-crc32"] == checksum
        )
        return is_sound or refuse(request, 400, "InvalidRequest")

    intercept(s3, check)
    assert_pulls(s3.channel, publish_steps(s3.channel, 2, size=3_000_000)[1])


def test_checksums_can_be_turned_off(s3, monkeypatch):
    monkeypatch.setenv("AWS_REQUEST_CHECKSUM_CALCULATION", "when_required")
    assert_pulls(s3.channel, publish_steps(s3.channel, 1, size=3_000_000)[0])
    assert not any("checksum" in str(headers) or "UNSIGNED" in str(headers) for _, _, headers in s3.proxy.requests)


@ON_MINIO
def test_a_bucket_with_object_lock_takes_a_channel_and_prune_says_that_it_frees_nothing(s3):
    signed_request(s3.port, "PUT", "/locked", b"", "x-amz-bucket-object-lock-enabled: true")
    rule = b"<ObjectLockConfiguration><ObjectLockEnabled>Enabled</ObjectLockEnabled><Rule><DefaultRetention>"
    rule += b"<Mode>GOVERNANCE</Mode><Days>1</Days></DefaultRetention></Rule></ObjectLockConfiguration>"
    digest = base64.b64encode(hashlib.md5(rule).digest()).decode()
    signed_request(s3.port, "PUT", "/locked?object-lock=", rule, f"Content-MD5: {digest}")
    states = publish_steps("s3://locked/c", 2, size=3_000_000)
    run("publish s3://locked/c new.safetensors --snapshot")
    (warning,) = run_json("prune s3://locked/c --keep 1 --grace 0s")["warnings"]
    assert "no space is freed" in warning
    assert_pulls("s3://locked/c", states[1])


@ON_MINIO
def test_a_policy_that_demands_conditional_writes(s3):
    def demand(request):
        makes_object = request.command == "PUT" and "partNumber" not in request.path
        is_completion = request.command == "POST" and "uploadId" in request.path
        return (
            request.headers["If-None-Match"]
            or not (makes_object or is_completion)
            or refuse(request, 403, "AccessDenied")
        )

    intercept(s3, demand)
    assert_pulls(s3.channel, publish_steps(s3.channel, 3, size=3_000_000)[2])


@ON_MINIO
def test_the_policies_of_the_manual_are_enough(s3, monkeypatch):
    page = (ROOT / "man/pt2-stores.7.md").read_text().replace("models", "roles")
    statements = {
        item["Sid"]: item for item in json.loads(re.search("```json\n(.*?)```", page, re.DOTALL)[1])["Statement"]
    }
    roles = {role: re.findall(r"`(\w+)`", needs) for role, needs in re.findall(r"\| (A \w+).* \| (`Read`.*) \|", page)}
    signed_request(s3.port, "PUT", "/roles")
    for name in ("AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY"):
        monkeypatch.delenv(name)
    channel = "s3://roles/policy"
    whole = f"publish {channel} {checkpoint({'w': torch.ones(3_000_000)})} --snapshot"
    for role, lines in {
        "A publisher": [whole, whole, f"publish {channel} new.safetensors"],
        "A gate": [f"tag {channel} stable 2"],
        "A follower": [f"pull {channel}@stable replica --report one"],
        "A monitor": [f"status {channel}"],
        "A janitor": [f"prune {channel} --keep 1 --grace 0s", f"status {channel} --forget one"],
    }.items():
        allow_anyone(s3.port, "roles", [statements[name] for name in roles[role]])
        for line in lines:
            assert not run_json(line).get("warnings")
        if role != "A publisher":
            assert "AccessDenied" in error_of(f"publish {channel} --revert 3")


def test_the_stores_reason_and_request_id_reach_the_user(s3, monkeypatch):
    monkeypatch.setenv("PT2KIT_RETRIES", "0")
    for status in (403, 503):
        body = b"<Error><Code>No</Code><Message>needs kms:GenerateDataKey</Message></Error>"
        intercept(s3, lambda r, s=status, b=body: r.command != "PUT" or r.reply(s, b, {"x-amz-request-id": "4442587F"}))
        message = error_of(f"publish {s3.channel} {checkpoint({'w': torch.ones(2)})}")
        assert f"{status} No: needs kms:GenerateDataKey (request 4442587F)" in message


def test_a_redirected_get_is_followed_without_credentials(s3):
    states = publish_steps(s3.channel, 2, size=600_000)
    with Server(lambda request: request.reply(*request.forward(s3.port))) as edge:
        intercept(s3, lambda request: request.reply(302, headers={"Location": edge.url + request.path}))
        assert_pulls(s3.channel, states[1])
    assert not any(re.search("authorization|x-amz", str(headers), re.IGNORECASE) for _, _, headers in edge.requests)


def test_a_process_remembers_a_buckets_region(s3):
    publish_steps(s3.channel, 1)
    wrong = []
    moved = {"x-amz-bucket-region": "eu-west-1"}
    intercept(s3, lambda r: "/eu-west-1/" in r.headers["Authorization"] or wrong.append(r.reply(301, headers=moved)))
    for _ in range(3):
        pt2kit.pull(s3.channel, "replica")
    assert len(wrong) == 1


def test_ctrl_c_aborts_an_upload_in_parts(s3):
    released = threading.Event()
    intercept(s3, lambda request: "partNumber" not in request.path or not released.wait(60))
    with running([os.environ["PT2"], "publish", s3.channel, checkpoint({"w": torch.ones(3_000_000)})]) as process:
        wait_for(lambda: any("partNumber" in path for _, path, _ in s3.proxy.requests))
        process.send_signal(signal.SIGINT)
        assert process.wait(30) == -signal.SIGINT
    released.set()
    assert any(method == "DELETE" and "uploadId" in path for method, path, _ in s3.proxy.requests)


def test_a_folder_that_may_not_be_listed_keeps_its_files_and_its_code(s3):
    tiny_llama(auto_map={"AutoModel": "own.Model"}).save_pretrained("model")
    for name in ("tokenizer.model", "chat_template.jinja", "own.py"):
        Path("model", name).write_text("# text")
    for file in Path("model").iterdir():
        s3.put(f"{s3.channel.split('/')[-1]}/{file.name}", file.read_bytes())
    intercept(s3, lambda request: "list-type" not in request.path or refuse(request, 403, "AccessDenied"))
    run(f"publish channel {s3.channel}")
    run("pull channel replica")
    assert set(os.listdir("model")) <= set(os.listdir("replica"))


@pytest.mark.parametrize("connections", [3, 20])
def test_a_first_pull_uses_all_its_connections_and_no_more(s3, monkeypatch, connections):
    (state,) = publish_steps(s3.channel, 1, size=8_000_000)
    monkeypatch.setenv("PT2KIT_CONNECTIONS", str(connections))
    waiting, most, is_full = [], [], threading.Event()

    def hold(request):
        if not request.path.endswith("snapshot.0") or request.headers["Range"].startswith("bytes=0-"):
            return True
        waiting.append(1)
        most.append(len(waiting))
        is_full.set() if len(waiting) >= min(connections, 15) else is_full.wait(20)
        answer = request.forward(s3.port)
        waiting.pop()
        request.reply(*answer)

    intercept(s3, hold)
    assert_pulls(s3.channel, state)
    assert min(connections, 15) <= max(most) <= connections + os.cpu_count()
