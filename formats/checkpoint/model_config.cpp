#include "formats/checkpoint/model_config.h"

#include <algorithm>

#include "formats/io/sniff.h"
#include "formats/support/text.h"

namespace pt2kit {
namespace {

constexpr uint64_t kLargestConfig = uint64_t{64} << 20;

bool is_file(const Path& path, const InputFiles& inputs) { return inputs.is_present(path) && !inputs.is_folder(path); }

bool describes_a_model(const ByteSource& config) {
  std::string text = config.size() > kLargestConfig ? "" : config.read_all(kLargestConfig);
  std::erase(text, '\0');  // Dropping the zeros lets UTF-16 be recognized and refused, instead of being passed over.
  return std::ranges::any_of(std::array{"model_type", "architectures", "quantization_config"},
                             [&](const char* key) { return text.find(key) != std::string::npos; });
}

/// llm-compressor lists its modifiers in YAML with Python tags. Only a few words are needed, so the text is searched.
void read_recipe(const Path& recipe, const InputFiles& inputs, SchemeClues& clues) {
  if (!is_file(recipe, inputs)) return;
  const std::string text = inputs.peek(recipe)->read_all(kLargestConfig);
  for (std::string_view line : split(text, '\n')) {
    line = line.substr(0, line.find('#'));
    for (const char* modifier : {"SmoothQuantModifier", "AWQModifier", "LogarithmicEqualizationModifier"}) {
      if (line.find(modifier) != std::string_view::npos) clues.smoothing = modifier;
    }
    for (const char* modifier : {"GPTQModifier", "AWQModifier", "AutoRoundModifier"}) {
      if (line.find(modifier) != std::string_view::npos)
        clues.rounding = fmt::format("{} in its {}", modifier, kRecipeName);
    }
  }
}

/// The setting of compressed-tensors that shows codes which plain rounding between the extremes does not give, or "".
std::string rounding_in(const Json& quantization) {
  for (const Json& group : member_or_null(quantization, "config_groups")) {
    const Json& observer = member_or_null(member_or_null(group, "weights"), "observer");
    if (observer.is_string() && !is_word_of("minmax memoryless_minmax static_minmax", to_text(observer)))
      return fmt::format("the observer {} in its {}", printable(to_text(observer)), kConfigName);
    const Json& order = member_or_null(member_or_null(group, "weights"), "actorder");
    if (!order.is_null() && order != false) return fmt::format("GPTQ's actorder in its {}", kConfigName);
  }
  return {};
}

/// ModelOpt once described a folder only in a file of its own.
Json modelopt_config_in(const Path& folder, InputFiles& inputs) {
  const Path path = folder / "hf_quant_config.json";
  if (!is_file(path, inputs)) return {};
  // Some web servers answer any path with a page.
  const bool is_described = inputs.peek(path)->read_all(kLargestConfig).find("quant_algo") != std::string::npos;
  if (!is_described && !inputs.is_local(path)) return {};
  Json config = member_or_null(read_json(*inputs.open(path)), "quantization");
  if (config.is_object()) config["quant_method"] = "modelopt";
  return config;
}

void set_dtype(Json& config, DType dtype) {
  for (auto& [key, value] : config.get_ref<Json::object_t&>()) {
    if (is_word_of("dtype torch_dtype", key) && value.is_string()) value = name_of(dtype);
    if (value.is_object() && key != "quantization_config") set_dtype(value, dtype);
  }
}

}  // namespace

Json read_model_config(const Path& folder, bool is_of_checkpoint, InputFiles& inputs) {
  const Path path = folder / kConfigName;
  if (!is_file(path, inputs)) return {};
  // Some web servers answer any path with a page.
  const bool must_be_json = is_of_checkpoint && inputs.is_local(path);
  if (!must_be_json && !describes_a_model(*inputs.peek(path))) return {};
  const Bytes file = inputs.open(path);
  if (trimmed(file->read_all(kLargestConfig)).empty()) fail_invalid("{} is empty, and must be JSON", file->name());
  return read_json(*file);
}

SchemeClues read_folder_clues(const Path& folder, bool is_of_checkpoint, InputFiles& inputs) {
  const Json config = read_model_config(folder, is_of_checkpoint, inputs);
  if (!config.is_object()) return {};
  SchemeClues clues{.model_config = dump_json(config)};
  Json quantization = member_or_null(config, "quantization_config");
  if (!quantization.is_object())
    quantization = member_or_null(member_or_null(config, "text_config"), "quantization_config");
  if (!quantization.is_object()) quantization = modelopt_config_in(folder, inputs);
  if (quantization.is_object()) clues.config = dump_json(quantization);
  clues.rounding = rounding_in(quantization);
  read_recipe(folder / kRecipeName, inputs, clues);
  return clues;
}

Json model_config_of(const SchemeClues& clues) {
  return clues.model_config.empty() ? Json() : parse_json(clues.model_config, kConfigName);
}

std::string config_with_dtype(Json config, DType dtype) {
  set_dtype(config, dtype);
  if (config.contains("model_type") && !config.contains("dtype") && !config.contains("torch_dtype"))
    config["dtype"] = name_of(dtype);
  return json_file_text(config);
}

}  // namespace pt2kit
