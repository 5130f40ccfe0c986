#pragma once

#include "lib/extract/output_tensor.h"
#include "lib/logical/quantized_weight.h"
#include "lib/match/name_matcher.h"

namespace pt2kit {

/// The parts of a set's quantized weights, when they are written as they are. A rule that speaks of a weight takes its
/// parts along.
class ExtractedParts {
 public:
  /// `set` must outlive it.
  explicit ExtractedParts(const TensorSet& set);

  bool has(const std::string& name) const { return weights_.contains(name); }
  bool is_selected(const NamedTensor& item, const NameRules& rules) const;
  std::string rename(const std::string& name, const NameMatcher& matcher) const;
  /// Only the names of the set, and those of its weights.
  TensorSet with_float_names() const;
  /// What says that some of the written tensors are the parts of one of torchao's.
  Metadata descriptions(const std::vector<OutputTensor>& tensors, const NameMatcher& matcher) const;

 private:
  const TensorSet& set_;
  std::unordered_map<std::string, std::shared_ptr<const QuantizedWeight>> weights_;  // By the name of each part.
};

}  // namespace pt2kit
