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
  enum class Place : uint8_t {
    nowhere,        // A plan is about to add it, or it is live memory.
    whole_entry,    // As PyTorch 2.9 and later store them.
    part_of_entry,  // Inside a nested file, a library, or a file of a checkpoint.
  };

  Bytes bytes;
  Place place = Place::nowhere;
  size_t entry = 0;
  uint64_t offset = 0;  // In the entry.
  bool is_xl = false;
  /// Its record, if the entry is itself a zip. A write must then mend that zip's CRC as well.
  std::optional<Entry> nested = {};
  /// Whether the bytes differ from those of the entry, because a channel's deltas change them.
  bool is_patched = false;
  /// Set if a live model holds only these slices of the storage, which is then one row-major tensor, or none of it.
  /// Reading any other element is refused.
  std::optional<std::vector<Box>> slices = {};

  bool is_whole_entry() const { return place == Place::whole_entry; }
};

/// One place that holds a weight's values.
struct Home {
  size_t storage = 0;
  DType dtype = DType::uint8;
  Layout layout;
};

struct Weight {
  /// What PyTorch finds where it looks for the weight.
  enum class Content : uint8_t {
    values,
    placeholder,  // Nothing. The weight may still have a home among the xl weights.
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
  WeightKind listed_as = WeightKind::buffer;  // As its config does, where a non-persistent buffer is a constant.
  Content content = Content::values;
  Takers takers = Takers::all;
  TensorMeta meta;         // As its config declares it.
  Device expected_device;  // As the graph does.
  /// Every home is kept equal. Reading takes the first.
  std::vector<Home> homes = {};
  std::string path_name = {};
  /// If it is opaque, the bytes that stand for it; see `NamedTensor::raw`.
  std::vector<Bytes> raw = {};
  /// The tensor subclass that it is a part of, which is what its config and its graph name.
  std::string wrapper = {};

  bool is_tensor() const { return content != Content::object && content != Content::decoded; }
  bool is_placeholder() const { return content == Content::placeholder; }
  bool is_missing() const { return is_placeholder() && homes.empty(); }
  const std::string& graph_name() const { return wrapper.empty() ? name : wrapper; }
  /// Whether it has an entry of its own that is a pickle.
  bool is_pickled() const {
    return (content == Content::subclass || !is_tensor() || !wrapper.empty()) && !path_name.empty();
  }
  bool in_constants() const { return listed_as == WeightKind::constant; }
  uint64_t byte_count() const { return is_tensor() ? bytes_of(meta.layout.count(), meta.dtype) : 0; }
};

/// What an AOTInductor package says of its compiled code.
struct CompiledCode {
  enum class WeightHome : uint8_t { library, appended, blob, pickles };

  std::map<std::string, std::string> metadata;
  std::string device;
  std::vector<WeightHome> weight_homes;
  std::vector<std::string> inputs;
  std::vector<std::string> outputs;
  bool folds_at_load = false;
  /// Among the entries of its archive.
  size_t source_entry = 0;
  std::optional<size_t> library_entry = {};

  /// Whether its loader finds the weights without being asked to read the pickles.
  bool loads_own_weights() const {
    return std::ranges::any_of(weight_homes, [](WeightHome home) { return home != WeightHome::pickles; });
  }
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
  SchemeClues clues = {};      // Without the program.
};

/// What pt2kit itself records beside the weights.
struct Notes {
  std::optional<std::string> version;     // From the last delta that named one.
  bool is_modified = false;               // The weights have changed in a way that the version does not name.
  std::string weights_digest;             // As it was recorded with the version, if it was.
  std::set<std::string> stand_in_inputs;  // Models whose sample inputs are zeros that we made up.

  /// Which entry of which channel the weights are exactly, if they were pulled or loaded from one.
  std::string channel_mark = {};
  MergedAdapters adapters = {};
  /// Whether another program has changed the weights since pt2kit recorded these notes. It is not stored.
  bool is_changed_elsewhere = false;

  /// The live weights that a channel has under no name of their own, and that follow another name through a tie. This
  /// is not stored.
  std::set<std::string> tied_to_channel = {};

  /// Whether the notes say something of the values, and so must be stored with a checksum of them.
  bool describes_values() const { return version || !adapters.empty(); }

  bool operator==(const Notes&) const = default;
};

/// One weight of a target.
struct WeightId {
  size_t model = 0;
  size_t weight = 0;

  auto operator<=>(const WeightId&) const = default;
};

/// Weights and their homes: what a plan is made against, whether they lie in a file or in memory.
struct Target {
  std::string name;
  std::vector<Model> models;
  std::vector<Storage> storages;
  Notes notes;
  /// A checkpoint has no graph, and stores a tie under just one of its names.
  bool is_checkpoint = false;

  /// What messages call it.
  std::string_view noun() const { return is_checkpoint ? "checkpoint" : "archive"; }
  const Weight& at(WeightId id) const { return models[id.model].weights[id.weight]; }
  Weight& at(WeightId id) { return models[id.model].weights[id.weight]; }
  /// The weight's name, behind its model's if there are several.
  std::string label_of(WeightId id) const;
  Tensor values_of(const Home& home) const {
    return Tensor::view(home.dtype, storages[home.storage].bytes, home.layout);
  }

  /// Whether a live model holds only slices of a weight, or none of it.
  bool is_sliced(WeightId id) const { return !at(id).homes.empty() && storages[at(id).homes[0].storage].slices; }
  bool holds_nothing_of(WeightId id) const;
  /// The sorted positions of a weight that can be read.
  std::vector<Range> held_ranges(WeightId id) const;

  /// The indices of all models, or of the one that is named.
  std::vector<size_t> select_models(const std::string& model_name) const;
  /// The tensors of some models, in order.
  std::vector<WeightId> tensor_ids(const std::vector<size_t>& among) const;
  bool has_compiled_code(const std::vector<size_t>& among) const;
  /// The weights of all models, or of one, as a source. A name that several hold is written "MODEL:NAME".
  TensorSet tensors(const std::string& model_name = {}) const;
};

}  // namespace pt2kit
