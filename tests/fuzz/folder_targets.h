#pragma once

#include <string_view>

namespace pt2kit::test {

// The input of each is a folder, as a bundle.

bool fuzz_distcp(std::string_view input);
bool fuzz_xor(std::string_view input);
bool fuzz_channel(std::string_view input);
bool fuzz_replica(std::string_view input);
/// A checkpoint with its version file, or with the journal of an interrupted update.
bool fuzz_shards(std::string_view input);

}  // namespace pt2kit::test
