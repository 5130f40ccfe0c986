"""Sources and channels on an imitation of the hub."""

import json
from pathlib import Path
from urllib.parse import urlsplit

import huggingface_hub
import servers
import torch
from harness import checkpoint, error_of, run, run_json, tiny_llama
from stores import assert_pulls, publish_steps


def test_the_hub(monkeypatch):
    old, new = tiny_llama(), tiny_llama(max_position_embeddings=9)
    new.register_buffer("large", torch.randn(3_000_000))
    old.save_pretrained("old", max_shard_size=2000)
    new.save_pretrained("new")
    with servers.hub(
        {"main": ("b" * 40, Path("new").resolve()), "refs/pr/3": ("a" * 40, Path("old").resolve())}, "hf_secret"
    ) as hub:
        # The hub's own client takes these replies.
        info = huggingface_hub.HfApi(hub.url, token="hf_secret").model_info("team/model", revision="refs/pr/3")
        assert info.sha == "a" * 40 and "config.json" in [file.rfilename for file in info.siblings]
        monkeypatch.setenv("HF_ENDPOINT", hub.url)
        assert "set HF_TOKEN" in error_of("inspect hf://team/model")
        Path("hf_token_path").write_text("hf_secret\n")
        hub.requests.clear()
        run("diff new hf://team/model")
        assert [path for _, path, _ in hub.requests if "safetensors" in path] == [
            f"/team/model/resolve/{'b' * 40}/model.safetensors"
        ] * 2
        assert len(hub.storage.requests) > 2 and not any(
            headers["Authorization"] for _, _, headers in hub.storage.requests
        )
        for source in ("@refs/pr/3", "@refs%2Fpr%2F3/", f"@{'a' * 40}/model.safetensors.index.json"):
            run(f"diff old hf://team/model{source}")
        run("publish channel hf://team/model@refs/pr/3")
        run("pull channel replica")
        assert Path("replica/config.json").read_bytes() == Path("old/config.json").read_bytes()
        assert "no such revision" in error_of("inspect hf://team/model@v9")
        assert error_of("inspect hf://team/model/absent.safetensors").startswith("not_found")
        assert "OWNER/NAME" in error_of("inspect hf://model")


def test_a_channel_is_followed_at_one_commit_and_with_no_call_of_the_api(monkeypatch):
    Path("repository").mkdir()
    states = publish_steps("repository/channel", 2)
    with servers.hub({"main": ("a" * 40, Path("repository").resolve())}) as hub:
        monkeypatch.setenv("HF_ENDPOINT", hub.url)
        assert_pulls("hf://team/model/channel", states[1])
    revisions = [path.split("/")[4] for _, path, _ in hub.requests]
    assert revisions == ["main"] + ["a" * 40] * (len(revisions) - 1)


def test_a_large_repository_is_listed_page_by_page(monkeypatch):
    Path("step").mkdir()
    for name in "ab":
        checkpoint({name: torch.ones(2)}, f"step/{name}.safetensors")

    def answer(request):
        path, query = urlsplit(request.path)[2:4]
        if "/revision/" in path:
            names = [{"rfilename": f"logs/{number}"} for number in range(1500)]
            return request.reply(200, json.dumps({"sha": "a" * 40, "siblings": names}).encode())
        if "/tree/" not in path:
            return usual(request)
        page = [{"type": "file", "path": f"step/{'b' if query == 'b' else 'a'}.safetensors", "size": 1, "oid": "0"}]
        following = {} if query == "b" else {"Link": f'<{hub.url}{path}?b>; rel="next"'}
        request.reply(200, json.dumps(page).encode(), following) if path.endswith("/step") else request.reply(404)

    with servers.hub({"main": ("a" * 40, Path.cwd())}) as hub:
        usual, hub.answer = hub.answer, answer
        monkeypatch.setenv("HF_ENDPOINT", hub.url)
        by_the_hubs_client = huggingface_hub.HfApi(hub.url).list_repo_tree("team/model", "step", revision="a" * 40)
        assert [file.path for file in by_the_hubs_client] == ["step/a.safetensors", "step/b.safetensors"]
        assert [item["name"] for item in run_json("inspect hf://team/model/step")["models"][0]["tensors"]] == ["a", "b"]


def test_a_bad_token_is_named_and_offline_means_no_request(monkeypatch):
    rejection = {"X-Error-Message": "Invalid credentials in Authorization header"}
    with servers.Server(lambda request: request.reply(401, headers=rejection)) as hub:
        monkeypatch.setenv("HF_ENDPOINT", hub.url)
        monkeypatch.setenv("HF_HUB_OFFLINE", "1")
        assert "HF_HUB_OFFLINE is set" in error_of("inspect hf://team/model") and not hub.requests
        monkeypatch.setenv("HF_HUB_OFFLINE", "0")
        Path("hf_token_path").write_text("hf_expired")
        message = error_of("inspect hf://team/model")
    assert "rejects the token in" in message and "hf_token_path" in message and "hf_expired" not in message
