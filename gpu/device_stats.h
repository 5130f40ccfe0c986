#pragma once

#include "gpu/device_stream.h"
#include "gpu/memory_space.h"

namespace pt2kit {

/// The most views that one wait covers. Their tables and results must fit a stream.
constexpr size_t kSummariesAtOnce = 1024;

/// Summarizes the views with one launch for each dtype among them, and one wait.
void summarize_on_device(DeviceStream& stream, std::span<const DeviceView> views,
                         const MemorySpace::SummaryReport& report);

}  // namespace pt2kit
