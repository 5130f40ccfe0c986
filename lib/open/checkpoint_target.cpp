#include "lib/open/checkpoint_target.h"

#include <unordered_map>
#include "formats/checkpoint/components.h"
#include "formats/checkpoint/safetensors.h"
#include "formats/checkpoint/xor_delta.h"
#include "formats/io/buffer.h"
#include "formats/io/crc.h"
#include "formats/io/json.h"
#include "formats/io/sniff.h"
#include "formats/packed/packed_file.h"
#include "formats/pt2/container.h"
#include "formats/support/limits.h"
#include "formats/support/text.h"
#include "formats/tensor/computed.h"
#include "lib/open/location.h"

namespace pt2kit {
namespace {

class CheckpointBuilder {
 public:
  CheckpointBuilder(Checkpoint& checkpoint, const TensorSet& set) : checkpoint_(checkpoint) {
    const auto add_model = [&](const std::string& key) {
      model_of_.emplace(key, checkpoint.models.size());
      Model& model =
          checkpoint.models.emplace_back(Model{.name = key.empty() ? kMainModel : key, .is_main = key.empty()});
      if (const auto clues = set.clues.find(key); clues != set.clues.end()) model.clues = clues->second;
    };
    if (set.components.empty() || set.clues.contains("")) add_model("");
    for (const Component& component : set.components) add_model(component.name);
    for (const Bytes& file : set.safetensors_files) {
      shard_of_.emplace(file.get(), checkpoint.shards.size());
      const Path path = file->name();
      const Path name =
          checkpoint.lead.has_parent_path() ? path.lexically_relative(checkpoint.lead.parent_path()) : path;
      checkpoint.shards.push_back({name.lexically_normal().string(), file});
    }
  }

  void add(const NamedTensor& item) {
    const bool is_placeholder = item.unreadable == kNoValues;
    const size_t model = model_of_.at(item.model);
    std::vector<Weight>& weights = checkpoint_.models[model].weights;
    by_name_.emplace(item.name, WeightId{model, weights.size()});
    Weight& weight =
        weights.emplace_back(Weight{.name = item.bare_name(),
                                    .kind = WeightKind::parameter,
                                    .listed_as = WeightKind::parameter,
                                    .content = is_placeholder ? Weight::Content::placeholder : Weight::Content::values,
                                    .meta = {.dtype = item.tensor.dtype,
                                             .layout = Layout::row_major(item.tensor.shape),
                                             .opaque = is_placeholder ? "" : item.unreadable,
                                             .unknown_dtype = item.unknown_dtype},
                                    .raw = item.raw});
    if (!item.unreadable.empty()) return;
    weight.views.push_back(view_of(item.tensor));
    weight.meta.layout = weight.views[0].layout;
  }

  /// A loader may take any copy of a tensor, so each copy is a view of the weight.
  void add_copy(const NamedTensor& copy) {
    checkpoint_.at(by_name_.at(copy.name)).views.push_back(view_of(copy.tensor));
  }

 private:
  StorageView view_of(const Tensor& tensor) {
    const bool is_whole = tensor.pieces.size() == 1;
    const auto read_joined = [tensor](Range range, std::byte* out) { tensor.read(range, out); };
    const Bytes bytes = (is_whole ? tensor : computed_tensor(checkpoint_.name, tensor.dtype, tensor.shape, read_joined))
                            .pieces[0]
                            .bytes;
    const auto [storage, is_new] = storage_of_.emplace(bytes.get(), checkpoint_.storages.size());
    if (is_new) {
      const auto [file, offset] = bytes->origin();
      const auto shard = shard_of_.find(file);
      if (shard == shard_of_.end()) checkpoint_.shards.clear();
      checkpoint_.storages.push_back(shard == shard_of_.end() ? Storage{bytes}
                                                              : Storage{.bytes = bytes,
                                                                        .extent = Storage::Extent::part_of_entry,
                                                                        .entry = shard->second,
                                                                        .offset = offset});
    }
    return {storage->second, tensor.dtype, is_whole ? tensor.pieces[0].layout : Layout::row_major(tensor.shape)};
  }

  Checkpoint& checkpoint_;
  std::unordered_map<const ByteSource*, size_t> shard_of_;
  std::unordered_map<const ByteSource*, size_t> storage_of_;
  std::unordered_map<std::string, size_t> model_of_;
  std::unordered_map<std::string, WeightId> by_name_;
};

/// The files of the components that a version file knows nothing of. Such a component was added as a plain file, or was
/// one to the release that wrote the record.
std::set<std::string> unrecorded_files(const Checkpoint& checkpoint, const VersionFile& record) {
  std::set<std::string> names;
  for (const Component& component : checkpoint.components) {
    if (std::ranges::none_of(component.files, [&](const std::string& name) { return record.files.contains(name); }))
      names.insert(component.files.begin(), component.files.end());
  }
  return names;
}

/// `torch.save` writes its pickle first.
bool begins_as_torch_zip(std::string_view start) {
  constexpr size_t kNameSizeOffset = 26;
  constexpr size_t kNameOffset = 30;
  return start.size() > kNameOffset &&
         start.substr(kNameOffset, load<uint16_t>(&start[kNameSizeOffset])).ends_with("/data.pkl");
}

}  // namespace

std::set<std::string> Checkpoint::weight_files() const {
  std::set<std::string> names;
  for (const Shard& shard : shards) names.insert(shard.name);
  for (const Component& component : components) names.insert(component.files.begin(), component.files.end());
  if (!is_component_list(lead)) names.insert(lead.filename().string());
  return names;
}

std::optional<VersionFile> Checkpoint::version_file(const Provenance& result, const std::vector<uint32_t>& crcs,
                                                    const std::map<std::string, FileChange>& files) const {
  if (!result.describes_values()) return std::nullopt;
  VersionFile record{.version = result.version,
                     .is_modified = result.is_modified,
                     .channel_entry = result.channel_entry,
                     .adapters = result.adapters,
                     .bases = result.bases,
                     .pulled_files = result.pulled_files};
  for (size_t i = 0; i < shards.size(); ++i) {
    if (!files.contains(shards[i].name)) record.files[shards[i].name] = {shards[i].bytes->size(), crcs[i]};
  }
  return record;
}

bool looks_like_checkpoint(const Location& location, const InputFiles& files) {
  if (location.loan) return true;
  const Path& path = location.path;
  // A checkpoint's folder may hold an unzipped archive beside its own files.
  if (files.is_folder(path))
    return !files.is_present(path / kFlatGraphEntry) &&
           (!is_archive_folder(path, files) || !checkpoint_files(path, files).empty());
  const std::string start = file_start(*files.peek(path));
  return !looks_like_zip(start) || begins_as_torch_zip(start);
}

Path lead_of(Operation& operation, const Location& location) {
  std::vector<std::string> given_later;
  return location.loan ? Path() : files_to_read(location.path, operation.inputs(), given_later).front();
}

Checkpoint checkpoint_of(const TensorSet& set, const Path& lead) {
  Checkpoint checkpoint;
  checkpoint.name = set.name;
  checkpoint.is_checkpoint = true;
  checkpoint.lead = lead;
  checkpoint.is_folder = set.is_folder;
  checkpoint.doubts = set.doubts;
  checkpoint.components = set.components;
  CheckpointBuilder builder(checkpoint, set);
  for (const NamedTensor& item : set.tensors) builder.add(item);
  for (const NamedTensor& copy : set.stray_copies) builder.add_copy(copy);
  return checkpoint;
}

MergedAdapters adapters_in(const TensorSet& set) {
  const auto text = set.metadata.find(kAdaptersKey);
  if (text == set.metadata.end()) return {};
  return reading_json(set.name, [&] { return MergedAdapters::from(parse_json(text->second, kAdaptersKey)); });
}

Checkpoint describe_checkpoint(Operation& operation, Location& location, const std::string& key) {
  TensorSet set = location.loan ? location.loan->set : open_checkpoint(location.path, {operation.reading(), key});
  if (is_packed_delta(set) || is_xor_delta(set))
    fail_usage("{} is a delta, which holds no weights by itself; 'pt2 inspect' explains it", set.name);
  drop_pickled_components(set);
  operation.settle_doubts(set);
  Checkpoint checkpoint = checkpoint_of(set, lead_of(operation, location));
  for (const std::string& warning : set.warnings) operation.warn(warning);
  for (const std::string& name : {kVersionKey, kBaseVersionKey, kTakenFromVersionKey, kSourceKey, kAdaptersKey}) {
    if (set.metadata.contains(name)) checkpoint.version_keys.push_back(name);
  }
  if (set.metadata.contains(kVersionKey)) checkpoint.provenance.version = set.metadata.at(kVersionKey);
  checkpoint.provenance.adapters = adapters_in(set);
  bring_to_version(location, checkpoint);
  return checkpoint;
}

std::optional<VersionFile> read_version_file(Operation& operation, const Path& lead) {
  const Path path = VersionFile::path_beside(lead);
  if (!operation.inputs().is_present(path)) return std::nullopt;
  // Some servers answer any path, with a page or with the same file.
  if (!operation.inputs().is_local(path) && !looks_like_json(file_start(*operation.inputs().peek(path))))
    return std::nullopt;
  return VersionFile::parse(operation.inputs().open(path)->read_all(limits::kJsonBytes), path.string());
}

void read_version(Operation& operation, Checkpoint& checkpoint, Scrutiny scrutiny) {
  std::optional<VersionFile> found =
      checkpoint.shards.empty() ? std::nullopt : read_version_file(operation, checkpoint.lead);
  if (!found) return;
  VersionFile& record = *found;
  const Path path = VersionFile::path_beside(checkpoint.lead);
  const std::set<std::string> unrecorded = unrecorded_files(checkpoint, record);
  std::vector<std::string> changed;
  for (Checkpoint::Shard& shard : checkpoint.shards) {
    if (unrecorded.contains(shard.name)) continue;
    const auto recorded = record.files.extract(shard.name);
    if (recorded && recorded.mapped().size == shard.bytes->size()) {
      const uint32_t crc = recorded.mapped().crc;
      const bool is_trusted = scrutiny == Scrutiny::sizes ||
                              (scrutiny == Scrutiny::unstamped_files && has_crc_stamp(shard.bytes->name(), crc));
      shard.crc = is_trusted ? crc : crc_of(*shard.bytes, operation.job());
      if (shard.crc == crc) continue;
      if (has_crc_stamp(shard.bytes->name(), crc))
        fail_damaged("{}: damaged: its bytes do not match the CRC that {} records", shard.bytes->name(), path.string());
    }
    changed.push_back(shard.name);
  }
  for (const auto& [name, digest] : record.files) {
    // A checkpoint that is named by its file or its index is read without its components.
    const bool is_unread = checkpoint.components.empty() && !operation.inputs().is_folder(checkpoint.name) &&
                           operation.inputs().is_present(parent_folder(checkpoint.lead) / name);
    if (!is_unread) changed.push_back(name);
  }
  if (changed.empty()) {
    checkpoint.provenance = {.version = record.version,
                             .is_modified = record.is_modified,
                             .channel_entry = record.channel_entry,
                             .adapters = record.adapters,
                             .bases = record.bases,
                             .pulled_files = record.pulled_files};
    return;
  }
  checkpoint.provenance = {
      .is_modified = record.version.has_value(), .channel_entry = record.channel_entry, .is_changed_elsewhere = true};
  // If every file differs, whole weights were saved over them, and those hold no recorded adapter.
  if (!record.adapters.empty() && changed.size() + unrecorded.size() < checkpoint.shards.size())
    checkpoint.provenance.adapters = {record.adapters.hashes, true};
  if (record.version)
    operation.warn(fmt::format("{} is no longer version {}: another program changed {}", checkpoint.name,
                               printable(*record.version), printable(first_few(changed))));
}

}  // namespace pt2kit
