#pragma once

// A zip as flat text, so that a mutation meets no CRC or offset. Each entry is "\n@@NAME\n" and its content, and the
// name "OUTER!INNER" is an entry of a nested zip.

#include <filesystem>
#include <string>
#include <string_view>
#include <vector>

namespace pt2kit::test {

inline constexpr std::string_view kBundleMagic = "\n@@";

std::string bundle_entry(std::string_view name, std::string_view content);
/// Pairs of a name and its content.
std::vector<std::pair<std::string, std::string>> entries_of_bundle(std::string_view bundle);
std::string bundle_of_folder(const std::filesystem::path& folder);
std::string bundle_of_zip(const std::string& zip);
std::string zip_of_bundle(std::string_view bundle);

}  // namespace pt2kit::test
