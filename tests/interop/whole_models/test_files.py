"""The files of a model's folder are compared, patched, verified and extracted with its weights."""

import json
import shutil
from pathlib import Path

import pt2kit
import pytest
import torch
import transformers
from harness import FIXTURES, TOKENS, assert_weights, checkpoint, refuse, run, run_json, tiny_llama, trained
from safetensors.torch import load_file
from situations import adapter, edit_json

TEMPLATE = "{{ messages }}"


def logits_of(folder):
    return transformers.AutoModelForCausalLM.from_pretrained(folder)(TOKENS[None]).logits


def texts_in(folder):
    return {path.name: path.read_text() for path in Path(folder).iterdir() if "safetensors" not in path.name}


@pytest.fixture
def folders():
    """The folder "new" has other weights, another config and a new file, and lacks a file of "old"."""
    (model := tiny_llama()).save_pretrained("old")
    Path("old/merges.txt").write_text("a b")
    model.config.rope_parameters["rope_theta"] = 10.0
    trained(model).save_pretrained("new")
    Path("new/chat_template.jinja").write_text(TEMPLATE)
    return texts_in("old") | texts_in("new")


def test_diff_names_files_and_settings_and_passes_over_bookkeeping(folders):
    changes = {file["name"]: file for file in run_json("diff old new", 1)["files"]}
    assert changes.keys() == {"config.json", "chat_template.jinja", "merges.txt"}
    assert "rope_theta from 10000.0 to 10.0" in run("diff old new", 1).stdout
    shutil.copytree("old", "again")
    edit_json("again/config.json", transformers_version="9.0.0", _name_or_path="/elsewhere")
    run("diff old again")


def test_the_order_of_keys_is_no_difference_inside_a_list_either(folders):
    shutil.copytree("old", "again")
    for folder, rules in (
        ("old", [{"a": 1, "b": 2}, 3]),
        ("again", [{"b": 2, "a": 1}, 3]),
        ("new", [3, {"a": 1, "b": 2}]),
    ):
        Path(folder, "preprocessor_config.json").write_text(json.dumps(rules))
    run("diff old again")
    assert "preprocessor_config.json" in run("diff old new", 1).stdout


@pytest.mark.parametrize("delta", ["new", "packed"])
@pytest.mark.parametrize("is_in_place", [False, True])
def test_a_delta_carries_files_and_its_undo_brings_them_back(folders, delta, is_in_place):
    run("make-delta old new -o packed")
    if is_in_place:
        shutil.copytree("old", "out")
    run(
        f"apply-delta {'out' if is_in_place else 'old'} {delta} --save-undo undo {'--in-place' if is_in_place else '-o out'}"
    )
    assert texts_in("out") == folders and torch.equal(logits_of("out"), logits_of("new"))
    run("apply-delta out undo --in-place")
    assert texts_in("out") == texts_in("old") and torch.equal(logits_of("out"), logits_of("old"))


def test_an_excluded_file_is_left_alone_without_a_warning(folders):
    run("apply-delta old new --exclude '*.jinja' --strict -o out")
    assert texts_in("out").keys() == texts_in("old").keys()
    assert not run("diff out new --exclude '*.jinja' --exclude merges.txt").stderr


def test_a_base_model_does_not_bring_its_config_to_a_model_with_a_head():
    config = tiny_llama(id2label=dict(enumerate("abc")), pad_token_id=0).config
    (model := transformers.LlamaForSequenceClassification(config).eval()).save_pretrained("old")
    (base := tiny_llama(pad_token_id=0).model).save_pretrained("base")
    run("apply-delta old base -o out")
    model.model.load_state_dict(base.state_dict())
    found = transformers.AutoModelForSequenceClassification.from_pretrained("out")
    assert found.config.id2label[2] == "c" and torch.equal(found(TOKENS[None]).logits, model(TOKENS[None]).logits)


def save_tokenizer(folder, **settings):
    words = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", "end"]
    transformers.BertTokenizer(vocab={word: i for i, word in enumerate(words)}, **settings).save_pretrained(folder)


@pytest.mark.parametrize("line", ["apply-delta old new --in-place", "extract new -o old"])
def test_no_old_file_overrides_a_new_tokenizer(folders, line):
    save_tokenizer("old", chat_template="old")
    Path("old/special_tokens_map.json").write_text('{"sep_token": "[SEP]"}')
    save_tokenizer("new", sep_token="end")
    Path("new/chat_template.jinja").unlink()
    edit_json("new/tokenizer_config.json", chat_template="new")
    run(line)
    found = transformers.AutoTokenizer.from_pretrained("old")
    assert (found.sep_token, found.chat_template) == ("end", "new")


def test_an_adapter_brings_the_tokenizer_that_it_was_trained_with():
    (model := tiny_llama()).save_pretrained("old")
    save_tokenizer("old")
    adapter(model, "lora", modules=["q_proj"])
    save_tokenizer("lora", chat_template=TEMPLATE)
    run("apply-delta old lora -o out")
    assert transformers.AutoTokenizer.from_pretrained("out").chat_template == TEMPLATE


def test_a_change_of_the_config_alone_is_a_delta():
    tiny_llama().save_pretrained("old")
    shutil.copytree("old", "new")
    edit_json("new/config.json", rms_norm_eps=0.5)
    run("make-delta old new -o packed")
    assert "config.json" in run("inspect packed").stdout
    run("apply-delta old packed --in-place")
    assert torch.equal(logits_of("old"), logits_of("new"))


def test_a_target_keeps_its_dtype_when_it_takes_a_config(folders):
    transformers.AutoModelForCausalLM.from_pretrained("old", dtype=torch.bfloat16).save_pretrained("narrow")
    run("apply-delta narrow new -o out")
    config = json.loads(Path("out/config.json").read_text())
    assert (config["dtype"], config["rope_parameters"]["rope_theta"]) == ("bfloat16", 10.0)


def test_live_weights_refuse_a_packed_delta_that_changes_the_model(folders):
    run("make-delta old new -o packed")
    with pytest.raises(pt2kit.Error, match="rope_theta"):
        pt2kit.load("old").apply_delta("packed")


def test_damage_to_a_carried_file_is_refused(folders):
    run("make-delta old new -o packed")
    Path("packed").write_bytes(Path("packed").read_bytes().replace(TEMPLATE.encode(), TEMPLATE.upper().encode()))
    refuse("apply-delta old packed --in-place", "chat_template.jinja", "CRC")


@pytest.mark.parametrize("line", ["diff old new", "make-delta old new -o out", "apply-delta old new -o out"])
def test_any_config_that_is_not_json_is_named(folders, line):
    Path("new/generation_config.json").write_text('{"top_k": 4,}')
    refuse(line, "generation_config.json", "not valid JSON")


def test_verify_fails_for_a_config_that_is_not_json(folders):
    Path("new/tokenizer_config.json").write_text("{")
    assert "tokenizer_config.json" in run("verify new", 1).stdout


def test_extract_into_a_folder_gives_a_model_that_loads(folders):
    run("extract new --dtype bfloat16 -o out/")
    narrowed = transformers.AutoModelForCausalLM.from_pretrained("new", dtype=torch.bfloat16)
    assert torch.equal(logits_of("out"), narrowed(TOKENS[None]).logits)
    assert Path("out/chat_template.jinja").read_text() == TEMPLATE
    run("extract new --exclude '*.jinja' --strict -o bare/")
    assert texts_in("bare").keys() == {"config.json", "generation_config.json"}


def test_stored_deltas_and_journals_with_files_still_open():
    shutil.copytree(FIXTURES / "v5", ".", dirs_exist_ok=True)
    run("apply-delta old carrying.safetensors -o out")
    refuse("inspect interrupted", "in-place update")
    run(f"apply-delta interrupted {checkpoint(load_file('new/model.safetensors'))} --in-place")
    for folder in ("out", "interrupted"):
        assert texts_in(folder) == texts_in("new")
        assert_weights(f"{folder}/model.safetensors", load_file("new/model.safetensors"))
