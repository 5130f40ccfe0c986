#pragma once

#include "model.h"

namespace pt2kit::plugin {

/// The norm of the difference over that of the reference. Places that both mask, or where both hold the same infinity
/// or a NaN, do not count. For integers it is the share of the elements that differ.
double activation_error(const at::Tensor& found, const at::Tensor& reference);

/// The larger, where a NaN is larger than any number.
double worse_error(double a, double b);

}  // namespace pt2kit::plugin
