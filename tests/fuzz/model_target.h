#pragma once

#include <string>
#include <string_view>
#include <vector>

namespace pt2kit::test {

/// The input is a bundle of two model folders, `old` and `new`. Says whether `old` took the weights of `new`.
bool fuzz_model(std::string_view input);

/// Folders with configs, components, adapters and version files.
std::vector<std::string> model_seeds();
/// Folders in each quantized layout, with floats to encode.
std::vector<std::string> quantized_seeds();

}  // namespace pt2kit::test
