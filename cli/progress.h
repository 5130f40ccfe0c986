#pragma once

#include <cstdint>
#include <functional>

namespace pt2 {

/// Returns a callback that draws a bar on standard error once work has lasted a moment. The callback is empty unless
/// standard error is a terminal.
std::function<void(uint64_t, uint64_t)> progress_reporter();

/// Takes the bar away, if there is one.
void clear_progress();

}  // namespace pt2
