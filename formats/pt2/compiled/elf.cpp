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

std::vector<Elf64_Shdr> read_sections(const ByteSource& library) {
  const Elf64_Ehdr header = read_table<Elf64_Ehdr>(library, 0, 1).front();
  if (std::memcmp(header.e_ident, ELFMAG, SELFMAG) != 0 || header.e_ident[EI_CLASS] != ELFCLASS64 ||
      header.e_ident[EI_DATA] != ELFDATA2LSB || header.e_shentsize != sizeof(Elf64_Shdr)) {
    fail_invalid("{} is not a 64-bit little-endian ELF library", library.name());
  }
  return read_table<Elf64_Shdr>(library, header.e_shoff, header.e_shnum);
}

/// A section of version records, which are linked by their offsets.
class VersionTable {
 public:
  VersionTable(const ByteSource& library, Elf64_Word type) : library_(library) {
    const auto sections = read_sections(library);
    const auto table = std::ranges::find(sections, type, &Elf64_Shdr::sh_type);
    if (table == sections.end() || table->sh_link >= sections.size()) return;
    section_ = *table;
    strings_ = read_table<char>(library, sections[table->sh_link].sh_offset, sections[table->sh_link].sh_size);
  }

  /// Calls `visit(record, its offset)` along a list.
  template <typename Record, typename Visit>
  void follow(uint64_t offset, Elf64_Word Record::* next, const Visit& visit) {
    constexpr unsigned kMostRecords = 10'000;
    for (bool goes_on = section_.sh_size > 0; goes_on;) {
      if (++records_ > kMostRecords) fail_damaged("{} is damaged: its list of versions does not end", library_.name());
      const auto record = at<Record>(offset);
      visit(record, offset);
      offset += record.*next;
      goes_on = record.*next != 0;
    }
  }

  template <typename Record>
  Record at(uint64_t offset) const {
    return read_table<Record>(library_, checked_add(section_.sh_offset, offset), 1).front();
  }

  std::string text(uint64_t offset) const {
    constexpr size_t kLongestName = 256;
    if (offset >= strings_.size()) fail_damaged("{} is damaged: a version has no name", library_.name());
    return {&strings_[offset], strnlen(&strings_[offset], std::min<size_t>(strings_.size() - offset, kLongestName))};
  }

 private:
  const ByteSource& library_;
  Elf64_Shdr section_{};
  std::vector<char> strings_;
  unsigned records_ = 0;
};

}  // namespace

std::string elf_machine(const ByteSource& library) {
  const Elf64_Ehdr header = read_table<Elf64_Ehdr>(library, 0, 1).front();
  if (std::memcmp(header.e_ident, ELFMAG, SELFMAG) != 0) fail_invalid("{} is not an ELF library", library.name());
  const uint16_t code = header.e_ident[EI_DATA] == ELFDATA2LSB ? header.e_machine : __builtin_bswap16(header.e_machine);
  const std::map<uint16_t, std::string> names = {
      {EM_X86_64, "x86_64"}, {EM_AARCH64, "aarch64"}, {EM_PPC64, "ppc64le"}, {EM_S390, "s390x"}, {EM_RISCV, "riscv64"}};
  return names.contains(code) ? names.at(code) : fmt::format("ELF machine {}", code);
}

std::set<std::pair<std::string, std::string>> elf_versions_needed(const ByteSource& library) {
  VersionTable table(library, SHT_GNU_verneed);
  std::set<std::pair<std::string, std::string>> versions;
  table.follow(0, &Elf64_Verneed::vn_next, [&](const Elf64_Verneed& file, uint64_t offset) {
    table.follow(offset + file.vn_aux, &Elf64_Vernaux::vna_next, [&](const Elf64_Vernaux& version, uint64_t /*at*/) {
      if ((version.vna_flags & VER_FLG_WEAK) == 0)
        versions.emplace(table.text(file.vn_file), table.text(version.vna_name));
    });
  });
  return versions;
}

std::set<std::string> elf_versions_defined(const ByteSource& library) {
  VersionTable table(library, SHT_GNU_verdef);
  std::set<std::string> versions;
  table.follow(0, &Elf64_Verdef::vd_next, [&](const Elf64_Verdef& version, uint64_t offset) {
    versions.insert(table.text(table.at<Elf64_Verdaux>(offset + version.vd_aux).vda_name));
  });
  return versions;
}

std::map<std::string, uint64_t> find_elf_symbols(const ByteSource& library, const std::vector<std::string>& names) {
  const auto sections = read_sections(library);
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
