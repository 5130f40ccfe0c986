#include "lib/sink/edited_entry.h"

#include "formats/io/crc.h"

namespace pt2kit {
namespace {

void check_apart(const ByteSource& entry, std::vector<std::pair<uint64_t, uint64_t>> spans) {
  std::ranges::sort(spans);
  uint64_t end = 0;
  for (const auto& [offset, size] : spans) {
    if (offset < end) fail_damaged("{} is damaged: its storages overlap", entry.name());
    entry.check_range(offset, size);
    end = offset + size;
  }
}

}  // namespace

EntryContent edited_entry(const Bytes& entry, const Target& target, std::vector<size_t> storages,
                          const StorageEdits& edits) {
  std::ranges::sort(storages, {}, [&](size_t index) { return target.storages[index].offset; });
  EntryContent content;
  std::vector<Part>& parts = content.run.parts;
  std::vector<std::pair<uint64_t, uint64_t>> written;
  uint64_t at = 0;
  const auto copy_up_to = [&](uint64_t end) {
    if (end > at) parts.push_back(part_of(slice(entry, at, end - at)));
  };
  for (const size_t index : storages) {
    const Storage& storage = target.storages[index];
    copy_up_to(storage.offset);
    for (const uint64_t field : storage.nested ? crc_fields(*entry, *storage.nested) : std::vector<uint64_t>()) {
      content.nested_crcs.push_back({parts.size(), field, entry->read_string(field, sizeof(uint32_t))});
      written.emplace_back(field, sizeof(uint32_t));
    }
    parts.push_back(part_of(storage.bytes, edits.at(index)));
    written.emplace_back(storage.offset, storage.bytes->size());
    at = storage.offset + storage.bytes->size();
  }
  check_apart(*entry, std::move(written));
  copy_up_to(entry->size());
  return content;
}

void mend_nested_crcs(const std::vector<NestedCrc>& fields, PartRun& run, const OutputFile& file) {
  const uint64_t size = run.size();
  for (const NestedCrc& field : fields) {
    const ConstByteSpan crc = std::as_bytes(std::span(&run.parts[field.part].crc, 1));
    file.write(run.offset + field.offset, crc);
    run.crc = crc_after_change(run.crc.value_or(0), as_bytes(field.old_bytes), crc, size - field.offset - crc.size());
  }
}

}  // namespace pt2kit
