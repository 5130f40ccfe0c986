#pragma once

// What the functions of the C interface share.

#include <cstring>
#include <tuple>
#include "formats/support/fail.h"
#include "lib/commands/report_json.h"
#include "lib/commands/request.h"
#include "pt2kit/pt2kit.h"

namespace pt2kit::c_calls {

inline thread_local std::optional<Error> last_error;

/// No exception may cross into C.
template <typename Work, typename Result = decltype(std::declval<Work>()())>
Result or_failure(const Work& work, Result failure = {}) noexcept {
  try {
    std::ignore = last_error.has_value();  // The first use on a thread needs memory, which the work may use up.
    return work();
  } catch (const std::exception&) {
    last_error = current_error();
    return failure;
  }
}

template <typename T>
T* not_null(T* argument) {
  if (argument == nullptr) fail_usage("an argument is NULL");
  return argument;
}

/// Reports to a C function, which may cancel the work.
struct WatchedExecution {
  WatchedExecution(pt2kit_progress progress, void* context) {
    if (progress == nullptr) return;
    execution.on_progress = [this, progress, context](uint64_t done, uint64_t total) {
      if (!is_cancelled && progress(context, done, total) != 0) is_cancelled = true;
    };
  }

  std::atomic<bool> is_cancelled = false;
  Execution execution{.cancel = &is_cancelled};
};

/// A copy of a text, which the caller gives to free().
inline char* c_text(const std::string& text) {
  char* copy = strdup(text.c_str());
  return copy != nullptr ? copy : throw std::bad_alloc();
}

inline char* report_text(std::string_view command, const Request& request) {
  return c_text(document_text(command, request.json()));
}

}  // namespace pt2kit::c_calls
