#pragma once

#include "formats/io/json.h"
#include "formats/support/pattern.h"
#include "formats/tensor/layout.h"

namespace pt2kit {

/// What transformers does with the stored tensors of the class that a config names, apart from converting their names.
class ModelClass {
 public:
  /// Any JSON will do. One that is no config of transformers gives a class that ignores and ties nothing.
  explicit ModelClass(const Json& config);

  /// Whether the config's model type is one of the transformers that pt2kit's tables were made from.
  bool is_known() const { return is_known_; }
  /// Whether the class has no use for a stored tensor, or never saves it.
  bool ignores(const std::string& name, const Shape& shape) const;
  /// The names of each tensor that the class ties, starting with the name that it saves. A lone `lm_head.weight` is not
  /// listed.
  const std::vector<std::vector<std::string>>& ties() const { return ties_; }
  /// Whether each expert of a fused tensor is stored as inputs by outputs.
  bool has_transposed_experts() const { return has_transposed_experts_; }

 private:
  bool is_transformers_ = false;
  bool is_known_ = false;
  bool has_transposed_experts_ = false;
  std::vector<Pattern> ignored_;
  std::vector<std::vector<std::string>> ties_;
};

}  // namespace pt2kit
