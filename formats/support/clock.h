#pragma once

#include <fmt/chrono.h>
#include <chrono>
#include <cstdint>
#include <optional>
#include <string>

namespace pt2kit {

/// Milliseconds since 1970.
using Time = int64_t;

inline Time time_now() {
  return std::chrono::duration_cast<std::chrono::milliseconds>(std::chrono::system_clock::now().time_since_epoch())
      .count();
}

/// A time as text, such as "2026-01-31T12:00:00.000Z".
inline std::string time_text(Time time) {
  return fmt::format("{:%FT%T}.{:03}Z", fmt::gmtime(time / 1000), time % 1000);
}

/// Reads RFC 3339, with any fraction and offset.
std::optional<Time> parse_time(const std::string& text);

}  // namespace pt2kit
