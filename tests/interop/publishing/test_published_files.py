"""Which files of a folder reach a channel and its replicas."""

import json
import os
import shutil
from pathlib import Path

import pt2kit
import pytest
import torch
import transformers
from harness import TOKENS, checkpoint, run, run_json, tiny_llama

SECRET = "hf_" + "aB3" * 11


def files_in(folder):
    names = {str(path.relative_to(folder)) for path in Path(folder).rglob("*") if path.is_file()}
    return {name for name in names if not name.endswith(".pt2-version")}


def write(files, folder="run"):
    for name, text in files.items():
        Path(folder, name).parent.mkdir(parents=True, exist_ok=True)
        Path(folder, name).write_text(text)


def save_with_trainer(model, folder="run"):
    settings = transformers.TrainingArguments(folder, hub_token=SECRET, report_to=[], use_cpu=True)
    transformers.Trainer(model, settings).save_model(folder)
    assert SECRET.encode() in Path(folder, "training_args.bin").read_bytes()


@pytest.mark.parametrize("flags", ["", "--dtype float32"])
def test_only_the_files_that_a_loader_reads_are_published(flags):
    save_with_trainer(model := tiny_llama())
    read = ["README.md", "LICENSE.txt", "tokenizer.json", "tokenizer.model", "chat_template.jinja", "recipe.yaml"]
    private = ["train.py", "train.log", "ds_config.json", "args.json", "wandb/files/config.json", "runs/events.out"]
    write(dict.fromkeys(read, "{}") | dict.fromkeys([*private, ".env", "best/config.json"], SECRET))
    write({"tokenizer.json": SECRET}, "elsewhere")
    os.symlink("../elsewhere", "run/old_tokenizer")
    assert "--include" in run(f"publish channel run {flags}").stdout
    run("pull channel replica")
    assert files_in("replica") == {*read, "config.json", "generation_config.json", "model.safetensors"}
    assert not any(SECRET.encode() in Path("channel", name).read_bytes() for name in files_in("channel"))
    served = transformers.LlamaForCausalLM.from_pretrained("replica")
    assert torch.equal(served(TOKENS[None]).logits, model(TOKENS[None]).logits)


def test_model_code_and_components_are_followed_from_the_configs():
    needed = {
        "config.json": json.dumps({"auto_map": {"AutoModel": "modeling_own.Own", "Other": "org/repo--remote.Model"}}),
        "tokenizer_config.json": json.dumps({"auto_map": {"AutoTokenizer": ["words.Words", None]}}),
        "modules.json": json.dumps([{"path": ""}, {"path": "1_Pooling"}, {"path": "2_Dense"}]),
        "modeling_own.py": "import torch\nif True:\n    from .layers import Block\n",
        "layers.py": "from .modeling_own import Own\n",
        "words.py": "",
        "1_Pooling/config.json": "{}",
    }
    write(needed | dict.fromkeys(["train.py", "2_Dense/notes.txt", "2_Dense/pytorch_model.bin"], SECRET))
    checkpoint({"linear.weight": torch.ones(2)}, "run/2_Dense/model.safetensors")
    checkpoint({"w": torch.ones(2)}, "run/model.safetensors")
    run("publish channel run")
    run("pull channel replica")
    assert files_in("replica") == {*needed, "model.safetensors", "2_Dense/model.safetensors"}


def test_included_files_are_published_and_outlive_a_prune():
    write(dict.fromkeys(["labels.csv", "prompts/a.txt", "prompts/deep/b.txt", "prompts/.key", "other.txt"], "text"))
    checkpoint({"w": torch.ones(2)}, "run/model.safetensors")
    with pytest.warns(UserWarning, match="absent matches no file"):
        pt2kit.publish("channel", "run", include=["*.csv", "prompts", "absent"])
    pt2kit.publish("channel", {"w": torch.zeros(2)})
    run("prune channel --keep 1")
    run("pull channel replica")
    assert files_in("replica") == {"labels.csv", "prompts/a.txt", "prompts/deep/b.txt", "model.safetensors"}


def test_verify_names_the_trainers_settings_and_fails_for_a_token():
    save_with_trainer(tiny_llama())
    run("publish leaked run --include training_args.bin")
    (finding,) = run_json("verify leaked", 1)["findings"]
    assert finding["subject"] == "training_args.bin" and "token" in finding["problem"] and SECRET not in str(finding)
    shutil.copytree("run", "clean")
    torch.save({"hub_token": None}, "clean/training_args.bin")
    run("publish harmless clean --include training_args.bin")
    assert [finding["severity"] for finding in run_json("verify harmless")["findings"]] == ["warning"]
