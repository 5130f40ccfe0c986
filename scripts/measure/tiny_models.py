"""Builds a tiny model of any type of transformers, by shrinking the type's default config."""

import copy
import re
from collections.abc import Iterator
from typing import Any

import torch
import transformers
from transformers.models.auto import modeling_auto

MOST_PARAMETERS = 20_000_000
VOCABULARY = 96
TOKENS = torch.tensor([[1, 5, 7, 9, 11, 13, 4, 6]])
KINDS = ("CAUSAL_LM", "MASKED_LM", "TEXT_ENCODING", "IMAGE_TEXT_TO_TEXT")
# The new value of each whole-number setting whose name matches. The first match counts.
SIZES = {
    r".*vocab_size.*|n_words": VOCABULARY,
    r".*(num_experts_per_tok|moe_k|top_?k_experts|moe_topk|num_selected_experts)|top_k|n_group|num_expert_group": 2,
    r"topk_group|n_groups|mamba_n_groups|first_k_dense_replace|num_dense_layers|zero_expert_num": 1,
    r".*num_(local_|routed_)?experts|n_routed_experts": 4,
    r"(moe|expert|shared_expert)_.*(intermediate|hidden).*": 12,
    r".*(intermediate_size.*|ffn_dim|ff_dim|ffn_hidden_size|mlp_dim|feed_forward_size)|d_ff|dff|n_inner|d_inner": 48,
    r".*(key_value|kv)_heads|n_head_kv": 2,
    r"mamba_(n|num)_heads": 8,
    r".*heads|n_head": 4,
    r"qk_head_dim": 16,
    r".*head_dim|d_kv|d_head|mamba_d_head|head_size|rotary_dim|kv_channels|.*lora_rank|.*state_size|.*d_state": 8,
    r".*hidden_size|d_model|n_embd|.*emb(ed|edding)?_(dim|size)|dim|hidden_dim|projection_dim|width": 32,
    r"num_kv_shared_layers|num_nextn_predict_layers": 0,
}
# Settings that a few default configs leave empty, though their models need them.
REQUIRED = "head_dim|num_key_value_heads|vocab_size|n_routed_experts|n_shared_experts|num_experts_per_tok"
# What some types need besides.
GIVEN: dict[str, dict[str, Any]] = {
    "dbrx": {"attn_config": {"rope_theta": 1e4, "kv_n_heads": 2, "clip_qkv": 8.0}},
    "dots1": {"n_shared_experts": 1},
    "ernie4_5_vl_moe_text": {"moe_intermediate_size": [12, 8], "moe_num_experts": 4},
    "falcon_h1": {"mamba_d_ssm": 64},
    "lfm2_moe": {"layer_types": ["conv", "full_attention"]},
    "mamba2": {"num_heads": 8},
    "perceiver": {"d_latents": 32, "num_self_attends_per_block": 1},
    "reformer": {"axial_pos_embds_dim": [16, 16]},
}
DEPTHS = r".*(num_hidden_layers|num_layers|n_layers?|(en|de)coder_layers)|depth"


def classes() -> dict[str, Any]:
    """The causal, encoder and vision-language classes, by name."""
    names = {name for kind in KINDS for name in getattr(modeling_auto, f"MODEL_FOR_{kind}_MAPPING_NAMES").values()}
    return {name: getattr(transformers, name) for name in sorted(names) if hasattr(transformers, name)}


def _shrunk(settings: dict[str, Any], depth: int | None, sizes: dict[str, int]) -> dict[str, Any]:
    small = {key: value for key, value in settings.items() if key not in ("_name_or_path", "output_attentions")}
    depths = {value for key, value in settings.items() if re.fullmatch(DEPTHS, key) and type(value) is int}
    for key, value in settings.items():
        if isinstance(value, dict) and (key.endswith("config") or "model_type" in value):
            small[key] = _shrunk(value, depth, sizes)
        elif key.endswith(("token_id", "token_index")) and type(value) is int:
            small[key] = value if value < 4 else VOCABULARY - 1 - value % 40
        elif depth is not None and re.fullmatch(DEPTHS, key) and type(value) is int:
            small[key] = min(value, depth)
        elif depth is not None and isinstance(value, list) and len(value) in depths:
            small[key] = value[:depth]
        elif (type(value) is int and value > 0) or (value is None and re.fullmatch(REQUIRED, key)):
            small[key] = next((size for pattern, size in sizes.items() if re.fullmatch(pattern, key)), value)
    return small | GIVEN.get(settings.get("model_type", ""), {})


def _configs(kind: Any) -> Iterator[Any]:
    """Smaller and smaller configs do not suit every model, so there are several tries."""
    plain = {r".*(key_value|kv)_heads": 4} | SIZES
    wide = {r".*head_dim": 128, r".*heads": 1, r".*hidden_size": 128} | SIZES
    for depth, sizes in ((2, SIZES), (4, plain), (2, wide), (None, plain)):
        try:
            yield kind.config_class.from_dict(_shrunk(kind.config_class().to_dict(), depth, sizes))
        except Exception:
            continue


def answer_of(model: Any) -> torch.Tensor:
    torch.manual_seed(0)
    needs_decoder = model.config.is_encoder_decoder and hasattr(model, "generate")
    with torch.no_grad():
        answer: torch.Tensor = model(input_ids=TOKENS, **({"decoder_input_ids": TOKENS} if needs_decoder else {}))[0]
    return answer


def tiny(kind: Any) -> tuple[Any, bool]:
    """A model, or None if no tiny one can be built, and whether it runs on tokens alone."""
    fallback = None
    for config in _configs(kind):
        try:
            with torch.device("meta"):
                if kind(copy.deepcopy(config)).num_parameters() > MOST_PARAMETERS:
                    continue
            torch.manual_seed(0)
            model = kind(config).eval()
            fallback = model if fallback is None else fallback
            if answer_of(model).isfinite().all():
                return model, True
        except Exception:
            continue
    return fallback, False


def trained(model: Any) -> Any:
    model = copy.deepcopy(model)
    with torch.no_grad():
        for parameter in model.parameters():
            if parameter.is_floating_point() and parameter.requires_grad:
                parameter += 0.02 * torch.randn_like(parameter)
    return model
