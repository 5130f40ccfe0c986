#pragma once

#include <functional>
#include <optional>

#include "pt2kit/error.h"

namespace pt2kit::test {

/// Runs `work` while every `new` of this thread fails after the first `allowed`. Returns the kind of its Error, if any.
std::optional<ErrorKind> with_allocations_limited(int64_t allowed, const std::function<void()>& work);

}  // namespace pt2kit::test
