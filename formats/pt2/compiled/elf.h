#pragma once

#include <map>
#include <vector>

#include "formats/io/bytes.h"

namespace pt2kit {

/// The file offset of each of `names` that a 64-bit ELF library defines. The library is read, never loaded.
std::map<std::string, uint64_t> find_elf_symbols(const ByteSource& library, const std::vector<std::string>& names);

}  // namespace pt2kit
