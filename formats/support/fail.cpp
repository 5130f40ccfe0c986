#include "formats/support/fail.h"

#include <algorithm>
#include <array>
#include <system_error>

#include "formats/support/text.h"

namespace pt2kit {
namespace {

const Error kOutOfMemory(ErrorKind::out_of_memory, "out of memory");  // NOLINT(bugprone-throwing-static-initialization)
const std::vector<std::string> kNoFaults;                             // For an Error that was moved from.

}  // namespace

const char* name_of(ErrorKind kind) noexcept {
  constexpr std::array kNames = {"usage",    "not_found", "invalid", "damaged",       "refused",   "wrong_base",
                                 "conflict", "io",        "device",  "out_of_memory", "cancelled", "broken"};
  return kNames[static_cast<size_t>(kind)];
}

Error::Error(ErrorKind kind, const std::string& message, std::vector<std::string> faults)
    : std::runtime_error(message),
      kind_(kind),
      faults_(std::make_shared<const std::vector<std::string>>(std::move(faults))) {}

const std::vector<std::string>& Error::faults() const noexcept { return faults_ ? *faults_ : kNoFaults; }

void fail_errno(std::string_view action, std::string_view name, int code) {
  const Failure failure = code == ENOENT || code == ENOTDIR ? fail_not_found
                          : code == ENOMEM                  ? fail_out_of_memory
                                                            : fail_io;
  failure("cannot {} {}: {}", action, name, std::generic_category().message(code));
}

Error current_error() noexcept {
  try {
    try {
      throw;
    } catch (const Error& error) {
      return error;
    } catch (const std::bad_alloc&) {
      return kOutOfMemory;
    } catch (const std::system_error& error) {
      return {ErrorKind::io, error.what()};
    } catch (const std::exception& error) {
      return {ErrorKind::invalid, error.what()};
    }
  } catch (const std::bad_alloc&) {
    return kOutOfMemory;
  }
}

void Faults::add_error(std::string_view subject, const Error& error, std::string_view source) {
  if (error.kind() != ErrorKind::refused) kind_ = error.kind();
  add("{}: {}{}", subject, error.what(), source.empty() ? "" : fmt::format(" (from {})", source));
}

bool Faults::allows(Check check) const { return std::ranges::count(allowed_, name_of(check)) > 0; }

void Faults::add(const Doubt& doubt) {
  if (allows(doubt.check)) return;
  add("{}", doubt.problem);
  if (!doubt.remedy.empty()) advise(doubt.remedy);
  failed_checks_.insert(doubt.check);
}

void Faults::suggest(const std::vector<std::string>& flags) {
  for (const std::string& flag : flags) {
    if (std::ranges::count(flags_, flag) == 0) flags_.push_back(flag);
  }
}

void Faults::advise(std::string advice) {
  if (std::ranges::find(advice_, advice) == advice_.end()) advice_.push_back(std::move(advice));
}

void Faults::refuse_if_any(std::string_view headline) const {
  if (lines_.empty()) return;
  std::string message = std::string(headline) + ":";
  for (const std::string& line : lines_) message += "\n  " + line;
  for (const std::string& line : advice_) message += "\n" + printable(line);
  for (const Check check : failed_checks_) message += "\n" + allow_advice(check);
  if (!flags_.empty())
    message +=
        "\nGoing by names and shapes, these flags would help (check them first):\n  " + printable(join(flags_, " "));
  throw Error(kind_, message, lines_);
}

}  // namespace pt2kit
