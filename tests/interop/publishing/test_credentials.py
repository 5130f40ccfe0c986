"""Where the credentials for S3 come from. Every endpoint is a server of the test's own."""

import json
import os
import subprocess
import time
from datetime import UTC, datetime
from pathlib import Path
from urllib.parse import parse_qsl

import pt2kit
import pytest
from harness import error_of, run
from servers import KEY, SECRET, Server, running, wait_for
from stores import assert_pulls, publish_steps


def test_credentials_from_a_profile_a_process_and_nowhere(s3, monkeypatch):
    states = publish_steps(s3.channel, 1)
    for name in ("ACCESS_KEY_ID", "SECRET_ACCESS_KEY", "ENDPOINT_URL"):
        monkeypatch.delenv(f"AWS_{name}")
    Path("keys.json").write_text(
        json.dumps(
            {"Version": 1, "AccessKeyId": KEY, "SecretAccessKey": SECRET, "Expiration": "2999-01-01T00:00:00+00:00"}
        )
    )
    endpoint = f"endpoint_url = {s3.proxy.url}"
    Path("aws_config_file").write_text(
        f"\ufeff[default]\r\n{endpoint}\r\n[profile keys]\n# a comment\ns3 =\n  addressing_style = path\n{endpoint}\n"
        f"[profile tool]\n{endpoint}\ncredential_process = sh -c 'echo ran >> runs; cat keys.json'\n"
        f"[profile keys]\naws_session_token: stale\n"
        f"[profile role]\n{endpoint}\nrole_arn = arn:aws:iam::1:role/r\n"
    )
    Path("aws_shared_credentials_file").write_text(
        f"[keys]\naws_access_key_id={KEY}\naws_secret_access_key = {SECRET}\n"
    )
    assert_pulls(s3.channel, states[0])
    assert "No credentials were found" in error_of(f"publish {s3.channel} new.safetensors")
    for profile in ("keys", "tool"):
        monkeypatch.setenv("AWS_PROFILE", profile)
        run(f"publish {s3.channel} new.safetensors")
    assert Path("runs").read_text() == "ran\n"
    Path("keys.json").write_text(f'{{"SecretAccessKey": "{SECRET}"')
    assert "did not print JSON" in (message := error_of(f"inspect {s3.channel}")) and SECRET not in message
    for profile, words in {"role": "export-credentials", "absent": "has that profile"}.items():
        monkeypatch.setenv("AWS_PROFILE", profile)
        assert words in error_of(f"inspect {s3.channel}")


def test_a_session_token_a_virtual_host_and_another_region(monkeypatch):
    def answer(request):
        if "/eu-west-3/s3/aws4_request" not in request.headers["Authorization"]:
            return request.reply(301, headers={"x-amz-bucket-region": "eu-west-3"})
        request.reply(400, f"<Error><Code>ExpiredToken</Code><Message>{request.headers}</Message></Error>".encode())

    with Server(answer) as server:
        Path("aws_config_file").write_text("[default]\ns3 =\n    addressing_style = virtual\n")
        settings = {"ACCESS_KEY_ID": KEY, "SECRET_ACCESS_KEY": SECRET, "SESSION_TOKEN": "t0ken/=="}
        for name, value in (settings | {"ENDPOINT_URL": f"http://localhost:{server.server_port}"}).items():
            monkeypatch.setenv(f"AWS_{name}", value)
        message = error_of("inspect s3://models/a.pt2")
    assert "ExpiredToken" in message and "t0ken" not in message
    _, path, headers = server.requests[-1]
    assert (headers["Host"], path) == (f"models.localhost:{server.server_port}", "/a.pt2")
    assert headers["x-amz-security-token"] == "t0ken/==" and "x-amz-security-token" in headers["Authorization"]


def signers(s3):
    return [headers["Authorization"].split("=")[1].split("/")[0] for _, _, headers in s3.proxy.requests]


class Issuer(Server):
    """Plays STS for a POST, and a container's agent for a GET. It records the token that each request shows."""

    def __init__(self):
        self.tokens, self.seconds, self.is_down = [], 3600, False
        super().__init__(self.issue)

    def issue(self, request):
        form = dict(parse_qsl(request.body.decode()))
        self.tokens.append(form.get("WebIdentityToken") or request.headers["Authorization"])
        if self.is_down:
            error = f"<Error><Code>InvalidIdentityToken</Code><Message>bad {self.tokens[-1]}</Message></Error>"
            return request.reply(400, f"<ErrorResponse>{error}<RequestId>R7</RequestId></ErrorResponse>".encode())
        expiry = datetime.fromtimestamp(time.time() + self.seconds, UTC).isoformat()
        keys = {"AccessKeyId": KEY, "SecretAccessKey": SECRET, "Expiration": expiry}
        if request.command == "GET":
            return request.reply(200, json.dumps(keys).encode())
        assert (form["Action"], form["RoleArn"]) == ("AssumeRoleWithWebIdentity", "arn:aws:iam::1:role/a+b")
        text = "".join(f"<{name}>{value}</{name}>" for name, value in keys.items())
        for name in ("Credentials", "AssumeRoleWithWebIdentityResult", "AssumeRoleWithWebIdentityResponse"):
            text = f"<{name}>{text}</{name}>"
        request.reply(200, text.encode())


@pytest.fixture
def issuer(s3, monkeypatch):
    publish_steps(s3.channel, 1)
    s3.proxy.requests.clear()
    for name in ("AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY"):
        monkeypatch.delenv(name)
    Path("token").write_text("first+token\n")
    with Issuer() as server:
        monkeypatch.setenv("AWS_ENDPOINT_URL_STS", server.url)
        yield server


def as_pod(monkeypatch, issuer):
    monkeypatch.setenv("AWS_ROLE_ARN", "arn:aws:iam::1:role/a+b")
    monkeypatch.setenv("AWS_WEB_IDENTITY_TOKEN_FILE", os.path.abspath("token"))


def by_profile(monkeypatch, issuer):
    Path("aws_config_file").write_text(
        f"[default]\nrole_arn = arn:aws:iam::1:role/a+b\nweb_identity_token_file = {os.path.abspath('token')}\n"
    )


def as_container(monkeypatch, issuer):
    monkeypatch.setenv("AWS_CONTAINER_CREDENTIALS_FULL_URI", f"{issuer.url}/{os.getcwd()}")
    monkeypatch.setenv("AWS_CONTAINER_AUTHORIZATION_TOKEN_FILE", os.path.abspath("token"))


@pytest.mark.parametrize("platform", [as_pod, by_profile, as_container])
def test_a_platforms_identity_is_fetched_once_and_renewed_with_the_new_token(s3, issuer, monkeypatch, platform):
    platform(monkeypatch, issuer)
    run(f"publish {s3.channel} new.safetensors")
    assert issuer.tokens == ["first+token"] and set(signers(s3)) == {KEY}
    issuer.seconds = 1
    pt2kit.inspect(s3.channel)
    Path("token").write_text("second")
    wait_for(lambda: pt2kit.inspect(s3.channel) and issuer.tokens[-1] == "second")


def test_credentials_that_still_hold_outlast_a_failed_renewal(s3, issuer, monkeypatch):
    as_pod(monkeypatch, issuer)
    issuer.seconds = 8
    pt2kit.inspect(s3.channel)
    issuer.is_down = True
    wait_for(lambda: pt2kit.inspect(s3.channel) and len(issuer.tokens) > 1)
    message = error_of(f"inspect {s3.channel}")
    assert "InvalidIdentityToken: bad *** (request R7)" in message and "first" not in message


def test_sources_come_in_the_order_of_the_aws_command(s3, issuer, monkeypatch):
    def signer():
        s3.proxy.requests.clear()
        subprocess.run([os.environ["PT2"], "inspect", s3.channel], capture_output=True)
        return signers(s3)[0]

    as_container(monkeypatch, issuer)
    keys = json.dumps({"Version": 1, "AccessKeyId": "process", "SecretAccessKey": "s"})
    Path("aws_config_file").write_text(f"[default]\nsso_session = work\ncredential_process = echo '{keys}'\n")
    assert signer() == "process"
    Path("aws_shared_credentials_file").write_text("[default]\naws_access_key_id=file\naws_secret_access_key=s\n")
    assert signer() == "file"
    as_pod(monkeypatch, issuer)
    assert signer() == KEY
    Path("aws_config_file").write_text(f"[profile pt2]\ncredential_process = echo '{keys}'\n")
    monkeypatch.setenv("AWS_PROFILE", "pt2")
    assert signer() == "process"
    monkeypatch.setenv("AWS_ACCESS_KEY_ID", "variable")
    monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", "s")
    assert signer() == "variable"


def test_a_containers_agent_is_asked_through_no_proxy_and_no_redirect(s3, issuer, monkeypatch):
    with Server(lambda request: request.reply(302, headers={"Location": issuer.url})) as other:
        monkeypatch.setenv("AWS_CONTAINER_CREDENTIALS_FULL_URI", other.url)
        monkeypatch.setenv("http_proxy", issuer.url)
        for name in ("no_proxy", "NO_PROXY"):
            monkeypatch.delenv(name, raising=False)
        assert "answered 302" in error_of(f"inspect {s3.channel}")
    assert not issuer.requests


@pytest.mark.parametrize("meanwhile", ["", "[server]\naws_access_key_id = A\n"])
def test_a_follower_outlives_the_rewriting_of_its_keys(s3, issuer, monkeypatch, meanwhile):
    whole = f"[server]\naws_access_key_id = {KEY}\naws_secret_access_key = {SECRET}\n"
    Path("aws_shared_credentials_file").write_text(whole)
    monkeypatch.setenv("AWS_PROFILE", "server")
    command = [os.environ["PT2"], "pull", s3.channel, "replica", "--follow", "--interval", "50ms"]
    with open("log", "w") as log, running(command, stdout=log, stderr=log):
        for word, text in {"is at version": meanwhile, "failing": whole, "recovered": whole}.items():
            wait_for(lambda word=word: word in Path("log").read_text())
            Path("aws_shared_credentials_file").write_text(text)


@pytest.mark.parametrize(
    "setting", ["use_fips_endpoint = true", "use_dualstack_endpoint = True", "s3 =\n  use_accelerate_endpoint = true"]
)
def test_a_setting_that_is_not_honoured_is_refused(s3, setting):
    Path("aws_config_file").write_text(f"[default]\n{setting}\n")
    assert f"{setting.split()[-3]}. Turn it off" in error_of(f"inspect {s3.channel}")
    assert not s3.proxy.requests
