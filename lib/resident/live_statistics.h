#pragma once

#include "lib/resident/live_weights.h"

namespace pt2kit {

/// Takes the statistics of live weights. Its views are kept, since making them would take a good part of a GPU's time.
class LiveStatistics {
 public:
  explicit LiveStatistics(const LiveWeights& live);

  /// Gives a result for each tensor. An empty tensor has no statistics.
  std::vector<std::optional<TensorStats>> take(Job& job) const;

 private:
  /// The tensors of one space, as their indices and as views.
  struct Group {
    std::vector<size_t> tensors;
    std::vector<DeviceView> views;
  };

  size_t tensor_count_;
  std::map<MemorySpace*, Group> groups_;
};

}  // namespace pt2kit
