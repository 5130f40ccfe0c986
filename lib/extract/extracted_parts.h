#pragma once

#include "lib/extract/output_tensor.h"
#include "lib/logical/quantized_weight.h"
#include "lib/match/name_matcher.h"

namespace pt2kit {

/// The parts of a set's quantized weights, when they are written as they are. A rule that names a weight applies to its
/// parts too.
class ExtractedParts {
 public:
  /// `set` must outlive this object.
  explicit ExtractedParts(const TensorSet& set);

  bool has(const std::string& name) const { return weights_.contains(name); }
  bool is_selected(const NamedTensor& item, const NameRules& rules) const;
  std::string rename(const std::string& name, const NameMatcher& matcher) const;
  /// A set of names with no values: the set's own names, and the names of its quantized weights.
  TensorSet with_float_names() const;
  /// The metadata that tells torchao which of the written tensors are parts of its own tensors.
  Metadata descriptions(const std::vector<OutputTensor>& tensors, const NameMatcher& matcher) const;

 private:
  const TensorSet& set_;
  /// Each quantized weight, by the name of each of its parts.
  std::unordered_map<std::string, std::shared_ptr<const QuantizedWeight>> weights_;
};

}  // namespace pt2kit
