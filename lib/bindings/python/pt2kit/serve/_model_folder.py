"""The folder that an engine takes for its model: a version's config and tokenizer, without the weights."""

import hashlib
import json
import os
import tempfile
from pathlib import Path
from typing import Any

from .._commands import extract
from .._native import Error, StrPath
from ._settings import Version, open_version


def _untie_stored_head(config_file: Path, tensors: list[dict[str, Any]]) -> None:
    """An engine that trusts `tie_word_embeddings` would ignore a head that the channel stores with its own values."""
    if not any(f".{item['name']}".endswith(".lm_head.weight") and not item["implied"] for item in tensors):
        return
    config = json.loads(config_file.read_text(encoding="utf-8-sig"))
    for part in (config, config.get("text_config") or {}):
        part["tie_word_embeddings"] = False
    config_file.write_text(json.dumps(config, indent=2))


def folder_of(version: Version, description: dict[str, Any]) -> Path:
    """The folder is named after its contents, since an engine keys its compiled kernels by the model's path."""
    cache = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "pt2kit", "serve").absolute()
    cache.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=cache) as scratch:
        made = Path(scratch, "model")
        lack = (
            f"version {version.version!r} of {version.name} has no config.json, which an engine needs; serve a version "
            "that has one, or add one with 'pt2 publish --files FOLDER'"
        )
        try:
            extract(version.pinned, made, no_weights=True)
        except Error as error:
            raise Error(f"{lack} ({error})", kind=error.kind) if error.kind == "usage" else error from None
        if not (made / "config.json").exists():
            raise Error(lack, kind="refused")
        if (made / "modules.json").exists() and description["other_models"]:
            others = ", ".join(description["other_models"])
            raise Error(
                f"an engine reads the weights of {others} from files, so they cannot follow a channel", kind="refused"
            )
        _untie_stored_head(made / "config.json", description["tensors"])
        files = sorted(path for path in made.rglob("*") if path.is_file())
        listing = [(str(path.relative_to(made)), hashlib.sha256(path.read_bytes()).hexdigest()) for path in files]
        folder = cache / hashlib.sha256(json.dumps(listing).encode()).hexdigest()[:16]
        try:
            made.rename(folder)
        except OSError:
            if not folder.is_dir():
                raise
    return folder


def model_folder(channel: StrPath) -> str:
    """A folder with the config and the tokenizer of a channel's version, to give to an engine as its model."""
    description = open_version(os.fsdecode(channel))[1]
    return str(folder_of(Version(**description["channel"]), description))


def check_same_config(model: str, own_folder: str) -> None:
    """Refuses a model, as its user named it to an engine, whose config is not that of the channel's own folder."""
    from transformers import PretrainedConfig

    if model == own_folder:
        return
    given, own = (PretrainedConfig.get_config_dict(name)[0] for name in (model, own_folder))
    harmless = {"dtype", "torch_dtype", "use_cache", "transformers_version", "architectures"}
    keys = [key for key in given.keys() & own.keys() - harmless if given[key] != own[key] and not key.startswith("_")]
    keys += [key for key in ("rope_parameters", "quantization_config") if (key in given) != (key in own)]
    if keys:
        raise Error(
            f"the config of {model} differs from the channel's in {', '.join(sorted(keys))}; give the engine "
            "pt2kit.serve.model_folder(CHANNEL) as its model, and any change in hf_overrides",
            kind="refused",
        )
