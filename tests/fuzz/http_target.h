#pragma once

#include <string_view>

namespace pt2kit::test {

/// The input is a letter that chooses a kind of store, and a bundle of the replies that a server on loopback gives in
/// turn.
bool fuzz_http(std::string_view input);

}  // namespace pt2kit::test
