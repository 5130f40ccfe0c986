#pragma once

#include "formats/transformers/load_rules.h"
#include "lib/resident/live_weights.h"

namespace pt2kit {

/// The live weights of a checkpoint as transformers would load them: renamed, and with their experts fused. A fused
/// tensor is a view of its parts, which must be laid out for that.
class ConvertedViews {
 public:
  /// `live` must list its tensors, and need have no memory yet.
  ConvertedViews(const Target& target, const LiveWeights& live);

  /// The storages of each fused tensor, which must follow each other in memory with no gaps.
  std::vector<std::vector<size_t>> runs() const;
  /// The views, once the tensors have their memory.
  std::vector<ResidentTensor> tensors() const;

 private:
  struct Stack {
    size_t parts = 1;
    std::map<std::pair<int64_t, size_t>, size_t> members;  // The index of each tensor, by its expert and its part.
  };

  const StorageView& view_of(size_t tensor) const { return target_.at(live_.ids[tensor]).views[0]; }
  bool can_fuse(const Stack& stack, std::set<size_t>& storages) const;

  const Target& target_;
  const LiveWeights& live_;
  std::vector<std::pair<size_t, LoadedName>> singles_;
  std::map<std::string, Stack> stacks_;
};

}  // namespace pt2kit
