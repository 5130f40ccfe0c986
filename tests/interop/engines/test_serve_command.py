"""`pt2-serve` up to the engine's start. The engine here is a package that only prints what it was given."""

import json
import os
import subprocess
import sys
from configparser import ConfigParser
from pathlib import Path

import pt2kit
import pytest
import tomllib
import torch
from harness import ROOT, nudged, tiny_llama
from pt2kit.serve._model_folder import check_same_config, model_folder
from pt2kit.serve._sources import Reader
from servers import Server

ENGINE = """
import json, os, sys
def main():
    print(json.dumps({"words": sys.argv, "plugins": os.environ["VLLM_PLUGINS"]}))
"""


@pytest.fixture
def engine():
    for name, text in {
        "vllm/entrypoints/cli/main.py": ENGINE,
        "vllm-0.1.dist-info/METADATA": "Name: vllm\nVersion: 0.1\n",
        "vllm-0.1.dist-info/entry_points.txt": "[vllm.general_plugins]\nown = a:b\n[vllm.endpoint_plugins]\nroutes = a:b\n",
    }.items():
        Path("packages", name).parent.mkdir(parents=True, exist_ok=True)
        Path("packages", name).write_text(text)


def serve(*words):
    environment = {
        "PYTHONPATH": "packages",
        "XDG_CACHE_HOME": "cache",
        "PATH": f"{Path(sys.executable).parent}:/usr/bin:/bin",
    }
    command = Path(os.environ["PT2"]).with_name("pt2-serve")
    return subprocess.run([command, *words], capture_output=True, text=True, env=os.environ | environment)


def test_the_engine_gets_the_tags_files_and_no_weights(engine):
    tiny_llama(tie_word_embeddings=True).save_pretrained("saved")
    pt2kit.publish("policy", "saved", new_version="v1")
    pt2kit.tag("policy", "stable", "v1")
    Path("status.json").write_text('{"state": "current"}')
    result = serve("vllm", "policy@stable", "--status-file", "status.json", "--", "-tp", "2")
    given = json.loads(result.stdout)
    _, _, folder, *flags = given["words"]
    assert flags == ["--load-format", "pt2kit", "--served-model-name", "policy", "-tp", "2"]
    assert sorted(os.listdir(folder)) == ["config.json", "generation_config.json"]
    assert Path(folder, "config.json").read_bytes() == Path("saved/config.json").read_bytes()
    assert set(given["plugins"].split(",")) == {"own", "pt2kit"}
    assert "vllm 0.1 has not been tested with pt2kit; 0.36.0 has" in result.stderr
    assert json.loads(Path("status.json").read_text())["state"] == "starting"
    assert json.loads(serve("vllm", "policy").stdout)["words"][2] == folder


def test_a_head_that_the_channel_stores_is_not_tied(engine):
    model = tiny_llama()
    model.config.tie_word_embeddings = True
    Path("saved").mkdir()
    model.config.save_pretrained("saved")
    pt2kit.publish("policy", model.state_dict(), files="saved")
    folder = json.loads(serve("vllm", "policy").stdout)["words"][2]
    assert json.loads(Path(folder, "config.json").read_text())["tie_word_embeddings"] is False


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("sglang policy", "has no sglang"),
        ("vllm saved", "a model and no channel"),
        ("vllm policy@gone", "has no version or tag gone"),
        ("vllm bare", "has no config.json"),
        ("vllm policy -tp 2", "flags go after --"),
        ("vllm policy --interval soon", "interval"),
        ("vllm policy --status-file absent/status.json", "does not exist"),
        ("vllm policy -- --load_format=dummy", "--load-format cannot be used"),
    ],
)
def test_a_mistake_is_named_before_the_engine_starts(engine, words, message):
    tiny_llama().save_pretrained("saved")
    pt2kit.publish("policy", "saved")
    pt2kit.publish("bare", {"a": torch.ones(2)})
    result = serve(*words.split())
    assert (
        (result.returncode, result.stdout) == (2, "") and message in result.stderr and "Traceback" not in result.stderr
    )


def test_a_folder_with_another_config_than_the_channels_is_refused(monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", "cache")
    tiny_llama().save_pretrained("saved")
    tiny_llama().bfloat16().save_pretrained("narrow")
    tiny_llama(rope_theta=100.0).save_pretrained("other")
    pt2kit.publish("policy", "saved")
    check_same_config("narrow", model_folder("policy"))
    with pytest.raises(pt2kit.Error, match="differs from the channel's in rope_parameters"):
        check_same_config("other", model_folder("policy"))


def test_a_wheel_and_an_installation_have_the_same_entry_points():
    installed = ConfigParser()
    installed.read(ROOT / "lib/bindings/python/entry_points.txt")
    of_wheel = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["entry-points"]
    assert {group: dict(installed[group]) for group in installed.sections()} == of_wheel


def test_a_reader_gives_any_span_of_any_entry_from_a_folder_or_the_web():
    states = [{"a": torch.randn(1500, 1500), "n": torch.tensor(3.0)}]
    states.append(nudged(states[0]))
    for state in (*states, nudged(states[1])):
        pt2kit.publish("channel", state)

    def answer(request):
        path = Path(request.path.partition("?")[0].lstrip("/"))
        request.serve(path.read_bytes()) if path.is_file() else request.reply(404)

    with Server(answer) as web:
        for channel in ("channel", f"{web.url}/channel?token=secret"):
            for entry, state in enumerate(states, start=1):
                reader = Reader(channel, entry)
                assert "secret" not in reader.version.name
                index = [stored.name for stored in reader.tensors].index("a")
                memory = reader.tensors[index].blank().flatten()
                reader.read(index, range(7, 2_200_000), memory.untyped_storage())
                assert torch.equal(memory[7:2_200_000], state["a"].flatten()[7:2_200_000])
                assert not memory[:7].any() and not memory[2_200_000:].any()
                assert torch.equal(torch.from_dlpack(pt2kit.load(reader.version.pinned)["a"]), state["a"])
                with pytest.raises(pt2kit.Error, match="lacks some"):
                    reader.read(index, range(7, 2_250_001), memory.untyped_storage())
