#pragma once

namespace pt2 {

/// Returns only if this process already has the C++ runtime that libtorch needs, or has tried to get it.
void restart_with_runtime(char** arguments);

}  // namespace pt2
