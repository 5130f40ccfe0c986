#pragma once

#include <map>
#include "formats/torch/torch_file.h"

namespace pt2kit {

/// A model's sample inputs: a `torch.save` of (args, kwargs). Tensors are found inside any container or class.
class SampleInputs {
 public:
  /// The file may also hold only the args, or one tensor.
  explicit SampleInputs(const Bytes& file);

  size_t count() const { return leaves_.size(); }
  const TensorMeta& meta(size_t index) const { return leaves_[index].tensor.meta; }
  /// The keys that lead to a tensor, as "1.mask".
  const std::string& path(size_t index) const { return leaves_[index].path; }
  bool has_data(size_t index) const { return leaves_[index].tensor.storage_id != nullptr; }
  Tensor values(size_t index) const { return torch_.values_of(leaves_[index].tensor); }
  /// Whether only tuples, lists and dictionaries hold the tensors, so that their order is the flattened one.
  bool is_plain() const { return plain_; }
  /// The numbers, bools and strings beside the tensors, by their paths.
  const std::map<std::string, std::string>& constants() const { return constants_; }
  const Pickle& pickle() const { return torch_.pickle; }

  void set_device(size_t index, const Device& device);
  /// Gives an input these values, and their shape.
  void set_values(size_t index, const Tensor& values);
  void set_zeros(size_t index);

  bool is_changed() const { return changed_; }
  std::string write() const { return write_torch_file(torch_); }

 private:
  struct Leaf {
    PickleValue* value;
    PickledTensor tensor;
    std::string path;
  };

  void normalize_root();
  void replace(size_t index, const TensorMeta& meta, std::string content);

  TorchFile torch_;
  std::vector<Leaf> leaves_;
  std::map<std::string, std::string> constants_;
  bool plain_ = true;
  bool changed_ = false;
};

}  // namespace pt2kit
