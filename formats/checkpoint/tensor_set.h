#pragma once

#include <map>
#include <string>
#include <vector>

#include "formats/support/checks.h"
#include "formats/tensor/tensor.h"

namespace pt2kit {

/// The `unreadable` of a meta or fake tensor.
constexpr std::string_view kNoValues = "a placeholder with no values";

struct Program;
struct QuantizedWeight;

/// What tells how a model's weights are quantized, besides their names, dtypes and shapes.
struct SchemeClues {
  std::shared_ptr<const Program> program = {};
  std::string config = {};  // The JSON of a transformers `quantization_config`.
  /// By the name of each torchao tensor, the JSON with which torchao describes it in safetensors.
  std::map<std::string, std::string> subclasses = {};
  /// The JSON of the whole config.json beside a checkpoint.
  std::string model_config = {};
  /// The step of the checkpoint's recipe.yaml that moved factors between its layers, such as "SmoothQuantModifier".
  std::string smoothing = {};
};

struct NamedTensor {
  std::string name;
  Tensor tensor;
  /// Why the values cannot be read, such as an unknown dtype. Empty if they can.
  std::string unreadable = {};
  /// Set for a name that the file records only as a tie to another.
  bool implied = false;
  /// If it is unreadable, all the bytes that describe and hold it, so that two can be compared. Empty if unknown.
  std::vector<Bytes> raw = {};
  /// The file's word for a dtype that we do not know.
  std::string unknown_dtype = {};
  /// If a map was applied, the names in the file that it is made from.
  std::vector<std::string> stored_as = {};
  /// Its model, if it is an archive's.
  std::string model = {};
  /// Set if its values are decoded from the parts of a quantized weight, which it stands for.
  std::shared_ptr<const QuantizedWeight> quantized = {};
  /// It serves such a weight, and a float model has no use for it.
  bool is_accessory = false;

  std::string dtype_name() const { return unknown_dtype.empty() ? std::string(name_of(tensor.dtype)) : unknown_dtype; }
  /// The name without the "MODEL:" that it has if several models hold it.
  std::string bare_name() const {
    return !model.empty() && name.starts_with(model + ":") ? name.substr(model.size() + 1) : name;
  }
};

/// Whether two unreadable tensors are known to be equal.
bool same_raw_bytes(const std::vector<Bytes>& a, const std::vector<Bytes>& b);

/// The named tensors of one file or checkpoint.
struct TensorSet {
  std::string name;
  std::vector<NamedTensor> tensors;
  std::map<std::string, std::string> metadata = {};
  std::vector<std::string> warnings = {};  // For the report of whatever reads it.
  /// The tensors as they were before a map, if one was applied.
  std::shared_ptr<const std::vector<NamedTensor>> unmapped = {};
  /// A warning for each rule of that map that changed nothing.
  std::vector<std::string> idle_map_rules = {};
  /// The files that it was read from. Its tensors are slices of them.
  std::vector<Bytes> safetensors_files = {};
  /// Equal copies of tensors, in other shards than the index names for them.
  std::vector<NamedTensor> stray_copies = {};
  /// By the `model` of its tensors.
  std::map<std::string, SchemeClues> clues = {};
  /// Whether it was named by its folder or its index, so that the folder's other files belong to it.
  bool is_folder = false;
  /// The names in a state dict whose values are neither tensors nor empty.
  std::vector<std::string> non_tensors = {};
  std::vector<Doubt> doubts = {};
};

/// Fails past the limit for one archive or checkpoint.
void check_tensor_count(size_t count);

}  // namespace pt2kit
