#include "formats/zip/zip_reader.h"

#include <algorithm>
#include <atomic>

#include "formats/support/fail.h"
#include "formats/support/limits.h"
#include "formats/zip/inflate.h"
#include "formats/zip/zip_format.h"

namespace pt2kit {
namespace {

using namespace zip_format;

struct LocalHeader {
  uint16_t flags;
  uint32_t crc;
  uint64_t data_offset;
};

LocalHeader read_local_header(const ByteSource& file, uint64_t offset) {
  const std::string header = file.read_string(offset, kLocalBytes);
  if (load<uint32_t>(header.data()) != kLocalSignature)
    fail_damaged("{} is damaged: no zip entry begins at offset {}", file.name(), offset);
  return {load<uint16_t>(&header[6]), load<uint32_t>(&header[kLocalCrcOffset]),
          offset + kLocalBytes + load<uint16_t>(&header[26]) + load<uint16_t>(&header[28])};
}

/// A stored entry, which finds its data on first use, so that listing an archive seeks to no weight.
class StoredBytes final : public ByteSource {
 public:
  StoredBytes(std::string name, uint64_t size, Bytes file, uint64_t header_offset, uint64_t limit)
      : ByteSource(std::move(name), size), file_(std::move(file)), header_offset_(header_offset), limit_(limit) {}

  std::optional<FileExtent> extent() const override {
    auto found = file_->extent();
    if (found) found->offset += start();
    return found;
  }

 private:
  uint64_t start() const {
    if (start_ == 0) {
      const uint64_t found = read_local_header(*file_, header_offset_).data_offset;
      if (found + size() > limit_) fail_damaged("{} is damaged: its {} bytes run into what follows it", name(), size());
      start_ = found;
    }
    return start_;
  }
  void read_within(uint64_t offset, ByteSpan out) const override { file_->read(start() + offset, out); }

  Bytes file_;
  uint64_t header_offset_;
  uint64_t limit_;
  mutable std::atomic<uint64_t> start_ = 0;
};

uint64_t find_end(const ByteSource& file) {
  // The end record is followed by a comment of up to 64 KiB, which is nearly always empty.
  for (const uint64_t window : {kEndBytes, kEndBytes + 0xffff}) {
    const uint64_t start = file.size() - std::min(window, file.size());
    const std::string tail = file.read_string(start, file.size() - start);
    for (uint64_t end = tail.size(); end >= kEndBytes; --end) {
      const char* record = &tail[end - kEndBytes];
      const auto signature = load<uint32_t>(record);
      if (signature == kSpoiledEndSignature && end + load<uint16_t>(record + 20) == tail.size()) {
        fail_damaged(
            "{} is in the middle of an in-place update that did not finish, so PyTorch will not load it. With its "
            ".pt2-journal file beside it, the next pt2 command that writes rolls the update back",
            file.name());
      }
      if (signature != kEndSignature || end + load<uint16_t>(record + 20) > tail.size()) continue;
      // A file cut off just after a nested zip shows that zip's end record, whose directory is not where it says.
      const uint64_t offset = start + end - kEndBytes;
      const uint64_t directory_end = uint64_t{load<uint32_t>(record + 12)} + load<uint32_t>(record + 16);
      if (directory_end >= kSeeZip64 || directory_end + kEnd64Bytes + kLocator64Bytes >= offset) return offset;
    }
  }
  fail_damaged("{} is cut off or damaged: it begins as a zip, but its {} bytes do not end with a zip directory",
               file.name(), file.size());
}

/// Fills in the directory's offset and size, and returns the number of entries.
uint64_t read_end(ZipIndex& zip) {
  const ByteSource& file = *zip.file;
  zip.end_offset = find_end(file);
  const std::string end = file.read_string(zip.end_offset, kEndBytes);
  zip.comment = file.read_string(zip.end_offset + kEndBytes, load<uint16_t>(&end[20]));
  uint64_t count = load<uint16_t>(&end[10]);
  zip.directory_size = load<uint32_t>(&end[12]);
  zip.directory_offset = load<uint32_t>(&end[16]);
  if (zip.end_offset >= kLocator64Bytes) {
    const std::string locator = file.read_string(zip.end_offset - kLocator64Bytes, kLocator64Bytes);
    if (load<uint32_t>(locator.data()) == kLocator64Signature) {
      const std::string end64 = file.read_string(load<uint64_t>(&locator[8]), kEnd64Bytes);
      if (load<uint32_t>(end64.data()) != kEnd64Signature)
        fail_damaged("{} is damaged: its ZIP64 directory is missing", file.name());
      count = load<uint64_t>(&end64[32]);
      zip.directory_size = load<uint64_t>(&end64[40]);
      zip.directory_offset = load<uint64_t>(&end64[48]);
    }
  }
  if (count > limits::kEntries)
    fail_invalid("{} has {} entries, past the limit of {}", file.name(), count, limits::kEntries);
  if (zip.directory_size > limits::kJsonBytes || zip.directory_offset > zip.end_offset ||
      zip.directory_size > zip.end_offset - zip.directory_offset) {
    fail_damaged("{} is cut off or damaged: its zip directory is not where its end record says", file.name());
  }
  return count;
}

struct Record {
  Entry entry;
  uint64_t stored_size = 0;
  uint64_t size = 0;
};

Record read_record(ByteReader& reader) {
  const char* fixed = reader.take(kRecordBytes).data();
  if (load<uint32_t>(fixed) != kRecordSignature) fail_damaged("its zip directory is damaged");
  Record record;
  Entry& entry = record.entry;
  entry.name = reader.take(load<uint16_t>(fixed + 28));
  std::ranges::replace(entry.name, '\\', '/');  // Some Windows tools write backslashes.
  if (entry.name.size() > limits::kNameBytes)
    fail_invalid("an entry's name is longer than the limit of {} bytes", limits::kNameBytes);
  if ((load<uint16_t>(fixed + 8) & kEncryptedFlag) != 0)
    fail_invalid("the entry {} is encrypted", printable(entry.name));
  entry.compressed = load<uint16_t>(fixed + 10) != 0;
  record.stored_size = load<uint32_t>(fixed + 20);
  record.size = load<uint32_t>(fixed + 24);
  entry.header_offset = load<uint32_t>(fixed + 42);
  ByteReader extras(reader.take(load<uint16_t>(fixed + 30)), "a zip extra field");
  while (extras.rest().size() >= 4) {
    const auto id = extras.next<uint16_t>();
    ByteReader field(extras.take(extras.next<uint16_t>()), "a ZIP64 field");
    for (uint64_t* value : {&record.size, &record.stored_size, &entry.header_offset}) {
      if (id == kZip64Extra && *value == kSeeZip64) *value = field.next<uint64_t>();
    }
  }
  reader.take(load<uint16_t>(fixed + 32));
  // PyTorch writes 0 when it is told not to compute CRCs.
  if (const auto crc = load<uint32_t>(fixed + kRecordCrcOffset); crc != 0 || record.size == 0) entry.crc = crc;
  return record;
}

void check_sizes(const Record& record, uint64_t limit) {
  const Entry& entry = record.entry;
  if (entry.header_offset > limit || limit - entry.header_offset < kLocalBytes ||
      record.stored_size > limit - entry.header_offset - kLocalBytes) {
    fail_damaged("the entry {} claims {} bytes, which run into what follows it", printable(entry.name),
                 record.stored_size);
  }
  if (!entry.compressed && record.size != record.stored_size) {
    fail_damaged("the stored entry {} claims both {} and {} bytes", printable(entry.name), record.size,
                 record.stored_size);
  }
  if (record.size / limits::kInflation > record.stored_size) {
    fail_invalid("the entry {} claims to inflate from {} to {} bytes, past the limit of {} to 1", printable(entry.name),
                 record.stored_size, record.size, limits::kInflation);
  }
}

}  // namespace

std::string Entry::read(uint64_t limit) const {
  std::string content = bytes->read_all(limit);
  if (crc && crc_of(as_bytes(content)) != *crc) fail_crc(bytes->name());
  return content;
}

bool looks_like_zip(std::string_view start) {
  return start.starts_with("PK\x03\x04") || start.starts_with("PK\x05\x06");
}

ZipIndex read_zip(const Bytes& file, CrcAudit* audit) {
  ZipIndex zip{file, {}};
  const uint64_t count = read_end(zip);
  const std::string directory = file->read_string(zip.directory_offset, zip.directory_size);
  in_context(file->name(), [&] {
    ByteReader reader(directory, "its zip directory");
    std::vector<Record> records;
    std::vector<uint64_t> starts{zip.directory_offset};
    while (records.size() < count) {
      const uint64_t offset = zip.directory_offset + directory.size() - reader.rest().size();
      records.push_back(read_record(reader));
      records.back().entry.record_offset = offset;
      starts.push_back(records.back().entry.header_offset);
    }
    std::ranges::sort(starts);
    if (starts.back() != zip.directory_offset || std::ranges::adjacent_find(starts) != starts.end()) {
      fail_damaged("its zip directory is damaged: entries overlap");
    }
    std::shared_ptr<Inflater> inflater;
    for (Record& record : records) {
      Entry& entry = record.entry;
      const uint64_t limit = *std::ranges::upper_bound(starts, entry.header_offset);
      check_sizes(record, limit);
      std::string name = fmt::format("{}: {}", file->name(), printable(entry.name));
      if (entry.compressed) {
        if (!inflater) inflater = make_inflater(file);
        entry.bytes = inflated_bytes(inflater, zip.entries.size(), std::move(name), record.size);
      } else {
        entry.bytes = std::make_shared<StoredBytes>(std::move(name), record.size, file, entry.header_offset, limit);
      }
      if (audit != nullptr && entry.crc) entry.bytes = audit->watch(entry.bytes, *entry.crc);
      zip.entries.push_back(std::move(entry));
    }
  });
  return zip;
}

uint64_t data_offset(const ByteSource& file, const Entry& entry) {
  return read_local_header(file, entry.header_offset).data_offset;
}

std::vector<uint64_t> crc_fields(const ByteSource& file, const Entry& entry) {
  if (!entry.crc) return {};
  const LocalHeader local = read_local_header(file, entry.header_offset);
  std::vector<uint64_t> fields;
  if ((local.flags & kDescriptorFlag) == 0 || local.crc != 0) fields.push_back(entry.header_offset + kLocalCrcOffset);
  if ((local.flags & kDescriptorFlag) != 0) {
    const uint64_t descriptor = local.data_offset + entry.bytes->size();
    const bool has_signature = load<uint32_t>(file.read_string(descriptor, 4).data()) == kDescriptorSignature;
    fields.push_back(descriptor + (has_signature ? 4 : 0));
  }
  fields.push_back(entry.record_offset + kRecordCrcOffset);
  return fields;
}

}  // namespace pt2kit
