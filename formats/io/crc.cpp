#include "formats/io/crc.h"

#include <isa-l/crc.h>
#include <zlib.h>
#include <vector>
#include "formats/io/buffer.h"
#include "formats/support/fail.h"

namespace pt2kit {

uint32_t extend_crc(uint32_t crc, ConstByteSpan data) {
  return crc32_gzip_refl(crc, reinterpret_cast<const unsigned char*>(data.data()), data.size());
}

uint32_t crc_of(const ByteSource& bytes, const Job& job) {
  constexpr uint64_t kPartBytes = 16 << 20;
  const auto end_of = [&](size_t part) { return std::min((part + 1) * kPartBytes, bytes.size()); };
  std::vector<uint32_t> crcs(divide_up(bytes.size(), kPartBytes));
  job.for_each(crcs.size(), [&](size_t part) {
    const Buffer block(256 << 10);
    for (uint64_t at = part * kPartBytes; at < end_of(part); at += block.size()) {
      const ByteSpan span = block.span().first(std::min<uint64_t>(block.size(), end_of(part) - at));
      bytes.read(at, span);
      crcs[part] = extend_crc(crcs[part], span);
    }
  });
  uint32_t whole = 0;
  for (size_t part = 0; part < crcs.size(); ++part)
    whole = crc_concat(whole, crcs[part], end_of(part) - part * kPartBytes);
  return whole;
}

uint32_t crc_concat(uint32_t first, uint32_t second, uint64_t second_size) {
  return static_cast<uint32_t>(crc32_combine(first, second, static_cast<z_off_t>(second_size)));
}

uint32_t crc_after_change(uint32_t whole, ConstByteSpan before, ConstByteSpan after, uint64_t bytes_following) {
  return whole ^ crc_concat(crc_of(before) ^ crc_of(after), 0, bytes_following);
}

void fail_crc(std::string_view name) {
  fail_damaged("{}: damaged: the bytes do not match their CRC; fetch or export the file again", name);
}

}  // namespace pt2kit
