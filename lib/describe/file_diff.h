#pragma once

#include "lib/open/operation.h"
#include "pt2kit/diff.h"

namespace pt2kit {

/// Compares the files of two folders that both have more than weights. `--only` chooses tensors, so it leaves every
/// file out. The names of the files that `--exclude` leaves out are added to `excluded`.
std::vector<FileDifference> file_differences(Operation& operation, const TensorSet& before, const TensorSet& after,
                                             const NameRules& rules, std::vector<std::string>& excluded);

}  // namespace pt2kit
