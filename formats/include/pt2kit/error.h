#pragma once

#include <stdexcept>
#include <string>
#include <string_view>

#define PT2KIT_API __attribute__((visibility("default")))

namespace pt2kit {

/// Bad input, a refusal, failed I/O or a cancellation. No output was created or changed, unless the message
/// says that a commit to a resident model failed halfway.
class PT2KIT_API Error : public std::runtime_error {
 public:
  using std::runtime_error::runtime_error;
};

/// Escapes control characters, direction overrides and invalid UTF-8, so that a name from a file is safe to print.
PT2KIT_API std::string printable(std::string_view text);

}  // namespace pt2kit
