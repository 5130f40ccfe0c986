"""scripts/test-engines runs these tests, beside the one engine that PT2KIT_ENGINE names."""

import os
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest

sys.path += [str(Path(__file__).resolve().parents[2] / folder) for folder in ("scripts/measure", "tests/interop")]
collect_ignore = ["test_vllm.py", "test_guide.py"] if os.environ["PT2KIT_ENGINE"] != "vllm" else []


@pytest.fixture(autouse=True)
def in_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture(scope="session")
def engine():
    return os.environ["PT2KIT_ENGINE"]


@pytest.fixture(scope="session")
def llama(engine, tmp_path_factory):
    """The folders of two versions of a tied model, and a fresh engine's answer for the new one."""
    from engine_models import PROMPT, save_versions, tied_llama
    from engine_server import fresh_logprobs

    folder = tmp_path_factory.mktemp("llama")
    old, new = save_versions(tied_llama(), folder)
    os.chdir(folder)
    return SimpleNamespace(old=old, new=new, answer=fresh_logprobs(engine, new, PROMPT))
