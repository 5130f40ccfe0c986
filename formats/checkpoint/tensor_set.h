#pragma once

#include <map>
#include <string>
#include <vector>

#include "formats/support/checks.h"
#include "formats/tensor/tensor.h"

namespace pt2kit {

/// The reason in `unreadable` for a meta or fake tensor.
constexpr std::string_view kNoValues = "a placeholder with no values";

struct Program;
struct QuantizedWeight;

/// The facts that tell how a model's weights are quantized and named, besides their names, dtypes and shapes.
struct SchemeClues {
  std::shared_ptr<const Program> program = {};
  std::string config = {};  // The JSON of a transformers `quantization_config`.
  /// The JSON with which torchao describes each of its tensors in safetensors, by the tensor's name.
  std::map<std::string, std::string> subclasses = {};
  /// The JSON of the whole config.json beside a checkpoint.
  std::string model_config = {};
  /// The modifier in the checkpoint's recipe.yaml that moved factors between its layers, such as "SmoothQuantModifier".
  std::string smoothing = {};
  /// What shows that the codes were not chosen by plain rounding, such as "GPTQModifier in its recipe.yaml".
  std::string rounding = {};
  /// The name under which a sentence-transformers model holds this model, such as "0".
  std::string module = {};
};

struct NamedTensor {
  std::string name;
  Tensor tensor;
  /// Why the values cannot be read, such as an unknown dtype. Empty if they can.
  std::string unreadable = {};
  /// Whether the file records this name only as a tie to another name.
  bool implied = false;
  /// All the bytes that describe and hold an unreadable tensor, so that two can be compared. Empty if they are unknown.
  std::vector<Bytes> raw = {};
  /// The file's word for a dtype that we do not know.
  std::string unknown_dtype = {};
  /// The names in the file that a map made this tensor from. Empty if no map was applied.
  std::vector<std::string> stored_as = {};
  /// The tensor's model, if the tensor comes from an archive or from a component of a folder.
  std::string model = {};
  /// The quantized weight that this tensor stands for, if the values are decoded from that weight's parts.
  std::shared_ptr<const QuantizedWeight> quantized = {};
  /// The scheme of the quantized weight that this tensor only serves, as a scale of activations does, or "". A float
  /// model has no use for such a tensor.
  std::string accessory_of = {};

  std::string dtype_name() const { return unknown_dtype.empty() ? std::string(name_of(tensor.dtype)) : unknown_dtype; }
  /// The name without the "MODEL:" that it has if several models hold it.
  std::string bare_name() const {
    return !model.empty() && name.starts_with(model + ":") ? name.substr(model.size() + 1) : name;
  }
};

/// Whether two unreadable tensors are known to be equal.
bool same_raw_bytes(const std::vector<Bytes>& a, const std::vector<Bytes>& b);

/// The name of the model at the top of a checkpoint, for `--model`. In a `TensorSet` that model has no name.
inline const std::string kMainModel = "model";

/// A model of a folder besides its main model, such as `unet`, `2_Dense` or `value_head.safetensors`. Its tensors are
/// named "NAME:TENSOR".
struct Component {
  std::string name;  // The name is that of its folder or file, below the checkpoint's folder.
  /// The names, below the checkpoint's folder, of its index and its files of weights.
  std::vector<std::string> files = {};

  bool is_folder() const { return files.at(0) != name; }
  bool is_pickled() const { return files.at(0).find(".safetensors") == std::string::npos; }
};

/// The named tensors of one file or checkpoint.
struct TensorSet {
  std::string name;
  std::vector<NamedTensor> tensors;
  std::map<std::string, std::string> metadata = {};
  std::vector<std::string> warnings = {};  // Warnings for the report of the operation that reads the set.
  /// The tensors as they were before a map, if one was applied.
  std::shared_ptr<const std::vector<NamedTensor>> unmapped = {};
  /// A warning for each rule of that map that changed nothing.
  std::vector<std::string> idle_map_rules = {};
  /// The files that the set was read from. Its tensors are slices of these files.
  std::vector<Bytes> safetensors_files = {};
  /// Equal copies of tensors, in other shards than the index names for them.
  std::vector<NamedTensor> stray_copies = {};
  /// The clues of each model, by the name in its tensors' `model`.
  std::map<std::string, SchemeClues> clues = {};
  /// Whether the checkpoint was named by its folder or its index, so that the folder's other files belong to it.
  bool is_folder = false;
  /// The names in a state dict whose values are neither tensors nor empty.
  std::vector<std::string> non_tensors = {};
  std::vector<Doubt> doubts = {};
  std::vector<Component> components = {};
  /// The model that `--model` has chosen from a folder of several. Its tensors then have their bare names.
  std::string chosen_model = {};
};

/// Fails if one archive or checkpoint has more tensors than the limit allows.
void check_tensor_count(size_t count);

}  // namespace pt2kit
