#include "lib/open/delta_file.h"

#include <array>
#include <unordered_map>

#include "formats/checkpoint/xor_delta.h"
#include "formats/packed/packed_file.h"
#include "formats/support/text.h"
#include "lib/open/location.h"
#include "lib/open/source.h"

namespace pt2kit {

std::optional<std::string> DeltaFile::metadata_value(const std::string& key) const {
  const auto found = set.metadata.find(key);
  return found == set.metadata.end() ? std::nullopt : std::optional(found->second);
}

void DeltaFile::reverse() {
  if (!packed && !is_xor_delta(set))
    fail_usage(
        "{} is not a packed delta, so it does not say what it replaces; --save-undo records that as it is applied",
        set.name);
  if (packed) packed->reverse();
  for (FileChange& file : files) std::swap(file.before, file.after);
  const auto base = metadata_value(kBaseVersionKey);
  const auto result = metadata_value(kVersionKey);
  set.metadata.erase(kBaseVersionKey);
  set.metadata.erase(kModifiedKey);
  if (metadata_value(kBaseModifiedKey)) set.metadata[kModifiedKey] = "1";
  const auto base_adapters = metadata_value(kBaseAdaptersKey);
  set.metadata.erase(kAdaptersKey);
  if (base_adapters) set.metadata[kAdaptersKey] = *base_adapters;
  if (result && !result->empty()) set.metadata[kBaseVersionKey] = *result;
  if (base || result) set.metadata[kVersionKey] = base.value_or("");
}

std::string name_of(Form form) {
  constexpr std::array kNames = {"whole", "rows", "elements", "packed", "lora"};
  return kNames.at(static_cast<size_t>(form));
}

DeltaFile open_delta(Operation& operation, Location& location, const std::string& key) {
  const Path& path = location.path;
  DeltaFile delta;
  if (is_lora(path, operation.inputs())) {
    delta.lora = read_lora(path, operation.reading());
    delta.set = std::move(delta.lora->whole);
    delta.set.is_folder = operation.inputs().is_folder(path);
    operation.settle_doubts(delta.set);
    return delta;
  }
  delta.set = open_source(operation, location, {}, key).set;
  if (is_packed_delta(delta.set)) {
    delta.packed = std::make_shared<PackedDelta>(read_packed_delta(delta.set));
    delta.files = read_carried_files(delta.set, operation.job());
    delta.set.tensors.clear();
  }
  return delta;
}

std::vector<DeltaItem> items_of(const TensorSet& set, const std::unordered_set<std::string>& exact) {
  std::unordered_map<std::string_view, const NamedTensor*> parts;
  for (const NamedTensor& item : set.tensors) {
    if (!exact.contains(item.name)) parts.emplace(item.name, &item);
  }
  std::vector<DeltaItem> items;
  std::unordered_set<const NamedTensor*> paired;
  for (const NamedTensor& item : set.tensors) {
    if (leaf_name(item.name) != "values" || exact.contains(item.name)) continue;
    const std::string name(parent_module(item.name));
    for (const auto& [suffix, form] : {std::pair(".rows", Form::rows), std::pair(".indices", Form::elements)}) {
      const auto ids = parts.find(name + suffix);
      if (ids == parts.end()) continue;
      items.push_back({.name = name, .form = form, .values = &item, .ids = ids->second});
      paired.insert({&item, ids->second});
    }
  }
  for (const NamedTensor& item : set.tensors) {
    if (!paired.contains(&item)) items.push_back({.name = item.name, .values = &item});
  }
  return items;
}

}  // namespace pt2kit
