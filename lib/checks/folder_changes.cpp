#include "lib/checks/folder_changes.h"

#include "formats/checkpoint/checkpoint.h"
#include "formats/checkpoint/config_changes.h"
#include "formats/checkpoint/model_config.h"
#include "formats/io/crc.h"
#include "formats/support/text.h"
#include "lib/open/model_files.h"

namespace pt2kit {
namespace {

bool holds_weights(const std::string& name) { return matches_any({"*.safetensors", "*.bin", "*.pt", "*.pth"}, name); }

/// Each save of transformers writes its version and more defaults into the settings for generation.
bool has_same_settings(const TargetFolder& folder, const std::string& name, const ByteSource& file) {
  if (name != "generation_config.json" || std::ranges::count(folder.names, name) == 0) return false;
  const ConfigChanges changes = config_changes(read_json(*folder.open(name)), read_json(file));
  return changes.of_model.empty() && changes.of_use.empty();
}

}  // namespace

TargetFolder target_folder_at(Operation& operation, const Path& top) {
  TargetFolder folder;
  for (const Path& path : operation.inputs().list(top)) folder.names.push_back(path.filename().string());
  folder.has_same = [&operation, top](const std::string& name, const ByteSource& file) {
    if (!operation.inputs().is_present(top / name)) return false;
    const Bytes own = operation.inputs().peek(top / name);
    return own->size() == file.size() && crc_of(*own, operation.job()) == crc_of(file, operation.job());
  };
  folder.open = [&operation, top](const std::string& name) { return operation.inputs().peek(top / name); };
  return folder;
}

void check_other_files(Operation& operation, const TensorSet& source, Plan& plan, Faults& faults) {
  const std::optional<TargetFolder> folder = source.is_folder && plan.list_folder ? plan.list_folder() : std::nullopt;
  if (!folder) return;
  std::vector<std::string> own = folder->names;
  std::erase_if(own, [](const std::string& name) {
    return !holds_weights(name) || is_trainer_state(name) || is_copy_of_weights(name) || name.starts_with("adapter_");
  });
  const Checkpoint checkpoint = checkpoint_of(source, lead_of(operation, {source.name}));
  std::vector<std::string> differing;
  for (const Path& name : choose_model_files(operation.inputs(), checkpoint, own).files) {
    // The matcher compares the settings of config.json.
    if (matches_any({"*.index.json", "README.md", kConfigName}, name.string())) continue;
    const Bytes file = operation.inputs().peek(parent_folder(checkpoint.lead) / name);
    if (folder->has_same(name.string(), *file) || has_same_settings(*folder, name.string(), *file)) continue;
    if (holds_weights(name.string())) {
      faults.add({Check::config,
                  fmt::format("{}: the weights of this component differ, and would stay as they were", name.string()),
                  "Serve that folder itself, or begin a new channel with it."});
    } else {
      differing.push_back(name.string());
    }
  }
  if (!differing.empty())
    plan.report.warnings.push_back(
        fmt::format("only the weights of {} are taken, and these files of it are new or differ: {}", source.name,
                    printable(first_few(differing))));
}

}  // namespace pt2kit
