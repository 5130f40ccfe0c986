#pragma once

#include "formats/journal/recovery.h"
#include "formats/pt2/archive.h"
#include "formats/pt2/provenance.h"
#include "lib/plan/plan.h"
#include "lib/sink/patch_set.h"

namespace pt2kit {

/// Changes an archive where it lies. Constructing one runs the edits and touches nothing, so that a refusal costs
/// nothing; `commit` then makes all the changes or none.
class InPlaceUpdate {
 public:
  InPlaceUpdate(const File& file, const Archive& archive, const Plan& plan, Job& job);

  /// Returns the number of bytes changed.
  uint64_t commit(Operation& operation);

 private:
  const Entry& changeable_entry(size_t index) const;
  void stage_storages(const Plan& plan, Job& job);
  /// Replaces a few bytes of an entry.
  void patch_entry(size_t entry, uint64_t offset, const std::string& content);
  void patch_file(uint64_t offset, const std::string& content);
  WeightsDigest new_digest() const;
  void stage_provenance(const std::string& text);
  void stage_crcs();
  void stage_new_directory(const std::string& provenance_text);

  const File& file_;
  const Archive& archive_;
  const ZipIndex& zip_;
  Path journal_path_;
  PatchSet patches_;
  JournalFrame frame_;
  std::map<uint64_t, std::string> directory_patches_;  // The patches, by their offsets in the directory.
  std::map<size_t, uint32_t> crc_changes_;             // By entry: what to xor its CRC with.
  std::string tail_;                                   // Added after the old end.
};

}  // namespace pt2kit
