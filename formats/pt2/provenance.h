#pragma once

#include <string>
#include <string_view>
#include "formats/pt2/archive.h"
#include "formats/pt2/container.h"
#include "formats/support/job.h"

namespace pt2kit {

/// The entry that holds an archive's provenance. PyTorch ignores it, and it lies outside `extra/` so that users' extra
/// files stay theirs alone.
inline const std::string kProvenanceEntry = "pt2kit/notes.json";

/// A digest of all the entries that can hold weights, so that a change by another program shows.
class WeightsDigest {
 public:
  static bool covers(std::string_view entry_name);
  /// Adds an entry. The order does not matter, and entries that cannot hold weights are ignored.
  void add(std::string_view entry_name, uint32_t crc);
  /// The digest as text, which always has the same length.
  std::string text() const;

 private:
  uint64_t sum_ = 0;
};

/// The digest of a zip, from the CRCs that it lists.
WeightsDigest digest_of(const Container& container);
/// Reads an archive's provenance. A zip counts as modified if its digest is not the recorded one.
Provenance read_provenance(const Container& container);
/// Makes that check for a folder, which has no CRCs. It reads all the weights if a digest was recorded.
void check_folder_digest(const Container& container, Provenance& provenance, const Job& job);
/// The entry's content, which keeps any keys of the present entry that pt2kit does not know. The text is padded to a
/// fixed size, so that an in-place update can overwrite it.
std::string provenance_text(const Container& container, const Provenance& provenance, const WeightsDigest& digest);

}  // namespace pt2kit
