#pragma once

#include <functional>
#include <mutex>
#include <optional>
#include "formats/numeric/vector_kernels.h"
#include "formats/tensor/tensor.h"

namespace pt2kit {

/// The elements that a codec works on at once, so that its buffers stay in cache.
constexpr int64_t kCodedElements = 1 << 15;

/// The figures that quantizing one weight gathers, on any thread. They are counted whenever codes are read.
class EncodeTally {
 public:
  struct Figures {
    Deviation error = {};
    uint64_t unsound = 0;  // Values that are not finite, or share a scale with one, or whose scale would not be.
    uint64_t changed = 0;  // Floats that differ from the previous ones, if those are known.
    uint64_t erased = 0;   // And of those, the ones that kept their code.

    void add(const Deviation& other);
    /// Each argument points to `count` floats.
    void count_erased(const float* old_values, const float* values, const float* old_levels, const float* levels,
                      size_t count);
  };

  void add(const Figures& other);
  /// Call this only when no thread adds to the tally any more.
  const Figures& figures() const { return figures_; }

 private:
  std::mutex mutex_;
  Figures figures_;
};

/// Floats that are to be quantized.
struct Unquantized {
  /// The values that a weight held before, to tell which changes rounding erases.
  struct Previous {
    Tensor values;
    Tensor codes;
  };

  Tensor values;
  std::shared_ptr<EncodeTally> tally = std::make_shared<EncodeTally>();
  std::optional<Previous> previous = {};
  /// Gives the global scale to a codec that needs one, on any thread.
  std::function<float()> global_scale = {};
};

/// A float32 tensor of one element, whose value is asked for whenever it is read.
Tensor computed_scalar(std::function<float()> value);

/// Reads floats as float32, after rounding them to `dtype`. A value that overflows becomes infinite.
void read_rounded(const Tensor& values, Range range, DType dtype, float* out);
void round_all(float* values, size_t count, DType dtype);
float rounded(float value, DType dtype);

}  // namespace pt2kit
