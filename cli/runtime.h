#pragma once

namespace pt2 {

/// Restarts the process with the C++ runtime that libtorch needs. Returns only if the process has that runtime already,
/// or has tried to get it.
void restart_with_runtime(char** arguments);

}  // namespace pt2
