#pragma once

#include <condition_variable>
#include "formats/support/job.h"
#include "lib/logical/quantized_weight.h"

namespace pt2kit {

/// The new global scale of an NVFP4 weight, or of the weights that an engine fuses and that so share one.
///
/// It follows from the largest new value, which is looked for when the scale is first needed. If not all values are
/// given, or if the user asks for it, the present scale stays while the new values fit under it.
class GlobalScale {
 public:
  /// How much of a weight a source gives.
  enum class Given : uint8_t {
    nothing,
    some_values,
    a_change_of_all,  // As a LoRA is. The floats are then the decoded values with that change.
    all_values,
  };

  GlobalScale(QuantizedWeights sharers, std::optional<float> present, bool prefers_present);

  /// The name of the first weight that shares the scale.
  const std::string& name() const { return sharers_[0]->name; }
  const std::optional<float>& present() const { return present_; }

  // The next three functions must be called before the scale is needed.
  void add(const QuantizedWeight& weight, const Tensor& floats, Given given);
  void set_present(float present) { present_ = present; }
  /// Gives the largest magnitude of all ranks' values, of which `held_peak` is this rank's.
  void set_peak(float peak) { peak_ = peak; }
  float held_peak(const Job& job) const;

  /// Any thread may call these. The threads that arrive during the search share it.
  float value() { return decided().value; }
  /// Whether the present scale stays, where quantizing all the weights afresh would or might give another.
  bool is_kept() { return decided().is_kept; }
  /// Why the new values cannot be given a scale, or "".
  const std::string& refusal() { return decided().refusal; }

 private:
  struct Decision {
    float value = 1;
    bool is_kept = false;
    std::string refusal = {};
  };

  const Decision& decided();
  Decision decide(float peak) const;

  QuantizedWeights sharers_;
  std::vector<Given> given_;
  std::vector<Tensor> floats_;
  std::optional<float> present_;
  bool prefers_present_;
  std::optional<float> peak_;

  std::mutex mutex_;
  std::condition_variable searched_;
  size_t next_tensor_ = 0;
  int64_t next_element_ = 0;
  size_t searching_ = 0;  // The number of threads that are reading a piece.
  float largest_ = 0;
  std::exception_ptr failure_;
  std::optional<Decision> decision_;
};

}  // namespace pt2kit
