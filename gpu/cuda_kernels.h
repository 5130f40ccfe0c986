#pragma once

#include <array>

#include "gpu/kernels/kernel.h"

namespace pt2kit {

/// The address by which CUDA knows each kernel, in the order of `Kernel`. Each kernel takes its body as its one
/// argument.
using KernelEntries = std::array<const void*, std::variant_size_v<Kernel>>;
const KernelEntries& kernel_entries();

}  // namespace pt2kit
