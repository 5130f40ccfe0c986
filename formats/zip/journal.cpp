#include "formats/zip/journal.h"

#include <unistd.h>

#include <functional>

#include "formats/io/crc.h"
#include "formats/support/fail.h"
#include "formats/zip/zip_format.h"

namespace pt2kit {
namespace {

constexpr std::string_view kJournalMagic = "PT2KITJ\n";
constexpr uint32_t kJournalVersion = 1;
constexpr uint64_t kJournalHeaderBytes = 56;
constexpr uint64_t kUndoHeaderBytes = 16;
constexpr uint64_t kLargestUndoBytes = uint64_t{16} << 20;

JournalFrame read_frame(const ByteSource& journal) {
  const std::string header = journal.read_string(0, kJournalHeaderBytes);
  ByteReader in(header, "the journal");
  if (in.take(kJournalMagic.size()) != kJournalMagic)
    fail_invalid("{} is not a pt2kit journal; move it away", journal.name());
  if (const auto version = in.next<uint32_t>(); version != kJournalVersion) {
    fail_invalid("{} has format version {}, which this pt2kit does not know; upgrade pt2kit", journal.name(), version);
  }
  const auto frame = in.next<JournalFrame>();
  const auto size = in.next<uint64_t>();
  if (in.next<uint32_t>() != crc_of(as_bytes(header).first(kJournalHeaderBytes - 4)) || size != journal.size()) {
    fail_damaged("{} is damaged or cut off, so the update cannot be rolled back", journal.name());
  }
  return frame;
}

/// A record is a CRC of the rest of it, a size, an offset and the old bytes.
void for_each_undo(const ByteSource& journal, uint64_t archive_size,
                   const std::function<void(uint64_t, ConstByteSpan)>& visit) {
  for (uint64_t at = kJournalHeaderBytes; at < journal.size();) {
    const uint64_t size = load<uint32_t>(journal.read_string(at + 4, 4).data());
    const std::string record = journal.read_string(at, kUndoHeaderBytes + std::min(size, kLargestUndoBytes));
    const auto offset = load<uint64_t>(&record[8]);
    if (load<uint32_t>(record.data()) != crc_of(as_bytes(record).subspan(4)) || offset > archive_size ||
        size > archive_size - offset) {
      fail_damaged("{} is damaged, so the update cannot be rolled back", journal.name());
    }
    visit(offset, as_bytes(record).subspan(kUndoHeaderBytes));
    at += record.size();
  }
}

bool has_signature(const File& archive, uint64_t offset, uint32_t signature) {
  uint32_t found = 0;
  if (archive.size() < sizeof(found) || offset > archive.size() - sizeof(found)) return false;
  archive.read(offset, std::as_writable_bytes(std::span(&found, 1)));
  return found == signature;
}

// A journal beside a file that lacks the mark is left from a run that never began or that finished, or the file has
// been replaced since.
bool is_unfinished(const File& archive, const JournalFrame& frame) {
  return archive.size() >= frame.old_size && archive.size() <= frame.new_size &&
         has_signature(archive, frame.old_end_offset, zip_format::kSpoiledEndSignature) &&
         !has_signature(archive, frame.new_end_offset, zip_format::kEndSignature);
}

}  // namespace

Path journal_path(const Path& archive) {
  std::error_code error;
  Path path = std::filesystem::is_symlink(archive, error) ? std::filesystem::canonical(archive, error) : archive;
  return path += ".pt2-journal";
}

void JournalWriter::add(uint64_t offset, ConstByteSpan old_bytes) {
  std::string record(4, '\0');
  append(record, static_cast<uint32_t>(old_bytes.size()));
  append(record, offset);
  record.append(reinterpret_cast<const char*>(old_bytes.data()), old_bytes.size());
  const uint32_t crc = crc_of(as_bytes(record).subspan(4));
  std::memcpy(record.data(), &crc, sizeof(crc));
  const std::lock_guard lock(mutex_);
  pending_ += record;
  if (pending_.size() >= 1 << 20) flush();
}

void JournalWriter::flush() {
  file_.write(kJournalHeaderBytes + written_, as_bytes(pending_));
  written_ += pending_.size();
  pending_.clear();
}

void JournalWriter::publish(const JournalFrame& frame, const File& archive) {
  flush();
  std::string header(kJournalMagic);
  append(header, kJournalVersion);
  append(header, frame);
  append(header, kJournalHeaderBytes + written_);
  append(header, crc_of(as_bytes(header)));
  file_.write(0, as_bytes(header));
  file_.take_permissions(archive.status());  // It holds some of the archive's weights.
  file_.publish();
}

void set_end_signature(const File& archive, uint64_t offset, bool valid) {
  const uint32_t signature = valid ? zip_format::kEndSignature : zip_format::kSpoiledEndSignature;
  archive.write(offset, std::as_bytes(std::span(&signature, 1)));
  archive.sync();
}

bool needs_rollback(const File& archive, const Path& journal) {
  return is_unfinished(archive, read_frame(*open_bytes(journal)));
}

bool recover(const File& archive, const Path& journal) {
  const Bytes log = open_bytes(journal);
  const JournalFrame frame = read_frame(*log);
  const bool unfinished = is_unfinished(archive, frame);
  if (unfinished) {
    for_each_undo(*log, frame.old_size, [](uint64_t /*offset*/, ConstByteSpan /*bytes*/) {});
    for_each_undo(*log, frame.old_size, [&](uint64_t offset, ConstByteSpan bytes) { archive.write(offset, bytes); });
    archive.resize(frame.old_size);
    archive.sync();
    set_end_signature(archive, frame.old_end_offset, true);
  } else {
    archive.sync();  // A killed run's last write may still be only in the cache.
  }
  remove_journal(journal);
  return unfinished;
}

void remove_journal(const Path& journal) {
  if (unlink(journal.c_str()) != 0) fail_errno("remove", journal.string());
  sync_parent_folder(journal);
}

}  // namespace pt2kit
