#pragma once

#include <functional>
#include "formats/tensor/tensor.h"

namespace pt2kit {

/// A row-major tensor whose values are made whenever they are read, by any number of threads at once.
Tensor computed_tensor(std::string name, DType dtype, Shape shape, std::function<void(Range, std::byte*)> make);

}  // namespace pt2kit
