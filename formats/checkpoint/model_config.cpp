#include "formats/checkpoint/model_config.h"

#include <algorithm>
#include <map>

#include "formats/io/sniff.h"
#include "formats/support/text.h"

namespace pt2kit {
namespace {

constexpr uint64_t kLargestConfig = uint64_t{64} << 20;

bool is_file(const Path& path, const InputFiles& inputs) { return inputs.is_present(path) && !inputs.is_folder(path); }

bool describes_a_model(const ByteSource& config) {
  std::string text = config.size() > kLargestConfig ? "" : config.read_all(kLargestConfig);
  std::erase(text, '\0');  // So that UTF-16 is refused, and not passed over.
  return std::ranges::any_of(std::array{"model_type", "architectures", "quantization_config"},
                             [&](const char* key) { return text.find(key) != std::string::npos; });
}

/// llm-compressor lists its steps in YAML with Python tags. Only their names are needed, so the text is searched.
std::string smoothing_in(const Path& recipe, const InputFiles& inputs) {
  if (!is_file(recipe, inputs)) return {};
  const std::string text = inputs.peek(recipe)->read_all(kLargestConfig);
  for (const std::string_view line : split(text, '\n')) {
    for (const char* step : {"SmoothQuantModifier", "AWQModifier", "LogarithmicEqualizationModifier"}) {
      if (line.substr(0, line.find('#')).find(step) != std::string_view::npos) return step;
    }
  }
  return {};
}

bool changes_answers(const std::string& key) {
  return matches_any({"*_eps",
                      "*_epsilon",
                      "*hidden_act*",
                      "activation",
                      "activation_function",
                      "feed_forward_proj",
                      "sliding_window",
                      "use_sliding_window",
                      "layer_types",
                      "*attention_heads",
                      "num_key_value_heads",
                      "n_head",
                      "n_heads",
                      "num_heads",
                      "head_dim",
                      "*_softcapping",
                      "num_experts_per_tok",
                      "norm_topk_prob",
                      "*_scaling_factor",
                      "*_multiplier",
                      "query_pre_attn_scalar",
                      "position_embedding_type",
                      "partial_rotary_factor",
                      "rope_theta"},
                     key);
}

/// Gathers the settings that change answers, by their paths. transformers 5 moved `rope_theta` and `rope_scaling` into
/// `rope_parameters`, so all three are put in one form.
void gather_settings(const Json& config, const std::string& prefix, std::map<std::string, Json>& settings) {
  if (!config.is_object()) return;
  for (const auto& [key, value] : to_object(config)) {
    if (is_word_of("rope_scaling rope_parameters", key)) {
      settings.emplace(prefix + "rope_type", "default");
      for (const auto& [name, number] : value.is_object() ? to_object(value) : Json::object_t())
        settings[prefix + (name == "type" ? "rope_type" : name)] = number;
    } else if (key.ends_with("_config") && key != "quantization_config") {
      gather_settings(value, prefix + key + ".", settings);
    } else if (changes_answers(key) && !value.is_null()) {
      settings[prefix + key] = value;
    }
  }
}

/// Compares objects by their members, in any order.
bool are_equal(const Json& a, const Json& b) {
  if (!a.is_object() || !b.is_object()) return a == b;
  return std::ranges::all_of(to_object(a), [&](const auto& member) {
    return !b.contains(member.first) || are_equal(member.second, b.at(member.first));
  });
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

std::vector<std::string> changed_settings(const Json& before, const Json& after) {
  std::map<std::string, Json> old_settings;
  std::map<std::string, Json> new_settings;
  gather_settings(before, "", old_settings);
  gather_settings(after, "", new_settings);
  std::vector<std::string> changed;
  for (const auto& [key, value] : new_settings) {
    // A newer transformers writes out defaults that an older config leaves unsaid.
    if (const auto old = old_settings.find(key); old != old_settings.end() && !are_equal(old->second, value))
      changed.push_back(fmt::format("{} from {} to {}", key, dump_json(old->second), dump_json(value)));
  }
  return changed;
}

std::string config_with_dtype(Json config, DType dtype) {
  set_dtype(config, dtype);
  if (config.contains("model_type") && !config.contains("dtype") && !config.contains("torch_dtype"))
    config["dtype"] = name_of(dtype);
  return dump_json(config) + "\n";
}

}  // namespace pt2kit
