#pragma once

#include <memory>
#include "formats/checkpoint/tensor_set.h"
#include "formats/io/file.h"

namespace pt2kit {

/// The state behind a `LentTensors`.
struct Loan {
  TensorSet set;
  bool is_on_host = true;
  std::map<const ByteSource*, uintptr_t> addresses;  // Where the bytes of each tensor or slice begin.

  bool overlaps(const void* memory, uint64_t size) const;
};

/// The loan of a living `LentTensors` that has this path, or null. Only `locate` asks, where a caller's path enters the
/// library.
std::shared_ptr<const Loan> find_loan(const Path& path);

}  // namespace pt2kit
