#pragma once

#include "pt2kit/changes.h"
#include "pt2kit/error.h"
#include "pt2kit/execution.h"

namespace pt2kit {

struct DeltaOptions {
  std::string model;
  NameRules names;
  bool saturate = false;
  bool allow_nan = false;
  bool ignore_unknown = false;
  /// Refuses an infinity in a parameter, instead of warning of it.
  bool strict = false;
  /// Recorded as the version of the result, whatever the deltas name.
  std::string version = {};
};

using DeltaPaths = std::vector<std::filesystem::path>;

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
