#pragma once

#include <cstdint>

// Bounds on untrusted input, far above real models. man/pt2-formats.5.md lists them.
namespace pt2kit::limits {

constexpr uint64_t kSafetensorsHeaderBytes = 100'000'000;  // The format's own limit.
constexpr uint64_t kJsonBytes = uint64_t{2} << 30;
constexpr uint64_t kPickleBytes = uint64_t{256} << 20;
constexpr uint64_t kPackedTableBytes = uint64_t{256} << 20;
constexpr uint64_t kPickleValues = 10'000'000;
constexpr uint64_t kPickleSharing = 100;  // The ways to reach a value, on average.
constexpr uint64_t kNesting = 200;
constexpr uint64_t kEntries = 2'000'000;
constexpr uint64_t kTensors = 1'000'000;
constexpr uint64_t kRank = 64;
/// The elements of a view that has more elements than its storage.
constexpr int64_t kRepeatedElements = int64_t{1} << 32;
constexpr uint64_t kInflation = 1100;  // Deflate cannot exceed 1032 to 1.
constexpr uint64_t kNameBytes = 4096;
constexpr uint64_t kPatternSteps = 1'000'000;  // The backtracking steps of one search for a regular expression.

}  // namespace pt2kit::limits
