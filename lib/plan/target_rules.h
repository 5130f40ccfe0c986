#pragma once

#include <string>
#include <string_view>
#include "lib/edit/value_reader.h"
#include "lib/logical/logical_weights.h"

namespace pt2kit {

/// Refuses a cast that no value survives, or that would ignore the tensor's `scale`, if it has one.
void check_cast(DType from, DType to, const std::string& scale, std::string_view remedy = {});

/// Decides whether and how one source's values may become a target's weights. Each check fails with the reason.
class TargetRules {
 public:
  /// `scales` are the source's scales, or null if the values are the target's own. Both arguments must outlive the
  /// rules.
  explicit TargetRules(const LogicalWeights& logical, const ScaleFinder* scales = nullptr)
      : logical_(logical), scales_(scales) {}

  const LogicalWeights& logical() const { return logical_; }
  const TensorMeta& meta_of(WeightId id) const { return logical_.target().at(id).meta; }
  /// Why a weight cannot be changed at all, or "" if it can.
  std::string why_unchangeable(WeightId id) const;
  /// Checks a cast to the weight's dtype against any scale that it has in the target.
  void check_cast_to(WeightId id, DType from) const;
  /// Checks the cast, the scales on both sides, and that the values have `shape`.
  ValueReader reader_for(WeightId id, const NamedTensor& values, const Shape& shape) const;

 private:
  void check_source_scale(WeightId id, const NamedTensor& values) const;

  const LogicalWeights& logical_;
  const ScaleFinder* scales_;
};

}  // namespace pt2kit
