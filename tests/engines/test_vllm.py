"""What only vLLM does, or only vLLM can do on a CPU: several ranks, experts, FP8, and updates that a trainer asks for."""

import json
import shutil
import urllib.error
from pathlib import Path

import pt2kit
import pytest
import safetensors.torch
import torch
import transformers
from engine_models import PROMPT, SIZES, save_versions
from engine_server import Server, fresh_logprobs

EXPERTS = transformers.MixtralConfig(**SIZES, num_key_value_heads=1, num_local_experts=4, num_experts_per_tok=4)


def follow_one_step(old, new, flags=(), fresh="pulled", **options):
    pt2kit.publish("policy", old, new_version="v1", **options)
    with Server("vllm", "policy", flags) as server:
        server.wait_for_status("v1")
        first = server.logprobs(PROMPT)
        pt2kit.publish("policy", new, new_version="v2")
        assert server.wait_for_status("v2")["reloaded"] == []
        second = server.logprobs(PROMPT)
    pt2kit.pull("policy", "pulled")
    assert first != second == fresh_logprobs("vllm", fresh, PROMPT, flags)


def test_two_ranks_follow_a_trainers_fused_experts_and_a_replicated_head_of_keys():
    old, new = save_versions(EXPERTS, Path())
    states = [transformers.AutoModelForCausalLM.from_pretrained(folder).state_dict() for folder in (old, new)]
    assert "model.layers.0.mlp.experts.gate_up_proj" in states[0]
    follow_one_step(*states, ["-tp", "2"], fresh=new, files=old)


def test_an_fp8_channel_is_followed_by_slices(llama):
    shutil.copytree(llama.old, "fp8")
    state = safetensors.torch.load_file("fp8/model.safetensors")
    for name in [name for name in state if name.endswith("_proj.weight")]:
        state[f"{name}_scale_inv"] = torch.full([size // 128 for size in state[name].shape], 1 / 1024)
        state[name] = (state[name] * 1024).to(torch.float8_e4m3fn)
    safetensors.torch.save_file(state, "fp8/model.safetensors")
    scheme = {"quant_method": "fp8", "activation_scheme": "dynamic", "weight_block_size": [128, 128]}
    config = json.loads(Path("fp8/config.json").read_text()) | {"quantization_config": scheme}
    Path("fp8/config.json").write_text(json.dumps(config))
    follow_one_step("fp8", safetensors.torch.load_file(f"{llama.new}/model.safetensors"))


def test_experts_that_only_the_first_load_repacks_are_refused():
    pt2kit.publish("policy", save_versions(EXPERTS, Path())[0])
    with Server("vllm", "policy", environment={"STANDIN_REPACK": "1"}) as server:
        assert server.process.wait(500) != 0
    assert "reload does not give the bits of its first load for model.layers.0." in server.log.read_text()


def test_a_trainer_names_the_version_for_a_pipeline_of_two_stages(llama):
    pt2kit.publish("policy", llama.old, new_version="v1")
    flags = ["-pp", "2", "--weight-transfer-config", '{"backend": "pt2kit"}']
    with Server("vllm", "policy", flags, options=()) as server:
        server.wait_until_up()
        pt2kit.publish("policy", llama.new, new_version="v2")
        pt2kit.publish("policy", revert="v1", new_version="v3")
        first = server.logprobs(PROMPT)
        server.request("/start_weight_update", {})
        with pytest.raises(urllib.error.HTTPError):
            server.request("/update_weights", {"update_info": {"version": "v9"}})
        assert "has no version or tag v9" in server.log.read_text()

        server.request("/start_weight_update", {})
        server.request("/update_weights", {"update_info": {"version": "v2"}})
        server.request("/pause?mode=keep", {})
        server.request("/finish_weight_update", {"weight_version": "v2"})
        server.request("/resume", {})
        assert server.logprobs(PROMPT) == llama.answer != first


def test_a_loader_can_be_made_before_any_model_as_a_gpu_worker_does():
    from vllm.config.load import LoadConfig
    from vllm.model_executor.model_loader import get_model_loader
    from vllm.plugins import load_general_plugins

    load_general_plugins()
    assert get_model_loader(LoadConfig(load_format="pt2kit")).get_external_weight_memory(None) == 0
