#pragma once

#include "formats/checkpoint/tensor_set.h"
#include "pt2kit/changes.h"

namespace pt2kit {

/// One name, on either side or both.
struct TensorPair {
  std::string name;
  const NamedTensor* old_side = nullptr;
  const NamedTensor* new_side = nullptr;
};

/// Matches the new side's names to the old, and pairs the selected tensors: the old side's in order, then the tensors
/// that were added.
std::vector<TensorPair> pair_tensors(const TensorSet& old_set, const TensorSet& new_set, const NameRules& rules,
                                     std::vector<std::string>& notes);

}  // namespace pt2kit
