#pragma once

#include <cstdint>
#include <filesystem>
#include <optional>
#include <string>
#include <vector>

#include "pt2kit/error.h"

namespace pt2kit {

/// A tensor in the caller's memory.
struct TensorView {
  std::string name;
  /// The dtype as PyTorch names it, such as "bfloat16". "object" stands for a value of a state dict that is no tensor.
  std::string dtype;
  std::vector<int64_t> shape;
  const void* data = nullptr;  // The first element.
  /// The strides count elements, and must not be negative. Empty strides mean row-major.
  std::vector<int64_t> strides = {};
  std::string device = "cpu";  // Or "cuda:N", and all work that writes it must have finished.
  /// If this is set, the memory is a slice of a tensor of this shape, and begins at `origin` in it. Several slices may
  /// have one name, and a slice may be empty. Only a publisher's parts take a tensor that is not all there.
  std::optional<std::vector<int64_t>> whole_shape = {};
  std::vector<int64_t> origin = {};
};

/// Lends tensors to pt2kit, with no copy. While this object lives, its path can be given wherever a source or a delta
/// is taken. The memory must stay valid and unchanged during each call that is given the path.
class PT2KIT_API LentTensors {
 public:
  explicit LentTensors(const std::vector<TensorView>& tensors);
  LentTensors(const LentTensors&) = delete;
  LentTensors& operator=(const LentTensors&) = delete;
  ~LentTensors();

  const std::filesystem::path& path() const { return path_; }

 private:
  std::filesystem::path path_;
};

}  // namespace pt2kit
