#include "formats/support/fail.h"

#include <algorithm>
#include <cerrno>
#include <system_error>

namespace pt2kit {

void fail_errno(std::string_view action, std::string_view name) {
  const int code = errno;
  fail("cannot {} {}: {}", action, name, std::generic_category().message(code));
}

void Faults::advise(std::string advice) {
  if (std::ranges::find(advice_, advice) == advice_.end()) advice_.push_back(std::move(advice));
}

void Faults::refuse_if_any(std::string_view headline) const {
  if (lines_.empty()) return;
  std::string message = std::string(headline) + ":";
  for (const std::string& line : lines_) message += "\n  " + printable(line);
  for (const std::string& line : advice_) message += "\n" + printable(line);
  throw Error(message);
}

}  // namespace pt2kit
