#pragma once

#include <atomic>

#include "lib/plan/plan.h"
#include "lib/resident/live_weights.h"

namespace pt2kit {

/// Judges the values that a load copies as they are stored, which no edit sees. Each tile is searched while it is in
/// the cache. Only the weights of a storage in which something is not finite, such as a mask, are read a second time.
class LoadScan {
 public:
  LoadScan(const Plan& plan, const LiveWeights& live);

  /// Searches bytes that lie at `offset` in a storage of the plan's result. Threads may call it at once.
  void search(size_t storage, uint64_t offset, ConstByteSpan bytes);

  /// Refuses the values that the rules forbid. Call it once every tile has been searched.
  void judge(Plan& plan, const ValueRules& rules, Job& job) const;

 private:
  struct Searched {
    std::optional<DType> dtype;  // The dtype is empty if the storage holds no floats.
    std::atomic<bool> is_suspect = false;
  };

  const LiveWeights& live_;
  std::map<size_t, Searched> storages_;
};

}  // namespace pt2kit
