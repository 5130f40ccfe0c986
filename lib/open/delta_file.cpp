#include "lib/open/delta_file.h"

#include <algorithm>
#include <array>
#include <unordered_map>

#include "formats/support/text.h"
#include "lib/match/tensor_map.h"

namespace pt2kit {

std::optional<std::string> DeltaFile::note(const std::string& key) const {
  const auto found = set.metadata.find(key);
  return found == set.metadata.end() ? std::nullopt : std::optional(found->second);
}

DeltaFile open_delta(const Path& path, const NameRules& rules, CrcAudit* audit) {
  DeltaFile delta;
  if (const auto folder = find_lora_folder(path)) {
    delta.lora = read_lora(*folder, audit);
    delta.set = std::move(delta.lora->whole);
    return delta;
  }
  delta.set = open_mapped_source(path, rules, audit);
  if (is_packed_delta(delta.set)) {
    delta.packed = std::make_shared<PackedDelta>(read_packed_delta(delta.set));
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
    for (const auto& [suffix, form] : {std::pair(".rows", "rows"), std::pair(".indices", "elements")}) {
      const auto ids = parts.find(name + suffix);
      if (ids == parts.end()) continue;
      items.push_back({name, form, &item, ids->second});
      paired.insert({&item, ids->second});
    }
  }
  for (const NamedTensor& item : set.tensors) {
    if (!paired.contains(&item)) items.push_back({item.name, "whole", &item});
  }
  return items;
}

DeltaInfo explain_packed(const PackedDelta& packed) {
  constexpr std::array<std::string_view, 4> kModeNames = {"unchanged", "sparse", "rows", "dense"};
  DeltaInfo info;
  info.base_hash = packed.fingerprint(&PackedChunk::base_hash);
  info.result_hash = packed.fingerprint(&PackedChunk::result_hash);
  for (const PackedTensor& tensor : packed.tensors) {
    DeltaTensorInfo entry{tensor.name, "", std::string(name_of(tensor.dtype)), tensor.shape};
    std::array<uint64_t, kModeNames.size()> bytes_by_mode{};
    for (const PackedChunk& chunk : tensor.chunks) {
      entry.elements += chunk.changed;
      entry.bytes += chunk.size;
      bytes_by_mode[static_cast<size_t>(chunk.mode)] += chunk.size;
    }
    entry.form = kModeNames[static_cast<size_t>(std::ranges::max_element(bytes_by_mode) - bytes_by_mode.begin())];
    info.tensors.push_back(std::move(entry));
  }
  return info;
}

DeltaInfo explain_delta(const DeltaFile& delta, std::string& kind) {
  DeltaInfo info = delta.packed ? explain_packed(*delta.packed) : DeltaInfo{};
  info.base_version = delta.note(kBaseVersionKey).value_or("");
  info.version = delta.note(kVersionKey).value_or("");
  kind = info.version.empty() && info.base_version.empty() ? "checkpoint" : "delta";
  for (const DeltaItem& item : items_of(delta.set, {})) {
    const Tensor& values = item.values->tensor;
    if (item.ids != nullptr) kind = "delta";
    info.tensors.push_back({item.name, std::string(item.form), std::string(name_of(values.dtype)), values.shape,
                            static_cast<uint64_t>(values.count()),
                            values.byte_count() + (item.ids != nullptr ? item.ids->tensor.byte_count() : 0)});
  }
  if (delta.packed) kind = "packed delta";
  if (!delta.lora) return info;
  kind = "lora";
  for (const LoraPair& pair : delta.lora->pairs) {
    const int64_t columns = row_length_of(pair.a.shape);
    info.tensors.push_back({pair.name,
                            "lora",
                            std::string(name_of(pair.a.dtype)),
                            {pair.b.shape[0], pair.a.shape[0], columns},
                            static_cast<uint64_t>(pair.b.shape[0]) * static_cast<uint64_t>(columns),
                            pair.a.byte_count() + pair.b.byte_count()});
  }
  return info;
}

}  // namespace pt2kit
