#pragma once

#include "formats/checkpoint/tensor_set.h"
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
/// Like `open_checkpoint`, but without the components of a folder.
TensorSet open_one_model(const Path& path, const CheckpointOptions& options);

/// The safetensors metadata in which `torch.distributed.checkpoint` says where each piece of a tensor belongs.
inline const std::string kShardingKey = "DCP_SHARDING_INFO";
/// pt2kit's metadata beside that key. It gives each tensor's whole shape, so that a missing last shard is noticed.
inline const std::string kWholeShapesKey = "pt2kit.whole_shapes";
/// A set has this key if it is one rank's `torch.save` of DTensors, so that other ranks may hold the same pieces.
inline const std::string kReplicasKey = "pt2kit.replicas";

/// The metadata keys for the versions that a delta of any form leads from and to.
inline const std::string kVersionKey = "pt2kit.version";
inline const std::string kBaseVersionKey = "pt2kit.base_version";
/// An undo file has these keys if its result, or its base, is a modified form of the version that it names.
inline const std::string kModifiedKey = "pt2kit.modified";
inline const std::string kBaseModifiedKey = "pt2kit.base_modified";
/// The JSON of the `MergedAdapters` of a delta's result and of its base. An undo has both.
inline const std::string kAdaptersKey = "pt2kit.adapters";
inline const std::string kBaseAdaptersKey = "pt2kit.base_adapters";
/// The metadata key for a fingerprint that all ranks of one `extract --shard` share, and that differs between
/// extractions.
inline const std::string kSourceKey = "pt2kit.source";
/// The version of the archive that `externalize --to` took the values from.
inline const std::string kTakenFromVersionKey = "pt2kit.taken_from_version";

/// The metadata key that holds the name of the checksum in one of slime's deltas. Each tensor's checksum is stored
/// under the tensor's name.
inline const std::string kXorKey = "pt2kit.xor";
constexpr std::string_view kDistributedIndexName = ".metadata";

/// The files of the checkpoint that `path` names. The first file leads the checkpoint, and is the index if there is
/// one.
std::vector<Path> files_to_read(const Path& path, InputFiles& inputs, std::vector<std::string>& warnings);
/// Describes one safetensors or `torch.save` file.
TensorSet open_checkpoint_file(const Bytes& file, const CheckpointOptions& options);

/// Finds the state dict in a `torch.save` file, which may nest it beside optimizer state.
TensorSet read_state_dict(const TorchFile& torch, const std::string& key);

/// The files to read in a checkpoint's folder: one file, an index, or all its weight files. For a folder that has only
/// components, it is the list of those. Empty if the folder has none of these.
std::vector<Path> checkpoint_files(const Path& folder, const InputFiles& inputs);

/// Like `checkpoint_files`, but follows the folder's config.json, and warns of weights that are passed over.
std::vector<Path> choose_checkpoint_files(const Path& folder, InputFiles& inputs, std::vector<std::string>& warnings);
/// Whether a name in a training folder is that of the trainer's own state, or is hidden.
bool is_trainer_state(const std::string& name);

/// Whether a name at the top of a model's folder is one under which some loader looks for the model's weights.
bool is_copy_of_weights(const std::string& name);

/// Reads a sharded checkpoint. The index decides which shard holds each tensor, since other shards may hold stale
/// copies.
TensorSet read_shard_index(const ByteSource& index, const CheckpointOptions& options);

/// Reads the default format of `torch.distributed.checkpoint`, from its `.metadata`.
TensorSet read_distributed(const ByteSource& index, const CheckpointOptions& options);
/// Refuses gaps and overlaps among a tensor's pieces.
void check_cover(Tensor& tensor);
/// Joins files that have no index. A name may repeat only as the pieces of a distributed checkpoint.
TensorSet join_shards(const std::vector<Path>& files, const CheckpointOptions& options);

}  // namespace pt2kit
