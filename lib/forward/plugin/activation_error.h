#pragma once

#include "model.h"

namespace pt2kit::plugin {

/// The norm of the difference, divided by the norm of the reference. Elements that both tensors mask, or where both
/// hold the same infinity or a NaN, do not count. For integers the error is the share of the elements that differ.
double activation_error(const at::Tensor& found, const at::Tensor& reference);

/// The larger of two errors, where a NaN is larger than any number.
double worse_error(double a, double b);

}  // namespace pt2kit::plugin
