#pragma once

#include "pt2kit/changes.h"
#include "pt2kit/error.h"
#include "pt2kit/execution.h"

namespace pt2kit {

struct DeltaOptions : ValueRules {
  std::string model;
  NameRules names;
  bool ignore_unknown = false;
  /// Recorded as the version of the result, whatever the deltas name.
  std::string version = {};
  /// Takes each delta, which must be packed, from its result to its base.
  bool reverse = false;
  /// Where to write the packed delta that undoes these.
  std::filesystem::path save_undo = {};
  /// For a resident model on the CPU, and deltas that are all `LentTensors` there: the commit reads the tensors itself,
  /// so nothing is staged. They must then stay valid and unchanged until it is done. It has no effect otherwise.
  bool no_staging = false;
  /// Refuses a tensor if the norm of its change, over the norm of its old values, is larger.
  std::optional<double> max_change = {};
};

using DeltaPaths = std::vector<std::filesystem::path>;

// In these, `archive` may also be a safetensors file, or a folder of them.

/// Writes the archive with the deltas applied in order, all or none. `output` may be `archive`.
PT2KIT_API ChangeReport apply_delta(const std::filesystem::path& archive, const DeltaPaths& deltas,
                                    const std::filesystem::path& output, const DeltaOptions& options = {},
                                    const Execution& execution = {});

/// Changes the archive itself, under a lock and a journal, in time that follows the size of the deltas.
PT2KIT_API ChangeReport apply_delta_in_place(const std::filesystem::path& archive, const DeltaPaths& deltas,
                                             const DeltaOptions& options = {}, const Execution& execution = {});

/// Reads, casts and checks all that `apply_delta` would, and writes nothing.
PT2KIT_API ChangeReport check_delta(const std::filesystem::path& archive, const DeltaPaths& deltas,
                                    const DeltaOptions& options = {}, const Execution& execution = {});

}  // namespace pt2kit
