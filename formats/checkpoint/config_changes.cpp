#include "formats/checkpoint/config_changes.h"

#include <algorithm>
#include <map>

#include "formats/support/text.h"

namespace pt2kit {
namespace {

using Settings = std::map<std::string, Json>;

bool is_bookkeeping(const std::string& key) {
  constexpr std::string_view kKeys =
      "transformers_version name_or_path tokenizer_file special_tokens_map_file is_local local_files_only";
  return is_word_of(kKeys, key) || (key.starts_with('_') && key != "_class_name");
}

/// Whether a setting says how the weights are stored or served, which the target decides.
bool is_of_storage(const std::string& key) {
  return is_word_of("dtype torch_dtype quantization_config compression_config transformers_weights use_cache", key);
}

/// Whether a setting is for training, chooses a kernel, or only labels the model.
bool is_harmless(const std::string& key) {
  constexpr std::string_view kGlobs =
      "architectures auto_map label2id problem_type finetuning_task task_specific_params cache_implementation "
      "return_dict torchscript pretraining_tp attn_implementation time_step_limit apply_spec_augment "
      "router_jitter_noise use_bfloat16 *_version *dropout* *drop *drop_path* *initializer* init_std *_coef *loss* "
      "*checkpointing* output_attentions output_hidden_states output_router_logits mask_time_* mask_feature_* "
      "use_flash_att* unsloth_* tune_* freeze_* *_lr";
  static const std::vector<std::string_view> globs = split(kGlobs, ' ');
  static const std::vector<std::string> texts(globs.begin(), globs.end());
  return std::ranges::any_of(split(key, '.'),
                             [](std::string_view part) { return matches_any(texts, std::string(part)); });
}

bool is_of_use(std::string_view key) {
  constexpr std::string_view kKeys =
      "bos_token_id eos_token_id pad_token_id forced_bos_token_id forced_eos_token_id forced_decoder_ids "
      "suppress_tokens "
      "begin_suppress_tokens max_position_embeddings model_max_length tokenizer_class max_length min_length num_beams "
      "do_sample temperature top_k top_p early_stopping length_penalty repetition_penalty no_repeat_ngram_size";
  return is_word_of(kKeys, key);
}

/// transformers 5 moved `rope_theta` and `rope_scaling` into `rope_parameters`, which may have a member for each type
/// of layer. The settings of transformers 4 are those of the layers with full attention.
void gather_rope(const Json& rope, const std::string& prefix, Settings& settings) {
  settings[prefix + "rope_type"] = "default";
  for (const auto& [key, value] : rope.is_object() ? to_object(rope) : Json::object_t()) {
    if (value.is_object()) {
      gather_rope(value, key == "full_attention" ? prefix : prefix + key + ".", settings);
    } else if (is_word_of("type rope_type", key)) {
      settings[prefix + "rope_type"] = value == "mrope" ? "default" : value == "su" ? "longrope" : value;
    } else if (!value.is_null()) {
      settings[prefix + key] = value;
    }
  }
}

/// Whether null turns a setting off. For most settings, null leaves the value to be worked out, and a later
/// transformers may write that value.
bool is_null_a_value(const std::string& key) {
  return matches_any({"sliding_window", "*_softcapping", "clip_qkv"}, key);
}

void gather(const Json& config, const std::string& prefix, Settings& settings) {
  if (!config.is_object()) return;
  for (const auto& [key, value] : to_object(config)) {
    if (is_bookkeeping(key) || is_of_storage(key) || is_word_of("text_config rope_scaling rope_parameters", key))
      continue;
    if (value.is_object()) {
      gather(value, prefix + key + ".", settings);
    } else if (key != "model_type" && (!value.is_null() || is_null_a_value(key))) {
      settings.insert_or_assign(prefix + key, value);
    }
  }
  if (member_or_null(config, "use_sliding_window") == false) settings[prefix + "sliding_window"] = nullptr;
  if (config.contains("rope_theta") || config.contains("rope_scaling") || config.contains("rope_parameters")) {
    const Json& rope = member_or_null(config, "rope_parameters");
    gather_rope(rope.is_object() ? rope : member_or_null(config, "rope_scaling"), prefix, settings);
  }
  // transformers 5 moved the text model's settings of some models from the top into `text_config`.
  gather(member_or_null(config, "text_config"), prefix, settings);
}

Settings settings_of(const Json& config) {
  Settings settings;
  gather(config, "", settings);
  // The types of a model's parts follow from its own, and transformers has renamed some of them.
  if (const Json& type = member_or_null(config, "model_type"); type.is_string()) settings["model_type"] = type;
  return settings;
}

std::string brief(const Json& value) {
  constexpr size_t kLongest = 60;
  const std::string text = dump_json(value);
  return text.size() <= kLongest ? text : value.is_array() ? counted(value.size(), "item") : "a long text";
}

/// The config without its bookkeeping and what says how the weights are stored, in an order that does not depend on its
/// own.
nlohmann::json content_of(const Json& config) {
  if (config.is_array()) {
    nlohmann::json items = nlohmann::json::array();
    for (const Json& item : config) items.push_back(content_of(item));
    return items;
  }
  if (!config.is_object()) return dump_json(config);
  nlohmann::json content = nlohmann::json::object();
  for (const auto& [key, value] : to_object(config)) {
    if (!is_bookkeeping(key) && !is_of_storage(key)) content[key] = content_of(value);
  }
  return content;
}

}  // namespace

std::vector<std::string> ConfigChanges::all() const {
  std::vector<std::string> lines = of_model;
  for (const auto* more : {&of_use, &others}) lines.insert(lines.end(), more->begin(), more->end());
  return lines;
}

ConfigChanges config_changes(const Json& before, const Json& after) {
  const Settings old_settings = settings_of(before);
  const Settings new_settings = settings_of(after);
  // A newer transformers writes out defaults that an older config leaves unsaid.
  const auto writer_of = [](const Json& config) {
    return std::tie(member_or_null(config, "transformers_version"), member_or_null(config, "_diffusers_version"));
  };
  const bool has_one_writer = before.is_object() && after.is_object() && writer_of(before) == writer_of(after);
  ConfigChanges changes;
  for (const auto& [key, value] : new_settings) {
    const auto old = old_settings.find(key);
    if (old == old_settings.end()) {
      if (has_one_writer) changes.others.push_back(fmt::format("{} is set to {}", key, brief(value)));
      continue;
    }
    if (old->second == value) continue;
    // A tie that only the source has gives both of the target's tensors their values.
    const bool is_new_tie = leaf_name(key) == "tie_word_embeddings" && value == true;
    (is_harmless(key) || is_new_tie ? changes.others
     : is_of_use(leaf_name(key))    ? changes.of_use
                                    : changes.of_model)
        .push_back(fmt::format("{} from {} to {}", key, brief(old->second), brief(value)));
  }
  for (const auto& [key, value] : old_settings) {
    if (has_one_writer && !new_settings.contains(key)) changes.others.push_back(key + " is no longer set");
  }
  return changes;
}

bool have_other_content(const Json& before, const Json& after) { return content_of(before) != content_of(after); }

Json with_storage_of(const Json& before, Json after) {
  if (!after.is_object()) return after;
  Json result = Json::object();
  for (auto& [key, value] : after.get_ref<Json::object_t&>()) {
    if (!is_of_storage(key)) {
      add_member(result, key,
                 value.is_object() ? with_storage_of(member_or_null(before, key), std::move(value)) : std::move(value));
    } else if (before.contains(key)) {
      add_member(result, key, before.at(key));
    }
  }
  for (const auto& [key, value] : before.is_object() ? to_object(before) : Json::object_t()) {
    if (is_of_storage(key) && !result.contains(key)) add_member(result, key, value);
  }
  return result;
}

void judge_lost_settings(const std::string& file, const std::string& source, const ConfigChanges& changes,
                         Faults& faults, std::vector<std::string>& warnings) {
  const auto problem = [&](const std::string& change) {
    return fmt::format("{}: {} changes {}, and only its weights would be taken", file, source, change);
  };
  for (const std::string& change : changes.of_model)
    faults.add({Check::config, problem(change),
                "A model with another config is another model: serve its own folder, or publish it with --snapshot and "
                "load it again."});
  if (!changes.of_use.empty()) warnings.push_back(printable(problem(join(changes.of_use, " and "))));
}

}  // namespace pt2kit
