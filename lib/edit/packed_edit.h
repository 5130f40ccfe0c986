#pragma once

#include "formats/packed/packed_delta.h"
#include "formats/packed/steps.h"
#include "lib/edit/edit.h"

namespace pt2kit {

/// One tensor of a packed delta. It changes a chunk only if that has the hash of the base.
class PackedEdit final : public Edit {
 public:
  PackedEdit(std::shared_ptr<const PackedDelta> delta, const PackedTensor& tensor)
      : delta_(std::move(delta)), tensor_(tensor) {}

  void apply(Range range, std::byte* values, EditTally& tally) const override;
  void apply_to(Draft& draft, Range range, Outcome& outcome) const override;
  bool same_as(const Edit& other) const override;

 private:
  std::span<const PackedChunk> records_of(Range range) const;

  EditTally judge(const StepTally& steps) const;

  std::shared_ptr<const PackedDelta> delta_;
  const PackedTensor& tensor_;
};

}  // namespace pt2kit
