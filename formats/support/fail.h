#pragma once

#include <fmt/core.h>

#include <cstdint>
#include <string>
#include <utility>
#include <vector>

#include "pt2kit/error.h"

namespace pt2kit {

template <typename... Args>
[[noreturn]] void fail(fmt::format_string<Args...> format, Args&&... args) {
  throw Error(fmt::format(format, std::forward<Args>(args)...));
}

/// Fails with `action`, `name` and the text of errno.
[[noreturn]] void fail_errno(std::string_view action, std::string_view name);

/// Runs `work` and puts `context` in front of the message of an Error that it throws.
template <typename Work>
auto in_context(std::string_view context, Work&& work) {
  try {
    return work();
  } catch (const Error& error) {
    fail("{}: {}", context, error.what());
  }
}

/// Collects faults, so that one refusal lists every name at fault.
class Faults {
 public:
  template <typename... Args>
  void add(fmt::format_string<Args...> format, Args&&... args) {
    lines_.push_back(fmt::format(format, std::forward<Args>(args)...));
  }
  /// Adds advice, which is printed once after the faults and is no fault itself.
  void advise(std::string advice);
  bool empty() const { return lines_.empty(); }
  void refuse_if_any(std::string_view headline) const;

 private:
  std::vector<std::string> lines_;
  std::vector<std::string> advice_;
};

template <typename T>
T checked_add(T a, T b) {
  T sum{};
  if (__builtin_add_overflow(a, b, &sum)) fail("a size overflows 64 bits ({} + {})", a, b);
  return sum;
}

template <typename T>
T checked_multiply(T a, T b) {
  T product{};
  if (__builtin_mul_overflow(a, b, &product)) fail("a size overflows 64 bits ({} * {})", a, b);
  return product;
}

template <typename T>
constexpr T divide_up(T value, T divisor) {
  return value / divisor + (value % divisor != 0 ? 1 : 0);
}

template <typename T>
constexpr T round_up(T value, T multiple) {
  return divide_up(value, multiple) * multiple;
}

}  // namespace pt2kit
