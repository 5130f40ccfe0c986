#include "lib/checks/other_copies.h"

#include <algorithm>

#include "formats/checkpoint/components.h"
#include "formats/packed/packed_file.h"
#include "formats/support/text.h"
#include "lib/open/model_files.h"
#include "lib/open/other_files.h"

namespace pt2kit {
namespace {

bool is_whole_pipeline(const InputFiles& inputs, const Path& file) {
  if (file.extension() != ".safetensors") return file.extension() == ".ckpt";
  const TensorSet set = read_safetensors(inputs.peek(file));
  return !is_packed_delta(set) && std::ranges::none_of(set.tensors, [](const NamedTensor& item) {
    return is_lora_factor(item.name) || item.name.find(':') != std::string::npos;
  });
}

/// The copies of the weights in a folder and in those of the components that change, apart from files that have the
/// names of the checkpoint's own.
std::vector<std::string> other_copies(const InputFiles& inputs, const Path& top, const Checkpoint& checkpoint,
                                      const Plan& plan) {
  std::set<std::string> own{checkpoint.lead.filename().string()};
  for (const Checkpoint::Shard& shard : checkpoint.shards) own.insert(shard.name);
  for (const Component& component : checkpoint.components) own.insert(component.files.begin(), component.files.end());
  std::set<Path> folders{""};
  for (const Change& change : plan.changes) {
    const Model& model = checkpoint.models[change.id.model];
    if (!model.is_main) folders.insert(model.name);
  }
  // A pipeline often lies beside the same weights in one file, for other programs.
  const bool is_pipeline = checkpoint.lead.filename() == kPipelineIndexName;
  std::vector<std::string> names;
  for (const Path& folder : folders) {
    const Path place = folder.empty() ? top : top / folder;
    for (const Path& path : inputs.is_folder(place) ? inputs.list(place) : std::vector<Path>()) {
      const std::string file = path.filename().string();
      const std::string name = (folder / file).string();
      const bool is_copy =
          is_copy_of_weights(file) || (is_pipeline && folder.empty() && is_whole_pipeline(inputs, path));
      if (is_copy && !own.contains(name) && file.find(".pt2-") == std::string::npos) names.push_back(name);
    }
  }
  return names;
}

}  // namespace

void plan_other_copies(Operation& operation, const Checkpoint& checkpoint, const Destination& destination, Plan& plan) {
  if (!checkpoint.is_folder || destination.kind == Destination::Kind::no_file) return;
  const bool is_in_place = destination.kind == Destination::Kind::in_place;
  const Path folder = parent_folder(checkpoint.lead);
  const Path& result = is_in_place ? folder : destination.path;

  Faults faults(operation.rules().allow);
  for (const std::string& name : other_copies(operation.inputs(), result, checkpoint, plan)) {
    // save_pretrained leaves behind the index of shards that it has removed, and that index holds no weights.
    if (name.ends_with(".index.json")) continue;
    faults.add(
        {Check::other_copies,
         fmt::format("{}: a loader may take its weights, which would stay as they were", (result / name).string()),
         is_in_place ? "Remove those copies, or write a new folder with -o, which leaves them out."
                     : "Remove those copies, or name another folder."});
  }
  faults.refuse_if_any(fmt::format("{} would hold both old and new weights", result.string()));
  if (is_in_place) return;

  const std::vector<std::string> copies = faults.allows(Check::other_copies)
                                              ? std::vector<std::string>()
                                              : other_copies(operation.inputs(), folder, checkpoint, plan);
  // The Trainer's settings and .env hold tokens. transformers would add an adapter to weights that may have it already.
  std::vector<std::string> training;
  const auto is_of_training = [&](const Path& name) {
    const std::string file = name.filename().string();
    const bool is_dropped = file == kTrainerSettingsName || file == ".env" ||
                            matches_any({"checkpoint-[0-9]*", "adapter_config.json", "adapter_model.*"}, name.string());
    if (is_dropped) training.push_back(name.string());
    return is_dropped;
  };
  list_other_files(operation.inputs(), checkpoint, is_of_training);
  for (const auto& [names, what] : {std::pair(copies, "other copies of the old weights"),
                                    std::pair(training, "files of the training that made the old weights")}) {
    plan.dropped_files.insert(names.begin(), names.end());
    if (!names.empty()) plan.report.notes.push_back(fmt::format("left out {}: {}", first_few(names), what));
  }
}

}  // namespace pt2kit
