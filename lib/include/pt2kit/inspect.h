#pragma once

#include <cstdint>
#include <filesystem>
#include <map>
#include <optional>
#include <string>
#include <variant>
#include <vector>

#include "pt2kit/error.h"
#include "pt2kit/execution.h"

namespace pt2kit {

/// A value of any real dtype, exactly.
using Number = std::variant<double, int64_t, uint64_t>;

/// A complex tensor counts as its real and imaginary parts.
struct TensorStats {
  // These figures are as torch.amin, amax, mean and std give them: NaN propagates.
  Number min;
  Number max;
  double mean = 0;
  double deviation = 0;
  // These figures cover the finite values alone. A figure is NaN if there are too few values.
  Number finite_min;
  Number finite_max;
  double finite_mean = 0;
  double finite_deviation = 0;

  uint64_t nan = 0;
  uint64_t infinite = 0;
  uint64_t zeros = 0;
  /// Counts of the finite values other than zero by magnitude: bin i covers [edges[i], edges[i + 1]).
  std::vector<uint64_t> histogram;
  std::vector<double> histogram_edges;
};

struct TensorInfo {
  std::string name;
  std::string kind;  // "parameter", "buffer" or "constant"; in a checkpoint, "tensor".
  std::string dtype;
  std::vector<int64_t> shape;
  std::vector<int64_t> strides;
  std::string device;
  uint64_t bytes = 0;
  bool placeholder = false;
  bool xl = false;                   // A placeholder whose values are among the xl weights.
  std::vector<std::string> entries;  // The entries that hold the tensor's values.
  std::string shares_storage_with;   // The first tensor over the same storage, if that is another.
  std::string note;                  // Such as why its values cannot be read.
  std::optional<TensorStats> stats;
  /// A quantized weight has its scheme in words, and the stored tensors that it is made of. Its `stats` describe its
  /// decoded values.
  std::string scheme = {};
  std::vector<std::string> parts = {};
};

/// An input or an output of a model.
struct PortInfo {
  std::string name;
  std::string dtype;               // Empty unless it is a tensor whose type is known.
  std::vector<std::string> shape;  // Numbers and expressions in symbols.
  std::string device;
  std::string value;  // The value of a port that is no tensor.
};

struct GraphInfo {
  std::string name;  // The main graph has an empty name.
  std::vector<std::string> lines;
};

struct CompiledInfo {
  std::string device;
  std::string target;  // The instruction set or GPU architecture.
  std::string loader;
  std::vector<std::string> weight_homes;  // Each is "library", "appended", "blob" or "pickles".
};

struct ModelInfo {
  std::string name;
  std::string torch_version;
  std::string schema_version;
  std::vector<std::string> devices;  // All the devices that the graph uses.
  std::vector<PortInfo> inputs;
  std::vector<PortInfo> outputs;
  std::vector<std::string> symbols;
  std::string sample_inputs;  // "saved", "no data", "stand-ins", "none" or "unreadable".
  uint64_t weight_bytes = 0;  // The size of all tensors, whatever the filters, with shared storage counted once.
  uint64_t node_count = 0;
  std::map<std::string, uint64_t> operators;
  std::vector<GraphInfo> graphs;
  std::optional<CompiledInfo> compiled;
  std::vector<TensorInfo> tensors;
};

/// What a delta does to one tensor.
struct DeltaTensorInfo {
  std::string name;
  std::string form;  // "whole", "rows", "elements", "lora" or "xor"; if packed, also "unchanged", "sparse" or "dense".
  std::string dtype;
  /// The shape of the values that the delta carries. A packed delta gives the tensor's shape.
  std::vector<int64_t> shape;
  uint64_t elements = 0;  // That it sets.
  uint64_t bytes = 0;
};

struct DeltaInfo {
  std::string base_version;
  std::string version;
  std::string base_hash;  // Only a packed delta has hashes.
  std::string result_hash;
  std::vector<DeltaTensorInfo> tensors;
  /// The files of a folder that a packed delta adds, replaces or removes.
  std::vector<std::string> files = {};
};

/// One version of a channel.
struct VersionInfo {
  std::string version;
  uint64_t number = 0;  // The number of the version's entry, from 1.
  std::string time;     // When it was published, as "2026-01-31T12:00:00.000Z".
  uint64_t delta_bytes = 0;
  uint64_t snapshot_bytes = 0;  // The size is 0 unless the version has a snapshot.
  std::map<std::string, std::string> meta = {};
  std::optional<std::string> reverts = {};  // The version that this one restores, or begins from.
  std::vector<std::string> tags = {};
};

/// One move of a channel's tag.
struct TagMove {
  std::string tag;
  std::optional<std::string> version;  // The version is empty if the tag was deleted.
  std::string time;
  std::map<std::string, std::string> meta = {};
};

struct InspectReport {
  std::string kind;    // "archive", "checkpoint", "delta", "packed delta" or "lora".
  std::string layout;  // An archive's layout: "2.9+", "2.8" or "2.7-".
  uint64_t bytes = 0;
  std::optional<std::string> version;
  std::vector<ModelInfo> models;  // A checkpoint or a delta has one model, with no name and only tensors.
  std::optional<DeltaInfo> delta;
  std::vector<std::string> other_entries;  // Extra files, and xl files of a layout that we do not know.
  std::vector<std::string> warnings;
  /// Whether the weights have changed in a way that `version` does not name.
  bool modified = false;
  /// A channel's versions, oldest first. The rest of the report then describes the newest version.
  std::vector<VersionInfo> versions = {};
  /// The last 100 moves of a channel's tags, oldest first.
  std::vector<TagMove> tag_history = {};
};

struct InspectOptions {
  std::string model;
  std::vector<std::string> only;
  std::vector<std::string> exclude;
  std::string key;
  bool stats = false;  // This is the only option that reads weights.
  bool graph = false;
  /// Where to write a page of the result.
  std::filesystem::path html = {};
};

/// Describes an archive, a checkpoint, a delta or a channel.
PT2KIT_API InspectReport inspect(const std::filesystem::path& path, const InspectOptions& options = {},
                                 const Execution& execution = {});

}  // namespace pt2kit
