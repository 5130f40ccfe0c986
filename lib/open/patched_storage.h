#pragma once

#include <map>
#include "formats/packed/packed_delta.h"
#include "formats/pt2/target.h"

namespace pt2kit {

/// The tensor of a channel's delta for each weight that it names. Fails unless they fit.
std::vector<std::pair<WeightId, const PackedTensor*>> weights_named_by(const PackedDelta& delta, const Target& target);

struct PatchedView {
  Layout layout;
  const PackedTensor* tensor = nullptr;

  uint64_t begin_byte() const { return bytes_of(layout.offset, tensor->dtype); }
  uint64_t end_byte() const { return bytes_of(layout.extent(), tensor->dtype); }
};

/// By storage, in the order of their bytes, and a tie's once.
std::map<size_t, std::vector<PatchedView>> views_changed_by(const PackedDelta& delta, const Target& target);
/// Whether each of those lies in one run of bytes that no other reaches.
bool lie_apart(const std::vector<PatchedView>& views);

/// A storage as a delta leaves it. Reading it fails where `base` is not the delta's base.
Bytes patched_storage(Bytes base, std::shared_ptr<const PackedDelta> delta, std::vector<PatchedView> views);

}  // namespace pt2kit
