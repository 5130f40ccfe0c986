#include "formats/checkpoint/config_changes.h"

#include <map>

#include "formats/support/text.h"

namespace pt2kit {
namespace {

using Settings = std::map<std::string, Json>;

/// Whether a setting is bookkeeping, is for training, chooses a kernel, or says how the weights are stored, which the
/// target decides.
bool is_harmless(const std::string& key) {
  constexpr std::string_view kKeys =
      "architectures auto_map dtype torch_dtype quantization_config compression_config transformers_weights "
      "name_or_path "
      "label2id problem_type finetuning_task task_specific_params use_cache cache_implementation return_dict "
      "torchscript "
      "pretraining_tp attn_implementation time_step_limit apply_spec_augment router_jitter_noise use_bfloat16";
  return is_word_of(kKeys, key) || matches_any({"_*",
                                                "*_version",
                                                "*dropout*",
                                                "*drop",
                                                "*drop_path*",
                                                "*initializer*",
                                                "init_std",
                                                "*_coef",
                                                "*loss*",
                                                "*checkpointing*",
                                                "output_attentions",
                                                "output_hidden_states",
                                                "output_router_logits",
                                                "mask_time_*",
                                                "mask_feature_*",
                                                "use_flash_att*",
                                                "unsloth_*",
                                                "tune_*",
                                                "freeze_*",
                                                "*_lr"},
                                               key);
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
    if (is_harmless(key) || is_word_of("text_config rope_scaling rope_parameters", key)) continue;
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

}  // namespace

ConfigChanges config_changes(const Json& before, const Json& after) {
  const Settings old_settings = settings_of(before);
  ConfigChanges changes;
  for (const auto& [key, value] : settings_of(after)) {
    // A newer transformers writes out defaults that an older config leaves unsaid.
    const auto old = old_settings.find(key);
    if (old == old_settings.end() || old->second == value) continue;
    // A tie that only the source has gives both of the target's tensors their values.
    if (leaf_name(key) == "tie_word_embeddings" && value == true) continue;
    (is_of_use(leaf_name(key)) ? changes.of_use : changes.of_model)
        .push_back(fmt::format("{} from {} to {}", key, brief(old->second), brief(value)));
  }
  return changes;
}

}  // namespace pt2kit
