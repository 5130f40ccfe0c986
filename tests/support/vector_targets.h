#pragma once

#include "formats/numeric/vector_kernels.h"
#include "tests/support/check.h"

namespace pt2kit::test {

/// Runs a test with the kernels of each instruction set that this processor has.
template <typename Test>
void on_each_vector_target(const Test& test) {
  for (const VectorKernels& kernels : supported_kernels()) {
    INFO(std::string(kernels.target));
    vector_kernels() = kernels;
    test();
  }
  vector_kernels() = supported_kernels().front();
}

}  // namespace pt2kit::test
