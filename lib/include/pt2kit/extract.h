#pragma once

#include "pt2kit/changes.h"
#include "pt2kit/error.h"
#include "pt2kit/execution.h"
#include "pt2kit/shard.h"

namespace pt2kit {

struct ExtractOptions : ValueRules {
  std::string model;
  /// Selection goes by the names in the source, and renaming gives the names in the output.
  NameRules names;
  /// Casts floating tensors of one or more dimensions. Empty keeps every dtype.
  std::string dtype;
  /// Splits "NAME.safetensors" into numbered files, with an index. Only a single tensor can exceed this size. 0
  /// writes one file.
  uint64_t max_shard_bytes = 0;
  /// Writes this rank's rows as `torch.distributed.checkpoint` does. Rank 0 also writes all other tensors.
  Shard shard;
  /// Writes each quantized weight as its values, under its float name.
  bool dequantize = false;
  /// Writes only the config, the tokenizer and the other files of a model's folder.
  bool no_weights = false;
};

/// Writes the tensors of an archive or a checkpoint as safetensors. `output` may be a folder that exists.
PT2KIT_API ChangeReport extract(const std::filesystem::path& source, const std::filesystem::path& output,
                                const ExtractOptions& options = {}, const Execution& execution = {});

}  // namespace pt2kit
