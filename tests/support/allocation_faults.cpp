#include "tests/support/allocation_faults.h"

#include <csignal>
#include <new>
#include <tuple>

namespace {

thread_local int64_t allocations_left = -1;

}  // namespace

// The test program is linked with this wrapper around operator new.
// NOLINTBEGIN(bugprone-reserved-identifier, readability-identifier-naming)
extern "C" void* __real__Znwm(size_t size);
extern "C" void* __wrap__Znwm(size_t size) {
  // nlohmann/json does not survive a failed allocation of a container's 24-byte head, or of the stack of 16-byte values
  // that its destructor builds. Allocations of those sizes never fail here.
  if (size == 24 || size % 16 == 0) return __real__Znwm(size);
  if (allocations_left == 0) throw std::bad_alloc();
  if (allocations_left > 0) --allocations_left;
  return __real__Znwm(size);
}
// NOLINTEND(bugprone-reserved-identifier, readability-identifier-naming)

namespace pt2kit::test {

std::optional<ErrorKind> with_allocations_limited(int64_t allowed, const std::function<void()>& work) {
  std::optional<ErrorKind> kind;
  std::exception_ptr other;
  // doctest's handler would run out of memory too, and so turn an abort into an exception.
  const auto handler = std::signal(SIGABRT, SIG_DFL);
  allocations_left = allowed;
  try {
    work();
  } catch (const Error& error) {
    kind = error.kind();
  } catch (...) {
    other = std::current_exception();
  }
  allocations_left = -1;
  std::ignore = std::signal(SIGABRT, handler);
  if (other) std::rethrow_exception(other);
  return kind;
}

}  // namespace pt2kit::test
