#include "formats/support/machine.h"

#include <algorithm>
#include <cstdlib>
#include <fstream>

namespace pt2kit {
namespace {

/// The rest of the first line that begins with `key`, or "".
std::string field_of(const std::string& file, std::string_view key) {
  std::ifstream in(file);
  for (std::string line; std::getline(in, line);) {
    if (line.starts_with(key)) return line.substr(std::min(line.find_first_not_of(": \t", key.size()), line.size()));
  }
  return {};
}

uint64_t number_of(const std::string& file, std::string_view key) {
  return std::strtoull(field_of(file, key).c_str(), nullptr, 10);
}

/// The memory that a control group may still take, counting its file cache as free.
uint64_t group_headroom(const std::string& folder, const char* limit_file, const char* usage_file,
                        std::string_view prefix) {
  const uint64_t limit = number_of(folder + limit_file, "");
  if (limit == 0) return UINT64_MAX;
  const std::string stat = folder + "/memory.stat";
  const uint64_t cache =
      number_of(stat, std::string(prefix) + "inactive_file") + number_of(stat, std::string(prefix) + "active_file");
  const uint64_t usage = number_of(folder + usage_file, "");
  return limit - std::min(limit, usage - std::min(usage, cache));
}

}  // namespace

std::string cpu_model() {
  const std::string model = field_of("/proc/cpuinfo", "model name");
  return model.empty() ? "CPU part " + field_of("/proc/cpuinfo", "CPU part") : model;
}

std::string cpu_features() {
  return field_of("/proc/cpuinfo", "flags") + field_of("/proc/cpuinfo", "Features") +
         field_of("/proc/cpuinfo", "features");
}

double cpu_megahertz() { return static_cast<double>(number_of("/proc/cpuinfo", "cpu MHz")); }

uint64_t total_memory_bytes() { return number_of("/proc/meminfo", "MemTotal") * 1024; }

uint64_t available_memory_bytes() {
  const uint64_t machine = number_of("/proc/meminfo", "MemAvailable") * 1024;
  return std::min(
      {machine == 0 ? UINT64_MAX : machine,
       group_headroom("/sys/fs/cgroup" + field_of("/proc/self/cgroup", "0::"), "/memory.max", "/memory.current", ""),
       group_headroom("/sys/fs/cgroup/memory", "/memory.limit_in_bytes", "/memory.usage_in_bytes", "total_")});
}

uint64_t peak_memory_bytes() { return number_of("/proc/self/status", "VmHWM") * 1024; }

void reset_peak_memory() { std::ofstream("/proc/self/clear_refs") << "5"; }

std::optional<std::string> environment(const char* name) {
  const char* value = secure_getenv(name);
  return value == nullptr || *value == '\0' ? std::nullopt : std::optional<std::string>(value);
}

std::string with_home(const std::string& path) {
  return path.starts_with("~/") ? environment("HOME").value_or("") + path.substr(1) : path;
}

}  // namespace pt2kit
