#pragma once

#include <set>
#include "formats/checkpoint/merged_adapters.h"
#include "formats/checkpoint/tensor_set.h"
#include "formats/pt2/graph/program.h"
#include "formats/tensor/box.h"
#include "formats/zip/zip_reader.h"

namespace pt2kit {

/// A run of bytes that tensors view.
struct Storage {
  enum class Extent : uint8_t {
    nowhere,        // A plan is about to add it, or it is live memory.
    whole_entry,    // As PyTorch 2.9 and later store them.
    part_of_entry,  // Inside a nested file, a library, or a file of a checkpoint.
  };

  Bytes bytes;
  Extent extent = Extent::nowhere;
  size_t entry = 0;
  uint64_t offset = 0;  // The offset in the entry.
  bool is_xl = false;
  /// The storage's record, if the entry is itself a zip. A write must then mend that zip's CRC as well.
  std::optional<Entry> nested = {};
  /// Whether the bytes differ from those of the entry, because a channel's deltas change them.
  bool is_patched = false;
  /// If a live model holds the storage in part or not at all, these are the slices that it holds. The storage is then
  /// one row-major tensor, and reading any other element is refused.
  std::optional<std::vector<Box>> slices = {};

  bool is_whole_entry() const { return extent == Extent::whole_entry; }
};

/// A view of a storage that holds a weight's values.
struct StorageView {
  size_t storage = 0;
  DType dtype = DType::uint8;
  Layout layout;
};

struct Weight {
  /// What PyTorch finds where it looks for the weight.
  enum class Content : uint8_t {
    values,
    placeholder,  // PyTorch finds nothing. The weight may still have a view among the xl weights.
    subclass,     // The pickle of a tensor subclass.
    object,       // The pickle of something that is no tensor.
    decoded,      // The floats that some other weights encode. Only `LogicalWeights` has such a one.
  };
  /// Which of a model's exported program and compiled code take the weight.
  enum class Takers : uint8_t {
    all,
    graph_only,  // The compiled code may hold a copy, inlined.
    code_only,
  };

  std::string name;
  WeightKind kind = WeightKind::buffer;       // As the graph takes it.
  WeightKind listed_as = WeightKind::buffer;  // The kind in the config, where a non-persistent buffer is a constant.
  Content content = Content::values;
  Takers takers = Takers::all;
  TensorMeta meta;         // As its config declares it.
  Device expected_device;  // The device that the graph declares.
  /// All views of a weight are kept equal. Reading takes the first.
  std::vector<StorageView> views = {};
  std::string path_name = {};
  /// The bytes that stand for an opaque weight; see `NamedTensor::raw`.
  std::vector<Bytes> raw = {};
  /// The tensor subclass that the weight is a part of. The config and the graph use this name.
  std::string wrapper = {};

  bool is_tensor() const { return content != Content::object && content != Content::decoded; }
  bool is_placeholder() const { return content == Content::placeholder; }
  bool is_missing() const { return is_placeholder() && views.empty(); }
  const std::string& graph_name() const { return wrapper.empty() ? name : wrapper; }
  /// Whether the weight has an entry of its own that is a pickle.
  bool is_pickled() const {
    return (content == Content::subclass || !is_tensor() || !wrapper.empty()) && !path_name.empty();
  }
  bool in_constants() const { return listed_as == WeightKind::constant; }
  uint64_t byte_count() const { return is_tensor() ? bytes_of(meta.layout.count(), meta.dtype) : 0; }
};

/// The facts that an AOTInductor package gives about its compiled code.
struct CompiledCode {
  enum class WeightLocation : uint8_t { library, appended, blob, pickles };

  std::map<std::string, std::string> metadata;
  std::string device;
  std::vector<WeightLocation> weight_locations;
  std::vector<std::string> inputs;
  std::vector<std::string> outputs;
  bool folds_at_load = false;
  /// These indices count the entries of the archive.
  size_t source_entry = 0;
  std::optional<size_t> library_entry = {};

  /// Whether PyTorch's loader finds the weights without being asked to read the pickles.
  bool loads_own_weights() const {
    return std::ranges::any_of(weight_locations, [](WeightLocation view) { return view != WeightLocation::pickles; });
  }
};

struct Model {
  std::string name;
  std::vector<Weight> weights;
  std::shared_ptr<const Program> program;  // The program is null if there is only compiled code.
  std::optional<CompiledCode> compiled;
  std::string graph_entry;
  std::string inputs_entry;
  /// The `torch.save` files that hold the model's weights and constants, in the layouts of PyTorch 2.8 and earlier.
  std::vector<std::string> legacy_entries;
  /// Names among the xl weights that are no placeholder of this model.
  std::vector<std::string> unmatched_xl;
  bool has_xl_config = false;  // Whether it has one in pt2kit's layout.
  SchemeClues clues = {};      // Without the program.
  /// Whether this is the model at the top of a checkpoint, as opposed to a component. Its names need no "MODEL:".
  bool is_main = false;
};

/// The record that pt2kit keeps beside the weights of where they came from.
struct Provenance {
  std::optional<std::string> version;     // From the last delta that named one.
  bool is_modified = false;               // The weights have changed in a way that the version does not name.
  std::string weights_digest;             // As it was recorded with the version, if it was.
  std::set<std::string> stand_in_inputs;  // The models whose sample inputs are zeros that pt2kit made up.

  /// The id of the channel's entry that the weights equal exactly, if they were pulled or loaded from a channel.
  std::string channel_entry = {};
  MergedAdapters adapters = {};
  /// Whether another program has changed the weights since pt2kit wrote this record. This flag is not stored.
  bool is_changed_elsewhere = false;

  /// The live weights that a channel has under no name of their own, and that follow another name through a tie. This
  /// is not stored.
  std::set<std::string> tied_to_channel = {};

  /// The versions that a delta may name as its base, if that is not just `version`. A version that is only the number
  /// of a channel's entry is no base, and a revert has the bases of the version that it restores.
  std::optional<std::vector<std::string>> bases = {};
  /// A digest of each file of a replica that holds no weights, as the last pull left it.
  std::optional<std::map<std::string, std::string>> pulled_files = {};

  bool is_base(const std::string& name) const { return bases ? std::ranges::count(*bases, name) > 0 : version == name; }
  /// Whether a user or a trainer gave the version its name.
  bool has_name() const { return version && is_base(*version); }
  void set_version(std::optional<std::string> name) {
    version = std::move(name);
    bases.reset();
  }
  /// Whether the record says something of the values, and so must be stored with a checksum of them.
  bool describes_values() const { return version || !adapters.empty(); }

  bool operator==(const Provenance&) const = default;
};

/// One weight of a target.
struct WeightId {
  size_t model = 0;
  size_t weight = 0;

  auto operator<=>(const WeightId&) const = default;
};

/// The weights that a plan is made against, with their views, whether they lie in a file or in memory.
struct Target {
  std::string name;
  std::vector<Model> models;
  std::vector<Storage> storages;
  Provenance provenance;
  /// A checkpoint has no graph, and stores a tie under just one of its names.
  bool is_checkpoint = false;

  /// Whether a model is a component of a folder that holds other models too.
  bool is_component(size_t model) const { return is_checkpoint && models.size() > 1 && !models[model].is_main; }
  /// The word for the target in messages.
  std::string_view noun() const { return is_checkpoint ? "checkpoint" : "archive"; }
  const Weight& at(WeightId id) const { return models[id.model].weights[id.weight]; }
  Weight& at(WeightId id) { return models[id.model].weights[id.weight]; }
  /// The weight's name, after its model's name if there are several models and that is not a checkpoint's main model.
  std::string label_of(WeightId id) const;
  Tensor values_of(const StorageView& view) const {
    return Tensor::view(view.dtype, storages[view.storage].bytes, view.layout);
  }

  /// Whether a live model holds only slices of a weight, or none of it.
  bool is_sliced(WeightId id) const { return !at(id).views.empty() && storages[at(id).views[0].storage].slices; }
  bool holds_nothing_of(WeightId id) const;
  /// The sorted positions of a weight that can be read.
  std::vector<Range> held_ranges(WeightId id) const;

  /// The indices of all models, or of the one that is named.
  std::vector<size_t> select_models(const std::string& model_name) const;
  /// The tensors of some models, in order.
  std::vector<WeightId> tensor_ids(const std::vector<size_t>& among) const;
  bool has_compiled_code(const std::vector<size_t>& among) const;
  /// The weights of all models, or of one, as a source. A name that several models hold, or that belongs to one of
  /// several components, is written "MODEL:NAME".
  TensorSet tensors(const std::string& model_name = {}) const;
};

}  // namespace pt2kit
