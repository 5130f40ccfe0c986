#pragma once

#include <map>
#include <optional>
#include <string>
#include <vector>
#include "formats/target/target.h"
#include "lib/logical/quantized_index.h"
#include "lib/logical/scales.h"
#include "lib/logical/weight_flow.h"

namespace pt2kit {

/// What a model does with a weight's values, under any of its names.
enum class Use : uint8_t {
  unknown,  // There is no graph.
  unread,
  read,
  written,  // As a cache or a running mean is.
};

/// A target's weights as its users think of them: how each is stored, what goes with it, and what the graph makes of
/// it. No weight is read. One thread uses it.
class LogicalWeights {
 public:
  /// `target` must outlive it.
  explicit LogicalWeights(const Target& target);

  /// With a weight for the values of each quantized one.
  const Target& target() const { return target_; }
  const QuantizedIndex& quantized() const { return quantized_; }
  Use use_of(WeightId id) const { return models_[id.model].uses[id.weight]; }
  Orientation orientation_of(WeightId id) const;
  /// Words that name its scale, or "" if it has none.
  std::string scale_of(WeightId id) const;
  /// A non-persistent buffer that the graph writes. What it holds is no part of the model.
  bool is_cache(WeightId id) const { return use_of(id) == Use::written && target_.at(id).in_constants(); }
  /// A batch norm's count of batches that the graph does not read. No output depends on it, and none is expected to.
  bool is_idle_counter(WeightId id) const;
  /// Whether training changes a weight: a parameter of floats, or a quantized weight in any of its parts.
  bool is_trained(WeightId id) const;
  /// Whether freezing made constants of the model's compiled code. Nothing says from which weights.
  bool has_frozen_code(size_t model) const { return models_[model].has_frozen_code; }

  /// For an unread parameter, the one that its module reads instead. An export on the meta device loses shared
  /// storage, and this is the trace that a tie leaves.
  std::optional<WeightId> traced_tie_of(WeightId id) const;
  /// For an unread weight, the quantized or frozen one that the graph reads in its place.
  std::optional<WeightId> derived_copy_of(WeightId id) const;

 private:
  struct ModelFacts {
    std::vector<WeightFlow> flows;  // Empty without a graph.
    std::vector<Use> uses;

    std::multimap<std::string_view, size_t> read_by;  // The inverse of `WeightFlow::readers`.
    std::multimap<Shape, size_t> frozen;
    bool has_frozen_code = false;
  };

  /// A model's names and shapes, as a checkpoint would list them.
  struct Listing {
    explicit Listing(const Model& model);
    TensorSet set;
    ScaleFinder scales;
  };

  static ModelFacts study(const Target& target, size_t index);

  QuantizedIndex quantized_;
  const Target& target_;
  std::vector<ModelFacts> models_;
  mutable std::map<size_t, Listing> listings_;
};

}  // namespace pt2kit
