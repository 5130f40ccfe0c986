#pragma once

#include "lib/logical/quantized_index.h"
#include "lib/plan/plan.h"

namespace pt2kit {

/// Finds the values of quantized weights that a plan may change.
class QuantizedChanges {
 public:
  using Entry = QuantizedIndex::Entry;

  /// `overlapped` lists the weights that change with no edit of their own.
  QuantizedChanges(const Plan& plan, std::set<WeightId> overlapped);

  bool reach(const Entry& entry) const { return is_overlapped(entry) || !changes_of(entry).empty(); }
  /// The rows that row deltas name, if nothing else changes the weight.
  std::optional<std::vector<Range>> named_rows(const Entry& entry) const;
  /// The values that may change, as sorted ranges of whole rows.
  std::vector<Range> values_reached(const Entry& entry) const;

 private:
  bool is_overlapped(const Entry& entry) const;
  std::vector<const Change*> changes_of(const Entry& entry) const;

  const Plan& plan_;
  std::set<WeightId> overlapped_;
  std::multimap<WeightId, const Change*> by_weight_;
};

/// The values of the whole rows of a quantized weight that this rank has.
Range held_values(const Plan& plan, const QuantizedIndex::Entry& entry);

}  // namespace pt2kit
