#include "tests/fuzz/bundle.h"

#include <map>

#include "formats/support/fail.h"
#include "formats/zip/zip_reader.h"
#include "formats/zip/zip_writer.h"

namespace pt2kit::test {

std::string bundle_entry(std::string_view name, std::string_view content) {
  return fmt::format("{}{}\n{}", kBundleMark, name, content);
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

std::string zip_of_bundle(std::string_view bundle) {
  using Files = std::vector<std::pair<std::string, std::string>>;
  Files files;
  std::map<std::string, Files> nested;
  for (size_t start = bundle.find(kBundleMark); start != std::string_view::npos;) {
    const size_t end = bundle.find(kBundleMark, start + kBundleMark.size());
    const std::string_view entry = bundle.substr(start, end - start).substr(kBundleMark.size());
    const std::string name(entry.substr(0, entry.find('\n')));
    const std::string content(entry.substr(std::min(name.size() + 1, entry.size())));
    const size_t split = name.find('!');
    (split == std::string::npos ? files : nested[name.substr(0, split)]).emplace_back(name.substr(split + 1), content);
    start = end;
  }
  for (const auto& [name, inner] : nested) files.emplace_back(name, build_zip(inner));
  return build_zip(files);
}

}  // namespace pt2kit::test
