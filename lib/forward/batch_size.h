#pragma once

#include <vector>
#include "lib/forward/forward_inputs.h"

namespace pt2kit {

/// Repeats the samples of a model's inputs until there are `rows`. The samples of an embedding bag are its bags.
void set_batch_size(std::vector<HostTensor>& tensors, const Model& model, int64_t rows);

}  // namespace pt2kit
