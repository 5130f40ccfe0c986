#pragma once

#include <cstdint>
#include <memory>
#include <stdexcept>
#include <string>
#include <string_view>
#include <vector>

#define PT2KIT_API __attribute__((visibility("default")))

namespace pt2kit {

/// The kinds of error. pt2(1) says what each kind means.
enum class ErrorKind : uint8_t {
  usage,
  not_found,
  invalid,
  damaged,
  refused,
  wrong_base,
  conflict,
  io,
  device,
  out_of_memory,
  cancelled,
  broken,
};

/// The enumerator's name, as the command's JSON, C and Python give it.
PT2KIT_API const char* name_of(ErrorKind kind) noexcept;

/// Any failure of pt2kit. No output was created or changed, unless its kind is `broken`.
class PT2KIT_API Error : public std::runtime_error {
 public:
  Error(ErrorKind kind, const std::string& message, std::vector<std::string> faults = {});

  ErrorKind kind() const noexcept { return kind_; }
  /// Each thing at fault, if the message lists some.
  const std::vector<std::string>& faults() const noexcept;

 private:
  ErrorKind kind_;
  /// The list is shared, because copying an exception must not fail.
  std::shared_ptr<const std::vector<std::string>> faults_;
};

/// Escapes control characters, direction overrides and invalid UTF-8, so that a name from a file is safe to print.
PT2KIT_API std::string printable(std::string_view text);
/// A path or a URL without any password or query, which may be a secret.
PT2KIT_API std::string shown_location(const std::string& location);

}  // namespace pt2kit
