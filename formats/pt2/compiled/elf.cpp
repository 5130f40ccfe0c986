#include "formats/pt2/compiled/elf.h"

#include <elf.h>

#include <algorithm>

#include "formats/support/fail.h"

namespace pt2kit {
namespace {

template <typename T>
std::vector<T> read_table(const ByteSource& file, uint64_t offset, uint64_t count) {
  constexpr uint64_t kLargestTableBytes = uint64_t{256} << 20;
  if (count > kLargestTableBytes / sizeof(T))
    fail_damaged("{} is damaged: an ELF table claims {} rows", file.name(), count);
  file.check_range(offset, count * sizeof(T));
  std::vector<T> rows(count);
  file.read(offset, std::as_writable_bytes(std::span(rows)));
  return rows;
}

}  // namespace

std::map<std::string, uint64_t> find_elf_symbols(const ByteSource& library, const std::vector<std::string>& names) {
  const Elf64_Ehdr header = read_table<Elf64_Ehdr>(library, 0, 1).front();
  if (std::memcmp(header.e_ident, ELFMAG, SELFMAG) != 0 || header.e_ident[EI_CLASS] != ELFCLASS64 ||
      header.e_ident[EI_DATA] != ELFDATA2LSB || header.e_shentsize != sizeof(Elf64_Shdr)) {
    fail_invalid("{} is not a 64-bit little-endian ELF library", library.name());
  }
  const auto sections = read_table<Elf64_Shdr>(library, header.e_shoff, header.e_shnum);
  std::map<std::string, uint64_t> offsets;
  for (const Elf64_Word type : {SHT_DYNSYM, SHT_SYMTAB}) {
    const auto table = std::ranges::find(sections, type, &Elf64_Shdr::sh_type);
    if (table == sections.end() || table->sh_link >= sections.size() || offsets.size() == names.size()) continue;
    const auto strings =
        read_table<char>(library, sections[table->sh_link].sh_offset, sections[table->sh_link].sh_size);
    for (const Elf64_Sym& symbol :
         read_table<Elf64_Sym>(library, table->sh_offset, table->sh_size / sizeof(Elf64_Sym))) {
      if (symbol.st_name >= strings.size() || symbol.st_shndx == SHN_UNDEF || symbol.st_shndx >= sections.size())
        continue;
      const std::string_view rest(&strings[symbol.st_name], strings.size() - symbol.st_name);
      const Elf64_Shdr& section = sections[symbol.st_shndx];
      for (const std::string& name : names) {
        if (!rest.starts_with(std::string_view(name.c_str(), name.size() + 1)) || section.sh_type == SHT_NOBITS)
          continue;
        const uint64_t within = symbol.st_value - section.sh_addr;
        library.check_range(section.sh_offset, section.sh_size);
        if (within > section.sh_size)
          fail_damaged("{} is damaged: the symbol {} lies outside its section", library.name(), name);
        offsets.emplace(name, section.sh_offset + within);
      }
    }
  }
  return offsets;
}

}  // namespace pt2kit
