#pragma once

#include <cstdint>
#include <string>

namespace pt2kit {

// Figures and names as the terminal and the pages both show them.

std::string bytes_text(uint64_t bytes);
/// A count with commas, such as "1,234,567".
std::string count_text(uint64_t count);
std::string percent_text(uint64_t part, uint64_t whole);

inline std::string module_text(const std::string& path) { return path.empty() ? "the model itself" : path; }

}  // namespace pt2kit
