#include "formats/checkpoint/lora.h"

#include <cmath>

#include "formats/checkpoint/checkpoint.h"
#include "formats/io/json.h"

#include "formats/support/pattern.h"
#include "formats/support/text.h"

namespace pt2kit {
namespace {

constexpr std::string_view kLoraConfigName = "adapter_config.json";

bool is_set(const Json& value) {
  return !value.is_null() && value != false && !(value.is_structured() && value.empty());
}

void refuse_unsupported(const Json& config) {
  if (const Json& type = config.at("peft_type"); type != "LORA")
    refuse("peft_type is {}, and only LORA can be merged", dump_json(type));
  if (is_set(member_or_null(config, "use_dora")))
    refuse("it is a DoRA adapter (use_dora), which is not supported; merge it with PEFT");
  for (const char* key :
       {"lora_bias", "use_qalora", "alora_invocation_tokens", "layer_replication", "trainable_token_indices",
        "target_parameters", "arrow_config", "use_bdlora", "megatron_config"}) {
    if (is_set(member_or_null(config, key)))
      refuse("{} is set, which is not supported; merge the adapter with PEFT", key);
  }
  const Json& start = member_or_null(config, "init_lora_weights");
  if (start.is_string() && matches_any({"pissa*", "olora", "loftq", "corda", "lora_ga"}, to_text(start))) {
    refuse("init_lora_weights is {}, so the adapter belongs to a modified base; convert it to a plain LoRA with PEFT",
           to_text(start));
  }
}

/// A setting that may differ by module. The first pattern that matches the end of the module's name wins.
class ModuleSetting {
 public:
  ModuleSetting(const Json& config, const char* key, const char* patterns_key) : usual_(config.at(key).get<double>()) {
    const Json& patterns = member_or_null(config, patterns_key);
    if (patterns.is_null()) return;
    for (const auto& [pattern, value] : to_object(patterns)) {
      Exception& added = exceptions_.emplace_back(Exception{pattern, std::nullopt, value.get<double>()});
      if (pattern.find_first_of("\\^$|?*+()[]{}") == std::string::npos) continue;
      in_context(patterns_key, [&] { added.expression.emplace("(.*\\.)?(" + pattern + ")", fail_invalid); });
    }
  }

  double of(const std::string& module) const {
    const auto found = std::ranges::find_if(exceptions_, [&](const Exception& other) { return other.matches(module); });
    return found == exceptions_.end() ? usual_ : found->value;
  }

 private:
  struct Exception {
    std::string text;
    std::optional<Pattern> expression;  // Most are plain names, and there may be one for every module.
    double value;

    bool matches(const std::string& module) const {
      if (expression) return expression->matches_whole(module);
      return (module.size() == text.size() ||
              (module.size() > text.size() && module[module.size() - text.size() - 1] == '.')) &&
             std::equal(text.rbegin(), text.rend(), module.rbegin(),
                        [](char wanted, char found) { return wanted == found || wanted == '.'; });
    }
  };

  double usual_;
  std::vector<Exception> exceptions_;
};

std::string base_model_name(std::string name) {
  if (constexpr std::string_view kPrefix = "base_model.model."; name.starts_with(kPrefix))
    name.erase(0, kPrefix.size());
  for (const std::string_view wrapper : {".base_layer.", ".modules_to_save."}) {
    if (const size_t at = name.rfind(wrapper); at != std::string::npos) name.replace(at, wrapper.size(), ".");
  }
  return name;
}

/// Files a tensor under its module if it is one of a pair.
bool take_factor(const NamedTensor& item, std::map<std::string, LoraPair>& pairs) {
  for (const std::string_view suffix : {".lora_A.weight", ".lora_B.weight", ".lora_embedding_A", ".lora_embedding_B"}) {
    if (!item.name.ends_with(suffix)) continue;
    if (!item.unreadable.empty() || !is_floating(item.tensor.dtype))
      fail_invalid("{} is not a tensor of floats", printable(item.name));
    LoraPair& pair = pairs[item.name.substr(0, item.name.size() - suffix.size())];
    (suffix.find("_A") != std::string_view::npos ? pair.a : pair.b) = item.tensor;
    pair.is_embedding = suffix.find("embedding") != std::string_view::npos;
    return true;
  }
  if (item.name.find(".lora_") != std::string::npos) {
    refuse("{} is part of {}, which is not supported", printable(item.name),
           item.name.find("magnitude") != std::string::npos ? "DoRA" : "a variant of LoRA");
  }
  return false;
}

}  // namespace

std::optional<Path> find_lora_folder(const Path& path) {
  const bool is_part = path.filename() == kLoraConfigName || path.stem() == "adapter_model";
  const Path folder = is_part ? parent_folder(path) : path;
  return is_present(folder / kLoraConfigName) ? std::optional(folder) : std::nullopt;
}

LoraAdapter read_lora(const Path& folder, Reading reading) {
  const Json config = read_json(*reading.files.open(folder / kLoraConfigName));
  return reading_json(folder.string(), [&] {
    refuse_unsupported(config);
    const bool is_pickled =
        !is_present(folder / "adapter_model.safetensors") && is_present(folder / "adapter_model.bin");
    TensorSet set = open_checkpoint_file(
        reading.files.open(folder / (is_pickled ? "adapter_model.bin" : "adapter_model.safetensors")), {reading});
    LoraAdapter adapter{{}, is_set(member_or_null(config, "fan_in_fan_out")), {folder.string(), {}, set.metadata}};
    std::map<std::string, LoraPair> pairs;
    for (NamedTensor& item : set.tensors) item.name = base_model_name(item.name);
    // With its embedding layers, PEFT saves a replaced module a second time, and the module that it replaced.
    std::set<std::string> seen;
    std::erase_if(set.tensors, [&](const NamedTensor& item) {
      return item.name.find(".original_module.") != std::string::npos || !seen.insert(item.name).second;
    });
    std::erase_if(set.tensors, [&](const NamedTensor& item) { return take_factor(item, pairs); });
    for (NamedTensor& item : set.tensors) {
      const auto pair =
          leaf_name(item.name) == "weight" ? pairs.find(std::string(parent_module(item.name))) : pairs.end();
      if (pair != pairs.end() && item.unreadable.empty() && is_floating(item.tensor.dtype)) {
        pair->second.base = item.tensor;
      } else {
        adapter.whole.tensors.push_back(std::move(item));
      }
    }
    const ModuleSetting ranks(config, "r", "rank_pattern");
    const ModuleSetting alphas(config, "lora_alpha", "alpha_pattern");
    for (auto& [module, pair] : pairs) {
      const double rank = ranks.of(module);
      if (pair.a.shape.size() < 2 || pair.b.shape.size() < 2)
        fail_invalid("{} lacks its A or its B matrix", printable(module));
      if (rank < 1 || static_cast<double>(pair.a.shape[0]) != rank || pair.b.shape[1] != pair.a.shape[0] ||
          pair.b.count() != pair.b.shape[0] * pair.b.shape[1]) {
        fail_invalid("{}: the config gives rank {}, but A is {} and B is {}", printable(module), rank,
                     shape_text(pair.a.shape), shape_text(pair.b.shape));
      }
      pair.name = module + ".weight";
      pair.scale = static_cast<float>(alphas.of(module) /
                                      (is_set(member_or_null(config, "use_rslora")) ? std::sqrt(rank) : rank));
      adapter.pairs.push_back(std::move(pair));
    }
    return adapter;
  });
}

}  // namespace pt2kit
