#pragma once

#include <optional>
#include <vector>

#include "formats/io/bytes.h"
#include "formats/io/crc.h"
#include "formats/io/crc_audit.h"

namespace pt2kit {

/// A file in a zip or in a folder.
struct Entry {
  std::string name;
  Bytes bytes;  // The uncompressed content.
  std::optional<uint32_t> crc = {};
  bool compressed = false;
  uint64_t header_offset = 0;
  uint64_t record_offset = 0;

  /// Reads the entry whole and checks its CRC.
  std::string read(uint64_t limit) const;
};

/// A zip's central directory. pt2kit reads it itself because libzip tells no entry's offset in the file.
struct ZipIndex {
  Bytes file;
  std::vector<Entry> entries;
  uint64_t directory_offset = 0;
  uint64_t directory_size = 0;
  uint64_t end_offset = 0;  // The offset of the end-of-central-directory signature.
  std::string comment = {};
};

bool looks_like_zip(std::string_view start);

/// Reads the directory and nothing else. If an audit is given, it watches the entries' bytes.
ZipIndex read_zip(const Bytes& file, CrcAudit* audit = nullptr);

/// Where the data of a stored entry begins.
uint64_t data_offset(const ByteSource& file, const Entry& entry);

/// The offset of every field in the file that repeats a stored entry's CRC.
std::vector<uint64_t> crc_fields(const ByteSource& file, const Entry& entry);

}  // namespace pt2kit
