#pragma once

#include "pt2kit/changes.h"
#include "pt2kit/inspect.h"

namespace pt2kit {

struct MakeDeltaOptions : ValueRules {
  std::string model;
  NameRules names;
  /// An archive or a checkpoint whose dtypes both sides are cast to. Without it, the new side is cast to the old side's
  /// dtypes.
  std::filesystem::path like;
  std::string base_version;
  std::string version;
};

struct MakeDeltaReport {
  DeltaInfo delta;
  uint64_t bytes_written = 0;
  uint64_t weight_bytes = 0;  // The size of the tensors that the delta covers.
  std::vector<std::string> warnings;
  /// What quantizing did to the new side.
  std::vector<TensorChange> quantized = {};
};

/// Writes a packed delta that turns the old weights into the new, bit for bit, and applies to nothing else.
PT2KIT_API MakeDeltaReport make_delta(const std::filesystem::path& old_path, const std::filesystem::path& new_path,
                                      const std::filesystem::path& output, const MakeDeltaOptions& options = {},
                                      const Execution& execution = {});

}  // namespace pt2kit
