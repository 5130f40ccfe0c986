#pragma once

#include <fmt/format.h>

#include <cerrno>
#include <set>
#include <string>
#include <string_view>
#include <vector>

#include "formats/support/checks.h"
#include "pt2kit/error.h"

namespace pt2kit {

/// Throws an Error of one kind, with a formatted message.
struct Failure {
  ErrorKind kind;

  template <typename... Args>
  [[noreturn]] void operator()(fmt::format_string<Args...> format, Args&&... args) const {
    throw Error(kind, fmt::format(format, std::forward<Args>(args)...));
  }
};

inline constexpr Failure fail_usage{ErrorKind::usage};
inline constexpr Failure fail_not_found{ErrorKind::not_found};
inline constexpr Failure fail_invalid{ErrorKind::invalid};
inline constexpr Failure fail_damaged{ErrorKind::damaged};
inline constexpr Failure refuse{ErrorKind::refused};
inline constexpr Failure fail_wrong_base{ErrorKind::wrong_base};
inline constexpr Failure fail_conflict{ErrorKind::conflict};
inline constexpr Failure fail_io{ErrorKind::io};
inline constexpr Failure fail_device{ErrorKind::device};
inline constexpr Failure fail_out_of_memory{ErrorKind::out_of_memory};
inline constexpr Failure fail_cancelled{ErrorKind::cancelled};
inline constexpr Failure fail_broken{ErrorKind::broken};

/// Fails with `action`, `name` and the text of an errno, which also decides the kind.
[[noreturn]] void fail_errno(std::string_view action, std::string_view name, int code = errno);

/// The exception that is being handled, as an Error. It needs no memory to report that there is none.
Error current_error() noexcept;

/// Runs the body of a public function, so that running out of memory is an Error too.
template <typename Work>
decltype(auto) with_error_kinds(Work&& work) {
  try {
    return work();
  } catch (const std::bad_alloc&) {
    throw current_error();
  }
}

/// Runs `work` and puts `context` in front of the message of an Error that it throws.
template <typename Work>
auto in_context(std::string_view context, Work&& work) {
  try {
    return work();
  } catch (const Error& error) {
    throw Error(error.kind(), fmt::format("{}: {}", context, error.what()), error.faults());
  }
}

/// Collects faults, so that one refusal lists every name at fault.
class Faults {
 public:
  explicit Faults(ErrorKind kind = ErrorKind::refused) : kind_(kind) {}
  /// `allowed` names the checks that the user has lifted.
  explicit Faults(std::vector<std::string> allowed, ErrorKind kind = ErrorKind::refused)
      : kind_(kind), allowed_(std::move(allowed)) {}

  bool allows(Check check) const;
  /// Adds a fault and its remedy, unless the user has lifted the check. The refusal names the check.
  void add(const Doubt& doubt);

  template <typename... Args>
  void add(fmt::format_string<Args...> format, Args&&... args) {
    lines_.push_back(printable(fmt::format(format, std::forward<Args>(args)...)));
  }
  /// Adds the reason for which `subject` failed. Unless that is a mere misfit, the refusal takes its kind.
  void add_error(std::string_view subject, const Error& error, std::string_view source = {});
  /// Adds advice, which is printed once after the faults and is no fault itself.
  void advise(std::string advice);
  /// Adds flags that would help, quoted for a shell. They make the last line of the refusal.
  void suggest(const std::vector<std::string>& flags);

  bool empty() const { return lines_.empty(); }
  void refuse_if_any(std::string_view headline) const;

 private:
  ErrorKind kind_;
  std::vector<std::string> lines_;
  std::vector<std::string> advice_;
  std::vector<std::string> allowed_;
  std::set<Check> failed_checks_;
  std::vector<std::string> flags_;
};

template <typename T>
T checked_add(T a, T b) {
  T sum{};
  if (__builtin_add_overflow(a, b, &sum)) fail_invalid("a size overflows 64 bits ({} + {})", a, b);
  return sum;
}

template <typename T>
T checked_multiply(T a, T b) {
  T product{};
  if (__builtin_mul_overflow(a, b, &product)) fail_invalid("a size overflows 64 bits ({} * {})", a, b);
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
