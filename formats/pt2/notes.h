#pragma once

#include <string>
#include <string_view>
#include "formats/pt2/archive.h"
#include "formats/pt2/container.h"
#include "formats/support/job.h"

namespace pt2kit {

/// PyTorch ignores it, and it is outside `extra/` so that users' extra files stay theirs alone.
inline const std::string kNotesEntry = "pt2kit/notes.json";

/// Stands for all the entries that can hold weights, so that a change by another program shows.
class WeightsDigest {
 public:
  static bool covers(std::string_view entry_name);
  /// In any order. Entries that it does not cover are ignored.
  void add(std::string_view entry_name, uint32_t crc);
  /// Always of one length.
  std::string text() const;

 private:
  uint64_t sum_ = 0;
};

/// From the CRCs that a zip lists.
WeightsDigest digest_of(const Container& container);
/// Those of a zip are marked as modified if its digest is not the recorded one.
Notes read_notes(const Container& container);
/// Does that for a folder, which has no CRCs. It reads all the weights if a digest was recorded.
void check_folder_digest(const Container& container, Notes& notes, const Job& job);
/// The entry's content, with any keys that the archive's present notes have and we do not know. It is padded to a
/// fixed size, so that an in-place update can overwrite it.
std::string notes_text(const Container& container, const Notes& notes, const WeightsDigest& digest);

}  // namespace pt2kit
