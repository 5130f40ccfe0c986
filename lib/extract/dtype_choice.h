#pragma once

#include <optional>

#include "formats/checkpoint/tensor_set.h"
#include "pt2kit/changes.h"

namespace pt2kit {

/// The dtype that `--dtype` names, or nothing if the name is empty.
std::optional<DType> chosen_dtype(std::string name);

/// Decides which tensors of a source `--dtype` casts. Some tensors, such as a router's bias, give another model once
/// they are rounded to 16 bits, so transformers keeps them in float32.
class DtypeChoice {
 public:
  DtypeChoice(const TensorSet& set, std::optional<DType> wanted);

  DType dtype_for(const NamedTensor& item);
  /// Names the tensors that have stayed float32.
  void report_kept(ChangeReport& report) const;

 private:
  bool stays_float32(const NamedTensor& item) const;

  std::optional<DType> wanted_;
  bool is_narrow_already_ = false;
  std::vector<std::string> kept_parts_;  // A tensor stays float32 if its name holds one of these.
  std::vector<std::string> kept_;
};

}  // namespace pt2kit
