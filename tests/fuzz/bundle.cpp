#include "tests/fuzz/bundle.h"

#include <map>

#include "formats/support/fail.h"
#include "formats/zip/zip_reader.h"
#include "formats/zip/zip_writer.h"
#include "tests/support/files.h"

namespace pt2kit::test {

std::string bundle_entry(std::string_view name, std::string_view content) {
  return fmt::format("{}{}\n{}", kBundleMagic, name, content);
}

std::string bundle_of_zip(const std::string& zip) {
  std::string bundle;
  for (const Entry& entry : read_zip(memory_bytes("zip", zip)).entries) {
    const std::string content = entry.read(UINT64_MAX);
    if (!looks_like_zip(content)) {
      bundle += bundle_entry(entry.name, content);
      continue;
    }
    for (const Entry& inner : read_zip(memory_bytes("zip", content)).entries)
      bundle += bundle_entry(entry.name + "!" + inner.name, inner.read(UINT64_MAX));
  }
  return bundle;
}

std::vector<std::pair<std::string, std::string>> entries_of_bundle(std::string_view bundle) {
  std::vector<std::pair<std::string, std::string>> entries;
  for (size_t start = bundle.find(kBundleMagic); start != std::string_view::npos;) {
    const size_t end = bundle.find(kBundleMagic, start + kBundleMagic.size());
    const std::string_view entry = bundle.substr(start, end - start).substr(kBundleMagic.size());
    const std::string_view name = entry.substr(0, entry.find('\n'));
    entries.emplace_back(name, entry.substr(std::min(name.size() + 1, entry.size())));
    start = end;
  }
  return entries;
}

std::string bundle_of_folder(const std::filesystem::path& folder) {
  std::map<std::string, std::string> files;
  for (const auto& file : std::filesystem::recursive_directory_iterator(folder)) {
    if (file.is_regular_file()) files[file.path().lexically_relative(folder)] = read_file(file.path());
  }
  std::string bundle;
  for (const auto& [name, content] : files) bundle += bundle_entry(name, content);
  return bundle;
}

std::string zip_of_bundle(std::string_view bundle) {
  using Files = std::vector<std::pair<std::string, std::string>>;
  Files files;
  std::map<std::string, Files> nested;
  for (const auto& [name, content] : entries_of_bundle(bundle)) {
    const size_t split = name.find('!');
    (split == std::string::npos ? files : nested[name.substr(0, split)]).emplace_back(name.substr(split + 1), content);
  }
  for (const auto& [name, inner] : nested) files.emplace_back(name, build_zip(inner));
  return build_zip(files);
}

}  // namespace pt2kit::test
