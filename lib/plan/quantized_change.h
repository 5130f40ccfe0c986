#pragma once

#include "formats/support/job.h"
#include "lib/edit/change_meter.h"
#include "lib/logical/quantized_index.h"
#include "lib/plan/planned_values.h"

namespace pt2kit {

/// Measures how far a plan moves the values of quantized weights. Codes and scales are made apart, and neither alone
/// says what the values do, so the rows that change are made again and decoded.
class QuantizedChanges {
 public:
  using Entry = QuantizedIndex::Entry;

  explicit QuantizedChanges(const Plan& plan);

  /// Whether any change may alter it.
  bool reach(const Entry& entry) const { return !changes_of(entry).empty(); }
  /// The values of the whole rows that this rank has.
  Range held_values(const Entry& entry) const;
  /// Of a weight whose scheme is known.
  ChangeMeter::Reading measure(const Entry& entry, Range held, const Job& job);

 private:
  std::vector<const Change*> changes_of(const Entry& entry) const;
  std::vector<Range> values_reached(const Entry& entry) const;

  const Plan& plan_;
  std::multimap<WeightId, const Change*> by_weight_;
  std::optional<PlannedValues> planned_;
};

}  // namespace pt2kit
