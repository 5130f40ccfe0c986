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

/// llm-compressor lists its modifiers in YAML with Python tags. Only their names are needed, so the text is searched.
std::string smoothing_in(const Path& recipe, const InputFiles& inputs) {
  if (!is_file(recipe, inputs)) return {};
  const std::string text = inputs.peek(recipe)->read_all(kLargestConfig);
  for (const std::string_view line : split(text, '\n')) {
    for (const char* modifier : {"SmoothQuantModifier", "AWQModifier", "LogarithmicEqualizationModifier"}) {
      if (line.substr(0, line.find('#')).find(modifier) != std::string_view::npos) return modifier;
    }
  }
  return {};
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
  SchemeClues clues{.model_config = dump_json(config), .smoothing = smoothing_in(folder / kRecipeName, inputs)};
  for (const Json* owner : {&member_or_null(config, "text_config"), &config}) {
    if (const Json& found = member_or_null(*owner, "quantization_config"); found.is_object())
      clues.config = dump_json(found);
  }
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
