#include "formats/pt2/container.h"

#include <algorithm>
#include <array>
#include <set>
#include <utility>

#include "formats/io/sniff.h"
#include "formats/support/fail.h"
#include "formats/support/limits.h"
#include "formats/support/text.h"

namespace pt2kit {
namespace {

namespace fs = std::filesystem;

constexpr std::array<std::string_view, 2> kMarkers = {"archive_format", kFlatGraphEntry};

std::string_view base_name(std::string_view path) { return path.substr(path.rfind('/') + 1); }

bool is_litter(std::string_view path) {
  const std::string_view name = base_name(path);
  return path.starts_with("__MACOSX/") || name == ".DS_Store" || name == "Thumbs.db" || name.starts_with("._");
}

/// The shallowest folders that hold the entry that identifies an archive.
std::set<std::string> find_tops(const std::vector<Entry>& entries) {
  std::set<std::string> tops;
  auto least_depth = PTRDIFF_MAX;
  for (const Entry& entry : entries) {
    const std::string_view name = base_name(entry.name);
    if (is_litter(entry.name) || std::ranges::find(kMarkers, name) == kMarkers.end()) continue;
    const ptrdiff_t depth = std::ranges::count(entry.name, '/');
    if (depth < least_depth) tops.clear();
    least_depth = std::min(least_depth, depth);
    if (depth == least_depth) tops.insert(entry.name.substr(0, entry.name.size() - name.size()));
  }
  return tops;
}

Container gather(std::string name, std::vector<Entry> entries, const std::string& default_top) {
  const std::set<std::string> tops = find_tops(entries);
  if (tops.empty()) {
    const bool is_checkpoint =
        std::ranges::any_of(entries, [](const Entry& e) { return e.name.ends_with("/data.pkl"); });
    fail_invalid("{} is not a PT2 archive: {}", name,
                 is_checkpoint ? "it is a torch.save or TorchScript file; a checkpoint goes after --weights"
                               : "it has no archive_format entry");
  }
  if (tops.size() > 1)
    fail_invalid("{} holds several archives: {}", name, printable(join({tops.begin(), tops.end()}, ", ")));
  Container container;
  container.name = std::move(name);
  const std::string& prefix = container.zip_prefix = *tops.begin();
  for (Entry& entry : entries) {
    if (entry.name.ends_with('/')) continue;
    if (!entry.name.starts_with(prefix) || is_litter(entry.name)) {
      container.dropped.push_back(entry.name);
      continue;
    }
    if (!stays_inside(entry.name))
      fail_invalid("{}: the entry {} reaches outside the archive", container.name, printable(entry.name));
    entry.name.erase(0, prefix.size());
    if (!container.index.emplace(entry.name, container.entries.size()).second) {
      fail_invalid("{}: the entry {} appears twice", container.name, printable(entry.name));
    }
    container.entries.push_back(std::move(entry));
  }
  if (container.find(std::string(kFlatGraphEntry))) return container;
  container.top = prefix.empty() ? default_top : base_name(std::string_view(prefix).substr(0, prefix.size() - 1));
  if (container.top.empty() || container.top == ".") container.top = "archive";
  return container;
}

bool is_top_folder(const Path& folder, const InputFiles& files) {
  return std::ranges::any_of(kMarkers, [&](std::string_view marker) { return files.is_present(folder / marker); });
}

void add_entries(const Path& top, const Path& folder, InputFiles& files, std::vector<Entry>& entries) {
  for (const Path& path : files.list(folder)) {
    if (entries.size() >= limits::kEntries)
      fail_invalid("{} has more files than the limit of {}", top.string(), limits::kEntries);
    if (!files.is_folder(path)) {
      entries.push_back({path.lexically_relative(top).string(), files.open(path)});
      continue;
    }
    if (std::error_code ignored; fs::is_symlink(path, ignored))
      fail_invalid("{} is a link to a folder, which an archive may not hold", path.string());
    if (path.native().size() > top.native().size() + limits::kNameBytes)
      fail_invalid("{} nests folders too deeply", top.string());
    add_entries(top, path, files, entries);
  }
}

}  // namespace

std::optional<size_t> Container::find(const std::string& entry_name) const {
  const auto found = index.find(entry_name);
  return found == index.end() ? std::nullopt : std::optional(found->second);
}

const Entry& Container::require(const std::string& entry_name) const {
  const auto found = find(entry_name);
  if (!found) fail_damaged("{} lacks the entry {}", name, printable(entry_name));
  return entries[*found];
}

bool is_archive_zip(const ZipIndex& zip) { return !find_tops(zip.entries).empty(); }

bool is_archive_folder(const Path& folder, const InputFiles& files) {
  return is_top_folder(folder, files) || std::ranges::any_of(files.list(folder), [&](const Path& path) {
           return files.is_folder(path) && is_top_folder(path, files);
         });
}

Container container_of(ZipIndex zip) {
  const uint64_t count = zip.entries.size();
  Container container = gather(zip.file->name(), std::exchange(zip.entries, {}), "");
  container.zip_entry_count = count;
  container.zip = std::move(zip);
  return container;
}

Container open_archive_folder(const Path& folder, InputFiles& files) {
  if (!is_archive_folder(folder, files))
    fail_invalid("{} is not a PT2 archive: it is a folder with no archive_format file", folder.string());
  files.take_folder(folder);
  std::vector<Entry> entries;
  add_entries(folder, folder, files, entries);
  std::error_code error;
  std::ranges::sort(entries, {}, &Entry::name);
  return gather(folder.string(), std::move(entries), fs::canonical(folder, error).filename().string());
}

Container open_container(const Bytes& file, CrcAudit* audit) {
  if (!looks_like_zip(file_start(*file))) fail_wrong_kind(*file, "a PT2 archive");
  return container_of(read_zip(file, audit));
}

}  // namespace pt2kit
