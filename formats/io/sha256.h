#pragma once

#include <string>
#include "formats/io/bytes.h"

namespace pt2kit {

/// The SHA-256 of some bytes, in lower-case hex.
std::string sha256_of(ConstByteSpan data);
std::string sha256_of(const ByteSource& bytes);

}  // namespace pt2kit
