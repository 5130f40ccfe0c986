#pragma once

#include "formats/checkpoint/tensor_set.h"
#include "formats/io/input_files.h"

namespace pt2kit {

/// The update `scale * B @ A` of one weight.
struct LoraPair {
  std::string name;  // The name of the weight in the base model.
  Tensor a;          // [rank, ...]
  Tensor b;          // [out, rank, 1...]
  float scale = 1;
  bool is_embedding = false;
  /// The values that the product is added to, if the adapter saved them too.
  std::optional<Tensor> base = {};
};

struct LoraAdapter {
  std::vector<LoraPair> pairs;
  /// PEFT stores this flag for the last layer that it wrapped, so the flag says little about other layers.
  bool fan_in_fan_out = false;
  /// The tensors that the adapter replaces whole, such as those of `modules_to_save`, under the base model's names.
  TensorSet whole;
};

/// Whether a tensor is named as PEFT names the parts of an adapter.
inline bool is_lora_factor(const std::string& name) { return name.find(".lora_") != std::string::npos; }
/// Whether `path` is the folder of a PEFT adapter, or its config or weights file. A folder that also holds a whole
/// model is that model's.
bool is_lora(const Path& path, const InputFiles& files);

/// Adds a doubt to the set that was read from `weights`, if an adapter lies in the same folder.
void doubt_adapter_beside(const Path& weights, const InputFiles& files, TensorSet& set);
/// Reads an adapter, and refuses by name each feature that `base + scale * B @ A` would get wrong.
LoraAdapter read_lora(const Path& path, Reading reading);

}  // namespace pt2kit
