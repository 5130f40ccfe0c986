#include "tests/fuzz/model_target.h"

#include "formats/io/json.h"
#include "pt2kit/apply_delta.h"
#include "pt2kit/diff.h"
#include "pt2kit/make_delta.h"
#include "pt2kit/verify.h"
#include "tests/fuzz/bundle.h"
#include "tests/fuzz/workspace.h"

namespace pt2kit::test {
namespace {

/// In a bundle, a safetensors file has this text after its header and no length before it, so the header may grow.
constexpr std::string_view kHeaderEnd = "\n--\n";

void frame_header(const std::string& /*name*/, std::string& content) {
  if (const size_t end = content.find(kHeaderEnd); end != std::string::npos)
    content = packed<uint64_t>({end}) + content.erase(end, kHeaderEnd.size());
}

struct Stored {
  std::string name;
  std::string dtype;
  Shape shape;
};

/// Every byte of the tensors is `fill`.
std::string weights(const std::string& file, const std::vector<Stored>& tensors, char fill) {
  Json header = Json::object();
  uint64_t size = 0;
  for (const auto& [name, dtype, shape] : tensors) {
    const uint64_t bytes = Layout::row_major(shape).count() *
                           size_of(find_dtype(&DTypeInfo::safetensors_name, dtype).value_or(DType::uint8));
    header[name] = {{"dtype", dtype}, {"shape", shape}, {"data_offsets", {size, size + bytes}}};
    size += bytes;
  }
  return bundle_entry(file, dump_json(header).append(kHeaderEnd).append(size, fill));
}

/// Both folders, with the same files apart from the values of the weights.
std::string both(const std::function<std::string(const std::string& folder, char fill)>& files) {
  return files("old/", 0x3c) + files("new/", 0x3d);
}

std::string experts_seed() {
  const std::string config = R"({"model_type": "mixtral", "architectures": ["MixtralForCausalLM"], "dtype": "bfloat16",
    "tie_word_embeddings": true, "num_local_experts": 2, "rope_parameters": {"rope_theta": 10000.0}})";
  std::vector<Stored> apart{{"model.embed_tokens.weight", "BF16", {4, 2}}};
  std::vector<Stored> fused = apart;
  for (const char* name : {"0.w1", "0.w2", "0.w3", "1.w1", "1.w2", "1.w3"})
    apart.push_back({fmt::format("model.layers.0.block_sparse_moe.experts.{}.weight", name), "BF16", {2, 2}});
  fused.push_back({"model.layers.0.mlp.experts.gate_up_proj", "BF16", {2, 4, 2}});
  fused.push_back({"model.layers.0.mlp.experts.down_proj", "BF16", {2, 2, 2}});
  return bundle_entry("old/config.json", config) + bundle_entry("new/config.json", config) +
         bundle_entry("new/generation_config.json", R"({"eos_token_id": [1, 2], "temperature": 0.5})") +
         weights("old/model.safetensors", apart, 0x3c) + weights("new/model.safetensors", fused, 0x3d);
}

std::string modules_seed() {
  return both([](const std::string& folder, char fill) {
    return bundle_entry(folder + "config.json", R"({"model_type": "bert", "auto_map": {"AutoModel": "own.Model"}})") +
           bundle_entry(folder + "own.py", "from .helper import x\n") + bundle_entry(folder + "helper.py", "x = 1\n") +
           bundle_entry(folder + "tokenizer_config.json", R"({"chat_template": "a", "model_max_length": 8})") +
           bundle_entry(folder + "modules.json", R"([{"name": "0", "path": "", "type": "a.Transformer"},
             {"name": "1", "path": "1_Dense", "type": "a.Dense"}])") +
           bundle_entry(folder + "1_Dense/config.json", R"({"in_features": 2})") +
           weights(folder + "1_Dense/model.safetensors", {{"linear.weight", "F32", {2, 2}}}, fill) +
           weights(folder + "value_head.safetensors", {{"summary.weight", "F32", {1, 2}}}, fill) +
           weights(folder + "model.safetensors", {{"embeddings.LayerNorm.gamma", "F32", {2}}}, fill);
  });
}

std::string pipeline_seed() {
  return both([](const std::string& folder, char fill) {
    return bundle_entry(folder + "model_index.json", R"({"_class_name": "A", "unet": ["diffusers", "UNet2DModel"]})") +
           bundle_entry(folder + "unet/config.json", R"({"_class_name": "UNet2DModel", "sample_size": 8})") +
           bundle_entry(folder + "unet/diffusion_pytorch_model.safetensors.index.json",
                        R"({"metadata": {"total_size": 8}, "weight_map": {"conv.weight": "a.safetensors"}})") +
           weights(folder + "unet/a.safetensors", {{"conv.weight", "F16", {2, 2}}}, fill);
  });
}

std::string adapter_seed() {
  return weights("old/model.safetensors", {{"mlp.weight", "F32", {2, 2}}, {"mlp.experts.up", "F32", {2, 3, 2}}}, 0x3c) +
         bundle_entry("new/adapter_config.json", R"({"peft_type": "LORA", "r": 1, "lora_alpha": 2, "use_rslora": false,
           "alpha_pattern": {"mlp": 4}, "rank_pattern": {}, "target_modules": ["mlp"], "target_parameters": ["experts.up"]})") +
         weights("new/adapter_model.safetensors",
                 {{"base_model.model.mlp.lora_A.weight", "F32", {1, 2}},
                  {"base_model.model.mlp.lora_B.weight", "F32", {2, 1}},
                  {"base_model.model.mlp.experts.lora_A.weight", "F32", {2, 2}},
                  {"base_model.model.mlp.experts.lora_B.weight", "F32", {3, 2}}},
                 0x3d);
}

/// Two layers that an engine fuses, each with `parts` for a weight of 8 by 64.
std::string quantized_seed(const std::string& description, const std::vector<Stored>& parts) {
  std::vector<Stored> stored;
  std::vector<Stored> floats;
  for (const std::string layer : {"mlp.gate_proj.", "mlp.up_proj."}) {
    for (const Stored& part : parts) stored.push_back({layer + part.name, part.dtype, part.shape});
    floats.push_back({layer + "weight", "BF16", {8, 64}});
  }
  return description + weights("old/model.safetensors", stored, 0x3c) + weights("new/model.safetensors", floats, 0x3d);
}

std::string config_with(std::string_view quantization) {
  return bundle_entry("old/config.json",
                      fmt::format(R"({{"dtype": "bfloat16", "quantization_config": {{{}}}}})", quantization));
}

std::string compressed_tensors(std::string_view format, std::string_view settings) {
  return config_with(fmt::format(R"("quant_method": "compressed-tensors", "format": "{}", "ignore": ["re:.*head"],
    "config_groups": {{"a": {{"targets": ["Linear"], "weights": {{"observer": "minmax", {}}}}}}})",
                                 format, settings)) +
         bundle_entry("old/recipe.yaml", "modifiers:\n  QuantizationModifier: {}\n");
}

/// A target keeps a component's config if the source has none. That config may be broken, and have gone unread until
/// the source's list of components named its folder.
bool names_kept_config(const std::string& error, const Path& old, const Path& out) {
  return std::ranges::any_of(std::filesystem::directory_iterator(out), [&](const Path& component) {
    const Path own = old / component.filename() / "config.json";
    const Path kept = component / "config.json";
    return error.starts_with(kept.string()) && std::filesystem::is_regular_file(own) &&
           read_file(own) == read_file(kept);
  });
}

}  // namespace

bool fuzz_model(std::string_view input) {
  const Path folder = folder_of_bundle(input, frame_header);
  const Path old = folder / "old";
  const Path next = folder / "new";
  for (const Path& side : {old, next}) {
    InspectReport report;
    if (!succeeds([&] { report = inspect(side, {"", {}, {}, "", false, true}, kSerial); }) || !is_small(report))
      return false;
  }
  succeeds([&] { verify(old, {}, kSerial); });
  succeeds([&] { diff(old, next, {}, kSerial); });
  const Path out = folder / "out";
  if (!succeeds([&] { apply_delta(old, {next}, out, {}, kSerial); })) return false;
  const std::string error = error_of([&] { inspect(out, {}, kSerial); });
  require(error == "no error" || names_kept_config(error, old, out), "a folder that we write opens again");
  succeeds([&] { make_delta(old, out, folder / "delta", {}, kSerial); });
  return true;
}

std::vector<std::string> model_seeds() { return {experts_seed(), modules_seed(), pipeline_seed(), adapter_seed()}; }

std::vector<std::string> quantized_seeds() {
  const Stored codes{"weight_packed", "U8", {8, 32}};
  return {
      quantized_seed(compressed_tensors("nvfp4-pack-quantized", R"("num_bits": 4, "type": "float", "symmetric": true,
                       "strategy": "tensor_group", "group_size": 16)"),
                     {codes, {"weight_scale", "F8_E4M3", {8, 4}}, {"weight_global_scale", "F32", {1}}}),
      quantized_seed(compressed_tensors("mxfp4-pack-quantized", R"("num_bits": 4, "type": "float", "symmetric": true,
                       "strategy": "group", "group_size": 32)"),
                     {codes, {"weight_scale", "U8", {8, 2}}}),
      quantized_seed(
          compressed_tensors("pack-quantized", R"("num_bits": 4, "type": "int", "symmetric": false,
                       "strategy": "group", "group_size": 32)"),
          {{"weight_packed", "I32", {8, 8}}, {"weight_scale", "BF16", {8, 2}}, {"weight_zero_point", "I32", {1, 2}}}),
      quantized_seed(
          config_with(R"("quant_method": "fp8", "activation_scheme": "dynamic", "weight_block_size": [4, 32])"),
          {{"weight", "F8_E4M3", {8, 64}}, {"weight_scale_inv", "F32", {2, 2}}}),
      quantized_seed(
          bundle_entry("old/config.json", R"({"dtype": "bfloat16"})") +
              bundle_entry(
                  "old/hf_quant_config.json",
                  R"({"quantization": {"quant_algo": "NVFP4", "group_size": 16, "exclude_modules": ["lm_head"]}})"),
          {{"weight", "U8", {8, 32}}, {"weight_scale", "F8_E4M3", {8, 4}}, {"weight_scale_2", "F32", {}}})};
}

}  // namespace pt2kit::test
