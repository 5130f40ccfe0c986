#pragma once

#include <unordered_set>

#include "formats/checkpoint/lora.h"
#include "formats/packed/packed_delta.h"
#include "pt2kit/changes.h"
#include "pt2kit/inspect.h"

namespace pt2kit {

/// A delta of any form. `set` holds the tensors that are neither packed nor a LoRA's factors.
struct DeltaFile {
  TensorSet set;
  std::shared_ptr<const PackedDelta> packed = {};
  std::optional<LoraAdapter> lora = {};

  std::optional<std::string> note(const std::string& key) const;
};

DeltaFile open_delta(const Path& path, const NameRules& rules, CrcAudit* audit);

/// What a delta's plain tensors say of one weight: all of it, or the rows or elements at `ids`.
struct DeltaItem {
  std::string name;
  std::string_view form;
  const NamedTensor* values = nullptr;
  const NamedTensor* ids = nullptr;
};

/// Pairs `NAME.rows` or `NAME.indices` with `NAME.values`. Names in `exact` are weights' own, and stay whole.
std::vector<DeltaItem> items_of(const TensorSet& set, const std::unordered_set<std::string>& exact);

/// Also sets `kind` to the word for the file as a whole.
DeltaInfo explain_delta(const DeltaFile& delta, std::string& kind);
DeltaInfo explain_packed(const PackedDelta& packed);

}  // namespace pt2kit
