#include "lib/extract/output_tensor.h"

#include <unordered_map>

namespace pt2kit {

Metadata drop_tied(std::vector<OutputTensor>& tensors) {
  Metadata ties;
  std::unordered_map<std::string, std::string> first_names;
  std::vector<OutputTensor> kept;
  for (OutputTensor& tensor : tensors) {
    const auto [first, is_new] = first_names.emplace(tensor.values.alias_key(), tensor.name);
    if (is_new || tensor.byte_count() == 0) {
      kept.push_back(std::move(tensor));
    } else {
      ties[tensor.name] = first->second;
    }
  }
  tensors = std::move(kept);
  return ties;
}

}  // namespace pt2kit
