#pragma once

#include "lib/edit/staged_tile.h"
#include "lib/edit/value_reader.h"

namespace pt2kit {

/// Replaces a whole tensor.
class ReplaceEdit final : public Edit {
 public:
  explicit ReplaceEdit(ValueReader values) : values_(std::move(values)) {}

  void apply(Range range, std::byte* values, EditTally& tally) const override { values_.read(range, values, tally); }
  void apply_to(StagedTile& staged, Range /*range*/, Outcome& outcome) const override {
    staged.replace(values_.source, [&outcome](const CastTally& cast) { outcome.add({.cast = cast}); });
  }
  // Short ranges would multiply the reads of a file or a GPU.
  bool wants_whole_chunks() const override { return values_.source.memory() == nullptr; }
  bool overwrites_all() const override { return true; }
  const ValueReader* replacement() const override { return &values_; }

  bool same_as(const Edit& other) const override {
    const auto* replace = dynamic_cast<const ReplaceEdit*>(&other);
    return replace != nullptr && values_.source.is_alias_of(replace->values_.source);
  }

  std::shared_ptr<const Edit> permuted(const std::vector<size_t>& order) const override {
    return std::make_shared<ReplaceEdit>(ValueReader{values_.source.permuted(order), values_.dtype});
  }

 private:
  ValueReader values_;
};

}  // namespace pt2kit
