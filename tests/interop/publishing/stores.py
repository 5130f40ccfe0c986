"""Fixtures and helpers for the tests of stores."""

import itertools
from types import SimpleNamespace

import pytest
import servers
import torch
from harness import assert_same_state, checkpoint, nudged, run, run_json
from safetensors.torch import load_file
from servers import KEY, SECRET, Server

NUMBERS = itertools.count()


ON_BOTH = pytest.mark.parametrize("s3", ["seaweed", "minio"], indirect=True)


@pytest.fixture(scope="session")
def seaweed(tmp_path_factory):
    with servers.seaweed(tmp_path_factory.mktemp("seaweed")) as started:
        yield started


@pytest.fixture(scope="session")
def minio(tmp_path_factory):
    with servers.minio(tmp_path_factory.mktemp("minio")) as started:
        yield started


@pytest.fixture
def s3(request, monkeypatch):
    """`proxy` stands between pt2 and the store, and `channel` is unused so far."""
    port, put = request.getfixturevalue(getattr(request, "param", "seaweed"))
    with Server(lambda call: call.reply(*call.forward(port))) as proxy:
        for name, value in {"ENDPOINT_URL": proxy.url, "ACCESS_KEY_ID": KEY, "SECRET_ACCESS_KEY": SECRET}.items():
            monkeypatch.setenv(f"AWS_{name}", value)
        yield SimpleNamespace(port=port, put=put, proxy=proxy, channel=f"s3://models/run{next(NUMBERS)}")


@pytest.fixture
def web(tmp_path, tmp_path_factory):
    home = tmp_path_factory.mktemp("nginx")

    def sent():
        total = sum(map(int, (home / "sizes").read_text().split()))
        (home / "sizes").write_text("")
        return total

    with servers.nginx(home, tmp_path) as (url, secure_url):
        yield SimpleNamespace(url=url, secure_url=secure_url, certificate=str(home / "cert.pem"), sent=sent)


def publish_steps(channel, count, size=3000):
    states = [{"w": torch.randn(size), "b": torch.randn(4)}]
    states += [nudged(states[-1]) for _ in range(count - 1)]
    for state in states:
        run(f"publish {channel} {checkpoint(state)}")
    return states


def assert_pulls(channel, state, replica="replica"):
    report = run_json(f"pull {channel} {replica}")
    assert_same_state(load_file(f"{replica}/model.safetensors"), state)
    return report


def refuse(request, status, code, message=""):
    request.reply(status, f"<Error><Code>{code}</Code><Message>{message}</Message></Error>".encode())
