#include "formats/journal/journal.h"

#include <unistd.h>
#include "formats/io/crc.h"
#include "formats/journal/patch.h"
#include "formats/support/fail.h"

namespace pt2kit {
namespace {

constexpr std::string_view kJournalMagic = "PT2KITJ\n";
constexpr uint32_t kJournalVersion = 3;
constexpr uint64_t kJournalHeaderBytes = 56;
constexpr uint64_t kRecordHeaderBytes = 16;
constexpr uint64_t kLargestRecordBytes = uint64_t{128} << 20;
// The record that describes an update has this value instead of a file's number.
constexpr uint32_t kDescription = UINT32_MAX;

}  // namespace

Path journal_path(const Path& target) {
  std::error_code error;
  Path path = std::filesystem::is_symlink(target, error) ? std::filesystem::canonical(target, error) : target;
  return path += ".pt2-journal";
}

void remove_journal(const Path& journal) {
  if (unlink(journal.c_str()) != 0) fail_errno("remove", journal.string());
  sync_parent_folder(journal);
}

void JournalWriter::add(uint32_t file, uint64_t offset, std::string_view undo) {
  std::string record(4, '\0');
  append(record, static_cast<uint32_t>(sizeof(file) + undo.size()));
  append(record, offset);
  append(record, file);
  record += undo;
  const uint32_t crc = crc_of(as_bytes(record).subspan(4));
  std::memcpy(record.data(), &crc, sizeof(crc));
  const std::lock_guard lock(mutex_);
  pending_ += record;
  if (pending_.size() >= 1 << 20) flush();
}

void JournalWriter::describe(std::string_view description, bool replaces_files) {
  add(kDescription, 0, description);
  if (replaces_files) version_ = kJournalVersion;
}

void JournalWriter::flush() {
  file_.write(kJournalHeaderBytes + written_, as_bytes(pending_));
  written_ += pending_.size();
  pending_.clear();
}

void JournalWriter::publish(const JournalFrame& frame, const struct stat& target) {
  flush();
  std::string header(kJournalMagic);
  append(header, version_);
  append(header, frame);
  append(header, kJournalHeaderBytes + written_);
  append(header, crc_of(as_bytes(header)));
  file_.write(0, as_bytes(header));
  file_.take_permissions(target);
  file_.publish();
}

Journal::Journal(const Path& path) : bytes_(open_bytes(path)) {
  const std::string header = bytes_->read_string(0, kJournalHeaderBytes);
  ByteReader in(header, "the journal");
  if (in.take(kJournalMagic.size()) != kJournalMagic) fail_invalid("{} is not a pt2kit journal; move it away", name());
  version_ = in.next<uint32_t>();
  if (version_ == 0 || version_ > kJournalVersion)
    fail_invalid("{} has format version {}, which this pt2kit does not know; upgrade pt2kit", name(), version_);
  frame_ = in.next<JournalFrame>();
  const auto size = in.next<uint64_t>();
  if (in.next<uint32_t>() != crc_of(as_bytes(header).first(kJournalHeaderBytes - 4)) || size != bytes_->size()) fail();
}

void Journal::fail() const { fail_damaged("{} is damaged or cut off, so the update cannot be rolled back", name()); }

void Journal::for_each_record(const Visit& visit) const {
  for (uint64_t at = kJournalHeaderBytes; at < bytes_->size();) {
    const uint64_t size = load<uint32_t>(bytes_->read_string(at + 4, 4).data());
    if (size > kLargestRecordBytes) fail();
    const std::string record = bytes_->read_string(at, kRecordHeaderBytes + size);
    if (load<uint32_t>(record.data()) != crc_of(as_bytes(record).subspan(4))) fail();
    const auto offset = load<uint64_t>(&record[8]);
    ByteReader body(std::string_view(record).substr(kRecordHeaderBytes), name());
    if (version_ == 1) {
      visit(0, offset, plain_patch(body.rest()));
    } else {
      const auto file = body.next<uint32_t>();
      visit(file, offset, body.rest());
    }
    at += record.size();
  }
}

std::string Journal::description() const {
  std::string found;
  for_each_record([&](uint32_t file, uint64_t /*offset*/, std::string_view body) {
    if (file == kDescription) found = body;
  });
  return found;
}

void Journal::for_each_undo(const std::vector<uint64_t>& sizes, const Visit& visit) const {
  for_each_record([&](uint32_t file, uint64_t offset, std::string_view undo) {
    if (file == kDescription) return;
    if (file >= sizes.size() || offset > sizes[file]) fail();
    if (in_context(name(), [&] { return span_of(undo); }) > sizes[file] - offset) fail();
  });
  for_each_record([&](uint32_t file, uint64_t offset, std::string_view undo) {
    if (file != kDescription) visit(file, offset, undo);
  });
}

}  // namespace pt2kit
