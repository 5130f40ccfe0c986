#pragma once

#include <map>
#include <optional>
#include <string>
#include "formats/checkpoint/merged_adapters.h"
#include "formats/io/file.h"

namespace pt2kit {

/// What pt2kit records of a checkpoint, in a file beside it, since a header cannot grow in place. It names the files'
/// CRCs, so that it says nothing of weights that were saved over them.
struct VersionFile {
  struct Digest {
    uint64_t size = 0;
    uint32_t crc = 0;
    bool operator==(const Digest&) const = default;
  };

  std::optional<std::string> version;  // Nothing if only adapters are recorded.
  bool is_modified = false;
  std::map<std::string, Digest> files = {};  // By name below its folder.
  std::string channel_mark = {};
  MergedAdapters adapters = {};

  /// `lead` is the checkpoint's index, or its first file.
  static Path path_beside(const Path& lead);
  static VersionFile parse(std::string_view text, std::string_view name);
  std::string text() const;
  void publish(const Path& lead) const;
  static void remove(const Path& lead);
};

// A file whose CRC we took has that in the nanoseconds of its time. Any write changes them, so while they hold, the
// file need not be read to know its CRC.
void stamp_crc(const File& file, uint32_t crc);
bool has_crc_stamp(const Path& path, uint32_t crc);

}  // namespace pt2kit
