#pragma once

#include <algorithm>
#include <unordered_set>

#include "formats/checkpoint/lora.h"
#include "formats/packed/carried_files.h"
#include "formats/packed/packed_delta.h"
#include "lib/open/location.h"

namespace pt2kit {

/// A delta of any form. `set` holds the tensors that are neither packed nor a LoRA's factors.
struct DeltaFile {
  TensorSet set;
  std::shared_ptr<PackedDelta> packed = {};
  std::optional<LoraAdapter> lora = {};
  /// Whether the delta is a version of a channel, or the way to one. A channel never changes a tensor that cannot be
  /// read.
  bool is_from_channel = false;
  /// The files that a packed delta carries.
  std::vector<FileChange> files = {};
  /// Whether the plan takes the delta's configs and other files too, so that no setting is lost.
  bool has_files_planned = false;

  /// Whether the delta's own hashes show that all the weights are its base.
  bool checks_whole_base() const {
    return packed && std::ranges::all_of(packed->tensors, &PackedTensor::is_checked_whole);
  }
  std::optional<std::string> metadata_value(const std::string& key) const;
  /// Swaps the delta's base and its result. Fails unless the delta holds a difference, and not only the new values.
  void reverse();
};

DeltaFile open_delta(Operation& operation, Location& location, const std::string& key);

/// How a delta gives a weight's new values.
enum class Form : uint8_t { whole, rows, elements, packed, lora };

/// The word for a form in reports.
std::string name_of(Form form);

/// What a delta's plain tensors say of one weight: all of it, or the rows or elements at `ids`.
struct DeltaItem {
  std::string name;
  Form form = Form::whole;
  const NamedTensor* values = nullptr;
  const NamedTensor* ids = nullptr;
};

/// Pairs `NAME.rows` or `NAME.indices` with `NAME.values`. Names in `exact` are weights' own, and stay whole.
std::vector<DeltaItem> items_of(const TensorSet& set, const std::unordered_set<std::string>& exact);

}  // namespace pt2kit
