#include "lib/text/figure_text.h"

#include <fmt/core.h>
#include <array>

namespace pt2kit {

std::string bytes_text(uint64_t bytes) {
  constexpr std::array<std::string_view, 6> kUnits = {"kB", "MB", "GB", "TB", "PB", "EB"};
  if (bytes < 1000) return fmt::format("{} B", bytes);
  double value = static_cast<double>(bytes) / 1000;
  size_t unit = 0;
  for (; value >= 999.5; ++unit) value /= 1000;
  return fmt::format("{:.{}f} {}", value, value < 9.995 ? 2 : value < 99.95 ? 1 : 0, kUnits[unit]);
}

std::string count_text(uint64_t count) {
  std::string text = std::to_string(count);
  for (size_t at = text.size(); at > 3; at -= 3) text.insert(at - 3, 1, ',');
  return text;
}

std::string percent_text(uint64_t part, uint64_t whole) {
  const double percent = whole == 0 ? 0 : 100 * static_cast<double>(part) / static_cast<double>(whole);
  // Rounding must not turn some into none, or most into all.
  if (part > 0 && percent < 0.01) return "<0.01%";
  return part < whole && percent > 99.9 ? ">99.9%"
                                        : fmt::format("{:.{}f}%", percent,
                                                      part == 0 || percent >= 100 ? 0
                                                      : percent < 10              ? 2
                                                                                  : 1);
}

}  // namespace pt2kit
