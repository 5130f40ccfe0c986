#pragma once

#include "pt2kit/inspect.h"
#include "tests/support/files.h"

namespace pt2kit::test {

// What the fuzz targets share.

inline const Execution kSerial{1, {}, nullptr};
// A few bytes may rightly describe gigabytes of work, which would only look like a hang.
constexpr uint64_t kLargestJobBytes = 1 << 20;

Path scratch(const std::string& name);
Path saved_as(const std::string& name, std::string_view content);

using Mend = std::function<void(const std::string& name, std::string& content)>;
/// Writes the files of a bundle into an empty folder, each as `mend` leaves it.
Path folder_of_bundle(std::string_view bundle, const Mend& mend = {});

template <typename Work>
bool succeeds(const Work& work) {
  return error_of(work) == "no error";
}

void require(bool condition, const char* promise);
bool is_small(const InspectReport& report);
/// Runs the commands that take any source.
bool read_as_source(const Path& path, InspectReport& report);

/// Makes the size and the CRCs of a journal right, as man/pt2-formats.5.md lays them out.
std::string with_mended_crcs(std::string journal);

}  // namespace pt2kit::test
