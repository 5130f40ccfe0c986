#pragma once

#include <vector>
#include "formats/torch/torch_file.h"

namespace pt2kit {

/// Gives the bytes behind values of a `torch.save` file that we cannot interpret, so that they can still be compared.
class RawValues {
 public:
  explicit RawValues(const TorchFile& torch) : torch_(torch) {}

  /// A description of the value that does not depend on the rest of the file, and then each storage that it uses.
  std::vector<Bytes> of(const PickleValue& value);

 private:
  const TorchFile& torch_;
  uint64_t visits_ = 0;
};

}  // namespace pt2kit
