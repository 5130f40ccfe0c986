#include "lib/describe/file_diff.h"

#include "formats/checkpoint/model_config.h"
#include "formats/support/text.h"
#include "lib/open/file_comparison.h"
#include "lib/open/model_files.h"

namespace pt2kit {
namespace {

constexpr size_t kMostSettings = 20;

/// The files of one side, by their names below the folder of the model that is compared.
std::map<std::string, Bytes> files_of(Operation& operation, const TensorSet& set, const NameRules& rules,
                                      std::vector<std::string>& excluded) {
  if (!set.is_folder) return {};
  const Path lead = lead_of(operation, {set.name});
  std::vector<std::string> names;
  for (const Path& path : operation.inputs().list(parent_folder(lead))) {
    // A head in safetensors is compared by its tensors.
    if (path.extension() != ".safetensors" && path.extension() != lead.extension())
      names.push_back(path.filename().string());
  }
  std::map<std::string, Bytes> files;
  for (auto& [name, content] : files_of_model(operation, set, heads_among(std::move(names)))) {
    const size_t skipped = name.starts_with(set.chosen_model + "/") ? set.chosen_model.size() + 1 : 0;
    const bool is_of_storage = matches_any({"*quant*config.json", "*" + kRecipeName}, name);
    if (matches_any(rules.exclude, name)) {
      excluded.push_back(name);
    } else if (!is_of_storage) {
      files.emplace(name.substr(skipped), std::move(content));
    }
  }
  return files;
}

}  // namespace

std::vector<FileDifference> file_differences(Operation& operation, const TensorSet& before, const TensorSet& after,
                                             const NameRules& rules, std::vector<std::string>& excluded) {
  if (!rules.only.empty() || !before.is_folder || !after.is_folder) return {};
  const std::map<std::string, Bytes> old_files = files_of(operation, before, rules, excluded);
  const std::map<std::string, Bytes> new_files = files_of(operation, after, rules, excluded);
  std::vector<FileDifference> differences;
  if (old_files.empty() || new_files.empty()) return differences;
  for (const auto& [name, content] : old_files) {
    if (!new_files.contains(name)) {
      differences.push_back({name, "removed"});
    } else if (const std::optional<ConfigChanges> changes = compare_files(name, *content, *new_files.at(name))) {
      std::vector<std::string>& settings =
          differences.emplace_back(FileDifference{name, "changed", changes->all()}).settings;
      if (settings.size() <= kMostSettings) continue;
      settings[kMostSettings] = fmt::format("and {} more", settings.size() - kMostSettings);
      settings.resize(kMostSettings + 1);
    }
  }
  for (const auto& [name, content] : new_files) {
    if (!old_files.contains(name)) differences.push_back({name, "added"});
  }
  return differences;
}

}  // namespace pt2kit
