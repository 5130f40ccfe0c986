#include "formats/checkpoint/version_file.h"

#include <unistd.h>
#include <array>
#include "formats/io/json.h"
#include "formats/io/output_file.h"
#include "formats/support/text.h"

namespace pt2kit {
namespace {

// Format 2 lets the version be null. A file that names a version is written in format 1, which every release reads.
constexpr int64_t kVersionFileFormat = 2;

// A stamp is never a round number, which a file system with coarse times would give by itself.
int64_t stamp_of(uint32_t crc) { return crc % 1'000'000'000 | 1; }

}  // namespace

Path VersionFile::path_beside(const Path& lead) { return Path(lead) += ".pt2-version"; }

VersionFile VersionFile::parse(std::string_view text, std::string_view name) {
  const Json document = parse_json(text, name);
  return reading_json(name, [&] {
    if (const int64_t format = integer_at(document, "format_version"); format > kVersionFileFormat)
      fail_invalid("format version {} is newer than this pt2kit knows; upgrade pt2kit", format);
    VersionFile read{.is_modified = document.at("modified").get<bool>(),
                     .adapters = MergedAdapters::from(member_or_null(document, "adapters"))};
    if (const Json& given = document.at("version"); !given.is_null()) read.version = to_text(given);
    for (const auto& [file, digest] : to_object(document.at("files")))
      read.files[file] = {static_cast<uint64_t>(integer_at(digest, "size")),
                          static_cast<uint32_t>(integer_at(digest, "crc32"))};
    if (const Json& entry_id = member_or_null(document, "channel"); !entry_id.is_null())
      read.channel_entry = to_text(entry_id);
    if (document.contains("bases")) read.bases = document.at("bases").get<std::vector<std::string>>();
    if (document.contains("pulled_files"))
      read.pulled_files = document.at("pulled_files").get<std::map<std::string, std::string>>();
    return read;
  });
}

std::string VersionFile::text() const {
  Json digests = Json::object();
  for (const auto& [name, digest] : files) add_member(digests, name, {{"size", digest.size}, {"crc32", digest.crc}});
  Json document = {{"format_version", version ? 1 : kVersionFileFormat},
                   {"version", version ? Json(*version) : Json()},
                   {"modified", is_modified},
                   {"files", std::move(digests)}};
  if (!channel_entry.empty()) document["channel"] = channel_entry;
  if (!adapters.empty()) document["adapters"] = adapters.json();
  if (bases) document["bases"] = *bases;
  if (pulled_files && !channel_entry.empty()) document["pulled_files"] = *pulled_files;
  return dump_json(document) + "\n";
}

void VersionFile::publish(const Path& lead) const {
  OutputFile file(path_beside(lead), OutputFile::Links::replace);
  file.write(0, as_bytes(text()));
  file.publish();
}

void VersionFile::remove(const Path& lead) {
  const Path path = path_beside(lead);
  if (!is_present(path)) return;
  if (unlink(path.c_str()) != 0) fail_errno("remove", path.string());
  sync_parent_folder(path);
}

bool is_own_file(const std::string& name) {
  return matches_any({"*.pt2-version", "*.pt2-journal", "*.pt2-pulling", "*.pt2-next", "*.pt2-swap", "*.pt2-served",
                      ".pt2kit-*.partial"},
                     name);
}

// If stamping fails, the file is merely read again the next time.
void stamp_crc(const File& file, uint32_t crc) {
  const std::array<timespec, 2> times{{{0, UTIME_OMIT}, {file.status().st_mtim.tv_sec, stamp_of(crc)}}};
  futimens(file.descriptor(), times.data());
}

bool has_crc_stamp(const Path& path, uint32_t crc) {
  struct stat status{};
  return stat(path.c_str(), &status) == 0 && status.st_mtim.tv_nsec == stamp_of(crc);
}

}  // namespace pt2kit
