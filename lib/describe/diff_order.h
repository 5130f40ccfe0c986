#pragma once

#include "pt2kit/diff.h"

namespace pt2kit {

using DifferenceOrder = std::function<bool(const TensorDifference&, const TensorDifference&)>;

/// The order that `--sort` names. A tensor whose values cannot be compared counts as having moved most.
DifferenceOrder difference_order(std::string key);

}  // namespace pt2kit
