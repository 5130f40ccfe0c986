#pragma once

#include "lib/extract/output_tensor.h"
#include "lib/plan/plan.h"
#include "pt2kit/externalize.h"

namespace pt2kit {

/// Turns the chosen weights into placeholders, and returns the weights that leave the archive for `options.to`. Without
/// that option the weights keep their views, which the sink moves among the xl weights.
std::vector<OutputTensor> plan_externalize(Plan& plan, const ExternalizeOptions& options);

}  // namespace pt2kit
