#include "formats/checkpoint/checkpoint.h"
#include "formats/checkpoint/components.h"
#include "formats/checkpoint/lora.h"
#include "formats/checkpoint/model_config.h"
#include "formats/checkpoint/safetensors.h"
#include "formats/io/sniff.h"
#include "formats/support/fail.h"
#include "formats/support/text.h"

namespace pt2kit {

TensorSet open_checkpoint_file(const Bytes& file, const CheckpointOptions& options) {
  const std::string start = file_start(*file);
  if (looks_like_zip(start) || is_torch_stream(start))
    return read_state_dict(read_torch_file(file, options.reading.audit), options.key);
  if (header_mark(start) != HeaderMark::whole) {
    fail_damaged(
        "{}: an in-place update is running or was interrupted, so it cannot be loaded. Keep the .pt2-journal "
        "beside it: the next apply-delta that writes recovers the checkpoint",
        file->name());
  }
  if (!looks_like_safetensors(start)) fail_wrong_kind(*file, "a checkpoint or an archive");
  return read_safetensors(file);
}

/// Names the last checkpoint below the output folder of a Trainer, or gives "".
std::string advice_for_trainer_output(const Path& folder, const InputFiles& inputs) {
  constexpr std::string_view kPrefix = "checkpoint-";
  std::map<int64_t, Path> by_step;
  for (const Path& path : inputs.is_local(folder) ? inputs.list(folder) : std::vector<Path>()) {
    const std::string name = path.filename().string();
    if (const auto step = name.starts_with(kPrefix) ? parse_integer(name.substr(kPrefix.size())) : std::nullopt)
      by_step.emplace(*step, folder / name);
  }
  if (by_step.empty()) return {};
  return fmt::format(". It is a Trainer's output folder, whose last checkpoint is {}",
                     by_step.rbegin()->second.string());
}

std::vector<Path> files_to_read(const Path& path, InputFiles& inputs, std::vector<std::string>& warnings) {
  const std::vector<Path> files =
      inputs.is_folder(path) ? choose_checkpoint_files(path, inputs, warnings) : std::vector<Path>{path};
  if (files.empty())
    fail_not_found(
        "{} holds no checkpoint: no *.index.json, *.safetensors, *.bin, *.pt, *.pth or .metadata file, and no "
        "archive{}",
        path.string(), advice_for_trainer_output(path, inputs));
  return files;
}

TensorSet open_one_model(const Path& path, const CheckpointOptions& options) {
  std::vector<std::string> warnings;
  const std::vector<Path> files = files_to_read(path, options.reading.files, warnings);
  TensorSet set;
  bool is_index = false;
  if (files.size() == 1) {
    const Bytes file = options.reading.files.open(files.front());
    is_index = looks_like_json(file_start(*file));
    set = files.front().filename() == kDistributedIndexName ? read_distributed(*file, options)
          : is_index                                        ? read_shard_index(*file, options)
                                                            : open_checkpoint_file(file, options);
  }
  if (files.size() > 1 || set.metadata.contains(kShardingKey)) set = join_shards(files, options);
  set.name = path.string();
  set.warnings.insert(set.warnings.end(), warnings.begin(), warnings.end());

  add_tied_names(set);
  set.is_folder = is_index || options.reading.files.is_folder(path);
  if (options.reading.files.is_folder(path)) doubt_adapter_beside(files.front(), options.reading.files, set);
  SchemeClues& clues = set.clues[""] =
      read_folder_clues(parent_folder(files.front()), set.is_folder, options.reading.files);
  for (const auto& [name, text] : set.metadata) {
    if (text.starts_with('{') && text.find("\"_type\"") != std::string::npos &&
        text.find("\"_data\"") != std::string::npos)
      clues.subclasses.emplace(name, text);
  }
  return set;
}

TensorSet open_checkpoint(const Path& path, const CheckpointOptions& options) {
  InputFiles& inputs = options.reading.files;
  std::vector<std::string> given_later;
  const Path lead = files_to_read(path, inputs, given_later).front();
  TensorSet set = is_component_list(lead) ? TensorSet{.name = path.string(), .tensors = {}, .is_folder = true}
                                          : open_one_model(path, options);
  if (inputs.is_folder(path) || is_component_list(lead)) add_components(parent_folder(lead), options, set);
  if (set.clues.empty())
    fail_not_found("{} holds no checkpoint: no component that {} lists has weights", path.string(),
                   lead.filename().string());
  return set;
}

}  // namespace pt2kit
