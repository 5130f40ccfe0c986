#pragma once

#include "formats/io/bytes.h"

namespace pt2kit {

/// Decompresses the entries of one zip with libzip, into one shared temporary file.
class Inflater;

std::shared_ptr<Inflater> make_inflater(Bytes zip);

/// The entry at `index` of the central directory. It is inflated, and its CRC checked, when it is first read.
Bytes inflated_bytes(std::shared_ptr<Inflater> inflater, uint64_t index, std::string name, uint64_t size);

}  // namespace pt2kit
