#include "lib/open/source.h"

#include <unordered_set>
#include "formats/checkpoint/components.h"
#include "formats/checkpoint/xor_delta.h"
#include "formats/packed/packed_file.h"
#include "lib/open/location.h"
#include "lib/open/open_target.h"

namespace pt2kit {

namespace {

/// The set keeps what only the files say, such as which names are ties.
void take_values_of_version(Operation& operation, Location& location, TensorSet& set) {
  const Checkpoint version = describe_checkpoint(operation, location, {});
  std::unordered_map<std::string, WeightId> ids;
  for (const WeightId id : version.tensor_ids(version.select_models({}))) {
    const Model& model = version.models[id.model];
    if (!version.at(id).views.empty()) ids.emplace((model.is_main ? "" : model.name + ":") + version.at(id).name, id);
  }
  for (NamedTensor& item : set.tensors) {
    if (const auto id = ids.find(item.name); id != ids.end())
      item.tensor = version.values_of(version.at(id->second).views[0]);
  }
}

MergedAdapters adapters_of(Operation& operation, const Location& location, const Source& source) {
  if (source.archive) return source.archive->provenance.adapters;
  if (location.named.channel) return location.entry.adapters;
  const Path lead = lead_of(operation, location);
  const std::optional<VersionFile> record = read_version_file(operation, lead);
  if (!record || record->adapters.empty()) return record ? MergedAdapters() : adapters_in(source.set);
  // Other weights may have been saved over the weights that the record describes.
  TensorSet set = source.set;
  drop_pickled_components(set);
  Checkpoint checkpoint = checkpoint_of(set, lead);
  read_version(operation, checkpoint, Scrutiny::unstamped_files);
  return checkpoint.provenance.adapters;
}

/// The record of merged adapters goes wherever the weights go, as metadata of their set.
void take_adapter_record(Operation& operation, const Location& location, Source& source, const std::string& model) {
  if (is_packed_delta(source.set) || is_xor_delta(source.set)) return;
  MergedAdapters record = adapters_of(operation, location, source);
  if (!model.empty() && (source.archive ? source.archive->models.size() > 1 : !source.set.components.empty())) {
    const std::string prefix = !source.archive && model == kMainModel ? "" : model + ":";
    std::erase_if(record.hashes,
                  [&](const std::string& hash) { return hash.substr(0, hash.rfind(':') + 1) != prefix; });
    for (std::string& hash : record.hashes) hash.erase(0, source.archive ? 0 : prefix.size());
  }
  source.set.metadata.erase(kAdaptersKey);
  if (!record.empty()) source.set.metadata[kAdaptersKey] = dump_json(record.json());
}

}  // namespace

Source open_source(Operation& operation, Location& location, const std::string& model, const std::string& key) {
  if (location.loan) {
    Source lent{std::nullopt, location.loan->set};
    operation.settle_doubts(lent.set);
    return lent;
  }
  Source source{open_if_archive(operation, location), {}};
  source.set =
      source.archive ? source.archive->tensors(model) : open_checkpoint(location.path, {operation.reading(), key});
  operation.settle_doubts(source.set);
  if (!source.archive && location.named.channel) take_values_of_version(operation, location, source.set);
  take_adapter_record(operation, location, source, model);
  source.set = model_of(std::move(source.set), model);
  return source;
}

Source open_weights(Operation& operation, Location& location, const std::string& model, const std::string& key) {
  Source source = open_source(operation, location, model, key);
  if (is_packed_delta(source.set) || is_xor_delta(source.set))
    fail_usage("{} is {} delta, which holds no weights by itself; 'pt2 inspect' explains it", source.set.name,
               is_xor_delta(source.set) ? "an XOR" : "a packed");
  return source;
}

void spare_placeholder_values(const Path& output, const Target& target) {
  std::vector<WeightId> missing = target.tensor_ids(target.select_models({}));
  std::erase_if(missing, [&](WeightId id) { return !target.at(id).is_missing(); });
  std::unordered_set<std::string> held;
  try {
    InputFiles files;
    if (missing.empty()) return;
    for (const NamedTensor& item : open_checkpoint(output, {{files}}).tensors) held.insert(item.name);
  } catch (const Error&) {
    return;  // The output does not exist, or holds no weights.
  }
  for (const WeightId id : missing) {
    if (const std::string label = target.label_of(id); held.contains(label))
      refuse("{} holds the values of the placeholder {}, which would be lost; name another file", output.string(),
             printable(label));
  }
}

}  // namespace pt2kit
