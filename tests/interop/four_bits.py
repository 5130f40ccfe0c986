"""Folders in NVFP4, MX and packed integers, as compressed-tensors and ModelOpt make them with no calibration data."""

import copy
from pathlib import Path

import safetensors.torch
import torch
import transformers

FUSED = (("q_proj", "k_proj", "v_proj"), ("gate_proj", "up_proj"), ("w1", "w3"))
COMPRESSED_TENSORS = ["NVFP4A16", "MXFP4", "MXFP8", "W4A16", "W4A16_ASYM", "W8A16"]
MODELOPT = ["NVFP4_DEFAULT_CFG", "MXFP8_DEFAULT_CFG", "FP8_DEFAULT_CFG", "FP8_PER_CHANNEL_PER_TOKEN_CFG"]
SIZES = {
    "vocab_size": 64,
    "hidden_size": 128,
    "intermediate_size": 256,
    "num_hidden_layers": 1,
    "num_attention_heads": 2,
}


def llama(dtype=torch.bfloat16, **settings):
    config = transformers.LlamaConfig(**SIZES | settings, architectures=["LlamaForCausalLM"])
    return transformers.AutoModelForCausalLM.from_config(config, dtype=dtype).requires_grad_(False)


def stored(folder):
    return safetensors.torch.load_file(f"{folder}/model.safetensors")


def compressed(model, preset, ignore=("lm_head",), **settings):
    """A copy of the model whose layers hold the parts, and its compressor. The steps are llm-compressor's."""
    from compressed_tensors import quantization
    from compressed_tensors.compressors import ModelCompressor

    model, scheme = copy.deepcopy(model).requires_grad_(False), quantization.preset_name_to_scheme(preset, ["Linear"])
    scheme.weights = type(scheme.weights)(**scheme.weights.model_dump() | settings)
    config = quantization.QuantizationConfig(config_groups={"all": scheme}, ignore=list(ignore))
    quantization.apply_quantization_config(model, config)
    for path, layer in model.named_modules():
        if not hasattr(layer, "weight_scale"):
            continue
        parent, _, name = path.rpartition(".")
        global_scale = getattr(layer, "weight_global_scale", None)
        if global_scale is not None:
            fused = next((names for names in FUSED if name in names), [name])
            peak = torch.stack([model.get_submodule(parent).get_submodule(each).weight.abs().max() for each in fused])
            global_scale.copy_(quantization.utils.generate_gparam(-peak.max()[None], peak.max()[None]))
        groups = layer.weight.unflatten(1, (-1, scheme.weights.group_size or layer.in_features))
        scales, zeros = quantization.utils.calculate_qparams(*groups.aminmax(dim=2), scheme.weights, global_scale)
        layer.weight_scale.copy_(scales)
        if hasattr(layer, "weight_zero_point"):
            layer.weight_zero_point.copy_(zeros)
        if hasattr(layer, "input_global_scale"):
            layer.input_global_scale.fill_(100)
    compressor = ModelCompressor.from_pretrained_model(model)
    compressor.compress_model(model)
    return model, compressor


def save_quantized(model, preset, folder, **settings):
    """Saves a quantized copy of a model, and returns the stored tensors."""
    if preset in MODELOPT:
        from modelopt.torch import export, quantization

        model = copy.deepcopy(model)
        quantization.quantize(model, getattr(quantization, preset), lambda model: model(torch.arange(8)[None]))
        export.export_hf_checkpoint(model, export_dir=folder)
    else:
        model, compressor = compressed(model, preset, **settings)
        Path(folder).mkdir()
        model.config.save_pretrained(folder)
        compressor.update_config(folder)
        state = {name: tensor.clone() for name, tensor in model.state_dict().items()}
        if model.config.tie_word_embeddings and "lm_head.weight_scale" not in state:
            del state["lm_head.weight"]
        safetensors.torch.save_file(state, f"{folder}/model.safetensors", {"format": "pt"})
    return stored(folder)


def weights_only(state):
    """Leaves out the scales of activations, which are calibration data."""
    return {name: tensor for name, tensor in state.items() if ".input_" not in name.replace(".input_layernorm", "")}
