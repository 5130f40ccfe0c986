#pragma once

#include "lib/match/name_conversion.h"

namespace pt2kit {

/// One name, on either side or both.
struct TensorPair {
  std::string name;
  const NamedTensor* old_side = nullptr;
  const NamedTensor* new_side = nullptr;
};

/// Matches the new side's names to the old, and pairs the selected tensors: the old side's in order, then the tensors
/// that were added. The pairs refer to `values` for the new side's tensors in another layout.
std::vector<TensorPair> pair_tensors(const TensorSet& old_set, const TensorSet& new_set, const NameRules& rules,
                                     ConvertedValues& values, std::vector<std::string>& notes,
                                     std::span<const std::string> excluded_files = {});

}  // namespace pt2kit
