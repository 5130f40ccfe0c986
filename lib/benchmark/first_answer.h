#pragma once

#include "formats/io/file.h"
#include "pt2kit/benchmark.h"

namespace pt2kit {

/// Times a new process from its start to its first answer, with `cold_files` dropped from the page cache each time.
Phase time_first_answers(const Path& archive, const BenchmarkOptions& options, const std::vector<Path>& cold_files,
                         const Execution& execution);

}  // namespace pt2kit
