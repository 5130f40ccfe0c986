#include "formats/support/clock.h"

#include <cstdlib>
#include <ctime>

namespace pt2kit {

std::optional<Time> parse_time(const std::string& text) {
  std::tm fields{};
  const char* rest = strptime(text.c_str(), "%Y-%m-%dT%H:%M:%S", &fields);
  if (rest == nullptr) return std::nullopt;
  Time fraction = 0;
  if (*rest == '.') {
    ++rest;
    for (Time unit = 100; *rest >= '0' && *rest <= '9'; unit /= 10, ++rest) fraction += (*rest - '0') * unit;
  }
  std::tm zone{};
  rest = strptime(rest, "%z", &zone);
  if (rest == nullptr || *rest != '\0') return std::nullopt;
  return (timegm(&fields) - zone.tm_gmtoff) * 1000 + fraction;
}

}  // namespace pt2kit
