#include "formats/pt2/open_source.h"

#include "formats/checkpoint/checkpoint.h"
#include "formats/checkpoint/safetensors.h"
#include "formats/checkpoint/scales.h"
#include "formats/io/sniff.h"
#include "formats/support/fail.h"

namespace pt2kit {

TensorSet open_checkpoint_file(const Bytes& file, const SourceOptions& options) {
  const std::string start = file_start(*file);
  if (looks_like_zip(start) || is_torch_stream(start))
    return read_state_dict(read_torch_file(file, options.audit), options.key);
  if (!looks_like_safetensors(start)) fail_wrong_kind(*file, "a checkpoint or an archive");
  return read_safetensors(file);
}

std::optional<Archive> open_if_archive(const Path& path, CrcAudit* audit) {
  if (std::error_code ignored; std::filesystem::is_directory(path, ignored)) {
    // A checkpoint's folder may hold an unzipped archive beside its own files.
    const bool is_flat_archive = std::filesystem::exists(path / kFlatGraphEntry, ignored);
    return is_flat_archive || (is_archive_folder(path) && checkpoint_files(path).empty())
               ? std::optional(open_archive(path, {audit}))
               : std::nullopt;
  }
  return open_if_archive(open_bytes(path), audit);
}

std::optional<Archive> open_if_archive(const Bytes& file, CrcAudit* audit) {
  if (!looks_like_zip(file_start(*file))) return std::nullopt;
  ZipIndex zip = read_zip(file, audit);
  return is_archive_zip(zip) ? std::optional(read_archive(container_of(std::move(zip)), {audit})) : std::nullopt;
}

TensorSet open_source(const Path& path, const SourceOptions& options) {
  if (const auto archive = open_if_archive(path, options.audit)) return tensors_of(*archive);
  std::error_code ignored;
  const std::vector<Path> files =
      std::filesystem::is_directory(path, ignored) ? checkpoint_files(path) : std::vector<Path>{path};
  if (files.empty())
    fail_not_found("{} holds no checkpoint: no *.index.json, *.safetensors, *.bin, *.pt or *.pth file, and no archive",
                   path.string());
  TensorSet set;
  if (files.size() > 1) {
    set = join_shards(files, options);
  } else {
    const Bytes file = open_bytes(files.front());
    set = looks_like_json(file_start(*file)) ? read_shard_index(files.front(), options)
                                             : open_checkpoint_file(file, options);
    if (set.metadata.contains(kShardingKey)) set = join_shards(files, options);
  }
  set.name = path.string();
  note_scales(set);
  add_tied_names(set);
  return set;
}

TensorSet tensors_of(const Archive& archive, const std::string& model_name) {
  const std::vector<size_t> selected = archive.select_models(model_name);
  std::unordered_map<std::string_view, size_t> holders;
  for (const size_t model : selected) {
    for (const Weight& weight : archive.models[model].weights) ++holders[weight.name];
  }
  TensorSet set{archive.name(), {}};
  for (const size_t index : selected) {
    const Model& model = archive.models[index];
    for (const Weight& weight : model.weights) {
      if (!weight.is_tensor) continue;
      NamedTensor& item = set.tensors.emplace_back();
      item.model = model.name;
      item.name = holders[weight.name] > 1 ? model.name + ":" + weight.name : weight.name;
      item.tensor = weight.homes.empty() ? Tensor{weight.meta.dtype, weight.meta.layout.shape, {}}
                                         : archive.values_of(weight.homes.front());
      item.unreadable = weight.is_missing() ? std::string(kNoValues) : weight.meta.opaque;
    }
  }
  note_scales(set);
  return set;
}

}  // namespace pt2kit
