#pragma once

#include "formats/pt2/graph/rewrite.h"
#include "formats/support/fail.h"
#include "lib/plan/plan.h"
#include "pt2kit/materialize.h"

namespace pt2kit {

/// The devices to which `--device` and `--place` send the tensors of one model.
class Placement {
 public:
  Placement(const Model& model, const MaterializeOptions& options);

  /// Where a tensor that was on `saved` goes, unless a module prefix says otherwise.
  Device of_saved(const Device& saved) const;
  /// The device of the longest module prefix that matches a weight or module, if any matches.
  std::optional<Device> of_module(std::string_view name) const;
  Device of_weight(const Weight& weight) const;

 private:
  std::optional<Device> whole_;
  std::vector<std::pair<Device, Device>> by_saved_;
  std::vector<std::pair<std::string, Device>> by_module_;  // The longest prefix comes first.
  bool cpu_is_on_purpose_ = false;
};

/// Refuses a `--place` key that names nothing in the selected models.
void check_place_keys(const Target& target, const std::vector<size_t>& models, const MaterializeOptions& options);

/// Sets the device of each weight. Weights that share storage must agree.
void place_weights(Model& model, const Placement& placement, Faults& faults);

/// Moves every value and device argument of the graph to where its placed weights are. Adds a fault wherever PyTorch
/// could not run the result.
GraphRewrite place_graph(const Model& model, const Placement& placement, Faults& faults);

}  // namespace pt2kit
