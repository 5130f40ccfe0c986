#pragma once

#include "formats/io/file.h"
#include "formats/support/job.h"
#include "lib/match/tensor_pairs.h"
#include "pt2kit/diff.h"
#include "pt2kit/run.h"

namespace pt2kit {

// Each page is one HTML file with no script and no outside reference, whose size does not grow with the model.

/// This page reads the tensors that moved most again, for their histograms.
std::string diff_page(const Path& old_path, const Path& new_path, const std::vector<TensorPair>& pairs,
                      const DiffReport& report, const Job& job);
std::string inspect_page(const Path& path, const InspectReport& report);
std::string run_page(const Path& archive, const RunOptions& options, const RunReport& report);

}  // namespace pt2kit
