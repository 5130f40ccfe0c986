#pragma once

#include "formats/checkpoint/tensor_set.h"
#include "formats/transformers/model_class.h"

namespace pt2kit {

/// The tensors that the classes of some models have no use for, such as the `position_ids` of an old checkpoint.
class IgnoredTensors {
 public:
  /// Adds the class of each model's config. A name with no "MODEL:" belongs to `main`, or to a model that is alone.
  void add(const std::map<std::string, SchemeClues>& models, const std::string& main = {});
  bool has(const std::string& label, const Shape& shape) const;

 private:
  std::multimap<std::string, ModelClass> classes_;  // The key is "" for the class of a main model.
};

}  // namespace pt2kit
