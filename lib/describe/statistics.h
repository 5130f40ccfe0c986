#pragma once

#include "formats/numeric/summary.h"
#include "formats/support/job.h"
#include "formats/tensor/tensor.h"
#include "pt2kit/inspect.h"

namespace pt2kit {

/// The figures that users see, from a summary of the components of a `dtype` tensor.
TensorStats stats_of(const Summary& summary, DType dtype);

/// Reads tensors that are not empty, on all threads. The result does not depend on the number of threads.
std::vector<TensorStats> compute_stats(const std::vector<Tensor>& tensors, Job& job);

}  // namespace pt2kit
