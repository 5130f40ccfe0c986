#pragma once

#include "formats/checkpoint/lora.h"
#include "formats/checkpoint/lora_config.h"

namespace pt2kit {

/// The `target_parameters` of an adapter. PEFT wraps a module once for each such parameter, and names the factors after
/// the module, with a `.base_layer` for each wrapper around theirs.
class TargetParameters {
 public:
  explicit TargetParameters(const Json& config);

  /// The parameter that the factors under `module` are for, or "" if they are for a layer's own weight. `wrappers`
  /// counts the pairs that the adapter has for the same module, and `is_plain` says that the factors have a layer's
  /// shapes.
  std::string parameter_of(const std::string& module, size_t wrappers, bool is_plain) const;
  /// Gives the factors of a stack of experts, which PEFT stores as two matrices, an axis for the experts.
  void unfold(LoraPair& pair, int64_t rank) const;

 private:
  std::vector<std::string> names_;
  LoraPair::Stack stack_ = LoraPair::Stack::unknown;
};

/// A module's name without the `.base_layer` parts at its end.
std::string wrapped_module(std::string module);

}  // namespace pt2kit
