#pragma once

#include <map>
#include <vector>

#include <set>
#include "formats/io/bytes.h"

namespace pt2kit {

/// The file offset of each of `names` that a 64-bit ELF library defines. The library is read, never loaded.
std::map<std::string, uint64_t> find_elf_symbols(const ByteSource& library, const std::vector<std::string>& names);

/// The architecture that a library is for, as `uname -m` names it.
std::string elf_machine(const ByteSource& library);

/// The symbol versions that a library needs, as pairs such as "libc.so.6" and "GLIBC_2.34".
std::set<std::pair<std::string, std::string>> elf_versions_needed(const ByteSource& library);
std::set<std::string> elf_versions_defined(const ByteSource& library);

}  // namespace pt2kit
