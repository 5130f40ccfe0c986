#pragma once

#include <vector>

#include "formats/io/bytes.h"

namespace pt2kit {

/// A patch replaces `size` bytes with `text`.
struct BytePatch {
  uint64_t offset = 0;
  uint64_t size = 0;
  std::shared_ptr<const std::string> text;
};

/// `original` with patches, which may come in any order and must not overlap.
Bytes patched_bytes(Bytes original, std::vector<BytePatch> patches);

}  // namespace pt2kit
