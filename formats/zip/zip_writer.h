#pragma once

#include <cstdint>
#include <string>
#include <utility>
#include <vector>

namespace pt2kit {

/// The framing of a zip whose entries are stored and aligned, which libzip cannot write. Every entry's offset is known
/// before its bytes are, so that entries can be written in any order. Nothing depends on the time or the machine.
class ZipLayout {
 public:
  struct Member {
    std::string name;
    uint64_t size = 0;
    uint64_t header_offset = 0;
    uint64_t data_offset = 0;
    uint32_t crc = 0;
  };

  /// `start` is where the first added entry goes, for adding to a zip that has entries already.
  explicit ZipLayout(uint64_t start = 0) : end_(start) {}

  const Member& add(std::string name, uint64_t size);
  void set_crc(size_t index, uint32_t crc) { members_[index].crc = crc; }
  const std::vector<Member>& members() const { return members_; }

  /// The bytes between a member's header offset and its data.
  static std::string local_header(const Member& member);
  uint64_t directory_offset() const { return end_; }
  /// The central directory and the end records, after `earlier_count` records that are kept as they were.
  std::string directory(std::string earlier_records = {}, uint64_t earlier_count = 0) const;

  std::string comment;  // The comment of the whole zip, of at most 65,535 bytes.

 private:
  std::vector<Member> members_;
  uint64_t end_;
};

/// A whole zip of (name, content) pairs, in memory.
std::string build_zip(const std::vector<std::pair<std::string, std::string>>& files);

}  // namespace pt2kit
