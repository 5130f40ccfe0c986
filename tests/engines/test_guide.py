"""pt2-guide(7), from top to bottom: a small model stands in for the hub's, and SeaweedFS for S3."""

import contextlib
import json
import os
import signal
import subprocess
from pathlib import Path

import pt2kit
import servers
import yaml
from engine_models import save_versions, tied_llama
from engine_server import CPU_FLAGS
from guides import blocks_of


def test_the_guide_leads_from_a_trainer_to_vllm(monkeypatch, tmp_path_factory):
    flags = CPU_FLAGS["vllm"].replace("{", "'{").replace("}", "}'")
    replacements = {
        "HuggingFaceTB/SmolLM2-135M-Instruct": save_versions(tied_llama(), Path())[0],
        "Each server gets exactly the weights that the trainer has.": "5 6 7 8",
        "Each server gets the weights.": "5 6 7",
        "--port 8000": f"--port 8000 --max-model-len 64 {flags}",
    }
    served = []
    with contextlib.ExitStack() as stack:
        port, _ = stack.enter_context(servers.seaweed(tmp_path_factory.mktemp("seaweed")))
        account = {
            "ENDPOINT_URL": f"http://127.0.0.1:{port}",
            "ACCESS_KEY_ID": servers.KEY,
            "SECRET_ACCESS_KEY": servers.SECRET,
        }
        for name, value in account.items():
            monkeypatch.setenv(f"AWS_{name}", value)
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        for language, block in blocks_of("pt2-guide.7.md", replacements):
            if block.startswith("pt2-serve"):
                server = subprocess.Popen(["bash", "-ec", block], start_new_session=True)
                stack.callback(server.wait)
                stack.callback(os.killpg, server.pid, signal.SIGKILL)
            elif language == "sh":
                subprocess.run(["bash", "-ec", block], check=True, timeout=400)
                if "pt2 status" in block:
                    served.append(json.loads(Path("status.json").read_text())["version"])
            elif language == "yaml":
                for probe in yaml.safe_load(block).values():
                    address = "http://127.0.0.1:{port}{path}".format(**probe["httpGet"]) if "httpGet" in probe else None
                    subprocess.run(["curl", "-sf", address] if address else probe["exec"]["command"], check=True)
        assert served == ["0", "2", "4", "2"] and pt2kit.inspect("s3://models/policy")["tags"] == {"stable": "2"}
