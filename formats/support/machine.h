#pragma once

// Facts that Linux gives about the machine and this process.

#include <cstdint>
#include <optional>
#include <string>

namespace pt2kit {

/// An environment variable, or nothing if it is unset or empty.
std::optional<std::string> environment(const char* name);

/// Replaces a leading "~/" with the home folder.
std::string with_home(const std::string& path);

std::string cpu_model();
/// The processor's features as /proc/cpuinfo lists them, with spaces between.
std::string cpu_features();
double cpu_megahertz();
uint64_t total_memory_bytes();
/// The memory that can be allocated without swapping or passing the container's limit.
uint64_t available_memory_bytes();

/// The most resident memory since `reset_peak_memory`, or since the process began.
uint64_t peak_memory_bytes();
void reset_peak_memory();

}  // namespace pt2kit
