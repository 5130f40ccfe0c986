#pragma once

#include "lib/open/operation.h"
#include "pt2kit/resident_model.h"

namespace pt2kit {

/// Refuses slices that share memory with tensors which the operation reads, since filling them would change their own
/// source. A slice that is its source's very elements is allowed if `is_only_source` says that no other source follows.
void check_apart_from_loans(const Operation& operation, const std::vector<Slice>& slices, bool is_only_source);

}  // namespace pt2kit
