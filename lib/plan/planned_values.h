#pragma once

#include "lib/edit/edited_bytes.h"
#include "lib/logical/quantized_index.h"
#include "lib/plan/plan.h"

namespace pt2kit {

/// The values that weights will have once a plan's edits so far have run. Reading them runs the edits.
class PlannedValues {
 public:
  /// Whether the edits count what they meet. They should count only if no sink runs them too, and each value should
  /// then be read once.
  enum class Tallies : uint8_t { ignored, counted };

  explicit PlannedValues(const Plan& plan, Tallies tallies = Tallies::ignored, size_t before_pass = SIZE_MAX)
      : target_(plan.result()), edits_(plan.edits_by_storage(before_pass)), tallies_(tallies) {}

  /// The values of a weight that has a view. Any thread may read the result.
  Tensor of(WeightId id);
  /// The edits of a weight that is row-major and that no other edit reaches. Null for any other weight.
  const ViewEdits* own_edits(WeightId id);
  /// A copy of the plan's result whose storages have these values. The plan must outlive it.
  Target as_target();

 private:
  const Bytes& bytes_of_storage(size_t storage);

  const Target& target_;
  StorageEdits edits_;
  Tallies tallies_;
  std::map<size_t, Bytes> storages_;
  std::shared_ptr<RecentTiles> recent_ = std::make_shared<RecentTiles>();
};

/// The codes and scales that a quantized weight will have.
Codes planned_codes(const Plan& plan, PlannedValues& planned, const QuantizedIndex::Entry& entry);
/// The different global scales of some weights that have one, as far as the target holds them.
std::set<float> global_scales_in(const Plan& plan, PlannedValues& planned,
                                 std::span<const QuantizedIndex::Entry* const> entries);

}  // namespace pt2kit
