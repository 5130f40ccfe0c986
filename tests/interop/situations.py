"""Ordinary inputs that would give a wrong model if they were taken as they are. test_rules.py sends each to every sink.

A situation writes `target` and `source` into the current folder.
"""

import copy
import json
import shutil
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import numpy
import peft
import torch
from harness import TOKENS, Scorer, archive, checkpoint, compile_to, run, tiny_llama
from quantizers import BLOCK_FP8, by_pt2e, by_transformers, folder
from safetensors.torch import load_file
from torch import nn

# The kinds of sink. A source that is not whole tensors goes only to those that patch.
PATCH, FILL, WHOLE, PULL, ALONE = "patch", "fill", "whole", "pull", "alone"
INTO_A_TARGET = frozenset({PATCH, FILL, WHOLE})
# The sinks, by name, that take no files from a source.
ONLY_WEIGHTS = frozenset({"live", "load"})


@dataclass
class Situation:
    write: Callable[[], None]
    words: tuple[str, ...]  # The refusal has all of these.
    lift: str | None  # The check that --allow lifts, "nan" for --allow-nan, or None if nothing lets it through.
    sinks: frozenset[str]


SITUATIONS: dict[str, Situation] = {}


def situation(*words, lift=None, sinks=INTO_A_TARGET):
    def register(write):
        SITUATIONS[write.__name__] = Situation(write, words, lift, frozenset(sinks))

    return register


def adapter(model, path, size=0.5, modules=("head",)):
    """Saves a LoRA, and returns the model with it merged."""
    tuned = peft.get_peft_model(copy.deepcopy(model), peft.LoraConfig(r=2, target_modules=list(modules)))
    for name, parameter in tuned.named_parameters():
        if "lora_" in name:
            parameter.data.normal_(0, size)
    tuned.save_pretrained(path)
    return tuned.merge_and_unload()


def edit_json(path, **members):
    Path(path).write_text(json.dumps(json.loads(Path(path).read_text()) | members))


def scorer_with(**tensors):
    state = archive(Scorer(), "target").state_dict()
    checkpoint(state | {name.replace("_", "."): tensor for name, tensor in tensors.items()}, "source")


# Values.


@situation("head.bias", "12 NaNs", lift="nan", sinks=INTO_A_TARGET | {PULL, ALONE})
def nan_in_a_parameter():
    scorer_with(head_bias=torch.full((12,), torch.nan))


@situation("head.bias", "12 infinite values", lift="nan", sinks=INTO_A_TARGET | {PULL, ALONE})
def negative_infinity_in_a_parameter():
    scorer_with(head_bias=torch.full((12,), -torch.inf))


@situation("variance", "1 infinite value", lift="nan", sinks=INTO_A_TARGET | {PULL, ALONE})
def positive_infinity_in_a_buffer():
    checkpoint({"variance": torch.ones(3)}, "target")
    checkpoint({"variance": torch.tensor([1, torch.inf, -torch.inf])}, "source")


@situation("head.bias", "overflow float16", sinks=INTO_A_TARGET | {PULL})
def overflow():
    state = archive(Scorer().half(), "target").state_dict()
    checkpoint(state | {"head.bias": torch.full((12,), 1e6)}, "source")


# Names.


@situation("classifier.weight", sinks=INTO_A_TARGET | {PULL})
def misnamed_layer():
    archive(Scorer(), "target")
    checkpoint({name.replace("head.", "classifier."): value for name, value in Scorer().state_dict().items()}, "source")


@situation("2.weight", sinks=INTO_A_TARGET | {PULL})
def more_layers():
    layers = [nn.Embedding(20, 8), nn.Linear(8, 8), nn.Linear(8, 8)]
    archive(nn.Sequential(*layers[:2]), "target")
    checkpoint(nn.Sequential(*layers).state_dict(), "source")


@situation("table.weight", sinks={WHOLE, PULL})
def missing_parameter():
    archive(Scorer(), "target")
    checkpoint({f"head.{name}": value for name, value in Scorer().head.state_dict().items()}, "source")


@situation("head._extra_state", lift="extra-state", sinks=INTO_A_TARGET | {ALONE})
def extra_state():
    state = archive(Scorer(), "target").state_dict()
    torch.save(state | {"head._extra_state": {"temperature": 5.0}, "table._extra_state": None}, "source")


@situation("head.bias", "no tensor")
def array_in_the_place_of_a_tensor():
    state = archive(Scorer(), "target").state_dict()
    torch.save(state | {"head.bias": numpy.ones(12, "float32")}, "source")


@situation("lm_head.weight", sinks=INTO_A_TARGET | {PULL})
def untied_head_for_a_tied_folder():
    tiny_llama(tie_word_embeddings=True).save_pretrained("target")
    checkpoint(tiny_llama(tie_word_embeddings=False).state_dict(), "source")


# Folders.


@situation("rope_theta from 10000.0 to 500.0", lift="config", sinks=ONLY_WEIGHTS | {PULL})
def other_config():
    tiny_llama().save_pretrained("target")
    tiny_llama(rope_parameters={"rope_type": "default", "rope_theta": 500.0}).save_pretrained("source")


def config_situation(words, **settings):
    def write():
        for name in ("target", "source"):
            tiny_llama(sliding_window=None, id2label={0: "no", 1: "yes"}, logit_scale=1).save_pretrained(name)
        edit_json("target/config.json", rope_parameters=None, rope_theta=10000.0)
        edit_json("source/config.json", **settings)

    write.__name__ = f"config_with_another_{next(iter(settings))}"
    situation(words, lift="config", sinks=ONLY_WEIGHTS)(write)


config_situation('model_type from "llama" to "granite"', model_type="granite")
config_situation("sliding_window from null to 4", sliding_window=4)
config_situation('id2label.0 from "no" to "yes"', id2label={"0": "yes", "1": "no"})
config_situation("logit_scale from 1 to 8", logit_scale=8)
config_situation('rope_type from "default" to "yarn"', rope_parameters={"rope_type": "yarn", "factor": 4.0})


@situation("0.bias", sinks=INTO_A_TARGET)
def bias_that_the_target_has_no_place_for():
    checkpoint(nn.Sequential(nn.Linear(8, 4, bias=False)).state_dict(), "target")
    checkpoint(nn.Sequential(nn.Linear(8, 4)).state_dict(), "source")


@situation("2.weight", sinks=INTO_A_TARGET)
def deeper_model_whose_extra_layer_is_a_copy():
    state = nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 4)).state_dict()
    checkpoint(state, "target")
    checkpoint(state | {"2.weight": state["1.weight"].clone(), "2.bias": state["1.bias"].clone()}, "source")


@situation("lm_head", "ties it to the embedding", sinks={PATCH})
def adapter_on_a_tied_head():
    (model := tiny_llama(tie_word_embeddings=True)).save_pretrained("target")
    adapter(model, "source", modules=["lm_head"])
    tensors = load_file("source/adapter_model.safetensors")
    checkpoint({name: tensors[name] for name in tensors if "lora_" in name}, "source/adapter_model.safetensors")


@situation("router_bias", "no values", lift="missing-weights", sinks={PULL})
def channel_without_a_learned_buffer():
    class Routed(Scorer):
        def forward(self, tokens):
            return super().forward(tokens) + self.router_bias

    (model := Routed()).register_buffer("router_bias", torch.randn(12))
    checkpoint({name: tensor.detach() for name, tensor in archive(model, "target").named_parameters()}, "source")


@situation("config.json", "not valid JSON", sinks=INTO_A_TARGET | {ALONE})
def config_with_a_typo():
    for name in ("target", "source"):
        tiny_llama().save_pretrained(name)
    Path("source/config.json").write_text(Path("source/config.json").read_text().replace("}", ",}"))


@situation("adapter_config.json", lift="adapter-beside", sinks=INTO_A_TARGET | {ALONE})
def adapter_beside_whole_weights():
    tiny_llama().save_pretrained("target")
    (model := tiny_llama()).save_pretrained("source")
    adapter(model, "source", modules=["q_proj"])


@situation("head.bias", "different values", lift="shard-copies", sinks=INTO_A_TARGET | {ALONE})
def shards_that_disagree():
    state = archive(Scorer(), "target").state_dict()
    Path("source").mkdir()
    checkpoint({name: state[name] for name in ("head.weight", "head.bias")}, "source/a.safetensors")
    checkpoint({"table.weight": state["table.weight"], "head.bias": torch.zeros(12)}, "source/b.safetensors")
    where = {name: "b.safetensors" if name == "table.weight" else "a.safetensors" for name in state}
    Path("source/model.safetensors.index.json").write_text(json.dumps({"weight_map": where}))


# Weights that the model would not follow.


class Fused(nn.Module):
    """Reads only a buffer that was made from its layer."""

    def __init__(self, fuse):
        super().__init__()
        self.table, self.query = nn.Embedding(20, 8), nn.Linear(8, 8, bias=False)
        self.register_buffer("fused", fuse(self.query.weight.detach()), persistent=False)

    def forward(self, tokens):
        return self.table(tokens) @ self.fused.T


@situation("never reads query.weight", lift="unread", sinks=INTO_A_TARGET | {PULL})
def only_unread_weights_change():
    state = archive(Fused(lambda weight: weight * 2), "target").state_dict()
    checkpoint(state | {"query.weight": torch.randn(8, 8)}, "source")


@situation("query.weight", "reads fused in its place", sinks=INTO_A_TARGET | {PULL})
def weight_that_was_joined_into_a_buffer():
    def join(weight):
        return torch.cat([torch.ones(2, 8), weight])

    archive(Fused(join), "target")
    checkpoint(Fused(join).state_dict(), "source")


class Gated(Scorer):
    def __init__(self):
        super().__init__()
        self.gate = nn.Parameter(torch.full((1,), 0.25))

    def forward(self, tokens):
        return super().forward(tokens) * (1 + self.gate.tanh())


@situation("gate", "one element", lift="folded-scalar", sinks=INTO_A_TARGET | {PULL})
def gate_in_a_compiled_package():
    compile_to("target.pt2", torch.export.export(model := Gated(), (TOKENS,)))
    shutil.move("target.pt2", "target")
    checkpoint(model.state_dict() | {"gate": torch.full((1,), 1.5)}, "source")


# Adapters and versions.


@situation("another adapter", lift="second-adapter", sinks={PATCH})
def second_adapter():
    model = archive(Scorer(), "target")
    for name in ("first", "source"):
        adapter(model, name)
    run("apply-delta target first --in-place")


@situation("merged before", lift="repeated-adapter", sinks={PATCH})
def same_adapter_after_another_change():
    adapter(archive(Scorer(), "target"), "source")
    run(f"apply-delta target source {checkpoint({'head.bias': torch.ones(12)})} --in-place")


@situation("use_tomorrows_lora", lift="adapter-setting", sinks={PATCH})
def unknown_adapter_setting():
    adapter(archive(Scorer(), "target"), "source")
    edit_json("source/adapter_config.json", use_tomorrows_lora={"on": 1}, off=0)


@situation("non_lora_trainables.bin", lift="adapter-beside", sinks={PATCH})
def trained_weights_beside_an_adapter():
    adapter(archive(Scorer(), "target"), "source")
    torch.save({"table.weight": torch.ones(20, 16)}, "source/non_lora_trainables.bin")
    torch.save({}, "source/optimizer.pt")


@situation("head.weight", "rounding would keep only", lift="erased-adapter", sinks={PATCH})
def adapter_too_small_for_bfloat16():
    adapter(Scorer(), "source", size=0.002)
    archive(Scorer().bfloat16(), "target")


# Quantized models.


def fp8_target(**extra):
    weight = torch.randn(128, 128)
    folder(by_transformers(weight) | {"norm.weight": torch.ones(128)} | extra, BLOCK_FP8, "target")
    return weight


@situation("a.weight", "without a.weight_scale_inv", lift="old-scales", sinks={PATCH, FILL})
def codes_without_their_scales():
    fp8_target()
    checkpoint({"a.weight": by_transformers(torch.randn(128, 128))["a.weight"]}, "source")


@situation("a.qweight", "without a.qzeros", lift="old-scales", sinks={PATCH, FILL})
def codes_of_an_unknown_scheme_without_their_zero_points():
    parts = {"a.qweight": torch.ones(4, 8).int(), "a.qzeros": torch.ones(1, 1).int(), "a.scales": torch.ones(1, 8)}
    folder(parts, {"quant_method": "gptq"}, "target")
    checkpoint({"a.qweight": torch.zeros(4, 8).int(), "a.scales": torch.ones(1, 8)}, "source")


@situation("a.weight", "SmoothQuantModifier", lift="transformed", sinks={PATCH, FILL})
def part_of_a_smoothed_model():
    checkpoint({"a.weight": fp8_target() * 1.1}, "source")
    Path("target/recipe.yaml").write_text("stage:\n  modifiers:\n    SmoothQuantModifier:\n      strength: 0.8\n")


@situation("a.weight", "GPTQModifier", lift="plain-rounding", sinks=INTO_A_TARGET)
def floats_for_a_model_that_gptq_made():
    checkpoint({"a.weight": fp8_target() * 1.1, "norm.weight": torch.ones(128)}, "source")
    Path("target/recipe.yaml").write_text("stage:\n  modifiers:\n    GPTQModifier:\n      block_size: 128\n")


@situation("norm.weight", "rotated", lift="transformed", sinks={PATCH, FILL})
def float_layer_of_a_rotated_model():
    folder({"norm.weight": torch.ones(8)}, {"transform_config": {"config_groups": {"R1": {}}}}, "target")
    checkpoint({"norm.weight": torch.zeros(8)}, "source")


@situation("a.weight", "grow 2 times", lift="calibration", sinks=INTO_A_TARGET | {PULL})
def growth_in_a_calibrated_model():
    checkpoint(
        {"a.weight": fp8_target(**{"a.input_scale": torch.ones(())}) * 2, "norm.weight": torch.ones(128)}, "source"
    )


@situation("0.weight", "batch norm", lift="folded-norm", sinks={PATCH, FILL})
def part_of_a_model_that_may_have_folded_a_norm():
    model, images = nn.Sequential(nn.Conv2d(3, 4, 3), nn.BatchNorm2d(4)).eval(), torch.randn(2, 3, 5, 5)
    archive(by_pt2e(copy.deepcopy(model), images, True), "target", (images,))
    checkpoint({"0.weight": model[0].weight}, "source")
