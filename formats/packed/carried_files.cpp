#include "formats/packed/carried_files.h"

#include "formats/io/crc.h"
#include "formats/support/fail.h"
#include "formats/support/text.h"

namespace pt2kit {
namespace {

constexpr std::string_view kOldSide = "pt2kit.old/";
constexpr std::string_view kNewSide = "pt2kit.new/";
constexpr size_t kNameStart = kOldSide.size() + std::string_view("01234567/").size();

std::string section_name(std::string_view side, const std::string& file, const ByteSource& content, const Job& job) {
  return fmt::format("{}{:08x}/{}", side, crc_of(content, job), file);
}

}  // namespace

bool is_file_section(const std::string& name) {
  return name.size() > kNameStart && (name.starts_with(kOldSide) || name.starts_with(kNewSide));
}

std::vector<FileSection> sections_for(const std::vector<FileChange>& files, const Job& job) {
  std::vector<FileSection> sections;
  for (const FileChange& file : files) {
    for (const auto& [side, content] : {std::pair(kOldSide, file.before), std::pair(kNewSide, file.after)}) {
      if (content) sections.push_back({section_name(side, file.name, *content, job), content});
    }
  }
  return sections;
}

std::vector<FileChange> read_carried_files(const TensorSet& set, const Job& job) {
  std::map<std::string, FileChange> by_name;
  for (const NamedTensor& item : set.tensors) {
    if (!is_file_section(item.name)) continue;
    const std::string name = item.name.substr(kNameStart);
    const bool is_old = item.name.starts_with(kOldSide);
    FileChange& file = by_name.try_emplace(name, FileChange{name, nullptr, nullptr}).first->second;
    Bytes& content = is_old ? file.before : file.after;
    const bool is_first = content == nullptr && item.tensor.is_row_major();
    if (is_first) content = item.tensor.pieces[0].bytes;
    if (!is_first || section_name(is_old ? kOldSide : kNewSide, name, *content, job) != item.name)
      fail_damaged("{}: the packed delta is damaged: its file {} fails its CRC", set.name, printable(name));
  }
  std::vector<FileChange> files;
  for (auto& [name, file] : by_name) files.push_back(std::move(file));
  return files;
}

}  // namespace pt2kit
