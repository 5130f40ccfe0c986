#include "lib/open/file_comparison.h"

#include "formats/checkpoint/model_config.h"
#include "formats/support/text.h"

namespace pt2kit {

bool is_settings_file(const std::string& name) {
  return matches_any({"*config*.json", "model_index.json", "modules.json", "params.json", "special_tokens_map.json"},
                     Path(name).filename().string());
}

bool have_same_bytes(const ByteSource& a, const ByteSource& b) {
  constexpr uint64_t kBlockBytes = 1 << 20;
  bool is_same = a.size() == b.size();
  for (uint64_t at = 0; is_same && at < a.size(); at += kBlockBytes) {
    const uint64_t size = std::min(kBlockBytes, a.size() - at);
    is_same = a.read_string(at, size) == b.read_string(at, size);
  }
  return is_same;
}

std::optional<ConfigChanges> compare_files(const std::string& name, const ByteSource& before, const ByteSource& after) {
  if (have_same_bytes(before, after)) return std::nullopt;
  if (!is_settings_file(name)) return ConfigChanges();
  const Json old_settings = read_json(before);
  const Json new_settings = read_json(after);
  if (!have_other_content(old_settings, new_settings)) return std::nullopt;
  if (!old_settings.is_object() || !new_settings.is_object()) return ConfigChanges();
  ConfigChanges changes = config_changes(old_settings, new_settings);
  return changes.all().empty() ? std::nullopt : std::optional(std::move(changes));
}

bool is_of_other_class(const ByteSource& own, const ByteSource& given) {
  const Json ours = read_json(own);
  const Json theirs = read_json(given);
  return std::ranges::any_of(std::array{"model_type", "architectures", "_class_name"}, [&](const char* key) {
    return !member_or_null(ours, key).is_null() && !member_or_null(theirs, key).is_null() && ours[key] != theirs[key];
  });
}

Bytes file_for_target(const std::string& name, const Bytes& present, const Bytes& given) {
  if (present && given && have_same_bytes(*present, *given)) return present;
  if (!given || !is_settings_file(name)) return given;
  const Json old_settings = present ? read_json(*present) : Json();
  const Json new_settings = read_json(*given);
  if (present && !have_other_content(old_settings, new_settings)) return present;
  // A quantizer's own file describes the source's codes, and not the target's.
  if (matches_any({"*quant*config.json"}, name)) return present;
  const Json kept = matches_any({kConfigName, "generation_config.json"}, Path(name).filename().string())
                        ? with_storage_of(old_settings, new_settings)
                        : new_settings;
  return kept == new_settings ? given : memory_bytes(given->name(), json_file_text(kept));
}

}  // namespace pt2kit
