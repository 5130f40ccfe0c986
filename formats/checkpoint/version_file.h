#pragma once

#include <map>
#include <optional>
#include <string>
#include "formats/checkpoint/merged_adapters.h"
#include "formats/io/file.h"

namespace pt2kit {

/// The record that pt2kit keeps of a checkpoint. It is a file of its own, since a header cannot grow in place. The
/// record names the CRCs of the checkpoint's files, so it does not vouch for weights that were saved over them.
struct VersionFile {
  struct Digest {
    uint64_t size = 0;
    uint32_t crc = 0;
    bool operator==(const Digest&) const = default;
  };

  std::optional<std::string> version;  // The version is empty if only adapters are recorded.
  bool is_modified = false;
  std::map<std::string, Digest> files = {};  // The digest of each file, by its name below the checkpoint's folder.
  std::string channel_entry = {};
  MergedAdapters adapters = {};
  // `Provenance` explains the next two members.
  std::optional<std::vector<std::string>> bases = {};
  std::optional<std::map<std::string, std::string>> pulled_files = {};

  /// `lead` is the checkpoint's index, or its first file.
  static Path path_beside(const Path& lead);
  static VersionFile parse(std::string_view text, std::string_view name);
  std::string text() const;
  void publish(const Path& lead) const;
  static void remove(const Path& lead);
};

/// Whether a name is that of a file or folder that pt2kit keeps beside a model for itself.
bool is_own_file(const std::string& name);

// Stores a file's CRC in the nanoseconds of its modification time. Any write changes the time, so a file that still has
// its stamp need not be read to know its CRC.
void stamp_crc(const File& file, uint32_t crc);
bool has_crc_stamp(const Path& path, uint32_t crc);

}  // namespace pt2kit
