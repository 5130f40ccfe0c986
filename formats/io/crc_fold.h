#pragma once

#include "formats/io/bytes.h"

namespace pt2kit {

/// Continues a CRC-32. On processors with 256-bit carry-less multiplication it is twice as fast as the libdeflate
/// that distributions ship, which is what lets a checked load keep up with a plain read.
uint32_t extend_crc(uint32_t crc, ConstByteSpan data);

}  // namespace pt2kit
