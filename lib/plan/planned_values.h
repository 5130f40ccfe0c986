#pragma once

#include "lib/plan/plan.h"

namespace pt2kit {

/// The values that weights will have once a plan's edits so far have run. Reading them runs the edits.
class PlannedValues {
 public:
  /// What the edits meet counts only if no sink runs them too. Each value should then be read once.
  enum class Tallies : uint8_t { ignored, counted };

  explicit PlannedValues(const Plan& plan, Tallies tallies = Tallies::ignored, size_t before_step = SIZE_MAX)
      : target_(plan.result()), edits_(plan.edits_by_storage(before_step)), tallies_(tallies) {}

  /// Of a weight that has a home. Any thread may read the result.
  Tensor of(WeightId id);

 private:
  const Target& target_;
  StorageEdits edits_;
  Tallies tallies_;
  std::map<size_t, Bytes> storages_;
};

}  // namespace pt2kit
