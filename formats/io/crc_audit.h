#pragma once

#include <mutex>
#include <vector>
#include "formats/io/bytes.h"
#include "formats/support/job.h"

namespace pt2kit {

/// Keeps damaged input from coming out under a fresh, valid CRC. It takes the CRC of whatever a command reads while
/// the bytes are still in cache, so an entry that is read whole is not read twice.
class CrcAudit {
 public:
  /// Returns the same bytes, with every read counted towards their CRC.
  Bytes watch(Bytes bytes, uint32_t expected_crc);
  /// Reads what is left of every entry that was read from, and fails if one is damaged.
  void finish(Job& job);
  /// Like `finish`, but only warns. This suits a command that writes nothing, whose answer may show where the damage
  /// lies.
  void finish_with_warnings(Job& job, std::vector<std::string>& warnings);
  /// Reads what is left of every entry, and returns the names of those that are damaged.
  std::vector<std::string> find_damage(Job& job) { return check(job, true); }

 private:
  class Watched;
  std::vector<std::string> check(Job& job, bool unread_too);

  std::mutex mutex_;
  std::vector<std::shared_ptr<Watched>> watched_;
};

}  // namespace pt2kit
