#include "formats/zip/zip_writer.h"

#include <algorithm>

#include "formats/io/crc.h"
#include "formats/support/fail.h"
#include "formats/support/limits.h"
#include "formats/zip/zip_format.h"

namespace pt2kit {
namespace {

using namespace zip_format;

constexpr uint16_t kZip64Version = 45;
constexpr uint16_t kFirstDosDate = 0x21;    // 1980-01-01.
constexpr uint16_t kPaddingExtra = 0x4246;  // PyTorch pads with the extra field "FB" too.
constexpr uint64_t kExtraHeaderBytes = 4;

uint32_t field32(uint64_t value) { return static_cast<uint32_t>(std::min<uint64_t>(value, kSeeZip64)); }

std::string zip64_extra(std::initializer_list<uint64_t> values) {
  std::string fields;
  for (const uint64_t value : values) {
    if (value >= kSeeZip64) append(fields, value);
  }
  if (fields.empty()) return fields;
  std::string extra;
  append(extra, kZip64Extra);
  append(extra, static_cast<uint16_t>(fields.size()));
  return extra + fields;
}

/// The fields that the local header and the directory record have in common.
void append_description(std::string& out, const ZipLayout::Member& member, uint64_t extra_bytes) {
  const bool zip64 = member.size >= kSeeZip64 || member.header_offset >= kSeeZip64;
  append<uint16_t>(out, zip64 ? kZip64Version : 20);
  append<uint16_t>(out, printable(member.name) == member.name ? kUtf8Flag : 0);
  append<uint32_t>(out, 0);  // The method is "stored", and the time is midnight.
  append(out, kFirstDosDate);
  append(out, member.crc);
  append(out, field32(member.size));
  append(out, field32(member.size));
  append(out, static_cast<uint16_t>(member.name.size()));
  append(out, static_cast<uint16_t>(extra_bytes));
}

/// Appends the end records, except for the comment and its size.
void append_end(std::string& out, uint64_t count, uint64_t offset) {
  const uint64_t size = out.size();
  if (count >= 0xffff || size >= kSeeZip64 || offset >= kSeeZip64) {
    append(out, kEnd64Signature);
    append<uint64_t>(out, kEnd64Bytes - 12);
    append(out, kZip64Version);
    append(out, kZip64Version);
    for (const uint64_t value : {uint64_t{0}, count, count, size, offset}) append(out, value);
    append(out, kLocator64Signature);
    append<uint32_t>(out, 0);
    append(out, offset + size);
    append<uint32_t>(out, 1);
  }
  append(out, kEndSignature);
  append<uint32_t>(out, 0);
  for (int twice = 0; twice < 2; ++twice) append(out, static_cast<uint16_t>(std::min<uint64_t>(count, 0xffff)));
  append(out, field32(size));
  append(out, field32(offset));
}

}  // namespace

const ZipLayout::Member& ZipLayout::add(std::string name, uint64_t size) {
  if (name.size() > limits::kNameBytes)
    fail_invalid("an entry's name is longer than the limit of {} bytes", limits::kNameBytes);
  // PyTorch wants an alignment of 64 bytes. A large entry starts on a page, so that no two writers share a page.
  const uint64_t alignment = size >= uint64_t{1} << 20 ? 4096 : 64;
  const uint64_t header_end = end_ + kLocalBytes + name.size() + zip64_extra({size, size}).size() + kExtraHeaderBytes;
  members_.push_back(
      {.name = std::move(name), .size = size, .header_offset = end_, .data_offset = round_up(header_end, alignment)});
  end_ = checked_add(members_.back().data_offset, size);
  return members_.back();
}

std::string ZipLayout::local_header(const Member& member) {
  const uint64_t total = member.data_offset - member.header_offset;
  std::string out;
  append(out, kLocalSignature);
  append_description(out, member, total - kLocalBytes - member.name.size());
  out += member.name + zip64_extra({member.size, member.size});
  append(out, kPaddingExtra);
  append(out, static_cast<uint16_t>(total - out.size() - sizeof(uint16_t)));
  out.resize(total, 'Z');
  return out;
}

std::string ZipLayout::directory(std::string earlier_records, uint64_t earlier_count) const {
  std::string out = std::move(earlier_records);
  for (const Member& member : members_) {
    const std::string extra = zip64_extra({member.size, member.size, member.header_offset});
    append(out, kRecordSignature);
    append(out, kZip64Version);
    append_description(out, member, extra.size());
    out.append(10, '\0');  // No comment, disk 0, no attributes.
    append(out, field32(member.header_offset));
    out += member.name + extra;
  }
  append_end(out, earlier_count + members_.size(), end_);
  append(out, static_cast<uint16_t>(comment.size()));
  return out + comment;
}

std::string build_zip(const std::vector<std::pair<std::string, std::string>>& files) {
  ZipLayout layout;
  std::string out;
  for (const auto& [name, content] : files) {
    const ZipLayout::Member& member = layout.add(name, content.size());
    layout.set_crc(layout.members().size() - 1, crc_of(as_bytes(content)));
    out.append(ZipLayout::local_header(member)).append(content);
  }
  return out + layout.directory();
}

}  // namespace pt2kit
