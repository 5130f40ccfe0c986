#pragma once

#include "lib/edit/value_reader.h"

namespace pt2kit {

/// Replaces a part of a quantized weight with values that are encoded as they are read. The encoding is done on the
/// host and in row-major order, so a GPU gets the codes and never the floats.
class CodesEdit final : public Edit {
 public:
  /// If `ranges` are given, only they are replaced. They must be sorted and must not overlap.
  CodesEdit(ValueReader values, std::optional<std::vector<Range>> ranges, bool holds_codes)
      : values_(std::move(values)), ranges_(std::move(ranges)), holds_codes_(holds_codes) {}

  void apply(Range range, std::byte* values, EditTally& tally) const override;
  bool is_by_product() const override { return !holds_codes_; }
  bool wants_whole_chunks() const override { return !ranges_; }
  bool overwrites_all() const override { return !ranges_; }
  std::optional<std::vector<Range>> touched(int64_t /*gap*/) const override { return ranges_; }

 private:
  ValueReader values_;
  std::optional<std::vector<Range>> ranges_;
  bool holds_codes_;
};

}  // namespace pt2kit
