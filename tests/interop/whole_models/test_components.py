"""Each component of a folder is a model of it. diffusers and sentence-transformers are the judges."""

import copy
import os
import shutil

import diffusers
import pt2kit
import pytest
import torch
import transformers
from harness import assert_same_state, assert_weights, checkpoint, refuse, run, run_json, tiny_llama, trained
from safetensors.torch import load_file
from sentence_transformers import SentenceTransformer
from sentence_transformers.sentence_transformer import modules


def tiny_pipeline():
    blocks = {"block_out_channels": (8,), "layers_per_block": 1, "norm_num_groups": 4}
    unet = diffusers.UNet2DModel(
        8, down_block_types=("DownBlock2D",), up_block_types=("UpBlock2D",), attention_head_dim=4, **blocks
    )
    return diffusers.LDMPipeline(vqvae=diffusers.VQModel(**blocks), unet=unet, scheduler=diffusers.DDIMScheduler())


def tiny_encoder():
    sizes = {"vocab_size": 8, "hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1}
    transformers.BertModel(transformers.BertConfig(**sizes, num_attention_heads=2)).save_pretrained("bert")
    words = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", "blue", "whale"]
    transformers.BertTokenizer(vocab={word: index for index, word in enumerate(words)}).save_pretrained("bert")
    return SentenceTransformer(modules=[modules.Transformer("bert"), modules.Pooling(8), modules.Dense(8, 4)])


def assert_pipeline(folder, expected):
    found = diffusers.DiffusionPipeline.from_pretrained(folder)
    for name in ("unet", "vqvae"):
        assert_same_state(getattr(found, name).state_dict(), getattr(expected, name).state_dict())
    assert found.scheduler.config.beta_end == expected.scheduler.config.beta_end


@pytest.fixture
def pipeline():
    (pipeline := tiny_pipeline()).save_pretrained("old")
    return pipeline


def test_a_pipeline_goes_through_every_command(pipeline):
    trained(pipeline.unet), trained(pipeline.vqvae)
    pipeline.save_pretrained("same-scheduler")
    for line in (
        "publish channel old",
        "pull channel replica",
        "publish channel same-scheduler",
        "pull channel replica",
    ):
        run(line)
    assert_pipeline("replica", pipeline)

    pipeline.scheduler = diffusers.DDIMScheduler(beta_end=0.03)
    pipeline.save_pretrained("new")
    assert {model["name"] for model in run_json("inspect old")["models"]} == {"unet", "vqvae"}
    assert "beta_end" in run("diff old new", 1).stdout
    for line in ("make-delta old new -o step", "apply-delta old new -o patched", "extract new -o extracted/"):
        run(line)
    run("apply-delta old step --in-place")
    for folder in ("old", "patched", "extracted"):
        run(f"verify {folder}")
        assert_pipeline(folder, pipeline)


def test_one_component_is_chosen_by_its_model_or_by_a_prefix(pipeline):
    trained(pipeline.unet).save_pretrained("unet")
    state = pipeline.unet.state_dict()
    refuse("apply-delta old unet -o out", "--model")
    run("apply-delta old unet --model unet -o by-folder")
    run(f"apply-delta old {checkpoint({f'unet:{name}': tensor for name, tensor in state.items()})} -o by-prefix")
    for folder in ("by-folder", "by-prefix"):
        assert_pipeline(folder, pipeline)
    run("extract by-folder --model unet -o unet.safetensors")
    assert_weights("unet.safetensors", state)
    served = tiny_pipeline().unet
    pt2kit.bind(served, pt2kit.load("by-prefix", model="unet"))
    assert_same_state(served.state_dict(), state)


def test_a_variant_is_another_copy_and_a_missing_component_fails_verify(pipeline):
    copy.deepcopy(pipeline).to(torch.float16).save_pretrained("old", variant="fp16")
    trained(pipeline.unet)
    pipeline.save_pretrained("new")
    refuse("apply-delta old new --in-place", "fp16")
    run("apply-delta old new -o out")
    assert_pipeline("out", pipeline)
    assert not any("fp16" in name for name in os.listdir("out/unet"))
    shutil.rmtree("out/vqvae")
    assert "vqvae" in run("verify out", 1).stdout


def test_a_sentence_transformer_takes_its_own_state_dict_and_is_bound():
    (model := tiny_encoder()).save("old", create_model_card=False)
    run("publish channel old")
    served, weights = SentenceTransformer("old"), pt2kit.load("channel")
    pt2kit.bind(served, weights)
    pt2kit.Publisher("channel").publish(trained(model).state_dict())
    weights.pull("channel")
    run("pull channel replica")
    for found in (served, SentenceTransformer("replica")):
        assert (found.encode("blue whale") == model.encode("blue whale")).all()


@pytest.mark.parametrize("way", ["--in-place", "-o out"])
def test_the_undo_of_a_new_component_removes_it(way):
    (model := tiny_encoder()).save("new", create_model_card=False)
    (before := SentenceTransformer(modules=list(trained(model))[:2])).save("old", create_model_card=False)
    run("apply-delta old new --in-place --save-undo undo --new-version 2")
    assert SentenceTransformer("old").encode("blue").shape == (4,)
    run(f"apply-delta old undo {way}")
    folder = "old" if way == "--in-place" else "out"
    assert (SentenceTransformer(folder).encode("blue") == before.encode("blue")).all()
    assert not run(f"verify {folder}").stderr


def test_only_what_its_loader_can_read_is_sharded_and_no_component_keeps_a_secret():
    (model := tiny_encoder()).save("old", create_model_card=False)
    checkpoint({}, "old/2_Dense/.env")
    run("extract old --max-shard-size 1000 -o sharded/")
    assert (SentenceTransformer("sharded").encode("blue") == model.encode("blue")).all()
    run("apply-delta old sharded -o out")
    assert ".env" not in os.listdir("out/2_Dense")


def test_a_head_in_a_file_of_its_own_follows_the_model():
    for name in ("old", "new"):
        tiny_llama().save_pretrained(name)
        checkpoint({"summary.weight": torch.randn(1, 8)}, f"{name}/value_head.safetensors")
    for line in ("apply-delta old new -o out", "publish channel old", "publish channel new", "pull channel replica"):
        run(line)
    for folder in ("out", "replica"):
        assert_weights(f"{folder}/value_head.safetensors", load_file("new/value_head.safetensors"))


def test_a_component_that_the_source_lacks_stays():
    for name in ("old", "new"):
        tiny_llama().save_pretrained(name)
    checkpoint(head := {"summary.weight": torch.randn(1, 8)}, "old/value_head.safetensors")
    run("make-delta old new -o step")
    run("apply-delta old step --in-place")
    assert_weights("old/value_head.safetensors", head)
    assert_weights("old/model.safetensors", load_file("new/model.safetensors"))


def test_a_list_of_components_does_not_revive_weights_that_the_target_had_dropped():
    encoder = tiny_encoder()
    encoder.save("old")
    SentenceTransformer(modules=list(encoder)[:2]).save("old")  # The folder 2_Dense stays, and is no longer listed.
    trained(encoder).save("new")
    run("apply-delta old new -o out")
    assert_same_state(SentenceTransformer("out").state_dict(), encoder.state_dict())
    os.remove("new/2_Dense/model.safetensors")
    refuse("apply-delta old new -o stale", "2_Dense", "has no weights")
