#pragma once

#include "pt2kit/changes.h"
#include "pt2kit/error.h"
#include "pt2kit/execution.h"

namespace pt2kit {

struct DeltaOptions : ValueRules {
  std::string model;
  NameRules names;
  bool ignore_unknown = false;
  /// The version to record for the result, whatever the deltas name.
  std::string version = {};
  /// Takes each delta, which must be packed, from its result to its base.
  bool reverse = false;
  /// Where to write the packed delta that undoes the given deltas.
  std::filesystem::path save_undo = {};
  /// Makes the commit read the tensors itself, so that nothing is staged. This applies only to a resident model on the
  /// CPU, with deltas that are all `LentTensors` on the CPU. The tensors must then stay valid and unchanged until the
  /// commit is done.
  bool no_staging = false;
  /// Refuses a tensor if the norm of its change, divided by the norm of its old values, exceeds this limit.
  std::optional<double> max_change = {};
};

using DeltaPaths = std::vector<std::filesystem::path>;

// In the next functions, `archive` may also be a safetensors file, or a folder of safetensors files.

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
