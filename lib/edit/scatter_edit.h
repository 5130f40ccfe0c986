#pragma once

#include "lib/edit/value_reader.h"

namespace pt2kit {

/// Replaces runs of equal length: rows, or single elements.
class ScatterEdit final : public Edit {
 public:
  /// `ids` counts in runs of `run_length` elements. Fails on an id that repeats or is not below `id_limit`.
  ScatterEdit(const Tensor& ids, int64_t id_limit, int64_t run_length, ValueReader values);

  void apply(Range range, std::byte* values, EditTally& tally) const override;
  void apply_to(StagedTile& staged, Range range, Outcome& outcome) const override;
  void apply_to_partial(StagedTile& staged, Range range, Outcome& outcome) const override;
  bool wants_whole_chunks() const override { return false; }
  std::optional<std::vector<Range>> touched(int64_t gap) const override;
  EditTally tally_before_runs() const override { return tally_before_runs_; }

 private:
  void bring_values_to_host();
  /// The sorted ids whose runs overlap `range`.
  std::span<const int64_t> ids_within(Range range) const;
  /// The values that fall in `range`, as a range for `read_sorted`. At least one value must fall there.
  Range values_within(Range range) const;
  /// Reads a range of the values as if their runs were in the order of the sorted ids.
  void read_sorted(Range range, std::byte* out, EditTally& tally) const;

  std::vector<int64_t> ids_;        // Sorted.
  std::vector<int64_t> positions_;  // The position of each sorted id in the delta. Empty if the delta was sorted.
  int64_t run_length_;
  ValueReader values_;
  EditTally tally_before_runs_;
};

}  // namespace pt2kit
