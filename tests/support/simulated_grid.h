#pragma once

#include "gpu/kernels/kernel.h"

namespace pt2kit::test {

/// Runs a kernel's own body on the CPU, one thread at a time. Blocks and the threads of each phase take their turns in
/// a shuffled order, and shared memory starts poisoned, so a missing barrier gives wrong results.
void run_grid(const Kernel& kernel, uint32_t blocks);

}  // namespace pt2kit::test
