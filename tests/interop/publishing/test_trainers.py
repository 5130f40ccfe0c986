"""Modules as sources, the Trainer's callback and the server's loader, against transformers and PEFT."""

import copy
import json
import os
from pathlib import Path

import peft
import pt2kit
import pytest
import torch
import torch.distributed as dist
import transformers
from harness import TOKENS, assert_same_state, run, run_json, tiny_llama, trained, versions_of
from pt2kit.transformers import PublishCallback, from_pretrained
from ranks import gathered, on_ranks
from test_ranks import mesh_of, mixtral
from torch.distributed.fsdp import fully_shard

ADAPTERS = {
    "lora": lambda: peft.LoraConfig(target_modules="all-linear", r=2, init_lora_weights=False),
    "dora": lambda: peft.LoraConfig(target_modules=["q_proj"], r=2, init_lora_weights=False, use_dora=True),
    "embedding and head": lambda: peft.LoraConfig(
        target_modules=["embed_tokens"], r=2, init_lora_weights=False, modules_to_save=["lm_head"]
    ),
    "tokens": lambda: peft.LoraConfig(target_modules=["v_proj"], r=2, trainable_token_indices=[0, 29]),
    "ia3": lambda: peft.IA3Config(target_modules=["k_proj", "down_proj"], feedforward_modules=["down_proj"]),
    "experts": lambda: peft.LoraConfig(
        target_modules=[], target_parameters=["gate_up_proj", "down_proj"], r=2, init_lora_weights=False
    ),
}


def pulled(channel="channel", replica="replica"):
    pt2kit.pull(channel, replica)
    return transformers.AutoModelForCausalLM.from_pretrained(replica)


def assert_same_answers(found, expected):
    assert torch.equal(found.eval()(TOKENS[None]).logits, expected.eval()(TOKENS[None]).logits)


def with_adapter(kind):
    return trained(peft.get_peft_model(mixtral() if kind == "experts" else tiny_llama(), ADAPTERS[kind]()))


def publish_adapters(is_sharded):
    for kind in ADAPTERS:
        model = with_adapter(kind)
        expected = copy.deepcopy(model).merge_and_unload().state_dict()
        if is_sharded:
            for module in (*model.get_base_model().model.layers, model):
                fully_shard(module, mesh=mesh_of())
        before = gathered(model.state_dict())
        publisher = pt2kit.Publisher(kind)
        publisher.publish(model)
        assert publisher.publish(model)["values_changed"] == 0
        assert_same_state(gathered(model.state_dict()), before)
        assert_same_state(pulled(kind, f"{kind} {os.getpid()}").state_dict(), expected)


def test_an_adapter_is_merged_as_peft_does_and_the_model_stays_as_it_is():
    publish_adapters(False)


def test_an_adapter_is_merged_on_each_rank():
    on_ranks(2, publish_adapters, True)


def test_an_adapter_on_a_tied_embedding_unties_the_head():
    model = peft.get_peft_model(tiny_llama(tie_word_embeddings=True), peft.LoraConfig(target_modules=["embed_tokens"]))
    pt2kit.Publisher("channel").publish(trained(model))
    torch.testing.assert_close(pulled()(TOKENS[None]).logits, model(TOKENS[None]).logits)
    assert not json.loads(Path("replica/config.json").read_text())["tie_word_embeddings"]


@pytest.mark.parametrize("wait", [True, False])
def test_a_tied_channel_keeps_its_head(wait):
    def publish(model, **options):
        publisher = pt2kit.Publisher("channel")
        publisher.publish(model, wait=wait, **options)
        publisher.flush()
        torch.testing.assert_close(pulled()(TOKENS[None]).logits, model(TOKENS[None]).logits)
        return json.loads(Path("replica/config.json").read_text())["tie_word_embeddings"]

    def adapted(**settings):
        return peft.get_peft_model(transformers.LlamaForCausalLM.from_pretrained("base"), peft.LoraConfig(**settings))

    tiny_llama(tie_word_embeddings=True).save_pretrained("base")
    run("publish channel base")
    assert publish(trained(adapted(target_modules=["q_proj"], trainable_token_indices=[0, 4])))
    assert publish(trained(adapted(target_modules=["q_proj", "embed_tokens"], ensure_weight_tying=True)))
    with pytest.raises(pt2kit.Error, match="it unties the output layer"):
        publish(adapted(target_modules=["embed_tokens"]))
    assert not publish(adapted(target_modules=["embed_tokens"]), snapshot=True)
    assert not publish(trained(adapted(target_modules=["embed_tokens"])))


def test_layers_that_share_memory_are_each_stored():
    config = peft.LoraConfig(target_modules=["q_proj"], layer_replication=[(0, 1), (0, 1)])
    pt2kit.Publisher("channel").publish(model := trained(peft.get_peft_model(tiny_llama(), config)))
    torch.testing.assert_close(pulled()(TOKENS[None]).logits, model(TOKENS[None]).logits)


def test_what_cannot_be_merged_is_refused():
    prompted = peft.get_peft_model(tiny_llama(), peft.PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=2))
    with pytest.raises(pt2kit.Error, match="learned prompt"):
        pt2kit.Publisher("channel").publish(prompted)
    model = with_adapter("lora")
    layer = model.get_base_model().model.layers[0].mlp.up_proj.base_layer
    layer.weight = torch.nn.Parameter(layer.weight.to(torch.int8), requires_grad=False)
    with pytest.raises(pt2kit.Error, match=r"mlp\.up_proj: an adapter cannot be merged into quantized"):
        pt2kit.Publisher("channel").publish(model)
    assert not Path("channel").exists()


@pytest.mark.parametrize("wait", [True, False])
def test_a_module_brings_its_config_and_the_channel_keeps_its_dtype(wait):
    model, publisher = tiny_llama(tie_word_embeddings=True), pt2kit.Publisher("channel", "bfloat16")
    publisher.publish(torch.compile(model), wait=wait)
    model.config.rms_norm_eps = model.model.norm.variance_epsilon = 0.5
    model.generation_config.max_length = 7
    publisher.publish(trained(model), wait=wait)
    publisher.flush()
    served = pulled()
    assert (served.dtype, served.config.rms_norm_eps, served.generation_config.max_length) == (torch.bfloat16, 0.5, 7)
    assert_same_state(served.state_dict(), model.bfloat16().state_dict())


def train(model, steps, resume=None, snapshot=False, **settings):
    arguments = transformers.TrainingArguments(
        "run",
        max_steps=steps,
        save_steps=2,
        logging_steps=1,
        learning_rate=1e-2,
        report_to=[],
        use_cpu=True,
        **settings,
    )
    data = [{"input_ids": TOKENS, "labels": TOKENS}] * 8
    tokenizer = transformers.ByT5Tokenizer()
    trainer = transformers.Trainer(
        model,
        arguments,
        train_dataset=data,
        eval_dataset=data,
        data_collator=transformers.default_data_collator,
        processing_class=tokenizer,
        callbacks=[PublishCallback("channel", every=2, snapshot=snapshot)],
    )
    trainer.train(resume)
    return trainer.state.log_history


def test_the_callback_seeds_a_channel_names_its_steps_and_resumes():
    history = train(model := tiny_llama(), 5, hub_token="hf_secret")
    assert versions_of("channel") == ["0", "2", "4", "5"]
    meta = run_json("inspect channel")["versions"][2]["meta"]
    assert (float(meta["loss"]), meta["logged_at_step"]) == (pytest.approx(history[2]["loss"], 1e-5), "3")
    assert_same_answers(pulled(), model)
    assert transformers.AutoTokenizer.from_pretrained("replica")("a").input_ids == [100, 1]
    assert not any(b"hf_secret" in path.read_bytes() for path in Path("channel").rglob("*") if path.is_file())
    train(model := tiny_llama(), 4, "run/checkpoint-2")
    assert versions_of("channel")[4:] == ["2", "4"]
    assert_same_answers(pulled(), model)


def test_the_best_checkpoint_keeps_its_step_and_a_grown_model_takes_a_snapshot():
    choice = {"eval_strategy": "steps", "eval_steps": 2, "metric_for_best_model": "loss", "greater_is_better": True}
    history = train(model := tiny_llama(), 4, load_best_model_at_end=True, **choice)
    last = run_json("inspect channel")["versions"][-1]
    assert (last["version"], float(last["meta"]["eval_loss"])) == ("2", pytest.approx(history[2]["eval_loss"], 1e-5))
    assert_same_answers(pulled(), transformers.LlamaForCausalLM.from_pretrained("run/checkpoint-2"))
    model.resize_token_embeddings(40, mean_resizing=False)
    with pytest.raises(pt2kit.Error, match="snapshot=True"):
        train(model, 2)
    train(model, 2, snapshot=True)
    assert_same_answers(from_pretrained("channel", model_class=transformers.AutoModelForCausalLM)[0], model)


def train_as_replicas(kind):
    os.environ.update(RANK=str(dist.get_rank()), LOCAL_RANK=str(dist.get_rank()), WORLD_SIZE="2", LOCAL_WORLD_SIZE="2")
    os.environ.update(MASTER_ADDR="127.0.0.1", MASTER_PORT="0", OMP_NUM_THREADS="1")
    train(model := with_adapter(kind) if kind else tiny_llama(), 3, ddp_backend="gloo")
    if dist.get_rank() == 0:
        assert_same_state(pulled().state_dict(), (model.merge_and_unload() if kind else model).state_dict())


@pytest.mark.parametrize("kind", [None, "lora"])
def test_the_callback_publishes_each_step_once_from_several_processes(kind):
    on_ranks(2, train_as_replicas, kind)
    assert versions_of("channel") == ["0", "2", "3"]


@pytest.mark.parametrize("build", [lambda: tiny_llama(tie_word_embeddings=True), mixtral])
def test_a_loaded_model_holds_the_weights_once_and_follows(build):
    model = build().bfloat16()
    model.generation_config.max_length = 7
    model.save_pretrained("base")
    run("publish channel base")
    run("tag channel stable 1")
    pt2kit.Publisher("channel").publish(trained(model))
    served, weights = from_pretrained("channel@stable", attn_implementation="eager")
    assert (served.config._attn_implementation, served.generation_config.max_length) == ("eager", 7)
    assert not served.training
    addresses = {torch.from_dlpack(tensor).data_ptr() for tensor in weights.values()}
    assert {parameter.data_ptr() for parameter in served.parameters()} <= addresses
    weights.pull("channel")
    pt2kit.pull("channel", "replica")
    assert_same_answers(served, type(model).from_pretrained("replica", attn_implementation="eager"))


def test_a_model_that_cannot_be_built_is_named():
    pt2kit.publish("bare", tiny_llama().state_dict())
    with pytest.raises(pt2kit.Error, match=r"bare has no config\.json"):
        from_pretrained("bare")
    tiny_llama().save_pretrained("own")
    config = json.loads(Path("own/config.json").read_text())
    Path("own/config.json").write_text(json.dumps(config | {"architectures": ["MyLlama"]}))
    with pytest.raises(pt2kit.Error, match="pass model_class="):
        from_pretrained("own")
    assert_same_answers(
        from_pretrained("own", model_class=transformers.LlamaForCausalLM)[0],
        transformers.LlamaForCausalLM.from_pretrained("own"),
    )
    run("extract own -o files --no-weights")
    assert sorted(os.listdir("files")) == ["config.json", "generation_config.json"]
