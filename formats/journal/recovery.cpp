#include "formats/journal/recovery.h"

#include "formats/journal/patch.h"
#include "formats/journal/shard_update.h"
#include "formats/zip/zip_format.h"

namespace pt2kit {
namespace {

bool has_signature(const File& archive, uint64_t offset, uint32_t signature) {
  uint32_t found = 0;
  if (archive.size() < sizeof(found) || offset > archive.size() - sizeof(found)) return false;
  archive.read(offset, std::as_writable_bytes(std::span(&found, 1)));
  return found == signature;
}

// If the archive's end signature is intact, the journal is left from a run that never began or that finished, or the
// archive has been replaced since.
bool is_unfinished(const File& archive, const JournalFrame& frame) {
  return archive.size() >= frame.old_size && archive.size() <= frame.new_size &&
         has_signature(archive, frame.old_end_offset, zip_format::kSpoiledEndSignature) &&
         !has_signature(archive, frame.new_end_offset, zip_format::kEndSignature);
}

Recovery recover_archive(const File& archive, const Journal& journal) {
  const JournalFrame& frame = journal.frame();
  if (!is_unfinished(archive, frame)) {
    archive.sync();  // A killed run's last write may still be only in the cache.
    return Recovery::not_needed;
  }
  journal.for_each_undo({frame.old_size}, [&](uint32_t /*file*/, uint64_t offset, std::string_view undo) {
    write_patch(archive, offset, undo);
  });
  archive.resize(frame.old_size);
  archive.sync();
  set_end_signature(archive, frame.old_end_offset, true);
  return Recovery::rolled_back;
}

}  // namespace

Recovery recover(const File& target, const Path& journal) {
  const Journal log(journal);
  const Recovery recovery =
      log.is_of_archive() ? recover_archive(target, log) : ShardUpdate::recover(target.name(), log);
  remove_journal(journal);
  return recovery;
}

bool needs_rollback(const File& archive, const Path& journal) {
  return is_unfinished(archive, Journal(journal).frame());
}

void set_end_signature(const File& archive, uint64_t offset, bool valid) {
  const uint32_t signature = valid ? zip_format::kEndSignature : zip_format::kSpoiledEndSignature;
  archive.write(offset, std::as_bytes(std::span(&signature, 1)));
  archive.sync();
}

}  // namespace pt2kit
