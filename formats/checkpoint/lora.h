#pragma once

#include "formats/checkpoint/tensor_set.h"
#include "formats/io/input_files.h"

namespace pt2kit {

/// The update `scale * B @ A` of one weight.
struct LoraPair {
  /// Whether `a` and `b` have one more axis in front, for a stack of matrices such as fused experts. The product of
  /// such a pair may be meant transposed, and the value tells what decides that if the matrices are square.
  enum class Stack : uint8_t {
    none,
    as_given,
    as_class_says,  // PEFT has asked the model's class since 0.19.1.
    unknown,
  };

  std::string name;  // The name of the weight in the base model.
  Tensor a;          // [rank, ...]
  Tensor b;          // [out, rank, 1...]
  float scale = 1;
  bool is_embedding = false;
  /// The values that the product is added to, if the adapter saved them too.
  std::optional<Tensor> base = {};
  Stack stack = Stack::none;

  bool is_stacked() const { return stack != Stack::none; }
  /// The shape of `B @ A`.
  Shape product_shape() const;
};

inline constexpr std::string_view kSquareExperts =
    "its experts are square, and nothing shows which way round the adapter takes them; merge the adapter with the PEFT "
    "that trained it";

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
