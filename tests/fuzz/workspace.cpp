#include "tests/fuzz/workspace.h"

#include <fstream>

#include "formats/io/crc.h"
#include "formats/support/text.h"
#include "pt2kit/extract.h"
#include "tests/fuzz/bundle.h"

namespace pt2kit::test {

Path scratch(const std::string& name) {
  static const TemporaryFolder folder;
  return folder / name;
}

Path saved_as(const std::string& name, std::string_view content) {
  write_file(scratch(name), std::string(content));
  return scratch(name);
}

Path folder_of_bundle(std::string_view bundle, const Mend& mend) {
  Path folder = scratch("folder");
  std::filesystem::remove_all(folder);
  for (auto& [name, content] : entries_of_bundle(bundle)) {
    if (!stays_inside(name) || name.find('\0') != std::string::npos || name.size() > 200) continue;
    if (mend) mend(name, content);
    std::error_code ignored;
    std::filesystem::create_directories((folder / name).parent_path(), ignored);
    std::ofstream(folder / name) << content;
  }
  return folder;
}

void require(bool condition, const char* promise) {
  if (!condition) throw std::logic_error(promise);
}

bool is_small(const InspectReport& report) {
  for (const ModelInfo& model : report.models) {
    if (std::ranges::any_of(model.tensors, [](const TensorInfo& tensor) { return tensor.bytes > kLargestJobBytes; }))
      return false;
  }
  return true;
}

bool read_as_source(const Path& path, InspectReport& report) {
  if (!succeeds([&] { report = inspect(path, {"", {}, {}, "", false, true}, kSerial); })) return false;
  if (!is_small(report)) return true;
  succeeds([&] { inspect(path, {"", {}, {}, "", true, false}, kSerial); });
  if (succeeds([&] { extract(path, scratch("extracted"), {}, kSerial); }))
    require(succeeds([&] { inspect(scratch("extracted")); }), "what extract writes opens again");
  return true;
}

std::string with_mended_crcs(std::string journal) {
  if (journal.size() < 56) return journal;
  const auto mend = [&](size_t at, size_t first, size_t size) {
    journal.replace(at, 4, packed<uint32_t>({crc_of(as_bytes(std::string_view(journal).substr(first, size)))}));
  };
  journal.replace(44, 8, packed<uint64_t>({journal.size()}));
  mend(52, 0, 52);
  for (size_t at = 56, size = 0; at + 16 <= journal.size(); at += 16 + size) {
    size = load<uint32_t>(&journal[at + 4]);
    mend(at, at + 4, 12 + size);
  }
  return journal;
}

}  // namespace pt2kit::test
