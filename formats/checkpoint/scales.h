#pragma once

#include <unordered_set>

#include "formats/tensor/tensor.h"

namespace pt2kit {

using NameSet = std::unordered_set<std::string>;

NameSet names_in(const TensorSet& set);

/// Which of `names` is the scale of the tensor `name`, or "".
std::string find_scale(const std::string& name, const NameSet& names);

/// Fills in the `scale` of each tensor.
void note_scales(TensorSet& set);

/// Whether a cast between these would be wrong for a tensor that has a scale.
bool cast_needs_scale(DType from, DType to);

}  // namespace pt2kit
