#pragma once

#include <algorithm>
#include <set>

#include "formats/pt2/container.h"
#include "formats/pt2/graph/program.h"
#include "formats/tensor/tensor.h"

namespace pt2kit {

/// A run of bytes in an entry that tensors view: the whole entry, or a part of a nested file or library.
struct Storage {
  static constexpr size_t kNoEntry = SIZE_MAX;  // For a storage that a command is about to add.

  size_t entry = kNoEntry;
  uint64_t offset = 0;
  Bytes bytes;
  /// Its record, if the entry is itself a zip. A write must then mend that zip's CRC as well.
  std::optional<Entry> nested = {};
};

/// One place that holds a weight's values.
struct Home {
  size_t storage = 0;
  DType dtype = DType::uint8;
  Layout layout;
};

struct Weight {
  std::string name;
  WeightKind kind = WeightKind::buffer;
  TensorMeta meta;         // As its config declares it.
  Device expected_device;  // As the graph does.
  /// PyTorch finds no values for it. It may still have a home among the xl weights.
  bool placeholder = false;
  /// Every home is kept equal. Reading takes the first.
  std::vector<Home> homes = {};

  bool is_param = false;
  bool in_constants = false;   // Listed with the constants rather than the weights.
  bool is_pickled = false;     // Its entry is a pickle: a tensor subclass or a custom object.
  bool is_tensor = true;       // False for a custom object.
  bool only_in_code = false;   // Compiled code takes it, and no exported program lists it.
  bool stale_in_code = false;  // The model's compiled code does not take it, and may hold a copy inlined.
  std::string path_name = {};

  /// The entry that its config names.
  std::string entry_name() const { return std::string(in_constants ? kConstantsFolder : kWeightsFolder) + path_name; }
  bool is_missing() const { return placeholder && homes.empty(); }
  uint64_t byte_count() const {
    return is_tensor ? static_cast<uint64_t>(meta.layout.count()) * size_of(meta.dtype) : 0;
  }
};

/// What an AOTInductor package says of its compiled code.
struct CompiledCode {
  std::map<std::string, std::string> metadata;
  std::string device;
  std::vector<std::string> weight_homes;  // "library", "appended", "blob" or "pickles".
  std::vector<std::string> inputs;
  std::vector<std::string> outputs;
  bool folds_at_load = false;
};

struct Model {
  std::string name;
  std::vector<Weight> weights;
  std::shared_ptr<const Program> program;  // Null if there is only compiled code.
  std::optional<CompiledCode> compiled;
  std::string graph_entry;
  std::string inputs_entry;
  /// The `torch.save` files that hold its weights and constants, in the layouts of PyTorch 2.8 and earlier.
  std::vector<std::string> legacy_entries;
  /// Names among the xl weights that are no placeholder of this model.
  std::vector<std::string> unmatched_xl;
  bool has_xl_config = false;  // In our layout.
};

/// What pt2kit itself records in an archive.
struct ArchiveNotes {
  std::optional<std::string> version;     // From the last delta that named one.
  std::set<std::string> stand_in_inputs;  // Models whose sample inputs are zeros that we made up.

  bool operator==(const ArchiveNotes&) const = default;
};

/// A validated description of an archive. No weight has been read.
struct Archive {
  Container container;
  std::vector<Model> models;
  std::vector<Storage> storages;
  ArchiveNotes notes;

  const std::string& name() const { return container.name; }
  Tensor values_of(const Home& home) const {
    return Tensor::view(home.dtype, storages[home.storage].bytes, home.layout);
  }
  /// Whether a storage lies in an entry of that folder.
  bool lies_in(size_t storage, std::string_view folder) const {
    return storages[storage].entry != Storage::kNoEntry &&
           container.entries[storages[storage].entry].name.starts_with(folder);
  }
  /// Whether a storage is a whole entry, rather than a part of a nested file or library.
  bool is_raw(size_t storage) const {
    const Storage& place = storages[storage];
    return place.entry != Storage::kNoEntry && place.bytes == container.entries[place.entry].bytes;
  }
  bool has_compiled_code(const std::vector<size_t>& among) const {
    return std::ranges::any_of(among, [&](size_t model) { return models[model].compiled.has_value(); });
  }
  /// The indices of all models, or of the one that is named.
  std::vector<size_t> select_models(const std::string& model_name) const;
};

struct ReadOptions {
  CrcAudit* audit = nullptr;
  /// If set, a tensor that contradicts its storage is noted here and made opaque, instead of failing the read.
  std::vector<std::string>* faults = nullptr;
};

Archive read_archive(Container container, const ReadOptions& options = {});
inline Archive open_archive(const Path& path, const ReadOptions& options = {}) {
  return read_archive(open_container(path, options.audit), options);
}

}  // namespace pt2kit
