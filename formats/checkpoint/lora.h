#pragma once

#include "formats/io/input_files.h"
#include "formats/tensor/tensor.h"

namespace pt2kit {

/// The update `scale * B @ A` of one weight.
struct LoraPair {
  std::string name;  // Of the weight in the base model.
  Tensor a;          // [rank, ...]
  Tensor b;          // [out, rank, 1...]
  float scale = 1;
  bool is_embedding = false;
  /// What the product is added to, if the adapter saved that too.
  std::optional<Tensor> base = {};
};

struct LoraAdapter {
  std::vector<LoraPair> pairs;
  bool fan_in_fan_out = false;
  /// Tensors that it replaces whole, such as those of `modules_to_save`, under the base model's names.
  TensorSet whole;
};

/// The folder of a PEFT adapter, if `path` is one or is its config or weights file.
std::optional<Path> find_lora_folder(const Path& path);

/// Refuses by name each feature that `base + scale * B @ A` would get wrong.
LoraAdapter read_lora(const Path& folder, Reading reading);

}  // namespace pt2kit
