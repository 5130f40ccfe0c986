#pragma once

#include "formats/io/input_files.h"
#include "formats/torch/torch_file.h"

namespace pt2kit {

struct CheckpointOptions {
  Reading reading;
  /// The keys, joined by dots, of the state dict inside a `torch.save` file. Needed only if it holds several.
  std::string key = {};
};

/// Describes safetensors, a `torch.save` file, an index of shards, or a folder of these. Content decides, not the
/// extension.
TensorSet open_checkpoint(const Path& path, const CheckpointOptions& options);

/// The safetensors metadata in which `torch.distributed.checkpoint` says where each piece of a tensor belongs.
inline const std::string kShardingKey = "DCP_SHARDING_INFO";
/// Ours beside it, with each tensor's whole shape, so that a missing last shard is noticed.
inline const std::string kWholeShapesKey = "pt2kit.whole_shapes";

/// One safetensors or `torch.save` file.
TensorSet open_checkpoint_file(const Bytes& file, const CheckpointOptions& options);

/// Finds the state dict in a `torch.save` file, which may nest it beside optimizer state.
TensorSet read_state_dict(const TorchFile& torch, const std::string& key);

/// What to read of a checkpoint's folder: its index, or else its weight files. Empty if it has neither.
std::vector<Path> checkpoint_files(const Path& folder);

/// The index decides which shard holds each tensor, since others may hold stale copies.
TensorSet read_shard_index(const ByteSource& index, const CheckpointOptions& options);

/// Joins files that have no index. A name may repeat only as the pieces of a distributed checkpoint.
TensorSet join_shards(const std::vector<Path>& files, const CheckpointOptions& options);

}  // namespace pt2kit
