#include "formats/checkpoint/lora_config.h"

#include <algorithm>
#include <cctype>
#include "formats/support/text.h"

namespace pt2kit {
namespace {

// The keys of PEFT 0.22 and earlier that the merge follows, or that only steer training. The config of an
// initialization counts only when `init_lora_weights` names it.
constexpr std::string_view kHarmlessKeys =
    "peft_type r lora_alpha rank_pattern alpha_pattern use_rslora fan_in_fan_out init_lora_weights ensure_weight_tying "
    "bias modules_to_save target_modules exclude_modules layers_to_transform layers_pattern task_type auto_mapping "
    "peft_version base_model_name_or_path revision inference_mode lora_dropout runtime_config megatron_core "
    "target_parameters qalora_group_size merge_weights eva_config loftq_config corda_config astra_config "
    "lora_ga_config";
/// Each of these keys turns a LoRA into another method.
constexpr std::string_view kVariantKeys =
    "use_dora lora_bias use_qalora alora_invocation_tokens layer_replication trainable_token_indices "
    "arrow_config use_bdlora megatron_config kasa_config monteclora_config velora_config enable_lora";
/// The initializations that leave the base model as it is. PiSSA, OLoRA and others move part of the base into the
/// adapter.
constexpr std::string_view kHarmlessStarts = "gaussian eva orthogonal mica nora";

void check_start(const Json& start) {
  if (!start.is_string()) return;
  std::string name = to_text(start);
  std::ranges::transform(name, name.begin(),
                         [](unsigned char letter) { return static_cast<char>(std::tolower(letter)); });
  if (name.empty() || is_word_of(kHarmlessStarts, name)) return;
  refuse("init_lora_weights is {}, so the adapter may belong to a modified base; convert it to a plain LoRA with PEFT",
         dump_json(start));
}

}  // namespace

ModuleSetting::ModuleSetting(const Json& config, const char* key, const char* patterns_key)
    : usual_(number_at(config, key)) {
  if (!is_set(config, patterns_key)) return;
  const Json& patterns = config.at(patterns_key);
  in_context(patterns_key, [&] {
    for (const auto& [pattern, value] : to_object(patterns)) {
      Exception& added = exceptions_.emplace_back(Exception{pattern, std::nullopt, number_at(patterns, pattern)});
      if (pattern.find_first_of("\\^$|?*+()[]{}") != std::string::npos)
        added.expression.emplace("(.*\\.)?(" + pattern + ")", fail_invalid);
    }
  });
}

double ModuleSetting::of(const std::string& module) const {
  const auto found = std::ranges::find_if(exceptions_, [&](const Exception& other) { return other.matches(module); });
  return found == exceptions_.end() ? usual_ : found->value;
}

bool ModuleSetting::Exception::matches(const std::string& module) const {
  if (expression) return expression->matches_whole(module);
  return (module.size() == text.size() ||
          (module.size() > text.size() && module[module.size() - text.size() - 1] == '.')) &&
         std::equal(text.rbegin(), text.rend(), module.rbegin(),
                    [](char wanted, char found) { return wanted == found || wanted == '.'; });
}

bool is_set(const Json& config, std::string_view key) {
  const Json& value = member_or_null(config, key);
  if (value.is_number()) return value.get<double>() != 0;
  if (value.is_string()) return !to_text(value).empty();
  return value.is_boolean() ? value.get<bool>() : !value.empty();
}

std::vector<std::string> check_lora_settings(const Json& config) {
  if (const Json& type = config.at("peft_type"); type != "LORA")
    refuse("peft_type is {}, and only LORA can be merged", dump_json(type));
  std::vector<std::string> unknown;
  for (const auto& [key, value] : to_object(config)) {
    if (!is_word_of(kVariantKeys, key)) {
      if (!is_word_of(kHarmlessKeys, key) && is_set(config, key)) unknown.push_back(key);
    } else if (is_set(config, key)) {
      refuse("{} is set, {}which is not supported; merge the adapter with PEFT", key,
             key == "use_dora" ? "so it is a DoRA, " : "");
    }
  }
  check_start(member_or_null(config, "init_lora_weights"));
  return unknown;
}

}  // namespace pt2kit
