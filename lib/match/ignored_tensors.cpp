#include "lib/match/ignored_tensors.h"

#include <algorithm>

#include "formats/checkpoint/model_config.h"

namespace pt2kit {

void IgnoredTensors::add(const std::map<std::string, SchemeClues>& models, const std::string& main) {
  for (const auto& [model, clues] : models) {
    if (clues.model_config.empty()) continue;
    const ModelClass& added = classes_.emplace(model, ModelClass(model_config_of(clues)))->second;
    if (!model.empty() && (model == main || models.size() == 1)) classes_.emplace("", added);
  }
}

bool IgnoredTensors::has(const std::string& label, const Shape& shape) const {
  const size_t start = label.find(':') + 1;  // This is 0 if there is no colon.
  const auto [first, end] = classes_.equal_range(start == 0 ? "" : label.substr(0, start - 1));
  return std::any_of(first, end, [&](const auto& entry) { return entry.second.ignores(label.substr(start), shape); });
}

}  // namespace pt2kit
