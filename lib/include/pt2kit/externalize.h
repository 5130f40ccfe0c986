#pragma once

#include <optional>

#include "pt2kit/changes.h"
#include "pt2kit/error.h"
#include "pt2kit/execution.h"

namespace pt2kit {

struct ExternalizeOptions : ValueRules {
  std::string model;
  /// A tensor moves if it has this many bytes or matches a glob. If neither is given, the size is 16 MiB.
  std::optional<uint64_t> min_bytes;
  std::vector<std::string> match;
  /// A safetensors file to move the tensors to, instead of the archive's xl folder.
  std::filesystem::path to;
};

/// Writes the archive with the chosen tensors turned into placeholders. Tensors that share storage move together.
PT2KIT_API ChangeReport externalize(const std::filesystem::path& archive, const std::filesystem::path& output,
                                    const ExternalizeOptions& options = {}, const Execution& execution = {});

}  // namespace pt2kit
