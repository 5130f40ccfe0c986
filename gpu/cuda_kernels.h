#pragma once

#include <array>

#include "gpu/kernels/kernel.h"

namespace pt2kit {

/// What CUDA knows each kernel by, in the order of `Kernel`. Each takes its body as its one argument.
using KernelEntries = std::array<const void*, std::variant_size_v<Kernel>>;
const KernelEntries& kernel_entries();

}  // namespace pt2kit
