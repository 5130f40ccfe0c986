#include "lib/edit/channel_edits.h"

#include <algorithm>
#include <unordered_map>

#include "formats/support/fail.h"
#include "lib/edit/edited_bytes.h"
#include "lib/edit/packed_edit.h"

namespace pt2kit {

std::vector<std::pair<WeightId, const PackedTensor*>> weights_named_by(const PackedDelta& delta,
                                                                       const Target& version) {
  std::unordered_map<std::string, WeightId> by_label;
  for (const WeightId id : version.tensor_ids(version.select_models({}))) by_label.emplace(version.label_of(id), id);
  std::vector<std::pair<WeightId, const PackedTensor*>> named;
  for (const PackedTensor& tensor : delta.tensors) {
    const auto id = by_label.find(tensor.name);
    const auto fits = [&](const StorageView& view) {
      return view.dtype == tensor.dtype && view.layout.shape == tensor.shape;
    };
    if (id == by_label.end() || version.at(id->second).views.empty() ||
        !std::ranges::all_of(version.at(id->second).views, fits))
      delta.fail_decoding(tensor, fmt::format("{} has no such tensor of its dtype and shape", version.name));
    named.emplace_back(id->second, &tensor);
  }
  return named;
}

StorageEdits edits_along(const std::shared_ptr<const PackedDelta>& delta, const Target& version) {
  StorageEdits edits;
  for (const auto& [id, tensor] : weights_named_by(*delta, version)) {
    if (tensor->changed_words() == 0) continue;
    const auto edit = std::make_shared<PackedEdit>(delta, *tensor, PackedEdit::OnMisfit::fail);
    for (const StorageView& view : version.at(id).views)
      edits[view.storage].push_back({.dtype = view.dtype, .layout = view.layout, .edit = edit});
  }
  return edits;
}

void patch_storages(const std::shared_ptr<const PackedDelta>& delta, Target& snapshot) {
  const auto recent = std::make_shared<RecentTiles>();
  for (const auto& [index, edits] : edits_along(delta, snapshot)) {
    Storage& storage = snapshot.storages[index];
    storage.bytes = std::make_shared<EditedBytes>(storage.bytes, edits, recent);
    storage.is_patched = true;
  }
}

}  // namespace pt2kit
