#pragma once

#include <doctest/doctest.h>

#include "tests/support/files.h"

namespace pt2kit::test {

inline void check_mentions(const std::string& message, const std::string& words) {
  CHECK_MESSAGE(message.find(words) != std::string::npos, message);
}

/// "KIND: MESSAGE" for the Error that `work` throws, or "no error".
template <typename Work>
std::string kind_and_error_of(const Work& work) {
  try {
    work();
  } catch (const Error& error) {
    return fmt::format("{}: {}", name_of(error.kind()), error.what());
  }
  return "no error";
}

inline void check_kind(const std::string& failure, const std::string& kind, const std::string& words) {
  CHECK_MESSAGE(failure.starts_with(kind + ": "), failure);
  check_mentions(failure, words);
}

}  // namespace pt2kit::test

#define CHECK_FAILS_AS(expression, kind, words) \
  ::pt2kit::test::check_kind(::pt2kit::test::kind_and_error_of([&] { static_cast<void>(expression); }), #kind, words)

#define CHECK_FAILS(expression, words) \
  ::pt2kit::test::check_mentions(::pt2kit::test::error_of([&] { static_cast<void>(expression); }), words)
