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
  unknown,  // The model has no graph.
  unread,
  read,
  written,  // The graph writes the weight, as it does a cache or a running mean.
};

/// A target's weights as its users think of them: how each weight is stored, what goes with it, and what the graph
/// makes of it. No values are read. Only one thread may use this object.
class LogicalWeights {
 public:
  /// `target` must outlive this object.
  explicit LogicalWeights(const Target& target);

  /// The target, with an added weight for the values of each quantized weight.
  const Target& target() const { return target_; }
  const QuantizedIndex& quantized() const { return quantized_; }
  Use use_of(WeightId id) const { return models_[id.model].uses[id.weight]; }
  Orientation orientation_of(WeightId id) const;
  /// Words that name a weight's scale, or "" if it has none.
  std::string scale_of(WeightId id) const;
  /// Whether a weight is a non-persistent buffer that the graph writes. Its content is no part of the model.
  bool is_cache(WeightId id) const { return use_of(id) == Use::written && target_.at(id).in_constants(); }
  /// Whether a weight is a batch norm's count of batches that the graph does not read. No output depends on it, and
  /// none is expected to.
  bool is_idle_counter(WeightId id) const;
  /// Whether training changes a weight: a parameter of floats, or a quantized weight in any of its parts.
  bool is_trained(WeightId id) const;
  /// Whether freezing made constants of the model's compiled code. Nothing says from which weights.
  bool has_frozen_code(size_t model) const { return models_[model].has_frozen_code; }

  /// The parameter that an unread parameter's module reads instead. An export on the meta device loses shared storage,
  /// and this is the trace that a tie leaves.
  std::optional<WeightId> traced_tie_of(WeightId id) const;
  /// The quantized or frozen weight that the graph reads instead of an unread weight.
  std::optional<WeightId> derived_copy_of(WeightId id) const;

 private:
  struct ModelFacts {
    std::vector<WeightFlow> flows;  // The flows are empty for a model without a graph.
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
