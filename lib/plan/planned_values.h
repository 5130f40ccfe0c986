#pragma once

#include "lib/plan/plan.h"

namespace pt2kit {

/// The values that weights will have once a plan's edits so far have run. Reading them runs the edits again, and what
/// those meet is not counted.
class PlannedValues {
 public:
  explicit PlannedValues(const Plan& plan) : target_(plan.result()), edits_(plan.edits_by_storage()) {}

  /// Of a weight that has a home. Any thread may read the result.
  Tensor of(WeightId id);

 private:
  const Target& target_;
  StorageEdits edits_;
  std::map<size_t, Bytes> storages_;
};

}  // namespace pt2kit
