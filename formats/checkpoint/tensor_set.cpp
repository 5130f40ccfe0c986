#include "formats/checkpoint/tensor_set.h"

#include <algorithm>

#include "formats/support/fail.h"
#include "formats/support/limits.h"

namespace pt2kit {

bool same_raw_bytes(const std::vector<Bytes>& a, const std::vector<Bytes>& b) {
  return !a.empty() && std::ranges::equal(a, b, same_bytes);
}

void check_tensor_count(size_t count) {
  if (count > limits::kTensors) fail_invalid("it holds more than the limit of {} tensors", limits::kTensors);
}

}  // namespace pt2kit
