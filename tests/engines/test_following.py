"""Either engine follows a channel. A start takes a minute, so each test tells a long story."""

import json
import os
import shutil
import urllib.error
from pathlib import Path

import pt2kit
import pytest
import safetensors.torch
import torch
from engine_models import PROMPT
from engine_server import Server


def weight_version(server):
    path = "/weight_info" if server.engine == "vllm" else "/model_info"
    return json.loads(server.request(path))["weight_version"]


def try_foreign_update(server, folder):
    with pytest.raises(urllib.error.HTTPError):
        if server.engine == "vllm":
            server.request("/collective_rpc", {"method": "reload_weights", "kwargs": {"weights_path": folder}})
        else:
            server.request("/update_weights_from_disk", {"model_path": folder})


def test_a_server_follows_a_tag_through_updates_outages_and_a_revert(engine, llama):
    pt2kit.publish("policy", llama.old, new_version="v1")
    pt2kit.publish("policy", llama.new, new_version="v2")
    pt2kit.tag("policy", "stable", "v1")
    options = ["--status-file", "status.json", "--report", "east", "--interval", "0.2"]
    with Server(engine, "policy@stable", options=options) as server:
        assert server.wait_for_status("v1")["reloaded"] == [] and weight_version(server) == "v1"
        assert json.loads(server.request("/v1/models"))["data"][0]["id"] == "policy"
        first = server.logprobs(PROMPT)

        with server.under_load(PROMPT[-9:], 30) as outcomes:
            for version in ("v2", "v1", "v2"):
                pt2kit.tag("policy", "stable", version)
                status = server.wait_for_status(version)
        assert outcomes and all(outcomes)
        assert server.logprobs(PROMPT) == llama.answer != first and weight_version(server) == "v2"
        assert server.wait_for(lambda: pt2kit.status("policy")["passed"])
        assert server.wait_for(lambda: server.metrics()["pt2kit_entry"] == 2)
        assert server.metrics() == {
            'pt2kit_version_info{version="v2"}': 1,
            "pt2kit_entry": 2,
            "pt2kit_lag_versions": 0,
            "pt2kit_lag_seconds": 0,
            "pt2kit_prepare_seconds": pytest.approx(status["prepare_ms"] / 1000),
            "pt2kit_pause_seconds": pytest.approx(status["pause_ms"] / 1000),
            "pt2kit_failing": 0,
        }

        os.rename("policy", "away")
        server.wait_for_status("v2", "failing")
        os.rename("away", "policy")
        server.wait_for_status("v2")

        shutil.copytree(llama.old, "other")
        config = json.loads(Path("other/config.json").read_text())
        Path("other/config.json").write_text(json.dumps(config | {"rms_norm_eps": 0.1}))
        pt2kit.publish("policy", "other", new_version="v3")
        pt2kit.tag("policy", "stable", "v3")
        assert "rms_norm_eps" in server.wait_for_status("v2", "failing")["error"]
        assert server.wait_for(
            lambda: server.metrics()["pt2kit_failing"] and server.metrics()["pt2kit_lag_versions"] == 1
        )

        try_foreign_update(server, llama.old)
        if engine == "vllm":
            server.request("/collective_rpc", {"method": "reload_weights"})
        server.request("/reset_prefix_cache" if engine == "vllm" else "/flush_cache", {})
        assert server.logprobs(PROMPT) == llama.answer

        pt2kit.publish("policy", revert="v1", new_version="v4")
        pt2kit.tag("policy", "stable", "v4")
        server.wait_for_status("v4")
        assert server.logprobs(PROMPT) == first


FAILING_COMMIT = """
import os, pt2kit

commit = pt2kit.Weights.commit
pt2kit.Weights.commit = lambda *args: 1 / 0 if os.path.exists("fail") else commit(*args)
"""


def test_a_cast_layer_is_reloaded_and_a_failed_commit_ends_the_server(engine, llama):
    query = "model.layers.1.self_attn.q_proj.weight"
    shutil.copytree(llama.old, "mixed")
    state = safetensors.torch.load_file("mixed/model.safetensors")
    safetensors.torch.save_file(state | {query: state[query].to(torch.float32)}, "mixed/model.safetensors")
    pt2kit.publish("policy", "mixed", new_version="v1")
    Path("sitecustomize.py").write_text(FAILING_COMMIT)
    with Server(engine, "policy", environment={"PYTHONPATH": f"{os.getcwd()}:{os.environ['PYTHONPATH']}"}) as server:
        assert {item["name"]: item["reason"] for item in server.wait_for_status("v1")["reloaded"]} == {
            query: "cast from float32 to bfloat16",
            query.replace("q_proj", "k_proj"): f"in one layer with {query}",
            query.replace("q_proj", "v_proj"): f"in one layer with {query}",
        }
        pt2kit.publish("policy", safetensors.torch.load_file(f"{llama.new}/model.safetensors"), new_version="v2")
        server.wait_for_status("v2")
        assert server.logprobs(PROMPT) == llama.answer

        Path("fail").touch()
        pt2kit.publish("policy", revert="v1", new_version="v3")
        server.process.wait(120)
        assert "an update failed halfway" in server.log.read_text()
        assert json.loads(Path("status.json").read_text())["version"] == "v2"
