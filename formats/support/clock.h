#pragma once

#include <cstdint>
#include <optional>
#include <string>

namespace pt2kit {

/// Milliseconds since 1970.
using Time = int64_t;

Time time_now();
/// A time as text, such as "2026-01-31T12:00:00.000Z".
std::string time_text(Time time);
/// Reads RFC 3339, with any fraction and offset.
std::optional<Time> parse_time(const std::string& text);

}  // namespace pt2kit
